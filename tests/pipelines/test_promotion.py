"""Promoted names, and the comparison that decides whether a new model gets one."""

import json
import threading

import pytest

import staticfire
from tests.bases import refusal, stage, write_rows
from tests.campaigns import campaign, write_campaign
from tests.pipelines.files import CHAT, GATE, PRE, by_step, labelled, pipeline, tuning, write_pipeline
from tests.running import QUICK, call, train, wait_for, weights
from tests.serving.conftest import no_key, serve

__all__ = ["no_key", "serve"]


@pytest.mark.slow
def test_a_name_stands_for_its_run_everywhere_and_goes_back(text_file, workspace, tmp_path):
    for run, seed in (("a", 0), ("b", 1), ("c", 2)):
        train(text_file, run=run, steps=2, seed=seed)
        assert call("promote", run, "--as", "prod").result["run"] == run
    text = {name: stage("generate", run=name, max_new_tokens=8).result["text"] for name in ("b", "c", "prod")}
    assert text["prod"] == text["c"] != text["b"]
    assert stage("evaluate", run="prod").result["run"] == "c"
    assert staticfire.load("prod").generate("", max_new_tokens=8).text == text["c"]
    stage("train_diffusion", base="prod", data=text_file, run="d", steps=1, **QUICK)
    assert json.loads((workspace.runs / "d" / "config.json").read_text())["base"]["source"].endswith("/c/model")
    assert call("runs", "--local").result["promoted"] == [{"name": "prod", "run": "c", "where": "on this machine"}]

    assert [call("promote", "--back", "--as", "prod").result.get("run") for _ in range(3)] == ["b", "a", None]
    assert [change["run"] for change in call("promote", "--as", "prod").result["history"]] == [*"abcba"]
    assert "name of a run" in call("promote", "a", "--as", "b").result["error"]
    train(text_file, run="paused", steps=4, pause_at=0.5)
    assert "has not finished" in call("promote", "paused", "--as", "prod").result["error"]
    assert "no name" in call("promote", "a", "--as", "../x").result["error"]


def test_nothing_removes_or_changes_a_promoted_model(text_file, workspace):
    for run in "ab":
        train(text_file, run=run, steps=2)
        call("promote", run, "--as", "prod")
    before = weights(workspace.runs / "b")
    for words in (["rm", "b"], ["rm", "prod"], ["rm", "a"]):
        assert "promote" in call(*words, "--yes").result["error"]
    for flags in ({"steps": 4}, {"steps": 2, "fresh": True}, {"steps": 2, "rollback": 2}):
        assert "is promoted as prod" in train(text_file, run="b", **flags).result["error"]
    assert "stands for the promoted run b" in train(text_file, run="prod", steps=2).result["error"]
    assert (train(text_file, run="b", steps=2).status, call("clean", "--yes", "--local").result["removed"]) == (0, [])
    assert weights(workspace.runs / "b") == before
    call("promote", "--remove", "--as", "prod")
    assert call("rm", "a", "b", "--yes").result["removed"] == ["a", "b"]


@pytest.mark.slow
def test_shuffled_labels_are_not_promoted_better_data_is_and_a_client_sees_no_error(tmp_path, bases, serve, workspace):
    write_rows(tmp_path / "test.jsonl", labelled(40, seed=9))
    file = write_pipeline(tmp_path, tuning(bases()), promote=GATE, budget=5)

    def tick(rows):
        write_rows(tmp_path / "train.jsonl", rows)
        return pipeline(file)

    first = tick([row for row in labelled(300, seed=1) if row["response"] != "d"])
    assert (first["promoted"], first["promotion"]["score"]["rival_value"]) == (True, 0)
    server = serve(run="prod", name="m")
    answers, done = [], threading.Event()

    def ask():
        while not done.is_set():
            try:
                answers.append(server.chat("11 pump", max_tokens=3).choices[0].message.content)
            except Exception as error:  # noqa: BLE001
                answers.append(error)
            done.wait(0.05)

    (client := threading.Thread(target=ask)).start()
    try:
        worse = tick(labelled(300, seed=2, shuffled=True))
        score = worse["promotion"]["score"]
        assert (worse["status"], worse["promoted"], score["value"] < score["rival_value"]) == ("finished", False, True)
        assert f"{score['value']:.4g}, against {score['rival_value']:.4g}" in worse["promotion"]["message"]
        assert call("promote", "--as", "prod").result["run"] == by_step(first, "run")["tune"]
        assert "d" not in answers
        better = tick(labelled(300, seed=3))
        assert (better["promoted"], better["promotion"]["current"]) == (True, by_step(first, "run")["tune"])
        wait_for(lambda: answers[-1] == "d")
    finally:
        done.set()
        client.join()
    assert all(isinstance(answer, str) for answer in answers)
    assert sorted(call("rm", "p", "--yes").result["removed"]) == ["p", by_step(worse, "run")["tune"]]
    assert (
        stage("evaluate", run="prod", metric="exact", data=tmp_path / "test.jsonl").result["metrics"]["accuracy"] > 0.9
    )


@pytest.mark.slow
def test_the_first_model_has_to_beat_its_base(tmp_path):
    gate = {"run": "@chat", "as": "prod", "data": "chats.jsonl"}
    result = pipeline(
        write_pipeline(tmp_path, PRE, CHAT | {"steps": 1}, promote=gate | {"metric": "exact", "max_new_tokens": 2})
    )
    assert (result["promoted"], "has to be better" in result["promotion"]["message"]) == (False, True)
    assert "no run 'prod'" in refusal("generate", run="prod")
    result = pipeline(write_pipeline(tmp_path, PRE, CHAT | {"lr": 0.01}, promote=gate))
    assert (result["promoted"], "for its base" in result["promotion"]["message"]) == (True, True)
    without_rows = write_pipeline(tmp_path, PRE, CHAT, promote={"run": "@chat", "as": "prod"})
    assert "needs data or tasks" in pipeline(without_rows, status=2)["error"]


@pytest.mark.slow
@pytest.mark.parametrize("promote", [None, {"data": "test.jsonl", "metric": "exact", "max_new_tokens": 3}, False])
def test_a_recurring_job_keeps_a_better_model_unless_told_otherwise(tmp_path, bases, workspace, promote):
    flags = {key: value for key, value in tuning(bases(), run="r").items() if key not in ("name", "stage")}
    job = {"name": "a", "stage": "train_sft", "on": "local", "flags": flags}
    jobs = [job if promote is None else job | {"promote": promote}]
    file = write_campaign(tmp_path, "", recurring=jobs, **dict.fromkeys(["stage", "tokens", "store", "platforms"]))
    write_rows(tmp_path / "test.jsonl", labelled(40, seed=9))

    def tick(rows):
        write_rows(tmp_path / "train.jsonl", rows)
        return campaign("tick", file).result["recurring"]["a"], weights(workspace.runs / "r")

    _, first = tick([row for row in labelled(300, seed=1) if row["response"] != "d"])
    message, second = tick(labelled(300, seed=2, shuffled=True))
    assert ("Run r stays" in message, second == first) == (promote is not False,) * 2
    if promote:
        message, third = tick(labelled(300, seed=3))
        assert ("The new model is in" in message, third != first) == (True, True)
        assert stage("train_sft", run="r").result["model"] == str(workspace.runs / "r" / "model")
        assert len(list(workspace.runs.glob("r.old-*"))) == 1
