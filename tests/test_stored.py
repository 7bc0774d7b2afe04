"""What a release stored opens in every later one. Never regenerate tests/stored; add a folder for a new version."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from staticfire.features.linux_scheduler.transitions import TransitionSet
from staticfire.models.hybrid.model import HybridModel
from staticfire.serving.endpoints import endpoints
from tests.bases import stage
from tests.campaigns import campaign
from tests.running import ROOT, call

PAUSED = ROOT / "tests" / "stored_paused" / "46dcf70"
"""Runs that were paused at step 2 of 4, their files and commands, and the weights that the release resumed them to."""
SAMPLES = {
    "46dcf70": PAUSED,
    "56436b6": PAUSED.with_name("56436b6"),
    "read-otherwise": ROOT / "tests/stored_readings/v2",
}
COMMANDS = {sample: json.loads((folder / "commands.json").read_text()) for sample, folder in SAMPLES.items()}


@pytest.mark.parametrize(("sample", "name"), [(sample, name) for sample in SAMPLES for name in COMMANDS[sample]])
def test_repeating_a_command_finds_its_run_and_data_and_ends_with_the_releases_weights(
    sample, name, tmp_path, monkeypatch
):
    """This pins the derived names of runs, and the keys of prepared data."""
    shutil.copytree(SAMPLES[sample], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    command, prepared = COMMANDS[sample][name], set((tmp_path / "home" / "data").iterdir())
    run = tmp_path / "home" / "runs" / command["run"]
    ran = stage(command["stage"], eval_tokens=256, device="cpu", **command["flags"])
    assert (ran.result["run"], "Resuming from step 2" in ran.stderr) == (run.name, True)
    assert set((tmp_path / "home" / "data").iterdir()) == prepared

    paused, found = (load_file(run / "checkpoints" / f"step_{step:012}" / "model.safetensors") for step in (2, 4))
    expected = load_file(tmp_path / "weights" / f"{name}.safetensors")

    def distance(weights):
        return torch.cat([(weights[key] - expected[key]).flatten() for key in expected]).norm()

    assert distance(found) < 0.01 * distance(paused)  # another CPU rounds otherwise


def test_a_released_run_on_one_thread_keeps_the_micro_batch_that_it_had_come_to(tmp_path, monkeypatch):
    shutil.copytree(PAUSED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    command = COMMANDS["46dcf70"]["lm"]
    record = json.loads((file := tmp_path / "home" / "runs" / command["run"] / "config.json").read_text())
    record["execution"]["micro_batch"] = 1  # as after running out of memory
    file.write_text(json.dumps(record))
    ran = stage(command["stage"], eval_tokens=256, device="cpu", **command["flags"])
    assert "with a micro-batch of 1." in ran.stderr


def test_recorded_transitions_of_format_version_2_open():
    transitions = TransitionSet.read(PAUSED / "transitions")
    assert (len(transitions.train.actions_N), transitions.has_ratios, transitions.window_ms) == (4, True, 20)


def test_an_endpoint_of_format_version_1_opens():
    folder = PAUSED / "volume"
    volume = SimpleNamespace(
        names=lambda inside: [path.name for path in (folder / inside).iterdir()],
        read_bytes=lambda path: (folder / path).read_bytes(),
    )
    (endpoint,) = endpoints(volume)
    assert (endpoint.app, endpoint.max_usd, endpoint.gpu) == ("staticfire-serve-kept", 5, "L4")


@pytest.mark.parametrize("version", sorted(path.name for path in (ROOT / "tests" / "stored").iterdir()))
def test_a_stored_run_lists_reports_samples_and_resumes(version, workspace, tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / version, workspace.home)
    (listed,) = call("runs", "--local").result["runs"]
    assert (listed["status"], listed["step"], listed["rehearsed_usd"] > 0) == ("finished", 40, True)
    assert call("report", "--out", tmp_path / "report.html").status == 0
    assert HybridModel.load(workspace.runs / "kept" / "model").sample("ar", 8)

    stored = call("train_diffusion", "--run", "kept").result["metrics"]
    shutil.rmtree(workspace.runs / "kept" / "model")  # so that the checkpoint is evaluated again
    again = call("train_diffusion", "--run", "kept", "--device", "cpu").result["metrics"]
    assert again == pytest.approx(stored, rel=1e-4)
    resumed = call("train_diffusion", "--run", "kept", "--steps", 80)
    assert "Resuming from step 40" in resumed.stderr
    assert resumed.result["metrics"]["ar_bits_per_byte"] < stored["ar_bits_per_byte"]


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    "flags",
    [{"data": "files/notes", "seq_len": 16}, {"data": "files/chats.jsonl", "response_only": True, "seq_len": 32}],
)
def test_a_run_resumes_on_its_old_tokens_where_its_files_are_now_read_otherwise(flags, cached, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests" / "stored_readings" / "v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    flags = flags | {"d_model": 8, "n_layers": 1, "n_heads": 2, "d_ff": 16, "batch": 4, "vocab_size": 270, "steps": 4}

    def forget():
        if not cached:
            shutil.rmtree(tmp_path / "home" / "data")

    forget()
    again = stage("train_diffusion", **flags)
    assert "keeps the tokens that an earlier release gave it" in again.stderr and "finished already" in again.stderr
    assert stage("train_diffusion", dry_run=True, **flags).result["resumes"]["run"] == (run := again.result["run"])
    forget()
    assert "Resuming from step 4" in stage("train_diffusion", run=run, steps=6, eval_tokens=256).stderr
    assert stage("train_diffusion", fresh=True, eval_tokens=256, **flags).result["run"] != run


def test_a_stored_campaign_opens_and_its_checkpoint_resumes(tmp_path):
    file = shutil.copytree(ROOT / "tests" / "stored_campaigns" / "v1", tmp_path / "v1") / "campaign.toml"
    status = campaign("tick", file).result
    assert (status["status"], status["step"], len(status["jobs"])) == ("paused", 1, 1)
    assert campaign("fetch", file).status == 0
    assert "Resuming from step 1" in stage("train_diffusion", run="c").stderr


def test_a_stored_strategist_still_advises():
    state = "cpu=0 prio=120 sprio=120 nprio=120 exec_ns=15 vrt=0 migr=0 cpus=1 csw=30 wt_us=5"
    assert (
        stage("advise", model=ROOT / "tests" / "stored_models" / "v2" / "strategist", state=state).result["action"]
        == -0.3
    )


def test_a_router_of_notes_with_an_encoder_and_an_update_still_routes():
    routes = stage("route", model=ROOT / "tests" / "stored_models" / "notes_v1", query="a turbine", top_k=1).result
    assert routes["routes"] == [{"slug": "turbines", "score": pytest.approx(0.942, abs=1e-3)}]


def test_a_drafter_of_format_version_1_still_drafts():
    flags = {"model": ROOT / "tests" / "stored_models" / "drafter_v1", "prompt": "the rocket", "temperature": 0}
    answer = stage("generate", mode="speculative", draft_tokens=4, **flags).result
    assert (answer["text"], answer["forward_passes"]) == ("the valve stops", 2)


def test_models_of_format_version_2_still_answer():
    folder = ROOT / "tests" / "stored_models" / "v2"
    answer = stage("generate", model=folder / "hybrid", prompt="the rocket", mode="speculative", temperature=0)
    assert answer.result["text"] == "the valve stops"
    routes = stage("route", model=folder / "router", query="the engine under", top_k=1).result["routes"]
    assert routes == [{"slug": "valve", "score": pytest.approx(0.831, abs=1e-3)}]


def test_a_stored_pipeline_its_promoted_name_and_its_stacked_adapter_open(tmp_path):
    shutil.copytree(ROOT / "tests" / "stored_pipelines" / "v1", tmp_path, dirs_exist_ok=True)
    listed = {run["run"]: run for run in call("runs", "--local").result["runs"]}
    assert (listed["kept"]["status"], listed["kept"]["step"]) == ("finished", 4)
    assert call("report", "kept", "--out", tmp_path / "report.html").status == 0
    again = stage("pipeline", file=tmp_path / "pipeline.toml")
    assert ("Training on" in again.stderr, again.result["promoted"]) == (False, True)
    model = tmp_path / "home" / "runs" / again.result["promotion"]["run"] / "model"
    assert json.loads((model / "staticfire.json").read_text())["format_version"] == 3
    scored = stage("evaluate", run="prod", data=tmp_path / "chats.jsonl").result["metrics"]["ar_bits_per_byte"]
    assert scored == pytest.approx(again.result["promotion"]["score"]["value"], rel=1e-4)
