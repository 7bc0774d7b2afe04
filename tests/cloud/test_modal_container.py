"""An attempt in a rented container: CUDA that does not start, a cluster without RDMA, and the grace period."""

import signal
import sys
import tempfile
import threading
from types import SimpleNamespace

import pytest

from staticfire.cloud.calls import Answer, until_cuda_starts
from staticfire.cloud.launch import inference_seconds
from staticfire.config.workspace import Cluster
from staticfire.costs import meter as grace
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import STARTUP_SECONDS, Grace
from staticfire.costs.prices import Host, Prices
from staticfire.engine.stopping import deferred_signals
from staticfire.runs.folder import RunFolder
from staticfire.runs.hub_store import HubStore
from staticfire.stages.train_diffusion import Config
from staticfire.train import rented_gpu
from staticfire.train.attempt import train_run
from staticfire.train.limits import LEAST_CPU_USD
from staticfire.train.preparation import prepare_run
from staticfire.train.recorder import Snapshot
from staticfire.train.rented_gpu import CudaStartError, on_cuda
from staticfire.train.supervisor import AttemptSupervisor
from tests.running import QUICK, SMALL_MODEL, wait_for
from tests.standins.modal_volumes import container_workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in finds open files in /proc")


@pytest.fixture
def job(text_file, tmp_path, monkeypatch):
    """An opened run, whose `attempt` takes a new container each time."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    home = tmp_path / "volumes"
    asked = Config(data=str(text_file), run="r", steps=6, gpu="L4", max_usd=1, **SMALL_MODEL, **QUICK)
    config = prepare_run(asked, container_workspace(home)[0]).config

    def attempt(cluster=None, **flags):
        workspace, _ = container_workspace(home)
        workspace.cluster = cluster
        return train_run(config.model_copy(update=flags), workspace).as_json()

    run = RunFolder(home / "runs" / "r")
    return SimpleNamespace(
        attempt=attempt, run=run, outcomes=lambda: [a.outcome for a in Ledger.read(run.path).attempts]
    )


def cuda(monkeypatch, starts, count):
    monkeypatch.setattr("torch.cuda.is_available", lambda: starts)
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)


def signal_at(monkeypatch, step, before=lambda: None):
    """Preempt the container once, when its loop reaches this step."""
    check, sent = AttemptSupervisor.check, []

    def checking(supervisor, at):
        if at == step and not sent:
            sent.append(before())
            signal.raise_signal(signal.SIGINT)
        check(supervisor, at)

    monkeypatch.setattr(AttemptSupervisor, "check", checking)


def test_three_containers_without_cuda_are_paid_for_and_end_the_launch(job, monkeypatch):
    cuda(monkeypatch, starts=False, count=1)  # the management library sees a card that the driver cannot open
    for _ in range(2):
        with pytest.raises(CudaStartError):
            job.attempt()
    result = job.attempt()
    assert (result["status"], result["step"], job.outcomes()) == ("failed", 0, ["crashed", "crashed", "failed"])
    assert "CUDA did not start" in result["error"]
    assert result["usd"] > 3 * STARTUP_SECONDS * Prices().usd_per_second("L4")


def test_a_container_needs_all_its_gpus_and_never_falls_back(monkeypatch):
    cuda(monkeypatch, starts=True, count=2)
    assert on_cuda(Config(), 2).device == "cuda"
    assert on_cuda(Config(device="cpu"), 4).device == "cpu"
    with pytest.raises(CudaStartError, match="2 of its 4"):
        on_cuda(Config(), 4)


@pytest.mark.parametrize(("max_usd", "containers"), [(1, 3), (0.075 + LEAST_CPU_USD, 2)])
def test_using_a_model_tries_few_containers_and_keeps_its_cap(max_usd, containers):
    host, timeouts = Host(2, 16), []

    def without_cuda(number, timeout):
        timeouts.append(timeout)
        return Answer(no_cuda="CUDA did not start.", seconds=10)

    error = until_cuda_starts(inference_seconds({"gpu": "L4", "max_usd": max_usd}, host), without_cuda).result.error
    assert (len(timeouts), f"CUDA did not start. That makes {containers} " in error) == (containers, True)
    at_worst = (containers - 1) * (STARTUP_SECONDS + 10) + STARTUP_SECONDS + timeouts[-1]
    assert at_worst * Prices().usd_per_second("L4", host=host) + LEAST_CPU_USD <= max_usd


@pytest.mark.parametrize("has_library", [False, True])
def test_a_cluster_without_rdma_is_refused_and_not_retried(job, monkeypatch, has_library):
    cuda(monkeypatch, starts=True, count=8)
    monkeypatch.setattr(rented_gpu, "_VERBS_LIBRARY", "libmissing.so.1")
    if has_library:
        monkeypatch.setattr(
            rented_gpu.ctypes, "CDLL", lambda name: SimpleNamespace(ibv_get_device_list=lambda count: 0)
        )
    error = job.attempt(Cluster(0, ["127.0.0.1"] * 2))["error"]
    assert error.startswith(f"This cluster has no RDMA: {'libibverbs finds no' if has_library else 'libmissing'}")
    assert job.outcomes() == ["failed"]


@pytest.mark.parametrize(("bytes_per_second", "step"), [(100e6, 3), (1e3, 0)], ids=["fits", "too large"])
def test_a_preemption_saves_only_what_it_has_time_for(job, monkeypatch, bytes_per_second, step):
    monkeypatch.setattr(grace, "_ASSUMED_BYTES_PER_SECOND", bytes_per_second)
    signal_at(monkeypatch, 3)
    result = job.attempt(device="cpu")
    assert (result["status"], result["step"], job.outcomes()) == ("interrupted", step, ["interrupted"])
    assert ("too little time" in result["message"]) == (step == 0)


def test_a_save_that_is_under_way_ends_and_no_second_one_starts(job, monkeypatch):
    writing, decided, write, allows = threading.Event(), threading.Event(), Snapshot.write, Grace.allows_save

    def slow_write(snapshot, folder):
        writing.set()
        decided.wait()
        write(snapshot, folder)

    def deciding(self, under_way):
        self.save_seconds, self.clock = 20, lambda: self._idle_at  # one fits in the 30 seconds, and two do not
        self._signalled_at = self.clock()
        try:
            return allows(self, under_way)
        finally:
            decided.set()

    monkeypatch.setattr(Snapshot, "write", slow_write)
    monkeypatch.setattr(Grace, "allows_save", deciding)
    signal_at(monkeypatch, 5, before=lambda: wait_for(writing.is_set))
    assert job.attempt(device="cpu", ckpt_every=4)["step"] == 4


def test_the_grace_period_counts_from_the_signal_and_a_measured_save_replaces_the_assumption():
    clock = SimpleNamespace(now=0.0)
    timer = Grace(3_000_000_000, clock=lambda: clock.now)
    assert not timer.allows_save(under_way=False)
    clock.now = 10
    timer.saved()
    with deferred_signals() as signals:
        timer.watch_signals()
        signal.raise_signal(signal.SIGINT)
    clock.now = 24
    assert (signals, timer.allows_save(under_way=False)) == ([signal.SIGINT], True)
    clock.now = 26
    assert not timer.allows_save(under_way=False)


def test_the_next_container_uploads_the_last_checkpoint_that_a_preemption_kept_from_the_hub(job, monkeypatch):
    def preempted_while_taking(*arguments, take=Snapshot.take):
        signal.raise_signal(signal.SIGINT)
        return take(*arguments)

    uploaded = []
    monkeypatch.setattr(HubStore, "push", lambda _, run_id, staged: uploaded.append(staged.name))
    monkeypatch.setattr(Snapshot, "take", preempted_while_taking)
    assert (job.attempt(device="cpu", hf_repo="me/runs")["step"], uploaded) == (6, [])
    assert job.attempt(device="cpu", hf_repo="me/runs")["status"] == "finished"
    assert uploaded == ["step_000000000006"]
