"""Deciding, and the supervisor in a simulated world."""

import math
from collections import Counter

import pytest

from staticfire.campaign import changes
from staticfire.campaign.decide import WEEK, Launch, Wait, decide, is_hung, week_start
from staticfire.campaign.spec import Campaign, Spec
from staticfire.campaign.state import Quota, Saved, State
from staticfire.campaign.status import status_of, when
from tests.standins.simulated_campaign import HOUR, KAGGLE_HOURS, TOKENS, World

MONDAY = week_start(1.8e9)
PLATFORMS = [{"kind": "kaggle"}, {"kind": "modal", "gpu": "L4"}, {"kind": "local", "hours_per_week": 5}]
SPEC = Spec(name="c", stage="s", tokens=10**9, store="x", platforms=PLATFORMS, max_usd=10, weekly_usd=4)
CAMPAIGN = Campaign(spec=SPEC, recipe="", usd_per_second={"kaggle": 0, "modal-L4": 1 / HOUR, "local": 0})
NEW = State(id="c", recipe="", record={"id": "r"}, steps=100, tokens_per_step=1, save_seconds=10)
ALL = list(CAMPAIGN.usd_per_second)


def played(state, now, usable=ALL):
    """The offers up to the first wait, each used in full."""
    offers = []
    while isinstance(offer := decide(CAMPAIGN, state, now, usable), Launch):
        state = changes.leasing(state, offer, now, None)
        state = state.with_job(state.jobs[-1].id, outcome="ended", settled=True)
        offers.append((offer.platform.name, round(offer.seconds / HOUR, 1)))
        now += offer.seconds
    return state, offers, offer


def test_platforms_take_turns_in_order_and_limits_reset():
    assert when(MONDAY) == "2027-01-11 00:00 UTC"
    assert decide(CAMPAIGN, NEW, MONDAY, ALL).platform.name == "kaggle"
    used = NEW.with_standing("kaggle", quota=Quota(seconds_left=0, seconds_a_week=HOUR, resets=MONDAY + 5 * 24 * HOUR))
    state, offers, wait = played(used, MONDAY)
    assert (offers, wait.until, wait.for_money) == ([("modal-L4", 4), ("local", 5)], MONDAY + 5 * 24 * HOUR, True)
    assert f"waits until {when(wait.until)}" in status_of(CAMPAIGN, state, MONDAY + 10 * HOUR, ALL)["message"]
    assert decide(CAMPAIGN, state, wait.until, ALL).seconds == HOUR
    for week, hours in [(1, 4), (2, 2)]:
        state, offers, wait = played(state, MONDAY + week * WEEK, ["modal-L4"])
        assert offers == [("modal-L4", hours)]
    assert (wait.until, state.usd()) == (math.inf, pytest.approx(10))
    assert status_of(CAMPAIGN, state, MONDAY + 3 * WEEK, ["modal-L4"])["status"] == "out_of_budget"


def test_a_job_under_a_weekly_limit_ends_with_its_week():
    assert decide(CAMPAIGN, NEW, MONDAY - HOUR, ["modal-L4"]).seconds == HOUR


def test_failures_back_off_and_only_refusals_everywhere_stop_it():
    state = NEW
    for seconds in (300, 600, 1200):
        state = changes.failing(CAMPAIGN, state, "kaggle", "No GPU.", MONDAY, refused=True)
        assert decide(CAMPAIGN, state, MONDAY, ["kaggle"]) == Wait(MONDAY + seconds, "kaggle backs off after: No GPU")
    assert decide(CAMPAIGN, state, MONDAY, ALL).platform.name == "modal-L4"
    for refused in (False, True):
        assert not state.failure
        for name in ALL[1:] * 3:
            state = changes.failing(CAMPAIGN, state, name, "Broken.", MONDAY, refused)
    assert state.failure == "kaggle: No GPU. modal-L4: Broken. local: Broken."
    assert changes.resuming(state).wants_job


def test_a_kernel_is_hung_only_after_its_deadline_and_a_job_without_the_lease_changes_nothing():
    job = (state := changes.leasing(NEW, decide(CAMPAIGN, NEW, MONDAY, ALL), MONDAY, None)).leased
    assert [is_hung(CAMPAIGN, job, MONDAY + hours * HOUR, False) for hours in (11, 12)] == [False, True]
    assert is_hung(CAMPAIGN, job, MONDAY + HOUR, True)
    state = changes.losing(CAMPAIGN, state, job, "It hung.", MONDAY)
    state = changes.leasing(state, decide(CAMPAIGN, state, MONDAY, ALL), MONDAY, None)
    assert changes.accepting(state, job, Saved(name="late", step=99), 3) == state


def test_only_the_same_damage_thrice_goes_back_a_checkpoint_and_never_to_zero():
    state = NEW.but(checkpoints=(Saved(name="a", step=1), Saved(name="b", step=2)))
    for damage, step in zip("xyzzzzzz", [2, 2, 2, 2, 1, 1, 1, 1], strict=True):
        assert not state.failure
        assert (state := changes.doubting(state, state.checkpoints[-1], damage)).step == step
    assert "is damaged" in state.failure


@pytest.mark.parametrize(
    "seeds", [range(40), *(pytest.param(range(n, n + 480), marks=pytest.mark.slow) for n in (40, 520))], ids=str
)
def test_simulated_campaigns_finish_within_every_limit(seeds):
    faults = Counter()
    for seed in seeds:
        world = World(seed).run()
        spec, modal = world.campaign.spec, world.clouds["modal-H100"]
        mondays = [week_start(world.began) + week * WEEK for week in range(int((world.now - world.began) // WEEK) + 3)]
        weekly = [modal.seconds_in_week(monday) * modal.rate for monday in mondays]
        assert world.state.tokens >= TOKENS
        assert max(weekly) <= spec.weekly_usd, seed
        assert sum(weekly) <= min(spec.max_usd, world.state.usd() + 1e-9), seed
        for name, hours in (KAGGLE_HOURS | {"local": 40}).items():
            if cloud := world.clouds.get(name):
                assert max(map(cloud.seconds_in_week, mondays)) <= hours * HOUR + 1e-3, (seed, name)
        faults.update(world.faults)
    assert faults.keys() >= {"preemption", "hang", "outage", "damaged upload", "overlap", "kill", "lost answer"}
