"""Running the product as a user does, on a model small enough for tests."""

import contextlib
import io
import json
import os
import random
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from staticfire.train.job import TrainingJob
from tests.standins import forking

ROOT = Path(__file__).parents[1]
SMALL_MODEL = {"d_model": 32, "n_layers": 2, "n_heads": 2, "d_ff": 48, "seq_len": 16, "batch": 4, "vocab_size": 300}
QUICK = {"eval_tokens": 256}


class Ran(NamedTuple):
    status: int
    result: dict
    stderr: str


def prose(characters, seed=0):
    """Lines of made-up sentences, with enough order for a model to learn and no line twice."""
    words = "the a rocket engine burns fuel slowly brightly over under valve pump café naïve and then stops".split()  # noqa: SIM905
    generator, lines, size = random.Random(seed), [], 0
    while size < characters:
        start = generator.randrange(len(words))
        steps = [generator.choice([1, 1, 2, 5]) for _ in range(10)]
        lines.append(" ".join(words[(start + sum(steps[:i])) % len(words)] for i in range(10)) + f" {size}.")
        size += len(lines[-1]) + 1
    return "\n".join(lines)


def arguments(**flags):
    words = []
    for name, value in flags.items():
        if value is not None:
            words += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return words


def training(data, **flags):
    return ["train_diffusion", *arguments(**{"data": data} | SMALL_MODEL | QUICK | flags)]


def call(*words):
    """In this process, which saves importing torch each time."""
    import local_runner

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = local_runner.main([*map(str, words), "--json"])
    assert "Traceback" not in err.getvalue(), err.getvalue()
    return Ran(status, json.loads(out.getvalue()), err.getvalue())


def train(data, **flags):
    return call(*training(data, **flags))


def start(*words, home=None, **options):
    environment = os.environ | ({"STATICFIRE_HOME": str(home)} if home else {})
    options |= {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return forking.python(ROOT / "local_runner.py", *words, "--json", **options)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert "Traceback" not in err, err
    return Ran(process.returncode, json.loads(out) if out else {}, err)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    asked = time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, "the awaited thing never happened"
        time.sleep(min(0.002 + 10 * (time.thread_time() - asked), 0.1))  # so that asking takes no core from the work
        asked = time.thread_time()
    return value


def weights(run_folder):
    return (run_folder / "model" / "model.safetensors").read_bytes()


def logged_steps(run_folder):
    path = run_folder / "metrics.jsonl"
    return [json.loads(line)["step"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def summary(result, stage=None):
    """What the command would have printed without --json."""
    from staticfire.cloud.stage import find_stage
    from staticfire.config.results import Result

    stage = find_stage(stage or result["stage"])
    return stage.summary(stage.read(Result(**result)))


def task_builder(config, **found):
    """`found` is what preparing a run would find, such as the base."""
    return TrainingJob.of(config).but(**found).task
