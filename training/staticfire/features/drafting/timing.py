"""One greedy answer, timed."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from staticfire.models.decoding.flags import DecodingFlags, Mode
from staticfire.models.language_model import LanguageModel


class Timed(NamedTuple):
    ids: list[int]
    passes: int
    seconds: float
    """With the pass that reads the prompt."""


def timed(model: LanguageModel, prompt: Sequence[int], mode: Mode, most_tokens: int) -> Timed:
    batcher = model.batcher(1)
    stream = batcher.add(prompt, DecodingFlags(mode=mode, temperature=0, max_new_tokens=most_tokens))
    started = time.perf_counter()
    batcher.finish_all()
    return Timed(stream.ids, stream.passes, time.perf_counter() - started)
