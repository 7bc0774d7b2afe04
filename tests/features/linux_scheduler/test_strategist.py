"""The reward, the simulators, the world model, and the strategist's two phases."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.ensemble import HistGradientBoostingRegressor

from staticfire.config.storage import DamagedError, seal
from staticfire.features.linux_scheduler.advice import Policy
from staticfire.features.linux_scheduler.reward import Outcomes, RewardFlags
from staticfire.features.linux_scheduler.simulators import Neighbours
from staticfire.features.linux_scheduler.spec import MethodFlags, Rule, RuleFlags, StrategistSpec
from staticfire.features.linux_scheduler.strategist import GrpoTask, WarmStartTask
from staticfire.features.linux_scheduler.teaching import choose
from staticfire.features.linux_scheduler.transition_folder import TransitionFolder
from staticfire.features.linux_scheduler.transitions import EXEC, FEATURES, SWITCHES, WAIT, RatioTransitions, logged
from staticfire.features.linux_scheduler.trees import Trees
from staticfire.features.linux_scheduler.world_model import WorldModel, WorldSimulator
from staticfire.migrations.runs import FIRST_METHOD
from staticfire.models.causal.model import CausalModel
from staticfire.models.saved import SavedModel
from staticfire.runs.folder import folder_name
from tests.bases import refusal, stage
from tests.features.linux_scheduler.test_transitions import read, with_ratios
from tests.running import arguments, call, finish, logged_steps, start, summary, wait_for
from tests.standins.hub_server import Repo
from tests.systems import write_system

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


def test_the_ratio_reward_by_hand(data):
    before, after = np.zeros((2, 2, 10))
    before[:, WAIT], after[:, WAIT] = [700, 3900], [300, 7900]
    taken = RatioTransitions(before, np.array([-0.4, 0]), after, np.zeros(2), np.array([[0.25, 0.5], [0, 0]]))
    terms = RewardFlags().reward(data.train, "ratios").terms(before, taken.actions_N, Outcomes.of(taken))
    expected = {"throughput": 0.25, "wait": 2 * np.log(2), "others": -1, "action": -0.2, "range": 1}
    assert {name: values[0] for name, values in terms.items() if values[0]} == pytest.approx(expected)
    assert terms["wait"][1] == pytest.approx(-terms["wait"][0])


def test_stored_trees_predict_what_scikit_learn_does(data, tmp_path, monkeypatch):
    models, fit = [], HistGradientBoostingRegressor.fit
    monkeypatch.setattr(HistGradientBoostingRegressor, "fit", lambda *given: models.append(fit(*given)) or models[-1])
    Trees.fitted(data.train.states_NF, data.train.actions_N, data.train.next_NF[:, [WAIT, EXEC, 0]]).write(tmp_path)
    rows = data.train + data.test
    expected = [model.predict(np.column_stack([rows.states_NF, rows.actions_N])) for model in models]
    np.testing.assert_allclose(Trees.read(tmp_path)(rows.states_NF, rows.actions_N).T, expected, atol=1e-9)
    (tmp_path / "trees.safetensors").write_bytes(b"cut short")
    with pytest.raises(DamagedError, match="is damaged"):
        Trees.read(tmp_path)


def test_the_validation_split_chooses_the_teacher_the_simulator_and_the_features(tmp_path, capsys):
    def chosen(data, **flags):
        reward = RewardFlags().reward(data.train, "ratios")
        return choose(StrategistSpec(Rule(), reward, list(FEATURES), 16), MethodFlags(**flags), data)

    spec = (teaching := chosen(data := read(with_ratios(tmp_path)))).spec
    assert (list(spec.deciles), spec.max_new_tokens, spec.window_ms) == (["csw"], 1, 20)
    assert spec.teacher_rewards[spec.teacher] == max(spec.teacher_rewards.values()) > spec.teacher_rewards["constant"]
    assert (spec.simulator, spec.simulator_errors[spec.judge]) == (spec.teacher, min(spec.simulator_errors.values()))
    best = np.where(data.test.states_NF[:, SWITCHES] > 10, 0.6, -0.6)
    assert np.abs(teaching.teacher(data.test.states_NF) - best).mean() < 0.15
    spec = chosen(data, teacher="rule", simulator="neighbours", prompt="numbers").spec
    assert (spec.teacher, spec.simulator, spec.deciles) == ("rule", "neighbours", None)
    assert "warning" not in capsys.readouterr().err
    for split in (data.train, data.val):
        split.next_NF[:], split.log_ratios_N2[:] = split.states_NF, 0
    chosen(data)
    assert "No teacher beats the best constant" in capsys.readouterr().err


def test_flags_that_need_other_data_are_refused(system, scheduler_base):
    flags = {"data": system, "base": scheduler_base, "objective": "ratios"}
    assert "needs rows with run_log_ratio" in refusal("train_strategist", **flags)
    assert "has no scales" in refusal("train_strategist", wait_scale=1, **flags)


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

    seen, loss, batches, warm_loss = [], GrpoTask.loss, [], WarmStartTask.loss
    monkeypatch.setattr(WarmStartTask, "loss", lambda task, batch: batches.append(batch) or warm_loss(task, batch))
    monkeypatch.setattr(GrpoTask, "loss", lambda task, batch: (seen.append(logits(task.scorer)), loss(task, batch))[1])
    metrics = stage("train_strategist", data=system, base=scheduler_base, run="r", steps=3, **QUICK).result["metrics"]
    warm = Policy.warm_start_of(SavedModel.find("r", workspace), "cpu", workspace)
    assert torch.equal(seen[0], logits(warm.scorer))
    assert not torch.allclose(seen[0], seen[-1], atol=1e-4)
    assert not torch.allclose(seen[0], logits(CausalModel.load(scheduler_base).scorer), atol=1e-4)
    assert sum(value for name, value in metrics.items() if name.endswith("_term")) == pytest.approx(metrics["reward"])
    assert len(batches[0].targets_S) == 4
    assert batches[0].positions <= batches[0].positions_BT.max() + 2, "rows share all but their digit, which is 0 or 1"


@pytest.mark.slow
def test_a_run_of_the_first_release_resumes_with_its_own_method(system, scheduler_base, workspace):
    flags = {"data": system, "base": scheduler_base, "steps": 4, "limit": 40, "max_new_tokens": 6} | QUICK
    stage("train_strategist", run="whole", **flags, **FIRST_METHOD)
    stage("train_strategist", run="r", pause_at=0.5, **flags, **FIRST_METHOD)  # of GRPO, and not of its warm start
    record = json.loads((path := workspace.runs / "r" / "config.json").read_text())
    record["config"] = {name: value for name, value in record["config"].items() if name not in FIRST_METHOD}
    path.write_text(json.dumps(record))
    # That release logged one figure less.
    state = json.loads((path := workspace.runs / "r" / "checkpoints" / folder_name(2) / "state.json").read_text())
    path.write_text(json.dumps(state | {"loss_totals": state["loss_totals"][:-1]}))
    (path.parent / "manifest.json").unlink()
    seal(path.parent)
    shutil.rmtree(workspace.data / record["data_name"])
    assert "Resuming from step 2" in stage("train_strategist", run="r", **flags).stderr
    torch.testing.assert_close(adapter(workspace, "r"), adapter(workspace, "whole"), atol=0, rtol=0)
    assert "--prompt is numbers there" in refusal("train_strategist", run="r", prompt="deciles")
    assert "has no trees" in refusal("advise", run="r", policy="trees", states=system / "test.jsonl")
    assert "trees" in stage("evaluate", run="r", eval_rows=5).result["policies"]


@pytest.mark.slow
def test_the_micro_batch_does_not_change_grpo_and_equal_rewards_warn(system, scheduler_base, workspace):
    flags = {"data": system, "base": scheduler_base, "steps": 3} | QUICK
    for rows in (4, 3):
        stage("train_strategist", run=f"r{rows}", micro_batch=rows, **flags)
    torch.testing.assert_close(adapter(workspace, "r4"), adapter(workspace, "r3"), atol=5e-5, rtol=0)
    ran = stage("train_strategist", **flags | {"explore": 0, "warm_rows": 0, "temperature": 0.01})
    assert ("All rewards of a group are equal" in ran.stderr, ran.result["metrics"]["equal_groups"]) == (True, 1)


@pytest.mark.slow
def test_a_run_killed_in_either_phase_ends_with_the_weights_of_an_unbroken_one(system, scheduler_base, workspace):
    flags = {"data": system, "base": scheduler_base, "steps": 40, "ckpt_every": 3} | QUICK | {"warm_epochs": 10}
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
@pytest.mark.parametrize(("seed", "simulator", "ratios"), [(0, "trees", True), (1, "neighbours", False)])
def test_grpo_beats_a_poor_teacher_and_the_best_constant(system, scheduler_base, tmp_path, seed, simulator, ratios):
    recipe = {"steps": 60, "warm_epochs": 1, "warm_lr": 0.01, "lr": 0.002, "seed": seed, "simulator": simulator}
    recipe |= {"generations": 16, "all_weights": True}  # the small base's head is random
    data = with_ratios(tmp_path / "data") if ratios else system
    stage("train_strategist", high_wait=1e4, data=data, base=scheduler_base, run="r", **recipe)
    result = stage("evaluate", run="r").result
    assert list(result["policies"]) == ["policy", "warm_start", "trees", "rule", "constant", "random"]
    assert all(result["policies"][rival]["policy_lead_interval"][0] > 0 for rival in ("warm_start", "constant"))
    assert (result["metrics"]["valid"], result["policies"]["trees"]["over_constant_interval"][0] > 0) == (1, True)
    beaten = result["policies"]["trees"]["policy_lead_interval"][0] > 0
    assert ("beats the best constant" in summary(result), "--policy trees" in summary(result)) == (True, not beaten)
    call("report", "r", "--out", tmp_path / "out.html")
    assert "Best constant" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("name", ["train_world_model", "train_strategist", "train_scheduler"])
@pytest.mark.parametrize("dry_run", [None, True])
def test_data_whose_action_never_varies_is_refused(scheduler_base, tmp_path, name, dry_run):
    flags = {"skip_gguf": True} if name == "train_scheduler" else {}
    folder = write_system(tmp_path / "flat", 20, action=0.0)
    assert "the same `action`" in refusal(name, data=folder, base=scheduler_base, dry_run=dry_run, **flags)


@pytest.mark.slow
def test_a_world_model_learns_reports_its_errors_and_simulates(system, scheduler_base, tmp_path):
    result = stage(
        "train_world_model", data=system, base=scheduler_base, run="w", epochs=8, lr=0.01, all_weights=True
    ).result
    metrics = stage("evaluate", run="w").result["metrics"]
    assert metrics["parse_rate"] > 0.9
    assert max(metrics["wt_us_error"], metrics["wt_us_neighbours_error"]) < metrics["wt_us_unchanged_error"]
    assert all(name in summary(result, "train_world_model") for name in (*FEATURES, "Nothing changes"))
    flags = {"data": system, "base": scheduler_base, "steps": 2} | QUICK
    assert stage("train_strategist", world_model="w", run="r", **flags).result["metrics"]["world_unparsed"] < 0.2
    assert metrics["wt_us_trees_error"] < metrics["wt_us_unchanged_error"]
    ratios = flags | {"data": with_ratios(tmp_path / "ratios", 40), "steps": 1}
    assert stage("train_strategist", world_model="w", **ratios).result["metrics"]["throughput_term"] <= 0.5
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
