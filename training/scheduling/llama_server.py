"""A strategist's answers from its GGUF file, through llama.cpp's server."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from training.data.transitions import Numbers
from training.errors import RunError, UnreachableError
from training.scheduling.text import asking_action
from training.storage import Json

_START_SECONDS = _ANSWER_SECONDS = 120


@dataclass(frozen=True)
class LlamaServer:
    url: str
    max_new_tokens: int

    def texts(self, states_NF: Numbers) -> list[str]:
        """Greedy, and with no grammar, so that the share of valid answers is the model's own."""
        answers = []
        for state_F in states_NF:
            text = self.ask("apply-template", {"messages": asking_action(state_F)})["prompt"]
            request = {"prompt": text, "n_predict": self.max_new_tokens, "temperature": 0, "cache_prompt": True}
            answers.append(self.ask("completion", request)["content"])
        return answers

    def ask(self, route: str, body: Json) -> Json:
        request = urllib.request.Request(
            f"{self.url.rstrip('/')}/{route}", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, None, _ANSWER_SECONDS
            ) as answer:
                return json.load(answer)
        except (OSError, ValueError, HTTPException) as error:
            raise UnreachableError(f"llama-server at {self.url} did not answer /{route}: {error}") from error


@contextlib.contextmanager
def serving(program: str, gguf: Path, max_new_tokens: int) -> Iterator[LlamaServer]:
    """A server of our own, on loopback, which ends with the block."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    server, deadline = LlamaServer(f"http://127.0.0.1:{port}", max_new_tokens), time.monotonic() + _START_SECONDS
    command = [program, "-m", str(gguf.absolute()), "--host", "127.0.0.1", "--port", str(port), "-np", "1", "-c", "512"]
    with tempfile.TemporaryFile() as log, subprocess.Popen([*command, "--jinja"], stdout=log, stderr=log) as process:
        try:
            while not _is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RunError(
                        f"llama-server did not start on {gguf}: {log.read()[-500:].decode(errors='replace')}"
                    )
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def _is_ready(server: LlamaServer) -> bool:
    try:
        return "tokens" in server.ask("tokenize", {"content": "a"})
    except UnreachableError:
        return False
