"""One tick: look at the job, carry its work to the store, and launch the next.

Only supervisors write to the store, and jobs never do. Any number of supervisors may run at once, or die at any line.
"""

from staticfire.campaign.context import Context
from staticfire.campaign.decide import Launch, decide
from staticfire.campaign.launching import launch
from staticfire.campaign.preparing import data_for_raised_target, is_large, prepared_record
from staticfire.campaign.spec import Campaign
from staticfire.campaign.state import State
from staticfire.campaign.transfers import own_tokens, parent_tokens
from staticfire.campaign.watching import watch
from staticfire.config.console import hushed, say
from staticfire.config.errors import InputError
from staticfire.runs.folder import RunRecord
from staticfire.train.identity import resumed
from staticfire.train.targets import retargeted


def supervise(site: Context) -> State:
    state = site.store.read()
    if not state or not (state.record or (state.failure and state.recipe == site.campaign.recipe)):
        state = _begin(site, state)
    require_same_recipe(site.campaign, state)
    if job := state.leased:
        state = watch(site, job, state)
    for job in state.jobs:
        if job.outcome != "running" and not job.cleared and site.sees(job):
            state = site.settle(job) or state
    if state.record and state.recipe != site.campaign.recipe and not state.leased:
        state = _raise_target(site, state)
    elif state.record and state.preparing and state.recipe == site.campaign.recipe:  # the target was put back
        state = site.update(lambda state: state.but(preparing=False))
    for _ in site.platforms:  # each that fails hands over to the next
        if not (
            state.wants_job and isinstance(offer := decide(site.campaign, state, site.clock(), site.platforms), Launch)
        ):
            break
        state = launch(site, offer.platform)
    return state


def _begin(site: Context, earlier: State | None) -> State:
    """Bad data is a failure that is stored, or every tick would prepare it again."""
    site.cargo.require_unused_store()
    spec, sizes = site.campaign.spec, {"steps": 0, "tokens_per_step": 0, "save_seconds": 0}
    empty = State.model_validate(sizes | {"id": "", "recipe": site.campaign.recipe, "record": {}})
    try:
        record = None
        if (earlier and earlier.preparing) or is_large(spec.config()):
            if not earlier:
                site.store.replace(empty)  # unless another has come first
            site.update(lambda state: state if state.record else state.but(failure="", recipe=empty.recipe))
            tokens = own_tokens(spec, parent_tokens(spec, site.cargo.workspace))
            try:
                record = prepared_record(site, spec.config().given() | {"tokens": tokens})
            finally:
                earlier = site.update(lambda state: state)
            if not record or earlier.record:
                return earlier
        state = site.cargo.begin(record) if record else site.cargo.begin()
    except InputError as error:
        state = empty.but(failure=str(error))
    if earlier:
        kept = {name: getattr(earlier, name) for name in ("cron_usd", "preparations", "paused")}
        state = state.but(revision=earlier.revision + 1, **kept)
    if not (earlier and earlier.record):
        site.store.replace(state)  # unless another has come first
    return site.update(lambda state: state)


def _raise_target(site: Context, seen: State) -> State:
    if (data := data_for_raised_target(site, with_raised_target(site.campaign, seen))) is None:
        return site.update(lambda state: state)

    def raised(state: State) -> State:
        if state.leased or (data and (state.step, state.recipe) != (seen.step, seen.recipe)):
            return state
        return (state := with_raised_target(site.campaign, state)).but(record=state.record | data)

    say(f"The target is raised to {(state := site.update(raised)).steps:,} steps.")
    return state


def require_same_recipe(campaign: Campaign, state: State) -> None:
    """A higher target is no other recipe."""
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
    """As for a run: the steps so far stay as they were, and the rate moves to the curve of the new target."""
    require_same_recipe(campaign, state)
    if not state.record or state.recipe == campaign.recipe:
        return state
    record, asked = (
        RunRecord.model_validate(state.record),
        campaign.spec.config(tokens=own_tokens(campaign.spec, state.parent_tokens)),
    )
    with hushed():
        record = retargeted(record, asked, resumed(asked, record), record.train_tokens, state.step, 0)
    assert record.schedule
    checkpoints = [
        each.but(finished=each.finished and record.schedule.steps == state.steps) for each in state.checkpoints
    ]
    changes = {"recipe": campaign.recipe, "steps": record.schedule.steps, "checkpoints": tuple(checkpoints)}
    return state.but(record=record.model_dump(mode="json"), **changes)
