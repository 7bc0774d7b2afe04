"""What steers a row's next token beside its logits: a grammar's mask, biases and penalties. All is on the host."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.grammars import Matchers
from staticfire.models.decoding.tools import CallFormat, wrapped_tools

if TYPE_CHECKING:
    from llguidance import LLMatcher

Changes = dict[int, tuple[float, float]]
"""For some tokens: what is added to the logit, and the repetition penalty that scales it before that."""


class Guide:
    """Compiles a request's constraints and tools for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @functools.cached_property
    def call_format(self) -> CallFormat:
        return CallFormat.of(self.vocabulary)

    def matcher(self, flags: DecodingFlags) -> "LLMatcher | None":
        """Returns a new matcher if the flags constrain the answer. Raises if this model cannot serve them."""
        if beyond := [id_ for id_ in flags.biases if id_ >= self.vocabulary.size]:
            raise InputError(f"--logit-bias names token {beyond[0]}, and the model has {self.vocabulary.size:,}.")
        calls = self.call_format if flags.offers_tools else None
        if calls and flags.forces_calls:
            choice = flags.tool_choice or "auto"
            markers = self._matchers.markers
            return self._matchers.new(
                calls.grammar(flags.tool_list, choice, flags.parallel_tool_calls, flags.rule, markers)
            )
        return self._matchers.new(f"start: {flags.rule}") if flags.rule else None

    def split_calls(self, text: str, flags: DecodingFlags, context: Sequence[int]) -> tuple[str, list[Json]]:
        """Returns the content of an answer that has ended, and its tool calls."""
        if not flags.offers_tools:
            return text, []
        return self.call_format.read(text, wrapped_tools(str(flags.tools)), flags.forces_calls, list(context))

    def logprobs(self, reported: Sequence[Sequence[tuple[int, float]]]) -> list[Json]:
        """Returns a stream's log-probabilities in OpenAI's form. A token that was not allowed is not listed."""

        def entry(id_: int, logprob: float) -> Json:
            content = self._matchers.bytes_of(id_)
            return {"token": content.decode(errors="replace"), "logprob": logprob, "bytes": list(content)}

        return [
            entry(*drawn) | {"top_logprobs": [entry(*each) for each in likeliest if each[1] > -math.inf]}
            for drawn, *likeliest in reported
            if drawn[0] not in self.vocabulary.stop_ids
        ]

    @functools.cached_property
    def _matchers(self) -> Matchers:
        return Matchers(self.vocabulary)


@dataclass
class Steering:
    flags: DecodingFlags
    matcher: "LLMatcher | None"
    biases: dict[int, float]

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        """Returns a bit for each token that may come next, and the same after each draft. None allows all."""
        masks: list[bytes | None] = []
        if matcher := self.matcher:
            masks.append(matcher.compute_bitmask())
            # Beyond a draft that is not allowed, nothing is used, because the model cannot draw that draft.
            for draft in drafts[: matcher.validate_tokens(list(drafts))] if drafts else ():
                if matcher.is_stopped():
                    break
                matcher.consume_token(draft)
                masks.append(matcher.compute_bitmask())
            if masks[1:]:
                matcher.rollback(len(masks) - 1)
        return masks + [None] * (1 + len(drafts) - len(masks))

    def changes(self, context: Sequence[int], written: Sequence[int], drafts: Sequence[int]) -> Changes:
        """Returns how the logits after the drafts change. The repetition penalty counts the prompt's tokens too."""
        flags = self.flags
        changes: Changes = {}
        if flags.repetition_penalty != 1:
            changes = dict.fromkeys([*context, *written, *drafts], (0.0, flags.repetition_penalty))
        shifts = dict(self.biases)
        if flags.frequency_penalty or flags.presence_penalty:
            for id_, count in Counter([*written, *drafts]).items():
                shifts[id_] = shifts.get(id_, 0) - flags.presence_penalty - count * flags.frequency_penalty
        return changes | {id_: (shift, changes.get(id_, (0, 1.0))[1]) for id_, shift in shifts.items()}

    def accept(self, token: int) -> str | None:
        """Moves the matcher past a token, and returns its error if it has one."""
        if self.matcher and not self.matcher.consume_token(token):
            return self.matcher.get_error().splitlines()[0]
        return None
