"""When a run compiles, and that compiling never costs a run."""

import time

import pytest
import torch

from staticfire.engine import autotune, compiling
from staticfire.engine.compiling import CompileHeartbeat, repays_compiling
from staticfire.train import compilation
from tests.bases import save_base, stage
from tests.running import train


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def test_a_gpu_run_compiles_unasked_once_that_pays_and_sooner_with_a_cache():
    cases = [("cuda", 250), ("cuda", 100), ("cuda", 100, True), ("cuda", 30, True), ("cpu", 1e9)]
    assert [repays_compiling(*case) for case in cases] == [True, False, True, False, False]


@pytest.mark.gpu
def test_a_run_that_proves_slow_begins_to_compile_and_a_resume_goes_on_so(text_file, monkeypatch):
    monkeypatch.setattr(compilation, "seconds_at_least", lambda *_: 0)
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 1e-9)
    monkeypatch.setattr(autotune, "fastest", lambda candidates, timings: candidates[-1])
    whole = {"device": "cuda", "full_sequence": True}  # block attention would add graphs of its own
    ran = train(text_file, run="r", steps=6, log_every=2, **whole)
    assert ("From step 5 on: compiled" in ran.stderr, ", compiled" in ran.stderr) == (True, False)
    assert (torch._dynamo.utils.counters["stats"]["unique_graphs"], "Compiling failed" in ran.stderr) == (2, False)
    assert ", compiled" in train(text_file, run="r", steps=8, **whole).stderr


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        pytest.param("cpu", {}, marks=pytest.mark.slow),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"grad_ckpt": True, "lora_dropout": 0.1}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_bases_layers_share_a_few_graphs_whatever_the_rows(pairs_file, tmp_path, device, flags):
    flags = flags | {"data": pairs_file, "base": save_base(tmp_path / "base", num_hidden_layers=9), "device": device}
    eager, compiled = (stage("train_sft", run=f"r{on}", steps=5, batch=4, compile=on, **flags) for on in (None, True))
    assert "Compiling failed" not in compiled.stderr
    assert 3 <= torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 8
    losses = (ran.result["metrics"]["ar_val_loss"] for ran in (eager, compiled))
    assert next(losses) == pytest.approx(next(losses), rel=0.01)


def test_a_run_goes_on_eagerly_if_the_compiler_fails(text_file, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", broken)
    ran = train(text_file, steps=2, compile=True, device="cpu")
    assert (ran.status, "Compiling failed" in ran.stderr, "no C compiler" in ran.stderr) == (0, True, True)


def test_the_heart_beats_while_pytorch_compiles_and_only_then():
    beats = []
    heartbeat = CompileHeartbeat(lambda: beats.append(1))

    def slow_backend(graph, inputs):
        while len(beats) < 2:
            time.sleep(0.01)
        return graph

    assert not beats
    torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1))
    assert not heartbeat._thread.is_alive()
    heartbeat.close()
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert len(beats) == 2
