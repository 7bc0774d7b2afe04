"""A run that is killed and resumed, against one that is left alone. Both are `--deterministic`, and must end alike."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from staticfire.config.storage import Json
from staticfire.engine.hardware import Hardware
from staticfire.runs.folder import RunFolder

ON_A_CARD: Json = {"size": "mini", "steps": 1500, "ckpt-every": 100}
TOY: Json = {"n-layers": 1, "batch": 2, "steps": 100, "ckpt-every": 5}


def measure(hardware: Hardware, flags: Json) -> Json:
    with tempfile.TemporaryDirectory() as home:

        def start(run: str) -> "subprocess.Popen[str]":
            options = flags | {"run": run, "device": hardware.device.type, "eval-tokens": 4096}
            words = [f"--{name}={value}" for name, value in options.items()]
            command = [sys.executable, "-m", "local_runner", "train_diffusion", *words, "--deterministic", "--json"]
            environment = os.environ | {"STATICFIRE_HOME": str(Path(home, run))}
            return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

        whole = start("whole")
        killed = start("killed")
        checkpoints = RunFolder(Path(home, "killed", "runs", "killed")).checkpoints
        while killed.poll() is None and not checkpoints.newest_step():
            time.sleep(0.01)
        killed.kill()
        killed.wait()
        step = checkpoints.newest_step()
        started = time.monotonic()
        if step == flags["steps"]:
            raise RuntimeError("The run ended before it could be killed, so its resume proves nothing.")
        resumed = _weights(start("killed"))
        seconds = time.monotonic() - started
        same = resumed == _weights(whole)
    return {"resumed_from": step, "steps": flags["steps"], "resume_seconds": seconds, "weights_agree": same}


def _weights(process: "subprocess.Popen[str]") -> bytes:
    output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"The run failed: {output}")
    return Path(json.loads(output)["model"], "model.safetensors").read_bytes()


def lines(result: Json) -> list[str]:
    verdict = "the same weights as" if result["weights_agree"] else "OTHER WEIGHTS THAN"
    return [f"Resumed from step {result['resumed_from']} of {result['steps']}, with {verdict} an unbroken run."]
