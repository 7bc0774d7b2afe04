"""A campaign under Modal's cron: what `modal deploy` gives the cron, what it costs, and ending it with the campaign."""

import dataclasses
import functools
import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from staticfire.campaign.commands import connect, tick
from staticfire.campaign.context import Context, Preparer, post
from staticfire.campaign.decide import UNRECORDED_CRON_USD, week_start
from staticfire.campaign.planning import plan, plan_lines
from staticfire.campaign.platforms.kaggle_account import KaggleAccount
from staticfire.campaign.platforms.on_modal import LATEST_JOB_KEY, answer_of
from staticfire.campaign.recurring import RECURRING_FOLDER, RECURRING_VERSION, Runner
from staticfire.campaign.spec import Campaign, Recurring, Spec
from staticfire.campaign.state import State
from staticfire.campaign.status import status_lines
from staticfire.campaign.transfers import parent_tokens
from staticfire.cloud.calls import Backend, Job
from staticfire.cloud.chains import with_chain
from staticfire.cloud.launch import DEFAULT_INFERENCE_USD, credentials
from staticfire.cloud.modal_backend import ModalBackend
from staticfire.cloud.on_modal import APP, shared_dict, stop_deployed_app
from staticfire.cloud.paid_calls import spawn_conductor
from staticfire.cloud.stage import find_stage
from staticfire.cloud.uploads import MODEL_FLAGS, default_data, unpack_uploads, upload_inputs
from staticfire.config.console import counted, say
from staticfire.config.errors import InputError
from staticfire.config.flags import Flags, build_config
from staticfire.config.hub import hub_environment
from staticfire.config.storage import Json, read_json, write_json
from staticfire.config.workspace import Workspace
from staticfire.costs.host import cron_host, host_environment
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import LEG_SECONDS, Prices, parse_gpus
from staticfire.costs.watchdog import Watchdog
from staticfire.data.flags import DataFlags
from staticfire.models.base import base_folder, run_named
from staticfire.pipelines.launching import app_name, require_modal_steps, upload_file, uploaded_pipeline, volumes_of
from staticfire.pipelines.pipeline import STAGE_NAME
from staticfire.pipelines.planning import Planner
from staticfire.pipelines.spec import PipelineSpec
from staticfire.runs.chain import Chain
from staticfire.runs.files import Files
from staticfire.train.limits import DEFAULT_MAX_USD

_USUAL_TICK_SECONDS = STARTUP_SECONDS + 30


def usd_per_second_of_a_tick(campaign: Campaign) -> float:
    prices = Prices(**{name: usd for name, usd in campaign.prices.items() if name in ("core", "gib")})
    return prices.host_usd_per_second(cron_host())


def usd_per_second_over_time(campaign: Campaign) -> float:
    from croniter import croniter

    times = croniter(campaign.spec.schedule, start := time.time())
    span = max(times.get_next(float) for _ in range(100)) - start
    return 100 * _USUAL_TICK_SECONDS * usd_per_second_of_a_tick(campaign) / span


def charge_tick(campaign: Campaign, context: Context | None, seconds: float, last: bool = False) -> None:
    """Adds a tick's cost to the campaign's spending. It relies on only one tick running at a time.

    Without a `context`, whose store may be what failed, a later tick writes the cost to the state.
    """
    shared = shared_dict()
    key = f"cron-usd/{campaign.spec.name}"
    usd = (shared.get(key) or 0.0) + (STARTUP_SECONDS + seconds) * usd_per_second_of_a_tick(campaign)
    shared.put(key, usd)
    if context and (last or usd >= UNRECORDED_CRON_USD / 2):
        week = int(week_start(context.clock()))
        context.update(lambda state: state.but(cron_usd=state.cron_usd | {week: state.cron_usd.get(week, 0) + usd}))
        shared.put(key, 0.0)


def why_it_ends(campaign: Campaign, state: State, status: Json) -> str | None:
    """Returns why the cron should stop, if only a person can move the campaign on, and otherwise None."""
    if campaign.spec.recurring or any(job.outcome == "running" for job in state.jobs):
        return None
    if status["status"] in ("finished", "failed", "out_of_budget"):
        return f"the campaign is {status['status'].replace('_', ' ')}"
    return "the campaign cannot go on as it is" if status.get("until", 0) is None else None


@contextmanager
def paying_for_a_tick(campaign: Campaign, workspace: Workspace) -> Iterator[bool]:
    """Yields whether the cron's cap allows this tick. A tick that is killed is charged until the next one begins."""
    path = workspace.data / RECURRING_FOLDER / f"{campaign.spec.name}.cron-account.json"
    rate = usd_per_second_of_a_tick(campaign)
    began = time.time()
    stored = read_json(path, RECURRING_VERSION) if path.exists() else {}
    stored = stored if stored.get("deployment") == campaign.deployment else {}
    spent = stored.get("usd", 0) + rate * (STARTUP_SECONDS + min(began - stored.get("began", began), LEG_SECONDS))
    account = {"format_version": RECURRING_VERSION, "deployment": campaign.deployment}

    def store(**values: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, account | values)
        workspace.commit()

    store(usd=spent, began=began)
    seconds = (campaign.spec.cron_cap - spent) / rate - _USUAL_TICK_SECONDS  # that is for the tick which ends it
    try:
        with closing(Watchdog()) as watchdog:
            watchdog.arm(max(seconds, _USUAL_TICK_SECONDS))
            yield seconds > _USUAL_TICK_SECONDS
    finally:
        store(usd=spent + rate * (time.time() - began))


def end_cron(campaign: Campaign, why: str) -> None:
    """Stops the deployed app, and with it this container, because Modal cannot remove only a schedule."""
    name, deadline = shared_dict().get(LATEST_JOB_KEY) or ("", 0)
    if campaign.app == APP and name != campaign.spec.name and deadline > time.time():
        say(f"The cron stays for now, because campaign {name} may have a job in this app.")
        return
    say(f"Stopping the cron, because {why}. `staticfire deploy` starts it again.")
    stop_deployed_app(campaign.app)


FILE_VARIABLE = "STATICFIRE_CAMPAIGN"
CAMPAIGN_VARIABLE = "STATICFIRE_DEPLOYED_CAMPAIGN"


def cron_options(backend: ModalBackend, pipeline: PipelineSpec | None) -> Json:
    """Returns the schedule and the secret of the Modal function that ticks the pipeline, or else the campaign."""
    if pipeline:
        return backend.scheduled(*_pipeline_deployment(pipeline, backend))
    found = deployment(backend.default_gpus(), backend.data, backend.home)
    return backend.scheduled(*found) if found else {}


def tick_in_container(backend: Backend) -> Json:
    def run(stage: str, flags: Json, launch: str, chain: Chain | None = None, **more: Any) -> Json | None:
        job = Job(stage=stage, flags=flags, launch=launch, **more)
        if stage == STAGE_NAME:
            job = job.but(later_flags=[step.flags for step in PipelineSpec.read(Path(flags["file"])).steps])
        answer = answer_of(spawn_conductor(backend, with_chain(job, chain) if chain else job))
        while answer and "next_call" in answer:
            answer = answer_of(answer["next_call"])
        return answer and answer["result"]

    return deployed_tick(backend.workspace(backend.call_id()), run, functools.partial(run, prepare_only=True))


def deployment(gpus: Mapping[str, str], data: Files, home: PurePosixPath) -> tuple[str, dict[str, str]] | None:
    """Returns the cron string and the secret's content, or None if there is nothing to schedule."""
    named = os.environ.get(FILE_VARIABLE)
    if named == "none" or not (named or Path("campaign.toml").exists()):
        say("No campaign.toml is used, so nothing is scheduled.")
        return None
    campaign = Campaign.load(Path(named or "campaign.toml"))
    workspace = Workspace()
    spec = campaign.spec
    secret = host_environment()

    def uploaded(flags: Json, config: Flags) -> Json:
        """Uploads the local files that the flags name, and returns the new flags. A path on the volume is kept."""
        if isinstance(config, DataFlags) and config.mix:  # which a list of data is too
            flags = {key: value for key, value in flags.items() if key != "data"} | {"mix": config.mix}
        secret.update(credentials(flags))
        return upload_inputs(flags, data, home / "data", config)

    def moved(job: Recurring) -> Recurring:
        own: Json = {"flags": uploaded(_with_gpu(job, gpus), build_config(find_stage(job.stage).config, job.flags))}
        if isinstance(job.promote, dict):
            own["promote"] = uploaded(job.promote, build_config(find_stage("evaluate").config, job.promote))
        return job.model_copy(update=own)

    changes: Json = {"recurring": [moved(job) for job in spec.recurring if job.on == "modal"]}
    if spec.stage:
        context = connect(campaign, workspace, in_cloud=True)
        state = _show_plan(context, workspace)
        secret.update(_logins(context))
        unread = state and not all(source["whole"] for source in state.record.get("sources", ()))
        if unread or not (state and state.record):  # or else all its inputs are in the store
            models = {key: name for key, name in spec.flags.items() if key in MODEL_FLAGS}
            runs = {
                key: str(base_folder(name, workspace)) for key, name in models.items() if run_named(name, workspace)
            }
            changes["flags"] = uploaded(default_data(spec.config()) | spec.flags | runs, spec.config())
        if not (state and state.record):
            changes["parent_tokens"] = parent_tokens(spec, workspace)
    for job in changes["recurring"]:
        usd = job.flags.get("max_usd", DEFAULT_MAX_USD)
        compares = job.promote is not False and find_stage(job.stage).trains and "run" in job.flags
        scoring = (job.promote if isinstance(job.promote, dict) else {}).get("max_usd", DEFAULT_INFERENCE_USD)
        more = f", and {scoring:g} more to compare the new model with the old" if compares else ""
        say(f"{job.name} may cost {usd:g} USD each time that its data changes{more}.")
    return _with_cron(campaign.with_spec(**changes), secret, data, [])


def _pipeline_deployment(pipeline: PipelineSpec, backend: Backend) -> tuple[str, dict[str, str]]:
    """A scheduled pipeline is ticked as the one recurring job of a campaign."""
    require_modal_steps(pipeline)
    budget = pipeline.budget or DEFAULT_MAX_USD
    Planner(pipeline, Workspace(), True, Prices.load(), volumes_of(backend)).plan(budget, None, fresh=True)
    pipeline = uploaded_pipeline(pipeline, backend)
    secret = {name: value for step in pipeline.steps for name, value in credentials(step.flags).items()}
    flags = {"file": upload_file(pipeline, backend), "budget": budget, "new_pass": True}
    job = Recurring(name="pass", stage=STAGE_NAME, flags=flags)
    spec = Spec(name=pipeline.name, schedule=str(pipeline.schedule), recurring=[job], cron_usd=pipeline.cron_usd)
    campaign = Campaign(spec=spec, recipe="", usd_per_second={}, app=app_name(pipeline))
    say(f"A tick that finds new data may cost {budget:g} USD. `modal app stop {campaign.app}` ends the schedule.")
    return _with_cron(campaign, secret, backend.data, [pipeline.as_file()])


def _with_cron(campaign: Campaign, secret: dict[str, str], data: Files, more: list[Json]) -> tuple[str, dict[str, str]]:
    """States the cron's cost, and stores all that names an upload, with `more`, so that `clean` keeps those."""
    spec = campaign.spec
    cron = usd_per_second_over_time(campaign)
    sooner = "" if spec.recurring else " It ends sooner with the campaign, whose caps count it."
    say(
        f"The cron costs about {24 * 3600 * cron:.2f} USD a day. It stops at cron_usd, {spec.cron_cap:g} USD, which "
        f"takes about {counted(round(spec.cron_cap / cron / 86_400), 'day')}.{sooner}"
    )
    jobs = [flags for job in spec.recurring for flags in (job.flags, job.promote) if isinstance(flags, dict)]
    named_uploads = {"format_version": 1, "flags": [spec.flags, *jobs, *more]}
    data.upload({f"{RECURRING_FOLDER}/{spec.name}.deployed-flags.json": json.dumps(named_uploads).encode()})
    campaign = campaign.model_copy(update={"cron_usd_per_second": cron, "deployment": uuid.uuid4().hex})
    return spec.schedule, secret | {CAMPAIGN_VARIABLE: campaign.model_dump_json()}


def _show_plan(context: Context, workspace: Workspace) -> State | None:
    """Prints the plan of what the cron will do, which leaves out the local platform. Returns the stored state."""
    if not (usable := [each for each in context.campaign.spec.platforms if each.name in context.platforms]):
        raise InputError("The cron skips the local platform, and this campaign has no other. Use `campaign run`.")
    context.store.check()
    result = plan(
        context.campaign.with_spec(platforms=usable), state := context.store.read(), context.platforms, workspace
    )
    say("\n".join(plan_lines(result)))
    return state


def _logins(context: Context) -> dict[str, str]:
    on_kaggle = any(each.kind == "kaggle" for each in context.campaign.spec.platforms)
    on_hub = str(context.campaign.spec.store).startswith("hf:")
    return (KaggleAccount().environment() if on_kaggle else {}) | (hub_environment() if on_hub else {})


def deployed_tick(workspace: Workspace, run: Runner, prepare: Preparer | None = None) -> Json:
    if CAMPAIGN_VARIABLE not in os.environ:
        raise InputError("This app was deployed without a campaign.toml, so there is nothing to tick.")
    campaign = Campaign.model_validate_json(os.environ[CAMPAIGN_VARIABLE])
    with paying_for_a_tick(campaign, workspace) as affordable:
        if affordable:
            return _tick(campaign, workspace, run, prepare)
    why = f"its ticks have reached cron_usd, {campaign.spec.cron_cap:g} USD"
    if campaign.spec.webhook:
        post(campaign.spec.webhook, "out_of_budget", f"The cron of {campaign.spec.name} stops, because {why}.", {})
    end_cron(campaign, why)
    return {"campaign": campaign.spec.name, "status": "out_of_budget", "message": f"The cron has stopped: {why}."}


def _tick(campaign: Campaign, workspace: Workspace, run: Runner, prepare: Preparer | None) -> Json:
    unpack_uploads(campaign.spec.model_dump(), workspace)
    context = connect(campaign, workspace, in_cloud=True) if campaign.spec.stage else None
    began = time.monotonic()
    context = context and dataclasses.replace(context, prepare=prepare)
    try:
        say("\n".join(status_lines(result := tick(campaign, context, workspace, "modal", run), jobs=False)))
    except Exception:
        if context:
            charge_tick(campaign, None, time.monotonic() - began)
        raise
    if context and (state := context.store.read()):
        why = why_it_ends(campaign, state, result)
        charge_tick(campaign, context, time.monotonic() - began, last=bool(why))
        if why:
            end_cron(campaign, why)
    return result


def _with_gpu(job: Recurring, gpus: Mapping[str, str]) -> Json:
    if job.stage not in gpus:
        return job.flags
    name, count = parse_gpus(gpu := job.flags.get("gpu", gpus[job.stage]))
    if name == "auto":
        raise InputError(f"The recurring job {job.name} cannot choose its GPU. Name one, or leave gpu out.")
    return ({"processes": count} if find_stage(job.stage).trains else {}) | job.flags | {"gpu": gpu}
