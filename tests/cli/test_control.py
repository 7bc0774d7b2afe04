"""`logs`, `stop` and `rm` on this machine, and what `runs` and `report` make of broken runs."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from staticfire.cli.listing import runs_lines
from tests.bases import stage
from tests.running import QUICK, call, finish, logged_steps, start, train, training, wait_for


def listed():
    return {run["run"]: run for run in call("runs", "--local").result["runs"]}


@pytest.fixture
def running(text_file, workspace):
    process = start(*training(text_file, run="r", steps=100_000, ckpt_every=20))
    with ThreadPoolExecutor() as reader:  # or else its pipe fills up
        process.ran = reader.submit(finish, process)
        wait_for(lambda: "step 50/" in call("logs", "r").result.get("log", ""))
        yield process
        process.kill()


@pytest.mark.slow
def test_a_running_run_is_followed_used_refused_removal_and_stopped_with_a_save(running, workspace):
    follower = start("logs", "r", "--follow")
    assert (listed()["r"]["status"], listed()["r"]["seconds_left"] > 0) == ("running", True)
    assert "Using the checkpoint" in stage("generate", run="r", prompt="the", max_new_tokens=2).stderr
    assert "`stop r` saves" in call("rm", "r", "--yes").result["error"]
    stopped, result = call("stop", "r").result, running.ran.result().result
    assert (result["status"], result["reason"], stopped["step"]) == ("paused", "stop", result["step"])
    assert result["step"] >= logged_steps(workspace.runs / "r")[-1]
    log = finish(follower).result["log"]
    assert ("step 10/100000" in log, log.splitlines()[-1].startswith("Run r paused")) == (True, True)
    assert not call("stop", "r").result["was_running"]
    assert call("train_diffusion", "--run", "r", "--pause-at", 1e-5).result["reason"] == "pause_at"


@pytest.mark.slow
def test_a_killed_run_is_lost_at_once(running):
    running.kill()
    running.ran.result()
    assert listed()["r"]["status"] == "lost"


def test_runs_shows_what_tells_runs_apart(text_file):
    result = train(text_file, run="r", steps=4, lr=0.004).result
    run = listed()["r"]
    assert run["held_out"] == {"metric": "ar_bits_per_byte", "value": result["metrics"]["ar_bits_per_byte"]}
    header, row = runs_lines({"runs": [run]})
    assert (row[header.index("LR") :].split()[0], row[header.index("Started") :][:2]) == ("0.004", "20")


def test_rm_asks_says_what_it_frees_and_keeps_what_another_run_needs(text_file, workspace, monkeypatch):
    train(text_file, run="parent", steps=2)
    stage("train_diffusion", data=text_file, base="parent", run="child", steps=1, batch=2, **QUICK)
    assert "needed by child" in call("rm", "parent", "--yes").result["error"]
    assert "Did you mean child?" in call("rm", "chuld").result["error"]
    assert "There is no run" in call("rm", "../data", "--yes").result["error"]

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "Give --yes" in call("rm", "child").result["error"]
    monkeypatch.setattr("sys.stdin", Terminal("\ny\n"))
    assert (call("rm", "child").result["removed"], listed().keys()) == ([], {"child", "parent"})
    size = sum(path.stat().st_size for path in workspace.runs.rglob("*") if path.is_file())
    removed = call("rm", "parent", "child")
    assert (removed.result["freed_bytes"], "frees" in removed.stderr, listed()) == (size, True, {})


def test_a_damaged_ledger_costs_only_its_own_figures_and_no_chart_is_empty(text_file, workspace, tmp_path):
    for name in "abc":
        train(text_file, run=name, steps=2)
    (workspace.runs / "a" / "ledger.json").write_text('{"attem')
    (workspace.runs / "c" / "config.json").write_text("{")
    ran = call("report", "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (ran.status, "a: a ledger is damaged" in page, "leaves c out" in ran.stderr) == (0, True, True)
    assert ("Nothing recorded" in page, "Spend (USD)" in page, "Learning rate" in page) == (False, False, True)
    assert (listed()["a"]["status"], listed()["a"]["usd"], listed()["b"]["usd"]) == ("finished", None, 0)
