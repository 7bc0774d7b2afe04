"""`runs`, `report`, and the optional trackers."""

import re
from html.parser import HTMLParser

import pytest

from staticfire.config.workspace import Workspace
from staticfire.runs.folder import RunFolder
from tests.bases import stage
from tests.running import SMALL_MODEL, call, finish, start, train, training


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data + "\n"


@pytest.mark.slow
def test_runs_lists_each_run_even_beside_a_damaged_one(text_file, workspace):
    done = train(text_file, run="done", steps=10, gpu="L4").result
    train(text_file, run="failed", steps=10, lr=1e30)
    (workspace.runs / "broken").mkdir()
    ran = finish(start("runs"))
    broken, finished, failed = ran.result["runs"]
    assert [run["status"] for run in (broken, finished, failed)] == ["unreadable", "finished", "failed"]
    assert (finished["step"], finished["usd"], finished["rehearsed_usd"]) == (10, 0, done["usd"])
    assert finished["losses"]["ar_loss"] == done["metrics"]["ar_loss"]
    assert "Not logged in to Modal" in ran.stderr


def test_a_report_is_self_contained_and_keeps_users_text_as_text(text_file, tmp_path, workspace, monkeypatch):
    (data := tmp_path / "<img src=x onerror=alert(1)>.txt").write_bytes(text_file.read_bytes())
    train(data, run="a", steps=30, eval_every=10, gpu="L4")
    monkeypatch.setattr(Workspace, "deadline", 1.0)  # pauses after one step
    train(data, run="b", steps=5, seed=1, log_every=1)
    result = workspace.runs / "a" / "result.json"
    result.write_text(result.read_text().replace('"ar": "', '"ar": "</pre><script>alert(1)</script>'))
    assert call("report", "a", "--run", "b", "--out", tmp_path / "out.html").status == 0

    page = Page(tmp_path / "out.html")
    assert not [tag for tag, attributes in page.tags if tag in ("script", "img") or {"src", "href"} & attributes.keys()]
    titles = [attributes["aria-label"].split()[0] for tag, attributes in page.tags if tag == "svg"]
    assert titles == ["Training", "Held-out", "Learning", "Speed", "Spend"]
    lines = [attributes["points"] for tag, attributes in page.tags if tag == "polyline"]
    assert len(lines) == 4 + 2 + 2 + 2 + 1
    assert all(re.fullmatch(r"[\d., ]+", points) for points in lines)
    for text in ("<script>alert(1)</script>", data.name, "b: paused", "rehearsed"):
        assert text in page.text


def test_a_report_of_an_unknown_run_suggests_one(text_file):
    assert "There are no runs" in call("report").result["error"]
    train(text_file, run="first", steps=1)
    assert "Did you mean first?" in finish(start("report", "frist")).result["error"]


def test_tensorboard_reads_what_was_logged_across_a_resume(text_file, workspace):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for steps in (20, 40):
        result = train(text_file, run="r", steps=steps, tensorboard=True).result
    events = EventAccumulator(str(workspace.runs / "r" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("ar_loss")] == [10, 20, 30, 40]
    assert events.Scalars("ar_bits_per_byte")[-1].value == pytest.approx(result["metrics"]["ar_bits_per_byte"])


@pytest.mark.slow
def test_wandb_logs_offline(text_file, workspace, monkeypatch):
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert finish(start(*training(text_file, steps=10, wandb="tests"))).status == 0
    (log,) = workspace.cache.glob("trackers/wandb/offline-run-*/*.wandb")
    assert b"diffusion_bits_per_byte" in log.read_bytes()


def test_a_stored_figure_of_a_mode_that_was_not_trained_is_not_shown(text_file, workspace):
    flags = {"data": text_file, "run": "r", "steps": 2, "ar_fraction": 1, "eval_tokens": 64} | SMALL_MODEL
    result, run = stage("train_diffusion", **flags).result, RunFolder(workspace.runs / "r")
    run.amend_log(2, {"step": 2, "diffusion_bits_per_byte": 9.87})  # as the first release stored it
    run.write_result(result | {"metrics": result["metrics"] | {"diffusion_bits_per_byte": 9.87}})
    assert stage("train_diffusion", **flags).result["metrics"] == result["metrics"]
    assert "diffusion_bits_per_byte" not in str(call("runs", "--local").result)
