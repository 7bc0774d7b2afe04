"""These responses send the engine's output whole or as server-sent events, and cancel it if the client leaves."""

import asyncio
import contextlib
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi.responses import JSONResponse, Response
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from staticfire.config.storage import Json
from staticfire.serving.engine import ApiError, Engine, Piece, Work, Writing
from staticfire.serving.requests import ChatRequest, CompletionRequest, RouteRequest

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(error: ApiError) -> Response:
    return JSONResponse(error.body(), error.status, _HEADERS.get(error.status))


class EngineResponse(Response):
    """This response cancels its work as soon as the client disconnects.

    Starlette's own responses notice a disconnect only when they write, and a queued one does not write.
    """

    def __init__(self, engine: Engine[Any], works: Sequence[Work]) -> None:
        super().__init__()
        self._engine = engine
        self._works = works
        self._events: asyncio.Queue[Any] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def report(event: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        async def answer() -> None:
            try:
                self._engine.submit(self._works)
                await self._answer(scope, receive, send)
            except ApiError as error:
                await error_response(error)(scope, receive, send)

        async def client_has_left() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        for work in self._works:
            work.report = report
        tasks = [asyncio.create_task(answer()), asyncio.create_task(client_has_left())]
        try:
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                with contextlib.suppress(OSError):  # a write to a client that has left
                    task.result()
        finally:
            self._engine.cancel(self._works)
            self._works = ()  # their `report` refers to this response, and a cycle would wait for the collector
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

    async def _next_event(self) -> Any:
        if isinstance(event := await self._events.get(), ApiError):
            raise event.with_traceback(None)
        return event


class RouteResponse(EngineResponse):
    def __init__(self, engine: Engine[Any], request: RouteRequest) -> None:
        super().__init__(engine, [request.work()])
        self._single = request.query is not None

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        results = await self._next_event()
        await JSONResponse({"results": results} | (results[0] if self._single else {}))(scope, receive, send)


class WritingResponse(EngineResponse):
    def __init__(self, engine: Engine[Any], request: CompletionRequest | ChatRequest, works: list[Writing]) -> None:
        super().__init__(engine, works)
        self._request = request
        self._chats = isinstance(request, ChatRequest)
        prompts = request.prompt if isinstance(request, CompletionRequest) and request.echo else None
        self._openings = [prompts[work.choice // request.n] if prompts else "" for work in works]
        self._prompt_tokens = sum(len(work.context) + len(work.suffix) for work in works[:: request.n])
        self._completion_tokens = 0
        kind = ("chat.completion" + (".chunk" if request.stream else "")) if self._chats else "text_completion"
        self._head: Json = {"id": f"{'chat' if self._chats else ''}cmpl-{uuid.uuid4().hex}", "object": kind}
        self._head |= {"created": int(time.time()), "model": request.model or engine.config.served_name}
        self._has_logprobs = works[0].flags.wants_logprobs
        self._offsets = [0] * len(works)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._request.stream:
            return await EventSourceResponse(self._chunks(), sep="\n")(scope, receive, send)
        whole = [Piece(at, text, None, 0) for at, text in enumerate(self._openings)]
        async for piece in self._pieces():
            before = whole[piece.choice]
            logprobs = [*before.logprobs, *piece.logprobs]
            whole[piece.choice] = piece._replace(text=before.text + piece.text, logprobs=logprobs)
        choices = [self._choice(piece, "message", first=True) for piece in whole]
        return await JSONResponse(self._body(choices, usage=self._usage()))(scope, receive, send)

    async def _chunks(self) -> AsyncIterator[str]:
        with_usage = self._request.stream_options.include_usage
        no_usage = {"usage": None} if with_usage else {}
        for at, text in enumerate(self._openings):
            if self._chats or text:
                yield json.dumps(self._body([self._choice(Piece(at, text, None, 0), "delta", first=True)], **no_usage))
        try:
            async for piece in self._pieces():
                yield json.dumps(self._body([self._choice(piece, "delta")], **no_usage))
        except ApiError as error:  # the status has been sent
            yield json.dumps(error.body())
            return
        if with_usage:
            yield json.dumps(self._body([], usage=self._usage()))
        yield "[DONE]"

    async def _pieces(self) -> AsyncIterator[Piece]:
        unfinished = len(self._openings)
        while unfinished:
            yield (piece := await self._next_event())
            if piece.finish:
                unfinished -= 1
                self._completion_tokens += piece.tokens

    def _choice(self, piece: Piece, key: str, first: bool = False) -> Json:
        message: Json = ({"role": "assistant"} if first else {}) | {"content": piece.text}
        if piece.tool_calls:
            calls = [call | ({"index": at} if key == "delta" else {}) for at, call in enumerate(piece.tool_calls)]
            message |= {"content": piece.text or None, "tool_calls": calls}
        said = {key: message} if self._chats else {"text": piece.text}
        logprobs = (
            self._logprobs(piece) if piece.logprobs or (self._has_logprobs and not self._request.stream) else None
        )
        return {"index": piece.choice, **said, "logprobs": logprobs, "finish_reason": piece.finish}

    def _logprobs(self, piece: Piece) -> Json:
        if self._chats:
            return {"content": list(piece.logprobs)}
        tokens = [each["token"] for each in piece.logprobs]
        *offsets, self._offsets[piece.choice] = itertools.accumulate(
            map(len, tokens), initial=self._offsets[piece.choice]
        )
        return {
            "tokens": tokens,
            "token_logprobs": [each["logprob"] for each in piece.logprobs],
            "top_logprobs": [{top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in piece.logprobs],
            "text_offset": offsets,
        }

    def _body(self, choices: list[Json], **more: Any) -> Json:
        return {**self._head, "choices": choices, **more}

    def _usage(self) -> Json:
        prompt = self._prompt_tokens
        completion = self._completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
