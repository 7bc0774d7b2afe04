"""XLA. The dense batches are tested anywhere; the rest needs torch_xla, and `make test-xla` runs it."""

import importlib.util

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from staticfire.cloud.stage import find_stage
from staticfire.config.flags import build_config
from staticfire.data.corpus.folder import Corpus
from staticfire.engine import xla
from staticfire.engine.stopping import Stop
from staticfire.engine.task import Share
from staticfire.models.base import Base
from staticfire.runs.folder import RunFolder
from staticfire.train.job import TrainingJob
from staticfire.train.supervisor import AttemptSupervisor
from tests.bases import refusal, stage
from tests.running import SMALL_MODEL

torch_xla = importlib.import_module("torch_xla") if importlib.util.find_spec("torch_xla") else None
if torch_xla:
    xla.open_xla()  # before any backward pass, because autograd counts the devices once
needs_xla = pytest.mark.skipif(not torch_xla, reason="needs torch_xla: make test-xla")


@pytest.fixture(params=["hybrid", "rows", "causal", "answers"])
def job(request, text_file, pairs_file, bases):
    """A batch of 7 fills neither the cores nor the micro-batches."""
    hybrid = SMALL_MODEL | {"data": text_file, "mode_embedding": True}
    name, flags = {
        "hybrid": ("train_diffusion", hybrid),
        "rows": ("train_diffusion", hybrid | {"full_sequence": True, "optimizer": "adamw"}),
        "causal": ("train_lm", {"data": text_file, "base": bases("llama"), "seq_len": 16, "optimizer": "muon"}),
        "answers": ("train_lm", {"data": pairs_file, "base": bases("gpt2"), "response_only": True}),
    }[request.param]
    return name, flags | {"batch": 7, "micro_batch": 4, "log_every": 1, "eval_tokens": 256}


def test_dense_batches_have_one_shape_and_the_usual_loss_and_gradients(job, workspace):
    stage(job[0], run="r", steps=1, **job[1])
    record = RunFolder(workspace.runs / "r").record()
    resumed = TrainingJob.resuming(build_config(find_stage(job[0]).config, {}), record)
    resumed = resumed.but(base=record.base and Base.of_record(record.base, workspace.data))
    task, outcomes = resumed.task.build(Corpus.open(workspace.data / record.data_name)), []
    for weight in task.model.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    for share in (Share(7), Share.on_cores(3, 4)):
        task.model.zero_grad()
        loss, totals = map(sum, zip(*map(task.loss, task.micro_batches(5, share)), strict=True))
        loss.backward()
        outcomes.append([loss, totals, *(weight.grad for weight in task.model.parameters())])
    torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-4)
    batches = [batch for step in range(5) for batch in task.micro_batches(step, share)]
    assert len({tuple(tensor.shape for tensor in vars(batch).values()) for batch in batches}) == 1


def test_what_xla_cannot_do_is_refused(text_file, pairs_file):
    assert "and not train_sft" in refusal("train_sft", data=pairs_file, device="xla")
    assert "--low-memory does not apply" in refusal("train_diffusion", device="xla", low_memory=True)
    assert "XLA only trains" in refusal("generate", run="r", device="xla")
    if not torch_xla:
        assert "needs torch_xla" in refusal("train_diffusion", data=text_file, device="xla")


@needs_xla
def test_a_run_moves_to_xla_and_back_and_compiles_only_at_first(job, workspace, monkeypatch):
    from torch_xla.debug import metrics

    check, compiled = AttemptSupervisor.check, {}

    def pausing(self, step):
        compiled[step] = (metrics.metric_data("CompileTime") or [0])[0]
        if step == pause_at:
            raise Stop("paused", "hours", "")
        check(self, step)

    flags = job[1] | {"steps": 30, "eval_every": 8}
    stage(job[0], run="whole", device="cpu", **flags)
    monkeypatch.setattr(AttemptSupervisor, "check", pausing)
    for device, pause_at in [("cpu", 5), ("xla", 25), ("cpu", None)]:
        assert stage(job[0], run="moved", device=device, **flags).result["step"] == (pause_at or 30)
    assert compiled[12] == compiled[24] > compiled[4], "twelve steps and an evaluation compile nothing"
    assert not [name for name in metrics.counter_names() if name.startswith("aten::") and "scalar_dense" not in name]

    whole, moved = (RunFolder(workspace.runs / name) for name in ("whole", "moved"))
    curves = [[v for row in run.metrics() for k, v in row.items() if k.endswith("loss")] for run in (whole, moved)]
    print(f"The loss curves differ by {np.abs(np.subtract(*curves)).max():.2g} at most.")
    np.testing.assert_allclose(*curves, atol=1e-4)
    torch.testing.assert_close(
        *(load_file(run.model / "model.safetensors") for run in (whole, moved)), atol=1e-3, rtol=0
    )


@needs_xla
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("job", ["hybrid", "causal"], indirect=True)
def test_a_run_finishes_on_every_core(job, precision):
    ran = stage(job[0], device="xla", steps=3, precision=precision, **job[1])
    on_cpu = stage(job[0], device="cpu", steps=3, run="cpu", **job[1]).result
    assert ran.result["metrics"]["ar_val_loss"] == pytest.approx(on_cpu["metrics"]["ar_val_loss"], rel=0.02)
    assert ("4 core(s)" in ran.stderr, bool(ran.result["samples"])) == (True, True)
    assert "devices=[4,1]" in torch_xla._XLAC._get_xla_sharding_spec(xla.spread(torch.ones(8, 3)))
