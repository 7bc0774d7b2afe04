"""Measure a model on its held-out split, on other data, or on standard benchmarks."""

import gc
from pathlib import Path

from staticfire.cloud.billing import use_live_rates
from staticfire.cloud.calls import Backend
from staticfire.cloud.launch import DEFAULT_INFERENCE_GPU
from staticfire.cloud.stage import model_kind, read_evaluation, register
from staticfire.cloud.workflows import InferenceStage
from staticfire.config.errors import InputError
from staticfire.config.flags import flag
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace, files_in
from staticfire.costs.answering import answering_plans
from staticfire.costs.prices import Prices
from staticfire.evaluation.accuracy import AccuracyKind
from staticfire.evaluation.benchmarks import TasksKind, require_tasks
from staticfire.evaluation.kinds import Evaluation, EvaluationFlags, ModelKind, only_tokens
from staticfire.evaluation.pricing import FEW_ROWS, EvaluationDryRun, evaluation_work
from staticfire.features.routing.encoder_files import files_in_encoder
from staticfire.features.routing.folder import RouterEvaluationFlags
from staticfire.models.saved import SavedModel, runs_on_this_cpu
from staticfire.runs.results import store_evaluation


class Config(RouterEvaluationFlags, EvaluationFlags):
    def files_of(self, name: str, path: Path) -> list[Path] | None:
        if name == "task_folder":
            return files_in(path, hidden=False)
        return files_in_encoder(path) if name == "encoder" else None


def _kind_of(found: SavedModel, config: Config) -> ModelKind:
    """Returns what evaluates the model under these flags, and refuses flags that are meant for another kind."""
    kind = model_kind(found.about)
    name = config.run or config.model
    if config.live_seconds and not kind.has_live_trial:
        raise InputError(f"{name} is no strategist, so it has no live trial. Drop --live-seconds.")
    if not found.routes and (given := [each for each in ("off_topic", "encoder") if getattr(config, each)]):
        raise InputError(f"{name} is no router. Drop {flag(given[0])}.")
    if config.tasks and (found.routes or not kind.writes_text):
        raise InputError(f"{name} writes no text, so it cannot take --tasks.")
    if config.against and not (config.metric or kind.writes_text):
        raise InputError(f"--against compares answers or held-out loss, and {name} has neither. Give --metric.")
    return TasksKind() if config.tasks else AccuracyKind() if config.metric else kind


def _separate_rival(config: Config, kind: ModelKind, found: SavedModel, workspace: Workspace) -> SavedModel | None:
    """Checks the rival, and returns it if it has to be measured by itself."""
    if not (rival := config.rival(workspace)):
        return None
    if rival.routes and not found.routes:
        raise InputError(f"--against {config.against} is a router, which writes no answers.")
    if not kind.comparable_with_base and rival.about.get("examples") != found.about.get("examples"):
        raise InputError(f"--against {config.against} is another kind of model, so the two share no figure.")
    if kind.measures_rival or config.response_only is not None:
        return None
    if not (config.data or config.tasks or found.routes) and rival.vocabulary.sha256() != found.vocabulary.sha256():
        raise only_tokens(config)
    return rival


def prepare_data(config: Config, workspace: Workspace) -> Json:
    kind = _kind_of(found := config.finished(workspace), config)
    if not _separate_rival(config, kind, found, workspace):
        return kind.prepare(config, found, workspace)
    kind.prepare(config.model_copy(update={"against": None}), found, workspace)
    return config.flags_for(found)  # each model finds its own tokens by the data's flags


def _measure(config: Config, workspace: Workspace) -> Evaluation:
    kind = _kind_of(found := config.finished(workspace), config)
    rival = _separate_rival(config, kind, found, workspace)
    result = kind.measure(config, found, workspace)
    if rival:
        gc.collect()  # the first model may still hold the device's memory
        result = result.but(against_value=kind.rival_value(config, rival, workspace))
    named = config.model_dump(include={"checkpoint", "against"}, exclude_none=True)
    return result.but(run=config.run, examples=model_kind(found.about).examples, **named)


def evaluate(config: Config, workspace: Workspace) -> Evaluation | EvaluationDryRun:
    config = config.pinned(workspace)
    if config.dry_run:
        return _try_and_price(config, workspace)
    result = _measure(config, workspace)
    if run := config.run_folder(workspace):
        gc.collect()  # a model that is still alive keeps its files open, and a volume could not commit
        store_evaluation(run, result.as_json(), workspace)
    return result


def _try_and_price(config: Config, workspace: Workspace) -> EvaluationDryRun:
    use_live_rates()
    found = config.finished(workspace)
    rows = None
    if all(runs_on_this_cpu(each.finished(workspace).base) for each in config.models()):
        few = FEW_ROWS | {"device": "cpu", "live_seconds": None} | ({"limit": 2} if config.tasks else {})
        rows = _measure(config.model_copy(update=few), workspace).as_json().get("rows_in_all")
        proved = "Proved on this CPU: read the data, loaded the model, and scored a few rows."
    else:
        prepare_data(config, workspace)
        proved = "Read and checked the data. The model is too large to be tried on this CPU."
    prices = Prices.load()
    gpu = config.gpu or DEFAULT_INFERENCE_GPU
    plans = answering_plans(evaluation_work(config, found.base, rows), prices, gpu)
    return EvaluationDryRun(dry_run=True, proved=proved, gpu=gpu, plans=plans, prices_date=prices.date, usd=0)


class _EvaluateStage(InferenceStage[Evaluation | EvaluationDryRun]):
    def read(self, result: Result) -> Result:
        if result.dry_run:
            return EvaluationDryRun.model_validate(result.as_json())
        return result if result.error else read_evaluation(result.as_json())

    def launch_flags(self, config: Config, backend: Backend) -> Json:
        if config.tasks:
            require_tasks(config)
        return super().launch_flags(config, backend)


STAGE = register(
    _EvaluateStage(name="evaluate", about=__doc__, config=Config, run=evaluate, result=Evaluation, prepare=prepare_data)
)
