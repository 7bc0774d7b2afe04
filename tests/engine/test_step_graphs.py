"""A step that is replayed as a CUDA graph does what an eager one does."""

import pytest
import torch

from benchmarks.operations import count
from staticfire.data.preview import Preview
from staticfire.engine import step_graphs
from staticfire.engine.hardware import choose_hardware
from staticfire.engine.stopping import Stop
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout
from staticfire.stages import train_diffusion, train_dpo, train_lm, train_sft
from staticfire.train.identity import with_base
from staticfire.train.job import TrainingJob
from tests.bases import pairs, save_base, write_rows
from tests.running import SMALL_MODEL

pytestmark = pytest.mark.gpu

LR = 0.002


@pytest.fixture
def build(workspace, bases, text_file, pairs_file, tmp_path):
    preferences = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "no pump"} for row in pairs()]
    text, tuned = {"data": str(text_file)}, {"base": str(bases()), "batch": 4}
    jobs = {
        "hybrid": (train_diffusion, text | SMALL_MODEL),
        "causal": (train_diffusion, text | SMALL_MODEL | {"ar_fraction": 1, "low_memory": True}),
        "full sequence": (train_diffusion, text | SMALL_MODEL | {"full_sequence": True}),
        "hybrid on examples": (train_diffusion, SMALL_MODEL | {"data": str(pairs_file), "seq_len": 64}),
        "lm": (train_lm, text | tuned | {"seq_len": 16}),
        "sft": (train_sft, tuned | {"data": str(pairs_file)}),
        "dpo": (train_dpo, tuned | {"data": str(write_rows(tmp_path / "preferences.jsonl", preferences))}),
    }

    def trainer(job, layout, precision="fp32", **flags):
        module, defaults = jobs[job]
        asked = with_base(TrainingJob.of(module.Config(**defaults | flags)), workspace)
        corpus = asked.data.prepare(workspace)
        job = asked.task.for_data(Preview.of(corpus))
        return Trainer.build(lambda: job.task.build(corpus), job.config, choose_hardware("cuda", precision), layout)

    return trainer


def weights_of(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.optimizer.parameters.values()]).cpu()


def take_steps(trainer, steps):
    for _ in range(steps):
        trainer.advance(LR / (1 + trainer.step % 3))  # a graph must not keep the rate that it was captured with
    return weights_of(trainer)


@pytest.mark.parametrize("rows", [4, 2], ids=["whole", "accumulated"])
@pytest.mark.parametrize("job", ["hybrid", "causal", "full sequence", "hybrid on examples", "lm", "sft", "dpo"])
def test_graphs_end_with_the_eager_weights_and_losses(build, job, rows):
    eager, graphed = (build(job, Layout(rows, graphed=on)) for on in (False, True))
    start = weights_of(eager)
    expected, found = (take_steps(trainer, 12) for trainer in (eager, graphed))
    assert (graphed.layout.graphed, len(graphed.graphs) > 0) == (True, True)
    assert (found - expected).norm() < 0.01 * (expected - start).norm()
    assert graphed.take_losses() == pytest.approx(eager.take_losses(), rel=1e-3)


@pytest.mark.parametrize("job", ["hybrid", "sft"])
@pytest.mark.parametrize("options", [{"compiled": True}, {"grad_ckpt": True}], ids=str)
def test_graphs_hold_compiled_and_recomputed_blocks(build, job, options):
    eager, graphed = build(job, Layout(4)), build(job, Layout(4, graphed=True, **options))
    start = weights_of(eager)
    expected, found = (take_steps(trainer, 8) for trainer in (eager, graphed))
    assert graphed.layout == Layout(4, graphed=True, **options)
    assert (found - expected).norm() < 0.01 * (expected - start).norm()


def test_dropout_draws_anew_in_each_replay_and_as_an_eager_step_would(build):
    replayed, padded = (build("sft", Layout(4, graphed=True), lora_dropout=0.5) for _ in range(2))
    padded.graphs.can_replay = lambda batches: False
    torch.testing.assert_close(take_steps(replayed, 8), take_steps(padded, 8), atol=1e-4, rtol=0)
    assert len(replayed.graphs) > 0


@pytest.mark.parametrize("job", ["hybrid", "lm", "sft", "dpo"])
def test_a_steady_step_launches_little_beside_its_graph_and_the_graphs_stop_growing(build, job):
    trainer = build(job, Layout(4, graphed=True), "auto")
    take_steps(trainer, 60)
    graphs = len(trainer.graphs)
    take_steps(trainer, 30)
    assert len(trainer.graphs) <= min(graphs + 1, 8)
    launched = count(lambda: trainer.advance(LR), trainer.hardware.device)
    assert (launched["operations"] < 30, launched["synchronisations"]) == (True, 0)


def test_further_shapes_run_eagerly_once_there_are_too_many_graphs(build, monkeypatch):
    monkeypatch.setattr(step_graphs, "MOST_GRAPHS", 1)
    eager, graphed = (build("sft", Layout(4, graphed=on)) for on in (False, True))
    torch.testing.assert_close(take_steps(graphed, 20), take_steps(eager, 20), atol=1e-3, rtol=0)
    assert len(graphed.graphs) == 1


def test_a_stop_between_two_micro_batches_leaves_no_trace(build):
    stopped, undisturbed = (build("hybrid", Layout(2, graphed=True)) for _ in range(2))
    take_steps(stopped, 5)
    checks = iter([None, Stop("paused", "max_usd", "The cap is reached.")])

    def check():
        if stop := next(checks):
            raise stop

    with pytest.raises(Stop):
        stopped.advance(LR, check)
    torch.testing.assert_close(take_steps(stopped, 3), take_steps(undisturbed, 8), atol=1e-4, rtol=0)
    assert stopped.take_losses() == pytest.approx(undisturbed.take_losses(), rel=1e-4)


@pytest.mark.parametrize("rows", [4, 2], ids=["whole", "accumulated"])
def test_a_replay_that_overflows_skips_its_step_and_lowers_the_scale(build, rows):
    trainer = build("causal", Layout(rows, graphed=True), "fp16")
    trainer.loss_scale.value.fill_(256)
    before = take_steps(trainer, 3)
    trainer.loss_scale.value.fill_(2.0**24)
    assert torch.equal(take_steps(trainer, 1), before)
    assert (trainer.loss_scale.value.item(), trainer.take_losses()["skipped_steps"]) == (2.0**23, 1)
    trainer.loss_scale.value.fill_(256)
    assert not torch.equal(take_steps(trainer, 1), before)
    assert len(trainer.graphs) > 0


def test_a_step_that_reads_the_card_goes_on_without_graphs_and_says_so(build, capsys):
    eager, reading = (build("hybrid", Layout(4, graphed=on)) for on in (False, True))
    reading.task.model.norm.register_forward_hook(lambda module, inputs, output: output * bool(output.any()))
    torch.testing.assert_close(take_steps(reading, 6), take_steps(eager, 6), atol=1e-3, rtol=0)
    assert (reading.layout.graphed, "cannot be a CUDA graph" in capsys.readouterr().err) == (False, True)


@pytest.mark.parametrize(("family", "changes"), [("mixtral", {"num_local_experts": 4}), ("gpt2", {"attn_pdrop": 0.1})])
def test_a_model_whose_shapes_cannot_be_padded_takes_no_graphs(build, tmp_path, family, changes):
    base = str(save_base(tmp_path / family, family, **changes))
    assert not build("lm", Layout(4, graphed=True), base=base).layout.graphed


def test_a_rehearsal_leaves_no_trace(build):
    rehearsing, plain = (build("dpo", Layout(4, graphed=True)) for _ in range(2))
    for _ in range(4):
        rehearsing.rehearse()
        rehearsing.rehearse()
        take_steps(rehearsing, 1)
    torch.testing.assert_close(weights_of(rehearsing), take_steps(plain, 4), atol=1e-4, rtol=0)
    assert rehearsing.take_losses() == pytest.approx(plain.take_losses(), rel=1e-4)
