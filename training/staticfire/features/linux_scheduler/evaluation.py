"""Evaluating a world model, and a strategist beside other policies: in a simulator, or live.

Shapes: N states, F features.
"""

import random
import time
from collections.abc import Callable, Mapping

import numpy as np

from staticfire.config.console import progress, say
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.engine.placement import Where
from staticfire.evaluation.intervals import mean_interval
from staticfire.features.linux_scheduler.advice import Policy, is_valid, spec_of
from staticfire.features.linux_scheduler.episodes import episode
from staticfire.features.linux_scheduler.prompts import ACTIONS
from staticfire.features.linux_scheduler.reward import Outcomes, Reward, applied
from staticfire.features.linux_scheduler.simulators import (
    Neighbours,
    Simulator,
    action_rewards,
    earned,
    fitted,
    fitted_trees,
    greedy,
)
from staticfire.features.linux_scheduler.transitions import WAIT, Numbers, TransitionSet
from staticfire.features.linux_scheduler.trees import Trees
from staticfire.features.linux_scheduler.world_model import WorldModel
from staticfire.models.causal.model import CausalModel
from staticfire.models.saved import SavedModel

Answering = Callable[[Numbers], Numbers]
"""A function from states to answers. An answer that does not parse is NaN."""


def always(action: float) -> Answering:
    return lambda states_NF: np.full(len(states_NF), float(action))


def _best_constant(reward: Reward, simulator: Simulator, states_NF: Numbers) -> float:
    """Returns the best constant action. It is chosen in the simulator that judges it, which favours it."""
    return float(ACTIONS[action_rewards(reward, simulator, states_NF).mean(0).argmax()])


def _simulated(
    policies: Mapping[str, Answering], reward: Reward, judge: Simulator, states_NF: Numbers, waits: Neighbours
) -> Json:
    figures = {}
    for name, answer in policies.items():
        answers_N = answer(states_NF)
        rewards_N = earned(reward, judge, states_NF, answers_N)
        figures[name] = _figures(rewards_N, answers_N, waits(states_NF, applied(answers_N)))
    return _compared(figures)


def live(
    policies: Mapping[str, Answering], reward: Reward, seconds: float, seed: int, window_ms: float | None = None
) -> Json:
    """Compares policies on real tasks, for two rounds or more. In a round, all run one workload in a random order."""
    rounds: list[dict[str, Numbers]] = []
    started = time.monotonic()
    with progress("Live trial", seconds) as show:
        while len(rounds) < 2 or time.monotonic() - started < seconds:
            workload = f"trial/{seed}/{len(rounds)}"
            order = random.Random(workload).sample(list(policies), len(policies))
            rounds.append({name: _episode_figures(policies[name], reward, workload, window_ms) for name in order})
            show(time.monotonic() - started, f"{len(rounds)} rounds")
    return _compared({name: np.array([each[name] for each in rounds]) for name in policies})


def _episode_figures(answer: Answering, reward: Reward, workload: str, window_ms: float | None) -> Numbers:
    answers = []

    def decide(states_NF: Numbers) -> Numbers:
        answers.append(answer(states_NF))
        return applied(answers[0])

    taken, _ = episode(workload, decide, window_ms / 1000, True) if window_ms else episode(workload, decide)
    outcomes = Outcomes.of(taken)
    return _figures(reward.total(taken.states_NF, answers[0], outcomes), answers[0], outcomes).mean(0)


def _figures(rewards_N: Numbers, answers_N: Numbers, outcomes: Outcomes) -> Numbers:
    """Returns each state's reward, validity, action and next wait."""
    waits_N = outcomes.next_NKF[..., WAIT].mean(1)
    return np.column_stack([rewards_N, is_valid(answers_N), applied(answers_N), waits_N])


def _compared(figures: Mapping[str, Numbers]) -> Json:
    """Returns each policy's means, and the first policy's lead. Rows are paired, which narrows the lead's interval."""
    first = next(iter(figures.values()))[:, 0]
    policies = {}
    for name, rows in figures.items():
        means = rows.mean(0).tolist()
        lead = first - rows[:, 0]
        policies[name] = dict(zip(("reward", "valid", "action", "wait_us"), means, strict=True)) | {
            "reward_interval": mean_interval(rows[:, 0]),
            "policy_lead": float(lead.mean()),
            "policy_lead_interval": mean_interval(lead),
        }
        if "constant" in figures:
            gain = rows[:, 0] - figures["constant"][:, 0]
            policies[name] |= {"over_constant": float(gain.mean()), "over_constant_interval": mean_interval(gain)}
    return {"samples": len(first), "policies": policies}


def world_figures(found: SavedModel, data: TransitionSet, rows: int, device: Where, workspace: Workspace) -> Json:
    world = WorldModel(CausalModel.of(found, device, workspace).scorer, found.vocabulary)
    return {"metrics": world.metrics(data.train, data.test.at_most(rows), lambda: None)}


def strategist_figures(
    found: SavedModel,
    data: TransitionSet,
    rows: int,
    device: Where,
    workspace: Workspace,
    live_seconds: float | None,
    seed: int,
) -> Json:
    """Compares a strategist with other policies.

    The judge knows only held-out transitions, so a policy gains nothing from its own simulator's mistakes.
    """
    spec = spec_of(found)
    states_NF = data.test.at_most(rows).states_NF
    held_out = data.val + data.test
    spec.require_comparable(data)
    reward = spec.reward
    judge = fitted(spec.judge, spec.reward, held_out)
    constant = _best_constant(reward, judge, states_NF)
    generator = np.random.default_rng(seed)
    policies: dict[str, Answering] = {"policy": Policy.of(found, device, workspace)}
    if warm_start := Policy.warm_start_of(found, device, workspace):
        policies["warm_start"] = warm_start
    else:
        say("This model has no warm start with it, so the comparison has none.")
    if not (trees := Trees.read(found.base.folder)):
        say("This model has no trees with it, so they are fitted to the data's training split.")
    policies |= {
        "trees": greedy(reward, trees or fitted_trees(reward, data.train)),
        "rule": spec.rule.actions,
        "constant": always(constant),
        "random": lambda states: generator.uniform(-1, 1, len(states)),
    }
    figures: Json = _simulated(policies, reward, judge, states_NF, Neighbours(held_out))
    figures |= {"constant": constant, "judge": spec.judge, "has_trees": bool(trees)}
    metrics = {f"{name}_reward".removeprefix("policy_"): each["reward"] for name, each in figures["policies"].items()}
    figures["metrics"] = metrics | {"valid": figures["policies"]["policy"]["valid"]}
    if live_seconds:  # every constant is the same as doing nothing there, and 0 pays no action term for it
        trial = live(policies | {"constant": always(0)}, reward, live_seconds, seed, spec.window_ms)
        figures["live"] = trial | {"constant": 0.0}
    return figures
