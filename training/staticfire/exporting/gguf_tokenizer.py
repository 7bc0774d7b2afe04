"""A tokenizer as GGUF holds it. llama.cpp takes its splitting rule by name, so that is derived from the rule."""

import json
import re
from typing import Any, NamedTuple

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.data.vocabulary import Vocabulary

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_OPENER, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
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

    kind, tokenizer, special = tokenizer_kind(vocabulary), vocabulary.tokenizer, vocabulary.special
    added, tokens, types = tokenizer.get_added_tokens_decoder(), [], []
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
