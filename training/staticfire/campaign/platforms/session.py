"""A program that runs one job in a given folder, which has order.json, data/ and runs/. It writes outcome.json."""

import json
import sys
import time
from contextlib import closing
from pathlib import Path

from staticfire.cloud.stage import find_stage
from staticfire.config.errors import StaticfireError
from staticfire.config.flags import build_config
from staticfire.config.storage import write_json
from staticfire.config.workspace import Workspace
from staticfire.costs.watchdog import Watchdog

ORDER_FILE = "order.json"
OUTCOME_FILE = "outcome.json"


def main(folder: Path) -> None:
    order = json.loads((folder / ORDER_FILE).read_bytes())
    workspace = Workspace(folder)
    started = time.time()
    stage = find_stage(order["stage"])
    workspace.deadline = order["pause_at"]
    with closing(Watchdog()) as watchdog:
        watchdog.arm(order["deadline"] - started)
        try:
            result = stage.on_gpu(build_config(stage.config, order["flags"]), workspace).as_json()
        except StaticfireError as error:
            result = error.as_result()
    write_json(folder / OUTCOME_FILE, {"result": result, "seconds": time.time() - started})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
