"""What preparing data takes on Modal: time, money and storage."""

from rich.filesize import decimal

from staticfire.config.console import counted, duration
from staticfire.config.results import Record
from staticfire.costs.host import cpu_host
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Prices

HEAD_TOKENS = 16_000_000
"""About this many tokens are prepared, whatever the target."""
MOST_CONTAINERS = 4
"""The most containers that tokenise in parallel. With their parent they are the five that a volume is meant for."""
# Of a container of four cores, from this project's own two. Modal's have not been measured.
_TEXT_TOKENS_PER_SECOND = 2_000_000
_CHAT_TOKENS_PER_SECOND = 100_000
_TOKENS_WORTH_A_CONTAINER = 60_000_000


class Preparation(Record):
    tokens: int
    """The tokens that are yet to be prepared."""
    containers: int
    seconds: float
    usd: float
    stored_bytes: int

    @classmethod
    def of(
        cls,
        tokens: float,
        vocab_size: int,
        conversations: bool,
        files: int,
        workers: int | None,
        prices: Prices,
        other_seconds: float = 0,
    ) -> "Preparation":
        """Estimates the work. One container prepares the head, and others share the rest if it has several files."""
        speed = _CHAT_TOKENS_PER_SECOND if conversations else _TEXT_TOKENS_PER_SECOND
        rest = max(tokens - HEAD_TOKENS, 0)
        jobs = min(files, max(round(rest / _TOKENS_WORTH_A_CONTAINER), 2)) if rest else 0
        helpers = min(jobs, workers or MOST_CONTAINERS, MOST_CONTAINERS) if jobs > 1 else 0
        alone = STARTUP_SECONDS + other_seconds + (tokens - rest if helpers else tokens) / speed
        shared = STARTUP_SECONDS + rest / speed / helpers if helpers else 0
        return cls(
            tokens=round(tokens),
            containers=1 + helpers,
            seconds=alone + shared,
            usd=(alone + shared * (1 + helpers)) * prices.cpu_usd_per_second(cpu_host()),
            stored_bytes=round(tokens * ((2 if vocab_size <= 1 << 16 else 4) + conversations)),
        )

    def line(self) -> str:
        if not self.tokens:
            return f"The data is prepared already. Checking it adds about {self.usd:.2g} USD."
        return (
            f"Preparing {counted(self.tokens, 'token')} on Modal takes about {duration(self.seconds)} in "
            f"{counted(self.containers, 'container')}, adds about {self.usd:,.{2 if self.usd >= 0.1 else 3}f} USD "
            f"within the cap, and stores {decimal(self.stored_bytes)}."
        )
