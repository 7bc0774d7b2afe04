"""The simulators that are fitted in seconds, and the policy that takes a simulator's best action.

Shapes: N states, F features, A actions.
"""

from collections.abc import Callable

import numpy as np

from staticfire.features.linux_scheduler.neighbours import Neighbours
from staticfire.features.linux_scheduler.prompts import ACTIONS
from staticfire.features.linux_scheduler.reward import Outcomes, Reward, applied
from staticfire.features.linux_scheduler.transitions import Numbers, Transitions
from staticfire.features.linux_scheduler.trees import Trees

Simulator = Callable[[Numbers, Numbers], Numbers]
"""From states and actions to the reward's effects."""
_STATES_AT_ONCE = 256
_SMALLEST_FIRST_A = np.abs(ACTIONS).argsort(kind="stable")


def fitted_trees(reward: Reward, known: Transitions) -> Trees:
    return Trees.fitted(known.states_NF, known.actions_N, reward.effects(known.states_NF, Outcomes.of(known)))


def of_outcomes(reward: Reward, outcomes: Callable[[Numbers, Numbers], Outcomes]) -> Simulator:
    return lambda states_NF, actions_N: reward.effects(states_NF, outcomes(states_NF, actions_N))


def fitted(kind: str, reward: Reward, known: Transitions) -> Simulator:
    return fitted_trees(reward, known) if kind == "trees" else of_outcomes(reward, Neighbours(known))


def error_of(simulator: Simulator, reward: Reward, held_out: Transitions) -> float:
    """The root mean square error of the sum of the effects."""
    real_N3 = reward.effects(held_out.states_NF, Outcomes.of(held_out))
    return float(np.sqrt(((simulator(held_out.states_NF, held_out.actions_N) - real_N3).sum(1) ** 2).mean()))


def earned(reward: Reward, simulator: Simulator, states_NF: Numbers, answers_N: Numbers) -> Numbers:
    return reward.total_of(simulator(states_NF, applied(answers_N)), answers_N)


def action_rewards(reward: Reward, simulator: Simulator, states_NF: Numbers) -> Numbers:
    """(N, A), for each of ACTIONS."""
    parts = np.split(states_NF, range(_STATES_AT_ONCE, len(states_NF), _STATES_AT_ONCE))
    rewards = [earned(reward, simulator, each.repeat(len(ACTIONS), 0), np.tile(ACTIONS, len(each))) for each in parts]
    return np.concatenate(rewards).reshape(-1, len(ACTIONS))


def greedy(reward: Reward, simulator: Simulator) -> Callable[[Numbers], Numbers]:
    """Of equally good actions, it takes the smallest."""

    def actions(states_NF: Numbers) -> Numbers:
        return ACTIONS[_SMALLEST_FIRST_A[action_rewards(reward, simulator, states_NF)[:, _SMALLEST_FIRST_A].argmax(1)]]

    return actions
