"""Looking after the job that holds the lease: its heartbeat, its checkpoints, its end, and taking the lease away."""

from staticfire.campaign import changes
from staticfire.campaign.context import Context
from staticfire.campaign.decide import GRACE_SECONDS, Launch, decide, is_hung
from staticfire.campaign.platforms.platform import JobStatus, ReportsProgress
from staticfire.campaign.state import Job, State
from staticfire.config.console import say, warn
from staticfire.config.errors import StaticfireError
from staticfire.config.hub import RateLimitedError, StorageFullError
from staticfire.config.storage import DamagedError, Json

_OUT_OF_SIGHT_SECONDS = 2 * 3600


def watch(context: Context, job: Job, state: State) -> State:
    try:
        now = context.clock()
        sight = context.platform_of(job).look(job)
        if sight.phase == "running":
            return _running(context, job, sight, state, now)
        if sight.phase == "ended":
            return _ended(context, job, sight, state)
        return _give_up(context, job, "Its launch never showed.") if now - job.heartbeat > GRACE_SECONDS else state
    except RateLimitedError:  # the store is at fault and not the job, and it would refuse to note that too
        raise
    except StorageFullError as error:
        # No other platform could do better, so the job keeps its lease, and its work stays on its platform.
        warn(failure := str(error))
        return context.update(lambda state: state.but(failure=failure) if changes.holds_lease(state, job) else state)
    except StaticfireError as error:
        warn(str(error))
        return _out_of_sight(context, job, str(error))


def ask_to_stop(context: Context, job: Job) -> None:
    """Asks the job to save and end, if its platform can pass that on. A later tick collects its work."""
    try:
        context.platform_of(job).stop(job, force=False)
    except StaticfireError as error:
        warn(f"{error} A later tick asks it to stop.")


def reported_progress(context: Context, state: State | None) -> Json:
    """Returns the running job's own report of its progress, to add to a status, if its platform passes that on."""
    job = state.leased if state else None
    if not job or not isinstance(platform := context.platforms.get(job.platform), ReportsProgress):
        return {}
    try:
        progress = platform.progress(job)
    except StaticfireError as error:
        warn(f"The job's progress is unknown. {error}")
        return {}
    if not progress:
        return {}
    # Silence does not cost the lease. It may be only the log that is stuck, and the job's work would be thrown away.
    silent = context.clock() - progress.time > 60 * context.campaign.spec.hung_minutes
    return {"progress": progress._asdict() | {"silent": silent}}


def _running(context: Context, job: Job, sight: JobStatus, state: State, now: float) -> State:
    spec = context.campaign.spec
    visible = context.platform_of(job).has_heartbeat
    # Seldom, because on the Hub each write is a commit.
    if sight.beat != job.beat and now - job.heartbeat > 60 * spec.hung_minutes / 4:
        state = context.note(job, heartbeat=now, beat=sight.beat, unreachable_since=None)
    elif job.unreachable_since:
        state = context.note(job, unreachable_since=None)
    hung = is_hung(context.campaign, job := state.job(job.id), now, visible)
    if visible and (hung or now - job.synced > 60 * spec.sync_minutes):
        try:
            _carry(context, job, state)
        except DamagedError as error:  # the job may have pruned it meanwhile
            warn(f"{error}. That copy does not count.")
        state = context.note(job, synced=now)
    if hung:
        return _give_up(context, job, "It hung.")
    if state.paused:
        ask_to_stop(context, job)
    return state


def _ended(context: Context, job: Job, sight: JobStatus, state: State) -> State:
    try:
        _carry(context, job, state)
    except DamagedError as error:
        warn(f"{error}. The next tick fetches it again, or an earlier checkpoint.")
        return context.note(job, bad_copies=job.bad_copies + 1)
    now = context.clock()
    result = sight.result or {"status": "interrupted", "message": "It ended without a word."}
    note = result.get("error") or result.get("message", "")
    failed = result["status"] == "failed"

    def change(state: State) -> State:
        if not changes.holds_lease(state, job):
            return state
        state = changes.settling(
            state.with_job(job.id, outcome="ended", note=note), job, sight.usd, sight.lived(job, now)
        )
        if result.get("reason") == "diverged":
            return state.but(failure=note)
        if failed or (state.job(job.id).to_step == job.from_step and not (state.finished or state.paused)):
            return changes.failing(context.campaign, state, job.platform, note or "It made no progress.", now, failed)
        return state

    say(f"Job {job.id} on {job.platform} has ended: {result['status']}. {note}".rstrip())
    return context.update(change)


def _carry(context: Context, job: Job, state: State) -> None:
    if state.checkpoints:  # a supervisor may have died before it had pruned, and the upload may need that room
        context.transfers.prune(state)
    with context.transfers.scratch() as scratch:
        saved = context.transfers.collect(context.platform_of(job).run_files(job, scratch), job, state, scratch)
    if saved:
        state = context.update(
            lambda state: changes.accepting(state, job, saved, context.campaign.spec.keep_checkpoints)
        )
        if saved in state.checkpoints:
            say(f"Stored and verified step {saved.step:,} of {state.steps:,}, from {job.platform}.")
            context.transfers.prune(state)


def _give_up(context: Context, job: Job, why: str) -> State:
    """Takes the lease from the job, unless it has had a heartbeat since it was looked at."""

    def change(state: State) -> State:
        silent = changes.holds_lease(state, job) and state.jobs[-1].heartbeat == job.heartbeat
        return changes.losing(context.campaign, state, job, why, context.clock()) if silent else state

    if (state := context.update(change)).job(job.id).outcome == "lost":
        warn(f"Job {job.id} on {job.platform} has lost its lease. {why}")
    return state


def _out_of_sight(context: Context, job: Job, why: str) -> State:
    """Notes that the job cannot be reached. It is given up only after hours, and if another platform can take over."""
    now = context.clock()
    platform = context.platforms.get(job.platform)
    overdue = not platform or platform.has_heartbeat or now > job.deadline + GRACE_SECONDS
    others = [name for name in context.platforms if name != job.platform or not context.sees(job)]

    def change(state: State) -> State:
        if not changes.holds_lease(state, job):
            return state
        if (since := state.jobs[-1].unreachable_since) is None:
            return state.with_job(job.id, unreachable_since=now)
        if (
            overdue
            and now - since > _OUT_OF_SIGHT_SECONDS
            and isinstance(decide(context.campaign, state, now, others), Launch)
        ):
            return changes.losing(context.campaign, state, job, why, now)
        return state

    return context.update(change)
