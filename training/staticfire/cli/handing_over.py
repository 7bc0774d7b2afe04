"""The commands that hand their words on to another program: Modal's command line, and lm-evaluation-harness's."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from staticfire.cloud.stage import find_stage
from staticfire.config.errors import InputError
from staticfire.config.extras import require_installed
from staticfire.config.flags import read_settings


def launch(words: Sequence[str]) -> NoReturn:
    """Start a stage on Modal, detached, so that it goes on when this machine is closed: launch STAGE [flags]."""
    if not words or words[0].startswith("-"):
        raise InputError("Name the stage first: `staticfire launch STAGE [flags]`. `staticfire --help` lists them.")
    if not find_stage(words[0]).runs_on_modal:
        raise InputError(f"{words[0]} runs on this machine alone. Drop `launch`.")
    _become("modal", "run", "--detach", f"{_modal_app()}::{words[0]}", *words[1:])


def deploy(words: Sequence[str]) -> NoReturn:
    """Deploy the cron of a campaign or a scheduled pipeline: deploy [FILE]. Further words go to `modal deploy`."""
    if words and words[0].endswith(".toml"):
        file, *words = words
        is_pipeline = "step" in read_settings(Path(file), "deploy")
        os.environ["STATICFIRE_PIPELINE"] = file if is_pipeline else "none"
        os.environ["STATICFIRE_CAMPAIGN"] = "none" if is_pipeline else file
    _become("modal", "deploy", *words, str(_modal_app()))


def harness(words: Sequence[str]) -> NoReturn:
    """Run lm-evaluation-harness's own command line, which then knows `--model staticfire`."""
    require_installed("harness", "lm_eval")
    _become("staticfire.evaluation.harness", *words)


COMMANDS = {"launch": launch, "deploy": deploy, "harness": harness}


def _modal_app() -> Path:
    """The wheel's copy, or the checkout's own. Never one in the current folder, which may be the user's."""
    copy = Path(__file__).with_name("app") / "modal_app.py"
    return copy if copy.is_file() else Path(__file__).parents[3] / "modal_app.py"


def _become(module: str, *words: str) -> NoReturn:
    """Replaces this process, so that signals and the exit status are that program's."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *words])
