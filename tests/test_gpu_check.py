"""`make gpu-check`: it loses nothing when it is cut off, names absent peers, and calibrates the dry run."""

import pytest

from benchmarks import card_parts, gpu_check, measuring, sft, step
from benchmarks.defaults import speed_of
from staticfire.costs.plan import plan_for
from staticfire.costs.prices import Prices
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.runs.results import known_speeds, remember_check

HANGS_AFTER_ONE_RESULT = """
import sys, time
from pathlib import Path
from staticfire.config.storage import write_json
write_json(Path(sys.argv[-1]), {"step": {"figure": 1}})
time.sleep(600)
"""


def test_a_part_that_is_cut_off_keeps_the_results_that_it_had(tmp_path, monkeypatch):
    (tmp_path / "hanging.py").write_text(HANGS_AFTER_ONE_RESULT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpu_check, "_command", lambda *_: ["hanging"])
    now, written = [0.0], []
    monkeypatch.setattr(gpu_check, "time", type("Clock", (), {"monotonic": lambda: now[0], "sleep": lambda _: None}))

    def after_result(report):
        written.append((report["status"], dict(report["benchmarks"])))
        now[0] += gpu_check.SECONDS if report["benchmarks"] else 0

    report = gpu_check.gpu_check("cpu", after_result=after_result)
    assert ("unfinished", {"step": {"figure": 1}}) in written
    assert [part["status"] for part in report["parts"].values()] == ["timed out", *["not run"] * 5]
    assert (report["status"], report["benchmarks"]) == ("failed", {"step": {"figure": 1}})


def test_a_peer_that_is_not_installed_is_named_and_skipped(monkeypatch):
    monkeypatch.setattr(sft, "not_installed", lambda *_: measuring.not_installed("torch", "no_such_peer"))
    *_, result = sft.measure_offline(choose_hardware("cpu", "auto"), toy=True)
    assert list(result["rows_per_second"]) == [sft.OURS]
    assert "Skipped TRL, defaults: no_such_peer not installed." in sft.lines(result)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"ar_fraction": 1}], ids=["hybrid", "causal"])
def test_the_plain_loop_has_the_default_recipes_loss(flags):
    result = step.measure(choose_hardware("cpu", "auto"), step.TOY | flags, rounds=1, compiled=False)
    assert (result["losses_agree"], result["model"]["tied"], result["model"]["qk_norm"]) == (True, False, True)


def test_the_checks_speeds_price_that_card_and_no_other(workspace):
    job, steps = step.decided(step.ON_A_CARD["base"])
    card = Hardware(None, "bf16", "NVIDIA H100 80GB HBM3")
    remember_check({"benchmarks": {"step": {"speed": speed_of(job, card, 0.2)}, "resume": {}}}, workspace)
    h100, l4 = (
        plan_for(job.task.workload(), steps, job.with_flags(gpu=gpu).config, Prices(), known_speeds(workspace))
        for gpu in ("H100", "L4")
    )
    assert (h100.basis, l4.basis) == ("measured", "assumed")
    assert h100.hours[0] < steps * 0.2 / 3600 < h100.hours[1]


@pytest.mark.gpu
def test_the_timed_parts_take_the_cards_own_paths(monkeypatch):
    monkeypatch.setattr("benchmarks.sft._STEPS_OF_A_JOB", 3)
    for module in (sft, card_parts.grpo):  # the peers are not the simulated card's to prove
        monkeypatch.setattr(module, "not_installed", lambda *_: "it is left out")
    card, results = choose_hardware("cuda", "auto"), {}
    for part in ("step", "lora", "decoding", "grpo"):
        results |= dict(card_parts.MEASURES[part](card, True))
    assert (results["step"]["losses_agree"], "CUDA graphs" in results["step"]["loops"]["Ours"]["layout"]) == (
        True,
        True,
    )
    assert {results[part]["speed"]["device"] for part in ("step", "lora")} == {card.name}
    assert min(speed["median"] for speed in results["decoding"]["tokens_per_second"].values()) > 0
    assert results["grpo"]["seconds"]["Ours"][0] > 0
