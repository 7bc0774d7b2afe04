"""Two gloo processes under torchrun, against one."""

import json
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from staticfire.costs.prices import Prices
from tests.bases import stage
from tests.running import SMALL_MODEL, arguments, finish, logged_steps, start, train, training, wait_for, weights

slow = pytest.mark.slow
# Five rows and an odd feed-forward width divide evenly over nothing.
RECIPE = {"batch": 5, "d_ff": 47, "mode_embedding": True, "log_every": 1, "eval_every": 7}


def curve(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [value for row in rows for name, value in row.items() if name.endswith(("loss", "norm", "byte"))]


def assert_alike(run, reference):
    assert curve(run) == pytest.approx(curve(reference), rel=1e-3)
    torch.testing.assert_close(load(weights(run)), load(weights(reference)), atol=1e-3, rtol=0)


@slow
@pytest.mark.parametrize(
    "flags",
    [
        {"micro_batch": 2},
        {"micro_batch": 2, "fsdp": True},
        {"fsdp": True, "grad_ckpt": True, "optimizer": "adamw"},
        {"fsdp": True, "compile": True},
        {"compile": True, "grad_ckpt": True},
    ],
    ids=str,
)
def test_two_processes_give_the_loss_curve_of_one(text_file, workspace, flags):
    ran = finish(start(*training(text_file, run="two", steps=20, processes=2, device="cpu", **RECIPE, **flags)))
    assert f"2 processes under {'FSDP2' if 'fsdp' in flags else 'DDP'}" in ran.stderr
    assert ran.stderr.count("step 20/20") == 1
    train(text_file, run="one", steps=20, optimizer=flags.get("optimizer"), device="cpu", **RECIPE)
    assert_alike(workspace.runs / "two", workspace.runs / "one")


@slow
@pytest.mark.parametrize("name", ["train_diffusion", "train_sft"])
def test_fsdp_gathers_in_the_compute_type_and_only_the_leader_builds_the_model(
    text_file, pairs_file, bases, tmp_path, monkeypatch, name
):
    Path(tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if os.environ.get('RANK'):\n"
        "    from staticfire.engine import trainer\n"
        "    shard = trainer.shard\n"
        "    def tell(what, values):\n"
        "        print(f'{what} by {os.environ[\"RANK\"]}: {sorted(set(map(str, values)))}', file=sys.stderr)\n"
        "    def watched(root, blocks, *rest):\n"
        "        matrices = lambda module: [w for n, w in module.named_parameters() if w.ndim == 2]\n"
        "        tell('built', [weight.device for weight in matrices(root)])\n"
        "        shard(root, blocks, *rest)\n"
        "        blocks[0].register_forward_pre_hook(lambda b, _: tell('gathered', [w.dtype for w in matrices(b)]))\n"
        "    trainer.shard = watched\n"
    )
    flags = {"data": text_file} | SMALL_MODEL if name == "train_diffusion" else {"data": pairs_file, "base": bases()}
    flags |= {"steps": 6, "precision": "bf16", "device": "cpu", "eval_tokens": 256, "lr": 0.003}
    alone = stage(name, run="one", **flags).result["metrics"]["ar_val_loss"]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    ran = finish(start(name, *arguments(run="two", processes=2, fsdp=True, **flags)))
    assert ("built by 0: ['cpu']" in ran.stderr, "built by 1: ['meta']" in ran.stderr) == (True, True), ran.stderr
    assert {line.split(": ")[-1] for line in ran.stderr.splitlines() if "gathered" in line} == {"['torch.bfloat16']"}
    assert ran.result["metrics"]["ar_val_loss"] == pytest.approx(alone, rel=0.005)


@slow
def test_signals_save_and_a_checkpoint_resumes_on_any_number_of_processes(text_file, workspace):
    run, flags, step = workspace.runs / "r", RECIPE | {"steps": 100, "lr": 0.002, "device": "cpu"}, 0
    for layout in ({"processes": 2, "fsdp": True}, {"processes": 3}, {}, {"processes": 2, "fsdp": True}):
        process = start(*training(text_file, run="r", **flags, **layout))
        wait_for(lambda: len(logged_steps(run)) > step + 5)  # noqa: B023
        process.send_signal(signal.SIGTERM)
        ran = finish(process)
        assert (ran.status, ran.result["step"]) == (128 + signal.SIGTERM, logged_steps(run)[-1])
        step = ran.result["step"]
    train(text_file, run="r", **flags)
    train(text_file, run="one", **flags)
    assert_alike(run, workspace.runs / "one")


@slow
def test_a_kill_leaves_no_worker_and_a_cap_pauses_a_group(text_file, workspace):
    words = training(
        text_file, run="r", steps="1M", no_compile=True, processes=2, device="cpu", gpu="L4:2", low_memory=True
    )
    began, process = time.monotonic(), start(*words, "--max-usd", 1)
    wait_for(lambda: logged_steps(workspace.runs / "r"))
    to_start = time.monotonic() - began
    process.kill()
    process.communicate(timeout=60)  # the pipes close only once torchrun and every worker have ended

    # The killed attempt, twice as long to start again, and time to save.
    cap = (3 * to_start + 20) * Prices().usd_per_second("L4:2")
    paused = finish(start(*words, "--fsdp", "--max-usd", cap)).result
    assert (paused["reason"], paused["step"] > 0, cap / 2 < paused["usd"] < cap) == ("max_usd", True, True)


@slow
def test_a_group_that_runs_out_of_memory_starts_again_with_fewer_rows(text_file, workspace, tmp_path, monkeypatch):
    Path(tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import torch\n"
        "    from staticfire.models.hybrid.task import HybridTask\n"
        "    loss = HybridTask.loss\n"
        "    def limited(self, batch):\n"
        "        if len(batch.inputs_BL) > 1:\n"
        "            raise torch.OutOfMemoryError('out of memory')\n"
        "        return loss(self, batch)\n"
        "    HybridTask.loss = limited\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    process = start(*training(text_file, run="two", steps=5, processes=2, device="cpu", micro_batch=2, **RECIPE))
    assert "Going on with a micro-batch of 1" in process.communicate(timeout=200)[1]
    train(text_file, run="one", steps=5, device="cpu", **RECIPE)
    assert_alike(workspace.runs / "two", workspace.runs / "one")


@slow
def test_a_non_finite_loss_stops_a_group(text_file):
    ran = finish(start(*training(text_file, steps=20, processes=2, device="cpu", fsdp=True, lr=1e30)))
    assert (ran.status, "not finite" in ran.result["error"], ran.result["step"]) == (1, True, 0)
