"""Ask a strategist for a task's action, from its run or from its GGUF file. It changes no process."""

import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from staticfire.cloud.stage import Stage, register
from staticfire.config.console import counted, emit
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Text
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.engine.flags import RunName, WritingDevice
from staticfire.exporting.gguf_file import TYPES
from staticfire.features.linux_scheduler.prompts import NUMBERS, Prompt
from staticfire.features.linux_scheduler.spec import SPEC_FILE, StrategistSpec
from staticfire.features.linux_scheduler.transitions import FEATURES, Numbers
from staticfire.models.base import run_named
from staticfire.models.saved import SavedModel
from staticfire.train.inference import ModelFlags

if TYPE_CHECKING:
    from collections.abc import Sequence

    from staticfire.features.linux_scheduler.advice import Texts

_MAX_NEW_TOKENS = 16  # for a GGUF file that has left its export
_MOST_KEPT = 1000


class Config(Flags):
    """Advice."""

    run: RunName | None = None
    """A finished train_strategist run."""
    model: Text | None = None
    """Instead, a strategist's folder."""
    policy: Literal["model", "trees"] = "model"
    """Answer with the language model, or with the boosted trees that were fitted beside it."""
    gguf: Text | None = None
    """Answer through llama-server: a GGUF file, or the type of one in the export of --run or --model."""
    server: Annotated[str, Field(pattern="^https?://")] | None = None
    """Instead, the URL of a llama-server that has the strategist loaded."""
    state: Text | None = None
    """The state, as "cpu=0 prio=120 ...", as JSON, or as ten numbers. The counters are logs, as in the data."""
    states: Text | None = None
    """Instead, a JSON Lines file whose rows have a `state`."""
    pid: Annotated[Count, Field(lt=2**31)] | None = None
    """Instead, watch this process for one window."""
    watch: bool = False
    """Go on advising --pid, a line for each answer, until that process ends or Ctrl-C."""
    interval: Annotated[float, Field(ge=0, le=86_400)] = 1.0
    """The seconds from one answer of --watch to the next."""
    device: WritingDevice = "auto"
    """auto, cpu, mps, cuda or cuda:N, when no server answers."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if sum(map(bool, (self.state, self.states, self.pid))) != 1:
            raise ValueError("Give one of --state, --states and --pid.")
        named = bool(self.run) + bool(self.model)
        file = bool(self.gguf) and str(self.gguf).upper() not in TYPES
        if named > 1 or (self.gguf and self.server) or not (named or file or self.server):
            raise ValueError("Name one strategist, with --run, --model, --gguf FILE or --server.")
        if self.policy == "trees" and (self.gguf or self.server):
            raise ValueError("--policy trees needs no server. Give only --run or --model.")
        if self.watch and not self.pid:
            raise ValueError("--watch follows a process. Name it with --pid.")
        if "interval" in self.given() and not self.watch:
            raise ValueError("--interval is for --watch. Give that too, or drop it.")
        return self


class Advice(Record):
    action: float
    nice: int
    valid: bool
    answer: str
    latency_ms: float

    def line(self) -> str:
        return f"{self.action:+.2f}  (nice {self.nice})" + ("" if self.valid else f"  in place of {self.answer!r}")


class AdviceResult(Result):
    """For a single state, the fields of its advice are repeated at the top."""

    stage: str = "advise"
    results: list[Advice]
    latency_ms: float | None = None
    latency_p95_ms: float | None = None
    valid_share: float | None = None
    """These three are None if a watch ended before its first answer."""
    watched: int | None = None
    """This counts the answers that --watch gave. The other fields are about the last thousand."""

    def lines(self) -> list[str]:
        lines = [each.line() for each in self.results]
        if self.watched is not None:
            lines = [f"{self.message} It had {counted(self.watched, 'answer')}."]
        elif len(lines) == 1:
            return [*lines, f"It took {self.latency_ms:,.1f} ms."]
        if not self.results:
            return lines
        latency = f"{self.latency_ms:,.1f} ms, and {self.latency_p95_ms:,.1f} ms at the 95th percentile"
        return [*lines, f"{self.valid_share:.1%} of the answers are valid. The median took {latency}."]


def ask(config: Config, workspace: Workspace) -> AdviceResult:
    from staticfire.features.linux_scheduler.advice import advise, spec_of
    from staticfire.features.linux_scheduler.episodes import require_process, watch

    if config.pid:
        require_process(config.pid)
    found = (
        ModelFlags(**config.given(ModelFlags)).pinned(workspace).finished(workspace)
        if config.run or config.model
        else None
    )
    spec = spec_of(found) if found else None
    gguf = _gguf_file(config, workspace)
    if gguf and not spec and gguf.with_name(SPEC_FILE).exists():
        spec = StrategistSpec.read(gguf.parent)
    given_NF = None if config.pid else _states(config, spec.feature_names if spec else FEATURES)
    with ExitStack() as stack:
        if gguf or config.server:
            answer, prompt, window_ms = _through_server(config, spec, gguf, stack)
        else:
            assert found and spec
            answer, prompt = _of_model(config, found, spec, workspace)
            window_ms = spec.window_ms
        if config.watch:
            return _keep_watching(config, answer, prompt, window_ms)
        advice = advise(answer, watch(config.pid or 0, window_ms)[None] if given_NF is None else given_NF, prompt)
    return AdviceResult.model_validate(({} if config.states else advice["results"][0]) | advice)


def _through_server(
    config: Config, spec: StrategistSpec | None, gguf: Path | None, stack: ExitStack
) -> "tuple[Texts, Prompt, float | None]":
    from staticfire.exporting.gguf_file import llama_cpp
    from staticfire.features.linux_scheduler.advice import LlamaServer, serving

    url = config.server
    if gguf:
        url = stack.enter_context(serving(llama_cpp("llama-server", "--gguf"), gguf, _MAX_NEW_TOKENS)).url
    if spec:
        return LlamaServer(str(url), spec.max_new_tokens, spec.prompt).texts, spec.prompt, spec.window_ms
    server, window_ms = LlamaServer(str(url), _MAX_NEW_TOKENS).as_loaded()
    return server.texts, server.prompt, window_ms


def _of_model(config: Config, found: SavedModel, spec: StrategistSpec, workspace: Workspace) -> "tuple[Texts, Prompt]":
    if config.policy == "trees":
        from staticfire.features.linux_scheduler.simulators import greedy
        from staticfire.features.linux_scheduler.trees import Trees

        if not (trees := Trees.read(found.base.folder)):
            raise InputError(f"{config.run or config.model} has no trees. A new train_strategist run keeps them.")
        return lambda states_NF: list(map(NUMBERS.answer, greedy(spec.reward, trees)(states_NF))), NUMBERS

    from staticfire.engine.hardware import choose_hardware
    from staticfire.features.linux_scheduler.advice import Policy
    from staticfire.features.linux_scheduler.one_pass import OnePass
    from staticfire.models.causal.model import CausalModel

    device = choose_hardware(config.device, "fp32").device
    if spec.deciles:
        return OnePass(CausalModel.of(found, device, workspace), spec.prompt).texts, spec.prompt
    return Policy.of(found, device, workspace).texts, spec.prompt


def _keep_watching(config: Config, answer: "Texts", prompt: Prompt, window_ms: float | None) -> AdviceResult:
    from staticfire.features.linux_scheduler.advice import each_advice, summed_up
    from staticfire.features.linux_scheduler.episodes import watching

    assert config.pid
    latest = deque[Json](maxlen=_MOST_KEPT)
    count = 0
    outcome: Json = {"message": f"Process {config.pid} has ended."}
    try:
        for advice in each_advice(answer, watching(config.pid, window_ms, config.interval), prompt):
            latest.append(advice := advice | {"time": round(now := time.time(), 3)})
            count += 1
            emit(advice, f"{time.strftime('%H:%M:%S', time.localtime(now))}  {Advice(**advice).line()}")
    except KeyboardInterrupt as interrupt:
        outcome = {"status": "interrupted", "reason": str(interrupt) or "SIGINT"}
        outcome["message"] = f"Stopped watching process {config.pid}."
    return AdviceResult(watched=count, **outcome, **(summed_up(latest) if latest else {"results": []}))


def _gguf_file(config: Config, workspace: Workspace) -> Path | None:
    from staticfire.data.readers.folders import existing_path
    from staticfire.exporting.exporting import EXPORT_FOLDER

    if not config.gguf or (kind := config.gguf.upper()) not in TYPES:
        return existing_path(config.gguf) if config.gguf else None
    run = config.run and run_named(config.run, workspace)
    folder = run[0].path / EXPORT_FOLDER if run else Path(str(config.model)).expanduser()
    if not (path := folder / f"model-{kind}.gguf").is_file():
        raise InputError(f"There is no {path}. Write it with `export --gguf {kind}`.")
    return path


def _states(config: Config, names: "Sequence[str]") -> Numbers:
    from staticfire.data.readers.folders import existing_path
    from staticfire.features.linux_scheduler.advice import given_state, states_in

    return states_in(existing_path(config.states), names) if config.states else given_state(str(config.state), names)


STAGE = register(Stage(name="advise", about=__doc__, config=Config, run=ask, result=AdviceResult))
