"""A strategist's answers to states, from its weights.

Shapes: N states, F features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.data.vocabulary import Vocabulary
from staticfire.features.linux_scheduler.prompts import NUMBERS, Prompt
from staticfire.features.linux_scheduler.spec import STRATEGIST_KIND, WARM_START_FILE, StrategistSpec
from staticfire.features.linux_scheduler.transitions import Numbers
from staticfire.models.base import reopen_base
from staticfire.models.causal.workload import used_in_4bit
from staticfire.models.lora import Lora, add_lora
from staticfire.models.saved import SavedModel

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.models.causal.scorer import Scorer


@dataclass(frozen=True)
class Policy:
    scorer: "Scorer"
    vocabulary: Vocabulary
    max_new_tokens: int
    prompt: Prompt = NUMBERS

    @classmethod
    def of(cls, found: SavedModel, device: "Where", workspace: Workspace) -> "Policy":
        from staticfire.models.causal.model import CausalModel

        spec = spec_of(found)
        return cls(CausalModel.of(found, device, workspace).scorer, found.vocabulary, spec.max_new_tokens, spec.prompt)

    @classmethod
    def warm_start_of(cls, found: SavedModel, device: "Where", workspace: Workspace) -> "Policy | None":
        """None for an export, and for a run that had no warm start."""
        from peft import LoraConfig
        from safetensors.torch import load_file

        from staticfire.models.causal.loading import load_model
        from staticfire.models.causal.scorer import Scorer
        from staticfire.models.causal.task import blocks_of

        if not (path := found.base.folder / WARM_START_FILE).exists():
            return None
        model = load_model(reopen_base(found.about["base"], workspace).folder, workspace, device, used_in_4bit(found))
        weights = load_file(path)
        if "lora" in found.about:
            add_lora(model, blocks_of(model), Lora.of_record(found.about["lora"]), 0)
        elif any(".lora_" in name for name in weights):  # a run of the first release
            stored = LoraConfig.from_pretrained(found.base.folder)
            add_lora(model, blocks_of(model), Lora(stored.r, stored.lora_alpha, 0, (*stored.target_modules,)), 0)
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
        spec = spec_of(found)
        return cls(Scorer(model.eval(), found.seq_len), found.vocabulary, spec.max_new_tokens, spec.prompt)

    def texts(self, states_NF: Numbers, check: Callable[[], None] = lambda: None) -> list[str]:
        """Greedy."""
        from staticfire.models.causal.batched import greedy_answers

        questions = list(map(self.prompt.asking, states_NF))
        return greedy_answers(self.scorer, self.vocabulary, questions, self.max_new_tokens, check)

    def __call__(self, states_NF: Numbers) -> Numbers:
        return self.prompt.numbers(self.texts(states_NF))


def spec_of(found: SavedModel) -> StrategistSpec:
    if found.about.get("examples") != STRATEGIST_KIND:
        raise InputError(f"{found.base.label} is no strategist. Give a train_strategist run, or its export.")
    return StrategistSpec.read(found.base.folder)


def as_numbers(texts: Sequence[str]) -> Numbers:
    """NaN where an answer does not parse."""
    return NUMBERS.numbers(texts)


def is_valid(answers_N: Numbers) -> NDArray[np.bool_]:
    return np.abs(answers_N) <= 1
