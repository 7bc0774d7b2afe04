"""A pipeline's dry run: every step runs in small form on this CPU, on what the steps before it have made."""

import json
import tempfile
from pathlib import Path

from staticfire.cloud.uploads import MODEL_FLAGS
from staticfire.config.console import hushed, say
from staticfire.config.errors import RunError
from staticfire.config.flags import build_config
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.prices import Prices
from staticfire.data.prepare import is_prepared_name
from staticfire.evaluation.pricing import FEW_ROWS
from staticfire.features.scripts.trial import try_and_price
from staticfire.models.base import base_folder, find_base, run_named
from staticfire.models.miniature import miniature
from staticfire.models.saved import runs_on_this_cpu
from staticfire.pipelines.budgeting import Step, allowance, needed_usd, rounded_up
from staticfire.pipelines.gate import base_to_beat
from staticfire.pipelines.outputs import with_outputs
from staticfire.pipelines.pipeline import Pipeline
from staticfire.pipelines.results import PipelineDryRun, StepResult
from staticfire.pipelines.spec import GATE, PipelineSpec, Reference, StepSpec, inputs_of, map_inputs
from staticfire.train.dry_run import rehearse_run

_PROMPTS = 48
_TOKENS = 200_000
_NOT_IN_A_REHEARSAL = ("publish", "public", "hf_repo", "wandb", "out", "max_usd", "processes", "live_seconds")


class _Unproven(Exception):
    """The step cannot be tried in small form. The message says why."""


def prove(spec: PipelineSpec, plan: Pipeline, home: Workspace, prices: Prices, command: str) -> PipelineDryRun:
    shown = []
    with tempfile.TemporaryDirectory(prefix="staticfire-") as folder:
        rehearsal = Workspace(folder)
        finished: dict[str, tuple[str, Json]] = {}
        for step, (planned, allowed) in zip(spec.steps, _with_allowances(plan), strict=True):
            say(f"== {step.name}: {step.stage_name}, in small form")
            try:
                with step.blamed():
                    flags = _flags_in(rehearsal, step, finished, home)
                    result, note = _prove_step(step, flags, planned, allowed, rehearsal)
                finished[step.name] = step.stage_name, result
                shown.append(_priced(planned, allowed, "proved", note))
            except _Unproven as why:
                shown.append(_priced(planned, allowed, "checked", f"Not run: {why}."))
            except RunError as error:
                raise RunError(f"Step {step.name}: {error}") from error
    low = sum(step.estimate_usd[0] if step.estimate_usd else step.usd for step in shown)
    high = sum(step.usd for step in shown)
    return PipelineDryRun(
        dry_run=True,
        run=spec.name,
        usd=round(high, 6),
        estimate_usd=(low, high),
        budget=plan.budget,
        needed_usd=rounded_up(needed_usd(plan.steps, rented=True)),
        promoted=False,
        steps=shown,
        prices_date=prices.date,
        command=command,
    )


def _with_allowances(plan: Pipeline) -> list[tuple[Step, float]]:
    """Returns each step with what it would be allowed, if the steps before it spent the most that is expected."""
    found = []
    left = plan.budget or 0
    for at, step in enumerate(plan.steps):
        allowed = plan.budget and allowance(plan.steps[at:], left, plan.budget, rented=True)
        found.append((step, allowed := max((allowed or 0) - step.estimate.spare, step.estimate.need)))
        left -= min(allowed, step.estimate.usd[1] if step.estimate.usd else step.estimate.need)
    return found


def _priced(step: Step, allowed: float, status: str, note: str) -> StepResult:
    estimate = step.estimate
    facts: Json = {"name": step.name, "stage": step.stage, "run": None, "status": status, "gpu": estimate.gpu}
    if not (estimate.usd and estimate.hours):
        return StepResult(**facts, usd=round(estimate.need, 6), note=note)
    low, high = (min(usd, allowed) for usd in estimate.usd)
    hours = [each * min(allowed / usd, 1) for each, usd in zip(estimate.hours, estimate.usd, strict=True)]
    return StepResult(**facts, usd=round(high, 6), estimate_usd=(low, high), hours=(hours[0], hours[1]), note=note)


def _flags_in(rehearsal: Workspace, step: StepSpec, finished: dict[str, tuple[str, Json]], home: Workspace) -> Json:
    """Returns the step's flags for the rehearsal's workspace, in which no run or data of the real one has a name."""

    def outside(flag: str, value: str) -> str:
        if flag in ("run", *MODEL_FLAGS) and not Reference.of(value) and run_named(value, home):
            return str(base_folder(value, home))
        return str(home.data / value) if is_prepared_name(value) else value

    if missing := [reference.step for _, reference in step.references if reference.step not in finished]:
        raise _Unproven(f"it needs @{missing[0]}")
    flags = with_outputs(map_inputs(step.flags, outside), finished, rehearsal.runs)
    for _, value in inputs_of(flags):
        if Path(value).is_relative_to(rehearsal.home) and not Path(value).exists():
            raise _Unproven(f"an earlier step has not written {Path(value).name} in small form")
    if "run" in step.flags and "model" in flags:
        flags.pop("checkpoint", None)
    return flags


def _prove_step(step: StepSpec, flags: Json, planned: Step, allowed: float, rehearsal: Workspace) -> tuple[Json, str]:
    """Runs the step in small form. Returns as much of its result as later steps need, and a note."""
    stage = step.stage
    own = rehearsal.home / "outputs" / step.name
    if stage.makes_run or "device" in stage.config.model_fields:
        flags["device"] = "cpu"
    if stage.name == "run_script":
        tried = try_and_price(build_config(stage.config, flags), rehearsal, keep_in=own)
        return {"files": str(own)}, f"The script {tried.trial}."
    if not (stage.trains or stage.name in ("sweep", "generate", "evaluate", "export", "route", "prepare_data")):
        if "dry_run" in stage.config.model_fields:
            stage(build_config(stage.config, flags | {"dry_run": True}), rehearsal)
        raise _Unproven(f"{stage.name} has no small form")
    flags = {name: value for name, value in flags.items() if name not in _NOT_IN_A_REHEARSAL}
    if stage.makes_run:
        flags |= {"gpu": planned.estimate.gpu} | ({"budget": allowed} if planned.estimate.flexible else {})
        config = build_config(stage.config, flags)
        shrunk = rehearse_run(config if stage.trains else config.config_of(config.draw()[0]), rehearsal, step.name)
        return {"run": step.name, "best": step.name}, f"Shrunk for that: {', '.join(shrunk)}." if shrunk else ""
    flags = _with_small_models(flags, rehearsal, own)
    if stage.name == "evaluate" and "model" in flags and not flags.keys() & {"data", "tasks"}:
        raise _Unproven("it reads the held-out split of a run outside the pipeline")
    if step.name == GATE and "metric" not in flags:
        flags["against"] = base_to_beat(flags["run"], rehearsal)
    small: dict[str, Json] = {
        "evaluate": FEW_ROWS | ({"limit": 2} if "tasks" in flags else {}),
        "generate": {"max_new_tokens": 8} | ({"limit": _PROMPTS, "out": f"{own}.jsonl"} if "prompts" in flags else {}),
        "export": {"out": str(own)},
        "prepare_data": {"tokens": _TOKENS},
    }
    with hushed():
        result = stage(build_config(stage.config, flags | small.get(stage.name, {})), rehearsal).as_json()
    if stage.name == "generate" and "out" in result:
        _mark_as_whole(Path(result["out"]))
    return result, ""


def _with_small_models(flags: Json, rehearsal: Workspace, folder: Path) -> Json:
    """Replaces a model that this CPU cannot hold by a small one of its architecture."""
    for flag in flags.keys() & {"model", "against"}:
        if not runs_on_this_cpu(model := find_base(flags[flag], rehearsal)):
            flags = flags | {flag: str(miniature(model, folder.with_suffix(f".{flag}"), model.vocabulary).folder)}
    return flags


def _mark_as_whole(path: Path) -> None:
    """Training leaves out answers that were cut off or are empty, as those of a rehearsal are."""
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    whole = (row | {"completion": (row["completion"] or "").strip() or "a", "finish_reason": "stop"} for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in whole), encoding="utf-8")
