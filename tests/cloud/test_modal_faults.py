"""What goes wrong at Modal or on the way there, through the real `modal` command and the stand-in."""

import re
import threading

import pytest

from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.runs.folder import RunFolder
from tests.cloud.test_modal import GPU, attempts, cloud, failure_of, launch, result_of, training_container
from tests.running import arguments, training, wait_for

__all__ = ["cloud"]
pytestmark = pytest.mark.slow


def test_a_container_without_cuda_is_paid_for_and_replaced(cloud, text_file):
    cloud.cuda_failures = 1
    assert result_of(cloud, launch(cloud, *training(text_file, run="r", steps=2)))["status"] == "finished"
    assert "Training on" not in cloud.started(GPU)[0].log
    assert [(each["outcome"], each["to_step"]) for each in attempts(cloud)] == [("crashed", 0), ("finished", 2)]
    assert attempts(cloud)[0]["charged_seconds"] > STARTUP_SECONDS

    cloud.cuda_failures = 1
    assert result_of(cloud, launch(cloud, "generate", *arguments(run="r", max_new_tokens=2)))["status"] == "finished"
    first, second = (container.function.timeout_secs for container in cloud.started("use_on_gpu"))
    assert second <= first - STARTUP_SECONDS


def test_the_gpu_check_gives_up_after_three_containers_without_cuda(cloud, tmp_path):
    cloud.cuda_failures = 3
    output = failure_of(launch(cloud, "gpu_check", "--device", "auto", "--out", tmp_path / "check.json"))
    assert "That makes 3 container(s)" in output
    first, second, third = (container.function.timeout_secs for container in cloud.started("check_on_gpu"))
    assert third + STARTUP_SECONDS <= second <= first - STARTUP_SECONDS
    assert not (tmp_path / "check.json").exists()


def test_a_preempted_container_does_not_wait_for_the_hub(cloud, text_file, hub):
    def stall(method, path):
        if "/commit/" in path and len(cloud.started(GPU)) == 1:
            uploading.set()
            released.wait()

    hub.fault, uploading, released = stall, threading.Event(), threading.Event()
    launch(cloud, *training(text_file, run="r", steps="1M", no_compile=True, ckpt_every=20, hf_repo="me/runs"))
    container = training_container(cloud)
    try:
        wait_for(uploading.is_set)
        container.preempt()
        wait_for(lambda: not container.running)
    finally:
        released.set()
    assert attempts(cloud)[0]["outcome"] == "interrupted", "it was killed while it waited"
    assert RunFolder(cloud.volume("runs") / "r").checkpoints.newest_step() >= attempts(cloud)[0]["to_step"] >= 20


def test_a_detached_job_outlives_the_network_and_the_laptop_says_so(cloud, text_file):
    client = launch(cloud, *training(text_file, run="r", steps=2), detach=True)
    wait_for(lambda: cloud.started("prepare_on_cpu"))
    cloud.cut_the_laptop_off()
    output = failure_of(client)
    assert "The job goes on without this machine" in output
    assert re.search(r"`modal app logs ap-\d+`", output)
    assert "Traceback" not in output
    wait_for(cloud.idle)
    assert attempts(cloud)[0]["outcome"] == "finished"


@pytest.mark.parametrize(("gpu", "advice"), [("L4", ""), ("H100", "Add a card")], ids=["declared", "chosen"])
def test_an_account_without_a_payment_method_is_told_so(cloud, text_file, gpu, advice):
    cloud.unpaid_gpus = (gpu,)
    output = failure_of(launch(cloud, *training(text_file, steps=2, gpu=gpu)))
    assert f"add a payment method to use {gpu}" in output
    assert advice in output
    assert "Traceback" not in output
    assert len(cloud.started("conduct")) <= 1, "trying again cannot help"
