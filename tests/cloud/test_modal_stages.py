"""The stages beside train_diffusion, through the real `modal` command and the stand-in."""

import pickle

import pytest

from staticfire.config.storage import verify
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Prices
from staticfire.runs.folder import RunFolder
from tests.bases import stage, write_rows
from tests.cloud.test_modal import cloud, failure_of, launch, result_of
from tests.features.preferences.test_train_dpo import preferences
from tests.features.rewards.test_train_grpo import reward_flags
from tests.running import ROOT, arguments, training, wait_for
from tests.standins.hub_server import Repo
from tests.systems import write_system

__all__ = ["cloud"]
pytestmark = pytest.mark.slow


def remote(cloud, name, env=None, **flags):
    return result_of(cloud, launch(cloud, name, *arguments(**flags), env=env))


def gpu_of(cloud, function):
    return cloud.started(function)[-1].function.resources.gpu_config.gpu_type


def test_sft_from_the_hub_is_preempted_published_used_and_continued(cloud, hub, bases, pairs_file, text_file, tmp_path):
    hub.repos["me/base"] = Repo(commits=[{path.name: path.read_bytes() for path in bases().iterdir()}])
    recipe = {"data": pairs_file, "run": "r", "steps": 80, "batch": 4, "lr": 0.01}
    client = launch(cloud, "train_sft", *arguments(base="me/base", publish="me/tuned", **recipe), env=hub.environment)
    container = wait_for(lambda: cloud.started("train_sft_on_gpu"))[0]
    requests = len(hub.requests)
    wait_for((container.views["vo-staticfire-runs"].folder / "r" / "metrics.jsonl").exists)
    container.preempt()
    result = result_of(cloud, client)
    assert (gpu_of(cloud, "train_sft_on_gpu"), len(cloud.started("train_sft_on_gpu"))) == ("A10", 2)
    assert not [path for _, path in hub.requests[requests:] if "me/base" in path], "only the CPU half downloads"
    assert result["metrics"] == stage("train_sft", base=bases(), **recipe).result["metrics"]
    assert (result["published"], b'base_model: "me/base"' in hub.repos["me/tuned"].files["README.md"]) == (
        "me/tuned",
        True,
    )

    (prompts := tmp_path / "prompts.txt").write_text("the rocket\nvalve --help\n")
    flags = {"run": "r", "prompts": prompts, "max_new_tokens": 5}
    assert remote(cloud, "generate", max_usd=0.1, **flags)["text"] == stage("generate", **flags).result["text"]
    seconds = cloud.started("use_on_gpu")[0].function.timeout_secs
    assert 0.07 < (seconds + STARTUP_SECONDS) * Prices().usd_per_second("L4") < 0.1

    assert remote(cloud, "train_lm", base="r", data=text_file, steps=2, seq_len=32)["status"] == "finished"
    assert gpu_of(cloud, "train_lm_on_gpu") == "A100"


def test_a_reward_file_travels_and_marks_the_run_against_its_base(cloud, scheduler_base, tmp_path):
    flags = reward_flags(tmp_path, scheduler_base) | {"run": "r", "steps": 3, "temperature": 3, "generations": 16}
    result = remote(cloud, "train_grpo", **flags)
    assert result["metrics"] == stage("train_grpo", **flags).result["metrics"]
    asked = {"run": "r", "data": flags["data"], "metric": flags["reward"], "max_new_tokens": 4, "eval_rows": 20}
    result = remote(cloud, "evaluate", **asked)
    assert result["metrics"] == stage("evaluate", **asked).result["metrics"]
    assert (cloud.volume("runs") / result["fetch"].removeprefix("modal volume get staticfire-runs ")).is_file()


def test_dpo_in_4_bits_gives_the_local_figures(cloud, bases, tmp_path):
    flags = {"data": write_rows(tmp_path / "pairs.jsonl", preferences(40)), "base": bases(), "steps": 3, "batch": 4}
    expected = stage("train_dpo", load_in_4bit=True, **flags).result["metrics"]
    assert remote(cloud, "train_dpo", load_in_4bit=True, **flags)["metrics"] == expected


def test_no_gpu_starts_for_what_cannot_work_and_an_export_is_fetched(cloud, text_file, tmp_path):
    result_of(cloud, launch(cloud, *training(text_file, run="first", steps=2)))
    for name, flags, cause in [
        ("generate", {"run": "frist"}, "Did you mean first?"),
        ("evaluate", {"run": "first", "max_usd": 0.01}, "does not cover starting L4"),
        ("generate", {"run": "first", "mode": "speculative", "draft_tokens": 2}, "needs a train_drafter run"),
    ]:
        assert cause in failure_of(launch(cloud, name, *arguments(**flags)))
    assert not cloud.started("use_on_gpu")

    files = remote(cloud, "export", run="first", gguf="Q8_0")["files"]
    assert not gpu_of(cloud, "export_on_cpu")
    words = ["runs", "--fetch", "first", "--export", "--out", tmp_path / "fetched"]
    client = cloud.start("local_runner.py", *words, cwd=ROOT, program="python")
    assert client.wait() == 0
    assert {*verify(tmp_path / "fetched"), "manifest.json"} == files.keys()


def test_the_scheduler_pipeline_outlives_its_laptop_under_one_cap(cloud, scheduler_base, tmp_path):
    data = write_system(tmp_path / "data", 40, settings={"model": {"name": str(scheduler_base)}})
    flags = {"data": data, "run": "r", "steps": 2, "max_usd": 1, "gguf": "Q8_0", "simulator": "world-model"}
    client = launch(cloud, "train_scheduler", *arguments(strategist_flags="warm_rows=8 batch=2", **flags), detach=True)
    wait_for(lambda: cloud.started("prepare_on_cpu"))
    client.kill()
    runs = cloud.volume("runs")
    wait_for((runs / "r" / "export" / "model-Q8_0.gguf").exists, 300)
    assert (gpu_of(cloud, "train_world_model_on_gpu"), gpu_of(cloud, "train_strategist_on_gpu")) == ("A10", "A100")
    assert "world_unparsed" in RunFolder(runs / "r").result()["metrics"]
    spent = RunFolder(runs / "r-world").result()["usd"]
    jobs = [pickle.loads(request.pipelined_inputs[0].input.args)[0][0] for request in cloud.sent("FunctionMap")]
    caps = {job["stage"]: job["flags"]["max_usd"] for job in jobs}
    assert 0.85 < caps["train_strategist"] < 1 - spent, "some is kept for the export"
    assert spent + RunFolder(runs / "r").result()["usd"] + caps["export"] == pytest.approx(1, abs=1e-5)
    assert "warm_start" in remote(cloud, "evaluate", run="r", data=data)["policies"]
