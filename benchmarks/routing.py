"""A router on Banking77 with ten training queries for each slug. Other flags go to train_router.

    python -m benchmarks.routing --data BANKING77 --on dev

`dev` is drawn from the training rows that are not used, and is for tuning. `test` is the whole test file.
"""

import argparse
import csv
import random
import sys
from collections import defaultdict
from pathlib import Path

import local_runner
from training.workspace import Workspace

_TRAINING_ROWS, _DEV_ROWS = 10, 20


def write_splits(source: Path, folder: Path) -> None:
    by_slug = defaultdict(list)
    with source.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    for row in rows:
        by_slug[row[1]].append(row)
    generator = random.Random(1)
    splits = {
        "train": [row for rows in by_slug.values() for row in rows[:_TRAINING_ROWS]],
        "dev": [row for rows in by_slug.values() for row in generator.sample(rows[_TRAINING_ROWS:], _DEV_ROWS)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, required=True, help="The folder of train.csv and test.csv.")
    parser.add_argument("--on", choices=["dev", "test"], default="dev")
    parser.add_argument("--run", default="banking77")
    arguments, flags = parser.parse_known_args()
    write_splits(arguments.data / "train.csv", folder := Workspace().cache / "banking77")
    held_out = folder / "dev.csv" if arguments.on == "dev" else arguments.data / "test.csv"
    failed = local_runner.main(["train_router", "--data", str(folder / "train.csv"), "--run", arguments.run, *flags])
    return failed or local_runner.main(["evaluate", "--run", arguments.run, "--data", str(held_out)])


if __name__ == "__main__":
    sys.exit(main())
