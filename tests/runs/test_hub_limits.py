"""The Hub's storage quota, rate limit and commit size, through the real client and the stand-in."""

import json
import shutil
import time
from types import SimpleNamespace

import pytest
import tenacity.nap
from huggingface_hub import HfApi, constants
from huggingface_hub.utils import _http

from staticfire.campaign import commands
from staticfire.campaign.platforms import session
from staticfire.campaign.platforms.local import LocalPlatform
from staticfire.campaign.state import Saved, State
from staticfire.campaign.stores.hub import HubCampaignStore
from staticfire.campaign.transfers import Transfers
from staticfire.config.errors import InputError, UnreachableError
from staticfire.config.hub import RateLimitedError, StorageFullError
from staticfire.config.storage import DamagedError, seal
from staticfire.exporting.exporting import publish
from staticfire.runs import hub_store
from staticfire.runs.files import fetch_sealed
from staticfire.runs.folder import Checkpoints, RunFolder, RunRecord
from staticfire.runs.hub_store import RUN_FILES, HubStore
from tests.campaigns import campaign, write_campaign
from tests.running import train
from tests.standins.hub_server import Repo, sha256

SIZE = 1000
"""Of each of a made-up checkpoint's two large files."""


@pytest.fixture
def repo(hub, monkeypatch):
    """The repo me/runs, which this process can reach. Its waits take no time, and are listed in `hub.waits`."""
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    hub.waits = []
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: (hub.waits.append(seconds), hub.sleep(seconds))})
    for module in (tenacity.nap, _http, commands):
        monkeypatch.setattr(module, "time", clock)
    return hub.repos.setdefault("me/runs", Repo())


def content(name, step):
    return f"{name} {step} ".encode().ljust(SIZE)


@pytest.fixture
def staged(tmp_path):
    """A run folder with one made-up checkpoint, which is the same in every run."""

    def stage(step):
        if not (run := tmp_path / f"staged-{step}").exists():
            with Checkpoints(run / "checkpoints").writing(step) as folder:
                for name in ("model", "optimizer"):
                    (folder / f"{name}.safetensors").write_bytes(content(name, step))
            for name in RUN_FILES:
                (run / name).write_text("{}")
            sizes = dict.fromkeys(["train_tokens", "parameters", "flops_per_token"], 0)
            names = dict.fromkeys(["stage", "id", "data_name", "data_fingerprint"], "")
            RunFolder(run).write_record(RunRecord(config={}, source={}, **sizes, **names))
        return run

    return stage


def push(staged, *steps, name="r"):
    for step in steps:
        HubStore("me/runs", name).push("id", staged(step))


def freed(repo):
    names = [(name, step) for step in range(1, 9) for name in ("model", "optimizer")]
    return [f"{name} {step}" for name, step in names if sha256(content(name, step)) in repo.freed]


def is_whole(repo):
    """Whether every path of every ref still has its content."""
    tips = [repo.files, *map(repo.at, repo.refs.values())]
    return not any(sha256(file) in repo.freed for files in tips for file in files.values())


def state_keeping(*steps):
    kept = tuple(Saved(name=stored_name(step), step=step) for step in steps)
    return State(id="c0", recipe="", record={}, steps=9, tokens_per_step=1, save_seconds=1, checkpoints=kept)


def stored_name(step):
    return f"step_{step:012}-c0-1-abcdef"


UPLOADS = {
    "mirror": lambda folder: HubStore("me/runs", "r").push("id", folder),
    "campaign": lambda folder: HubCampaignStore("me/runs", "c").send(folder, "checkpoints/a"),
    "publish": lambda folder: publish(folder, "me/runs", "r", replace=True),
}


@pytest.mark.parametrize("refuses_at", ["batch", "object", "commit"])
def test_a_full_account_is_named_on_every_path_and_the_token_is_not_blamed(hub, repo, staged, refuses_at):
    hub.quota, hub.refuses_at = SIZE, refuses_at
    for upload in UPLOADS.values():
        with pytest.raises(StorageFullError, match=r"storage of the Hub account .* is full.* upgrade") as error:
            upload(staged(1))
        assert "token" not in str(error.value).lower()
    assert (hub.waits, repo.files) == ([], {})
    assert hub_store.pause_after(error.value) > 10 * hub_store.pause_after(None)


def test_another_refusal_is_given_in_the_hubs_words(hub, repo, staged):
    hub.fault = lambda method, path: 422 if "/commit/" in path else None
    with pytest.raises(InputError, match=r"answered 422\. It says: a fault\.$"):
        push(staged, 1)


@pytest.mark.parametrize("upload", UPLOADS.values(), ids=UPLOADS)
def test_a_rate_limit_is_waited_out_once(hub, repo, staged, upload):
    hub.limited_seconds, hub.limited_path = 170, "/commit/"
    upload(staged(1))
    assert (hub.waits, len(repo.commits)) == ([170], 2)


def test_the_header_of_a_limit_that_is_not_reached_asks_for_no_wait(hub, repo, staged):
    hub.fault = lambda method, path: 429 if "/commit/" in path and not hub.waits else None
    push(staged, 1)
    assert hub.waits == [0.5]


@pytest.mark.parametrize("path", ["/commit/", "/tree/", "/objects/batch"])  # the client itself retries the last two
def test_nobody_sleeps_through_a_long_rate_limit(hub, repo, staged, path):
    hub.limited_seconds, hub.limited_path = 2400, path
    with pytest.raises(RateLimitedError, match=r"rate limit\. Try again in 0:40:00") as error:
        push(staged, 1)
    assert (hub.waits, hub.faults_served, hub_store.pause_after(error.value)) == ([], [429], 2400)


def test_the_mirror_frees_what_it_prunes_and_pinned_commits_stay(hub, repo, staged):
    hub.quota = 3 * 2 * SIZE
    push(staged, 1, 2)
    pinned = repo.sha
    push(staged, 3, 4, 5)
    assert (repo.storage, is_whole(repo)) == (2 * 2 * SIZE, True)
    assert "r/id/config.json" in HfApi().list_repo_files("me/runs", revision=pinned)


def test_nothing_is_freed_that_is_in_use_or_is_not_ours(repo, staged):
    def upload(name, data):
        HfApi().upload_file(path_or_fileobj=data, path_in_repo=name, repo_id="me/runs")

    upload("deleted/model.safetensors", content("model", 7))
    HfApi().delete_file("deleted/model.safetensors", "me/runs")
    repo.stored["uploading"] = None, 1
    push(staged, 1)
    repo.refs["refs/tags/v1"] = repo.sha
    upload("r/id/checkpoints/step_000000000001/notes.bin", content("model", 8))
    push(staged, 2, name="twin")
    push(staged, 2)
    upload("favourite.safetensors", content("model", 3))
    push(staged, 3, 4, 5)
    assert (freed(repo), is_whole(repo), "uploading" in repo.stored) == (["optimizer 3"], True, True)

    repo.refs["refs/pr/1"] = repo.sha
    del repo.refs["refs/tags/v1"]
    push(staged, 6)
    assert (freed(repo), is_whole(repo)) == (["model 1", "optimizer 1", "optimizer 3"], True)


def test_a_commit_that_lands_while_the_repo_is_listed_protects_its_files(hub, repo, staged):
    def another_writer(method, path):
        looked = [path for _, path in hub.requests if path.endswith("/refs")]
        if "/tree/" in path and looked and "copy.safetensors" not in repo.files:
            repo.commits.append(repo.files | {"copy.safetensors": content("model", 1)})

    push(staged, 1, 2)
    hub.fault = another_writer
    push(staged, 3)
    assert (freed(repo), is_whole(repo)) == (["optimizer 1"], True)


def test_storage_that_was_not_freed_is_freed_when_it_is_needed(hub, repo, staged, capsys):
    hub.quota, hub.limited_seconds, hub.limited_path = 3 * 2 * SIZE, 100, "/lfs-files"
    push(staged, 1, 2, 3)
    assert (freed(repo), hub.waits, "Could not free" in capsys.readouterr().err) == ([], [], True)
    hub.limited_seconds = 0
    push(staged, 4)
    assert (repo.storage, is_whole(repo)) == (2 * 2 * SIZE, True)


@pytest.mark.slow
def test_a_checkpoint_whose_content_is_gone_counts_as_damaged(repo, text_file, workspace):
    for steps in (1, 2):
        train(text_file, run="r", steps=steps, hf_repo="me/runs")
    repo.freed |= {sha256(file) for name, file in repo.files.items() if name.endswith("2/model.safetensors")}
    shutil.rmtree(workspace.runs)
    assert "Resuming from step 1." in train(text_file, run="r", hf_repo="me/runs").stderr


def test_a_commit_of_other_files_does_not_keep_a_campaigns_state_from_being_written(hub, repo):
    def another_uploads_first(method, path):
        if "/commit/" in path and not repo.files:
            repo.commits.append({"campaigns/c/inputs/a/corpus.json": b"{}"})

    hub.fault, store, state = another_uploads_first, HubCampaignStore("me/runs", "c"), state_keeping()
    assert (store.replace(state), store.read(), len(repo.files)) == (True, state, 2)
    assert not store.replace(state.but(id="another"))


def test_a_campaign_frees_what_it_has_outlived_even_after_a_kill(hub, repo, staged, workspace):
    transfers = Transfers(None, store := HubCampaignStore("me/runs", "c"), workspace)
    HubCampaignStore("me/runs", "other").send(staged(2), f"checkpoints/{stored_name(2)}")
    for step in range(1, 7):
        store.send(staged(step), f"checkpoints/{stored_name(step)}")
    store.remove(f"checkpoints/{stored_name(1)}")  # and then that supervisor was killed
    transfers.prune(state_keeping(4, 5))
    assert store.names("checkpoints") == [stored_name(step) for step in (4, 5, 6)]
    assert (freed(repo), is_whole(repo)) == (["model 1", "optimizer 1", "model 3", "optimizer 3"], True)


@pytest.fixture
def shards(tmp_path):
    """As many files as the corpus of campaign.example.toml has."""
    (folder := tmp_path / "shards").mkdir()
    for name in ["config.json", *(f"train_{number:05}.json" for number in range(190))]:
        (folder / name).write_text(name)
    seal(folder)
    return folder


def test_many_files_go_in_several_commits_and_half_of_them_are_never_accepted(hub, repo, shards, tmp_path):
    store = HubCampaignStore("me/runs", "c")
    hub.fault = lambda method, path: 503 if "/commit/" in path and repo.files else None
    with pytest.raises(UnreachableError):
        store.send(shards, "inputs/a")
    with pytest.raises(DamagedError, match="has no manifest"):
        fetch_sealed(store, "inputs/a", tmp_path / "half")
    hub.fault = lambda method, path: None
    store.send(shards, "inputs/a")
    assert repo.files == {f"campaigns/c/inputs/a/{path.name}": path.read_bytes() for path in shards.iterdir()}


def test_between_the_commits_of_a_large_export_no_model_can_be_loaded(repo, shards):
    repo.files.update({"manifest.json": b"old", "config.json": b"old", "model-F16.gguf": b"old", "LICENSE": b"kept"})
    publish(shards, "me/runs", "r", replace=True)
    assert [sorted(files.keys() & {"config.json", "manifest.json"}) for files in repo.commits[1:-1]] == [[]]
    assert repo.files == {path.name: path.read_bytes() for path in shards.iterdir()} | {"LICENSE": b"kept"}


@pytest.mark.parametrize(("store", "warned"), [("hf:me/runs", True), ("store", False)])
def test_a_plan_says_what_storage_it_needs(repo, tmp_path, text_file, store, warned):
    platforms = [{"kind": "local", "tokens_per_second": 1000}]
    file = write_campaign(tmp_path, text_file, store=store, platforms=platforms, keep_checkpoints=10**6)
    ran = campaign("plan", file)
    assert ran.result["storage"]["bytes"] > 100e9
    assert (bool(ran.result["warnings"]), "a free Hub account has 100 GB" in ran.stderr) == (warned, warned)


@pytest.mark.slow
def test_a_full_account_stops_a_campaign_and_its_job_is_collected_later(
    hub, repo, tmp_path, text_file, workspace, monkeypatch
):
    def start(self, order):
        (folder := workspace.home / "campaigns" / order.job.id).joinpath("owner").touch()
        session.main(folder)

    monkeypatch.setattr(LocalPlatform, "start", start)
    planned = campaign("plan", file := write_campaign(tmp_path, text_file, store="hf:me/runs")).result["storage"]
    campaign("tick", file)
    assert planned["input_bytes"] == pytest.approx(repo.storage, rel=0.5)
    hub.quota = repo.storage
    ran = campaign("run", file)
    assert (ran.status, ran.result["status"], "is full" in ran.result["message"]) == (1, "failed", True)
    assert json.loads(repo.files["campaigns/c/campaign.json"])["jobs"][0]["unreachable_since"] is None

    hub.quota, hub.limited_seconds, hub.limited_path = planned["bytes"], 2400, "/commit/"
    result = campaign("run", file).result
    assert (result["status"], len(result["jobs"]), hub.waits) == ("finished", 1, [2400])
