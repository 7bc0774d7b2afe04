"""Held-out bits per byte over several seeds. Other flags go to train_diffusion, as in: --data FILE --tokens 100K"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

from staticfire.config.console import table

_TITLES = {"ar": "Autoregressive", "diffusion": "Diffusion bound"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seeds", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    figures = []
    with tempfile.TemporaryDirectory() as home:
        for seed in range(arguments.seeds):
            command = [sys.executable, "-m", "local_runner", "train_diffusion", *flags, "--seed", str(seed), "--json"]
            ran = subprocess.run(command, env=os.environ | {"STATICFIRE_HOME": home}, capture_output=True, text=True)
            if ran.returncode:
                sys.exit(ran.stderr)
            result = json.loads(ran.stdout)
            modes = [mode for mode in _TITLES if f"{mode}_bits_per_byte" in result["metrics"]]
            figures.append([result["metrics"][f"{mode}_bits_per_byte"] for mode in modes])
    rows = [*enumerate(figures), ("median", [statistics.median(column) for column in zip(*figures, strict=True)])]
    print(f"{result['tokens']:,} tokens in {result['step']:,} steps")
    cells = [[str(name), *(f"{value:.3f}" for value in values)] for name, values in rows]
    print(*table(["Seed", *(_TITLES[mode] for mode in modes)], cells), sep="\n")


if __name__ == "__main__":
    main()
