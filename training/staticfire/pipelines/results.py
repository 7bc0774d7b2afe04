"""What a pipeline and its dry run report."""

import textwrap

from staticfire.config.console import Table, table
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json
from staticfire.costs.plan import Range, span
from staticfire.pipelines.gate import Verdict

_WRITING = ("generate", "export", "run_script")


class StepResult(Record):
    name: str
    stage: str
    run: str | None
    status: str
    usd: float
    """What it has spent in this pass. In a dry run: the most that it is expected to spend."""
    gpu: str | None = None
    reused: bool = False
    """Whether an earlier pass finished it."""
    output: str | None = None
    """The path of what @NAME stands for."""
    figure: str = ""
    """Its main held-out figure or score, in words."""
    note: str = ""
    result: Json | None = None
    """The result of its stage."""
    hours: Range | None = None
    estimate_usd: Range | None = None
    """Only a dry run has this and `hours`, and only for a step whose work it can tell."""


class PipelineResult(Result):
    """`metrics` are those of the last step that has any."""

    stage: str = "pipeline"
    usd: float
    usd_is_rehearsed: bool = False
    budget: float | None = None
    promoted: bool
    promotion: Verdict | None = None
    steps: list[StepResult]

    def table(self) -> Table:
        rows = [
            [
                *(step.name, step.stage, "reused" if step.reused else step.status, step.gpu or "-"),
                *(f"{step.usd:.4f}", step.run or "-", step.figure or "-"),
            ]
            for step in self.steps
        ]
        return ["Step", "Stage", "Status", "GPU", "USD", "Run", "Figure"], rows

    def notes(self) -> list[str]:
        cost = f": {self.usd:.4f} of {self.budget:g} USD" if self.budget else ""
        cost += " (rehearsed)" if self.usd_is_rehearsed else ""
        return [
            *(f"{step.name}: {step.note}" for step in self.steps if step.note),
            *(f"{step.name} wrote {step.output}" for step in self.steps if step.output and step.stage in _WRITING),
            *([self.promotion.message] if self.promotion else []),
            f"Pipeline {self.run} {self.status}{cost}. {self.message}".rstrip(),
        ]

    def lines(self) -> list[str]:
        return [*table(*self.table()), "", *self.notes()]


class PipelineDryRun(PipelineResult):
    """Here `usd` is the most that the steps are expected to spend together. Nothing was spent."""

    estimate_usd: Range
    needed_usd: float
    """The smallest budget that would be accepted."""
    prices_date: str
    command: str

    def lines(self) -> list[str]:
        rows = [
            [
                *(step.name, step.stage, step.status, step.gpu or "CPU", span(step.hours) if step.hours else "unknown"),
                span(step.estimate_usd) if step.estimate_usd else f"{step.usd:.2f} set aside",
            ]
            for step in self.steps
        ]
        within = f", within the budget of {self.budget:g}" if self.budget else ""
        notes = [f"{step.name}: {step.note}" for step in self.steps if step.note]
        notes.append("Not proved: the GPUs' kernels, speed and memory, and the data beyond what was read.")
        return [
            *table(["Step", "Stage", "On this CPU", "Card", "Hours", "USD"], rows),
            f"Together {span(self.estimate_usd)} USD{within}, at the prices of {self.prices_date}. "
            f"The least budget is {self.needed_usd:.2f}.",
            "",
            *(textwrap.fill(note, 110, break_on_hyphens=False, subsequent_indent="  ") for note in notes),
            "",
            self.command,
        ]
