"""Budgets on a simulated clock, and the schedule's corrections."""

import itertools
import random

import pytest

from staticfire.engine.flags import RecipeFlags
from staticfire.engine.schedule import Schedule
from tests.standins.simulated_budget import SimulatedRun


def test_a_budget_run_always_finishes_never_overspends_and_uses_most_of_its_money():
    outcomes = [SimulatedRun(seed).run() for seed in range(200)]
    assert all(each.finished for each in outcomes)
    assert all(each.billed_usd <= each.ledger_usd <= each.budget for each in outcomes)
    assert sum(each.ledger_usd >= 0.85 * each.budget for each in outcomes) >= 180
    assert sum(each.preemptions for each in outcomes) > 200
    assert all(each.rates[-1] < 0.25 for each in outcomes), "the rate must have decayed"


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["linear", "cosine", "restarts"])
def test_corrections_leave_past_steps_alone_and_end_the_decay_at_the_new_target(decay):
    for seed in range(40):
        draw, schedule, step = random.Random(seed), Schedule.plan(RecipeFlags(decay=decay), 400), 0
        while (step := step + draw.randint(1, 90)) < schedule.steps - 20:
            past = [schedule.factor(at) for at in range(step + 1)]
            schedule = schedule.corrected(step, step + draw.randint(60, 400) // (1 + step // 400) + 20)
            assert [schedule.factor(at) for at in range(step + 1)] == pytest.approx(past)
            if step > 1500:
                break
        rates = [schedule.factor(at) for at in range(schedule.steps)]
        assert all(0 <= rate <= 1 for rate in rates)
        if decay == "linear":
            after_the_peak = rates[rates.index(max(rates)) :]
            assert all(a >= b for a, b in itertools.pairwise(after_the_peak))
            assert rates[-1] < 0.05
