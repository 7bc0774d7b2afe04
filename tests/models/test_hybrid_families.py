"""Qwen3 and Mistral as hybrid models, YaRN, sliding windows, and heads that a config wrongly calls tied."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.data.tokenizer import SpecialIds
from staticfire.engine.task import Share
from staticfire.models.base import Base, find_base
from staticfire.models.decoding.decoders import CachedTransformer
from staticfire.models.four_bit import require_bitsandbytes
from staticfire.models.hybrid.block_objective import BlockRows
from staticfire.models.hybrid.dense import DenseHybridBatch
from staticfire.models.hybrid.llama_family import config_of, shape_of
from staticfire.models.hybrid.model import HybridModel
from staticfire.models.hybrid.objective import plain_rows
from staticfire.models.hybrid.shape import ModelShape, hybrid_workload
from staticfire.models.hybrid.task import started_from
from staticfire.models.lora import Lora
from tests.bases import byte_level_tokenizer, random_model, refusal, save_base, stage
from tests.models.test_bases import IDS, QUICK, causal_logits
from tests.running import ROOT, weights

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 40}
MINISTRAL3 = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}}
ALTERNATING = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
SPECIAL = SpecialIds(pad=385, bos=1, eos=2, mask=384)


def assert_same(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(drop)}))
    return folder


def with_own_head(folder, family="llama", **changes):
    return edit_config(save_base(folder, family, tie_word_embeddings=False, **changes), tie_word_embeddings=True)


def save_mistral3(folder):
    """As Mistral Small 3.1: its config is silent on tying, which means tied, and it has a head of its own."""
    text = random_model("mistral", head_dim=16, sliding_window=None)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {"model_type": "pixtral", "image_size": 28, "patch_size": 14} | sizes
    config = transformers.Mistral3Config(text_config=text.config, vision_config=vision, tie_word_embeddings=False)
    model = transformers.Mistral3ForConditionalGeneration(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.save_pretrained(folder)
    byte_level_tokenizer("llama").save_pretrained(folder)
    return edit_config(folder, drop=["tie_word_embeddings"])


def hybrid_of(folder):
    base = find_base(str(folder), Workspace())
    return started_from(base, shape_of(base), None, 0)


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.5}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
        ("mistral", {"head_dim": 16, "sliding_window": None}),
        ("mistral", {"sliding_window": 40}),
        ("ministral", ALTERNATING | {"head_dim": 8}),
        ("ministral3", MINISTRAL3 | {"head_dim": 16}),
    ],
)
def test_every_path_and_the_exported_config_give_the_logits_of_transformers(tmp_path, family, changes):
    (source := random_model(family, **changes)).save_pretrained(tmp_path)
    model = hybrid_of(tmp_path)
    assert model.shape.parameters == source.num_parameters() + 32
    assert model.shape.longest_context == (changes.get("sliding_window") or 160)
    ids = torch.tensor([[SPECIAL.bos, *IDS[0, : model.shape.longest_context - 1]]])
    expected, length = source(ids).logits[0], ids.shape[1]
    assert_same(model(ids, 1, torch.zeros(1))[0] @ model.head_VD.T, expected)

    cache = CachedTransformer(model)
    hidden = [cache.read(part.tolist()) for part in ids[0].split([length - 6, 1, 5])]
    assert_same(cache.logits(torch.cat(hidden)), expected)

    rows = BlockRows.draw(plain_rows(IDS[:1, :length].numpy(), SPECIAL), 4, np.random.default_rng(0))
    (batch,) = rows.micro_batches(Share(1), SPECIAL)
    length = min(length, IDS.shape[1])
    assert_same(batch.hidden(model)[0, :length] @ model.head_VD.T, expected[:length])
    assert_same(DenseHybridBatch.of(batch).logits(model, SPECIAL.mask)[0, :length], expected[:length])

    config = transformers.AutoConfig.for_model(**config_of(model.shape))
    exported = transformers.AutoModelForCausalLM.from_config(config).eval()
    exported.load_state_dict(source.state_dict())
    assert (type(exported), config.architectures) == (type(source), [type(source).__name__])
    assert_same(exported(IDS).logits, source(IDS).logits)  # beyond the window too


@pytest.mark.parametrize(
    ("family", "drop", "changes"),
    [
        ("qwen3", ["head_dim", "rope_parameters"], {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen3", ["layer_types"], {"rope_scaling": YARN, "sliding_window": 8}),
        ("ministral3", ["head_dim", "rope_parameters", "rms_norm_eps"], {}),
        ("mistral", [], {"sliding_window": 8, "layer_types": ["full_attention"] * 2}),
    ],
)
def test_a_config_that_was_written_by_hand_is_read_as_transformers_reads_it(tmp_path, family, drop, changes):
    random_model(family).save_pretrained(tmp_path)
    source = transformers.AutoModelForCausalLM.from_pretrained(edit_config(tmp_path, drop, **changes))
    assert_same(causal_logits(model := hybrid_of(tmp_path)), source(IDS).logits)
    assert model.shape.longest_context == 160


@pytest.mark.parametrize("kind", ["qwen3", "mistral3"])
def test_a_run_begins_as_its_base_and_exports_as_a_text_model(tmp_path, text_file, kind):
    if kind == "qwen3":
        base = with_own_head(tmp_path / "base", "qwen3", head_dim=16, rope_parameters=YARN)
        source, flags = transformers.AutoModelForCausalLM.from_pretrained(base), {"block_size": 4}
    else:
        base = save_mistral3(tmp_path / "base")
        source, flags = transformers.AutoModelForImageTextToText.from_pretrained(base), {"lora_rank": 2}
    stage("train_diffusion", data=text_file, base=base, run="r", steps=1, lr=1e-12, **QUICK | flags)
    stage("export", run="r", out=tmp_path / "out", gguf="F16")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (exported.config.model_type, exported.config.tie_word_embeddings) == (kind.replace("l3", "l"), False)
    assert_same(exported(IDS).logits, source(IDS).logits)


@pytest.mark.slow
def test_the_dry_run_of_a_large_multimodal_base_trains_a_small_text_model(tmp_path, text_file):
    base = save_mistral3(tmp_path / "base")  # its weights are never read
    text = json.loads((base / "config.json").read_text())["text_config"]
    edit_config(base, text_config=text | {"hidden_size": 4096, "intermediate_size": 32_768})
    result = stage("train_diffusion", data=text_file, base=base, dry_run=True, **QUICK).result
    assert any("random weights" in note for note in result["shrunk"])


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "changes"), [("qwen3", {}), ("ministral3", MINISTRAL3)])
def test_a_card_trains_as_the_cpu_does(tmp_path, text_file, family, changes):
    base = save_base(tmp_path / "base", family, head_dim=16, **changes)
    flags = QUICK | {"data": text_file, "base": base, "steps": 3, "seq_len": 64, "lora_rank": 2}
    cpu, card = (stage("train_diffusion", run=on, device=on, **flags).result["metrics"] for on in ("cpu", "cuda"))
    assert card["ar_val_loss"] == pytest.approx(cpu["ar_val_loss"], rel=0.01)


def test_a_base_that_was_saved_in_4_bits_is_held_so_and_computes_as_it_did(tmp_path, text_file, workspace):
    pytest.importorskip("bitsandbytes")
    require_bitsandbytes()
    plain, base = save_base(tmp_path / "plain", "qwen3", hidden_size=64, head_dim=16), tmp_path / "base"
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=bits).save_pretrained(base)
    byte_level_tokenizer("qwen2").save_pretrained(base)
    expected = transformers.AutoModelForCausalLM.from_pretrained(base).dequantize()(IDS).logits
    found = find_base(str(base), workspace)
    assert_same(causal_logits(started_from(found, shape_of(found), Lora(2, 4, load_in_4bit=True), 0)), expected)

    flags = {"data": text_file, "base": base, "run": "r", "steps": 1, "lr": 1e-12, "lora_rank": 2} | QUICK
    model = HybridModel.load(stage("train_diffusion", **flags).result["model"])
    assert json.loads((workspace.runs / "r" / "config.json").read_text())["config"]["load_in_4bit"]
    assert_same(causal_logits(model.transformer), expected)


def test_the_planner_counts_a_hybrid_models_blocks_in_4_bits():
    shape = ModelShape(1000, 64, 2, 4, 128, 32)
    work = hybrid_workload(shape, 0.5, "adamw", False, 1, Lora(2, 4, load_in_4bit=True))
    assert work.packed_parameters == 2 * (4 * 64 * 64 + 3 * 64 * 128)


def test_no_text_is_longer_than_the_sliding_window(tmp_path, text_file, workspace):
    flags = {"data": text_file, "base": save_base(tmp_path / "base", "mistral", sliding_window=24), "steps": 1}
    assert "sliding window of 24 tokens" in refusal("train_diffusion", seq_len=25, **flags)
    assert not list(workspace.runs.glob("*"))
    model = HybridModel.load(stage("train_diffusion", run="r", eval_tokens=64, **flags).result["model"])
    assert model.seq_len == 24
    assert "sliding window of 24 tokens" in refusal("train_diffusion", **flags | {"base": "r", "seq_len": 25})
    with pytest.raises(InputError, match="reads 24 at most"):
        model.generate("the rocket " * 30)
    with pytest.raises(InputError, match="sliding window of 24"):
        model.causal_logits([5] * 25, 1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_scaling": YARN | {"truncate": False}}, "YaRN without truncation"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic RoPE"),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, "the architecture 'gemma3'"),
    ],
)
def test_what_the_hybrid_model_cannot_compute_is_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        shape_of(Base("base", "base", {"model_type": "qwen3"} | changes, tmp_path))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("files", ["both, different", "both, equal", "both, equal in two types", "the head alone"])
def test_the_files_decide_whether_the_head_is_tied_as_in_transformers(tmp_path, dtype, files):
    random_model("llama").to(dtype).save_pretrained(tmp_path)
    stored = load_file(path := tmp_path / "model.safetensors")
    head = stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    if files == "both, different":
        head[-1, -1] += 1
    elif files == "both, equal in two types":
        stored["lm_head.weight"] = head.double()
    elif files == "the head alone":
        del stored["model.embed_tokens.weight"]
    save_file(stored, path, {"format": "pt"})
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    model = hybrid_of(tmp_path)
    assert model.shape.tied == (source.lm_head.weight is source.model.embed_tokens.weight) == ("differ" not in files)
    assert_same(causal_logits(model), source(IDS).logits)


def test_a_run_that_began_by_tying_a_head_of_its_own_resumes_so_and_is_told(
    tmp_path, text_file, workspace, monkeypatch
):
    flags = {"data": text_file, "base": with_own_head(tmp_path / "base"), "steps": 2, "tie_head": True} | QUICK
    stage("train_diffusion", run="whole", **flags)
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "deadline", 1.0)
        stage("train_diffusion", run="old", **flags)
    record = json.loads((path := workspace.runs / "old" / "config.json").read_text())
    del record["config"]["tie_head"]  # the first release had no such flag
    path.write_text(json.dumps(record))
    assert "has a head of its own" in stage("train_diffusion", run="old", **flags | {"tie_head": None}).stderr
    assert weights(workspace.runs / "old") == weights(workspace.runs / "whole")


def test_a_stored_shape_is_written_again_as_it_was():
    """Or else the model of an old checkpoint would get another identity, and runs that start from it other names."""
    configs = [json.loads(path.read_text()) for path in ROOT.glob("tests/stored*/v2/**/config.json")]
    shapes = [config["shape"] for config in configs if "shape" in config]
    assert shapes
    assert [list(ModelShape(**shape).as_json().items()) for shape in shapes] == [[*shape.items()] for shape in shapes]
