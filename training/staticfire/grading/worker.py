"""Runs reward functions in their own process, so that one which hangs or crashes can be ended. See grader.py."""

import asyncio
import functools
import importlib.util
import inspect
import math
import os
import random
import sys
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from staticfire.config.children import end_with_parent
from staticfire.grading import builtin

Logged = list[tuple[str, float]]
Call = tuple[int, dict[str, Any], int | None]
"""A call is a function's index, its keyword arguments and a seed."""
_MODULES: dict[str, ModuleType] = {}
_FUNCTIONS: list[Callable[..., Any]] = []
_EXPECTED: deque[Call | asyncio.Task[Any]] = deque()
_event_loop = functools.cache(asyncio.new_event_loop)


def _load(name: str, file: str | None) -> Callable[..., Any]:
    if not file:
        if name == "math":
            importlib.import_module("math_verify")
        return lambda texts, references: [
            max(getattr(builtin, name)(text, each) for each in references) for text in texts
        ]
    if file not in _MODULES:
        sys.path.insert(0, str(Path(file).parent))
        spec = importlib.util.spec_from_file_location(f"staticfire_reward_{len(_MODULES)}", file)
        assert spec and spec.loader
        _MODULES[file] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(_MODULES[file])
    if not callable(function := getattr(module := _MODULES[file], name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise LookupError(f"{Path(file).name} has no function {name}. It defines {', '.join(own) or 'none'}.")
    return function


def _call(number: int, keywords: dict[str, Any], seed: int | None) -> tuple[Any, Logged]:
    """Calls a reward function. A built-in has no seed, and one without `**kwargs` gets only the arguments it names."""
    function = _FUNCTIONS[number]
    logged: Logged = []
    if seed is not None:
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        keywords["log_metric"] = lambda name, value: logged.append((str(name), float(value)))
        keywords["log_extra"] = lambda column, values: None
        parameters = inspect.signature(function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            keywords = {name: value for name, value in keywords.items() if name in parameters}
    return function(**keywords), logged


def _is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)


def _numbers(marks: Any) -> list[float | None]:
    if isinstance(marks, str | dict) or not hasattr(marks, "__iter__"):
        raise TypeError(f"It returned {marks!r:.80}, and not a list with a number for each completion.")
    marks = list(marks)
    if text := [mark for mark in marks if isinstance(mark, str)]:
        raise TypeError(f"It returned {text[0]!r:.80} for a completion, which is no number.")
    return [None if mark is None else float(mark) for mark in marks]


def _describe(error: BaseException) -> str:
    """Formats an error, with only those traceback frames that are in the user's own files."""
    folders = tuple(f"{Path(file).parent}{os.sep}" for file in _MODULES)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.startswith(folders) and frame.filename != __file__ and "site-packages" not in frame.filename
    ]
    text = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)])
    for folder in folders:  # a run's copy is not the file to edit
        text = text.replace(folder, "")
    return text.rstrip()[-4000:]


def start(parent: int) -> None:
    import loky.process_executor

    end_with_parent(parent)
    if hasattr(os, "setsid"):  # a signal to the trainer's group is for the trainer, which decides when to stop
        os.setsid()
    os.dup2(2, 1)  # standard output is for the command's result
    sys.dont_write_bytecode = True  # a run's copy of the files is sealed
    # loky would replace a process that has grown, and a function may well load a model.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf


def load(name: str, file: str | None) -> str | None:
    """Loads a reward function. Like `mark`, it returns a description of the error if it fails."""
    try:
        _FUNCTIONS.append(_load(name, file))
    except BaseException as error:  # noqa: BLE001 - the user's code may raise anything, and the trainer reports it
        return _describe(error)
    return None


def expect(calls: list[Call]) -> None:
    """Queues the calls that `mark` makes. Coroutines, such as calls to a judge, all wait at the same time."""

    async def awaited(call: Call) -> tuple[Any, Logged]:
        marks, logged = _call(*call)
        return await marks, logged

    _EXPECTED.extend(
        _event_loop().create_task(awaited(call)) if _is_async(_FUNCTIONS[call[0]]) else call for call in calls
    )


def mark() -> tuple[list[float | None], Logged] | str:
    call = _EXPECTED.popleft()
    try:
        marks, logged = _event_loop().run_until_complete(call) if isinstance(call, asyncio.Task) else _call(*call)
        return _numbers(marks), logged
    except BaseException as error:  # noqa: BLE001 - as above
        return _describe(error)
