"""A causal task whose answers are slugs."""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load

from staticfire.data.corpus.order import shuffled
from staticfire.data.corpus.rows import TokenRows, evenly_spaced, examples_of
from staticfire.engine.task import Share
from staticfire.features.routing.combination import Combination
from staticfire.features.routing.encoder_files import OnnxEncoder
from staticfire.features.routing.evaluation import held_out_sample, routing_metrics, sample_routes
from staticfire.features.routing.folder import ENCODER_FILES, FROZEN_FILE, copy_router_files
from staticfire.features.routing.lexical import FILES, Lexical
from staticfire.features.routing.linear import RIDGE_FILE, Probe, Ridge
from staticfire.features.routing.preparing import cross_validated
from staticfire.features.routing.router import Router
from staticfire.features.routing.rows import ROWS_FILE, TrainingRows, as_answer
from staticfire.models.causal.packing import CausalBatch
from staticfire.models.causal.task import CausalTask
from staticfire.models.dense import DenseBatch

_PROBE_ROWS = 10_000
_PROBE_ROWS_OF_A_SLUG = 200

_Example = tuple[list[int], list[int]]


class RouterTask(CausalTask):
    query_dropout = 0.0
    encoder_router: Path | None = None
    """The folder of the finished encoder-only router, which becomes a part of this one."""

    def micro_batches(self, step: int, share: Share) -> Iterator[CausalBatch | DenseBatch]:
        if not (self.query_dropout or self._text):
            return super().micro_batches(step, share)
        generator = np.random.default_rng([self._seed, step])
        examples = []
        for (begin, *query, end), answer in self._examples(step):
            kept = [token for token in query if generator.random() >= self.query_dropout] or query
            examples.append(([begin, *kept, end], answer))
        return self.batches_of(TokenRows.of(examples), share)

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        if not self._router.fitted:
            self._router.fit_probe(*self._probe_rows, check)
        queries, slugs = held_out_sample(self.corpus.folder, len(self.rows.held_out(most_tokens)))
        figures = routing_metrics(self._router.scores(queries, check=check), self._router.slugs, slugs)
        return figures | super().evaluate(rows, most_tokens, check)

    def finish(self, check: Callable[[], None]) -> None:
        """Fits how the parts are combined. The probe learns the calibration rows only after it has scored them."""
        if not ((text := self._text) and (writer := (router := self._router).writer)):
            return
        states_RD = writer.states(self._probe_rows[0], check)
        targets = self._probe_rows[1]
        scores = cross_validated(self.corpus.folder)
        targets_Q = text.targets_R[text.calibration_Q]
        if self.encoder_router:
            # From a copy: its weights stay mapped, and the run's volume could not commit.
            self._copy = tempfile.TemporaryDirectory(prefix="staticfire-")
            copy_router_files(self.encoder_router, copy := Path(self._copy.name))
            router.encoder = OnnxEncoder(copy), Ridge.read(copy)
            scores |= cross_validated(self.encoder_router)
        if len(targets_Q):
            scores["model"], states_QD = writer.read(writer.prompts(text.pairs(text.calibration_Q)[0]), check)
            scores["probe"] = Probe.fit(states_RD, targets).log_probabilities(states_QD)
            states_RD = np.concatenate([states_RD, states_QD])
            targets = [*targets, *targets_Q]
        router.probe = Probe.fit(states_RD, targets)
        router.fitted = Combination.fit(scores, targets_Q) if len(targets_Q) else router.combination

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        return sample_routes(self._router, self.corpus.folder, check)

    @torch.no_grad()
    def finish_from(self, weights: Path) -> None:
        """Loads a checkpoint's weights, and then fits the probe and the combination."""
        for name, values in load(weights.read_bytes()).items():
            self.model.get_parameter(name).copy_(values)
        self.model.eval()
        self.finish(lambda: None)
        if not self._router.probe:
            self._router.fit_probe(*self._probe_rows, lambda: None)

    def describe_model(self, folder: Path) -> None:
        super().describe_model(folder)
        copy_router_files(self.corpus.folder, folder, FILES)
        assert self._router.probe, "the last step is always evaluated"
        self._router.probe.write(folder)
        if self._router.fitted:
            self._router.fitted.write(folder)
        if self.encoder_router:
            copy_router_files(self.encoder_router, folder, (*ENCODER_FILES, RIDGE_FILE, FROZEN_FILE))

    def _examples(self, step: int) -> list[_Example]:
        if not self._text:
            rows = self.rows.training(step, self._batch)
            return [(rows.prompt(at), rows.tokens_BT[at][rows.scored_BT[at]].tolist()) for at in range(len(rows))]
        positions = range(step * self._batch, (step + 1) * self._batch)
        return [self._tuning[shuffled(at, len(self._tuning), self._seed)] for at in positions]

    @functools.cached_property
    def _text(self) -> TrainingRows | None:
        """The training rows as text, or None for a run without calibration rows, such as one of the first release."""
        return TrainingRows.read(self.corpus.folder) if (self.corpus.folder / ROWS_FILE).is_file() else None

    @functools.cached_property
    def _tuning(self) -> list[_Example]:
        if not self._text:
            return list(examples_of(self.corpus))
        vocabulary = self.vocabulary
        examples = []
        for query, slug in zip(*self._text.pairs(self._text.tuning), strict=True):
            *prompt, end = vocabulary.prompt([{"role": "user", "content": query}])
            answer = [*vocabulary.encode(as_answer(slug)), vocabulary.special.eos]
            examples.append(([*prompt[: max(self._seq_len - len(answer), 1)], end], answer))
        return examples

    @functools.cached_property
    def _probe_rows(self) -> tuple[list[list[int]], list[int]]:
        """Training prompts of every slug, and each prompt's slug index."""
        slugs = self._router.slugs
        prompts = defaultdict(list)
        for prompt, answer in self._tuning:
            prompts[(*answer[:-1],)].append(prompt)
        by_slug = [prompts[(*self.vocabulary.encode(as_answer(slug)),)] for slug in slugs]
        most = max(min(_PROBE_ROWS // len(slugs), _PROBE_ROWS_OF_A_SLUG), 2)
        rows = [(own[at], place) for place, own in enumerate(by_slug) for at in evenly_spaced(len(own), most)]
        return [prompt for prompt, _ in rows], [place for _, place in rows]

    @functools.cached_property
    def _router(self) -> Router:
        return Router(self.scorer, self.vocabulary, Lexical.read(self.corpus.folder), self.context)
