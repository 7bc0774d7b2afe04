"""What an adapter on the linear layers would miss: experts, their balance, and tokens that the base never learnt."""

import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import processors

from staticfire.data.corpus.folder import Corpus
from staticfire.engine.task import Share
from staticfire.models.base import Base, find_base
from staticfire.models.causal.loading import blocks_of, name_in_peft
from staticfire.models.causal.packing import causal_batches
from staticfire.models.causal.scorer import Scorer
from staticfire.models.lora import Lora, adapter_off, add_lora
from staticfire.models.lora_tokens import untrained_tokens
from staticfire.runs.folder import RunFolder
from staticfire.stages import train_lm, train_sft
from staticfire.train.job import TrainingJob
from tests.bases import byte_level_tokenizer, logits, pairs, random_model, refusal, save_base, stage, write_rows
from tests.models.test_causal import example_rows, their_loss

slow = pytest.mark.slow
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "qwen3_moe": MIXTURE,
    "qwen2_moe": MIXTURE | {"shared_expert_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
    "gemma3_text": {"head_dim": 8},  # a tied head, and a scaled embedding
    "phi": {},  # a bias in the head
}


@pytest.mark.parametrize("family", MODELS)
def test_loss_and_gradients_are_those_of_the_same_adapter_in_peft(family, tmp_path):
    model, rows = random_model(family, **MODELS[family]), example_rows()
    lora = Lora(4, 8, 0.1, expert_rank=2, tokens=(1, *map(int, np.unique(rows.tokens_BT[0, -2:]))))
    before, config = logits(model), add_lora(model, blocks_of(model), lora, 0)
    torch.testing.assert_close(logits(model), before)
    trained = {name_in_peft(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert sum(".experts." in name for name in trained) == 8 * ("num_experts_per_tok" in MODELS[family])
    for weight in trained.values():
        weight.data += 0.05 * torch.randn_like(weight)
    with adapter_off(model):
        assert torch.equal(logits(model), before)

    config.save_pretrained(tmp_path)
    theirs = peft.get_peft_model(random_model(family, **MODELS[family]), peft.LoraConfig.from_pretrained(tmp_path))
    peft.set_peft_model_state_dict(theirs.eval(), {name: weight.detach() for name, weight in trained.items()})
    their_weights = {name.replace(".default", ""): w for name, w in theirs.named_parameters() if w.requires_grad}
    assert their_weights.keys() == trained.keys()
    expected, scorer = their_loss(theirs, rows), Scorer(model, 12)
    loss = sum(scorer.loss(batch)[0] / batch.all_tokens for batch in scorer.batches(rows, Share(4)))
    gradients = torch.autograd.grad(expected, [their_weights[name] for name in trained])
    ours = torch.autograd.grad(loss, list(trained.values()))
    torch.testing.assert_close((loss, ours), (expected, gradients), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_rows_balance_loss_is_that_of_transformers_for_the_row_alone_in_any_layout(family):
    model, rows = random_model(family, **MODELS[family]), example_rows()
    inputs = [torch.tensor(row[None, :length]) for row, length in zip(rows.inputs_BT, rows.lengths_B, strict=True)]
    expected = sum(model(ids, output_router_logits=True).aux_loss for ids in inputs)
    weights, scorer = list(model.model.layers[0].parameters()), Scorer(model, 12)
    reference = expected, torch.autograd.grad(expected, weights)
    for shares in ([Share(7)], [Share(2)], [Share(7, rank, 8, padded=True) for rank in range(8)]):
        for packed in {scorer.packed, False}:
            scorer._attend(packed)
            batches = [batch for share in shares for batch in causal_batches(rows, share, packed, rowwise=True)]
            loss = sum(scorer.loss_and_balance(batch)[2].sum() for batch in batches)
            torch.testing.assert_close((loss, torch.autograd.grad(loss, weights)), reference, atol=1e-4, rtol=1e-3)


def task_of(kind, name, workspace, without=()):
    """A run's task. `without` are recipe flags that its config.json is to lack, as that of an earlier release does."""
    record = RunFolder(workspace.runs / name).record()
    record.config = {flag: value for flag, value in record.config.items() if flag not in without}
    job = TrainingJob.resuming(kind.Config.model_construct(), record).but(
        base=Base.of_record(record.base, workspace.data)
    )
    return job.task.build(Corpus.open(workspace.data / record.data_name))


def trained_names(task):
    return [name for name, weight in task.model.named_parameters() if weight.requires_grad]


def test_a_new_run_on_a_mixture_trains_its_experts_in_balance_and_an_old_one_goes_on_without(
    tmp_path, pairs_file, workspace
):
    base = save_base(tmp_path / "base", "qwen3_moe", router_aux_loss_coef=0.9, output_router_logits=True, **MIXTURE)
    result = stage("train_sft", data=pairs_file, base=base, run="r", steps=2, batch=4, lora_rank=4).result
    run = RunFolder(workspace.runs / "r")
    assert (run.record().config["lora_expert_rank"], run.record().config["balance_loss"]) == (2, 0.02)
    assert 2 < next(row["balance_loss"] for row in run.metrics() if "balance_loss" in row) < 4
    assert stage("evaluate", run="r").result["metrics"]["ar_loss"] == pytest.approx(result["metrics"]["ar_val_loss"])

    new = task_of(train_sft, "r", workspace)
    planned = TrainingJob.resuming(train_sft.Config(), run.record()).task.workload().trained_parameters
    assert planned == sum(new.model.get_parameter(name).numel() for name in trained_names(new))
    loss, ((nats, tokens), (balance, rows)) = new.loss(next(iter(new.micro_batches(0, Share(4)))))
    assert (loss.item(), rows) == (pytest.approx(nats / tokens + 0.02 * balance / rows), 4)
    old = task_of(train_sft, "r", workspace, without=["lora_expert_rank", "balance_loss", "lora_tokens"])
    assert old.loss_names == ("ar_loss",) and all(".self_attn." in name for name in trained_names(old))


@pytest.mark.parametrize(("targets", "stacks"), [("q_proj", 0), ("experts", 2), ("q_proj,down_proj", 1)])
def test_targets_choose_among_the_experts_matrices(targets, stacks):
    model = random_model("qwen3_moe", **MIXTURE)
    config = add_lora(model, blocks_of(model), Lora(2, 4, targets=tuple(targets.split(",")), expert_rank=1), 0)
    assert len(config.target_parameters or ()) == stacks


def test_flags_for_mixtures_are_refused_on_a_dense_base(bases, pairs_file):
    for flag in ("balance_loss", "lora_expert_rank"):
        assert "Drop it" in refusal("train_sft", data=pairs_file, base=bases(), **{flag: 1})


@slow
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_base_that_never_learnt_its_end_of_turn_learns_to_stop(tmp_path, workspace, bases, family):
    model, base = random_model(family), tmp_path / "base"
    model.model.norm.weight.data *= 4
    head_VD = model.lm_head.weight.data
    head_VD[[1, 2, *range(360, 380)]] = head_VD[2] + 1e-4 * torch.randn(22, 32)
    model.save_pretrained(base)
    byte_level_tokenizer(family).save_pretrained(base)
    sound = find_base(str(bases(family)), workspace)
    assert untrained_tokens(sound, sound.vocabulary) == ()

    data = write_rows(tmp_path / "rows.jsonl", [row | {"response": "a"} for row in pairs(24)])
    flags = {"data": data, "base": base, "steps": 30, "batch": 2, "lr": 0.01}
    ran = stage("train_sft", run="r", **flags)
    assert "never learnt <|im_start|>, <|im_end|>" in ran.stderr
    frozen = stage("train_sft", run="frozen", no_lora_tokens=True, **flags).result["metrics"]["ar_val_loss"]
    assert ran.result["metrics"]["ar_val_loss"] < 0.2 and frozen > 0.99 * np.log(22) / 2
    assert not any("token" in name for name in trained_names(task_of(train_sft, "r", workspace, ["lora_tokens"])))

    exported = transformers.AutoModelForCausalLM.from_pretrained(stage("export", run="r").result["folder"])
    assert (exported.lm_head.weight != head_VD).any(1).nonzero().ravel().tolist() == [1, 2]
    in_peft = peft.AutoPeftModelForCausalLM.from_pretrained(ran.result["model"])
    torch.testing.assert_close(logits(in_peft), logits(exported), atol=1e-4, rtol=1e-4)


def test_train_lm_starts_rows_and_documents_with_the_begin_token_if_the_tokenizer_adds_one(tmp_path, bases, workspace):
    tokenizer = byte_level_tokenizer("llama")
    tokenizer.bos_token = "<|endoftext|>"
    adding = processors.TemplateProcessing(["<|endoftext|>", "$A"], special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = adding
    data = write_rows(tmp_path / "text.jsonl", [{"text": row["prompt"]} for row in pairs(200)])
    flags = {"data": data, "steps": 1, "batch": 4, "seq_len": 32}
    result = stage("train_lm", run="r", base=save_base(tmp_path / "base", tokenizer=tokenizer), **flags).result
    assert stage("evaluate", run="r").result["metrics"]["ar_loss"] == pytest.approx(result["metrics"]["ar_val_loss"])
    stage("train_lm", run="none", base=bases(), **flags)

    tasks = [task_of(train_lm, *each) for each in [("r", workspace), ("r", workspace, ["begin_token"])]]
    new, old, none = (next(task.micro_batches(0, Share(4))) for task in (*tasks, task_of(train_lm, "none", workspace)))
    opening = (new.positions_BT == 0) | (old.ids_BT == 2)
    assert torch.equal(new.ids_BT, old.ids_BT.where(~opening, 0)) and opening.sum() > 4
    assert torch.equal(new.targets_S, old.targets_S) and torch.equal(none.ids_BT, old.ids_BT)
