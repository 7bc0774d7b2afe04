"""generate answers a file into a file, and evaluate keeps what it marked."""

import csv
import json
import random
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import staticfire
from staticfire.data.chat.examples import Conversations, read_examples
from staticfire.data.flags import DataFlags
from staticfire.data.readers.sources import open_sources
from staticfire.grading import builtin
from tests.bases import pairs, refusal, save_base, stage, write_rows
from tests.features.preferences.test_train_dpo import preferences
from tests.features.routing.encoders import routes, write_sheet
from tests.running import QUICK, arguments, call, finish, start, summary, train, wait_for

SHORT = {"regex": "[=@a-c-][a-é ]{0,3}x", "seed": 3}


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def trained_on(path):
    flags = DataFlags(data=str(path))
    examples = read_examples(open_sources(flags, rows=True)[0], "", flags, Conversations(), None)
    return [[turn["content"] for turn in example] for example in examples]


def test_rows_keep_their_columns_and_their_order_in_every_format(bases, tmp_path):
    (prompts := tmp_path / "prompts.jsonl").write_text(
        '{"id": 12345678901234567.10, "text": "=1+1", "tags": ["é"], "completion": "old"}\n'
        '{"id": -5, "text": "", "tags": [], "completion": "older"}\n'
        + "".join(
            json.dumps({"id": at, "text": f"valve\u2028{at}", "tags": None, "label": 0}) + "\n" for at in range(20)
        ),
        encoding="utf-8",
    )
    outs = {ending: tmp_path / f"out.{ending}" for ending in ("jsonl", "json", "csv", "tsv", "parquet")}
    ran = [stage("generate", model=bases(), prompts=prompts, out=out, batch=2, **SHORT) for out in outs.values()]
    assert (
        "'completion' is written as 'original_completion'" in ran[0].stderr and "1 row with no prompt" in ran[0].stderr
    )
    assert [bool(each.result["new_tokens"]) for each in ran] == [True] + [False] * 4, "they are answered once"

    rows = lines_of(outs["jsonl"])
    assert list(rows[0]) == ["id", "text", "tags", "original_completion", "completion", "finish_reason"]
    assert "12345678901234567.10" in outs["jsonl"].read_text(encoding="utf-8")
    assert (rows[1]["completion"], rows[1]["finish_reason"]) == (None, "no_prompt")
    assert rows[7]["completion"] == staticfire.load(bases()).generate(rows[7]["text"], **SHORT | {"seed": 10}).text
    assert json.loads(outs["json"].read_bytes()) == rows
    assert pq.read_table(outs["parquet"])["completion"].to_pylist() == [row["completion"] for row in rows]

    with outs["csv"].open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert (table[0]["text"], table[0]["tags"], table[1]["id"]) == ("'=1+1", '["é"]', "-5")
    assert not any(row["completion"].startswith(tuple("=@-")) for row in table)
    assert any(row["completion"].startswith(tuple("=@-")) for row in rows[2:])
    expected = [[row["text"], row["completion"]] for row in rows if row["completion"]]
    assert all(trained_on(out) == expected for out in outs.values())


def test_conversations_are_answered_whole_and_training_leaves_out_what_was_cut(bases, tmp_path):
    turns = [
        {"role": "system", "content": "Go."},
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "old"},
    ]
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"messages": turns}] * 12)
    flags = {"model": bases(), "prompts": prompts, "regex": "a|b{9}", "max_new_tokens": 3}
    result = stage("generate", out=tmp_path / "out.jsonl", **flags).result
    assert 0 < result["cut"] < 12 and "training leaves those out" in summary(result)
    assert trained_on(result["out"]) == [["Go.", "a", "a"]] * (12 - result["cut"])
    shown = stage("generate", **flags).result["generations"]
    assert [each["completion"] for each in shown] == [row["completion"] for row in lines_of(result["out"])]


def test_no_file_is_lost_and_a_bad_row_is_refused_before_any_answer(bases, tmp_path, workspace):
    prompts = write_rows(tmp_path / "prompts.jsonl", pairs(3))
    flags = {"model": bases(), "prompts": prompts, "max_new_tokens": 2}
    (out := tmp_path / "mine.csv").write_text("mine")
    assert "is not as generate left it" in refusal("generate", out=out, **flags)
    assert "is among the --prompts" in refusal("generate", out=prompts, replace=True, **flags)
    assert "names no format" in refusal("generate", out=tmp_path / "out.docx", **flags)
    write_rows(long := tmp_path / "long.jsonl", [*pairs(300), {"prompt": "1" * 200}])
    assert "long.jsonl, line 301" in refusal("generate", out=out, replace=True, **flags | {"prompts": long})
    assert out.read_text() == "mine" and not list(workspace.home.rglob("0*.jsonl"))
    stage("generate", out=out, replace=True, **flags)
    stage("generate", out=out, seed=1, **flags)
    assert len(call("clean", "--local", "--yes").result["removed"]) == 2


def test_a_dry_run_prices_the_file_and_a_cap_pauses_it(bases, tmp_path, monkeypatch):
    flags = {
        "model": bases(),
        "prompts": write_rows(tmp_path / "prompts.jsonl", pairs(40)),
        "out": tmp_path / "out.jsonl",
    }
    flags |= {"choices": "a,b", "batch": 1}
    result = staticfire.generate(dry_run=True, **flags)
    assert (result.rows, result.new_tokens, len(result.samples)) == (40, 80, 8)
    assert all(0 < plan.usd[0] <= plan.usd[1] for plan in result.plans) and not flags["out"].exists()

    with monkeypatch.context() as patch:
        ticks = iter(range(10**9))
        patch.setattr(time, "time", lambda: 1e9 + 100 * next(ticks))
        paused = stage("generate", gpu="L4", max_usd=1, **flags).result
    assert (paused["status"], 0 < paused["rows_done"] < 40, flags["out"].exists()) == ("paused", True, False)
    assert f"Resuming after {paused['rows_done']} rows" in stage("generate", **flags).stderr
    assert len(lines_of(flags["out"])) == 40


@pytest.mark.slow
def test_a_job_that_is_killed_at_random_moments_ends_with_the_file_of_an_unbroken_one(bases, tmp_path, workspace):
    flags = {"model": bases(), "prompts": write_rows(tmp_path / "prompts.jsonl", pairs(240)), "max_new_tokens": 12}
    flags |= {"batch": 2, "precision": "bf16"}
    whole = finish(start("generate", *arguments(out=tmp_path / "whole.csv", **flags), home=tmp_path / "other"))
    generator, folder = random.Random(0), workspace.cache / "generations"
    for kill in range(3):
        before = len(list(folder.glob("*/*.jsonl")))
        process = start("generate", *arguments(out=tmp_path / "out.csv", **flags))
        wait_for(lambda before=before: len(list(folder.glob("*/*.jsonl"))) > before)
        time.sleep(generator.random() * whole.result["seconds"] / 8)
        process.kill()
        process.communicate()
        if kill == 1:  # as a volume may keep half of a file
            (last := max(folder.glob("*/*.jsonl"))).write_bytes(last.read_bytes()[:-9])
    assert not (tmp_path / "out.csv").exists()
    assert "Resuming after" in finish(start("generate", *arguments(out=tmp_path / "out.csv", **flags))).stderr
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()


@pytest.mark.parametrize(
    ("answer", "reference", "mark"),
    [
        ('{"b": [1.0, {"c": "\\u00e9"}], "a": null}', '{"a":null,"b":[1,{"c":"é"}]}', 1),
        ('<think>{}</think>```json\n{"a": 1e2}\n```', '{"a": 100}', 1),
        ('{"a": true}', '{"a": 1}', 0),
        ('{"a": "1"}', '{"a": 1}', 0),
        ('{"a": 1, "b": {}}', '{"a": 1}', 0),
        ("[1, 2]", "[2, 1]", 0),
        ("12345678901234567891", "12345678901234567890", 0),
        ('{"a": 1', '{"a": 1}', 0),
        ("NaN", "NaN", 0),
    ],
)
def test_json_compares_as_json(answer, reference, mark):
    assert builtin.json(answer, reference) == mark


def test_evaluate_keeps_every_row_scores_each_field_and_reports_the_wrong_ones(bases, pairs_file, tmp_path):
    stage("train_sft", base=bases(), data=pairs_file, run="r", steps=1, **QUICK)
    rows = [{"prompt": f"<b>{at}</b>", "answer": {"kind": "x", "at": {"n": at % 4}}} for at in range(8)]
    flags = {"run": "r", "data": write_rows(tmp_path / "test.jsonl", rows), "metric": "json"}
    result = stage(
        "evaluate", json_schema=json.dumps({"const": {"at": {"n": 1}, "kind": "x"}}), logprobs=True, **flags
    ).result
    assert result["metrics"]["accuracy"] == 0.25
    assert result["fields"] == {"(valid JSON)": [1, 1], "kind": [1, 1], "at.n": [0.25, 0.25]}
    saved = lines_of(result["answers"])
    assert [(row["prompt"], row["mark"]) for row in saved] == [(f"<b>{at}</b>", at % 4 == 1) for at in range(8)]
    assert saved[0]["logprobs"][0]["token"] == "{"
    call("report", "--out", page := tmp_path / "report.html")
    assert [f"&lt;b&gt;{at}&lt;" in page.read_text() for at in range(4)] == [True, False, True, True]
    bad = write_rows(tmp_path / "bad.jsonl", [{"prompt": "a", "answer": "{'a': 1}"}])
    assert "is not valid JSON" in refusal("evaluate", **flags | {"data": bad})


def test_a_rival_answers_the_same_rows_in_its_own_template(bases, pairs_file, tmp_path):
    flags = {"data": pairs_file, "all_weights": True, "steps": 60, "batch": 8, "lr": 0.01}
    stage("train_sft", base=save_base(tmp_path / "gpt2", "gpt2"), run="rival", **flags)
    stage("train_sft", base=bases(), run="r", **flags | {"steps": 1})
    marking = {"data": write_rows(tmp_path / "test.jsonl", pairs(30, seed=5)), "metric": "exact", "max_new_tokens": 12}
    alone = stage("evaluate", run="rival", **marking).result["metrics"]["accuracy"]
    result = stage("evaluate", run="r", against="rival", **marking).result
    assert result["metrics"]["base_accuracy"] == alone > 0.3
    assert result["interval"][0] < -alone < result["interval"][1] < 0 and "the model is worse" in summary(result)
    assert "kept only as tokens" in refusal("evaluate", run="r", against="rival", metric="exact")

    by_loss = stage("evaluate", run="r", against="rival", data=marking["data"]).result
    theirs = stage("evaluate", run="rival", data=marking["data"]).result["metrics"]["ar_bits_per_byte"]
    assert by_loss["metrics"]["against_bits_per_byte"] == pytest.approx(theirs) and by_loss["interval"][0] > 0
    assert stage("evaluate", run="r", against="r").result["interval"] == [0, 0]


@pytest.mark.slow
def test_routers_preference_models_and_other_tokenizers_are_compared_too(bases, text_file, tmp_path):
    pairs = write_rows(tmp_path / "preferences.jsonl", preferences(40))
    stage("train_dpo", base=bases(), data=pairs, run="liked", steps=3)
    result = stage("evaluate", run="liked", against=bases()).result
    assert result["against_value"] == result["metrics"]["base_likelihood_accuracy"]

    sheet = write_sheet(tmp_path / "routes.csv", routes(30))
    for run, steps in (("a", 1), ("b", 3)):
        stage("train_router", base=bases(), data=sheet, run=run, steps=steps)
    test = write_sheet(tmp_path / "test.csv", routes(10, seed=1))
    theirs = stage("evaluate", run="b", data=test, encoder="none").result["metrics"]["hit_at_1"]
    assert stage("evaluate", run="a", against="b", data=test, encoder="none").result["against_value"] == theirs
    assert "another kind of model" in refusal("evaluate", run="a", against="liked")

    for run, size in (("small", 280), ("large", 320)):
        train(text_file, run=run, steps=2, vocab_size=size)
    own = stage("evaluate", run="large").result["metrics"]["ar_bits_per_byte"]
    compared = stage("evaluate", run="small", against="large").result["metrics"]
    assert compared["against_bits_per_byte"] == pytest.approx(own, rel=0.02)
