"""What Modal's cron costs a campaign, and ending it when the campaign has ended."""

import time

from staticfire.campaign.context import Context
from staticfire.campaign.decide import UNRECORDED_CRON_USD, week_start
from staticfire.campaign.platforms.on_modal import LATEST_JOB_KEY
from staticfire.campaign.spec import Campaign
from staticfire.campaign.state import State
from staticfire.cloud.on_modal import shared_dict, stop_deployed_app
from staticfire.config.console import say
from staticfire.config.storage import Json
from staticfire.costs.host import cron_host
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Prices

_USUAL_TICK_SECONDS = STARTUP_SECONDS + 30


def usd_per_second_of_a_tick(campaign: Campaign) -> float:
    prices = Prices(**{name: usd for name, usd in campaign.prices.items() if name in ("core", "gib")})
    return prices.host_usd_per_second(cron_host())


def usd_per_second_over_time(campaign: Campaign) -> float:
    from croniter import croniter

    times = croniter(campaign.spec.schedule, start := time.time())
    span = max(times.get_next(float) for _ in range(100)) - start
    return 100 * _USUAL_TICK_SECONDS * usd_per_second_of_a_tick(campaign) / span


def charge_tick(campaign: Campaign, site: Context | None, seconds: float, last: bool = False) -> None:
    """Without a `site`, whose store may be what failed, a later tick records it. Only one tick runs at a time."""
    shared, key = shared_dict(), f"cron-usd/{campaign.spec.name}"
    usd = (shared.get(key) or 0.0) + (STARTUP_SECONDS + seconds) * usd_per_second_of_a_tick(campaign)
    shared.put(key, usd)
    if site and (last or usd >= UNRECORDED_CRON_USD / 2):
        week = int(week_start(site.clock()))
        site.update(lambda state: state.but(cron_usd=state.cron_usd | {week: state.cron_usd.get(week, 0) + usd}))
        shared.put(key, 0.0)


def why_it_ends(campaign: Campaign, state: State, status: Json) -> str | None:
    """Nothing but a person can move such a campaign on."""
    if campaign.spec.recurring or any(job.outcome == "running" for job in state.jobs):
        return None
    if status["status"] in ("finished", "failed", "out_of_budget"):
        return f"the campaign is {status['status'].replace('_', ' ')}"
    return None


def end_cron(campaign: Campaign, why: str) -> None:
    """Modal cannot drop only a schedule, so this stops the deployed app, and with it this container."""
    name, deadline = shared_dict().get(LATEST_JOB_KEY) or ("", 0)
    if name != campaign.spec.name and deadline > time.time():
        say(f"The cron stays for now, because campaign {name} may have a job in this app.")
        return
    say(f"Stopping the cron, because {why}. `staticfire deploy` starts it again.")
    stop_deployed_app()
