"""Policies side by side: in a simulator, or live on the recorder's workload.

Shapes: N states, F features.
"""

import random
import time
from collections.abc import Callable, Mapping

import numpy as np
from scipy import stats

from training.console import progress
from training.data.transitions import WAIT, Numbers
from training.scheduling.episodes import episode
from training.scheduling.neighbours import Neighbours
from training.scheduling.policy import is_valid
from training.scheduling.reward import Outcomes, Reward, applied
from training.storage import Json

Answering = Callable[[Numbers], Numbers]
"""States to answers, of which NaN is one that does not parse."""
_CONSTANTS = np.arange(-10, 11) / 10


def best_constant(reward: Reward, simulator: Neighbours, states_NF: Numbers) -> float:
    """Chosen in the simulator that judges it, which favours it."""

    def mean_reward(action: float) -> float:
        actions_N = np.full(len(states_NF), action)
        return float(reward.total(states_NF, actions_N, simulator(states_NF, actions_N)).mean())

    return float(max(_CONSTANTS, key=mean_reward))


def simulated(policies: Mapping[str, Answering], reward: Reward, simulator: Neighbours, states_NF: Numbers) -> Json:
    figures = {}
    for name, answer in policies.items():
        answers_N = answer(states_NF)
        figures[name] = _figures(reward, states_NF, answers_N, simulator(states_NF, applied(answers_N)))
    return _compared(figures)


def live(policies: Mapping[str, Answering], reward: Reward, seconds: float, seed: int) -> Json:
    """In each round, every policy governs all tasks of the same workload, in a random order. Two rounds at least."""
    rounds: list[dict[str, Numbers]] = []
    started = time.monotonic()
    with progress("Live trial", seconds) as show:
        while len(rounds) < 2 or time.monotonic() - started < seconds:
            workload = f"trial/{seed}/{len(rounds)}"
            order = random.Random(workload).sample(list(policies), len(policies))
            rounds.append({name: _episode_figures(policies[name], reward, workload) for name in order})
            show(time.monotonic() - started, f"{len(rounds)} rounds")
    return _compared({name: np.array([each[name] for each in rounds]) for name in policies})


def _episode_figures(answer: Answering, reward: Reward, workload: str) -> Numbers:
    answers = []

    def decide(states_NF: Numbers) -> Numbers:
        answers.append(answer(states_NF))
        return applied(answers[0])

    taken, _ = episode(workload, decide)
    return _figures(reward, taken.states_NF, answers[0], Outcomes.of(taken)).mean(0)


def _figures(reward: Reward, states_NF: Numbers, answers_N: Numbers, outcomes: Outcomes) -> Numbers:
    """Each state's reward, validity, action and next wait."""
    waits_N = outcomes.next_NKF[..., WAIT].mean(1)
    return np.column_stack(
        [reward.total(states_NF, answers_N, outcomes), is_valid(answers_N), applied(answers_N), waits_N]
    )


def _compared(figures: Mapping[str, Numbers]) -> Json:
    """Rows are paired across the policies, so the first one's lead has a narrower interval than a reward has."""
    first, policies = next(iter(figures.values()))[:, 0], {}
    for name, rows in figures.items():
        means, lead = rows.mean(0).tolist(), first - rows[:, 0]
        policies[name] = dict(zip(("reward", "valid", "action", "wait_us"), means, strict=True)) | {
            "reward_interval": _interval(rows[:, 0]),
            "policy_lead": float(lead.mean()),
            "policy_lead_interval": _interval(lead),
        }
    return {"samples": len(first), "policies": policies}


def _interval(values: Numbers) -> list[float] | None:
    """Student's, at 95%."""
    if len(values) < 2:
        return None
    half = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return [float(values.mean() - half), float(values.mean() + half)]
