"""Run the scheduler's whole pipeline under one cap: world model, warm start, GRPO, merge and GGUF."""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from staticfire.cloud.calls import Backend, Job
from staticfire.cloud.chains import run_chain, with_chain
from staticfire.cloud.launch import capped, launch_flags
from staticfire.cloud.paid_calls import CONDUCTOR, EXPORT, PREPARE, spawn_conductor
from staticfire.cloud.stage import Stage, find_stage, register
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Positive, Text, build_config, flag
from staticfire.config.results import Result
from staticfire.config.storage import MANIFEST, Json, is_sealed, json_sha256, parse_json
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import LEDGER_FILE, Ledger
from staticfire.costs.prices import Prices
from staticfire.engine.flags import TARGETS, Device, Precision, Repo, RunFlags, RunName
from staticfire.exporting.gguf_file import require_convertible
from staticfire.features.linux_scheduler.pipeline import TRIAL, TRIAL_SHARE, WORLD_STAGE, SchedulerChain, failed_trial
from staticfire.features.linux_scheduler.results import verdict_lines
from staticfire.features.linux_scheduler.transition_folder import TransitionFolder
from staticfire.runs.files import Files, FolderFiles
from staticfire.runs.folder import RunFolder, limits_in_force
from staticfire.runs.hub_store import require_publishable
from staticfire.train.cadence import pause_step
from staticfire.train.dry_run import DryRun
from staticfire.train.identity import with_base
from staticfire.train.job import TrainingJob
from staticfire.train.limits import publishing_usd

_SHARED = ("data", "base", "seed", "limit", "steps", "epochs", "batch", "gpu", "prices", "device", "precision", "fresh")
_LIMITS_VERSION = 1
_PIPELINES_OWN = (
    "run",
    "data",
    "max_usd",
    "budget",
    "hours",
    "dry_run",
    "nodes",
    "publish",
    "replace",
    "world_model",
    "simulator",
)


def _settings(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not all("=" in word for word in value.split()):
        raise ValueError('write settings as "steps=100 lr=0.001"')
    return {name.lstrip("-").replace("-", "_"): text for name, text in (word.split("=", 1) for word in value.split())}


Settings = Annotated[Json, BeforeValidator(_settings)]


class Config(Flags):
    """Pipeline."""

    data: Text
    """A folder of transitions, or hf:OWNER/NAME[@REV] that holds one."""
    run: Annotated[RunName, Field(max_length=90)] | None = None
    """The strategist's run. The world model's is NAME-world. Without it, the name derives from the recipe."""
    base: Text | None = None
    """The model that both start from. Without it: the one that the data names, or SmolLM2-360M-Instruct."""
    skip_world_model: bool = False
    """Train no world model."""
    skip_strategist: bool = False
    """Train no strategist. One that the run has already is still exported."""
    skip_export: bool = False
    """Do not merge the strategist, and write no GGUF file."""
    skip_gguf: bool = False
    """Merge it, and write no GGUF file."""
    simulator: Literal["auto", "trees", "neighbours", "world-model"] = "auto"
    """What GRPO trains against. auto takes the best on the validation split. Only world-model trains one that loses."""
    gguf: Text = "Q4_K_M"
    """The types of the GGUF files, separated by commas."""
    publish: Repo | None = None
    """A private Hub repo, OWNER/NAME, that receives the export."""
    world_model_flags: Settings | None = None
    """Settings for train_world_model alone, as in "epochs=1 lora_rank=8". In --config, a table."""
    strategist_flags: Settings | None = None
    """The same for train_strategist."""
    replace: bool = False
    """Let --publish overwrite a repo that holds another model."""
    max_usd: Positive | None = None
    """Pause before both stages together have spent this much. On Modal, without it: 2."""
    budget: Positive | None = None
    """Choose both targets so that the pipeline finishes within these USD. The world model gets a third."""
    hours: Positive | None = None
    """Pause after both stages together have taken this long."""
    dry_run: bool = False
    """Prove and price both stages on this CPU."""
    fresh: bool = False
    """Set aside the runs of the stages that are not skipped, and start again."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """For both stages, like all the flags below."""
    limit: Count | None = None
    """The most training rows."""
    steps: Count | None = None
    """The target in optimiser steps."""
    epochs: Positive | None = None
    """The target in passes over the data."""
    batch: Count | None = None
    """Rows in one optimiser step."""
    gpu: Text | None = None
    """The Modal GPU. Without it, each stage takes its own default."""
    prices: Text | None = None
    """A TOML file that overrides the built-in prices."""
    device: Device | None = None
    """auto, cpu, mps, cuda or cuda:N."""
    precision: Precision | None = None
    """The type of the matrix products: auto, fp32, bf16 or fp16."""

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if self.skip_world_model and self.skip_strategist and self.skip_export:
            raise ValueError("Every stage is skipped. Drop one of the --skip flags.")
        if self.budget and self.max_usd and self.budget > self.max_usd:
            raise ValueError("--budget is above --max-usd. It is a cap itself: drop --max-usd.")
        if taken := [n for n in _PIPELINES_OWN if n in (self.world_model_flags or {}) | (self.strategist_flags or {})]:
            raise ValueError(f"{taken[0]} is for the pipeline to set, and not for one stage's flags.")
        return self

    def chain(
        self,
        ledger_of: Callable[[str], Ledger],
        finished: Callable[[str], bool],
        rehearsed: bool,
        result_of: Callable[[str], Json | None] = lambda run: None,
    ) -> SchedulerChain:
        """Builds the pipeline, and checks every stage's flags before any stage runs."""
        name = self.run or self.derived_name()
        waiting = []
        used = {}
        for stage, run, own, skipped in [
            ("train_world_model", f"{name}-world", self.world_model_flags or {}, self.skip_world_model),
            ("train_strategist", name, self.strategist_flags or {}, self.skip_strategist),
        ]:
            shared = [key for key in _SHARED if key not in TARGETS or not own.keys() & set(TARGETS)]
            flags = {key: value for key, value in self.given().items() if key in shared} | own | {"run": run}
            if stage == "train_strategist" and self.simulator in ("trees", "neighbours"):
                flags["simulator"] = self.simulator
            config = build_config(find_stage(stage).config, flags)
            if self.hours and not any(getattr(config, target) for target in TARGETS):
                flags["epochs"] = 3 if stage == "train_world_model" else 1  # or the first would take all the time
            if not skipped:
                waiting.append((stage, build_config(type(config), flags).given()))
            ledger = Ledger() if self.fresh and not skipped else ledger_of(run)
            used[run] = {"max_usd": ledger.usd(rehearsed=rehearsed), "hours": ledger.seconds() / 3600}
        if not self.skip_export and (not self.skip_strategist or self.skip_world_model or finished(name)):
            flags = {"run": name, "gguf": None if self.skip_gguf else self.gguf, "publish": self.publish}
            flags["replace"] = self.replace or None
            waiting.append(
                ("export", build_config(find_stage("export").config, flags | {"keep_current": True}).given())
            )
        if self.simulator == "world-model" and self.skip_world_model and not finished(f"{name}-world"):
            raise InputError(f"--simulator world-model needs the run {name}-world. Drop --skip-world-model.")
        limits = {"max_usd": self.budget or self.max_usd, "hours": self.hours}
        pipeline = SchedulerChain(
            run=name,
            waiting=waiting,
            limits={key: value for key, value in limits.items() if value},
            used=used,
            simulator=self.simulator,
            world_run=f"{name}-world",
            budgeted=bool(self.budget),
        )
        if self.skip_world_model or self.dry_run or self.simulator == "world-model" or "pause_at" in waiting[0][1]:
            return pipeline
        return _with_world_trial(pipeline, None if waiting[0][1].get("fresh") else result_of(f"{name}-world"))

    def derived_name(self) -> str:
        recipe = {key: getattr(self, key) for key in ("base", "seed", "limit", "steps", "epochs", "batch")}
        own = [
            {key: str(value) for key, value in (flags or {}).items() if key not in RunFlags.model_fields}
            for flags in (self.world_model_flags, self.strategist_flags)
        ]
        return f"scheduler-{json_sha256([TransitionFolder.find(self.data).fingerprint(), recipe, own])[:10]}"


def _with_world_trial(pipeline: SchedulerChain, earlier: Json | None) -> SchedulerChain:
    """Gives the world model a short trial first. If `earlier`, its last result, failed that, it gets no further GPU."""
    (stage, flags), *rest = pipeline.waiting
    if earlier and failed_trial(earlier):
        return pipeline.model_copy(update={"waiting": rest, "results": {stage: earlier}, "world_trial": True})
    if earlier and earlier.get("steps") and earlier["step"] >= pause_step(TRIAL_SHARE, earlier["steps"]):
        return pipeline
    return pipeline.model_copy(update={"waiting": [(stage, TRIAL | flags), *rest], "world_trial": True})


class SchedulerResult(Result):
    """`metrics` are those of the last training stage, and the status is that of the last stage."""

    stage: str = "train_scheduler"
    usd: float
    stages: dict[str, Json]
    world_model: Json | None = None
    """This says if the world model `beats_neighbours` and `beats_trees` on the held-out wait, was `stopped_early`,
    and `simulates`."""

    def lines(self) -> list[str]:
        parts = []
        plans = []
        for name, each in self.stages.items():
            stage = find_stage(name)
            result = stage.read(Result.model_validate(each | {"message": ""}))
            verdict = self.world_model if name == WORLD_STAGE else None
            lines = [] if verdict and verdict["stopped_early"] else [stage.summary(result)]
            parts.append("\n".join([f"== {name}", *lines, *(verdict_lines(verdict, each) if verdict else ())]))
            if isinstance(result, DryRun):
                plans += [plan for plan in result.plans if plan.gpu == result.gpu]
        if plans:
            low, high = (sum(plan.usd[end] for plan in plans if plan.usd) for end in (0, 1))
            parts.append(f"Together, on {' and '.join(plan.gpu for plan in plans)}: {low:.2f} to {high:.2f} USD.")
            parts.append("On Modal, train_scheduler takes each stage's default GPU unless it is given a --gpu.")
        elif self.status != "finished":
            limit = f", with a higher {flag(str(self.reason))}," if self.reason in ("max_usd", "hours") else ""
            parts.append(f"The pipeline is {self.status}. The same command{limit} continues it.")
        return ["\n\n".join(parts)]


def _under_its_limits(config: Config, data: Files) -> Config:
    """Returns the config with the limits that the pipeline was given last. It has no run of its own to store them."""
    path = f"limits/{config.run or config.derived_name()}.json"
    content = None if config.fresh else data.read_bytes(path)
    limits = limits_in_force(config.given(), parse_json(content, path, _LIMITS_VERSION)["limits"] if content else {})
    if limits and not config.dry_run:
        data.upload({path: json.dumps({"format_version": _LIMITS_VERSION, "limits": limits}).encode()})
    return config.model_copy(update=limits)


def run_pipeline(config: Config, workspace: Workspace) -> SchedulerResult:
    config = _under_its_limits(config, FolderFiles(workspace.data))
    pipeline = config.chain(
        lambda name: Ledger.read(workspace.runs / name),
        lambda name: is_sealed(workspace.runs / name / "model"),
        rehearsed=bool(config.gpu or config.budget),
        result_of=lambda name: RunFolder(workspace.runs / name).result(),
    )
    _require_exportable(pipeline, workspace)
    if config.dry_run:
        rehearsals = [(stage, flags | {"dry_run": True}) for stage, flags in pipeline.waiting]
        pipeline.waiting = [each for each in rehearsals if each[0] != "export"] or rehearsals
        pipeline.simulator = "neighbours"  # the world model does not exist yet
    return SchedulerResult.model_validate(run_chain(pipeline, workspace))


def launch_chain(
    config: Config, gpus: Mapping[str, str], data: Files, runs: Files, home: PurePosixPath
) -> SchedulerChain:
    """Does the laptop's part of a launch on Modal: every stage's checks, estimate and uploads."""
    config = _under_its_limits(config, data)
    config = config.model_copy(update={"max_usd": capped(config.budget or config.max_usd, "the pipeline")})
    with tempfile.TemporaryDirectory() as scratch:
        pipeline = config.chain(
            lambda name: Ledger.read(runs.download(name, [LEDGER_FILE], Path(scratch, name))),
            lambda name: MANIFEST in runs.names(f"{name}/model"),
            rehearsed=False,
            result_of=lambda name: RunFolder(runs.download(name, ["result.json"], Path(scratch, name))).result(),
        )
    _require_exportable(pipeline, None)
    for at, (stage, flags) in enumerate(pipeline.waiting):
        if stage == "export":
            pipeline.export_usd = publishing_usd(Prices.load(config.prices))
        else:
            asked = build_config(find_stage(stage).config, flags | pipeline.limits | {"budget": config.budget})
            pipeline.waiting[at] = stage, launch_flags(asked, gpus[stage], data, runs, home)
    return pipeline


class _SchedulerStage(Stage[Config, SchedulerResult]):
    def functions(self, config: Config) -> frozenset[str]:
        skipped = {"train_world_model": config.skip_world_model, "train_strategist": config.skip_strategist}
        training = [str(find_stage(name).requires.function) for name, skip in skipped.items() if not skip]
        return frozenset(
            {CONDUCTOR, *training, *([PREPARE] if training else []), *([] if config.skip_export else [EXPORT])}
        )

    def start(self, config: Config, job: Job, backend: Backend) -> str:
        names = ("train_world_model", "train_strategist")
        gpus = {name: backend.default_gpu(str(find_stage(name).requires.function)) for name in names}
        pipeline = launch_chain(config, gpus, backend.data, backend.runs, backend.home)
        if not pipeline.waiting:
            raise InputError(
                f"{pipeline.world_run} has lost to nearest neighbours, and the other stages are skipped. To train it "
                "further all the same, give --simulator world-model."
            )
        job = job.but(
            flags={"max_usd": pipeline.limits["max_usd"]}, later_flags=[flags for _, flags in pipeline.waiting]
        )
        return spawn_conductor(backend, with_chain(job, pipeline))


def _require_exportable(pipeline: SchedulerChain, workspace: Workspace | None) -> None:
    """Refuses now what the export would refuse after training. `workspace` is None for Modal, which has llama.cpp."""
    flags = dict(pipeline.waiting)
    if repo := flags.get("export", {}).get("publish"):
        require_publishable(repo, pipeline.run, flags["export"].get("replace", False), create=False)
    if workspace and (types := flags.get("export", {}).get("gguf")) and "train_strategist" in flags:
        config = build_config(find_stage("train_strategist").config, flags["train_strategist"])
        base = with_base(TrainingJob.of(config), workspace).base
        assert base
        try:
            require_convertible(base, types.split(","))
        except InputError as error:
            raise InputError(f"{error} In this pipeline, give --skip-gguf or another --gguf.") from error


STAGE = register(
    _SchedulerStage(name="train_scheduler", about=__doc__, config=Config, run=run_pipeline, result=SchedulerResult)
)
