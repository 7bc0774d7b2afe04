"""What the stages that train on transitions have in common."""

from typing import Self

from pydantic import model_validator

from training.data.flags import BUILTIN_SOURCE
from training.data.prepare import is_tokenized
from training.data.preview import Preview
from training.data.transition_folder import TransitionFolder
from training.errors import InputError
from training.flags import Count, Text, flag
from training.jobs.causal_config import AdapterConfig

DEFAULT_SCHEDULER_BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"


class SchedulerConfig(AdapterConfig):
    data: Text = BUILTIN_SOURCE
    """A folder of transitions, or hf:OWNER/NAME[@REV] that holds one."""
    limit: Count | None = None
    """The most training rows, evenly spaced. Without it: 50,000 for a world model, and 10,000 for a strategist."""
    eval_tokens: Count = 16_384
    """An evaluation answers the held-out rows that have about this many tokens."""

    @model_validator(mode="after")
    def _own_format(self) -> Self:
        if given := [flag(name) for name in ("val_data", "text_field", "subset", "split") if name in self.given()]:
            raise ValueError(f"A folder of transitions has its own splits and columns. Drop {given[0]}.")
        return self

    def start_named_by_data(self) -> str | None:
        return None if is_tokenized(self.data) else TransitionFolder.find(self.data).base

    def start_by_default(self) -> tuple[str, bool] | None:
        return self.start_named_by_data() or DEFAULT_SCHEDULER_BASE, True

    def for_data(self, data: Preview) -> Self:
        config = super().for_data(data)
        if data.sample and (longest := data.longest_example()) > (config.seq_len or 0):
            raise InputError(
                f"A transition takes up to {longest} tokens, and a row has {config.seq_len}. Raise --seq-len, or "
                "choose a base with more positions."
            )
        return config
