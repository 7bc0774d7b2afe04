"""train_scheduler, advise, and the live trial."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import local_runner
from staticfire.features.linux_scheduler.one_pass import halve_weights
from staticfire.features.linux_scheduler.pipeline import TRIAL, SchedulerChain
from staticfire.features.linux_scheduler.transitions import FEATURES
from staticfire.models.causal.model import CausalNetwork
from staticfire.models.decoding.packing import packed
from staticfire.stages import advise
from tests.bases import refusal, stage, write_rows
from tests.features.linux_scheduler.test_transitions import measurable
from tests.running import ROOT, arguments, call, summary

STATE = "cpu=0 prio=120 sprio=120 nprio=120 exec_ns=15 vrt=0 migr=0 cpus=1 csw=30 wt_us=5"
PIPELINE = {"world_model_flags": "steps=20 eval_tokens=400", "gguf": "F16"}
PIPELINE["strategist_flags"] = "steps=2 warm-lr=0.01 warm-epochs=2"
STORED = ROOT / "tests" / "stored_models" / "strategist_v2"


@pytest.fixture(scope="module")
def pipeline(system, scheduler_base, tmp_path_factory):
    home, flags = tmp_path_factory.mktemp("pipeline"), {"data": system, "base": scheduler_base, "run": "r"} | PIPELINE
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATICFIRE_HOME", str(home))
        return home, flags, stage("train_scheduler", **flags).result


@pytest.fixture
def home(pipeline, monkeypatch):
    monkeypatch.setenv("STATICFIRE_HOME", str(pipeline[0]))
    return pipeline[0]


@pytest.mark.slow
def test_the_pipeline_repeats_nothing_that_is_finished(pipeline, home):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in home.glob("runs/*/*/*") if path.is_file()}

    assert list(pipeline[2]["stages"]) == ["train_world_model", "train_strategist", "export"]
    assert "model-F16.gguf" in summary(pipeline[2])
    world, verdict = pipeline[2]["stages"]["train_world_model"], pipeline[2]["world_model"]
    assert (world["step"], verdict["stopped_early"], verdict["simulates"]) == (2, True, False)
    assert "does not beat nearest neighbours.\nSo run r-world was stopped at step 2 of 20" in summary(pipeline[2])
    before, again = stamps(), stage("train_scheduler", **pipeline[1]).result
    assert (stamps(), again["metrics"]) == (before, pipeline[2]["metrics"])
    assert again["stages"]["train_world_model"]["seconds"] == world["seconds"]
    assert list(stage("train_scheduler", skip_world_model=True, skip_export=True, **pipeline[1]).result["stages"]) == [
        "train_strategist"
    ]
    assert "There is no setting 'stepz'" in refusal("train_scheduler", **pipeline[1] | {"strategist_flags": "stepz=1"})


def test_one_cap_covers_every_stage():
    waiting = [("train_world_model", {"run": "w"}), ("train_strategist", {"run": "s"}), ("export", {"run": "s"})]
    used = {"w": {"max_usd": 1, "hours": 0}, "s": {"max_usd": 2, "hours": 0}}
    chain = SchedulerChain(run="s", waiting=waiting, limits={"max_usd": 10}, used=used, simulator="auto", world_run="w")
    assert chain.next_stage()[1]["max_usd"] == 8
    figures = {"parse_rate": 1, "wt_us_error": 1, "wt_us_neighbours_error": 2}
    done = {"run": "w", "status": "finished", "usd": 7, "seconds": 1, "metrics": figures}
    assert chain.after(done).next_stage()[1] == {"run": "s", "max_usd": 3, "world_model": "w"}
    assert "world_model" not in chain.after(done | {"metrics": figures | {"wt_us_error": 3}}).next_stage()[1]
    assert "world_model" not in chain.after(done | {"metrics": figures | {"wt_us_trees_error": 0.5}}).next_stage()[1]
    paused = chain.after(done | {"status": "paused", "reason": "max_usd"})
    assert (paused.next_stage(), paused.result()["status"], paused.result()["usd"]) == (None, "paused", 9)


def test_a_world_model_trains_on_only_if_it_beats_the_neighbours_at_its_trial():
    waiting = [("train_world_model", {"run": "w", "fresh": True} | TRIAL), ("train_strategist", {"run": "s"})]
    chain = SchedulerChain(run="s", waiting=waiting, limits={"hours": 3}, used={}, simulator="auto", world_trial=True)
    figures = {"parse_rate": 0.9, "wt_us_error": 1, "wt_us_neighbours_error": 2}
    paused = {"run": "w", "status": "paused", "reason": "pause_at", "usd": 0, "seconds": 3600, "metrics": figures}
    assert chain.after(paused).next_stage() == ("train_world_model", {"run": "w", "hours": 3})
    for lost in (figures | {"wt_us_error": 2}, {"parse_rate": 0, "wt_us_neighbours_error": 2}):
        stopped = chain.after(paused | {"metrics": lost})
        assert stopped.next_stage() == ("train_strategist", {"run": "s", "hours": 2})
        assert (stopped.result()["status"], stopped.result()["world_model"]["beats_neighbours"]) == ("finished", False)
    assert chain.after(paused | {"reason": "hours"}).next_stage() is None


@pytest.mark.slow
def test_a_cap_pauses_the_pipeline_and_its_dry_run_prices_both_stages(system, scheduler_base, workspace):
    flags = {"data": system, "base": scheduler_base, "strategist_flags": "warm_rows=4", "steps": 2, "skip_gguf": True}
    result = stage("train_scheduler", dry_run=True, **flags).result
    assert ("Together, on" in summary(result), workspace.runs.exists()) == (True, False)
    result = stage("train_scheduler", gpu="L4", max_usd=0.001, **flags).result
    assert (result["status"], list(result["stages"])) == ("paused", ["train_world_model"])
    assert "with a higher --max-usd" in summary(result)


@pytest.mark.slow
def test_advice_is_the_same_however_the_state_is_written(home, system):
    numbers = [float(part.split("=")[1]) for part in STATE.split()]
    forms = [STATE, STATE.replace(" ", " | ").replace("=", ":"), json.dumps(numbers), ",".join(map(str, numbers))]
    forms.append(json.dumps(dict(zip(FEATURES[::-1], numbers[::-1], strict=True))))
    results = [stage("advise", run="r", state=form).result for form in forms]
    ((action, valid),) = {(result["action"], result["valid"]) for result in results}
    assert (action, valid) == (pytest.approx(0.6, abs=0.15), True)
    trees = stage("advise", model=home / "runs/r/export", policy="trees", state=STATE).result
    assert trees["action"] == pytest.approx(0.6, abs=0.15)
    assert len(stage("advise", model=home / "runs/r/export", states=system / "test.jsonl").result["results"]) == 100
    assert "lacks wt_us. Did you mean wt_us?" in refusal("advise", run="r", state=STATE.replace("wt_us", "wtus"))
    assert "is no strategist" in refusal("advise", run="r-world", state=STATE)


def test_a_stored_strategist_of_version_2_answers_in_one_pass_behind_its_fixed_part(tmp_path, monkeypatch, system):
    passes, run = [], CausalNetwork.__call__
    monkeypatch.setattr(CausalNetwork, "__call__", lambda *given: passes.append(len(given[1])) or run(*given))
    states = [[0, 120, 120, 120, 15, 0, 0, 1, switches, 500] for switches in (30, 2, 30)]
    flags = {"model": STORED, "states": write_rows(tmp_path / "states.jsonl", [{"state": each} for each in states])}
    assert [each["action"] for each in stage("advise", **flags).result["results"]] == [0.5, -0.1, 0.5]
    assert (passes[-4] > 2, passes[-3:]) == (True, [2, 2, 2])
    assert [each["action"] for each in stage("advise", policy="trees", **flags).result["results"]] == [0.5, -0.1, 0.5]
    assert "needs log ratios" in refusal("evaluate", model=STORED, data=system)


def test_halved_weights_give_the_same_product():
    model, inputs = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 3)), torch.randn(1, 3, 256)
    expected = model(inputs)
    halve_weights(model)
    torch.testing.assert_close(packed(model)(inputs), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"state": STATE, "watch": True}, "Name it with --pid"),
        ({"pid": 1, "interval": 2}, "is for --watch"),
        ({"pid": 1, "policy": "trees", "gguf": "F16"}, "needs no server"),
        pytest.param({"pid": 2**31 - 1, "watch": True}, "no such process", marks=measurable),
    ],
)
def test_advice_that_cannot_be_given_is_refused(flags, cause):
    assert cause in refusal("advise", model=STORED, **flags)


@measurable
@pytest.mark.parametrize("ending", ["process", "Ctrl-C"])
def test_a_watch_prints_json_lines_until_it_ends(ending, monkeypatch, capsys):
    def emit(*line):
        emitted.append(show(*line))
        if len(emitted) == 3:
            if ending == "Ctrl-C":
                raise KeyboardInterrupt
            child.kill()  # and it is left a zombie

    emitted, show = [], advise.emit
    monkeypatch.setattr(advise, "emit", emit)
    with subprocess.Popen(
        [sys.executable, "-IS", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
    ) as child:
        flags = arguments(model=STORED, pid=child.pid, watch=True, interval=0.05)
        status = local_runner.main(["advise", *map(str, flags), "--json"])
        assert os.getpriority(os.PRIO_PROCESS, child.pid) == os.nice(0)
    *lines, result = map(json.loads, capsys.readouterr().out.splitlines())
    assert (status, result["watched"], result["results"]) == (130 * (ending == "Ctrl-C"), len(lines), lines)
    assert (len(lines) >= 3, lines[-1]["action"]) == (True, -0.1)
    assert ("has ended" if ending == "process" else "Stopped watching") in summary(result)


def test_advice_is_in_range_even_from_a_model_that_babbles(system, scheduler_base):
    stage("train_strategist", data=system, base=scheduler_base, run="r", steps=1, warm_rows=0, eval_tokens=100)
    ran = stage("advise", run="r", state=STATE)
    assert (ran.result["action"], ran.result["valid"], "no number from -1 to 1" in ran.stderr) == (0, False, True)


@pytest.mark.skipif(not shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN")), reason="needs llama.cpp")
@pytest.mark.slow
def test_llama_server_gives_the_runs_advice(home, system, tmp_path):
    def answers(**flags):
        return [each["answer"] for each in stage("advise", states=system / "test.jsonl", **flags).result["results"]]

    alone = shutil.copy(home / "runs/r/export/model-F16.gguf", tmp_path)
    assert answers(run="r", gguf="f16") == answers(gguf=alone) == answers(run="r")
    failed = call("advise", *arguments(gguf=system / "test.jsonl", state=STATE))
    assert (failed.status, "did not start" in failed.result["error"]) == (1, True)


@pytest.mark.slow
@measurable
def test_watching_a_process_changes_nothing_and_a_live_trial_compares_every_policy(home, system):
    assert abs(stage("advise", run="r", pid=os.getpid()).result["action"]) <= 1
    assert os.nice(0) <= 0
    result = stage("evaluate", run="r", data=system, eval_rows=5, live_seconds=0.1).result
    assert (result["samples"], result["live"]["samples"]) == (5, 2)
    assert list(result["live"]["policies"]) == list(result["policies"])
    assert "Live, on 2 rounds" in summary(result)
    assert (result["live"]["policies"]["constant"]["action"], "trees" in result["policies"]) == (0, True)
