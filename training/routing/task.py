"""A causal task whose answers are slugs."""

import functools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load

from training.data.corpus.rows import TokenRows, evenly_spaced, examples_of
from training.engine.task import Share
from training.models.causal.packing import CausalBatch
from training.models.causal.task import CausalTask
from training.models.dense import DenseBatch
from training.routing.evaluation import routing_metrics
from training.routing.lexical import FILES, Lexical
from training.routing.router import Router
from training.routing.rows import as_answer, held_out_routes

_SAMPLES = 5
_PROBE_ROWS, _PROBE_ROWS_OF_A_SLUG = 10_000, 200


class RouterTask(CausalTask):
    query_dropout = 0.0

    def micro_batches(self, step: int, share: Share) -> Iterator[CausalBatch | DenseBatch]:
        if not self.query_dropout:
            return super().micro_batches(step, share)
        rows, generator, examples = self.rows.training(step, self._batch), np.random.default_rng([self._seed, step]), []
        for row in range(len(rows)):
            begin, *query, end = rows.prompt(row)
            kept = [token for token in query if generator.random() >= self.query_dropout] or query
            examples.append(([begin, *kept, end], rows.tokens_BT[row][rows.scored_BT[row]].tolist()))
        return self.batches_of(TokenRows.of(examples), share)

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        self._router.fit_probe(*self._probe_rows, check)
        queries, slugs = self._held_out(len(self.rows.held_out(most_tokens)))
        figures = routing_metrics(self._router.scores(queries, check=check), self._router.slugs, slugs)
        return figures | super().evaluate(rows, most_tokens, check)

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        routes = self._router.route(self._held_out(_SAMPLES)[0], check=check)
        return {"routes": "\n".join(f"{route.query} -> {route.slug}" for route in routes)}

    @torch.no_grad()
    def fit_probe_to(self, weights: Path) -> None:
        """Loads a checkpoint's weights first."""
        for name, values in load(weights.read_bytes()).items():
            self.model.get_parameter(name).copy_(values)
        self.model.eval()
        self._router.fit_probe(*self._probe_rows, lambda: None)

    def describe_model(self, folder: Path) -> None:
        super().describe_model(folder)
        for name in FILES:
            shutil.copyfile(self.corpus.folder / name, folder / name)
        assert self._router.probe, "the last step is always evaluated"
        self._router.probe.write(folder)

    def _held_out(self, most: int) -> tuple[list[str], list[str]]:
        queries, slugs = held_out_routes(self.corpus.folder)
        chosen = evenly_spaced(len(queries), most)
        return [queries[row] for row in chosen], [slugs[row] for row in chosen]

    @functools.cached_property
    def _probe_rows(self) -> tuple[list[list[int]], list[int]]:
        """Training prompts of every slug, and the slugs' places."""
        slugs, vocabulary = self._router.slugs, self.vocabulary
        prompts: dict[tuple[int, ...], list[list[int]]] = {(*vocabulary.encode(as_answer(slug)),): [] for slug in slugs}
        for prompt, answer in examples_of(self.corpus):
            prompts[(*answer[:-1],)].append(prompt)
        most = max(min(_PROBE_ROWS // len(slugs), _PROBE_ROWS_OF_A_SLUG), 2)
        rows = [(own[at], place) for place, own in enumerate(prompts.values()) for at in evenly_spaced(len(own), most)]
        return [prompt for prompt, _ in rows], [place for _, place in rows]

    @functools.cached_property
    def _router(self) -> Router:
        return Router(self.scorer, self.vocabulary, Lexical.read(self.corpus.folder), self.context)
