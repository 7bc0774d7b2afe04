"""train_drafter through the real `modal` command and the stand-in."""

import pytest

from tests.bases import stage
from tests.cloud.test_modal import cloud, launch, result_of
from tests.features.drafting.test_train_drafter import SMALL
from tests.running import arguments, wait_for

__all__ = ["cloud"]


@pytest.mark.slow
def test_a_preempted_drafter_keeps_its_answers_and_ends_as_a_local_one(cloud, bases, pairs_file):
    recipe = {"base": bases(), "data": pairs_file, "run": "r", "steps": 60, "log_every": 2} | SMALL
    client = launch(cloud, "train_drafter", *arguments(**recipe))
    container = wait_for(lambda: cloud.started("train_drafter_on_gpu"))[0]
    metrics = container.views["vo-staticfire-runs"].folder / "r" / "metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.stat().st_size)
    container.preempt()
    result = result_of(cloud, client)
    _, second = cloud.started("train_drafter_on_gpu")
    log = (second.views["vo-staticfire-runs"].folder / "r" / "log.txt").read_text()
    assert "Resuming from step" in log and log.count("Answered prompts 1 to 8 ") == 1
    assert result["metrics"] == stage("train_drafter", **recipe).result["metrics"]
