"""A world for the real supervisor: stores and platforms in memory, a clock that skips, and faults of every kind.

It keeps its own accounts of money, hours and checkpoints, and believes nothing that the campaign's state says.
"""

import contextlib
import random
from dataclasses import dataclass, field

from staticfire.campaign.context import Context
from staticfire.campaign.decide import WEEK, week_start
from staticfire.campaign.platforms.platform import JobStatus
from staticfire.campaign.spec import Campaign, Spec
from staticfire.campaign.state import Quota, Saved, State
from staticfire.campaign.supervisor import supervise
from staticfire.config.errors import InputError, UnreachableError
from staticfire.config.storage import DamagedError
from staticfire.costs.prices import Prices

HOUR, TOKENS, TOKENS_PER_STEP = 3600, 50 * 10**9, 2**20
STEPS, SAVE_EVERY = -(-TOKENS // TOKENS_PER_STEP), 100
KAGGLE_HOURS = {"kaggle": 30, "kaggle-tpu": 20}


class Killed(BaseException):
    pass


@dataclass
class Work:
    """What a job really does. It is all decided when it starts."""

    order: object
    from_step: int
    began: float
    progress_until: float
    ends: float
    result: dict | None
    cleared: bool = False


@dataclass
class Cloud:
    world: "World"
    name: str
    steps_a_second: float
    rate: float
    delivered: dict = field(default_factory=dict)
    works: dict = field(default_factory=dict)
    given_up: set = field(default_factory=set)

    @property
    def has_heartbeat(self):
        return self.name not in KAGGLE_HOURS

    def seconds_in_week(self, monday, until=float("inf")):
        return sum(max(min(w.ends, monday + WEEK, until) - max(w.began, monday), 0) for w in self.works.values())

    def step_of(self, work):
        done = int((min(self.world.now, work.progress_until, work.ends) - work.began) * self.steps_a_second)
        orderly = self.world.now >= work.ends and work.result
        step = work.from_step + (done if orderly else done // SAVE_EVERY * SAVE_EVERY)
        return STEPS if orderly and work.result["status"] == "finished" else min(step, STEPS)

    def quota(self):
        if self.has_heartbeat:
            return None
        with self.world.call(self.name):
            monday, total = week_start(self.world.now), KAGGLE_HOURS[self.name] * HOUR
            left = total - self.seconds_in_week(monday, self.world.now)
            return Quota(seconds_left=left, seconds_a_week=total, resets=monday + WEEK)

    def deliver(self, order, run, find_input):
        with self.world.call(self.name):
            if self.world.chance("refusal", 0.01):
                raise InputError("It is refused.")
            if self.world.chance("stall", 0.03):  # for long enough to lose the lease
                self.world.now += HOUR
                self.world.tick()
            self.delivered[order.job.id] = run

    def start(self, order):
        world, job = self.world, order.job
        with world.call(self.name, slow=False):
            assert job.id not in self.works, "a job is paid for twice"
            if job.id in self.given_up:
                return
            assert world.state.leased.id == job.id, "a job starts without the lease"
            assert self.delivered[job.id] == world.state.step
            needed = 60 + (STEPS - self.delivered[job.id]) / self.steps_a_second
            ends = max(min(world.now + needed, order.pause_at), world.now)
            until, result = ends, {"status": "finished" if ends < order.pause_at else "paused"}
            if world.chance("preemption", 0.15):
                until = ends = world.random.uniform(world.now, ends)
                result = None
            elif world.chance("hang", 0.07):  # until its watchdog ends it
                until, ends, result = world.random.uniform(world.now, ends), max(job.deadline, world.now), None
            self.works[job.id] = Work(order, self.delivered[job.id], world.now, until, ends, result)

    def look(self, job):
        with self.world.call(self.name):
            work, now = self.works.get(job.id), self.world.now
            if not work or work.cleared:
                return JobStatus("absent")
            if now < work.ends:
                return JobStatus("running", str(min(now, work.progress_until)) * self.has_heartbeat)
            return JobStatus("ended", "", (work.ends - work.began) * self.rate, work.ends - work.began, work.result)

    def stop(self, job, force):
        if self.has_heartbeat:
            with self.world.call(self.name):
                self.given_up.add(job.id)
                if (work := self.works.get(job.id)) and self.world.now < work.ends:
                    work.ends, work.result = self.world.now, None

    def run_files(self, job, scratch):
        return self

    def clear(self, job):
        with self.world.call(self.name):
            if work := self.works.get(job.id):
                assert work.ends <= self.world.now, "a job's files are cleared while it runs"
                work.cleared = True


class World:
    """It stands in for the store and the transfers too. A parcel is a step, and whether it is sound."""

    def __init__(self, seed):
        self.random = generator = random.Random(seed)
        self.now = self.began = 1.8e9 + generator.uniform(0, WEEK)
        platforms = [
            {"kind": "kaggle"},
            {"kind": "kaggle", "accelerator": "tpu"},
            {"kind": "local", "hours_per_week": 40},
        ]
        platforms = generator.sample(platforms, generator.randint(1, 3))
        platforms.insert(
            generator.randint(0, 3), {"kind": "modal", "gpu": "H100", "session_hours": generator.choice([3, 6])}
        )
        caps = {"max_usd": generator.choice([20, 60, 400]), "weekly_usd": generator.choice([10, 30])}
        spec = Spec(
            name="c", stage="train_diffusion", tokens=TOKENS, store="x", platforms=platforms, sync_minutes=120, **caps
        )
        rates = {each.name: Prices().usd_per_second(each.gpu) if each.gpu else 0 for each in spec.platforms}
        self.campaign = Campaign(spec=spec, recipe="r", usd_per_second=rates)
        self.clouds = {name: Cloud(self, name, generator.uniform(0.1, 0.4), rate) for name, rate in rates.items()}
        self.state, self.parcels, self.outages, self.faults, self._depth = None, {}, {}, {}, 0

    def run(self):
        while not (self.state and self.state.finished):
            assert self.now < self.began + 104 * WEEK, "it never finishes"
            assert not (self.state and self.state.failure), self.state.failure
            self.tick()
            self.now += self.random.uniform(0.2, 4) * HOUR
        return self

    def tick(self):
        in_cloud = self.random.random() < 0.3
        platforms = {name: cloud for name, cloud in self.clouds.items() if not (in_cloud and name == "local")}
        self._depth += 1
        with contextlib.suppress(Killed, UnreachableError):
            supervise(Context(self.campaign, self, self, platforms, "cron" if in_cloud else "home", lambda: self.now))
        self._depth -= 1

    def chance(self, fault, odds):
        if happens := self.random.random() < odds:
            self.faults[fault] = self.faults.get(fault, 0) + 1
        return happens

    @contextlib.contextmanager
    def call(self, service, slow=True):
        """Before and after any call, the supervisor may stall while others tick, or die. An answer may be lost."""
        self._meanwhile(slow)
        if self.chance("outage", 0.002):
            self.outages[service] = self.now + self.random.uniform(0, 20) * HOUR
        if self.now < self.outages.get(service, 0):
            raise UnreachableError(f"{service} is down.")
        yield
        if self.chance("lost answer", 0.003):
            raise UnreachableError(f"{service} did not answer.")
        self._meanwhile(slow)

    def _meanwhile(self, slow):
        if self.chance("kill", 0.004):
            raise Killed
        if self._depth < 3 and self.chance("overlap", 0.008):
            # A supervisor checks its lease just before it starts a job, and must not stall for long between the two.
            starting = self.state and self.state.leased and self.now - self.state.leased.heartbeat < 60
            self.now += self.random.uniform(0, 3 * HOUR if slow and not starting else 20)
            self.tick()

    # The store

    def read(self):
        with self.call("store"):
            return self.state

    def replace(self, state):
        with self.call("store"):
            if state.revision != (self.state.revision if self.state else 0) + 1:
                return False
            if self.state:
                self._audit(self.state, state)
            self.state = state
            return True

    def _audit(self, before, after):
        assert after.rank >= before.rank, "a verified checkpoint is lost"
        assert sum(job.outcome == "running" for job in after.jobs) <= 1, "two jobs hold the lease"
        if after.rank > before.rank:
            assert after.checkpoints[-1].name.startswith(f"{before.leased.id}/"), "a job without the lease has written"
            assert self.parcels[after.checkpoints[-1].name] == (after.step, True), "a damaged upload counts"

    # The transfers

    scratch = contextlib.nullcontext

    def find_input(self, name):
        return name

    def require_unused_store(self):
        assert not self.parcels or self.state

    def begin(self):
        sizes = {"steps": STEPS, "tokens_per_step": TOKENS_PER_STEP, "save_seconds": 60}
        return State(id="c", recipe="r", record={"data_name": "d", "base": None}, **sizes)

    def run_to_continue(self, state, scratch):
        if not state.checkpoints:
            return 0
        with self.call("store"):
            if state.checkpoints[-1].name not in self.parcels or self.chance("damaged download", 0.05):
                raise DamagedError(f"damage {self.random.random()}")
            return self.parcels[state.checkpoints[-1].name][0]

    def collect(self, cloud, job, state, scratch):
        with self.call(cloud.name):
            if (work := cloud.works[job.id]).cleared:
                return None
            if self.chance("damaged download", 0.05):
                raise DamagedError("damage")
            finished = self.now >= work.ends and work.result == {"status": "finished"}
            saved = Saved(name=f"{job.id}/{self.random.random()}", step=cloud.step_of(work), finished=finished)
        if saved.rank <= state.rank:
            return None
        with self.call("store"):
            self.parcels[saved.name] = saved.step, not self.chance("damaged upload", 0.08)
        with self.call("store"):
            if not self.parcels.get(saved.name, (0, False))[1]:
                raise UnreachableError("The upload arrived damaged.")
        return saved

    def prune(self, state):
        with self.call("store"):
            self.parcels = {
                name: parcel for name, parcel in self.parcels.items() if not state.outlived(name, parcel[0])
            }
            assert all(saved.name in self.parcels for saved in self.state.checkpoints), "a kept checkpoint is pruned"
