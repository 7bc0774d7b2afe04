"""The script of a Kaggle kernel. It needs only the standard library, and holds no token.

Kaggle may keep no output of a script that fails, so this one always succeeds, and writes the outcome to a file.
"""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

REPORT_PREFIX = "staticfire-progress "
REPORT_SECONDS = 30
_PIP_SECONDS = 1800


def main(order: dict[str, Any]) -> None:
    output = Path.cwd()
    home = Path(tempfile.mkdtemp())
    started = time.time()
    outcome: dict[str, Any] = {"result": None}
    try:
        _report("installing")
        _unpack(order, output.parent / "input", home)
        _install(order["packages"])
        run = home / "runs" / order["flags"]["run"]
        if time.time() < order["pause_at"]:  # it may have queued for that long
            outcome = _train(order, home, run)
        shutil.move(run, output / "run")
    except Exception as error:  # noqa: BLE001 - the supervisor reads it
        if not isinstance(error, subprocess.SubprocessError):  # pip has printed its own reason
            traceback.print_exc()
        cause = "pip failed" if isinstance(error, subprocess.SubprocessError) else repr(error)
        outcome = {
            "result": {"status": "failed", "error": f"The kernel could not be set up: {cause}.", "see_log": True}
        }
    _report("ending")
    (output / "outcome.json").write_text(json.dumps(outcome | {"seconds": time.time() - started}))


def _train(order: dict[str, Any], home: Path, run: Path) -> dict[str, Any]:
    """Runs the job, and kills it if it hangs, so that its checkpoints can be collected. Kaggle cannot cancel it."""
    command = [sys.executable, "-P", "-m", "staticfire.campaign.platforms.session", str(home)]
    path = os.pathsep.join(filter(None, [str(home / "code"), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(command, env=os.environ | order["environment"] | {"PYTHONPATH": path}) as process:
        hung = _follow(process, run, order.get("hung_seconds") or float("inf"))
        process.kill()
    if (home / "outcome.json").exists():
        return json.loads((home / "outcome.json").read_bytes())
    message = "It hung, so its kernel ended it." if hung else f"Its process exited with status {process.returncode}."
    return {"result": {"status": "interrupted", "message": message, "see_log": True}}


def _follow(process: "subprocess.Popen[bytes]", run: Path, hung_seconds: float) -> bool:
    """Reports progress until the job ends or hangs, and returns whether it hung: a working job renews its ledger."""
    earlier_step = _last_row(run).get("step")
    beat = b""
    beat_at = time.monotonic()
    phase = ""
    reported_at = 0.0
    while process.poll() is None:
        now = time.monotonic()
        row = _last_row(run)
        if (ledger := _tail(run / "ledger.json")) != beat:
            beat = ledger
            beat_at = now
        if now - beat_at > hung_seconds:
            return True
        row = row if row.get("step") != earlier_step else {}
        if (phase_now := "training" if row else "starting") != phase or now - reported_at >= REPORT_SECONDS:
            phase = phase_now
            reported_at = now
            saved = [int(folder.name.removeprefix("step_")) for folder in _checkpoints(run)]
            figures = {name: row.get(name) for name in ("step", "tokens_per_second")}
            _report(phase, saved_step=max(saved, default=None), **figures)
        time.sleep(0.5)
    return False


def _report(phase: str, **figures: Any) -> None:
    """Prints a line for supervisors. The log is all that they can see of a running kernel."""
    print(REPORT_PREFIX + json.dumps({"phase": phase, "time": time.time()} | figures), flush=True)


def _checkpoints(run: Path) -> list[Path]:
    try:
        return sorted(path.parent for path in run.glob("checkpoints/step_*/manifest.json"))
    except FileNotFoundError:  # the job pruned one meanwhile
        return _checkpoints(run)


def _last_row(run: Path) -> dict[str, Any]:
    """Returns the last whole row of metrics.jsonl. The first and the last line of its tail may be incomplete."""
    lines = _tail(run / "metrics.jsonl").split(b"\n")[:-1]
    try:
        return json.loads(lines[-1])
    except (IndexError, ValueError):
        return {}


def _tail(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2**14, 0))
            return file.read()
    except FileNotFoundError:
        return b""


def _install(packages: dict[str, str]) -> None:
    if missing := [wanted for name, wanted in packages.items() if not _satisfied(name, wanted)]:
        before = _version("torch")
        _pip("install", *missing)
        if _version("torch") != before and (broken := _built_for_another_torch() - set(map(_normal, packages))):
            _pip("uninstall", "--yes", *sorted(broken))


def _built_for_another_torch() -> set[str]:
    """Returns the packages that break when torch is replaced, and those that need them.

    transformers imports torchvision and its like whenever they are installed, although no job uses them.
    """
    needs = {
        _normal(each.name): [line for line in each.requires or [] if "extra" not in line.partition(";")[2]]
        for each in importlib.metadata.distributions()
        if each.name
    }
    torch = re.escape(_version("torch"))
    pins_another = re.compile(rf"torch\s*\(?\s*==\s*(?!{torch}\b)\d")
    broken = {name for name, lines in needs.items() if any(map(pins_another.match, lines))}
    broken |= needs.keys() & {
        "torchvision",
        "torchaudio",
        "torchcodec",
        "torchao",
    }  # some of their builds name no version
    while more := {name for name, lines in needs.items() if broken & set(map(_normal, lines))} - broken:
        broken |= more
    return broken


def _normal(requirement: str) -> str:
    """Returns a requirement's package name, normalised as pip compares it."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _pip(command: str, *words: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", *words], check=True, timeout=_PIP_SECONDS)
    importlib.invalidate_caches()


def _unpack(order: dict[str, Any], attached: Path, home: Path) -> None:
    """Rebuilds the job's folders. Its files arrive as NAME.bin, since Kaggle flattens folders and unpacks archives."""
    files = {path.name: path for path in attached.rglob("*.bin")}
    with tarfile.open(files["job.bin"]) as archive:
        archive.extractall(home, filter="data")
    for name, path in order["files"].items():
        (link := home / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(files[name])
    (home / "order.json").write_text(json.dumps(order))


def _version(name: str) -> str:
    """Returns a package's version without a build label such as +cu128, or "" if it is not installed."""
    try:
        return importlib.metadata.version(name).split("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return ""


def _satisfied(name: str, wanted: str) -> bool:
    if (installed := _version(name)) and ">=" in wanted:
        return [int(part) for part in installed.split(".")[:2]] >= list(map(int, wanted.split(">=")[1].split(".")))
    return installed == wanted.rpartition("=")[2]
