"""What the stages that train a transformers model have in common."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import Field, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Text
from staticfire.config.storage import Json
from staticfire.data.flags import BUILTIN_SOURCE
from staticfire.engine.recipe_rules import fine_tuning_lr
from staticfire.engine.workload import Workload
from staticfire.models.base import Base, quantisation
from staticfire.models.causal.workload import Dimensions, causal_workload
from staticfire.models.lora import Lora, LoraFlags
from staticfire.train.text_config import TrainingConfig

if TYPE_CHECKING:
    from staticfire.data.corpus.folder import Corpus
    from staticfire.models.causal.task import CausalTask

DEFAULT_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MOST_DEFAULT_BALANCE_LOSS = 0.02  # gpt-oss's config has 0.9, which would drown the loss on the text


class CausalConfig(TrainingConfig):
    """Rows and loss (part of the recipe)."""

    has_usual_loss: ClassVar[bool] = True
    """Whether its loss is that on the next token, to which a load-balancing loss can be added."""

    seq_len: Annotated[Count, Field(ge=2, le=2**17)] | None = None
    """The most tokens in a row. Without it: 1024, or less if the model or the longest example has less."""
    balance_loss: Annotated[float, Field(ge=0, le=10)] | None = None
    """The weight of a mixture's load-balancing loss. Without it: the base's router_aux_loss_coef, up to 0.02."""

    @property
    def found_start(self) -> Base:
        assert self.start
        return self.start

    def lora(self) -> Lora | None:
        return None

    def defaults(self) -> Json:
        start = self.found_start
        sizes: Json = {"vocab_size": start.vocab_size, "seq_len": min(Dimensions.of(start).context, 1024), "batch": 16}
        if self._can_balance() and (weight := start.text_config["router_aux_loss_coef"]):
            sizes |= {"balance_loss": min(weight, _MOST_DEFAULT_BALANCE_LOSS)}
        return sizes | ({"optimizer": "adamw"} if start.pretrained else {})

    def _can_balance(self) -> bool:
        start = self.found_start
        named = {"router_aux_loss_coef", "num_experts_per_tok"} <= start.text_config.keys()
        return self.has_usual_loss and named and bool(Dimensions.of(start).experts)

    def default_lr(self, workload: Workload) -> float:
        if self.found_start.pretrained:
            return fine_tuning_lr(workload.width, bool(self.lora()))
        return super().default_lr(workload)

    def require_consistent(self) -> None:
        if (self.seq_len or 0) > (context := Dimensions.of(self.found_start).context):
            raise InputError(f"--seq-len {self.seq_len} is more than the model's {context:,} positions. Lower it.")
        if self.balance_loss and not self._can_balance():
            raise InputError(f"--balance-loss: {self.stage} has no load-balancing loss for this model. Drop it.")

    def require_xla(self) -> None:
        super().require_xla()
        if self.balance_loss:
            raise InputError("XLA has no load-balancing loss. Give --balance-loss 0, or choose another device.")

    def require_buildable(self) -> None:
        import torch
        import transformers

        from staticfire.models.causal.loading import blocks_of, read_config
        from staticfire.models.four_bit import require_bitsandbytes
        from staticfire.models.lora import adaptable_layers

        start = self.found_start
        config = read_config(start)
        try:
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(config)
        except ValueError as error:
            raise InputError(f"The config of {start.source} gives no model: {error}") from error
        if lora := self.lora():
            adaptable_layers(model, blocks_of(model), lora)
        if (lora and lora.load_in_4bit) or quantisation(start.config).get("quant_method") == "bitsandbytes":
            require_bitsandbytes()

    def workload(self) -> Workload:
        values = self.defaults() | self.given()
        sizes = values["vocab_size"], values["seq_len"], values["batch"]
        return causal_workload(self.found_start, *sizes, self, self.lora(), self.row_tokens)

    def build_task(self, corpus: "Corpus") -> "CausalTask":
        task = self.task_type()(*self.task_arguments(corpus))
        if self.balance_loss:
            task.balance_experts(self.balance_loss)
        return task

    def task_arguments(self, corpus: "Corpus") -> "tuple[Base, Corpus, int, int, int, Lora | None, int]":
        work = self.workload()
        return self.found_start, corpus, work.seq_len, work.batch, work.tokens_per_step, self.lora(), self.seed

    def task_type(self) -> "type[CausalTask]":
        from staticfire.models.causal.task import CausalTask

        return CausalTask

    def shrunk(self) -> Json:
        # Examples keep their length, because a shorter row might hold no answer.
        return {"batch": 1} | ({} if self.row_tokens else {"seq_len": min(self.workload().seq_len, 128)})

    def load_model(self, folder: Path) -> object:
        from staticfire.models.causal.model import CausalModel

        return CausalModel.load(folder)


class AdapterConfig(LoraFlags, CausalConfig):
    """Weights to train (part of the recipe)."""

    data: Text = BUILTIN_SOURCE
    """A file, a folder or hf:OWNER/NAME[@REV] with the rows. It is needed for a new run."""
    all_weights: bool = False
    """Train every weight, and no adapter."""
    lora_expert_rank: Annotated[int, Field(ge=0, le=1024)] | None = None
    """The rank for each expert of a mixture, or 0. Without it: --lora-rank divided by the experts of a token."""
    lora_tokens: bool | None = None
    """Also train the rows of those tokens of the chat template that the base never learnt. A new run does."""

    @model_validator(mode="after")
    def _adapter_or_not(self) -> Self:
        if self.all_weights and any(value for name, value in self if name.startswith("lora_")):
            raise ValueError("--all-weights trains no adapter. Drop it, or the LoRA flags.")
        if self.all_weights and self.load_in_4bit:
            raise ValueError("--load-in-4bit freezes the base, and --all-weights trains it. Drop one.")
        return self

    def lora(self) -> Lora | None:
        lora = super().lora() if self.lora_rank else None
        more: Json = {"expert_rank": self.lora_expert_rank, "finds_tokens": bool(self.lora_tokens)}
        return lora and dataclasses.replace(lora, **more)

    def require_consistent(self) -> None:
        super().require_consistent()
        if self.lora_expert_rank and not Dimensions.of(self.found_start).experts:
            raise InputError("--lora-expert-rank is for a mixture of experts, and the base is none. Drop it.")

    def filled(self, vocab_size: int, seq_len: int | None, train_tokens: float | None = None) -> Self:
        config = super().filled(vocab_size, seq_len, train_tokens)
        size = Dimensions.of(self.found_start)
        if not (size.experts and config.lora_rank) or config.lora_expert_rank is not None:
            return config
        rank = max(config.lora_rank // size.active_experts, 1)
        return config.with_recipe(config.recipe() | {"lora_expert_rank": rank})

    def start_by_default(self) -> tuple[str, bool] | None:
        return DEFAULT_BASE, True

    def defaults(self) -> Json:
        adapter = {"lora_rank": 16, "lora_tokens": True, "load_in_4bit": self.found_start.in_4bit}
        return super().defaults() | ({} if self.all_weights else adapter)
