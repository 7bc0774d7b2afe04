"""What a sweep and its dry run report."""

from staticfire.config.console import counted, duration, table
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json


class TrialResult(Record):
    run: str
    values: Json
    status: str
    """finished, dropped (it was paused because others were better), failed, or waiting for its turn."""
    step: int
    steps: int | None
    value: float | None
    """The value of the sweep's metric, at `step`."""
    seconds: float
    usd: float
    error: str | None = None


class SweepResult(Result):
    """The result of a sweep. Its `metrics` are those of the best run."""

    stage: str = "sweep"
    metric: str
    best: str | None
    """The run of the best trial that has finished."""
    trials: list[TrialResult]
    """Best first."""
    step: int = 0
    seconds: float
    usd: float
    usd_is_rehearsed: bool

    def table(self) -> tuple[list[str], list[list[str]]]:
        header = ["Run", *self.trials[0].values, "Status", "Step", self.metric, "Time", "USD"]
        return header, [
            [
                *(trial.run, *map(str, trial.values.values()), trial.status, f"{trial.step:,}/{trial.steps or 0:,}"),
                *("-" if trial.value is None else f"{trial.value:.4f}", duration(trial.seconds), f"{trial.usd:.4f}"),
            ]
            for trial in self.trials
        ]

    def lines(self) -> list[str]:
        cost = f", {self.usd:.4f} USD{' (rehearsed)' if self.usd_is_rehearsed else ''}" if self.usd else ""
        lines = [*table(*self.table()), *(f"{trial.run}: {trial.error}" for trial in self.trials if trial.error), ""]
        lines.append(f"Sweep {self.run} {self.status}: {duration(self.seconds)}{cost}. {self.message}".rstrip())
        values = " ".join(f"{name}={value}" for name, value in self.trials[0].values.items())
        return lines + ([f"Best: {self.best}, with {values}."] if self.best else [])


class SweepDryRun(Result):
    stage: str = "sweep"
    trials: list[Json]
    rounds: list[tuple[int, float]]
    """How many trials go on to each share of their target."""
    gpu: str
    usd: float = 0.0
    estimate_usd: tuple[float, float]
    full_grid_usd: tuple[float, float]
    command: str
    warnings: list[str]

    def lines(self) -> list[str]:
        rounds = ", then ".join(f"{counted(count, 'trial')} to {share:.0%}" for count, share in self.rounds)
        return [
            *table(
                ["Trial", *self.trials[0]],
                [[str(at), *map(str, each.values())] for at, each in enumerate(self.trials, 1)],
            ),
            "",
            "Proved on this CPU: one trial of each size was trained, saved, resumed and evaluated.",
            f"It takes {rounds} of the target.",
            "On {}, that costs {:.2f} to {:.2f} USD. Finishing every trial would cost {:.2f} to {:.2f}.".format(
                self.gpu, *self.estimate_usd, *self.full_grid_usd
            ),
            "",
            self.command,
        ]
