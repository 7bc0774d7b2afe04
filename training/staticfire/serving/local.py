"""Runs a local server: it opens the socket, starts uvicorn, and shuts down gracefully."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from staticfire.config.console import say
from staticfire.config.errors import InputError, RunError
from staticfire.engine.stopping import deferred_signals
from staticfire.serving.app import is_loopback, make_app
from staticfire.serving.engine import shutting_down
from staticfire.serving.flags import KEY_VARIABLE, ServerFlags
from staticfire.serving.following import Served

_FINISHING_SECONDS = 10
_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, so that none is closed just as it is used again


def listen(config: ServerFlags) -> socket.socket:
    """Opens the listening socket. Clients that connect before the model is loaded wait."""
    if not (is_loopback(config.host) or config.key()):
        raise InputError(f"--host {config.host} lets other machines in, so it needs a key. Set {KEY_VARIABLE}.")
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=1024)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {config.host}:{config.port}: {cause}. Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or else each small event waits for an ACK
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serving(served: Served, listener: socket.socket) -> Iterator[threading.Thread]:
    """Answers requests on other threads. When the block ends, unfinished answers get an error."""
    options = {"log_level": "warning", "access_log": False, "log_config": None, "lifespan": "off", "ws": "none"}
    timeouts = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": 2}
    settings: dict[str, Any] = options | timeouts
    server = uvicorn.Server(uvicorn.Config(make_app(served, served.engine.config.key()), **settings))
    thread = threading.Thread(target=server.run, args=[[listener]], name="http", daemon=True)
    served.start()
    thread.start()
    try:
        yield thread
    finally:
        served.close()
        server.should_exit = True
        thread.join()


def serve_until_signalled(served: Served, listener: socket.socket, announcement: str) -> None:
    with deferred_signals() as signals, serving(served, listener) as http:
        say(announcement)
        while not signals and served.engine.alive and http.is_alive():
            time.sleep(0.1)
        engine = served.engine
        if not signals:
            raise RunError(f"The server has failed{f' with {engine.failure!r}' if engine.failure else ''}.")
        engine.refuse(shutting_down())
        if engine.load()["running"]:
            say(f"Answers under way have {_FINISHING_SECONDS} seconds to finish. Another Ctrl-C ends them now.")
        deadline = time.monotonic() + _FINISHING_SECONDS
        while engine.alive and len(signals) == 1 and time.monotonic() < deadline:
            time.sleep(0.05)
