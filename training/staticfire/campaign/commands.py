"""The `campaign` command, the clients of its store and platforms, and the tick that Modal's cron shares with it."""

import functools
import socket
import time
from collections.abc import Callable
from pathlib import Path

from staticfire.campaign import changes
from staticfire.campaign.context import Context, report
from staticfire.campaign.planning import USUAL_QUOTA_HOURS, plan, plan_lines
from staticfire.campaign.platforms.platform import Platform
from staticfire.campaign.preparing import in_the_background
from staticfire.campaign.recurring import Runner, run_here, tick_recurring
from staticfire.campaign.spec import Campaign, PlatformSpec, Spec
from staticfire.campaign.status import status_lines, status_of
from staticfire.campaign.stores.store import Store
from staticfire.campaign.supervisor import supervise
from staticfire.campaign.transfers import Transfers
from staticfire.campaign.watching import ask_to_stop, reported_progress
from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, StaticfireError, UnreachableError
from staticfire.config.hub import RateLimitedError
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace


def connect(campaign: Campaign, workspace: Workspace, in_cloud: bool) -> Context:
    store = store_of(campaign.spec, in_cloud)
    usable = [each for each in campaign.spec.platforms if not (in_cloud and each.kind == "local")]
    platforms = {each.name: _platform(each, campaign, workspace) for each in usable}
    host = f"{socket.gethostname()}:{workspace.home}"
    prepare = None if in_cloud else in_the_background(workspace)
    return Context(campaign, store, Transfers(campaign, store, workspace), platforms, host, prepare=prepare)


def store_of(spec: Spec, in_cloud: bool) -> Store:
    kind, _, name = str(spec.store).partition(":")
    if kind == "hf":
        from staticfire.campaign.stores.hub import HubCampaignStore

        return HubCampaignStore(name, spec.name)
    if kind == "modal":
        from staticfire.campaign.stores.volume import VolumeStore

        return VolumeStore(name, spec.name)
    if in_cloud:
        raise InputError(
            f"Modal's cron cannot reach the folder {spec.store}. Make the store hf:OWNER/NAME or modal:VOLUME. To "
            "supervise from this machine instead, deploy with STATICFIRE_CAMPAIGN=none."
        )
    from staticfire.campaign.stores.store import FolderStore

    return FolderStore(Path(str(spec.store), spec.name))


def _platform(spec: PlatformSpec, campaign: Campaign, workspace: Workspace) -> Platform:
    if spec.kind == "kaggle":
        from staticfire.campaign.platforms.on_kaggle import KagglePlatform

        return KagglePlatform(spec)
    if spec.kind == "modal":
        from staticfire.campaign.platforms.on_modal import ModalPlatform

        return ModalPlatform(spec, campaign)
    from staticfire.campaign.platforms.local import LocalPlatform

    return LocalPlatform(spec, workspace)


def command(action: str, file: Path, poll_seconds: float, workspace: Workspace) -> tuple[Json, str]:
    """Runs one action of the `campaign` command, and returns its result as JSON and as text."""
    campaign = Campaign.load(file)
    if action == "plan" and campaign.spec.stage:
        return (result := _plan(campaign, workspace)), "\n".join(plan_lines(result))
    context = connect(campaign, workspace, in_cloud=False) if campaign.spec.stage else None
    once = functools.partial(tick, campaign, context, workspace, "local", run_here(workspace))
    if action == "tick":
        return (result := once()), "\n".join(status_lines(result, jobs=False))
    if context and action == "run":
        context.store.check()
        for platform in context.platforms.values():
            platform.check()
    if action == "run":
        result = _until_done(once, poll_seconds)
    elif not context:
        names = [job.name for job in campaign.spec.recurring]
        return {
            "status": "finished",
            "jobs": names,
        }, f"{file} is sound. It has only recurring jobs: {', '.join(names)}."
    else:
        result = _manage(context, action)
    return result, "\n".join(status_lines(result))


def _manage(context: Context, action: str) -> Json:
    if not (state := context.store.read()):
        context.store.check()  # a private repo looks empty without its token
        if action != "status":
            raise InputError(
                f"The campaign {context.campaign.spec.name} has not begun, so there is nothing to {action}."
            )
    extra: Json = {"exit_status": 0}  # the command has worked, even if the campaign has failed
    if state and action == "fetch":
        extra["run"] = str(context.transfers.install(state))
    elif action == "resume":
        state = context.update(changes.resuming)
    elif action == "pause":
        state = context.update(lambda state: state.but(paused=True))
        if job := state.leased:
            ask_to_stop(context, job)
    return (
        status_of(context.campaign, state, time.time(), context.platforms) | reported_progress(context, state) | extra
    )


def tick(campaign: Campaign, context: Context | None, workspace: Workspace, on: str, run: Runner) -> Json:
    """Supervises the campaign once, and then ticks the recurring jobs, even if supervising failed."""
    result: Json = {"campaign": campaign.spec.name, "status": "waiting", "message": "It has only recurring jobs."}
    try:
        if context:
            # Ticks would be safe side by side. On one machine they would only do the same work twice.
            with workspace.claim(f"cache/campaign-{campaign.spec.name}", wait=True):
                began = context.clock()
                state = supervise(context)
                result = status_of(campaign, state, time.time(), context.platforms)
                report(context, state, result)
                if state.leased and state.leased.started < began:  # a new job has nothing to report yet
                    result |= reported_progress(context, state)
                if state.finished and not state.preparing:
                    result["run"] = str(context.transfers.install(state))
    finally:
        recurring = tick_recurring(campaign.spec, on, workspace, run)
    return result | ({"recurring": recurring} if recurring else {})


def _plan(campaign: Campaign, workspace: Workspace) -> Json:
    """Plans the campaign. It needs no login: a store or platform that cannot be reached is listed as unchecked."""
    unchecked = []
    state = None
    platforms = {}
    try:
        (store := store_of(campaign.spec, in_cloud=False)).check()
    except StaticfireError as error:
        if not str(campaign.spec.store).startswith(("hf:", "modal:")):
            raise
        unchecked.append(f"The store, so the plan starts from zero. {error}")
    else:
        state = store.read()
    for each in campaign.spec.platforms:
        try:
            (platform := _platform(each, campaign, workspace)).check()
            platforms[each.name] = platform
        except StaticfireError as error:
            quota = (
                f" It is taken to give {USUAL_QUOTA_HOURS[each.name]} hours a week." if each.kind == "kaggle" else ""
            )
            unchecked.append(f"{each.name}. {error}{quota}")
    return plan(campaign, state, platforms, workspace, unchecked)


def _until_done(once: Callable[[], Json], poll_seconds: float) -> Json:
    say("Supervising. Ctrl-C ends that, and leaves a job running for a later tick to find.")
    shown = None
    while True:
        pause = poll_seconds
        try:
            result = once()
        except UnreachableError as error:
            pause = max(pause, error.seconds) if isinstance(error, RateLimitedError) else pause
            warn(f"{error} Trying again.")
        else:
            busy = any(job["outcome"] == "running" for job in result.get("jobs", []))
            stopped = result["status"] in ("finished", "paused") or result.get("until", 0) is None
            if result["status"] == "failed" or (stopped and not busy):
                return result
            if (lines := status_lines(result, jobs=False)) != shown:
                say("\n".join(shown := lines))
        time.sleep(pause)
