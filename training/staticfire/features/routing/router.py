"""A finished router: its parts, and their scores combined. Only a language model among them imports torch.

Shapes: Q queries, C slugs.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, get_args

import numpy as np

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.vocabulary import Vocabulary
from staticfire.features.routing.combination import Combination
from staticfire.features.routing.encoder_files import ENCODER_FOLDER, SETTINGS_FILE, OnnxEncoder
from staticfire.features.routing.folder import Method, classifiers_of, is_encoder_alone
from staticfire.features.routing.lexical import FILES, Lexical
from staticfire.features.routing.linear import Probe, Ridge, Scores, Vectors, log_softmax
from staticfire.features.routing.rows import plain_query

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.features.routing.trie import SlugWriter
    from staticfire.models.causal.scorer import Scorer

_QUERIES_AT_ONCE = 256
_LACKS = {
    "encoder": "has no sentence encoder. Choose another --method, or train it with --encoder",
    "model": "has no language model. Choose another --method, or train it with --base",
    "probe": "was stored without a probe. Choose another --method, or train it again with --base",
}


class Encoder(Protocol):
    def encode(self, texts: Sequence[str], check: Callable[[], None]) -> Vectors: ...


@dataclass(frozen=True)
class Route:
    query: str
    slug: str | None
    """The best slug, or None if the router abstains."""
    routes: list[Json]
    """The best slugs, each with its `slug` and its `score`."""

    def facts(self) -> Json:
        return dataclasses.asdict(self) | {"abstained": self.slug is None}


class Router:
    def __init__(
        self,
        scorer: "Scorer | None",
        vocabulary: Vocabulary | None,
        lexical: Lexical,
        context: int,
        probe: Probe | None = None,
        *,
        encoder: tuple[Encoder, Ridge] | None = None,
        combination: Combination | None = None,
    ) -> None:
        """`scorer`, `vocabulary`, `context` and `probe` are those of the language model, if it has one."""
        self.slugs = lexical.slugs
        self.probe = probe
        self.encoder = encoder
        self.fitted = combination
        self._lexical = lexical
        self.writer: SlugWriter | None = None
        if scorer and vocabulary:
            from staticfire.features.routing import trie

            self.writer = trie.SlugWriter(lexical.slugs, scorer, vocabulary, context)

    @classmethod
    def load(
        cls,
        folder: Path | str,
        device: "Where" = "cpu",
        workspace: Workspace | None = None,
        only: Method | None = None,
        classifiers: Path | None = None,
    ) -> "Router":
        """Loads a router, or with `only` just the parts that this method uses. `classifiers` replaces its own.

        The encoder runs under torch on CUDA and MPS, and otherwise under onnxruntime: "auto" takes its best provider. A
        language model needs a device by its name.
        """
        if not ((folder := Path(folder)) / FILES[0]).is_file():
            raise InputError(f"{folder} is not a router. A finished train_router run has one, named model.")
        classifiers = classifiers or classifiers_of(folder)
        combination = Combination.read(folder)
        encoder = None
        if (folder / SETTINGS_FILE).is_file() and _uses(folder, only, {"encoder", "centroid"}):
            encoder = _encoder_on(folder, device), Ridge.read(classifiers)
        if not uses_language_model(folder, only):
            return cls(None, None, Lexical.read(classifiers), 0, encoder=encoder, combination=combination)

        from staticfire.models.causal.model import CausalModel

        model = CausalModel.load(folder, device, workspace)
        own = model.scorer, model.vocabulary, Lexical.read(classifiers), model.context, Probe.read(folder)
        return cls(*own, encoder=encoder, combination=combination)

    @property
    def methods(self) -> list[str]:
        has = {"encoder": self.encoder, "model": self.writer, "probe": self.probe}
        return [method for method in get_args(Method) if has.get(method, True)]

    @property
    def combination(self) -> Combination:
        return self.fitted or Combination.fixed(self.methods)

    def fit_probe(self, prompts: list[list[int]], targets: Sequence[int], check: Callable[[], None]) -> None:
        """Fits the probe to the language model as it is now. A target is an index into `slugs`."""
        assert self.writer
        self.probe = Probe.fit(self.writer.states(prompts, check), targets)

    def require_method(self, method: str) -> None:
        if method not in self.methods:
            raise InputError(f"This router {_LACKS[method]}.")

    def threshold_for(self, precision: float, method: Method = "combined", tfidf_weight: float | None = None) -> float:
        """Returns the threshold that should give this precision, on queries like the training rows."""
        self.require_method(method)
        if method not in (combination := self.combination.with_tfidf_weight(tfidf_weight)).outcomes:
            cause = "--tfidf-weight undoes its calibration" if self.combination.outcomes else "it is not calibrated"
            raise InputError(f"No threshold can be chosen for this router: {cause}. Give --threshold.")
        if (threshold := combination.threshold_for(precision, method)) is None:
            raise InputError(
                f"No threshold gives a precision of {precision:g} on the {len(combination.outcomes[method]):,} rows "
                "that calibrated this router. Ask for less, or train it on more rows."
            )
        return threshold

    def route(
        self,
        queries: str | Sequence[str],
        top_k: int = 5,
        threshold: float = 0.0,
        method: Method = "combined",
        tfidf_weight: float | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> list[Route]:
        """Routes each query. A score is a probability over the slugs, and below `threshold` the router abstains."""
        queries = [queries] if isinstance(queries, str) else queries
        if method not in get_args(Method) or top_k < 1 or not queries or not all(map(plain_query, queries)):
            raise InputError(
                f"Routing needs queries that are not blank, a top k of 1 or more, and one of the methods "
                f"{', '.join(get_args(Method))}."
            )
        self.require_method(method)
        found = []
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            some = queries[start : start + _QUERIES_AT_ONCE]
            logits_QC = self.scores(some, tfidf_weight, check, methods=[method])[method]
            for query, odds_C in zip(some, np.exp(log_softmax(logits_QC)), strict=True):
                places = np.argsort(-odds_C, kind="stable")[:top_k]
                best = [{"slug": self.slugs[at], "score": float(odds_C[at])} for at in places]
                found.append(Route(query, self.slugs[places[0]] if odds_C.max() >= threshold else None, best))
        return found

    def scores(
        self,
        queries: Sequence[str],
        tfidf_weight: float | None = None,
        check: Callable[[], None] = lambda: None,
        with_model: bool = True,
        methods: Collection[str] | None = None,
    ) -> dict[str, Scores]:
        """Returns the logits of `methods`. These default to all, or without `with_model` to TF-IDF and BM25."""
        methods = methods or (self.methods if with_model else ["tfidf", "bm25"])
        combination = self.combination.with_tfidf_weight(tfidf_weight)
        queries = list(map(plain_query, queries))
        needed = {kind for method in methods for kind in combination.weights[method]}
        cheap = {"tfidf": self._lexical.tfidf, "bm25": self._lexical.bm25}
        scores = {kind: score(queries) for kind, score in cheap.items() if kind in needed}
        if self.encoder and needed & {"encoder", "centroid"}:
            scores |= self.encoder[1].scores(self.encoder[0].encode(queries, check))
        if self.writer and needed & {"model", "probe"}:
            scores["model"], states_QD = self.writer.read(self.writer.prompts(queries), check)
            scores |= {"probe": self.probe.log_probabilities(states_QD)} if self.probe else {}
        return {method: combination.logits(method, scores) for method in methods}


def uses_language_model(folder: Path, method: Method | None = None) -> bool:
    """Returns whether the router has a language model that `method` needs, or without one, that any method needs."""
    return not is_encoder_alone(folder) and _uses(folder, method, {"model", "probe"})


def _uses(folder: Path, method: Method | None, kinds: set[str]) -> bool:
    if method != "combined" or not (combination := Combination.read(folder)):
        return method in (None, "combined", *kinds)
    return not kinds.isdisjoint(combination.weights[method])


def _encoder_on(folder: Path, device: "Where") -> Encoder:
    if not (name := str(getattr(device, "device", device))).startswith(("cuda", "mps")):
        return OnnxEncoder(folder, on_cpu=name != "auto")

    from staticfire.features.routing.encoder import SentenceEncoder

    return SentenceEncoder(folder / ENCODER_FOLDER).to(name)
