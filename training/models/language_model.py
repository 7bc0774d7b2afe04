"""What every model that writes text shares: prompts, their limits, the end token and the counting."""

import contextlib
import dataclasses
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from training.data.corpus.rows import TokenRows
from training.data.vocabulary import Turn, Vocabulary
from training.errors import InputError
from training.flags import build_config
from training.models.decoding.decoders import Canvas
from training.models.decoding.flags import DEFAULT_NEW_TOKENS, DecodingFlags
from training.models.decoding.sampler import Sampler
from training.models.metrics import Nats
from training.storage import Json

MASK_SIGN = "░"


@dataclass(frozen=True)
class Generation:
    text: str
    """The prompt, what was added, and the suffix. Of a chat, the answer alone."""
    completion: str
    """What was added."""
    ids: list[int]
    """Of what was added, with the end token if there was one."""
    forward_passes: int
    seconds: float

    @property
    def new_tokens(self) -> int:
        return len(self.ids)

    def facts(self) -> Json:
        speed = {"tokens_per_pass": self.new_tokens / self.forward_passes}
        speed["tokens_per_second"] = self.new_tokens / self.seconds
        return dataclasses.asdict(self) | {"new_tokens": self.new_tokens} | speed


class _Done(Exception):
    """The caller has all of the answer that it wants."""


class LanguageModel(ABC):
    vocabulary: Vocabulary
    answers: bool
    """Whether it was trained to answer prompts."""
    seq_len: int
    """Of the rows that it was trained on."""

    @abstractmethod
    def causal_nats(self, rows: TokenRows, micro_batch: int) -> Nats: ...

    @abstractmethod
    def causal_logits(self, ids: Sequence[int], last: int) -> Tensor:
        """After each of the `last` tokens."""

    @abstractmethod
    def longest_context(self, flags: DecodingFlags) -> tuple[int, bool]:
        """The positions that this mode has, and whether all of the text must fit them at once."""

    @abstractmethod
    def require_mode(self, flags: DecodingFlags) -> None: ...

    @abstractmethod
    def decoder(self, sampler: Sampler, context: Sequence[int], count: int, suffix: Sequence[int]) -> Iterator[Canvas]:
        """For tokens that fit the context."""

    def diffusion_nats(self, rows: TokenRows, micro_batch: int, most_tokens: int) -> Iterator[tuple[int, Nats]]:
        """Yields each number of tokens that a pass can reveal, with the diffusion bound at that speed."""
        return iter(())

    @property
    def drafts(self) -> bool:
        """Whether the model can decode speculatively."""
        return False

    def greedy(
        self,
        prompts: Sequence[Sequence[int]],
        most_tokens: int,
        is_done: Callable[[int, list[int]], bool] = lambda place, answer: False,
    ) -> list[list[int]]:
        """The tokens that follow each prompt, up to an end token, the end of the context or `is_done`."""
        limit, answers = self.longest_context(DecodingFlags())[0], list[list[int]]()

        def watch(canvas: Any) -> None:
            answers[-1] = list(canvas)
            if is_done(len(answers) - 1, answers[-1]):
                raise _Done

        for prompt in prompts:
            answers.append([])
            flags = DecodingFlags(temperature=0, max_new_tokens=min(most_tokens, limit + 1 - len(prompt)))
            with contextlib.suppress(_Done):
                self.continuation(prompt, flags, on_pass=watch)
        return answers

    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """For each context and continuation, the latter's log-probability, and whether greedy decoding gives it."""
        found = []
        for context, continuation in pairs:
            logits_TV = self.causal_logits((context + continuation)[:-1], len(continuation)).cpu().double()
            nats = torch.nn.functional.cross_entropy(logits_TV, torch.tensor(continuation), reduction="sum")
            found.append((-float(nats), logits_TV.argmax(1).tolist() == continuation))
        return found

    def opening(self, text: str) -> list[int]:
        """The tokens of a text that is to be continued."""
        return [self.vocabulary.special.bos, *self.vocabulary.encode(text)]

    def generate(
        self, prompt: str | Sequence[Turn] = "", on_pass: Callable[[str], None] | None = None, **settings: Any
    ) -> Generation:
        """Continue a text or answer a conversation. `settings` are the decoding flags of the generate stage.

        `on_pass` gets the text after each forward pass, with a sign for each masked token.
        """
        flags = build_config(DecodingFlags, settings)
        context, suffix = self.checked(prompt, flags)
        shown = "" if self._chats(prompt, flags) else str(prompt)
        after = context[-4:] if shown else []

        def text_of(canvas: Canvas) -> str:
            parts = []
            for masked, run in itertools.groupby(canvas, lambda id_: id_ is None):
                ids: Any = list(run)
                parts.append(MASK_SIGN * len(ids) if masked else self.vocabulary.decode(ids, after))
            return "".join(parts)

        def show(canvas: Canvas) -> None:
            if on_pass:
                on_pass(shown + text_of(canvas) + (flags.suffix or ""))

        started = time.perf_counter()
        ids, passes = self.continuation(context, flags, suffix, show, may_end=not flags.suffix)
        seconds, completion = time.perf_counter() - started, text_of(ids)
        return Generation(shown + completion + (flags.suffix or ""), completion, ids, passes, seconds)

    def checked(self, prompt: str | Sequence[Turn], flags: DecodingFlags) -> tuple[list[int], list[int]]:
        """The tokens before and after the new ones. Raises if this model cannot serve the request."""
        self.require_mode(flags)
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        for text in (*(turn["content"] for turn in turns), flags.suffix or ""):
            if text.encode(errors="replace").decode() != text:
                raise InputError("The prompt or the suffix is not valid Unicode. Check the terminal's encoding.")
        context = self.vocabulary.prompt(turns) if self._chats(prompt, flags) else self.opening(str(prompt))
        suffix = self.vocabulary.encode(flags.suffix or "")
        limit, at_once = self.longest_context(flags)
        if (room := limit + 1 - len(context) - len(suffix)) < 1:
            raise InputError(
                f"The prompt{' and the suffix have' if suffix else ' has'} {len(context) + len(suffix):,} tokens, "
                f"and the model reads {limit:,} at most. Shorten it."
            )
        if at_once and (flags.max_new_tokens or 0) > room:
            raise InputError(
                f"A full-sequence run writes one row of {limit:,} tokens, which leaves room for {room:,} new ones. "
                "Lower --max-new-tokens, or use --mode ar."
            )
        return context, suffix

    @torch.no_grad()
    def continuation(
        self,
        context: Sequence[int],
        flags: DecodingFlags,
        suffix: Sequence[int] = (),
        on_pass: Callable[[Canvas], None] = lambda canvas: None,
        may_end: bool = True,
    ) -> tuple[list[int], int]:
        """The new tokens, and the forward passes that they took."""
        stops, (limit, at_once) = self.vocabulary.stop_ids, self.longest_context(flags)
        sampler = Sampler(flags, [*self.vocabulary.unspeakable(), *([] if may_end else stops)])
        count = flags.max_new_tokens or DEFAULT_NEW_TOKENS
        if at_once:
            count = min(count, limit + 1 - len(context) - len(suffix))
        new: list[Any] = []
        passes = 0
        while len(new) < count:
            # A full context starts again from its latter half, at the same token in every mode.
            recent = context if not new else [context[0], *[*context[1:], *new][-(limit // 2) :]]
            before = new
            for canvas in self.decoder(sampler, recent, min(count - len(new), limit + 1 - len(recent)), suffix):
                end = next((at + 1 for at, id_ in enumerate(canvas) if id_ in stops), None)
                new, passes = [*before, *canvas[:end]], passes + 1
                on_pass(new)
                if end and None not in new:
                    return new, passes
        return new, passes

    def _chats(self, prompt: str | Sequence[Turn], flags: DecodingFlags) -> bool:
        return not isinstance(prompt, str) or (self.answers if flags.chat is None else flags.chat)
