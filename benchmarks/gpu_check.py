"""`make gpu-check`: the GPU tests and the benchmarks, in named parts, written to one JSON file.

Each part is a process of its own with a time limit, so a crash or a hang costs only that part.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from training.console import say
from training.errors import InputError
from training.storage import Json, write_json

if TYPE_CHECKING:
    from training.engine.hardware import Hardware

PARTS = {
    "stages": "Every stage on the card, against the CPU.",
    "step": "Pre-training at --size base: tokens a second, and the share of the card's peak.",
    "lora": "LoRA at 1.5B: rows a second against a plain loop, and against TRL where that is installed.",
    "kernels": "The tests of attention, the loss, fused LoRA and placement.",
    "memory": "The planner against the card's peak.",
    "engine": "The tests of compiling, loss scaling, block diffusion, decoding with CUDA graphs, and drafting.",
    "loss": "The fused loss against its peers.",
    "operations": "The operations and synchronisations in a step.",
}
"""The most telling first."""
PART_SECONDS = 540
_TESTS = {
    "stages": "stages/test_on_cuda.py",
    "kernels": "kernels models/test_causal.py models/test_fused_layers.py engine/test_cuda_memory.py",
    "engine": "engine/test_compiling.py engine/test_step.py models/test_block_diffusion.py "
    "stages/test_train_diffusion.py stages/test_generate.py models/test_batcher.py drafting",
}
_ROOT = Path(__file__).parents[1]


def gpu_check(
    device: str = "cuda",
    parts: Sequence[str] = tuple(PARTS),
    seconds: float = math.inf,
    after_part: Callable[[Json], None] = lambda report: None,
) -> Json:
    """Run the parts that begin within `seconds`. On a CPU it runs toy sizes and skips the tests, to prove itself."""
    from benchmarks.measuring import machine
    from training.engine.hardware import choose_hardware

    if unknown := [name for name in parts if name not in PARTS]:
        raise InputError(f"There is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}.")
    started = time.monotonic()
    report: Json = {"format_version": 1, "machine": machine(choose_hardware(device, "auto")), "benchmarks": {}}
    report["parts"] = {name: {"status": "not run"} for name in parts}
    for name in parts:
        if (left := seconds - (time.monotonic() - started)) > 0:
            say(f"Part {name}. {PARTS[name]}")
            report["parts"][name], measured = _run(name, device, min(left, PART_SECONDS))
            report["benchmarks"] |= measured
        say(f"Part {name}: {report['parts'][name]['status']}.")
        tests = [part for each, part in report["parts"].items() if each in _TESTS]
        output = "".join(part.get("output", "") for part in tests)
        report["tests"] = {"passed": all(part["status"] == "passed" for part in tests), "output": output}
        passed = all(part["status"] == "passed" for part in report["parts"].values())
        report |= {"status": "finished" if passed else "failed", "seconds": round(time.monotonic() - started, 1)}
        after_part(report)
    return report


def _run(name: str, device: str, seconds: float) -> tuple[Json, Json]:
    """How the part ended, and what it measured."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        figures, log = Path(folder, "figures.json"), Path(folder, "log")
        if name in _TESTS:
            files = [f"tests/{path}" for path in _TESTS[name].split()]
            command = ["pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", *files]
        else:
            command = ["benchmarks.gpu_check", "--device", device, "--measure", name, "--out", str(figures)]
        paths = os.pathsep.join(filter(None, [str(_ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
        options: Json = {"cwd": _ROOT, "env": os.environ | {"PYTHONPATH": paths}, "stderr": subprocess.STDOUT}
        with log.open("wb") as file:  # not a pipe, which the compiler's workers would hold open
            try:
                ended = subprocess.run([sys.executable, "-u", "-m", *command], stdout=file, timeout=seconds, **options)
                status = "failed" if ended.returncode else "passed"
            except subprocess.TimeoutExpired:
                status = "timed out"
        say(output := log.read_text(errors="replace"))
        measured = json.loads(figures.read_text()) if figures.exists() else {}
    if not all(result.get("losses_agree", True) for result in measured.values()):
        status = "failed"
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "output": output[-20_000:]}, measured


def _measure(name: str, hardware: "Hardware") -> Json:
    from benchmarks import memory, operations, sft, speed

    toy = hardware.device.type != "cuda"
    if name in ("step", "loss"):
        return (speed.measure_step if name == "step" else speed.measure_loss)(hardware, 7, toy)
    measure, lines = {
        "lora": (sft.measure_offline, sft.lines),
        "memory": (memory.measure_on_card, lambda result: [json.dumps(result, indent=2)]),
        "operations": (operations.measure, operations.lines),
    }[name]
    print(*lines(result := measure(hardware, toy)), sep="\n")
    return {name: result}


def main() -> int:
    listed = "\n".join(f"  {name:12}{text}" for name, text in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="Without any: all, in the order below.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, help="Without it: gpu-check.json, or gpu-check-PARTS.json.")
    parser.add_argument("--measure", help=argparse.SUPPRESS)  # how a part's own process is started
    arguments = parser.parse_args()
    out = arguments.out or Path("-".join(["gpu-check", *arguments.parts]) + ".json")
    if arguments.measure:
        from training.engine.hardware import choose_hardware

        write_json(out, _measure(arguments.measure, choose_hardware(arguments.device, "auto")))
        return 0
    try:
        report = gpu_check(arguments.device, arguments.parts or tuple(PARTS), after_part=lambda r: write_json(out, r))
    except InputError as error:
        say(f"error: {error}")
        return error.exit_status
    say(f"The check {report['status']}. Wrote {out}.")
    return int(report["status"] != "finished")


if __name__ == "__main__":
    sys.exit(main())
