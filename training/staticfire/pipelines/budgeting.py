"""This module divides a budget among steps. It reads no clock and no file, and docs/pipelines.md gives its rules."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from staticfire.config.storage import Json
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.plan import Range
from staticfire.costs.prices import CONDUCTOR_HOST, Prices

_CONDUCTOR_SECONDS = 5 * STARTUP_SECONDS  # for a step: to start, to start again twice, and to wait for a card
_UNPRICED_SHARE = 0.1
_FIRST_TRY_MULTIPLE = 3

Status = Literal["waiting", "running", "finished", "paused", "interrupted", "failed"]


class Estimate(BaseModel):
    """What a step will cost. All amounts are USD, and all are zero for a step that costs nothing."""

    gpu: str | None = None
    usd_per_second: float = 0
    hours: Range | None = None
    usd: Range | None = None
    """This and `hours` are None if nothing tells what the step will take."""
    least: float = 0
    """With less than this and `spare`, it cannot start."""
    need: float = 0
    """A budget must have this much for it."""
    margin: float = 0
    """This much more is set aside, as far as the budget allows."""
    spare: float = 0
    """Its cap must also cover one more start. A step that finishes leaves that unspent, so all steps share one."""
    flexible: bool = False
    """Whether it turns any money that it gets into more training."""


class Step(BaseModel):
    name: str
    stage: str
    flags: Json
    key: str
    """A hash of the step's stage, flags and inputs, the keys of the steps that it refers to among them."""
    estimate: Estimate
    run: str | None = None
    """The run that it makes, if its stage makes one."""
    status: Status = "waiting"
    result: Json | None = None
    note: str = ""
    reused: bool = False
    """Whether an earlier pass finished it."""
    publishes_only: bool = False
    """Whether its run has finished, and has yet to be published."""
    usd: float = 0
    """What it has spent in this pass."""
    usd_before: float = 0
    """What its run had spent before this pass."""
    allowed: float | None = None
    """What its turn may spend."""
    began: float | None = None
    ended: float | None = None
    """When its turn was interrupted, in Unix time like `began`."""
    tries: int = 0
    """How many of its turns have reached their cap since the command was given."""

    @property
    def own_cap(self) -> float:
        return self.flags.get("budget") or self.flags.get("max_usd") or math.inf

    @property
    def need(self) -> float:
        """Returns what it still needs. A step that has begun can shorten itself, so it only has to start again."""
        return self.estimate.least if self.usd or self.usd_before else self.estimate.need


def conductor_usd_per_second() -> float:
    return Prices.load().host_usd_per_second(CONDUCTOR_HOST)


def needed_usd(waiting: Sequence[Step], rented: bool) -> float:
    """Returns the least money with which these steps are expected to finish, even if one of them is preempted."""
    spare = max((step.estimate.spare for step in waiting), default=0)
    return sum(step.need for step in waiting) + 2 * spare + _conductors_usd(waiting, rented)


def allowance(waiting: Sequence[Step], left: float, budget: float, rented: bool) -> float | None:
    """Returns what the first of the waiting steps may spend now, or None if that is too little for it to start."""
    step, *later = waiting
    own = step.estimate
    usable = left - _conductors_usd(waiting, rented) - max([own.spare, *(each.estimate.spare for each in later)])
    beyond_least = usable - sum(each.estimate.least for each in waiting)
    surplus = usable - sum(each.need for each in waiting)
    if beyond_least < 0:
        return None
    if step.tries or surplus < 0:  # the estimates have proved too low, so it shares what there is
        return _within_own_cap(step, own.least + own.spare + beyond_least / (2 if later else 1))
    second_try = own.least + own.spare if step.run and rented else 0  # for a run that is preempted near its end
    surplus -= min(max(sum(_margin(each, budget) for each in later), second_try), surplus / 2)
    if own.flexible:
        surplus /= 1 + sum(each.estimate.flexible and each.own_cap == math.inf for each in later)
    allowed = step.need + own.spare + surplus
    if not step.run and own.usd:  # it keeps no ledger, so a turn that is lost has to be charged in full
        allowed = min(allowed, _FIRST_TRY_MULTIPLE * (own.need + own.margin) + own.spare)
    return _within_own_cap(step, allowed)


def _within_own_cap(step: Step, allowed: float) -> float:
    return min(allowed, step.own_cap - (step.usd + step.usd_before if step.run else 0))


def _margin(step: Step, budget: float) -> float:
    is_unknown = step.estimate.usd is None and step.estimate.usd_per_second and step.own_cap == math.inf
    return _UNPRICED_SHARE * budget if is_unknown else step.estimate.margin


def _conductors_usd(waiting: Sequence[Step], rented: bool) -> float:
    return len(waiting) * _CONDUCTOR_SECONDS * conductor_usd_per_second() if rented else 0


def rounded_up(usd: float) -> float:
    """Returns a budget to suggest. It has a margin, because another estimate of this machine's speed may differ."""
    return math.ceil(105 * usd) / 100
