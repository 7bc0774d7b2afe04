"""A user's own model and loss on the loop."""

import json
import shutil
import signal

import pytest
import torch

import staticfire
from staticfire.engine.stopping import Stop
from staticfire.train.supervisor import AttemptSupervisor
from tests.bases import stage
from tests.campaigns import campaign, toml
from tests.running import ROOT, arguments, call, finish, logged_steps, start, wait_for, weights
from tests.tasks import write_task

slow = pytest.mark.slow


@pytest.fixture
def task(tmp_path):
    return write_task(tmp_path / "my task")


def custom(**flags):
    return call("train_custom", *arguments(**flags))


def test_it_learns_loads_lists_and_reports_with_its_own_metric(task, tmp_path):
    result = stage("train_custom", task=task, width=12, steps=80, run="r").result
    assert (result["tokens"], result["unit"], result["metrics"]["mean_error"] < 0.5) == (80 * 16, "example", True)
    assert "mean_error" in call("runs", "--local").result["runs"][0]["metrics"]
    call("report", "--out", tmp_path / "r.html")
    assert "Held-out mean_error (metres)" in (tmp_path / "r.html").read_text()

    shutil.rmtree(task.parent)
    model = staticfire.load("r", "cpu")
    assert (model[0].out_features, model[1].num_batches_tracked.item()) == (12, result["model_step"])
    assert model(torch.tensor([[0.5, 0.5, 0, 0]])).item() == pytest.approx(1, abs=0.4)
    assert "Resuming from step 80" in stage("train_custom", run="r", steps=90).stderr
    assert "staticfire.load" in call("generate", "--run", "r").result["error"]


def test_a_stop_between_micro_batches_resumes_to_the_same_bits(task, workspace, monkeypatch):
    stage("train_custom", task=task, steps=12, micro_batch=4, run="whole")
    calls, check = [], AttemptSupervisor.check

    def stop_once(supervisor, step):
        calls.append(step)
        if calls.count(5) == 3 and step == 5:
            raise Stop("paused", "hours", "")
        check(supervisor, step)

    monkeypatch.setattr(AttemptSupervisor, "check", stop_once)
    assert custom(task=task, steps=12, micro_batch=4, run="parts").result["step"] == 5
    stage("train_custom", run="parts")
    assert weights(workspace.runs / "parts") == weights(workspace.runs / "whole")


def test_micro_batches_and_recomputing_leave_the_recipe_alone(task):
    flags = {"task": task, "steps": 10, "no_norm": True}
    whole = stage("train_custom", run="a", **flags).result["metrics"]
    assert stage("train_custom", run="b", micro_batch=5, grad_ckpt=True, **flags).result["metrics"] == pytest.approx(
        whole, rel=1e-4
    )


def test_the_name_follows_the_flags_the_code_and_the_data(task, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "count.txt").write_text("32")

    def name(**flags):
        return stage("train_custom", task=task, data=data, epochs=1, **flags).result["run"]

    (tmp_path / "flags.toml").write_text("width = 9")
    names = [name(width="09"), name()]
    assert name(config=tmp_path / "flags.toml") == names[0]
    (data / "count.txt").write_text("48")
    names.append(name())
    (task.parent / "network.py").write_text((task.parent / "network.py").read_text().replace("Tanh", "ReLU"))
    names.append(name())
    assert len(set(names)) == 4
    assert isinstance(staticfire.load(names[-1], "cpu")[2], torch.nn.ReLU)
    assert "other tokens or code" in custom(task=task, run=names[0]).result["error"]
    assert "--width is 9 there and 10 here" in custom(task=task, run=names[0], width=10).result["error"]


def test_the_dry_run_measures_prices_and_leaves_nothing(task, workspace):
    result = stage("train_custom", task=task, width=100, no_norm=True, epochs=2, dry_run=True).result
    assert (result["parameters"], result["steps"]) == (4 * 100 + 100 + 100 + 100 + 1, 25)
    assert result["flops_per_token"] == 2 * (2 * 400 + 3 * 100)  # the input needs no gradient
    assert all("--width 100" in plan["command"] and "--no-norm" in plan["command"] for plan in result["plans"])
    assert not workspace.home.exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import random", "import random(", "is not valid Python"),
        ("import random", "import no_such_thing", 'File "sums.py", line 2'),
        ("(staticfire.Task)", "", "must define one subclass of staticfire.Task, and has none"),
        ("def loss", "def lose", "does not define loss()"),
        (".square().mean()", ".square()", "returned a tensor of shape (2, 1)"),
        ('batch["y"]).square', 'batch["z"]).square', "KeyError: 'z'"),
        ("norm: bool", "lr: float = 1\n    norm: bool", "declares --lr, which is Staticfire's own flag"),
        ('"lr": 0.02', '"rate": 0.02', "a default for rate"),
        ('{"mean_error":', '{"error":', "declares mean_error, and evaluate() does not return it"),
        ("randn(50, 4)", "randn(0, 4)", "no held-out rows"),
        ("return network(self.width, self.norm)", "return None", "must return a torch.nn.Module"),
    ],
)
def test_a_mistake_in_the_file_is_named_by_the_dry_run(tmp_path, old, new, cause):
    ran = custom(task=write_task(tmp_path / "task", old, new), dry_run=True)
    assert (ran.status > 0, cause in ran.result["error"]) == (True, True), ran.result


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"widht": 3}, "Did you mean --width?"),
        ({"width": "wide"}, "--width 'wide'"),
        ({"task": None}, "--task is needed"),
    ],
)
def test_a_mistake_in_the_flags(task, flags, cause):
    ran = custom(**{"task": task} | flags)
    assert (ran.status, cause in ran.result["error"]) == (2, True), ran.result


@slow
@pytest.mark.parametrize("fsdp", [None, True])
def test_two_processes_learn_what_one_does(task, fsdp):
    flags = {"task": task, "steps": 10, "no_norm": True, "batch": 5}
    one = stage("train_custom", run="one", **flags).result["metrics"]
    two = stage("train_custom", run="two", processes=2, micro_batch=2, fsdp=fsdp, **flags).result["metrics"]
    assert two == pytest.approx(one, rel=1e-3)


@slow
def test_a_campaign_trains_it(task, tmp_path):
    keys = {"name": "c", "stage": "train_custom", "tokens": 320, "store": "store", "platforms": [{"kind": "local"}]}
    keys["flags"] = {"task": "my task/sums.py", "width": 5}
    (file := tmp_path / "campaign.toml").write_text("".join(f"{key} = {toml(value)}\n" for key, value in keys.items()))
    assert campaign("plan", file).result["tokens"] == 320
    assert campaign("run", file).result["status"] == "finished"
    assert campaign("fetch", file).status == 0
    assert staticfire.load("c", "cpu")[0].out_features == 5


@slow
@pytest.mark.parametrize("example", ["digits", "byte_lstm"])
def test_an_example_survives_a_kill_and_stops_under_a_cap(example, text_file, workspace):
    flags = {"task": ROOT / "examples" / f"{example}.py", "data": text_file, "steps": 300, "ckpt_every": 20}
    process = start("train_custom", *arguments(run="killed", **flags))
    wait_for(lambda: max(logged_steps(workspace.runs / "killed"), default=0) > 50)
    process.send_signal(signal.SIGKILL)
    finish(process)
    assert "Resuming from step" in stage("train_custom", run="killed").stderr
    metrics = stage("train_custom", run="whole", **flags).result["metrics"]
    assert weights(workspace.runs / "killed") == weights(workspace.runs / "whole")
    assert metrics["accuracy"] > 0.95 if example == "digits" else metrics["bits_per_byte"] < 2

    capped = custom(**flags | {"steps": "1B", "gpu": "L4", "max_usd": 0.003, "run": "capped"}).result
    assert (capped["status"], capped["reason"], capped["step"] > 0) == ("paused", "max_usd", True)
    assert capped["usd"] <= 0.003
    assert json.loads((workspace.runs / "capped" / "result.json").read_text())["step"] == capped["step"]
