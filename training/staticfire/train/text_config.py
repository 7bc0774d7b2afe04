"""The config of a stage that trains on text: how it reads its data, and the defaults that follow from that."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Text, build_config
from staticfire.config.results import Metric, Metrics, of_source
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.assembly import Reads, read_further
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags, FirstRules, write_mix
from staticfire.data.heads import READING_RULES, require_few_bad_rows
from staticfire.data.prepare import Needs, is_path, is_tokenized, prepare_corpus, was_prepared_as
from staticfire.data.preview import Preview, preview_data
from staticfire.engine.recipe_rules import lr_for
from staticfire.engine.workload import Workload
from staticfire.models.base import hub_reference
from staticfire.runs.folder import RunRecord
from staticfire.train.config import RunConfig

BASE_FLAGS = ("base", "architecture", "checkpoint")
"""The model that they name is part of the recipe, and how they spell its name is not."""


class BaseFlags(Flags):
    """Starting point (part of the recipe)."""

    base: Text | None = None
    """The model to start from: OWNER/NAME[@REV] on the Hub, a folder, or a run."""
    checkpoint: Count | None = None
    """If that is a run, start from its checkpoint of this step. Without it: its finished model, or its newest one."""

    @model_validator(mode="after")
    def _checkpoint_of_a_run(self) -> Self:
        if self.checkpoint and (not self.base or hub_reference(self.base)):
            raise ValueError("--checkpoint is a step of the run that --base names. To return to one, use --rollback.")
        return self


class TrainingConfig(DataFlags, BaseFlags, RunConfig):
    """The config of a stage that trains a language model on tokenised text."""

    other_sources: ClassVar[tuple[str, ...]] = ()
    """Flags, beside the data's, whose content goes into the prepared data."""

    @abstractmethod
    def defaults(self) -> Json:
        """Values for the recipe flags that were not given, among them vocab_size, seq_len and batch."""

    def needs(self, tokenizing: bool = True) -> Needs:
        """Without `tokenizing`, the base's tokenizer is not loaded: that imports torch."""
        return Needs(self.start.vocabulary if self.start and tokenizing else None)

    def require_consistent(self) -> None:
        """Refuses flags that do not suit the base or the data. This needs no torch."""

    def default_lr(self, workload: Workload) -> float:
        return lr_for(self.optimizer, workload.width, workload.tokens_per_step)

    def prepare_data(self, asked: Self, record: RunRecord | None, workspace: Workspace) -> Corpus:
        # A pretokenised folder brings its own row length, so the window is checked once that is known.
        flags, vocab_size = self._reading(asked, record, workspace)
        return prepare_corpus(flags, workspace, vocab_size, 2, self._sourced(asked, record).needs(), tokens=0)

    def read_further(
        self, asked: Self, record: RunRecord | None, corpus: Corpus, reads: Reads, workspace: Workspace
    ) -> Corpus:
        flags = _sources_of_resume(asked, record) if record else asked.only_data()
        require_few_bad_rows(corpus := read_further(corpus, reads, lambda: flags, workspace), flags)
        return corpus

    def earlier_data(self, records: Sequence[RunRecord], workspace: Workspace) -> Corpus | None:
        flags = FirstRules.of(self)
        vocab_size = self.defaults()["vocab_size"]
        names = [r.data_name for r in records]
        if not (flags and was_prepared_as(names, flags, vocab_size, self.needs())):
            return None
        return prepare_corpus(flags, workspace, vocab_size, 2, self.needs())

    def preview_data(
        self, asked: Self, record: RunRecord | None, workspace: Workspace, seconds: float, sample_in: Path | None
    ) -> Preview:
        flags, vocab_size = self._reading(asked, record, workspace)
        needs = self._sourced(asked, record).needs(tokenizing=bool(sample_in))
        return preview_data(flags, workspace, vocab_size, seconds, sample_in, needs)

    def preview_of(self, corpus: Corpus) -> Preview:
        data = Preview.of(corpus)
        corpus.require_window(seq_len := self.for_data(data).workload().seq_len)
        if warning := data.sizes and data.sizes.warning(seq_len):
            say(f"warning: {warning}")  # not in a rehearsal, whose estimate has it
        return data

    def rough_preview(self, workspace: Workspace) -> Preview:
        return Preview(self.vocab_size or self.defaults()["vocab_size"], None, False, "")

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        labels = [portion.label for portion in corpus.portions if portion.val_tokens]
        title = "Held-out bits per byte of each source"
        return [Metric(of_source("ar_bits_per_byte", each), title=title, variant=each) for each in labels if labels[1:]]

    def data_identity(self, corpus: Corpus) -> str:
        tokenized_elsewhere = self.tokenizer or corpus.meta.get("seq_len") or self.data == corpus.name
        return corpus.fingerprint if tokenized_elsewhere or self.chat_template else corpus.text_fingerprint

    def source(self) -> Json:
        def absolute(value: str) -> str:
            return str(Path(value).expanduser().absolute()) if is_path(value) else value

        source = {name: value for name, value in self.given(DataFlags).items() if name != "workers"}
        mixed = write_mix(each._replace(data=absolute(each.data)) for each in self.ingredients())
        paths = {name: absolute(source[name]) for name in ("val_data", "tokenizer", "chat_template") if name in source}
        return source | paths | ({"mix": mixed} if self.mix else {"data": absolute(self.data)})

    def recipe(self) -> Json:
        """Every flag that changes the weights, but for those that locate the base and locate and read the data."""
        others = {*self.run_flags.model_fields, *DataFlags.model_fields, *BASE_FLAGS, *self.other_sources}
        return self.model_dump(exclude=others - {"vocab_size"})

    def start_asked_for(self) -> tuple[str, bool] | None:
        return (self.base + (f"@{self.checkpoint}" if self.checkpoint else ""), True) if self.base else None

    def brings_tokenizer(self) -> bool:
        return bool(self.tokenizer or self.vocab_size or is_tokenized(self.data))

    def require_stable(self, metrics: Metrics, corpus: Corpus) -> None:
        # Guessing evenly costs log(vocabulary) a token, and an untrained model is close to that.
        # The diffusion bound of an answer also pays for the end tokens that fill its row.
        losses = ["ar_val_loss", *([] if corpus.examples else ["diffusion_val_loss"])]
        if (worst := max(metrics.get(name) or 0 for name in losses)) > 2 * math.log(corpus.vocab_size):
            raise InputError(
                f"The loss diverges: after a few steps it is {worst:,.1f}, where guessing gives "
                f"{math.log(corpus.vocab_size):.1f}. Lower --lr from {self.lr:g}, or drop it."
            )

    def for_data(self, data: Preview) -> Self:
        """Raises if the data has no row to train on."""
        seq_len = self.given().get("seq_len") or data.seq_len or self.defaults()["seq_len"]
        if data.sizes is not None and "seq_len" not in self.given():
            seq_len = min(seq_len, -(-data.longest_example() // 32) * 32)
        data.require_window(seq_len)
        config = self if data.sizes is None else self.with_base(self.start, data.row_tokens(seq_len))
        config = config.filled(data.vocab_size, seq_len, data.trained_tokens(seq_len))
        config.require_consistent()
        return config

    def filled(self, vocab_size: int, seq_len: int | None, train_tokens: float | None = None) -> Self:
        """Decides every default, given the data's vocabulary, the row length it was made for and its size."""
        values = self.defaults() | ({"seq_len": seq_len} if seq_len else {}) | self.given()
        recipe: Json = {name: values.get(name, value) for name, value in self.recipe().items()} | {
            "vocab_size": vocab_size
        }
        workload = self.with_recipe(recipe).workload()
        tokens = self.target_tokens(workload.parameters, train_tokens or math.inf)
        if not self.batch and tokens and not self.default_epochs():
            recipe["batch"] = self.default_batch(tokens, round(self.row_tokens or workload.seq_len))
        config = self.with_recipe(recipe)
        return self.with_recipe(recipe | {"lr": self.lr or config.default_lr(config.workload())})

    def _sourced(self, asked: Self, record: RunRecord | None) -> Self:
        """With `other_sources` as the command gives them, or else as the run began with them."""
        values = (record.source if record else {}) | asked.given()
        return self.model_copy(update={name: values[name] for name in self.other_sources if name in values})

    def _reading(self, asked: Self, record: RunRecord | None, workspace: Workspace) -> tuple[DataFlags, int]:
        """The data flags, and the vocabulary's size if they leave that open."""
        if record:
            return data_of_resume(asked, record, workspace), record.config["vocab_size"]
        return asked.only_data(), self.defaults()["vocab_size"]


def data_of_resume(asked: TrainingConfig, record: RunRecord, workspace: Workspace) -> DataFlags:
    """The run's prepared data, unless that is gone or the command says how to read its files."""
    given = asked.given(DataFlags).keys() - {"vocab_size", "workers", "skip_bad_rows"}  # which change no token
    given |= asked.given().keys() & asked.other_sources
    if not given and all((workspace.data / name).is_dir() for name in record.data_folders):
        return DataFlags(data=record.data_name)
    return _sources_of_resume(asked, record)


def _sources_of_resume(asked: TrainingConfig, record: RunRecord) -> DataFlags:
    given = asked.given(DataFlags)
    if not given.keys() & {"data", "mix"}:
        source = {name: value for name, value in record.source.items() if name not in asked.other_sources}
        given = source | {name: value for name, value in given.items() if name != "vocab_size"}
    flags = build_config(DataFlags, given)
    return (record.reading_rules < READING_RULES and FirstRules.of(flags)) or flags
