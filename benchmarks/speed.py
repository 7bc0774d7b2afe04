"""`make bench`: the step, the time to a held-out loss and the loss against their peers, and a step's operations."""

import argparse
import sys

from benchmarks import loss, operations, step, time_to_loss
from benchmarks.measuring import machine
from staticfire.config.storage import Json
from staticfire.engine.hardware import Hardware, choose_hardware


def measure_loss(hardware: Hardware, rounds: int, toy: bool = False) -> Json:
    results = {}
    on_gpu = hardware.device.type == "cuda"
    for name, rows, timed in [("loss", 2048, rounds), ("large_loss", 16_384, rounds * on_gpu)]:
        results[name] = loss.measure(hardware, *((64, 32, 1024) if toy else (rows, 512, 32_768)), timed)
        print("", *loss.lines(results[name]), sep="\n", flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16", "fp16"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    hardware = choose_hardware(arguments.device, arguments.precision)
    on_card = hardware.device.type == "cuda"
    given = {} if arguments.precision == "auto" else {"precision": arguments.precision}
    print(machine(hardware), flush=True)
    results = measure_loss(hardware, arguments.rounds)
    for name, flags in (step.ON_A_CARD if on_card else step.ON_A_CPU).items():
        results[name] = step.measure(hardware, flags | given, arguments.rounds)
        print("", *step.lines(results[name]), sep="\n", flush=True)
    flags = time_to_loss.ON_A_CARD if on_card else time_to_loss.ON_A_CPU
    print("", *time_to_loss.lines(time_to_loss.measure(hardware, flags | given)), "", sep="\n", flush=True)
    operations.show(hardware)
    return int(not all(result["losses_agree"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
