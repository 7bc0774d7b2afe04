"""A store in a private Hub repo. A commit that names its parent makes replacing its state atomic."""

import posixpath
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import disable_progress_bars

from staticfire.campaign.state import State
from staticfire.campaign.stores.store import STATE_FILE, Store, encoded, follows
from staticfire.config.errors import UnreachableError
from staticfire.config.hub import hub_call
from staticfire.runs.files import Content
from staticfire.runs.hub_files import commit_files, free_pruned
from staticfire.runs.hub_store import require_writable

_MOST_TRIES = 20


class HubCampaignStore(Store):
    def __init__(self, repo: str, campaign: str) -> None:
        disable_progress_bars()
        self._repo = repo
        self._prefix = f"campaigns/{campaign}"
        self._api = HfApi()

    def check(self) -> None:
        require_writable(self._repo, "The store", create=False)

    def names(self, folder: str) -> list[str]:
        return sorted({path.split("/")[0] for path in self.sizes(folder)})

    def sizes(self, folder: str) -> dict[str, int]:
        if not self._exists():
            return {}
        prefix = f"{self._prefix}/{folder}/"
        entries = hub_call(f"list {self._repo}", lambda: list(self._api.list_repo_tree(self._repo, recursive=True)))
        files = (entry for entry in entries if isinstance(entry, RepoFile) and entry.path.startswith(prefix))
        return {file.path.removeprefix(prefix): file.size for file in files}

    def fetch(self, path: str, target: Path, revision: str = "main") -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)

        def download() -> bool:
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                name = f"{self._prefix}/{path}"
                try:
                    shutil.move(
                        self._api.hf_hub_download(self._repo, name, revision=revision, local_dir=scratch), target
                    )
                except RemoteEntryNotFoundError:
                    return False
            return True

        return hub_call(f"download {path} from {self._repo}", download)

    def upload(self, files: Mapping[str, Content]) -> None:
        folder = posixpath.commonpath(list(files))
        require_writable(self._repo, "The store")
        added = {f"{self._prefix}/{path}": content for path, content in files.items()}
        commit_files(self._repo, f"upload {folder} to {self._repo}", f"Add {folder}", added)

    def remove(self, path: str) -> None:
        def commit() -> None:
            if self.names(path):  # on each try: a commit can succeed while its answer is lost
                operation = CommitOperationDelete(f"{self._prefix}/{path}/", is_folder=True)
                self._api.create_commit(self._repo, [operation], commit_message=f"Remove {path}")

        hub_call(f"remove {path} from {self._repo}", commit)

    def free_removed(self, folder: str, is_removed: Callable[[str], bool]) -> None:
        root = PurePosixPath(self._prefix, folder)
        free_pruned(self._repo, lambda path: root in path.parents and is_removed(path.relative_to(root).parts[0]))

    def read(self) -> State | None:
        return self._latest()[1] if self._exists() else None

    def replace(self, state: State) -> bool:
        if state.revision == 1:
            require_writable(self._repo, "The store")

        def commit() -> bool:
            for _ in range(_MOST_TRIES):  # any commit moves the parent, also one that leaves the state as it is
                parent, stored = self._latest()
                if not follows(state, stored):
                    return stored == state  # an earlier try, whose answer was lost
                operation = CommitOperationAdd(f"{self._prefix}/{STATE_FILE}", encoded(state))
                try:
                    self._api.create_commit(
                        self._repo, [operation], commit_message="Campaign state", parent_commit=parent
                    )
                    return True
                except HfHubHTTPError as error:
                    if error.response.status_code not in (409, 412):
                        raise
            raise UnreachableError(f"Others keep committing to {self._repo}, so the campaign's state was not written.")

        return hub_call(f"write the campaign's state to {self._repo}", commit)

    def _exists(self) -> bool:
        return hub_call(f"find {self._repo}", lambda: self._api.repo_exists(self._repo))

    def _latest(self) -> tuple[str, State | None]:
        commit = str(hub_call(f"read {self._repo}", lambda: self._api.model_info(self._repo, revision="main")).sha)
        with tempfile.TemporaryDirectory() as scratch:
            found = self.fetch(STATE_FILE, path := Path(scratch, STATE_FILE), commit)
            return commit, State.parse(path.read_bytes(), f"{STATE_FILE} in {self._repo}") if found else None
