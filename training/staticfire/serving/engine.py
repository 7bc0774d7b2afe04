"""The engine is the one thread that uses a served model. It works on its queue in batches, and reports API errors."""

import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from staticfire.config.console import printable, say, warn
from staticfire.config.errors import InputError, StaticfireError
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.models.decoding.flags import CPU_SLOTS, DecodingFlags, most_slots
from staticfire.models.saved import SavedModel
from staticfire.serving.flags import ServerFlags
from staticfire.serving.text import AnswerStream

if TYPE_CHECKING:
    from staticfire.features.routing.router import Router
    from staticfire.models.decoding.streams import Stream
    from staticfire.models.language_model import LanguageModel


class ApiError(Exception):
    """This error becomes an HTTP status, with a body in OpenAI's format."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> Json:
        kinds = {402: "insufficient_quota", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")


_QUERIES_IN_A_BATCH = 256


@dataclass(eq=False, kw_only=True)
class Work:
    report: Callable[[Any], None] = lambda event: None
    """This callback gets the results or an ApiError, on the engine's thread."""
    cancelled: bool = False


class Piece(NamedTuple):
    """A piece is the next part of a streamed answer."""

    choice: int
    text: str
    finish: str | None
    tokens: int
    """The number of tokens in the whole answer so far."""
    logprobs: Sequence[Json] = ()
    tool_calls: Sequence[Json] = ()
    """All calls come with the last piece, once they are known to be well formed."""


@dataclass(eq=False, kw_only=True)
class Writing(Work):
    """This work generates one answer, and reports it in `Piece`s."""

    choice: int
    context: list[int]
    suffix: list[int]
    flags: DecodingFlags
    text: AnswerStream
    adapter: int = 0
    reported_tokens: int = 0


@dataclass(eq=False, kw_only=True)
class Routing(Work):
    """This work routes queries, and reports one list with a result for each."""

    queries: list[str]
    options: Json = field(default_factory=dict)


W = TypeVar("W", bound=Work)


class Engine(ABC, Generic[W]):
    def __init__(self, config: ServerFlags) -> None:
        self.config = config
        self.answered = 0
        self.failure: BaseException | None = None
        """The exception that ended the thread, unless `close` did."""
        self._open: dict[W, None] = {}  # in the order of arrival
        self._suspects: list[W] = []
        """The work of a batch that has failed. Each is retried alone, so that only the one at fault fails."""
        self._changed = threading.Condition()
        self._refusal: ApiError | None = None
        self._aborted = False
        self.device_lock = threading.Lock()
        """An engine shares this with the one that it replaces, so that the two take turns on the device."""
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    @property
    def slots(self) -> int:
        return self.config.slots or CPU_SLOTS

    @property
    def room(self) -> int:
        """Returns how many answers the engine accepts at once, counting those in its queue."""
        return self.slots + self.config.max_queue

    def start(self) -> None:
        self._thread.start()

    def submit(self, works: Sequence[W]) -> None:
        """Queues all of `works`, or raises and queues none."""
        room = self.room
        with self._changed:
            if self._refusal:
                raise self._refusal.with_traceback(None)
            if len(self._open) + len(works) > room:
                message = f"The server is full: it takes {room:,} answers at once, with its queue. Try again shortly."
                raise ApiError(429, message, code="queue_full")
            self._open |= dict.fromkeys(works)
            self._changed.notify()

    def cancel(self, works: Sequence[W]) -> None:
        for work in works:
            work.cancelled = True

    def load(self) -> Json:
        running = min(count := len(self._open), self.slots)
        return {"running": running, "waiting": count - running, "answered": self.answered}

    def refuse(self, refusal: ApiError) -> None:
        """Takes no more work, and finishes what it has."""
        with self._changed:
            self._refusal = self._refusal or refusal
            self._changed.notify()

    def close(self, refusal: ApiError | None = None, wait_seconds: float | None = None) -> None:
        """Ends all unfinished work with the refusal, after the forward pass that is under way."""
        self._aborted = True
        self.refuse(refusal or shutting_down())
        self._thread.join(wait_seconds)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @abstractmethod
    def _advance(self, works: list[W]) -> None:
        """Does a little of the open work, and calls `_end` for each that is done or cancelled."""

    def _reset(self) -> None:
        """Forgets the work that was under way when `_advance` raised."""

    def _end(self, work: W, event: object = None) -> None:
        with self._changed:  # first, so that a client that has its answer finds room for its next request
            del self._open[work]
        if event is not None:
            self.answered += not isinstance(event, ApiError)
            work.report(event)

    def _run(self) -> None:
        try:
            while works := self._awaited():
                try:
                    with self.config.computing():
                        while works:
                            with self.device_lock:
                                self._advance(works)
                            works = self._awaited()
                except Exception as error:  # noqa: BLE001 - it fails one request, and the others may be served
                    if len(works) > 1:
                        self._suspects = works
                    else:
                        self._fail(works, _as_api_error(error))
                    self._reset()
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self.refuse(refusal := self._refusal or shutting_down())
            self._fail(list(self._open), refusal)

    def _awaited(self) -> list[W]:
        """Waits for work and returns it. The list is empty only when the engine is to end."""
        with self._changed:
            self._changed.wait_for(lambda: self._open or self._refusal)
            self._suspects = [work for work in self._suspects if work in self._open]
            return [] if self._aborted else self._suspects[:1] or list(self._open)

    def _fail(self, works: list[W], error: ApiError) -> None:
        for work in (work for work in works if work in self._open):
            self._end(work, error)


def _as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, StaticfireError):
        say(f"error: {error}")
        return ApiError(500, str(error))
    say(printable("".join(traceback.format_exception(error))))
    return ApiError(500, f"The model failed with {type(error).__name__}. The server's log has the traceback.")


class WritingEngine(Engine[Writing]):
    def __init__(self, config: ServerFlags, model: "LanguageModel") -> None:
        super().__init__(config)
        self.model = model
        self.mode = config.mode or model.default_mode
        model.require_served(DecodingFlags(mode=self.mode))
        self.members: Sequence[LanguageModel] = getattr(model, "members", [model])
        """The model of each name that is served, which checks and tokenises its requests."""
        self._reset()
        self._slots = config.slots or most_slots(config.hardware().device.type)

    @property
    def slots(self) -> int:
        return self._slots

    def _reset(self) -> None:
        self._batcher = self.model.batcher(slots=self.config.slots)
        self._streams: dict[Writing, Stream] = {}

    def _advance(self, works: list[Writing]) -> None:
        for work in works:
            if work.cancelled:
                self._drop(work)
            elif work not in self._streams:
                try:
                    self._streams[work] = self._batcher.add(work.context, work.flags, work.suffix, adapter=work.adapter)
                except StaticfireError as error:
                    self._end(work, _as_api_error(error))
        changed = set(self._batcher.step())
        for work, stream in [each for each in self._streams.items() if each[1] in changed]:
            if stream.error:
                self._drop(work, _as_api_error(stream.error))
                continue
            if (piece := self._piece(work, stream)).finish:
                self._drop(work, piece)
            elif piece.text or piece.logprobs:
                work.report(piece)

    def _piece(self, work: Writing, stream: "Stream") -> Piece:
        text = work.text.read(stream.ids, stream.finish)
        tokens = work.text.tokens
        logprobs = self.model.guides[work.adapter].logprobs(stream.logprobs[work.reported_tokens : tokens])
        work.reported_tokens = tokens
        return Piece(work.choice, text, work.text.finish, tokens, logprobs, work.text.tool_calls)

    def _drop(self, work: Writing, event: object = None) -> None:
        if (stream := self._streams.pop(work, None)) and not (stream.finish or stream.error):
            self._batcher.cancel(stream)
        self._end(work, event)


class RoutingEngine(Engine[Routing]):
    def __init__(self, config: ServerFlags, router: "Router") -> None:
        super().__init__(config)
        self.router = router
        self._done: dict[Routing, list[Json]] = {}

    def _reset(self) -> None:
        self._done = {}

    def _advance(self, works: list[Routing]) -> None:
        """Routes the next queries of the oldest request, with those of others that have its options."""
        batch: list[tuple[Routing, str]] = []
        for work in works:
            if work.cancelled:
                self._done.pop(work, None)
                self._end(work)
            elif not batch or work.options == batch[0][0].options:
                start = len(self._done.setdefault(work, []))
                batch += [(work, query) for query in work.queries[start : start + _QUERIES_IN_A_BATCH - len(batch)]]
        if not batch:
            return
        routes = self.router.route([query for _, query in batch], **batch[0][0].options)
        for (work, _), route in zip(batch, routes, strict=True):
            self._done[work].append(route.facts())
            if len(self._done[work]) == len(work.queries):
                self._end(work, self._done.pop(work))


def load_engine(config: ServerFlags, workspace: Workspace, device: Any = None) -> Engine[Any]:
    """Returns an engine with its model loaded, not yet started. The device "meta" only checks the model."""
    found = config.finished(workspace)
    if found.routes:  # the scores must equal those of `route`, which defaults to fp32
        config = config.model_copy(update={"precision": config.precision or "fp32"})
    with config.computing() as placement:
        if config.other_runs or not found.routes:
            engine = WritingEngine(config, _load_writer(config, found, device or placement, workspace))
            warn_without_template(engine.model)
            if not device:
                engine.model.prepared_drafter, engine.model.prepared_network  # noqa: B018 - or else the first request waits
            return engine
        if config.mode:
            raise InputError(f"{config.served_name} is a router, which writes no text. Drop --mode.")

        from staticfire.features.routing.router import Router

        return RoutingEngine(config, Router.load(found.base.folder, device or placement, workspace))


def _load_writer(config: ServerFlags, found: SavedModel, device: Any, workspace: Workspace) -> "LanguageModel":
    if not config.other_runs:
        return found.load(device, workspace)
    from staticfire.models.causal.adapters import AdaptedModels

    runs = {str(config.run): found} | {str(each.run): each.finished(workspace) for each in config.others()}
    return AdaptedModels.of_several(runs, device, workspace)


def warn_without_template(model: "LanguageModel") -> None:
    if not (model.vocabulary.chat or model.answers):
        warn(
            "The model has no chat template, and was not trained on answers. It reads a conversation as plain text, "
            "a message on each line, and continues that."
        )
