"""Measures whether training helped: a model and its base answer the same prompts, and a function scores both."""

import gc
import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from staticfire.config.console import Table, counted, progress, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, write_atomically
from staticfire.config.workspace import Workspace
from staticfire.data.cache import slug_of
from staticfire.data.chat.examples import Conversations
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.data.prepare import Needs, prepare_held_out
from staticfire.evaluation.intervals import paired_interval
from staticfire.evaluation.kinds import Evaluation, EvaluationFlags, ModelKind
from staticfire.grading.corpus import PromptCorpus, require_loading, stored_functions
from staticfire.grading.flags import Function, parse_functions
from staticfire.grading.grader import Grader, Marks
from staticfire.grading.rows import PROMPTS_KIND, PromptRow, Prompts, StoredRows, require_reference
from staticfire.models.base import ADAPTER_CONFIG, base_of_adapter, reopen_base
from staticfire.models.causal.workload import used_in_4bit
from staticfire.models.decoding.flags import DecodingFlags, answer_limit
from staticfire.models.saved import SavedModel, stage_base

_USUAL_ANSWER = 512
_TOKENS_IN_A_PASS = 32_768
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
    fetch: str | None = None

    def tables(self) -> list[Table]:
        name = "accuracy" if "accuracy" in self.metrics else "reward"
        form = ".1%" if self.metrics["is_binary"] else ".3f"
        rows = [
            [title, f"{self.metrics[prefix + name]:{form}}", *self._lengths(prefix)]
            for title, prefix in (("This model", ""), (f"Base ({self.base})", "base_"))
            if prefix + name in self.metrics
        ]
        return [(["", f"{name.capitalize()} ({self.metric})", "Tokens an answer", "Cut off"], rows)]

    def notes(self) -> list[str]:
        part = f", evenly spaced among {self.rows_in_all:,}" if self.rows < self.rows_in_all else ""
        notes = [f"{counted(self.rows, 'row')}{part}, with greedy answers of up to {self.max_new_tokens:,} tokens."]
        if cut := self.metrics.get("cut_rows"):
            notes.append(f"{counted(int(cut), 'answer')} reached that limit or the model's context, and did not end.")
        if not self.base:
            return [*notes, "The model names no base to compare it with."]
        scale, unit = (100, " points") if self.metrics["is_binary"] else (1, "")
        notes.append(f"Difference: {scale * (self.metrics['difference'] or 0):+.3g}{unit}.")
        if self.interval:
            low, high = (scale * end for end in self.interval)
            verdict = "better" if low > 0 else "worse" if high < 0 else "not shown to differ"
            notes[-1] += f" Its paired 95% interval is {low:+.3g} to {high:+.3g}, so the model is {verdict}."
        better = self.metrics["better_rows"]
        worse = self.metrics["worse_rows"]
        notes.append(f"{better:,} row(s) got better and {worse:,} worse. They are in {self.changed_rows}.")
        return notes + ([f"To fetch that: {self.fetch}"] if self.fetch else [])

    def _lengths(self, prefix: str) -> list[str]:
        return [f"{self.metrics[f'{prefix}length']:.0f}", f"{self.metrics[f'{prefix}truncated']:.0%}"]


class AccuracyKind(ModelKind):
    """Evaluates any language model by scoring its answers with `--metric`."""

    def prepare(self, config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> Json:
        require_loading(self._questions(config, found, workspace)[1])
        _base_of(config, found, workspace)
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
            marked = [_marked(config, each, rows, most, grader, workspace) for each in filter(None, [found, base])]
        marks_MB = np.stack([marks.total_B for marks, _ in marked])
        if not (kept := np.flatnonzero(~np.isnan(marks_MB).any(0))).size:
            raise InputError(f"{functions[0].name} returned None for every row, so there is nothing to measure.")
        if len(kept) < len(rows):
            warn(
                f"{len(rows) - len(kept):,} row(s) have no mark, because the function returned None. They are left out."
            )
        metrics: Json = {"is_binary": int(np.isin(marks_MB[:, kept], (0, 1)).all())}
        for prefix, marks_B, (_, figures) in zip(("", "base_"), marks_MB[:, kept], marked, strict=False):
            metrics |= {prefix + key: value for key, value in {name: float(marks_B.mean()), **figures}.items()}
        result = AccuracyEvaluation(
            data=config.data_label(corpus.name),
            metric=" and ".join(each.name for each in functions),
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
        changed = [_changed(rows[at], at, marked[0][0], marked[1][0]) for at in kept[gains_B != 0]]
        return result.but(
            metrics=metrics,
            base=base.base.label,
            interval=paired_interval(gains_B, bool(metrics["is_binary"])),
            **_write_changed(changed, f"{result.data}-{result.metric}", config, found, workspace),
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


def _marked(
    config: EvaluationFlags,
    found: SavedModel,
    rows: Sequence[PromptRow],
    most: int,
    grader: Grader,
    workspace: Workspace,
) -> tuple[Marks, Json]:
    """Generates and scores answers a few batches at a time, so that a function which fails does so early."""
    gc.collect()  # the other model may still hold the device's memory
    with config.computing() as placement, progress("Answering", len(rows)) as show:
        model = found.load(placement, workspace)
        limit = model.longest_context(DecodingFlags())[0]
        vocabulary = model.vocabulary
        if long := next((row for row in rows if len(row.ids) > limit), None):
            raise InputError(f"{long.where}: its prompt has {len(long.ids):,} tokens, and the model reads {limit:,}.")
        order = sorted(range(len(rows)), key=lambda at: -len(rows[at].ids))
        size = config.micro_batch or max(_TOKENS_IN_A_PASS // (len(rows[order[0]].ids) + min(most, _USUAL_ANSWER)), 1)
        answers = list[list[int]]()
        parts = []
        for start in range(0, len(rows), 4 * size):  # more than a batch, so that one long answer holds up few
            asked = [rows[at] for at in order[start : start + 4 * size]]
            answers += (new := model.complete([row.ids for row in asked], most, at_once=size))
            parts.append(grader.mark(asked, new, vocabulary))
            show(len(answers), f"{len(answers):,} of {len(rows):,} rows, with {found.base.label}")
    back = np.argsort(order)
    texts = [text for part in parts for text in part.texts]
    each_BF, total_B, cut_B = (
        np.concatenate([getattr(part, name) for part in parts])[back] for name in ("each_BF", "total_B", "cut_B")
    )
    figures = {"length": float(np.mean(list(map(len, answers)))), "truncated": float(cut_B.mean())}
    figures["cut_rows"] = int(cut_B.sum())
    return Marks([texts[at] for at in back], each_BF, total_B, {}, cut_B), figures


def _limit_for(rows: Sequence[PromptRow], found: SavedModel) -> int:
    longest = max((len(found.vocabulary.encode(each)) for row in rows for each in row.references), default=0)
    return answer_limit(max(longest, found.seq_len), found.vocabulary.thinks)


def _trained_tokens(config: EvaluationFlags, workspace: Workspace) -> int | None:
    """Returns a GRPO run's --max-new-tokens, if the run is scored by its own rewards."""
    record = (run := config.run_folder(workspace)) and not config.metric and run.record()
    return record.config.get("max_new_tokens") if record else None


def _base_of(config: EvaluationFlags, found: SavedModel, workspace: Workspace) -> SavedModel | None:
    """Returns the pretrained model that training began with, if there is one."""
    of_run = (run := config.run_folder(workspace)) and run.record()
    if record := found.about.get("base") or (of_run and of_run.base):
        base = reopen_base(record, workspace) if record["pretrained"] else None
    else:
        is_adapter = (found.base.folder / ADAPTER_CONFIG).exists()
        base = base_of_adapter(found.base.folder, workspace) if is_adapter else None
    about = {"lora": {"load_in_4bit": True}} if used_in_4bit(found) else {}  # or it would not fit the same GPU
    return SavedModel(stage_base(base, workspace), about) if base else None


def _changed(row: PromptRow, at: int, own: Marks, base: Marks) -> Json:
    facts: Json = {"row": row.where, "prompt": row.prompt, "reference": row.reference}
    for prefix, marks in (("base_", base), ("", own)):
        facts[f"{prefix}completion"] = marks.texts[at]
        facts[f"{prefix}finish_reason"] = "length" if marks.cut_B[at] else "stop"
        facts[f"{prefix}mark"] = float(marks.total_B[at])
    return facts


def _write_changed(
    rows: list[Json], label: str, config: EvaluationFlags, found: SavedModel, workspace: Workspace
) -> Json:
    run = config.run_folder(workspace)
    folder = run.path / "changed" if run else workspace.cache / "changed" / slug_of(found.base.label)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{label.replace(' ', '-')[:120]}.jsonl"
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    write_atomically(path, lines.encode(errors="backslashreplace"))
    gc.collect()  # a model that is still alive keeps its files open, and a volume could not commit
    workspace.commit()
    volume, *inside = path.relative_to(workspace.home).parts
    return {"changed_rows": str(path)} | ({"fetch": _COMMAND.format(volume, Path(*inside))} if workspace.rented else {})
