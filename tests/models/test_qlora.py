"""--load-in-4bit, and bases that were saved quantised."""

import copy
import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.costs.plan import plan_for
from staticfire.costs.prices import Prices
from staticfire.data.preview import Preview
from staticfire.engine.task import Share
from staticfire.engine.workload import Layout
from staticfire.models.base import find_base
from staticfire.models.causal.loading import blocks_of, load_model
from staticfire.models.causal.model import CausalModel
from staticfire.models.causal.scorer import Scorer
from staticfire.models.four_bit import Packed, count_parameters, unpack
from staticfire.models.lora import Lora, adapter_off, add_lora
from staticfire.stages import train_sft
from staticfire.train.quote import quote_job
from tests.bases import byte_level_tokenizer, logits, pairs, random_model, refusal, save_base, stage, write_rows
from tests.engine.test_cuda_memory import peak_during, trainer_for  # noqa: F401
from tests.models.test_causal import example_rows, their_loss
from tests.running import prose, task_builder

pytest.importorskip("bitsandbytes")
slow = pytest.mark.slow
QWEN_14B = {
    **{"model_type": "qwen2", "hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 48},
    **{"num_attention_heads": 40, "num_key_value_heads": 8, "vocab_size": 152064, "max_position_embeddings": 32768},
    **{"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
}


def quantised_by_transformers(folder, **options):
    config = transformers.BitsAndBytesConfig(**options or {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    return transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_the_weights_are_those_that_transformers_quantises(bases, family):
    ours = load_model(bases(family), in_4bit=True)
    assert count_parameters(ours) == count_parameters(plain := load_model(bases(family)))
    assert not any(weight.ndim == 2 for block in blocks_of(ours) for weight in block.parameters())
    torch.testing.assert_close(logits(ours), logits(quantised_by_transformers(bases(family)).dequantize()))
    assert not torch.allclose(logits(ours), logits(plain), atol=1e-3)


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_gradients_are_those_of_lora_on_the_same_values_also_after_an_evaluation(family):
    model, rows, lora = random_model(family), example_rows(), Lora(2, 4, load_in_4bit=True, expert_rank=1)
    add_lora(model, blocks_of(model), lora, 0)
    before, trained = logits(model), [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        weight.data += 0.05 * torch.randn_like(weight)
    plain, scorer = copy.deepcopy(model), Scorer(model.train(), 12)
    unpack(plain)
    theirs = their_loss(plain, rows)
    (batch,) = scorer.batches(rows, Share(7))
    for _ in range(2):
        loss = scorer.loss(batch)[0] / batch.all_tokens
        gradients = torch.autograd.grad(theirs, [w for w in plain.parameters() if w.requires_grad], retain_graph=True)
        torch.testing.assert_close(
            (loss, torch.autograd.grad(loss, trained)), (theirs, gradients), atol=2e-5, rtol=1e-3
        )
        with scorer.usual_attention(), adapter_off(model):
            torch.testing.assert_close(logits(model), before)
        model.train()
    assert all(weight.requires_grad for weight in trained)


@slow
def test_a_run_resumes_exactly_is_used_in_4_bits_and_exports_into_the_original_weights(
    bases, pairs_file, workspace, monkeypatch
):
    flags = {"data": pairs_file, "base": bases(), "load_in_4bit": True, "steps": 4, "eval_every": 2, "lr": 0.01}
    assert stage("train_sft", dry_run=True, **flags).result["dry_run"]
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "deadline", 1.0)
        assert stage("train_sft", run="parts", **flags).result["status"] == "paused"
    assert stage("generate", run="parts", prompt=pairs()[0]["prompt"], max_new_tokens=4).result["text"]
    stage("train_sft", run="parts")
    result = stage("train_sft", run="whole", grad_ckpt=True, **flags).result
    parts, whole = (workspace.runs / run / "model" for run in ("parts", "whole"))
    assert (parts / "adapter_model.safetensors").read_bytes() == (whole / "adapter_model.safetensors").read_bytes()

    assert any(isinstance(module, Packed) for module in CausalModel.load(whole).scorer.model.modules())
    loss = stage("evaluate", run="whole").result["metrics"]["ar_loss"]
    assert loss == pytest.approx(result["metrics"]["ar_val_loss"], rel=1e-5)
    exported = transformers.AutoModelForCausalLM.from_pretrained(stage("export", run="whole").result["folder"])
    on_original = peft.AutoPeftModelForCausalLM.from_pretrained(whole)
    torch.testing.assert_close(logits(exported), logits(on_original), atol=1e-4, rtol=1e-4)


@slow
def test_the_hybrid_model_trains_on_the_same_4_bits(bases, pairs_file):
    flags = {"data": pairs_file, "base": bases(), "steps": 1, "lr": 1e-12, "lora_rank": 2, "load_in_4bit": True}
    causal, hybrid = stage("train_sft", **flags).result, stage("train_diffusion", response_only=True, **flags).result
    assert hybrid["metrics"]["ar_val_loss"] == pytest.approx(causal["metrics"]["ar_val_loss"], rel=1e-5)


@slow
@pytest.mark.parametrize(
    "options",
    [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, {"load_in_8bit": True}],
    ids=["4 bits", "8 bits"],
)
def test_a_base_that_bitsandbytes_saved_trains_and_exports_plain(bases, pairs_file, tmp_path, workspace, options):
    (theirs := quantised_by_transformers(bases(), **options)).save_pretrained(folder := tmp_path / "small")
    byte_level_tokenizer("llama").save_pretrained(folder)
    expected = logits(theirs.dequantize(torch.float32))
    torch.testing.assert_close(logits(load_model(folder)), expected, atol=1e-4, rtol=1e-4)
    stage("train_sft", data=pairs_file, base=folder, run="r", steps=1, lr=1e-12)
    recipe = json.loads((workspace.runs / "r" / "config.json").read_text())["config"]
    assert recipe["load_in_4bit"] == ("load_in_4bit" in options)
    exported = transformers.AutoModelForCausalLM.from_pretrained(stage("export", run="r").result["folder"])
    assert not hasattr(exported.config, "quantization_config")
    for model in (exported, CausalModel.load(workspace.runs / "r" / "model").scorer.model):
        model.config._attn_implementation = "sdpa"
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)


def with_quantisation(folder, **settings):
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_fp8_weights_are_dequantised(tmp_path):
    weights, plain = load_file(path := save_base(tmp_path) / "model.safetensors"), random_model("llama")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 1 / 64)
        plain.get_parameter(name).data = weights[name].float() / 64
    save_file(weights, path, {"format": "pt"})
    with_quantisation(tmp_path, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
    torch.testing.assert_close(logits(load_model(tmp_path)), logits(plain))


def test_mxfp4_experts_are_dequantised_and_can_be_packed(tmp_path, tmp_path_factory):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
    weights = load_file(path := save_base(tmp_path, "gpt_oss", **sizes) / "model.safetensors")
    plain, values = random_model("gpt_oss", **sizes), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        weights[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        weights[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 5, dtype=torch.uint8)
        plain.get_parameter(name).data = (torch.cat([values, -values])[codes.long()] / 32).flatten(2).mT.contiguous()
    save_file(weights, path, {"format": "pt"})
    with_quantisation(tmp_path, quant_method="mxfp4")
    byte_level_tokenizer("llama").save_pretrained(tmp_path)
    folder = stage("export", model=tmp_path, out=tmp_path_factory.mktemp("plain")).result["folder"]
    torch.testing.assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(folder)), logits(plain))
    add_lora(plain, blocks_of(plain), Lora(2, 4, load_in_4bit=True), 0)
    torch.testing.assert_close(logits(load_model(tmp_path, in_4bit=True)), logits(plain))


def test_mistakes_are_refused(bases, pairs_file, tmp_path, monkeypatch, workspace):
    flags = {"data": pairs_file, "base": bases(), "load_in_4bit": True}
    assert "--all-weights trains it" in refusal("train_sft", all_weights=True, **flags)
    assert "Add --lora-rank" in refusal("train_diffusion", response_only=True, **flags)
    assert "under XLA" in refusal("train_diffusion", lora_rank=2, device="xla", **flags)
    gptq = with_quantisation(save_base(tmp_path / "gptq"), quant_method="gptq", bits=4)
    assert "is quantised with gptq" in refusal("train_sft", data=pairs_file, base=gptq)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "staticfire[qlora]" in refusal("train_sft", **flags)
    assert not list(workspace.runs.glob("*"))


def test_14b_fits_an_l4_in_4_bits_and_the_planner_suggests_that(tmp_path, workspace):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_14B))
    (tmp_path / "model.safetensors").touch()
    base, data = find_base(str(tmp_path), workspace), Preview(152064, 10**6, True, "")

    def configured(**flags):
        return task_builder(train_sft.Config(**flags), base=base).for_data(data)

    def planned(**flags):
        job = configured(**flags)
        return plan_for(job.task.workload(), 100, job.config, Prices(), weights="streamed")

    small = planned(gpu="L4", load_in_4bit=True)
    assert configured().task.workload().frozen_parameters == 14_770_033_664
    assert small.fits and 10 < small.memory.weights / 2**30 < 11
    assert planned(gpu="H100", load_in_4bit=True, micro_batch=1).hours > planned(gpu="H100", micro_batch=1).hours
    with pytest.raises(InputError, match=r"makes it fit: .*--load-in-4bit"):
        quote_job(job := configured(gpu="L4"), job, data, None, workspace).chosen()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_card_trains_and_evaluates_in_4_bits_as_the_cpu_does(tmp_path, pairs_file, each_card, family):
    flags = {"data": pairs_file, "base": save_base(tmp_path / "base", family), "load_in_4bit": True, "steps": 5}
    losses = [stage("train_sft", run=d, device=d, **flags).result["metrics"]["ar_val_loss"] for d in ("cpu", "cuda")]
    losses.append(stage("evaluate", run="cuda", device="cuda", precision="auto").result["metrics"]["ar_loss"])
    assert losses[1:] == pytest.approx(losses[:1] * 2, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "grad_ckpt"), [("llama", True), ("mixtral", False), ("mixtral", True)])
def test_the_planner_is_near_the_peak_and_the_base_is_never_whole_in_16_bits(
    simulate,
    trainer_for,  # noqa: F811
    tmp_path,
    family,
    grad_ckpt,
):
    simulate("L4")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
    base = save_base(tmp_path / "base", family, **sizes | ({"num_local_experts": 4} if family == "mixtral" else {}))
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": str(n), "response": prose(200, n)} for n in range(20)])
    layout, flags = Layout(1, grad_ckpt), {"seq_len": 48, "batch": 2, "lora_rank": 2, "load_in_4bit": True}

    def step():
        trainer = trainer_for(train_sft, data, layout, base, **flags)
        torch.cuda.reset_peak_memory_stats()  # transformers copies experts for the few tokens of the scorer's trial
        trainer.advance(0.001)
        return trainer_for.workload

    workload, peak = peak_during(step)
    assert peak < workload.memory(layout, "cuda", 2).peak < 1.25 * peak
    assert peak_during(lambda: load_model(base, device="cuda", in_4bit=True))[1] < 0.7 * 2 * workload.parameters
