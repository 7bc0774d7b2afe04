"""Pipelines on this machine."""

import json
import random
import re
import shutil
import signal
import time
import tomllib

import pytest

import staticfire
from staticfire.costs.ledger import Ledger
from tests.bases import pairs, write_rows
from tests.pipelines.files import CHAT, EXPORT, PRE, SCORE, by_step, pipeline, write_pipeline
from tests.running import call, finish, start, summary, wait_for


def test_a_chain_runs_from_any_folder_and_only_changed_steps_run_again(tmp_path, workspace):
    other = CHAT | {"name": "other", "seed": 1}
    file = write_pipeline(tmp_path / "project", PRE, CHAT, other, SCORE, EXPORT, budget=1)
    first = pipeline(file)
    assert (first["status"], first["promoted"], set(by_step(first, "status").values())) == (
        "finished",
        False,
        {"finished"},
    )
    runs = by_step(first, "run")
    assert (workspace.runs / runs["chat"] / "export" / "model-F16.gguf").exists()
    ledgers = [Ledger.read(workspace.runs / runs[name]).usd(rehearsed=True) for name in ("pre", "chat", "other")]
    assert 0 < first["usd"] == pytest.approx(sum(ledgers), abs=1e-5)
    assert "Pipeline p finished" in summary(first)
    assert pipeline(file) == first

    def reused(*steps, **keys):
        return [
            name
            for name, was in by_step(pipeline(write_pipeline(file.parent, *steps, budget=1)), "reused").items()
            if was
        ]

    assert reused(PRE | {"gpu": "A100", "log_every": 2}, CHAT | {"lr": 0.01}, other, SCORE, EXPORT) == ["pre", "other"]
    write_rows(file.parent / "chats.jsonl", pairs(seed=1))
    assert reused(PRE, CHAT) == ["pre"]
    moved = shutil.move(file.parent, tmp_path / "moved")
    again = staticfire.pipeline(file=moved / "pipeline.toml")
    assert again.steps[0].run == runs["pre"]
    assert len(Ledger.read(workspace.runs / runs["pre"]).attempts) == 1
    assert by_step(pipeline(moved / "pipeline.toml", "--fresh"), "run")["pre"] != runs["pre"]


MISTAKES = [
    ([PRE, CHAT | {"stage": "train_stf"}], "Step chat, stage: .*Did you mean train_sft"),
    ([PRE, CHAT | {"learning_rate": 1}], "Step chat: There is no setting 'learning_rate'. Did you mean lr"),
    ([PRE, CHAT | {"data": "chat.jsonl"}], "Step chat, data: .*no such file.*Did you mean .*chats.jsonl"),
    ([PRE, CHAT | {"data": "notes.txt"}], "Step chat: .*notes.txt"),
    ([CHAT, PRE], "Step chat, base: @pre does not come before"),
    ([PRE, CHAT | {"base": "@per"}], "Step chat, base: there is no step 'per'"),
    ([PRE, CHAT | {"base": "missing"}], "Step chat.*missing is no folder and no run"),
    ([PRE, CHAT | {"data": "@pre"}], "Step chat, data: @pre is a model"),
    ([PRE, CHAT | {"data": "@pre/../x"}], "Step chat.*is no reference"),
    ([PRE | {"ar_fraction": 0}, CHAT], "Step chat: .*no causal mode"),
    ([PRE, CHAT | {"seq_len": 512}], "Step chat: --seq-len 512 is more than the model's 64"),
    ([PRE, CHAT, SCORE, CHAT | {"name": "last", "base": "@score"}], "Step last, base: @score makes a file"),
    ([PRE, {"name": "r", "stage": "route", "run": "@pre", "query": "a"}], "Step r, run: @pre is no router"),
    ([PRE, CHAT, SCORE | {"data": "notes.txt"}], "Step score: "),
    ([PRE, {"name": "s", "stage": "serve", "run": "@pre"}], "Step s, stage: serve cannot be a step"),
    ([PRE, PRE], "Step pre, name: an earlier step has that name"),
    ([PRE | {"run": "mine"}], "Step pre, run: the pipeline names"),
    ([{"stage": "train_sft"}], "step 1: name: it is needed"),
    ([], "step: "),
]


@pytest.mark.parametrize(("steps", "cause"), MISTAKES)
def test_a_mistake_is_refused_with_its_step_before_anything_runs(tmp_path, workspace, steps, cause):
    assert re.search(cause, pipeline(write_pipeline(tmp_path, *steps, budget=1), status=2)["error"])
    assert not list(workspace.runs.glob("*"))


def test_a_budget_that_is_too_small_is_refused_with_one_that_is_enough(tmp_path, workspace):
    file = write_pipeline(tmp_path, PRE, CHAT, budget=0.0001)
    enough = re.search(r"Give --budget ([\d.]+)\.$", pipeline(file, status=2)["error"])[1]
    assert not list(workspace.runs.glob("*"))
    result = pipeline(file, "--budget", enough)
    assert (result["status"], [step["result"]["steps"] for step in result["steps"]]) == ("finished", [6, 4])
    assert result["usd"] <= float(enough)


SCRIPT = """
import json, os, pathlib
rows = [json.loads(line) for line in open(os.environ["STATICFIRE_DATA"])]
made = [{"prompt": row["prompt"], "response": "the valve"} for row in rows]
pathlib.Path(os.environ["STATICFIRE_RUN_DIR"], "made.jsonl").write_text("\\n".join(map(json.dumps, made)))
"""


def with_a_script(folder, base):
    folder.mkdir(exist_ok=True)
    (folder / "relabel.py").write_text(SCRIPT)
    answer = {"name": "answers", "stage": "generate", "model": str(base), "prompts": "chats.jsonl", "max_new_tokens": 2}
    script = {"name": "fix", "stage": "run_script", "script": "relabel.py", "data": "@answers"}
    return [answer, script, CHAT | {"base": str(base), "data": "@fix/made.jsonl"}]


def test_files_pass_from_generate_through_a_script_to_training(tmp_path, bases, workspace):
    steps = with_a_script(folder := tmp_path / "project", bases())
    result = pipeline(write_pipeline(folder, *steps, budget=1))
    assert result["steps"][2]["result"]["status"] == "finished"
    steps[2] |= {"steps": 2}
    assert by_step(pipeline(write_pipeline(folder, *steps, budget=1)), "reused") == {
        "answers": True,
        "fix": True,
        "chat": False,
    }
    (folder / "relabel.py").write_text("raise SystemExit(3)")
    failed = pipeline(folder / "pipeline.toml", status=1)
    assert "Step fix: relabel.py ended with status 3" in failed["error"]
    assert by_step(failed, "status") == {"answers": "finished", "fix": "failed", "chat": "waiting"}
    assert "p has failed. Step fix" in "\n".join(listing_lines())


def listing_lines():
    from staticfire.cli.listing import runs_lines

    return runs_lines(call("runs", "--local").result)


@pytest.mark.slow
def test_a_dry_run_hands_each_result_on_and_prices_every_step(tmp_path, bases, workspace):
    steps = [
        PRE | {"size": "auto"},
        *with_a_script(tmp_path, bases())[:2],
        CHAT | {"data": "@fix/made.jsonl"},
        SCORE,
        EXPORT,
    ]
    steps[0] = {key: value for key, value in steps[0].items() if key in ("name", "stage", "data", "size")}
    file = write_pipeline(tmp_path, *steps, budget=2)
    result = pipeline(file, "--dry-run")
    assert set(by_step(result, "status").values()) == {"proved"}
    assert result["usd"] == pytest.approx(sum(by_step(result, "usd").values()), abs=1e-5)
    assert 0 < result["usd"] <= 2
    assert [bool(gpu) for gpu in by_step(result, "gpu").values()] == [True] * 5 + [False]
    assert "staticfire launch pipeline --file" in summary(result)
    assert not list(workspace.runs.glob("*"))
    (tmp_path / "relabel.py").write_text(SCRIPT.replace('"response"', '"other"'))
    assert "Step chat: " in pipeline(file, "--dry-run", status=2)["error"]


def test_the_best_trial_of_a_sweep_and_a_stage_of_the_users_are_steps(tmp_path, monkeypatch):
    from staticfire.cloud import stage as stages

    class Count(staticfire.Flags):
        data: str

    def count(config, workspace):
        return staticfire.Result(metrics={"files": len(list(tmp_path.joinpath(config.data).iterdir()))})

    own = staticfire.Stage(name="count", about="Counts.", config=Count, run=count, result=staticfire.Result)
    monkeypatch.setitem(stages.all_stages(), "count", own)
    sweep = PRE | {"stage": "sweep", "trial_stage": "train_diffusion", "vary": "lr=0.01,0.001"}
    result = pipeline(write_pipeline(tmp_path, sweep, CHAT, {"name": "n", "stage": "count", "data": "@chat"}, budget=1))
    assert result["steps"][0]["output"].endswith(f"{result['steps'][0]['result']['best']}/model")
    assert result["metrics"]["files"] > 3
    assert 0 < result["steps"][0]["usd"] == pytest.approx(result["steps"][0]["result"]["usd"], abs=1e-5)


def test_runs_logs_report_config_and_rm_know_a_pipeline(tmp_path, workspace):
    runs = by_step(pipeline(write_pipeline(tmp_path, PRE, CHAT, SCORE, budget=1)), "run")
    listed = next(run for run in call("runs", "--local").result["runs"] if run["run"] == "p")
    assert (listed["status"], listed["step"], listed["steps"], listed["rehearsed_usd"] > 0) == ("finished", 3, 3, True)
    log = call("logs", "p").result["log"]
    assert all(f"== {run}" in log for run in (runs["pre"], runs["chat"]))
    call("report", "p", "--out", page := tmp_path / "report.html")
    assert all(
        part in page.read_text() for part in ("Steps of p", "accuracy", "Training loss", runs["chat"], "of 1 USD")
    )

    (copy := tmp_path / "copy.toml").write_text(call("config", "p").result["toml"])
    assert [step["base"] for step in tomllib.loads(copy.read_text())["step"][1:2]] == ["@pre"]
    assert by_step(pipeline(copy), "run") == runs
    assert sorted(call("rm", "p", "--yes").result["removed"]) == sorted({"p", *runs.values()})


def models(result, home):
    folders = [home / "runs" / step["run"] / "model" for step in result["steps"] if step["stage"].startswith("train")]
    return [next(folder.glob("*.safetensors")).read_bytes() for folder in folders]


@pytest.mark.slow
def test_killed_at_random_moments_it_ends_with_the_same_models_and_repeats_no_finished_step(tmp_path, workspace):
    often = {"steps": 40, "ckpt_every": 10}
    file = write_pipeline(tmp_path / "project", PRE | often, CHAT | often, SCORE, EXPORT, budget=5)
    unbroken = finish(start("pipeline", "--file", file, home=tmp_path / "unbroken")).result
    seconds = sum(step["result"].get("seconds", 0) for step in unbroken["steps"])
    draw = random.Random(0)
    finished = {}

    def note_finished():
        record = workspace.runs / "p" / "config.json"
        for step in json.loads(record.read_text())["config"]["steps"] if record.exists() else ():
            if step["status"] == "finished":
                attempts = step["run"] and len(Ledger.read(workspace.runs / step["run"]).attempts)
                assert finished.setdefault(step["name"], (attempts, step["usd"])) == (attempts, step["usd"])
            else:
                assert step["name"] not in finished

    for number in range(6):
        process = start("pipeline", "--file", file)
        if number % 3 == 2:  # between two steps
            count = len(finished)
            wait_for(lambda: note_finished() or len(finished) > count or process.poll() is not None)  # noqa: B023
        else:
            wait_for(lambda: workspace.is_claimed("runs/p") or process.poll() is not None)  # noqa: B023
            time.sleep(draw.uniform(0.1, 0.7) * seconds)
        process.send_signal(signal.SIGKILL)
        process.communicate()
        note_finished()
    result = finish(start("pipeline", "--file", file)).result
    note_finished()
    assert (result["status"], by_step(result, "run")) == ("finished", by_step(unbroken, "run"))
    assert models(result, workspace.home) == models(unbroken, tmp_path / "unbroken")


@pytest.mark.slow
def test_stop_pauses_the_step_and_its_pass_keeps_the_budget_that_it_was_given(tmp_path, workspace):
    file = write_pipeline(tmp_path, PRE | {"steps": 5000}, CHAT, budget=50)
    process = start("pipeline", "--file", file, "--budget", 5)
    wait_for(lambda: list(workspace.runs.glob("p-pre-*/metrics.jsonl")))
    assert "in use" in pipeline(file, status=2)["error"]
    assert call("stop", "p").result["run_status"] == "paused"
    paused = finish(process).result
    assert by_step(paused, "status") == {"pre": "paused", "chat": "waiting"}
    result = pipeline(write_pipeline(tmp_path, PRE, CHAT, budget=50))
    assert result["budget"] == 5
    assert result["usd"] == pytest.approx(paused["usd"] + sum(by_step(result, "usd").values()), abs=1e-5)
