"""GGUF for each family, under the real llama-server: log-probabilities, greedy tokens and tokenisation."""

import json

import gguf
import pytest
import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from staticfire.config.errors import InputError
from staticfire.exporting.gguf_file import require_convertible, write_gguf
from staticfire.models.base import Base, find_base
from tests.bases import VOCAB_SIZE, byte_level_tokenizer, random_model, refusal, save_base, stage
from tests.exporting.test_export import PROMPTS, llama_server, serving  # noqa: F401 - a fixture
from tests.models.test_bases import IDS, LLAMA3
from tests.models.test_hybrid_families import ALTERNATING, MINISTRAL3, YARN, edit_config, with_own_head
from tests.running import prose

TEXTS = [*PROMPTS, "theRocket  BURNS    fuel's/\n/ path:/\n\n\tend"]
TEKKEN_RULE = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
}
GEMMA = {"query_pre_attn_scalar": 6, "rope_parameters": GEMMA_ROPE}


def tekken_tokenizer():
    """It learns its merges without the rule, so that any other rule joins what this one keeps apart."""
    tokenizer, as_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = as_bytes, decoders.ByteLevel()
    options = {"special_tokens": ["<unk>", "<s>", "</s>"], "initial_alphabet": as_bytes.alphabet()}
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=VOCAB_SIZE, show_progress=False, **options))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(TEKKEN_RULE), "isolated"), as_bytes])
    names = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names)


def gemma_tokenizer():
    """As in Gemma's, a run of spaces is both a merge and an added token."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(prose(9000).splitlines(), trainers.BpeTrainer(vocab_size=100, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\n", "\n\n", "▁▁"]
    tokens += [*(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab, merges = {token: id_ for id_, token in enumerate(tokens)}, [*map(tuple, learnt["merges"]), ("▁", "▁")]
    tokenizer = transformers.GemmaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in tokens[5:8]])
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "context"),
    [
        ("qwen3", {"rope_parameters": YARN}, 160),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.5}, "head_dim": 8}, 160),
        ("mistral", {"sliding_window": 64, "rope_parameters": {"rope_type": "llama3", **LLAMA3}}, 64),
        ("ministral3", MINISTRAL3, 160),
        ("gemma3_text", GEMMA | ALTERNATING | {"final_logit_softcapping": 3.0}, 160),
        ("gemma3_text", GEMMA | {"sliding_window": 64}, 64),
        ("gemma3_text", GEMMA | {"sliding_window": 40, "num_hidden_layers": 62}, 160),  # as deep as 27B
    ],
)
def test_llama_cpp_computes_what_transformers_does(llama_server, tmp_path, workspace, family, changes, context):  # noqa: F811
    made = {"gemma3_text": gemma_tokenizer, "mistral": tekken_tokenizer, "ministral3": tekken_tokenizer}
    tokenizer = made[family]() if family in made else byte_level_tokenizer("qwen2")
    folder = save_base(tmp_path / "base", family, tokenizer, **{"head_dim": 16} | changes)
    write_gguf(find_base(str(folder), workspace), "F16", path := tmp_path / "model.gguf", "model")
    fields = gguf.GGUFReader(path).fields
    assert fields[f"{fields['general.architecture'].contents()}.context_length"].contents() == context

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, prompt = transformers.AutoModelForCausalLM.from_pretrained(folder), IDS[0, : context - 12].tolist()
    with serving(llama_server, path) as ask:
        for text in TEXTS:
            assert ask("tokenize", content=text, add_special=True)["tokens"] == tokenizer(text).input_ids
            assert ask("detokenize", tokens=tokenizer.encode(text, add_special_tokens=False))["content"] == text
        # The server fails on half a character, and stops at an end token.
        pieces = [tokenizer.decode([id_], skip_special_tokens=True) for id_ in range(VOCAB_SIZE)]
        banned = [id_ for id_, piece in enumerate(pieces) if not (piece and piece.isascii())]
        options = {"n_predict": 8, "temperature": 0, "n_probs": 20, "logit_bias": [[id_, False] for id_ in banned]}
        steps = ask("completion", prompt=prompt, **options)["completion_probabilities"]
    written = [step["id"] for step in steps]
    expected = model(torch.tensor([prompt + written[:-1]])).logits[0, -8:].log_softmax(1)
    assert written == expected.index_fill(1, torch.tensor(banned), -torch.inf).argmax(1).tolist()
    tops = [(place, each) for place, step in enumerate(steps) for each in step["top_logprobs"]]
    errors = [abs(each["logprob"] - expected[place, each["id"]].item()) for place, each in tops]
    assert len(errors) == 8 * 20
    assert max(errors) < 0.005 * model.config.num_hidden_layers**0.5  # each layer rounds to fp16


def test_a_head_of_its_own_is_written_although_the_config_says_tied(tmp_path, workspace):
    write_gguf(find_base(str(with_own_head(tmp_path / "base")), workspace), "F16", tmp_path / "model.gguf", "model")
    written = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    head = random_model("llama", tie_word_embeddings=False).lm_head.weight
    assert torch.equal(torch.tensor(written["output.weight"]), head.half())


def test_a_window_that_llama_cpp_lacks_is_announced_before_any_work(tmp_path):
    base = save_base(tmp_path / "base", "mistral", sliding_window=24)
    flags = {"model": base, "out": tmp_path / "out", "gguf": "F16", "dry_run": True}
    assert "that window: 24 tokens" in stage("export", **flags).stderr
    edit_config(base, hidden_act="relu")
    assert "the activation 'relu'" in refusal("export", **flags)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "YaRN with a ramp of its own"),
        ("qwen2", {"rope_parameters": {"rope_type": "llama3", **LLAMA3}}, "llama3 RoPE"),
        ("qwen2", {"head_dim": 16}, "heads that do not add up"),
        ("qwen3_moe", {}, "the architecture 'qwen3_moe'"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "no regular pattern"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "both directions"),
        ("gemma3", {"text_config": {"rope_scaling": YARN}}, "yarn RoPE"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, family, changes, cause):
    with pytest.raises(InputError, match=cause):
        require_convertible(Base("b", "b", {"model_type": family, "num_hidden_layers": 2} | changes, tmp_path), ["F16"])
