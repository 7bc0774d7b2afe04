"""Kaggle's limits, its TPU image and a kernel's log, through the real client and the stand-in."""

import functools
import json
import os
import signal
import time

import pytest

from staticfire.campaign.platforms import kaggle_account
from staticfire.campaign.platforms.kernel import REPORT_PREFIX
from staticfire.campaign.platforms.on_kaggle import last_words, newest_progress
from staticfire.campaign.spec import PlatformSpec
from staticfire.campaign.status import status_lines
from staticfire.data.corpus import folder as corpus
from staticfire.data.preview import Preview
from staticfire.train.builders import TextData
from tests.campaigns import campaign, kaggle, write_campaign
from tests.running import SMALL_MODEL, wait_for

__all__ = ["kaggle"]
GPU, TPU = {"kind": "kaggle"}, {"kind": "kaggle", "accelerator": "tpu"}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def logged_in(kaggle):
    """The client reads its login when it is imported, and these tests run it in their own process."""
    from kaggle import api

    api.authenticate()


def report(phase, at, **figures):
    return REPORT_PREFIX + json.dumps({"phase": phase, "time": at} | figures)


def test_a_log_is_read_up_to_a_current_report_and_no_further():
    def log():
        yield from ["pip says", report("training", 100, step=1), REPORT_PREFIX + '{"phase": "tra']
        yield "half a line" + report("training", 990, step=7, from_a_later_release=True)
        raise AssertionError("a running kernel's log never ends")

    assert newest_progress(log(), now=1000).step == 7
    assert newest_progress([report("starting", 1), "a warning"], now=1000).phase == "starting"
    assert newest_progress(["nothing of ours"], now=1000) is None
    assert last_words(["a", "b", "", "c", report("training", 1), "d", report("ending", 2), "Kaggle's"]) == "b | c | d"


@pytest.mark.parametrize(("platform", "hours"), [(GPU, 12), (TPU, 9)])
def test_the_longest_session_ends_before_its_kernel_is_killed(kaggle, tmp_path, text_file, platform, hours):
    platform = platform | {"session_hours": hours}
    result = campaign("tick", write_campaign(tmp_path, text_file, platforms=[platform])).result
    assert result["status"] == "running", result["message"]
    timeout = int(kaggle.pushed[0].request["sessionTimeoutSeconds"])
    assert hours * 3600 - 900 < PlatformSpec(**platform).session_seconds < timeout < hours * 3600


def test_a_session_that_its_upload_has_used_up_is_not_started(kaggle, tmp_path, text_file, monkeypatch):
    file = write_campaign(tmp_path, text_file, platforms=[GPU])
    later = functools.partial(monkeypatch.setattr, time, "time", functools.partial(float, time.time() + 13 * 3600))
    monkeypatch.setattr(kaggle_account.KaggleAccount, "await_dataset", lambda self, slug: later())
    assert ("took the job's whole session" in campaign("tick", file).stderr, kaggle.pushed) == (True, [])


@pytest.mark.parametrize(("data_tokens", "status", "cause"), [(101e9, 2, "take 202.0 GB"), (None, 0, "take 300.0 GB")])
def test_a_plan_refuses_data_that_kaggle_cannot_hold(tmp_path, text_file, monkeypatch, data_tokens, status, cause):
    monkeypatch.setattr(TextData, "preview", lambda *_: Preview(300, data_tokens, False, ""))
    platforms = [GPU | {"tokens_per_second": 1e9}]
    ran = campaign("plan", write_campaign(tmp_path, text_file, tokens="150B", platforms=platforms))
    assert (ran.status, cause in ran.stderr, "Kaggle holds 200 GB" in ran.stderr) == (status, True, True)


def test_too_much_data_is_refused_before_any_upload_and_kaggles_own_reason_is_heard(
    kaggle, tmp_path, text_file, monkeypatch
):
    file, kaggle.private_bytes = write_campaign(tmp_path, text_file, platforms=[GPU]), 1000
    message = campaign("tick", file).result["message"]
    assert ("exceed your quota" in message, "login" in message) == (True, False)
    kaggle.private_bytes = 1e9
    monkeypatch.setattr(kaggle_account, "PRIVATE_DATASET_BYTES", 1000)
    campaign("resume", file)
    assert ("private data sets at most" in campaign("tick", file).result["message"], kaggle.datasets) == (True, {})


def test_a_silent_kernel_is_reported_and_keeps_its_lease(kaggle, tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(kaggle_account, "_LOG_QUIET_SECONDS", 1)
    campaign("tick", file := write_campaign(tmp_path, text_file, platforms=[GPU]))
    (kernel,) = kaggle.pushed
    os.killpg(kernel.process.pid, signal.SIGSTOP)
    (kernel.folder / "log").unlink()
    (kernel.folder / "log").write_text(report("training", time.time() - 3600, step=7) + "\n")
    result = campaign("tick", file).result
    assert (result["status"], result["progress"]["step"], result["progress"]["silent"]) == ("running", 7, True)


@slow
def test_a_kernel_with_many_shards_is_followed_and_ends_a_job_that_hangs(kaggle, tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(corpus, "ShardWriter", functools.partial(corpus.ShardWriter, shard_tokens=100))
    campaign("tick", file := write_campaign(tmp_path, text_file, 10**6, {"ckpt_every": 5}, platforms=[GPU]))
    (kernel,) = kaggle.pushed
    assert sum(map(len, kaggle.datasets.values())) > 100

    wait_for(lambda: '"phase": "training"' in kernel.log or kernel.process.poll() is not None)
    wait_for(lambda: any(kernel.folder.glob("tmp/*/runs/*/checkpoints/*/manifest.json")))
    kernel.interrupt_training(signal.SIGSTOP)
    for action in ("status", "tick"):
        result = campaign(action, file).result
        assert (result["step"], result["progress"]["step"] > 0, result["progress"]["silent"]) == (0, True, False)
    assert f"the job was at step {result['progress']['step']:,} of 1,000,000" in "\n".join(status_lines(result))
    kaggle.queued = True
    assert campaign("status", file).result["progress"]["phase"] == "queued"
    kaggle.queued, kaggle.down = False, True
    ran = campaign("status", file)
    assert (ran.status, ran.result["status"], "progress is unknown" in ran.stderr) == (0, "running", True)
    kaggle.down = False

    wait_for(lambda: kernel.skip_an_hour() or time.sleep(0.1) or kernel.process.poll() == 0)
    campaign("pause", file)
    result = campaign("tick", file).result
    assert (result["step"] > 0, result["jobs"][0]["note"].startswith("It hung")) == (True, True)


@slow
def test_a_crash_is_explained_by_the_end_of_its_log(kaggle, tmp_path, text_file):
    campaign("tick", file := write_campaign(tmp_path, text_file, 10**6, platforms=[GPU]))
    (kernel,) = kaggle.pushed
    wait_for(lambda: "tokens/s" in kernel.log)
    kernel.interrupt_training(signal.SIGKILL)
    kernel.process.wait()
    message = campaign("tick", file).result["message"]
    assert ("exited with status -9. Its log ends:" in message, "tokens/s" in message) == (True, True)
    assert "NbConvertApp" not in message


@slow
def test_a_pretrained_model_trains_on_the_tpu_image_after_its_torch_is_replaced(kaggle, tmp_path, text_file, bases):
    flags = dict.fromkeys(SMALL_MODEL) | {"base": bases(), "seq_len": 16, "batch": 4}
    file = write_campaign(tmp_path, text_file, 2, flags, stage="train_lm", platforms=[TPU])
    campaign("tick", file)
    (kernel,) = kaggle.pushed
    kernel.process.wait()
    assert campaign("tick", file).result["status"] == "finished"
    installed = {path.name.removesuffix(".dist-info") for path in kernel.folder.glob("image/*.dist-info")}
    assert installed == {"torch-2.9.0", "torch_xla-2.9.0", "bystander-1.0", "pip-25.0"}
