"""`make gpu-check`: what default flags do on this card, in nine minutes and offline, written to one JSON file.

Each part is a process of its own, so a crash or a hang costs only that part. The file is rewritten with each result.
"""

import argparse
import contextlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, write_json
from staticfire.config.workspace import Workspace
from staticfire.runs.results import remember_check


class Part(NamedTuple):
    about: str
    tests: str = ""
    """The files whose GPU tests it runs. Without any, it is a benchmark."""
    compiles: tuple[str, ...] = ()
    """What other processes can compile for it beforehand."""


PARTS = {
    "resume": Part("A kill and its resume, which must give an unbroken run's weights."),
    "step": Part(
        "Pre-training at --size base and small, against a plain loop under torch.compile.",
        compiles=("compile-base", "compile-small", "compile-plain-base", "compile-plain-small"),
    ),
    "lora": Part("LoRA at 1.5B, against TRL with and without Liger.", compiles=("compile-lora",)),
    "decoding": Part("Decoding at 1.5B, of one prompt and of many, against transformers."),
    "grpo": Part("A GRPO step at 1.5B, against TRL."),
    "time-to-loss": Part("Seconds to a held-out loss, against a plain loop."),
    "graphs": Part("The tests of training steps as CUDA graphs.", "engine/test_step_graphs.py engine/test_autotune.py"),
    "stages": Part("Every stage on the card, against the CPU.", "stages/test_on_cuda.py"),
    "kernels": Part(
        "The tests of attention, the loss, fused LoRA and placement.",
        "kernels models/test_causal.py models/test_fused_layers.py engine/test_cuda_memory.py",
    ),
    "engine": Part(
        "The tests of compiling, loss scaling, block diffusion, decoding with CUDA graphs, and drafting.",
        "engine/test_compiling.py engine/test_step.py models/test_block_diffusion.py stages/test_train_diffusion.py "
        "stages/test_generate.py models/test_batcher.py features/drafting",
    ),
    "memory": Part("The planner against the card's peak."),
    "loss": Part("The fused loss against its peers."),
    "operations": Part("The operations and synchronisations in a step."),
}
USUAL_PARTS = ("resume", "step", "lora", "decoding", "grpo", "time-to-loss")
SECONDS = 540
"""For the usual parts together, or for each part that is named."""
_COMPILE_SECONDS = 120
_LEAST_CORES_TO_COMPILE_AHEAD = 8
_ROOT = Path(__file__).parents[1]


def gpu_check(
    device: str = "cuda",
    parts: Sequence[str] = (),
    seconds: float = math.inf,
    after_result: Callable[[Json], None] = lambda report: None,
) -> Json:
    """Runs these parts, or else the usual ones. On a CPU it runs toy sizes and skips the tests, to prove itself."""
    deadline = time.monotonic() + (seconds if parts else min(seconds, SECONDS))
    started = time.monotonic()
    if unknown := [name for name in parts if name not in PARTS]:
        raise InputError(f"There is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}.")
    parts = parts or USUAL_PARTS
    report: Json = {"format_version": 1, "machine": _machine(device), "status": "unfinished", "benchmarks": {}}
    report["parts"] = {name: {"status": "not run"} for name in parts}

    def add(results: Json) -> None:
        report["benchmarks"] |= results
        report["seconds"] = round(time.monotonic() - started, 1)
        after_result(report)

    add({})
    with _compiling_ahead(device, parts) as wait_for_compilers:
        for name in parts:
            if name != "resume":  # which times nothing, and so can share the card
                wait_for_compilers()
            if (left := deadline - time.monotonic()) > 0:
                say(f"Part {name}. {PARTS[name].about}")
                report["parts"][name] = _run(name, device, min(left, SECONDS), add)
            say(f"Part {name}: {report['parts'][name]['status']}.")
            add({})
    report["status"] = "finished" if all(part["status"] == "passed" for part in report["parts"].values()) else "failed"
    add({})
    return report


def _machine(device: str) -> str:
    from benchmarks.measuring import machine
    from staticfire.engine.hardware import choose_hardware

    return machine(choose_hardware(device, "auto"))


@contextlib.contextmanager
def _compiling_ahead(device: str, parts: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Fills the compiler's cache in parallel processes. A part compiles for itself whatever they did not."""
    worthwhile = device != "cpu" and (os.cpu_count() or 1) >= _LEAST_CORES_TO_COMPILE_AHEAD
    names = [name for part in parts for name in PARTS[part].compiles] if worthwhile else []
    deadline = time.monotonic() + _COMPILE_SECONDS
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_started(_command(name, device), subprocess.DEVNULL)) for name in names}

        def wait() -> None:
            while processes:
                name, process = processes.popitem()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
                if process.returncode != 0:
                    say(f"{name} did not finish ahead of its part, which will take longer.")
            stack.close()

        yield wait


def _command(name: str, device: str) -> list[str]:
    if name in PARTS and PARTS[name].tests:
        files = [f"tests/{path}" for path in PARTS[name].tests.split()]
        return ["pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", *files]
    return ["benchmarks.gpu_check", "--device", device, "--measure", name]


@contextlib.contextmanager
def _started(command: list[str], output: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Nothing that it starts outlives the block, and so nothing keeps the card's memory."""
    roots = [str(_ROOT / name) for name in ("", "training", "kernels", "images")]
    paths = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *command],
        cwd=_ROOT,
        env=os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"},
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _run(name: str, device: str, seconds: float, add: Callable[[Json], None]) -> Json:
    """Passes the part's results on as they come, and returns how it ended."""
    started = time.monotonic()
    measured: Json = {}
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        log = Path(folder, "log")
        command = _command(name, device) + ([] if PARTS[name].tests else ["--out", str(figures)])
        # Not a pipe, which the compiler's workers would hold open.
        with log.open("wb") as file, _started(command, file.fileno()) as process:
            while True:
                code = process.poll()
                if figures.exists() and (found := json.loads(figures.read_text())) != measured:
                    add(measured := found)
                if code is not None or time.monotonic() - started >= seconds:
                    break
                time.sleep(0.1)
        say(output := re.sub(r".*\r", "", log.read_text(errors="replace")))
    agree = all(result.get(key, True) for result in measured.values() for key in ("losses_agree", "weights_agree"))
    status = "timed out" if code is None else "passed" if code == 0 and agree else "failed"
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "output": output[-20_000:]}


def _measure(name: str, device: str, out: Path | None) -> None:
    from benchmarks.card_parts import MEASURES
    from staticfire.engine.hardware import choose_hardware

    hardware = choose_hardware(device, "auto")
    results = {}
    for key, result in MEASURES[name](hardware, hardware.device.type != "cuda"):
        results[key] = result
        if out:
            write_json(out, results)


def main() -> int:
    listed = "\n".join(f"  {name:14}{part.about}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:\n{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"Without any: {', '.join(USUAL_PARTS)}.")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, help="Without it: gpu-check.json, or gpu-check-PARTS.json.")
    parser.add_argument("--measure", help=argparse.SUPPRESS)  # how a part's own process is started
    arguments = parser.parse_args()
    if arguments.measure:
        _measure(arguments.measure, arguments.device, arguments.out)
        return 0
    out = arguments.out or Path("-".join(["gpu-check", *arguments.parts]) + ".json")

    def keep(report: Json) -> None:
        write_json(out, report)
        remember_check(report, Workspace())

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the parts' processes end with this one
    try:
        report = gpu_check(arguments.device, arguments.parts, after_result=keep)
    except InputError as error:
        say(f"error: {error}")
        return error.exit_status
    say(f"The check {report['status']}. Wrote {out}.")
    return int(report["status"] != "finished")


if __name__ == "__main__":
    sys.exit(main())
