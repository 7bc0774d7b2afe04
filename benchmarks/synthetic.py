"""A base with random weights and rows of random letters, for measuring LoRA on a machine with no network."""

import json
import string
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Example
from staticfire.models.base import Base, find_base, with_weights

QWEN2_1_5B: Json = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
}
NARROW: Json = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 384}
"""Changes that make a step quick on a CPU. Its operations stay as they are, but for a chunk or two of the loss."""
TOY: Json = NARROW | {"num_hidden_layers": 1}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_base(folder: Path, changes: Json, device: torch.device | str = "cpu") -> Path:
    """It has the shape of Qwen2.5-1.5B but for `changes`, and a token for each byte. It is drawn on `device`."""
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=_TEMPLATE, pad_token=tokens[0], eos_token=tokens[2]
    ).save_pretrained(folder)
    config = transformers.Qwen2Config(**QWEN2_1_5B | changes, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@contextmanager
def offline_base(device: torch.device, toy: bool = False, **changes: int) -> Iterator[Base]:
    with tempfile.TemporaryDirectory() as folder:
        written = write_base(Path(folder, "base"), (TOY if toy else {}) | changes, device)
        yield with_weights(find_base(str(written), Workspace(folder)))


def conversations(count: int) -> list[Example]:
    """As uneven as instruction data is: about 180 tokens on average, and a few of nearly 1,000."""
    generator = np.random.default_rng(0)
    letters = list(string.ascii_lowercase)
    lengths = generator.lognormal(4.0, 0.9, (count, 2)).clip(1, 490).astype(int)
    return [
        [
            {"role": role, "content": "".join(generator.choice(letters, length))}
            for role, length in zip(("user", "assistant"), pair, strict=True)
        ]
        for pair in lengths
    ]


def write_conversations(path: Path, examples: list[Example]) -> str:
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in examples))
    return str(path)
