"""The closed-form classifiers, how they are combined, and the figures made of them."""

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.kernel_ridge import KernelRidge

from staticfire.features.routing import linear
from staticfire.features.routing import linear as ridge
from staticfire.features.routing.combination import Combination
from staticfire.features.routing.evaluation import ranks, refusal_figures, routing_figures
from staticfire.features.routing.lexical import Lexical, ngrams_of
from staticfire.features.routing.linear import Ridge, log_softmax
from staticfire.features.routing.results import verdict
from tests.features.routing.encoders import WORDS, routes


def clusters(rows=60):
    generator, targets = np.random.default_rng(0), np.arange(rows) % 4
    points = generator.normal(size=(4, 8))[targets] + generator.normal(size=(rows, 8))
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32), targets


def test_leaving_a_row_out_gives_what_scikit_learn_fits_without_it():
    points, targets = clusters()
    left_out = Ridge.fit(points, targets, np.array([7]))[1]["encoder"]
    others = np.arange(60) != 7
    fitted = KernelRidge(alpha=0.1, kernel="rbf", gamma=1.5).fit(points[others], np.eye(4)[targets[others]])
    np.testing.assert_allclose(left_out, ridge._as_logarithms(fitted.predict(points[7:8])), atol=0.01)


def test_beyond_its_landmarks_it_adds_centroids(monkeypatch):
    monkeypatch.setattr(ridge, "_MOST_LANDMARKS", 12)
    monkeypatch.setattr(ridge, "_ROWS_AT_ONCE", 25)
    points, targets = clusters()
    fitted, left_out = Ridge.fit(points, targets, np.array([59]))
    assert fitted.arrays["weights"].shape == (12, 4)
    assert (fitted.scores(points)["encoder"].argmax(1) == targets).mean() > 0.8
    without = Ridge.fit(points[:59], targets[:59], np.array([], int))[0].scores(points[59:])
    np.testing.assert_allclose(left_out["centroid"], without["centroid"], atol=1e-5)


def drawn(rows, seed):
    """Two halves of the true logits, and the slugs that are drawn from them."""
    generator = np.random.default_rng(seed)
    first, second, noise = generator.normal(size=(3, rows, 10))
    return first, second, noise, (3 * first + 2 * second + generator.gumbel(size=(rows, 10))).argmax(1)


def test_the_fitted_weights_are_the_true_ones_and_a_part_that_adds_nothing_is_left_out():
    first, second, noise, targets = drawn(1000, 0)
    fitted = Combination.fit({"encoder": first, "tfidf": second, "model": noise, "probe": first + noise}, targets)
    assert fitted.weights["combined"] == pytest.approx({"encoder": 3, "tfidf": 2}, rel=0.1)
    assert list(Combination.fit({"encoder": 3 * first, "tfidf": noise}, targets).weights["combined"]) == ["encoder"]
    assert not Combination.fit({"encoder": first[:19]}, targets[:19]).outcomes

    first, second, _, targets = drawn(4000, 1)
    logs = log_softmax(fitted.logits("combined", {"encoder": first, "tfidf": second}))
    figures = refusal_figures(np.exp(logs.max(1)), logs.argmax(1) == targets, np.array([0.0, 2.0]), fitted)
    assert (figures["metrics"]["calibration_error"] < 0.03, figures["metrics"]["off_topic_auroc"]) == (True, 0.5)
    for each in figures["thresholds"]:
        assert each["precision"] == pytest.approx(each["wanted_precision"], abs=0.02)


def test_a_precision_that_the_rows_never_reach_has_no_threshold():
    combination = Combination({}, {"combined": [(0.99, n % 2 == 0) for n in range(50)]})
    assert (combination.threshold_for(0.9), combination.threshold_for(0.5)) == (None, 0.5)


@pytest.mark.parametrize(("slugs", "most_weights"), [(2, 10**6), (5, 10**6), (5, 0)])
def test_the_stored_classifiers_rank_as_they_should(tmp_path, monkeypatch, slugs, most_weights):
    monkeypatch.setattr(linear, "_MOST_WEIGHTS", most_weights)
    rows = [row for row in routes(5) if row[1] in list(WORDS)[:slugs]]
    Lexical.fit(*zip(*rows, strict=True)).write(tmp_path)
    lexical = Lexical.read(tmp_path)
    assert lexical.arrays["weights"].ndim == (2 if most_weights else 1)  # no dense matrix for many slugs
    queries = [f"a {WORDS[slug]}" for slug in lexical.slugs]
    assert lexical.tfidf(queries).argmax(1).tolist() == lexical.bm25(queries).argmax(1).tolist() == list(range(slugs))
    np.testing.assert_allclose(np.exp(lexical.tfidf([*queries, "§"])).sum(1), 1)


def test_the_ngrams_are_those_that_the_first_release_had_from_scikit_learn():
    analyzer, text = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5)).build_analyzer(), "I am the Café's İd 42"
    assert ngrams_of(text) == analyzer(text)


def test_the_figures_by_hand():
    scores = np.array([[6, 5, 4, 3, 2, 1.0]] * 4)
    figures = routing_figures({"combined": scores}, "abcdef", ["a", "b", "f", "z"])
    assert figures["metrics"] == pytest.approx({"hit_at_1": 1 / 4, "hit_at_5": 2 / 4, "mrr": (1 + 1 / 2 + 1 / 6) / 4})
    assert figures["methods"]["combined"]["hit_at_5_interval"] == pytest.approx([0.150, 0.850], abs=1e-3)
    assert ranks(np.zeros((2, 3)), "abc", "ac").tolist() == [1, 3]


@pytest.mark.parametrize(
    ("rows", "frozen", "interval", "words"),
    [
        (38, 0.5, (0.2, 0.4), "too few"),
        (100, 0.5, (0.2, 0.4), "leads the frozen encoder by 30.0 points of Hit@1."),
        (100, 0.82, (-0.06, 0.02), "trails the frozen encoder by 2.0 points of Hit@1, which is within chance"),
        (100, 0.9, (-0.15, -0.05), "The cheap baseline wins by 10.0 points"),
    ],
)
def test_a_verdict_needs_enough_rows_and_an_interval_beside_zero(rows, frozen, interval, words):
    metrics = {"hit_at_1": 0.8, "frozen_hit_at_1": frozen, "tfidf_hit_at_1": 0.1}
    assert words in verdict(metrics, {"frozen": {"combined_lead_interval": interval}}, rows)
