"""This is continuous batching: sequences join and leave between passes, and each has settings of its own.

Decoding rows take the first slots of the KV cache, and rows that are still in prefill take the slots after them.
A model that this cache cannot hold decodes in cohorts, on caches of its own.
A draft token is accepted if the model itself samples the same token, so drafts never change the text.

Shapes: N tokens in a pass, S of them that are scored, B rows, K drafts of a row.
"""

import itertools
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from staticfire.config.console import counted, warn
from staticfire.config.errors import RunError
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.graphs import Graphs
from staticfire.engine.hardware import fits
from staticfire.models.decoding.decoders import Canvas
from staticfire.models.decoding.flags import CPU_SLOTS, DEFAULT_NEW_TOKENS, MOST_CUDA_SLOTS, DecodingFlags
from staticfire.models.decoding.kv_cache import Pass, Span, StaticCache
from staticfire.models.decoding.network import Drafts, Network, OwnCache
from staticfire.models.decoding.pace import Pace
from staticfire.models.decoding.sampler import Drawn, Draws, Sampler, Token
from staticfire.models.decoding.steering import Guide, Steering
from staticfire.models.decoding.streams import Cohort, Row, Solo, Stream

_SHARE_OF_FREE_MEMORY = 0.6
"""The KV cache may take this share. It grows by half at a time, and a forward pass needs memory too."""
_BYTES_PER_LOGIT = 32
"""Sampling sorts and sums the logits in float64."""
_PROMPT_TOKENS = {"cpu": 512, "cuda": 2048}
"""A pass prefills at most this many prompt tokens, because the decoding rows wait for it."""
_GRAPH_POSITIONS = 256
_TOKENS_WORTH_A_WAIT = 16
"""A row waits a pass for another's prefill if it can then copy this many more tokens of their shared prefix."""
_STATES = "states"


class Batchable(Protocol):
    """This is the part of a `LanguageModel` that a batcher needs."""

    vocabulary: Vocabulary

    @property
    def guides(self) -> Sequence[Guide]: ...

    @property
    def may_pad(self) -> bool: ...

    @property
    def prepared_network(self) -> Network | None: ...

    @property
    def prepared_drafter(self) -> tuple[Drafts, dict[int, Pace]] | None: ...

    def longest_context(self, flags: DecodingFlags) -> tuple[int, bool]: ...

    def canvases(
        self, context: Sequence[int], sampler: Sampler, count: int, suffix: Sequence[int]
    ) -> Iterator[Canvas]: ...

    def own_cache(self) -> OwnCache: ...


@dataclass
class _Inputs:
    """Holds the inputs of one forward pass, as lists on the host."""

    spans: list[Span] = field(default_factory=list)
    tokens: list[tuple[int, int, int, int, int]] = field(default_factory=list)
    """Each token's id, slot, adapter and position, and the id after it if that is known."""
    scored: list[int] = field(default_factory=list)
    draws: Draws = field(default_factory=Draws)

    def add(self, slot: int, adapter: int, start: int, ids: Sequence[int], following: int = 0) -> None:
        places = itertools.repeat(slot), itertools.repeat(adapter), itertools.count(start)
        self.tokens += zip(ids, *places, [*ids[1:], following], strict=False)

    def score_last(self, count: int) -> None:
        self.scored += range(len(self.tokens) - count, len(self.tokens))


class Batcher:
    """Decodes many requests in shared forward passes. Use it from one thread."""

    def __init__(
        self,
        model: Batchable,
        slots: int | None = None,
        *,
        keep_states: bool = False,
        banned: Sequence[int] | None = None,
        room: int = 0,
    ) -> None:
        """Sets up `slots` rows. Without that number, a GPU takes as many rows as its memory has room for.

        `banned` tokens are never drawn; by default they are the vocabulary's unspeakable ones. A caller that knows
        the longest text gives that as `room`, and the cache is then allocated once.
        """
        self._model = model
        self._keep_states = keep_states
        self._slots = slots or CPU_SLOTS
        self._slots_are_open = slots is None
        self._memory: float | None = None
        """The bytes that the rows may take, if that is what limits their number."""
        unspeakable = [set(guide.vocabulary.unspeakable() if banned is None else banned) for guide in model.guides]
        self._banned = sorted(set.intersection(*unspeakable))
        self._also_banned = [dict.fromkeys(own.difference(self._banned), -math.inf) for own in unspeakable]
        """An adapter with a chat template of its own may ban more tokens than the others."""
        self._limit = model.longest_context(DecodingFlags())[0]
        self._queue: deque[Row | Solo] = deque()
        self._rows: list[Row] = []
        self._cohorts: list[Cohort] = []
        self._solos: list[Solo] = []
        self._cache = StaticCache(self._slots, room) if room else StaticCache()
        self._left: tuple[int, list[int]] = (0, [])
        """The adapter and the text of the last row to leave, which slot 0 holds for as long as no other has come."""
        self._drafter: tuple[Drafts, dict[int, Pace]] | None = None
        """The drafter is loaded for the first request that wants drafts, so plain decoding pays nothing for it."""
        self._on_device: tuple[Graphs, Tensor] | None = None

    @property
    def running(self) -> int:
        return len(self._all_rows) + len(self._solos)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def add(
        self,
        context: Sequence[int],
        flags: DecodingFlags,
        suffix: Sequence[int] = (),
        uniforms: Sequence[float] = (),
        adapter: int = 0,
    ) -> Stream:
        """Queues a request whose tokens come from the model's `checked`. `uniforms` replace the seed in sampling."""
        stream = Stream(context, flags)
        count = flags.max_new_tokens or DEFAULT_NEW_TOKENS
        model = self._model
        guide = model.guides[adapter]
        stops = guide.vocabulary.stop_ids
        limit, at_once = model.longest_context(flags)
        if flags.mode == "speculative" and not self._drafter and model.prepared_drafter:
            self._drafter = model.prepared_drafter
            self._left = (0, [])
            self._on_device = None
        if flags.mode == "ar" or (flags.mode == "speculative" and self._drafter):
            steering = Steering(flags, guide.matcher(flags), flags.biases | self._also_banned[adapter])
            row = Row(
                stream, Sampler(flags, ()), count, list(context), steering, stops, adapter, uniforms=list(uniforms)
            )
            self._queue.append(row)
        else:
            count = min(count, limit + 1 - len(context) - len(suffix)) if at_once else count
            sampler = Sampler(flags, [*self._banned, *(stops if flags.suffix else ())])
            self._queue.append(Solo(stream, model.canvases(context, sampler, count, suffix), count))
        return stream

    def cancel(self, stream: Stream) -> None:
        stream.finish = stream.finish or "cancelled"
        self._queue = deque(each for each in self._queue if each.stream is not stream)
        self._drop_ended()

    @torch.no_grad()
    def step(self) -> list[Stream]:
        """Runs one forward pass for all running requests, and returns the streams that it changed."""
        changed: list[Stream] = []

        def work() -> None:
            self._admit()
            changed.extend(self._pass() if self._rows else ())
            for cohort in self._cohorts:
                changed.extend(self._cohort_pass(cohort))

        while not self._fits(work):
            self._start_again_with_fewer()
        changed += [self._advance(solo) for solo in self._solos]
        self._drop_ended()
        return changed

    def finish_all(self, after_pass: Callable[[list[Stream]], None] = lambda changed: None) -> None:
        """Steps until every request has finished. Raises the error of the first stream that has one."""
        while self.running or self.waiting:
            changed = self.step()
            if error := next((stream.error for stream in changed if stream.error), None):
                raise error
            after_pass(changed)

    def _fits(self, work: Callable[[], object]) -> bool:
        """Runs `work`, and returns False if it ran out of memory. That raises only if one row alone does not fit."""
        if self._slots > 1 and len(self._all_rows) + self.waiting > 1:
            return fits(work)
        work()
        return True

    def _start_again_with_fewer(self) -> None:
        """Halves the number of slots and requeues the rows, which keep their text and prefill it again."""
        self._slots_are_open = False
        self._slots = max(min(self._slots, len(self._all_rows) + 1) // 2, 1)
        warn(f"Out of memory. Going on with {counted(self._slots, 'sequence')} at a time.")
        for row in reversed([row for row in self._all_rows if not row.stream.finish]):
            row.decoding = False
            self._queue.appendleft(row)
        self._rows = []
        self._cohorts = []
        self._left = (0, [])
        self._cache = StaticCache()
        self._on_device = None

    def _admit(self) -> None:
        """Starts as many queued requests as can begin their prefill in this pass."""
        self._fit_slots_to_card()
        if self._queue and not self._model.prepared_network:
            self._form_cohorts()
        place = 0
        while place < min(len(self._queue), self._slots) and self.running < self._slots:
            if isinstance(new := self._queue[place], Solo):
                if self._memory and len(self._solos) >= CPU_SLOTS:  # they share no pass, so more gain nothing
                    return
                self._solos.append(new)
            elif not self._has_room_for(new):
                return
            elif not self._start(new):
                place += 1
                continue
            del self._queue[place]

    def _start(self, new: Row) -> bool:
        """Gives the row a slot with its longest cached prefix, or returns False to wait for a longer one."""
        held = [(row.adapter, row.text[: row.read + 1]) for row in self._rows] or [self._left]
        common = [_in_common(text, new.text) if adapter == new.adapter else 0 for adapter, text in held]
        reading = [row for row in self._rows if not row.decoding and row.adapter == new.adapter]
        soon = max((_in_common(row.text, new.text) for row in reading), default=0)
        if soon > max(*common, 1) and (soon == len(new.text) or soon >= max(common) + _TOKENS_WORTH_A_WAIT):
            return False
        self._reserve(len(self._rows) + 1, len(new.text))
        new.read = max(max(common) - 1, 0)
        new.decoding = 0 < new.read == len(new.text) - 1 and all(row.decoding for row in self._rows)
        self._cache.copy(common.index(max(common)), len(self._rows), new.read)
        self._rows.append(new)
        return True

    def _form_cohorts(self) -> None:
        count = min(len(self._queue), self._slots - self.running)
        by_length: dict[int, list[Row]] = {}
        for row in (self._queue.popleft() for _ in range(count)):
            assert isinstance(row, Row), "a model that has other modes has a network"
            by_length.setdefault(0 if self._model.may_pad else len(row.text), []).append(row)
        self._cohorts += [Cohort(self._model.own_cache(), dict(enumerate(rows))) for rows in by_length.values()]

    def _fit_slots_to_card(self) -> None:
        """Sets the GPU memory budget once, after the first pass has shown how many bytes a cached position takes."""
        if not (self._slots_are_open and self._cache.tensors):
            return
        self._slots_are_open = False
        if (device := self._network.device).type == "cuda":
            unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + unused
            self._memory = _SHARE_OF_FREE_MEMORY * (free + self._cache.bytes_for(1, 1))
            self._slots = MOST_CUDA_SLOTS

    def _has_room_for(self, new: Row) -> bool:
        """Returns whether the pass can take another prompt, and the cache another row until the longest has ended."""
        if sum(len(row.text) - row.read for row in self._rows if not row.decoding) >= self._prompt_tokens:
            return False
        if self._memory is None or not self._rows:
            return True
        rows = [*self._rows, new]
        longest = min(max(len(row.text) + row.count - len(row.stream.ids) for row in rows), self._limit)
        sampling = len(rows) * len(self._network.head_VD) * _BYTES_PER_LOGIT
        return self._cache.bytes_for(len(rows), longest) + sampling <= self._memory

    def _advance(self, solo: Solo) -> Stream:
        stream = solo.stream
        try:
            canvas = next(solo.canvases)
        except RunError as error:
            stream.error = error
            stream.finish = "cancelled"
            return stream
        settled = [id_ for id_ in itertools.takewhile(lambda id_: id_ is not None, canvas) if id_ is not None]
        stream.ids += settled[len(stream.ids) :]
        stream.unsettled = canvas[len(settled) :]
        stream.passes += 1
        if settled and settled[-1] in self._model.vocabulary.stop_ids:
            stream.finish = "stop"
        elif len(settled) >= solo.count:
            stream.finish = "length"
        return stream

    def _cohort_pass(self, cohort: Cohort) -> list[Stream]:
        rows = list(cohort.rows.values())
        logits_BV = cohort.cache.next_logits({key: row.text for key, row in cohort.rows.items()})
        draws = Draws()
        for row in rows:
            row.ask(draws)
        sampling = draws.sampling([row.stream.flags for row in rows], logits_BV.shape[1])
        banned = torch.tensor(self._banned, dtype=torch.int64, device=logits_BV.device)
        tensors = map(Graphs(logits_BV.device).moved, draws.tensors(sampling))
        drawn = sampling.draw(logits_BV, banned, self._model.vocabulary.special.mask, *tensors)
        for row, token in zip(rows, drawn.on_host(), strict=True):
            self._extend(row, [token], [])
        return [row.stream for row in rows]

    def _pass(self) -> list[Stream]:
        rows = [row for row in self._rows if row.decoding]
        steady = len(rows) == len(self._rows)
        pace = self._pace(rows)
        started = time.perf_counter()
        drafts = self._drafts(rows, pace) if steady else None
        drafted = time.perf_counter()
        width = len(drafts[0]) if drafts else 0
        guesses = drafts or [[] for _ in rows]

        inputs = _Inputs()
        if rows:
            inputs.spans.append(span := self._span(rows, 1 + width, steady))
            for slot in range(span.rows):  # beyond the rows, a graph's padding writes into slots that are free
                if slot < len(rows):
                    inputs.add(slot, rows[slot].adapter, rows[slot].read, [rows[slot].text[-1], *guesses[slot]])
                    rows[slot].ask(inputs.draws, guesses[slot])
                else:
                    inputs.add(slot, 0, 0, [0] * span.width)
                    inputs.draws.add_unused(span.width)
                inputs.score_last(span.width)
        begun = self._read_prompts(inputs, len(rows))
        drawn = self._run(inputs, steady).on_host()

        before = [len(row.stream.ids) for row in rows]
        for row, guess in zip(rows, guesses, strict=True):
            self._extend(row, list(itertools.islice(drawn, 1 + width)), guess)
        for row in begun:
            self._extend(row, [next(drawn)], [])
        if pace and steady:
            gained = [len(row.stream.ids) - count for row, count in zip(rows, before, strict=True)]
            pace.record(width, time.perf_counter() - drafted, drafted - started if drafts else None, gained)
        return [row.stream for row in (*rows, *begun)]

    def _read_prompts(self, inputs: _Inputs, first_slot: int) -> list[Row]:
        """Adds the prompts' next tokens to the pass, and returns the rows whose last token is among them."""
        room = self._prompt_tokens
        begun = []
        for slot, row in enumerate(self._rows[first_slot:], first_slot):
            if not (ids := row.text[row.read : row.read + room]):
                break
            end = row.read + len(ids)
            room -= len(ids)
            inputs.spans.append(Span(slot, 1, len(ids), end))
            inputs.add(slot, row.adapter, row.read, ids, *row.text[end : end + 1])
            if end == len(row.text):
                inputs.score_last(1)
                row.ask(inputs.draws)
                begun.append(row)
            row.read = min(end, len(row.text) - 1)
        return begun

    def _run(self, inputs: _Inputs, steady: bool) -> Drawn:
        network = self._network
        drafter = self._drafter
        graphs, banned = self._device_state
        if not inputs.scored:  # a pass in the middle of a prompt scores a token all the same, so no tensor is empty
            inputs.draws.add_unused(1)
        sampling = inputs.draws.sampling([row.stream.flags for row in self._rows], len(network.head_VD))

        def forward(tokens_5N: Tensor, scored_S: Tensor, *for_sampling: Tensor) -> Drawn:
            ids_N, slots_N, adapters_N, positions_N, next_N = tokens_5N
            this = Pass(self._cache, inputs.spans, slots_N, positions_N)
            this.adapters_N = adapters_N
            states_ND, logits_SV = network(ids_N, scored_S, this)
            drawn = sampling.draw(logits_SV, banned, self._model.vocabulary.special.mask, *for_sampling)
            if drafter:
                known_N = next_N.scatter(0, scored_S, drawn.tokens_N.clamp(min=0)) if inputs.scored else next_N
                drafter[0].observe(this, states_ND, known_N)
            if self._keep_states:
                this.write(_STATES, states_ND[:, None].bfloat16())
            return drawn

        on_host = torch.tensor(inputs.tokens).T.contiguous(), torch.tensor(inputs.scored or [0])
        key = (inputs.spans[0], sampling) if steady else None
        return graphs.run(key, forward, *on_host, *inputs.draws.tensors(sampling))

    def _extend(self, row: Row, drawn: Sequence[Token], drafts: Sequence[int]) -> None:
        row.decoding = True
        row.stream.passes += 1
        for token, draft in itertools.zip_longest(drawn, drafts):
            row.append(token)
            if token.id < 0:
                row.text = []
                self._cache.clear()
            if token.id != draft or row.stream.finish or len(row.text) > self._limit:
                return

    def _pace(self, rows: Sequence[Row]) -> Pace | None:
        if not (self._drafter and any(row.stream.flags.mode == "speculative" for row in rows)):
            return None
        return self._drafter[1].setdefault((len(rows) - 1).bit_length(), Pace())

    def _drafts(self, rows: Sequence[Row], pace: Pace | None) -> list[list[int]] | None:
        """Returns equally many draft tokens for each row, or None if the drafter was not asked."""
        fixed = max(row.stream.flags.draft_tokens or 0 for row in rows)
        if not (pace and self._drafter and (fixed or pace.drafting)):
            return None
        drafter = self._drafter[0]
        started = time.perf_counter()
        graphs = self._device_state[0]
        # No row may read beyond the model's positions.
        most = min(fixed or drafter.block_size, drafter.block_size, *(self._limit - len(row.text) for row in rows))
        if not most:
            return None
        span = self._span(rows, most, True)
        least = 0.0 if fixed else pace.least_chance(most)
        last_B = torch.tensor([row.read - 1 for row in rows] + [0] * (span.rows - len(rows)))
        found = graphs.run(span, lambda last_B: drafter.draft(self._cache, span, last_B, least), last_B)
        tokens_BK, chances_BK = found.cpu().double().numpy()[:, : len(rows)]
        width = most if fixed else pace.width(chances_BK, time.perf_counter() - started)
        return tokens_BK[:, :width].astype(int).tolist()

    def _span(self, rows: Sequence[Row], width: int, steady: bool) -> Span:
        """Returns the span of the decoding rows. A CUDA graph has fixed shapes, so for one the sizes are rounded up."""
        count = len(rows)
        seen = max(row.read for row in rows) + width
        if steady and self._device_state[0].enabled:
            count = 1 << (count - 1).bit_length()
            seen = -(-seen // _GRAPH_POSITIONS) * _GRAPH_POSITIONS
        self._reserve(count, seen)
        return Span(0, count, width, seen)

    def _reserve(self, slots: int, room: int) -> None:
        if self._cache.reserve(slots, room):
            self._device_state[0].forget()

    def _drop_ended(self) -> None:
        self._solos = [solo for solo in self._solos if not solo.stream.finish]
        for cohort in self._cohorts:
            cohort.rows = {key: row for key, row in cohort.rows.items() if not self._leaves(row)}
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows]
        rows = self._rows
        for slot in reversed(range(len(rows))):
            row = rows[slot]
            stream = row.stream
            held = row.text
            if not self._leaves(row):
                continue
            self._left = (row.adapter, held[: row.read + 1])
            if self._keep_states and stream.finish in ("stop", "length"):
                stream.states = self._cache.tensors[_STATES][slot, 0, : row.read].to("cpu", copy=True)
            last_decoding = max((at for at, each in enumerate(rows) if each.decoding), default=0)
            for source in range(max(last_decoding, slot + 1), len(rows)):
                self._cache.copy(source, slot, rows[source].read)
                rows[slot] = rows[source]
                slot = source
            rows.pop()

    def _leaves(self, row: Row) -> bool:
        """Returns whether the row gives up its slot. One whose context is full is requeued with its latter half."""
        is_full = not row.stream.finish and len(row.text) > self._limit
        if is_full:
            row.text = restarted(row.stream.context, row.stream.ids, self._limit)
            row.decoding = False
            self._queue.appendleft(row)
        return is_full or bool(row.stream.finish)

    @property
    def _all_rows(self) -> list[Row]:
        return [*self._rows, *(row for cohort in self._cohorts for row in cohort.rows.values())]

    @property
    def _network(self) -> Network:
        assert self._model.prepared_network
        return self._model.prepared_network

    @property
    def _prompt_tokens(self) -> int:
        return _PROMPT_TOKENS.get(self._network.device.type, _PROMPT_TOKENS["cpu"])

    @property
    def _device_state(self) -> tuple[Graphs, Tensor]:
        """Returns the CUDA graphs, and the banned tokens as a tensor on the device."""
        if not self._on_device:
            device = self._network.device
            graphs = Graphs(device)
            graphs.enabled &= not self._network.in_training  # its next step may move the weights
            self._on_device = graphs, torch.tensor(self._banned, dtype=torch.int64, device=device)
        return self._on_device


def _in_common(text: list[int], other: list[int]) -> int:
    return len(os.path.commonprefix([text, other]))  # noqa: RUF071 - these are no paths


def restarted(context: Sequence[int], new: Sequence[int], limit: int) -> list[int]:
    """Returns the first token and the latter half of a full context. Every mode restarts from these same tokens."""
    return [context[0], *[*context[1:], *new][-(limit // 2) :]]
