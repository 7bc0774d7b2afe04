"""Prompts alone, as prepared data."""

from dataclasses import dataclass

from training.rewards.corpus import PromptCorpus
from training.rewards.flags import Function


@dataclass(frozen=True)
class PlainPrompts(PromptCorpus):
    """The rows of train_grpo, with no reward to mark them."""

    @property
    def functions(self) -> list[Function]:
        return []
