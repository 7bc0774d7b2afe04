"""Train a model on its own answers to prompts, by GRPO with a built-in reward or your own function."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self, cast

from pydantic import Field, model_validator

from staticfire.cloud.workflows import training_stage
from staticfire.config.flags import Count
from staticfire.config.results import Metric, Metrics
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.prepare import Needs, is_prepared_name
from staticfire.data.preview import Preview
from staticfire.engine.workload import Workload
from staticfire.evaluation.accuracy import RewardKind
from staticfire.features.rewards.config import AnsweredPrompts, TrackingBuilder, TrackingConfig
from staticfire.grading.corpus import PromptCorpus, stored_functions
from staticfire.grading.flags import PolicyFlags, Rewards, with_files
from staticfire.models.causal.workload import Dimensions
from staticfire.models.saved import cached_values
from staticfire.train.builders import AdapterBuilder
from staticfire.train.config import LONGEST_ROW, AdapterConfig
from staticfire.train.job import TrainingJob, Trial

if TYPE_CHECKING:
    from staticfire.features.rewards.task import RewardTask

_SHARE_OF_LR = 0.2
_PROMPT_TOKENS = 1024
_THINKING_TOKENS = 4096


class Config(PolicyFlags, AdapterConfig, TrackingConfig):
    """Rewards (part of the recipe)."""

    stage: ClassVar[str] = "train_grpo"
    one_device: ClassVar[bool] = True
    other_sources: ClassVar[tuple[str, ...]] = ("reward",)

    reward: Rewards | None = None
    """exact, number, math, json or FILE.py:FUNCTION. Several add up, as in "number r.py:brief=0.2". It is needed."""
    batch: Annotated[Count, Field(le=2**20)] | None = None
    """Prompts in one optimiser step, each with its --generations answers. Without it: 8."""
    seq_len: Annotated[Count, Field(ge=2, le=LONGEST_ROW)] | None = None
    """The most tokens of a prompt and its answer. Without it: what the longest prompt needs."""
    eval_tokens: Count = 65_536
    """An evaluation answers the held-out prompts that have about this many tokens, with the longest answers."""

    @model_validator(mode="after")
    def _reward_with_its_data(self) -> Self:
        if self.reward and is_prepared_name(self.data):
            raise ValueError("Prepared prompts hold the reward that they were prepared with. Give the rows themselves.")
        return self

    def source(self) -> Json:
        reward = with_files(self.reward, lambda file: str(Path(file).expanduser().absolute()))
        return super().source() | ({"reward": reward} if reward else {})


class PromptData(AnsweredPrompts):
    config: Config

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(self.vocabulary(tokenizing), builder=PromptCorpus(self.config.reward))

    def longest_answer(self, data: Preview) -> int:
        return _longest_answer(self.job, data)


def _longest_answer(job: TrainingJob, data: Preview) -> int:
    """Returns the token limit of an answer. Each step waits for its longest, so the default is below inference's."""
    config = cast(Config, job.config)
    if "max_new_tokens" in config.given() or not job.base:
        return config.max_new_tokens
    wanted = max(2 * data.longest_reference, _THINKING_TOKENS if job.base.thinks else config.max_new_tokens)
    return min(wanted, Dimensions.of(job.base).context // 2)


class GrpoBuilder(AdapterBuilder, TrackingBuilder):
    config: Config
    needs_chat_template = True
    has_usual_loss = False

    def for_data(self, data: Preview) -> TrainingJob:
        if "max_new_tokens" in self.config.given():
            return super().for_data(data)
        return self.job.with_flags(max_new_tokens=_longest_answer(self.job, data)).task.for_data(data)

    def defaults(self) -> Json:
        seq_len = min(Dimensions.of(self.base).context, _PROMPT_TOKENS + self.config.max_new_tokens)
        return super().defaults() | {"batch": 8, "seq_len": seq_len}

    def default_epochs(self) -> float | None:
        return 1

    def default_lr(self) -> float:
        return float(f"{super().default_lr() * _SHARE_OF_LR:.2g}")

    def workload(self) -> Workload:
        """Returns a step's cost if all answers reach the limit. A micro-batch's prompts are answered at once."""
        work = super().workload()
        row = work.row_tokens or work.seq_len
        group = row + (self.config.generations - 1) * min(self.config.max_new_tokens, row)
        cached = self.config.generations * cached_values(self.base)
        sampling = self.config.generations * 24 * work.vocab_size + 4 * cached * work.seq_len
        return dataclasses.replace(
            work,
            # Sampling and the reference are forward passes, which cost half of what training a frozen base does.
            flops_per_token=work.flops_per_token * (2 if self.config.beta else 1.5) * group / row,
            saved_bytes_per_token={item: max(each, item * cached) for item, each in work.saved_bytes_per_token.items()},
            serial_passes=self.config.max_new_tokens + self.config.generations,
            other_weight_bytes=sampling + 4 * work.parameters * bool(self.config.beta and self.config.all_weights),
        )

    def own_metrics(self, corpus: Corpus) -> list[Metric]:
        names = [each.name for each in stored_functions(corpus)]
        parts = [Metric(f"reward/{each}", "", True, "Each reward", each, held_out=False) for each in names if names[1:]]
        kl = [Metric("kl", "nats a token", title="KL from the base", held_out=False)] if self.config.beta else []
        return [*super().own_metrics(corpus), *parts, *kl]

    def build(self, corpus: Corpus) -> "RewardTask":
        from staticfire.features.rewards.task import RewardTask

        return RewardTask(*self.task_arguments(corpus), policy=self.config, marking=self.config)

    def trial(self, corpus: Corpus, workspace: Workspace) -> Trial:
        from staticfire.features.rewards.task import try_rewards

        return try_rewards(
            self.base, corpus, self.workload().seq_len, self.config, self.config.reward_timeout, workspace
        )

    def shrunk(self) -> Json:
        return super().shrunk() | {"generations": 2, "max_new_tokens": min(self.config.max_new_tokens, 8)}

    def can_trace(self) -> bool:
        return False


def _describe(metrics: Metrics) -> list[str]:
    if (reward := metrics.get("val_reward")) is None:
        return ["The reward returned None for every held-out answer."]
    answers = f"answers of {metrics['val_length']:.0f} tokens on average"
    cut = f" {share:.0%} of them were cut off." if (share := metrics.get("val_truncated")) else ""
    return [f"Held-out reward: {reward:.3f}, with {answers}.{cut}"]


_METRICS = [
    Metric("reward", higher_is_better=True, title="Reward", variant="training", held_out=False),
    Metric("val_reward", higher_is_better=True, title="Reward", variant="held out"),
    Metric("length", "tokens", title="Length of an answer", variant="training", held_out=False),
    Metric("val_length", "tokens", title="Length of an answer", variant="held out"),
    Metric("equal_groups", title="Share that teaches little", variant="groups of equal rewards", held_out=False),
    Metric("truncated", title="Share that teaches little", variant="answers cut off", held_out=False),
]
STAGE = training_stage(
    Config,
    __doc__,
    _METRICS,
    data=PromptData,
    task=GrpoBuilder,
    sample_titles={"answers": "Held-out answers"},
    describe=_describe,
    model_kind=RewardKind(),
)
