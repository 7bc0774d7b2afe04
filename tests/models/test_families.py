"""Today's bases: a small random model of each family, and the odd things that published checkpoints hold."""

import importlib.resources
import json

import peft
import pytest
import torch
import transformers

from staticfire.models.base import find_base
from staticfire.models.causal.loading import load_model
from staticfire.models.miniature import miniature
from tests.bases import (
    GROUPED,
    SIZES,
    TEMPLATE,
    VOCAB_SIZE,
    byte_level_tokenizer,
    logits,
    pairs,
    random_model,
    refusal,
    save_base,
    stage,
    write_rows,
)

slow = pytest.mark.slow
CHATML = ["<|im_end|>", "<|im_start|>"]
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
# The model type, the template in trl, what the config changes, and the special tokens. The first ends an answer.
FAMILIES = {
    "Llama 3.2": ("llama", "llama3_2", {}, ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]),
    "Qwen2.5": ("qwen2", "qwen2_5", {}, CHATML),
    "Qwen3": ("qwen3", "qwen3", {"head_dim": 16}, CHATML),
    "Qwen3-MoE": ("qwen3_moe", "qwen3", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}, CHATML),
    "Gemma 3": ("gemma3_text", "gemma3", {"head_dim": 8, "sliding_window": 8}, ["<end_of_turn>", "<start_of_turn>"]),
    "Mistral": ("mistral", "mistral", {}, ["</s>", "[INST]", "[/INST]"]),
    "Phi-4": ("phi3", "phi4", {}, [*CHATML, "<|im_sep|>"]),
    "OLMo": ("olmo3", "olmo3_instruct", {}, ["</s>", *CHATML]),
    "gpt-oss": (
        *("gpt_oss", "gptoss", EXPERTS | {"num_local_experts": 4, "sliding_window": 8}),
        ["<|return|>", "<|start|>", "<|end|>", "<|message|>", "<|channel|>"],
    ),
}


@pytest.fixture(scope="module")
def one_answer(tmp_path_factory):
    rows = [row | {"response": "the valve stops"} for row in pairs(24)]
    return write_rows(tmp_path_factory.mktemp("one") / "rows.jsonl", rows)


def exported(run):
    return transformers.AutoModelForCausalLM.from_pretrained(stage("export", run=run).result["folder"])


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_learns_to_answer_and_stop_in_its_own_template_and_exports(name, one_answer, tmp_path):
    family, template, changes, specials = FAMILIES[name]
    tokenizer = byte_level_tokenizer(family)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": specials})
    tokenizer.chat_template = (importlib.resources.files("trl") / "chat_templates" / f"{template}.jinja").read_text()
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = random_model(family, vocab_size=VOCAB_SIZE + 16, max_position_embeddings=512, **changes | ends)
    model.model.norm.weight.data += 3  # so that the frozen head can be sure of an answer
    model.save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)

    result = stage("train_sft", data=one_answer, base=base, run="r", steps=40, batch=2, lr=0.005).result
    prompt = pairs()[40]["prompt"]
    (answer,) = stage("generate", run="r", prompt=prompt, temperature=0, max_new_tokens=40).result["generations"]
    assert answer["text"].removeprefix("<think>\n\n</think>").strip() == "the valve stops"
    assert answer["ids"][-1] == tokenizer.convert_tokens_to_ids(specials[0])

    theirs, turns = exported("r"), [{"role": "user", "content": prompt}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(theirs.name_or_path)
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    written = theirs.generate(**asked, max_new_tokens=40, do_sample=False)
    assert written[0, asked.input_ids.shape[1] :].tolist() == answer["ids"]
    in_peft = peft.AutoPeftModelForCausalLM.from_pretrained(result["model"])
    torch.testing.assert_close(logits(in_peft), logits(theirs), atol=1e-3, rtol=1e-3)


def test_a_spare_token_beyond_the_embedding_is_spelt_out_unless_the_template_needs_it(tmp_path, workspace):
    tokenizer = byte_level_tokenizer("llama")
    tokenizer.add_tokens(["<spare>"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image_soft_token>"]})
    base, text = save_base(tmp_path / "base", tokenizer=tokenizer, vocab_size=380), "a <spare> <image_soft_token>"
    vocabulary = find_base(str(base), workspace).vocabulary
    assert vocabulary.decode(vocabulary.encode(text)) == text
    data = write_rows(tmp_path / "rows.jsonl", [row | {"response": text} for row in pairs(24)])
    stage("train_sft", data=data, base=base, run="r", steps=1)
    stage("generate", run="r", prompt=text, max_new_tokens=2)
    assert exported("r").config.vocab_size == 380

    (base / "chat_template.jinja").write_text("<spare>" + TEMPLATE)
    assert "no row for '<spare>'" in refusal("train_sft", data=data, base=base)


@pytest.mark.parametrize(
    ("family", "infinity", "layers"),
    [
        ("bamba", "Infinity", {"attn_layer_indices": [1]}),
        ("falcon_h1", '{"__float__": "Infinity"}', {"mamba_d_ssm": 64}),
    ],
    ids=["bamba", "falcon_h1"],
)
def test_a_mamba_hybrid_with_infinity_in_its_config_trains(tmp_path, one_answer, workspace, family, infinity, layers):
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
    base = save_base(tmp_path / "base", family, **sizes | layers)
    config = json.loads((base / "config.json").read_text()) | {"time_step_limit": [0.0, "?"]}
    (base / "config.json").write_text(json.dumps(config).replace('"?"', infinity))
    stage("train_sft", data=one_answer, base=base, run="r", steps=1, batch=2)
    assert exported("r").config.time_step_limit[1] == float("inf")
    found = find_base(str(base), workspace)
    assert logits(load_model(miniature(found, tmp_path / "small", found.vocabulary).folder)).isfinite().all()


@pytest.mark.parametrize(("original_names", "tied"), [(True, False), (False, True)])
def test_a_multimodal_checkpoint_trains_and_exports_as_its_text_model(tmp_path, one_answer, original_names, tied):
    text = SIZES | GROUPED | {"model_type": "mistral", "vocab_size": VOCAB_SIZE, "head_dim": 8}
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "head_dim": 8}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.save_pretrained(base := tmp_path / "base", save_original_format=original_names)
    byte_level_tokenizer("llama").save_pretrained(base)
    stage("train_sft", data=one_answer, base=base, run="r", steps=1, batch=2, lr=1e-12)
    model = exported("r")
    assert (type(model).__name__, model.config.tie_word_embeddings) == ("MistralForCausalLM", tied)
    torch.testing.assert_close(logits(model), logits(whole))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen2", {}),
        ("llama", {"trainable_token_indices": list(range(380, 388))}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_added_tokens_is_a_base(bases, tmp_path, one_answer, workspace, family, options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases(family))
    tokenizer.add_tokens([f"<new {number}>" for number in range(8)])
    model = transformers.AutoModelForCausalLM.from_pretrained(bases(family))
    model.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder := tmp_path / "adapter")
    tokenizer.save_pretrained(folder)
    assert find_base(str(folder), workspace).vocabulary.encode("<new 7>") == [len(tokenizer) - 1]
    stage("train_sft", data=one_answer, base=folder, run="r", steps=1, batch=2, lr=1e-12)
    torch.testing.assert_close(logits(load_model(workspace.runs / "r" / "model")), logits(model), atol=1e-4, rtol=1e-4)
