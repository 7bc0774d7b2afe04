"""A run that overfits gives its best model, wherever it is named and whatever happens to it."""

import random
import time

import pytest

import staticfire
from staticfire.runs.folder import RunFolder
from staticfire.train import cadence
from tests.bases import stage
from tests.running import call, finish, logged_steps, prose, start, summary, train, training, wait_for, weights

OVERFITS = {"steps": 200, "eval_every": 20, "lr": 0.03, "batch": 16, "keep_checkpoints": 2, "ckpt_every": 30}
OVERFITS |= {"d_model": 64, "ar_fraction": 1, "run": "r"}


@pytest.fixture
def little_text(tmp_path):
    """Words in random order, so that all that can be learnt beyond their spelling is the training text itself."""
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghij", k=3)) for _ in range(40)]
    (path := tmp_path / "little.txt").write_text("\n".join(" ".join(chance.choices(words, k=12)) for _ in range(150)))
    return path


def checkpoint_weights(run, step):
    return (RunFolder(run).checkpoints.path(step) / "model.safetensors").read_bytes()


def test_the_best_model_is_the_runs_wherever_it_is_named(little_text, workspace, tmp_path):
    result = train(little_text, **OVERFITS).result
    run = workspace.runs / "r"
    curve = {row["step"]: row["ar_val_loss"] for row in RunFolder(run).metrics() if "ar_val_loss" in row}
    best = min(curve, key=curve.get)
    assert (result["step"], result["model_step"], curve[200] > 1.1 * curve[best]) == (200, best, True)
    assert result["metrics"]["ar_val_loss"] == pytest.approx(curve[best])
    assert weights(run) == checkpoint_weights(run, best)
    assert f"Its model is that of step {best}" in summary(result, "train_diffusion")

    def loss(**flags):
        return stage("evaluate", eval_tokens=256, **flags).result["metrics"]["ar_loss"]

    for flags in ({"run": "r"}, {"run": "r@best"}, {"run": "r", "checkpoint": "best"}):
        assert loss(**flags) == pytest.approx(curve[best], rel=1e-4)
    assert staticfire.load("r@best").generate("abc").text == staticfire.load("r").generate("abc").text
    for flags in ({"run": "r@last"}, {"run": "r", "checkpoint": "last"}, {"run": "r@200"}):
        assert loss(**flags) == pytest.approx(curve[200], rel=1e-4)
    stage("export", run="r", out=tmp_path / "out")
    assert f'"steps": {best},' in (tmp_path / "out" / "README.md").read_text()
    assert call("runs").result["runs"][0]["held_out"]["value"] == result["metrics"]["ar_bits_per_byte"]
    assert "write best, last" in call("generate", "--run", "r", "--checkpoint", "first").result["error"]

    raised = call("train_diffusion", "--run", "r", "--steps", 220, "--eval-tokens", 256)
    assert ("Resuming from step 200" in raised.stderr, raised.result["model_step"]) == (True, best)


@pytest.mark.slow
def test_a_paused_run_stands_for_its_best_checkpoint(little_text, workspace):
    train(little_text, **OVERFITS, pause_at=0.9)
    run = RunFolder(workspace.runs / "r")
    best = run.best_checkpoint(run.record().main_metric)["step"]
    assert best < 180
    assert stage("generate", run="r", prompt="a", max_new_tokens=1).result["checkpoint"] == best
    assert stage("generate", run="r@last", prompt="a", max_new_tokens=1).result["checkpoint"] == 180
    child = stage("train_diffusion", data=little_text, base="r", steps=1, batch=2, eval_tokens=64)
    assert f"checkpoint of step {best} of run r" in child.stderr


@pytest.mark.slow
def test_the_best_is_kept_where_there_is_no_time_to_write_each_improvement(little_text, workspace, monkeypatch):
    train(little_text, **OVERFITS)
    expected = weights(workspace.runs / "r")
    monkeypatch.setattr(cadence.Overhead, "allows_more", lambda self, seconds: False)
    result = train(little_text, **OVERFITS | {"run": "thrifty", "ckpt_every": 1000, "keep_checkpoints": 20}).result
    assert weights(workspace.runs / "thrifty") == expected
    assert len(RunFolder(workspace.runs / "thrifty").checkpoints.steps()) <= 3 < result["step"] / 20


def test_the_last_and_the_best_are_compared_on_the_same_rows(tmp_path, workspace):
    """The evaluations on the way score fewer rows than the last, and those may be easier."""
    (text := tmp_path / "long.txt").write_text(prose(500_000))
    result = train(text, run="r", steps=40, eval_tokens=8192).result
    last = RunFolder(workspace.runs / "r").metrics()[-1]
    assert result["model_step"] == 40
    assert last["curve"]["ar_val_loss"] != last["ar_val_loss"] == result["metrics"]["ar_val_loss"]


@pytest.mark.slow
def test_the_best_model_survives_kills_at_random_moments(little_text, workspace, tmp_path):
    flags = OVERFITS | {"deterministic": True, "log_every": 1}
    unbroken = finish(start(*training(little_text, **flags), home=tmp_path / "unbroken")).result
    chance = random.Random(1)
    for step in [*sorted(chance.sample(range(10, 195), 5)), 200]:
        process = start(*training(little_text, **flags), home=workspace.home)
        wait_for(lambda: step in logged_steps(workspace.runs / "r") or process.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, 0.03))
        process.kill()
        process.communicate()
    result = finish(start(*training(little_text, **flags), home=workspace.home)).result
    assert result["model_step"] == unbroken["model_step"] < 200
    assert weights(workspace.runs / "r") == weights(tmp_path / "unbroken" / "runs" / "r")


@pytest.mark.slow
def test_the_best_model_survives_the_hub_store(little_text, tmp_path, hub):
    def on_machine(name, **flags):
        return finish(start(*training(little_text, **OVERFITS, **flags), home=tmp_path / name)).result

    unbroken = on_machine("unbroken")
    for share in (0.5, 0.7, 0.9):
        on_machine("first", hf_repo="me/runs", pause_at=share)
    assert on_machine("second", hf_repo="me/runs")["model_step"] == unbroken["model_step"] < 100
    assert weights(tmp_path / "second" / "runs" / "r") == weights(tmp_path / "unbroken" / "runs" / "r")
