"""Pipeline files and data that a CPU gets through in seconds."""

import random

import tomli_w

from tests.bases import pairs, write_rows
from tests.running import QUICK, SMALL_MODEL, call, prose

PRE = (
    {"name": "pre", "stage": "train_diffusion", "data": "notes.txt", "steps": 6} | SMALL_MODEL | QUICK | {"seq_len": 64}
)
CHAT = {"name": "chat", "stage": "train_sft", "base": "@pre", "data": "chats.jsonl", "steps": 4, "batch": 4} | QUICK
SCORE = {"name": "score", "stage": "evaluate", "run": "@chat", "metric": "exact", "max_new_tokens": 4}
EXPORT = {"name": "gguf", "stage": "export", "run": "@chat", "gguf": "F16"}


def write_pipeline(folder, *steps, **keys):
    """Writes the file, beside the data that the steps above name."""
    folder.mkdir(exist_ok=True)
    if not (folder / "notes.txt").exists():
        (folder / "notes.txt").write_text(prose(12_000), encoding="utf-8")
        write_rows(folder / "chats.jsonl", pairs())
    values = {"name": "p", "step": list(steps)} | keys
    (path := folder / "pipeline.toml").write_text(tomli_w.dumps({k: v for k, v in values.items() if v is not None}))
    return path


def pipeline(file, *flags, status=0):
    ran = call("pipeline", "--file", file, *flags)
    assert ran.status == status, ran.stderr
    return ran.result


def by_step(result, field):
    return {step["name"]: step[field] for step in result["steps"]}


def labelled(count, seed, shuffled=False):
    """Rows whose label follows from a word of the prompt, unless the labels are shuffled."""
    draw = random.Random(seed)
    labels = {"rocket": "a", "engine": "b", "valve": "c", "pump": "d"}
    words = [draw.choice(list(labels)) for _ in range(count)]
    answers = [labels[word] for word in words]
    if shuffled:
        draw.shuffle(answers)
    return [
        {"prompt": f"{seed}{at} {word}", "response": answer}
        for at, (word, answer) in enumerate(zip(words, answers, strict=True))
    ]


def tuning(base, **flags):
    step = {"name": "tune", "stage": "train_sft", "base": str(base), "data": "train.jsonl", "all_weights": True}
    return step | {"steps": 60, "batch": 16, "lr": 0.01} | QUICK | flags


GATE = {"run": "@tune", "as": "prod", "data": "test.jsonl", "metric": "exact", "max_new_tokens": 3}
