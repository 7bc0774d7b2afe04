"""How long a router of many slugs takes to prepare and to ask, and how much memory preparing takes.

    python -m benchmarks.routing_speed --slugs 2000 [--checkout FOLDER] [flags of train_router]

The slugs and their queries are made up, and one step is trained. `--checkout` measures another version of Staticfire.
"""

import argparse
import csv
import itertools
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_WORDS = (
    "reset open close move share print export renew cancel find merge lock rename copy order track add split sign pay",
    "my old new team lost annual monthly private late first next spare main foreign local urgent draft joint home test",
    "card invoice folder ticket laptop report contract badge parcel calendar refund licence printer phone desk loan "
    "account receipt server booking payslip visa key form plan",
)
_PHRASES = ("{}", "how to {}", "please {}", "{} today", "can I {}", "help me {}")
_RESIDENT = """
import statistics, sys, time, staticfire
router, seconds = staticfire.load("many"), []
for query in sys.argv[1:]:
    started = time.perf_counter()
    router.route(query)
    seconds.append(time.perf_counter() - started)
print(f"A resident query: {1000 * statistics.median(seconds[1:]):,.1f} ms")
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--slugs", type=int, default=2000, help="10,000 at most.")
    parser.add_argument("--rows", type=int, default=3, help="Of each slug, 6 at most.")
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    arguments, flags = parser.parse_known_args()
    generator = random.Random(0)
    topics = generator.sample(list(itertools.product(*map(str.split, _WORDS))), arguments.slugs)
    phrases = ((each, topic) for topic in topics for each in generator.sample(_PHRASES, arguments.rows))
    rows = [(phrase.format(" ".join(topic)), "_".join(topic)) for phrase, topic in phrases]
    with tempfile.TemporaryDirectory() as home:

        def run(*words: str) -> float:
            started = time.monotonic()
            environment = os.environ | {"STATICFIRE_HOME": home}
            subprocess.run([sys.executable, *words], check=True, cwd=arguments.checkout, env=environment)
            return time.monotonic() - started

        with (data := Path(home, "rows.csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("query", "slug"), *rows])
        seconds = run("local_runner.py", "train_router", "--data", str(data), "--run", "many", "--steps", "1", *flags)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"Preparing, one step and finishing: {seconds:,.0f} s, and {peak:.2f} GiB at the peak", flush=True)
        queries = [f"I would like to {' '.join(topic)}" for topic in topics[:4]]
        cold = [run("local_runner.py", "route", "--run", "many", "--top-k", "1", "--query", q) for q in queries[:3]]
        print(f"A cold route: {statistics.median(cold):.2f} s", flush=True)
        run("-c", _RESIDENT, *queries)
    return 0


if __name__ == "__main__":
    sys.exit(main())
