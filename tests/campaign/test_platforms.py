"""Campaigns on Kaggle and on Modal, through their real clients and the stand-ins."""

import functools
import json
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from staticfire.campaign.state import State
from staticfire.costs.ledger import Ledger
from tests.campaigns import TOKENS_PER_STEP, kaggle, write_campaign
from tests.cloud.test_modal import billed, cloud
from tests.running import QUICK, ROOT, SMALL_MODEL, finish, logged_steps, prose, start, train, wait_for, weights
from tests.standins.kaggle_server import KEY

__all__ = ["cloud", "kaggle"]
pytestmark = pytest.mark.slow


def deploy(cloud, file):
    named = {"STATICFIRE_CAMPAIGN": str(file)} if file else None
    client = cloud.start("deploy", ROOT / "modal_app.py", cwd=cloud.folder, env=named)  # away from any campaign.toml
    out, err = client.communicate(timeout=300)
    return client.returncode, out + err


def tick_by_cron(cloud):
    output = cloud.fire("tick_campaign")["result"]
    assert output.status == 1, output.traceback
    return pickle.loads(output.data)


def test_a_run_passes_from_kaggle_to_modal_to_this_machine(cloud, kaggle, tmp_path, text_file, workspace):
    def here(action):
        words = ["local_runner.py", "campaign", action, "--file", file, "--poll-seconds", 0.2, "--json"]
        ran = finish(cloud.start(*words, cwd=ROOT, program="python"))
        assert ran.status == 0, ran.stderr
        return ran.result

    def write(*platforms):
        keys = {
            "store": "modal:store",
            "max_usd": 5,
            "weekly_usd": 2,
            "schedule": "*/5 * * * *",
            "min_session_minutes": 0.1,
        }
        return write_campaign(tmp_path, text_file, 450, {"ckpt_every": 20}, platforms=list(platforms), **keys)

    file = write({"kind": "kaggle"}, {"kind": "local"}, {"kind": "modal", "gpu": "T4"})
    assert deploy(cloud, file)[0] == 0
    assert cloud.schedules() == {"tick_campaign": "*/5 * * * *"}
    assert [each["platform"] for each in here("plan")["platforms"] if each["tokens"]] == ["kaggle"]

    with ThreadPoolExecutor() as thread:  # so that each job is stopped at once, however slow the tick's own end is
        ticked = thread.submit(tick_by_cron, cloud)
        (kernel,) = wait_for(lambda: kaggle.pushed or (ticked.done() and ticked.result()["jobs"]))
        wait_for(lambda: any(kernel.folder.glob("tmp/*/runs/*/checkpoints/*/manifest.json")))
        kernel.interrupt_training()
    assert (ticked.result()["status"], kernel.process.wait()) == ("running", 0)
    assert (kernel.request["isPrivate"], kernel.request["machineShape"]) == (True, "NvidiaTeslaT4")
    assert not any(KEY.encode() in content for files in kaggle.datasets.values() for content in files.values())
    assert KEY not in json.dumps(kernel.request)
    kaggle.hours_used = 30

    with ThreadPoolExecutor() as thread:
        ticked = thread.submit(tick_by_cron, cloud)
        (container,) = wait_for(lambda: cloud.started("train_diffusion_on_gpu"))
        saved = functools.partial(container.views["vo-staticfire-runs"].folder.glob, "*/checkpoints/*")
        delivered = wait_for(
            lambda: max((path.name for path in cloud.volume("runs").glob("*/checkpoints/*")), default="")
        )
        wait_for(lambda: any(path.name > delivered for path in saved()))
        container.signal(signal.SIGSTOP)
    result = ticked.result()
    assert ([job["platform"] for job in result["jobs"]], result["step"] > 0) == (["kaggle", "modal-T4"], True)
    assert (list(kaggle.kernels), len(kaggle.datasets)) == ([], 1)
    assert container.function.resources.gpu_config.gpu_type == "T4"
    here("pause")
    container.signal(signal.SIGCONT)
    wait_for(cloud.idle)
    assert tick_by_cron(cloud)["step"] > result["step"]

    here("resume")
    result = here("run")
    jobs = result["jobs"]
    assert [job["platform"] for job in jobs] == ["kaggle", "modal-T4", "local"]
    assert all(job["from_step"] < job["to_step"] for job in jobs)
    assert (result["status"], 0 < result["usd"] < 0.1) == ("finished", True)
    train(text_file, run="whole", tokens=450 * TOKENS_PER_STEP)
    assert weights(workspace.runs / "c") == weights(workspace.runs / "whole")
    assert logged_steps(workspace.runs / "c") == logged_steps(workspace.runs / "whole")


def test_a_supervisor_killed_after_spawning_finds_that_call_again(cloud, tmp_path, text_file, workspace):
    file = write_campaign(tmp_path, text_file, platforms=[{"kind": "modal", "gpu": "L4"}], max_usd=1)
    words = ["campaign", "run", "--file", file, "--poll-seconds", 0.2, "--json"]
    dying = "modal.Dict.put = lambda *_, skip_if_exists=False: skip_if_exists and os._exit(9)"  # the call's id
    dying = f"import local_runner, modal, os; {dying}; local_runner.main()"
    deploy(cloud, None)
    assert cloud.start("-c", dying, *words, cwd=ROOT, program="python").wait() == 9
    result = finish(cloud.start("local_runner.py", *words, cwd=ROOT, program="python")).result
    assert (result["status"], len(result["jobs"]), len(cloud.started("train_diffusion_on_gpu"))) == ("finished", 1, 1)
    assert result["usd"] == pytest.approx(Ledger.read(workspace.runs / "c").usd(), abs=1e-6)
    assert not list(cloud.volume("runs").iterdir())


def test_kaggles_silent_failures_are_heard(kaggle, tmp_path, text_file, monkeypatch):
    def here(action):
        return finish(start("campaign", action, "--file", file))

    file, kaggle.rejection = write_campaign(tmp_path, text_file, platforms=[{"kind": "kaggle"}]), "Too many sessions"
    assert "backs off after: Kaggle rejected the kernel" in here("tick").result["message"]
    kaggle.rejection, kaggle.has_accelerator = None, False
    here("resume")
    assert here("tick").result["status"] == "running"
    kaggle.pushed[0].process.wait()
    kaggle.down = True
    assert here("tick").result["status"] == "running"
    kaggle.down = False
    assert "CUDA device" in here("tick").result["message"]
    monkeypatch.setenv("KAGGLE_KEY", "wrong")
    assert "Check the login" in here("plan").result["unchecked"][0]
    assert "Check the login" in here("run").result["error"]


def test_deploying_schedules_only_what_can_work(cloud, tmp_path, text_file):
    modal = {"platforms": [{"kind": "modal", "gpu": "L4"}], "max_usd": 1}
    for keys, cause in [({"schedule": "daily"}, "five fields"), ({}, "cannot reach the folder")]:
        status, output = deploy(cloud, write_campaign(tmp_path, text_file, **modal | keys))
        assert (status, cause in output) == (2, True), output
    for action, status in [("plan", 0), ("run", 2)]:
        words = ["local_runner.py", "campaign", action, "--file", tmp_path / "campaign.toml", "--json"]
        ran = finish(cloud.start(*words, cwd=ROOT, program="python"))
        assert (ran.status, "Run `staticfire deploy" in str(ran.result)) == (status, True)
    assert (deploy(cloud, None)[0], cloud.schedules()) == (0, {})


def test_the_cron_starts_a_gpu_only_for_changed_data(cloud, tmp_path):
    def until_finished():
        wait_for(cloud.idle)
        assert tick_by_cron(cloud)["recurring"] == {"a": "finished"}

    (data := cloud.volume("data") / "notes.txt").write_text(prose(8000))
    flags = {"data": "/srv/staticfire/data/notes.txt", "steps": 2, "max_usd": 1} | SMALL_MODEL | QUICK
    jobs = [{"name": "a", "stage": "train_diffusion", "flags": flags}]
    deploy(
        cloud, write_campaign(tmp_path, "", recurring=jobs, **dict.fromkeys(["stage", "tokens", "store", "platforms"]))
    )
    for gpus in (1, 2):
        assert tick_by_cron(cloud)["recurring"] == {"a": "running"}
        until_finished()
        assert "unchanged" in tick_by_cron(cloud)["recurring"]["a"]
        assert len(cloud.started("train_diffusion_on_gpu")) == gpus
        data.write_text(prose(8000, seed=1))


def test_the_cron_is_charged_to_its_campaign_and_ends_with_it(cloud, tmp_path, text_file):
    keys = {"store": "modal:campaigns", "platforms": [{"kind": "modal", "gpu": "L4"}], "max_usd": 1}
    status, output = deploy(cloud, write_campaign(tmp_path, text_file, steps=4, **keys))
    assert (status, "The cron costs about 0.27 USD a day" in output) == (0, True), output
    assert tick_by_cron(cloud)["status"] == "running"
    wait_for(cloud.idle)
    assert cloud.schedules()
    cloud.fire("tick_campaign")
    assert not cloud.schedules()
    assert "Stopping the cron, because the campaign is finished" in cloud.started("tick_campaign")[-1].log
    state = State.parse(max((cloud.folder / "volumes" / "vo-campaigns").rglob("campaign.json")).read_bytes(), "state")
    used = sum(billed([container]) * container.seconds for container in cloud.containers)
    assert used < state.usd() == pytest.approx(state.jobs[0].usd + sum(state.cron_usd.values()))
    assert sum(state.cron_usd.values()) > 2 * 60 * billed(cloud.started("tick_campaign")[:1])


def test_a_cron_of_recurring_jobs_states_its_worst_cost_and_stops_there(cloud, tmp_path, text_file):
    jobs = [{"name": "a", "stage": "prepare_data", "flags": {"data": text_file}}]
    no_campaign = dict.fromkeys(["stage", "tokens", "store", "platforms"])
    output = deploy(cloud, write_campaign(tmp_path, "", recurring=jobs, cron_usd=0.001, **no_campaign))[1]
    assert ("It stops at cron_usd, 0.001 USD" in output, "a may cost 2 USD each time" in output) == (True, True)
    cloud.fire("tick_campaign")
    assert not cloud.schedules()
    assert not cloud.started("conduct")
