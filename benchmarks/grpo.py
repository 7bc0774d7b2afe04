"""A step of train_grpo against one of TRL's GRPOTrainer, on the task of examples/largest.py.

python -m benchmarks.grpo

Both start from the base, draw 8 answers of up to 24 tokens to each of 8 prompts, and call the same two rewards.
"""

import argparse
import functools
import gc
import json
import runpy
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers

from benchmarks.defaults import default_trainer
from benchmarks.measuring import clock, machine, not_installed
from benchmarks.sft import RANK, their_lora, their_model
from staticfire.config.console import hushed, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.grading.flags import Function, write_functions
from staticfire.models.base import Base, find_base, with_weights
from staticfire.stages import train_grpo
from staticfire.train.config import DEFAULT_BASE
from staticfire.train.job import TrainingJob

EXAMPLE = Path(__file__).parents[1] / "examples" / "largest.py"
PROMPTS = 8
GENERATIONS = 8
NEW_TOKENS = 24
LR = 1e-6
REWARDS = {"correct": 1.0, "brief": 0.5}
TRL_SETTINGS: dict[str, Json] = {
    "TRL, no checkpointing": {"gradient_checkpointing": False},
    "TRL, defaults": {},
}


def ours(base: Base, data: Path, hardware: Hardware, steps: int) -> float:
    reward = write_functions(Function(name, str(EXAMPLE), weight) for name, weight in REWARDS.items())
    sizes: dict[str, Any] = {"batch": PROMPTS, "generations": GENERATIONS, "max_new_tokens": NEW_TOKENS}
    config = train_grpo.Config(data=str(data / "train.jsonl"), reward=reward, lora_rank=RANK, **sizes)
    asked = TrainingJob.of(config).but(base=base)
    with hushed():
        corpus = asked.data.prepare(Workspace(data / "home"))
    job = asked.task.for_data(asked.data.preview_of(corpus))
    trainer = default_trainer(job, corpus, hardware, steps)
    started = clock(hardware)
    for _ in range(steps):
        trainer.advance(LR)
    trainer.take_losses()
    return (clock(hardware) - started) / steps


def trl(base: Base, data: Path, hardware: Hardware, steps: int, settings: dict[str, Any]) -> float:
    import datasets
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(base.folder)
    example = runpy.run_path(str(EXAMPLE))
    rows = list(map(json.loads, (data / "train.jsonl").read_text().splitlines()))
    for row in rows:  # TRL applies the template only to messages, and these rewards take text
        turns = [{"role": "user", "content": row["prompt"]}]
        row["prompt"] = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    passes = 1 if hardware.device.type == "cuda" else PROMPTS  # whichever is faster
    arguments = GRPOConfig(
        str(data / "trl"),
        per_device_train_batch_size=GENERATIONS * PROMPTS // passes,
        gradient_accumulation_steps=passes,
        num_generations=GENERATIONS,
        max_completion_length=NEW_TOKENS,
        reward_weights=list(REWARDS.values()),
        learning_rate=LR,
        max_steps=steps,
        use_cpu=hardware.device.type == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{name: hardware.precision == name for name in ("bf16", "fp16")} | settings,
    )
    model = their_model(base, hardware)
    functions = [example[name] for name in REWARDS]
    trainer = GRPOTrainer(
        model, functions, arguments, datasets.Dataset.from_list(rows), None, tokenizer, peft_config=their_lora()
    )
    trainer.remove_callback(transformers.PrinterCallback)
    started = clock(hardware)
    trainer.train()
    return (clock(hardware) - started) / steps


def measure(
    base: Base, hardware: Hardware, steps: int, rounds: int, warm_up: bool = False, settings: int = len(TRL_SETTINGS)
) -> Iterator[Json]:
    """Yields all results so far after each one. It compares the first so many `settings` of TRL."""
    result: Json = {"seconds": {}, "skipped": {}}
    contenders: dict[str, Callable[..., float]] = {"Ours": ours}
    for name, options in list(TRL_SETTINGS.items())[:settings]:
        if absent := not_installed("trl", "datasets"):
            result["skipped"][name] = absent
        else:
            contenders[name] = functools.partial(trl, settings=options)
    with tempfile.TemporaryDirectory() as folder:
        runpy.run_path(str(EXAMPLE))["write_rows"](Path(folder))
        for name, contender in [*contenders.items()] * rounds:
            if warm_up:
                contender(base, Path(folder), hardware, 1)
            gc.collect()
            result["seconds"].setdefault(name, []).append(contender(base, Path(folder), hardware, steps))
            yield result


def lines(result: Json) -> list[str]:
    seconds = result["seconds"]
    median = {name: statistics.median(values) for name, values in seconds.items()}
    cells = [
        [name, f"{each:.2f}", " ".join(f"{one:.2f}" for one in seconds[name]), f"{median['Ours'] / each:.2f}"]
        for name, each in median.items()
    ]
    skipped = [f"Skipped {name}: {cause}." for name, cause in result["skipped"].items()]
    return [*table(["Trainer", "Seconds a step", "In each round", "Ours against it"], cells), *skipped]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    hardware = choose_hardware(asked.device, "auto")
    base = with_weights(find_base(asked.base, Workspace()))
    *_, result = measure(base, hardware, asked.steps, asked.rounds)
    print(machine(hardware), *lines(result), sep="\n")


if __name__ == "__main__":
    main()
