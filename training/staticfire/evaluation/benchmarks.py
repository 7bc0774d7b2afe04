"""`evaluate --tasks` runs lm-evaluation-harness, and keeps its figures with the run. Importing this needs no torch."""

import contextlib
import gc
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from staticfire.config.console import Table, counted
from staticfire.config.errors import InputError, RunError
from staticfire.config.extras import require_installed
from staticfire.config.flags import did_you_mean
from staticfire.config.results import Record
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.evaluation.kinds import Evaluation, EvaluationFlags, ModelKind, Score
from staticfire.models.saved import SavedModel

_MEAN = "mean"


class TaskFigure(Record):
    task: str
    metric: str
    value: float
    standard_error: float | None
    higher_is_better: bool


class TasksEvaluation(Evaluation):
    """`metrics` has TASK/METRIC for each figure, and the `mean` of the first figure of each task that was named."""

    figures: list[TaskFigure]
    rows: int
    rows_in_all: int
    higher_is_better: bool
    """This is about the mean. It leaves out tasks where lower is better, unless all are such."""

    def score(self) -> Score:
        return self._scored(_MEAN, self.higher_is_better)

    def tables(self) -> list[Table]:
        def shown(figure: TaskFigure) -> str:
            return f"{figure.value:.4f}" + ("" if figure.standard_error is None else f" ± {figure.standard_error:.4f}")

        return [(["Task", "Metric", "Value"], [[each.task, each.metric, shown(each)] for each in self.figures])]

    def notes(self) -> list[str]:
        part = f", of {self.rows_in_all:,}" if self.rows < self.rows_in_all else ""
        return [f"{counted(self.rows, 'row')}{part}, scored by lm-evaluation-harness, with standard errors."]


class TasksKind(ModelKind):
    """Evaluates any language model on the harness's tasks."""

    evaluation = TasksEvaluation
    measures_rival = False

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        with _task_manager(config) as manager:
            _load(config, manager)
        return config.flags_for(found)

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        if config.chat and not found.vocabulary.chat:
            raise InputError(f"{found.base.label} has no chat template. Drop --chat.")
        with _task_manager(config) as manager, config.computing() as placement:
            import lm_eval

            from staticfire.evaluation.harness import StaticfireLM

            _load(config, manager)
            gc.collect()  # the other model may still hold the device's memory
            measured = lm_eval.simple_evaluate(
                StaticfireLM(found.load(placement, workspace), str(placement.device), config.micro_batch or "auto"),
                tasks=[*_names(config)],
                num_fewshot=config.shots,
                limit=config.limit,
                task_manager=manager,
                apply_chat_template=config.chat,
                gen_kwargs={"max_gen_toks": config.max_new_tokens} if config.max_new_tokens else None,
                log_samples=False,
            )
        return _evaluation_of(config, measured)


def _names(config: EvaluationFlags) -> list[str]:
    return list(dict.fromkeys(filter(None, (name.strip() for name in str(config.tasks).split(",")))))


@contextlib.contextmanager
def _task_manager(config: EvaluationFlags) -> Iterator[Any]:
    """Yields the index of all tasks. Meanwhile the current folder is that of the user's own, for the paths in them."""
    require_installed("--tasks", "lm_eval")
    from lm_eval.tasks import TaskManager

    config.check_inputs()
    folder = Path(config.task_folder).expanduser().absolute() if config.task_folder else None
    manager = TaskManager(include_path=folder, include_defaults=False) if folder else None
    if not (manager and set(_names(config)) <= set(manager.all_tasks)):  # indexing the harness's own takes seconds
        manager = TaskManager(include_path=folder)
    for name in _names(config) or [""]:
        if name not in manager.all_tasks:
            hint = did_you_mean(name, manager.all_tasks) or " `staticfire harness ls tasks` lists them."
            raise InputError(f"--tasks: there is no task {name!r}.{hint}")
    with contextlib.chdir(folder) if folder else contextlib.nullcontext():
        yield manager


def require_tasks(config: EvaluationFlags) -> None:
    """Refuses an unknown task, and downloads nothing."""
    with _task_manager(config):
        pass


def _load(config: EvaluationFlags, manager: Any) -> None:
    for name in _names(config):
        try:
            tasks = manager.load(name)["tasks"]
        except Exception as error:  # the harness and the libraries beneath it raise nothing narrower
            raise InputError(f"The task {name} does not load: {error!r:.600}") from error
        if any(getattr(task, "UNSAFE_CODE", False) for task in tasks.values()):
            raise InputError(f"The task {name} runs code that the model writes. Use `staticfire harness` for that.")


def _evaluation_of(config: EvaluationFlags, measured: Json) -> TasksEvaluation:
    figures = []
    for task, values in measured["results"].items():
        for key, value in values.items():
            metric, comma, kept = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            error = values.get(f"{metric}_stderr,{kept}")
            figure = TaskFigure(
                task=task,
                metric=metric if kept == "none" else f"{metric} ({kept})",
                value=value,
                standard_error=error if isinstance(error, float) else None,
                higher_is_better=measured["higher_is_better"].get(task, {}).get(metric) is not False,
            )
            figures.append(figure)
    if not figures:
        raise RunError(f"The harness gave no figure for {config.tasks}.")
    firsts = list({figure.task: figure for figure in reversed(figures)}.values())
    named = [figure for figure in firsts if figure.task in _names(config)] or firsts
    averaged = [figure for figure in named if figure.higher_is_better] or named
    metrics = {f"{figure.task}/{figure.metric}": figure.value for figure in figures}
    counts = measured["n-samples"].values()
    return TasksEvaluation(
        data=",".join(_names(config)),
        metrics={**metrics, _MEAN: statistics.fmean(figure.value for figure in averaged)},
        figures=figures,
        rows=sum(each["effective"] for each in counts),
        rows_in_all=sum(each["original"] for each in counts),
        higher_is_better=averaged[0].higher_is_better,
    )
