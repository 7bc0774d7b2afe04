"""Measure a model on its held-out split, or on other data."""

import gc

from training.errors import InputError
from training.evaluation.accuracy import AccuracyKind
from training.evaluation.kinds import Evaluation, EvaluationFlags
from training.jobs.workflows import InferenceStage
from training.results import Result
from training.routing.flags import RouterEvaluationFlags
from training.runs.results import store_evaluation
from training.stage import model_kind, read_evaluation, register
from training.storage import Json
from training.workspace import Workspace


class Config(RouterEvaluationFlags, EvaluationFlags):
    pass


def prepare_data(config: Config, workspace: Workspace) -> Json:
    found = config.finished(workspace)
    return (AccuracyKind() if config.metric else model_kind(found.about)).prepare(config, found, workspace)


def evaluate(config: Config, workspace: Workspace) -> Evaluation:
    config = config.pinned(workspace)
    kind = model_kind((found := config.finished(workspace)).about)
    if config.live_seconds and not kind.has_live_trial:
        raise InputError(
            f"{config.run or config.model} is no strategist, so it has no live trial. Drop --live-seconds."
        )
    result = (AccuracyKind() if config.metric else kind).measure(config, found, workspace)
    result = result.but(
        run=config.run, examples=kind.examples, **config.model_dump(include={"checkpoint"}, exclude_none=True)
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
