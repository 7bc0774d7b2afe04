"""Recurring jobs: a stage that runs again when its data has changed. Finding that out needs no GPU."""

from collections.abc import Callable

from staticfire.campaign.context import post
from staticfire.campaign.spec import Recurring, Spec
from staticfire.cloud.stage import find_stage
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
from staticfire.runs.folder import RunFolder

RECURRING_VERSION = 1
RECURRING_FOLDER = "recurring"
"""A folder in the workspace's data."""

Runner = Callable[[str, Json, str], Json | None]
"""Takes a stage, its flags and a launch id. Returns the result, or None while it runs. No id runs twice at once."""


def run_here(workspace: Workspace) -> Runner:
    def run(stage: str, flags: Json, _: str) -> Json:
        try:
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

    with workspace.claim(f"data/recurring-{spec.name}.{job.name}"):
        last: Json = read_json(path, RECURRING_VERSION) if path.exists() else {"count": 0, "status": None}
        if last["status"] != "running":
            data = _fingerprint(job.flags)
            settings = json_sha256([job.stage, job.flags])
            if (data, settings) == (last.get("data"), last.get("settings")):
                return f"its data is unchanged since it {last['status']}"
            say(f"Running {job.name}, because its data or its flags are new.")
            replaces = _run_id(job, workspace) if last.get("data", data) != data else None
            launch = {"data": data, "settings": settings, "stage": job.stage, "flags": job.flags, "replaces": replaces}
            last = keep(launch | {"count": last["count"] + 1, "status": "running"})
        # A named run of the earlier data is set aside, and only that one.
        flags = last["flags"] | (
            {"fresh": True} if last["replaces"] and last["replaces"] == _run_id(job, workspace) else {}
        )
        result = run(last["stage"], flags, f"{spec.name}-{job.name}-{last['count']}-{last['data'][:12]}")
        if not result or (result["status"] == "interrupted" and job.on == "local"):  # the next tick resumes it
            return "running"
        keep(last | {"status": result["status"], "result": result})
    cause = result.get("error") or result.get("message", "")
    if spec.webhook:
        event = "out_of_budget" if result["status"] == "paused" else result["status"]
        post(spec.webhook, event, f"Recurring job {job.name}: {result['status']}. {cause}".strip(), {"job": job.name})
    return f"{result['status']}. {cause}".rstrip(". ")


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
