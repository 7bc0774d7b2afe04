"""A sweep's dry run."""

import itertools
import math
import statistics

from staticfire.cloud.billing import use_live_rates
from staticfire.config.console import warn
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.sweeps.flags import SweepFlags
from staticfire.sweeps.results import SweepDryRun
from staticfire.sweeps.running import rounds_of
from staticfire.train.dry_run import DryRun, prove_and_price
from staticfire.train.quote import modal_command

_SAME_PRICE = {
    "lr",
    "seed",
    "weight_decay",
    "momentum",
    "warmup",
    "decay",
    "clip",
    "lora_alpha",
    "lora_dropout",
}
"""Flags that change neither the memory nor the time of a run."""


def price_sweep(flags: SweepFlags, trials: list[Json], workspace: Workspace) -> SweepDryRun:
    """Prices a sweep.

    Trials that differ only in `_SAME_PRICE` flags share a dry run: that of their lowest learning rate, because the
    others may diverge.
    """
    use_live_rates()
    proved: dict[str, DryRun] = {}
    dry_runs: list[DryRun] = []
    for values in sorted(trials, key=lambda values: values.get("lr") or 0):
        if (size := json_sha256({k: v for k, v in values.items() if k not in _SAME_PRICE})) not in proved:
            same_gpu = {"gpu": dry_runs[0].gpu} if dry_runs else {}
            proved[size] = prove_and_price(flags.config_of(values | same_gpu), workspace)
        dry_runs.append(proved[size])
    gpu = dry_runs[0].gpu
    whole = flags.whole()
    plans = [plan for dry_run in dry_runs for plan in dry_run.plans if plan.gpu == gpu]
    start = statistics.fmean(plan.usd_per_hour for plan in plans) * STARTUP_SECONDS / 3600
    preparation = max(dry_run.preparation_usd for dry_run in dry_runs)

    def price(halving: bool, end: int) -> float:
        training = statistics.fmean(plan.usd[end] for plan in plans if plan.usd) - start
        steps = itertools.pairwise([(0, 0.0), *rounds_of(len(trials), halving)])
        return preparation + sum(count * (start + (share - before) * training) for (_, before), (count, share) in steps)

    low = price(flags.halving, 0)
    high = price(flags.halving, 1)
    warnings = [warning for dry_run in proved.values() for warning in dry_run.warnings]
    if whole.max_usd and whole.max_usd < high:
        warn(short := f"The cap of {whole.max_usd:g} USD is below the estimate, so the sweep may pause before its end.")
        warnings.append(short)
    vary = " ".join(f"{k}={','.join(map(str, v)) if isinstance(v, list) else v}" for k, v in flags.vary.items())
    given = {name: value for name, value in flags.given().items() if name not in ("dry_run", "device", "processes")}
    cap = whole.max_usd or math.ceil((1.1 * high + 3 * start) * 10) / 10
    return SweepDryRun(
        dry_run=True,
        usd=0.0,
        trials=trials,
        rounds=rounds_of(len(trials), flags.halving),
        gpu=gpu,
        estimate_usd=(low, high),
        full_grid_usd=(price(False, 0), price(False, 1)),
        command=modal_command("sweep", given | {"vary": vary, "gpu": gpu, "max_usd": cap}),
        warnings=list(dict.fromkeys(warnings)),
    )
