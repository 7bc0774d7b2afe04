"""Every model that generates text shares this code for prompts, length limits, end tokens and token counts."""

import copy
import dataclasses
import functools
import itertools
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from staticfire.config.errors import InputError, TooLongError
from staticfire.config.flags import build_config
from staticfire.config.storage import Json
from staticfire.data.chat.template import Turn
from staticfire.data.corpus.rows import TokenRows
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.decoding.batcher import Batcher, restarted
from staticfire.models.decoding.decoders import Canvas
from staticfire.models.decoding.flags import USUAL_ANSWER, DecodingFlags, FinishReason, Mode, answer_limit
from staticfire.models.decoding.network import Drafts, Network, OwnCache
from staticfire.models.decoding.pace import Pace
from staticfire.models.decoding.sampler import Sampler
from staticfire.models.decoding.steering import Guide
from staticfire.models.decoding.streams import Stream
from staticfire.models.decoding.tools import wrapped_tools
from staticfire.models.metrics import Nats

MASK_SIGN = "░"
_SHORT_ANSWERS_AT_ONCE = 64


@dataclass(frozen=True)
class Generation:
    text: str
    """The prompt, the completion and the suffix. For a chat, it is the answer alone."""
    completion: str
    """The generated text alone."""
    ids: list[int]
    """The ids of the generated tokens, with the end token if there was one."""
    finish_reason: FinishReason
    """Whether the model ended the text, or a length limit did."""
    forward_passes: int
    seconds: float
    tool_calls: list[Json] = dataclasses.field(default_factory=list)
    """The calls that the answer makes, as OpenAI's API gives them. The texts are then what stands beside them."""
    logprobs: list[Json] | None = None
    """If they were asked for, each token with its `logprob` and its `top_logprobs`, as OpenAI's API gives them."""

    @property
    def new_tokens(self) -> int:
        return len(self.ids)

    def facts(self) -> Json:
        speed = {"tokens_per_pass": self.new_tokens / self.forward_passes}
        speed["tokens_per_second"] = self.new_tokens / self.seconds
        return dataclasses.asdict(self) | {"new_tokens": self.new_tokens} | speed


class Request(NamedTuple):
    context: list[int]
    suffix: list[int]
    flags: DecodingFlags
    continued: str
    """The text that is continued, which is empty for a chat."""


class LanguageModel(ABC):
    vocabulary: Vocabulary
    answers: bool
    """Whether the model was trained to answer prompts."""
    seq_len: int
    """The sequence length that the model was trained on."""
    drafter: Callable[[Network], Drafts] | None = None
    """Loads the drafter that train_drafter trained for this model."""

    @abstractmethod
    def causal_nats(self, rows: TokenRows, micro_batch: int) -> Nats: ...

    @abstractmethod
    def causal_logits(self, ids: Sequence[int], last: int) -> Tensor:
        """Returns the next-token logits at each of the `last` positions."""

    @abstractmethod
    def longest_context(self, flags: DecodingFlags) -> tuple[int, bool]:
        """Returns the context length in this mode, and whether all of the text must fit in it at once."""

    @abstractmethod
    def require_mode(self, flags: DecodingFlags) -> None: ...

    @abstractmethod
    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability after its context, and whether greedy decoding gives it."""

    @abstractmethod
    def network(self) -> Network | None:
        """Builds the causal network for the static cache. A model that returns None must implement `own_cache`."""

    def own_cache(self) -> OwnCache:
        raise NotImplementedError

    @property
    def may_pad(self) -> bool:
        """Returns whether texts of different lengths can share an `own_cache`."""
        return False

    def decoder(self, sampler: Sampler, context: Sequence[int], count: int, suffix: Sequence[int]) -> Iterator[Canvas]:
        """Generates tokens that fit the context, in a diffusion mode that `require_mode` has accepted."""
        raise NotImplementedError

    @functools.cached_property
    def guides(self) -> Sequence[Guide]:
        """Returns the guide of each adapter that the network holds. A plain model has one."""
        return [Guide(self.vocabulary)]

    @functools.cached_property
    def prepared_network(self) -> Network | None:
        return self.network()

    @functools.cached_property
    def prepared_drafter(self) -> tuple[Drafts, dict[int, Pace]] | None:
        """Returns the loaded drafter, with its timings by batch size."""
        return (self.drafter(self.prepared_network), {}) if self.drafter and self.prepared_network else None

    def with_drafter(self, drafter: Callable[[Network], Drafts]) -> Self:
        model = copy.copy(self)
        vars(model).pop("prepared_drafter", None)
        vars(model)["drafter"] = drafter  # the dataclasses are frozen
        return model

    def under(self, autocast: Callable[[], AbstractContextManager[object]]) -> Self:
        """Returns a copy whose `generate` enters `autocast` itself, so callers need not know that it is in 16 bits."""
        model = copy.copy(self)
        vars(model)["autocast"] = autocast
        return model

    def autocast(self) -> AbstractContextManager[object]:
        return nullcontext()

    def batcher(self, slots: int | None = None, **options: Any) -> Batcher:
        self.drop_stale_network()
        return Batcher(self, slots, **options)

    def drop_stale_network(self) -> None:
        if (network := vars(self).get("prepared_network")) and not network.is_current:
            del vars(self)["prepared_network"]
            vars(self).pop("prepared_drafter", None)

    @property
    def default_mode(self) -> Mode:
        """Returns the best decoding mode for a caller that names none."""
        try:
            self.require_mode(DecodingFlags())
        except InputError:
            return "diffusion"
        return "speculative" if self.drafter else "ar"

    def diffusion_nats(self, rows: TokenRows, micro_batch: int, most_tokens: int) -> Iterator[tuple[int, Nats]]:
        """Yields each number of tokens that a pass can reveal, with the diffusion bound at that speed."""
        return iter(())

    @property
    def drafts(self) -> bool:
        """Returns whether the model drafts with a diffusion mode of its own."""
        return False

    def complete(
        self, prompts: Sequence[Sequence[int]], most_tokens: int | Sequence[int], **options: Any
    ) -> list[list[int]]:
        """Returns the tokens that follow each prompt. The options are those of `streams`."""
        return [stream.ids for stream in self.streams(prompts, most_tokens, **options)]

    def streams(
        self,
        prompts: Sequence[Sequence[int]],
        most_tokens: int | Sequence[int],
        *,
        noise_BT: NDArray[np.float64] | None = None,
        temperature: float = 1.0,
        at_once: int | None = None,
        check: Callable[[], None] = lambda: None,
        is_done: Callable[[int, list[int]], bool] = lambda place, answer: False,
        steering: Json | None = None,
    ) -> list[Stream]:
        """Returns the finished stream of each prompt, up to an end token, the end of the context or `is_done`.

        Without noise there is one greedy answer to each prompt. The noise is uniform, with one row for each answer,
        and the answers to a prompt are adjacent. They are samples of the whole distribution, with no token banned.
        """
        self.require_mode(DecodingFlags())
        limit = self.longest_context(DecodingFlags())[0]
        copies = 1 if noise_BT is None else len(noise_BT) // len(prompts)
        shared = DecodingFlags(temperature=0 if noise_BT is None else temperature, **steering or {})
        asked = []
        for prompt, most in zip(prompts, np.broadcast_to(most_tokens, len(prompts)).tolist(), strict=True):
            count = max(min(most, limit + 1 - len(prompt)), 1)
            asked += [(prompt, shared.model_copy(update={"max_new_tokens": count}))] * copies
        room = max((len(prompt) + min(flags.max_new_tokens or 0, USUAL_ANSWER) for prompt, flags in asked), default=0)
        slots = min(at_once or len(asked), len(asked))
        batcher = self.batcher(slots, banned=None if noise_BT is None else (), room=room)
        places = {}
        for place, (prompt, flags) in enumerate(asked):
            uniforms = () if noise_BT is None else (1 - noise_BT[place]).tolist()  # the sampler counts from the top
            places[batcher.add(prompt, flags, uniforms=uniforms)] = place

        def watch(changed: list[Stream]) -> None:
            check()
            for stream in changed:
                if is_done(places[stream], stream.ids):
                    batcher.cancel(stream)

        batcher.finish_all(watch)
        return list(places)

    def greedy_texts(
        self, questions: Sequence[Sequence[Turn]], most_tokens: int, check: Callable[[], None] = lambda: None
    ) -> list[str]:
        prompts = list(map(self.vocabulary.prompt, questions))
        answers = self.complete(prompts, most_tokens, at_once=_SHORT_ANSWERS_AT_ONCE, check=check)
        return list(map(self.vocabulary.answer_text, answers))

    def opening(self, text: str) -> list[int]:
        """Returns the tokens of a text that is to be continued."""
        return [self.vocabulary.special.bos, *self.vocabulary.encode(text)]

    def generate(
        self, prompt: str | Sequence[Turn] = "", on_pass: Callable[[str], None] | None = None, **settings: Any
    ) -> Generation:
        """Continues a text or answers a conversation. `settings` are the decoding flags of the generate stage.

        `on_pass` gets the text after each forward pass, with a sign for each masked token.
        """
        return self.generate_many([prompt], on_pass, **settings)[0]

    def generate_many(
        self,
        prompts: Sequence[str | Sequence[Turn]],
        on_pass: Callable[[str], None] | None = None,
        batch: int | None = None,
        **settings: Any,
    ) -> list[Generation]:
        """Does what `generate` does for several prompts, `batch` at a time. Each takes the next seed.

        `on_pass` follows the first unfinished prompt. A pass's time is divided among the prompts that were in it.
        """
        flags = build_config(DecodingFlags, settings)
        with self.autocast():
            return self.generate_each(
                [self.request(each, flags, at) for at, each in enumerate(prompts)], on_pass, batch
            )

    def request(self, prompt: str | Sequence[Turn], flags: DecodingFlags, number: int = 0) -> Request:
        """Checks and tokenises a prompt. Its seed is `number` beyond that of the flags."""
        if not isinstance(prompt, str) and prompt and prompt[0].get("tools") and not flags.tools:
            flags = build_config(DecodingFlags, flags.given(DecodingFlags) | {"tools": prompt[0]["tools"]})
        context, suffix = self.checked(prompt, flags)
        chats = self._chats(prompt, flags)
        own = {"seed": (flags.seed + number) % 2**63}
        if (chats or flags.rule) and not flags.max_new_tokens:
            own["max_new_tokens"] = min(self.answer_limit, self.longest_context(flags)[0] + 1 - len(context))
        return Request(context, suffix, flags.model_copy(update=own), "" if chats else str(prompt))

    def generate_each(
        self,
        requests: Sequence[Request],
        on_pass: Callable[[str], None] | None = None,
        batch: int | None = None,
        on_progress: Callable[[int], None] = lambda finished: None,
    ) -> list[Generation]:
        """Answers checked requests. After each pass, `on_progress` gets how many have finished. It may raise."""
        batcher = self.batcher(batch)
        shown = {batcher.add(each.context, each.flags, each.suffix): each.continued for each in requests}
        seconds = dict.fromkeys(shown, 0.0)
        unfinished = deque(shown)
        last = time.perf_counter()

        def texts(stream: Stream) -> tuple[str, str]:
            added = self._text_of([*stream.ids, *stream.unsettled], stream.context[-4:] if shown[stream] else [])
            return shown[stream] + added + (stream.flags.suffix or ""), added

        def after_pass(changed: list[Stream]) -> None:
            nonlocal last
            if on_pass and unfinished[0] in changed:
                on_pass(texts(unfinished[0])[0])
            while unfinished and unfinished[0].finish:
                unfinished.popleft()
            on_progress(len(shown) - batcher.running - batcher.waiting)
            if changed:
                spent = time.perf_counter() - last
                last = time.perf_counter()
                for stream in changed:
                    seconds[stream] += spent / len(changed)

        batcher.finish_all(after_pass)
        return [self._generation(stream, *texts(stream), seconds[stream]) for stream in shown]

    def _generation(self, stream: Stream, text: str, completion: str, seconds: float) -> Generation:
        reason = self.finish_reason(stream.ids)
        calls: list[Json] = []
        if reason == "stop" and stream.flags.offers_tools:
            text, calls = self.guides[0].split_calls(text, stream.flags, stream.context)
            completion = text
        logprobs = self.guides[0].logprobs(stream.logprobs) if stream.flags.wants_logprobs else None
        return Generation(
            text, completion, stream.ids, "tool_calls" if calls else reason, stream.passes, seconds, calls, logprobs
        )

    def finish_reason(self, ids: Sequence[int]) -> FinishReason:
        return "stop" if ids and ids[-1] in self.vocabulary.stop_ids else "length"

    @property
    def answer_limit(self) -> int:
        return answer_limit(self.seq_len, self.vocabulary.thinks)

    def _text_of(self, canvas: Canvas, after: Sequence[int]) -> str:
        parts = []
        for masked, run in itertools.groupby(canvas, lambda id_: id_ is None):
            ids: Any = list(run)
            parts.append(MASK_SIGN * len(ids) if masked else self.vocabulary.decode(ids, after))
        return "".join(parts)

    def require_served(self, flags: DecodingFlags) -> None:
        if not (flags.mode == "speculative" and self.drafter):
            self.require_mode(flags)
            if flags.draft_tokens:
                raise InputError("--draft-tokens needs a train_drafter run. A block run drafts whole blocks: drop it.")
            if flags.mode != "ar" and (needing := flags.needs_left_to_right):
                raise InputError(f"{needing} does not work with the drafts of a block run. Use --mode ar.")
        if flags.tool_choice not in (None, "auto", "none") and not flags.tools:
            raise InputError("--tool-choice asks for a call, and there are no tools. Give them with --tools.")
        self.guides[0].matcher(flags)

    def checked(self, prompt: str | Sequence[Turn], flags: DecodingFlags) -> tuple[list[int], list[int]]:
        """Returns the tokens of the prompt and of the suffix. Raises if this model cannot serve the request."""
        self.require_served(flags)
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        for text in (*(turn["content"] for turn in turns), flags.suffix or ""):
            if text.encode(errors="replace").decode() != text:
                raise InputError("The prompt or the suffix is not valid Unicode. Check the terminal's encoding.")
        if flags.tools and turns:
            first = {key: value for key, value in turns[0].items() if key != "tools"}
            turns = [first | ({"tools": wrapped_tools(flags.tools)} if flags.offers_tools else {}), *turns[1:]]
        if self._chats(prompt, flags):
            context = self.vocabulary.prompt(turns)
        else:
            context = self.vocabulary.encode_raw(str(prompt)) or self.opening(str(prompt))
        suffix = self.vocabulary.encode(flags.suffix or "")
        limit, at_once = self.longest_context(flags)
        if (room := limit + 1 - len(context) - len(suffix)) < 1:
            raise TooLongError(
                f"The prompt{' and the suffix have' if suffix else ' has'} {len(context) + len(suffix):,} tokens, "
                f"and the model reads {limit:,} at most. Shorten it."
            )
        if at_once and (flags.max_new_tokens or 0) > room:
            what = "A gap and the text around it are" if suffix else "A full-sequence run writes"
            raise InputError(
                f"{what} one row of {limit:,} tokens, which leaves room for {room:,} new ones. "
                f"Lower --max-new-tokens, or {'shorten the text' if suffix else 'use --mode ar'}."
            )
        return context, suffix

    def continuation(
        self,
        context: Sequence[int],
        flags: DecodingFlags,
        suffix: Sequence[int] = (),
        on_pass: Callable[[Canvas], None] = lambda canvas: None,
        may_end: bool = True,
    ) -> tuple[list[int], int]:
        """Returns the new tokens of one sequence, and the forward passes that they took."""
        batcher = self.batcher(
            1, banned=[*self.vocabulary.unspeakable(), *([] if may_end else self.vocabulary.stop_ids)]
        )
        stream = batcher.add(context, flags, suffix)
        batcher.finish_all(lambda changed: on_pass([*stream.ids, *stream.unsettled]) if changed else None)
        return stream.ids, stream.passes

    def canvases(self, context: Sequence[int], sampler: Sampler, count: int, suffix: Sequence[int]) -> Iterator[Canvas]:
        """Yields the new tokens after each pass of a sequence that `decoder` writes."""
        stops = self.vocabulary.stop_ids
        limit = self.longest_context(sampler.flags)[0]
        new: list[Any] = []
        while len(new) < count:
            recent = restarted(context, new, limit) if new else context
            before = new
            for canvas in self.decoder(sampler, recent, min(count - len(new), limit + 1 - len(recent)), suffix):
                end = next((at + 1 for at, id_ in enumerate(canvas) if id_ in stops), None)
                yield (new := [*before, *canvas[:end]])
                if end and None not in new:
                    return

    def _chats(self, prompt: str | Sequence[Turn], flags: DecodingFlags) -> bool:
        return not isinstance(prompt, str) or bool(flags.tools) or (self.answers if flags.chat is None else flags.chat)
