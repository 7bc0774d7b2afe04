"""What --budget, --size auto and sweep are worth on a text, each against what a user would do instead."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from staticfire.config.console import table
from staticfire.config.flags import flag
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.prices import Prices
from staticfire.models.hybrid.shape import LADDER
from staticfire.runs.folder import RunFolder

METRIC = "ar_bits_per_byte"
RATES = "lr=0.0003,0.0007,0.0015,0.003,0.007,0.015,0.03,0.07"
Table = tuple[list[str], list[list[str]]]


def run(stage: str, **flags: Any) -> Json:
    words = [
        word for name, value in flags.items() for word in [flag(name), *([str(value)] if value is not True else [])]
    ]
    ran = subprocess.run(
        [sys.executable, "-m", "local_runner", stage, *words, "--json"], capture_output=True, text=True
    )
    if ran.returncode:
        sys.exit(ran.stderr)
    return json.loads(ran.stdout)


def held_out(result: Json) -> float:
    """On the whole split, whatever part of it the run's own evaluations had time for."""
    return run("evaluate", run=result["run"])["metrics"][METRIC]


def finishing(data: str, arguments: argparse.Namespace) -> Table:
    ways: dict[str, Json] = {
        "--budget 0.03": {"budget": 0.03},
        "--max-usd 0.03 --tokens 20M": {"max_usd": 0.03, "tokens": "20M"},
    }
    results = {label: run("train_diffusion", data=data, gpu="L4", **flags) for label, flags in ways.items()}
    rows = [
        [label, r["status"], f"{r['tokens']:,}", f"{r['usd']:.4f}", f"{held_out(r):.3f}"]
        for label, r in results.items()
    ]
    return ["Flags", "Status", "Tokens", "USD", METRIC], rows


def sizes(data: str, arguments: argparse.Namespace) -> Table:
    rows = []
    for seconds in arguments.seconds:
        limits: Json = {"data": data, "gpu": "L4", "budget": round(seconds * Prices().usd_per_second("L4"), 6)}
        results = {"auto": run("train_diffusion", size="auto", **limits)}
        record = RunFolder(Workspace().runs / results["auto"]["run"]).record()
        assert record
        chosen = next(at for at, size in enumerate(LADDER) if size.d_model == record.config["d_model"])
        for at in (chosen + offset for offset in arguments.around if 0 <= chosen + offset < len(LADDER)):
            shape = {name: value for name, value in LADDER[at]._asdict().items() if name != "batch"}
            results[f"{at - chosen:+}"] = run("train_diffusion", run=f"{seconds}-{at}", **shape, **limits)
        figures = {label: held_out(result) for label, result in results.items()}
        for label, result in results.items():
            record = RunFolder(Workspace().runs / result["run"]).record()
            assert record
            behind = figures[label] / min(figures.values()) - 1
            cells = [f"{record.parameters:,}", f"{result['tokens']:,}", f"{figures[label]:.3f}", f"{behind:.1%}"]
            rows.append([str(seconds), label, *cells])
    return ["Seconds", "Size", "Parameters", "Tokens", METRIC, "Behind the best"], rows


def sweeping(data: str, arguments: argparse.Namespace) -> Table:
    flags: Json = {"data": data, "vary": RATES, "tokens": arguments.tokens, "gpu": "L4"}
    halved = run("sweep", run="halved", **flags)
    full = run("sweep", run="full", no_halving=True, **flags)
    status = {trial["values"]["lr"]: f"{trial['status']} at step {trial['step']}" for trial in halved["trials"]}
    status[halved["trials"][0]["values"]["lr"]] += ", best"
    trials = sorted(full["trials"], key=lambda trial: trial["values"]["lr"])
    rows = [[str(t["values"]["lr"]), f"{t['value'] or float('nan'):.3f}", status[t["values"]["lr"]]] for t in trials]
    return ["Rate", f"{METRIC} in the full grid", "In the sweep"], [
        *rows,
        ["USD", f"{full['usd']:.4f}", f"{halved['usd']:.4f}"],
    ]


def main() -> None:
    parts = {"finishing": finishing, "sizes": sizes, "sweep": sweeping}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", required=True)
    parser.add_argument("--seconds", type=int, nargs="+", default=[20, 80, 320], help="The budgets of sizes.")
    parser.add_argument("--around", type=int, nargs="+", default=[-1, 1], help="Its rivals, in rungs of the ladder.")
    parser.add_argument("--tokens", default="307200", help="The target of each trial of sweep.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["STATICFIRE_HOME"]:
        print(*table(*parts[arguments.part](arguments.data, arguments)), sep="\n")


if __name__ == "__main__":
    main()
