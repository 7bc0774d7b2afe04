"""These builders serve the stages that train on text: they read it, derive defaults, and build the model."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import build_config
from staticfire.config.results import Metric, Metrics, of_source
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.assembly import Reads, read_further
from staticfire.data.chat.examples import Conversations
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.heads import require_few_bad_rows
from staticfire.data.prepare import Needs, is_tokenized, prepare_corpus, prepared_suffix
from staticfire.data.preview import Preview, preview_data
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.recipe_rules import fine_tuning_lr, lr_for
from staticfire.engine.workload import Workload
from staticfire.migrations.reading import RULES, TODAY
from staticfire.models.base import Base, quantisation
from staticfire.models.causal.workload import Dimensions, causal_workload
from staticfire.models.lora import Lora
from staticfire.models.tuning_base import tuning_base, with_standard_config
from staticfire.runs.folder import RunRecord
from staticfire.train.config import DEFAULT_BASE, LONGEST_ROW, AdapterConfig, CausalConfig, TrainingConfig
from staticfire.train.job import DataBuilder, TaskBuilder, TrainingJob, WantedBase

if TYPE_CHECKING:
    from staticfire.models.causal.task import CausalTask

_MOST_DEFAULT_BALANCE_LOSS = 0.02  # gpt-oss's config has 0.9, which would drown the loss on the text


class TextData(DataBuilder):
    """Tokenises text. A subclass that reads rows says how in `needs`."""

    config: TrainingConfig
    asked: TrainingConfig

    def __init__(self, job: TrainingJob) -> None:
        super().__init__(job)
        given = (job.record.source if job.record else {}) | self.asked.given()
        others = {name: given[name] for name in self.config.other_sources if name in given}
        self.config = self.config.model_copy(update=others)
        self.rules = RULES[job.record.reading_rules] if job.record else TODAY

    def needs(self, tokenizing: bool = True) -> Needs:
        """Returns what the model requires of its data."""
        return Needs(self.vocabulary(tokenizing))

    def vocabulary(self, tokenizing: bool = True) -> Vocabulary | None:
        """Returns the base model's vocabulary, if it has one. Loading it imports torch, which a preview must not."""
        base = self.job.base
        return base.vocabulary if base and base.own_tokenizer and tokenizing else None

    def prepare(self, workspace: Workspace) -> Corpus:
        # A pretokenised folder brings its own row length, so the window is checked once that is known.
        return prepare_corpus(self.flags(workspace), workspace, self.vocab_size(), 2, self.needs(), tokens=0)

    def read_further(self, corpus: Corpus, reads: Reads, workspace: Workspace) -> Corpus:
        flags = self._source_flags()
        corpus = read_further(corpus, reads, lambda: flags, workspace)
        require_few_bad_rows(corpus, flags)
        return corpus

    def as_read_for(self, records: Sequence[RunRecord], workspace: Workspace) -> Iterator[Corpus]:
        config = self.config
        for number in sorted({record.reading_rules for record in records}, reverse=True):
            rules = RULES[number]
            if is_tokenized(config.data) or not rules.knows(config.given()):
                continue
            earlier = type(self)(self.job.with_flags(**rules.implied_flags(config.stage)))
            earlier.rules = rules
            own = [record for record in records if record.reading_rules == number]
            suffix = prepared_suffix(earlier.flags(workspace), self.vocab_size(), earlier.needs(), workspace)
            has_its_name = suffix and any(name.endswith(suffix) for record in own for name in record.data_folders)
            if has_its_name or (config.mix and any(record.source == config.source() for record in own)):
                yield earlier.prepare(workspace)

    def preview(self, workspace: Workspace, seconds: float, sample_in: Path | None = None) -> Preview:
        needs = self.needs(tokenizing=bool(sample_in))
        return preview_data(self.flags(workspace), workspace, self.vocab_size(), seconds, sample_in, needs)

    def preview_of(self, corpus: Corpus) -> Preview:
        data = Preview.of(corpus)
        corpus.require_window(seq_len := self.row_length(data))
        if warning := data.sizes and data.sizes.warning(seq_len):
            say(f"warning: {warning}")  # not in a rehearsal, whose estimate has it
        return data

    def rough_preview(self, workspace: Workspace) -> Preview:
        return Preview(self.config.vocab_size or self.vocab_size(), None, False, "")

    def identity(self, corpus: Corpus) -> str:
        config = self.config
        tokenized_elsewhere = config.tokenizer or corpus.meta.get("seq_len") or config.data == corpus.name
        return corpus.fingerprint if tokenized_elsewhere or config.chat_template else corpus.text_fingerprint

    def row_length(self, data: Preview) -> int:
        return self.job.task.for_data(data).task.workload().seq_len

    def vocab_size(self) -> int:
        """Returns the vocabulary's size, for data flags that leave it open."""
        record = self.job.record
        return (record.config if record else self.job.task.defaults())["vocab_size"]

    def flags(self, workspace: Workspace) -> DataFlags:
        """Returns flags for a resumed run's prepared data, unless it is gone or the command gives data flags."""
        record = self.job.record
        given = self.asked.given(DataFlags).keys() - {"vocab_size", "workers", "skip_bad_rows"}  # which change no token
        given |= self.asked.given().keys() & self.asked.other_sources
        if record and not given and all((workspace.data / name).is_dir() for name in record.data_folders):
            return DataFlags(data=record.data_name)
        return self._source_flags()

    def _source_flags(self) -> DataFlags:
        """Returns flags for the source files: the command's, or else those that the run began with."""
        if not (record := self.job.record):
            return self.asked.only_data().under(self.rules)
        given = self.asked.given(DataFlags)
        if not given.keys() & {"data", "mix"}:
            source = {name: value for name, value in record.source.items() if name not in self.asked.other_sources}
            given = source | {name: value for name, value in given.items() if name != "vocab_size"}
        return build_config(DataFlags, given).under(self.rules)


class ConversationData(TextData):
    """Reads rows as conversations, whose answers the model learns."""

    def needs(self, tokenizing: bool = True) -> Needs:
        return Needs(self.vocabulary(tokenizing), Conversations())


class TextTaskBuilder(TaskBuilder):
    """Fits the row length, the batch and the rate to the data. `defaults` must give vocab_size, seq_len and batch."""

    config: TrainingConfig

    def base_asked_for(self) -> WantedBase | None:
        config = self.config
        if not config.base:
            return None
        return WantedBase(f"{config.base}@{config.checkpoint}" if config.checkpoint else config.base)

    def brings_tokenizer(self) -> bool:
        return bool(self.config.tokenizer or self.config.vocab_size or is_tokenized(self.config.data))

    def for_data(self, data: Preview) -> TrainingJob:
        """Raises if the data has no row to train on."""
        given = self.config.given().get("seq_len")
        seq_len = given or data.seq_len or self.defaults()["seq_len"]
        if data.sizes is not None and not given:
            seq_len = min(self.longest_row(), -(-data.longest_example() // 32) * 32)
        data.require_window(seq_len)
        job = self.job if data.sizes is None else self.job.but(row_tokens=data.row_tokens(seq_len))
        job = type(self)(job).filled(data.vocab_size, seq_len, data.trained_tokens(seq_len))
        type(self)(job).require_consistent()
        return job

    def filled(self, vocab_size: int, seq_len: int | None, train_tokens: float | None = None) -> TrainingJob:
        """Decides every default, given the data's vocabulary, the row length it was made for and its size."""
        config = self.config
        values = self.defaults() | ({"seq_len": seq_len} if seq_len else {}) | config.given()
        recipe = {name: values.get(name, value) for name, value in config.recipe().items()}
        recipe["vocab_size"] = vocab_size
        workload = self.job.with_recipe(recipe).task.workload()
        tokens = self.target_tokens(workload.parameters, train_tokens or math.inf)
        if not config.batch and tokens and not self.default_epochs():
            recipe["batch"] = self.default_batch(tokens, round(self.job.row_tokens or workload.seq_len))
        recipe["lr"] = config.lr or type(self)(self.job.with_recipe(recipe)).default_lr()
        return self.job.with_recipe(recipe)

    def longest_row(self) -> int:
        """Returns the most tokens that a row may have without --seq-len, which is what the model can read."""
        return self.defaults()["seq_len"]

    def default_lr(self) -> float:
        work = self.workload()
        return lr_for(self.config.optimizer, work.width, work.tokens_per_step)

    def require_consistent(self) -> None:
        """Refuses flags that do not suit the base or the data."""

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        labels = [portion.label for portion in corpus.portions if portion.val_tokens]
        title = "Held-out bits per byte of each source"
        return [Metric(of_source("ar_bits_per_byte", each), title=title, variant=each) for each in labels if labels[1:]]

    def require_stable(self, metrics: Metrics, corpus: Corpus) -> None:
        # Guessing evenly costs log(vocabulary) a token, and an untrained model is close to that.
        # The diffusion bound of an answer also pays for the end tokens that fill its row.
        losses = ["ar_val_loss", *([] if corpus.examples else ["diffusion_val_loss"])]
        if (worst := max(metrics.get(name) or 0 for name in losses)) > 2 * math.log(corpus.vocab_size):
            raise InputError(
                f"The loss diverges: after a few steps it is {worst:,.1f}, where guessing gives "
                f"{math.log(corpus.vocab_size):.1f}. Lower --lr from {self.config.lr:g}, or drop it."
            )


class CausalBuilder(TextTaskBuilder):
    """Trains all weights of a transformers model."""

    config: CausalConfig
    has_usual_loss: ClassVar[bool] = True
    """This says whether the loss is next-token cross-entropy, to which a load-balancing loss can be added."""
    needs_chat_template: ClassVar[bool] = False
    """If true, a base that was pre-trained here is given a chat template."""

    @property
    def base(self) -> Base:
        if not self.job.base:
            raise InputError(f"{self.config.stage} needs a model to start from. Name one with --base.")
        return self.job.base

    def adapted_base(self, base: Base, workspace: Workspace | None) -> Base:
        return tuning_base(base, workspace, self.needs_chat_template) if workspace else with_standard_config(base)

    def lora(self) -> Lora | None:
        return None

    def defaults(self) -> Json:
        base = self.base
        values: Json = {"vocab_size": base.vocab_size, "seq_len": min(Dimensions.of(base).context, 1024), "batch": 16}
        if self._can_balance() and (weight := base.text_config["router_aux_loss_coef"]):
            values["balance_loss"] = min(weight, _MOST_DEFAULT_BALANCE_LOSS)
        if base.pretrained:
            values["optimizer"] = "adamw"
        return values

    def longest_row(self) -> int:
        return min(Dimensions.of(self.base).context, LONGEST_ROW)

    def _can_balance(self) -> bool:
        named = {"router_aux_loss_coef", "num_experts_per_tok"} <= self.base.text_config.keys()
        return self.has_usual_loss and named and bool(Dimensions.of(self.base).experts)

    def default_lr(self) -> float:
        if self.base.pretrained:
            return fine_tuning_lr(self.workload().width, bool(self.lora()))
        return super().default_lr()

    def require_consistent(self) -> None:
        config = self.config
        if (config.seq_len or 0) > (context := Dimensions.of(self.base).context):
            raise InputError(f"--seq-len {config.seq_len} is more than the model's {context:,} positions. Lower it.")
        if config.balance_loss and not self._can_balance():
            raise InputError(f"--balance-loss: {config.stage} has no load-balancing loss for this model. Drop it.")

    def require_xla(self) -> None:
        super().require_xla()
        if self.config.balance_loss:
            raise InputError("XLA has no load-balancing loss. Give --balance-loss 0, or choose another device.")

    def require_buildable(self) -> None:
        import torch
        import transformers

        from staticfire.models.causal.loading import blocks_of, read_config
        from staticfire.models.four_bit import require_bitsandbytes
        from staticfire.models.lora import adaptable_layers

        base = self.base
        config = read_config(base)
        try:
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(config)
        except ValueError as error:
            raise InputError(f"The config of {base.source} gives no model: {error}") from error
        if lora := self.lora():
            adaptable_layers(model, blocks_of(model), lora)
        if (lora and lora.load_in_4bit) or quantisation(base.config).get("quant_method") == "bitsandbytes":
            require_bitsandbytes()

    def workload(self) -> Workload:
        values = self.defaults() | self.config.given()
        sizes = values["vocab_size"], values["seq_len"], values["batch"]
        return causal_workload(self.base, *sizes, self.config, self.lora(), self.job.row_tokens)

    def build(self, corpus: Corpus) -> "CausalTask":
        task = self.task_type()(*self.task_arguments(corpus))
        if self.config.balance_loss:
            task.balance_experts(self.config.balance_loss)
        return task

    def task_arguments(self, corpus: Corpus) -> tuple[Base, Corpus, int, int, int, Lora | None, int]:
        work = self.workload()
        return self.base, corpus, work.seq_len, work.batch, work.tokens_per_step, self.lora(), self.config.seed

    def task_type(self) -> "type[CausalTask]":
        from staticfire.models.causal.task import CausalTask

        return CausalTask

    def shrunk(self) -> Json:
        # Examples keep their length, because a shorter row might hold no answer.
        return {"batch": 1} | ({} if self.job.row_tokens else {"seq_len": min(self.workload().seq_len, 128)})

    def load_model(self, folder: Path) -> object:
        from staticfire.models.causal.model import CausalModel

        return CausalModel.load(folder)


class AdapterBuilder(CausalBuilder):
    """Trains a LoRA on a transformers model, or with --all-weights the model itself."""

    config: AdapterConfig

    def default_base(self) -> WantedBase | None:
        return WantedBase(DEFAULT_BASE)

    def defaults(self) -> Json:
        adapter = {"lora_rank": 16, "lora_tokens": True, "load_in_4bit": self.base.in_4bit}
        return super().defaults() | ({} if self.config.all_weights else adapter)

    def filled(self, vocab_size: int, seq_len: int | None, train_tokens: float | None = None) -> TrainingJob:
        job = super().filled(vocab_size, seq_len, train_tokens)
        recipe = job.config.recipe()
        size = self.job.base and Dimensions.of(self.job.base)
        if not (size and size.experts and recipe["lora_rank"]) or recipe["lora_expert_rank"] is not None:
            return job
        return job.with_recipe(recipe | {"lora_expert_rank": max(recipe["lora_rank"] // size.active_experts, 1)})

    def lora(self) -> Lora | None:
        config = self.config
        lora = config.lora() if config.lora_rank else None
        return lora and dataclasses.replace(
            lora, expert_rank=config.lora_expert_rank, finds_tokens=bool(config.lora_tokens)
        )

    def require_consistent(self) -> None:
        super().require_consistent()
        if self.config.lora_expert_rank and not Dimensions.of(self.base).experts:
            raise InputError("--lora-expert-rank is for a mixture of experts, and the base is none. Drop it.")
