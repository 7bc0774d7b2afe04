"""A pipeline on Modal, on a simulated clock. Its plan, conductors, stored state and meters are the real ones."""

import math
import random
from types import SimpleNamespace

from staticfire.cloud import chains
from staticfire.cloud.calls import Answer, Job
from staticfire.cloud.launch import inference_seconds
from staticfire.config.errors import InputError, RunError
from staticfire.config.results import Result
from staticfire.config.storage import seal
from staticfire.config.workspace import Workspace
from staticfire.costs.host import cpu_host
from staticfire.costs.ledger import Charge, Ledger
from staticfire.costs.meter import STARTUP_SECONDS, Limits
from staticfire.costs.pacing import seconds_for_steps
from staticfire.costs.prices import Prices
from staticfire.engine.flags import RecipeFlags
from staticfire.engine.schedule import Schedule
from staticfire.pipelines import pipeline as pipelines
from staticfire.pipelines.budgeting import conductor_usd_per_second
from staticfire.runs.folder import RunFolder
from tests.standins.simulated_budget import SimulatedRun

CPU_RATE = Prices().cpu_usd_per_second(cpu_host())
STEPS = 300


class ConductorLost(Exception):
    pass


class Shared(dict):
    def put(self, key, value, skip_if_exists=False):
        self[key] = value


class SimulatedPipeline:
    """Each card is between the quoted speed and a third of it, and a pass has up to four preemptions.

    One conductor in five is lost at some write or during its step. Modal runs it again, or one time in four the user
    has to repeat the command. A card may take ten minutes to come.
    """

    def __init__(self, seed, plan, home, monkeypatch):
        self.random = draw = random.Random(seed)
        self.plan, self.home, self.shared = plan, home, Shared()
        self.now = self.billed = 0.0
        self.calls, self.finished, self.doom = {}, [], math.inf
        self.slowness = {step.name: math.exp(draw.uniform(0, math.log(3))) for step in plan.steps}
        # A preemption comes when the containers have been billed this much.
        self.preemptions = sorted(draw.uniform(0, plan.budget) for _ in range(draw.randrange(5)))
        monkeypatch.setattr(chains, "find_stage", lambda name: SimpleNamespace(conduct=self.conduct))
        monkeypatch.setattr(pipelines, "time", SimpleNamespace(time=lambda: self.now))
        monkeypatch.setattr(pipelines, "_shortening", lambda *_: "")
        monkeypatch.setattr(pipelines, "_figure", lambda *_: "")

    def run(self):
        commands = 0
        job = chains.with_chain(Job(stage="pipeline", launch="0"), self.plan)
        while isinstance(job, Job):
            self.wait(self.random.uniform(5, 50))
            self.doom = self.random.randrange(8) if self.random.random() < 0.2 else math.inf
            try:
                job = chains.conduct_chain(job, self)
            except ConductorLost:
                if self.random.random() < 0.25:
                    self.now += 600
                    job = chains.with_chain(Job(stage="pipeline", launch=str(commands := commands + 1)), self.plan)
            except InputError as error:
                return error.as_result()
        return job.result.as_json()

    def workspace(self, launch):
        workspace = Workspace(self.home)
        workspace.commit = self.may_be_lost
        return workspace

    def may_be_lost(self):
        self.doom -= 1
        if self.doom < 0:
            raise ConductorLost

    def wait(self, seconds):
        self.now += seconds
        self.billed += seconds * conductor_usd_per_second()

    def conduct(self, job, _):
        if job.launch not in self.calls:
            step = pipelines.Pipeline.stored(self.plan.name, pipelines.FolderFiles(self.home / "runs")).waiting[0]
            assert not (step.run and step.name in self.finished)
            work = self.train if step.run else self.use if step.estimate.gpu else self.export
            self.calls[job.launch] = result = work(step, job.flags)
            self.finished += [step.name] * (result.status == "finished")
        self.may_be_lost()
        return Answer(result=self.calls[job.launch])

    def on_cpu(self, seconds):
        self.now += seconds
        self.billed += seconds * CPU_RATE
        return Charge(id=str(self.now), launch="", purpose="", started=0, seconds=seconds + 5, usd_per_second=CPU_RATE)

    def quoted_seconds(self, step, starts):
        return (sum(step.estimate.hours) / 2 * 3600 - starts * STARTUP_SECONDS) if step.estimate.hours else 60

    def train(self, step, flags):
        (run := RunFolder(self.home / "runs" / step.run)).path.mkdir(exist_ok=True)
        rate = step.estimate.usd_per_second
        ledger = Ledger.read(run.path)
        ledger.charges.append(self.on_cpu(self.random.uniform(20, 90)))
        self.wait(self.random.choice([0, 0, 30, 600]))
        limits = Limits(None, flags["budget"], flags["gpu"], rate, rented=True, save_seconds=12)
        affordable = seconds_for_steps(limits, ledger.usd())
        quoted = max(affordable if step.estimate.flexible else self.quoted_seconds(step, 1), 1) / STEPS
        attempts = self.calls.setdefault(step.run, SimulatedRun(self.random.random()))
        if not attempts.saved:
            attempts.most_steps = 10**9 if step.estimate.flexible else STEPS
            attempts.step_seconds = quoted * self.slowness[step.name]
            attempts.schedule = Schedule.plan(RecipeFlags(), min(max(int(affordable / quoted), 1), STEPS))
        attempts.limits, attempts.ledger, attempts.now = limits, ledger, (began := self.now)
        attempts.preemptions = [began + (usd - self.billed) / rate for usd in self.preemptions]
        status = "finished" if attempts.run().finished else "paused"
        self.now = attempts.now
        self.billed += (self.now - began) * rate
        ledger.write(run.path)
        result = Result(
            status=status, run=run.name, usd=ledger.usd(), reason=None if status == "finished" else "max_usd"
        )
        run.write_result({"format_version": 1} | result.as_json())
        if status == "finished":
            run.model.mkdir()
            seal(run.model)
        return result

    def use(self, step, flags):
        usd = self.on_cpu(self.random.uniform(20, 60)).usd
        self.wait(self.random.choice([0, 0, 30, 600]))
        rate = step.estimate.usd_per_second
        try:
            timeout = inference_seconds(flags, None, usd)
        except InputError as error:
            return Result.of_error(error).but(usd=usd)
        while timeout >= STARTUP_SECONDS:
            work = self.random.uniform(5, 30) + self.quoted_seconds(step, 2) * self.slowness[step.name]
            cuts = [(at - self.billed) / rate for at in self.preemptions if at > self.billed + 1e-9]
            lived = min([work, timeout, *cuts])
            seconds = lived + self.random.uniform(10, 50)
            self.now += seconds
            self.billed += seconds * rate
            usd += (seconds + 5) * rate
            if lived == work:
                return Result(usd=usd)
            timeout -= lived + STARTUP_SECONDS
        return Result.of_error(RunError("It reached its cap.")).but(usd=usd)

    def export(self, step, flags):
        seconds = self.quoted_seconds(step, 0) * self.slowness[step.name]
        most = max(flags["max_usd"] / CPU_RATE - STARTUP_SECONDS, 2 * STARTUP_SECONDS)
        usd = self.on_cpu(seconds if seconds < most else most + 30).usd
        return Result(usd=usd) if seconds < most else Result.of_error(RunError("It reached its cap.")).but(usd=usd)
