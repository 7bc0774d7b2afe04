"""Measure a model on its held-out split, or on other data."""

import gc
from pathlib import Path

from staticfire.cloud.stage import model_kind, read_evaluation, register
from staticfire.cloud.workflows import InferenceStage
from staticfire.config.errors import InputError
from staticfire.config.flags import flag
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.evaluation.accuracy import AccuracyKind
from staticfire.evaluation.kinds import Evaluation, EvaluationFlags, LanguageEvaluation, ModelKind
from staticfire.features.routing.encoder_files import files_in_encoder
from staticfire.features.routing.folder import RouterEvaluationFlags
from staticfire.models.saved import SavedModel
from staticfire.runs.results import store_evaluation


class Config(RouterEvaluationFlags, EvaluationFlags):
    def files_of(self, name: str, path: Path) -> list[Path] | None:
        return files_in_encoder(path) if name == "encoder" else None


def _kind_of(found: SavedModel, config: Config) -> ModelKind:
    """Returns the model's kind, and refuses flags that are meant for another kind."""
    kind = model_kind(found.about)
    name = config.run or config.model
    if config.live_seconds and not kind.has_live_trial:
        raise InputError(f"{name} is no strategist, so it has no live trial. Drop --live-seconds.")
    if not found.routes and (given := [each for each in ("off_topic", "encoder") if getattr(config, each)]):
        raise InputError(f"{name} is no router. Drop {flag(given[0])}.")
    if config.against and not (config.metric or kind.evaluation is LanguageEvaluation):
        raise InputError(f"--against compares answers or held-out loss, and {name} has neither. Give --metric.")
    return kind


def prepare_data(config: Config, workspace: Workspace) -> Json:
    kind = _kind_of(found := config.finished(workspace), config)
    return (AccuracyKind() if config.metric else kind).prepare(config, found, workspace)


def evaluate(config: Config, workspace: Workspace) -> Evaluation:
    config = config.pinned(workspace)
    kind = _kind_of(found := config.finished(workspace), config)
    result = (AccuracyKind() if config.metric else kind).measure(config, found, workspace)
    result = result.but(
        run=config.run,
        examples=kind.examples,
        **config.model_dump(include={"checkpoint", "against"}, exclude_none=True),
    )
    if run := config.run_folder(workspace):
        gc.collect()  # a model that is still alive keeps its files open, and a volume could not commit
        store_evaluation(run, result.as_json(), workspace)
    return result


class _EvaluateStage(InferenceStage[Evaluation]):
    def read(self, result: Result) -> Result:
        return result if result.error else read_evaluation(result.as_json())


STAGE = register(
    _EvaluateStage(name="evaluate", about=__doc__, config=Config, run=evaluate, result=Evaluation, prepare=prepare_data)
)
