"""Evaluates a model that was tuned on preference pairs, and prints its metrics. Importing this needs no torch."""

from typing import ClassVar

from staticfire.config.console import Table
from staticfire.config.errors import InputError
from staticfire.config.results import Metric
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.chat.sizes import PAIRS
from staticfire.data.corpus.folder import Corpus
from staticfire.data.prepare import Needs
from staticfire.evaluation.kinds import Evaluation, EvaluationFlags, LanguageEvaluation, ModelKind, Score
from staticfire.features.preferences.rows import Pairs
from staticfire.models.base import Base, reopen_base
from staticfire.models.saved import SavedModel, stage_base

_SHARE = "share of pairs"
_DRIFT = "Held-out drift of the log-likelihood"
PREFERENCE_METRICS = (
    Metric("dpo_loss", title="Training loss", variant="DPO", held_out=False),
    Metric("train_accuracy", _SHARE, higher_is_better=True, title="Training preference accuracy", held_out=False),
    Metric("preference_accuracy", _SHARE, higher_is_better=True, title="Held-out preference accuracy"),
    Metric("reward_margin", higher_is_better=True, title="Held-out reward margin"),
    Metric("chosen_drift", "nats an answer", higher_is_better=True, title=_DRIFT, variant="chosen"),
    Metric("rejected_drift", "nats an answer", title=_DRIFT, variant="rejected"),
)
_FIGURES = {
    "preference_accuracy": ("Preference accuracy", ".1%"),
    "reward_margin": ("Reward margin", ".3f"),
    "chosen_drift": ("Drift of the chosen answers, nats", ".2f"),
    "rejected_drift": ("Drift of the rejected answers, nats", ".2f"),
    "likelihood_accuracy": ("Chosen is likelier", ".1%"),
    "base_likelihood_accuracy": ("Chosen is likelier, for the reference", ".1%"),
}


def preference_lines(metrics: Json) -> list[str]:
    return [
        f"Held-out preference accuracy: {metrics['preference_accuracy']:.1%}, with a reward margin of "
        f"{metrics['reward_margin']:.3f}.",
        f"The chosen answer is the likelier in {metrics['likelihood_accuracy']:.1%} of the pairs, and was in "
        f"{metrics['base_likelihood_accuracy']:.1%} before.",
        f"Drift of the log-likelihood: {metrics['chosen_drift']:+.2f} nats a chosen answer, and "
        f"{metrics['rejected_drift']:+.2f} a rejected one.",
    ]


class PreferenceEvaluation(LanguageEvaluation):
    """Holds the metrics on preference pairs, unless the model was given text or conversations to score."""

    unigram_fitted_on: str = ""
    curve: list[Json] = []
    speculative_tokens_per_pass: dict[str, float] | None = None

    def score(self) -> Score:
        """Preference accuracy depends on each model's own reference, so models are compared by their likelihoods."""
        return self._scored("likelihood_accuracy") if "likelihood_accuracy" in self.metrics else super().score()

    def tables(self) -> list[Table]:
        def row(name: str, title: str, form: str) -> list[str]:
            error = self.metrics[f"{name}_se"]
            return [title, f"{self.metrics[name]:{form}}" + ("" if error is None else f" ± {error:{form}}")]

        rows = [row(name, *shown) for name, shown in _FIGURES.items() if name in self.metrics]
        return [(["Metric", "Value"], rows)] if rows else super().tables()

    def notes(self) -> list[str]:
        if "likelihood_accuracy" not in self.metrics:
            return super().notes()
        notes = [f"{self.rows:,} pair(s), with standard errors."]
        if "preference_accuracy" not in self.metrics:
            notes.append("This folder does not name its reference. Evaluate its run for the preference accuracy.")
        return notes


class PreferenceKind(ModelKind):
    examples: ClassVar[str] = PAIRS
    evaluation = PreferenceEvaluation
    measures_rival = False

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        flags = super().prepare(config, found, workspace)
        if config.response_only is None:
            _reference(found, workspace)
            flags.pop("response_only", None)
        return flags

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        from staticfire.features.preferences.task import preference_figures

        if config.response_only is not None:
            return super().measure(config, found, workspace)
        corpus = self.held_out(config, found, workspace)
        reference = _reference(found, workspace)
        with config.computing() as placement:
            sizes = config.eval_tokens, config.micro_batch
            figures = preference_figures(found, reference, corpus, *sizes, placement, workspace)
        return PreferenceEvaluation(data=config.data_label(corpus.name), **figures)

    def held_out(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Corpus:
        try:
            return super().held_out(config, found, workspace)
        except InputError as error:
            if not config.data or config.response_only is not None:
                raise
            advice = "If these are no pairs, give --response-only for conversations, or --no-response-only for text."
            raise InputError(f"{error} {advice}") from error

    def needs(self, config: EvaluationFlags, found: SavedModel) -> Needs:
        needs = super().needs(config, found)
        return Needs(needs.vocabulary, Pairs()) if config.response_only is None else needs


def _reference(found: SavedModel, workspace: Workspace) -> Base | None:
    """Returns the reference model, which is the base that the model was trained from. An export names none."""
    return stage_base(reopen_base(found.about["base"], workspace), workspace) if "base" in found.about else None
