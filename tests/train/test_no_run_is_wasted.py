"""Using any checkpoint, keeping the best, divergence and rolling back."""

import errno
import json
import shutil
import subprocess
import sys

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import staticfire
from staticfire.engine.trainer import Trainer
from staticfire.models.of_runs import model_of_run
from staticfire.runs.folder import RunFolder
from tests.bases import save_base, stage
from tests.features.routing.encoders import routes, write_sheet
from tests.running import QUICK, ROOT, arguments, call, flip_a_bit, prose, train, training, weights
from tests.tasks import write_task


@pytest.mark.slow
def test_every_stage_takes_a_paused_run_and_says_which_checkpoint(text_file, workspace, tmp_path):
    result = train(text_file, run="r", steps=12, pause_at=0.5, ckpt_every=2).result
    before = sorted(path for path in (workspace.runs / "r").rglob("*"))
    assert "checkpoint of step 6 of run r" in stage("generate", run="r", prompt="the", max_new_tokens=4).stderr
    assert "checkpoint of step 4 " in stage("generate", run="r", checkpoint=4, prompt="the", max_new_tokens=4).stderr
    assert staticfire.load("r@4").generate("the").text
    assert sorted(path for path in (workspace.runs / "r").rglob("*")) == before
    evaluated = stage("evaluate", run="r", **QUICK).result
    assert evaluated["checkpoint"] == 6
    assert evaluated["metrics"]["ar_loss"] == pytest.approx(result["metrics"]["ar_val_loss"], rel=1e-4)
    assert stage("export", run="r", checkpoint=4, out=tmp_path / "out").result["checkpoint"] == 4
    assert "at the checkpoint of step 4" in (tmp_path / "out" / "README.md").read_text()
    child = stage("train_diffusion", data=text_file, base="r", checkpoint=4, steps=2, batch=2, **QUICK)
    assert "checkpoint of step 4 of run r" in child.stderr
    missing = call("generate", "--run", "r", "--checkpoint", 5, "--prompt", "a")
    assert "It has those of steps 2, 4, 6" in missing.result["error"]


def test_a_child_resumes_from_the_checkpoint_it_began_with_after_its_parent_has_moved_on(text_file):
    train(text_file, run="r", steps=12, pause_at=0.5)
    flags = {"data": text_file, "base": "r", "run": "child", "steps": 4, "batch": 2} | QUICK
    assert call("train_diffusion", *arguments(**flags, pause_at=0.5)).result["step"] == 2
    train(text_file, run="r", steps=12)
    assert stage("train_diffusion", run="child").result["step"] == 4


def test_a_run_that_saves_faster_than_its_model_is_made_is_not_chased(text_file, workspace, monkeypatch):
    train(text_file, run="r", steps=12, pause_at=0.5)
    checkpoints, commit = RunFolder(workspace.runs / "r").checkpoints, workspace.commit

    def saving_meanwhile():
        monkeypatch.setattr(workspace, "commit", commit)
        shutil.copytree(checkpoints.path(6), checkpoints.path(7))

    monkeypatch.setattr(workspace, "commit", saving_meanwhile)
    assert model_of_run(RunFolder(workspace.runs / "r"), workspace).name == "r-step-6"
    assert checkpoints.newest_step() == 7


def test_a_damaged_newest_checkpoint_is_passed_over_aloud(text_file, workspace):
    train(text_file, run="r", steps=12, pause_at=0.5, ckpt_every=2)
    flip_a_bit(RunFolder(workspace.runs / "r").checkpoints.path(6) / "model.safetensors")
    said = stage("generate", run="r", prompt="the", max_new_tokens=2).stderr
    assert ("newest sound checkpoint" in said, "checkpoint of step 4" in said) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lm", "sft", "hybrid LoRA", "router", "custom", "world model", "strategist"])
def test_the_model_of_a_checkpoint_is_the_one_that_the_run_would_write(
    kind, text_file, pairs_file, bases, system, scheduler_base, tmp_path, workspace
):
    scheduling = {"data": system, "base": scheduler_base, "batch": 4}
    name, flags = {
        "lm": lambda: ("train_lm", {"data": text_file, "base": bases("gpt2"), "seq_len": 32, "batch": 2}),
        "sft": lambda: ("train_sft", {"data": pairs_file, "base": bases()}),
        "hybrid LoRA": lambda: ("train_diffusion", {"data": pairs_file, "base": bases("qwen2"), "lora_rank": 4}),
        "router": lambda: ("train_router", {"data": write_sheet(tmp_path / "r.csv", routes(30)), "base": bases()}),
        "custom": lambda: ("train_custom", {"task": write_task(tmp_path / "task")}),
        "world model": lambda: ("train_world_model", scheduling),
        "strategist": lambda: ("train_strategist", scheduling | {"warm_rows": 8, "max_new_tokens": 4}),
    }[kind]()
    stage(name, run="r", steps=2, **QUICK | flags)
    run = RunFolder(workspace.runs / "r")
    finished = run.model.rename(tmp_path / "finished")
    run.clear_result()
    staticfire.load("r")
    (made,) = workspace.cache.glob("models/r/*/r-step-2")
    assert {path.name for path in made.iterdir()} == {path.name for path in finished.iterdir()}
    for path in finished.glob("*.safetensors"):
        from safetensors.torch import load_file

        ours, theirs = load_file(made / path.name), load_file(path)
        assert ours.keys() == theirs.keys()
        assert all(ours[key].allclose(theirs[key], atol=1e-4) for key in ours), path.name


@pytest.fixture
def rate_explodes(monkeypatch):
    """From step 40, a rate above 0.01 is 300 times as large."""
    advance = Trainer.advance
    monkeypatch.setattr(
        Trainer,
        "advance",
        lambda self, lr, *rest: advance(self, lr * (300 if self.step >= 40 and lr > 0.01 else 1), *rest),
    )


@pytest.mark.slow
def test_a_diverged_run_stops_keeps_its_best_checkpoint_and_rolls_back(text_file, workspace, rate_explodes):
    flags = {"run": "r", "steps": 300, "lr": 0.02, "ckpt_every": 5, "keep_checkpoints": 2, "eval_every": 20}
    failed = train(text_file, **flags).result
    assert (failed["status"], failed["reason"], failed["best_step"]) == ("failed", "diverged", 40)
    assert RunFolder(workspace.runs / "r").metrics()[-1]["step"] <= 90
    assert "--run r --rollback 40 --lr 0.0067" in failed["error"]
    back = call(
        "train_diffusion", "--run", "r", "--rollback", 40, "--lr", 0.0067, "--pause-at", 0.2, *arguments(**QUICK)
    )
    assert (back.result["step"], "Resuming from step 40" in back.stderr) == (60, True)
    assert (workspace.runs / "r" / "rolled_back_0" / "metrics.jsonl").exists()
    again = call("train_diffusion", "--run", "r", "--rollback", 40, "--lr", 0.0067, *arguments(**QUICK))
    assert ("Resuming from step 60" in again.stderr, again.result["status"]) == (True, "finished")
    assert again.result["metrics"]["ar_val_loss"] < back.result["metrics"]["ar_val_loss"]


def test_a_run_that_is_told_to_train_on_gives_the_model_from_before(text_file, rate_explodes):
    result = train(text_file, steps=100, lr=0.02, eval_every=20, ckpt_every=5, no_stop_diverged=True).result
    assert (result["status"], result["best_step"]) == ("finished", 40)
    assert result["model_step"] == 40


def test_a_rollback_without_a_new_rate_repeats_the_run_exactly(text_file, workspace):
    train(text_file, run="r", steps=12, ckpt_every=4)
    before = weights(workspace.runs / "r")
    assert "Resuming from step 8" in train(text_file, run="r", rollback=8).stderr
    assert weights(workspace.runs / "r") == before
    assert "no checkpoint of step 3" in train(text_file, run="r", rollback=3).result["error"]


@pytest.mark.slow
def test_a_closed_pipe_does_not_end_a_run(text_file, workspace):
    words = [sys.executable, str(ROOT / "local_runner.py"), *training(text_file, run="r", steps=30)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0
    assert "Run r finished at step 30" in call("logs", "r").result["log"]


def test_grown_data_names_the_run_of_the_old_data(tmp_path):
    (data := tmp_path / "notes.txt").write_text(prose(9000), encoding="utf-8")
    old = train(data, steps=2).result["run"]
    data.write_text(prose(12_000), encoding="utf-8")
    assert f"The data has changed since this command made run {old}" in train(data, steps=2).stderr
    assert "has changed" not in train(data, steps=2, seed=5).stderr


def test_a_full_disk_in_an_export_is_a_message_and_loses_nothing(text_file, workspace, monkeypatch):
    train(text_file, run="r", steps=2)
    stage("export", run="r")
    before = (workspace.runs / "r" / "export" / "manifest.json").read_text()

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfile", full)
    assert "There is no room to write" in call("export", "--run", "r").result["error"]
    assert (workspace.runs / "r" / "export" / "manifest.json").read_text() == before
    assert not list((workspace.runs / "r").glob(".*"))


def test_a_short_run_has_a_curve(text_file, workspace, monkeypatch):
    monkeypatch.setattr("staticfire.train.cadence.Overhead.allows_more", lambda *_: True)
    train(text_file, run="r", steps=100)
    rows = map(json.loads, (workspace.runs / "r" / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if "ar_val_loss" in row] == list(range(10, 101, 10))


@pytest.mark.slow
def test_a_run_keeps_its_limits_until_it_is_given_others(text_file):
    first = train(text_file, run="r", steps=10**6, gpu="H100", max_usd=0.013).result
    again = call("train_diffusion", "--run", "r").result
    assert (first["reason"], again["reason"], again["usd"] <= 0.013) == ("max_usd", "max_usd", True)
    higher = call("train_diffusion", "--run", "r", "--max-usd", 0.022).result
    assert (higher["step"] > again["step"], higher["usd"] <= 0.022) == (True, True)


def test_a_base_may_have_fewer_tokens_than_a_new_tokenizer_needs(pairs_file, tmp_path, text_file):
    tokenizer = Tokenizer(models.BPE({each: at for at, each in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    small = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    stage("train_sft", data=pairs_file, base=save_base(tmp_path / "base", tokenizer=small, vocab_size=257), steps=1)
    assert "at least 260" in train(text_file, vocab_size=259).result["error"]
