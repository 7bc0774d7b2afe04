"""Several sources in one run."""

import shutil
from collections import Counter

import numpy as np
import pytest

import staticfire
from staticfire.cloud.command_line import read_command
from staticfire.cloud.stage import all_stages
from staticfire.config.errors import InputError
from staticfire.config.flags import build_config
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.order import Mixer
from staticfire.data.corpus.rows import rows_of
from staticfire.data.flags import DataFlags, Ingredient
from staticfire.data.prepare import prepare_corpus
from tests.bases import pairs, refusal, stage, write_rows
from tests.running import QUICK, SMALL_MODEL, call, prose, summary, train, training, weights


@pytest.fixture
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "web.txt").write_text(prose(12_000))
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code" / "a.py").write_text("\n".join(f"X_{n} = Y[{n * n}]" for n in range(400)))


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ({"data": ["a"]}, [("a", None)]),
        ({"data": ["a b", "year=2024", "it's"]}, [("a b", None), ("year=2024", None), ("it's", None)]),
        ({"mix": r"web/=3, 'my code'=1 C:\data\*.txt=0.5"}, [("web/", 3), ("my code", 1), (r"C:\data\*.txt", 0.5)]),
        ({"data": ["web", "code/"], "mix": "web/=75% code=25%"}, [("web/", 75), ("code", 25)]),
        ({"data": ["a", "b"], "mix": "3,1"}, [("a", 3), ("b", 1)]),
    ],
)
def test_the_ways_to_name_sources(flags, found):
    config = build_config(DataFlags, flags)
    assert (
        config.ingredients() == build_config(DataFlags, config.given()).ingredients() == [Ingredient(*f) for f in found]
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"mix": "a=3 b"}, "give every source a weight"),
        ({"mix": "a=0 b=1"}, "a weight is a number above 0"),
        ({"mix": "a=-1 b=1"}, "a weight is a number above 0"),
        ({"mix": "a=1.2.3 b=1"}, "a weight is a number above 0"),
        ({"mix": "a=50% b=0.5"}, "every weight as a percentage"),
        ({"data": ["a", "a"]}, "named twice"),
        ({"data": "c", "mix": "a=1 b=1"}, "must name every --data"),
        ({"data": ["a", "b"], "mix": "1 2 3"}, "must name every --data"),
        ({"data": list(map(str, range(33)))}, "1 to 32 sources"),
    ],
)
def test_a_mix_that_is_unclear_is_refused(flags, cause):
    with pytest.raises(InputError, match=cause):
        build_config(DataFlags, flags)


def test_no_command_line_lets_the_last_data_win():
    words = ["modal", "run", "modal_app.py::train_diffusion", "--data", "a", "--data=b"]
    assert read_command(words, all_stages()).flags["mix"] == "a b"
    assert "takes one --data" in call("evaluate", "--run", "r", "--data", "a", "--data", "b").result["error"]
    assert "reads one source" in call("train_world_model", "--data", "a", "--data", "b").result["error"]


def test_every_stretch_of_rows_has_the_sources_in_proportion_and_each_sources_rows_in_order():
    dealt = list(map(Mixer([0.5, 0.3, 0.2]).source_of, range(1000)))
    for start in range(0, 990, 7):
        assert Counter(source for source, _ in dealt[start : start + 10]) == {0: 5, 1: 3, 2: 2}
    assert [row for source, row in dealt if source == 1] == list(range(300))


def test_each_source_is_prepared_once_and_gives_its_share(sources, workspace, capsys):
    def shares(mix):
        corpus = prepare_corpus(DataFlags(mix=mix), workspace, 300, 16)
        rows = rows_of(corpus, 16, seed=1).training(5, 40).tokens_BT
        assert np.array_equal(rows, rows_of(corpus, 16, seed=1).training(5, 40).tokens_BT)
        return sum("=" in corpus.vocabulary().decode(row.tolist()) for row in rows)

    assert shares("web.txt=3 'my code'=1") == 10
    assert capsys.readouterr().err.count("Prepared") == 2
    assert shares("'my code'=4 web.txt=1") == 32
    assert "Prepared" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_mixed_run_reports_each_source_and_resumes_to_the_same_weights(sources, workspace, tmp_path):
    words = [*training("web.txt", steps=8, decay="linear", ckpt_every=4), "--data", "my code", "--mix", "1 3"]
    result = call(*words, "--run", "r").result
    web, code = Corpus.open(next(workspace.data.glob("mix-*"))).portions
    assert result["passes"] == {"web": 128 / web.train_tokens, "my-code": 384 / code.train_tokens}
    assert result["metrics"]["ar_bits_per_byte/web"] != result["metrics"]["ar_bits_per_byte/my-code"]
    assert f"  web: {result['metrics']['ar_bits_per_byte/web']:.3f} bits per byte, 0.0" in summary(
        result, "train_diffusion"
    )
    assert stage("evaluate", run="r", eval_tokens=256).result["metrics"]["ar_bits_per_byte"] > 0
    stage("export", run="r", out=tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "web.txt=1 'my code'=3" in card and str(tmp_path) not in card

    before = weights(workspace.runs / "r")
    for folder in (workspace.data, workspace.runs / "r/model", workspace.runs / "r/checkpoints/step_000000000008"):
        shutil.rmtree(folder)
    assert "Resuming from step 4" in stage("train_diffusion", run="r", **QUICK).stderr
    assert weights(workspace.runs / "r") == before
    assert "different recipe" in train(None, mix="web.txt=1 'my code'=1", run="r").result["error"]

    paths = [tmp_path / "web.txt", tmp_path / "my code"]
    dry = staticfire.train_diffusion(data=paths, mix="1 999", steps=2000, dry_run=True, **SMALL_MODEL)
    assert "my-code: Read and checked all" in dry.data["note"]
    assert any("times over my-code" in warning for warning in dry.warnings)


def test_conversations_mix_and_a_router_joins_its_sources(bases, tmp_path):
    short = write_rows(tmp_path / "short.jsonl", [{"prompt": f"a {n}", "response": "b"} for n in range(40)])
    long = write_rows(tmp_path / "long.jsonl", pairs(40))
    results = [stage("train_sft", base=bases(), mix=f"{short}={w} {long}=1", steps=2).result for w in (9, 0.1)]
    assert {"ar_bits_per_byte/short", "ar_bits_per_byte/long"} < results[0]["metrics"].keys()
    assert results[0]["tokens"] < results[1]["tokens"]

    files = [
        write_rows(tmp_path / f"{slug}.jsonl", [{"query": f"{slug} {n}", "slug": slug} for n in range(20)])
        for slug in "ab"
    ]
    ran = call("train_router", "--base", bases(), "--steps", 1, "--data", files[0], "--data", files[1])
    assert "to 2 slugs" in ran.stderr
    assert "cannot weigh them" in refusal("train_router", base=bases(), mix=f"{files[0]}=1 {files[1]}=2")
