"""The process in which reward functions run, so that one which hangs or crashes can be ended. See grader.py.

It reads pickles from standard input: first the functions, and then lists of calls. It answers each function and each
call with a pickle of its own, which is a string if that has failed.
"""

import asyncio
import importlib.util
import inspect
import os
import pickle
import queue
import random
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from staticfire.grading import builtin

Logged = list[tuple[str, float]]
_MODULES: dict[str, ModuleType] = {}


def _load(name: str, file: str | None) -> Callable[..., Any]:
    if not file:
        if name == "math":
            importlib.import_module("math_verify")
        return lambda texts, reference: [getattr(builtin, name)(text, reference) for text in texts]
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


def _call(function: Callable[..., Any], keywords: dict[str, Any], seed: int | None) -> tuple[Any, Logged]:
    """A built-in has no seed. A function that takes no `**kwargs` gets only what it names."""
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
    """With the lines of the user's own files."""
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


def main() -> None:
    # What the functions print goes to standard error, and they read nothing.
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(source))
        finally:  # the trainer has gone
            os._exit(0)

    def answer(value: object) -> None:
        pickle.dump(value, sink)
        sink.flush()

    threading.Thread(target=listen, daemon=True).start()
    functions: list[Callable[..., Any]] = []
    loop = asyncio.new_event_loop()

    async def awaited(index: int, keywords: dict[str, Any], seed: int | None) -> tuple[Any, Logged]:
        marks, logged = _call(functions[index], keywords, seed)
        return await marks, logged

    try:
        for name, file in requests.get():
            functions.append(_load(name, file))
            answer(None)
        while calls := requests.get():
            # Coroutines, such as calls to a judge, all wait at the same time.
            tasks = [loop.create_task(awaited(*call)) if _is_async(functions[call[0]]) else None for call in calls]
            for (index, *arguments), task in zip(calls, tasks, strict=True):
                marks, logged = loop.run_until_complete(task) if task else _call(functions[index], *arguments)
                answer((_numbers(marks), logged))
    except BaseException as error:  # noqa: BLE001 - the user's code may raise anything, and the trainer reports it
        answer(_describe(error))


if __name__ == "__main__":
    main()
