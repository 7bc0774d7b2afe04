"""Choosing, on the validation split, a strategist's simulator, its teacher and the features of its prompt.

Shapes: N training states, V validation states, F features, A actions.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from staticfire.config.console import say, warn
from staticfire.features.linux_scheduler.prompts import DecilePrompt, decile_edges
from staticfire.features.linux_scheduler.simulators import (
    Simulator,
    action_rewards,
    earned,
    error_of,
    fitted,
    fitted_trees,
    greedy,
)
from staticfire.features.linux_scheduler.spec import MethodFlags, StrategistSpec
from staticfire.features.linux_scheduler.transitions import FEATURES, Numbers, TransitionSet
from staticfire.features.linux_scheduler.trees import Trees

_MOST_STATES = 2000
_MOST_FEATURES = 3
_LEAST_GAIN = 0.02
"""What a further feature's token must gain, as a share of the simulator's best lead over a constant."""


@dataclass(frozen=True)
class Teaching:
    spec: StrategistSpec
    teacher: Callable[[Numbers], Numbers]
    trees: Trees | None = None


def choose(spec: StrategistSpec, method: MethodFlags, data: TransitionSet) -> Teaching:
    """Decides what `method` leaves open. `spec` has the rule and the reward."""
    reward = spec.reward
    states_VF = data.val.at_most(_MOST_STATES).states_NF
    trees = fitted_trees(reward, data.train)
    simulators: dict[str, Simulator] = {"trees": trees, "neighbours": fitted("neighbours", reward, data.train)}
    errors = {name: error_of(each, reward, data.val) for name, each in simulators.items()}
    best = min(errors, key=errors.__getitem__)
    say(f"Error of each simulator's reward on the validation split: {_listed(errors)}. Judging by {best}.")

    # The judge has seen no training row, so a teacher gains nothing from its own simulator's mistakes.
    judge = fitted(best, reward, data.val)
    teachers = {name: greedy(reward, each) for name, each in simulators.items()} | {"rule": spec.rule.actions}
    rewards = {name: float(earned(reward, judge, states_VF, each(states_VF)).mean()) for name, each in teachers.items()}
    teacher = max(rewards, key=rewards.__getitem__) if method.teacher == "auto" else method.teacher
    # GRPO ends near its simulator's best actions. The error says little of those, being mostly the state's share.
    simulator = max(simulators, key=rewards.__getitem__) if method.simulator == "auto" else method.simulator
    ceiling = max(rewards.values())
    rewards["constant"] = float(action_rewards(reward, judge, states_VF).mean(0).max())
    say(f"Reward of each policy there: {_listed(rewards)}. The teacher is {teacher}, and the simulator {simulator}.")
    if ceiling <= rewards["constant"]:
        warn(
            "No teacher beats the best constant on the validation split, so a strategist is unlikely to. The data may "
            "be too little, or under this reward the best action may not depend on the state."
        )

    facts = {"teacher": teacher, "simulator": simulator, "simulator_errors": errors, "teacher_rewards": rewards}
    spec = dataclasses.replace(spec, window_ms=data.window_ms, **facts)  # type: ignore[arg-type]
    if method.prompt == "deciles":
        edges = _telling_deciles(spec, simulators[simulator], data.train.at_most(_MOST_STATES).states_NF, states_VF)
        say(f"The prompt gives the decile of {', '.join(edges)}.")
        spec = dataclasses.replace(spec, deciles=edges, max_new_tokens=1)
    return Teaching(spec, teachers[teacher], trees)


def _telling_deciles(
    spec: StrategistSpec, simulator: Simulator, states_NF: Numbers, states_VF: Numbers
) -> dict[str, list[float]]:
    """Chooses the prompt's features one by one, for as long as a table of the best action by decile earns more."""
    rewards_NA, rewards_VA = (action_rewards(spec.reward, simulator, each) for each in (states_NF, states_VF))
    edges = {name: decile_edges(states_NF[:, at]) for at, name in enumerate(FEATURES)}

    def earnings(names: list[str]) -> float:
        actions_V = np.full(len(states_VF), rewards_NA.mean(0).argmax())
        for count in range(1, len(names) + 1):  # deciles that no training state has keep the action of their beginning
            prompt = DecilePrompt({name: edges[name] for name in names[:count]})
            cells_N, cells_V = (prompt.digits(each) @ 10 ** np.arange(count) for each in (states_NF, states_VF))
            np.add.at(sums_CA := np.zeros((10**count, rewards_NA.shape[1])), cells_N, rewards_NA)
            actions_V = np.where(np.isin(cells_V, cells_N), sums_CA.argmax(1)[cells_V], actions_V)
        return float(rewards_VA[np.arange(len(actions_V)), actions_V].mean())

    chosen: list[str] = []
    least = _LEAST_GAIN * (rewards_VA.max(1).mean() - earnings([]))
    while len(chosen) < _MOST_FEATURES:
        longer = max(([*chosen, name] for name in reversed(FEATURES) if name not in chosen), key=earnings)
        if chosen and earnings(longer) - earnings(chosen) <= least:
            break
        chosen = longer
    return {name: edges[name] for name in chosen}


def _listed(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in figures.items())
