"""The flags of the strategist's two phases."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from training.flags import Count, Flags, Positive, Text, parse_count


class GrpoFlags(Flags):
    """Warm start and GRPO (part of the recipe)."""

    warm_rows: Annotated[int, BeforeValidator(parse_count), Field(ge=0)] = 500
    """The rows of the warm start, which the rule labels. 0 skips it."""
    warm_epochs: Positive = 6.0
    """The warm start's passes over them."""
    warm_lr: Positive | None = None
    """The warm start's peak learning rate. Without it: train_sft's. GRPO's is --lr."""
    generations: Annotated[Count, Field(ge=2, le=256)] = 4
    """Answers to each state. GRPO compares them with each other."""
    max_new_tokens: Annotated[Count, Field(le=256)] = 16
    """The most tokens of an answer."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 0.7
    """At which answers are drawn."""
    explore: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """The share of answers that are replaced by a random action. 0 is plain GRPO."""
    world_model: Text | None = None
    """Simulate with this train_world_model run or folder. Without it: with nearest neighbours."""
