"""A sweep's flags, and the trials that they describe."""

import itertools
import math
import re
import shlex
import warnings
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from staticfire.cloud.stage import Stage, find_stage
from staticfire.config.errors import InputError
from staticfire.config.extras import require_installed
from staticfire.config.flags import Count, Flags, Text, build_config, flag, no_such_flag
from staticfire.config.storage import Json
from staticfire.engine.flags import RunFlags
from staticfire.grading.flags import BUILT_INS, MetricFlags
from staticfire.train.config import RunConfig

MOST_TRIALS = 99
DEFAULT_STAGE = "train_diffusion"
WHOLE_SWEEP = ("run", "max_usd", "dry_run", "fresh")
"""Flags of the trials' stage that a sweep takes for itself."""
_NOT_FOR_TRIALS = ("budget", "hours", "finish", "rollback", "pause_at", "nodes", "hf_repo", "publish")
_RANGE = re.compile(r"(.+)\.\.([^:]+)(:log)?")


def _space(value: object) -> object:
    """Reads "lr=0.001,0.003 batch=8..64:log". In a file, a table has such texts, or lists."""
    if isinstance(value, str):
        words = [word.partition("=") for word in shlex.split(re.sub(r"\s*(=|,|\.\.(?!/))\s*", r"\1", value))]
        if not (words and all(values for _, _, values in words)) or len({name for name, _, _ in words}) < len(words):
            raise ValueError('name each flag once, with its values, as in "lr=0.001,0.003 batch=8,16"')
        value = {name: values for name, _, values in words}
    return (
        {name.lstrip("-").replace("-", "_"): each for name, each in value.items()} if isinstance(value, dict) else value
    )


def trial_stage(name: str) -> Stage[Any, Any]:
    if not (stage := find_stage(name)).trains:
        raise InputError(f"A sweep needs a stage that trains on the loop, such as train_sft. {name} does not.")
    return stage


class SweepFlags(Flags):
    """Sweep (--run, --max-usd, --dry-run and --fresh apply to all of it, and the other flags to each trial)."""

    model_config = ConfigDict(extra="allow")

    stage: Text = DEFAULT_STAGE
    """The training stage of the trials. Give its flags too."""
    vary: Annotated[dict[str, str | list[Any]], BeforeValidator(_space), Field(min_length=1)]
    """A grid, as in "lr=0.001,0.003 batch=8,16". With --trials, also ranges, as in "lr=1e-4..1e-1:log"."""
    trials: Annotated[Count, Field(ge=2, le=MOST_TRIALS)] | None = None
    """Draw this many, in place of the whole grid."""
    metric: Text | None = None
    """The held-out metric that ranks the trials, or a function for their own --metric. Without it: the main one."""
    halving: bool = True
    """Go on with the best third after 20% of the target, and again after 50%. --no-halving finishes every trial."""
    parallel: Count = 4
    """On Modal, the most trials that run at once. A volume is meant for five writers, and the conductor is one."""

    @model_validator(mode="after")
    def _sound_flags(self) -> Self:
        if taken := [name for name in _NOT_FOR_TRIALS if name in self.shared()]:
            raise ValueError(
                f"A sweep has no {flag(taken[0])}. --max-usd caps it, and `export` publishes its best run."
            )
        if fixed := [name for name in self.vary if name in trial_stage(self.stage).config.run_flags.model_fields]:
            raise ValueError(f"{flag(fixed[0])} is no part of the recipe, so it cannot vary.")
        if twice := [name for name in self.vary if name in self.shared()]:
            raise ValueError(f"{flag(twice[0])} is given, and is in --vary too. Drop one.")
        return self

    def shared(self) -> Json:
        """Returns the flags of the trials' stage, as they were given."""
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}

    def tracked(self) -> Json:
        """Returns the trials' own --metric, if the sweep's names a function. They are then ranked by its accuracy."""
        is_function = self.metric in BUILT_INS or ".py:" in (self.metric or "")
        takes = issubclass(trial_stage(self.stage).config, MetricFlags)
        return {"metric": self.metric} if is_function and takes else {}

    def whole(self) -> RunFlags:
        """Returns the shared flags that do not concern the recipe, validated."""
        kind = trial_stage(self.stage).config.run_flags
        return build_config(kind, {k: v for k, v in self.shared().items() if k in kind.model_fields} | self.tracked())

    def config_of(self, values: Json) -> RunConfig:
        """Returns the config of the trial with these values, without the flags that the sweep takes for itself."""
        flags = {name: value for name, value in self.shared().items() if name not in WHOLE_SWEEP}
        return build_config(trial_stage(self.stage).config, flags | self.tracked() | values)

    def draw(self) -> list[Json]:
        """Returns the values of each trial, checked. The same flags give the same trials."""
        words = [word for name, value in self.shared().items() for word in (flag(name), str(value))]
        known = {name for group in trial_stage(self.stage).flag_groups(words) for name in group.model_fields}
        if unknown := [name for name in self.vary if name not in known]:
            raise InputError(f"--vary: {no_such_flag(flag(unknown[0]), known)}")
        drawn = self._sampled(self.trials) if self.trials else self._grid()
        checked = [{name: self.config_of(values).given().get(name) for name in values} for values in drawn]
        if len(distinct := [each for at, each in enumerate(checked) if each not in checked[:at]]) < 2:
            raise InputError("--vary gives only one trial. Give several values, as in lr=0.001,0.003.")
        return distinct

    def _grid(self) -> list[Json]:
        if ranges := [name for name, values in self.vary.items() if _range(values)]:
            raise InputError(f"--vary has a range for {ranges[0]}. Say how many values to draw, with --trials.")
        lists = [_listed(values) for values in self.vary.values()]
        if (count := math.prod(map(len, lists))) > MOST_TRIALS:
            raise InputError(
                f"The grid has {count:,} trials, and a sweep takes {MOST_TRIALS}. Draw some with --trials."
            )
        return [dict(zip(self.vary, values, strict=True)) for values in itertools.product(*lists)]

    def _sampled(self, count: int) -> list[Json]:
        """Draws trials from a scrambled Sobol sequence, which covers the ranges more evenly than chance does."""
        require_installed("--trials", "optuna")
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.QMCSampler(scramble=True, seed=0)
        study = optuna.create_study(sampler=sampler)
        space = {name: self._distribution(name) for name in self.vary}
        drawn = []
        for _ in range(count + 1):  # the first only shows the sampler the space
            study.tell(trial := study.ask(space), 0.0)
            drawn.append({k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in trial.params.items()})
        return drawn[1:]

    def _distribution(self, name: str) -> Any:
        from optuna import distributions

        if not (found := _range(self.vary[name])):
            return distributions.CategoricalDistribution([str(value) for value in _listed(self.vary[name])])
        others = {
            key: (ends[1] if (ends := _range(values)) else _listed(values)[0]) for key, values in self.vary.items()
        }
        low, high = (self.config_of(others | {name: end}).given()[name] for end in found.group(1, 2))
        numbers = [
            float(end) for end in (low, high) if not isinstance(end, bool) and re.fullmatch(r"-?[\d.e+-]+", str(end))
        ]
        if len(numbers) < 2 or numbers[0] >= numbers[1] or (found[3] and numbers[0] <= 0):
            raise InputError(f"--vary {name}={found[0]}: a range goes up from one number to another, above 0 for :log.")
        whole = all(re.fullmatch(r"-?\d+", str(end)) for end in (low, high))
        if whole:
            return distributions.IntDistribution(int(low), int(high), log=bool(found[3]))
        return distributions.FloatDistribution(*numbers, log=bool(found[3]))


def _range(values: str | list[Any]) -> re.Match[str] | None:
    return _RANGE.fullmatch(values) if isinstance(values, str) and "/" not in values else None


def _listed(values: str | list[Any]) -> list[Any]:
    return values.split(",") if isinstance(values, str) else values
