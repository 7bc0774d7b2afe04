"""Pipelines, their schedules and promoted names, through the real `modal` command and the stand-in."""

import json
import signal

import pytest

from staticfire.config.storage import verify
from tests.bases import write_rows
from tests.campaign.test_platforms import tick_by_cron
from tests.cloud.test_modal import billed, cloud, failure_of, launch, result_of
from tests.cloud.test_modal_money import command
from tests.pipelines.files import CHAT, EXPORT, GATE, PRE, by_step, labelled, tuning, write_pipeline
from tests.running import ROOT, wait_for

__all__ = ["cloud"]
pytestmark = pytest.mark.slow
TOKEN = "hub-" + "token"


def test_each_step_has_its_own_card_and_the_budget_covers_lost_conductors(cloud, tmp_path):
    (tmp_path / "prompts.txt").write_text("the rocket\na valve\n")
    answers = {"name": "answers", "stage": "generate", "run": "@chat", "prompts": "prompts.txt", "max_new_tokens": 3}
    steps = [PRE | {"gpu": "T4"}, CHAT | {"gpu": "A10"}, answers | {"out": "answers.csv"}, EXPORT | {"out": "model"}]
    file = write_pipeline(tmp_path, *steps, budget=0.5)
    assert "cannot finish the pipeline" in failure_of(launch(cloud, "pipeline", "--file", file, "--budget", 0.05))
    assert not cloud.containers

    words = ["--file", file, "--device", "cpu"]
    client = launch(cloud, "pipeline", *words, detach=True, env={"HF_TOKEN": TOKEN})
    wait_for(lambda: cloud.started("train_diffusion_on_gpu"))
    cloud.started("conduct")[-1].preempt()
    wait_for(lambda: cloud.started("train_sft_on_gpu"))
    client.send_signal(signal.SIGKILL)  # the laptop is closed
    client.communicate()
    wait_for(lambda: cloud.started("export_on_cpu") and cloud.idle(), 300)
    cards = [
        c.function.resources.gpu_config.gpu_type for c in cloud.containers if c.function.resources.gpu_config.count
    ]
    assert cards == ["T4", "A10", "L4"]
    assert not [request for _, request, _ in cloud.requests if TOKEN in str(request)]
    used = sum(billed([container]) * container.seconds for container in cloud.containers)

    containers = len(cloud.containers)
    result = result_of(cloud, launch(cloud, "pipeline", *words))
    assert (result["status"], len(cloud.containers) - containers, used < result["usd"] <= 0.5) == ("finished", 1, True)
    assert "model-F16.gguf" in verify(tmp_path / "model")
    assert (tmp_path / "answers.csv").read_text("utf-8-sig").startswith("prompt,completion,finish_reason")
    assert next(run for run in command(cloud, "runs")["runs"] if run["run"] == "p")["usd"] == result["usd"]
    assert command(cloud, "promote", chat := by_step(result, "run")["chat"], "--as", "prod")["run"] == chat
    assert sorted(command(cloud, "rm", "p", "--yes")["removed"]) == ["p"]


def test_a_schedule_runs_for_new_data_alone_and_a_failed_tick_changes_nothing(cloud, tmp_path, bases):
    write_rows(tmp_path / "test.jsonl", labelled(40, seed=9))
    data = write_rows(cloud.volume("data") / "train.jsonl", labelled(300, seed=1))
    step = tuning(bases(), data="/srv/staticfire/data/train.jsonl", device="cpu")
    file = write_pipeline(tmp_path, step, promote=GATE | {"device": "cpu"}, budget=0.5, schedule="0 3 * * 1")
    client = cloud.start("local_runner.py", "deploy", file, cwd=ROOT, program="python")
    output = "".join(client.communicate(timeout=300))
    assert (client.returncode, "may cost 0.5 USD" in output, list(cloud.schedules().values())) == (
        0,
        True,
        ["0 3 * * 1"],
    ), output

    def one_pass():
        assert tick_by_cron(cloud)["recurring"] == {"pass": "running"}
        wait_for(cloud.idle, 300)
        return json.loads((cloud.volume("runs") / "p" / "result.json").read_text())

    assert tick_by_cron(cloud)["recurring"] == {"pass": "running"}
    first = one_pass()  # this tick finds the first one still at work
    assert (first["promoted"], len(cloud.started("train_sft_on_gpu"))) == (True, 1)
    containers = len(cloud.containers)
    assert tick_by_cron(cloud)["recurring"] == {"pass": "finished"}
    assert len(cloud.containers) == containers + 1

    data.write_text("{broken")
    assert one_pass()["status"] == "failed"
    listed = command(cloud, "runs")
    assert "Step tune" in next(run for run in listed["runs"] if run["run"] == "p")["error"]
    assert [each["run"] for each in listed["promoted"]] == [by_step(first, "run")["tune"]]
    assert not [name for name in command(cloud, "clean", "--yes")["removed"] if name.startswith("uploads/")]
