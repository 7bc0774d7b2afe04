"""One tick of a campaign: look at its job, carry that job's work to the store, and launch the next job.

Only supervisors write to the store, and jobs never do. Any number of supervisors may run at once, or die at any line.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from staticfire.campaign import changes
from staticfire.campaign.context import Context
from staticfire.campaign.decide import GRACE_SECONDS, Launch, decide
from staticfire.campaign.platforms.platform import JobRequest, Platform
from staticfire.campaign.preparing import data_for_raised_target, is_large, prepared_record
from staticfire.campaign.spec import Campaign, PlatformSpec
from staticfire.campaign.state import Job, State
from staticfire.campaign.transfers import input_names, own_tokens, parent_tokens
from staticfire.campaign.watching import watch
from staticfire.config.console import hushed, say, warn
from staticfire.config.errors import InputError, StaticfireError, UnreachableError
from staticfire.config.hub import StorageFullError
from staticfire.config.storage import DamagedError
from staticfire.runs.folder import RunRecord
from staticfire.train.targets import retargeted


def launch(context: Context, on: PlatformSpec) -> State:
    platform = context.platforms[on.name]
    taken = list[Job]()
    try:
        quota = platform.quota()
    except StaticfireError as error:
        return _refused(context, on.name, error)

    def lease(state: State) -> State:
        """Takes the lease. It decides again on the latest state, so that only one of two supervisors launches."""
        taken.clear()
        state = state.with_standing(on.name, quota=quota) if quota else state
        now = context.clock()
        if state.wants_job and isinstance(offer := decide(context.campaign, state, now, [on.name]), Launch):
            state = changes.leasing(state, offer, now, context.host if on.kind == "local" else None)
            taken.append(state.jobs[-1])
        return state

    state = context.update(lease)
    if not taken:
        return state
    job = taken[0]
    order = _order(context.campaign, taken[0], state)
    say(f"Launching job {job.id} on {on.name} from step {job.from_step:,}, for up to {job.seconds / 3600:.3g} hours.")
    with context.transfers.scratch() as scratch, _beating(context, job):
        run = _checkpoint(context, job, state, scratch)
        try:
            platform.deliver(order, run, context.transfers.find_input)
        except StaticfireError as error:
            _unstarted(context, job, error)
            return _refused(context, on.name, error)
    state = context.note(job, heartbeat=context.clock())
    if not changes.holds_lease(state, job):
        return state
    return _start(context, platform, order) or state


def _checkpoint(context: Context, job: Job, state: State, scratch: Path) -> Path:
    """Fetches the run to continue. If that fails the tick ends, since no platform is at fault or could do better."""
    try:
        run = context.transfers.run_to_continue(state, scratch)
    except StorageFullError as error:  # the Hub then refuses downloads too
        _unstarted(context, job, error)
        context.update(lambda latest: latest.but(failure=latest.job(job.id).note))
        raise
    except (DamagedError, UnreachableError) as error:
        if isinstance(error, DamagedError):
            damage = str(error)
            context.update(lambda latest: changes.doubting(latest, state.checkpoints[-1], damage))
        _unstarted(context, job, error)
        raise UnreachableError(f"The checkpoint did not arrive, so nothing was launched: {error}") from error
    if state.checkpoints and state.checkpoints[-1].damage:
        context.update(lambda latest: changes.trusting(latest, state.checkpoints[-1]))
    return run


def _start(context: Context, platform: Platform, order: JobRequest) -> State | None:
    """Starts the job. A start that fails may have worked, so the job is given up only once it is known to be absent."""
    job = order.job
    try:
        platform.start(order)
    except StaticfireError as error:
        try:
            absent = platform.look(job).phase == "absent"
        except StaticfireError:
            absent = False
        if absent:
            context.note(job, outcome="lost", note=str(error))
            state = _refused(context, job.platform, error)
            return context.settle(state.job(job.id)) or state
        warn(f"{error} The job may have started all the same.")
    return None


def _unstarted(context: Context, job: Job, error: StaticfireError) -> None:
    context.note(job, outcome="lost", note=str(error), usd=0.0, seconds=0.0, settled=True)


def _refused(context: Context, platform: str, error: StaticfireError) -> State:
    warn(f"{platform}: {error}")
    now = context.clock()
    lasting = isinstance(error, InputError)
    return context.update(lambda state: changes.failing(context.campaign, state, platform, str(error), now, lasting))


def _order(campaign: Campaign, job: Job, state: State) -> JobRequest:
    own = campaign.spec.config().run_flags
    flags = {name: value for name, value in campaign.spec.flags.items() if name in own.model_fields}
    pause_at = job.deadline - state.save_seconds - min(job.seconds / 10, 600)
    inputs = input_names(state.record)
    hung_seconds = 60 * campaign.spec.hung_minutes
    assembled = state.record["data_name"] if state.record.get("sources") else None
    return JobRequest(job, str(campaign.spec.stage), flags | {"run": job.id}, pause_at, inputs, hung_seconds, assembled)


@contextmanager
def _beating(context: Context, job: Job) -> Iterator[None]:
    """Renews the job's heartbeat during a long upload, so that no other supervisor takes the launch for a dead one."""
    over = threading.Event()

    def beat() -> None:
        while not over.wait(GRACE_SECONDS / 4):
            try:
                context.note(job, heartbeat=context.clock())
            except StaticfireError as error:  # the next may pass, and the lease is checked before the start
                warn(f"Could not renew the lease: {error}")

    (heart := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        heart.join()


def supervise(context: Context) -> State:
    state = context.store.read()
    if not state or not (state.record or (state.failure and state.recipe == context.campaign.recipe)):
        state = _begin(context, state)
    require_same_recipe(context.campaign, state)
    if job := state.leased:
        state = watch(context, job, state)
    for job in state.jobs:
        if job.outcome != "running" and not job.cleared and context.sees(job):
            state = context.settle(job) or state
    if state.record and state.recipe != context.campaign.recipe and not state.leased:
        state = _raise_target(context, state)
    elif state.record and state.preparing and state.recipe == context.campaign.recipe:  # the target was put back
        state = context.update(lambda state: state.but(preparing=False))
    for _ in context.platforms:  # each that fails hands over to the next
        if not (
            state.wants_job
            and isinstance(offer := decide(context.campaign, state, context.clock(), context.platforms), Launch)
        ):
            break
        state = launch(context, offer.platform)
    return state


def _begin(context: Context, earlier: State | None) -> State:
    """Prepares the data and stores the first state. Bad data is stored as a failure, or every tick would retry it."""
    context.transfers.require_unused_store()
    spec = context.campaign.spec
    sizes = {"steps": 0, "tokens_per_step": 0, "save_seconds": 0}
    empty = State.model_validate(sizes | {"id": "", "recipe": context.campaign.recipe, "record": {}})
    try:
        record = None
        if (earlier and earlier.preparing) or is_large(spec.config()):
            if not earlier:
                context.store.replace(empty)  # unless another has come first
            context.update(lambda state: state if state.record else state.but(failure="", recipe=empty.recipe))
            tokens = own_tokens(spec, parent_tokens(spec, context.transfers.workspace))
            try:
                record = prepared_record(context, spec.config().given() | {"tokens": tokens})
            finally:
                earlier = context.update(lambda state: state)
            if not record or earlier.record:
                return earlier
        state = context.transfers.begin(record) if record else context.transfers.begin()
    except InputError as error:
        state = empty.but(failure=str(error))
    if earlier:
        kept = {name: getattr(earlier, name) for name in ("cron_usd", "preparations", "paused")}
        state = state.but(revision=earlier.revision + 1, **kept)
    if not (earlier and earlier.record):
        context.store.replace(state)  # unless another has come first
    return context.update(lambda state: state)


def _raise_target(context: Context, seen: State) -> State:
    if (data := data_for_raised_target(context, with_raised_target(context.campaign, seen))) is None:
        return context.update(lambda state: state)

    def raised(state: State) -> State:
        if state.leased or (data and (state.step, state.recipe) != (seen.step, seen.recipe)):
            return state
        return (state := with_raised_target(context.campaign, state)).but(record=state.record | data)

    say(f"The target is raised to {(state := context.update(raised)).steps:,} steps.")
    return state


def require_same_recipe(campaign: Campaign, state: State) -> None:
    """Refuses a recipe that differs from the one that the campaign began with. Only the token target may rise."""
    if not state.record or state.recipe == campaign.recipe:
        return
    tokens = state.parent_tokens + (state.record["config"].get("tokens") or 0)
    if campaign.recipe_with(tokens) != state.recipe:
        raise InputError(
            f"The campaign {campaign.spec.name} began with another stage or recipe. Put those back, or give it "
            "another name. Caps, platforms and intervals may change, and the target may rise."
        )
    if (campaign.spec.tokens or 0) < tokens:
        raise InputError(
            f"The campaign {campaign.spec.name} has a target of {tokens:,} tokens, which can only be raised."
        )


def with_raised_target(campaign: Campaign, state: State) -> State:
    """Returns the state under the new target. Past steps stay, and the learning rate moves to the new schedule."""
    require_same_recipe(campaign, state)
    if not state.record or state.recipe == campaign.recipe:
        return state
    record = RunRecord.model_validate(state.record)
    asked = campaign.spec.config(tokens=own_tokens(campaign.spec, state.parent_tokens))
    with hushed():
        record = retargeted(record, asked, state.step, 0)
    assert record.schedule
    checkpoints = [
        each.but(finished=each.finished and record.schedule.steps == state.steps) for each in state.checkpoints
    ]
    changes = {"recipe": campaign.recipe, "steps": record.schedule.steps, "checkpoints": tuple(checkpoints)}
    return state.but(record=record.model_dump(mode="json"), **changes)
