"""Routers with ten training queries for each slug. Other flags go to train_router.

    python -m benchmarks.routing --data BANKING77 --on dev [--notes]

The folder has train.csv and test.csv, each with a query and its slug in a row. `dev` is drawn from the training rows
that are not used, and is for tuning. `test` is the whole test file.
"""

import argparse
import csv
import random
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import local_runner
from staticfire.config.workspace import Workspace

_TRAINING_ROWS = 10
_DEV_ROWS = 20
_LATE_SLUG = "pet_insurance"
_LATE_QUERY = "is my dog's operation covered"
_LATE_NOTE = "# Insuring a pet\n\nOur policy pays the vet's bills for cats and dogs. Claim within thirty days.\n"


def write_splits(source: Path, folder: Path) -> None:
    by_slug = defaultdict(list)
    with source.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    for row in rows:
        by_slug[row[1]].append(row)
    generator = random.Random(1)
    unused = (rows[_TRAINING_ROWS:] for rows in by_slug.values())
    splits = {
        "train": [row for rows in by_slug.values() for row in rows[:_TRAINING_ROWS]],
        "dev": [row for rows in unused for row in generator.sample(rows, min(_DEV_ROWS, len(rows)))],
    }
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "notes").mkdir(parents=True)
    for name, rows in splits.items():
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows])
    for slug, rows in by_slug.items():  # as one paragraph, with no title
        text = " ".join(query.strip() for query, _ in rows[:_TRAINING_ROWS])
        (folder / "notes" / f"{slug}.md").write_text(text, encoding="utf-8")


def timed(*words: str) -> None:
    """Runs a command as a user would, in a process of its own."""
    started = time.monotonic()
    subprocess.run([sys.executable, local_runner.__file__, *words], check=True)
    print(f"{words[0]} took {time.monotonic() - started:.1f} s.\n", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, required=True, help="The folder of train.csv and test.csv.")
    parser.add_argument("--on", choices=["dev", "test"], default="dev")
    parser.add_argument("--notes", action="store_true", help="Train on a note for each slug, and add one afterwards.")
    parser.add_argument("--run", default="banking77")
    arguments, flags = parser.parse_known_args()
    write_splits(arguments.data / "train.csv", folder := Workspace().cache / "routing-benchmark")
    held_out = folder / "dev.csv" if arguments.on == "dev" else arguments.data / "test.csv"
    source = ["--documents", str(folder / "notes")] if arguments.notes else ["--data", str(folder / "train.csv")]
    timed(*(training := ["train_router", *source, "--run", arguments.run, *flags]))
    timed("evaluate", "--run", arguments.run, "--data", str(held_out))
    if arguments.notes:
        (folder / "notes" / f"{_LATE_SLUG}.md").write_text(_LATE_NOTE, encoding="utf-8")
        timed(*training)
        timed("route", "--run", arguments.run, "--query", _LATE_QUERY)
    return 0


if __name__ == "__main__":
    sys.exit(main())
