"""The class that a task file defines, and reading that file. Importing this needs no torch."""

import importlib.util
import os
import sys
import traceback
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from staticfire.config.errors import InputError
from staticfire.config.flags import Flags, build_config
from staticfire.config.results import Metric
from staticfire.config.storage import Json, json_sha256
from staticfire.data.user_code import PythonFile

if TYPE_CHECKING:
    from torch import Tensor, nn

CUSTOM_KIND = "custom"
_MODULE = "staticfire_task"


class Task(Flags):
    """A model, its data and its loss. Each annotated attribute of a subclass becomes a flag."""

    metrics: ClassVar[Sequence[Metric]] = ()
    """The metrics of `evaluate` that summaries, `runs` and `report` show."""
    defaults: ClassVar[Json] = {}
    """Other defaults for Staticfire's own flags, as in {"lr": 3e-3, "batch": 64, "epochs": 10}."""

    __setattr__ = object.__setattr__  # a task may keep things on itself

    @abstractmethod
    def model(self) -> "nn.Module":
        """Builds the model on the CPU, from the flags alone. The random generators are seeded."""

    @abstractmethod
    def datasets(self, data: Path | None) -> tuple[Any, Any]:
        """Returns the training rows and the held-out ones, each with `len` and indexing. `data` is --data."""

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> "Tensor":
        """Returns the mean loss over the rows of a batch, which is on the model's device."""

    def evaluate(self, model: Any, batch: Any) -> Mapping[str, "Tensor | float"]:
        """Returns further metrics of a held-out batch, each as the mean over its rows."""
        return {}

    def collate(self, rows: list[Any]) -> Any:
        """Makes a batch of rows, by default as torch's DataLoader does."""
        from torch.utils.data import default_collate

        return default_collate(rows)

    def blocks(self, model: Any) -> Iterable["nn.Module"]:
        """Returns the layers that --grad-ckpt recomputes, and that FSDP2 gathers one at a time."""
        return ()


class TaskFile(PythonFile):
    defines: ClassVar[str] = "a staticfire.Task"

    def task_class(self) -> type[Task]:
        """Returns the file's Task subclass. It runs the file, unless the last one that ran was the same."""
        module = sys.modules.get(_MODULE)
        key = json_sha256([str(self.path), self.hashes])
        if not module or vars(module).get("__key__") != key:
            module = self._run()
            vars(module)["__key__"] = key
        classes = {each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Task)}
        own = [each for each in classes if not any(other is not each and issubclass(other, each) for other in classes)]
        if len(own) != 1 or own[0] is Task:
            names = " and ".join(sorted(each.__name__ for each in own if each is not Task)) or "none"
            raise InputError(f"{self.path} must define one subclass of staticfire.Task, and has {names}.")
        if missing := sorted(own[0].__abstractmethods__):
            raise InputError(f"{own[0].__name__} in {self.path} does not define {' or '.join(missing)}().")
        return own[0]

    def task(self, flags: Json) -> Task:
        return build_config(self.task_class(), flags)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns an exception in the user's code into an error that no platform retries, with their own lines."""
        try:
            yield
        except Exception as error:
            if _is_for_the_trainer(error):
                raise
            own = set(map(str, self.files))
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
            lines = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)])
            lines = lines.replace(f"{self.path.parent}{os.sep}", "")  # a run's copy is not the file to edit
            raise InputError(f"{self.path.name} failed:\n{lines.rstrip()}") from error

    def _run(self) -> Any:
        # Its neighbours are read afresh too: they may have been edited, or belong to an earlier task.
        if (earlier := sys.modules.get(_MODULE)) and (folder := str(Path(str(earlier.__file__)).parent)) in sys.path:
            sys.path.remove(folder)
        for name in self.hashes.keys() - {self.path.name}:
            sys.modules.pop(name.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
        sys.path.insert(0, str(self.path.parent))
        importlib.invalidate_caches()
        spec = importlib.util.spec_from_loader(_MODULE, None)
        assert spec
        module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
        module.__file__ = str(self.path)
        writes = sys.dont_write_bytecode
        sys.dont_write_bytecode = True
        try:
            with self.blamed():
                exec(compile(self.path.read_bytes(), self.path, "exec"), vars(module))
        finally:
            sys.dont_write_bytecode = writes
        return module


def _is_for_the_trainer(error: Exception) -> bool:
    """Returns whether the trainer recovers from this error, with smaller micro-batches or without compiling."""
    if "torch" not in sys.modules:
        return False
    from staticfire.engine.hardware import is_out_of_memory

    return is_out_of_memory(error) or type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
