"""A recurring job trains beside its run, compares the two models, and takes the run's name only if it is as good."""

from typing import Self

from staticfire.cloud.launch import DEFAULT_INFERENCE_GPU, DEFAULT_INFERENCE_USD
from staticfire.cloud.stage import find_stage, read_evaluation
from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.evaluation.kinds import ModelKind, Score
from staticfire.pipelines.gate import figures
from staticfire.runs.chain import Chain
from staticfire.runs.folder import RunFolder
from staticfire.runs.promotions import require_changeable


class Retraining(Chain):
    stage: str
    flags: Json
    """The job's flags. Their `run` is the current model."""
    candidate: str
    """The name under which the new model trains."""
    scoring: Json
    """evaluate's flags for the comparison. Without `data` in them, it uses the current run's held-out rows."""
    rented: bool
    results: dict[str, Json] = {}
    score: Score | None = None
    """The new model's figure, with the current one's as its rival's."""
    replaced: bool | None = None

    def next_stage(self) -> tuple[str, Json] | None:
        if any(result["status"] != "finished" for result in self.results.values()):
            return None
        publishing = {name: self.flags[name] for name in ("publish", "replace") if name in self.flags}
        if self.stage not in self.results:
            return self.stage, {key: self.flags[key] for key in self.flags.keys() - publishing} | {
                "run": self.candidate
            }
        if self.replaced is None:
            limits = {"gpu": DEFAULT_INFERENCE_GPU, "max_usd": DEFAULT_INFERENCE_USD} if self.rented else {}
            limits |= {"device": "cpu"} if self.flags.get("device") == "cpu" else {}
            return "evaluate", limits | self.scoring | {"run": self.flags["run"], "against": self.candidate}
        if self.replaced and "publish" in publishing and "export" not in self.results:
            return "export", publishing | {"run": self.flags["run"]}
        return None

    def after(self, result: Json) -> Self:
        following = self.next_stage()
        assert following
        return self.model_copy(update={"results": self.results | {following[0]: result}})

    def prepared(self, workspace: Workspace) -> Self:
        if self.replaced is not None or self.stage not in self.results or not self.next_stage():
            return self
        if not (workspace.runs / self.candidate).exists():  # a conductor that is run again has renamed it already
            return self.model_copy(update={"replaced": True})
        if not (score := self._score(workspace)):
            return self
        if replaced := (score.lead or 0) >= 0:
            try:
                self._take_the_name(workspace)
            except InputError as error:
                return self.model_copy(update={"results": self.results | {"rename": error.as_result()}})
        return self.model_copy(update={"score": score, "replaced": replaced})

    def _score(self, workspace: Workspace) -> Score | None:
        """Returns the comparison, or None while it has yet to be measured."""
        if evaluation := self.results.get("evaluate"):
            score = read_evaluation(evaluation).score()
            assert score
            return score.but(value=score.rival_value, rival_value=score.value, rival=self.flags["run"])
        kind = find_stage(self.stage).model_kind or ModelKind()
        if self.scoring.keys() & {"data", "tasks"} or (kind.writes_text and kind.has_held_out_answers):
            return None
        # evaluate has no comparison for this kind of model, so each run's own held-out figure decides.
        current = RunFolder(workspace.runs / self.flags["run"])
        metric = (record := RunFolder(workspace.runs / self.candidate).record()) and record.main_metric
        assert metric
        value, rival = (result["metrics"][metric.name] for result in (self.results[self.stage], current.result() or {}))
        return Score(metric=metric.name, value=value, higher_is_better=metric.higher_is_better, rival_value=rival)

    def _take_the_name(self, workspace: Workspace) -> None:
        current = RunFolder(workspace.runs / self.flags["run"])
        with workspace.claim(f"runs/{current.name}"):
            require_changeable(current.name, workspace.runs)
            if current.path.exists():
                say(f"Set the earlier run aside as {current.set_aside()}.")
            (workspace.runs / self.candidate).rename(current.path)
            current.write_result((current.result() or {}) | {"run": current.name, "model": str(current.model)})
            workspace.commit()

    def result(self) -> Json:
        name, last = list(self.results.items())[-1]
        trained = self.results[self.stage]
        if last["status"] != "finished":
            cause = last.get("error") or last.get("message", "")
            stays = "" if self.replaced else f" Run {self.flags['run']} stays as it is."
            return last | {"error" if "error" in last else "message": f"{name}: {cause}{stays}"}
        compared = figures(self.score, "the earlier model") if self.score else ""
        if self.replaced:
            return trained | {"run": self.flags["run"], "promoted": True, "message": f"The new model is in. {compared}"}
        message = f"Run {self.flags['run']} stays, because the new model, {self.candidate}, is worse. {compared}"
        return trained | {"promoted": False, "message": message}
