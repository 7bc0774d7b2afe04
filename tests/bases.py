"""Small pretrained models, as transformers saves them, and rows to train them on."""

import json
import random

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.running import arguments, call, prose

TEMPLATE = (
    "<|im_start|>system\nBe brief.<|im_end|>\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 160}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2}
FAMILIES = {
    "llama": GROUPED | {"tie_word_embeddings": True, "rms_norm_eps": 1e-5},
    "qwen2": GROUPED | {"tie_word_embeddings": False},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
}
QWEN2_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
VOCAB_SIZE = 384


def byte_level_tokenizer(family):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if family == "qwen2":
        steps = [pre_tokenizers.Split(Regex(QWEN2_RULE), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence(steps)
    specials, alphabet = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": specials, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator([prose(20_000)], trainers.BpeTrainer(vocab_size=VOCAB_SIZE - 4, **options))
    # The pad token is the end token, as in many published models.
    names = dict.fromkeys(["eos_token", "pad_token"], "<|endoftext|>" if family == "gpt2" else "<|im_end|>")
    template = None if family == "gpt2" else TEMPLATE
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **names)


def random_model(family, **changes):
    """Every weight is drawn, so that no norm or bias hides a mistake."""
    settings = SIZES | FAMILIES.get(family, GROUPED) | {"vocab_size": VOCAB_SIZE, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **settings | {"bos_token_id": 1, "eos_token_id": 2} | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.6 / weight.shape[-1] ** 0.5
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(3, 20)[None]).logits


def save_base(folder, family="llama", tokenizer=None, **changes):
    random_model(family, **changes).save_pretrained(folder)
    (tokenizer or byte_level_tokenizer(family)).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def pairs(count=60, seed=0):
    """The response follows from the prompt's first word."""
    generator, lines = random.Random(seed), prose(80 * count, seed).splitlines()
    prompts = [" ".join(line.split()[: generator.randint(2, 8)]) + f" {n}" for n, line in enumerate(lines[:count])]
    return [
        {"prompt": p, "response": "the valve stops" if p[0] < "n" else "a rocket burns fuel slowly"} for p in prompts
    ]


def stage(name, /, **flags):
    """A stage that must succeed."""
    ran = call(name, *arguments(**flags))
    assert ran.status == 0, ran.stderr
    return ran


def refusal(name, **flags):
    ran = call(name, *arguments(**flags))
    assert ran.status == 2, ran.stderr
    return ran.result["error"]
