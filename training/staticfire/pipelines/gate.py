"""This module decides whether a new model may replace the current one."""

from staticfire.cloud.stage import find_stage
from staticfire.config.results import Record
from staticfire.config.workspace import Workspace
from staticfire.evaluation.kinds import Score
from staticfire.runs.files import FolderFiles
from staticfire.runs.folder import RunFolder
from staticfire.runs.promotions import PROMOTIONS_CLAIM, promote, promoted_model


class Verdict(Record):
    name: str
    """The promoted name."""
    run: str
    promoted: bool
    message: str
    score: Score | None = None
    """The new model's figure, with that of the current model or of the base."""
    current: str | None = None
    """What the name stood for before."""
    usd: float = 0


def figures(score: Score, rival: str) -> str:
    better = "" if score.higher_is_better else " Lower is better."
    return f"Its {score.metric} is {score.value:.4g}, against {score.rival_value:.4g} for {rival}.{better}"


def base_to_beat(run: str, workspace: Workspace) -> str | None:
    """Returns the folder of the model that the run began with, if that can be scored like the run's own."""
    record = RunFolder(workspace.runs / run).record()
    assert record
    kind = find_stage(record.stage).model_kind
    is_comparable = record.base and record.base["pretrained"] and (not kind or kind.comparable_with_base)
    return str(workspace.data / record.base["name"]) if record.base and is_comparable else None


def decide(run: str, name: str, scored_against: str | None, score: Score, workspace: Workspace) -> Verdict:
    """Promotes the run if it is as good as `scored_against`, the current model. The first has to beat its base."""
    with workspace.claim(PROMOTIONS_CLAIM, wait=True):
        now = found.model if (found := promoted_model(name, workspace.runs)) else None
        passes, why = _judged(score, scored_against)
        if now not in (scored_against, run):
            passes, why = False, f"{name} was changed while the two were scored."
        if passes:
            promote(run, None, name, why, FolderFiles(workspace.runs))
            workspace.commit()
    outcome = (
        f"{name} stands for {run} now." if passes else f"{run} is not promoted{f', and {name} stays' if now else ''}."
    )
    return Verdict(name=name, run=run, promoted=passes, message=f"{outcome} {why}", score=score, current=scored_against)


def _judged(score: Score, current: str | None) -> tuple[bool, str]:
    if score.lead is None:
        return not current, f"Its {score.metric} is {score.value:.4g}, and there is no model to compare it with."
    if current:
        return score.lead >= 0, figures(score, current)
    rival = "its base" if "/" in str(score.rival) else str(score.rival)
    return score.lead > 0, figures(score, rival) + ("" if score.lead > 0 else " The first model has to be better.")
