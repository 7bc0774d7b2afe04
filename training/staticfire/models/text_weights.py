"""Where a folder that transformers saved keeps its text model's weights, and whether its head is tied. No torch."""

import functools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from staticfire.config.errors import InputError
from staticfire.models.base import Base

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MULTIMODAL = ("mistral3", "gemma3")
"""The models that compute text exactly as the text model inside them does."""

_COMPARED_AT_ONCE = 1 << 20
_ITEM_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]


def stored_weights(base: Base) -> dict[str, Stored]:
    """Every tensor, under its name in the files. There are none until a Hub model is fetched."""
    found: dict[str, Stored] = {}
    for path in sorted(base.folder.glob("model*.safetensors")):
        try:
            with safe_open(path, "np") as file:
                keys = file.keys()
                found |= {key: Stored(path, key, tuple(file.get_slice(key).get_shape())) for key in keys}
        except SafetensorError as error:
            raise InputError(
                f"The weights of {base.source} are cut short or damaged ({error}). Copy it again."
            ) from error
    return found


def text_weights(base: Base) -> dict[str, Stored]:
    """Under the names that they have in a text model. A head that is tied is listed as the embedding."""
    found = stored_weights(base)
    if base.config["model_type"] in MULTIMODAL:
        found = {name: stored for key, stored in found.items() if (name := _name_in_text_model(key))}
    if says_tied(base) and HEAD in found and _are_equal(found.setdefault(EMBEDDING, found[HEAD]), found[HEAD]):
        del found[HEAD]
    return found


def says_tied(base: Base) -> bool:
    """What the config says. transformers overrules it if the files hold a head that differs from the embedding."""
    by_default = base.config["model_type"] in (*MULTIMODAL, "gemma3_text")
    return bool(base.config.get("tie_word_embeddings", by_default) or base.text_config.get("tie_word_embeddings"))


def _name_in_text_model(key: str) -> str | None:
    """The files may hold that model alone: a merged adapter's and the dry run's miniature do."""
    if key in (HEAD, f"language_model.{HEAD}"):
        return HEAD
    match = re.fullmatch(r"(?:model\.|language_model\.)+((?:embed_tokens|layers|norm)\..+)", key)
    return f"model.{match[1]}" if match else None


def _are_equal(first: Stored, second: Stored) -> bool:
    versions = tuple(each.file.stat().st_mtime_ns for each in (first, second))
    return first == second or (first.shape == second.shape and _have_equal_values(first, second, versions))


@functools.cache
def _have_equal_values(first: Stored, second: Stored, versions: tuple[int, ...]) -> bool:
    """Planning asks many times, and a head can have a gigabyte. `versions` only keys the cache."""
    return all(np.array_equal(*pair) for pair in zip(_pieces(first), _pieces(second), strict=True))


def _pieces(stored: Stored) -> Iterator[NDArray[np.floating]]:
    """safetensors reads bf16 only through torch."""
    with stored.file.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[stored.key]
        if entry["dtype"] not in _ITEM_TYPES:
            raise InputError(f"{stored.key} in {stored.file} is {entry['dtype']}. Give a model that is not quantised.")
        file.seek(entry["data_offsets"][0], 1)
        for left in range(math.prod(stored.shape), 0, -_COMPARED_AT_ONCE):
            values = np.fromfile(file, _ITEM_TYPES[entry["dtype"]], min(left, _COMPARED_AT_ONCE))
            yield (values.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else values
