"""A made-up scheduler whose best action depends on the state, and folders of its transitions."""

import json

import numpy as np

from staticfire.features.linux_scheduler.transitions import FEATURES, symlog
from tests.bases import write_rows


def transitions(count, seed=0, action=None):
    """A task that switches often waits less at a positive action, and the others at a negative one.

    The rule has the first half of that the wrong way round.
    """
    generator, rows = np.random.default_rng(seed), []
    for _ in range(count):
        switches, wait, ran = generator.choice([2, 30]), generator.integers(4, 10), generator.uniform(1e6, 9e6)
        taken = round(generator.uniform(-1, 1), 2) if action is None else action
        state = dict(zip(FEATURES, [0, 120, 120, 120, 0, 0, 0, 1, int(switches), int(wait)], strict=True))
        miss = abs(taken - (0.6 if switches > 10 else -0.6))
        after = {"exec_ns": float(symlog(ran + 1e6)), "wt_us": round(wait + 8 * miss + generator.normal(0, 0.2), 1)}
        rows.append({"state": state | {"exec_ns": float(symlog(ran))}, "action": taken, "next_state": state | after})
    return rows


def write_system(folder, count=400, names=FEATURES, settings=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, size) in enumerate([("train", count), ("val", count // 4), ("test", count // 4)]):
        rows = [
            row
            | {key: [row[key].get(name, 7) for name in names] for key in ("state", "next_state")}
            | {"pid": 1, "cpu": 0}
            for row in transitions(size, seed, **options)
        ]
        write_rows(folder / f"{split}.jsonl", rows)
    (folder / "preprocessing_config.json").write_text(json.dumps({"feature_names": list(names)} | (settings or {})))
    return folder
