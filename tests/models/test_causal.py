"""train_lm and train_sft: the loss against transformers' own, and the stages."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from staticfire.config.errors import RunError
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.rows import TokenRows
from staticfire.engine import hardware
from staticfire.engine.recipe_rules import fine_tuning_lr
from staticfire.engine.task import Share
from staticfire.models.base import find_base
from staticfire.models.causal.loading import blocks_of
from staticfire.models.causal.model import CausalModel
from staticfire.models.causal.packing import causal_batches
from staticfire.models.causal.scorer import Scorer
from staticfire.models.lora import Lora, add_lora
from staticfire.stages import train_sft
from tests.bases import VOCAB_SIZE, byte_level_tokenizer, pairs, random_model, refusal, stage
from tests.running import arguments, call, finish, start, task_builder

slow = pytest.mark.slow
# Whether the fused loss and packing are exact for it.
PATHS = {
    "llama": ({}, True, True),
    "qwen2": ({}, True, True),
    "gpt2": ({}, True, True),
    "phi": ({}, False, True),  # a bias in the head
    "granite": ({"logits_scaling": 4.0}, False, True),
    "gemma2": ({"head_dim": 8}, False, False),  # caps on logits and on attention
    "mistral": ({"sliding_window": 4}, True, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, True, False),  # a convolution over positions
    "bloom": ({}, True, False),
}


def example_rows():
    """Of several lengths. All begin alike, two share more, and two are the same."""
    lengths, prompts = np.array([12, 5, 9, 11, 5, 3, 12]), np.array([4, 2, 6, 3, 2, 2, 9])
    tokens = np.random.default_rng(0).integers(3, VOCAB_SIZE, (7, 12))
    tokens[:, :2], tokens[3, :7], tokens[4] = tokens[0, :2], tokens[0, :7], tokens[1]
    tokens[4, :2] = tokens[0, :2]
    real = np.arange(12) < lengths[:, None]
    return TokenRows(
        np.where(real, tokens, VOCAB_SIZE + 1), np.ones(7, np.int64), real & (np.arange(12) >= prompts[:, None])
    )


def their_loss(model, rows):
    real = np.pad(np.arange(12) < rows.lengths_B[:, None], [(0, 0), (1, 0)], constant_values=True)
    ids = torch.tensor(np.column_stack([rows.first_B, rows.tokens_BT]) * real, device=model.device)
    labels = ids.where(torch.tensor(np.pad(rows.scored_BT, [(0, 0), (1, 0)]), device=model.device), -100)
    return model(input_ids=ids, attention_mask=torch.tensor(real, device=model.device), labels=labels).loss


@pytest.mark.parametrize(
    ("family", "lora", "device"),
    [
        *((family, None, "cpu") for family in PATHS),
        *((family, Lora(2, 4), "cpu") for family in ("llama", "qwen2", "gpt2")),
        pytest.param("llama", Lora(2, 4), "cuda", marks=pytest.mark.gpu),
    ],
)
def test_loss_and_gradients_are_those_of_transformers_packed_or_not_at_any_micro_batch(family, lora, device, capsys):
    changes, fused, packed = PATHS[family]
    model, text = random_model(family, **changes), np.random.default_rng(1).integers(3, VOCAB_SIZE, (4, 12))
    if lora:
        add_lora(model, blocks_of(model), lora, 0)
    trained = [weight for weight in model.to(device).parameters() if weight.requires_grad]
    for weight in trained:
        weight.data += 0.05 * torch.randn_like(weight)
    cases = [example_rows(), TokenRows(text, np.ones(4, np.int64), text > 0)]
    expected = [(loss := their_loss(model, rows), torch.autograd.grad(loss, trained)) for rows in cases]

    scorer = Scorer(model, 12)
    said = capsys.readouterr().err
    assert (scorer.fused, scorer.packed) == (fused, packed) == ("plain loss" not in said, "Padding" not in said)
    for rows, reference in zip(cases, expected, strict=True):
        for shares in ([Share(7)], [Share(1)], [Share(3, rank, 2, padded=True) for rank in (0, 1)]):
            for packing in {packed, False}:
                scorer._attend(packing)
                batches = [batch for share in shares for batch in causal_batches(rows, share, packing)]
                loss = sum(scorer.loss(scorer.on_device(batch))[0] / batch.all_tokens for batch in batches)
                torch.testing.assert_close((loss, torch.autograd.grad(loss, trained)), reference, atol=2e-5, rtol=1e-3)


def test_packed_rows_have_no_padding_and_share_their_beginning():
    rows = example_rows()
    (batch,) = causal_batches(rows, Share(7), packed=True)
    prefixes = {
        tuple(row[: end + 1])
        for row, length in zip(rows.inputs_BT, rows.lengths_B, strict=True)
        for end in range(length)
    }
    assert batch.ids_BT.shape == (1, len(prefixes))


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_sft_learns_the_answers_and_their_end_and_peft_loads_the_adapter(bases, pairs_file, workspace, family):
    flags = {"data": pairs_file, "base": bases(family), "run": "r", "epochs": 8, "batch": 8, "lr": 0.01, "lora_rank": 8}
    result = stage("train_sft", **flags).result
    assert result["steps"] == 57, "57 rows, 8 times over, in batches of 8"
    checkpoint = workspace.runs / "r" / "checkpoints" / "step_000000000057"
    assert all(".lora_" in name for file in checkpoint.glob("*.safetensors") for name in load_file(file))
    formula = task_builder(train_sft.Config(lora_rank=8), base=find_base(str(bases(family)), workspace)).workload()
    assert formula.parameters == json.loads((workspace.runs / "r" / "config.json").read_text())["parameters"]

    evaluated = stage("evaluate", run="r").result["metrics"]
    assert evaluated["ar_loss"] == pytest.approx(result["metrics"]["ar_val_loss"], rel=1e-4)
    (answer,) = stage("generate", run="r", prompt=pairs()[0]["prompt"], temperature=0).result["generations"]
    ours = CausalModel.load(result["model"])
    assert answer["text"] in {row["response"] for row in pairs()}
    assert answer["ids"][-1] == ours.vocabulary.special.eos

    prompt = ours.vocabulary.prompt([{"role": "user", "content": pairs()[0]["prompt"]}])
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(result["model"])
    written = theirs.generate(input_ids=torch.tensor([prompt]), max_new_tokens=answer["new_tokens"], do_sample=False)
    assert written[0].tolist() == prompt + answer["ids"]
    assert "use --mode ar" in refusal("generate", run="r", mode="speculative")


@pytest.mark.slow
def test_a_resume_and_recomputing_change_no_bit_even_with_dropout(bases, pairs_file, workspace, monkeypatch):
    def adapter(run, **flags):
        stage(
            "train_sft", data=pairs_file, base=bases(), run=run, steps=4, micro_batch=5, **{"lora_dropout": 0.3} | flags
        )
        return (path := workspace.runs / run / "model" / "adapter_model.safetensors").exists() and path.read_bytes()

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "deadline", 1.0)
        assert not adapter("parts")
    assert adapter("parts") == adapter("whole") == adapter("lean", grad_ckpt=True) != adapter("other", lora_dropout=0)


def test_an_adapter_run_is_a_base(bases, pairs_file):
    parent = stage("train_sft", data=pairs_file, base=bases(), run="parent", steps=5, lr=0.01).result["metrics"]
    flags = {"data": pairs_file, "base": "parent", "steps": 1, "lr": 1e-12}
    for name, more in [("train_sft", {"all_weights": True}), ("train_diffusion", {"response_only": True})]:
        assert stage(name, **flags, **more).result["metrics"]["ar_val_loss"] == pytest.approx(
            parent["ar_val_loss"], rel=1e-4
        )


@pytest.mark.parametrize("start", ["continued", "its tokenizer", "another tokenizer", "a new tokenizer"])
def test_train_lm_gives_a_model_that_plain_transformers_loads(bases, text_file, tmp_path, start):
    byte_level_tokenizer("qwen2").save_pretrained(tmp_path / "other")
    flags = {
        "continued": {"base": bases(), "lr": 0.01},
        "its tokenizer": {"architecture": bases("gpt2")},
        "another tokenizer": {"architecture": bases() / "config.json", "tokenizer": tmp_path / "other"},
        "a new tokenizer": {"architecture": bases("gpt2"), "vocab_size": 300},
    }[start]
    result = stage("train_lm", data=text_file, run="r", tokens=8192, batch=8, seq_len=32, **flags).result
    assert (result["tokens"], result["metrics"]["ar_val_loss"] < 0.8 * np.log(300)) == (8192, True)
    assert stage("evaluate", run="r").result["metrics"]["ar_loss"] == pytest.approx(result["metrics"]["ar_val_loss"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(result["model"])
    model, text = transformers.AutoModelForCausalLM.from_pretrained(result["model"]), "the café burns 1024"
    ids = tokenizer(text, return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=6, do_sample=False)[0])
    assert stage("generate", run="r", prompt=text, temperature=0, max_new_tokens=6).result["text"] == expected
    on_file = stage("evaluate", run="r", data=text_file).result["metrics"]["ar_loss"]
    assert on_file == pytest.approx(result["metrics"]["ar_val_loss"], rel=0.2)


def test_the_default_rate_falls_with_size_and_is_lower_when_continuing(bases, text_file, workspace):
    rates = {}
    for flag in ("base", "architecture"):
        stage("train_lm", data=text_file, run=flag, steps=1, eval_tokens=64, **{flag: bases()})
        rates[flag] = json.loads((workspace.runs / flag / "config.json").read_text())["config"]["lr"]
    assert fine_tuning_lr(4096, False) < fine_tuning_lr(768, False) < rates["base"] < rates["architecture"] / 10
    assert "base" in call("report", "--out", workspace.home / "report.html").result["runs"]


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("train_lm", {"base": None}, "train_lm needs a model"),
        ("train_lm", {"architecture": "x"}, "Give only one"),
        ("train_lm", {"seq_len": 200}, "model's 160 positions"),
        ("train_sft", {"all_weights": True, "lora_rank": 4}, "trains no adapter"),
        ("train_sft", {"lora_targets": "qproj"}, "Did you mean q_proj?"),
        ("train_sft", {"data": None}, "Give their file as --data"),
        ("train_sft", {"tokenizer": "x"}, "brings its own tokenizer"),
        ("train_sft", {"device": "directml"}, "cannot be installed together"),
    ],
    ids=str,
)
def test_mistakes_are_refused_and_leave_no_run(bases, pairs_file, workspace, name, flags, cause):
    assert cause in refusal(name, **{"data": pairs_file, "base": bases()} | flags)
    assert not list(workspace.runs.glob("*"))


@pytest.mark.parametrize(("family", "cause"), [("t5", "no causal language model"), ("mine", "is never run")])
def test_what_is_no_causal_model_of_transformers_is_refused(text_file, tmp_path, family, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "d_model": 32, "num_layers": 1}))
    assert cause in refusal("train_lm", data=text_file, architecture=tmp_path / "config.json", vocab_size=300)


def test_a_gpu_that_another_program_holds_is_waited_for_and_not_for_ever(monkeypatch, capsys):
    gib, seconds, gpu = 2**30, [], hardware.Hardware(torch.device("cuda"), "bf16", "NVIDIA L4")
    monkeypatch.setattr(hardware.time, "sleep", seconds.append)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)

    def wait(needed, freed_after):
        seconds.clear()
        monkeypatch.setattr(
            torch.cuda, "mem_get_info", lambda _: ((20 if len(seconds) >= freed_after else 2) * gib, 22 * gib)
        )
        gpu.wait_for_memory(lambda free: free >= needed * gib, lambda: None)
        return len(seconds)

    assert [wait(1, 7), wait(30, 7), wait(10, 7)] == [0, 0, 7]
    assert capsys.readouterr().err.count("Another program holds 20.0 of the 22.0 GiB") == 1
    with pytest.raises(RunError, match="did not let go"):
        wait(10, 10**6)
    assert len(seconds) == hardware.MEMORY_WAIT_SECONDS


@slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("train_sft", {"processes": 2}),
        ("train_sft", {"processes": 2, "fsdp": True, "all_weights": True}),
        ("train_sft", {"compile": True}),
        (
            "train_diffusion",
            {"processes": 2, "fsdp": True, "compile": True, "lora_rank": 2, "block_size": 3, "response_only": True},
        ),
    ],
    ids=str,
)
def test_processes_and_compiling_leave_the_result_alone(bases, pairs_file, name, flags):
    recipe = {key: value for key, value in flags.items() if key not in ("processes", "fsdp", "compile")}
    recipe |= {"data": pairs_file, "base": bases(), "steps": 5, "batch": 5, "lr": 0.003, "device": "cpu"}
    ran = finish(start(name, *arguments(run="other", micro_batch=2, **recipe | flags)))
    assert ran.result["metrics"] == pytest.approx(stage(name, run="one", **recipe).result["metrics"], rel=1e-3)
