"""Defines the server's routes, as one ASGI app for uvicorn and for Modal."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.serving.engine import ApiError, RoutingEngine, WritingEngine
from staticfire.serving.following import Served
from staticfire.serving.requests import ChatRequest, CompletionRequest, RouteRequest
from staticfire.serving.responses import RouteResponse, WritingResponse, error_response

B = TypeVar("B", ChatRequest, CompletionRequest, RouteRequest)


def make_app(
    served: Served, key: str | None, on_shutdown: Callable[[], None] = lambda: None, behind_proxy: bool = False
) -> FastAPI:
    """Builds the app. Without a `key` it answers only requests to localhost, unless a proxy authenticates them."""
    config = served.engine.config
    names = config.model_names
    cards = [{"id": name, "object": "model", "created": int(time.time()), "owned_by": "staticfire"} for name in names]
    app = _guarded_app(key, on_shutdown, behind_proxy)

    def place_of(model: str | None) -> int:
        known = f"This server has {', '.join(map(repr, names))}."
        if model is None and names[1:]:
            raise ApiError(400, f"The request needs model. {known}", "model", "missing_required_parameter")
        if model not in (None, *names):
            raise ApiError(404, f"There is no model {model!r} here. {known}", "model", "model_not_found")
        return names.index(model) if model else 0

    async def read(request: Request, kind: type[B]) -> B:
        body = kind.parse(await _content(request, config.max_request_bytes))
        place_of(body.model)
        return body

    async def write(body: CompletionRequest | ChatRequest) -> Response:
        engine = served.engine
        assert isinstance(engine, WritingEngine)
        if (count := body.n * len(body.inputs())) > (room := engine.room):
            message = f"The request asks for {count:,} answers, and this server takes {room:,} at once. Split it."
            raise ApiError(400, message, "n" if body.n > 1 else body.input_name, "invalid_value")
        # On a thread, because tokenising a long prompt would hold up every stream.
        place = place_of(body.model)
        works = await asyncio.to_thread(body.works, engine.members[place], place, engine.mode)
        return WritingResponse(engine, body, works)

    @app.get("/health")
    async def health() -> Json:
        return served.engine.load() | ({"promoted": served.models} if served.models else {})

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": cards}

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Json:
        return cards[place_of(model)]

    if isinstance(served.engine, RoutingEngine):

        @app.post("/route")
        async def route(request: Request) -> Response:
            body = await read(request, RouteRequest)
            engine = served.engine
            assert isinstance(engine, RoutingEngine)
            try:
                engine.router.require_method(body.method)
                engine.router.combination.with_tfidf_weight(body.tfidf_weight)
                if body.wanted_precision:
                    threshold = engine.router.threshold_for(body.wanted_precision, body.method, body.tfidf_weight)
                    body = body.model_copy(update={"threshold": threshold})
            except InputError as error:
                raise ApiError(
                    400, str(error), "method" if body.method not in engine.router.methods else None
                ) from None
            return RouteResponse(engine, body)

        return app

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await write(await read(request, CompletionRequest))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await write(await read(request, ChatRequest))

    return app


def refusing_app(refusal: ApiError, key: str | None, on_shutdown: Callable[[], None]) -> FastAPI:
    """Builds an app that answers every request with `refusal`, for a server that has no model to offer."""
    app = _guarded_app(key, on_shutdown, behind_proxy=True)

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def refuse() -> Response:
        return error_response(refusal)

    return app


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def _host_of(origin: str) -> str:
    with suppress(ValueError):
        return urlsplit(origin).hostname or ""
    return ""


def _guarded_app(key: str | None, on_shutdown: Callable[[], None], behind_proxy: bool) -> FastAPI:
    async def admit(request: Request) -> None:
        if behind_proxy and not key:
            return
        scheme, _, sent = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(sent.strip().encode(), key.encode())):
            message = "The key is wrong or missing. Send it in the header `Authorization: Bearer KEY`."
            raise ApiError(401, message, code="invalid_api_key")
        # A web page can point a name of its own at loopback, and a tunnel can publish the port.
        if not key and not is_loopback(request.url.hostname or "localhost"):
            raise ApiError(403, "A server without a key answers only requests to localhost. Give it a key.")
        # A browser sends a page's plain POST without asking first.
        origin = request.headers.get("origin")
        if not key and origin is not None and not is_loopback(_host_of(origin)):
            raise ApiError(403, "A server without a key answers no page of another site. Give it a key.")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await asyncio.to_thread(on_shutdown)

    app = FastAPI(dependencies=[Depends(admit)], lifespan=lifespan, openapi_url=None)

    async def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            paths = ", ".join(getattr(route, "path_format", "") for route in app.routes)
            error = ApiError(error.status_code, f"There is no {request.method} {request.url.path}. There are: {paths}.")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "The request ended early.")
        if not isinstance(error, ApiError):  # Starlette raises it again, for the log
            error = ApiError(500, f"The server failed with {type(error).__name__}. Its log has the traceback.")
        return error_response(error)

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, explain)
    return app


async def _content(request: Request, most_bytes: int) -> bytes:
    """Reads a request's body, and stops at `most_bytes` whatever length the request declares."""
    content = bytearray()
    declared = request.headers.get("content-length", "")
    if not (too_large := declared.isdecimal() and int(declared) > most_bytes):
        async for chunk in request.stream():
            content += chunk
            if too_large := len(content) > most_bytes:
                break
    if too_large:
        message = f"The request has more than {most_bytes:,} bytes. Shorten it, or raise --max-request-bytes."
        raise ApiError(413, message, code="request_too_large")
    return bytes(content)
