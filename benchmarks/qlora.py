"""QLoRA's held-out loss against LoRA's. Each run trains, evaluates, is killed, and resumes.

    python -m benchmarks.qlora --data SELF_INSTRUCT

Every eighth row is held out. Other flags go to train_sft.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from staticfire.config.console import table
from staticfire.config.storage import Json
from staticfire.runs.folder import RunFolder

RECIPE = "--steps 80 --batch 4 --seq-len 512 --ckpt-every 20 --eval-every 20 --eval-tokens 256"
KILLED_AFTER_STEP = 20
RUNS = {"LoRA": [], "QLoRA": ["--load-in-4bit"]}


def start(home: Path, *words: object) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "local_runner", *map(str, words), "--json"]
    return subprocess.Popen(command, env=os.environ | {"STATICFIRE_HOME": str(home)}, stdout=subprocess.PIPE)


def finish(process: "subprocess.Popen[bytes]") -> Json:
    output = process.communicate()[0]
    if process.returncode:
        sys.exit(process.returncode)
    return json.loads(output)


def measure(home: Path, name: str, flags: list[str]) -> float:
    run = RunFolder(home / "runs" / name)
    first = start(home, "train_sft", "--run", name, *flags)
    while run.checkpoints.newest_step() < KILLED_AFTER_STEP:
        if first.poll() is not None:
            sys.exit(f"{name} ended before step {KILLED_AFTER_STEP}, where it was to be killed.")
        time.sleep(0.2)
    first.kill()
    first.wait()
    finish(start(home, "train_sft", "--run", name, *flags))
    return finish(start(home, "evaluate", "--run", name))["metrics"]["ar_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, required=True, help="A folder of .jsonl files.")
    arguments, flags = parser.parse_known_args()
    lines = [line for path in sorted(arguments.data.glob("*.jsonl")) for line in path.read_bytes().splitlines()]
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        held_out = lines[7::8]
        del lines[7::8]
        for flag, rows in (("data", lines), ("val-data", held_out)):
            (path := home / f"{flag}.jsonl").write_bytes(b"\n".join(rows))
            flags += [f"--{flag}", str(path)]
        found = {name: measure(home, name, [*RECIPE.split(), *flags, *own]) for name, own in RUNS.items()}
    cells = [[name, f"{loss:.4f}", f"{loss / found['LoRA'] - 1:+.1%}"] for name, loss in found.items()]
    print(f"{len(lines)} training rows, and {len(held_out)} held out")
    print(*table(["Run", "Held-out loss", "Against LoRA"], cells), sep="\n")


if __name__ == "__main__":
    main()
