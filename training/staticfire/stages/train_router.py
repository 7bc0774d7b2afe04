"""Train a router, which sends a query to its slug, on rows of both or on a folder of notes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

from staticfire.cloud.calls import Answer
from staticfire.cloud.workflows import TrainingStage, training_stage
from staticfire.config.console import counted
from staticfire.config.results import CAUSAL_METRICS
from staticfire.config.workspace import Workspace
from staticfire.exporting.exporting import publish_run
from staticfire.features.routing.config import RouterBuilder, RouterConfig, RouterData
from staticfire.features.routing.note_index import update_index
from staticfire.features.routing.notes import DEFAULT_WRITTEN_QUERIES, Notes, read_notes, with_written_queries
from staticfire.features.routing.results import HIT_AT_1, RouterKind, trained_router_lines
from staticfire.runs.folder import RunFolder
from staticfire.runs.hub_store import require_publishable
from staticfire.runs.results import RunResult
from staticfire.train.dry_run import DryRun


class Config(RouterConfig):
    pass


def _with_current_notes(config: RouterConfig, result: RunResult, workspace: Workspace) -> RunResult:
    """Brings a finished router up to date with the folder that the command names."""
    if not (config.documents and result.status == "finished"):
        return result
    run = RunFolder(workspace.runs / str(result.run))
    notes = read_notes(config.documents, config.encoding or _source(run).get("encoding"))
    with workspace.claim(f"runs/{run.name}"):
        changes = update_index(run.model, notes, _query_writer(run, workspace))
        workspace.commit()
    counts = [f"{how} {counted(len(slugs), 'note')}" for how, slugs in vars(changes).items() if slugs]
    message = f"Without training, it has {' and '.join(counts)}. The figures are from before." if counts else ""
    return result.but(message=message, notes=dataclasses.asdict(changes))


def _source(run: RunFolder) -> dict[str, str]:
    return record.source if (record := run.record()) else {}


def _query_writer(run: RunFolder, workspace: Workspace) -> Callable[[Notes], Notes]:
    if not (writer := _source(run).get("query_writer")):
        return dict
    count = int(_source(run).get("written_queries", DEFAULT_WRITTEN_QUERIES))
    return functools.partial(with_written_queries, writer=writer, count=count, workspace=workspace)


class _RouterStage(TrainingStage[Config]):
    def __call__(self, config: Config, workspace: Workspace) -> RunResult | DryRun:
        if config.dry_run or not config.documents:
            return super().__call__(config, workspace)
        if repo := config.publish:
            require_publishable(repo, config.run, config.replace)
        result = cast(RunResult, super().__call__(config.model_copy(update={"publish": None}), workspace))
        result = _with_current_notes(config, result, workspace)  # which comes before publishing
        is_due = repo and result.status == "finished"
        return result.but(**publish_run(str(result.run), str(repo), config.replace, workspace)) if is_due else result

    def on_cpu(self, config: Config, workspace: Workspace) -> Answer:
        answer = super().on_cpu(config, workspace)
        if not (answer.result and isinstance(result := self.read(answer.result), RunResult)):
            return answer
        return Answer(result=_with_current_notes(config, result, workspace))


STAGE = training_stage(
    Config,
    __doc__,
    [*CAUSAL_METRICS, HIT_AT_1],
    data=RouterData,
    task=RouterBuilder,
    sample_titles={"routes": "Held-out queries"},
    describe=trained_router_lines,
    model_kind=RouterKind(),
    kind=_RouterStage,
    packages=("onnx", "onnxruntime", "sentence_transformers", "sklearn"),
)
