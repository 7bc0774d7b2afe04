"""--max-usd: the meter on a simulated clock, and the real watchdog and rehearsal."""

import contextlib
import json
import math
import random
import signal
import subprocess
import sys
from collections import Counter

import pytest

from staticfire.config.errors import RunError
from staticfire.costs.ledger import REHEARSAL_ENTRY_SECONDS, Attempt, Ledger
from staticfire.costs.meter import STARTUP_SECONDS, Limits, Meter
from staticfire.engine.stopping import Stop
from tests.running import ROOT, finish, logged_steps, start, train, training, wait_for


class Killed(BaseException):
    pass


class Platform:
    """Bills each container for as long as it lives, and repeats a call as Modal does.

    The meter is the real one. The loop, the clock, the volume and the watchdog are simulated.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rate = self.random.choice([0.00023, 0.00029, 0.00116])
        self.step_seconds = 10 ** self.random.uniform(0, 1.8)
        self.save_seconds = self.random.uniform(1, 40)
        self.seconds_between_faults = 10 ** self.random.uniform(2, 4)
        self.stored = Ledger().model_dump_json()
        self.now, self.billed, self.saved_step, self.events = 0.0, 0.0, 0, Counter()

    @property
    def ledger(self):
        return Ledger.model_validate_json(self.stored)

    def launch(self, cap, name):
        limits = Limits(None, cap, "L4", self.rate, True, self.save_seconds)
        if limits.refusal(self.ledger):  # on the CPU, before any GPU starts
            return
        failures = 0
        while failures <= 5:
            self.events[outcome := self.container(limits, name)] += 1
            if outcome in ("paused", "failed"):
                return
            failures += outcome != "interrupted"
            self.now += self.random.choice([0, 5, 3000])  # waiting for a GPU is free

    def container(self, limits, launch):
        self.kill_at = self.fault_at = math.inf
        self.preempted = False
        self.spend(self.random.uniform(1, STARTUP_SECONDS - 10))
        ledger = self.ledger

        def store():
            self.spend(self.random.uniform(0, 2))
            self.stored = ledger.model_dump_json()

        def arm(seconds):
            self.kill_at = min(self.now + seconds, self.grace_ends)

        self.grace_ends = math.inf
        meter = Meter(ledger, limits, store, arm, lambda: self.now)
        try:
            outcome = self.attempt(meter, launch)
            meter.end(outcome)
        except Killed:
            outcome = "killed"
        self.kill_at = self.fault_at = math.inf
        self.spend(self.random.uniform(0, 5))  # shutting down
        return outcome

    def attempt(self, meter, launch):
        step = self.saved_step
        try:
            meter.begin(launch, step, self.now)
            self.fault_at = self.now + self.random.expovariate(1 / self.seconds_between_faults)
            while not self.preempted:
                meter.check()
                meter.keep_alive()
                self.spend(self.step_seconds * self.random.uniform(0.8, 1.2))
                if (step := step + 1) % 20 == 0:
                    self.save(meter, step)
            outcome = "interrupted"
        except Stop:
            outcome = "paused"
        except RunError:
            return "failed"
        if step > self.saved_step:
            self.save(meter, step)
        return outcome

    def save(self, meter, step):
        self.spend(self.save_seconds * self.random.uniform(0.2, 0.9))
        self.saved_step = step
        meter.renew()

    def spend(self, seconds):
        if self.now + seconds > self.fault_at:
            self.events[fault := self.random.choice(["preemption", "kill", "hang"])] += 1
            if fault == "hang":
                seconds = 24 * 3600  # until Modal's timeout, if nothing else ends it
            else:
                self.preempted, self.grace_ends = True, self.fault_at + 30 * (fault == "preemption")
                self.kill_at = min(self.kill_at, self.grace_ends)
            self.fault_at = math.inf
        lived = min(seconds, self.kill_at - self.now)
        self.now += lived
        self.billed += lived * self.rate
        if lived < seconds:
            raise Killed


def test_true_spend_never_passes_the_cap_over_a_thousand_schedules():
    events, shares_used = Counter(), []
    for seed in range(1000):
        platform, cap = Platform(seed), 0.0
        for launch in range(3):  # and a higher cap continues it
            cap += platform.rate * 10 ** platform.random.uniform(1.5, 3.6)
            platform.launch(cap, str(launch))
            assert platform.billed <= cap, f"seed {seed}"
            assert platform.billed <= platform.ledger.usd() + 1e-9, f"seed {seed}: the ledger must not undercount"
        events += platform.events
        shares_used.append(platform.billed / cap)
    assert min(events[name] for name in ("preemption", "kill", "hang", "paused", "killed")) > 500
    assert sorted(shares_used)[500] > 0.75, "a cap that is kept by spending nothing would be no use"


def test_without_faults_it_pauses_with_a_checkpoint_and_the_watchdog_never_fires():
    for seed in range(200):
        platform = Platform(seed)
        platform.seconds_between_faults = 1e12
        platform.launch(platform.rate * 3000, "a")
        assert platform.events == {"paused": 1}
        assert platform.saved_step > 0
        assert platform.billed > 2600 * platform.rate


def attempt(**fields):
    return Attempt(**{"id": "a", "launch": "x", "started": 0, "from_step": 5, "to_step": 5} | fields)


@pytest.mark.parametrize(
    ("earlier", "stops"),
    [
        ({"outcome": "crashed"}, True),
        ({}, True),
        ({"outcome": "interrupted"}, False),
        ({"launch": "y"}, False),
        ({"from_step": 4}, False),
    ],
)
def test_a_crash_loop_without_progress_stops(earlier, stops):
    meter = Meter(Ledger(attempts=[attempt(**earlier) for _ in range(3)]), Limits(), lambda: None, print, lambda: 0)
    with pytest.raises(RunError, match="past step 5") if stops else contextlib.nullcontext():
        meter.begin("x", 5, 0)
    assert len(meter.ledger.attempts) == 4


def test_rehearsed_dollars_never_count_against_a_real_cap():
    ledger = Ledger(attempts=[attempt(rehearsed=True, usd_per_second=1, charged_seconds=100, outcome="paused")])
    assert Limits(max_usd=1, usd_per_second=0.001, rented=True).refusal(ledger) is None
    assert Limits(max_usd=1, usd_per_second=0.001).refusal(ledger).reason == "max_usd"


@pytest.mark.parametrize(
    ("then", "status"), [("sum(range(10**13))", -signal.SIGKILL), ("w.arm(600); time.sleep(2)", 0)]
)
def test_the_watchdog_ends_a_hang_that_holds_the_interpreter_and_spares_a_renewal(then, status):
    code = f"import time; from staticfire.costs.watchdog import Watchdog; w = Watchdog(); w.arm(1.5); {then}"
    child = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (child.returncode, "its watchdog killed it" in child.stderr) == (status, status != 0)


@pytest.mark.slow
def test_a_killed_attempt_is_still_counted(text_file, workspace):
    process = start(*training(text_file, run="r", steps="1M", no_compile=True, gpu="L4", max_usd=1))
    wait_for(lambda: logged_steps(workspace.runs / "r"))
    process.kill()
    process.communicate()
    (reserved,) = Ledger.read(workspace.runs / "r").attempts
    assert reserved.charged_seconds >= 600
    ran = train(text_file, run="r", gpu="L4", max_usd=1, hours=(reserved.seconds + 0.5) / 3600)
    lost, paused = Ledger.read(workspace.runs / "r").attempts
    assert (lost.outcome, paused.outcome) == ("lost", "paused")
    assert lost.charged_seconds == pytest.approx(
        min(paused.started - lost.started, reserved.seconds + REHEARSAL_ENTRY_SECONDS)
    )
    assert ran.result["usd"] == pytest.approx(lost.usd + paused.usd, abs=1e-6)


def test_a_damaged_ledger_is_never_read_as_nothing_spent(text_file, workspace):
    train(text_file, run="r", steps=1)
    (workspace.runs / "r" / "ledger.json").write_text("{")
    assert "what this run has spent is unknown" in train(text_file, run="r", steps=2).result["error"]


@pytest.mark.slow
def test_a_rehearsed_run_pauses_under_its_cap_and_a_higher_cap_continues_it(text_file, workspace):
    def rehearse(cap):
        ran = finish(start(*training(text_file, run="r", tokens="1B", gpu="L4", max_usd=cap, log_every=1000)))
        assert (ran.status, ran.result["status"], ran.result["reason"]) == (0, "paused", "max_usd")
        assert ran.result["usd_is_rehearsed"]
        assert 0.5 * cap < ran.result["usd"] < cap
        return ran.result["step"]

    first = rehearse(0.008)
    assert 0 < first == rehearse(0.008) < rehearse(0.014)
    assert Ledger.read(workspace.runs / "r").usd() == 0
    assert json.loads((workspace.runs / "r" / "result.json").read_text())["status"] == "paused"
