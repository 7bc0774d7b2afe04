"""The config and builders of train_router, which trains a sentence encoder, a language model, or both in turn.

A run has a language model if it has a base. It has an encoder if it has no base, or if --encoder names one.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, cast

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Text, flag
from staticfire.config.results import Metric
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import Needs, is_tokenized, prepare_corpus
from staticfire.data.preview import Preview, preview_data
from staticfire.engine.workload import Workload
from staticfire.features.routing.encoder_files import DEFAULT_ENCODER, ENCODER_FOLDER, EncoderFiles, files_in_encoder
from staticfire.features.routing.notes import DEFAULT_WRITTEN_QUERIES, note_files
from staticfire.features.routing.preparing import NoteSource, RouterRows
from staticfire.features.routing.rows import ROWS_FILE, Routes, TrainingRows
from staticfire.models.base import ROUTER_MODEL
from staticfire.models.lora import Lora
from staticfire.runs.folder import RunFolder
from staticfire.train.builders import AdapterBuilder, TextData
from staticfire.train.config import AdapterConfig
from staticfire.train.job import TrainingJob, Trial, WantedBase, WarmStart

if TYPE_CHECKING:
    from staticfire.engine.task import Task
    from staticfire.features.routing.encoder_task import EncoderTask
    from staticfire.features.routing.task import RouterTask

ENCODER_LOSS = Metric("encoder_val_loss", "nats a query", title="The encoder's held-out loss", is_proxy=True)
_SHARED_DEFAULTS = {"query_dropout": 0.15, "calibration_share": 0.15}
_ENCODER_DEFAULTS = {"optimizer": "adamw", "batch": 16, "seq_len": 128, "lora_rank": 32, "warmup": 0.1}
_ENCODER_EPOCHS = 3
_ENCODER_LR = 1.5e-3
_ONE_DEVICE = "With both an encoder and a language model, a router trains on one device. Drop --processes."
_FOR_A_LANGUAGE_MODEL = (
    *("all_weights", "load_in_4bit", "lora_targets"),
    *("lora_expert_rank", "lora_tokens", "balance_loss"),
)


class RouterConfig(AdapterConfig):
    """Routes (part of the recipe)."""

    stage: ClassVar[str] = "train_router"
    other_sources: ClassVar[tuple[str, ...]] = ("encoder", "documents", "query_writer", "written_queries")

    base: Text | None = None
    """Train a LoRA on this language model, which writes the slug: OWNER/NAME[@REV] on the Hub, a folder, or a run."""
    encoder: Text | None = None
    """The sentence encoder, on the Hub or in a folder. Without it: all-mpnet-base-v2, unless there is a --base."""
    documents: Text | None = None
    """In place of --data, a folder with a Markdown or text note for each slug. Repeating the command updates it."""
    query_writer: Text | None = None
    """A chat model that adds model-written queries to each note."""
    written_queries: Annotated[Count, Field(le=100)] | None = None
    """The most that it writes for a note. Without it: 3."""
    query_field: Text | None = None
    """The column that holds the query. Without it: query or text."""
    slug_field: Text | None = None
    """The column that holds the slug. Without it: slug, category or label."""
    query_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of a query's tokens that are left out, so that no slug hangs on one word. Default: 0.15."""
    calibration_share: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The share of the training rows, up to 1,000, that fit the weights and calibrate the scores. Default: 0.15."""

    @model_validator(mode="wrap")
    @classmethod
    def _named_by_its_folder(cls, values: Any, build: ModelWrapValidatorHandler[Self]) -> Self:
        """Names a run of notes by their folder, so that it keeps its name when they change. Others go by their data."""
        if not (config := build(values)).documents or config.run or not isinstance(values, dict):
            return config
        recipe = {name: value for name, value in config.given().items() if name in config.recipe()}
        return build(values | {"run": f"router-{json_sha256([config.source(), recipe])[:10]}"})

    @model_validator(mode="after")
    def _consistent_parts(self) -> Self:
        given = self.given().keys()
        if self.text_field:
            raise ValueError("A router's columns are named by --query-field and --slug-field. Drop --text-field.")
        if self.documents and (rows := given & {"data", "mix", "limit", "verbatim", "skip_bad_rows"}):
            raise ValueError(f"--documents takes the place of rows. Drop it, or {flag(min(rows))}.")
        if self.documents and self.base:
            raise ValueError("A language model cannot learn a new note without training. Drop --base.")
        if (self.query_writer and not self.documents) or (self.written_queries and not self.query_writer):
            raise ValueError("--query-writer is for --documents, and --written-queries for --query-writer.")
        if (self.encoder or self.documents) and not self.base and (own := _language_model_flags(self)):
            raise ValueError(f"{flag(own[0])} is for a language model, and the encoder takes a LoRA. Drop it.")
        if self.encoder and self.base and self.processes * self.nodes > 1:
            raise ValueError(_ONE_DEVICE)
        return self

    def files_of(self, name: str, path: Path) -> list[Path] | None:
        finders = {"encoder": files_in_encoder, "documents": note_files}
        return finders[name](path) if name in finders else None

    def source(self) -> Json:
        own = self.model_dump(include={*self.other_sources}, exclude_none=True)
        for name in own.keys() - {"written_queries"}:
            if name == "documents" or Path(own[name]).expanduser().exists():
                own[name] = str(Path(own[name]).expanduser().absolute())
        return {name: value for name, value in super().source().items() if name != "data" or not self.documents} | own


def _language_model_flags(config: RouterConfig) -> list[str]:
    return [name for name in _FOR_A_LANGUAGE_MODEL if getattr(config, name)]


class RouterData(TextData):
    config: RouterConfig
    asked: RouterConfig

    def needs(self, tokenizing: bool = True, is_sample: bool = False) -> Needs:
        # A chat template's system prompt would be longer than most queries.
        vocabulary = self.vocabulary(tokenizing)
        plain = Routes(self.config.query_field, self.config.slug_field)
        vocabulary = vocabulary and vocabulary.without_template()
        share = RouterBuilder(self.job).decided("calibration_share")
        if is_tokenized(self.config.data) or (self.job.base and not (self.config.encoder or share)):
            return Needs(vocabulary, plain)
        files = (
            EncoderFiles(self.config.encoder or DEFAULT_ENCODER) if self.config.encoder or not self.job.base else None
        )
        rows = RouterRows(
            **dataclasses.asdict(plain),
            calibration_share=share,
            with_model=bool(self.job.base),
            encoder_sha256=files.identity if files and tokenizing else None,
            encoder=files,
            is_sample=is_sample,
        )
        vocabulary = files.vocabulary() if files and not self.job.base else vocabulary
        if not self.config.documents:
            return Needs(vocabulary, rows)
        count = self.config.written_queries or DEFAULT_WRITTEN_QUERIES
        return Needs(vocabulary, builder=NoteSource(self.config.documents, rows, self.config.query_writer, count))

    def prepare(self, workspace: Workspace) -> Corpus:
        if kept := self._kept(workspace):
            return prepare_corpus(kept, workspace, 0, 2, Needs(None, Routes()))
        return super().prepare(workspace)

    def preview(self, workspace: Workspace, seconds: float, sample_in: Path | None = None) -> Preview:
        if kept := self._kept(workspace):
            return preview_data(kept, workspace, 0, seconds, sample_in, Needs(None, Routes()))
        needs = self.needs(bool(sample_in), is_sample=True)
        return preview_data(self.flags(workspace), workspace, self.vocab_size(), seconds, sample_in, needs)

    def identity(self, corpus: Corpus) -> str:
        return super().identity(corpus) + corpus.meta.get("besides_sha256", "")

    def _kept(self, workspace: Workspace) -> DataFlags | None:
        """Returns flags for the run's own prepared data if the command asks for the same, even with edited notes."""
        asked = self.asked
        record = self.job.record
        if not (record and (workspace.data / record.data_name).is_dir()):
            return None
        if asked.documents and "documents" in record.source:
            same = (asked.source() | {"documents": record.source["documents"]}).items() <= record.source.items()
        else:
            same = not asked.documents and self.flags(workspace).data == record.data_name
        return DataFlags(data=record.data_name) if same else None


class RouterBuilder(AdapterBuilder):
    config: RouterConfig

    def checked(self) -> TrainingJob:
        config = self.config
        if (config.tokenizer or config.vocab_size) and not (config.base or self.job.base or is_tokenized(config.data)):
            raise InputError("The encoder brings its own tokenizer. Drop --tokenizer and --vocab-size.")
        return self.job

    def default_base(self) -> WantedBase | None:
        return super().default_base() if _language_model_flags(self.config) else None

    def can_trace(self) -> bool:
        return bool(self.job.base)

    def defaults(self) -> Json:
        if not self.job.base:
            return _SHARED_DEFAULTS | _ENCODER_DEFAULTS | {"vocab_size": 32_768}
        return super().defaults() | _SHARED_DEFAULTS | ({} if self.config.all_weights else {"lora_rank": 32})

    def longest_row(self) -> int:
        return super().longest_row() if self.job.base else self.defaults()["seq_len"]

    def default_epochs(self) -> float | None:
        return 10 if self.job.base else _ENCODER_EPOCHS

    def default_lr(self) -> float:
        return float(f"{0.7 * super().default_lr():.2g}") if self.job.base else _ENCODER_LR

    def for_data(self, data: Preview) -> TrainingJob:
        corpus = data.sample
        if corpus and (self.config.encoder or not self.job.base) and "besides_sha256" not in corpus.meta:
            raise InputError(f"{corpus.name} was prepared without an encoder. Give the files themselves.")
        if self.job.base:
            return super().for_data(data)
        staged = corpus.folder / ENCODER_FOLDER if corpus else None
        frozen = EncoderFiles(
            str(staged if staged and staged.is_dir() else self.config.encoder or DEFAULT_ENCODER)
        ).workload()
        slugs = corpus.meta["slugs"] if corpus else 0
        measured = dataclasses.replace(frozen, parameters=frozen.parameters + slugs * frozen.width)
        return AdapterBuilder.for_data(RouterBuilder(self.job.but(measured=measured)), data)

    def workload(self) -> Workload:
        if self.job.base:
            return super().workload()
        frozen = self.job.measured
        assert frozen
        adapter = self.decided("lora_rank") * 12 * frozen.width * frozen.layers  # 18 widths a block, in two of three
        return dataclasses.replace(
            frozen,
            parameters=frozen.parameters + adapter,
            **{name: self.decided(name) for name in ("batch", "seq_len", "optimizer", "low_memory")},
            row_tokens=self.job.row_tokens,
        )

    def require_consistent(self) -> None:
        if self.job.base:
            super().require_consistent()

    def require_buildable(self) -> None:
        if self.job.base:
            super().require_buildable()

    def trained_config(self) -> Json:
        return super().trained_config() or {"model_type": ROUTER_MODEL, "parameters": self.workload().parameters}

    def own_metrics(self, corpus: Corpus) -> Sequence[Metric]:
        return [] if self.job.base else [ENCODER_LOSS]

    def main_metric(self, declared: Sequence[Metric]) -> Metric | None:
        return super().main_metric(declared) if self.job.base else ENCODER_LOSS

    def task_type(self) -> "type[RouterTask]":
        from staticfire.features.routing.task import RouterTask

        return RouterTask

    def build(self, corpus: Corpus) -> Any:
        if not self.job.base:
            lora = self.lora()
            assert lora and self.config.seq_len
            return self._encoder_task(corpus, lora, self.config.seq_len)
        task = cast("RouterTask", super().build(corpus))
        task.query_dropout = self.config.query_dropout
        return task

    def warm_start(self, corpus: Corpus) -> WarmStart | None:
        """Returns the encoder's training as a warm start before the language model, with the encoder's own defaults."""
        if not (self.job.base and (corpus.folder / ENCODER_FOLDER).is_dir()):
            return None
        if self.config.processes * self.config.nodes > 1:  # a resume need not name either model
            raise InputError(_ONE_DEVICE)
        rank, seq_len = (cast(int, _ENCODER_DEFAULTS[name]) for name in ("lora_rank", "seq_len"))
        steps = math.ceil(_ENCODER_EPOCHS * len(TrainingRows.read(corpus.folder).tuning) / self.workload().batch)
        return WarmStart(lambda: self._encoder_task(corpus, Lora(rank, 2 * rank), seq_len), steps, _ENCODER_LR)

    def build_warmed(self, corpus: Corpus, weights: Path | None) -> "Task":
        task = self.build(corpus)
        if weights:
            task.encoder_router = weights.parent
        return task

    def describe_checkpoint(self, corpus: Corpus, run: RunFolder, folder: Path) -> None:
        """Completes a checkpoint's model folder. It loads the weights, to fit the classifiers to their output."""
        warm = run.path / "warm_start" / "model" / "model.safetensors"
        task: Any = self.build_warmed(corpus, warm if self.warm_start(corpus) else None)
        task.finish_from(folder / "model.safetensors")
        task.describe_model(folder)

    def trial(self, corpus: Corpus, workspace: Workspace) -> Trial | None:
        if not (corpus.folder / ROWS_FILE).is_file():
            return None
        size = sum(path.stat().st_size for path in files_in_encoder(corpus.folder / ENCODER_FOLDER))
        parts = (["the sentence encoder"] if size else []) + (["the language model"] if self.job.base else [])
        note = f"It trains {' and then '.join(parts)} on {corpus.meta['slugs']:,} slugs."
        if size:
            note += (
                f" Beyond the figures below, preparing stores the encoder's {size / 1e6:,.0f} MB and embeds the rows "
                f"once{', and the encoder trains first' if self.job.base else ''}."
            )
        return Trial(note, unproven=["fitting the classifiers to all rows"])

    def load_model(self, folder: Path) -> object:
        from staticfire.features.routing.router import Router

        return Router.load(folder)

    def _encoder_task(self, corpus: Corpus, lora: Lora, seq_len: int) -> "EncoderTask":
        from staticfire.features.routing.encoder_task import EncoderTask

        work = self.workload()
        task = EncoderTask(
            corpus.folder, lora, work.batch, work.tokens_per_step, seq_len, self.config.query_dropout, self.config.seed
        )
        task.is_warm_start = bool(self.job.base)
        return task

    def decided(self, name: str) -> Any:
        """Returns a flag's value as given, or else a new run's default. A stored recipe falls back on the field's."""
        is_decided = self.config.lr and self.config.vocab_size
        return (self.config.model_dump() | ({} if is_decided else self.defaults()) | self.config.given())[name]
