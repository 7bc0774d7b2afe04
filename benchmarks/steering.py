"""Constrained decoding against free decoding, and four adapters in one batch against one.

python -m benchmarks.steering

Within each comparison every row writes the same number of tokens. The adapters are of rank 16, on every linear layer,
and come from a few steps of train_sft. One adapter alone is merged into its base, as `serve` does.
"""

import argparse
import functools
import os
import tempfile
from collections.abc import Sequence
from typing import Any

import staticfire
from benchmarks.measuring import machine, time_in_turn
from staticfire.config.console import hushed, table
from staticfire.config.workspace import Workspace
from staticfire.engine.hardware import choose_hardware
from staticfire.models.causal.adapters import AdaptedModels
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.language_model import LanguageModel
from staticfire.models.saved import SavedModel
from staticfire.train.config import DEFAULT_BASE
from staticfire.train.inference import InferenceFlags

_THINGS = ("a rocket", "the moon", "a violin", "bread", "a glacier", "a bicycle", "honey", "a lighthouse")
_STYLES = {"a": "It is {}.", "b": "Well, {}, of course!", "c": "THING: {}", "d": "I know nothing of {}, sorry."}
_PART = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "kind": {"enum": ["métal", "wood", "other"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "kind", "count"],
    "additionalProperties": False,
}
_SCHEMA = {"type": "array", "items": _PART, "minItems": 50}


def write(model: LanguageModel, adapters: Sequence[int], flags: DecodingFlags) -> list[list[int]]:
    """Writes one answer for each entry of `adapters`, and bans the end token so that all are as long."""
    vocabulary = model.vocabulary
    batcher = model.batcher(len(adapters), banned=[*vocabulary.unspeakable(), *vocabulary.stop_ids])
    prompts = [f"List {at + 2} parts of {_THINGS[at % len(_THINGS)]}." for at in range(len(adapters))]
    streams = [
        batcher.add(model.checked(prompt, flags)[0], flags, adapter=adapter)
        for prompt, adapter in zip(prompts, adapters, strict=True)
    ]
    batcher.finish_all()
    return [stream.ids for stream in streams]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=DEFAULT_BASE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    print(machine(hardware := choose_hardware(asked.device, "auto")))
    free = DecodingFlags(temperature=0, max_new_tokens=asked.new_tokens)
    constrained = DecodingFlags(**free.given(), json_schema=_SCHEMA)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as home, hushed():
        os.environ["STATICFIRE_HOME"] = home
        for name, style in _STYLES.items():
            rows = [{"prompt": f"What is {thing}?", "response": style.format(thing)} for thing in _THINGS]
            staticfire.train_sft(base=asked.base, data=rows, run=name, steps=3, batch=4, lr=3e-3, device=asked.device)
        found = {name: SavedModel.find(name, Workspace()) for name in _STYLES}
        with InferenceFlags(model="a", device=asked.device).computing() as placement:
            alone = [each.load(placement, Workspace()) for each in found.values()]
            shared = AdaptedModels.of_several(found, placement, Workspace())
            cells = []
            for count in (1, 4, 16):
                mixed = [at % len(alone) for at in range(count)]
                contenders: dict[str, Any] = {
                    "free": functools.partial(write, alone[0], [0] * count, free),
                    "constrained": functools.partial(write, alone[0], [0] * count, constrained),
                    "adapters": functools.partial(write, shared, mixed, free),
                }
                together = [call() for call in contenders.values()][-1]
                seconds = {
                    name: each["median"]
                    for name, each in time_in_turn(contenders, hardware.device, asked.rounds).items()
                }
                ratios = [f"{seconds['free'] / seconds[name]:.2f}" for name in ("constrained", "adapters")]
                cells.append([str(count), f"{count * asked.new_tokens / seconds['free']:,.0f}", *ratios])
            own = [write(model, [0] * count, free) for model in alone]
    print(*table(["Rows", "Free tokens/s", "Constrained", "Four adapters"], cells), sep="\n")
    same = sum(ids == own[adapter][at] for at, (adapter, ids) in enumerate(zip(mixed, together, strict=True)))
    print(f"{same} of {count} greedy answers in the mixed batch are what their adapter gives alone.")


if __name__ == "__main__":
    main()
