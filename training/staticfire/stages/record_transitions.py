"""Record how nice values change the wait of a small workload on this Linux machine. It needs no root."""

import time
from pathlib import Path
from typing import Annotated

from pydantic import Field

from staticfire.cloud.stage import Stage, register
from staticfire.config.console import progress, say
from staticfire.config.flags import Flags, Positive, Text
from staticfire.config.workspace import Workspace
from staticfire.features.linux_scheduler.results import TransitionsResult

_FEWEST_EPISODES = 3  # one for each split


class Config(Flags):
    """Recording."""

    out: Text
    """The folder to write."""
    seconds: Positive = 20.0
    """How long to record. An interrupted recording keeps what it has."""
    window_ms: Annotated[float, Field(ge=10, le=10_000)] = 60.0
    """How long each state is measured."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the workloads and the actions."""
    dry_run: bool = False
    """Record one episode, to show that this system allows it, and keep nothing."""


def record_transitions(config: Config, workspace: Workspace) -> TransitionsResult:
    from staticfire.engine.stopping import deferred_signals
    from staticfire.features.linux_scheduler.episodes import recorded_rows, require_measurable
    from staticfire.features.linux_scheduler.splits import write_splits
    from staticfire.features.linux_scheduler.transition_folder import WINDOW, require_free

    require_measurable()
    require_free(out := Path(config.out).expanduser())
    result = TransitionsResult(stage="record_transitions", rows={})
    window = config.window_ms / 1000
    if config.dry_run:
        return result.but(dry_run=True, rows={"read": len(recorded_rows(0, config.seed, window))})
    out.mkdir(parents=True, exist_ok=True)
    say(f"Recording for {config.seconds:g} seconds. Other work on this machine adds noise.")
    rows = []
    episodes = 0
    started = time.monotonic()
    with deferred_signals() as signals, progress("Recording", config.seconds) as show:
        while episodes < _FEWEST_EPISODES or (time.monotonic() - started < config.seconds and not signals):
            rows += recorded_rows(episodes, config.seed, window)
            episodes += 1
            show(time.monotonic() - started, f"{len(rows):,} transitions")
        settings = {"recorded": True, "window_ms": config.window_ms, WINDOW: config.window_ms}
        result = result.but(**write_splits(rows, out, settings))
    return result.but(status="interrupted", reason=signals[0].name) if signals else result


STAGE = register(
    Stage(name="record_transitions", about=__doc__, config=Config, run=record_transitions, result=TransitionsResult)
)
