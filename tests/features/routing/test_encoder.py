"""A router with a sentence encoder: training it, asking it without torch, and exporting it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import staticfire
from staticfire.features.routing.encoder import SentenceEncoder
from staticfire.features.routing.encoder_files import OnnxEncoder, of_like_length
from staticfire.features.routing.linear import Ridge
from staticfire.features.routing.router import Router
from staticfire.features.routing.rows import TrainingRows
from tests.bases import refusal, stage
from tests.cli.test_listing import Page
from tests.features.routing.encoders import WORDS, routes, save_encoder, write_sheet
from tests.running import ROOT, call, finish, start, summary

TEXTS = ["the rocket burns fuel", "under", "[SEP] is text, and so is café " * 2]


@pytest.fixture(scope="module")
def trained(encoder, tmp_path_factory):
    home = tmp_path_factory.mktemp("encoded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATICFIRE_HOME", str(home))
        flags = {"data": write_sheet(home / "routes.csv", routes(40)), "encoder": encoder, "lr": 0.003}
        return stage("train_router", run="r", ckpt_every=10, **flags).result | {"flags": flags}


@pytest.fixture
def model(trained, monkeypatch):
    monkeypatch.setenv("STATICFIRE_HOME", trained["model"].removesuffix("/runs/r/model"))
    return Path(trained["model"])


def test_fine_tuning_lowers_the_loss_and_evaluate_shows_the_frozen_encoder(trained, model, tmp_path):
    losses = [row["encoder_val_loss"] for row in map(json.loads, (model.parent / "metrics.jsonl").open())]
    assert losses[-1] < 0.8 * losses[0]
    held_out = stage("evaluate", run="r")
    assert held_out.result["metrics"]["frozen_mrr"] == trained["metrics"]["frozen_mrr"]
    assert "too few to say which router is better" in summary(held_out.result)

    (tmp_path / "off.txt").write_text("zq xv 17\n9 9 9 9\n", encoding="utf-8")
    data = write_sheet(tmp_path / "test.csv", routes(20, seed=1))
    result = stage("evaluate", run="r", data=data, off_topic=tmp_path / "off.txt").result
    assert list(result["methods"]) == ["combined", "encoder", "tfidf", "bm25", "frozen"]
    assert (result["metrics"]["encoder_hit_at_1"], result["calibrated"], result["off_topic_rows"]) == (1, True, 2)
    assert result["metrics"]["off_topic_auroc"] > 0.95
    assert [result["thresholds"][-1][name] for name in ("answered", "precision", "off_topic_refused")] == [1, 1, 1]
    call("report", "r", "--out", tmp_path / "out.html")
    assert "Frozen encoder" in Page(tmp_path / "out.html").text


def test_the_finished_router_learns_the_rows_that_were_split_off_and_no_given_ones(trained, model, tmp_path):
    def rows(folder):
        return len(Ridge.read(folder).arrays["landmarks"]) - len(WORDS)  # each slug's own words are one more

    held_out = stage("evaluate", run="r").result["rows"]
    assert (rows(model), rows(model / "without_held_out")) == (200, 200 - held_out)
    given = write_sheet(tmp_path / "val.csv", [("a rocket under the engine", "valve")])
    assert rows(Path(stage("train_router", val_data=given, steps=1, **trained["flags"]).result["model"])) == 200


def test_onnx_and_sentence_transformers_agree_and_the_frozen_encoder_comes_back(model, encoder):
    from sentence_transformers import SentenceTransformer

    tuned = SentenceTransformer(str(model / "encoder")).encode(TEXTS[:2], normalize_embeddings=True)
    frozen = SentenceTransformer(str(encoder)).encode(TEXTS[:2], normalize_embeddings=True)
    np.testing.assert_allclose(OnnxEncoder(model).encode(TEXTS)[:2], tuned, atol=1e-5)
    np.testing.assert_allclose(SentenceEncoder.frozen_of(model).encode(TEXTS)[:2], frozen, atol=1e-5)
    assert np.abs(tuned - frozen).max() > 0.05
    assert SentenceEncoder(encoder).read(TEXTS)[2].count(2) == 1  # only the last is the special token


def test_route_answers_standard_input_line_by_line_without_torch(model):
    program = "import sys, local_runner; status = local_runner.main(); print({*sys.modules} & {'torch', 'sklearn'})"
    command = [sys.executable, "-c", program, "route", "--run", "r", "--queries", "-", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as process:
        for line, slug in [("\ufeffa rocket café\r\n", "<b>é"), (" \n", None), ("the engine under\n", "valve")]:
            process.stdin.write(line.encode())
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["slug"] == slug  # before the next line is written
        result, imported = process.communicate()[0].decode().splitlines()
    assert (json.loads(result)["status"], imported) == ("finished", "set()")


def test_route_chooses_a_threshold_and_names_what_the_router_lacks(model):
    result = stage("route", run="r", query="zq xv 17", wanted_precision=0.95).result
    assert (result["abstained"], 0.2 < result["threshold"] < 1) == (True, True)
    assert "reads only so many" in stage("route", run="r", query="rocket " * 50).stderr
    assert "has no language model" in refusal("route", run="r", query="a", method="model")
    assert "undoes its calibration" in refusal("route", run="r", query="a", wanted_precision=0.9, tfidf_weight=1)
    assert "Use route" in refusal("generate", run="r", prompt="a")
    assert "Drop --gguf" in refusal("export", run="r", gguf="F16")


@pytest.mark.parametrize(("device", "first"), [("auto", "DmlExecutionProvider"), ("cpu", "CPUExecutionProvider")])
def test_route_takes_the_provider_that_onnxruntime_lists_first(model, monkeypatch, device, first):
    import onnxruntime

    listed = ["AzureExecutionProvider", "DmlExecutionProvider", "CPUExecutionProvider"]
    real, asked = onnxruntime.InferenceSession, []

    def session(path, options, providers):
        asked.append((providers[0], options.enable_mem_pattern))
        return real(path, options, providers[-1:])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    assert stage("route", run="r", query="the engine under", device=device).result["slug"] == "valve"
    assert asked == [(first, device == "cpu")]


@pytest.mark.slow
def test_a_published_router_is_asked_by_its_name_on_the_hub(model, hub):
    assert finish(start("export", "--run", "r", "--publish", "me/router")).status == 0
    ran = finish(start("route", "--model", "me/router", "--query", "the engine under"))
    assert ran.result.get("slug") == "valve", ran.stderr


def test_an_export_and_a_checkpoint_route_too(model, tmp_path):
    stage("export", run="r", out=tmp_path / "out")
    assert staticfire.load(tmp_path / "out").route(TEXTS) == Router.load(model).route(TEXTS)
    assert "text-classification" in (tmp_path / "out" / "README.md").read_text()
    assert stage("route", run="r", checkpoint=30, query="the engine under").result["slug"] == "valve"


def test_a_paused_run_resumes_to_the_same_weights_without_its_files(trained, model):
    assert stage("train_router", run="paused", pause_at=0.5, **trained["flags"]).result["status"] == "paused"
    resumed = Path(stage("train_router", run="paused").result["model"])
    for name in ("model.safetensors", "ridge.safetensors", "combination.json"):
        assert (resumed / name).read_bytes() == (model / name).read_bytes()
    assert "different recipe" in refusal("train_router", run="r", encoder=model / "encoder")


@pytest.mark.slow
def test_a_language_model_joins_the_encoder_and_is_left_out_where_it_adds_nothing(bases, tmp_path):
    flags = {"data": write_sheet(tmp_path / "a.csv", routes(40)), "encoder": save_encoder(tmp_path / "e", "mpnet")}
    trial = stage("train_router", base=bases(), dry_run=True, **flags).result["trial"]
    assert "the sentence encoder and then the language model" in trial
    model = stage("train_router", base=bases(), run="r", steps=2, **flags).result["model"]
    assert Router.load(model).methods == ["combined", "encoder", "model", "probe", "tfidf", "bm25"]
    assert Router.load(model, only="combined").writer is None
    assert {stage("route", run="r", query="a café", method=m).result["slug"] for m in ("model", "encoder")} <= {*WORDS}
    stage("export", run="r", out=tmp_path / "out")
    assert stage("route", model=tmp_path / "out", query="the rocket burns café").result["slug"] == "<b>é"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.json"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "can run code"),
        (lambda folder: (folder / "modules.json").write_text('[{"type": "mine.Pool"}]'), "code of its own, mine.Pool"),
    ],
)
def test_a_folder_that_is_no_plain_encoder_is_refused(tmp_path, change, cause):
    change(folder := save_encoder(tmp_path / "encoder"))
    assert cause in refusal("train_router", data=write_sheet(tmp_path / "a.csv", routes(4)), encoder=folder)


def test_calibration_rows_occur_once_and_leave_every_slug_a_row():
    given = [*((f"q {n}", "ab"[n % 2]) for n in range(40)), ("Q  0", "b"), ("alone", "c")]
    rows = TrainingRows.of(given, [("c", "c")], 0.5)
    queries, slugs = rows.pairs(rows.calibration_Q)
    assert (slugs.count("a"), slugs.count("b"), slugs.count("c")) == (10, 10, 0)
    assert not {"q 0", "Q  0"} & set(queries)


def test_rows_of_like_length_share_a_pass():
    assert of_like_length([[0] * n for n in (10, 2, 11, 2, 2, 30)], 22, 1.2) == [[1, 3, 4], [0, 2], [5]]
