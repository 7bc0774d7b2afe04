"""A chain is stages that run one after another. It is plain data, so that one container can hand it to the next.

Pipelines, train_scheduler and recurring jobs are chains. cloud/chains.py runs any of them, here or on Modal.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from pydantic import BaseModel

from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace


class Chain(BaseModel, ABC):
    turns: int = 0
    """This counts the stages that have ended, so that each has calls of its own on Modal."""

    @abstractmethod
    def next_stage(self) -> tuple[str, Json] | None:
        """Returns the stage to run now, with its flags, or None once the chain has ended."""

    @abstractmethod
    def after(self, result: Json) -> Self:
        """Returns the chain after that stage has ended with this result."""

    @abstractmethod
    def result(self) -> Json: ...

    @contextmanager
    def held(self, workspace: Workspace, launch: str) -> Iterator[Self]:
        """Yields the chain as it stands. One that stores its state reads it here, and keeps other writers away."""
        yield self

    def prepared(self, workspace: Workspace) -> Self:
        """Does what comes between two stages, and before the first and after the last. It may be called again."""
        return self

    def title(self) -> str:
        """Returns what the log calls the next stage."""
        following = self.next_stage()
        assert following
        return following[0]
