"""The stand-in's containers: Modal's own entry point, with only what the image and the mounts provide."""

import asyncio
import atexit
import contextlib
import functools
import importlib.metadata
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import venv
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.running import wait_for
from tests.standins.forking import Forked

MOUNT_ROOT = "/srv"  # an empty file system is laid over it, in the container's own mount namespace


@functools.cache
def can_isolate():
    command = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", MOUNT_ROOT]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


@dataclass
class Image:
    """The Dockerfile commands of all its layers."""

    commands: list

    @property
    def installs(self):
        return [shlex.split(command) for command in self.commands if "/uv pip install" in command]

    @property
    def requirements(self):
        return [word for words in self.installs for word in words if "==" in word]

    @property
    def commands_under_the_mount_root(self):
        """Each container repeats these, since it has that folder to itself."""
        return [
            line.removeprefix("RUN ") for line in self.commands if line.startswith("RUN ") and f" {MOUNT_ROOT}/" in line
        ]

    @property
    def torch(self):
        """Which build it has. On Linux the default one is CUDA's."""
        words = next((words for words in self.installs if any(word.startswith("torch==") for word in words)), None)
        return words and (words[words.index("--torch-backend") + 1] if "--torch-backend" in words else "cuda")

    @property
    def system_packages(self):
        return [word for command in self.commands if "apt-get install" in command for word in shlex.split(command)]

    @property
    def environment(self):
        return dict(shlex.split(command)[1].split("=", 1) for command in self.commands if command.startswith("ENV "))


def pulled_in(requirements):
    """The installed distributions that these requirements bring, themselves included."""
    waiting, seen = [Requirement(text) for text in requirements], set()
    while waiting:
        requirement = waiting.pop()
        if (key := (canonicalize_name(requirement.name), *sorted(requirement.extras))) in seen:
            continue
        seen.add(key)
        yield (distribution := importlib.metadata.distribution(requirement.name))
        for child in map(Requirement, distribution.requires or []):
            if not child.marker or any(child.marker.evaluate({"extra": e}) for e in ["", *requirement.extras]):
                waiting.append(child)


@functools.cache
def build_image(requirements):
    """An environment with the installed packages that these requirements pull in, and no others."""
    venv.create(image := _new_folder(), symlinks=True)
    (folder,) = image.glob("lib/*/site-packages")
    for pinned in map(Requirement, requirements):
        installed = importlib.metadata.version(pinned.name)
        assert pinned.specifier.contains(installed), f"the image wants {pinned}, and the tests have {installed}"
    for distribution in pulled_in(["modal", *requirements]):
        for top in _top_names(distribution.name):
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))
    return image


@functools.cache
def _top_names(name):
    lines = importlib.metadata.distribution(name).read_text("RECORD").splitlines()
    return {re.split("[/,]", line.lstrip('"'))[0] for line in lines} - {"..", "__pycache__"}


@functools.cache
def mounted_files(files):
    """A folder with these files, by name and content. Containers share it, and with it their bytecode."""
    root = _new_folder()
    for name, content in files:
        (path := root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return root / "root"


def _new_folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="modal-stand-in-"))
    return Path(folder)


def _stamps(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def _copy_changes(source, target, before):
    now = _stamps(source)
    for name in before.keys() - now.keys():
        (target / name).unlink(missing_ok=True)
        for parent in name.parents[:-1]:
            if (target / parent).is_dir() and not any((target / parent).iterdir()):
                (target / parent).rmdir()
    for name in now:
        if before.get(name) != now[name]:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            whole = shutil.copy2(source / name, target.with_name(f"{target.name}.incoming"))
            Path(whole).replace(target / name)  # a reader of a volume never sees half a file
    return now


class VolumeView:
    """A container's own copy of a volume. Nothing leaves it without a commit, or enters without a reload."""

    def __init__(self, stored, folder, mount_path):
        self.stored, self.folder, self.mount_path, self._synced = stored, folder, mount_path, {}
        folder.mkdir(parents=True)
        self.reload()

    def commit(self):
        self._synced = _copy_changes(self.folder, self.stored, self._synced)

    def reload(self):
        self._synced = _copy_changes(self.stored, self.folder, self._synced)


class Container:
    def __init__(self, root, function, views, rank):
        self.root, self.function, self.views, self.rank = root, function, views, rank
        self.name = function.function_name
        self.input = self.output = self.process = self.site = None
        self.preempted, self._kill_at, self.peak_mb = False, math.inf, 0

    @property
    def log(self):
        return (self.root / "log").read_text()

    @property
    def running(self):
        return self.process is not None and self.process.returncode is None

    def signal(self, number):
        wait_for(lambda: self.process)
        os.kill(self.process.pid, number)

    def preempt(self, grace_seconds=30):
        self.preempted, self._kill_at = True, time.monotonic() + grace_seconds
        self.signal(2)

    def child_environment(self, program):
        threads = Path(f"/proc/{self.process.pid}/task").iterdir()
        children = [Path("/proc", pid) for thread in threads for pid in (thread / "children").read_text().split()]
        (child,) = [child for child in children if program in (child / "cmdline").read_text()]
        return dict(entry.split("=", 1) for entry in (child / "environ").read_text().split("\0") if entry)

    def has_open_files(self, view):
        process = Path(f"/proc/{self.process.pid}")
        targets = [os.path.realpath(link) for link in (process / "fd").iterdir()]
        return any(view.mount_path + "/" in text for text in [*targets, (process / "maps").read_text()])

    async def run(self, image, sources, environment, commands):
        script = [f"mount -t tmpfs none {MOUNT_ROOT}"]
        for view in self.views.values():
            assert view.mount_path.startswith(MOUNT_ROOT + "/")
            script += [shlex.join(["mkdir", "-p", view.mount_path])]
            script += [shlex.join(["mount", "--bind", str(view.folder), view.mount_path])]
        (self.root / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n::1 i6pn.modal.local\n")
        script += [shlex.join(["mount", "--bind", str(self.root / "hosts"), "/etc/hosts"])]
        script += [f"PATH={shlex.quote(str(image / 'bin'))}:$PATH; {command}" for command in commands]
        for name in ("tmp", "root"):
            (self.root / name).mkdir()
        environment = environment | {
            "PATH": os.environ["PATH"],
            "HOME": str(self.root),
            "TMPDIR": str(self.root / "tmp"),
            "PYTHONPATH": str(sources),
            "PYTHONUNBUFFERED": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": os.environ["OMP_NUM_THREADS"],
        }
        command = [str(image / "bin" / "python"), "-m", "modal._container_entrypoint"]
        with (self.root / "log").open("wb") as log:
            options = {"cwd": self.root / "root", "env": environment, "stdout": log, "stderr": log}
            self.process = await asyncio.to_thread(Forked, command, isolated="\n".join(script), **options)
        started = time.monotonic()
        while self.process.poll() is None:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it ended just now
                self._enforce_limits()
            await asyncio.sleep(0.05)
        self.seconds = time.monotonic() - started

    def _enforce_limits(self):
        """Modal kills a container that outlasts its grace period, or passes its memory limit."""
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        self.peak_mb = max(self.peak_mb, pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
        if time.monotonic() > self._kill_at or self.peak_mb > (self.function.resources.memory_mb_max or math.inf):
            self.signal(signal.SIGKILL)
