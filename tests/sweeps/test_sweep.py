"""Sweeps on this machine, and their arithmetic."""

import random
import signal

import pytest

import staticfire
from staticfire.config.flags import build_config
from staticfire.costs.prices import Prices
from staticfire.sweeps.flags import SweepFlags
from staticfire.sweeps.running import Standing, next_turns, rounds_of
from tests.running import (
    QUICK,
    SMALL_MODEL,
    arguments,
    call,
    finish,
    logged_steps,
    start,
    summary,
    train,
    wait_for,
    weights,
)
from tests.tasks import write_task

RATES = "lr=1e-6,1e-5,1e-4,0.01"


def sweep(data, **flags):
    return ["sweep", *arguments(**{"data": data, "vary": RATES, "steps": 20, "run": "s"} | SMALL_MODEL | QUICK | flags)]


def test_weak_trials_are_paused_and_the_best_is_the_run_that_it_would_be_alone(text_file, workspace, tmp_path):
    ran = call(*sweep(text_file, gpu="L4", max_usd=1))
    result = ran.result
    assert (result["status"], result["best"], result["metric"]) == ("finished", "s-trial-04", "ar_bits_per_byte")
    standings = [(trial["status"], trial["step"]) for trial in result["trials"]]
    assert standings == [("finished", 20)] * 2 + [("dropped", 4)] * 2
    assert result["usd"] == pytest.approx(sum(trial["usd"] for trial in result["trials"]), abs=1e-5)
    assert (ran.stderr.count("Training a tokenizer"), len(list(workspace.data.glob("notes-*")))) == (1, 1)
    assert "Best: s-trial-04, with lr=0.01." in summary(result)
    assert call(*sweep(text_file, gpu="L4", max_usd=1)).result == result
    assert "not this sweep" in call(*sweep(text_file, vary="lr=1,2")).result["error"]

    call("report", "s", "--out", tmp_path / "report.html")
    assert all(word in (tmp_path / "report.html").read_text() for word in ("Trials of s", "dropped", "s-trial-01"))
    assert "== s-trial-02" in call("logs", "s").result["log"]
    train(text_file, run="alone", steps=20, lr=0.01)
    assert weights(workspace.runs / "alone") == weights(workspace.runs / "s-trial-04")
    assert len(call("rm", "s", "--yes").result["removed"]) == 5


@pytest.mark.slow
def test_it_pauses_under_its_cap_and_a_higher_one_continues_it(text_file):
    cap = 17 * Prices().usd_per_second("L4")
    paused = call(*sweep(text_file, gpu="L4", max_usd=cap / 10, run=None)).result
    assert (paused["status"], paused["reason"], paused["best"], paused["usd"]) == ("paused", "max_usd", None, 0)
    assert "needed by" in call("rm", paused["trials"][0]["run"], "--yes").result["error"]
    done = call(*sweep(text_file, gpu="L4", max_usd=1, run=None)).result
    assert (done["status"], done["run"]) == ("finished", paused["run"])


@pytest.mark.slow
def test_it_survives_a_stop_and_a_kill(text_file, workspace):
    words = sweep(text_file, steps=400, ckpt_every=20)
    process = start(*words)
    wait_for(lambda: logged_steps(workspace.runs / "s-trial-02"))
    assert call("stop", "s").result["run_status"] == "paused"
    finish(process)
    process = start(*words)
    wait_for(lambda: logged_steps(workspace.runs / "s-trial-03"))
    process.send_signal(signal.SIGKILL)
    finish(process)
    resumed, unbroken = call(*words).result, call(*sweep(text_file, steps=400, ckpt_every=20, run="other")).result
    assert (resumed["status"], resumed["best"][-2:]) == ("finished", unbroken["best"][-2:])
    assert weights(workspace.runs / resumed["best"]) == weights(workspace.runs / unbroken["best"])


def test_a_trial_that_fails_is_shown_and_the_rest_go_on(text_file):
    result = call(*sweep(text_file, vary="lr=0.01,1e30", optimizer="adamw")).result
    assert [trial["status"] for trial in result["trials"]] == ["finished", "failed"]
    assert "not finite" in result["trials"][1]["error"] or "diverged" in result["trials"][1]["error"]


def test_it_sweeps_a_users_own_task_from_python(tmp_path):
    result = staticfire.sweep(
        stage="train_custom", task=write_task(tmp_path / "task"), vary={"lr": [1e-6, 0.01]}, steps=8
    )
    assert (result.metric, result.trials[0].values) == ("mean_error", {"lr": 0.01})
    assert staticfire.load(result.best) is not None


def test_the_dry_run_prices_it_below_the_full_grid_and_trains_no_trial(text_file, workspace):
    result = call(*sweep(text_file, vary="lr=1,2,3,4,5,6,7,0.001", steps=200_000, dry_run=True)).result
    assert result["rounds"] == [[8, 0.2], [3, 0.5], [2, 1.0]]
    assert 0.4 < result["estimate_usd"][1] / result["full_grid_usd"][1] < 0.5
    assert "staticfire launch sweep" in summary(result)
    assert not workspace.runs.exists()


def test_trials_are_drawn_evenly_from_ranges_and_always_the_same():
    flags = build_config(SweepFlags, {"vary": "lr=1e-4..1e0:log batch=2..64:log optimizer=muon,adamw", "trials": 8})
    drawn = flags.draw()
    assert drawn == flags.draw()
    assert [sum(low <= each["lr"] < 10 * low for each in drawn) for low in (1e-4, 1e-3, 1e-2, 1e-1)] == [2] * 4
    assert all(type(each["batch"]) is int and 2 <= each["batch"] <= 64 for each in drawn)
    assert {each["optimizer"] for each in drawn} == {"muon", "adamw"}


@pytest.mark.parametrize("typed", ["lr=0.1,0.2", "lr = 0.1, 0.2", "--lr=1e-1,.2", "lr=0.1,0.2,0.10"])
def test_a_grid_as_people_type_it(typed):
    assert build_config(SweepFlags, {"vary": typed}).draw() == [{"lr": 0.1}, {"lr": 0.2}]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"vary": "lr"}, "name each flag once"),
        ({"vary": "lrr=1,2"}, "Did you mean --lr?"),
        ({"vary": "lr=0.1"}, "only one trial"),
        ({"vary": "lr=0.1,fast"}, "--lr 'fast'"),
        ({"vary": "lr=0.1..0.2"}, "with --trials"),
        ({"vary": "lr=0.2..0.1", "trials": 3}, "a range goes up"),
        ({"vary": "gpu=L4,T4"}, "cannot vary"),
        ({"vary": f"seed={','.join(map(str, range(20)))} lr=1,2,3,4,5,6"}, "120 trials"),
        ({"lr": 0.1}, "in --vary too"),
        ({"budget": 1}, "A sweep has no --budget"),
        ({"stage": "generate"}, "needs a stage that trains"),
        ({"metric": "ar_bits"}, "ar_bits_per_byte"),
    ],
)
def test_refusals(text_file, flags, cause):
    ran = call(*sweep(text_file, **flags))
    assert (ran.status, cause in ran.result["error"]) == (2, True), ran.result


def test_the_caps_of_trials_that_run_together_never_pass_the_sweeps():
    for seed in range(300):
        draw, cap = random.Random(seed), 10.0
        trials = {
            str(at): Standing(str(at), {}, least_usd=draw.uniform(0.05, 0.5)) for at in range(draw.randint(2, 20))
        }
        while turns := next_turns(
            [*trials.values()], True, cap - sum(t.usd for t in trials.values()), draw.randint(1, 8)
        ):
            caps = {turn.run: turn.max_usd for turn in turns}
            assert sum(caps.get(name, trial.usd) for name, trial in trials.items()) <= cap + 1e-9
            for turn in turns:
                old, needs = trials[turn.run], draw.uniform(0.1, 2)
                losses = {turn.share: draw.random()} if old.usd + needs <= turn.max_usd else {}
                usd = min(old.usd + needs, turn.max_usd)
                trials[turn.run] = Standing(old.run, {**old.losses, **losses}, draw.random() < 0.05, usd, old.least_usd)


def test_rounds():
    assert rounds_of(27, True) == [(27, 0.2), (9, 0.5), (3, 1.0)]
    assert rounds_of(4, True) == [(4, 0.2), (2, 1.0)]
    assert rounds_of(8, False) == [(8, 1.0)]
