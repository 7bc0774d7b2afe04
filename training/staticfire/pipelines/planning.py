"""This module checks every step against its files and against the models before it, and prices it.

That happens before any step runs. For Modal it happens on the laptop, and needs no torch.
"""

import math
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from staticfire.cloud.launch import is_remote_run, prepared_on_modal, remote_model, require_modal_device, require_model
from staticfire.cloud.uploads import MODEL_FLAGS
from staticfire.cloud.workflows import CpuStage, InferenceStage
from staticfire.config.errors import InputError
from staticfire.config.extras import require_installed
from staticfire.config.workspace import Workspace
from staticfire.costs.answering import AnsweringWork
from staticfire.costs.host import gpu_host
from staticfire.costs.meter import Limits
from staticfire.costs.preparing import Preparation
from staticfire.costs.prices import Prices, parse_gpus
from staticfire.data.flags import DEFAULT_VOCAB_SIZE
from staticfire.data.prepare import is_path, is_tokenized
from staticfire.data.preview import Preview, preview_data
from staticfire.evaluation.benchmarks import require_tasks
from staticfire.evaluation.kinds import ModelKind
from staticfire.evaluation.pricing import USUAL_PROMPT_TOKENS, answering_work, evaluation_work
from staticfire.exporting.gguf_file import llama_cpp
from staticfire.features.answering.questions import open_questions, read_questions
from staticfire.features.routing.rows import Routes
from staticfire.grading.corpus import PromptCorpus
from staticfire.models.base import Base, find_base, require_weights
from staticfire.models.decoding.flags import USUAL_ANSWER
from staticfire.models.saved import family_of
from staticfire.pipelines import estimates
from staticfire.pipelines.budgeting import Estimate, Step
from staticfire.pipelines.keys import step_keys
from staticfire.pipelines.pipeline import BudgetTooSmallError, Pipeline
from staticfire.pipelines.spec import GATE, PipelineSpec, Reference, StepSpec, inputs_of
from staticfire.runs.files import Files, FolderFiles
from staticfire.runs.hub_store import require_publishable
from staticfire.runs.promotions import require_free_name
from staticfire.train.budget import SURVEY_SECONDS
from staticfire.train.builders import TextData
from staticfire.train.config import RunConfig
from staticfire.train.dry_run import require_repos
from staticfire.train.identity import base_wanted, with_base
from staticfire.train.inference import ModelFlags
from staticfire.train.job import TrainingJob, WantedBase
from staticfire.train.trackers import require_trackers

_UNPRICED_GPU = "L4"
_ROW_FLAGS = ("data", "val_data", "mix", "prompts", "queries", "documents")


@dataclass(frozen=True)
class Volumes:
    """Modal's volumes, as the laptop sees them."""

    data: Files
    runs: Files
    home: str


@dataclass(frozen=True)
class Product:
    """What a step will make, as far as that is known before it runs."""

    is_model: bool | None = None
    """This is None for a script or a stage of the user's, which may write anything."""
    kind: ModelKind = field(default_factory=ModelKind)
    model: Base | None = None
    """This tells the model's size, and has no files."""

    @property
    def is_language_model(self) -> bool:
        return self.kind.writes_text and self.kind.examples != Routes.kind


@dataclass
class Planner:
    spec: PipelineSpec
    workspace: Workspace
    rented: bool
    """Whether to price the steps as Modal runs them."""
    prices: Prices
    volumes: Volumes | None = None
    products: dict[str, Product] = field(default_factory=dict)
    _previews: dict[str, Preview] = field(default_factory=dict)

    @property
    def runs(self) -> Files:
        return self.volumes.runs if self.volumes else FolderFiles(self.workspace.runs)

    @property
    def sees_all_files(self) -> bool:
        return not any(self._is_on_volume(value) for step in self.spec.steps for _, value in inputs_of(step.flags))

    def plan(self, budget: float | None, earlier: Pipeline | None, **facts: Any) -> Pipeline:
        """Returns the pipeline, checked and priced. Raises if `budget` cannot finish what `earlier` has left."""
        if self.spec.promote_as:
            with self.spec.steps[-1].blamed("as"):
                require_free_name(self.spec.promote_as, self.runs)
        keys = step_keys(self.spec, self.runs, f"{self.volumes.home}/" if self.volumes else None)
        facts |= {"name": self.spec.name, "promote_as": self.spec.promote_as, "budget_of_file": self.spec.budget}
        facts |= {"rented": self.rented, "salt": uuid.uuid4().hex if facts.get("fresh") else ""}
        facts["runs_folder"] = f"{self.volumes.home}/runs" if self.volumes else str(self.workspace.runs)

        def within(budget: float | None) -> Pipeline:
            steps = [self._step(step, keys[step.name], budget) for step in self.spec.steps]
            pipeline = Pipeline(steps=steps, budget=budget, **facts)
            pipeline.joined(earlier, self.runs, lambda path: bool(self.volumes) or Path(path).exists())
            return pipeline

        try:
            return within(budget)
        except BudgetTooSmallError as error:
            refusal = error
        while True:  # a larger budget may buy a larger model, which costs the later steps more
            try:
                within(refusal.needed)
                raise refusal
            except BudgetTooSmallError as error:
                if error.needed <= refusal.needed:
                    raise refusal from None
                refusal = BudgetTooSmallError(refusal.budget, refusal.spent, error.needed)

    def _step(self, step: StepSpec, key: str, budget: float | None) -> Step:
        self._require_suitable_references(step)
        with step.blamed(), tempfile.TemporaryDirectory(prefix="staticfire-") as scratch:
            config = step.config()
            if self.rented:
                require_modal_device(step.flags.get("device", "auto"))
            else:
                require_installed(step.stage_name, *step.stage.requires.packages)
            estimate = self._estimate(step, config, budget, Path(scratch))
            if (cap := step.flags.get("max_usd")) and budget and cap < estimate.least + estimate.spare:
                raise InputError(f"its own cap of {cap:g} USD does not cover starting it. Raise that, or drop it.")
        count = parse_gpus(estimate.gpu or "auto")[1]
        processes = {"processes": count} if self.rented and count > 1 and step.stage_name != "run_script" else {}
        return Step(name=step.name, stage=step.stage_name, flags=processes | step.flags, key=key, estimate=estimate)

    def _estimate(self, step: StepSpec, config: Any, budget: float | None, scratch: Path) -> Estimate:
        self.products[step.name] = Product()
        if isinstance(config, RunConfig):
            return self._training(step, config, budget, scratch)
        if step.stage_name == "sweep":
            return self._sweep(step, config, scratch)
        if step.stage.makes_run:
            priced = config.model_copy(update={"gpu": config.gpu or _UNPRICED_GPU})
            return estimates.script_estimate(priced.limits(self.rented), self.prices)
        model = self._used_model(step, config, scratch) if isinstance(config, ModelFlags) else None
        if isinstance(step.stage, InferenceStage):
            work = self._inference(step, config, model)
            return (
                estimates.inference_estimate(work, config.gpu, config.max_usd, self.prices)
                if self.rented
                else Estimate()
            )
        seconds, usd = self._cpu_work(step, config, model)
        return (
            estimates.cpu_estimate(seconds, usd, self.prices)
            if self.rented and isinstance(step.stage, CpuStage)
            else Estimate()
        )

    # Models.

    def _require_suitable_references(self, step: StepSpec) -> None:
        for flag, reference in step.references:
            product = self.products[reference.step]
            with step.blamed(flag):
                if problem := _mismatch(step, flag, reference, product):
                    raise InputError(f"@{reference.step} {problem}")

    def _model(self, wanted: WantedBase, scratch: Path) -> Base | None:
        """Returns a model's size, or None if that is unknown until an earlier step has run."""
        if reference := Reference.of(wanted.name):
            return None if reference.path else self.products[reference.step].model
        if self._is_on_volume(wanted.name):
            return None
        if self.volumes and is_remote_run(wanted.name, self.volumes.runs):
            return remote_model(wanted, self.volumes.runs, scratch / uuid.uuid4().hex)
        require_weights(found := find_base(wanted.name, self.workspace, wanted.pretrained))
        return found

    def _used_model(self, step: StepSpec, config: ModelFlags, scratch: Path) -> Base | None:
        if self.volumes and config.run and not Reference.of(step.flags["run"]):
            require_model(config.run, self.volumes.runs, config.checkpoint)
        if against := step.flags.get("against"):
            self._model(WantedBase(against), scratch)
        return self._model(WantedBase(step.flags.get("run") or step.flags["model"]), scratch)

    def _is_on_volume(self, value: str) -> bool:
        return bool(self.volumes and value.startswith(f"{self.volumes.home}/"))

    def _has_its_files(self, step: StepSpec) -> bool:
        """Returns whether the step's inputs, other than its models, can be read now."""
        values = [value for flag, value in inputs_of(step.flags) if flag not in ("run", *MODEL_FLAGS)]
        return not any(Reference.of(value) or self._is_on_volume(value) for value in values)

    # Each kind of stage.

    def _training(self, step: StepSpec, config: RunConfig, budget: float | None, scratch: Path) -> Estimate:
        require_trackers(config, installed=not self.rented)
        require_repos(config)
        kind = step.stage.model_kind or ModelKind()
        self.products[step.name] = Product(True, kind)
        job = TrainingJob.of(config)
        has_its_files = self._has_its_files(step)
        job = job.task.checked() if has_its_files else job
        wanted = {"base": base_wanted(job), "teacher": job.task.teacher_asked_for()}
        models = {role: self._model(each, scratch) for role, each in wanted.items() if each}
        if not (all(models.values()) and (has_its_files or isinstance(job.data, TextData))):
            return self._unpriced(config)
        # with_base knows what an architecture's tokenizer means, so it finds that again.
        job = job.but(**{role: model for role, model in models.items() if model and model.pretrained})
        job = with_base(job, self.workspace, only_to_price=True)
        if step.name not in self._previews:
            self._previews[step.name] = self._preview(job, has_its_files, scratch)
        estimate, job = estimates.training_estimate(job, self._previews[step.name], budget, self.workspace, self.rented)
        if config_of_model := job.task.trained_config():
            model = Base(f"@{step.name}", step.name, config_of_model | _modes_of(job), scratch / "none")
            self.products[step.name] = Product(True, kind, model)
        return estimate

    def _preview(self, job: TrainingJob, has_its_files: bool, scratch: Path) -> Preview:
        builder = job.data
        if not has_its_files:
            return builder.rough_preview(self.workspace)
        if self.volumes and isinstance(builder, TextData):
            needs = builder.needs(tokenizing=False)
            if prepared := prepared_on_modal(builder.asked, self.volumes.data, scratch, needs):
                return prepared
        return builder.preview(self.workspace, SURVEY_SECONDS)

    def _unpriced(self, config: RunConfig) -> Estimate:
        gpu = config.gpu if config.gpu and not config.gpu.startswith("auto") else _UNPRICED_GPU
        rate = self.prices.usd_per_second(gpu, host=gpu_host(parse_gpus(gpu)[1]))
        limits = Limits(config.hours, config.cap, gpu, rate, self.rented, save_seconds=30 if self.rented else 5)
        return estimates.script_estimate(limits, self.prices)

    def _sweep(self, step: StepSpec, config: Any, scratch: Path) -> Estimate:
        # In a container, `vary` has the trials that the laptop drew.
        first = {name: values[0] for name, values in config.vary.items()} if self.workspace.rented else config.draw()[0]
        trial = config.config_of(first)
        one = self._training(StepSpec(step.name, config.stage, trial.given()), trial, None, scratch)
        return self._unpriced(trial.model_copy(update={"gpu": one.gpu, "max_usd": config.whole().max_usd}))

    def _inference(self, step: StepSpec, config: Any, model: Base | None) -> AnsweringWork | None:
        has_its_files = self._has_its_files(step)
        self.products[step.name] = Product(False)
        if has_its_files:
            config.check_inputs()
        if step.stage_name == "evaluate":
            if config.tasks and has_its_files:
                require_tasks(config)
            if not model:
                return None
            rows = self._rows_to_score(config) if has_its_files else None
            return None if config.tasks and not config.limit else evaluation_work(config, model, rows)
        if not (step.stage_name == "generate" and model and has_its_files):
            return None
        prompts = 1
        if config.prompts:
            if not is_path(config.prompts):
                return None
            flags = config.data_flags()
            prompts = sum(1 for _ in read_questions(open_questions(flags), flags))
        return answering_work(
            model, prompts, USUAL_PROMPT_TOKENS, min(config.max_new_tokens or USUAL_ANSWER, USUAL_ANSWER)
        )

    def _rows_to_score(self, config: Any) -> int | None:
        """Reads the rows that --metric will mark, so that a mistake in them shows before any training."""
        if not (config.metric and config.data and is_path(config.data)):
            return None
        if is_tokenized(config.data):
            return None
        return len(PromptCorpus(config.metric, False).sizes(config.data_flags()).lengths)

    def _cpu_work(self, step: StepSpec, config: Any, model: Base | None) -> tuple[float, float | None]:
        """Returns the seconds of a stage without a GPU, which are infinite if unknown, and its price if it has one."""
        if step.stage_name == "export":
            reference = Reference.of(step.flags.get("run", ""))
            self.products[step.name] = self.products[reference.step] if reference else Product(True, model=model)
            types = config.gguf.split(",") if config.gguf else []
            if types and not self.rented:
                require_installed("gguf", "gguf")
            if "Q4_K_M" in types and not self.rented:
                llama_cpp("llama-quantize")
            if types and model and model.config.get("ar_fraction") == 0:
                raise InputError("the model has no causal mode, which GGUF needs. Drop gguf.")
            if config.publish:
                require_publishable(config.publish, None, config.replace, create=False, public=config.public)
            if model:
                return estimates.export_seconds(family_of(model).parameters(model), 1 + len(types)), None
        elif step.stage_name == "prepare_data":
            self.products[step.name] = Product(False)
            if self._has_its_files(step):
                data = preview_data(config.only_data(), self.workspace, DEFAULT_VOCAB_SIZE, SURVEY_SECONDS, None)
                if tokens := min(filter(None, [data.train_tokens, config.tokens]), default=None):
                    work = Preparation.of(tokens, data.vocab_size, False, data.files, config.workers, self.prices)
                    return work.seconds, work.usd
        return math.inf, None


def _modes_of(job: TrainingJob) -> dict[str, float]:
    return {name: value for name, value in job.config.recipe().items() if name == "ar_fraction"}


def _mismatch(step: StepSpec, flag: str, reference: Reference, product: Product) -> str | None:
    """Returns why the step cannot take this product for this flag, if it cannot."""
    if product.is_model is None or reference.path:
        return None
    stage = step.stage_name
    if flag not in ("run", *MODEL_FLAGS):
        reads_rows = flag in _ROW_FLAGS and stage not in ("run_script", "train_custom") and step.stage.runs_on_modal
        return f"is a model, and {stage} needs rows or text here." if product.is_model and reads_rows else None
    if not product.is_model:
        return "makes a file, and no model."
    is_router = product.kind.examples == Routes.kind
    if stage == "route":
        return None if is_router else "is no router. train_router makes one."
    if stage == "train_router" or flag == "world_model" or not step.stage.runs_on_modal:
        return None
    if stage in ("evaluate", "export") and product.kind.is_evaluated:
        wants_text = step.flags.keys() & {"metric", "tasks"} or (step.name == GATE and not is_router)
        return "writes no answers to score." if wants_text and not product.is_language_model else None
    return None if product.is_language_model else f"is no language model, so {stage} cannot take it."
