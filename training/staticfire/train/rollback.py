"""--rollback: returning a run to an earlier checkpoint, with all that came after it set aside."""

import shutil

from staticfire.config.console import say
from staticfire.config.storage import verify
from staticfire.runs.folder import Rollback, RunFolder, RunRecord, new_run_id, no_checkpoint, step_of
from staticfire.runs.results import EVALUATIONS_FILE
from staticfire.train.config import RunConfig


def rolled_back(asked: RunConfig, run: RunFolder, record: RunRecord) -> RunRecord:
    """Repeating a rollback that has been made resumes the run, unless it has diverged again."""
    assert asked.rollback and record.schedule
    step, rollback = asked.rollback, Rollback(step=asked.rollback, lr=asked.lr or record.config["lr"])
    if rollback == record.rollback and (run.result() or {}).get("reason") != "diverged":
        say(f"The run was rolled back to step {step:,} already, and goes on from where it is now.")
        return record
    if step not in (steps := run.checkpoints.steps()):
        raise no_checkpoint(run.name, step, steps)
    verify(run.checkpoints.path(step))

    (aside := run.path / f"rolled_back_{len(list(run.path.glob('rolled_back_*')))}").mkdir()
    for name in ("config.json", "metrics.jsonl"):
        if (run.path / name).exists():
            shutil.copyfile(run.path / name, aside / name)
    later = [folder for folder in reversed(run.checkpoints.folders()) if step_of(folder) > step]
    ended = [run.path / "result.json", run.model, run.path / EVALUATIONS_FILE]
    for path in ended + later:
        if path.exists():
            path.rename(aside / path.name)
    run.amend_log(step, {})
    say(f"Rolled back to step {step:,}, with a peak learning rate of {rollback.lr:g}. What came later is in {aside}.")

    schedule = record.schedule.before(step + 1)
    if not record.finishing and (target := record.schedule.steps) > schedule.steps:  # it was raised later
        schedule = schedule.extended(step, target)
    finishing = record.finishing and schedule == record.schedule
    # Under a new id, so that a store's later checkpoints are not taken for this run's.
    changes = {"id": new_run_id(), "rollback": rollback, "schedule": schedule, "finishing": finishing}
    return record.model_copy(update=changes | {"config": record.config | {"lr": rollback.lr}})
