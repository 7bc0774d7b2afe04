"""What makes a step fast or lean, and that none of it changes the result."""

import contextlib
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from staticfire.costs.plan import make_plans
from staticfire.costs.prices import Prices
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import prepare_corpus
from staticfire.engine.hardware import choose_hardware
from staticfire.engine.optimizer import _Averages
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout
from staticfire.runs.folder import RunFolder
from staticfire.stages.train_diffusion import Config
from staticfire.train.recorder import Snapshot
from staticfire_kernels import attention
from tests.running import SMALL_MODEL, logged_steps, summary, task_builder, train, wait_for, weights

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def trainer(text_file, workspace):
    corpus = prepare_corpus(DataFlags(data=str(text_file)), workspace, 300, 2)

    def make(layout, device="cpu", precision="fp32", **flags):
        config = Config(**SMALL_MODEL | flags)
        return Trainer(task_builder(config).build(corpus), config, choose_hardware(device, precision), layout)

    return make


def after(trainer, steps):
    for _ in range(steps):
        trainer.advance(0.003)
    return {name: tensor.detach().clone() for name, tensor in trainer.optimizer.parameters.items()}


@pytest.mark.parametrize("device", DEVICES)
def test_activation_checkpointing_changes_nothing(trainer, device):
    torch.testing.assert_close(
        *(after(trainer(Layout(4, grad_ckpt=on), device), 4) for on in (False, True)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_one_compilation_serves_every_layer_mode_and_mask_count(trainer, device):
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    # Micro-batches that are causal, mixed, masked and padded.
    flags = {"batch": 5, "ar_fraction": 0.45, "full_sequence": True}
    compiled = trainer(Layout(2, compiled=True), device, **flags)
    ours = after(compiled, 12)
    compiled.evaluate(100)
    compiled.require_sound()
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (2, {})
    torch.testing.assert_close(ours, after(trainer(Layout(5), device, **flags), 12), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_choice_to_compile_and_its_cache_are_kept_for_a_resume(text_file, workspace):
    torch._dynamo.reset()
    assert ", compiled" in train(text_file, run="r", steps=2, compile=True).stderr
    (cache,) = (workspace.cache / "compiled").iterdir()
    assert torch.compiler.load_cache_artifacts(cache.read_bytes()).inductor_artifacts
    cache.write_bytes(b"damaged")
    resumed = train(text_file, run="r", steps=4)
    assert (", compiled" in resumed.stderr, "Compiling afresh" in resumed.stderr, resumed.status) == (True, True, 0)
    assert ", compiled" not in train(text_file, run="other", steps=2, device="cpu").stderr


class NoReading(TorchDispatchMode):
    """Refuses what would make a host wait for a GPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not function.__name__.startswith(("_local_scalar_dense", "nonzero", "masked_select", "item")), function
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def no_waiting_for(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with NoReading():
            yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_step_never_reads_the_device(trainer, device, precision, monkeypatch):
    # FlexAttention cannot run under a dispatch mode, and Dynamo would skip it from then on. test_on_cuda.py watches it.
    monkeypatch.setattr("staticfire_kernels.attention._flex", attention._dense)
    subject = trainer(Layout(3), device, precision, low_memory=True, mode_embedding=True)
    subject.advance(0.003)  # checks the kernel once
    with no_waiting_for(device):
        subject.advance(0.003)
    assert subject.take_losses()["ar_loss"] > 0


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_in_fp16_skips_the_whole_step_and_lowers_the_scale(trainer, device):
    subject = trainer(Layout(4), device, "fp16")
    subject.loss_scale.value.fill_(256)
    before = after(subject, 3)
    state = {name: tensor.clone() for name, tensor in subject.optimizer.state.items()}
    subject.loss_scale.value.fill_(2.0**24)
    subject.optimizer.parameters["norm.weight"].register_hook(lambda gradient: gradient * torch.inf)
    torch.testing.assert_close(after(subject, 1), before, atol=0, rtol=0)
    torch.testing.assert_close(subject.optimizer.state, state, atol=0, rtol=0)
    assert (subject.loss_scale.value, subject.take_losses()["skipped_steps"]) == (2.0**23, 1)


def overflowing(monkeypatch, steps):
    """Through a tensor, which is all that a CUDA graph reads anew at each step."""
    advance, clip, overflows = Trainer.advance, Trainer._clip, {}

    def marked(trainer, *arguments):
        device = trainer.hardware.device
        overflows.setdefault(device, torch.tensor(False, device=device)).fill_(trainer.step in steps)
        advance(trainer, *arguments)

    monkeypatch.setattr(Trainer, "advance", marked)
    monkeypatch.setattr(Trainer, "_clip", lambda trainer: (*clip(trainer)[:2], overflows[trainer.hardware.device]))


@pytest.mark.parametrize("device", DEVICES)
def test_skipped_steps_are_shown_and_counted_across_a_resume(text_file, monkeypatch, device):
    overflowing(monkeypatch, {0, 2, 5})
    assert "2 skipped" in train(text_file, run="r", steps=4, precision="fp16", device=device).stderr
    result = train(text_file, run="r", steps=8, precision="fp16", device=device).result
    assert (result["metrics"]["skipped_steps"], "3 step(s) overflowed" in summary(result, "train_diffusion")) == (
        3,
        True,
    )


@pytest.mark.parametrize(("steps", "stopped_by"), [(10, "9 of 10 steps"), (1000, "29 of 30 steps")])
def test_a_run_that_does_little_but_skip_fails(text_file, monkeypatch, steps, stopped_by):
    overflowing(monkeypatch, range(1, 1000))
    ran = train(text_file, steps=steps, precision="fp16", device="cpu", log_every=10)
    assert (ran.status, stopped_by in ran.result["error"], "--precision fp32" in ran.result["error"]) == (1, 1, 1)


def test_stochastic_rounding_keeps_changes_that_nearest_rounding_drops():
    generator = torch.Generator().manual_seed(0)
    nearest = stochastic = torch.tensor([1.0, -1.0]).repeat(500, 1).bfloat16()
    for _ in range(1000):
        nearest = (nearest.float() + 3e-4).bfloat16()
        averages = _Averages([stochastic], generator)
        averages.values[0] += 3e-4
        averages.store()
    assert nearest.float().mean(0).tolist() == [1, -1]
    assert stochastic.float().mean(0).tolist() == pytest.approx([1.3, -0.7], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_low_memory_halves_the_state_learns_alike_and_resumes_exactly(text_file, workspace, optimizer):
    flags = {"steps": 60, "ckpt_every": 30, "eval_every": 60, "optimizer": optimizer, "device": "cpu"}
    full, low = (train(text_file, run=name, low_memory=name == "low" or None, **flags) for name in ("full", "low"))
    assert low.result["metrics"]["ar_val_loss"] == pytest.approx(full.result["metrics"]["ar_val_loss"], rel=0.02)
    last = {name: RunFolder(workspace.runs / name).checkpoints.path(60) for name in ("full", "low")}
    assert (last["low"] / "optimizer.safetensors").stat().st_size < 0.55 * (
        last["full"] / "optimizer.safetensors"
    ).stat().st_size
    expected = weights(workspace.runs / "low")
    (last["low"] / "manifest.json").unlink()
    assert "Resuming from step 30" in train(text_file, run="low", **flags).stderr
    assert weights(workspace.runs / "low") == expected


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_alter_it(text_file, workspace, monkeypatch):
    train(text_file, run="plain", steps=9, ckpt_every=5, device="cpu")
    write, advance, reached = Snapshot.write, Trainer.advance, threading.Event()

    def slow_write(self, folder):
        wait_for(reached.is_set, seconds=30)
        write(self, folder)

    def watched_advance(self, *arguments):
        advance(self, *arguments)
        if self.step == 8:
            reached.set()

    monkeypatch.setattr(Snapshot, "write", slow_write)
    monkeypatch.setattr(Trainer, "advance", watched_advance)
    assert train(text_file, run="r", steps=9, ckpt_every=5, log_every=1, device="cpu").status == 0
    saved = (RunFolder(workspace.runs / name).checkpoints.path(5) / "model.safetensors" for name in ("plain", "r"))
    assert len({path.read_bytes() for path in saved}) == 1
    assert logged_steps(workspace.runs / "r") == list(range(1, 10))


def plan_on(gpu, **flags):
    config = Config(gpu=gpu, **flags)
    return next(plan for plan in make_plans(task_builder(config).workload(), 100, config, Prices()) if plan.gpu == gpu)


def test_the_planner_reaches_for_recomputation_low_memory_and_sharding_only_when_needed():
    assert task_builder(Config(size="xl")).workload().parameters == pytest.approx(1.37e9, rel=0.01)
    assert not plan_on("L4", size="base").grad_ckpt
    assert (plan_on("L4", size="xl").fits, plan_on("L4", size="xl").grad_ckpt) == (True, True)
    assert not plan_on("L4", size="xl", optimizer="adamw").fits
    assert plan_on("L4", size="xl", optimizer="adamw", low_memory=True).fits
    assert not plan_on("A100:4", size="base").fsdp
    assert plan_on("A100:4", size="xl", d_model=3072, d_ff=8192, n_layers=32).fsdp
