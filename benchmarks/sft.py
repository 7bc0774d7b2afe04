"""train_sft against TRL's SFTTrainer: one pass over the same rows, with the same LoRA and batch.

python -m benchmarks.sft --data SELF_INSTRUCT
"""

import argparse
import functools
import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks import synthetic
from benchmarks.defaults import default_hardware, default_trainer, speed_of
from benchmarks.measuring import machine, not_installed, synchronize
from staticfire.config.console import hushed, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Conversations, Example, read_examples
from staticfire.data.corpus.folder import Corpus
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import prepare_corpus
from staticfire.data.preview import Preview
from staticfire.data.readers.sources import open_sources
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout
from staticfire.models.base import Base, find_base, with_weights
from staticfire.stages import train_sft
from staticfire.train.builders import ConversationData
from staticfire.train.config import DEFAULT_BASE
from staticfire.train.job import TrainingJob

BATCH = 16
RANK = 16
LR = 2e-4
"""train_sft's defaults."""
OURS = "Ours"
_STEPS_OF_A_JOB = 3000
"""Three passes over 16,000 rows. A card takes the path that it would for such a job."""
_UNCHECKPOINTED = {"gradient_checkpointing": False}
_PADDING_FREE = _UNCHECKPOINTED | {"padding_free": True, "max_length": None}
_PACKING = _UNCHECKPOINTED | {"packing": True, "per_device_train_batch_size": 3}  # as many tokens as a batch of rows
_LIGER = {"use_liger_kernel": True}
TRL_ON_A_CPU: dict[str, Json] = {
    "TRL, defaults": {},
    "TRL, no checkpointing, padding_free": _PADDING_FREE,
    "TRL, no checkpointing, packing": _PACKING | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3},
    "TRL, no checkpointing, a row at a time": _UNCHECKPOINTED
    | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH},
}
TRL_ON_A_CARD: dict[str, Json] = {
    "TRL, defaults": {},
    "TRL, no checkpointing, padding_free": _PADDING_FREE,
    "TRL, Liger, no checkpointing, padding_free": _PADDING_FREE | _LIGER,
    "TRL, Liger, no checkpointing, packing": _PACKING | _LIGER,
}
"""Liger comes last, because it changes transformers for the rest of the process."""


def prepared(base: Base, examples: list[Example], folder: Path, batch: int = BATCH) -> tuple[TrainingJob, Corpus]:
    held_out = [[{"role": role, "content": "-"} for role in ("user", "assistant")]]
    data = DataFlags(
        data=synthetic.write_conversations(folder / "rows.jsonl", examples),
        val_data=synthetic.write_conversations(folder / "val.jsonl", held_out),
    )
    asked = TrainingJob.of(train_sft.Config(batch=batch, lora_rank=RANK, lr=LR)).but(base=base)
    with hushed():
        corpus = prepare_corpus(data, Workspace(folder), 0, 2, ConversationData(asked).needs())
    return asked.task.for_data(Preview.of(corpus)), corpus


def _passes(hardware: Hardware) -> int:
    """Only the last is timed. On a card, the others build kernels and graphs, which a real job does once."""
    return 3 if hardware.device.type == "cuda" else 1


def ours(job: TrainingJob, corpus: Corpus, rows: int, hardware: Hardware) -> float:
    """Seconds for a pass. It goes over the same batches each time, as a long job meets the same sizes."""
    steps = rows // BATCH
    trainer = default_trainer(job, corpus, hardware, _STEPS_OF_A_JOB if hardware.device.type == "cuda" else steps)
    for _ in range(_passes(hardware)):
        trainer.step = 0
        started = time.perf_counter()
        for _ in range(steps):
            trainer.advance(LR)
        trainer.take_losses()
    print(f"Ours has {trainer.layout}, in {trainer.hardware.precision}.")
    return time.perf_counter() - started


class PlainLoop:
    """What users write with transformers and peft: a padded batch, all logits, and a read of the loss."""

    def __init__(self, base: Base, examples: list[Example], hardware: Hardware, batch: int = BATCH) -> None:
        self.model = peft.get_peft_model(their_model(base, hardware), their_lora()).train()
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], LR)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.hardware = hardware
        rows = [base.vocabulary.conversation(example) for example in examples]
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


def their_model(base: Base, hardware: Hardware) -> Any:
    options = {"dtype": hardware.dtype, "device_map": hardware.device, "use_kernels": False}  # it would fetch them
    return transformers.AutoModelForCausalLM.from_pretrained(base.folder, **options)


def their_lora() -> Any:
    return peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")


def trl(base: Base, examples: list[Example], hardware: Hardware, folder: Path, settings: Json) -> float:
    """Seconds for a pass."""
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    precision = {"bf16": hardware.precision == "bf16", "fp16": hardware.precision == "fp16"}
    common = {"num_train_epochs": _passes(hardware), "learning_rate": LR, "per_device_train_batch_size": BATCH}
    common |= {"use_cpu": hardware.device.type == "cpu", **precision}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    trainer = SFTTrainer(
        their_model(base, hardware),
        SFTConfig(str(folder), **common | quiet | settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": e[:-1], "completion": e[-1:]} for e in examples]),
        processing_class=transformers.AutoTokenizer.from_pretrained(base.folder),
        peft_config=their_lora(),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    moments = []

    def note_time(*_: object, **__: object) -> None:
        synchronize(hardware.device)
        moments.append(time.perf_counter())

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        on_epoch_begin = on_epoch_end = note_time

    trainer.add_callback(Clock())
    trainer.train()
    return moments[-1] - moments[-2]


def measure(base: Base, examples: list[Example], hardware: Hardware, rounds: int) -> Iterator[Json]:
    """Yields all results so far after each one: rows a second in each round, and why a peer has none."""
    result: Json = {"rows_per_second": {}, "skipped": {}}
    with tempfile.TemporaryDirectory() as folder:
        job, corpus = prepared(base, examples, Path(folder))
        hardware = default_hardware(job, hardware, len(examples) // BATCH)  # TRL gets the same precision
        contenders = {OURS: functools.partial(ours, job, corpus, len(examples), hardware)}
        for name, settings in (TRL_ON_A_CARD if hardware.device.type == "cuda" else TRL_ON_A_CPU).items():
            if absent := not_installed("trl", "datasets", *(["liger_kernel"] if "Liger" in name else [])):
                result["skipped"][name] = absent
            else:
                contenders[name] = functools.partial(trl, base, examples, hardware, Path(folder), settings)
        turns = [*contenders] * rounds
        for name in sorted(turns, key=lambda name: "Liger" in name):
            gc.collect()
            torch.cuda.empty_cache()
            try:
                seconds = contenders[name]()
            except torch.OutOfMemoryError:
                result["skipped"][name] = "it ran out of memory"
                continue
            result["rows_per_second"].setdefault(name, []).append(len(examples) / seconds)
            if name == OURS:
                result["speed"] = speed_of(job, hardware, seconds * BATCH / len(examples))
            yield result


def measure_offline(hardware: Hardware, toy: bool = False) -> Iterator[Json]:
    """On random weights in the shape of Qwen2.5-1.5B."""
    with synthetic.offline_base(hardware.device, toy) as base:
        yield from measure(base, synthetic.conversations(BATCH * (1 if toy else 8)), hardware, 1)


def compile_only(hardware: Hardware) -> None:
    """Fills the compiler's cache for `measure_offline`, with a model of two blocks, which takes little of the card."""
    with synthetic.offline_base(hardware.device, num_hidden_layers=2) as base, tempfile.TemporaryDirectory() as folder:
        job, corpus = prepared(base, synthetic.conversations(BATCH * 8), Path(folder))
        layout = Layout(BATCH, compiled=True, graphed=True)
        Trainer.build(lambda: job.task.build(corpus), job.config, hardware, layout).rehearse()


def lines(result: Json) -> list[str]:
    rates = result["rows_per_second"]
    median = {name: statistics.median(values) for name, values in rates.items()}
    rows = [
        [name, f"{rate:.2f}", f"{min(rates[name]):.2f}-{max(rates[name]):.2f}", f"{median[OURS] / rate:.2f}"]
        for name, rate in median.items()
    ]
    skipped = [f"Skipped {name}: {cause}." for name, cause in result["skipped"].items()]
    return [*table(["Trainer", "Rows/s", "Range", "Ours against it"], rows), *skipped]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=2, help=f"Of {BATCH} rows, which are spread evenly over the data.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    hardware = choose_hardware(arguments.device, "auto")
    base = with_weights(find_base(arguments.base, Workspace()))
    flags = DataFlags(data=arguments.data)
    count = arguments.steps * BATCH
    every = list(read_examples(open_sources(flags)[0], flags.data, flags, Conversations(), None))
    examples = [every[row * len(every) // count] for row in range(count)]
    lengths = [len(base.vocabulary.conversation(example)[0]) for example in examples]
    print(
        machine(hardware),
        f"{count} rows of {statistics.mean(lengths):.0f} tokens, and {max(lengths)} at most",
        sep="\n",
    )
    *_, result = measure(base, examples, hardware, arguments.rounds)
    print("", *lines(result), sep="\n")


if __name__ == "__main__":
    main()
