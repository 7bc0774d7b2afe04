"""A model and its base, or a rival, answer the same prompts, and a function scores both."""

import dataclasses
import gc
import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from staticfire.config.console import Table, counted, progress, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, json_sha256, write_atomically
from staticfire.config.workspace import Workspace
from staticfire.data.cache import slug_of
from staticfire.data.chat.examples import Conversations
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.data.prepare import Needs, prepare_held_out
from staticfire.evaluation.intervals import paired_interval, verdict
from staticfire.evaluation.kinds import Evaluation, EvaluationFlags, ModelKind, Score, only_tokens
from staticfire.grading.builtin import json_fields
from staticfire.grading.corpus import PromptCorpus, require_loading, stored_functions
from staticfire.grading.flags import Function, parse_functions
from staticfire.grading.grader import Grader, Marks
from staticfire.grading.rows import PROMPTS_KIND, PromptRow, Prompts, StoredRows, require_reference
from staticfire.models.base import ADAPTER_CONFIG, base_of_adapter, reopen_base
from staticfire.models.causal.workload import used_in_4bit
from staticfire.models.decoding.flags import USUAL_ANSWER, DecodingFlags, SteeringFlags, answer_limit
from staticfire.models.saved import SavedModel, stage_base

_TOKENS_IN_A_PASS = 32_768
_WRONG_ROWS = 50
_SHOWN_CHARACTERS = 400
_MOST_FIELDS = 100
_COMMAND = "modal volume get staticfire-{} {}"


class AccuracyEvaluation(Evaluation):
    """In this result, `metrics` has `accuracy`, or `reward` for a run's own rewards, for the model and for its base."""

    metric: str
    rows: int
    rows_in_all: int
    max_new_tokens: int
    base: str | None = None
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of the difference from the base."""
    changed_rows: str | None = None
    """The file that lists each row whose score differs from the base's."""
    answers: str | None = None
    """The file that has every row with its answer and its mark."""
    fetch: str | None = None
    """On Modal, the command that downloads `changed_rows`, and likewise for `answers`."""
    fetch_answers: str | None = None
    wrong: list[Json] = []
    """Some of the rows with the lowest marks, for the report."""
    fields: dict[str, list[float]] = {}
    """Under `json`, the accuracy of each of the references' fields: this model's, and then the other's."""

    def score(self) -> Score:
        score = self._scored(name := "accuracy" if "accuracy" in self.metrics else "reward")
        return score.but(rival=self.against or self.base, rival_value=self.metrics.get(f"base_{name}"))

    def tables(self) -> list[Table]:
        name = self.score().metric
        form = ".1%" if self.metrics["is_binary"] else ".3f"
        rows = [
            [title, f"{self.metrics[prefix + name]:{form}}", *self._lengths(prefix)]
            for title, prefix in (("This model", ""), (self._other, "base_"))
            if prefix + name in self.metrics
        ]
        tables = [(["", f"{name.capitalize()} ({self.metric})", "Tokens an answer", "Cut off"], rows)]
        if self.fields:
            fields = [[path, *(f"{share:.1%}" for share in shares)] for path, shares in self.fields.items()]
            tables.append((["Field", "This model", *([self._other] if self.base else [])], fields))
        return tables

    def details(self) -> list[Table]:
        rows = [[str(each[key]) for key in ("prompt", "reference", "completion", "mark")] for each in self.wrong]
        return [(["Prompt", "Reference", "Wrong answer", "Mark"], rows)] if rows else []

    @property
    def _other(self) -> str:
        return self.against or f"Base ({self.base})"

    def notes(self) -> list[str]:
        part = f", evenly spaced among {self.rows_in_all:,}" if self.rows < self.rows_in_all else ""
        notes = [f"{counted(self.rows, 'row')}{part}, with greedy answers of up to {self.max_new_tokens:,} tokens."]
        if cut := self.metrics.get("cut_rows"):
            notes.append(f"{counted(int(cut), 'answer')} reached that limit or the model's context, and did not end.")
        if self.answers:
            fetch = f" To fetch that: {self.fetch_answers}" if self.fetch_answers else ""
            notes.append(f"Every row, with its answer and its mark, is in {self.answers}.{fetch}")
        if not self.base:
            return [*notes, "The model names no base to compare it with."]
        scale, unit = (100, " points") if self.metrics["is_binary"] else (1, "")
        notes.append(f"Difference: {scale * (self.metrics['difference'] or 0):+.3g}{unit}.")
        notes[-1] += verdict(self.interval, scale=scale)
        better = self.metrics["better_rows"]
        worse = self.metrics["worse_rows"]
        notes.append(f"{better:,} row(s) got better and {worse:,} worse. They are in {self.changed_rows}.")
        return notes + ([f"To fetch that: {self.fetch}"] if self.fetch else [])

    def _lengths(self, prefix: str) -> list[str]:
        return [f"{self.metrics[f'{prefix}length']:.0f}", f"{self.metrics[f'{prefix}truncated']:.0%}"]


class AccuracyKind(ModelKind):
    """Evaluates any language model by scoring its answers with `--metric`."""

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        _, functions, rows, _ = self._questions(config, found, workspace)
        require_loading(functions)
        if base := _base_of(config, found, workspace):
            _prompts_for(config, base, found, rows)
        return super().prepare(config, found, workspace)

    def held_out(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Corpus:
        if not config.data:
            corpus = config.own_data(workspace)
        else:
            needs = Needs(found.vocabulary, builder=PromptCorpus(config.metric, False))
            corpus = prepare_held_out(config.data_flags(), workspace, needs)
        if corpus.examples not in (PROMPTS_KIND, Conversations.kind):
            raise InputError(
                f"--metric needs prompts with their answers, and the held-out data is {corpus.examples or 'text'}. "
                "Give such rows as --data."
            )
        return corpus

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        corpus, functions, rows, count = self._questions(config, found, workspace)
        base = _base_of(config, found, workspace)
        name = "accuracy" if config.metric else "reward"
        most = config.max_new_tokens or _trained_tokens(config, workspace) or _limit_for(rows, found)
        with closing(Grader(functions, config.reward_timeout)) as grader:
            grader.start()
            asked = [(each, _prompts_for(config, each, found, rows)) for each in filter(None, [found, base])]
            marked = [_marked(config, each, own, most, grader, workspace) for each, own in asked]
        marks_MB = np.stack([each.marks.total_B for each in marked])
        if not (kept := np.flatnonzero(~np.isnan(marks_MB).any(0))).size:
            raise InputError(f"{functions[0].name} returned None for every row, so there is nothing to measure.")
        if len(kept) < len(rows):
            warn(
                f"{len(rows) - len(kept):,} row(s) have no mark, because the function returned None. They are left out."
            )
        metrics: Json = {"is_binary": int(np.isin(marks_MB[:, kept], (0, 1)).all())}
        for prefix, marks_B, each in zip(("", "base_"), marks_MB[:, kept], marked, strict=False):
            metrics |= {prefix + key: value for key, value in {name: float(marks_B.mean()), **each.figures}.items()}
        data = config.data_label(corpus.name)
        metric = " and ".join(each.name for each in functions)
        label = "-".join([data, metric, *_variant(config)])
        answered = [_answered(row, at, marked) for at, row in enumerate(rows)]
        answers, fetch = _write_rows(answered, "answers", label, config, found, workspace)
        best = 1 if metrics["is_binary"] else marks_MB[0, kept].max()
        wrong = sorted((at for at in kept if marks_MB[0, at] < best), key=lambda at: marks_MB[0, at])
        result = AccuracyEvaluation(
            data=data,
            metric=metric,
            answers=answers,
            fetch_answers=fetch,
            wrong=[_shown(rows[at], answered[at]) for at in wrong[:_WRONG_ROWS]],
            fields=_field_accuracies(rows, marked) if functions == [Function("json")] else {},
            rows=len(kept),
            rows_in_all=count - len(rows) + len(kept),
            max_new_tokens=most,
            metrics=metrics,
        )
        if not base:
            return result
        gains_B = marks_MB[0, kept] - marks_MB[1, kept]
        metrics |= {"difference": float(gains_B.mean())}
        metrics |= {"better_rows": int((gains_B > 0).sum()), "worse_rows": int((gains_B < 0).sum())}
        changed, fetch = _write_rows(
            [answered[at] for at in kept[gains_B != 0]], "changed", label, config, found, workspace
        )
        return result.but(
            metrics=metrics,
            base=base.base.label,
            interval=paired_interval(gains_B, bool(metrics["is_binary"])),
            changed_rows=changed,
            fetch=fetch,
        )

    def _questions(
        self, config: EvaluationFlags, found: SavedModel, workspace: Workspace
    ) -> tuple[Corpus, list[Function], list[PromptRow], int]:
        """Returns the data, the scoring functions, the rows to answer, and the number of rows in all."""
        stored = StoredRows(corpus := self.held_out(config, found, workspace), "val")
        functions = parse_functions(config.metric) if config.metric else stored_functions(corpus)
        rows = [stored[at] for at in evenly_spaced(len(stored), config.eval_rows)]
        for row in rows:
            require_reference(row.where, row.reference, Prompts.marked_by(functions).built_ins)
        return corpus, functions, rows, len(stored)


class RewardKind(ModelKind):
    """Evaluates a train_grpo model by its own rewards, as its held-out prompts have no answers to take a loss on."""

    examples = PROMPTS_KIND

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        return (ModelKind() if config.data else AccuracyKind()).prepare(config, found, workspace)

    def measure(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Evaluation:
        return (ModelKind() if config.data else AccuracyKind()).measure(config, found, workspace)


class _Marked(NamedTuple):
    marks: Marks
    figures: Json
    logprobs: list[list[Json]]


def _prompts_for(
    config: EvaluationFlags, model: SavedModel, found: SavedModel, rows: list[PromptRow]
) -> list[PromptRow]:
    """Returns the rows with their prompts in a rival's own tokens and chat template."""
    vocabulary = model.vocabulary
    if not config.against or model is found or vocabulary.sha256() == found.vocabulary.sha256():
        return rows
    if not rows[0].has_its_turns:
        raise only_tokens(config)
    return [dataclasses.replace(row, ids=vocabulary.prompt(row.conversation)) for row in rows]


def _marked(
    config: EvaluationFlags,
    found: SavedModel,
    rows: Sequence[PromptRow],
    most: int,
    grader: Grader,
    workspace: Workspace,
) -> _Marked:
    """Generates and scores answers a few batches at a time, so that a function which fails does so early."""
    gc.collect()  # the other model may still hold the device's memory
    with config.computing() as placement, progress("Answering", len(rows)) as show:
        model = found.load(placement, workspace)
        limit = model.longest_context(DecodingFlags())[0]
        vocabulary = model.vocabulary
        if long := next((row for row in rows if len(row.ids) > limit), None):
            raise InputError(f"{long.where}: its prompt has {len(long.ids):,} tokens, and the model reads {limit:,}.")
        order = sorted(range(len(rows)), key=lambda at: -len(rows[at].ids))
        size = config.micro_batch or max(_TOKENS_IN_A_PASS // (len(rows[order[0]].ids) + min(most, USUAL_ANSWER)), 1)
        answers = list[list[int]]()
        logprobs = []
        parts = []
        for start in range(0, len(rows), 4 * size):  # more than a batch, so that one long answer holds up few
            asked = [rows[at] for at in order[start : start + 4 * size]]
            streams = model.streams(
                [row.ids for row in asked], most, at_once=size, steering=config.given(SteeringFlags)
            )
            answers += (new := [stream.ids for stream in streams])
            logprobs += [model.guides[0].logprobs(stream.logprobs) for stream in streams if config.wants_logprobs]
            parts.append(grader.mark(asked, new, vocabulary))
            show(len(answers), f"{len(answers):,} of {len(rows):,} rows, with {found.base.label}")
    back = np.argsort(order)
    texts = [text for part in parts for text in part.texts]
    each_BF, total_B, cut_B = (
        np.concatenate([getattr(part, name) for part in parts])[back] for name in ("each_BF", "total_B", "cut_B")
    )
    figures = {"length": float(np.mean(list(map(len, answers)))), "truncated": float(cut_B.mean())}
    figures["cut_rows"] = int(cut_B.sum())
    marks = Marks([texts[at] for at in back], each_BF, total_B, {}, cut_B)
    return _Marked(marks, figures, [logprobs[at] for at in back if logprobs])


def _limit_for(rows: Sequence[PromptRow], found: SavedModel) -> int:
    longest = max((len(found.vocabulary.encode(each)) for row in rows for each in row.references), default=0)
    return answer_limit(max(longest, found.seq_len), found.vocabulary.thinks)


def _trained_tokens(config: EvaluationFlags, workspace: Workspace) -> int | None:
    """Returns a GRPO run's --max-new-tokens, if the run is scored by its own rewards."""
    record = (run := config.run_folder(workspace)) and not config.metric and run.record()
    return record.config.get("max_new_tokens") if record else None


def _base_of(config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> SavedModel | None:
    """Returns the rival, or else the pretrained model that training began with, if there is one."""
    if config.against:
        return config.rival(workspace)
    of_run = (run := config.run_folder(workspace)) and run.record()
    if record := found.about.get("base") or (of_run and of_run.base):
        base = reopen_base(record, workspace) if record["pretrained"] else None
    else:
        is_adapter = (found.base.folder / ADAPTER_CONFIG).exists()
        base = base_of_adapter(found.base.folder, workspace) if is_adapter else None
    about = {"lora": {"load_in_4bit": True}} if used_in_4bit(found) else {}  # or it would not fit the same GPU
    return SavedModel(stage_base(base, workspace), about) if base else None


def _variant(config: EvaluationFlags) -> list[str]:
    """Returns what tells this evaluation's files from others on the same data."""
    steering = config.given(SteeringFlags)
    parts = [config.against, config.checkpoint and f"step {config.checkpoint}", steering and json_sha256(steering)[:6]]
    return [slug_of(str(part)) for part in parts if part]


def _answered(row: PromptRow, at: int, marked: Sequence[_Marked]) -> Json:
    facts: Json = {"row": row.where, "prompt": row.prompt, "reference": row.reference}
    for prefix, (marks, _, logprobs) in zip(("", "base_"), marked, strict=False):
        facts[f"{prefix}completion"] = marks.texts[at]
        facts[f"{prefix}finish_reason"] = "length" if marks.cut_B[at] else "stop"
        facts[f"{prefix}mark"] = None if np.isnan(marks.total_B[at]) else float(marks.total_B[at])
        facts |= {f"{prefix}logprobs": logprobs[at]} if logprobs else {}
    return facts


def _shown(row: PromptRow, answered: Json) -> Json:
    texts = {"prompt": row.question, "reference": " | ".join(row.references), "completion": answered["completion"]}
    cut = {
        key: text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} [...]"
        for key, text in texts.items()
    }
    return cut | {"mark": answered["mark"]}


def _field_accuracies(rows: Sequence[PromptRow], marked: Sequence[_Marked]) -> dict[str, list[float]]:
    """Returns each model's share of valid JSON, and its accuracy for each field, over the references that have it."""
    hits: dict[str, list[list[bool]]] = {"(valid JSON)": []}
    for at, row in enumerate(rows):
        answers = [json_fields(each.marks.texts[at]) for each in marked]
        hits["(valid JSON)"].append([answer is not None for answer in answers])
        for path, value in (json_fields(row.references[0]) or {}).items():
            hits.setdefault(".".join(path) or "(the value)", []).append(
                [(each or {}).get(path) == value for each in answers]
            )
    commonest = sorted(hits, key=lambda path: -len(hits[path]))[:_MOST_FIELDS]
    return {path: np.mean(hits[path], 0).tolist() for path in commonest}


def _write_rows(
    rows: list[Json], kind: str, label: str, config: EvaluationFlags, found: SavedModel, workspace: Workspace
) -> tuple[str | None, str | None]:
    """Returns the file's path, and on Modal the command that downloads it."""
    if config.dry_run:
        return None, None
    run = config.run_folder(workspace)
    folder = run.path / kind if run else workspace.cache / kind / slug_of(found.base.label)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{label.replace(' ', '-')[:120]}.jsonl"
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write_atomically(path, lines.encode(errors="backslashreplace"))
    gc.collect()  # a model that is still alive keeps its files open, and a volume could not commit
    workspace.commit()
    volume, *inside = path.relative_to(workspace.home).parts
    return str(path), _COMMAND.format(volume, Path(*inside)) if workspace.rented else None
