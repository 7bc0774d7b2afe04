"""--hf-repo, through the real client and the stand-in."""

import itertools
import json
import random
import signal
import threading

import pytest

from staticfire.config.errors import UnreachableError
from staticfire.runs import hub_store
from tests.running import finish, logged_steps, start, train, training, wait_for, weights
from tests.standins.hub_server import READ_ONLY_TOKEN, TOKEN, Repo

slow = pytest.mark.slow


def on_hub(text_file, home=None, **flags):
    return start(*training(text_file, hf_repo="me/runs", **flags), home=home)


def steps_in(files):
    return sorted(int(name.split("step_")[1][:12]) for name in files if name.endswith("manifest.json"))


@slow
def test_an_empty_machine_resumes_through_429_and_503_to_the_same_weights(text_file, workspace, tmp_path, hub):
    generator, statuses, failed_last = random.Random(0), itertools.cycle([429, 503]), set()

    def fault(method, path):
        first_commit = "/commit/" in path and "commit" not in failed_last
        if first_commit or (path not in failed_last and generator.random() < 0.3):
            failed_last.add("commit" if first_commit else path)
            return next(statuses)
        return None

    hub.fault = fault
    process = on_hub(text_file, tmp_path / "first", steps=300, ckpt_every=20)
    wait_for(lambda: any(len(logged_steps(run)) > 5 for run in tmp_path.glob("first/runs/*")))
    process.send_signal(signal.SIGTERM)
    first = finish(process)
    assert first.result["status"] == "interrupted"
    assert steps_in(hub.repos["me/runs"].files)[-1] == first.result["step"], "the upload must finish before exit"

    second = finish(on_hub(text_file, tmp_path / "second", steps=300, ckpt_every=20))
    assert f"Resuming from step {first.result['step']}." in second.stderr
    name = train(text_file, steps=300).result["run"]
    assert weights(tmp_path / "second" / "runs" / name) == weights(workspace.runs / name)
    assert logged_steps(tmp_path / "second" / "runs" / name) == list(range(10, 301, 10))
    assert len(json.loads((tmp_path / "second" / "runs" / name / "ledger.json").read_text())["attempts"]) == 2

    repo = hub.repos["me/runs"]
    assert repo.private
    assert {429, 503} <= set(hub.faults_served)
    newest = [steps_in(files)[-1] for files in repo.commits[1:]]
    assert newest == sorted(set(newest)), "each commit is one whole, newer checkpoint"
    kept = set(steps_in(repo.files))
    assert (kept >= set(newest[-2:]), len(kept) <= 3) == (True, True), "the two newest stay, and the best"
    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] + list(repo.files.values())
    assert not any(TOKEN.encode() in content for content in [*stored, first.stderr.encode(), second.stderr.encode()])


@slow
def test_an_unreachable_hub_never_means_starting_from_zero(text_file, workspace, hub):
    hub.close()
    ran = finish(on_hub(text_file, run="r", steps=2))
    assert (ran.status, "not started from zero" in ran.stderr) == (1, True)
    assert not (workspace.runs / "r").exists()


@slow
def test_a_failed_upload_is_a_failure_and_the_same_command_makes_it_up(text_file, hub):
    hub.fault = lambda method, path: 403 if "/commit/" in path else None
    ran = finish(on_hub(text_file, run="r", steps=2))
    assert (ran.status, ran.result["status"], "repeat the command" in ran.result["upload_error"]) == (
        1,
        "finished",
        True,
    )
    hub.fault = lambda method, path: None
    assert finish(on_hub(text_file, run="r", steps=2)).status == 0
    assert steps_in(hub.repos["me/runs"].files) == [2]


@slow
def test_a_damaged_upload_a_different_recipe_and_fresh(text_file, tmp_path, workspace, hub):
    for steps in (2, 4):
        finish(on_hub(text_file, run="r", steps=steps))
    files = hub.repos["me/runs"].files
    files[next(name for name in files if name.endswith("4/model.safetensors"))] = b"damaged"
    assert "--seed is 0 there and 1 here" in finish(on_hub(text_file, tmp_path / "a", run="r", seed=1)).stderr
    ran = finish(on_hub(text_file, tmp_path / "b", run="r"))
    assert ("is damaged" in ran.stderr, "Resuming from step 2." in ran.stderr) == (True, True)
    assert weights(tmp_path / "b" / "runs" / "r") == weights(workspace.runs / "r")

    finish(on_hub(text_file, tmp_path / "c", run="r", steps=1, seed=1, fresh=True))
    assert steps_in(hub.repos["me/runs"].files) == [1, 2, 4], "--fresh deletes nothing on the Hub either"
    assert finish(on_hub(text_file, tmp_path / "d", run="r")).result["step"] == 1


@slow
@pytest.mark.parametrize(
    ("token", "private", "cause"),
    [("", True, "needs a Hub token"), (READ_ONLY_TOKEN, True, "answered 403"), (TOKEN, False, "is public")],
)
@pytest.mark.parametrize("dry_run", [None, True])
def test_a_store_that_cannot_work_is_refused_before_training(
    text_file, hub, monkeypatch, token, private, cause, dry_run
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repos["me/runs"] = Repo(private)
    ran = finish(on_hub(text_file, run="r", steps=2, dry_run=dry_run))
    assert (ran.status, cause in ran.stderr) == (2, True), ran.stderr


class RecordingStore:
    repo = "me/runs"

    def __init__(self, failures):
        self.pushed, self.failures, self.tried = [], failures, threading.Event()

    def push(self, run_id, staged):
        self.tried.set()
        if (failures := self.failures) > 0:
            self.failures = failures - 1
            raise UnreachableError("down.")
        self.pushed.append(staged.name)


@pytest.mark.parametrize(("failures", "pushed"), [(0, [1, 4]), (1, [4])])
def test_the_mirror_spaces_its_commits_and_ends_with_the_newest(text_file, workspace, tmp_path, failures, pushed):
    train(text_file, run="r", steps=4, ckpt_every=1, keep_checkpoints=4)
    store = RecordingStore(failures)
    mirror = hub_store.HubMirror(store, "id", tmp_path / "staged")
    for checkpoint in sorted(workspace.runs.glob("r/checkpoints/*")):
        mirror.offer(checkpoint)
        store.tried.wait()
    assert mirror.close(lambda: True) is None
    assert store.pushed == [f"step_{step:012}" for step in pushed]
