"""A server follows its promoted names: when one comes to stand for another model, new requests go to that model."""

import threading
from typing import Any

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, StaticfireError
from staticfire.config.workspace import Workspace
from staticfire.runs.files import Files, FolderFiles
from staticfire.runs.promotions import promoted_model
from staticfire.serving.engine import Engine, load_engine, shutting_down
from staticfire.serving.flags import ServerFlags

_POLL_SECONDS = 0.5
_RETIRING_SECONDS = 30
"""A replaced engine takes work for this long, because a request may be on its way with that model's tokens."""


def promoted_models(config: ServerFlags, runs: Files) -> dict[str, str]:
    """Returns what each promoted name that the server was given stands for now."""
    names = [str(each.run or each.model) for each in config.models()]
    return {name: found.model for name in names if (found := promoted_model(name, runs))}


class Served:
    """Holds the engine that takes a server's new requests."""

    def __init__(self, config: ServerFlags, workspace: Workspace) -> None:
        self._config = config
        self._workspace = workspace
        self.models = promoted_models(config, FolderFiles(workspace.runs))
        self.engine: Engine[Any] = load_engine(config, workspace)
        self._retiring: list[Engine[Any]] = []
        self._answered_before = 0
        self._closing = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="follower", daemon=True)

    @property
    def answered(self) -> int:
        return self._answered_before + sum(engine.answered for engine in (self.engine, *self._retiring))

    def start(self) -> None:
        self.engine.start()
        if self.models:
            self._follower.start()

    def close(self) -> None:
        self._closing.set()
        if self.models:
            self._follower.join()
        for engine in (self.engine, *self._retiring):
            engine.close()

    def _follow(self) -> None:
        complaint = None
        while not self._closing.wait(_POLL_SECONDS):
            self._forget_retired()
            try:
                if (models := promoted_models(self._config, FolderFiles(self._workspace.runs))) != self.models:
                    self._switch_to(models)
            except StaticfireError as error:
                if complaint != str(error):
                    warn(f"{(complaint := str(error))} The server goes on with the model that it has.")

    def _forget_retired(self) -> None:
        for engine in [engine for engine in self._retiring if not engine.alive]:
            self._answered_before += engine.answered
            self._retiring.remove(engine)

    def _switch_to(self, models: dict[str, str]) -> None:
        if removed := self.models.keys() - models.keys():
            raise InputError(f"{min(removed)} is no longer a promoted name.")
        self.models = models  # first, so that a model which does not load is tried once
        successor = load_engine(self._config, self._workspace)
        if type(successor) is not type(self.engine):
            raise InputError("A router and a language model cannot replace each other in a running server.")
        successor.device_lock = self.engine.device_lock
        successor.start()
        self._retiring.append(replaced := self.engine)
        self.engine = successor
        retirement = threading.Timer(_RETIRING_SECONDS, replaced.refuse, [shutting_down()])
        retirement.daemon = True
        retirement.start()
        say(f"Now serving {', '.join(f'{model} as {name}' for name, model in models.items())}.")
