"""This is the training loop of every stage. Each process of a group runs it, and the leader decides for all."""

import dataclasses
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from staticfire.config.console import counted, duration, progress, say, warn
from staticfire.config.errors import DivergedError, RewardError
from staticfire.config.storage import DamagedError, Json, verify
from staticfire.costs.pacing import Pacer
from staticfire.engine.flags import RunFlags
from staticfire.engine.schedule import Schedule
from staticfire.engine.stopping import Stop, Supervisor
from staticfire.engine.task import Concludes, Finishes, KeepsSamples
from staticfire.engine.trainer import Trainer
from staticfire.runs.folder import CURVE_FIGURES, curve_loss
from staticfire.runs.results import NOT_METRICS
from staticfire.train.cadence import Cadence, Overhead
from staticfire.train.divergence import DivergenceWatch
from staticfire.train.recorder import Recorder, Snapshot, load_weights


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
    """These held-out metrics are printed during training. If it is empty, all are printed."""
    divergence: DivergenceWatch | None = None
    curve_tokens: int | None = None
    """This is the size in tokens of the periodic evaluations, if the run has fixed it."""
    pacer: Pacer | None = None
    after_correction: Callable[[Schedule], None] = lambda schedule: None

    def __post_init__(self) -> None:
        self._saved_step = self._logged_step = self.trainer.step
        self._saved_at = self._logged_at = time.monotonic()
        self._step_seconds = 0.0
        self._announced_steps = self.schedule.steps
        self._evaluating, self._saving = (Overhead(0.2 if self.pacer else 3.0) for _ in range(2))
        self._best = self.trainer.group.follow(lambda: self.recorder.run.best_checkpoint(self.recorder.best_by))
        self._unwritten_best: Snapshot | None = None

    def train(self) -> Json:
        """Trains to the target, writes the best model, and returns its description. On Stop it saves and re-raises."""
        trainer = self.trainer
        self.recorder.rewind(trainer.step)
        try:
            self._take_steps()
        except (Stop, RewardError) as stop:
            if isinstance(stop, RewardError) or stop.save:
                self._save()
            raise
        except DivergedError:
            self._write_best()
            raise
        finally:
            trainer.feed.rest()
        trainer.loss_scale.require_progress(trainer.step, last=True)
        self._save()
        if isinstance(task := trainer.task, Finishes):
            trainer.insisting(lambda: trainer.infer(lambda: task.finish(self.check)))
        outcome = self._choose_model()
        self.recorder.model(outcome["model_step"], trainer.task.describe_model)
        return outcome

    @property
    def _cadence(self) -> Cadence:
        return Cadence(self.flags, self.schedule.steps, self.trainer.task.tokens_per_step)

    @property
    def _curve_tokens(self) -> int:
        cadence = self._cadence
        return min(self.curve_tokens or cadence.tokens_on_the_way, self.flags.eval_tokens)

    def _take_steps(self) -> None:
        trainer = self.trainer
        flags = self.flags
        first = self.trainer.step + 1
        if 0 < trainer.step < self.schedule.steps and self._evaluation_is_due():
            self._keep_if_best(self._evaluate(self._curve_tokens))  # the last attempt may have been stopped during it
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
                if evaluating:
                    self._keep_if_best(self._evaluate(self._curve_tokens))
                if trainer.group.follow(self._checkpoint_is_due):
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

    def _evaluate(self, most_tokens: int) -> Json:
        """Logs the held-out metrics, and returns them with the step."""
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
        return {"step": step, **metrics}

    def _beats_best(self, row: Json) -> bool:
        """Returns whether an evaluation is at least as good as that of every checkpoint."""
        metric = self.recorder.best_by
        if not (metric and metric.name in row):
            return False
        best = self._best
        return not best or self.trainer.group.follow(lambda: curve_loss(row, metric) <= curve_loss(best, metric))

    def _keep_if_best(self, row: Json) -> None:
        """Saves a new best state. If saving takes too much time, it waits in memory, as a better one may follow."""
        follow = self.trainer.group.follow
        if not self._beats_best(row) or follow(self._is_diverging):
            self._write_best()
            return
        self._best = row
        self._unwritten_best = None
        if follow(lambda: self._saving.allows_more(self._step_seconds)):
            self._save()
        elif self.trainer.step != self._saved_step:
            self._unwritten_best = self._snapshot()

    def _choose_model(self) -> Json:
        """Evaluates the last step, and the best checkpoint on the same rows if that may be better."""
        step = self.trainer.step
        full = self._cadence.last_tokens
        metric = self.recorder.best_by
        may_choose = metric and not metric.is_proxy and not isinstance(self.trainer.task, Finishes)
        rival = self._best if may_choose and self._best and self._best["step"] < step else None
        # A paced run has the small evaluation first too, so that it can finish even if the money ends in the rest.
        small = min(self._curve_tokens, full) if rival or self.pacer else full
        last = self._evaluate(small)
        if rival and (not metric or metric.name not in last or self._beats_best(last) or not self._is_sound(rival)):
            rival = None
        samples = {}
        try:
            if full > small:
                self.recorder.amend({"step": step, CURVE_FIGURES: _figures(last)})
                last = self._evaluate(full)
            rival = rival and self._confirmed(rival, last, full)
            samples = self.trainer.last_samples(self.check)
            if isinstance(task := self.trainer.task, Concludes):
                figures = self.trainer.insisting(lambda: self.trainer.infer(lambda: task.last_figures(self.check)))
                self.recorder.amend({"step": step, **figures})
        except Stop as stop:
            if not (self.pacer and stop.reason in ("max_usd", "hours")):
                raise
            warn(f"No money or time was left for samples, and the figures may be from only {small:,} {self.unit}s.")
        if not rival:
            return {"model_step": step, "samples": samples}
        return {"model_step": rival["step"], "best_step": rival["step"], "metrics": _figures(rival), "samples": samples}

    def _is_sound(self, row: Json) -> bool:
        def is_sound() -> bool:
            self.recorder.wait()  # its thread may be committing, and no file may be open then
            try:
                verify(self.recorder.run.checkpoints.path(row["step"]))
            except DamagedError as error:
                warn(f"{error}. That was the best checkpoint, so the model is the last.")
                return False
            return True

        return self.trainer.group.follow(is_sound)

    def _confirmed(self, rival: Json, last: Json, most_tokens: int) -> Json | None:
        """Returns the rival's evaluation on all rows if it still beats the last step. The model is then the rival."""
        metric = self.recorder.best_by
        assert metric
        self._load_weights(rival["step"])
        row = {"step": rival["step"], **self.trainer.evaluate(most_tokens, self.check)}
        if self.trainer.group.follow(lambda: metric.name in row and curve_loss(row, metric) < curve_loss(last, metric)):
            return row
        self._load_weights(last["step"])
        return None

    def _load_weights(self, step: int) -> None:
        self.trainer.group.follow(self.recorder.wait)
        load_weights(self.trainer, self.recorder.run.checkpoints.path(step))

    def _is_diverging(self) -> bool:
        return bool(self.divergence and self.divergence.alarmed)

    def _checkpoint_is_due(self) -> bool:
        if self._is_diverging():  # saving now would prune a healthy checkpoint
            return False
        overdue = time.monotonic() - self._saved_at >= 60 * self.flags.ckpt_minutes
        return overdue or self.trainer.step % self.flags.ckpt_every == 0

    def _save(self) -> None:
        self._write_best()
        if self.trainer.step != self._saved_step:
            self._write(self._snapshot())

    def _snapshot(self) -> Snapshot:
        started = time.monotonic()
        self.trainer.require_sound()
        self.trainer.group.follow(self.recorder.wait)  # one snapshot in memory at a time
        extra = {"schedule": dataclasses.asdict(self.schedule)}
        snapshot = self.trainer.insisting(lambda: Snapshot.take(self.trainer, extra))
        self._saving.seconds += time.monotonic() - started
        return snapshot

    def _write_best(self) -> None:
        if self._unwritten_best:
            self._write(self._unwritten_best)
            self._unwritten_best = None

    def _write(self, snapshot: Snapshot) -> None:
        self.recorder.checkpoint(snapshot)
        self._saved_step = snapshot.state["step"]
        self._saved_at = time.monotonic()


def _figures(row: Json) -> Json:
    return {name: value for name, value in row.items() if name not in NOT_METRICS}
