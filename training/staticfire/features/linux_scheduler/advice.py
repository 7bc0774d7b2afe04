"""Asking a strategist for its answers to the states that a user gives, from its weights or through llama.cpp's server.

Shapes: N states, F features.
"""

import contextlib
import functools
import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from staticfire.config.console import warn
from staticfire.config.errors import InputError, RunError, UnreachableError
from staticfire.config.flags import did_you_mean
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.readers.columns import Columns
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.json_rows import read_json_rows
from staticfire.data.vocabulary import Vocabulary
from staticfire.features.linux_scheduler.episodes import nice_of
from staticfire.features.linux_scheduler.prompts import NUMBERS, Prompt, of_template
from staticfire.features.linux_scheduler.reward import applied
from staticfire.features.linux_scheduler.spec import STRATEGIST_KIND, WARM_START_FILE, StrategistSpec
from staticfire.features.linux_scheduler.transition_folder import (
    SETTINGS_FILE,
    cells_of,
    read_settings_file,
    read_state,
)
from staticfire.features.linux_scheduler.transitions import FEATURES, Numbers
from staticfire.models.base import reopen_base
from staticfire.models.causal.workload import used_in_4bit
from staticfire.models.lora import Lora, add_lora
from staticfire.models.saved import SavedModel

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.models.causal.model import CausalModel
    from staticfire.models.causal.scorer import Scorer


@dataclass(frozen=True)
class Policy:
    scorer: "Scorer"
    vocabulary: Vocabulary
    max_new_tokens: int
    prompt: Prompt = NUMBERS

    @classmethod
    def of(cls, found: SavedModel, device: "Where", workspace: Workspace) -> "Policy":
        from staticfire.models.causal.model import CausalModel

        spec = spec_of(found)
        return cls(CausalModel.of(found, device, workspace).scorer, found.vocabulary, spec.max_new_tokens, spec.prompt)

    @classmethod
    def warm_start_of(cls, found: SavedModel, device: "Where", workspace: Workspace) -> "Policy | None":
        """Returns the policy as it was after the warm start, or None for an export or a run that had none."""
        from peft import LoraConfig
        from safetensors.torch import load_file

        from staticfire.models.causal.loading import blocks_of, load_model
        from staticfire.models.causal.scorer import Scorer

        if not (path := found.base.folder / WARM_START_FILE).exists():
            return None
        model = load_model(reopen_base(found.about["base"], workspace).folder, workspace, device, used_in_4bit(found))
        weights = load_file(path)
        if "lora" in found.about:
            add_lora(model, blocks_of(model), Lora.of_record(found.about["lora"]), 0)
        elif any(".lora_" in name for name in weights):  # a run of the first release
            stored = LoraConfig.from_pretrained(found.base.folder)
            add_lora(model, blocks_of(model), Lora(stored.r, stored.lora_alpha, 0, (*stored.target_modules,)), 0)
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
        spec = spec_of(found)
        return cls(Scorer(model.eval(), found.seq_len), found.vocabulary, spec.max_new_tokens, spec.prompt)

    def texts(self, states_NF: Numbers, check: Callable[[], None] = lambda: None) -> list[str]:
        """Returns the greedy answer to each state."""
        return self._writer.greedy_texts(list(map(self.prompt.asking, states_NF)), self.max_new_tokens, check)

    @functools.cached_property
    def _writer(self) -> "CausalModel":
        from staticfire.models.causal.model import CausalModel

        return CausalModel.sharing(self.scorer, self.vocabulary)

    def __call__(self, states_NF: Numbers) -> Numbers:
        return self.prompt.numbers(self.texts(states_NF))


def spec_of(found: SavedModel) -> StrategistSpec:
    if found.about.get("examples") != STRATEGIST_KIND:
        raise InputError(f"{found.base.label} is no strategist. Give a train_strategist run, or its export.")
    return StrategistSpec.read(found.base.folder)


def is_valid(answers_N: Numbers) -> NDArray[np.bool_]:
    return np.abs(answers_N) <= 1


_START_SECONDS = _ANSWER_SECONDS = 120


@dataclass(frozen=True)
class LlamaServer:
    url: str
    max_new_tokens: int
    prompt: Prompt = NUMBERS

    def as_loaded(self) -> tuple["LlamaServer", float | None]:
        """Returns this server with the prompt that its model's chat template names, and that model's window in ms."""
        prompt, window_ms = of_template(self.ask("props", None).get("chat_template") or "")
        return LlamaServer(self.url, self.max_new_tokens if prompt is NUMBERS else 1, prompt), window_ms

    def texts(self, states_NF: Numbers) -> list[str]:
        """Returns the greedy answer to each state, with no grammar, so the share of valid ones is the model's own."""
        answers = []
        for state_F in states_NF:
            text = self.ask("apply-template", {"messages": self.prompt.asking(state_F)})["prompt"]
            request = {"prompt": text, "n_predict": self.max_new_tokens, "temperature": 0, "cache_prompt": True}
            answers.append(self.ask("completion", request)["content"])
        return answers

    def ask(self, route: str, body: Json | None) -> Json:
        sent = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url.rstrip('/')}/{route}", sent, {"Content-Type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, None, _ANSWER_SECONDS
            ) as answer:
                return json.load(answer)
        except (OSError, ValueError, HTTPException) as error:
            raise UnreachableError(f"llama-server at {self.url} did not answer /{route}: {error}") from error


@contextlib.contextmanager
def serving(program: str, gguf: Path, max_new_tokens: int) -> Iterator[LlamaServer]:
    """Runs a llama-server on loopback for the duration of the block."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    server = LlamaServer(f"http://127.0.0.1:{port}", max_new_tokens)
    deadline = time.monotonic() + _START_SECONDS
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


_STATE_FORMS = 'Write it as "cpu=0 prio=120 ...", or as a JSON object or array'


def given_state(text: str, names: Sequence[str]) -> Numbers:
    """Parses the value of --state. Numbers without names are in the order of `names`."""
    try:
        if text.lstrip().startswith(("{", "[")):
            value = json.loads(text)
        elif re.search("[=:]", text):
            pairs = [re.split("[=:]", part) for part in re.split(r"[\s,|]+", re.sub(r"([=:])\s+", r"\1", text.strip()))]
            value = {name: float(number) for name, number in pairs}
        else:
            value = list(map(float, re.split(r"[\s,]+", text.strip())))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--state {text!r:.80} does not parse. {_STATE_FORMS}.") from error
    return np.array([_state(value, names, "--state")])


def states_in(path: Path, names: Sequence[str]) -> Numbers:
    """Reads the states in a file. In a folder of transitions, their features are in that folder's order."""
    if (settings := path.with_name(SETTINGS_FILE)).is_file():
        names = read_settings_file(settings)["feature_names"]
    rows = read_json_rows(DataFile(path), Columns([["state"]], "an editor"))
    if not (states := [_state(cells_of(row).get("state"), names, row.where) for row in rows]):
        raise InputError(f"{path} has no rows.")
    return np.array(states)


Texts = Callable[[Numbers], list[str]]


def advise(answer: Texts, states_NF: Numbers, prompt: Prompt = NUMBERS) -> Json:
    return summed_up(list(each_advice(answer, states_NF, prompt)))


def each_advice(answer: Texts, states: Iterable[Numbers], prompt: Prompt) -> Iterator[Json]:
    """Yields timed advice for one state at a time, as a scheduler would ask, after an untimed warm-up question."""
    answer(np.zeros((1, len(FEATURES))))
    for state_F in states:
        started = time.perf_counter()
        (text,) = answer(state_F[None])
        latency = 1000 * (time.perf_counter() - started)
        number_1 = prompt.numbers([text])
        action = applied(number_1).item()
        valid = is_valid(number_1).item()
        yield {"action": action, "nice": nice_of(action), "valid": valid, "answer": text, "latency_ms": latency}


def summed_up(results: Sequence[Json]) -> Json:
    if invalid := sum(not each["valid"] for each in results):
        warn(f"{invalid:,} answer(s) are no number from -1 to 1. They count as the nearest one, or as 0.")
    milliseconds = [each["latency_ms"] for each in results]
    return {
        "latency_ms": float(np.median(milliseconds)),
        "latency_p95_ms": float(np.quantile(milliseconds, 0.95)),
        "valid_share": 1 - invalid / len(results),
        "results": list(results),
    }


def _state(value: object, names: Sequence[str], where: str) -> list[float]:
    if not isinstance(value, dict):
        return read_state(value, names, where)
    if missing := [name for name in FEATURES if name not in value]:
        hint = "".join(did_you_mean(name, missing) for name in value if name not in FEATURES)
        raise InputError(f"{where}: the state lacks {', '.join(missing)}.{hint}")
    return read_state(list(value.values()), list(value), where)
