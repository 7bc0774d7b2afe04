"""The dry run of a script: a short trial on this machine, and the price of its hours on each GPU."""

import math
import shutil
import signal
import tempfile
import time
from contextlib import closing
from pathlib import Path

from staticfire.config.console import counted, say, table, warn
from staticfire.config.results import Record, Result
from staticfire.config.secrets import masked_arguments
from staticfire.config.workspace import Workspace
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import LEG_SECONDS, Prices, gpus_label, parse_gpus
from staticfire.features.scripts.config import ScriptFlags
from staticfire.features.scripts.environment import python_for
from staticfire.features.scripts.process import CODE, FILES, stamps
from staticfire.features.scripts.running import copy_files, failure, start_script
from staticfire.train.limits import DEFAULT_MAX_USD
from staticfire.train.quote import modal_command


class ScriptPlan(Record):
    gpu: str
    usable_gib: float
    usd_per_hour: float
    hours: float
    """The value of --hours, or without it, the hours that the cap buys."""
    usd: float
    command: str


class ScriptDryRun(Result):
    stage: str = "run_script"
    trial: str
    """How the script ended."""
    files_written: int
    plans: list[ScriptPlan]
    prices_date: str
    warnings: list[str]

    def lines(self) -> list[str]:
        rows = [
            [p.gpu, f"{p.usable_gib:g}", *(f"{n:,.2f}" for n in (p.usd_per_hour, p.hours, p.usd))] for p in self.plans
        ]
        return [
            f"Here the script {self.trial}. It left {counted(self.files_written, 'file')} in $STATICFIRE_RUN_DIR.",
            "Not proved: that it fits a GPU, how long it takes there, and that it resumes.",
            "",
            *table(["GPU", "GiB", "USD an hour", "Hours", "USD"], rows),
            f"List prices of {self.prices_date}, with CPU, memory and start-up.",
            "",
            *(f"{plan.gpu}: {plan.command}" for plan in self.plans),
        ]


def try_and_price(config: ScriptFlags, workspace: Workspace, keep_in: Path | None = None) -> ScriptDryRun:
    """`keep_in` gets the files that the script has written."""
    prices = Prices.load(config.prices)
    warnings = []
    config.require_useful_cap()
    with tempfile.TemporaryDirectory(prefix="staticfire-") as name:
        folder = Path(name)
        root = config.script_path().parent
        copy_files({str(path.relative_to(root)): path for path in config.code_files(announce=True)}, folder / CODE)
        python = python_for(config.requirements_text(), workspace)
        say(f"Running the script for {counted(config.trial_seconds, 'second')} at most.")
        with closing(start_script(config, python, folder, STATICFIRE_DRY_RUN="1")) as script:
            if status := script.wait(config.trial_seconds):
                raise failure(config, status, script.tail)
            trial = "ran to its end"
            signalled = time.monotonic()
            if status is None:
                status = script.terminate(config.save_seconds)
                trial = (
                    f"ran for {config.trial_seconds:g} s, and ended {time.monotonic() - signalled:.1f} s after SIGTERM"
                )
        written = len(stamps(folder / FILES))
        if keep_in:
            shutil.copytree(folder / FILES, keep_in)
    if status is None:
        trial = f"ran for {config.trial_seconds:g} s, and had to be killed"
        warnings.append(
            f"The script had not ended {config.save_seconds:g} s after SIGTERM. Save sooner, or raise --save-seconds."
        )
    elif status == 128 + signal.SIGTERM:
        warnings.append(
            "SIGTERM ended the script at once. Handle it and save, or a pause loses all since its last save."
        )
    if not written:
        warnings.append("The script wrote nothing to $STATICFIRE_RUN_DIR. Save there, and resume from there.")
    for warning in warnings:
        warn(warning)
    plans = _plans(config, prices)
    return ScriptDryRun(
        dry_run=True, trial=trial, files_written=written, plans=plans, prices_date=prices.date, warnings=warnings
    )


def _plans(config: ScriptFlags, prices: Prices) -> list[ScriptPlan]:
    (asked, count) = parse_gpus(config.gpu or "auto")
    plans = []
    given = {
        name: value for name, value in config.given().items() if name not in ("dry_run", "trial_seconds", "device")
    }
    given |= {"args": masked_arguments(config.args)} if config.args else {}
    for gpu in prices.gpus.values():
        if (gpu.always_listed or gpu.name == asked) and count <= gpu.most_in_a_container:
            limits = config.model_copy(update={"gpu": gpus_label(gpu.name, count)}).limits(rented=True)
            rate = limits.usd_per_second
            reserve = limits.smallest_useful_usd()
            if config.hours:
                seconds = config.hours * 3600
                usd = rate * (seconds + (1 + seconds // LEG_SECONDS) * STARTUP_SECONDS)
                cap = config.max_usd or math.ceil((usd + reserve) * 10) / 10
            else:
                usd = cap = config.max_usd or DEFAULT_MAX_USD
                seconds = max(cap - reserve, 0) / rate
            command = modal_command("run_script", given | {"gpu": limits.gpu, "max_usd": cap})
            figures = {"usable_gib": gpu.usable_gib, "usd_per_hour": 3600 * rate, "hours": seconds / 3600, "usd": usd}
            plans.append(ScriptPlan(gpu=str(limits.gpu), command=command, **figures))
    return plans
