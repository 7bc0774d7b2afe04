"""The results of the scheduler's stages, their text, and how its two kinds of model are evaluated."""

from pathlib import Path
from typing import ClassVar

from staticfire.config.console import Table, table
from staticfire.config.errors import InputError
from staticfire.config.flags import flag
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.evaluation.kinds import READING_FLAGS, Evaluation, EvaluationFlags, ModelKind
from staticfire.features.linux_scheduler.pipeline import beats
from staticfire.features.linux_scheduler.spec import STRATEGIST_KIND, WORLD_KIND, StrategistSpec
from staticfire.features.linux_scheduler.transitions import FEATURES, TransitionSet
from staticfire.models.saved import SavedModel

SAMPLE_TITLES = {"transitions": "Held-out states"}
_POLICIES = {"policy": "GRPO", "warm_start": "Warm start", "trees": "Boosted trees", "rule": "Rule"}
_POLICIES |= {"constant": "Best constant", "random": "Random"}


class TransitionsResult(Result):
    stage: str
    rows: dict[str, int]
    """The number of rows in each split."""
    folder: str | None = None
    action_wait_correlation: float | None = None

    def lines(self) -> list[str]:
        rows = ", ".join(f"{count:,} {name}" for name, count in self.rows.items())
        if self.dry_run:
            return [f"Transitions: {rows}. Nothing was written."]
        note = "`action` or wt_us never varies, so there is nothing to learn."
        if self.action_wait_correlation is not None:
            note = f"The action's correlation with the next wt_us is {self.action_wait_correlation:.2f}."
        return [f"Wrote {self.folder}. Transitions: {rows}.", note]


class WorldEvaluation(Evaluation):
    def tables(self) -> list[Table]:
        return [world_table(self.metrics)]

    def notes(self) -> list[str]:
        return [world_note(self.metrics)]


class StrategistEvaluation(Evaluation):
    samples: int
    policies: dict[str, Json]
    constant: float
    judge: str = "neighbours"
    """The kind of simulator that judged the policies."""
    has_trees: bool = False
    """Whether the trees are the model's own."""
    live: Json | None = None
    """The `samples`, `policies` and `constant` of a live trial."""

    def tables(self) -> list[Table]:
        def cell(figures: Json, name: str) -> str:
            if name not in figures:  # in an evaluation that an earlier release stored
                return "-"
            ends = figures[f"{name}_interval"]
            return f"{figures[name]:.3f}" + (" ({:.3f} to {:.3f})".format(*ends) if ends else "")

        def row(name: str, figures: Json, constant: float) -> list[str]:
            title = _POLICIES[name] + (f", {constant:+g}" if name == "constant" else "")
            gain = "" if name == "constant" else cell(figures, "over_constant")
            lead = "" if name == "policy" else cell(figures, "policy_lead")
            rest = f"{figures['valid']:.1%}", f"{figures['action']:+.2f}", _figure(figures["wait_us"])
            return [title, f"{figures['reward']:.3f}", gain, lead, *rest]

        header = ["Reward", "Over the constant", "GRPO's lead", "Valid", "Mean action", "Next wt_us"]
        return [
            ([title, *header], [row(*each, constant) for each in policies.items()])
            for title, _, policies, constant in self._trials()
        ]

    def notes(self) -> list[str]:
        def verdict(rival: Json) -> str:
            low, high = rival["policy_lead_interval"] or (-1, 1)
            return "beats" if low > 0 else "loses to" if high < 0 else "is within chance of"

        notes = []
        for title, samples, policies, _ in self._trials():
            best = max((name for name in policies if name != "policy"), key=lambda name: policies[name]["reward"])
            others = [name for name in ("constant", "trees") if name in policies and name != best]
            notes.append(
                f"{title}, on {samples}: GRPO {verdict(policies[best])} its best rival ({_POLICIES[best].lower()})."
                + "".join(f" It {verdict(policies[name])} the {_POLICIES[name].lower()}." for name in others)
            )
        if (trees := (self.live or {}).get("policies", self.policies).get("trees")) and verdict(trees) != "beats":
            how = "`advise --policy trees` answers with them." if self.has_trees else "A new run can advise with them."
            notes.append(f"The language model has not beaten the boosted trees. {how}")
        return [*notes, "Intervals are 95%. The simulated ones leave out the simulator's own error."]

    def _trials(self) -> list[tuple[str, str, dict[str, Json], float]]:
        trials = [("Simulated", f"{self.samples:,} held-out states", self.policies, self.constant)]
        if live := self.live:
            constant = live.get("constant", self.constant)
            trials.append(("Live", f"{live['samples']:,} rounds", live["policies"], constant))
        return trials


class WorldKind(ModelKind):
    writes_text = False
    examples: ClassVar[str] = WORLD_KIND
    evaluation: ClassVar[type[Evaluation]] = WorldEvaluation

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        return config.flags_for(found) | ({"data": _transitions(config, workspace).name} if config.data else {})

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        from staticfire.features.linux_scheduler.evaluation import world_figures

        folder = _transitions(config, workspace)
        with config.computing() as placement:
            figures = world_figures(found, TransitionSet.read(folder), config.eval_rows, placement, workspace)
        return WorldEvaluation(data=config.data_label(folder.name), **figures)


class StrategistKind(WorldKind):
    examples = STRATEGIST_KIND
    evaluation = StrategistEvaluation
    has_live_trial = True

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        if config.data:
            data = TransitionSet.read(_transitions(config, workspace))
            StrategistSpec.read(found.base.folder).require_comparable(data)
        return super().prepare(config, found, workspace)

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        from staticfire.features.linux_scheduler.episodes import require_measurable
        from staticfire.features.linux_scheduler.evaluation import strategist_figures

        if config.live_seconds:
            require_measurable()
        data = TransitionSet.read(folder := _transitions(config, workspace))
        with config.computing() as where:
            figures = strategist_figures(
                found, data, config.eval_rows, where, workspace, config.live_seconds, config.seed
            )
        return StrategistEvaluation(data=config.data_label(folder.name), **figures)


def world_table(metrics: Json) -> Table:
    def cell(name: str) -> str:
        return _figure(metrics[name]) if name in metrics else "-"

    rows = [[name, *(cell(f"{name}_{by}error") for by in ("", "unchanged_", "neighbours_"))] for name in FEATURES]
    return ["Mean error", "World model", "Nothing changes", "Neighbours"], rows


def world_note(metrics: Json) -> str:
    note = f"{metrics['parse_rate']:.1%} of {metrics['predicted_rows']:,.0f} held-out answers parse."
    if "wt_us_trees_error" in metrics:
        note += f" Boosted trees miss wt_us by {_figure(metrics['wt_us_trees_error'])}."
    return f"{note} On wt_us it {'beats' if beats('neighbours', metrics) else 'does not beat'} nearest neighbours."


def verdict_lines(verdict: Json, result: Json) -> list[str]:
    """Returns the lines that say whether the pipeline simulates with its world model."""
    if not verdict["stopped_early"]:
        return [f"GRPO {'simulates' if verdict['simulates'] else 'does not simulate'} with it."]
    return [
        *trained_world_lines(result["metrics"]),
        f"So run {result['run']} was stopped at step {result['step']:,} of {result['steps']:,}, and GRPO does not "
        "simulate with it. --simulator world-model trains it to the end all the same, and --fresh starts again.",
    ]


def trained_world_lines(metrics: Json) -> list[str]:
    return [*table(*world_table(metrics)), world_note(metrics)]


def trained_strategist_lines(metrics: Json) -> list[str]:
    trees = f" and the boosted trees {metrics['trees_val_reward']:.3f}" if "trees_val_reward" in metrics else ""
    return [
        f"Held-out reward: {metrics['val_reward']:.3f}, where the rule has {metrics['rule_val_reward']:.3f}{trees}. "
        f"{metrics['val_valid']:.1%} of the answers are valid. `evaluate` compares it in full."
    ]


def _transitions(config: EvaluationFlags, workspace: Workspace) -> Path:
    from staticfire.features.linux_scheduler.corpus import stored_transitions

    if unusable := [flag(name) for name in READING_FLAGS if name in config.given() and name != "encoding"]:
        raise InputError(f"{unusable[0]} does not apply to transitions. Drop it; --eval-rows bounds the work.")
    if config.data:
        return stored_transitions(config.data, config.encoding, workspace)
    return config.own_data(workspace).folder


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
