"""Signals, kills, a second writer and a full disk, on real processes."""

import json
import random
import resource
import signal
import time

import pytest

from tests.running import finish, logged_steps, start, train, training, wait_for, weights


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_a_second_process_is_kept_out(text_file, workspace, number):
    run = workspace.runs / "r"
    process = start(*training(text_file, run="r", steps=120))
    wait_for(lambda: logged_steps(run))
    process.send_signal(signal.SIGSTOP)
    for fresh in (None, True):
        assert "runs/r is in use" in train(text_file, run="r", steps=120, fresh=fresh).result["error"]
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    stopped = finish(process)

    assert (stopped.status, stopped.result["status"]) == (128 + number, "interrupted")
    assert stopped.result["step"] >= logged_steps(run)[-1]
    assert f"Resuming from step {stopped.result['step']}." in train(text_file, run="r", steps=120).stderr
    train(text_file, run="unbroken", steps=120)
    assert weights(run) == weights(workspace.runs / "unbroken")


@pytest.mark.slow
def test_a_full_disk_loses_no_checkpoint(text_file, workspace):
    train(text_file, run="r", steps=4, ckpt_every=2, keep_checkpoints=2)
    folder = workspace.runs / "r" / "checkpoints"
    before = {path: path.read_bytes() for path in folder.glob("*/*")}

    def no_large_files():  # writes past the limit fail, as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, 120_000))

    ran = finish(
        start(*training(text_file, run="r", steps=8, ckpt_every=2, keep_checkpoints=2), preexec_fn=no_large_files)
    )
    assert (ran.status, ran.result["step"], "Free some disk space" in ran.stderr) == (1, 4, True)
    assert {path: path.read_bytes() for path in folder.glob("*/*")} == before
    assert train(text_file, run="r", steps=8).result["status"] == "finished"


@pytest.mark.slow
def test_twenty_kills_end_with_the_weights_of_an_unbroken_run(text_file, workspace):
    flags, run = (
        {"steps": 400, "ckpt_every": 5, "log_every": 3, "eval_every": 20, "micro_batch": 3},
        workspace.runs / "r",
    )
    generator, inside_a_save = random.Random(0), 0

    def unfinished_saves():
        folders = sorted(run.glob("checkpoints/step_*"))[-1:]
        return [folder for folder in folders if not (folder / "manifest.json").exists()]

    for kill in range(20):
        process = start(*training(text_file, run="r", **flags))
        if kill % 5 == 0:  # while starting up or resuming
            time.sleep(generator.uniform(0, 0.4))
        else:
            while not (line := process.stderr.readline()).startswith("step "):
                assert line, "the run ended before it was killed"
            time.sleep(generator.uniform(0, 0.05))
            if kill % 2:
                wait_for(unfinished_saves)
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        inside_a_save += bool(unfinished_saves())

    assert inside_a_save >= 3
    assert finish(start(*training(text_file, run="r", **flags))).result["status"] == "finished"
    train(text_file, run="unbroken", **flags)
    assert weights(run) == weights(workspace.runs / "unbroken")

    def curve(folder):
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [{k: v for k, v in row.items() if k not in ("seconds", "tokens_per_second")} for row in rows]

    assert curve(run) == curve(workspace.runs / "unbroken")
