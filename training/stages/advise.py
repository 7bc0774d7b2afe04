"""Ask a strategist for a task's action, from its run or from its GGUF file. It changes no process."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from training.engine.flags import RunName, WritingDevice
from training.errors import InputError
from training.export.gguf_file import TYPES
from training.flags import Count, Flags, Text
from training.jobs.inference import ModelFlags
from training.linux_scheduler.spec import SPEC_FILE, StrategistSpec
from training.linux_scheduler.transitions import FEATURES, Numbers
from training.results import Record, Result
from training.stage import Stage, register
from training.workspace import Workspace

if TYPE_CHECKING:
    from collections.abc import Sequence

_MAX_NEW_TOKENS = 16  # for a GGUF file that has left its export


class Config(Flags):
    """Advice."""

    run: RunName | None = None
    """A finished train_strategist run."""
    model: Text | None = None
    """Instead, a strategist's folder."""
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
    device: WritingDevice = "auto"
    """auto, cpu, mps, cuda or cuda:N, when no server answers."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if sum(map(bool, (self.state, self.states, self.pid))) != 1:
            raise ValueError("Give one of --state, --states and --pid.")
        named, file = bool(self.run) + bool(self.model), bool(self.gguf) and str(self.gguf).upper() not in TYPES
        if named > 1 or (self.gguf and self.server) or not (named or file or self.server):
            raise ValueError("Name one strategist, with --run, --model, --gguf FILE or --server.")
        return self


class Advice(Record):
    action: float
    nice: int
    valid: bool
    answer: str
    latency_ms: float


class AdviceResult(Result):
    """For a single state, the fields of its advice are repeated at the top."""

    stage: str = "advise"
    results: list[Advice]
    latency_ms: float
    latency_p95_ms: float
    valid_share: float

    def lines(self) -> list[str]:
        lines = [
            f"{a.action:+.2f}  (nice {a.nice})" + f"  in place of {a.answer!r}" * (not a.valid) for a in self.results
        ]
        if len(lines) == 1:
            return [*lines, f"It took {self.latency_ms:,.0f} ms."]
        latency = f"{self.latency_ms:,.0f} ms, and {self.latency_p95_ms:,.0f} ms at the 95th percentile"
        return [*lines, f"{self.valid_share:.1%} of the answers are valid. The median took {latency}."]


def ask(config: Config, workspace: Workspace) -> AdviceResult:
    from training.export.gguf_file import llama_cpp
    from training.linux_scheduler.advice import LlamaServer, advise, serving
    from training.linux_scheduler.policy import Policy, spec_of

    found = (
        ModelFlags(**config.given(ModelFlags)).pinned(workspace).finished(workspace)
        if config.run or config.model
        else None
    )
    spec, gguf = found and spec_of(found), _gguf_file(config, workspace)
    if gguf and not spec and gguf.with_name(SPEC_FILE).exists():
        spec = StrategistSpec.read(gguf.parent)
    states_NF = _states(config, spec.feature_names if spec else FEATURES)
    most = spec.max_new_tokens if spec else _MAX_NEW_TOKENS
    if gguf:
        with serving(llama_cpp("llama-server", "--gguf"), gguf, most) as server:
            advice = advise(server.texts, states_NF)
    elif config.server:
        advice = advise(LlamaServer(config.server, most).texts, states_NF)
    else:
        from training.engine.hardware import choose_hardware

        assert found
        advice = advise(Policy.of(found, choose_hardware(config.device, "fp32").device, workspace).texts, states_NF)
    return AdviceResult.model_validate(({} if config.states else advice["results"][0]) | advice)


def _gguf_file(config: Config, workspace: Workspace) -> Path | None:
    from training.data.readers.folders import existing_path
    from training.export.exporting import EXPORT_FOLDER

    if not config.gguf or (kind := config.gguf.upper()) not in TYPES:
        return existing_path(config.gguf) if config.gguf else None
    folder = workspace.runs / config.run / EXPORT_FOLDER if config.run else Path(str(config.model)).expanduser()
    if not (path := folder / f"model-{kind}.gguf").is_file():
        raise InputError(f"There is no {path}. Write it with `export --gguf {kind}`.")
    return path


def _states(config: Config, names: "Sequence[str]") -> Numbers:
    from training.data.readers.folders import existing_path
    from training.linux_scheduler.advice import given_state, states_in
    from training.linux_scheduler.procfs import watch

    if config.pid:
        return watch(config.pid)[None]
    return states_in(existing_path(config.states), names) if config.states else given_state(str(config.state), names)


STAGE = register(Stage(name="advise", about=__doc__, config=Config, run=ask, result=AdviceResult))
