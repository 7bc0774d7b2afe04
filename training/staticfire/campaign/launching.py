"""Launching a job: take the lease and reserve its cost, deliver its files, see that the lease still holds, start."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from staticfire.campaign import changes
from staticfire.campaign.context import Context
from staticfire.campaign.decide import GRACE_SECONDS, Launch, decide
from staticfire.campaign.platforms.platform import JobRequest, Platform
from staticfire.campaign.spec import Campaign, PlatformSpec
from staticfire.campaign.state import Job, State
from staticfire.campaign.transfers import input_names
from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, StaticfireError, UnreachableError
from staticfire.config.hub import StorageFullError
from staticfire.config.storage import DamagedError


def launch(site: Context, on: PlatformSpec) -> State:
    platform, taken = site.platforms[on.name], list[Job]()
    try:
        quota = platform.quota()
    except StaticfireError as error:
        return _refused(site, on.name, error)

    def lease(state: State) -> State:
        """Decided again on the latest state, so that of two supervisors one launches."""
        taken.clear()
        state, now = state.with_standing(on.name, quota=quota) if quota else state, site.clock()
        if state.wants_job and isinstance(offer := decide(site.campaign, state, now, [on.name]), Launch):
            state = changes.leasing(state, offer, now, site.host if on.kind == "local" else None)
            taken.append(state.jobs[-1])
        return state

    state = site.update(lease)
    if not taken:
        return state
    job, order = taken[0], _order(site.campaign, taken[0], state)
    say(f"Launching job {job.id} on {on.name} from step {job.from_step:,}, for up to {job.seconds / 3600:.3g} hours.")
    with site.cargo.scratch() as scratch, _beating(site, job):
        run = _checkpoint(site, job, state, scratch)
        try:
            platform.deliver(order, run, site.cargo.find_input)
        except StaticfireError as error:
            _unstarted(site, job, error)
            return _refused(site, on.name, error)
    state = site.note(job, heartbeat=site.clock())
    if not changes.holds_lease(state, job):
        return state
    return _start(site, platform, order) or state


def _checkpoint(site: Context, job: Job, state: State, scratch: Path) -> Path:
    """If it does not arrive, no platform is at fault and none could do better. The tick ends."""
    try:
        run = site.cargo.run_to_continue(state, scratch)
    except StorageFullError as error:  # the Hub then refuses downloads too
        _unstarted(site, job, error)
        site.update(lambda latest: latest.but(failure=latest.job(job.id).note))
        raise
    except (DamagedError, UnreachableError) as error:
        if isinstance(error, DamagedError):
            damage = str(error)
            site.update(lambda latest: changes.doubting(latest, state.checkpoints[-1], damage))
        _unstarted(site, job, error)
        raise UnreachableError(f"The checkpoint did not arrive, so nothing was launched: {error}") from error
    if state.checkpoints and state.checkpoints[-1].damage:
        site.update(lambda latest: changes.trusting(latest, state.checkpoints[-1]))
    return run


def _start(site: Context, platform: Platform, order: JobRequest) -> State | None:
    """A start that fails may have started the job all the same. It is given up only once it is known to be absent."""
    job = order.job
    try:
        platform.start(order)
    except StaticfireError as error:
        try:
            absent = platform.look(job).phase == "absent"
        except StaticfireError:
            absent = False
        if absent:
            site.note(job, outcome="lost", note=str(error))
            state = _refused(site, job.platform, error)
            return site.settle(state.job(job.id)) or state
        warn(f"{error} The job may have started all the same.")
    return None


def _unstarted(site: Context, job: Job, error: StaticfireError) -> None:
    site.note(job, outcome="lost", note=str(error), usd=0.0, seconds=0.0, settled=True)


def _refused(site: Context, platform: str, error: StaticfireError) -> State:
    warn(f"{platform}: {error}")
    now, lasting = site.clock(), isinstance(error, InputError)
    return site.update(lambda state: changes.failing(site.campaign, state, platform, str(error), now, lasting))


def _order(campaign: Campaign, job: Job, state: State) -> JobRequest:
    own = campaign.spec.config().run_flags
    flags = {name: value for name, value in campaign.spec.flags.items() if name in own.model_fields}
    pause_at = job.deadline - state.save_seconds - min(job.seconds / 10, 600)
    inputs, hung_seconds = input_names(state.record), 60 * campaign.spec.hung_minutes
    assembled = state.record["data_name"] if state.record.get("sources") else None
    return JobRequest(job, str(campaign.spec.stage), flags | {"run": job.id}, pause_at, inputs, hung_seconds, assembled)


@contextmanager
def _beating(site: Context, job: Job) -> Iterator[None]:
    """Through a long upload, so that no other supervisor takes the launch for a dead one."""
    over = threading.Event()

    def beat() -> None:
        while not over.wait(GRACE_SECONDS / 4):
            try:
                site.note(job, heartbeat=site.clock())
            except StaticfireError as error:  # the next may pass, and the lease is checked before the start
                warn(f"Could not renew the lease: {error}")

    (heart := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        heart.join()
