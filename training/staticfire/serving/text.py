"""Decodes tokens that arrive one by one into text that never has to be taken back."""

from collections.abc import Sequence

from staticfire.config.storage import Json
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.steering import Guide

_UNFINISHED = "\ufffd"  # how the first bytes of a character decode


class TextStream:
    """Decodes incrementally, and holds back an incomplete character and whatever may begin a stop string.

    `after` is the tokens that the text continues, which decide its leading space.
    """

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str] = (), after: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        self._stops = stops
        self._before = list(after)
        self._undecoded = list[int]()
        self._held = ""
        self._opening = vocabulary.answer_opening
        self.tokens = 0
        """The number of tokens read so far. No token is read after the one that completes a stop string."""
        self.stopped = False

    def read(self, ids: Sequence[int], last: bool = False) -> str:
        """Takes all the tokens so far, and returns the text that is new."""
        pieces = []
        while self.tokens < len(ids) and not self.stopped:
            self._undecoded.append(ids[self.tokens])
            self.tokens += 1
            if self.tokens >= len(self._opening) or self._undecoded != self._opening[: self.tokens]:
                pieces.append(self._release(last=False))
        if last and not self.stopped:
            pieces.append(self._release(last=True))
        return "".join(pieces)

    def _release(self, last: bool) -> str:
        piece = self._vocabulary.decode(self._undecoded, self._before)
        whole = piece if last else piece.rstrip(_UNFINISHED)
        text = self._held + whole
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        if whole != piece:
            return ""
        # Only the last few tokens are decoded again, so a token costs the same however long the text is.
        self._before = self._undecoded if piece else self._before + self._undecoded
        cut = len(text) if last else self._possible_stop(text)
        self._undecoded, self._held = [], text[cut:]
        return text[:cut]

    def _possible_stop(self, text: str) -> int:
        """Returns the index at which the longest ending of `text` starts that may begin a stop string."""
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))


class AnswerStream:
    """Decodes one answer as `TextStream` does, and also holds back whatever may be a tool call."""

    def __init__(
        self,
        guide: Guide,
        flags: DecodingFlags,
        context: Sequence[int],
        stops: Sequence[str] = (),
        continues: bool = False,
    ) -> None:
        self._guide = guide
        self._flags = flags
        self._context = context
        self._decoded = TextStream(guide.vocabulary, stops, context[-4:] if continues else ())
        self._text = ""
        self._released = 0
        self.finish: str | None = None
        self.tool_calls: list[Json] = []

    @property
    def tokens(self) -> int:
        return self._decoded.tokens

    def read(self, ids: Sequence[int], finish: str | None) -> str:
        """Takes all the tokens so far, and returns the content that is new."""
        new = self._decoded.read(ids, last=bool(finish))
        self.finish = "stop" if self._decoded.stopped else finish
        if not self._flags.offers_tools:
            return new
        self._text += new
        content = self._text
        if self.finish == "stop":
            content, self.tool_calls = self._guide.split_calls(content, self._flags, self._context)
            self.finish = "tool_calls" if self.tool_calls else "stop"
        elif not self.finish:
            content = content[: self._guide.call_format.start_of_calls(content)]
        new = content[self._released :]
        self._released += len(new)
        return new
