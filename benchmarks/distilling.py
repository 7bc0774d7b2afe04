"""train_distill on Banking77: the student's accuracy against train_sft's, and a step's speed against TRL's.

python -m benchmarks.distilling --data BANKING77 --folder WORK

It takes every third intent. The teacher learns from 1,000 labelled queries of train.csv. The next 400 are for tuning,
and the student gets the rest without their labels. The folder keeps the teacher for later commands.
"""

import argparse
import csv
import functools
import gc
import json
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import staticfire
from benchmarks.defaults import default_hardware, default_trainer
from benchmarks.measuring import clock, machine
from benchmarks.sft import BATCH, their_lora, their_model
from staticfire.config.console import hushed, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.engine.task import Share
from staticfire.features.distilling.task import Lesson
from staticfire.models.saved import stage_base
from staticfire.stages import train_distill
from staticfire.train.identity import with_base
from staticfire.train.job import TrainingJob

TEACHERS_BASE = "HuggingFaceTB/SmolLM2-360M-Instruct"
_MOST_TOKENS = 16
_UNCHECKPOINTED = {"gradient_checkpointing": False}
TRL_SETTINGS: dict[str, Json] = {
    "TRL, defaults": {},
    "TRL, no checkpointing": _UNCHECKPOINTED,
    "TRL, no checkpointing, 4 rows at a time": _UNCHECKPOINTED
    | {"per_device_train_batch_size": 4, "gradient_accumulation_steps": BATCH // 4},
}
_AS_TRL = {"on_policy": 1.0, "beta": 1.0, "temperature": 1.0}


def write_splits(data: Path, folder: Path) -> None:
    def rows(name: str) -> list[Json]:
        with (data / name).open(encoding="utf-8", newline="") as file:
            pairs = [
                (row["text"].strip(), row["category"].lower().strip("?").replace("_", " "))
                for row in csv.DictReader(file)
            ]
        intents = set(sorted({intent for _, intent in pairs})[::3])
        kept = [
            {"system": "Name the intent.", "prompt": text, "answer": intent}
            for text, intent in pairs
            if intent in intents
        ]
        random.Random(0).shuffle(kept)
        return kept

    training = rows("train.csv")
    unlabelled = [{key: row[key] for key in ("system", "prompt")} for row in training[1400:]]
    splits = {
        "labelled": training[:1000],
        "tuning": training[1000:1400],
        "prompts": unlabelled,
        "test": rows("test.csv"),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own), encoding="utf-8")


def quality(folder: Path, split: str, flags: Json) -> list[str]:
    """train_sft gets the teacher's answers from `generate`, and then the rest of the student's seconds."""
    prompts = folder / "prompts.jsonl"
    student: Any = staticfire.train_distill(teacher="teacher", data=prompts, **flags)
    answering: Json = {"run": "teacher", "temperature": 0, "batch": 128, "precision": "bf16"}
    answers: Any = staticfire.generate(prompts=prompts, out=folder / "answers.jsonl", **answering)
    rival: Any = staticfire.train_sft(data=Path(answers.out), hours=round(student.seconds - answers.seconds) / 3600)
    marking: Json = {"data": folder / f"{split}.jsonl", "metric": "exact", "max_new_tokens": _MOST_TOKENS}
    first, second = (staticfire.evaluate(run=student.run, against=other, **marking) for other in ("teacher", rival.run))
    teacher = float(first.metrics["base_accuracy"] or 0)
    found = [
        ("Teacher", teacher, "-", "-"),
        ("train_distill", first.metrics["accuracy"], student.step, f"{student.seconds:.0f}"),
        (
            "generate, then train_sft",
            second.metrics["base_accuracy"],
            rival.step,
            f"{answers.seconds + rival.seconds:.0f}",
        ),
    ]
    cells = [
        [name, f"{share:.1%}", f"{(share or 0) / teacher:.1%}", str(steps), seconds]
        for name, share, steps, seconds in found
    ]
    lines = table(["Model", "Accuracy", "Of the teacher's", "Steps", "Seconds"], cells)
    return [*lines, *first.lines()[-2:-1], *second.lines()[-2:-1], train_distill.STAGE.summary(student)]


def _prepared(rows: list[Json], folder: Path, flags: Json) -> tuple[TrainingJob, Corpus]:
    for name, own in (("data", rows), ("val_data", [{"prompt": "-"}])):
        (path := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own), encoding="utf-8")
        flags = flags | {name: str(path)}
    config = train_distill.Config(teacher="teacher", max_new_tokens=_MOST_TOKENS, batch=BATCH, **flags)
    with hushed():
        asked = with_base(TrainingJob.of(config), Workspace())
        asked = asked.but(**{role: stage_base(model, Workspace()) for role, model in asked.models.items()})
        corpus = asked.data.prepare(Workspace(folder))
        return asked.task.for_data(asked.data.preview_of(corpus)), corpus


def ours(rows: list[Json], hardware: Hardware, folder: Path, flags: Json) -> float:
    """Seconds for one pass, with all that the teacher and the student write for it."""
    job, corpus = _prepared(rows, folder, flags)
    trainer = default_trainer(job, corpus, hardware, len(rows) // BATCH)
    task: Any = trainer.task
    trainer.infer(lambda: task._train)  # which loads the teacher
    started = clock(hardware)
    with hushed():
        for _ in range(len(rows) // BATCH):
            trainer.advance(1e-6)
    trainer.take_losses()
    return clock(hardware) - started


def _their_trainer(job: TrainingJob, rows: list[Json], hardware: Hardware, folder: Path, settings: Json) -> Any:
    import datasets
    from trl import DistillationConfig, DistillationTrainer

    assert job.base and job.teacher
    options = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "disable_tqdm": True, "report_to": "none"}
    options |= {name: hardware.precision == name for name in ("bf16", "fp16")}
    options |= {"use_cpu": hardware.device.type == "cpu", "save_strategy": "no", "max_completion_length": _MOST_TOKENS}
    turns = [[{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}] for row in rows]
    trainer = DistillationTrainer(
        their_model(job.base, hardware),
        their_model(job.teacher, hardware),
        args=DistillationConfig(str(folder), **options | settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": turns}),
        processing_class=transformers.AutoTokenizer.from_pretrained(job.base.folder),
        peft_config=their_lora(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def trl(rows: list[Json], hardware: Hardware, folder: Path, settings: Json) -> float:
    trainer = _their_trainer(_prepared(rows, folder, {})[0], rows, hardware, folder, settings)
    started = clock(hardware)
    trainer.train()
    return clock(hardware) - started


@torch.no_grad()
def losses_on_one_batch(rows: list[Json], folder: Path) -> str:
    """Both in fp32, on answers that the student has drawn."""
    hardware = choose_hardware("cpu", "fp32")
    job, corpus = _prepared(rows[:BATCH], folder, _AS_TRL)
    task: Any = job.task.build(corpus)
    lessons: list[Lesson] = task._sampled([task._train.row(at) for at in range(BATCH)], range(BATCH), lambda: None)
    own = sum(float(task.loss(batch)[0]) for batch in task.batches(lessons, Share(BATCH)))
    inputs = {}
    for at, (name, side) in enumerate((("prompt", "left"), ("completion", "right"))):
        parts = [torch.tensor(each.student[at]) for each in lessons]
        inputs[f"{name}_ids"] = pad_sequence(parts, True, padding_side=side)
        inputs[f"{name}_mask"] = pad_sequence(list(map(torch.ones_like, parts)), True, padding_side=side)
    trainer = _their_trainer(job, rows, hardware, folder, _UNCHECKPOINTED)
    theirs = float(trainer._compute_loss(trainer.model, inputs, None)[0])
    return f"Reverse KL on one batch: ours {own:.5f}, TRL's {theirs:.5f}."


def speed(rows: list[Json], hardware: Hardware, rounds: int) -> list[str]:
    """After the first round, only TRL's fastest setting goes on. All get the precision that ours chooses."""
    with tempfile.TemporaryDirectory() as folder:
        same_loss = losses_on_one_batch(rows, Path(folder))
        hardware = default_hardware(_prepared(rows, Path(folder), {})[0], hardware, len(rows) // BATCH)
    own = {"Ours, on TRL's recipe": _AS_TRL, "Ours, defaults, first pass": {}}
    contenders: dict[str, Callable[..., float]] = {
        name: functools.partial(ours, flags=each) for name, each in own.items()
    }
    contenders |= {name: functools.partial(trl, settings=each) for name, each in TRL_SETTINGS.items()}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            gc.collect()
            with tempfile.TemporaryDirectory() as folder:
                rates[name].append(len(rows) / contender(rows, hardware, Path(folder)))
        best = max(TRL_SETTINGS, key=lambda name: max(rates[name]))
        contenders = {name: contenders[name] for name in (*own, best)}
    median = {name: statistics.median(values) for name, values in rates.items()}
    cells = [
        [name, f"{rate:.2f}", " ".join(f"{each:.2f}" for each in rates[name]), f"{rate / median[best]:.2f}"]
        for name, rate in median.items()
    ]
    return [*table(["Trainer", "Rows/s", "In each round", "Against TRL's best"], cells), same_loss]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="The folder with train.csv and test.csv.")
    parser.add_argument("--folder", required=True, type=Path, help="For the splits and the runs.")
    parser.add_argument("--only", choices=["quality", "speed"])
    parser.add_argument("--tuning", action="store_true", help="Score the tuning queries, and not test.csv.")
    parser.add_argument("--flags", type=json.loads, default={}, help="Flags of train_distill, as JSON.")
    parser.add_argument("--steps", type=int, default=3, help=f"To time, of {BATCH} rows.")
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    os.environ["STATICFIRE_HOME"] = str(asked.folder / "home")
    write_splits(asked.data, asked.folder)
    print(machine(hardware := choose_hardware("auto", "auto")))
    staticfire.train_sft(base=TEACHERS_BASE, data=asked.folder / "labelled.jsonl", run="teacher")
    if asked.only != "speed":
        print(*quality(asked.folder, "tuning" if asked.tuning else "test", asked.flags), sep="\n")
    if asked.only != "quality":
        rows = list(map(json.loads, (asked.folder / "prompts.jsonl").read_bytes().splitlines()))
        print(*speed(rows[: asked.steps * BATCH], hardware, asked.rounds), sep="\n")


if __name__ == "__main__":
    main()
