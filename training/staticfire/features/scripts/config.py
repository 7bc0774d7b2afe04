"""The flags of run_script, and the files and the limits that follow from them."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Positive, Text
from staticfire.config.storage import json_sha256
from staticfire.config.workspace import files_in
from staticfire.costs.host import gpu_host
from staticfire.costs.meter import Limits
from staticfire.costs.prices import Host, Prices, checked_gpus, parse_gpus
from staticfire.data.readers.folders import existing_path
from staticfire.data.readers.sources import content_sha256
from staticfire.engine.flags import RunName, SecretFlags
from staticfire.features.scripts.environment import read_requirements
from staticfire.features.scripts.files import travelling

MOST_CODE_BYTES = 200_000_000
STORING_SECONDS = 10.0
"""The time kept after the script has ended, to store its files and the ledger and to commit them."""


class ScriptFlags(SecretFlags):
    """Script."""

    script: Text
    """The Python file to run. It runs in a copy of its folder, without hidden and git-ignored files."""
    args: str = ""
    """Its arguments, in one string that is split as a shell would. $STATICFIRE_RUN_DIR and $STATICFIRE_DATA expand."""
    requirements: Text | None = None
    """A requirements.txt. Its packages come before those that Staticfire has."""
    data: Text | None = None
    """A file or a folder, which the script finds in $STATICFIRE_DATA."""
    include: Text | None = None
    """Hidden, git-ignored or linked files that go along all the same: .gitignore patterns, separated by commas."""
    run: RunName | None = None
    """The run's name. Without it the name derives from the script's name, its arguments and its data."""
    fresh: bool = False
    """Set the existing run of this name aside, and start again. Nothing is deleted."""
    dry_run: bool = False
    """Install the requirements, run the script here briefly, stop it, and price it on each GPU."""
    trial_seconds: Positive = 30.0
    """How long a dry run lets the script run."""
    hours: Positive | None = None
    """Pause after this much time, over all attempts. A dry run prices it."""
    max_usd: Positive | None = None
    """Pause before this much is spent, over all attempts. With the local runner, --gpu rehearses it."""
    save_seconds: Annotated[float, Field(gt=0, le=300)] = 20.0
    """The time between SIGTERM and the kill. A preemption leaves 20 at most."""
    gpu: Text | None = None
    """The Modal GPU, such as L4 or A100:4. Without it: L4. The local runner only prices with it."""
    prices: Text | None = None
    """A TOML file that overrides the built-in prices."""
    device: Literal["auto", "cpu"] = "auto"
    """cpu hides the machine's GPUs from the script."""

    @field_validator("gpu")
    @classmethod
    def _named_gpu(cls, value: str | None) -> str | None:
        if (gpu := checked_gpus(value)) and gpu.startswith("auto"):
            raise ValueError("nothing tells how much memory a script needs, so name a GPU, such as L4")
        return gpu

    @field_validator("args")
    @classmethod
    def _splits(cls, value: str) -> str:
        shlex.split(value)
        return value

    def script_path(self) -> Path:
        if not (path := existing_path(self.script).absolute()).is_file():
            raise InputError(f"--script {self.script} is a folder. Give the Python file to run.")
        return path

    def requirements_text(self) -> str:
        return read_requirements(self.requirements) if self.requirements else ""

    def data_path(self) -> Path | None:
        return existing_path(self.data).absolute() if self.data else None

    def files_of(self, name: str, path: Path) -> list[Path] | None:
        if name == "script":
            return self.code_files(announce=True)
        holds_the_code = self.script_path().resolve().is_relative_to(path.resolve())
        return travelling(path, self.include, heed_git=holds_the_code, announce=True)

    def code_files(self, announce: bool = False) -> list[Path]:
        script = self.script_path()
        data = self.data_path()
        # Data that lies beside the script travels as --data. The whole folder as data is also the code.
        apart = [script, *([data] if data and not script.resolve().is_relative_to(data.resolve()) else [])]
        files = travelling(script.parent, self.include, heed_git=True, apart=apart, announce=announce)
        if (size := sum(path.stat().st_size for path in files)) > MOST_CODE_BYTES:
            largest = max(files, key=lambda path: path.stat().st_size)
            raise InputError(
                f"The script's folder has {size / 1e6:,.0f} MB, and {MOST_CODE_BYTES / 1e6:g} MB may go along. The "
                f"largest file is {largest}. Give data as --data, or move the script to a folder of its own."
            )
        return [script, *files]

    def data_sha256(self) -> str:
        root = self.data_path()
        files = {path.relative_to(root).as_posix(): path for path in files_in(root)} if root else {}
        return json_sha256({name: content_sha256(path) for name, path in files.items()})

    def run_name(self) -> str:
        """Returns the run's name. It does not depend on the code, so a script that was fixed goes on from its files."""
        if self.run:
            return self.run
        script = self.script_path().resolve()
        identity = [script.parent.name, script.name, shlex.split(self.args), self.data_sha256()]
        return f"script-{json_sha256(identity)[:10]}"

    def host(self) -> Host:
        return gpu_host(parse_gpus(self.gpu or "auto")[1])

    def limits(self, rented: bool) -> Limits:
        rate = Prices.load(self.prices).usd_per_second(self.gpu, host=self.host()) if self.gpu else 0.0
        save_seconds = self.save_seconds + (2 * STORING_SECONDS if rented else 2)
        return Limits(self.hours, self.max_usd, self.gpu, rate, rented, save_seconds)

    def require_useful_cap(self) -> None:
        if self.max_usd and self.max_usd < (smallest := self.limits(rented=True).smallest_useful_usd()):
            raise InputError(
                f"--max-usd {self.max_usd:g} does not cover starting {self.gpu} and saving. "
                f"Raise it to {smallest + 0.005:.2f} at the least."
            )
