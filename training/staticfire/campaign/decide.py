"""What to do next, as a pure function of the stored state and the clock."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from staticfire.campaign.spec import Campaign, PlatformSpec
from staticfire.campaign.state import Job, State
from staticfire.costs.meter import STARTUP_SECONDS

WEEK = 7 * 24 * 3600
GRACE_SECONDS = 900.0
"""The time allowed for a launch to show on its platform, and for a job to be gone after its deadline."""
UNRECORDED_CRON_USD = 0.02
"""The cron's cost is written to the state in amounts of half this, because on the Hub each write is a commit."""
_FIRST_MONDAY = 4 * 24 * 3600
_OVERHEAD_SECONDS = 2 * STARTUP_SECONDS + 5  # what a job's own cap keeps back


@dataclass(frozen=True)
class Launch:
    platform: PlatformSpec
    seconds: float
    usd: float


@dataclass(frozen=True)
class Wait:
    until: float
    """A Unix time, or infinity if only a person can end the wait."""
    reason: str
    for_money: bool = False


def week_start(now: float) -> float:
    """Returns the Unix time at which this week began: Monday, 00:00 UTC."""
    return (now - _FIRST_MONDAY) // WEEK * WEEK + _FIRST_MONDAY


def decide(campaign: Campaign, state: State, now: float, usable: Collection[str]) -> Launch | Wait:
    """Returns whether to launch or wait, for a started campaign with no job. Only `usable` platforms are tried."""
    offers = {each.name: _offer(campaign, state, now, each) for each in campaign.spec.platforms if each.name in usable}
    if launch := next((offer for offer in offers.values() if isinstance(offer, Launch)), None):
        return launch
    waits = {name: offer for name, offer in offers.items() if isinstance(offer, Wait)}
    return Wait(
        min((wait.until for wait in waits.values()), default=math.inf),
        "; ".join(f"{name} {wait.reason}" for name, wait in waits.items()) or "no platform can be used from here",
        any(wait.for_money for wait in waits.values()),
    )


def is_hung(campaign: Campaign, job: Job, now: float, has_heartbeat: bool) -> bool:
    silent = has_heartbeat and now - job.heartbeat > 60 * campaign.spec.hung_minutes
    return silent or now > job.deadline + GRACE_SECONDS


def shortest_session(campaign: Campaign, state: State) -> float:
    return max(60 * campaign.spec.min_session_minutes, 2 * state.save_seconds)


def _offer(campaign: Campaign, state: State, now: float, platform: PlatformSpec) -> Launch | Wait:
    spec = campaign.spec
    standing = state.standing(platform.name)
    monday = week_start(now)
    rate = campaign.usd_per_second[platform.name]
    own = [job for job in state.jobs if job.platform == platform.name]
    # The cron ticks on beside a job, and what that costs reaches the state a little late.
    cron = campaign.cron_usd_per_second
    late = UNRECORDED_CRON_USD * bool(campaign.cron_usd_per_second)
    # Each limit: the seconds that it leaves, and what to say if they are too few.
    limits = [(platform.session_seconds, Wait(math.inf, "has sessions too short to save in"))]
    if rate and spec.max_usd is not None:
        spent = Wait(math.inf, f"has reached max_usd, {spec.max_usd:g} USD", True)
        limits.append(((spec.max_usd - state.usd() - late) / (rate + cron) - _OVERHEAD_SECONDS, spent))
    elif cron and spec.max_usd:  # a free job still needs the cron to collect it
        spent = Wait(math.inf, f"is free, but the cron has reached max_usd, {spec.max_usd:g} USD", True)
        limits.append(((spec.max_usd - state.usd() - late) / cron, spent))
    if weekly := bool(rate) and spec.weekly_usd is not None:
        cap = spec.weekly_usd or 0
        ever = (cap - late) / (rate + cron) - _OVERHEAD_SECONDS >= shortest_session(campaign, state)
        spent = Wait(monday + WEEK if ever else math.inf, f"has reached weekly_usd, {cap:g} USD", True)
        limits.append(((cap - state.usd(monday) - late) / (rate + cron) - _OVERHEAD_SECONDS, spent))
    if hours := platform.hours_per_week:
        ever = hours * 3600 >= shortest_session(campaign, state)
        used = Wait(monday + WEEK if ever else math.inf, f"has used its {hours:g} hours of this week")
        limits.append((hours * 3600 - sum(job.seconds for job in own if job.started >= monday), used))
    if weekly or hours:  # so that every job belongs to one week
        limits.append((monday + WEEK - now, Wait(monday + WEEK, "waits for the new week")))
    if quota := standing.quota:
        limits.append((quota.left_at(now), Wait(max(quota.resets, now), "reports that its quota is used")))

    waits = [wait for seconds, wait in limits if seconds < shortest_session(campaign, state)]
    if now < standing.retry_at:
        waits.append(Wait(standing.retry_at, f"backs off after: {standing.error.rstrip('.')}"))
    if lost := [job for job in own if not job.settled and now < job.deadline + GRACE_SECONDS]:
        waits.append(Wait(lost[-1].deadline + GRACE_SECONDS, "may still be running an earlier job"))
    if waits:
        return max(waits, key=lambda wait: wait.until)
    seconds = min(seconds for seconds, _ in limits)
    return Launch(platform, seconds, (seconds + _OVERHEAD_SECONDS) * rate)
