"""Successive halving under one cap. Every decision follows from the trials' own folders, so a sweep resumes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ROUNDS = (0.2, 0.5, 1.0)
"""The shares of its target at which a trial is compared with the others."""


@dataclass(frozen=True)
class Standing:
    run: str
    losses: Mapping[float, float]
    """For each round that it has completed. Lower is better."""
    failed: bool = False
    usd: float = 0.0
    least_usd: float = 0.0
    """What another attempt needs to be of any use."""


@dataclass(frozen=True)
class Turn:
    run: str
    share: float
    max_usd: float | None
    """The run's cap, which counts what it has spent."""


def rounds_of(trials: int, halving: bool) -> list[tuple[int, float]]:
    """How many trials take part in each round. The best third goes on, and at least two do."""
    if not halving or trials <= 2:
        return [(trials, 1.0)]
    counts = [max(math.ceil(trials / 3**at), 2) for at in range(len(ROUNDS))]
    return [each for at, each in enumerate(zip(counts, ROUNDS, strict=True)) if counts[at + 1 : at + 2] != [each[0]]]


def contenders(standings: Sequence[Standing], halving: bool) -> tuple[list[Standing], float]:
    """The trials of the first round that is not complete, or else of the last, with that round's share."""
    running, before = [each for each in standings if not each.failed], 0.0
    for count, share in rounds_of(len(standings), halving):
        running = sorted(running, key=lambda each: each.losses[before])[:count] if before else running
        if any(share not in each.losses for each in running):
            break
        before = share
    return running, share


def next_turns(
    standings: Sequence[Standing], halving: bool, usd_left: float | None, parallel: int
) -> list[Turn] | None:
    """The trials to run side by side, whose caps share the money that is left. None if that starts no trial."""
    running, share = contenders(standings, halving)
    due = [each for each in running if share not in each.losses][:parallel]
    if usd_left is None or not due:
        return [Turn(each.run, share, None) for each in due]
    while due and (spare := usd_left - sum(each.least_usd for each in due)) <= 0:
        due.pop()
    return [Turn(each.run, share, each.usd + each.least_usd + spare / len(due)) for each in due] or None
