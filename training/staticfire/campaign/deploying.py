"""A campaign under Modal's cron. `modal deploy` puts all that it needs into one secret, and onto the data volume."""

import dataclasses
import functools
import os
import time
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from staticfire.campaign.commands import connect, tick
from staticfire.campaign.context import Context
from staticfire.campaign.cron import charge_tick, end_cron, usd_per_second_over_time, why_it_ends
from staticfire.campaign.planning import plan, plan_lines
from staticfire.campaign.platforms.kaggle_account import KaggleAccount
from staticfire.campaign.platforms.on_modal import answer_of
from staticfire.campaign.recurring import Runner
from staticfire.campaign.spec import Campaign, Recurring
from staticfire.campaign.state import State
from staticfire.campaign.status import status_lines
from staticfire.campaign.transfers import parent_tokens
from staticfire.cloud.calls import Backend, Job
from staticfire.cloud.launch import credentials, default_data
from staticfire.cloud.modal_backend import ModalBackend
from staticfire.cloud.paid_calls import spawn_conductor
from staticfire.cloud.remote import RemoteVolume
from staticfire.cloud.stage import find_stage
from staticfire.cloud.uploads import MODEL_FLAGS, upload_inputs
from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import Flags, build_config
from staticfire.config.hub import hub_environment
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.host import host_environment
from staticfire.costs.prices import parse_gpus
from staticfire.data.flags import DataFlags
from staticfire.engine.flags import RUN_NAME

FILE_VARIABLE, CAMPAIGN_VARIABLE = "STATICFIRE_CAMPAIGN", "STATICFIRE_DEPLOYED_CAMPAIGN"


def cron_options(backend: ModalBackend) -> Json:
    """The schedule and the secret of the function that ticks the campaign."""
    found = deployment(backend.default_gpus(), backend.data, backend.home)
    return backend.scheduled(*found) if found else {}


def tick_in_container(backend: Backend) -> Json:
    def run(stage: str, flags: Json, launch: str, **more: Any) -> Json | None:
        answer = answer_of(spawn_conductor(backend, Job(stage=stage, flags=flags, launch=launch, **more)))
        while answer and "next_call" in answer:
            answer = answer_of(answer["next_call"])
        return answer and answer["result"]

    return deployed_tick(backend.workspace(backend.call_id()), run, functools.partial(run, prepare_only=True))


def deployment(gpus: Mapping[str, str], data: RemoteVolume, home: PurePosixPath) -> tuple[str, dict[str, str]] | None:
    """The cron string and the secret's content. None if there is nothing to schedule."""
    named = os.environ.get(FILE_VARIABLE)
    if named == "none" or not (named or Path("campaign.toml").exists()):
        say("No campaign.toml is used, so nothing is scheduled.")
        return None
    campaign, workspace = Campaign.load(Path(named or "campaign.toml")), Workspace()
    spec, secret = campaign.spec, host_environment()

    def uploaded(flags: Json, config: Flags) -> Json:
        """A path on the volume stays as it is."""
        if isinstance(config, DataFlags) and config.mix:  # which a list of data is too
            flags = {key: value for key, value in flags.items() if key != "data"} | {"mix": config.mix}
        there = {key: value for key, value in flags.items() if key != "mix" and str(value).startswith(f"{home}/")}
        secret.update(credentials(flags))
        here = {key: value for key, value in flags.items() if key not in there}
        return upload_inputs(here, data, home / "data", config) | there

    jobs = [job for job in spec.recurring if job.on == "modal"]
    flags = [uploaded(_with_gpu(job, gpus), build_config(find_stage(job.stage).config, job.flags)) for job in jobs]
    changes: Json = {"recurring": [job.model_copy(update={"flags": own}) for job, own in zip(jobs, flags, strict=True)]}
    if spec.stage:
        site = connect(campaign, workspace, in_cloud=True)
        state = _show_plan(site, workspace)
        secret.update(_logins(site))
        unread = state and not all(source["whole"] for source in state.record.get("sources", ()))
        if unread or not (state and state.record):  # or else all its inputs are in the store
            models = {key: name for key, name in spec.flags.items() if key in MODEL_FLAGS}
            runs = {key: str(workspace.runs / name) for key, name in models.items() if RUN_NAME.fullmatch(name)}
            changes["flags"] = uploaded(default_data(spec.config()) | spec.flags | runs, spec.config())
        if not (state and state.record):
            changes["parent_tokens"] = parent_tokens(spec, workspace)
    campaign = campaign.model_copy(update={"cron_usd_per_second": (cron := usd_per_second_over_time(campaign))})
    until = "its recurring jobs keep it going" if spec.recurring else "it ends with the campaign, whose caps count that"
    say(f"The cron costs about {24 * 3600 * cron:.2f} USD a day, and {until}.")
    secret[CAMPAIGN_VARIABLE] = campaign.with_spec(**changes).model_dump_json()
    return spec.schedule, secret


def _show_plan(site: Context, workspace: Workspace) -> State | None:
    """Of what the cron will do, and so without the local platform."""
    if not (usable := [each for each in site.campaign.spec.platforms if each.name in site.platforms]):
        raise InputError("The cron skips the local platform, and this campaign has no other. Use `campaign run`.")
    site.store.check()
    result = plan(site.campaign.with_spec(platforms=usable), state := site.store.read(), site.platforms, workspace)
    say("\n".join(plan_lines(result)))
    return state


def _logins(site: Context) -> dict[str, str]:
    on_kaggle = any(each.kind == "kaggle" for each in site.campaign.spec.platforms)
    on_hub = str(site.campaign.spec.store).startswith("hf:")
    return (KaggleAccount().environment() if on_kaggle else {}) | (hub_environment() if on_hub else {})


def deployed_tick(workspace: Workspace, run: Runner, prepare: Runner | None = None) -> Json:
    if CAMPAIGN_VARIABLE not in os.environ:
        raise InputError("This app was deployed without a campaign.toml, so there is nothing to tick.")
    campaign = Campaign.model_validate_json(os.environ[CAMPAIGN_VARIABLE])
    site, began = connect(campaign, workspace, in_cloud=True) if campaign.spec.stage else None, time.monotonic()
    site = site and dataclasses.replace(site, prepare=prepare)
    try:
        say("\n".join(status_lines(result := tick(campaign, site, workspace, "modal", run), jobs=False)))
    except Exception:
        if site:
            charge_tick(campaign, None, time.monotonic() - began)
        raise
    if site and (state := site.store.read()):
        why = why_it_ends(campaign, state, result)
        charge_tick(campaign, site, time.monotonic() - began, last=bool(why))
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
