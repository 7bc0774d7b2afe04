"""The simulators that are fitted in seconds, and the policy that takes a simulator's best action.

Shapes: N states, K neighbours, F features, A actions.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from staticfire.features.linux_scheduler.prompts import ACTIONS
from staticfire.features.linux_scheduler.reward import Outcomes, Reward, applied
from staticfire.features.linux_scheduler.transitions import COUNTERS, Numbers, Transitions, logged, plain
from staticfire.features.linux_scheduler.trees import Trees

_MOST_NEIGHBOURS = 32


class Neighbours:
    def __init__(self, known: Transitions) -> None:
        self._known = known
        self._count = min(math.isqrt(len(known)), _MOST_NEIGHBOURS)
        inputs = np.column_stack([known.states_NF, known.actions_N])
        varies = np.ptp(inputs, axis=0) > 0
        self._scales = varies / np.where(varies, inputs.std(0), 1)
        # The action counts as much as the whole state. As one of eleven, it would hardly change the neighbours.
        self._scales[-1] *= math.sqrt(max(varies[:-1].sum(), 1))
        self._tree = KDTree(inputs * self._scales)

        # How much of a difference in a feature lasts into the next state: all for a counter, and else as measured.
        before, after = (values - values.mean(0) for values in (known.states_NF, known.next_NF))
        spread = np.where(varies[:-1], (before**2).mean(0), 1)
        self._lasting_F = ((before * after).mean(0) / spread * varies[:-1]).clip(0, 1)
        self._lasting_F[COUNTERS] = 1

    def __call__(self, states_NF: Numbers, actions_N: Numbers) -> Outcomes:
        known = self._known
        asked = np.column_stack([states_NF, actions_N]) * self._scales
        nearest_NK = self._tree.query(asked, list(range(1, self._count + 1)))[1]
        difference_NKF = plain(states_NF)[:, None] - plain(known.states_NF[nearest_NK])
        next_NKF = plain(known.next_NF[nearest_NK]) + self._lasting_F * difference_NKF
        return Outcomes(logged(next_NKF), known.others_N[nearest_NK]).beside(known, nearest_NK)


Simulator = Callable[[Numbers, Numbers], Numbers]
"""A function from states and actions to the reward's effects."""
_STATES_AT_ONCE = 256
_SMALLEST_FIRST_A = np.abs(ACTIONS).argsort(kind="stable")


def fitted_trees(reward: Reward, known: Transitions) -> Trees:
    return Trees.fitted(known.states_NF, known.actions_N, reward.effects(known.states_NF, Outcomes.of(known)))


def of_outcomes(reward: Reward, outcomes: Callable[[Numbers, Numbers], Outcomes]) -> Simulator:
    return lambda states_NF, actions_N: reward.effects(states_NF, outcomes(states_NF, actions_N))


def fitted(kind: str, reward: Reward, known: Transitions) -> Simulator:
    return fitted_trees(reward, known) if kind == "trees" else of_outcomes(reward, Neighbours(known))


def error_of(simulator: Simulator, reward: Reward, held_out: Transitions) -> float:
    """Returns a simulator's root mean square error on the sum of the effects."""
    real_N3 = reward.effects(held_out.states_NF, Outcomes.of(held_out))
    return float(np.sqrt(((simulator(held_out.states_NF, held_out.actions_N) - real_N3).sum(1) ** 2).mean()))


def earned(reward: Reward, simulator: Simulator, states_NF: Numbers, answers_N: Numbers) -> Numbers:
    return reward.total_of(simulator(states_NF, applied(answers_N)), answers_N)


def action_rewards(reward: Reward, simulator: Simulator, states_NF: Numbers) -> Numbers:
    """Returns the simulated reward of each of ACTIONS in each state, (N, A)."""
    parts = np.split(states_NF, range(_STATES_AT_ONCE, len(states_NF), _STATES_AT_ONCE))
    rewards = [earned(reward, simulator, each.repeat(len(ACTIONS), 0), np.tile(ACTIONS, len(each))) for each in parts]
    return np.concatenate(rewards).reshape(-1, len(ACTIONS))


def greedy(reward: Reward, simulator: Simulator) -> Callable[[Numbers], Numbers]:
    """Returns the policy that takes the simulator's best action, and the smallest of equally good ones."""

    def actions(states_NF: Numbers) -> Numbers:
        return ACTIONS[_SMALLEST_FIRST_A[action_rewards(reward, simulator, states_NF)[:, _SMALLEST_FIRST_A].argmax(1)]]

    return actions
