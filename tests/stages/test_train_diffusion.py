"""train_diffusion: learning, naming, resuming and failing."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load

from staticfire.engine.trainer import Trainer
from staticfire.models.hybrid.model import HybridModel
from staticfire.models.hybrid.shape import SIZES
from staticfire.models.hybrid.task import HybridTask
from staticfire.stages import train_diffusion
from tests.running import call, flip_a_bit, logged_steps, prose, train, weights


def steps_saved(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step_*"))


def record(run):
    return json.loads((run / "config.json").read_text())


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"optimizer": "adamw", "decay": "cosine", "mode_embedding": True},
        {"precision": "bf16"},
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param({"device": "cuda", "precision": "fp16"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_both_objectives_learn(text_file, flags):
    before, after = (train(text_file, steps=steps, batch=8, **flags).result["metrics"] for steps in (1, 150))
    assert after["ar_bits_per_byte"] < 0.55 * before["ar_bits_per_byte"]
    assert after["diffusion_bits_per_byte"] < 0.7 * before["diffusion_bits_per_byte"]


def test_the_result_the_log_and_a_model_that_stands_alone(text_file, workspace, tmp_path):
    ran = train(text_file, run="r", tokens=1280, device="cpu")
    assert {key: ran.result[key] for key in ("status", "step", "tokens")} == {
        "status": "finished",
        "step": 20,
        "tokens": 1280,
    }
    assert ran.result == json.loads((workspace.runs / "r" / "result.json").read_text())
    assert "Training on cpu (1 thread), fp32" in ran.stderr
    assert all(word in ran.stderr.splitlines()[-1] for word in ("20/20", " ar ", " diffusion ", "tokens/s", "left"))
    assert "\x1b" not in ran.stderr
    shutil.move(workspace.runs / "r" / "model", tmp_path / "model")
    shutil.rmtree(workspace.home)
    model = HybridModel.load(tmp_path / "model")
    assert {mode: model.sample(mode, 16) for mode in ("ar", "diffusion")} == ran.result["samples"]


@pytest.mark.parametrize("fraction", [0, 0.25, 1])
def test_each_mode_that_was_trained_is_reported(text_file, fraction):
    metrics = train(text_file, steps=4, batch=1, ar_fraction=fraction).result["metrics"]
    for figure in ("loss", "bits_per_byte"):
        assert (f"ar_{figure}" in metrics, f"diffusion_{figure}" in metrics) == (fraction > 0, fraction < 1)


def test_accumulation_changes_no_result(text_file, workspace):
    for rows in (1, 4):
        train(text_file, run=f"r{rows}", steps=10, micro_batch=rows)
    torch.testing.assert_close(
        load(weights(workspace.runs / "r1")), load(weights(workspace.runs / "r4")), atol=1e-4, rtol=0
    )


def test_the_default_target_is_said(text_file):
    ran = train(text_file, batch=64)
    assert "No target was given" in ran.stderr
    assert "4 passes over the data" in ran.stderr


def test_the_name_follows_the_text_and_the_given_recipe_alone(text_file, tmp_path, monkeypatch):
    first = train(text_file, steps=2, vocab_size=None).result
    (copy := tmp_path / "copy.txt").write_bytes(text_file.read_bytes().replace(b"\n", b"\r\n"))
    assert train(copy, steps=2, vocab_size=None, micro_batch=1, log_every=1, hours=1).result == first
    assert train(text_file, steps=2, vocab_size=None, seed=1).result["run"] != first["run"]
    monkeypatch.setitem(SIZES, "tiny", SIZES["tiny"]._replace(vocab_size=280))  # a new release's default
    assert train(text_file, steps=2, vocab_size=None).result == first


def test_a_different_recipe_is_refused_by_name(text_file, tmp_path):
    train(text_file, run="r", steps=2, lr=0.01)
    ran = train(text_file, run="r", steps=2, lr=0.02, n_layers=1)
    assert ran.status == 2
    assert "--lr is 0.01 there and 0.02 here; --n-layers is 2 there and 1 here" in ran.stderr
    (other := tmp_path / "other.txt").write_text(prose(9000, seed=1), encoding="utf-8")
    assert "gives other tokens" in train(other, run="r", steps=2).result["error"]
    assert "can only be raised" in train(text_file, run="r", steps=1).result["error"]


def test_a_name_alone_resumes_and_a_higher_target_extends(text_file, workspace):
    train(text_file, run="r", steps=20)
    shutil.rmtree(workspace.data)
    ran = call("train_diffusion", "--run", "r", "--steps", 40, "--eval-tokens", 64)
    assert (ran.result["step"], "Resuming from step 20" in ran.stderr) == (40, True)
    assert record(workspace.runs / "r")["schedule"]["targets"] == [[0, 20], [20, 40]]
    assert logged_steps(workspace.runs / "r") == [10, 20, 30, 40]


def test_fresh_deletes_nothing(text_file, workspace, tmp_path):
    train(text_file, run="r", steps=2)
    old = weights(workspace.runs / "r")
    assert train(tmp_path / "absent.txt", run="r", fresh=True).status == 2
    assert weights(workspace.runs / "r") == old
    assert train(text_file, run="r", steps=3, seed=1, fresh=True).result["step"] == 3
    (aside,) = workspace.runs.glob("r.old-*")
    assert weights(aside) == old


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "optimizer.safetensors"),
        lambda folder: (folder / "model.safetensors").write_bytes(b""),
        lambda folder: (folder / "manifest.json").write_text('{"format_'),
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: (folder / "state.json").unlink(),
    ],
    ids=["bit", "emptied", "torn manifest", "no manifest", "no state"],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_gives_the_same_end(
    text_file, workspace, damage, precision
):
    flags, run = (
        {"run": "r", "steps": 12, "ckpt_every": 3, "eval_every": 12, "log_every": 2, "precision": precision},
        workspace.runs / "r",
    )
    first, expected = train(text_file, **flags), weights(run)
    scaler = (run / "checkpoints" / "step_000000000012" / "state.json").read_text()
    assert steps_saved(run) == [6, 9, 12]
    damage(run / "checkpoints" / "step_000000000012")
    ran = train(text_file, **flags)
    assert "Going back to the checkpoint before it" in ran.stderr
    assert "Resuming from step 9" in ran.stderr
    assert (weights(run), ran.result["metrics"]) == (expected, first.result["metrics"])
    assert (run / "checkpoints" / "step_000000000012" / "state.json").read_text() == scaler
    assert logged_steps(run) == [2, 4, 6, 8, 10, 12]


def test_with_every_checkpoint_damaged_it_never_starts_from_zero(text_file, workspace):
    train(text_file, run="r", steps=2)
    flip_a_bit(workspace.runs / "r" / "checkpoints" / "step_000000000002" / "model.safetensors")
    for _ in range(2):
        ran = train(text_file, run="r", steps=2)
        assert (ran.status, "--fresh" in ran.result["error"]) == (2, True)


def test_a_later_format_is_refused_and_left_alone(text_file, workspace):
    train(text_file, run="r", steps=2)
    (workspace.runs / "r" / "config.json").write_text(json.dumps(record(workspace.runs / "r") | {"format_version": 99}))
    assert "Upgrade Staticfire" in train(text_file, run="r", steps=2).result["error"]


def test_checkpoints_are_also_saved_by_time(text_file, workspace):
    train(text_file, run="r", steps=5, ckpt_minutes=1e-9, keep_checkpoints=2)
    assert steps_saved(workspace.runs / "r") == [4, 5]


def test_a_non_finite_loss_stops_the_run_and_replaces_no_checkpoint(text_file, workspace, monkeypatch):
    advance = Trainer.advance
    monkeypatch.setattr(Trainer, "advance", lambda self, lr, check: advance(self, lr if self.step < 6 else 1e30, check))
    ran = train(text_file, run="r", steps=30, ckpt_every=1)
    assert (ran.status, ran.result["status"], "not finite" in ran.result["error"]) == (1, "failed", True)
    assert steps_saved(workspace.runs / "r") == [4, 5, 6]
    assert not (workspace.runs / "r" / "model").exists()


@pytest.mark.slow
def test_running_out_of_memory_lowers_the_micro_batch_and_changes_nothing_else(text_file, workspace, monkeypatch):
    train(text_file, run="small", steps=5, micro_batch=1)
    loss = HybridTask.loss

    def loss_within(rows):
        def limited(self, batch):
            if len(batch.inputs_BL) > rows:
                loss(self, batch)[0].requires_grad_().backward()  # leaves half a step's gradients behind
                raise torch.OutOfMemoryError("CUDA out of memory")
            return loss(self, batch)

        monkeypatch.setattr(HybridTask, "loss", limited)

    loss_within(1)
    assert "Going on with a micro-batch of 1" in train(text_file, run="r", steps=5).stderr
    assert weights(workspace.runs / "r") == weights(workspace.runs / "small")
    assert "Out of memory" not in train(text_file, run="r", steps=6).stderr, "a resume keeps what fitted"
    loss_within(0)
    assert "with one row at a time" in train(text_file, run="none", steps=5).result["error"]


@pytest.mark.slow
def test_hours_pause_a_run_and_count_over_attempts(text_file):
    flags = {"run": "r", "steps": "1B", "log_every": 1000}
    first = train(text_file, **flags, hours=0.0005)
    assert (first.status, first.result["status"], first.result["reason"]) == (0, "paused", "hours")
    assert train(text_file, **flags, hours=0.0005).result["step"] == first.result["step"]
    assert (
        train(text_file, **flags, hours=first.result["seconds"] / 3600 + 0.0005).result["step"] > first.result["step"]
    )


@pytest.mark.slow
def test_hours_alone_become_a_stored_target_which_more_hours_extend(text_file, workspace):
    train(text_file, steps=1)  # so that loading libraries does not use up the hours
    first = train(text_file, run="r", hours=0.001).result
    assert record(workspace.runs / "r")["schedule"]["targets"] == [[0, first["steps"]]]
    longer = train(text_file, run="longer", hours=0.001).result
    assert train(text_file, run="r", steps=first["steps"], hours=1).result["step"] == first["steps"]
    train(text_file, run="same", steps=first["steps"])
    assert weights(workspace.runs / "r") == weights(workspace.runs / "same"), "the probe must leave no trace"
    assert train(text_file, run="longer", hours=longer["seconds"] / 3600 + 0.002).result["steps"] > longer["steps"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_absent_device_is_an_error_before_any_work(text_file, workspace):
    ran = train(text_file, device="cuda")
    assert (ran.status, "no CUDA device" in ran.stderr, workspace.home.exists()) == (2, True, False)


def test_a_stage_is_a_config_and_a_function(text_file, workspace):
    config = train_diffusion.Config(data=str(text_file), steps=1, n_layers=1, vocab_size=300, eval_tokens=128)
    assert train_diffusion.STAGE(config, workspace).status == "finished"
