"""Schedules, the optimiser and the choice of hardware."""

from types import SimpleNamespace

import pytest
import torch

from staticfire.config.errors import InputError
from staticfire.engine.flags import RecipeFlags
from staticfire.engine.hardware import choose_hardware
from staticfire.engine.optimizer import MuonAdamW, orthogonalize
from staticfire.engine.schedule import Schedule
from staticfire.stages.train_diffusion import Config
from tests.running import task_builder


def factors(schedule):
    return [schedule.factor(step) for step in range(schedule.steps)]


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
        ("restarts", [0.5, 1, 1, 0.5, 1, 0.5]),
    ],
)
def test_schedules(decay, expected):
    schedule = Schedule.plan(RecipeFlags(decay=decay, cycles=2, warmup=0.3), 6)
    assert factors(schedule) == pytest.approx(expected, abs=1e-4)
    assert factors(Schedule.plan(RecipeFlags(decay=decay), 1)) == [1]


def test_a_raised_target_keeps_the_past_and_warms_up_to_the_longer_curve():
    short = Schedule.plan(RecipeFlags(warmup=0.1), 100)
    extended, longer = factors(short.extended(100, 300)), factors(Schedule("linear", 3, 10, [[0, 300]]))
    assert extended[:100] == factors(short)
    assert extended[99:110] == sorted(extended[99:110])
    assert extended[109:] == pytest.approx(longer[109:])


@pytest.mark.parametrize("shape", [(3, 16, 40), (2, 40, 16)])
def test_newton_schulz_brings_singular_values_near_one(shape):
    values = torch.linalg.svdvals(orthogonalize(torch.randn(shape, generator=torch.Generator().manual_seed(0))))
    assert 0.6 < values.min() <= values.max() < 1.25


def trained(make_optimizers):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(a, b, bias=False) for a, b in [(8, 24), (24, 8), (8, 24)]))
    start, inputs, optimizer = (
        [p.detach().clone() for p in model.parameters()],
        torch.randn(64, 8),
        make_optimizers(model),
    )
    for _ in range(5):
        model(inputs).sin().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([(p.detach() - before).flatten() for p, before in zip(model.parameters(), start, strict=True)])


@pytest.mark.parametrize(
    ("muon", "reference", "tolerance"),
    [
        (False, lambda model: torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.95), 1e-10, 0.1), 1e-4),
        # PyTorch's Muon rounds to bf16.
        (True, lambda model: torch.optim.Muon(model.parameters(), 0.01, 0.1, adjust_lr_fn="match_rms_adamw"), 0.05),
    ],
)
def test_the_optimizer_takes_pytorchs_steps(muon, reference, tolerance):
    def ours(model):
        optimizer = MuonAdamW(model, dict(model.named_parameters()) if muon else (), 0.1)
        return SimpleNamespace(step=lambda: optimizer.step(0.01, 0), zero_grad=optimizer.zero_grad)

    expected = trained(reference)
    assert (trained(ours) - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(
    ("capability", "precision"), [((6, 0), "fp32"), ((7, 5), "fp16"), ((8, 9), "bf16"), ((9, 0), "bf16")]
)
def test_a_gpu_gets_the_precision_that_it_does_natively(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    hardware = choose_hardware("auto", "auto")
    assert (hardware.device.type, hardware.precision) == ("cuda", precision)
    assert ("loss scaling" in str(hardware)) == (precision == "fp16")
    with pytest.raises(InputError, match="has 1 CUDA"):
        choose_hardware("cuda:1", "auto")


@pytest.mark.parametrize(
    ("flags", "batch", "lr"),
    [
        ({"tokens": 102_400}, 4, 0.012),
        ({"tokens": 614_400}, 8, 0.014),
        ({"steps": 5}, 16, 0.017),
        ({"size": "base", "tokens": "2B"}, 64, 0.0043),
        ({"size": "base", "epochs": 2}, 2, 0.0043),
        ({"tokens": 102_400, "recipe_version": 1}, 8, 0.0084),
        ({"size": "base", "tokens": "2B", "recipe_version": 1}, 128, 0.0026),
        ({"tokens": "1B", "batch": 3, "lr": 0.5}, 3, 0.5),
    ],
)
def test_the_default_batch_and_rate_follow_the_target_and_the_width(flags, batch, lr):
    config = task_builder(Config(**flags)).filled(1024, None, train_tokens=1e6).config
    assert (config.batch, config.lr) == (batch, lr)
