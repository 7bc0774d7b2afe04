"""train_dpo on pairs made from Banking77: what it learns, and its speed against TRL's DPOTrainer.

python -m benchmarks.dpo --data BANKING77

The prompt asks for the topic of a customer's message. The chosen answer is the message's own topic, in words. The
rejected one is drawn from the other topics that have a word in common with it, so the two are related and as long.
"""

import argparse
import csv
import functools
import gc
import json
import random
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from benchmarks.defaults import default_hardware, default_trainer
from benchmarks.measuring import clock, machine
from benchmarks.sft import BATCH, RANK, their_lora, their_model
from staticfire.config.console import hushed, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.preview import Preview
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.models.base import Base, find_base, with_weights
from staticfire.models.saved import SavedModel
from staticfire.stages import evaluate, train_dpo
from staticfire.train.config import DEFAULT_BASE
from staticfire.train.job import TrainingJob

LR = 1e-4
_OTHER_TOKENS = 4096
_SMALL_WORDS = {"a", "after", "and", "by", "for", "in", "into", "my", "not", "of", "on", "or", "the", "to", "up", "via"}
_UNCHECKPOINTED = {"gradient_checkpointing": False}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL, defaults": {},
    "TRL, no checkpointing": _UNCHECKPOINTED,
    "TRL, no checkpointing, reference first": _UNCHECKPOINTED | {"precompute_ref_log_probs": True},
    "TRL, no checkpointing, a pair at a time": _UNCHECKPOINTED
    | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
}


def banking_pairs(path: Path) -> list[Json]:
    """In a fixed random order, without the messages whose topic has no related one."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = [
            (row["text"].strip(), row["category"].lower().strip("?").replace("_", " ")) for row in csv.DictReader(file)
        ]
    words = {topic: set(topic.split()) - _SMALL_WORDS for _, topic in rows}
    related = {one: sorted(other for other in words if other != one and words[one] & words[other]) for one in words}
    (generator := random.Random(0)).shuffle(rows)
    return [
        {
            "prompt": [{"role": "user", "content": f"Name the topic of this message to a bank: {text}"}],
            "chosen": [{"role": "assistant", "content": topic}],
            "rejected": [{"role": "assistant", "content": generator.choice(related[topic])}],
        }
        for text, topic in rows
        if related[topic]
    ]


def _files(folder: Path, training: list[Json], held_out: list[Json]) -> Json:
    for name, rows in (("data", training), ("val_data", held_out)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return {name: str(folder / f"{name}.jsonl") for name in ("data", "val_data")}


def answer_figures(model: str, others: Path, held_out: list[Json], workspace: Workspace) -> Json:
    """Shows whether tuning has spoilt the model: its loss on unrelated answers, and what it writes for the prompts."""
    scoring = evaluate.Config(model=model, data=str(others), response_only=True, eval_tokens=_OTHER_TOKENS)
    writer = SavedModel.find(model, workspace).load("cpu", workspace)
    written = writer.generate_many([row["prompt"] for row in held_out[:16]], temperature=0, max_new_tokens=48)
    return {
        "other_answers_loss": evaluate.STAGE(scoring, workspace).metrics["ar_loss"],
        "answers": [each.text for each in written[:4]],
        "answers_ended": statistics.mean(each.finish_reason == "stop" for each in written),
    }


def quality(base: str, training: list[Json], held_out: list[Json], others: Path | None, **flags: Any) -> Json:
    """The held-out metrics after one pass, and how often the shorter answer is the chosen one."""
    with tempfile.TemporaryDirectory() as folder:
        files = _files(Path(folder), training, held_out)
        config = train_dpo.Config(base=base, run="tuned", eval_every=10**6, **files | flags)
        metrics: Json = train_dpo.STAGE(config, workspace := Workspace(folder)).metrics
        metrics |= answer_figures("tuned", others, held_out, workspace) if others else {}
    leads = [len(row["rejected"][0]["content"]) - len(row["chosen"][0]["content"]) for row in held_out]
    return metrics | {"shorter_is_chosen": statistics.mean((lead > 0) + (lead == 0) / 2 for lead in leads)}


def _prepared(base: Base, rows: list[Json], folder: Path) -> tuple[TrainingJob, Corpus]:
    files = _files(folder, rows, [{"prompt": "-", "chosen": "a", "rejected": "b"}])
    asked = TrainingJob.of(train_dpo.Config(batch=BATCH, lora_rank=RANK, lr=LR, **files)).but(base=base)
    with hushed():
        corpus = asked.data.prepare(Workspace(folder))
    return asked.task.for_data(Preview.of(corpus)), corpus


def ours(base: Base, rows: list[Json], hardware: Hardware, folder: Path) -> float:
    """Seconds for the steps, in which the reference scores every pair."""
    job, corpus = _prepared(base, rows, folder)
    trainer = default_trainer(job, corpus, hardware, len(rows) // BATCH)
    started = clock(hardware)
    for _ in range(len(rows) // BATCH):
        trainer.advance(LR)
    trainer.take_losses()
    return clock(hardware) - started


def trl(base: Base, rows: list[Json], hardware: Hardware, folder: Path, settings: dict[str, Any]) -> float:
    """Seconds for the steps, and for the reference's pass where that comes before them."""
    import datasets
    from trl import DPOConfig, DPOTrainer

    seconds = []

    def timed(work: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = clock(hardware)
            result = work(*arguments)
            seconds.append(clock(hardware) - started)
            return result

        return call

    class Timed(DPOTrainer):  # type: ignore[misc]
        _precompute_ref_logps = timed(DPOTrainer._precompute_ref_logps)

    datasets.disable_progress_bars()
    options = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "learning_rate": LR, "disable_tqdm": True}
    options |= {name: hardware.precision == name for name in ("bf16", "fp16")}
    datasets.Dataset.from_list(rows).save_to_disk(folder / "rows")  # it keeps the reference's results beside them
    trainer = Timed(
        their_model(base, hardware),
        args=DPOConfig(
            str(folder),
            use_cpu=hardware.device.type == "cpu",
            save_strategy="no",
            report_to="none",
            **options | settings,
        ),
        train_dataset=datasets.load_from_disk(folder / "rows"),
        processing_class=transformers.AutoTokenizer.from_pretrained(base.folder),
        peft_config=their_lora(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    timed(trainer.train)()
    return sum(seconds)


def speed(base: Base, rows: list[Json], hardware: Hardware, rounds: int) -> list[str]:
    """After the first round, only TRL's fastest setting goes on. All get the precision that ours chooses."""
    with tempfile.TemporaryDirectory() as folder:
        hardware = default_hardware(_prepared(base, rows, Path(folder))[0], hardware, len(rows) // BATCH)
    contenders: dict[str, Callable[..., float]] = {"Ours": ours}
    contenders |= {name: functools.partial(trl, settings=settings) for name, settings in TRL_SETTINGS.items()}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            gc.collect()
            with tempfile.TemporaryDirectory() as folder:
                rates[name].append(len(rows) / contender(base, rows, hardware, Path(folder)))
        contenders = {name: contenders[name] for name in ("Ours", max(TRL_SETTINGS, key=lambda name: max(rates[name])))}
    median = {name: statistics.median(values) for name, values in rates.items()}
    cells = [
        [name, f"{rate:.2f}", " ".join(f"{each:.2f}" for each in rates[name]), f"{median['Ours'] / rate:.2f}"]
        for name, rate in median.items()
    ]
    return table(["Trainer", "Pairs/s", "In each round", "Ours against it"], cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, type=Path, help="The folder with train.csv and test.csv.")
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", choices=["quality", "speed"])
    parser.add_argument("--pairs", type=int, default=640, help="To train on.")
    parser.add_argument("--held-out", type=int, default=500)
    parser.add_argument("--tuning", action="store_true", help="Hold out the last pairs of train.csv, and not test.csv.")
    parser.add_argument("--lr", type=float)
    parser.add_argument("--beta", type=float)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--all-weights", action="store_true", default=None)
    parser.add_argument("--other-answers", type=Path, help="Unrelated conversations, whose loss should not rise.")
    parser.add_argument("--steps", type=int, default=2, help=f"To time, of {BATCH} pairs.")
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    hardware = choose_hardware(asked.device, "auto")
    pairs = banking_pairs(asked.data / "train.csv")
    print(machine(hardware))
    if asked.only != "speed":
        held_out = (pairs if asked.tuning else banking_pairs(asked.data / "test.csv"))[-asked.held_out :]
        names = ("device", "lr", "beta", "batch", "all_weights")
        flags = {name: value for name in names if (value := getattr(asked, name)) is not None}
        for name, value in quality(asked.base, pairs[: asked.pairs], held_out, asked.other_answers, **flags).items():
            print(f"{name}: {value:.3f}" if isinstance(value, float) else f"{name}: {value}")
    if asked.only != "quality":
        base = with_weights(find_base(asked.base, Workspace()))
        print(*speed(base, pairs[: asked.steps * BATCH], hardware, asked.rounds), sep="\n")


if __name__ == "__main__":
    main()
