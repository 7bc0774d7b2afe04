"""Train a model to advise the scheduler: a warm start on a teacher's labels, and then GRPO against a simulator."""

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from staticfire.cloud.workflows import training_stage
from staticfire.config.results import Metric
from staticfire.config.storage import Json
from staticfire.data.corpus.folder import Corpus
from staticfire.data.prepare import Needs
from staticfire.engine.workload import Workload
from staticfire.features.linux_scheduler.config import GrpoFlags, SchedulerBuilder, SchedulerConfig, TransitionData
from staticfire.features.linux_scheduler.results import SAMPLE_TITLES, StrategistKind, trained_strategist_lines
from staticfire.features.linux_scheduler.reward import RewardFlags
from staticfire.features.linux_scheduler.spec import MethodFlags, RuleFlags
from staticfire.runs.folder import RunFolder
from staticfire.train.job import WarmStart

if TYPE_CHECKING:
    from staticfire.models.causal.task import CausalTask


_GRPO_SHARE_OF_LR = 0.2
_ANSWER_TOKENS = 6
_WORLD_PROMPT_TOKENS = 95
_WORLD_ANSWER_TOKENS = 80


class Config(GrpoFlags, MethodFlags, RuleFlags, RewardFlags, SchedulerConfig):
    stage: ClassVar[str] = "train_strategist"
    one_device: ClassVar[bool] = True

    @model_validator(mode="after")
    def _scales_apply(self) -> Self:
        if self.objective == "ratios" and (self.exec_scale or self.wait_scale):
            raise ValueError("--objective ratios has no scales. Drop --exec-scale and --wait-scale.")
        return self


class StrategistData(TransitionData):
    config: Config

    def needs(self, tokenizing: bool = True) -> Needs:
        from staticfire.features.linux_scheduler.corpus import StrategistCorpus

        rule = RuleFlags(**self.config.given(RuleFlags))
        reward = RewardFlags(**self.config.given(RewardFlags))
        method = self.config.model_dump(include=set(MethodFlags.model_fields))
        if self.config.teacher == "auto" and rule.given():
            method["teacher"] = "rule"
        if self.config.objective == "auto" and (self.config.exec_scale or self.config.wait_scale):
            method["objective"] = "changes"
        corpus = StrategistCorpus(
            rule, reward, self.config.max_new_tokens, self.config.world_model, MethodFlags(**method)
        )
        return Needs(self.vocabulary(tokenizing), builder=corpus)


class StrategistBuilder(SchedulerBuilder):
    config: Config
    has_usual_loss = False

    def default_epochs(self) -> float | None:
        return 1

    def default_lr(self) -> float:
        return float(f"{super().default_lr() * _GRPO_SHARE_OF_LR:.2g}")

    def workload(self) -> Workload:
        """Returns a step's cost. A row is a state with its group of answers, and a world model has the base's size."""
        work = super().workload()
        group = self.config.generations
        world = bool(self.config.world_model)
        row = work.row_tokens or work.seq_len
        answer, most = (1, 1) if self.config.prompt == "deciles" else (_ANSWER_TOKENS, self.config.max_new_tokens)
        # Sampling and simulating are forward passes, which cost half of what training a frozen base does.
        tokens = 1.5 * (row + group * answer) + 0.5 * world * group * (_WORLD_PROMPT_TOKENS + _WORLD_ANSWER_TOKENS)
        written = group * most / work.seq_len
        saved = {k: v * (1 + written) + 16 * work.vocab_size * written for k, v in work.saved_bytes_per_token.items()}
        return dataclasses.replace(
            work,
            flops_per_token=work.flops_per_token * tokens / row,
            saved_bytes_per_token=saved,
            serial_passes=2 + answer + world * _WORLD_ANSWER_TOKENS,
            other_weight_bytes=world * 4 * work.parameters,
        )

    def warm_start(self, corpus: Corpus) -> WarmStart | None:
        from staticfire.features.linux_scheduler.strategist import WarmStartTask

        def build() -> WarmStartTask:
            task = WarmStartTask(*self.task_arguments(corpus))
            task.keep_rows(self.config.warm_rows)
            return task

        if not (rows := min(self.config.warm_rows, len(corpus.sizes("train").lengths))):
            return None
        steps = math.ceil(self.config.warm_epochs * rows / self.workload().batch)
        return WarmStart(build, steps, self.config.warm_lr or super().default_lr())

    def build(self, corpus: Corpus) -> "CausalTask":
        return self.build_warmed(corpus, None)

    def build_warmed(self, corpus: Corpus, weights: Path | None) -> "CausalTask":
        from staticfire.features.linux_scheduler.strategist import GrpoTask

        return GrpoTask(*self.task_arguments(corpus), self.config, weights)

    def describe_checkpoint(self, corpus: Corpus, run: RunFolder, folder: Path) -> None:
        warm = run.path / "warm_start" / "model" / "model.safetensors"
        self.build_warmed(corpus, warm if warm.exists() else None).describe_model(folder)

    def shrunk(self) -> Json:
        return super().shrunk() | {"warm_rows": min(self.config.warm_rows, 2), "warm_epochs": 1}

    def can_trace(self) -> bool:
        return False


_METRICS = [
    Metric("reward", higher_is_better=True, title="Reward", variant="training", held_out=False),
    Metric("val_reward", higher_is_better=True, title="Reward", variant="held out"),
]
STAGE = training_stage(
    Config,
    __doc__,
    _METRICS,
    data=StrategistData,
    task=StrategistBuilder,
    sample_titles=SAMPLE_TITLES,
    describe=trained_strategist_lines,
    model_kind=StrategistKind(),
    packages=("sklearn",),
)
