"""What an action earns, as terms that add up.

Shapes: N answers, K outcomes of each, F features.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from staticfire.config.flags import Flags, Positive
from staticfire.features.linux_scheduler.transitions import (
    EXEC,
    WAIT,
    Numbers,
    RatioTransitions,
    Transitions,
    log_ratios,
    plain,
)

Weight = Annotated[float, Field(ge=0, le=1e6)]
EFFECTS = ("throughput", "wait", "others")
"""The terms that depend on what follows an action."""
TERMS = (*EFFECTS, "action", "range", "bound", "invalid")
_KNEE = 2.0
_MARGIN = 0.1  # above the reward of an answer that does not parse


class Outcomes(NamedTuple):
    next_NKF: Numbers
    others_NK: Numbers

    @classmethod
    def of(cls, taken: Transitions) -> "Outcomes":
        return cls(taken.next_NF[:, None], taken.others_N[:, None]).beside(taken, np.arange(len(taken))[:, None])

    def beside(self, known: Transitions, rows_NK: NDArray[np.intp]) -> "Outcomes":
        """Returns these outcomes with the log ratios of those rows, if the data has them."""
        if not isinstance(known, RatioTransitions):
            return self
        outcomes = RatioOutcomes(*self)
        outcomes.log_ratios_NK2 = known.log_ratios_N2[rows_NK]
        return outcomes


class RatioOutcomes(Outcomes):
    log_ratios_NK2: Numbers


@dataclass(frozen=True)
class Reward:
    """KernelX's reward: CPU time is good, and any rise of a wait is bad."""

    objective: ClassVar[str] = "changes"

    throughput_weight: float
    wait_weight: float
    others_weight: float
    action_weight: float
    range_weight: float
    invalid_reward: float
    exec_scale: float
    wait_scale: float

    def terms(self, states_NF: Numbers, answers_N: Numbers, outcomes: Outcomes) -> dict[str, Numbers]:
        """Returns the reward's terms. An unparsed answer is NaN, and the outcomes are those of `applied(answers_N)`."""
        return self.terms_of(self.effects(states_NF, outcomes), answers_N)

    def effects(self, states_NF: Numbers, outcomes: Outcomes) -> Numbers:
        """Returns the terms that depend on the outcome, (N, 3), in the order of EFFECTS."""
        change_NKF = plain(outcomes.next_NKF) - plain(states_NF)[:, None]
        throughput_N = self.throughput_weight * np.log1p(change_NKF[..., EXEC].clip(0) / self.exec_scale).mean(1)
        others_N = -self.others_weight * outcomes.others_NK.clip(0).mean(1) / self.wait_scale
        return np.column_stack([throughput_N, self.wait_term(states_NF, outcomes.next_NKF), others_N])

    def wait_term(self, states_NF: Numbers, next_NKF: Numbers) -> Numbers:
        return -self.wait_weight * (next_NKF[..., WAIT] - states_NF[:, None, WAIT]).clip(0).mean(1) / self.wait_scale

    def terms_of(self, effects_N3: Numbers, answers_N: Numbers) -> dict[str, Numbers]:
        terms = dict(zip(EFFECTS, effects_N3.T, strict=True)) | {
            "action": -self.action_weight * np.abs(applied(answers_N)),
            "range": self.range_weight * (np.abs(answers_N) <= 1),
        }
        # Below the knee, a total bends towards a floor that it never reaches. Worse outcomes stay worse.
        below_N = np.maximum(self.invalid_reward + _KNEE - sum(terms.values()), 0)
        room = _KNEE - _MARGIN
        terms["bound"] = below_N - room * below_N / (room + below_N)
        parsed_N = ~np.isnan(answers_N)
        return {name: values * parsed_N for name, values in terms.items()} | {
            "invalid": self.invalid_reward * ~parsed_N
        }

    def total(self, states_NF: Numbers, answers_N: Numbers, outcomes: Outcomes) -> Numbers:
        return self.total_of(self.effects(states_NF, outcomes), answers_N)

    def total_of(self, effects_N3: Numbers, answers_N: Numbers) -> Numbers:
        return np.sum(list(self.terms_of(effects_N3, answers_N).values()), axis=0)


class RatioReward(Reward):
    """Proportional fairness among a CPU's tasks: halving a short wait is worth as much as doubling a long one costs.

    A fall counts like a rise, and a task answers for all the others. It has no use for the two scales.
    """

    objective = "ratios"

    def effects(self, states_NF: Numbers, outcomes: Outcomes) -> Numbers:
        assert isinstance(outcomes, RatioOutcomes)
        run_N, others_N = outcomes.log_ratios_NK2.mean(1).T
        wait_N = self.wait_term(states_NF, outcomes.next_NKF)
        return np.column_stack([self.throughput_weight * run_N, wait_N, -self.others_weight * others_N])

    def wait_term(self, states_NF: Numbers, next_NKF: Numbers) -> Numbers:
        return -self.wait_weight * log_ratios(states_NF[:, None, WAIT], next_NKF[..., WAIT]).mean(1)


REWARDS = {kind.objective: kind for kind in (Reward, RatioReward)}


def applied(answers_N: Numbers) -> Numbers:
    """Returns the action that each answer leads to: the nearest in range, and 0 for one that does not parse."""
    return np.nan_to_num(answers_N).clip(-1, 1)


class RewardFlags(Flags):
    """Reward (part of the recipe)."""

    throughput_weight: Weight = 1.0
    """Of the term for CPU time."""
    wait_weight: Weight = 2.0
    """Of the term for the task's own wait."""
    others_weight: Weight = 2.0
    """Of the term for the other tasks' wait, where the data records it."""
    action_weight: Weight = 0.5
    """Times -|action|."""
    range_weight: Weight = 1.0
    """For an action from -1 to 1."""
    invalid_reward: Annotated[float, Field(ge=-1e6, le=0)] = -5.0
    """For an answer that does not parse. Every other answer gets more."""
    exec_scale: Positive | None = None
    """Under `changes`, the nanoseconds of exec_ns that count as 1. Without it: the mean size of a change."""
    wait_scale: Positive | None = None
    """Under `changes`, the microseconds of wt_us that count as 1. Without it: the mean size of a change."""

    def reward(self, train: Transitions, objective: str = "changes") -> Reward:
        sizes_F = np.abs(plain(train.next_NF) - plain(train.states_NF)).mean(0)
        scales = {"exec_scale": self.exec_scale or sizes_F[EXEC], "wait_scale": self.wait_scale or sizes_F[WAIT]}
        settings = {name: getattr(self, name) for name in RewardFlags.model_fields}
        return REWARDS[objective](**settings | {name: float(scale) or 1.0 for name, scale in scales.items()})
