"""The flags of train_distill, its metrics, and how its models are evaluated. No torch here."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Share, flag
from staticfire.config.results import Metric, Metrics
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.vocabulary import Vocabulary
from staticfire.evaluation.kinds import EvaluationFlags, ModelKind
from staticfire.models.saved import SavedModel

DISTILLED_KIND = "a teacher's answers"


class DistillFlags(Flags):
    """Distillation (part of the recipe)."""

    max_new_tokens: Annotated[Count, Field(le=2**16)] = 512
    """The most tokens of an answer. Default: 512, or 4,096 for a teacher that thinks."""
    answer_batch: Annotated[Count, Field(le=4096)] = 128
    """The prompts that the teacher answers, and that are saved, together."""
    on_policy: Share = 0.0
    """The share of steps that train on the student's own samples, and not on the teacher's answers."""
    beta: Share = 0.0
    """The divergence: 0 is the forward KL, 1 the reverse KL, and between them the Jensen-Shannon divergence."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Both models' logits are divided by this in the loss. Above 1, the teacher's second choices count more."""
    text_only: bool = False
    """Learn the teacher's text and not its distribution, as a student with another tokenizer does."""

    @model_validator(mode="after")
    def _text_has_no_divergence(self) -> Self:
        if self.text_only and self.for_distributions:
            raise ValueError(f"{self.for_distributions} is for the teacher's distribution. Drop it, or --text-only.")
        return self

    @property
    def for_distributions(self) -> str | None:
        """Returns a flag that was changed although only a student with the teacher's tokenizer can use it."""
        names = ("on_policy", "beta", "temperature")
        changed = (name for name in names if getattr(self, name) != DistillFlags.model_fields[name].default)
        return next(map(flag, changed), None)


def shares_tokens(teacher: Vocabulary, student: Vocabulary) -> bool:
    """Returns whether the teacher's tokens mean the same to the student, the one that ends an answer included."""
    return teacher.has_tokens_of(student) and teacher.end_of_answer in student.stop_ids


class DistilledKind(ModelKind):
    examples = DISTILLED_KIND
    has_held_out_answers = False

    def held_out(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Corpus:
        if not config.data:
            raise InputError(
                f"The held-out prompts of {config.run} have no answers. Its result has its agreement with the teacher. "
                "To measure both on labelled rows, give --data, --metric and --against with the teacher."
            )
        return super().held_out(config, found, workspace)


_ANSWERS = "Answers that are the teacher's"
_TOKENS = "Tokens that are the teacher's"
METRICS = [
    Metric("val_loss", "nats a token", title="Loss", variant="held out"),
    Metric("distill_loss", "nats a token", title="Loss", variant="training", held_out=False),
    Metric("val_agreement", higher_is_better=True, title=_ANSWERS, variant="after"),
    Metric("base_agreement", higher_is_better=True, title=_ANSWERS, variant="before"),
    Metric("val_token_agreement", higher_is_better=True, title=_TOKENS, variant="after"),
    Metric("base_token_agreement", higher_is_better=True, title=_TOKENS, variant="before"),
    *(
        Metric(f"{model}_{unit}_per_1000", title=f"{title} for 1,000 answers", variant=model)
        for unit, title in (("seconds", "Seconds"), ("usd", "USD"))
        for model in ("student", "teacher")
    ),
]


def distilled_lines(metrics: Metrics) -> list[str]:
    def change(name: str) -> str:
        before = metrics.get(f"base_{name}")
        return f"{metrics[f'val_{name}']:.1%}" + ("" if before is None else f" (before: {before:.1%})")

    lines = [
        f"On {metrics['val_prompts']:,.0f} held-out prompts, the student agrees with the teacher in "
        f"{change('agreement')} of the answers, and in {change('token_agreement')} of the tokens."
    ]
    if cut := metrics.get("val_truncated"):
        lines.append(f"{cut:.0%} of the teacher's answers reached --max-new-tokens, so their ends were not taught.")
    for model in ("student", "teacher"):
        if seconds := metrics.get(f"{model}_seconds_per_1000"):
            usd = metrics.get(f"{model}_usd_per_1000")
            price = f", or {usd:.2g} USD at Modal's prices for such a device" if usd else ""
            lines.append(f"1,000 answers take the {model} {seconds:,.1f} s here{price}.")
    return lines
