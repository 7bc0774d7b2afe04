"""A --budget run on a simulated clock. The meter, the pacer, the schedule and the first target are the real ones."""

import math
import random
from dataclasses import dataclass

from staticfire.config.errors import RunError
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import Limits, Meter
from staticfire.costs.pacing import Pacer, reserve_seconds, seconds_for_steps
from staticfire.costs.prices import Prices
from staticfire.engine.flags import RecipeFlags
from staticfire.engine.schedule import Schedule
from staticfire.engine.stopping import Stop

CHECKPOINT_SECONDS = 600


class Preempted(Exception):
    pass


@dataclass
class Outcome:
    finished: bool
    budget: float
    ledger_usd: float
    billed_usd: float
    preemptions: int
    rates: list
    """The share of the peak learning rate at each step that counted."""


class SimulatedRun:
    """Half an hour to 20 hours of a card, at a third to twice the assumed speed, with up to four preemptions.

    A quarter of those kill without the time to save.
    """

    most_steps = 10**9

    def __init__(self, seed, hours=(0.5, 20)):
        self.random = draw = random.Random(seed)
        rate, seconds = Prices().usd_per_second(draw.choice(["T4", "L4", "A100", "H100"])), 3600 * self.spread(*hours)
        self.limits = Limits(None, rate * seconds, "GPU", rate, rented=True, save_seconds=draw.uniform(4, 30))
        assumed = seconds / self.spread(300, 1500)
        self.step_seconds = assumed / self.spread(1 / 3, 2)
        self.preemptions = sorted(draw.uniform(0, seconds) for _ in range(draw.randrange(5)))
        self.schedule = Schedule.plan(RecipeFlags(), max(int(seconds_for_steps(self.limits) / assumed), 1))
        self.now, self.ledger, self.saved, self.rates, self.lost = 0.0, Ledger(), 0, [], 0

    def spread(self, low, high):
        return math.exp(self.random.uniform(math.log(low), math.log(high)))

    def run(self):
        while (ended := self.attempt()) == "interrupted":
            self.lost += 1
        billed = self.now * self.limits.usd_per_second
        return Outcome(ended == "finished", self.limits.max_usd, self.ledger.usd(), billed, self.lost, self.rates)

    def attempt(self):
        self.now += self.random.uniform(10, 50)  # booting
        self.preemptions = [at for at in self.preemptions if at > self.now]
        self.meter = meter = Meter(self.ledger, self.limits, lambda: None, lambda _: None, lambda: self.now)
        del self.rates[self.saved :]
        try:
            meter.begin("launch", self.saved, self.now)
            self.work(self.random.uniform(5, 40))  # loading
            self.train(Pacer(self.most_steps, reserve_seconds(self.limits)))
        except (Stop, RunError):
            meter.end("paused")
            return "paused"
        except Preempted:
            if self.random.random() < 0.75:
                self.now, self.saved = self.now + self.limits.save_seconds / 2, len(self.rates)
                meter.end("interrupted")
            return "interrupted"
        meter.end("finished")
        return "finished"

    def train(self, pacer):
        saved_at = self.now
        while (step := len(self.rates)) < self.schedule.steps:
            if (steps := pacer.target(step, self.schedule.steps, self.meter.spare_seconds, 2)) != self.schedule.steps:
                self.schedule = self.schedule.corrected(step, steps)
            self.work(seconds := self.step_seconds * self.random.uniform(0.9, 1.1))
            pacer.timed_step(seconds)
            self.rates.append(self.schedule.factor(step))
            if step % 50 == 49:
                self.work(self.step_seconds)
                pacer.timed_evaluation(self.step_seconds)
            if self.now - saved_at > CHECKPOINT_SECONDS:
                self.saved, saved_at = len(self.rates), self.now
        self.now, self.saved = self.now + self.limits.save_seconds / 2, len(self.rates)
        self.work(self.step_seconds)  # the small evaluation that lets it finish

    def work(self, seconds):
        for _ in range(parts := math.ceil(seconds / 5)):  # the meter is checked between micro-batches
            self.now += seconds / parts
            self.meter.keep_alive()
            if self.preemptions and self.preemptions[0] <= self.now:
                raise Preempted
            self.meter.check()
