"""What the parts of `make gpu-check` measure. Each yields its results one by one, by name.

On a CPU they run at toy sizes, which only proves that they work.
"""

import json
from collections.abc import Callable, Iterator
from types import ModuleType

from benchmarks import decoding, grpo, memory, operations, resume, sft, speed, step, time_to_loss
from benchmarks.synthetic import offline_base
from staticfire.config.storage import Json
from staticfire.engine.hardware import Hardware

Results = Iterator[tuple[str, Json]]


def _shown(module: ModuleType, result: Json) -> Json:
    print(*module.lines(result), sep="\n", flush=True)
    return result


def _resume(hardware: Hardware, toy: bool) -> Results:
    yield "resume", _shown(resume, resume.measure(hardware, resume.TOY if toy else resume.ON_A_CARD))


def _step(hardware: Hardware, toy: bool) -> Results:
    jobs = {"step": step.TOY} if toy else {"step": step.ON_A_CARD["base"], "small_step": step.ON_A_CARD["small"]}
    for name, flags in jobs.items():
        yield name, _shown(step, step.measure(hardware, flags, 3, compiled=not toy))


def _lora(hardware: Hardware, toy: bool) -> Results:
    for result in sft.measure_offline(hardware, toy):
        yield "lora", result
    _shown(sft, result)


def _grpo(hardware: Hardware, toy: bool) -> Results:
    with offline_base(hardware.device, toy) as base:
        for result in grpo.measure(base, hardware, steps=1 if toy else 2, rounds=1, warm_up=not toy, settings=1):
            yield "grpo", result
    _shown(grpo, result)


def _decoding(hardware: Hardware, toy: bool) -> Results:
    with offline_base(hardware.device, toy) as base:
        result = decoding.measure(str(base.folder), hardware, 4 if toy else 64, 1, 16 if toy else 256)
    yield "decoding", _shown(decoding, result)


def _time_to_loss(hardware: Hardware, toy: bool) -> Results:
    if not toy:  # the plain loop would compile
        yield "time_to_loss", _shown(time_to_loss, time_to_loss.measure(hardware, time_to_loss.ON_A_CARD))


def _memory(hardware: Hardware, toy: bool) -> Results:
    result = memory.measure_on_card(hardware, toy)
    print(json.dumps(result, indent=2))
    yield "memory", result


def _loss(hardware: Hardware, toy: bool) -> Results:
    yield from speed.measure_loss(hardware, 7, toy).items()


def _operations(hardware: Hardware, toy: bool) -> Results:
    yield "operations", _shown(operations, operations.measure(hardware, toy))


def _warm_step(size: str, ours: bool) -> Callable[[Hardware, bool], Results]:
    def warm(hardware: Hardware, toy: bool) -> Results:
        step.compile_only(hardware, step.ON_A_CARD[size], ours)
        yield from ()

    return warm


def _warm_lora(hardware: Hardware, toy: bool) -> Results:
    sft.compile_only(hardware)
    yield from ()


MEASURES: dict[str, Callable[[Hardware, bool], Results]] = {
    "resume": _resume,
    "step": _step,
    "lora": _lora,
    "grpo": _grpo,
    "decoding": _decoding,
    "time-to-loss": _time_to_loss,
    "memory": _memory,
    "loss": _loss,
    "operations": _operations,
    "compile-base": _warm_step("base", True),
    "compile-small": _warm_step("small", True),
    "compile-plain-base": _warm_step("base", False),
    "compile-plain-small": _warm_step("small", False),
    "compile-lora": _warm_lora,
}
