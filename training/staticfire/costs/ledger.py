"""ledger.json: every attempt at a run and every other container of its commands, with their time and money."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from staticfire.config.storage import DamagedError, read_json, write_json

LEDGER_FILE = "ledger.json"
USES_FILE = "uses.json"
"""A second ledger, of the commands that used a run's model. They have their own caps, and may run while it trains."""
OTHER_USES = ".other"
"""Beside the runs: the folder whose uses.json has the commands that belong to none."""
LEDGER_VERSION = 1
REHEARSAL_ENTRY_SECONDS = 5

Outcome = Literal["running", "lost", "crashed", "failed", "interrupted", "paused", "finished"]


class Attempt(BaseModel):
    id: str
    launch: str
    started: float
    """Unix time."""
    gpu: str | None = None
    usd_per_second: float = 0
    rehearsed: bool = False
    from_step: int
    to_step: int
    seconds: float = 0
    """The measured time, as of the last entry."""
    charged_seconds: float = 0
    """The time charged, with the start-up allowance. While the attempt runs, it includes the reserved time."""
    outcome: Outcome = "running"
    """`lost` is an attempt that ended without a word, and `crashed` one that raised."""
    call: str | None = None
    """The id of its call on Modal."""

    @property
    def usd(self) -> float:
        return self.charged_seconds * self.usd_per_second


class Charge(BaseModel):
    """A call that trained nothing, with all its containers."""

    id: str
    launch: str
    purpose: str
    started: float
    seconds: float
    usd_per_second: float

    @property
    def usd(self) -> float:
        return self.seconds * self.usd_per_second


class Ledger(BaseModel):
    format_version: int = LEDGER_VERSION
    attempts: list[Attempt] = []
    charges: list[Charge] = []

    @classmethod
    def read(cls, run_folder: Path, file: str = LEDGER_FILE) -> "Ledger":
        path = run_folder / file
        try:
            return cls.model_validate(read_json(path, LEDGER_VERSION))
        except FileNotFoundError:
            return cls()
        except (DamagedError, ValidationError) as error:
            raise DamagedError(
                f"{path} is damaged, so what this run has spent is unknown. Restore it, or delete it to "
                "count from zero."
            ) from error

    def write(self, run_folder: Path, file: str = LEDGER_FILE) -> None:
        write_json(run_folder / file, self.model_dump())

    def seconds(self) -> float:
        return sum(attempt.seconds for attempt in self.attempts)

    def charged_seconds(self) -> float:
        return sum(attempt.charged_seconds for attempt in self.attempts)

    def usd(self, *, rehearsed: bool = False) -> float:
        """Returns the dollars spent. Real and rehearsed dollars are separate accounts."""
        others = 0 if rehearsed else sum(charge.usd for charge in self.charges)
        return others + sum(attempt.usd for attempt in self.attempts if attempt.rehearsed == rehearsed)

    def settle_lost(self, unix_time: float, startup_seconds: float) -> None:
        """Gives back part of what killed attempts had reserved. They were gone by `unix_time` at the latest."""
        for attempt in self.attempts:
            if attempt.outcome == "running":
                lived = max(unix_time - attempt.started, attempt.seconds)
                # A rehearsal writes its entry every few seconds, and nobody bills it for hanging.
                lived = (
                    min(lived, attempt.seconds + REHEARSAL_ENTRY_SECONDS)
                    if attempt.rehearsed
                    else startup_seconds + lived
                )
                attempt.charged_seconds = min(attempt.charged_seconds, lived)
                attempt.outcome = "lost"

    def merge(self, other: "Ledger") -> None:
        """Adds another copy's attempts. Of two entries for one attempt, the later one counts."""
        entries = sorted(self.attempts + other.attempts, key=lambda a: (a.outcome != "running", a.seconds))
        self.attempts = sorted({a.id: a for a in entries}.values(), key=lambda a: a.started)
        self.charges = list({charge.id: charge for charge in self.charges + other.charges}.values())
