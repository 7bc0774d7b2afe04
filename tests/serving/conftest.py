import contextlib
import threading

import openai
import pytest

from staticfire.config.flags import build_config
from staticfire.serving.flags import KEY_VARIABLE, ServerFlags
from staticfire.serving.following import Served
from staticfire.serving.local import listen, serving, url_of
from tests.running import wait_for


class Server:
    """A real one on loopback, in this process. A test can hold its model between two forward passes."""

    def __init__(self, engine, url):
        self.engine, self.url, self.passes, self.widest = engine, url, 0, 0
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=engine.config.key() or "none", max_retries=0)
        self._gate, advance = threading.Event(), engine._advance
        self._gate.set()
        self.allowed, self.failure = 0, None

        def counted(works):
            while not (self._gate.wait(0.002) or self.allowed):
                pass
            self.allowed = max(self.allowed - 1, 0)
            if failure := self.failure:
                self.failure = None
                raise failure
            advance(works)
            self.passes, self.widest = self.passes + 1, max(self.widest, len(works))

        engine._advance = counted

    @contextlib.contextmanager
    def held(self):
        self._gate.clear()
        try:
            yield
        finally:
            self._gate.set()

    def allow(self, passes):
        done, self.allowed = self.passes + passes, passes
        wait_for(lambda: self.passes == done)

    def open_works(self, count):
        return wait_for(lambda: len(works := list(self.engine._open)) == count and (works or True))

    def complete(self, prompt="the rocket", **options):
        return self.client.completions.create(**{"model": "m", "prompt": prompt, "temperature": 0} | options)

    def chat(self, messages="the rocket", **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(**{"model": "m", "messages": messages, "temperature": 0} | options)


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


@pytest.fixture
def serve(bases, workspace):
    with contextlib.ExitStack() as stack:

        def start(**flags):
            model = {} if "run" in flags else {"model": str(bases())}
            config = build_config(ServerFlags, {"port": 0, "name": "m"} | model | flags)
            listener, served = stack.enter_context(listen(config)), Served(config, workspace)
            server = Server(served.engine, url_of(listener))
            stack.enter_context(serving(served, listener))
            stack.enter_context(server.client)
            return server

        yield start
