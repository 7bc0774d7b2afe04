"""Greedy decoding of one prompt and of a batch, against transformers' `generate`, in one run."""

import argparse
import sys

import torch

from benchmarks.measuring import machine, time_in_turn
from training.console import table
from training.engine.hardware import choose_hardware
from training.engine.placement import Placement
from training.jobs.causal_config import DEFAULT_BASE
from training.models.causal.loading import load_model
from training.models.saved import SavedModel
from training.workspace import Workspace

_PARTS = ("nozzle", "turbopump", "injector", "igniter")
_QUESTIONS = (
    "Explain, step by step, how a rocket's {} works.",
    "Write a long story about an engineer whose {} failed on the test stand.",
    "What are the most common faults of a {}, and how is each of them found?",
    "Describe the history of the {} in detail.",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32", choices=["auto", "fp32", "bf16", "fp16"])
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    hardware, workspace = choose_hardware(arguments.device, arguments.precision), Workspace()
    found, placement = SavedModel.find(arguments.base, workspace), Placement.on(hardware)
    ours, theirs = found.load(placement, workspace), load_model(found.base.folder, workspace, placement)
    prompts = [question.format(part) for question in _QUESTIONS for part in _PARTS]
    first = torch.tensor([ours.vocabulary.prompt([{"role": "user", "content": prompts[0]}])], device=hardware.device)
    written: dict[str, list[list[int]]] = {}

    def transformers() -> None:
        ids = theirs.generate(first, max_new_tokens=arguments.new_tokens, do_sample=False)
        written["transformers, 1 prompt"] = ids[:, first.shape[1] :].tolist()

    def batch(name: str, count: int) -> None:
        answers = ours.generate_many(prompts[:count], temperature=0, max_new_tokens=arguments.new_tokens)
        written[name] = [each.ids for each in answers]

    contenders = {
        "transformers, 1 prompt": transformers,
        "Ours, 1 prompt": lambda: batch("Ours, 1 prompt", 1),
        "Ours, 16 prompts": lambda: batch("Ours, 16 prompts", 16),
    }
    with hardware.autocast():
        ours.generate(prompts[0], max_new_tokens=2)  # which packs the weights
        seconds = time_in_turn(contenders, hardware.device, arguments.rounds)
    speeds = {
        name: {key: sum(map(len, written[name])) / each for key, each in s.items()} for name, s in seconds.items()
    }
    one = speeds["Ours, 1 prompt"]["median"]
    rows = [
        [name, f"{s['median']:.1f}", f"{s['most']:.1f}-{s['least']:.1f}", f"{s['median'] / one:.2f}"]
        for name, s in speeds.items()
    ]
    print(machine(hardware), *table(["", "Tokens/s", "Range", "Against ours with 1"], rows), sep="\n")
    same = len({tuple(answers[0]) for answers in written.values()}) == 1
    print(f"The three answers to the first prompt {'agree' if same else 'DIFFER'}.")
    return int(not same)


if __name__ == "__main__":
    sys.exit(main())
