"""Training and loading tokenizers, and the four special tokens that the model needs."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from staticfire.config.errors import InputError
from staticfire.config.hub import hub_call, parse_reference
from staticfire.data.readers.folders import existing_path

TOKENIZER_FILE = "tokenizer.json"

# Our own name first, then those that other tokenizers use for the same job.
_SPECIAL_NAMES = {
    "pad": ["<|pad|>", "<pad>", "[PAD]"],
    "bos": ["<|bos|>", "<s>", "<bos>", "[BOS]", "<|begin_of_text|>", "[CLS]"],
    "eos": ["<|eos|>", "</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "[SEP]"],
    "mask": ["<|mask|>", "<mask>", "[MASK]"],
}


@dataclass(frozen=True)
class SpecialIds:
    pad: int
    bos: int
    eos: int
    mask: int


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[names[0] for names in _SPECIAL_NAMES.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # The trainer's time grows with the square of a word's length, and some text has no spaces.
    parts = (part for text in texts for part in re.split(r"(\S{256})", text))
    tokenizer.train_from_iterator(parts, trainer)
    return as_plain_text(tokenizer)


def find_tokenizer(value: str) -> Path:
    """Returns the tokenizer.json that a `--tokenizer` value names."""
    if value.startswith("hf:"):
        from huggingface_hub import hf_hub_download

        repo, revision = parse_reference(value)
        purpose = f"download {TOKENIZER_FILE} from {value}"
        return Path(hub_call(purpose, lambda: hf_hub_download(repo, TOKENIZER_FILE, revision=revision)))
    path = existing_path(value)
    return existing_path(str(path / TOKENIZER_FILE)) if path.is_dir() else path


def load_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"{path} is not a tokenizer.json ({error}). Give the file that save_pretrained writes."
        ) from error
    return as_plain_text(tokenizer)


def ensure_special_ids(tokenizer: Tokenizer) -> SpecialIds:
    """Returns the special tokens' ids, after adding those that the tokenizer lacks."""
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    ids: dict[str, Any] = {}
    for role, names in _SPECIAL_NAMES.items():
        name = next((name for name in names if name in present), names[0])
        if name not in present:
            tokenizer.add_special_tokens([name])
        ids[role] = tokenizer.token_to_id(name)
    return SpecialIds(**ids)


def id_count(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values()) + 1


def without_spare_tokens(tokenizer: Tokenizer, size: int, needed_by: str) -> Tokenizer:
    """Returns the tokenizer without its added tokens of id `size` and up, except those that `needed_by` contains.

    The text of a removed token is then spelt with ordinary tokens.
    """
    stored = json.loads(tokenizer.to_str())
    added = tokenizer.get_added_tokens_decoder()
    spare = {token.content for id_, token in added.items() if id_ >= size and token.content not in needed_by}
    stored["added_tokens"] = [token for token in stored["added_tokens"] if token["content"] not in spare]
    if isinstance(vocab := stored["model"]["vocab"], dict):
        stored["model"]["vocab"] = {text: id_ for text, id_ in vocab.items() if text not in spare}
    else:
        stored["model"]["vocab"] = [entry for entry in vocab if entry[0] not in spare]
    return as_plain_text(Tokenizer.from_str(json.dumps(stored)))


def count_bytes(tokenizer: Tokenizer, ids: Sequence[int]) -> int:
    """Returns how many bytes of text these tokens stand for. Special tokens stand for none."""
    if not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return len(tokenizer.decode(list(ids)).encode())
    # A byte-level token is spelt with one character a byte, so this is exact even where a window
    # begins in the middle of a character.
    added = tokenizer.get_added_tokens_decoder()
    total = 0
    for id_, count in zip(*(column.tolist() for column in np.unique(ids, return_counts=True)), strict=True):
        if id_ not in added:
            total += count * len(tokenizer.id_to_token(id_) or "")
        elif not added[id_].special:
            total += count * len(added[id_].content.encode())
    return total


def as_plain_text(tokenizer: Tokenizer) -> Tokenizer:
    """Turns off truncation and padding, and has "<|mask|>" in a text read as eight ordinary characters."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer
