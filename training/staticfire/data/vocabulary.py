"""A vocabulary holds a model's tokenizer, and turns text and conversations into token ids."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import read_settings
from staticfire.config.storage import Json, json_sha256
from staticfire.data.chat.template import QUOTED, Answer, ChatTemplate, Exchange, Turn, has_tools, is_scored
from staticfire.data.tokenizer import SpecialIds, as_plain_text, ensure_special_ids, id_count, without_spare_tokens
from staticfire.migrations.reading import first_row

_ANCHORS = ("\ufdd1", "\n", ":")  # the first is a noncharacter
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
_KINDS_OF_ANSWER: tuple[Json, ...] = ({}, {"reasoning_content": "c"}, {"content": "", "tool_calls": [_CALL]})
_ANSWER_MARKERS = re.compile(r"[<\[]/?(think|thinking|reasoning|answer|tool_calls?)[>\]]", re.IGNORECASE)
"""Models write these special tokens in answers, even where their template does not."""


def has_thinking(template: str) -> bool:
    return bool(re.search(r"</?think>|\[THINK\]|<\|channel\|>analysis", template))


def generation_ends(folder: Path) -> tuple[int, ...]:
    """Returns the end tokens of a transformers model, which may be more than its tokenizer's one."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.is_file():
            ends = read_settings(path, "The model's").get("eos_token_id", [])
            return tuple(id_ for id_ in (ends if isinstance(ends, list) else [ends]) if isinstance(id_, int))
    return ()


class ScoredRow(NamedTuple):
    ids: list[int]
    scored: list[bool]


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    special: SpecialIds
    """For a pretrained model, the mask and pad ids lie beyond `size`, because the model has no such tokens."""
    size: int
    """The model's embedding has this many rows. The tokenizer may use fewer."""
    chat: Json | None = None
    """This holds the chat `template`, and the named special `tokens` that it may use."""
    named_tokens: Json | None = field(default=None, compare=False)
    """A pretrained tokenizer's named special tokens are kept here, for a template that it is given later."""
    other_ends: tuple[int, ...] = field(default=(), compare=False)
    """These tokens end an answer, according to the model's generation_config.json."""
    response_template: Json | None = field(default=None, compare=False)
    """This tells transformers' response parser how the model writes tool calls, if its tokenizer says so."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int | None) -> "Vocabulary":
        """Makes the vocabulary of a new model, and adds to the tokenizer the special tokens that it lacks."""
        special = ensure_special_ids(tokenizer)
        needed = id_count(tokenizer)
        # Matrix products on a GPU want a multiple of 64.
        return cls(tokenizer, special, size if size and size >= needed else -(-needed // 64) * 64)

    @classmethod
    def pretrained(cls, folder: Path, size: int, name: str) -> "Vocabulary":
        """Loads a model's tokenizer through transformers, which can differ from the folder's tokenizer.json."""
        from transformers import AutoTokenizer

        try:
            loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            tokenizer = as_plain_text(Tokenizer.from_str(loaded.backend_tokenizer.to_str()))
        except Exception as error:  # the libraries raise nothing narrower
            raise InputError(f"The tokenizer of {name} does not load: {error}") from error
        if loaded.eos_token_id is None:
            raise InputError(f"The tokenizer of {name} has no end token. Set eos_token in its tokenizer_config.json.")
        if (count := id_count(tokenizer)) > size:
            template = loaded.get_chat_template() if loaded.chat_template else ""
            tokenizer = without_spare_tokens(tokenizer, size, f"{loaded.eos_token} {loaded.bos_token} {template}")
        if id_count(tokenizer) > size:
            raise InputError(
                f"The tokenizer of {name} has {count:,} ids, and the model only {size:,}, so it has no row for "
                f"{tokenizer.id_to_token(id_count(tokenizer) - 1)!r}. Call resize_token_embeddings, and save it again."
            )
        begin = loaded.eos_token_id if loaded.bos_token_id is None else loaded.bos_token_id
        tokens = {key: value for key, value in loaded.special_tokens_map.items() if isinstance(value, str)}
        chat = {"template": loaded.get_chat_template(), "tokens": tokens} if loaded.chat_template else None
        special = SpecialIds(size + 1, begin, loaded.eos_token_id, size)
        return cls(tokenizer, special, size, chat, tokens, generation_ends(folder), loaded.response_template)

    def tokens_sha256(self) -> str:
        return json_sha256([self.tokenizer.to_str(), dataclasses.asdict(self.special), self.size])

    def sha256(self) -> str:
        return json_sha256([self.tokens_sha256(), self.chat])

    def without_template(self) -> "Vocabulary":
        return dataclasses.replace(self, chat=None)

    def with_template(self, source: str) -> "Vocabulary":
        """Returns a copy with this chat template. No token is added: EOS replaces an end marker that is missing."""
        eos = self._eos
        own = {"bos_token": self.tokenizer.id_to_token(self.special.bos), "eos_token": eos}
        tokens = self.chat["tokens"] if self.chat else self.named_tokens or own
        template = ChatTemplate(source, tokens, self._specials, eos)
        if not template.end_token and (marker := re.match(r"\s*(<\S+?>)", template.after_answer())):
            say(f"The tokenizer lacks the chat template's {marker[1]}, so {eos} takes its place.")
            source = source.replace(marker[1], eos)
        return dataclasses.replace(self, chat={"template": source, "tokens": tokens})

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def encode_raw(self, text: str) -> list[int] | None:
        """Returns the tokens of a prompt that spells out its own special tokens, and None for one that has none."""
        if not self._special_ids.intersection(ids := self._with_specials.encode(text, add_special_tokens=False).ids):
            return None
        return [self.special.bos, *ids] if self.adds_begin and ids[0] != self.special.bos else ids

    def encode_answer(self, text: str) -> list[int]:
        """Returns the tokens of an answer that follows a prompt, without its end token."""
        return [*self.answer_opening, *self._continuation(text)] if text else []

    def has_tokens_of(self, other: "Vocabulary") -> bool:
        """Returns whether every id stands for the same token in both."""
        return self.tokenizer.get_vocab() == other.tokenizer.get_vocab()

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """Decodes `ids` as the continuation of `after`, because some tokenizers drop a leading space."""
        opening, inner = self._answer_markup
        if list(ids[: len(opening)]) == opening:
            ids = ids[len(opening) :]
        hidden = self._special_ids - inner

        def written(ids: Sequence[int]) -> str:
            return self.tokenizer.decode([id_ for id_ in ids if id_ not in hidden], skip_special_tokens=not inner)

        before = written(after)
        text = written([*after, *ids])
        return text[len(before) :] if text.startswith(before) else written(ids)

    def answer_text(self, ids: Sequence[int]) -> str:
        """Decodes an answer that is to be parsed. Special tokens stay, so that none can hide inside a number."""
        ended = bool(ids) and ids[-1] in self.stop_ids
        return self.tokenizer.decode(list(ids[: len(ids) - ended]), skip_special_tokens=False)

    @property
    def answer_opening(self) -> list[int]:
        """The template begins a plain answer with these tokens. `decode` leaves them out once all are there."""
        return self._answer_markup[0]

    def unspeakable(self) -> list[int]:
        """Returns the ids that generated text must never contain."""
        special = self.special
        ids = {special.pad, special.mask, special.bos, *range(id_count(self.tokenizer), self.size)}
        ids |= self._special_ids - self._answer_markup[1]
        return sorted(id_ for id_ in ids - self.stop_ids if id_ < self.size)

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        return {id_ for id_, token in self.tokenizer.get_added_tokens_decoder().items() if token.special}

    @functools.cached_property
    def _answer_markup(self) -> tuple[list[int], set[int]]:
        """Returns a plain answer's opening, where gpt-oss names a channel, and the special tokens inside any answer."""
        answers = []
        for more in _KINDS_OF_ANSWER if self.chat else ():
            turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"} | more]
            with contextlib.suppress(InputError):  # a template that takes no such turn still prompts
                row = self.rows(turns)[0][0]
                answers.append(list(itertools.compress(row.ids, row.scored))[:-1])
        inner = self._special_ids.intersection(itertools.chain(*answers)) - self.stop_ids
        plain = answers[0] if answers else []
        opening = plain[: max((at + 1 for at, id_ in enumerate(plain) if id_ in inner), default=0)]
        named = {id_ for id_ in self._special_ids if _ANSWER_MARKERS.fullmatch(str(self.tokenizer.id_to_token(id_)))}
        return opening, inner | named

    @property
    def thinks(self) -> bool:
        return has_thinking((self.chat or {}).get("template", ""))

    @functools.cached_property
    def adds_begin(self) -> bool:
        """This is true if the tokenizer puts the begin token in front of a text."""
        return self.tokenizer.encode("a").ids[:1] == [self.special.bos]

    @functools.cached_property
    def stop_ids(self) -> set[int]:
        return {self.special.eos, self.end_of_answer, *(id_ for id_ in self.other_ends if id_ < self.size)}

    @functools.cached_property
    def end_of_answer(self) -> int:
        """This is the special token that the template puts after an answer, or else the end token."""
        return self._id_or_eos(self._template.end_token if self.chat else None)

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """Returns the prompt tokens after which the model writes its answer."""
        return self._encode_rendered(self._template.prompt(turns))[0] if self.chat else self._plain(turns).ids

    def rows(self, turns: Sequence[Turn]) -> tuple[list[ScoredRow], set[str]]:
        """Returns rows that score each answer once, with its end token, after the very tokens that `prompt` gives it.

        Answers share a row as long as the template leaves their history as it was. Also returns the kinds of text
        that the template has discarded.
        """
        if not self.chat:
            return [self._plain(turns)], {"'name'" for turn in turns if "name" in turn}
        rows: list[ScoredRow] = []
        lost: set[str] = set()
        for exchange in self._template.exchanges(turns):
            prompt, answer = self._encode_exchange(exchange)
            earlier = rows.pop().scored if rows and prompt[: len(rows[-1].ids)] == rows[-1].ids else []
            scored = earlier + [False] * (len(prompt) - len(earlier)) + [True] * len(answer)
            rows.append(ScoredRow(prompt + answer, scored))
            lost |= exchange.lost
        return rows, lost

    def require_untemplated(self, turns: Sequence[Turn]) -> None:
        """Refuses messages that hold the chat template already. It would be applied to them a second time."""
        for turn in turns:
            is_answer = turn["role"] == "assistant"
            ends = self._end_markers if is_answer else self._prompt_markers
            if marker := next((end for end in ends if turn["content"].rstrip().endswith(end)), None):
                raise InputError(
                    f"Its {'answer' if is_answer else 'prompt'} ends with {marker!r}, so it holds the chat template "
                    "already, and would get it twice. Give the messages without the template's markers."
                )

    @functools.cached_property
    def _end_markers(self) -> list[str]:
        return [str(self.tokenizer.id_to_token(id_)) for id_ in sorted(self.stop_ids)]

    @functools.cached_property
    def _prompt_markers(self) -> list[str]:
        marker = self._template.after_question().strip() if self.chat else ""
        return [marker] if len(marker) > 3 else []

    def conversation(self, turns: Sequence[Turn]) -> tuple[list[int], list[bool]]:
        """Returns one row, for reading rules that do not follow the template. Prefer `rows`."""
        if not self.chat:
            return self._plain(turns)
        written = self._specials.search(self._template.after_answer())
        end_id = self._id_or_eos(written[0] if written else None)
        return first_row(turns, self._template.as_given, self._encode_rendered, end_id, QUOTED)

    def _id_or_eos(self, token: str | None) -> int:
        found = self.tokenizer.token_to_id(token) if token else None
        return self.special.eos if found is None else found

    @property
    def _eos(self) -> str:
        return str(self.tokenizer.id_to_token(self.special.eos))

    def _plain(self, turns: Sequence[Turn]) -> ScoredRow:
        if has_tools(turns):
            raise InputError("Tools need a chat template, and the model has none. Give one with --chat-template.")
        ids = [self.special.bos]
        scored = [False]
        for turn in turns:
            if turn["role"] == "assistant":
                part = [*self.encode("".join(Answer.of(turn))), self.special.eos]
            else:
                part = self.encode(turn["content"] + "\n")
            ids = ids + part
            scored = scored + [is_scored(turn)] * len(part)
        return ScoredRow(ids, scored)

    def _encode_exchange(self, exchange: Exchange) -> tuple[list[int], list[int]]:
        prompt, whole = (self._encode_rendered(exchange.prompt + rest)[0] for rest in ("", exchange.answer))
        if not prompt:
            raise InputError("The chat template gives an empty prompt. Give another with --chat-template.")
        if whole[: len(prompt)] != prompt:
            whole = prompt + self._continuation(exchange.answer)  # inference has only its half of the token at the seam
        return prompt, whole[len(prompt) :] + ([] if exchange.ended else [self.end_of_answer])

    def _continuation(self, text: str) -> list[int]:
        """Encodes a continuation behind an anchor character, because some tokenizers put a space in front of a text."""
        for anchor in _ANCHORS:
            ids = self._encode_rendered(anchor + text)[0]
            own = self.encode(anchor)
            if ids[: len(own)] == own:
                return ids[len(own) :]
        raise InputError("The tokenizer cannot encode an answer apart from its prompt. Give another --chat-template.")

    def _encode_rendered(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the ids, and the character at which each ends. Only the template's special tokens are special."""
        quoted = {match.start() - count for count, match in enumerate(re.finditer(QUOTED, text))}
        text = text.replace(QUOTED, "")
        encoding = self._with_specials.encode(text, add_special_tokens=False)
        ids: list[int] = []
        ends: list[int] = []
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            written = quoted and quoted.intersection(range(start, end)) and self._specials.search(text, start, end)
            part = self.encode(text[start:end]) if written else [id_]
            ids += part
            ends += [end] * len(part)
        return ids, ends

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        assert self.chat
        return ChatTemplate(self.chat["template"], self.chat["tokens"], self._specials, self._eos)

    @functools.cached_property
    def _with_specials(self) -> Tokenizer:
        """This copy of the tokenizer encodes special tokens in a text as special tokens."""
        return Tokenizer.from_str(self.tokenizer.to_str())

    @functools.cached_property
    def _specials(self) -> re.Pattern[str]:
        names = [token.content for token in self.tokenizer.get_added_tokens_decoder().values() if token.special]
        return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
