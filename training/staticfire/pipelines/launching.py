"""The laptop's part of a pipeline on Modal: it plans and uploads, and at the end it fetches the steps' `out`."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path, PurePosixPath

from staticfire.cloud.calls import Backend
from staticfire.cloud.uploads import upload_text
from staticfire.config.console import hushed
from staticfire.config.errors import InputError, RunError
from staticfire.config.workspace import Workspace
from staticfire.exporting.exporting import put_in_place, require_replaceable
from staticfire.features.answering.output import deliver, require_writable
from staticfire.pipelines.planning import Volumes
from staticfire.pipelines.results import PipelineResult
from staticfire.pipelines.spec import PipelineSpec, StepSpec
from staticfire.runs.files import fetch_sealed

PIPELINE_VARIABLE = "STATICFIRE_PIPELINE"


def scheduled_pipeline() -> PipelineSpec | None:
    """Returns the pipeline that `modal deploy` is to schedule: the one that the variable names, or ./pipeline.toml."""
    named = os.environ.get(PIPELINE_VARIABLE)
    if named == "none" or not (named or (Path("pipeline.toml").exists() and "STATICFIRE_CAMPAIGN" not in os.environ)):
        return None
    pipeline = PipelineSpec.read(Path(named or "pipeline.toml"))
    if named and not pipeline.schedule:
        raise InputError(f'{named} has no schedule. Add one, such as schedule = "0 3 * * 1".')
    if not named and pipeline.schedule and Path("campaign.toml").exists():
        raise InputError("pipeline.toml and campaign.toml are each deployed by themselves: `staticfire deploy FILE`.")
    return pipeline if pipeline.schedule else None


def app_name(pipeline: PipelineSpec | None) -> str:
    """A scheduled pipeline is an app of its own, so that deploying or stopping it touches no other schedule."""
    return f"staticfire-pipeline-{pipeline.name}"[:64] if pipeline else "staticfire"


def volumes_of(backend: Backend) -> Volumes:
    return Volumes(backend.data, backend.runs, str(backend.home))


def require_modal_steps(spec: PipelineSpec) -> None:
    for step in spec.steps:
        with step.blamed("stage"):
            if not step.stage.runs_on_modal:
                raise InputError(f"{step.stage_name} runs on this machine alone. For Modal, make it a run_script step.")
            if not ("max_usd" in step.stage.config.model_fields or step.stage.makes_run):
                raise InputError(f"{step.stage_name} has no max_usd, so a budget cannot hold it.")


def uploaded_pipeline(spec: PipelineSpec, backend: Backend) -> PipelineSpec:
    """Uploads the steps' files, and returns the pipeline as containers see it."""
    for step in spec.steps:
        with step.blamed():
            if missing := step.stage.functions(step.config()) - backend.functions.keys():
                raise InputError(f"modal_app.py declares no {min(missing)}. docs/own-jobs.md says how to add it.")
            for name in filter(None, step.flags.get("secret", "").split(",")):
                backend.require_secret(name)
            _require_out(step)
    return replace(spec, steps=[step.with_checked(step.stage.upload(step.config(), backend)) for step in spec.steps])


def upload_file(spec: PipelineSpec, backend: Backend) -> str:
    """Uploads the pipeline's own file, for a container that plans it, and returns its path there."""
    return upload_text(json.dumps(spec.as_file()), "pipeline.json", backend.data, backend.home / "data")


def _require_out(step: StepSpec) -> None:
    if (out := step.flags.get("out")) and step.stage_name == "generate":
        require_writable(Path(out), step.flags.get("replace", False), Workspace())
    elif out:
        require_replaceable(Path(out))


def with_fetched_outputs(result: PipelineResult, spec: PipelineSpec, backend: Backend) -> PipelineResult:
    """Downloads what each finished step has written for its `out`."""
    wanted = {step.name: step for step in spec.steps if "out" in step.flags}
    steps = []
    for shown in result.steps:
        if (step := wanted.get(shown.name)) and shown.output:
            with step.blamed("out"), hushed():
                _fetch(step, str(PurePosixPath(shown.output).relative_to(backend.home / "runs")), backend)
            shown = shown.but(output=step.flags["out"])
        steps.append(shown)
    return result.but(steps=steps)


def _fetch(step: StepSpec, path: str, backend: Backend) -> None:
    _require_out(step)
    out = Path(step.flags["out"])
    with tempfile.TemporaryDirectory() as scratch:
        if step.stage_name != "generate":
            put_in_place(fetch_sealed(backend.runs, path, Path(scratch)), out)
        elif backend.runs.fetch(path, fetched := Path(scratch, out.name)):
            deliver(fetched, out, Workspace())
        else:
            raise RunError(f"{path} has gone from the volume. Repeat the command.")
