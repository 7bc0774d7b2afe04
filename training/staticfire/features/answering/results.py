"""What `generate --out` and its dry run report."""

import textwrap

from staticfire.config.console import counted
from staticfire.config.results import Result
from staticfire.costs.answering import AnsweringPlan, answering_table


class FileResult(Result):
    stage: str = "generate"
    checkpoint: int | None = None
    out: str | None = None
    """The file, which is written once every row has its answer."""
    rows: int
    rows_done: int
    cut: int
    """This counts the answers that a length limit cut off."""
    new_tokens: int
    """This and `seconds` are of this command alone, and not of one that it resumed."""
    seconds: float

    def lines(self) -> list[str]:
        if not self.out:
            return [f"Paused after {self.rows_done:,} of {counted(self.rows, 'row')}. {self.message}"]
        cut = f" {self.cut:,} of them ended at the limit, which --max-new-tokens sets, and training leaves those out."
        return [f"Wrote {counted(self.rows, 'row')} to {self.out}.{cut if self.cut else ''}"]


class GenerateDryRun(Result):
    stage: str = "generate"
    rows: int
    prompt_tokens: int
    new_tokens: int
    """This is estimated from `samples`. Without those, every answer is taken to reach its limit."""
    samples: list[dict[str, str]]
    gpu: str
    plans: list[AnsweringPlan]
    prices_date: str
    usd: float = 0.0

    def lines(self) -> list[str]:
        shown = [
            textwrap.indent(f"> {each['prompt']}\n{each['completion']}", "  | ", lambda _: True) + "\n"
            for each in self.samples[:3]
        ]
        basis = (
            f"going by {counted(len(self.samples), 'answer')} on this CPU"
            if self.samples
            else "if all reach their limit"
        )
        return [
            *shown,
            f"Checked {counted(self.rows, 'row')}, with {counted(self.prompt_tokens, 'token')} of prompts.",
            f"The answers will have about {counted(self.new_tokens, 'token')}, {basis}.",
            "",
            *answering_table(self.plans),
            f"Prices of {self.prices_date}, at assumed speeds, with the host and start-up. A launch uses {self.gpu}.",
        ]
