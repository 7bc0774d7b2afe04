"""The changes to a campaign's state. Each is a pure function, and checks again that it still applies.

A supervisor may have been away for hours between seeing something and writing it. So a change about a job does nothing
unless that job still holds the lease. This keeps a late job or supervisor from overwriting newer work.
"""

from typing import Any

from staticfire.campaign.decide import Launch
from staticfire.campaign.spec import Campaign
from staticfire.campaign.state import Job, Saved, State

MOST_REFUSALS = MOST_BAD_COPIES = 3
_FIRST_BACKOFF_SECONDS = 300
_LONGEST_BACKOFF_SECONDS = 6 * 3600


def holds_lease(state: State, job: Job) -> bool:
    return bool(state.leased and state.leased.id == job.id)


def leasing(state: State, launch: Launch, now: float, host: str | None) -> State:
    """Adds a job that holds the lease. It is charged all it may use up front, so no failure can exceed a cap."""
    job = Job(
        id=f"{state.id}-{len(state.jobs) + 1}",
        platform=launch.platform.name,
        host=host,
        started=now,
        deadline=now + launch.seconds,
        from_step=state.step,
        to_step=state.step,
        usd=launch.usd,
        seconds=launch.seconds,
        heartbeat=now,
        synced=now,
    )
    return state.but(jobs=(*state.jobs, job))


def noting(state: State, job: Job, **changes: Any) -> State:
    return state.with_job(job.id, **changes) if holds_lease(state, job) else state


def accepting(state: State, job: Job, saved: Saved, keep: int) -> State:
    if not holds_lease(state, job) or saved.rank <= state.rank:
        return state
    state = state.with_job(job.id, to_step=saved.step).with_standing(job.platform, failures=0, refusals=0)
    return state.but(checkpoints=(*state.checkpoints, saved)[-keep:])


def doubting(state: State, saved: Saved, damage: str) -> State:
    """Counts a damaged download of the newest checkpoint.

    A bad download damages each copy differently, so damage that repeats is in the store. The campaign then goes back
    one checkpoint, but never to step zero.
    """
    if not state.checkpoints or state.checkpoints[-1].name != saved.name:
        return state
    *earlier, newest = state.checkpoints
    if (count := 1 + newest.bad_copies * (damage == newest.damage)) < MOST_BAD_COPIES:
        return state.but(checkpoints=(*earlier, newest.but(bad_copies=count, damage=damage)))
    if earlier:
        return state.but(checkpoints=tuple(earlier))
    return state.but(failure=f"The last checkpoint in the store, {saved.name}, is damaged. Restore it.")


def trusting(state: State, saved: Saved) -> State:
    sound = (each.but(bad_copies=0, damage="") if each.name == saved.name else each for each in state.checkpoints)
    return state.but(checkpoints=tuple(sound))


def failing(campaign: Campaign, state: State, platform: str, error: str, now: float, refused: bool) -> State:
    """Backs off from a platform that failed. The campaign stops once all platforms keep giving permanent errors."""
    before = state.standing(platform)
    wait = min(_FIRST_BACKOFF_SECONDS * 2 ** min(before.failures, 20), _LONGEST_BACKOFF_SECONDS)
    counts = {"failures": before.failures + 1, "refusals": before.refusals + refused}
    state = state.with_standing(platform, retry_at=now + wait, error=error, **counts)
    standings = {each.name: state.standing(each.name) for each in campaign.spec.platforms}
    if all(standing.refusals >= MOST_REFUSALS for standing in standings.values()):
        return state.but(failure=" ".join(f"{name}: {standing.error}" for name, standing in standings.items()))
    return state


def losing(campaign: Campaign, state: State, job: Job, why: str, now: float) -> State:
    """Marks a job as lost. What it may have used stays charged, until its platform shows otherwise."""
    return failing(campaign, state.with_job(job.id, outcome="lost", note=why), job.platform, why, now, refused=False)


def settling(state: State, job: Job, usd: float, seconds: float) -> State:
    """Replaces a job's reserved money and time with what it really used."""
    if state.job(job.id).settled:
        return state
    return state.with_job(job.id, usd=usd, seconds=min(seconds, job.deadline - job.started), settled=True)


def resuming(state: State) -> State:
    fresh = {name: each.but(failures=0, refusals=0, retry_at=0) for name, each in state.standings.items()}
    return state.but(paused=False, failure="", standings=fresh)
