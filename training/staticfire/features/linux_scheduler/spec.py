"""strategist.json: a strategist's prompt, and what it was trained against. It lies in its data and its model."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.config.flags import Flags
from staticfire.config.storage import read_json, write_json
from staticfire.features.linux_scheduler.prompts import NUMBERS, DecilePrompt, Prompt
from staticfire.features.linux_scheduler.reward import REWARDS, Reward
from staticfire.features.linux_scheduler.transitions import SWITCHES, WAIT, Numbers, TransitionSet

_ACTIONS = (-0.6, -0.3, 0.1)
_OTHERWISE = 0.05


@dataclass(frozen=True)
class Rule:
    """A hand-written policy of three thresholds. The defaults are KernelX's, for waits of microseconds."""

    high_wait: float = 15
    high_switches: float = 10
    low_wait: float = 3

    @classmethod
    def fitted(cls, states_NF: Numbers) -> "Rule":
        """Fits the thresholds so that each of the rule's four actions takes about a quarter of the rows."""
        high_wait = np.quantile(states_NF[:, WAIT], 3 / 4)
        states_NF = states_NF[states_NF[:, WAIT] <= high_wait]
        high_switches = np.quantile(states_NF[:, SWITCHES], 2 / 3)
        low_wait = np.median(states_NF[states_NF[:, SWITCHES] <= high_switches, WAIT])
        return cls(*(float(f"{value:.3g}") for value in (high_wait, high_switches, low_wait)))

    def actions(self, states_NF: Numbers) -> Numbers:
        wait_N = states_NF[:, WAIT]
        switches_N = states_NF[:, SWITCHES]
        matches = [wait_N > self.high_wait, switches_N > self.high_switches, wait_N < self.low_wait]
        return np.select(matches, _ACTIONS, _OTHERWISE)


class RuleFlags(Flags):
    """The warm start's rule (part of the recipe)."""

    high_wait: float | None = None
    """A wt_us above this gives -0.6. Without it: 15, or fitted."""
    high_switches: float | None = None
    """Otherwise, a csw above this gives -0.3. Without it: 10, or fitted."""
    low_wait: float | None = None
    """Otherwise, a wt_us below this gives 0.1, and the rest get 0.05. Without it: 3, or fitted."""
    fit_rule: bool | None = None
    """Fit the thresholds that are not given to the data. Without it: if record_transitions made the data."""

    def rule(self, data: TransitionSet) -> Rule:
        fit = data.recorded if self.fit_rule is None else self.fit_rule
        usual = vars(Rule.fitted(data.train.states_NF) if fit else Rule())
        return Rule(**usual | {name: value for name in usual if (value := getattr(self, name)) is not None})


class MethodFlags(Flags):
    """Prompt, teacher, simulator and objective (part of the recipe)."""

    prompt: Literal["deciles", "numbers"] = "deciles"
    """A digit for each of the most telling features, and an answer of one token. Or all ten numbers, and a number."""
    teacher: Literal["auto", "trees", "neighbours", "rule"] = "auto"
    """What labels the warm start's rows. auto takes the best on the validation split, or a rule that flags shape."""
    simulator: Literal["auto", "trees", "neighbours"] = "auto"
    """What GRPO trains against. auto takes the one whose best actions earn most on the validation split."""
    objective: Literal["auto", "ratios", "changes"] = "auto"
    """The reward's formula. auto takes ratios, unless the data lacks them or a scale is given."""


WORLD_KIND = "outcomes"
STRATEGIST_KIND = "actions"
"""The kinds of examples of a world model and of a strategist."""
SPEC_FILE = "strategist.json"
SPEC_VERSION = 2
WARM_START_FILE = "warm_start.safetensors"
WORLD_FOLDER = "world_model"


@dataclass(frozen=True)
class StrategistSpec:
    rule: Rule
    reward: Reward
    feature_names: list[str]
    max_new_tokens: int
    # Version 2. The repr names prepared data that users have stored, so these stay out of it.
    deciles: dict[str, list[float]] | None = field(default=None, repr=False)
    window_ms: float | None = field(default=None, repr=False)
    """The counters' window, as in `TransitionSet`."""
    teacher: str = field(default="rule", repr=False)
    simulator: str = field(default="neighbours", repr=False)
    teacher_rewards: dict[str, float] = field(default_factory=dict, repr=False)
    simulator_errors: dict[str, float] = field(default_factory=dict, repr=False)

    @property
    def prompt(self) -> Prompt:
        return DecilePrompt(self.deciles) if self.deciles else NUMBERS

    @property
    def judge(self) -> str:
        """The kind of simulator that was the most accurate."""
        return min(self.simulator_errors, key=self.simulator_errors.__getitem__, default=self.simulator)

    def require_comparable(self, data: TransitionSet) -> None:
        """Checks other data for an evaluation: refuses missing log ratios, and warns of a different window."""
        if self.reward.objective == "ratios" and not data.has_ratios:
            raise InputError("This strategist's reward needs log ratios, which the data lacks. Give a new recording.")
        if self.window_ms != data.window_ms:
            own, other = (
                f"a window of {ms:g} ms" if ms else "a task's life" for ms in (self.window_ms, data.window_ms)
            )
            warn(
                f"The strategist learnt from counters over {own}, and this data's run over {other}. That handicaps it."
            )

    @classmethod
    def read(cls, folder: Path) -> "StrategistSpec":
        stored = read_json(folder / SPEC_FILE, SPEC_VERSION)
        rule = Rule(**stored["rule"])
        reward = REWARDS[stored.get("objective", "changes")](**stored["reward"])
        rest = {name: stored[name] for name in list(cls.__dataclass_fields__)[2:] if name in stored}
        return cls(rule, reward, **rest)

    def write(self, folder: Path) -> None:
        own = {"format_version": SPEC_VERSION, "objective": self.reward.objective}
        write_json(folder / SPEC_FILE, own | dataclasses.asdict(self))
