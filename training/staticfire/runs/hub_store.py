"""A run's checkpoints in a private Hub repo, under NAME/ID/, and the background thread that uploads them."""

import functools
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError, StaticfireError
from staticfire.config.hub import RateLimitedError, StorageFullError, hub_call
from staticfire.config.storage import MANIFEST, DamagedError, verify
from staticfire.costs.ledger import LEDGER_FILE, Ledger
from staticfire.runs.folder import STEP_FOLDER, RunFolder, RunRecord, best_row, folder_name, read_record, step_of
from staticfire.runs.hub_files import free_pruned

KEPT_ON_HUB = 2
RUN_FILES = ("config.json", "metrics.jsonl", LEDGER_FILE)


@dataclass(frozen=True)
class Listing:
    """One run name's files at one commit of the repo."""

    commit: str
    paths: list[PurePosixPath]
    """The paths, as ID/..., without the run's name."""

    def ids(self) -> list[str]:
        return sorted(path.parts[0] for path in self.paths if path.parts[1:] == ("config.json",))

    def steps(self, run_id: str) -> list[int]:
        folders = {path.parent.name for path in self.paths if path.parts[:2] == (run_id, "checkpoints")}
        return sorted(step_of(Path(name)) for name in folders if STEP_FOLDER.fullmatch(name))


class HubStore:
    def __init__(self, repo: str, run_name: str) -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        self.repo = repo
        self._name = run_name
        self._api = HfApi()

    def require_writable(self, *, create: bool = True) -> None:
        """Checks that the repo is private and takes our uploads. Without `create` it need not exist yet."""
        require_writable(self.repo, "--hf-repo", create=create)

    def listing(self) -> Listing:
        purpose = f"list the Hub repo {self.repo}"
        commit = str(hub_call(purpose, lambda: self._api.model_info(self.repo, revision="main")).sha)
        paths = map(PurePosixPath, hub_call(purpose, lambda: self._api.list_repo_files(self.repo, revision=commit)))
        return Listing(commit, [path.relative_to(self._name) for path in paths if path.parts[0] == self._name])

    def push(self, run_id: str, staged: Path) -> None:
        """Uploads a checkpoint with the run's small files, and removes all but the newest and the best."""
        try:
            self._commit(run_id, staged)
        except StorageFullError:
            if not self._free_pruned(run_id):  # a process that was killed may have left some
                raise
            self._commit(run_id, staged)
        self._free_pruned(run_id)

    def _commit(self, run_id: str, staged: Path) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        prefix = f"{self._name}/{run_id}"
        run = RunFolder(staged)
        step = run.checkpoints.newest_step()

        def commit() -> None:
            # Listed on each try: a commit can succeed while its answer is lost.
            earlier = [other for other in self.listing().steps(run_id) if other < step]
            best = _best_step(run, {*earlier, *run.checkpoints.steps()})
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(
                    CommitOperationAdd(f"{prefix}/{path.relative_to(staged).as_posix()}", path)
                    for path in sorted(staged.rglob("*"))
                    if path.is_file()
                ),
                *(
                    CommitOperationDelete(f"{prefix}/checkpoints/{folder_name(other)}/", is_folder=True)
                    for other in earlier[: 1 - KEPT_ON_HUB]
                    if other != best
                ),
            ]
            self._api.create_commit(self.repo, operations, commit_message=f"{self._name}: step {step}")

        hub_call(f"upload step {step} to {self.repo}", commit)

    def _free_pruned(self, run_id: str) -> int:
        """Frees this run's replaced logs, and its checkpoints that the repo has a newer one in place of."""
        run = PurePosixPath(self._name, run_id)
        kept = functools.cache(lambda: self.listing().steps(run_id))

        def is_pruned(path: PurePosixPath) -> bool:
            if path.parent.parent == run / "checkpoints" and (match := STEP_FOLDER.fullmatch(path.parent.name)):
                return int(match[1]) < max(kept(), default=0) and int(match[1]) not in kept()
            return path == run / "metrics.jsonl"

        return free_pruned(self.repo, is_pruned)

    def record(self, listing: Listing, run_id: str, scratch: Path) -> RunRecord:
        return read_record(self._download(listing, PurePosixPath(run_id, "config.json"), scratch))

    def pull(self, listing: Listing, record: RunRecord, run: RunFolder, beyond_step: int, scratch: Path) -> bool:
        """Fetches the newest sound checkpoint beyond a step, with the best one and the run's small files."""
        steps = listing.steps(record.id)
        for step in reversed([step for step in steps if step > beyond_step]):
            if not (files := self._checkpoint_files(listing, record.id, step, scratch)):
                continue
            small = {name: self._download(listing, PurePosixPath(record.id, name), scratch) for name in RUN_FILES}
            fetched = RunFolder(small[LEDGER_FILE].parent)
            best = _best_step(fetched, [other for other in steps if other <= step])
            ledger = Ledger.read(run.path)
            ledger.merge(Ledger.read(fetched.path))
            run.path.mkdir(parents=True, exist_ok=True)
            ledger.write(run.path)
            shutil.move(small["metrics.jsonl"], run.path / "metrics.jsonl")
            run.clear_result()
            if best and best not in (step, *run.checkpoints.steps()):
                _move(self._checkpoint_files(listing, record.id, best, scratch), run.checkpoints.path(best))
            _move(files, run.checkpoints.path(step))
            run.write_record(record)
            return True
        return False

    def _checkpoint_files(self, listing: Listing, run_id: str, step: int, scratch: Path) -> list[Path]:
        """Downloads a checkpoint and returns its files, or none if it is damaged."""
        say(f"Downloading step {step} from {self.repo}.")
        remote = PurePosixPath(run_id, "checkpoints", folder_name(step))
        try:
            files = [self._download(listing, path, scratch) for path in listing.paths if path.parent == remote]
            verify(files[0].parent)
        except DamagedError as error:
            warn(f"On {self.repo}, {str(error).replace(f'{scratch}/', '')}. Going on without that checkpoint.")
            return []
        return files

    def _download(self, listing: Listing, path: PurePosixPath, scratch: Path) -> Path:
        from huggingface_hub.errors import RemoteEntryNotFoundError

        name = f"{self._name}/{path}"

        def fetch() -> Path:
            try:
                return Path(str(self._api.hf_hub_download(self.repo, name, revision=listing.commit, local_dir=scratch)))
            except RemoteEntryNotFoundError as error:  # it may be listed, and its content freed
                raise DamagedError(f"{name} is missing") from error

        return hub_call(f"download {name} from {self.repo}", fetch)


def _best_step(run: RunFolder, steps: Collection[int]) -> int | None:
    record = run.record()
    best = best_row(run.metrics(), steps, record.main_metric if record else None)
    return best["step"] if best else None


def _move(files: list[Path], checkpoint: Path) -> None:
    for file in sorted(files, key=lambda file: file.name == MANIFEST):
        checkpoint.mkdir(parents=True, exist_ok=True)
        shutil.move(file, checkpoint / file.name)


def require_writable(repo: str, option: str, *, create: bool = True, public: bool = False) -> None:
    """Checks that the repo takes our uploads, and is private unless it may be `public`."""
    from huggingface_hub import CommitOperationAdd, HfApi

    require_token(option)
    api = HfApi()
    purpose = f"write to the Hub repo {repo}"
    if create:
        hub_call(purpose, lambda: api.create_repo(repo, private=not public, exist_ok=True))
    elif not hub_call(purpose, lambda: api.repo_exists(repo)):
        if hub_call(purpose, api.whoami).get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError(f"{option} needs a Hub token with write access, and this one can only read.")
        return
    if hub_call(purpose, lambda: api.model_info(repo, revision="main")).private is False and not public:
        consent = ", or publish with `export --public`" if option == "--publish" else ""
        raise InputError(f"{option} {repo} is public. Make it private, or name a new repo{consent}.")
    # The first half of a commit: it needs write access, and changes nothing.
    hub_call(purpose, lambda: api.preupload_lfs_files(repo, [CommitOperationAdd("probe.json", b"{}")]))


def require_publishable(
    repo: str, name: str | None, replace: bool, *, create: bool = True, public: bool = False
) -> None:
    """Refuses a repo that holds anything but an export of the run with this name, which None leaves open."""
    from huggingface_hub import HfApi

    require_writable(repo, "--publish", create=create, public=public)
    api = HfApi()
    purpose = f"read the Hub repo {repo}"
    if replace or not hub_call(purpose, lambda: api.repo_exists(repo)):
        return
    files = set(hub_call(purpose, lambda: api.list_repo_files(repo))) - {".gitattributes"}
    card = b""
    if "README.md" in files:
        with tempfile.TemporaryDirectory() as scratch:
            card = Path(
                str(hub_call(purpose, lambda: api.hf_hub_download(repo, "README.md", local_dir=scratch)))
            ).read_bytes()
    text = re.sub(r"(?s)\A---.*?\n---", "", card.decode(errors="replace")).strip()
    ours = re.match(r"# (\S+)\s+(?:Trained by \w+ and e|E)xported with Staticfire", text)
    if (text or files - {"README.md"}) and not (ours and name in (None, ours[1])):
        holds = f"the model of {ours[1]}" if ours else "files that are no export of Staticfire's"
        raise InputError(f"--publish {repo} holds {holds}. Name a new repo, or give --replace to overwrite that.")


def require_token(option: str = "--hf-repo") -> None:
    from huggingface_hub import get_token

    if not get_token():
        raise InputError(f"{option} needs a Hub token with write access. Set HF_TOKEN, or run `hf auth login`.")


SECONDS_BETWEEN_COMMITS = 40.0  # 90 an hour; the lowest limit that users report is 128
_SECONDS_AFTER_A_FULL_ACCOUNT = 900.0


def stage_upload(checkpoint: Path, into: Path, uploaded: Collection[int] = ()) -> Path:
    """Copies a checkpoint, so that the upload outlives pruning and holds no file open on a volume.

    The run's best checkpoint goes along, unless it has been `uploaded`.
    """
    staged = into / checkpoint.name
    run = RunFolder(checkpoint.parents[1])
    best = _best_step(run, [step for step in run.checkpoints.steps() if step <= step_of(checkpoint)])
    for folder in {checkpoint, run.checkpoints.path(best) if best and best not in uploaded else checkpoint}:
        shutil.copytree(folder, staged / "checkpoints" / folder.name, copy_function=_link_or_copy)
    for name in RUN_FILES:
        shutil.copyfile(checkpoint.parents[1] / name, staged / name)
    return staged


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        shutil.copyfile(source, target)


def pause_after(error: Exception | None) -> float:
    """Returns the seconds until the next upload, after one that ended with this error or with none."""
    if isinstance(error, StorageFullError):
        return _SECONDS_AFTER_A_FULL_ACCOUNT
    return max(SECONDS_BETWEEN_COMMITS, error.seconds if isinstance(error, RateLimitedError) else 0)


class HubMirror:
    """Uploads checkpoints in the background. Only the newest waits, so a superseded one is never uploaded."""

    def __init__(self, store: HubStore, run_id: str, scratch: Path) -> None:
        self._store = store
        self._run_id = run_id
        self._scratch = scratch
        self._changed = threading.Condition()
        self._waiting: Path | None = None
        self._uploaded: set[int] = set()
        self._closing = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._upload_all, name="hub-mirror", daemon=True)
        self._thread.start()

    def offer(self, checkpoint: Path) -> None:
        staged = stage_upload(checkpoint, self._scratch, self._uploaded)
        with self._changed:
            superseded = self._waiting
            self._waiting = staged
            self._changed.notify()
        if superseded:
            shutil.rmtree(superseded)

    def close(self, may_wait: Callable[[], bool]) -> str | None:
        """Uploads any waiting checkpoint at once. Returns why the newest is not on the Hub, if it is not."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        while True:
            self._thread.join(0.1)
            if not self._thread.is_alive():
                return None if self._error is None else str(self._error)
            if not may_wait():
                return f"The upload to {self._store.repo} was cut short."

    def _upload_all(self) -> None:
        earliest = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closing, max(earliest - time.monotonic(), 0))
                self._changed.wait_for(lambda: self._closing or self._waiting)
                staged = self._waiting
                self._waiting = None
            if staged is None:
                return
            try:
                self._store.push(self._run_id, staged)
                self._uploaded.update(RunFolder(staged).checkpoints.steps())
                self._error = None
            except Exception as error:  # noqa: BLE001 - training goes on, and `close` reports it
                self._error = error if isinstance(error, StaticfireError) else RuntimeError(repr(error))
                warn(f"{self._error} The checkpoint is safe in the run folder.")
            earliest = time.monotonic() + pause_after(self._error)
            with self._changed:
                if self._error and not self._waiting and not self._closing:
                    self._waiting = staged
                    continue
            shutil.rmtree(staged, ignore_errors=True)  # gone already, if the attempt did not wait
