"""--budget, --size auto and --finish, on this machine and in the dry run."""

import json
import re

import pytest

from staticfire.costs import meter
from staticfire.costs.prices import Prices
from staticfire.engine.stopping import Stop
from staticfire.engine.trainer import Trainer
from staticfire.train import attempt, loop
from staticfire.train.job import TrainingJob
from tests.bases import stage
from tests.running import QUICK, arguments, call, prose, summary, train, weights

L4 = Prices().usd_per_second("L4")


@pytest.fixture
def clock(monkeypatch):
    """Each step takes a quarter of a second, and nothing else takes any time."""
    now, advance = [0.0], Trainer.advance

    class Time:
        time = staticmethod(attempt.time.time)

        @staticmethod
        def monotonic():
            return now[0]

    def timed(trainer, *rest):
        advance(trainer, *rest)
        now[0] += 0.25

    monkeypatch.setattr(Trainer, "advance", timed)
    for module in (attempt, loop):
        monkeypatch.setattr(module, "time", Time)
    monkeypatch.setattr(attempt.Watchdog, "arm", lambda *_: None)


def record(workspace, name="r"):
    return json.loads((workspace.runs / name / "config.json").read_text())


def last_rate(workspace, name="r"):
    rows = [json.loads(line) for line in (workspace.runs / name / "metrics.jsonl").read_text().splitlines()]
    return rows[-1]["lr"] / record(workspace, name)["config"]["lr"]


@pytest.mark.slow
def test_a_budget_run_finishes_decayed_within_its_money_and_a_higher_budget_goes_on(text_file, workspace, clock):
    first = train(text_file, run="r", gpu="L4", budget=60 * L4)
    assert (first.result["status"], "the money buys" in first.stderr) == ("finished", True)
    assert 0.8 * 60 * L4 < first.result["usd"] <= 60 * L4
    assert last_rate(workspace) < 0.02
    assert record(workspace)["schedule"]["corrections"]
    assert train(text_file, run="r", gpu="L4", budget=60 * L4).result == first.result
    more = train(text_file, run="r", gpu="L4", budget=100 * L4).result
    assert (more["status"], more["step"] > first.result["step"], more["usd"] <= 100 * L4) == ("finished", True, True)


@pytest.mark.slow
def test_a_corrected_run_resumes_exactly(text_file, workspace, clock, monkeypatch):
    train(text_file, run="whole", gpu="L4", budget=30 * L4)
    advance = Trainer.advance

    def interrupted(trainer, *rest):
        advance(trainer, *rest)
        if trainer.step == 40:
            raise Stop("interrupted", "SIGINT", "Interrupted.")

    monkeypatch.setattr(Trainer, "advance", interrupted)
    assert train(text_file, run="r", gpu="L4", budget=30 * L4).result["step"] == 40
    stored = record(workspace) | {"schedule": record(workspace, "whole")["schedule"]}
    assert stored["schedule"]["targets"][:2] == record(workspace)["schedule"]["targets"][:2]
    (workspace.runs / "r" / "config.json").write_text(json.dumps(stored))
    assert train(text_file, run="r").result["status"] == "finished"
    assert weights(workspace.runs / "r") == weights(workspace.runs / "whole")


def test_a_budget_stops_at_the_target_or_where_the_data_is_used_up(text_file, bases, pairs_file, clock):
    assert train(text_file, gpu="L4", budget=5, steps=7).result["step"] == 7
    ran = stage("train_sft", data=pairs_file, base=bases(), budget=5, batch=16, **QUICK)
    assert "The budget buys more than 3 passes" in ran.stderr
    assert "Rehearsing the price of --gpu T4" in ran.stderr
    assert (
        ran.result["step"]
        == stage("train_sft", data=pairs_file, base=bases(), batch=16, epochs=3, **QUICK).result["step"]
    )


def test_a_run_that_pauses_at_its_cap_prices_its_finish_and_that_command_finishes_it(text_file, workspace, clock):
    paused = train(text_file, run="r", gpu="L4", max_usd=30 * L4, steps=5000).result
    assert (paused["reason"], paused["finish_usd"] > 0, last_rate(workspace) > 0.2) == ("max_usd", True, True)
    done = call("train_diffusion", *paused["message"].split(" give ")[-1].split()).result
    assert (done["status"], done["step"]) == ("finished", paused["step"] + -(-paused["step"] // 10))
    assert last_rate(workspace) < 0.15
    assert done["usd"] - paused["usd"] <= paused["finish_usd"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"budget": 2, "max_usd": 1}, "--budget is above --max-usd"),
        ({"finish": True, "run": "none"}, "there is no run 'none'"),
        ({"finish": True, "fresh": True}, "Give only one"),
        ({"size": "auto"}, "Give one"),
        ({"size": "auto", "budget": 1, "d_model": 64}, "Drop --d-model"),
        ({"budget": 0.001, "dry_run": True, "gpu": "L4"}, "--budget 0.001 does not cover"),
    ],
)
def test_refusals(text_file, flags, cause):
    ran = call("train_diffusion", *arguments(data=text_file, **flags))
    assert (ran.status, cause in ran.result["error"]) == (2, True), ran.result


def test_size_auto_grows_with_the_money_until_the_data_limits_it():
    from staticfire.config.flags import build_config
    from staticfire.config.workspace import Workspace
    from staticfire.data.preview import Preview
    from staticfire.stages.train_diffusion import Config
    from staticfire.train.budget import Market, fitted, for_data, worth

    def parameters(usd, data_tokens, **limits):
        data, asked = (
            Preview(1024, data_tokens, False, ""),
            TrainingJob.of(build_config(Config, {"size": "auto", "budget": usd, "gpu": "H100"} | limits)),
        )
        return for_data(fitted(asked, data, Market.on_modal(Prices(), Workspace())), data).task.workload().parameters

    sizes = [parameters(usd, 1e12) for usd in (0.5, 5, 50, 500)]
    assert sizes == sorted(set(sizes))
    assert 5 < sizes[3] / sizes[1] < 20, "parameters go with the square root of the money"
    limited = parameters(500, 1e7)
    assert limited == parameters(50, 1e7) == parameters(None, 1e7, hours=10, epochs=16) < sizes[1] / 3
    assert 2 <= worth(16e7, 1e7) / limited < 5, "money that the data cannot use buys parameters, up to a point"
    assert 10 < 1e8 / parameters(None, 1e12, tokens=10**8) < 40, "a target alone goes by tokens a parameter"


@pytest.mark.slow
def test_size_auto_trains_and_the_same_command_finds_its_run(text_file):
    words = ["train_diffusion", *arguments(data=text_file, size="auto", tokens=4000, **QUICK)]
    first = call(*words)
    assert "--size auto chooses width 32" in first.stderr
    assert call(*words).result == first.result


@pytest.fixture(scope="module")
def large_text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("large") / "text.txt").write_text(prose(400_000), encoding="utf-8")
    return path


def test_the_dry_run_shows_what_a_budget_buys_on_each_card(large_text):
    result = call("train_diffusion", *arguments(data=large_text, budget=0.07, epochs=100_000, dry_run=True)).result
    plans = {plan["gpu"]: plan for plan in result["plans"]}
    assert plans["H100"]["tokens"] == 0 < plans["A10"]["tokens"] < plans["T4"]["tokens"]
    assert [gpu for gpu, plan in plans.items() if plan["best_value"]] == [result["gpu"]]
    assert plans[result["gpu"]]["tokens"] == max(plan["tokens"] for plan in plans.values()) == result["tokens"]
    assert 0.02 < plans["T4"]["usd"][1] + result["preparation_usd"] <= 0.07
    assert plans["T4"]["passes"] == pytest.approx(plans["T4"]["tokens"] / result["data"]["train_tokens"])
    assert ("--budget 0.07" in plans["T4"]["command"], "--max-usd" in plans["T4"]["command"]) == (True, False)
    text = summary(result, "train_diffusion")
    assert re.search("Parameters +Tokens +Passes", text)
    assert "too dear to start" in text
    assert result["preparation_usd"] > meter.STARTUP_SECONDS * Prices().core * 4


def test_with_hours_it_shows_tokens_and_the_cheapest_card_is_the_cheapest(text_file):
    plans = train(text_file, hours=2, dry_run=True).result["plans"]
    assert all(plan["tokens"] > 0 for plan in plans)
    assert [plan["gpu"] for plan in plans if plan["cheapest"]] == ["T4"]


def test_when_nothing_fits_it_shows_the_table_and_what_would(text_file):
    shape = {"d_model": 6144, "n_layers": 24, "n_heads": 48, "d_ff": 16_384}
    error = train(text_file, dry_run=True, steps=5, **shape).result["error"]
    assert re.search(r"^H100 +no", error, re.MULTILINE)
    assert "makes it fit: --gpu H200, --gpu H100:2" in error


def test_the_scheduler_pipeline_shares_a_budget():
    from staticfire.features.linux_scheduler.pipeline import SchedulerChain

    waiting = [("train_world_model", {"run": "w"}), ("train_strategist", {"run": "s"}), ("export", {"run": "s"})]
    used = {run: {"max_usd": 0, "hours": 0} for run in "ws"}
    pipeline = SchedulerChain(run="s", waiting=waiting, limits={"max_usd": 3}, used=used, budgeted=True, export_usd=0.1)
    assert pipeline.next_stage()[1]["budget"] == 1
    pipeline = pipeline.after({"status": "finished", "run": "w", "usd": 0.5, "seconds": 1})
    assert pipeline.next_stage()[1]["budget"] == 2.4
    pipeline = pipeline.after({"status": "finished", "run": "s", "usd": 2.25, "seconds": 1})
    assert pipeline.next_stage()[1]["max_usd"] == 0.25
