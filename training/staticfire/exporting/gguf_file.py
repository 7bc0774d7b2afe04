"""GGUF files for llama.cpp, from a standard model's folder. llama.cpp takes a tokenizer's splitting rule by name."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from staticfire.config.console import warn
from staticfire.config.errors import InputError, RunError
from staticfire.config.storage import Json
from staticfire.data.vocabulary import Vocabulary
from staticfire.exporting.gguf_model import GgufModel
from staticfire.models.base import Base

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_OPENER = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_OPENER}{_UPPER}*{_LOWER}+|{_OPENER}{_UPPER}+{_LOWER}*|"
_RULES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_CASED_WORDS + r"\p{N}" + _REST.replace(r"[\r\n]*", r"[\r\n/]*"),): "tekken",
}


class Kind(NamedTuple):
    model: str
    pre: str


def tokenizer_kind(vocabulary: Vocabulary) -> Kind:
    stored = json.loads(vocabulary.tokenizer.to_str())
    if stored["model"]["type"] == "BPE" and stored["model"].get("byte_fallback"):
        return Kind("llama", "default")
    splitter = stored["pre_tokenizer"] or {"type": "none"}
    rule = tuple(filter(None, map(_step, splitter.get("pretokenizers", [splitter]))))
    if stored["model"]["type"] != "BPE" or rule not in _RULES:
        raise InputError(
            "llama.cpp has no rule that is known to split text as this model's tokenizer does, so a GGUF file "
            "would read other tokens. Export without --gguf."
        )
    return Kind("gpt2", _RULES[rule])


def add_tokenizer(writer: Any, vocabulary: Vocabulary) -> None:
    from gguf import TokenType

    kind = tokenizer_kind(vocabulary)
    tokenizer = vocabulary.tokenizer
    special = vocabulary.special
    added = tokenizer.get_added_tokens_decoder()
    tokens = []
    types = []
    for id_ in range(vocabulary.size):
        tokens.append(token := tokenizer.id_to_token(id_) or f"[UNUSED{id_}]")
        if tokenizer.id_to_token(id_) is None:
            types.append(TokenType.UNUSED)
        elif id_ in added and added[id_].special:
            types.append(TokenType.CONTROL)
        elif id_ in added and not (kind.model == "llama" and set(token) == {"▁"}):
            # llama.cpp prints these as they are spelt. Gemma's runs of spaces are added tokens, and merges too.
            types.append(TokenType.USER_DEFINED)
        else:
            is_byte = kind.model == "llama" and re.fullmatch("<0x[0-9A-F]{2}>", token)
            types.append(TokenType.BYTE if is_byte else TokenType.NORMAL)
    writer.add_tokenizer_model(kind.model)
    writer.add_tokenizer_pre(kind.pre)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    if kind.model == "llama":  # it joins the pair whose token scores highest, so an earlier merge must score more
        rank = {"".join(pair): place for place, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(rank.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith("▁"))
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(special.bos)
    writer.add_eos_token_id(special.eos)
    writer.add_eot_token_id(vocabulary.end_of_answer)
    writer.add_add_bos_token(tokenizer.encode("").ids[:1] == [special.bos])
    if vocabulary.chat:
        writer.add_chat_template(vocabulary.chat["template"])


def _step(step: Json) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel" if step.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return pattern
    return "unknown"


TYPES = ("F16", "Q8_0", "Q4_K_M")
_MOST_ERROR = {"F16": 0.002, "Q8_0": 0.03, "Q4_K_M": 0.25}  # of a tensor, relative to its size


def require_convertible(base: Base, types: list[str]) -> None:
    model = GgufModel.of(base)
    if model.context_length < model.config.max_position_embeddings:
        warn(
            "llama.cpp cannot slide this model's attention window, so the GGUF file's context is that window: "
            f"{model.context_length:,} tokens."
        )
    tokenizer_kind(base.vocabulary)
    if "Q4_K_M" in types:
        llama_cpp("llama-quantize")


def llama_cpp(program: str, needed_by: str = "Q4_K_M") -> str:
    if not (path := shutil.which(program, path=os.environ.get("LLAMA_CPP_BIN")) or shutil.which(program)):
        raise InputError(
            f"{needed_by} needs llama.cpp's {program}, which is not on PATH. Install it with `conda install -c "
            "conda-forge llama.cpp` or `brew install llama.cpp`, or name its folder in LLAMA_CPP_BIN."
            + (" F16 and Q8_0 need nothing, and Modal's image has it." if needed_by in TYPES else "")
        )
    return path


def write_gguf(base: Base, kind: str, path: Path, name: str) -> None:
    """Writes a GGUF file, and reads it back to verify it."""
    model = GgufModel.of(base)
    if kind == "Q4_K_M":
        _write(model, "F16", wide := path.with_suffix(".f16"), name)
        command = [llama_cpp("llama-quantize"), str(wide), str(path), kind]
        ran = subprocess.run(command, capture_output=True, text=True, errors="replace")
        wide.unlink()
        if ran.returncode:
            raise RunError(f"llama-quantize ended with status {ran.returncode}: {ran.stderr.strip()[-500:]}")
    else:
        _write(model, kind, path, name)
    _verify(model, kind, path)


def _write(model: GgufModel, kind: str, path: Path, name: str) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, model.architecture, use_temp_file=True)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    model.add_settings(writer)
    add_tokenizer(writer, model.base.vocabulary)
    for key, values in model.tensors():
        # Q8_0 packs 32 values of a row at a time.
        stored = "F32" if values.ndim == 1 else "F16" if values.shape[1] % 32 else kind
        quantized = gguf.GGMLQuantizationType[stored]
        writer.add_tensor(key, gguf.quantize(values, quantized), raw_dtype=quantized)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _verify(model: GgufModel, kind: str, path: Path) -> None:
    import gguf

    written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, values in model.tensors():
        read = gguf.dequantize(written[name].data, written[name].tensor_type).reshape(values.shape)
        if not np.linalg.norm(read - values) <= _MOST_ERROR[kind] * np.linalg.norm(values) + 1e-4:
            raise RunError(f"{name} does not survive {kind}: {path.name} holds other values. Nothing was written.")
