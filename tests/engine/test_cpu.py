"""What a run chooses for itself on a CPU: its threads, its precision, and whether it compiles."""

import math

import psutil
import pytest
import torch
import torch.nn.functional as F

from staticfire.config.errors import InputError
from staticfire.engine import compiling, cpu
from staticfire.engine.compiling import repays_on_cpu
from staticfire.engine.hardware import choose_hardware, deterministic_kernels
from staticfire.stages.train_diffusion import Config
from staticfire.train import cpu_settings
from staticfire.train.cpu_settings import set_for_cpu
from staticfire.train.job import TrainingJob
from staticfire_kernels.fused_attention import fused_attention
from tests.running import task_builder, train

LONG = 3000
"""Steps of `--size tiny`."""


def chosen(steps=LONG, earlier=None, **flags):
    config = Config(**flags)
    with set_for_cpu(
        choose_hardware("cpu", config.precision), TrainingJob.of(config), steps, earlier or {}
    ) as hardware:
        return torch.get_num_threads(), hardware.precision


@pytest.fixture
def eight_cores(monkeypatch):
    """Takes how busy each is, in each sample."""
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(cpu, "usable_cores", lambda: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(8)

    def busy(*samples):
        waiting = list(samples)
        monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: waiting.pop(0) if waiting[1:] else waiting[0])

    yield busy
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("samples", "threads"),
    [
        ([[2] * 8], 8),
        ([[100] * 5 + [0] * 3], 3),
        ([[50] * 8], 4),
        ([[100] * 8], 1),
        ([[100] * 8, [0] * 8], 8),  # a short burst
        ([[0] * 8 + [100] * 8], 8),  # on cores that this process may not use
    ],
)
def test_threads_follow_the_cores_that_are_free(eight_cores, samples, threads):
    eight_cores(*samples)
    assert (chosen()[0], torch.get_num_threads()) == (threads, 8)


def test_a_resume_the_users_setting_and_deterministic_all_ignore_the_load(eight_cores, monkeypatch):
    eight_cores([100] * 8)
    earlier = {"device": "cpu", "precision": "fp32", "cores": 8, "threads": 5}
    assert (chosen(earlier=earlier)[0], chosen(earlier=earlier | {"cores": 64})[0]) == (5, 1)
    assert chosen(deterministic=True)[0] == 8
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert chosen()[0] == 8


@pytest.mark.parametrize(
    ("speedup", "options", "precision"),
    [
        (3.0, {}, "bf16"),
        (3.0, {"steps": None}, "bf16"),
        (1.2, {}, "fp32"),
        (3.0, {"steps": 10}, "fp32"),
        (3.0, {"d_model": 64}, "fp32"),
        (3.0, {"precision": "fp32"}, "fp32"),
        (3.0, {"deterministic": True}, "fp32"),
        (3.0, {"earlier": {"device": "cpu", "precision": "fp32"}}, "fp32"),
        (1.2, {"earlier": {"device": "cpu", "precision": "bf16"}, "steps": 10}, "bf16"),
        (0.2, {"earlier": {"device": "cpu", "precision": "bf16"}}, "fp32"),
        (1.2, {"earlier": {"device": "cuda", "precision": "bf16"}}, "fp32"),
    ],
    ids=str,
)
def test_bf16_is_taken_where_it_is_faster_and_kept_on_a_resume(monkeypatch, speedup, options, precision):
    monkeypatch.setattr(cpu, "bf16_speedup", lambda: speedup)
    assert chosen(**options)[1] == precision


def test_a_run_that_chose_bf16_says_so_and_learns_what_fp32_does(text_file, monkeypatch):
    monkeypatch.setattr(cpu, "bf16_speedup", lambda: 3.0)
    monkeypatch.setattr(cpu_settings, "_LEAST_BF16_WIDTH", 0)
    monkeypatch.setattr(cpu_settings, "_LEAST_BF16_FLOPS", 0)
    low, wide = (train(text_file, run=each, steps=20, device="cpu", precision=each) for each in ("auto", "fp32"))
    assert ("), bf16" in low.stderr, "), fp32" in wide.stderr) == (True, True)
    for name in ("ar_val_loss", "diffusion_val_loss"):
        assert low.result["metrics"][name] == pytest.approx(wide.result["metrics"][name], rel=0.01)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_in_bf16_has_the_gradients_of_fp32(masked):
    torch.manual_seed(0)
    low = [torch.randn(2, 3, 20, 8).bfloat16().requires_grad_() for _ in range(3)]
    wide = [each.detach().float().requires_grad_() for each in low]
    bias = torch.zeros(2, 1, 20, 20).masked_fill(torch.rand(2, 1, 20, 20) < 0.3, -math.inf) if masked else None
    fused_attention(*low, bias.bfloat16() if masked else None, causal=not masked).float().square().sum().backward()
    F.scaled_dot_product_attention(*wide, bias, is_causal=not masked).square().sum().backward()
    for found, expected in zip(low, wide, strict=True):
        assert (found.grad - expected.grad).norm() < 0.02 * expected.grad.norm()


def test_compiling_repays_a_long_run_on_text_that_its_limits_let_run():
    text = task_builder(Config(size="tiny")).workload()
    examples = task_builder(Config(size="tiny"), row_tokens=50).workload()
    cases = [(text, 1465, 2, math.inf), (text, 300, 1, math.inf), (text, 1e6, 1, 60), (examples, 1e6, 1, math.inf)]
    assert [repays_on_cpu(*case) for case in cases] == [True, False, False, False]


def test_a_machine_without_a_compiler_does_not_try(text_file, monkeypatch):
    monkeypatch.setattr(compiling, "CPU_COMPILE_SECONDS", 0)
    monkeypatch.setenv("CXX", "no-such-compiler")
    ran = train(text_file, steps=2, device="cpu")
    assert (ran.status, "ompil" in ran.stderr) == (0, False)


@pytest.mark.slow
def test_a_run_that_repays_it_compiles_unasked(text_file, monkeypatch):
    monkeypatch.setattr(compiling, "CPU_COMPILE_SECONDS", 0)
    ran = train(text_file, steps=2, device="cpu")
    assert (ran.status, ", compiled" in ran.stderr, "failed" in ran.stderr) == (0, True, False)


def test_a_kernel_that_cannot_be_deterministic_is_named():
    with pytest.raises(InputError, match="needs put_, which"), deterministic_kernels():
        torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))
    assert not torch.are_deterministic_algorithms_enabled()
