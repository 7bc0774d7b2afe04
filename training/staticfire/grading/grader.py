"""Calls reward functions as TRL does, in a process of their own, and names the row on which one fails.

Shapes: B answers, F functions.
"""

import contextlib
import math
import os
import pickle
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from staticfire.config.errors import RewardError
from staticfire.config.extras import require_installed
from staticfire.config.storage import Json, json_sha256
from staticfire.data.vocabulary import Vocabulary
from staticfire.grading.flags import Function
from staticfire.grading.rows import PromptRow
from staticfire.train.processes import import_environment

_LOADING_SECONDS = 600
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Marks:
    texts: list[str]
    each_BF: NDArray[np.float64]
    """NaN where a function returned None, by which it says that it does not apply."""
    total_B: NDArray[np.float64]
    """The weighted sum. NaN where no function applies."""
    logged: dict[str, float]
    """The means of what the functions gave to `log_metric`."""


class Grader:
    def __init__(self, functions: Sequence[Function], timeout: float) -> None:
        if any(each.name == "math" and not each.file for each in functions):
            require_math_verify()
        self.functions = functions
        self._timeout = timeout
        self.state = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)
        """What a function gets as `trainer_state`."""
        self._process: subprocess.Popen[bytes] | None = None
        self._end: Callable[[], object] = lambda: None

    def start(self, check: Callable[[], None] = lambda: None) -> None:
        """Runs the files, unless that has been done."""
        if self._process:
            return
        command = [sys.executable, "-B", "-m", "staticfire.grading.worker"]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(  # in a session of its own, because stopping is the trainer's decision
            command, stdin=pipe, stdout=pipe, env=os.environ | import_environment(), start_new_session=True
        )
        self._end = weakref.finalize(self, _kill, self._process)
        request = [(name, file and str(Path(file).expanduser().absolute())) for name, file, _ in self.functions]
        with contextlib.closing(self._answers(request, max(self._timeout, _LOADING_SECONDS), check)) as answers:
            for function in self.functions:
                if failure := next(answers):
                    self.close()
                    raise RewardError(f"{_title(function)} does not load:\n{failure}")

    def close(self) -> None:
        self._end()
        self._process = None

    def mark(
        self,
        rows: Sequence[PromptRow],
        answers: Sequence[Sequence[int]],
        vocabulary: Vocabulary,
        check: Callable[[], None] = lambda: None,
    ) -> Marks:
        """Each row has equally many answers, which are adjacent. A function is called once for each row."""
        self.start(check)
        size = len(answers) // len(rows)
        ends = vocabulary.stop_ids
        texts = [vocabulary.decode([id_ for id_ in answer if id_ not in ends]) for answer in answers]
        spans = [slice(at * size, (at + 1) * size) for at in range(len(rows))]
        calls = [
            (index, *self._arguments(function, row, texts[span], answers[span]))
            for row, span in zip(rows, spans, strict=True)
            for index, function in enumerate(self.functions)
        ]
        each_BF = np.empty((len(answers), len(self.functions)))
        logged = dict[str, list[float]]()
        with contextlib.closing(self._answers(calls, self._timeout, check)) as results:
            for row, span in zip(rows, spans, strict=True):
                for index, function in enumerate(self.functions):
                    if failure := _failure(result := next(results), texts[span]):
                        self.close()
                        raise RewardError(f"{_title(function)} failed on {row.where}:\n{failure}{_hint(failure, row)}")
                    each_BF[span, index] = np.array(result[0], float)
                    for name, value in result[1]:
                        logged.setdefault(name, []).append(value)
        total_B = np.nansum(each_BF * [each.weight for each in self.functions], axis=1)
        means = {name: mean for name, values in logged.items() if math.isfinite(mean := sum(values) / len(values))}
        return Marks(texts, each_BF, np.where(np.isnan(each_BF).all(1), np.nan, total_B), means)

    def _arguments(
        self, function: Function, row: PromptRow, texts: list[str], answers: Sequence[Sequence[int]]
    ) -> tuple[Json, int | None]:
        """And a seed, so that a function which draws random numbers gives a resumed run the same ones."""
        if not function.file:
            return {"texts": texts, "reference": row.reference}, None
        as_messages = [[{"role": "assistant", "content": text}] for text in texts]
        keywords: Json = {name: [value] * len(texts) for name, value in (row.columns | {"prompts": row.prompt}).items()}
        keywords["completions"] = texts if isinstance(row.prompt, str) else as_messages
        keywords["completion_ids"] = list(map(list, answers))
        return keywords | {"trainer_state": self.state}, int(json_sha256([self.state.global_step, texts])[:15], 16)

    def _answers(self, request: list[Any], seconds: float, check: Callable[[], None]) -> Any:
        """Yields the answer to each entry, or a string that says why none came."""
        process = self._process
        assert process and process.stdin and process.stdout
        with ThreadPoolExecutor(1, "rewards") as reader, self._closed_on_error():
            with contextlib.suppress(BrokenPipeError):  # reading tells how it has ended
                pickle.dump(request, process.stdin)
                process.stdin.flush()
            for _ in request:
                answer = reader.submit(pickle.load, process.stdout)
                deadline = time.monotonic() + seconds
                while not wait([answer], _POLL_SECONDS).done and time.monotonic() < deadline:
                    check()
                if not answer.done():
                    yield f"It gave no answer in {seconds:g} s. If it needs longer, raise --reward-timeout."
                elif answer.exception():
                    yield f"Its process ended with status {process.wait()}."
                else:
                    yield answer.result()

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:  # such as a stop. Answers are still on their way, and would be taken for later ones.
            self.close()
            raise


def require_math_verify() -> None:
    require_installed("`math`", "math_verify")


def _title(function: Function) -> str:
    return f"{Path(function.file).name}:{function.name}" if function.file else f"`{function.name}`"


def _failure(result: Any, texts: Sequence[str]) -> str | None:
    if isinstance(result, str):
        return result
    if len(result[0]) != len(texts):
        return f"It returned {len(result[0])} number(s) for {len(texts)} completion(s)."
    for mark, text in zip(result[0], texts, strict=True):
        if mark is not None and not abs(mark) < 1e30:
            return f"It returned {mark} for the completion {text!r:.300}. Where it does not apply, return None."
    return None


def _hint(failure: str, row: PromptRow) -> str:
    lacks = "required positional argument" in failure or "required keyword" in failure or "KeyError" in failure
    return f"\nIt gets prompts, completions and completion_ids, and the columns {sorted(row.columns)}." if lacks else ""


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With whatever it has started, such as a model's code under test."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            child.kill()
    process.kill()
    process.wait()
    with contextlib.suppress(BrokenPipeError):
        assert process.stdin
        process.stdin.close()
