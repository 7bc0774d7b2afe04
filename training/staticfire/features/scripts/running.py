"""A script's run: preparing its folder, and one attempt at it under the ledger."""

import functools
import os
import re
import shlex
import shutil
import signal
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from staticfire.config.console import duration, say, warn
from staticfire.config.errors import InputError, RunError
from staticfire.config.results import Result
from staticfire.config.secrets import key_pattern, key_variables, keys_in
from staticfire.config.storage import json_sha256
from staticfire.config.workspace import Workspace
from staticfire.costs.host import HOST_GIB_VARIABLE
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import Limits, Meter
from staticfire.costs.prices import parse_gpus
from staticfire.data.readers.sources import content_sha256
from staticfire.engine.stopping import Stop, deferred_signals
from staticfire.features.scripts.config import STORING_SECONDS, ScriptFlags
from staticfire.features.scripts.environment import python_for
from staticfire.features.scripts.guard import KEYS_VARIABLE
from staticfire.features.scripts.process import CODE, FILES, OUTPUT, Mirror, ScriptProcess
from staticfire.migrations.runs import script_hashes
from staticfire.runs.folder import RUN_VERSION, SCRIPT_FOLDER, RunFolder, RunRecord, limits_in_force, new_run_id
from staticfire.runs.promotions import require_changeable, require_unpromoted_name
from staticfire.runs.results import stop_outcome
from staticfire.train.attempt import metering, outcome_of
from staticfire.train.limits import DEFAULT_CAP
from staticfire.train.rented_gpu import rented_device
from staticfire.train.supervisor import interruption, require_wanted

_COMMIT_SECONDS = 20.0
_STORED_BYTES_PER_SECOND = 100e6  # an assumption


class ScriptResult(Result):
    stage: str = "run_script"
    seconds: float
    usd: float
    usd_is_rehearsed: bool
    files: str
    """The script's $STATICFIRE_RUN_DIR."""
    output: str
    """The file that has all it printed."""

    def lines(self) -> list[str]:
        cost = f", {self.usd:.4f} USD{' (rehearsed)' if self.usd_is_rehearsed else ''}" if self.usd else ""
        outcome = f"Run {self.run} {self.status} after {duration(self.seconds)}{cost}. {self.message}".rstrip()
        return [outcome, f"Files: {self.files}", f"Output: {self.output}"]


def prepare_script(config: ScriptFlags, workspace: Workspace) -> tuple[ScriptFlags, ScriptResult | None]:
    """Copies the code into the run that `config` names.

    Returns the config under the run's limits, and a result if there is nothing to run.
    """
    run = RunFolder(workspace.runs / str(config.run))
    script = config.script_path()
    files = {path.relative_to(script.parent).as_posix(): path for path in config.code_files(announce=True)}
    hashes = {name: content_sha256(path) for name, path in files.items()}
    with workspace.claim(f"runs/{run.name}"):
        workspace.request_stop(run.name, False)
        require_unpromoted_name(run.name, workspace.runs)
        require_changeable(run.name, workspace.runs)
        earlier = None if config.fresh else run.record()
        if earlier and earlier.stage != "run_script":
            raise InputError(f"{run.name} is a {earlier.stage} run. Name another --run, or set it aside with --fresh.")
        limits = limits_in_force(config.given(), earlier.limits if earlier else {})
        config = config.model_copy(update=(DEFAULT_CAP if workspace.rented else {}) | limits)
        changed = earlier and not _is_unchanged(config, hashes, earlier)
        if changed and (run.result() or {}).get("status") == "finished":
            say("The script's inputs have changed since it finished, so it starts again without its old files.")
            earlier = None
        elif changed:
            say(f"The script's inputs have changed. It goes on from the files of {run.name}; --fresh starts anew.")
        if not earlier and run.path.exists():
            say(f"Set the earlier run aside as {run.set_aside()}.")
        if changed or not earlier:
            _update_code(files, hashes, run, earlier)
            run.clear_result()
        recipe = {"script": script.name, "args": config.args, "requirements": config.requirements_text()}
        facts = {"train_tokens": 0, "parameters": 0, "flops_per_token": 0, "data_name": "", "config": recipe}
        facts |= {"stage": "run_script", "id": earlier.id if earlier else new_run_id(), "limits": limits}
        facts["source"] = {"files": [*files], "hashes": hashes, "data": config.data, "script": str(script)}
        run.write_record(RunRecord.model_validate(facts | {"data_fingerprint": _fingerprint(config, hashes)}))
        workspace.commit()
        ledger = Ledger.read(run.path)
        meter_limits = config.limits(workspace.rented)
        if (run.result() or {}).get("status") == "finished":
            say(f"Run {run.name} has finished already. --fresh runs it again.")
            return config, _result(run, ledger, meter_limits, Result())
        refusal = meter_limits.refusal(ledger)
        return config, _result(run, ledger, meter_limits, stop_outcome(refusal)) if refusal else None


def _fingerprint(config: ScriptFlags, hashes: dict[str, str]) -> str:
    recipe = {"script": config.script_path().name, "args": config.args, "requirements": config.requirements_text()}
    code = {name: sha256 for name, sha256 in hashes.items() if Path(name).suffix not in (".log", ".out")}
    return json_sha256([recipe, code, config.data_sha256()])


def _is_unchanged(config: ScriptFlags, hashes: dict[str, str], earlier: RunRecord) -> bool:
    """Returns whether the script's inputs are as before. A file that is now merely excluded counts as no change."""
    paths = {name: config.script_path().parent / name for name in earlier.source["files"] if name not in hashes}
    behind = {name: content_sha256(path) for name, path in paths.items() if path.is_file()}
    return _fingerprint(config, hashes | behind) == earlier.data_fingerprint


def _update_code(files: dict[str, Path], hashes: dict[str, str], run: RunFolder, earlier: RunRecord | None) -> None:
    """Copies only what the user has changed, because the script may keep its state in its own copy of a file."""
    code = run.path / SCRIPT_FOLDER / CODE
    before = script_hashes(earlier.source, hashes, code, run.path / "config.json") if earlier else {}
    for name in before.keys() - files.keys():
        (code / name).unlink(missing_ok=True)
    copy_files({name: path for name, path in files.items() if before.get(name) != hashes[name]}, code)


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / name)


def start_script(config: ScriptFlags, python: str, folder: Path, **environment: str) -> ScriptProcess:
    places = {"STATICFIRE_RUN_DIR": str(folder / FILES)}
    places |= {"STATICFIRE_DATA": str(config.data_path())} if config.data else {}
    places |= {name: os.environ[name] for name in key_variables(config.args) if name in os.environ}
    named = re.compile(rf"\$\{{({'|'.join(places)})\}}|\$({'|'.join(places)})\b")
    words = [named.sub(lambda match: places[match[1] or match[2]], word) for word in shlex.split(config.args)]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if config.device == "cpu" else {}
    hidden[KEYS_VARIABLE] = key_pattern(keys_in(shlex.join(words)))
    return ScriptProcess([python, f"./{Path(config.script).name}", *words], folder, places | hidden | environment)


def failure(config: ScriptFlags, status: int, output: str) -> RunError:
    hint = f" It may have run out of memory; on Modal, {HOST_GIB_VARIABLE} raises that." if status == 137 else ""
    last = "\n".join(output.strip().splitlines()[-12:])
    return RunError(
        f"{Path(config.script).name} ended with status {status}.{hint}" + (f" It last wrote:\n{last}" if last else "")
    )


def attempt_script(config: ScriptFlags, workspace: Workspace) -> ScriptResult:
    run = RunFolder(workspace.runs / str(config.run))
    limits = config.limits(workspace.rented)
    with deferred_signals() as signals, workspace.claim(f"runs/{run.name}"), metering(run, limits, workspace) as meter:
        try:
            outcome = outcome_of(meter, functools.partial(_supervise, config, run, workspace, meter, signals))
        except BaseException:
            meter.end("crashed")
            raise
        meter.end(outcome.status)
        run.write_result((result := _result(run, meter.ledger, limits, outcome)).as_json())
        workspace.commit()
    return result


def _supervise(
    config: ScriptFlags, run: RunFolder, workspace: Workspace, meter: Meter, signals: list[signal.Signals]
) -> Result:
    run.clear_result()
    meter.begin(workspace.launch_id or uuid.uuid4().hex, 0, time.time(), workspace.call_id)
    folder = workspace.working_folder(run.path / SCRIPT_FOLDER)
    if workspace.rented:
        rented_device(config.device, parse_gpus(str(config.gpu))[1])
    workspace.read_data_in_place()
    python = python_for(config.requirements_text(), workspace)
    mirror = Mirror(folder, run.path / SCRIPT_FOLDER, meter.keep_alive)

    def check() -> None:
        if signals:
            raise interruption(signals)
        require_wanted(run.name, workspace)
        meter.check()
        if meter.seconds_left < meter.limits.save_seconds + mirror.bytes / _STORED_BYTES_PER_SECOND:
            raise meter.limits.out_of_money()
        if workspace.deadline and time.time() > workspace.deadline:
            raise Stop("paused", "deadline", "Its container's time is nearly up. It goes on in another.")

    def store() -> None:
        mirror.store()
        meter.renew()  # which commits

    check()
    try:
        # One thread does all the writing, because a volume commits only while none of its files is open.
        with ThreadPoolExecutor(1, "mirror") as writer, closing(start_script(config, python, folder)) as script:
            try:
                status = _watch(script, check, lambda: writer.submit(store))
            except Stop:
                grace = workspace.grace_seconds if signals else None
                notice = min(config.save_seconds, grace - STORING_SECONDS) if grace else config.save_seconds
                say(f"Sending the script SIGTERM. It has {notice:g} seconds to save.")
                if script.terminate(notice) is None:
                    warn("The script did not end in that time, so it was killed, with its children.")
                raise
    finally:
        mirror.store()
    if status:
        raise failure(config, status, script.tail)
    return Result.model_validate({"samples": {"output": script.tail}})


def _watch(script: ScriptProcess, check: Callable[[], None], start_storing: Callable[[], Future[None]]) -> int:
    storing = start_storing()
    stored_at = time.monotonic()
    while (status := script.wait(0.1)) is None:
        check()
        if storing.done() and time.monotonic() - stored_at > _COMMIT_SECONDS:
            storing.result()
            storing = start_storing()
            stored_at = time.monotonic()
    if status:
        check()  # a platform may signal every process of a job
    return status


def _result(run: RunFolder, ledger: Ledger, limits: Limits, outcome: Result) -> ScriptResult:
    facts = {"format_version": RUN_VERSION, "run": run.name, "seconds": round(ledger.seconds(), 1)}
    facts |= {"usd": round(ledger.usd(rehearsed=limits.rehearsed), 6), "usd_is_rehearsed": limits.rehearsed}
    facts |= {"files": str(run.path / SCRIPT_FOLDER / FILES), "output": str(run.path / SCRIPT_FOLDER / OUTPUT)}
    return ScriptResult.model_validate(facts | outcome.as_json())
