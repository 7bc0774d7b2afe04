"""Defines how each kind of finished model is evaluated and loaded. A feature adds a kind by subclassing `ModelKind`."""

import dataclasses
import gc
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from staticfire.config.console import Table, table
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Positive, Text, build_config, flag
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json, verify
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Conversations
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags, Encoding, RowCount
from staticfire.data.prepare import Needs, is_path, prepare_held_out
from staticfire.data.readers.folders import existing_path, split_glob
from staticfire.engine.flags import Precision
from staticfire.evaluation.intervals import verdict
from staticfire.grading.flags import MetricFlags, files_of, parse_functions
from staticfire.models.decoding.flags import SteeringFlags
from staticfire.models.saved import SavedModel
from staticfire.train.inference import InferenceFlags, ModelFlags

if TYPE_CHECKING:
    from staticfire.engine.placement import Where

READING_FLAGS = (
    *("text_field", "query_field", "slug_field", "encoding", "subset", "split"),
    *("limit", "verbatim", "skip_bad_rows", "response_only"),
)
_OBJECTIVES = {"ar": "Autoregressive", "diffusion": "Diffusion (upper bound)", "unigram": "Unigram baseline"}


class EvaluationFlags(SteeringFlags, MetricFlags, InferenceFlags):
    """Data."""

    usual_precision: ClassVar[Precision] = "fp32"

    data: Text | None = None
    """A file, a folder, a glob or hf:OWNER/NAME[@REV], of which all is scored. Without it: the run's held-out split."""
    against: Text | None = None
    """Compare with this run, folder or Hub model on the same rows. Without it, --metric compares with the base."""
    text_field: Text | None = None
    """The column that holds the text, or PROMPT+RESPONSE."""
    query_field: Text | None = None
    """For a router, the column that holds the query."""
    slug_field: Text | None = None
    """For a router, the column that holds the slug."""
    encoding: Encoding | None = None
    """The encoding of those files that are neither UTF-8 nor marked by a byte-order mark."""
    subset: Text | None = None
    """The configuration of an hf: data set."""
    split: Text | None = None
    """The split of an hf: data set or of a folder. Without it: the first of test, validation and train that it has."""
    limit: Count | None = None
    """Read only this many documents of --data."""
    verbatim: bool = False
    """Keep text exactly as it is: trim no space, and compose no accent."""
    skip_bad_rows: RowCount | None = None
    """Leave out up to this many rows that cannot be read, and list them in a file."""
    response_only: bool | None = None
    """Read rows as prompts and responses, and score the responses. Without it: as the model was trained."""
    tasks: Text | None = None
    """Instead of --data, run these tasks of lm-evaluation-harness, separated by commas. --limit cuts each short."""
    task_folder: Text | None = None
    """A folder with task files of your own. Paths in them are relative to it."""
    shots: Annotated[int, Field(ge=0, le=1000)] | None = None
    """The examples in each prompt of --tasks. Without it: each task's own number."""
    chat: bool = False
    """Put the prompts of --tasks in the model's chat template, as the harness's --apply_chat_template does."""
    dry_run: bool = False
    """Score a few rows on this CPU, store nothing, and estimate the time and the price on each GPU."""
    eval_tokens: Count = 262_144
    """The most tokens to score for each objective. A router is given every query."""
    eval_rows: Count = 1000
    """The most rows to answer: under --metric, and for a GRPO run, a strategist or a world model."""
    max_new_tokens: Count | None = None
    """The most tokens of an answer that is marked. Without it: by the references, or the GRPO run's own."""
    live_seconds: Positive | None = None
    """For a strategist, also run a trial of this length on the recorder's workload, on this machine."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides that trial's workloads, and the random actions that a strategist is compared with."""
    micro_batch: Count | None = None
    """Rows in one forward pass. Without it: about 4,096 tokens to score, or 32,768 to answer."""

    @model_validator(mode="after")
    def _tasks_or_data(self) -> Self:
        given = self.given()
        for_data = ("data", "metric", *(name for name in READING_FLAGS if name != "limit"))
        if self.tasks and (others := [name for name in for_data if name in given]):
            raise ValueError(f"--tasks bring their own data and metrics. Drop {flag(others[0])}.")
        if not self.tasks and (others := [name for name in ("task_folder", "shots", "chat") if name in given]):
            raise ValueError(f"{flag(others[0])} is for --tasks. Give that too, or drop it.")
        return self

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not (self.data or self.run or self.tasks):
            raise ValueError("Only a run has a held-out split. With --model, give --data.")
        if not (self.data or self.tasks) and (given := [flag(name) for name in READING_FLAGS if name in self.given()]):
            raise ValueError(f"{given[0]} says how to read --data. Give that too, or drop it.")
        if not self.metric and (given := list(map(flag, self.given(SteeringFlags)))):
            raise ValueError(f"{given[0]} is for the answers that --metric marks. Give that too, or drop it.")
        return self

    def models(self) -> list[ModelFlags]:
        return [self, *([ModelFlags(model=self.against)] if self.against else [])]

    def rival(self, workspace: Workspace) -> SavedModel | None:
        return SavedModel.find(self.against, workspace) if self.against else None

    def data_flags(self) -> DataFlags:
        return build_config(DataFlags, self.given(DataFlags))

    def data_label(self, prepared_name: str) -> str:
        return prepared_name if self.data else "held-out"

    def check_inputs(self) -> None:
        if self.data and is_path(self.data):
            split_glob(self.data)
        if self.task_folder and not existing_path(self.task_folder).is_dir():
            raise InputError(f"--task-folder {self.task_folder} is a file. Give the folder that holds it.")
        if self.metric:
            files_of(parse_functions(self.metric))

    def training_data(self, workspace: Workspace) -> Corpus | None:
        record = (run := self.run_folder(workspace)) and run.record()
        if not record or not all((workspace.data / name).is_dir() for name in record.data_folders):
            return None
        for name in record.data_folders:
            verify(workspace.data / name, hashes=False)
        return Corpus.open(workspace.data / record.data_name)

    def own_data(self, workspace: Workspace) -> Corpus:
        if not (corpus := self.training_data(workspace)):
            raise InputError(
                f"The prepared data of run {self.run} is gone. Repeat its training command, which prepares it "
                "again and trains nothing, or give --data."
            )
        return corpus


class Score(Record):
    """The one figure by which a model is better or worse than its rival on the same rows."""

    metric: str
    value: float
    higher_is_better: bool = True
    rival: str | None = None
    rival_value: float | None = None

    @property
    def lead(self) -> float | None:
        """Returns by how much the model is better than its rival, if it has one."""
        return None if self.rival_value is None else (self.value - self.rival_value) * (2 * self.higher_is_better - 1)


class Evaluation(Result):
    """Holds the result of `evaluate`. Each kind of model adds its own fields, and says how they are printed."""

    stage: str = "evaluate"
    data: str = "held-out"
    checkpoint: int | None = None
    examples: str | None = None
    """Names the kind of model, as its staticfire.json does."""
    against: str | None = None
    against_value: float | None = None
    """The rival's main figure, where the kind of model has no fuller comparison."""

    def score(self) -> Score | None:
        return None

    def _scored(self, metric: str, higher_is_better: bool = True) -> Score:
        figures = {"value": self.metrics[metric], "rival": self.against, "rival_value": self.against_value}
        return Score.model_validate({"metric": metric, "higher_is_better": higher_is_better} | figures)

    def all_notes(self) -> list[str]:
        if self.against_value is None or not (score := self.score()):
            return self.notes()
        compared = (
            f"On the same rows, {score.metric} is {score.value:.4g}, and {self.against_value:.4g} for {self.against}."
        )
        return [*self.notes(), compared]

    def tables(self) -> list[Table]:
        return [(["Metric", "Value"], [[name, str(value)] for name, value in self.metrics.items()])]

    def notes(self) -> list[str]:
        return []

    def details(self) -> list[Table]:
        """Returns tables that are too long for a terminal, and that only the report shows."""
        return []

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Returns bits per byte against tokens per forward pass, for each decoding mode."""
        return {}

    def lines(self) -> list[str]:
        return [*(line for each in self.tables() for line in [*table(*each), ""]), *self.all_notes()]


class LanguageEvaluation(Evaluation):
    rows: int
    tokens: int
    unigram_fitted_on: str
    curve: list[Json]
    speculative_tokens_per_pass: dict[str, float] | None
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of the difference in bits per byte from --against."""

    def score(self) -> Score:
        """Without a rival, the model is compared with the unigram baseline."""
        name = "ar_bits_per_byte" if "ar_bits_per_byte" in self.metrics else "diffusion_bits_per_byte"
        score = self._scored(name, higher_is_better=False)
        if self.against:
            return score.but(rival_value=self.metrics["against_bits_per_byte"])
        return score.but(rival="the unigram baseline", rival_value=self.metrics["unigram_bits_per_byte"])

    def tables(self) -> list[Table]:
        figures = [("bits_per_byte", 3), ("perplexity", 2), ("loss", 3)]
        rows = [
            [title, *(_with_error(self.metrics, f"{name}_{figure}", digits) for figure, digits in figures)]
            for name, title in _OBJECTIVES.items()
            if f"{name}_loss" in self.metrics
        ]
        curve = [[p["mode"], f"{p['tokens_per_pass']:.2f}", _with_error(p, "bits_per_byte", 3)] for p in self.curve]
        tables = [(["", "Bits/byte", "Perplexity", "Nats/token"], rows), (["Mode", "Tokens/pass", "Bits/byte"], curve)]
        return [(header, rows) for header, rows in tables if rows]

    def notes(self) -> list[str]:
        notes = [
            f"{self.tokens:,} tokens in {self.rows:,} row(s), with standard errors over rows. The unigram baseline "
            f"is fitted on {self.unigram_fitted_on}."
        ]
        if self.against:
            theirs, difference = self.metrics["against_bits_per_byte"], self.metrics["difference"]
            notes.append(f"{self.against} takes {theirs:.3f} bits per byte, so the difference is {difference:+.3f}.")
            notes[-1] += verdict(self.interval, higher_is_better=False)
        if speed := self.speculative_tokens_per_pass:
            notes.append(
                f"Speculation is shown at temperature 1. Greedy, it gives {speed['greedy']:.2f} tokens a pass."
            )
        return notes

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        modes = dict.fromkeys(point["mode"] for point in self.curve)
        return {m: [(p["tokens_per_pass"], p["bits_per_byte"]) for p in self.curve if p["mode"] == m] for m in modes}


class ModelKind:
    """Loads and evaluates a plain language model. Subclasses handle the other kinds."""

    examples: ClassVar[str | None] = None
    """The value of `examples` in the staticfire.json of such a model."""
    evaluation: ClassVar[type[Evaluation]] = LanguageEvaluation
    has_live_trial: ClassVar[bool] = False
    writes_text: ClassVar[bool] = True
    """Whether `load` gives a language model."""
    is_evaluated: ClassVar[bool] = True
    """Whether `evaluate` and `export` take such a model."""
    has_held_out_answers: ClassVar[bool] = True
    """Whether `evaluate` can score a run of this kind without --data."""
    measures_rival: ClassVar[bool] = True
    """Whether `measure` compares with --against itself. Otherwise `rival_value` does."""
    comparable_with_base: ClassVar[bool] = True
    """Whether the model that training began with can be scored like the trained one."""

    def load(self, name: str, device: "Where", workspace: Workspace) -> object:
        return SavedModel.find(name, workspace).load(device, workspace)

    def open(self, name: str, flags: InferenceFlags, workspace: Workspace) -> object:
        """Loads the model on the device and in the precision that the flags give."""
        if not self.writes_text:
            return self.load(name, flags.hardware().device, workspace)
        with flags.computing() as placement:
            return SavedModel.find(name, workspace).load(placement, workspace).under(flags.hardware().autocast)

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        """Returns flags under which `measure` finds the data prepared, and reaches no network for it."""
        corpus = self.held_out(config, found, workspace)
        if not config.metric and (rival := config.rival(workspace)):
            self._held_out_of_rival(config, rival, found, corpus, workspace)
            return config.flags_for(found)  # each model finds its own tokens again by the data's flags
        flags = {name: value for name, value in config.flags_for(found).items() if name not in READING_FLAGS}
        return flags | {"data": corpus.name, "response_only": bool(corpus.examples)} if config.data else flags

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        from staticfire.evaluation.language import RowLosses, language_figures

        corpus = self.held_out(config, found, workspace)
        rival = config.rival(workspace)
        other = self._held_out_of_rival(config, rival, found, corpus, workspace) if rival else corpus
        sizes = config.eval_tokens, config.micro_batch
        with config.computing() as placement:
            training = config.training_data(workspace)
            figures, losses = language_figures(found.load(placement, workspace), corpus, training, *sizes)
            if rival:
                gc.collect()  # the first model may still hold the device's memory
                theirs = RowLosses.of(rival.load(placement, workspace), other, found.seq_len, *sizes)
                compared, figures["interval"] = losses.compared(theirs)
                figures["metrics"] |= compared
        return LanguageEvaluation(data=config.data_label(corpus.name), **figures)

    def rival_value(self, config: EvaluationFlags, rival: SavedModel, workspace: Workspace) -> float:
        """Returns the rival's main figure on the rows that `config` names."""
        score = self.measure(config, rival, workspace).score()
        assert score
        return score.value

    def _held_out_of_rival(
        self, config: EvaluationFlags, rival: SavedModel, found: SavedModel, corpus: Corpus, workspace: Workspace
    ) -> Corpus:
        if rival.vocabulary.sha256() == found.vocabulary.sha256():
            return corpus
        needs = dataclasses.replace(self.needs(config, found), vocabulary=rival.vocabulary)
        if config.data:
            return prepare_held_out(config.data_flags(), workspace, needs)
        if corpus.examples:
            raise only_tokens(config)
        with tempfile.TemporaryDirectory() as scratch:
            rows = (json.dumps({"text": text}) + "\n" for text in _held_out_texts(corpus))
            (path := Path(scratch, "held-out.jsonl")).write_text("".join(rows), encoding="utf-8")
            return prepare_held_out(DataFlags(data=str(path), verbatim=True), workspace, needs)

    def held_out(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Corpus:
        if config.data:
            return prepare_held_out(config.data_flags(), workspace, self.needs(config, found))
        return config.own_data(workspace)

    def needs(self, config: EvaluationFlags, found: SavedModel) -> Needs:
        if config.query_field or config.slug_field:
            raise InputError("--query-field and --slug-field are for a router. Use --text-field.")
        answers = found.answers if config.response_only is None else config.response_only
        return Needs(found.vocabulary, Conversations() if answers else None)


def _held_out_texts(corpus: Corpus) -> list[str]:
    """Turns the held-out tokens back into their documents."""
    stream = corpus.stream("val")
    ids = stream.read(0, len(stream))
    documents = np.split(ids, np.flatnonzero(ids == corpus.special_ids.eos))
    return [text for text in corpus.tokenizer().decode_batch([each.tolist() for each in documents]) if text.strip()]


def only_tokens(config: EvaluationFlags) -> InputError:
    return InputError(
        f"{config.against} has another tokenizer or chat template, and the held-out rows of {config.run} are kept "
        "only as tokens. Give rows as --data."
    )


def _with_error(figures: Json, name: str, digits: int) -> str:
    error = figures[f"{name}_se"]
    return f"{figures[name]:,.{digits}f}" + ("" if error is None else f" ± {error:,.{digits}f}")
