"""The supervisor stops the loop and stores what it saves. A run that ends early gets its advice here too."""

import math
import signal
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

from staticfire.config.console import counted
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import Grace, Limits, Meter
from staticfire.costs.pacing import BESIDES_STEPS
from staticfire.engine.stopping import Stop
from staticfire.runs.folder import CURVE_FIGURES, Checkpoints, RunFolder, RunRecord, step_of
from staticfire.runs.hub_store import HubMirror
from staticfire.train.limits import LEAST_CPU_USD
from staticfire.train.targets import finishing_steps
from staticfire.train.trackers import Tracker


@dataclass
class AttemptSupervisor:
    """The loop reaches signals, limits, trackers and checkpoint storage through this object."""

    meter: Meter
    workspace: Workspace
    signals: list[signal.Signals]
    mirror: HubMirror | None = None
    trackers: list[Tracker] = field(default_factory=list)
    grace: Grace | None = None
    """This and `checkpoints` are set on platforms that kill the process soon after a signal."""
    checkpoints: Checkpoints | None = None
    run: str | None = None
    """The `stop` command reaches the attempt under this run name."""

    def __post_init__(self) -> None:
        self._step = self._step_when_idle = self._stored_step = 0

    def check(self, step: int) -> None:
        self._step = step
        if self.signals:
            raise interruption(self.signals, save=not self.grace or self.grace.allows_save(self._is_saving()))
        self.require_wanted()
        self.meter.check()
        if step > self.meter.attempt.from_step and self.workspace.deadline and time.time() > self.workspace.deadline:
            raise Stop("paused", "deadline", "Its container's time is nearly up. It goes on in another.")

    def seconds_used(self) -> float:
        return self.meter.seconds

    def spare_seconds(self) -> float:
        return self.meter.spare_seconds

    def require_wanted(self) -> None:
        if self.run:
            require_wanted(self.run, self.workspace)

    def keep_alive(self) -> None:
        self.meter.keep_alive()
        self._writer_is_idle()

    def between_files(self) -> None:
        """Checks for a kill while inputs are copied, which can take longer than a platform waits after its signal."""
        if self._about_to_be_killed():
            raise interruption(self.signals)
        self.meter.keep_alive()

    def logged(self, row: Json) -> Json:
        row = row | {"seconds": round(self.meter.seconds, 2), "usd": round(self.meter.usd, 6)}
        for track in self.trackers:
            track({name: value for name, value in row.items() if name not in ("samples", CURVE_FIGURES)})
        self._writer_is_idle()
        return row

    def saved(self, checkpoint: Path) -> None:
        self.meter.attempt.to_step = step_of(checkpoint)
        self.meter.renew()  # which commits
        if self.grace:
            self.grace.saved()
        self._offer(checkpoint)
        self._stored_step = step_of(checkpoint)

    def upload_inherited(self) -> None:
        """On a retry that saved nothing, uploads the last checkpoint, because the previous attempt may not have."""
        attempts = self.meter.ledger.attempts
        is_retry = len(attempts) > 1 and attempts[-2].launch == attempts[-1].launch
        if is_retry and not self._stored_step and self.checkpoints and (step := self.checkpoints.newest_step()):
            self._offer(self.checkpoints.path(step))

    def commit(self) -> None:
        self.meter.renew()

    def finish_upload(self) -> str | None:
        """Waits for the Hub upload until another signal arrives or the money ends. Returns any error message.

        A container that is about to be killed does not wait. Its successor uploads in its place.
        """
        if not self.mirror:
            return None
        if self._about_to_be_killed():
            self.mirror.close(lambda: False)
            return "There was no time left for the Hub."
        signals = len(self.signals)

        def may_wait() -> bool:
            self.meter.keep_alive()
            return len(self.signals) == signals and self.meter.seconds_left > 2

        return self.mirror.close(may_wait)

    def _offer(self, checkpoint: Path) -> None:
        """Queues a checkpoint for the Hub, unless a kill is coming: staging it copies every byte once more."""
        if self.mirror and not self._about_to_be_killed():
            self.mirror.offer(checkpoint)

    def _about_to_be_killed(self) -> bool:
        return bool(self.grace and self.signals)

    def _writer_is_idle(self) -> None:
        """Notes that no save is under way, which holds because its callers run on the thread that saves."""
        self._step_when_idle = self._step
        if self.grace:
            self.grace.writer_is_idle()

    def _is_saving(self) -> bool:
        # Paths are tested by name, because a listing opens the folder, which would fail the commit of that very save.
        stored = max(self._stored_step, self.meter.attempt.from_step)
        steps = range(max(self._step_when_idle, stored + 1), self._step + 1)
        return any(self.checkpoints.path(step).exists() for step in steps) if self.checkpoints else False


def require_wanted(run: str, workspace: Workspace) -> None:
    if workspace.stop_is_requested(run):
        raise Stop("paused", "stop", "`stop` has asked for that. The same command continues it.")


def interruption(signals: list[signal.Signals], save: bool = True) -> Stop:
    name = signals[0].name
    unsaved = "" if save else ", with too little time left for another checkpoint"
    return Stop("interrupted", name, f"It received {name}{unsaved}. The same command continues it.", save)


_OPENING_AND_CLOSING_SECONDS = 20  # loading the model, and its last evaluation


def with_advice(outcome: Result, run: RunFolder, record: RunRecord, ledger: Ledger, limits: Limits) -> Result:
    if outcome.reason == "diverged":
        return _where_to_return(outcome, run, record)
    if outcome.reason == "max_usd":
        return _price_of_finishing(outcome, run, record, ledger, limits)
    return outcome


def _where_to_return(outcome: Result, run: RunFolder, record: RunRecord) -> Result:
    best = run.best_checkpoint(record.main_metric)
    metric = record.main_metric
    if not (step := best["step"] if best else run.checkpoints.newest_step()):
        return outcome.but(
            error=f"{outcome.error} It has no checkpoint to return to. Start a new run with a lower --lr."
        )
    which = f"best checkpoint, with {metric.name} {best[metric.name]:.4g}," if best and metric else "last checkpoint"
    command = f"--run {run.name} --rollback {step} --lr {record.config['lr'] / 3:.2g}"
    return outcome.but(
        error=f"{outcome.error} Its {which} is step {step}. Go on from it with {command}", best_step=step
    )


def _price_of_finishing(outcome: Result, run: RunFolder, record: RunRecord, ledger: Ledger, limits: Limits) -> Result:
    if not (step := run.checkpoints.newest_step()):
        return outcome
    rates = [row["tokens_per_second"] for row in run.metrics()[-20:] if row.get("tokens_per_second")]
    seconds = record.tokens_per_step / statistics.median(rates) if rates else ledger.seconds() / step
    steps = finishing_steps(record, step) - step
    overhead = limits.rented * LEAST_CPU_USD
    usd = limits.usd_per_second * (steps * seconds * BESIDES_STEPS + _OPENING_AND_CLOSING_SECONDS)
    needed = ledger.usd(rehearsed=limits.rehearsed) + 1.2 * usd + limits.smallest_useful_usd() + overhead
    usd += limits.usd_per_second * limits.startup_seconds + overhead
    command = f"--run {run.name} --finish --gpu {limits.gpu} --max-usd {math.ceil(needed * 1000) / 1000:g}"
    message = (
        f"{outcome.message} Its checkpoint can be used as it is. To end it with a decay of {counted(steps, 'step')}, "
        f"for about {usd:.2g} USD, give {command}"
    )
    return outcome.but(message=message, finish_usd=round(usd, 6))
