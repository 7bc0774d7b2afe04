"""Preparing large data for a campaign. That outlasts a tick, so one tick starts it, and a later one finds it done."""

import json
import math
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from staticfire.campaign.context import Context, Preparer
from staticfire.campaign.decide import week_start
from staticfire.campaign.state import State
from staticfire.cloud.stage import find_stage
from staticfire.config.children import import_environment
from staticfire.config.console import say
from staticfire.config.errors import InputError, StaticfireError, UnreachableError
from staticfire.config.flags import build_config
from staticfire.config.storage import Json, write_json
from staticfire.config.workspace import Workspace
from staticfire.data.assembly import reads_for_rows
from staticfire.data.corpus.folder import Corpus, Portion
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import is_path, is_tokenized
from staticfire.data.readers.sources import each_source, open_sources
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.train.config import RunConfig
from staticfire.train.limits import LEAST_CPU_USD
from staticfire.train.preparation import prepare_run

LARGE_BYTES = 64_000_000
"""Data with fewer bytes than this is prepared within the tick."""
_ORDER = "order.json"
_RESULT = "result.json"


def is_large(config: RunConfig) -> bool:
    if not (isinstance(config, DataFlags) and config.may_mix) or is_tokenized(config.data):
        return False
    sources = (open_sources(each, quiet=True)[0] for each in each_source(config.only_data()))
    return sum(source.contents.size for source in sources) > LARGE_BYTES


def prepared_record(context: Context, flags: Json, resumed: RunRecord | None = None) -> RunRecord | None:
    """Returns the record of a run with these flags, or None while it is being prepared. The state must be stored."""
    campaign = context.campaign
    workspace = context.transfers.workspace
    state = context.update(lambda state: state.but(id=state.id or uuid.uuid4().hex[:10]))
    run = RunFolder(workspace.runs / f"campaign-{state.id}-{campaign.recipe[:6]}-{state.step}")
    if resumed and not run.record():
        run.write_record(resumed)
        workspace.commit()
    flags = flags | {"run": run.name}
    flags |= _cap(context, state) if workspace.rented and context.prepare else {}
    runner = context.prepare or _within_the_tick(workspace)
    if (result := runner(str(campaign.spec.stage), flags, f"{run.name}-{state.preparations}")) is None:
        context.update(lambda state: state.but(preparing=True))
        return None

    def ended(now: State) -> State:
        if now.preparations != state.preparations:  # another supervisor has entered it
            return now
        spent = now.cron_usd.get(week := int(week_start(context.clock())), 0) + result.get("usd", 0)
        return now.but(preparing=False, preparations=now.preparations + 1, cron_usd=now.cron_usd | {week: spent})

    context.update(ended)
    with workspace.claim(f"runs/{run.name}", wait=True):
        record = run.record()
        shutil.rmtree(run.path, ignore_errors=True)
        workspace.commit()
    if error := result.get("error"):
        raise (InputError if result.get("exit_status") == 2 else UnreachableError)(error)
    workspace.reload_data()
    return record


def _cap(context: Context, state: State) -> Json:
    """Returns the `max_usd` flag that caps data preparation at what is left of the campaign's money."""
    spec = context.campaign.spec
    in_all = (spec.max_usd or spec.cron_cap) - state.usd()
    this_week = (spec.weekly_usd or math.inf) - state.usd(week_start(context.clock()))
    if in_all < LEAST_CPU_USD and not state.preparing:
        which = "max_usd" if spec.max_usd else "cron_usd"
        raise InputError(f"Preparing the data has reached the campaign's {which}. Raise it; the tokens are kept.")
    if this_week < LEAST_CPU_USD and not state.preparing:
        raise UnreachableError("Preparing the data has reached weekly_usd, and goes on next week.")
    return {"max_usd": max(min(in_all, this_week), LEAST_CPU_USD)}


def data_for_raised_target(context: Context, state: State) -> Json | None:
    """Returns the changes to the run's record after its target was raised, or None while the data is being prepared."""
    record = RunRecord.model_validate(state.record)
    if all(source["whole"] for source in record.sources):
        return {}
    *_, corpus = (context.transfers.find_input(name) for name in record.data_folders)
    before = list(map(Portion.of, record.sources))
    batch = record.config["batch"]
    reads = reads_for_rows(
        Corpus.open(corpus), before, state.step * batch, state.steps * batch, record.config["seq_len"]
    )
    if reads == [portion.reads for portion in before]:
        return {}
    record.sources = [source | {"reads": own} for source, own in zip(record.sources, reads, strict=True)]
    config = context.campaign.spec.config()
    assert isinstance(config, DataFlags)
    # Files may have moved, as they do when the campaign is deployed. The Hub is read at the commit that was begun with.
    here = any(is_path(each.data) for each in config.ingredients())
    if not (prepared := prepared_record(context, config.given(DataFlags) if here else {}, record)):
        return None
    context.transfers.store_inputs(prepared)
    return prepared.model_dump(mode="json", include={"data_name", "sources"})


def in_the_background(workspace: Workspace) -> Preparer:
    """Returns a runner that prepares data in a process of its own. A later tick restarts that if it was killed."""

    def run(stage: str, flags: Json, launch: str) -> Json | None:
        folder = workspace.cache / "preparing" / launch
        if (folder / _RESULT).exists():
            return json.loads((folder / _RESULT).read_bytes())
        if not workspace.is_claimed(f"cache/preparing-{launch}"):
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / _ORDER, {"stage": stage, "flags": flags})
            say(f"Preparing the data in the background. Its progress is in {folder / 'log.txt'}.")
            with (folder / "log.txt").open("ab") as log:
                subprocess.Popen(
                    [sys.executable, "-m", __name__, str(workspace.home), str(folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | import_environment(),
                    start_new_session=True,
                )
        return None

    return run


def _within_the_tick(workspace: Workspace) -> Preparer:
    def run(stage: str, flags: Json, _: str) -> Json:
        try:
            prepare_run(build_config(find_stage(stage).config, flags), workspace, find_stage(stage).metrics)
        except StaticfireError as error:
            return error.as_result()
        return {}

    return run


def _main(workspace: Workspace, folder: Path) -> None:
    with workspace.claim(f"cache/preparing-{folder.name}", wait=True):
        if not (folder / _RESULT).exists():
            order = json.loads((folder / _ORDER).read_bytes())
            try:
                result = _within_the_tick(workspace)(order["stage"], order["flags"], folder.name)
            except Exception as error:  # or else every tick would start it again, and say nothing
                write_json(folder / _RESULT, {"error": f"Preparing the data failed: {error!r}. See {folder}."})
                raise
            write_json(folder / _RESULT, result or {})


if __name__ == "__main__":
    _main(Workspace(sys.argv[1]), Path(sys.argv[2]))
