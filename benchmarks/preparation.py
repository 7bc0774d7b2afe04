"""prepare_data on a gigabyte: against the tokenizer alone, on one core and on two, and killed half-way. Linux only."""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from staticfire.config.console import say, table
from staticfire.config.storage import file_sha256, json_sha256
from staticfire.data.readers.sources import PythonDocs

_PARTIAL = "data/*.unfinished/.*.partial"
_BASELINE = """
import itertools, json, sys, time, tokenizers
tokenizer, seconds = tokenizers.Tokenizer.from_file(sys.argv[1]), 0.0
for name in sys.argv[2:]:
    with open(name, encoding="utf-8") as file:
        rows, blocks = (json.loads(line)["text"] for line in file), iter(lambda: file.read(16384), "")
        texts = rows if name.endswith(".jsonl") else blocks
        while batch := list(itertools.islice(texts, 256)):
            started = time.process_time()
            tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            seconds += time.process_time() - started
print(seconds)
"""


@dataclass
class Run:
    seconds: float = 0
    cpu_seconds: float = 0
    peak_mib: float = 0
    """Of all its processes together."""
    scratch_mb: float = 0
    catching_up: float = 0
    """The CPU seconds before it wrote a token of a new piece."""
    fingerprint: str = ""
    tokens: int = 0


def documents(words: list[str]) -> Iterator[str]:
    """About 3,000 characters each, as web pages have. The words are in random order, so that no line repeats."""
    generator = random.Random(0)
    while True:
        yield "\n".join(" ".join(generator.choices(words, k=40)) for _ in range(generator.randint(2, 24)))


def write_input(path: Path, words: list[str], megabytes: int, files: int = 1) -> None:
    """One file, or a folder of them."""
    texts = documents(words)
    if files > 1:
        path.mkdir()
    for each in [path / f"{number}{path.suffix}" for number in range(files)] if files > 1 else [path]:
        with each.open("w", encoding="utf-8") as file:
            while file.tell() < megabytes * 10**6 / files:
                some = itertools.islice(texts, 100)
                file.writelines((text if path.suffix == ".txt" else json.dumps({"text": text})) + "\n" for text in some)


def prepare(data: Path, home: Path, cores: int, killed_after: float | None = None) -> Run:
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = [
        "taskset",
        "-c",
        cpus,
        sys.executable,
        "-m",
        "local_runner",
        "prepare_data",
        "--data",
        str(data),
        "--json",
    ]
    run = Run()
    started = time.monotonic()
    used = dict[int, float]()
    left_over = set(home.glob(_PARTIAL))
    process = psutil.Popen(command, env=os.environ | {"STATICFIRE_HOME": str(home)}, stdout=subprocess.PIPE)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            family = [process, *process.children(recursive=True)]
            used |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
            run.peak_mib = max(run.peak_mib, sum(each.memory_info().rss for each in family) / 2**20)
            scratch = [*home.glob("cache/scratch/*/*/*"), *(writing := set(home.glob(_PARTIAL)))]
            run.catching_up = run.catching_up or sum(used.values()) * bool(writing - left_over)
            run.scratch_mb = max(run.scratch_mb, sum(path.stat().st_size for path in scratch) / 1e6)
        if killed_after and sum(used.values()) >= killed_after:
            process.kill()
        time.sleep(0.2)
    run.seconds, run.cpu_seconds = time.monotonic() - started, sum(used.values())
    if not killed_after:
        result = json.loads(process.stdout.read())
        run.fingerprint, run.tokens = result["fingerprint"], result["train_tokens"]
    return run


def tokens_sha256(home: Path) -> str:
    return json_sha256(sorted((path.name, file_sha256(path)) for path in home.glob("data/*/train_*.bin")))


def measure(folder: Path, words: list[str], suffix: str, files: int, megabytes: int) -> list[str]:
    def afresh(data: Path, cores: int, killed_after: float | None = None) -> Run:
        shutil.rmtree(home, ignore_errors=True)
        return prepare(data, home, cores, killed_after)

    home, data, tenth = folder / "home", folder / f"all{suffix}", folder / f"tenth{suffix}"
    write_input(data, words, megabytes, files)
    write_input(tenth, words, megabytes // 10, files)
    small = afresh(tenth, 2)
    one = afresh(data, 1)
    two = afresh(data, 2)
    inputs = sorted(data.iterdir()) if files > 1 else [data]
    command = [sys.executable, "-c", _BASELINE, str(next(home.glob("data/*/tokenizer.json"))), *map(str, inputs)]
    alone = float(subprocess.check_output(command))
    expected = tokens_sha256(home)
    afresh(data, 2, two.cpu_seconds / 2)
    time.sleep(2)  # for its workers to notice
    lost_tokens = sum(path.stat().st_size for path in home.glob(_PARTIAL)) / 2
    resumed = prepare(data, home, 2)
    if len({one.fingerprint, two.fingerprint, resumed.fingerprint}) > 1 or tokens_sha256(home) != expected:
        sys.exit("The tokens differ between runs.")
    return [
        f"{files} {suffix}",
        f"{megabytes / two.seconds:.1f}",
        f"{two.cpu_seconds / alone:.2f}",
        f"{one.seconds / two.seconds:.2f}",
        f"{two.cpu_seconds / two.seconds:.2f}",
        f"{small.peak_mib:.0f}, {two.peak_mib:.0f}",
        f"{two.scratch_mb:.0f}",
        f"{lost_tokens / two.tokens + resumed.catching_up / two.cpu_seconds:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=Path, help="A text to draw words from. Default: Python's documentation.")
    parser.add_argument("--megabytes", type=int, default=1000)
    given = parser.parse_args()
    words = (given.words.read_text(encoding="utf-8") if given.words else PythonDocs().text()).split()
    rows = []
    for suffix, files in ((".txt", 1), (".jsonl", 16)):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(Path(folder), words, suffix, files, given.megabytes))
            say(" | ".join(rows[-1]))
    header = [
        "Files",
        "MB/s",
        "CPU / tokenizer",
        "2 cores / 1",
        "Cores busy",
        "Peak MiB at a tenth, at all",
        "Scratch MB",
        "Redone",
    ]
    print(*table(header, rows), sep="\n")


if __name__ == "__main__":
    main()
