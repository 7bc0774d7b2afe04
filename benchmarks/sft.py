"""train_sft against TRL's SFTTrainer and a plain loop: one pass over the same rows, with the same LoRA and batch.

python -m benchmarks.sft --data SELF_INSTRUCT
"""

import argparse
import dataclasses
import functools
import gc
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks import synthetic
from benchmarks.measuring import machine
from training.console import hushed, table
from training.data.chat.conversations import Conversations
from training.data.chat.examples import Example, read_examples
from training.data.corpus.folder import Corpus
from training.data.flags import DataFlags
from training.data.prepare import prepare_corpus
from training.data.preview import Preview
from training.data.readers.sources import open_sources
from training.engine.hardware import Hardware, choose_hardware
from training.engine.trainer import Trainer
from training.jobs.causal_config import DEFAULT_BASE
from training.models.base import Base, find_base, with_weights
from training.stages import train_sft
from training.storage import Json
from training.workspace import Workspace

BATCH, RANK, LR = 8, 16, 2e-4
_UNCHECKPOINTED = {"gradient_checkpointing": False}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL, defaults": {},
    "TRL, no checkpointing": _UNCHECKPOINTED,
    "TRL, no checkpointing, padding_free": _UNCHECKPOINTED | {"padding_free": True, "max_length": None},
    "TRL, no checkpointing, packing": _UNCHECKPOINTED | {"packing": True, "per_device_train_batch_size": 1},
    "TRL, no checkpointing, a row at a time": _UNCHECKPOINTED
    | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
}


def prepared(base: Base, examples: list[Example], folder: Path, batch: int = BATCH) -> tuple[train_sft.Config, Corpus]:
    held_out = [[{"role": role, "content": "-"} for role in ("user", "assistant")]]
    data = DataFlags(
        data=synthetic.write_conversations(folder / "rows.jsonl", examples),
        val_data=synthetic.write_conversations(folder / "val.jsonl", held_out),
    )
    asked = train_sft.Config(batch=batch, lora_rank=RANK, lr=LR).having(base)
    with hushed():
        corpus = prepare_corpus(data, Workspace(folder), 0, 2, asked.needs())
    return asked.for_data(Preview.of(corpus)), corpus


def ours(base: Base, examples: list[Example], hardware: Hardware, folder: Path, compiled: bool = False) -> float:
    """Seconds for the steps, as for TRL."""
    config, corpus = prepared(base, examples, folder)
    layout = config.workload().layout(hardware.memory_bytes(), hardware.device.type, hardware.dtype.itemsize, config)
    assert layout
    layout = dataclasses.replace(layout, compiled=compiled)
    trainer = Trainer.build(lambda: config.build_task(corpus), config, hardware, layout)
    started = time.perf_counter()
    for _ in range(len(examples) // BATCH):
        trainer.advance(LR)
    trainer.take_losses()
    return time.perf_counter() - started


class PlainLoop:
    """What users write with transformers and peft: a padded batch, all logits, and a read of the loss."""

    def __init__(self, base: Base, examples: list[Example], hardware: Hardware, batch: int = BATCH) -> None:
        self.model = peft.get_peft_model(their_model(base, hardware), their_lora()).train()
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], LR)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.hardware, rows = hardware, [base.vocabulary.conversation(example) for example in examples]
        self.batches = (self._padded(rows[at : at + batch]) for at in range(0, len(rows), batch))

    def step(self) -> None:
        with self.hardware.autocast():
            loss = self.model(**next(self.batches), use_cache=False).loss
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        loss.item()

    def _padded(self, rows: list[Any]) -> dict[str, torch.Tensor]:
        ids, scored = (pad_sequence([torch.tensor(row[part]) for row in rows], batch_first=True) for part in (0, 1))
        real = torch.arange(ids.shape[1]) < torch.tensor([[len(row[0])] for row in rows])
        tensors = {"input_ids": ids, "attention_mask": real, "labels": ids.where(scored.bool(), -100)}
        return {name: tensor.to(self.hardware.device) for name, tensor in tensors.items()}


def plain(base: Base, examples: list[Example], hardware: Hardware, folder: Path) -> float:
    loop, started = PlainLoop(base, examples, hardware), time.perf_counter()
    for _ in range(len(examples) // BATCH):
        loop.step()
    return time.perf_counter() - started


def their_model(base: Base, hardware: Hardware) -> Any:
    options = {"dtype": hardware.dtype, "device_map": hardware.device, "use_kernels": False}  # it would fetch them
    return transformers.AutoModelForCausalLM.from_pretrained(base.folder, **options)


def their_lora() -> Any:
    return peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")


def trl(base: Base, examples: list[Example], hardware: Hardware, folder: Path, settings: dict[str, Any]) -> float:
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    precision = {"bf16": hardware.precision == "bf16", "fp16": hardware.precision == "fp16"}
    common = {"num_train_epochs": 1, "learning_rate": LR, "use_cpu": hardware.device.type == "cpu", **precision}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    trainer = SFTTrainer(
        their_model(base, hardware),
        SFTConfig(str(folder), **common | quiet | settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": e[:-1], "completion": e[-1:]} for e in examples]),
        processing_class=transformers.AutoTokenizer.from_pretrained(base.folder),
        peft_config=their_lora(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train().metrics["train_runtime"]


def measure(base: Base, examples: list[Example], hardware: Hardware, rounds: int) -> Json:
    """Rows a second, in each round. A rival that runs out of memory has none, and so has TRL if it is not installed."""
    contenders: dict[str, Callable[..., float]] = {"Plain loop": plain}
    if importlib.util.find_spec("trl"):
        contenders |= {name: functools.partial(trl, settings=settings) for name, settings in TRL_SETTINGS.items()}
    contenders["Ours"] = ours
    if hardware.device.type == "cuda":  # the first round compiles, and the median leaves that out
        contenders["Ours, compiled"] = functools.partial(ours, compiled=True)
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            gc.collect()
            try:
                with tempfile.TemporaryDirectory() as folder:
                    rates[name].append(len(examples) / contender(base, examples, hardware, Path(folder)))
                print(f"{name}: {rates[name][-1]:.3f} rows/s", flush=True)
            except torch.OutOfMemoryError:
                print(f"{name}: out of memory", flush=True)
    return rates


def measure_offline(hardware: Hardware, toy: bool = False) -> Json:
    """On random weights in the shape of Qwen2.5-1.5B."""
    with tempfile.TemporaryDirectory() as folder:
        written = synthetic.write_base(Path(folder) / "base", synthetic.TOY if toy else {}, hardware.device)
        base = with_weights(find_base(str(written), Workspace(folder)))
        return measure(base, synthetic.conversations(BATCH * (1 if toy else 12)), hardware, 1 if toy else 3)


def lines(rates: Json) -> list[str]:
    median = {name: statistics.median(values) for name, values in rates.items() if values}
    best = max(rate for name, rate in median.items() if name.startswith("Ours"))
    rows = [
        [name, f"{rate:.2f}", f"{min(rates[name]):.2f}-{max(rates[name]):.2f}", f"{best / rate:.2f}"]
        for name, rate in median.items()
    ]
    absent = [] if "TRL, defaults" in rates else ["TRL is not installed, so it was not compared."]
    return [*table(["Trainer", "Rows/s", "Range", "Our best against it"], rows), *absent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=3, help=f"Of {BATCH} rows, which are spread evenly over the data.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    hardware, base = choose_hardware(arguments.device, "auto"), with_weights(find_base(arguments.base, Workspace()))
    flags, count = DataFlags(data=arguments.data), arguments.steps * BATCH
    every = list(read_examples(open_sources(flags)[0], flags.data, flags, Conversations(), None))
    examples = [every[row * len(every) // count] for row in range(count)]
    lengths = [len(base.vocabulary.conversation(example)[0]) for example in examples]
    print(
        machine(hardware),
        f"{count} rows of {statistics.mean(lengths):.0f} tokens, and {max(lengths)} at most",
        sep="\n",
    )
    print("", *lines(measure(base, examples, hardware, arguments.rounds)), sep="\n")


if __name__ == "__main__":
    main()
