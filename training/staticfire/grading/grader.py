"""Calls reward functions as TRL does, in a process of their own, and names the row on which one fails.

Shapes: B answers, F functions.
"""

import math
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future, wait
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from staticfire.config.children import import_environment
from staticfire.config.errors import RewardError
from staticfire.config.extras import require_installed
from staticfire.config.storage import Json, json_sha256
from staticfire.data.vocabulary import Vocabulary
from staticfire.grading import worker
from staticfire.grading.builtin import THOUGHT_OPENS
from staticfire.grading.flags import Function
from staticfire.grading.rows import PromptRow

_LOADING_SECONDS = 600
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Marks:
    texts: list[str]
    each_BF: NDArray[np.float64]
    """Each function's score. It is NaN where a function returned None, which says that it does not apply."""
    total_B: NDArray[np.float64]
    """The weighted sum of the scores. It is NaN where no function applies."""
    logged: dict[str, float]
    """The means of what the functions gave to `log_metric`."""
    cut_B: NDArray[np.bool_]
    """Whether a length limit cut the answer off."""


class Grader:
    def __init__(self, functions: Sequence[Function], timeout: float) -> None:
        if any(each.name == "math" and not each.file for each in functions):
            require_math_verify()
        self.functions = functions
        self._timeout = timeout
        self.state = SimpleNamespace(global_step=0, max_steps=1, epoch=0.0)
        """Reward functions get this as `trainer_state`."""
        self._worker: Any = None

    def start(self, check: Callable[[], None] = lambda: None) -> None:
        """Starts the worker process and loads the reward functions in it, unless that has been done."""
        import loky

        if self._worker:
            return
        self._worker = loky.ProcessPoolExecutor(
            1, initializer=worker.start, initargs=(os.getpid(),), env=import_environment()
        )
        for function in self.functions:
            file = function.file and str(Path(function.file).expanduser().absolute())
            loading = self._worker.submit(worker.load, function.name, file)
            if failure := self._answer(loading, max(self._timeout, _LOADING_SECONDS), check):
                self.close()
                raise RewardError(f"{_title(function)} does not load:\n{failure}")

    def close(self) -> None:
        """Kills the process with whatever it has started, such as a model's code under test."""
        if self._worker:
            self._worker.shutdown(kill_workers=True)
        self._worker = None

    def mark(
        self,
        rows: Sequence[PromptRow],
        answers: Sequence[Sequence[int]],
        vocabulary: Vocabulary,
        check: Callable[[], None] = lambda: None,
    ) -> Marks:
        """Scores the answers, with one call of each function per row. Each row has equally many, which are adjacent."""
        self.start(check)
        size = len(answers) // len(rows)
        ends = vocabulary.stop_ids
        texts = [vocabulary.decode([id_ for id_ in answer if id_ not in ends]) for answer in answers]
        spans = [slice(at * size, (at + 1) * size) for at in range(len(rows))]
        calls = [
            (index, *self._arguments(function, row, texts[span], answers[span], _opened_thought(row, vocabulary)))
            for row, span in zip(rows, spans, strict=True)
            for index, function in enumerate(self.functions)
        ]
        each_BF = np.empty((len(answers), len(self.functions)))
        logged = dict[str, list[float]]()
        self._worker.submit(worker.expect, calls)
        for row, span in zip(rows, spans, strict=True):
            for index, function in enumerate(self.functions):
                result = self._answer(self._worker.submit(worker.mark), self._timeout, check)
                if failure := _failure(result, texts[span]):
                    self.close()
                    raise RewardError(f"{_title(function)} failed on {row.where}:\n{failure}{_hint(failure, row)}")
                each_BF[span, index] = np.array(result[0], float)
                for name, value in result[1]:
                    logged.setdefault(name, []).append(value)
        total_B = np.nansum(each_BF * [each.weight for each in self.functions], axis=1)
        means = {name: mean for name, values in logged.items() if math.isfinite(mean := sum(values) / len(values))}
        cut_B = np.array([answer[-1] not in ends for answer in answers])
        return Marks(texts, each_BF, np.where(np.isnan(each_BF).all(1), np.nan, total_B), means, cut_B)

    def _arguments(
        self, function: Function, row: PromptRow, texts: list[str], answers: Sequence[Sequence[int]], opening: str
    ) -> tuple[Json, int | None]:
        """Returns a function's keywords, and a seed that gives a resumed run the same random numbers."""
        if not function.file:
            return {"texts": [opening + text for text in texts], "references": row.references}, None
        as_messages = [[{"role": "assistant", "content": text}] for text in texts]
        keywords: Json = {name: [value] * len(texts) for name, value in (row.columns | {"prompts": row.prompt}).items()}
        keywords["completions"] = texts if isinstance(row.prompt, str) else as_messages
        keywords["completion_ids"] = list(map(list, answers))
        return keywords | {"trainer_state": self.state}, int(json_sha256([self.state.global_step, texts])[:15], 16)

    def _answer(self, future: Future[Any], seconds: float, check: Callable[[], None]) -> Any:
        """Returns the worker's answer, or a string that says why none came."""
        deadline = time.monotonic() + seconds
        try:
            while not wait([future], _POLL_SECONDS).done:
                if time.monotonic() > deadline:
                    return f"It gave no answer in {seconds:g} s. If it needs longer, raise --reward-timeout."
                check()
            return future.result()
        except BrokenExecutor as error:
            status = re.search(r"\((-?\d+)\)\}", str(error))  # loky tells it only in words
            return f"Its process ended with status {status[1] if status else 'unknown'}."
        except BaseException:  # such as a stop, after which the expected calls would be taken for later ones
            self.close()
            raise


def require_math_verify() -> None:
    require_installed("`math`", "math_verify")


def _opened_thought(row: PromptRow, vocabulary: Vocabulary) -> str:
    """Returns the <think> with which some templates end a prompt, so that the answer begins inside a thought."""
    ending = vocabulary.tokenizer.decode(row.ids[-16:], skip_special_tokens=False).rstrip()
    return next((match[0] for match in THOUGHT_OPENS.finditer(ending) if match.end() == len(ending)), "")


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
