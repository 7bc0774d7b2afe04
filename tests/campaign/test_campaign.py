"""Campaigns on this machine: the file, the plan, the stores, and real jobs."""

import json
import os
import shutil
import signal

import pytest

from staticfire.campaign.platforms import session
from staticfire.campaign.platforms.local import LocalPlatform
from staticfire.campaign.spec import Campaign
from staticfire.campaign.stores.store import FolderStore
from staticfire.config.storage import verify
from staticfire.runs.files import FolderFiles
from tests.bases import stage
from tests.campaigns import TOKENS_PER_STEP, Hook, campaign, write_campaign
from tests.running import QUICK, ROOT, SMALL_MODEL, finish, flip_a_bit, prose, start, train, wait_for, weights


@pytest.fixture
def hook():
    with Hook() as server:
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_job_outlives_its_test(workspace):
    yield
    for job in workspace.home.glob("campaigns/*/owner"):
        if os.path.exists(f"/proc/{job.read_text() or 'none'}"):  # noqa: PTH110
            os.kill(int(job.read_text()), signal.SIGKILL)


def job_with_a_checkpoint(workspace):
    folder = wait_for(
        lambda: next(workspace.home.glob("campaigns/*/runs/*/checkpoints/*/manifest.json"), None)
    ).parents[4]
    return int((folder / "owner").read_text())


def until(file, status):
    return wait_for(lambda: (ran := campaign("tick", file)).result["status"] == status and ran)


def test_the_example_is_sound():
    spec = Campaign.load(ROOT / "campaign.example.toml").spec
    assert (spec.tokens, [each.name for each in spec.platforms]) == (50 * 10**9, ["kaggle", "kaggle-tpu", "modal-H100"])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"weekly": 3}, "no key 'weekly'. Did you mean weekly_usd?"),
        ({"platforms": [{"kind": "local", "hours": 3}]}, "platforms.1: there is no key 'hours'"),
        ({"flags": {"sise": "tiny"}}, "no setting 'sise'. Did you mean size?"),
        ({"flags": {"steps": 3}}, "has steps, which the campaign sets itself"),
        ({"schedule": "61 * * * *"}, "five fields"),
        ({"schedule": "0 0 30 2 *"}, "comes true"),
        ({"schedule": "* * * * * *"}, "five fields"),
        ({"stage": "generate"}, "cannot serve here"),
        ({"tokens": None}, "a campaign needs tokens"),
        ({"platforms": [{"kind": "modal", "gpu": "L4"}]}, "needs a max_usd"),
        ({"platforms": [{"kind": "kaggle", "session_hours": 13}]}, "12 hours at most"),
        ({"platforms": [{"kind": "local"}] * 2}, "listed twice"),
        ({"platforms": [{"kind": "local", "device": "cuda:7"}]}, "CUDA device(s)"),
        ({"store": "campaign.toml/below"}, "cannot be written"),
        ({"parent_tokens": "1B"}, "Raise tokens"),
        ({"recurring": [{"name": "a", "stage": "train_sft", "flags": {"data": "hf:a/b"}}]}, "needs a max_usd"),
    ],
)
def test_a_plan_refuses_what_cannot_work(tmp_path, text_file, keys, cause):
    ran = campaign("plan", write_campaign(tmp_path, text_file, **keys))
    assert (ran.status, cause in ran.result["error"]) == (2, True), ran.result


def test_a_plan_counts_the_parents_tokens_and_waits_for_new_weeks(tmp_path, text_file, workspace):
    parent = train(text_file, run="parent", steps=2).result["tokens"]
    platforms = [{"kind": "local", "tokens_per_second": 100, "hours_per_week": 10}]
    file = write_campaign(tmp_path, text_file, tokens="9M", platforms=platforms)
    file.write_text(
        file.read_text().split("flags =")[0] + f'flags = {{ data = "{text_file}", base = "parent", batch = 4 }}'
    )
    result = campaign("plan", file).result
    (local,) = result["platforms"]
    assert local["tokens"] == pytest.approx(9e6 - parent, abs=TOKENS_PER_STEP / 2)
    assert (local["hours"], local["jobs"] >= 5, result["usd"]) == (pytest.approx(25, abs=0.2), True, 0)
    assert not (tmp_path / "store").exists()


def test_bad_data_stops_the_campaign_until_it_is_resumed(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalPlatform, "start", lambda self, order: None)
    (data := tmp_path / "notes.txt").write_text("a")
    ran = campaign("tick", file := write_campaign(tmp_path, data))
    assert (ran.status, "too short" in ran.result["message"]) == (2, True)
    data.write_text(prose(8000))
    assert [campaign(action, file).result["status"] for action in ("tick", "resume", "tick")] == [
        "failed",
        "new",
        "running",
    ]


def test_a_job_pauses_itself_in_time(tmp_path, text_file, monkeypatch, workspace):
    monkeypatch.setattr(LocalPlatform, "start", lambda self, order: None)
    campaign("tick", write_campaign(tmp_path, text_file))
    (path,) = workspace.home.glob("campaigns/*/order.json")
    order = json.loads(path.read_text())
    assert order["deadline"] - 700 < order["pause_at"] < order["deadline"] - 600
    path.write_text(json.dumps(order | {"pause_at": 1}))
    session.main(path.parent)
    result = json.loads(path.with_name("outcome.json").read_text())["result"]
    assert (result["status"], result["step"]) == ("paused", 1)


@pytest.mark.slow
def test_faults_cost_nothing_and_it_ends_as_an_unbroken_run(tmp_path, text_file, workspace, monkeypatch, hook):
    file = write_campaign(
        tmp_path, text_file, 600, {"ckpt_every": 20}, hung_minutes=0.2, keep_checkpoints=2, webhook=hook.url
    )
    store, send = FolderStore(tmp_path / "store" / "c"), FolderFiles.send

    def killed(self, order, start=LocalPlatform.start):
        start(self, order)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:  # the supervisor dies just after launching, and the job then hangs
        patch.setattr(LocalPlatform, "start", killed)
        assert campaign("tick", file).status == 130
    os.kill(job_with_a_checkpoint(workspace), signal.SIGSTOP)
    assert len(campaign("tick", file).result["jobs"]) == 1
    waiting = until(file, "waiting").result
    assert (waiting["jobs"][0]["note"], waiting["step"] > 0) == ("It hung.", True)

    def damaging(self, source, folder):
        send(self, source, folder)
        flip_a_bit(next((self.root / folder).glob("checkpoints/*/model.safetensors")))

    wait_for(lambda: campaign("tick", file).result["jobs"][0]["settled"])
    campaign("resume", file)
    campaign("tick", file)
    wait_for(lambda: len(list(workspace.home.glob("campaigns/*/runs/*/checkpoints/*/manifest.json"))) > 1)
    assert campaign("pause", file).result["status"] == "paused"
    with monkeypatch.context() as patch:
        patch.setattr(FolderFiles, "send", damaging)
        wait_for(lambda: "arrived damaged" in campaign("tick", file).stderr)
    assert store.read().step == waiting["step"]
    assert campaign("run", file).result["step"] > waiting["step"]

    flip_a_bit(next((store.root / "checkpoints" / store.read().checkpoints[-1].name).rglob("model.safetensors")))
    campaign("resume", file)
    result = campaign("run", file).result
    assert (result["status"], result["jobs"][-1]["from_step"]) == ("finished", waiting["step"])
    assert store.names("checkpoints") == [saved.name for saved in store.read().checkpoints]
    assert not list(workspace.home.glob("campaigns/*/runs"))
    assert all(campaign("tick", file).result["status"] == "finished" for _ in range(2))
    assert [event["event"] for event in hook.events] == ["finished"] * 2, "once refused, and once received"
    train(text_file, run="whole", tokens=600 * TOKENS_PER_STEP)
    assert weights(workspace.runs / "c") == weights(workspace.runs / "whole")
    assert stage("generate", run="c", prompt="the").result["text"]

    (store.root / "campaign.json").unlink()
    assert "not started from zero" in campaign("tick", file).result["error"]


@pytest.mark.slow
def test_a_recipe_that_diverges_stops_the_campaign_and_may_not_be_changed(tmp_path, text_file, hook):
    ran = campaign("run", write_campaign(tmp_path, text_file, flags={"lr": 1e30, "log_every": 1}, webhook=hook.url))
    assert (ran.status, "not finite" in ran.result["message"], len(ran.result["jobs"])) == (1, True, 1)
    assert (hook.events[0]["event"], "secret" in ran.stderr) == ("failed", False)
    assert "another stage or recipe" in campaign("tick", write_campaign(tmp_path, text_file)).result["error"]


@pytest.mark.slow
def test_overlapping_supervisors_on_a_hub_store_launch_one_job(tmp_path, text_file, hub, workspace):
    def supervisor(action, home=None):
        return start("campaign", action, "--file", file, "--poll-seconds", 0.2, home=home)

    file, homes = write_campaign(tmp_path, text_file, store="hf:me/store"), [tmp_path / "a", tmp_path / "b"]
    assert [finish(process).status for process in [supervisor("tick", home) for home in homes]] == [0, 0]
    (owner,) = [home for home in homes if list(home.glob("campaigns/*/order.json"))]
    result = finish(supervisor("run", owner)).result
    assert (result["status"], len(result["jobs"]), hub.repos["me/store"].private) == ("finished", 1, True)
    shutil.rmtree(owner)
    assert verify(workspace.runs / finish(supervisor("fetch")).result["run"] / "model")


@pytest.mark.slow
def test_a_recurring_job_runs_again_only_when_its_data_changes(tmp_path, workspace):
    (data := tmp_path / "notes.txt").write_text(prose(8000))
    flags = {"data": "notes.txt", "run": "r", "steps": 2} | SMALL_MODEL | QUICK
    jobs = [
        {"name": n, "stage": "train_diffusion", "on": on, "flags": flags | {"max_usd": 1}}
        for n, on in [("a", "local"), ("b", "modal")]
    ]
    file = write_campaign(tmp_path, data, recurring=jobs, **dict.fromkeys(["stage", "tokens", "store", "platforms"]))
    assert campaign("tick", file).result["recurring"] == {"a": "finished"}
    first = weights(workspace.runs / "r")
    data.touch()
    assert "unchanged" in campaign("tick", file).result["recurring"]["a"]
    data.write_text("zq xj " * 1500)  # which is easier, and so has the better held-out figure of its own
    assert "Run r stays" in campaign("tick", file).result["recurring"]["a"]
    assert weights(workspace.runs / "r") == first
    jobs[0]["flags"]["steps"] = 20
    write_campaign(tmp_path, data, recurring=jobs, **dict.fromkeys(["stage", "tokens", "store", "platforms"]))
    data.write_text(prose(8000, seed=1))
    assert "The new model is in" in campaign("tick", file).result["recurring"]["a"]
    assert (weights(workspace.runs / "r") != first, len(list(workspace.runs.glob("r.old-*")))) == (True, 1)


@pytest.mark.parametrize(("store", "cause"), [("modal:v", "Modal needs a login"), ("hf:me/store", "needs a Hub token")])
def test_a_store_without_its_login_is_refused_by_run_and_named_by_plan(tmp_path, text_file, store, cause):
    file = write_campaign(tmp_path, text_file, store=store)
    assert cause in campaign("run", file).result["error"]
    assert cause in campaign("plan", file).result["unchecked"][0]


@pytest.mark.slow
def test_the_example_is_priced_without_any_token():
    result = campaign("plan", ROOT / "campaign.example.toml").result
    assert (result["obstacle"], 0 < result["usd"] <= 300) == (None, True)
    assert [line.split(".")[0].split(",")[0] for line in result["unchecked"]] == [
        *("The store", "kaggle", "kaggle-tpu", "modal-H100", "The data")
    ]


@pytest.mark.slow
def test_a_raised_target_ends_with_the_weights_of_a_raised_run(tmp_path, text_file, workspace):
    assert campaign("run", write_campaign(tmp_path, text_file, steps=10)).result["status"] == "finished"
    assert "can only be raised" in campaign("tick", write_campaign(tmp_path, text_file, steps=5)).result["error"]
    other = write_campaign(tmp_path, text_file, steps=20, flags={"seed": 3})
    assert "another stage or recipe" in campaign("tick", other).result["error"]
    file = write_campaign(tmp_path, text_file, steps=20)
    assert campaign("plan", file).result["tokens"] == 20 * TOKENS_PER_STEP
    assert campaign("run", file).result["step"] == 20
    for steps in (10, 20):
        train(text_file, run="plain", tokens=steps * TOKENS_PER_STEP)
    assert weights(workspace.runs / "c") == weights(workspace.runs / "plain")


@pytest.mark.slow
def test_a_truncated_state_gets_advice_that_works(tmp_path, text_file, monkeypatch):
    campaign("run", file := write_campaign(tmp_path, text_file, steps=4))
    store = tmp_path / "store" / "c"
    (store / "campaign.json").write_text((store / "campaign.json").read_text()[:300])
    assert "copy the newest folder of checkpoints/" in campaign("status", file).result["error"]
    monkeypatch.setenv("STATICFIRE_HOME", str(home := tmp_path / "new"))
    shutil.copytree(max((store / "checkpoints").iterdir()), home / "runs" / "saved")
    shutil.copytree(store / "inputs", home / "data")
    assert stage("train_diffusion", run="saved", steps=6, **QUICK).result["step"] == 6
