"""The script of a Kaggle kernel. It needs only the standard library, and holds no token.

Kaggle may keep no output of a script that fails, so this one ends well whatever happens, and says what did.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any


def main(order: dict[str, Any]) -> None:
    output, home, started = Path.cwd(), Path(tempfile.mkdtemp()), time.time()
    outcome: dict[str, Any] = {"result": None}
    try:
        _unpack(order, output.parent / "input", home)
        if missing := [wanted for name, wanted in order["packages"].items() if not _satisfied(name, wanted)]:
            subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *missing], check=True)
        if time.time() < order["pause_at"]:  # it may have queued for that long
            command = [sys.executable, "-P", "-m", "training.campaign.platforms.session", str(home)]
            subprocess.run(command, env=os.environ | order["environment"] | {"PYTHONPATH": str(home / "code")})
        if (home / "outcome.json").exists():
            outcome = json.loads((home / "outcome.json").read_bytes())
        run = home / "runs" / order["flags"]["run"]
        for old in sorted(path.parent for path in run.glob("checkpoints/step_*/manifest.json"))[:-2]:
            shutil.rmtree(old)
        shutil.move(run, output / "run")
    except Exception as error:  # noqa: BLE001 - the supervisor reads it
        traceback.print_exc()
        outcome = {"result": {"status": "failed", "error": f"The kernel could not be set up: {error!r}."}}
    (output / "outcome.json").write_text(json.dumps(outcome | {"seconds": time.time() - started}))


def _unpack(order: dict[str, Any], attached: Path, home: Path) -> None:
    """Kaggle flattens folders and unpacks archives that it knows by name, so files arrive as NAME.bin."""
    files = {path.name: path for path in attached.rglob("*.bin")}
    with tarfile.open(files["job.bin"]) as archive:
        archive.extractall(home, filter="data")
    for name, path in order["files"].items():
        (link := home / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(files[name])
    (home / "order.json").write_text(json.dumps(order))


def _satisfied(name: str, wanted: str) -> bool:
    try:
        installed = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return False
    if ">=" in wanted:
        return [int(part) for part in installed.split(".")[:2]] >= list(map(int, wanted.split(">=")[1].split(".")))
    return installed.split("+")[0] == wanted.split("==")[1]
