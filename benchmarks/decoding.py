"""Greedy decoding of one prompt and of a batch, against transformers' `generate`, in one run."""

import argparse
import functools
import itertools
import sys

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.measuring import machine, time_in_turn
from staticfire.config.console import counted, table
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.engine.hardware import Hardware, choose_hardware
from staticfire.engine.placement import Placement
from staticfire.models.causal.loading import load_model
from staticfire.models.saved import SavedModel
from staticfire.train.config import DEFAULT_BASE

_PARTS = ("nozzle", "turbopump", "injector", "igniter")
_QUESTIONS = (
    "Explain, step by step, how a rocket's {} works.",
    "Write a long story about an engineer whose {} failed on the test stand.",
    "What are the most common faults of a {}, and how is each of them found?",
    "Describe the history of the {} in detail.",
)


def measure(model: str, hardware: Hardware, new_tokens: int, rounds: int, many: int = 16) -> Json:
    """Tokens a second for one prompt and for `many`, and whether all give the first prompt the same answer."""
    workspace = Workspace()
    placement = Placement.on(hardware)
    found = SavedModel.find(model, workspace)
    ours, theirs = found.load(placement, workspace), load_model(found.base.folder, workspace, placement)
    questions = [question.format(part) for question in _QUESTIONS for part in _PARTS]
    prompts = list(itertools.islice(itertools.cycle(questions), many))
    rows = [torch.tensor(ours.vocabulary.prompt([{"role": "user", "content": prompt}])) for prompt in prompts]
    written: dict[str, list[list[int]]] = {}

    def with_transformers(name: str, count: int) -> None:
        ids = pad_sequence(rows[:count], batch_first=True, padding_value=-1, padding_side="left").to(hardware.device)
        options = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": ours.vocabulary.special.pad}
        answers = theirs.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options)[:, ids.shape[1] :].tolist()
        stops = ours.vocabulary.stop_ids
        ends = (next((at + 1 for at, id_ in enumerate(answer) if id_ in stops), None) for answer in answers)
        written[name] = [answer[:end] for answer, end in zip(answers, ends, strict=True)]

    def with_ours(name: str, count: int) -> None:
        answers = ours.generate_many(prompts[:count], temperature=0, max_new_tokens=new_tokens)
        written[name] = [each.ids for each in answers]

    contenders = {
        (name := f"{title}, {counted(count, 'prompt')}"): functools.partial(write, name, count)
        for count in (1, many)
        for title, write in (("transformers", with_transformers), ("Ours", with_ours))
    }
    with hardware.autocast():
        ours.generate(prompts[0], max_new_tokens=2)  # which packs the weights
        theirs.generate(rows[0][None].to(hardware.device), max_new_tokens=2)
        seconds = time_in_turn(contenders, hardware.device, rounds)
    speeds = {
        name: {key: sum(map(len, written[name])) / each for key, each in times.items()}
        for name, times in seconds.items()
    }
    return {"tokens_per_second": speeds, "same_answer": len({tuple(each[0]) for each in written.values()}) == 1}


def lines(result: Json) -> list[str]:
    rows = [
        [name, f"{speed['median']:,.1f}", f"{speed['most']:,.1f}-{speed['least']:,.1f}"]
        for name, speed in result["tokens_per_second"].items()
    ]
    verdict = "agree" if result["same_answer"] else "differ, as a near tie can make them in 16 bits"
    return [*table(["", "Tokens/s", "Range"], rows), f"The answers to the first prompt {verdict}."]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16", "fp16"])
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    hardware = choose_hardware(arguments.device, arguments.precision)
    result = measure(arguments.base, hardware, arguments.new_tokens, arguments.rounds)
    print(machine(hardware), *lines(result), sep="\n")
    return int(hardware.precision == "fp32" and not result["same_answer"])


if __name__ == "__main__":
    sys.exit(main())
