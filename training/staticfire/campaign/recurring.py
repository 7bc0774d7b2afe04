"""Recurring jobs: a stage that runs again when its data has changed. Finding that out needs no GPU."""

from pathlib import Path
from typing import Protocol

from staticfire.campaign.context import post
from staticfire.campaign.spec import Recurring, Spec
from staticfire.cloud.chains import run_chain
from staticfire.cloud.stage import find_stage
from staticfire.cloud.uploads import unpack_uploads
from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, RunError, StaticfireError
from staticfire.config.flags import build_config
from staticfire.config.storage import Json, json_sha256, read_json, write_json
from staticfire.config.workspace import Workspace
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import is_path, is_prepared_name
from staticfire.data.readers.folders import existing_path
from staticfire.data.readers.sources import content_sha256, each_source, open_sources
from staticfire.features.routing.notes import note_files
from staticfire.models.of_runs import has_finished
from staticfire.pipelines.keys import step_keys
from staticfire.pipelines.pipeline import STAGE_NAME
from staticfire.pipelines.retraining import Retraining
from staticfire.pipelines.spec import PipelineSpec
from staticfire.runs.chain import Chain
from staticfire.runs.files import FolderFiles
from staticfire.runs.folder import RunFolder

RECURRING_VERSION = 1
RECURRING_FOLDER = "recurring"
"""A folder in the workspace's data."""


class Runner(Protocol):
    def __call__(self, stage: str, flags: Json, launch: str, /, chain: Chain | None = None) -> Json | None:
        """Runs the stage, or else the `chain` that begins with it. Returns the result, or None while it runs.

        No `launch` runs twice at once.
        """


def run_here(workspace: Workspace) -> Runner:
    def run(stage: str, flags: Json, _: str, chain: Chain | None = None) -> Json:
        try:
            if chain:
                return run_chain(chain, workspace)
            return find_stage(stage)(build_config(find_stage(stage).config, flags), workspace).as_json()
        except (InputError, RunError) as error:  # an outage passes on, and the next tick tries again
            return error.as_result()

    return run


def tick_recurring(spec: Spec, on: str, workspace: Workspace, run: Runner) -> dict[str, str]:
    outcomes = {}
    for job in (job for job in spec.recurring if job.on == on):
        try:
            outcomes[job.name] = _tick(spec, job, workspace, run)
        except StaticfireError as error:
            warn(f"Recurring job {job.name}: {error}")
            outcomes[job.name] = f"not checked. {str(error).rstrip('.')}"
    return outcomes


def _tick(spec: Spec, job: Recurring, workspace: Workspace, run: Runner) -> str:
    path = workspace.data / RECURRING_FOLDER / f"{spec.name}.{job.name}.json"

    def keep(record: Json) -> Json:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"format_version": RECURRING_VERSION} | record)
        workspace.commit()
        return record

    def outcome(last: Json) -> str | None:
        """Starts the recorded launch, or looks at it. Returns None while it runs."""
        launch = f"{spec.name}-{job.name}-{last['count']}-{last['data'][:12]}"
        flags, chain = _replacing(job, last, workspace)
        result = run(last["stage"], flags, launch, chain)
        if not result or (result["status"] == "interrupted" and job.on == "local"):  # the next tick resumes it
            return None
        keep(last | {"status": result["status"], "result": result})
        return _announced(spec, job, result)

    with workspace.claim(f"data/recurring-{spec.name}.{job.name}"):
        last: Json = read_json(path, RECURRING_VERSION) if path.exists() else {"count": 0, "status": None}
        if last["status"] == "running" and not (ended := outcome(last)):
            return "running"
        # The tick that collects a result also looks at the data, or a weekly job would run every other week.
        data = _pipeline_fingerprint(job.flags, workspace) if job.stage == STAGE_NAME else _fingerprint(job.flags)
        settings = json_sha256([job.stage, job.flags])
        if (data, settings) == (last.get("data"), last.get("settings")):
            return str(ended) if last["status"] == "running" else f"its data is unchanged since it {last['status']}"
        say(f"Running {job.name}, because its data or its flags are new.")
        current = _run_id(job, workspace)
        has_other_data = last.get("data", data) != data or last.get("replaces") == current
        launch: Json = {"data": data, "settings": settings, "stage": job.stage, "flags": job.flags}
        launch |= {"replaces": current if has_other_data else None, "count": last["count"] + 1, "status": "running"}
        return outcome(keep(launch)) or "running"


def _replacing(job: Recurring, launch: Json, workspace: Workspace) -> tuple[Json, Chain | None]:
    """Returns the launch's flags, and the chain that guards the named run of the earlier data, if there is one."""
    flags = launch["flags"]
    if not launch["replaces"] or launch["replaces"] != _run_id(job, workspace):
        return flags, None
    if job.promote is False or not has_finished(RunFolder(workspace.runs / flags["run"])):
        return flags | {"fresh": True}, None
    candidate = f"{flags['run'][:80]}-new-{launch['count']}"
    scoring = job.promote if isinstance(job.promote, dict) else {}
    return flags, Retraining(
        stage=launch["stage"], flags=flags, candidate=candidate, scoring=scoring, rented=workspace.rented
    )


def _announced(spec: Spec, job: Recurring, result: Json) -> str:
    cause = result.get("error") or result.get("message", "")
    if spec.webhook:
        event = "out_of_budget" if result["status"] == "paused" else result["status"]
        post(spec.webhook, event, f"Recurring job {job.name}: {result['status']}. {cause}".strip(), {"job": job.name})
    return f"{result['status']}. {cause}".rstrip(". ")


def _pipeline_fingerprint(flags: Json, workspace: Workspace) -> str:
    """Returns a hash of the steps' keys. A missing file is a change too: its pass fails, and `runs` shows that."""
    pipeline = PipelineSpec.read(Path(flags["file"]))
    unpack_uploads(pipeline.as_file(), workspace)
    try:
        return json_sha256(step_keys(pipeline, FolderFiles(workspace.runs)))
    except InputError as error:
        return json_sha256(str(error))


def _run_id(job: Recurring, workspace: Workspace) -> str | None:
    """Returns the id of the job's named run, if any. A router of notes gets None, because it updates itself."""
    trains = find_stage(job.stage).trains and "run" in job.flags and "documents" not in job.flags
    return record.id if trains and (record := RunFolder(workspace.runs / job.flags["run"]).record()) else None


def _fingerprint(flags: Json) -> str:
    """Returns a hash of the job's data: a Hub data set's commit, or the files' hashes."""
    parts = [content_sha256(existing_path(flags[name])) for name in ("prompts", "queries") if name in flags]
    if "documents" in flags:
        folder = existing_path(flags["documents"])
        parts += [f"{path.relative_to(folder)} {content_sha256(path)}" for path in note_files(folder)]
    given: Json = {key: flags[key] for key in ("data", "mix", "val_data", "subset", "split") if key in flags}
    for reading in each_source(build_config(DataFlags, given)) if given.keys() & {"data", "mix"} else ():
        if is_path(reading.data) and not (reading.split or str(reading.val_data).startswith("hf:")):
            reading = reading.model_copy(update={"split": "all"})  # some stages read a folder's test split too
        if not is_prepared_name(reading.data):
            parts += [source.fingerprint() for source in open_sources(reading, quiet=True) if source]
    return json_sha256(parts)
