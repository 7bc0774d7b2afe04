"""These classes track a request's progress through a batcher."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from staticfire.config.errors import RunError
from staticfire.models.decoding.decoders import Canvas
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.network import OwnCache
from staticfire.models.decoding.sampler import NOT_FINITE, Draws, Sampler, Token
from staticfire.models.decoding.steering import Steering


@dataclass(eq=False)
class Stream:
    """Holds a request and its output so far, for the batcher's caller to read."""

    context: Sequence[int]
    flags: DecodingFlags
    ids: list[int] = field(default_factory=list)
    """The new tokens that are final, with the end token if there was one. The list only ever grows."""
    unsettled: Canvas = ()
    """The tokens after `ids` that diffusion is still filling in, with None for a masked one."""
    finish: Literal["stop", "length", "cancelled"] | None = None
    error: Exception | None = None
    """The error that ended this stream and no other."""
    passes: int = 0
    """The number of forward passes so far. Prefill counts as one."""
    logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    """If the flags ask for them: for each token, its id and log-probability, and then those of the likeliest."""
    states: Tensor | None = None
    """With `keep_states`, this holds the last hidden state that predicted each token but the first."""


@dataclass(eq=False)
class Row:
    """Holds the state of a stream that is decoded from left to right."""

    stream: Stream
    sampler: Sampler
    count: int
    """The maximum number of new tokens."""
    text: list[int]
    """The tokens that the row's cache slot is to hold, and the newest token, which has yet to be read."""
    steering: Steering
    stops: Collection[int]
    adapter: int = 0
    """Which of the network's adapters answers it."""
    read: int = 0
    decoding: bool = False
    """Whether the prefill of its prompt is done."""
    uniforms: list[float] = field(default_factory=list)
    """The random number that samples each new token. The sampler draws those that the caller did not give."""

    def ask(self, draws: Draws, drafts: Sequence[int] = ()) -> None:
        """Adds what sampling needs for the next token, and for the one after each draft."""
        stream = self.stream
        for ahead, mask in enumerate(self.steering.masks(drafts)):
            changes = self.steering.changes(stream.context, stream.ids, drafts[:ahead])
            draws.add(stream.flags, self._uniform(ahead), mask, changes)

    def append(self, token: Token) -> None:
        """Adds a token that was drawn, and ends the stream if that is its last, or if none could be drawn."""
        stream = self.stream
        if token.id < 0:
            stream.error = RunError(NOT_FINITE)
        elif cause := self.steering.accept(token.id):
            stream.error = RunError(f"The answer cannot be held to its constraint: {cause}")
        if stream.error:
            stream.finish = "cancelled"
            return
        stream.ids.append(token.id)
        self.text.append(token.id)
        self.read += 1
        if stream.flags.wants_logprobs:
            stream.logprobs.append(token.logprobs[: 1 + stream.flags.top_logprobs])
        if token.id in self.stops or len(stream.ids) == self.count:
            stream.finish = "stop" if token.id in self.stops else "length"

    def _uniform(self, ahead: int) -> float:
        """Returns a new token's own random number, so that neither the batch nor drafts change what is sampled."""
        at = len(self.stream.ids) + ahead
        while self.stream.flags.temperature and len(self.uniforms) <= at:
            self.uniforms.append(self.sampler.uniform())
        return self.uniforms[at] if self.uniforms else 0.0


@dataclass(eq=False)
class Cohort:
    """A cohort is a set of rows that share an `OwnCache`. Other rows cannot join it."""

    cache: OwnCache
    rows: dict[int, Row]


@dataclass(eq=False)
class Solo:
    """Holds a stream in a diffusion mode, which shares no forward pass with others."""

    stream: Stream
    canvases: Iterator[Canvas]
    count: int
