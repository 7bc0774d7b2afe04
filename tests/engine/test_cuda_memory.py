"""What a run holds on a card, and that it survives running out of memory at any allocation."""

import gc
import itertools

import pytest
import torch

from staticfire.data.flags import DataFlags
from staticfire.data.prepare import prepare_corpus
from staticfire.data.preview import Preview
from staticfire.engine.hardware import choose_hardware
from staticfire.engine.placement import Placement
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout
from staticfire.models.base import find_base, with_weights
from staticfire.models.causal.loading import load_model
from staticfire.stages import train_diffusion, train_lm, train_sft
from staticfire.train.job import TrainingJob
from staticfire.train.loop import Loop
from staticfire.train.recorder import Snapshot
from tests.bases import save_base, stage, write_rows
from tests.running import SMALL_MODEL, call, prose, train, weights

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": 8192}


@pytest.fixture
def trainer_for(workspace):
    def build(module, data, layout, base=None, **flags):
        job = TrainingJob.of(module.Config(**flags))
        if base:
            job = job.but(base=with_weights(find_base(str(base), workspace)))
        corpus = prepare_corpus(DataFlags(data=str(data)), workspace, 300 * (not base), 2, job.data.needs())
        job = job.task.for_data(Preview.of(corpus))
        build.workload = job.task.workload()
        return Trainer.build(lambda: job.task.build(corpus), job.config, choose_hardware("cuda", "auto"), layout)

    return build


@pytest.fixture
def quick_collections():
    """Each failure collects garbage, which need not look at what is alive already."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def state_of(trainer):
    scale = trainer.loss_scale
    return trainer.optimizer.parameters | trainer.optimizer.state | vars(scale) | {"totals": trainer.loss_totals}


@pytest.mark.usefixtures("quick_collections")
@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("T4", {"qk_norm": False, "ar_fraction": 1}),  # the time grows with the square of a step's allocations
        ("L4", {"optimizer": "adamw", "low_memory": True, "recipe_version": 1}),
        ("H100", {"lora_rank": 2}),
    ],
)
def test_a_step_survives_running_out_of_memory_at_each_allocation(
    simulate, trainer_for, text_file, pairs_file, tmp_path, model, flags
):
    card, layout = simulate(model), Layout(2)
    if "lora_rank" in flags:
        base = save_base(tmp_path / "base", num_hidden_layers=1)
        trainer = trainer_for(train_sft, pairs_file, layout, base, batch=2, **flags)
    else:
        trainer = trainer_for(train_diffusion, text_file, layout, **SMALL_MODEL | {"n_layers": 1, "batch": 2} | flags)
    trainer.loss_scale.value.fill_(256)
    trainer.advance(0.003)
    before = {name: tensor.detach().cpu() for name, tensor in state_of(trainer).items()}

    def step(failing):
        with torch.no_grad():
            for name, tensor in state_of(trainer).items():
                tensor.copy_(before[name])
        trainer.step = 1
        trainer.use_layout(layout)
        first = card.registers.allocations
        card.fail_allocation(failing)
        trainer.advance(0.003)
        return card.registers.allocations - first, {n: t.detach().cpu().float() for n, t in state_of(trainer).items()}

    (allocations, expected), start = step(0), {name: tensor.float() for name, tensor in before.items()}
    assert allocations > 100
    for failing in range(1, allocations + 1):
        # A leaner layout rounds differently. A step that was taken twice, or not at all, is off by its whole size.
        for name, values in step(failing)[1].items():
            assert (values - expected[name]).norm() <= 0.4 * (expected[name] - start[name]).norm(), (failing, name)


@pytest.mark.usefixtures("quick_collections")
def test_a_save_survives_running_out_of_memory_at_each_allocation(simulate, text_file, workspace, monkeypatch):
    card, save, flags = simulate("L4"), Loop._save, {"steps": 2, "n_layers": 1, "device": "cuda"}
    flags |= {"full_sequence": True}  # blocks would only lengthen the pass that checks the weights
    train(text_file, run="plain", **flags)
    taken, take = [], Snapshot.take
    monkeypatch.setattr(Snapshot, "take", lambda *arguments: taken.append(take(*arguments)) or taken[-1])

    def save_failing_everywhere(loop):
        with monkeypatch.context() as patch:
            patch.setattr(loop.recorder, "checkpoint", lambda snapshot: None)
            for failing in itertools.count(1):
                card.fail_allocation(failing)
                save(loop)
                loop._saved_step = 0
                if card.registers.failing_allocation > card.registers.allocations:
                    break
        card.fail_allocation(0)
        save(loop)

    monkeypatch.setattr(Loop, "_save", save_failing_everywhere)
    assert train(text_file, run="r", **flags).status == 0
    assert len(taken) > 50
    for snapshot in taken:
        torch.testing.assert_close(snapshot.files, taken[-1].files, atol=0, rtol=0)
    assert weights(workspace.runs / "r") == weights(workspace.runs / "plain")


def test_a_save_on_a_card_that_stays_full_is_written_unchecked(simulate, text_file, workspace, monkeypatch):
    registers, save = simulate("L4").registers, Loop._save

    def save_when_full(loop):
        gc.collect()
        capacity, registers.capacity = registers.capacity, registers.in_use
        save(loop)
        registers.capacity = capacity

    monkeypatch.setattr(Loop, "_save", save_when_full)
    ran = train(text_file, run="r", steps=2, device="cuda", no_cuda_graphs=True)
    assert (ran.status, "Saving it unchecked" in ran.stderr) == (0, True)
    ran = train(text_file, run="graphs", steps=2, device="cuda")  # whose memory makes room for the check
    assert (ran.status, "Saving it unchecked" in ran.stderr) == (0, False)


def test_a_card_that_is_too_small_gives_advice_and_no_traceback(simulate, text_file):
    gc.collect()
    registers = simulate("L4").registers
    model = train(text_file, steps=1, device="cpu").result["model"]
    registers.capacity = registers.in_use + 20_000
    for ran in (train(text_file, steps=2, micro_batch=1, device="cuda"), call("generate", "--model", model)):
        assert (ran.status, "Out of memory" in ran.result["error"], "larger GPU" in ran.result["error"]) == (1, 1, 1)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_frozen_matrices_arrive_in_the_compute_type_and_trained_weights_keep_fp32(
    each_card, trainer_for, pairs_file, tmp_path, family
):
    base = save_base(tmp_path / "base", family, **{"num_local_experts": 4} if family == "mixtral" else {})
    tuned, whole = (trainer_for(train_sft, pairs_file, Layout(2), base, all_weights=on) for on in (False, True))
    for name, weight in tuned.task.model.named_parameters():
        low = not weight.requires_grad and weight.ndim > 1 and not name.endswith("mlp.gate.weight")
        assert (weight.device.type, weight.dtype) == ("cuda", tuned.hardware.dtype if low else torch.float32), name
    assert {weight.dtype for weight in whole.task.model.parameters()} == {torch.float32}


def test_a_base_is_never_whole_in_fp32_on_its_way_to_the_card(tmp_path, monkeypatch):
    base, placement = save_base(tmp_path / "base", **WIDE), Placement.on(choose_hardware("cuda", "auto"))
    monkeypatch.setattr(torch.nn.Module, "_apply", lambda *_: pytest.fail("it was built elsewhere, and then moved"))
    model, peak = peak_during(lambda: load_model(base, None, placement))
    assert peak < 1.1 * 2 * model.num_parameters()


def test_generate_is_in_16_bits_by_default_and_takes_half_the_memory(text_file, tmp_path):
    hybrid = train(text_file, steps=1, d_model=256, d_ff=768, device="cpu").result["model"]
    for model in (hybrid, save_base(tmp_path / "base", **WIDE)):
        flags = {"model": model, "prompt": "a", "max_new_tokens": 2, "device": "cuda"}
        wide, low = (peak_during(lambda: stage("generate", precision=p, **flags))[1] for p in ("fp32", None))  # noqa: B023
        assert low < 0.6 * wide


def peak_during(work):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), work()
    return result, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("grad_ckpt", [False, True])
@pytest.mark.parametrize("way", ["lora", "all weights", "hybrid", "blocks"])
def test_the_planner_is_within_a_tenth_of_the_peak(simulate, trainer_for, text_file, tmp_path, way, grad_ckpt):
    simulate("L4")
    layout, sizes = Layout(4, grad_ckpt), {"seq_len": 128, "batch": 8}
    if way in ("hybrid", "blocks"):
        module, flags = train_diffusion, {"d_model": 256, "n_layers": 4, "n_heads": 4, "d_ff": 768, "vocab_size": 300}
        flags |= {"block_size": 4} if way == "blocks" else {"full_sequence": True}
    else:
        module, flags = train_sft if way == "lora" else train_lm, {"base": save_base(tmp_path / "base", **WIDE)}
    rows = [{"prompt": str(seed), "response": prose(500, seed)} for seed in range(20)]  # each is cut to a full row
    data = write_rows(tmp_path / "rows.jsonl", rows) if way == "lora" else text_file

    def two_steps():
        trainer = trainer_for(module, data, layout, **sizes | flags)
        trainer.advance(0.001)
        trainer.advance(0.001)
        return trainer_for.workload

    workload, peak = peak_during(two_steps)
    assert workload.memory(layout, "cuda", 2).peak == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize("own_setting", [None, "max_split_size_mb:64"])
def test_the_allocator_gets_expandable_segments_unless_the_user_has_set_it_up(monkeypatch, own_setting):
    asked = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", asked.append, raising=False)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", own_setting or "")
    choose_hardware("cuda", "auto")
    assert asked == ([] if own_setting else ["expandable_segments:True"])
