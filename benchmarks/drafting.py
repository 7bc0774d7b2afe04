"""A drafter against plain decoding and transformers' prompt lookup: greedy answers, one prompt at a time, in turns."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

import staticfire
from benchmarks.measuring import clock, machine
from staticfire.config.console import say, table
from staticfire.data.flags import DataFlags
from staticfire.data.readers.sources import read_prompts
from staticfire.engine.hardware import choose_hardware
from staticfire.features.drafting.timing import timed
from staticfire.models.decoding.flags import Mode

_PLAIN = "Ours, plain"
Contender = Callable[[list[int], int], tuple[list[int], int]]
"""From a prompt and the most new tokens, to those tokens and the base's forward passes."""


def contenders_of(export: str, device: torch.device, lookups: list[int]) -> tuple[Any, dict[str, Contender]]:
    ours, passes = staticfire.load(export, str(device), "fp32"), list[None]()
    theirs: Any = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32, device_map=device)
    theirs.get_input_embeddings().register_forward_hook(lambda *_: passes.append(None))

    def own(mode: Mode, prompt: list[int], most: int) -> tuple[list[int], int]:
        return timed(ours, prompt, mode, most)[:2]

    def their(prompt: list[int], most: int, **options: Any) -> tuple[list[int], int]:
        passes.clear()
        ids = theirs.generate(torch.tensor([prompt], device=device), max_new_tokens=most, do_sample=False, **options)
        return ids[0, len(prompt) :].tolist(), len(passes)

    contenders: dict[str, Contender] = {
        _PLAIN: functools.partial(own, "ar"),
        "Ours, speculative": functools.partial(own, "speculative"),
        "transformers, custom_generate": functools.partial(their, custom_generate=export, trust_remote_code=True),
    }
    for count in lookups:
        contenders[f"transformers, prompt lookup of {count}"] = functools.partial(their, prompt_lookup_num_tokens=count)
    return ours, contenders


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", required=True, help="the folder of a train_drafter run's export")
    parser.add_argument("--prompts", required=True)
    parser.add_argument("--text-field")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--lookup", type=int, nargs="*", default=[10], help="values of prompt_lookup_num_tokens")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    hardware = choose_hardware(arguments.device, "fp32")
    ours, contenders = contenders_of(arguments.export, hardware.device, arguments.lookup)
    flags = DataFlags(data=arguments.prompts, text_field=arguments.text_field)
    texts = [text for _, text in read_prompts(flags, ["prompt", "question", "instruction"])]
    texts = texts[:: max(len(texts) // arguments.rows, 1)][: arguments.rows]
    prompts = [ours.vocabulary.prompt([{"role": "user", "content": text}]) for text in texts]
    for write in contenders.values():
        write(prompts[0], 2)

    found: dict[str, list[tuple[list[int], int, float]]] = {name: [] for name in contenders}
    for number, prompt in enumerate(prompts, 1):
        for name, write in contenders.items():
            started = clock(hardware)
            found[name].append((*write(prompt, arguments.new_tokens), clock(hardware) - started))
        say(f"{number}/{len(prompts)}")

    rows = []
    (plain_ids, _, plain_seconds) = zip(*found[_PLAIN], strict=True)
    for name, results in found.items():
        answers, passes, seconds = zip(*results, strict=True)
        speed = (tokens := sum(map(len, answers))) / sum(seconds)
        typical = statistics.median(len(ids) / count for ids, count in zip(answers, passes, strict=True))
        gain = speed * sum(plain_seconds) / sum(map(len, plain_ids))
        same = sum(ids == plain for ids, plain in zip(answers, plain_ids, strict=True))
        rows.append([name, f"{tokens / sum(passes):.2f}", f"{typical:.2f}", f"{speed:.1f}", f"{gain:.2f}", str(same)])
    header = ["", "Tokens a pass", "Median prompt", "Tokens/s", "Against plain", "Same text"]
    print(machine(hardware), *table(header, rows), sep="\n")
    cut = sum(len(ids) == arguments.new_tokens for ids in plain_ids)
    print(f"{len(prompts)} prompts, {sum(map(len, plain_ids)):,} tokens, and {cut} answers cut off at the limit.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
