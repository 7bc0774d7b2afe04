"""Builds the prompts of a drafter's base, and times its greedy answers."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from staticfire.grading.rows import PromptRow
from staticfire.models.decoding.flags import DecodingFlags, Mode
from staticfire.models.language_model import LanguageModel


def prompt_ids(model: LanguageModel, row: PromptRow) -> list[int]:
    """Returns a prompt's tokens as `generate` builds them: a model not trained on answers continues the text."""
    return row.ids if model.answers or not isinstance(row.prompt, str) else model.opening(row.prompt)


class Timed(NamedTuple):
    ids: list[int]
    passes: int
    seconds: float
    """The time taken, including the pass that reads the prompt."""


def timed(model: LanguageModel, prompt: Sequence[int], mode: Mode, most_tokens: int) -> Timed:
    batcher = model.batcher(1)
    stream = batcher.add(prompt, DecodingFlags(mode=mode, temperature=0, max_new_tokens=most_tokens))
    started = time.perf_counter()
    batcher.finish_all()
    return Timed(stream.ids, stream.passes, time.perf_counter() - started)
