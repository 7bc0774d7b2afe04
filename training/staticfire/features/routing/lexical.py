"""The cheap routers: a linear classifier on TF-IDF of character n-grams, and BM25 over each slug's queries.

They are stored as JSON and safetensors, and not as scikit-learn's pickles. Scoring needs numpy alone.
Shapes: Q queries, C slugs, K terms of one query.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from staticfire.config.storage import read_json, write_json
from staticfire.features.routing.linear import (
    Arrays,
    Scores,
    fit_softmax,
    log_softmax,
    members,
    read_arrays,
    write_arrays,
)

FILES = ("router.json", "lexical.safetensors")
_VERSION = 2
"""In version 1, every matrix is dense."""
_MOST_TERMS = 200_000
_BM25_K1 = 1.5
_BM25_B = 0.75


def ngrams_of(text: str) -> list[str]:
    """Returns the 2- to 5-grams of each word between two spaces, as scikit-learn's `char_wb` has them."""
    words = [f" {word} " for word in text.lower().split()]
    return [word[at : at + size] for word in words for size in range(2, 6) for at in range(len(word) - size + 1)]


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


@dataclass(frozen=True)
class Lexical:
    slugs: list[str]
    ngrams: list[str]
    words: list[str]
    arrays: Arrays

    @classmethod
    def fit(cls, queries: Sequence[str], labels: Sequence[str], by_centroids: bool = False) -> "Lexical":
        from scipy import sparse
        from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

        slugs, targets_Q = np.unique(np.array(labels, object), return_inverse=True)
        tfidf = TfidfVectorizer(analyzer=ngrams_of, max_features=_MOST_TERMS, sublinear_tf=True, dtype=np.float32)
        fitted = fit_softmax(sparse.csr_array(tfidf.fit_transform(queries)), targets_Q, by_centroids)

        # For BM25, all queries of a slug are one document. The added word keeps a vocabulary from being empty.
        counter = CountVectorizer(analyzer=words_of, max_features=_MOST_TERMS).fit([*queries, "_"])
        bm25 = sparse.coo_array(members(targets_Q) @ counter.transform(queries))
        lengths = bm25.sum(1)
        having = np.bincount(bm25.col, minlength=bm25.shape[1])
        damping = _BM25_K1 * (1 - _BM25_B + _BM25_B * lengths / max(lengths.mean(), 1))
        rarity = np.log1p((len(slugs) - having + 0.5) / (having + 0.5))
        bm25.data = rarity[bm25.col] * bm25.data * (_BM25_K1 + 1) / (bm25.data + damping[bm25.row])

        arrays: Arrays = {}
        for name, values in {"idf": tfidf.idf_, **fitted, "bm25": bm25.T}.items():
            if sparse.issparse(values):
                values = sparse.csr_array(values)
                arrays |= {f"{name}_indptr": values.indptr, f"{name}_indices": values.indices}
                values = values.data
            arrays[name] = np.ascontiguousarray(values, np.float32)
        ngrams = tfidf.get_feature_names_out().tolist()
        words = counter.get_feature_names_out().tolist()
        return cls(slugs.tolist(), ngrams, words, arrays)

    @classmethod
    def read(cls, folder: Path) -> "Lexical":
        stored = read_json(folder / FILES[0], _VERSION)
        return cls(stored["slugs"], stored["ngrams"], stored["words"], read_arrays(folder / FILES[1]))

    def write(self, folder: Path) -> None:
        names = {"slugs": self.slugs, "ngrams": self.ngrams, "words": self.words}
        write_json(folder / FILES[0], {"format_version": _VERSION} | names)
        write_arrays(folder / FILES[1], self.arrays)

    def tfidf(self, queries: Sequence[str]) -> Scores:
        """Returns the TF-IDF classifier's log-probabilities, (Q, C)."""
        logits = []
        for query in queries:
            terms_K, counts_K = _counted(ngrams_of(query), self._ngram_places)
            values_K = (1 + np.log(counts_K)) * self.arrays["idf"][terms_K]
            logits.append(self._sum_of_rows("weights", terms_K, values_K / (np.linalg.norm(values_K) or 1)))
        return log_softmax(np.array(logits) + self.arrays["biases"])

    def bm25(self, queries: Sequence[str]) -> Scores:
        return np.array([self._sum_of_rows("bm25", *_counted(words_of(each), self._word_places)) for each in queries])

    def _sum_of_rows(self, matrix: str, terms_K: NDArray[np.intp], values_K: NDArray[Any]) -> NDArray[np.float64]:
        weights = self.arrays[matrix]
        if weights.ndim == 2:
            return values_K @ weights[terms_K]
        starts = self.arrays[f"{matrix}_indptr"]
        places = self.arrays[f"{matrix}_indices"]
        slugs = len(self.slugs)
        rows = [slice(starts[term], starts[term + 1]) for term in terms_K]
        if not rows:
            return np.zeros(slugs)
        parts = [value * weights[row] for value, row in zip(values_K.tolist(), rows, strict=True)]
        return np.bincount(np.concatenate([places[row] for row in rows]), np.concatenate(parts), slugs).astype(float)

    @functools.cached_property
    def _ngram_places(self) -> dict[str, int]:
        return {term: at for at, term in enumerate(self.ngrams)}

    @functools.cached_property
    def _word_places(self) -> dict[str, int]:
        return {term: at for at, term in enumerate(self.words)}


def _counted(terms: Iterable[str], places: Mapping[str, int]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    counts = Counter(places[term] for term in terms if term in places)
    return np.array(list(counts), np.intp), np.array(list(counts.values()), float)
