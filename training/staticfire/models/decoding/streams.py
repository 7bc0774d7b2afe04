"""One request's progress through a batcher."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from staticfire.models.decoding.decoders import Canvas
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.network import OwnCache
from staticfire.models.decoding.sampler import Sampler


@dataclass(eq=False)
class Stream:
    """What the caller sees."""

    context: Sequence[int]
    flags: DecodingFlags
    ids: list[int] = field(default_factory=list)
    """The new tokens that are settled, with the end token if there was one. It only ever grows."""
    unsettled: Canvas = ()
    """What diffusion has behind those, with None for a masked token."""
    finish: Literal["stop", "length", "cancelled"] | None = None
    error: Exception | None = None
    """What ended this stream alone."""
    passes: int = 0
    """Reading the prompt counts as one."""
    states: Tensor | None = None
    """From a batcher that keeps them: the last hidden state that predicted each token but the first."""


@dataclass(eq=False)
class Row:
    """A stream that is decoded from left to right."""

    stream: Stream
    sampler: Sampler
    count: int
    """The most new tokens."""
    text: list[int]
    """What its slot is to hold, and the newest token, which has yet to be read."""
    read: int = 0
    decoding: bool = False
    """Whether its prompt is read."""
    uniforms: list[float] = field(default_factory=list)
    """The number that decides each new token. The sampler draws those that the caller did not give."""

    def uniform(self, ahead: int) -> float:
        """Each new token has a number of its own, so neither the batch nor drafts change what is sampled."""
        at = len(self.stream.ids) + ahead
        while self.stream.flags.temperature and len(self.uniforms) <= at:
            self.uniforms.append(self.sampler.uniform())
        return self.uniforms[at] if self.uniforms else 0.0


@dataclass(eq=False)
class Cohort:
    """Rows that share an `OwnCache`. Others cannot join them."""

    cache: OwnCache
    rows: dict[int, Row]


@dataclass(eq=False)
class Solo:
    """A stream in diffusion, which has passes of its own."""

    stream: Stream
    canvases: Iterator[Canvas]
    count: int
