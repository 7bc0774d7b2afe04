"""The one training loop. Every process of a group runs it, and the leader decides for all."""

import dataclasses
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from staticfire.config.console import counted, duration, progress, say, warn
from staticfire.config.errors import RewardError
from staticfire.costs.pacing import Pacer
from staticfire.engine.flags import RunFlags
from staticfire.engine.schedule import Schedule
from staticfire.engine.stopping import Stop, Supervisor
from staticfire.engine.task import Finishes, KeepsSamples
from staticfire.engine.trainer import Trainer
from staticfire.train.cadence import Cadence, Overhead
from staticfire.train.divergence import DivergenceWatch
from staticfire.train.recorder import Recorder, Snapshot


@dataclass
class Loop:
    trainer: Trainer
    schedule: Schedule
    peak_lr: float
    flags: RunFlags
    supervisor: Supervisor
    recorder: Recorder
    after_first_step: Callable[[], None] = lambda: None
    after_log: Callable[[float], None] = lambda seconds_per_step: None
    unit: str = "token"
    shown: Collection[str] = ()
    """The held-out metrics to print on the way. Without any, all are printed."""
    divergence: DivergenceWatch | None = None
    is_best: Callable[[dict[str, float]], bool] = lambda metrics: False
    """Whether held-out metrics beat those of every checkpoint. Only the leader is asked."""
    pacer: Pacer | None = None
    after_correction: Callable[[Schedule], None] = lambda schedule: None

    def __post_init__(self) -> None:
        self._saved_step = self._logged_step = self.trainer.step
        self._saved_at = self._logged_at = time.monotonic()
        self._step_seconds, self._announced_steps = 0.0, self.schedule.steps
        self._evaluating, self._saving = (Overhead(0.2 if self.pacer else 3.0) for _ in range(2))

    def train(self) -> dict[str, str]:
        """Train to the target, evaluate, write the model and return samples. A Stop saves and passes on."""
        trainer = self.trainer
        self.recorder.rewind(trainer.step)
        try:
            self._take_steps()
        except (Stop, RewardError) as stop:
            if isinstance(stop, RewardError) or stop.save:
                self._save()
            raise
        finally:
            trainer.feed.rest()
        trainer.loss_scale.require_progress(trainer.step, last=True)
        self._save()
        if isinstance(task := trainer.task, Finishes):
            trainer.insisting(lambda: trainer.infer(lambda: task.finish(self.check)))
        samples = self._evaluate_and_sample()
        self.recorder.model(trainer.step, trainer.task.describe_model)
        return samples

    @property
    def _cadence(self) -> Cadence:
        return Cadence(self.flags, self.schedule.steps, self.trainer.task.tokens_per_step)

    def _take_steps(self) -> None:
        trainer = self.trainer
        flags = self.flags
        first = self.trainer.step + 1
        if 0 < trainer.step < self.schedule.steps and self._evaluation_is_due():
            self._evaluate(self._cadence.tokens_on_the_way)  # the last attempt may have been stopped in this one
        with progress("step", 1, line_seconds=0) as show:
            while trainer.step < self.schedule.steps:
                if trainer.step >= (self._cadence.pause_step or self.schedule.steps):
                    raise Stop("paused", "pause_at", "It has reached --pause-at. Without that, it goes on.")
                lr = self._advance()
                last = trainer.step == self.schedule.steps
                evaluating = not last and self._evaluation_is_due()
                if last or evaluating or trainer.step % flags.log_every == 0:
                    show(trainer.step / self.schedule.steps, self._log(lr))
                if trainer.step == first:
                    self.after_first_step()
                    self._logged_step, self._logged_at = first, time.monotonic()  # tokens/s leaves compiling out
                metrics = self._evaluate(self._cadence.tokens_on_the_way) if evaluating else None
                if trainer.group.follow(lambda: self._checkpoint_is_due(metrics)):  # noqa: B023
                    self._save()

    def _advance(self) -> float:
        """Takes a step, and returns its learning rate."""
        if self.pacer:
            self._pace(self.pacer)
        lr = self.peak_lr * self.schedule.factor(self.trainer.step)
        started = time.monotonic()
        self.trainer.target = self.schedule.steps
        self.trainer.advance(lr, self.check)
        self._step_seconds += (seconds := time.monotonic() - started)
        if self.pacer:
            self.pacer.timed_step(seconds)
        return lr

    def _pace(self, pacer: Pacer) -> None:
        step = self.trainer.step
        before = self.schedule.steps
        closing = min(self._cadence.last_tokens / self.trainer.task.tokens_per_step * 2 / 3, before / 10)
        steps = self.trainer.group.follow(lambda: pacer.target(step, before, self.supervisor.spare_seconds(), closing))
        if steps != before:
            self.schedule = self.schedule.corrected(step, steps)
            self.after_correction(self.schedule)
            if abs(steps - self._announced_steps) > self._announced_steps / 8:
                self._announced_steps = steps
                say(f"At the speed so far, the money buys {counted(steps, 'step')}. That is the target now.")

    def check(self) -> None:
        """Raises Stop when a signal or a limit ends the attempt."""

        def check() -> None:
            self.recorder.poll()
            self.supervisor.check(self.trainer.step)

        self.trainer.group.follow(check)

    def _log(self, lr: float) -> str:
        step = self.trainer.step
        task = self.trainer.task
        losses = self.trainer.take_losses()
        seconds_per_step = (time.monotonic() - self._logged_at) / (step - self._logged_step)
        speed = task.tokens_per_step / seconds_per_step
        row = {"step": step, "tokens": step * task.tokens_per_step, "lr": lr, **losses}
        self.recorder.log(row | {"tokens_per_second": round(speed, 1)})
        self._logged_step, self._logged_at = step, time.monotonic()
        if self.divergence:
            self.divergence.check(row, last=step == self.schedule.steps)
        parts = [f"{name.removesuffix('_loss')} {losses[name]:.3f}" for name in task.loss_names[:2] if name in losses]
        if skipped := losses.get("skipped_steps"):
            parts.append(f"{skipped:,} skipped")
        self.after_log(seconds_per_step)
        left = duration((self.schedule.steps - step) * seconds_per_step)
        return "  ".join([f"{step}/{self.schedule.steps}", *parts, f"{speed:,.0f} {self.unit}s/s", f"{left} left"])

    def _evaluation_is_due(self) -> bool:
        cadence = self._cadence
        step = self.trainer.step
        if step == cadence.pause_step or step % cadence.interval:
            return step == cadence.pause_step
        return not cadence.automatic or self.trainer.group.follow(
            lambda: self._evaluating.allows_more(self._step_seconds)
        )

    def _evaluate(self, most_tokens: int) -> dict[str, float]:
        started = time.monotonic()
        step = self.trainer.step
        metrics = self.trainer.evaluate(most_tokens, self.check)
        samples = {"samples": task.latest_samples} if isinstance(task := self.trainer.task, KeepsSamples) else {}
        self.recorder.amend({"step": step, **metrics, **samples})
        if step < self.schedule.steps:
            figures = (f"{name} {value:.3f}" for name, value in metrics.items() if name in (self.shown or metrics))
            say(f"held out at step {step}: {'  '.join(figures)}")
        self._evaluating.seconds += (seconds := time.monotonic() - started)
        self._logged_at += seconds  # tokens/s leaves evaluation out
        if self.pacer:
            self.pacer.timed_evaluation(seconds)
        return metrics

    def _evaluate_and_sample(self) -> dict[str, str]:
        """A paced run has a small evaluation first, so that it can finish even if the money ends in the rest."""
        cadence = self._cadence
        first = min(cadence.tokens_on_the_way, cadence.last_tokens) if self.pacer else cadence.last_tokens
        self._evaluate(first)
        try:
            if cadence.last_tokens > first:
                self._evaluate(cadence.last_tokens)
            return self.trainer.last_samples(self.check)
        except Stop as stop:
            if not (self.pacer and stop.reason in ("max_usd", "hours")):
                raise
            warn(f"No money or time was left for samples, and the figures may be from only {first:,} {self.unit}s.")
            return {}

    def _checkpoint_is_due(self, metrics: dict[str, float] | None) -> bool:
        if self.divergence and self.divergence.alarmed:  # it would push a sound one out
            return False
        overdue = time.monotonic() - self._saved_at >= 60 * self.flags.ckpt_minutes
        best = bool(metrics and self._saving.allows_more(self._step_seconds) and self.is_best(metrics))
        return best or overdue or self.trainer.step % self.flags.ckpt_every == 0

    def _save(self) -> None:
        if self.trainer.step == self._saved_step:
            return
        started = time.monotonic()
        self.trainer.require_sound()
        self.trainer.group.follow(self.recorder.wait)  # one snapshot in memory at a time
        extra = {"schedule": dataclasses.asdict(self.schedule)}
        self.recorder.checkpoint(self.trainer.insisting(lambda: Snapshot.take(self.trainer, extra)))
        self._saved_step, self._saved_at = self.trainer.step, time.monotonic()
        self._saving.seconds += self._saved_at - started
