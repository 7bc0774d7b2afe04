"""The reward, the simulators, the world model, and the strategist's two phases."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.bases import refusal, stage
from tests.running import arguments, call, finish, logged_steps, start, summary, wait_for
from tests.standins.hub_server import Repo
from tests.systems import write_system
from training.linux_scheduler.neighbours import Neighbours
from training.linux_scheduler.policy import Policy
from training.linux_scheduler.reward import Outcomes, RewardFlags
from training.linux_scheduler.spec import Rule, RuleFlags
from training.linux_scheduler.strategist import GrpoTask
from training.linux_scheduler.transition_folder import TransitionFolder
from training.linux_scheduler.transitions import EXEC, FEATURES, SWITCHES, WAIT, logged
from training.linux_scheduler.world_model import WorldModel, WorldSimulator
from training.models.causal.model import CausalModel
from training.models.saved import SavedModel
from training.runs.folder import folder_name
from training.storage import seal

QUICK = {"warm_rows": 16, "warm_epochs": 1, "batch": 4, "eval_tokens": 400, "log_every": 1, "explore": 0.5}


@pytest.fixture(scope="module")
def data(system):
    return TransitionFolder.find(str(system)).read()


def adapter(workspace, run):
    return load_file(workspace.runs / run / "model" / "adapter_model.safetensors")


def test_the_rule_and_its_fit(data):
    states = np.zeros((5, 10))
    states[:, [WAIT, SWITCHES]] = [[16, 11], [15, 11], [2, 11], [2, 10], [3, 10]]
    assert RuleFlags().rule(data).actions(states).tolist() == [-0.6, -0.3, -0.3, 0.1, 0.05]
    states = np.random.default_rng(0).lognormal(7, size=(2000, 10))
    np.testing.assert_allclose(np.unique(Rule.fitted(states).actions(states), return_counts=True)[1], 500, rtol=0.05)
    assert RuleFlags(fit_rule=True, low_wait=0).rule(data) == Rule(8, 30, 0)


def test_the_reward_by_hand(data):
    reward, before, after = RewardFlags(exec_scale=1, wait_scale=1).reward(data.train), np.zeros(10), np.zeros(10)
    before[[EXEC, WAIT]], after[[EXEC, WAIT]] = [100, 5], [109, 5.5]
    outcomes = Outcomes(np.tile(logged(after), (3, 1, 1)), np.full((3, 1), 0.25))
    terms = reward.terms(np.tile(logged(before), (3, 1)), np.array([-0.4, 3, np.nan]), outcomes)
    expected = {"throughput": np.log(10), "wait": -1, "others": -0.5, "action": -0.2, "range": 1}
    assert {name: values[0] for name, values in terms.items() if values[0]} == pytest.approx(expected)
    assert sum(terms.values())[1:].tolist() == pytest.approx([np.log(10) - 2, -5])


def test_any_number_beats_an_answer_that_does_not_parse_and_worse_stays_worse(data):
    reward, after = RewardFlags().reward(data.train), np.zeros((200, 1, 10))
    after[:, 0, WAIT] = np.geomspace(0.1, 1e7, 200)
    totals = reward.total(np.zeros((200, 10)), np.full(200, 7.0), Outcomes(after, after[..., WAIT]))
    assert (totals.min() > -5, (np.diff(totals) < 0).all()) == (True, True)


def test_the_neighbours_next_state_follows_the_action_and_the_state(data):
    states, simulator = data.test.states_NF, Neighbours(data.train)
    best = np.where(states[:, SWITCHES] > 10, 0.6, -0.6)
    added = [simulator(states, actions).next_NKF[..., WAIT].mean(1) - states[:, WAIT] for actions in (best, -best)]
    assert added[0].mean() < 2 < 8 < added[1].mean()


def test_grpo_begins_with_the_warm_starts_logits_and_logs_each_term(system, scheduler_base, workspace, monkeypatch):
    def logits(scorer):
        with scorer.usual_attention(), torch.no_grad():
            return scorer.model(torch.arange(3, 30)[None]).logits

    seen, loss = [], GrpoTask.loss
    monkeypatch.setattr(GrpoTask, "loss", lambda task, batch: (seen.append(logits(task.scorer)), loss(task, batch))[1])
    metrics = stage("train_strategist", data=system, base=scheduler_base, run="r", steps=3, **QUICK).result["metrics"]
    warm = Policy.warm_start_of(SavedModel.find("r", workspace), "cpu", workspace)
    assert torch.equal(seen[0], logits(warm.scorer))
    assert not torch.allclose(seen[0], seen[-1], atol=1e-4)
    assert not torch.allclose(seen[0], logits(CausalModel.load(scheduler_base).scorer), atol=1e-4)
    assert sum(value for name, value in metrics.items() if name.endswith("_term")) == pytest.approx(metrics["reward"])

    # The first release logged one figure less.
    state = json.loads((path := workspace.runs / "r" / "checkpoints" / folder_name(3) / "state.json").read_text())
    path.write_text(json.dumps(state | {"loss_totals": state["loss_totals"][:-1]}))
    (path.parent / "manifest.json").unlink()
    seal(path.parent)
    assert "Resuming from step 3" in stage("train_strategist", run="r", steps=4, eval_tokens=400).stderr


@pytest.mark.slow
def test_the_micro_batch_does_not_change_grpo_and_equal_rewards_warn(system, scheduler_base, workspace):
    flags = {"data": system, "base": scheduler_base, "steps": 3} | QUICK
    for rows in (4, 3):
        stage("train_strategist", run=f"r{rows}", micro_batch=rows, **flags)
    torch.testing.assert_close(adapter(workspace, "r4"), adapter(workspace, "r3"), atol=2e-5, rtol=0)
    ran = stage("train_strategist", **flags | {"explore": 0, "warm_rows": 0})
    assert ("All rewards of a group are equal" in ran.stderr, ran.result["metrics"]["equal_groups"]) == (True, 1)


@pytest.mark.slow
def test_a_run_killed_in_either_phase_ends_with_the_weights_of_an_unbroken_one(system, scheduler_base, workspace):
    flags = {"data": system, "base": scheduler_base, "steps": 40, "ckpt_every": 3} | QUICK | {"warm_epochs": 20}
    folder = workspace.runs / "killed"
    for phase in (folder / "warm_start", folder):
        process = start("train_strategist", *arguments(run="killed", **flags))
        wait_for(lambda phase=phase: len(logged_steps(phase)) > 7)
        process.kill()
        finish(process)
    assert "Resuming from step" in stage("train_strategist", run="killed", log_every=1).stderr
    stage("train_strategist", run="whole", **flags)
    torch.testing.assert_close(adapter(workspace, "killed"), adapter(workspace, "whole"), atol=0, rtol=0)
    assert logged_steps(folder) == list(range(1, 41))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_grpo_beats_its_warm_start_and_the_best_constant(system, scheduler_base, tmp_path, seed):
    recipe = {"steps": 60, "warm_lr": 0.01, "lr": 0.002, "seed": seed}
    stage("train_strategist", data=system, base=scheduler_base, run="r", **recipe)
    result = stage("evaluate", run="r").result
    assert list(result["policies"]) == ["policy", "warm_start", "rule", "constant", "random"]
    assert all(result["policies"][rival]["policy_lead_interval"][0] > 0 for rival in ("warm_start", "constant"))
    assert (result["metrics"]["valid"], "GRPO beats its best rival" in summary(result)) == (1, True)
    call("report", "r", "--out", tmp_path / "out.html")
    assert "Best constant" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("name", ["train_world_model", "train_strategist", "train_scheduler"])
@pytest.mark.parametrize("dry_run", [None, True])
def test_data_whose_action_never_varies_is_refused(scheduler_base, tmp_path, name, dry_run):
    flags = {"skip_gguf": True} if name == "train_scheduler" else {}
    folder = write_system(tmp_path / "flat", 20, action=0.0)
    assert "the same `action`" in refusal(name, data=folder, base=scheduler_base, dry_run=dry_run, **flags)


@pytest.mark.slow
def test_a_world_model_learns_reports_its_errors_and_simulates(system, data, scheduler_base, workspace):
    result = stage(
        "train_world_model", data=system, base=scheduler_base, run="w", epochs=8, lr=0.01, all_weights=True
    ).result
    metrics = stage("evaluate", run="w").result["metrics"]
    assert metrics["parse_rate"] > 0.9
    assert max(metrics["wt_us_error"], metrics["wt_us_neighbours_error"]) < metrics["wt_us_unchanged_error"]
    assert all(name in summary(result, "train_world_model") for name in (*FEATURES, "Nothing changes"))
    flags = {"data": system, "base": scheduler_base, "steps": 2} | QUICK
    assert stage("train_strategist", world_model="w", run="r", **flags).result["metrics"]["world_unparsed"] < 0.2
    assert "is no world model" in refusal("train_strategist", world_model="r", **flags)


def test_neighbours_stand_in_for_a_world_model_that_does_not_parse(data, scheduler_base, capsys):
    untrained, neighbours = CausalModel.load(scheduler_base), Neighbours(data.train)
    simulator = WorldSimulator(WorldModel(untrained.scorer, untrained.vocabulary), neighbours)
    question = data.val.states_NF[:3], data.val.actions_N[:3]
    np.testing.assert_array_equal(simulator(*question).next_NKF, neighbours(*question).next_NKF)
    assert (simulator.unparsed, "stand in" in capsys.readouterr().err) == (3, True)


@pytest.mark.slow
def test_the_defaults_and_a_base_that_hub_data_names(scheduler_base, hub, workspace, tmp_path):
    folder = write_system(tmp_path / "data", 20, settings={"model": {"name": str(scheduler_base)}})
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.repos["me/data"] = Repo(commits=[files | {"data.py": b"raise SystemExit"}])
    assert finish(start("train_world_model", "--data", "hf:me/data", "--run", "w")).result["steps"] == 4
    assert not [path for _, path in hub.requests if path.endswith(".py")]
    stored = json.loads((workspace.runs / "w" / "model" / "adapter_config.json").read_text())
    assert (stored["r"], stored["lora_alpha"], stored["lora_dropout"], len(stored["target_modules"])) == (
        16,
        32,
        0.05,
        7,
    )
