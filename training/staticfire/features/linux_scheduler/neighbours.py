"""A simulator that answers with what followed the most similar recorded states and actions.

Shapes: N questions, K neighbours, F features.
"""

import math

import numpy as np
from scipy.spatial import KDTree

from staticfire.features.linux_scheduler.reward import Outcomes
from staticfire.features.linux_scheduler.transitions import COUNTERS, Numbers, Transitions, logged, plain

_MOST_NEIGHBOURS = 32


class Neighbours:
    def __init__(self, known: Transitions) -> None:
        self._known, self._count = known, min(math.isqrt(len(known)), _MOST_NEIGHBOURS)
        inputs = np.column_stack([known.states_NF, known.actions_N])
        varies = np.ptp(inputs, axis=0) > 0
        self._scales = varies / np.where(varies, inputs.std(0), 1)
        # The action counts as much as the whole state. As one of eleven, it would hardly change the neighbours.
        self._scales[-1] *= math.sqrt(max(varies[:-1].sum(), 1))
        self._tree = KDTree(inputs * self._scales)

        # How much of a difference in a feature lasts into the next state: all for a counter, and else as measured.
        before, after = (values - values.mean(0) for values in (known.states_NF, known.next_NF))
        spread = np.where(varies[:-1], (before**2).mean(0), 1)
        self._lasting_F = ((before * after).mean(0) / spread * varies[:-1]).clip(0, 1)
        self._lasting_F[COUNTERS] = 1

    def __call__(self, states_NF: Numbers, actions_N: Numbers) -> Outcomes:
        known, asked = self._known, np.column_stack([states_NF, actions_N]) * self._scales
        nearest_NK = self._tree.query(asked, list(range(1, self._count + 1)))[1]
        difference_NKF = plain(states_NF)[:, None] - plain(known.states_NF[nearest_NK])
        next_NKF = plain(known.next_NF[nearest_NK]) + self._lasting_F * difference_NKF
        return Outcomes(logged(next_NKF), known.others_N[nearest_NK]).beside(known, nearest_NK)
