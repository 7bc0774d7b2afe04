"""Runs a chat with a model in a terminal, or through pipes."""

import contextlib
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

from staticfire.config.console import counted, printable, say, write_line
from staticfire.config.errors import InputError, TooLongError
from staticfire.config.storage import Json
from staticfire.data.chat.template import Turn
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.tools import call_in_a_turn
from staticfire.serving.text import AnswerStream

if TYPE_CHECKING:
    from staticfire.models.language_model import LanguageModel

_CLEAR = "/clear"


class Conversation:
    def __init__(self, model: "LanguageModel", flags: DecodingFlags, system: str | None) -> None:
        self._model = model
        self._flags = flags
        self._system: list[Turn] = [{"role": "system", "content": system}] if system else []
        self._limit = model.longest_context(flags)[0]
        self._wanted = flags.max_new_tokens or model.answer_limit
        self._batcher = model.batcher(slots=1)
        self._seen: list[Turn] = []  # the turns that are still in the context
        self.turns = list(self._system)
        """The whole transcript, with the turns that no longer fit the context."""
        self.finish_reasons: list[str] = []
        self.logprobs: list[list[Json]] = []
        self._unanswered: list[Json] = []
        """The model's tool calls that still lack a result. The user's next messages are taken as those."""
        self._asked: list[Turn] = []
        self.cut_at: int | None = None
        """The length of the last answer in tokens, if it reached its limit."""
        self._context([{"role": "user", "content": ""}])  # a template may refuse a system message

    def clear(self) -> None:
        self._seen = []
        self._unanswered = []

    def answer(self, message: str) -> Generator[str, None, None]:
        """Yields the answer as it is written. If that is broken off, the history has it as far as it came."""
        if self._unanswered:
            call = self._unanswered.pop(0)
            result = {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": message}
            self._asked.append(result)
            if self._unanswered:
                return
        else:
            self._asked = [{"role": "user", "content": message}]
        asked = self._asked
        context = self._fitting(asked)
        count = min(self._wanted, self._limit + 1 - len(context))
        seed = (self._flags.seed + len(self.turns) // 2) % 2**63
        flags = self._flags.model_copy(update={"max_new_tokens": count, "seed": seed})
        stream = self._batcher.add(context, flags, [])
        text = AnswerStream(self._model.guides[0], flags, context)
        answer: Turn = {"role": "assistant", "content": ""}
        self._seen += [*asked, answer]
        self.turns += [*asked, answer]
        self._asked = []
        try:
            while not stream.finish:
                self._batcher.step()
                if stream.error:
                    raise stream.error
                answer["content"] += (piece := text.read(stream.ids, stream.finish))
                yield piece
            if text.tool_calls:
                self._unanswered = list(text.tool_calls)
                answer["tool_calls"] = list(map(call_in_a_turn, text.tool_calls))
                yield "\n".join(
                    f"{call['function']['name']}({call['function']['arguments']})" for call in text.tool_calls
                )
        finally:
            self.cut_at = count if stream.finish == "length" else None
            self.finish_reasons.append(text.finish or "cancelled")
            if flags.wants_logprobs:
                self.logprobs.append(self._model.guides[0].logprobs(stream.logprobs))
            if not stream.finish:  # Ctrl-C may have come in the middle of a pass
                self._batcher = self._model.batcher(slots=1)

    def _fitting(self, asked: list[Turn]) -> list[int]:
        """Returns the prompt's tokens, dropping the oldest exchanges until the answer has room or half the context."""
        most = self._limit + 1 - min(self._wanted, self._limit // 2)
        starts = [at for at, turn in enumerate([*self._seen, *asked]) if turn["role"] == "user"]
        # This raises if the last exchange is too long by itself, and then nothing is forgotten.
        context = self._context([*self._seen[starts[-1] :], *asked])
        forgotten = len(starts) - 1
        for count, start in enumerate(starts[:-1]):
            with contextlib.suppress(TooLongError):
                if len(longer := self._context([*self._seen[start:], *asked])) <= most:
                    context = longer
                    forgotten = count
                    break
        if forgotten:
            say(f"The model reads {self._limit:,} tokens, so it forgets the oldest {counted(forgotten, 'exchange')}.")
        self._seen = self._seen[starts[forgotten] :]
        return context

    def _context(self, turns: list[Turn]) -> list[int]:
        return self._model.checked([*self._system, *turns], self._flags.model_copy(update={"max_new_tokens": None}))[0]


def converse(conversation: Conversation) -> None:
    """Answers each line of standard input as a message, until the input ends."""
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - it gives `input` editing keys and a history

        say(f"Ctrl-C stops an answer, {_CLEAR} starts a new conversation, and Ctrl-D leaves.")
    for message in _messages(interactive):
        if interactive and message.strip() == _CLEAR:
            conversation.clear()
            continue
        try:
            _show(conversation.answer(message))
            if conversation.cut_at:
                say(f"The answer was cut after {counted(conversation.cut_at, 'token')}.")
        except InputError as error:
            if not interactive:
                raise
            say(f"error: {error}")
        except KeyboardInterrupt as interrupt:
            if not interactive or interrupt.args:  # the runner names SIGTERM there
                raise


def _show(answer: Generator[str, None, None]) -> None:
    begun = False
    try:
        with contextlib.closing(answer):
            for piece in answer:
                begun = True
                write_line(printable(piece), sys.stdout, end="")
    finally:
        write_line("", sys.stdout, end="\n" if begun else "")


def _messages(interactive: bool) -> Iterator[str]:
    while True:
        if interactive and not sys.stdout.isatty():
            write_line("> ", sys.stderr, end="")
        try:
            line = input("> " if interactive and sys.stdout.isatty() else "").removesuffix("\r")
        except EOFError:
            write_line("", sys.stderr, end="\n" if interactive else "")
            return
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not {error.encoding}: {error.reason}. Convert it.") from None
        if line.strip():
            yield line
