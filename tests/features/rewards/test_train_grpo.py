"""train_grpo, and whether training helped, as a user runs them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from staticfire.data.flags import DataFlags
from staticfire.data.prepare import Needs, prepare_corpus
from staticfire.evaluation.intervals import paired_interval
from staticfire.grading.corpus import PromptCorpus
from staticfire.grading.rows import StoredRows
from staticfire.models.base import find_base
from tests.bases import pairs, refusal, stage, write_rows
from tests.running import arguments, call, summary

QUICK = {"batch": 4, "generations": 4, "max_new_tokens": 4, "log_every": 1, "eval_tokens": 1000}
REWARDS = """
import os
def holds(completions, letter, **kwargs):
    if kwargs["trainer_state"].global_step == int(os.environ.get("FAIL_AT", -1)):
        raise OSError("the judge is down")
    return [letter in text for text, letter in zip(completions, letter)]
def constant(completions, **kwargs):
    return [1] * len(completions)
"""


def reward_flags(tmp_path, base):
    (file := tmp_path / "rewards.py").write_text(REWARDS)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": row["prompt"], "letter": "z"} for row in pairs(200)])
    return {"data": rows, "base": base, "reward": f"{file}:holds"} | QUICK


@pytest.fixture
def flags(tmp_path, scheduler_base):
    return reward_flags(tmp_path, scheduler_base)


def adapter(result):
    return Path(result["model"], "adapter_model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_users_reward_is_learnt_reported_and_compared_with_the_base(flags, tmp_path):
    more = {"steps": 30, "lr": 0.01, "generations": 16, "temperature": 2, "metric": flags["reward"]}
    trained = stage("train_grpo", run="r", **flags | more).result
    assert trained["metrics"]["val_reward"] == trained["metrics"]["val_accuracy"] > 0.8
    assert "Held-out answers" in summary(trained, "train_grpo")
    own = stage("evaluate", run="r").result["metrics"]
    assert own["reward"] == trained["metrics"]["val_reward"] > own["base_reward"]

    result = stage("evaluate", run="r", data=flags["data"], metric=flags["reward"], max_new_tokens=4).result
    metrics, changed = result["metrics"], list(map(json.loads, Path(result["changed_rows"]).read_text().splitlines()))
    assert 0 < result["interval"][0] < metrics["accuracy"] - metrics["base_accuracy"] <= result["interval"][1] + 0.01
    assert len(changed) == metrics["better_rows"] + metrics["worse_rows"]
    assert all(
        ("z" in row["completion"], "z" in row["base_completion"]) == (row["mark"], row["base_mark"]) for row in changed
    )
    assert "the model is better" in summary(result)
    card = Path(stage("export", run="r").result["folder"], "README.md").read_text()
    assert ('"reward": "rewards.py:holds"' in card, str(tmp_path) in card) == (True, False)
    call("report", "r", "--out", tmp_path / "out.html")
    page = (tmp_path / "out.html").read_text()
    assert all(text in page for text in ("Length of an answer", "r: step 10", "r: step 30", "Accuracy (holds)"))


@pytest.mark.slow
def test_a_failing_reward_loses_nothing_and_its_file_is_part_of_the_recipe(flags, tmp_path, monkeypatch):
    flags |= {"steps": 4, "beta": 0.1, "temperature": 3, "generations": 16, "max_new_tokens": 8}
    whole = stage("train_grpo", **flags).result
    assert whole["metrics"]["kl"] > 0
    monkeypatch.setenv("FAIL_AT", "2")
    failed = call("train_grpo", *arguments(run="r", **flags))
    assert (failed.status, failed.result["step"]) == (2, 2)
    assert all(text in failed.result["error"] for text in ("rows.jsonl, line ", "the judge is down"))
    monkeypatch.delenv("FAIL_AT")
    moved = shutil.move(tmp_path / "rewards.py", tmp_path / "rewards.py.away")
    assert adapter(stage("train_grpo", run="r").result) == adapter(whole)

    (tmp_path / "other").mkdir()
    flags["reward"] = f"{shutil.move(moved, tmp_path / 'other' / 'rewards.py')}:holds"
    assert "has finished already" in stage("train_grpo", **flags).stderr
    (tmp_path / "other" / "rewards.py").write_text(REWARDS + "# edited")
    assert "different recipe" in refusal("train_grpo", run="r", reward=flags["reward"])


@pytest.mark.slow
def test_the_dry_run_shows_real_answers_and_warns_of_equal_rewards(flags):
    flags |= {"temperature": 3, "generations": 16, "dry_run": True}
    result = stage("train_grpo", **flags).result
    assert [text.split("\n")[1][:3] for text in result["samples"].values()] == ["[1]", "[0]"]
    assert not any("All rewards are equal" in warning for warning in result["warnings"])
    ran = stage("train_grpo", **flags | {"reward": flags["reward"].replace("holds", "constant")})
    assert ("All rewards are equal" in ran.stderr, ran.result["metrics"]["equal_groups"]) == (True, 1)


@pytest.mark.slow
def test_it_continues_a_fine_tuned_run_which_tracks_the_metric(scheduler_base, tmp_path):
    rows = [{"question": row["prompt"], "answer": "7" if row["prompt"] < "n" else "4"} for row in pairs(200)]
    common = {"data": write_rows(tmp_path / "rows.jsonl", rows), "text_field": "question+answer", "metric": "number"}
    tuned = stage("train_sft", base=scheduler_base, run="s", steps=40, lr=0.01, **common).result
    metrics = stage("evaluate", run="s", metric="number", max_new_tokens=8).result["metrics"]
    assert tuned["metrics"]["val_accuracy"] == metrics["accuracy"] > metrics["base_accuracy"] + 0.3
    assert "has finished already" in stage("train_sft", run="s").stderr
    both = {"reward": "exact number=0.5", "all_weights": True, "beta": 0.1, "lr": 1e-6}
    further = stage("train_grpo", base="s", steps=1, **common, **QUICK, **both).result["metrics"]
    assert further["val_accuracy"] == metrics["accuracy"]
    assert (further["reward"], further["kl"]) == pytest.approx(
        (further["reward/exact"] + further["reward/number"] / 2, 0), abs=1e-6
    )


def test_a_sweep_ranks_its_trials_by_a_function(flags):
    result = stage("sweep", stage="train_grpo", vary="lr=1e-3,1e-2", steps=1, metric=flags["reward"], **flags).result
    assert (result["metric"], "val_accuracy" in result["metrics"]) == ("val_accuracy", True)


ASKED = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": "Add"}]


@pytest.mark.parametrize(
    ("row", "prompt", "reference"),
    [
        ({"prompt": "Add", "question": "add", "input": [3, 4], "solution": 7}, "Add", "7"),
        ({"instruction": "Add", "input": "3, 4", "output": "7"}, "Add\n\n3, 4", "7"),
        ({"question": "Add", "context": "3, 4", "answer": 7}, "Add\n\n3, 4", "7"),
        ({"input": "Add", "output": "7"}, "Add", "7"),
        ({"prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "7"}}, ASKED, "7"),
        ({"question": "Add", "answers": {"text": ["7", "7.0"], "start": [1, 2]}}, "Add", ["7", "7.0"]),
        ({"prompt": ASKED, "Answer": 7.50}, ASKED, "7.5"),
        ({"messages": [*ASKED, {"role": "assistant", "content": "7"}]}, ASKED, "7"),
        ({"problem": "[3, 4]", "ground_truth": "7", "tests": [{"a": 1}]}, "[3, 4]", "7"),
    ],
)
def test_rows_keep_their_other_columns(bases, tmp_path, workspace, row, prompt, reference):
    vocabulary, flags = (
        find_base(str(bases()), workspace).vocabulary,
        DataFlags(data=str(write_rows(tmp_path / "r.jsonl", [row]))),
    )
    (read,) = StoredRows(
        prepare_corpus(flags, workspace, 0, 0, Needs(vocabulary, builder=PromptCorpus("number", False))), "val"
    )
    assert (read.prompt, read.reference) == (prompt, reference)
    assert read.columns == {name: value for name, value in row.items() if name != "prompt"}
    assert read.ids == vocabulary.prompt([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"reward": None}, "--reward is needed"),
        ({"data": None}, "--data is needed"),
        ({"reward": "number"}, "line 1: `number` needs the right answer"),
        ({"reward": "number", "text_field": "prompt+letter"}, "its answer 'z' holds no number"),
        ({"reward": "absent.py:f"}, "absent.py"),
        ({"seq_len": 4}, "Raise --seq-len"),
        ({"processes": 2}, "one device"),
    ],
)
def test_what_cannot_work_is_refused_before_training(flags, workspace, changes, cause):
    assert cause in refusal("train_grpo", **flags | changes)
    assert not list(workspace.runs.glob("*/config.json"))


@pytest.mark.parametrize("share", [0.02, 0.3])
def test_the_paired_interval_covers_the_truth(share):
    draws = np.random.default_rng(0).choice([1, -1, 0], (400, 100), p=[share, share / 2, 1 - 1.5 * share])
    intervals = np.array([paired_interval(gains, True) for gains in draws])
    assert ((intervals[:, 0] <= share / 2) & (share / 2 <= intervals[:, 1])).mean() > 0.93
    assert paired_interval(np.zeros(100), True) == pytest.approx((-0.019, 0.019), abs=1e-3)
