"""Decoding under a trie of the slugs: the model chooses only at its forks, and only among real continuations.

Every slug ends in the end token, so one that begins another is a branch like any other. No beam is needed:
all forks are scored in one pass, and the slugs' probabilities are exact and sum to 1.

Shapes: Q queries, C slugs, F forks, E edges that leave a fork, S scored tokens, D width.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.data.corpus.rows import TokenRows
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.task import Share
from staticfire.features.routing.linear import Scores, Vectors
from staticfire.features.routing.rows import as_answer
from staticfire.models.causal.loading import blocks_of
from staticfire.models.causal.scorer import Scorer

_ROWS_IN_A_PASS = 256
_LONGEST_ROW = 1024
_INNER_DEPTH = 0.8  # a state is the output of the block at this depth, beside the last hidden state

_Path = tuple[tuple[int, ...], list[int]]
"""Tokens down the trie, and the depths along them that are scored."""


class SlugWriter:
    """A language model that writes the slug after the query."""

    def __init__(self, slugs: Sequence[str], scorer: Scorer, vocabulary: Vocabulary, context: int) -> None:
        self._trie = Trie(slugs, vocabulary)
        self._scorer = scorer
        self._vocabulary = vocabulary
        self._room = min(context, _LONGEST_ROW) - self._trie.depth

    def prompts(self, queries: Sequence[str]) -> list[list[int]]:
        return [self._vocabulary.prompt([{"role": "user", "content": query}]) for query in queries]

    def read(self, prompts: list[list[int]], check: Callable[[], None]) -> tuple[Scores, Vectors]:
        return self._trie.read(self._scorer, self._fitting(prompts), check)

    def states(self, prompts: list[list[int]], check: Callable[[], None]) -> Vectors:
        return self._trie.states(self._scorer, self._fitting(prompts), check)

    def _fitting(self, prompts: list[list[int]]) -> list[list[int]]:
        if long := sum(len(prompt) > self._room for prompt in prompts):
            warn(f"{long:,} queries have over {self._room:,} tokens. The model reads only so many of each.")
        return [prompt[:-1][: self._room - 1] + prompt[-1:] for prompt in prompts]


class Trie:
    def __init__(self, slugs: Sequence[str], vocabulary: Vocabulary) -> None:
        paths = [(*vocabulary.encode(as_answer(slug)), vocabulary.special.eos) for slug in slugs]
        spelt: dict[tuple[int, ...], str] = {}
        below: dict[tuple[int, ...], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, (slug, path) in enumerate(zip(slugs, paths, strict=True)):
            if spelt.setdefault(path, slug) != slug:
                raise InputError(
                    f"The model's tokenizer cannot tell the slug {spelt[path]!r} from {slug!r}. Rename one."
                )
            for depth, token in enumerate(path):
                below[path[:depth]][token].append(number)
        self._forks = sorted(prefix for prefix, branches in below.items() if len(branches) > 1)
        edges = [(n, token, ends) for n, fork in enumerate(self._forks) for token, ends in below[fork].items()]
        self._fork_E = np.array([fork for fork, _, _ in edges])
        self._tokens, self._token_E = np.unique([token for _, token, _ in edges], return_inverse=True)
        steps = np.array([(edge, slug) for edge, (_, _, ends) in enumerate(edges) for slug in ends])
        self._takes_EC = sparse.csr_array((np.ones(len(steps)), tuple(steps.T)))

        # One row reaches a deepest fork, and scores those on its way that no earlier row has.
        self._rows: list[_Path] = []
        for fork in self._forks:
            if not self._rows or fork[: len(self._rows[-1][0])] != self._rows[-1][0]:
                self._rows.append((fork, []))
            self._rows[-1] = (fork, [*self._rows[-1][1], len(fork)])
        self.depth = max(map(len, self._forks))

    def log_probabilities(
        self, scorer: Scorer, prompts: Sequence[Sequence[int]], check: Callable[[], None] = lambda: None
    ) -> NDArray[np.float64]:
        """Returns each slug's log-probability after each prompt, (Q, C)."""
        return self.read(scorer, prompts, check)[0]

    def read(
        self, scorer: Scorer, prompts: Sequence[Sequence[int]], check: Callable[[], None]
    ) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
        """Returns the slugs' log-probabilities, and from the same pass the model's state at the first fork."""
        starts_E = np.flatnonzero(np.diff(self._fork_E, prepend=-1))
        results = []
        states = []
        for by_fork, states_QD in self._passes(scorer, prompts, self._rows, check):
            logits_QE = by_fork.double().numpy()[:, self._fork_E, self._token_E]
            totals = np.logaddexp.reduceat(logits_QE, starts_E, axis=1)
            results.append((logits_QE - totals[:, self._fork_E]) @ self._takes_EC)
            states.append(states_QD)
        return np.concatenate(results), torch.cat(states).numpy()

    def states(
        self, scorer: Scorer, prompts: Sequence[Sequence[int]], check: Callable[[], None]
    ) -> NDArray[np.float32]:
        """Returns only the model's states at the first fork, which needs no pass beyond it."""
        passes = self._passes(scorer, prompts, [(self._forks[0], [len(self._forks[0])])], check)
        return torch.cat([states_QD for _, states_QD in passes]).numpy()

    @torch.no_grad()
    def _passes(
        self, scorer: Scorer, prompts: Sequence[Sequence[int]], paths: list[_Path], check: Callable[[], None]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields, for some queries at a time, the logits at each fork of these paths and the state at the first."""
        together = max(_ROWS_IN_A_PASS // len(paths), 1)
        tokens = torch.from_numpy(self._tokens)
        blocks = blocks_of(scorer.model)
        inner = list[Tensor]()
        block = blocks[max(int(len(blocks) * _INNER_DEPTH) - 1, 0)]
        for start in range(0, len(prompts), together):
            some = prompts[start : start + together]
            rows_S = []
            logits = []
            states = []
            for batch in scorer.batches(self._rows_for(some, paths), Share(_ROWS_IN_A_PASS)):
                check()
                rows_S.append(batch.rows_S)
                with block.register_forward_hook(
                    lambda _, __, out: inner.append(out[0] if isinstance(out, tuple) else out)
                ):
                    hidden_SD = scorer.hidden(batch := scorer.on_device(batch))
                logits.append(scorer.logits(batch, tokens.to(hidden_SD.device), hidden_SD).float().cpu())
                inner_SD = inner.pop().flatten(0, 1).index_select(0, batch.scored_S)
                states.append(torch.cat([inner_SD.float(), hidden_SD.float()], dim=1).cpu())
            order_QF = torch.cat(rows_S).argsort(stable=True).view(len(some), -1)
            yield torch.cat(logits)[order_QF], torch.cat(states)[order_QF[:, 0]]

    def _rows_for(self, prompts: Sequence[Sequence[int]], paths: list[_Path]) -> TokenRows:
        shape = len(prompts) * len(paths), max(map(len, prompts)) + self.depth + 1
        ids_BT = np.zeros(shape, np.int64)
        scored_BT = np.zeros(shape, bool)
        pairs = ((prompt, *path) for prompt in prompts for path in paths)
        for row, (prompt, path, depths) in enumerate(pairs):
            ids_BT[row, : len(prompt) + len(path)] = [*prompt, *path]
            scored_BT[row, [len(prompt) + depth for depth in depths]] = True
        return TokenRows(ids_BT[:, 1:], ids_BT[:, 0], scored_BT[:, 1:])
