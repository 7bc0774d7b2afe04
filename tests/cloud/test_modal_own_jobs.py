"""train_custom and run_script through the Modal stand-in."""

# ruff: noqa: F811

import json
import signal

import pytest

from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Prices
from staticfire.train.limits import LEAST_CPU_USD
from tests.bases import stage
from tests.cloud.test_modal import attempts, cloud, failure_of, launch, result_of  # noqa: F401
from tests.features.scripts.test_run_script import COUNTS, EXAMPLE, HEAD
from tests.running import ROOT, arguments, logged_steps, wait_for, weights

pytestmark = pytest.mark.slow


def short_cap(seconds):
    """On so dear a card, what preparing leaves of its own allowance adds hardly any time."""
    return {"gpu": "B200", "max_usd": Prices().usd_per_second("B200") * (2 * STARTUP_SECONDS + seconds) + LEAST_CPU_USD}


def test_a_task_survives_a_kill_and_stops_under_a_cap(cloud, text_file, workspace):
    flags = {"task": ROOT / "examples" / "byte_lstm.py", "data": text_file, "steps": 250, "ckpt_every": 20, "width": 32}
    client = launch(cloud, "train_custom", *arguments(run="r", **flags))
    wait_for(lambda: max(logged_steps(cloud.volume("runs") / "r"), default=0) > 40)
    cloud.started("train_custom_on_gpu")[0].signal(signal.SIGKILL)
    assert result_of(cloud, client)["step"] == 250
    assert [attempt["outcome"] for attempt in attempts(cloud)] == ["lost", "finished"]
    stage("train_custom", run="r", **flags)
    assert weights(cloud.volume("runs") / "r") == weights(workspace.runs / "r")

    capped = result_of(cloud, launch(cloud, "train_custom", *arguments(**flags | {"steps": "1B"} | short_cap(22))))
    assert (capped["status"], capped["reason"], capped["step"] > 0) == ("paused", "max_usd", True)
    assert capped["usd"] <= short_cap(22)["max_usd"]


def test_the_trainer_example_survives_a_kill(cloud, text_file, tmp_path):
    files = cloud.volume("runs") / "r" / "script" / "files"
    flags = EXAMPLE | {"requirements": EXAMPLE["script"].with_name("requirements.txt"), "data": text_file, "run": "r"}
    client = launch(cloud, "run_script", *arguments(**flags, args="--steps 1000000", save_seconds=20))
    wait_for(lambda: any(files.glob("checkpoint-*/trainer_state.json")), 240)
    cloud.started("run_script_on_gpu")[0].signal(signal.SIGKILL)
    wait_for(lambda: any("'loss'" in each.log for each in cloud.started("run_script_on_gpu")[1:]), 240)
    assert cloud.start("stop", "r", cwd=ROOT, program="staticfire").wait(120) == 0

    assert result_of(cloud, client)["status"] == "paused"
    assert [attempt["outcome"] for attempt in attempts(cloud)] == ["lost", "paused"]
    assert "Resuming from checkpoint-" in cloud.started("run_script_on_gpu")[1].log
    assert any("pip install" in line for line in cloud.declared()["run_script_on_gpu"].commands_under_the_mount_root)
    fetching = cloud.start("runs", "--fetch", "r", "--out", tmp_path / "out", cwd=ROOT, program="staticfire")
    assert fetching.wait(120) == 0
    assert "Resuming from checkpoint-" in (tmp_path / "out" / "output.log").read_text()
    assert any((tmp_path / "out" / "files").glob("checkpoint-*/model.safetensors"))


def test_a_script_saves_at_its_cap(cloud, tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "train.py").write_text(HEAD + COUNTS)
    flags = {"script": folder / "train.py", "run": "r", "save_seconds": 2} | short_cap(36)
    result = result_of(cloud, launch(cloud, "run_script", *arguments(**flags)))
    assert (result["status"], result["reason"], result["usd"] <= flags["max_usd"]) == ("paused", "max_usd", True)
    assert (cloud.volume("runs") / "r" / "script" / "files" / "count").read_text() == "1"


def test_a_script_saves_at_a_preemption_and_its_own_failure_is_not_retried(cloud, tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "data.txt").write_text("rows")
    held_open = "held = open(os.environ['STATICFIRE_DATA']), open(folder / 'log', 'a')\n"
    (folder / "train.py").write_text(HEAD + held_open + COUNTS + "sys.exit(f'failed on {held[0].read()}')")
    client = launch(cloud, "run_script", *arguments(script=folder / "train.py", data=folder / "data.txt", run="r"))
    first = wait_for(lambda: cloud.started("run_script_on_gpu"))[0]
    wait_for(lambda: (first.root / "log").exists() and "attempt 0" in first.log)
    first.preempt()

    assert "failed on rows" in failure_of(client)
    assert [attempt["outcome"] for attempt in attempts(cloud)] == ["interrupted", "failed"]
    assert len(cloud.started("run_script_on_gpu")) == 2
    run = cloud.volume("runs") / "r"
    assert (run / "script" / "output.log").read_text() == "attempt 0\nattempt 1\nfailed on rows\n"
    assert json.loads((run / "result.json").read_text())["status"] == "failed"
