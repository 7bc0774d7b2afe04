"""The `campaign` command, and the tick that Modal's cron shares with it."""

import time
from collections.abc import Callable
from pathlib import Path

from training.campaign import changes
from training.campaign.planning import plan, plan_lines
from training.campaign.reach import site_of
from training.campaign.recurring import Runner, run_here, tick_recurring
from training.campaign.site import Site
from training.campaign.spec import Campaign
from training.campaign.status import status_lines, status_of
from training.campaign.supervisor import require_same_recipe, supervise
from training.campaign.watching import ask_to_stop
from training.campaign.webhook import report
from training.console import say, warn
from training.errors import InputError, UnreachableError
from training.storage import Json
from training.workspace import Workspace


def command(action: str, file: Path, poll_seconds: float, workspace: Workspace) -> tuple[Json, str]:
    campaign = Campaign.load(file)
    if action in ("tick", "run"):
        site = site_of(campaign, workspace, in_cloud=False) if campaign.spec.stage else None

        def once() -> Json:
            return tick(campaign, site, workspace, "local", run_here(workspace))

        if action == "run" and site:
            _require_reach(site)
        result = _until_done(once, poll_seconds) if action == "run" else once()
        return result, "\n".join(status_lines(result, jobs=action == "run"))
    if not campaign.spec.stage:
        names = ", ".join(job.name for job in campaign.spec.recurring)
        return {"status": "finished", "recurring_jobs": names}, f"{file} is sound. It has only recurring jobs: {names}."
    site = site_of(campaign, workspace, in_cloud=False)
    store = site.store
    if action == "plan":
        _require_reach(site)
        if state := store.read():
            require_same_recipe(campaign, state)
        return (result := plan(campaign, state, site.platforms, workspace)), "\n".join(plan_lines(result))
    if not (state := store.read()):
        store.check()  # a private repo looks empty without its token
        if action != "status":
            raise InputError(f"The campaign {campaign.spec.name} has not begun, so there is nothing to {action}.")
    extra: Json = {"exit_status": 0}
    if state and action == "fetch":
        extra["run"] = str(site.cargo.install(state))
    elif action == "resume":
        state = site.update(changes.resuming)
    elif action == "pause":
        state = site.update(lambda state: state.but(paused=True))
        if job := state.leased:
            ask_to_stop(site, job)
    result = status_of(campaign, state, time.time(), site.platforms) | extra
    return result, "\n".join(status_lines(result))


def tick(campaign: Campaign, site: Site | None, workspace: Workspace, on: str, run: Runner) -> Json:
    """Recurring jobs get their turn whatever becomes of the campaign."""
    result: Json = {"campaign": campaign.spec.name, "status": "waiting", "message": "It has only recurring jobs."}
    try:
        if site:
            # Ticks would be safe side by side. On one machine they would only do the same work twice.
            with workspace.claim(f"cache/campaign-{campaign.spec.name}", wait=True):
                state = supervise(site)
                result = status_of(campaign, state, time.time(), site.platforms)
                report(site, state, result)
                if state.finished:
                    result["run"] = str(site.cargo.install(state))
    finally:
        recurring = tick_recurring(campaign.spec, on, workspace, run)
    return result | ({"recurring": recurring} if recurring else {})


def _require_reach(site: Site) -> None:
    site.store.check()
    for platform in site.platforms.values():
        platform.check()


def _until_done(once: Callable[[], Json], poll_seconds: float) -> Json:
    say("Supervising. Ctrl-C ends that, and leaves a job running for a later tick to find.")
    shown = None
    while True:
        try:
            result = once()
        except UnreachableError as error:
            warn(f"{error} Trying again.")
        else:
            busy = any(job["outcome"] == "running" for job in result.get("jobs", []))
            stopped = result["status"] in ("finished", "failed", "paused") or result.get("until", 0) is None
            if stopped and not busy:
                return result
            if (lines := status_lines(result, jobs=False)) != shown:
                say("\n".join(shown := lines))
        time.sleep(poll_seconds)
