"""The world model: its task, its figures, and its use as a simulator.

Shapes: N rows, F features.
"""

import functools
from collections.abc import Callable

import numpy as np

from staticfire.config.console import warn
from staticfire.data.vocabulary import Vocabulary
from staticfire.features.linux_scheduler.prompts import asking_outcome, parse_outcome
from staticfire.features.linux_scheduler.reward import Outcomes
from staticfire.features.linux_scheduler.simulators import Neighbours
from staticfire.features.linux_scheduler.transitions import FEATURES, WAIT, Numbers, Transitions, TransitionSet
from staticfire.features.linux_scheduler.trees import Trees
from staticfire.models.causal.model import CausalModel
from staticfire.models.causal.scorer import Scorer
from staticfire.models.causal.task import CausalTask

_MOST_ANSWER_TOKENS = 160


class WorldModel:
    def __init__(self, scorer: Scorer, vocabulary: Vocabulary) -> None:
        self.scorer = scorer
        self._writer = CausalModel.sharing(scorer, vocabulary)

    def predict(self, states_NF: Numbers, actions_N: Numbers, check: Callable[[], None] = lambda: None) -> Outcomes:
        """Predicts outcomes greedily, with NaN where the answer does not say. Equal questions are asked once."""
        asked, back_N = np.unique(np.column_stack([states_NF, actions_N]), axis=0, return_inverse=True)
        questions = [asking_outcome(row[:-1], row[-1]) for row in asked]
        next_NF = np.full((len(asked), len(FEATURES)), np.nan)
        others_N = np.full(len(asked), np.nan)
        for row, text in enumerate(self._writer.greedy_texts(questions, _MOST_ANSWER_TOKENS, check)):
            if outcome := parse_outcome(asked[row, :-1], text):
                next_NF[row] = outcome[0]
                others_N[row] = np.nan if outcome[1] is None else outcome[1]
        return Outcomes(next_NF[back_N.ravel(), None], others_N[back_N.ravel(), None])

    def metrics(self, known: Transitions, held_out: Transitions, check: Callable[[], None]) -> dict[str, float]:
        """Returns mean absolute errors in stored units, all on the rows that parse, or on every row if none does."""
        question = held_out.states_NF, held_out.actions_N
        guesses = {"": self.predict(*question, check).next_NKF[:, 0], "unchanged_": held_out.states_NF}
        guesses["neighbours_"] = np.median(Neighbours(known)(*question).next_NKF, axis=1)
        if not (parsed_N := ~np.isnan(guesses[""][:, 0])).any():
            del guesses[""]
        rows_N = parsed_N | ~parsed_N.any()
        trees = Trees.fitted(known.states_NF, known.actions_N, known.next_NF[:, [WAIT]], median=True)
        figures = {"parse_rate": float(parsed_N.mean()), "predicted_rows": len(held_out)}
        figures["wt_us_trees_error"] = float(np.abs(trees(*question)[:, 0] - held_out.next_NF[:, WAIT])[rows_N].mean())
        return figures | {
            f"{name}_{method}error": float(error)
            for method, guess_NF in guesses.items()
            for name, error in zip(FEATURES, np.abs(guess_NF - held_out.next_NF)[rows_N].mean(0), strict=True)
        }


class WorldSimulator:
    """A simulator on the world model, which falls back on nearest neighbours where its answer does not say.

    `unparsed` counts the last call's rows whose answer did not parse.
    """

    def __init__(self, world: WorldModel, neighbours: Neighbours) -> None:
        self.world = world
        self._neighbours = neighbours
        self.unparsed = 0
        self._warned = False

    def __call__(self, states_NF: Numbers, actions_N: Numbers) -> Outcomes:
        predicted = self.world.predict(states_NF, actions_N)
        spare = self._neighbours(states_NF, actions_N)
        self.unparsed = int(np.isnan(predicted.next_NKF[:, 0, 0]).sum())
        if self.unparsed and not self._warned:
            self._warned = True
            warn("Nearest neighbours stand in where the world model's answer does not parse. See `world_unparsed`.")
        return Outcomes(*(np.where(np.isnan(own), other, own) for own, other in zip(predicted, spare, strict=True)))


class WorldTask(CausalTask):
    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        held_out = self._data.val.at_most(len(self.rows.held_out(most_tokens)))
        figures = WorldModel(self.scorer, self.vocabulary).metrics(self._data.train, held_out, check)
        return figures | super().evaluate(rows, most_tokens, check)

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        question = asking_outcome(self._data.val.states_NF[0], self._data.val.actions_N[0])
        (answer,) = self.writer.greedy_texts([question], _MOST_ANSWER_TOKENS, check)
        return {"transitions": f"{question[0]['content']}\n-> {answer}"}

    @functools.cached_property
    def _data(self) -> TransitionSet:
        return TransitionSet.read(self.corpus.folder)
