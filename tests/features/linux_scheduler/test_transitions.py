"""Reading, preparing and recording transitions."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from staticfire.config.errors import InputError
from staticfire.features.linux_scheduler import episodes
from staticfire.features.linux_scheduler.prompts import (
    NUMBERS,
    DecilePrompt,
    decile_edges,
    of_template,
    outcome_text,
    parse_action,
    parse_outcome,
)
from staticfire.features.linux_scheduler.transition_folder import OTHERS, RATIOS, WINDOW, TransitionFolder
from staticfire.features.linux_scheduler.transitions import (
    EXEC,
    FEATURES,
    SPLITS,
    WAIT,
    TransitionSet,
    log_ratios,
    plain,
    symlog,
)
from tests.bases import refusal, stage, write_rows
from tests.running import finish, start, wait_for
from tests.systems import write_system

measurable = pytest.mark.skipif(
    sys.platform != "linux" or not Path("/proc/self/schedstat").exists() or os.nice(0) > 0,
    reason="needs Linux's scheduler statistics, and nice 0",
)


def read(folder):
    return TransitionFolder.find(str(folder)).read()


def rows_of(folder, split):
    return [json.loads(line) for line in (folder / f"{split}.jsonl").read_text().splitlines()]


def with_ratios(folder, count=400):
    """The made-up system as the recorder would write it. The other tasks' wait moves a tenth as much as the task's."""
    write_system(folder, count, settings={WINDOW: 20})
    for split in SPLITS:
        rows = rows_of(folder, split)
        for row in rows:
            row["state"][WAIT] *= 100
            row["next_state"][WAIT] *= 100
            row |= {RATIOS[0]: 0.5, RATIOS[1]: log_ratios(row["state"][WAIT], row["next_state"][WAIT]) / 10}
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


def raw_row(time, **more):
    def observed(at):
        return {"features": [1000 * at + place for place in range(24)], "timestamp": at, "pid": 7, "cpu": 2}

    return {
        "state_t": observed(time),
        "action": time % 3 / 2 - 0.5,
        "reward": 0,
        "state_t_next": observed(time + 1),
    } | more


def test_features_are_found_by_name(tmp_path):
    usual, mixed = (
        read(write_system(tmp_path / "a")),
        read(write_system(tmp_path / "b", names=["new", *FEATURES[::-1]])),
    )
    np.testing.assert_array_equal(usual.train.states_NF, mixed.train.states_NF)
    np.testing.assert_array_equal(usual.test.next_NF, mixed.test.next_NF)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"state": [1, 2]}, "line 2: `state` must be an array of 10 numbers"),
        ({"next_state": [float("nan")] * 10}, "`next_state`'s cpu is nan"),
        ({"state": [1e9] * 10}, r"exec_ns is 1e\+09. Give it as sign"),
        ({"action": "0.5"}, "`action` is '0.5'"),
        ({"action": True}, "`action` is True"),
        ({"action": 2}, "must be from -1 to 1"),
        ({OTHERS: []}, OTHERS),
        ({RATIOS[0]: "1"}, RATIOS[0]),
        (dict.fromkeys(RATIOS, 1), "11 of 12 rows lack run_log_ratio"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, cause):
    first = rows_of(folder := write_system(tmp_path, 8), "val")[0]
    write_rows(folder / "val.jsonl", [first, first | change])
    with pytest.raises(InputError, match=cause):
        read(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("test.jsonl", None, "it lacks test.jsonl"),
        ("test.jsonl", "", "has no rows"),
        ("preprocessing_config.json", "{", "not valid JSON"),
        ("preprocessing_config.json", json.dumps({"feature_names": FEATURES[1:]}), "not so for cpu"),
        ("preprocessing_config.json", json.dumps({"feature_names": FEATURES, "model": "a/b"}), "write the base as"),
        ("preprocessing_config.json", json.dumps({"feature_names": FEATURES, "format_version": 2}), "Upgrade"),
        ("preprocessing_config.json", json.dumps({"feature_names": FEATURES, WINDOW: 0}), "must be from 1 to"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, name, content, cause):
    path = write_system(tmp_path, 8) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path)


def test_raw_rows_are_picked_logged_and_split_in_time(tmp_path):
    raw = write_rows(
        tmp_path / "raw.jsonl", [raw_row(time) for time in np.random.default_rng(0).permutation(100).tolist()]
    )
    assert stage("prepare_transitions", data=raw, out=tmp_path / "out", dry_run=True).result["rows"]["test"] == 10
    assert not (tmp_path / "out").exists()
    stage("prepare_transitions", data=raw, out=tmp_path / "out", base="me/base")
    first, data = rows_of(tmp_path / "out", "train")[0], read(tmp_path / "out")
    assert first["state"] == [0, 1, 2, 3, *symlog([4, 5, 6]), 7, 12, 23]
    assert (first["pid"], first["cpu"], TransitionFolder.find(str(tmp_path / "out")).base) == (7, 2, "me/base")
    assert data.train.next_NF[:, WAIT].max() < data.val.states_NF[:, WAIT].min()
    assert data.val.next_NF[:, WAIT].max() < data.test.states_NF[:, WAIT].min()
    assert "has a preprocessing_config.json already" in refusal("prepare_transitions", data=raw, out=tmp_path / "out")


def test_an_episode_stays_in_one_split(tmp_path):
    raw = write_rows(tmp_path / "raw.jsonl", [raw_row(time, episode=time % 7) for time in range(70)])
    stage("prepare_transitions", data=raw, out=tmp_path / "out")
    assert [len({row["episode"] for row in rows_of(tmp_path / "out", split)}) for split in SPLITS] == [5, 1, 1]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [([raw_row(0), raw_row(1)], "too few for three splits"), ([raw_row(0, state_t=[1] * 10)], "must have 24 numbers")],
)
def test_bad_raw_rows_write_nothing(tmp_path, rows, cause):
    assert cause in refusal("prepare_transitions", data=write_rows(tmp_path / "a.jsonl", rows), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_short_windows_change_survives_the_world_models_text():
    state = np.array([1, 120, 120, 120, *symlog([3e13, 9e14, 5]), 4, 12, 2114.4])
    after = np.array([1, 133, 133, 133, *symlog([3e13 + 7e6, 9e14 - 2e8, 5]), 4, 9, 5170])
    parsed, others = parse_outcome(state, outcome_text(state, after, -770.9))
    np.testing.assert_allclose(plain(parsed) - plain(state), plain(after) - plain(state), rtol=0.01, atol=1e-9)
    assert (others, parse_outcome(state, "cpus 1 cpu")) == (-771, None)
    assert list(map(parse_action, [" -0.60", "3", "0.5 or 1", "nan", "", "٣"])) == [-0.6, 3, None, None, None, None]


def test_ratios_and_the_window_survive_the_workspace_and_other_data_keeps_its_format(tmp_path):
    (data := read(with_ratios(tmp_path / "new", 8))).write(tmp_path)
    back = TransitionSet.read(tmp_path)
    np.testing.assert_array_equal(
        (back.val + back.test)[[1, 2]].log_ratios_N2, (data.val + data.test).log_ratios_N2[1:3]
    )
    assert (back.window_ms, back.train.log_ratios_N2[0, 0]) == (20, 0.5)
    read(write_system(tmp_path / "old", 8)).write(tmp_path)
    facts = json.loads((tmp_path / "transitions.json").read_text())
    assert facts == {"format_version": 1, "feature_names": list(FEATURES), "recorded": False, "has_others": False}


def test_a_state_is_a_digit_for_each_feature_and_an_action_is_a_letter():
    assert decile_edges(np.arange(100.0)) == [9.5, 19.5, 29.5, 39.5, 49.5, 59.5, 69.5, 79.5, 89.5]
    assert (decile_edges(np.array([2.0] + [30.0] * 99)), decile_edges(np.ones(5))) == ([16], [])
    prompt, state = DecilePrompt({"wt_us": decile_edges(np.arange(100.0)), "csw": [16]}), np.full(10, 42.0)
    assert [prompt.asking(state * each)[0]["content"] for each in (1, -1, 1e9)] == [
        f"wt_us csw:{digits}" for digits in ("41", "00", "91")
    ]
    assert [prompt.answer(action) for action in (-1, -0.62, 0, 1)] == ["A", "E", "K", "U"]
    assert list(map(prompt.parse, ["E", " U", "V", "0", "AB", ""])) == [-0.6, 1, None, None, None, None]
    assert (of_template(prompt.template(60)), of_template("{{ messages }}")) == ((prompt, 60), (NUMBERS, None))


def children_of(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


@pytest.mark.slow
@measurable
def test_a_recording_renices_only_its_children_and_shows_the_actions_effect(tmp_path, monkeypatch):
    changed, renice = set(), os.setpriority
    monkeypatch.setattr(os, "setpriority", lambda kind, pid, nice: (changed.add(pid), renice(kind, pid, nice)))
    rows = [row for number in range(20) for row in episodes.recorded_rows(number, 0, 0.06)]
    assert changed == {row["pid"] for row in rows}
    assert not [pid for pid in changed if Path(f"/proc/{pid}").exists()]
    assert all(row["next_state"][2] == 120 + episodes.nice_of(row["action"]) for row in rows)
    assert all(row["next_state"][EXEC] > row["state"][EXEC] for row in rows)
    first = [row for row in rows if row["episode"] == 0]
    before, after = (plain(np.array([row[key] for row in first])) for key in ("state", "next_state"))
    runs = log_ratios(before[:, EXEC] / 1000, (after - before)[:, EXEC] / 1000)
    expected = runs.sum(), log_ratios(before[1:, WAIT], after[1:, WAIT]).sum()
    assert [first[0][key] for key in RATIOS] == pytest.approx(expected, abs=1e-3), "the counters start with the window"
    ranks = np.array([[row["action"], row["next_state"][WAIT]] for row in rows]).argsort(0).argsort(0)
    assert np.corrcoef(ranks.T)[0, 1] > 0.2


@measurable
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_recording_leaves_no_process(tmp_path, number):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    process = start("record_transitions", "--seconds", 100, "--out", tmp_path / "out")
    children = wait_for(lambda: len(found := children_of(process.pid)) > 2 and found)
    process.send_signal(number)
    ran = finish(process)
    wait_for(lambda: not any(map(alive, children)))
    if number == signal.SIGTERM:
        assert (ran.status, read(tmp_path / "out").recorded, read(tmp_path / "out").has_others) == (143, True, True)
