"""A router whose language model writes the slug: training it, route, and its evaluation."""

import numpy as np
import pytest
import torch

from staticfire.config.errors import InputError
from staticfire.features.routing import trie
from staticfire.features.routing.router import Router
from staticfire.features.routing.rows import as_answer
from staticfire.models.causal.model import CausalModel
from tests.bases import refusal, stage, write_rows
from tests.cli.test_listing import Page
from tests.features.routing.encoders import WORDS, routes, write_sheet
from tests.running import call, summary


@pytest.fixture(scope="module")
def trained(bases, tmp_path_factory):
    home = tmp_path_factory.mktemp("router")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATICFIRE_HOME", str(home))
        data = write_sheet(home / "routes.csv", routes(30))
        return stage("train_router", data=data, base=bases(), run="r", lr=0.01, epochs=10).result


@pytest.fixture
def router_home(trained, monkeypatch):
    monkeypatch.setenv("STATICFIRE_HOME", trained["model"].removesuffix("/runs/r/model"))


@torch.no_grad()
@pytest.mark.parametrize("rows_in_a_pass", [256, 3])
def test_the_scores_are_those_of_decoding_token_by_token_under_the_trie(bases, monkeypatch, rows_in_a_pass):
    monkeypatch.setattr(trie, "_ROWS_IN_A_PASS", rows_in_a_pass)
    model, slugs = CausalModel.load(bases()), [*WORDS, "valve a", "valve b", "x1", "x2", "y1", "y2"]
    paths = [[*model.vocabulary.encode(as_answer(slug)), model.vocabulary.special.eos] for slug in slugs]
    prompts, expected = [[1, 50, 60], [1, 50, 70, 80, 90], [1, 50, 60]], np.zeros((3, len(slugs)))
    for (row, prompt), (column, path) in ((a, b) for a in enumerate(prompts) for b in enumerate(paths)):
        logits = model.causal_logits(prompt + path[:-1], len(path))
        for depth, token in enumerate(path):
            allowed = list({other[depth] for other in paths if other[:depth] == path[:depth]})
            expected[row, column] += logits[depth, token] - logits[depth, allowed].logsumexp(0)
    scores = trie.Trie(slugs, model.vocabulary).log_probabilities(model.scorer, prompts)
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    np.testing.assert_allclose(np.exp(scores).sum(1), 1)
    # The probe is fitted on states from a shorter pass than the one that it is then given.
    tree, arguments = trie.Trie(slugs, model.vocabulary), (model.scorer, prompts, lambda: None)
    np.testing.assert_allclose(tree.states(*arguments), tree.read(*arguments)[1], atol=1e-4)


def test_a_router_learns_and_evaluate_compares_it_with_the_baselines(trained, router_home, tmp_path):
    held_out = stage("evaluate", run="r").result["metrics"]
    assert {name for name, _ in held_out.items() - trained["metrics"].items()} == {
        "calibration_error",
        "off_topic_auroc",
    }
    data = write_sheet(tmp_path / "test.csv", [*routes(8, seed=1), ("a rocket under", "new")], ("query", "slug"))
    ran = stage("evaluate", run="r", data=data)
    assert ran.result["metrics"]["hit_at_1"] == ran.result["metrics"]["hit_at_5"] == 40 / 41
    assert ran.result["metrics"]["model_hit_at_1"] > 0.7
    assert ran.result["metrics"]["probe_hit_at_1"] > 0.7
    assert list(ran.result["methods"]) == ["combined", "model", "probe", "tfidf", "bm25"]
    assert ran.result["confusions"] == [{"slug": "new", "routed_to": "valve", "count": 1}]
    assert "count as misses" in ran.stderr
    assert "too few to say which router is better" in summary(ran.result)
    call("report", "r", "--out", tmp_path / "out.html")
    page = Page(tmp_path / "out.html")
    assert ("Model alone" in page.text, "b" in dict(page.tags)) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_text", [True, False])
def test_a_router_without_an_encoder_is_compared_with_a_frozen_one(bases, encoder, tmp_path, keeps_text):
    data, test = write_sheet(tmp_path / "a.csv", routes(8)), write_sheet(tmp_path / "b.csv", routes(20, seed=1))
    flags = {} if keeps_text else {"calibration_share": 0}  # as in the first release
    model = stage("train_router", data=data, base=bases(), run="r", steps=1, **flags).result["model"]
    assert any(tmp_path.rglob("rows.json")) == keeps_text
    stage("train_router", data=data, encoder=encoder, run="own", steps=1)
    fitted = stage("evaluate", run="r", data=test, encoder=encoder).result["metrics"]["frozen_mrr"]
    assert fitted == pytest.approx(stage("evaluate", run="own", data=test).result["metrics"]["frozen_mrr"], abs=0.02)
    assert fitted > 0.9

    assert "lack the frozen encoder. Could not download" in stage("evaluate", run="r").stderr
    assert "frozen" not in stage("evaluate", run="r", encoder="none").stderr
    assert "a --run that has its data" in refusal("evaluate", model=model, data=test, encoder=encoder)
    assert "its own encoder" in refusal("evaluate", run="own", encoder=encoder)
    assert "no router. Drop --off-topic" in refusal("evaluate", model=bases(), data=test, off_topic=test)


def test_route_returns_real_slugs_in_order_and_can_abstain(router_home, tmp_path):
    result = stage("route", run="r", query="a rocket  slowly", top_k=99).result
    scores = [route["score"] for route in result["routes"]]
    assert (result["slug"], {route["slug"] for route in result["routes"]}) == ("pump_stops", set(WORDS))
    assert (scores, sum(scores)) == (sorted(scores, reverse=True), pytest.approx(1))
    (tmp_path / "queries.txt").write_text("the engine café\n\n" + "§ " * 300, encoding="utf-8")
    ran = stage("route", run="r", queries=tmp_path / "queries.txt", top_k=2, threshold=0.9, method="tfidf")
    assert [(r["slug"], r["abstained"], len(r["routes"])) for r in ran.result["results"]] == [
        ("<b>é", False, 2),
        (None, True, 2),
    ]
    assert "The model reads only" in stage("route", run="r", queries=tmp_path / "queries.txt").stderr
    assert "is blank" in refusal("route", run="r", query=" ")


def test_an_exported_router_routes_alike(trained, router_home, tmp_path, bases):
    stage("export", run="r", out=tmp_path / "out")
    first, second = (Router.load(folder).scores(["the fuel"]) for folder in (trained["model"], tmp_path / "out"))
    np.testing.assert_allclose(first["combined"], second["combined"], atol=1e-4)
    assert "is no router" in refusal("route", model=bases(), query="a")
    with pytest.raises(InputError, match="not blank"):
        Router.load(trained["model"]).route([""])


def test_spreadsheets_as_people_save_them_are_one_run_and_every_slug_is_trained(bases, tmp_path):
    rows = [*routes(4), *((f"rare {n}", str(n)) for n in range(30))]
    padded = [("", ""), *((f" {query}", f"{slug} ") for query, slug in rows)]
    files = [
        write_sheet(tmp_path / "a.csv", rows),
        write_sheet(tmp_path / "b.csv", padded, (" Query", "LABEL"), "utf-8-sig", delimiter=";"),
        write_sheet(tmp_path / "c.tsv", [row[::-1] for row in rows], ("slug", "text"), "utf-16", delimiter="\t"),
        write_rows(tmp_path / "d.jsonl", [{"text": q, "label": int(s) if s.isdigit() else s} for q, s in rows]),
    ]
    results = [stage("train_router", data=file, base=bases(), steps=1).result for file in files]
    assert len({result["run"] for result in results}) == 1
    assert len(Router.load(results[0]["model"]).slugs) == 35
    named = write_sheet(tmp_path / "e.csv", routes(4), ("Frage", "Ziel"))
    stage("train_router", data=named, base=bases(), query_field="frage", slug_field="ziel", dry_run=True)


@pytest.mark.parametrize(
    ("header", "rows", "cause"),
    [
        (("a", "b"), [("x", "y")], "--query-field and --slug-field"),
        (("text", "label", "category"), [("x", "y", "z")], "Choose with"),
        (("text", "label"), [("x", "y"), ("z", "")], "line 3: the slug is empty"),
        (("text", "label"), [("x", "y"), ("z", "y")], "nothing to route"),
        (("text", "label"), [("x", "a-b"), ("y", "a-b"), ("z", "a_b")], "are the same words"),
        (("text", "label"), [("x", "y"), ("z", "w")], "too few different prompts"),
    ],
)
def test_rows_that_cannot_train_a_router_are_refused(bases, tmp_path, header, rows, cause):
    assert cause in refusal("train_router", data=write_sheet(tmp_path / "a.csv", rows, header), base=bases())
