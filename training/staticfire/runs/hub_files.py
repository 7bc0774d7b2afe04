"""Changing the files of a Hub repo within the Hub's limits: small commits, and no storage spent on pruned files."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from staticfire.config.console import warn
from staticfire.config.errors import StaticfireError, UnreachableError
from staticfire.config.hub import hub_call, without_waiting
from staticfire.config.storage import MANIFEST

MOST_FILES_PER_COMMIT = 99
ENTRY_POINTS = ("config.json", MANIFEST)
"""The files that a reader opens first: transformers the former, and Staticfire the latter."""
_MOST_LOOKS = 10
_LARGE_RUN_FILES = ("model.safetensors", "optimizer.safetensors", "metrics.jsonl")


def commit_files(
    repo: str, purpose: str, message: str, added: Mapping[str, Path | bytes], removed: Collection[str] = ()
) -> None:
    """Removes and adds files in as few commits as the Hub advises.

    The entry points go last, so no reader accepts an upload that was cut short.
    """

    def order(name: str) -> tuple[bool, int, bool, str]:
        path = PurePosixPath(name)
        return path.name in ENTRY_POINTS, -len(path.parts), path.name == MANIFEST, name

    changes: list[tuple[str, Path | bytes | None]] = [(name, None) for name in removed]
    changes += [(name, added[name]) for name in sorted(added, key=order)]
    starts = range(0, len(changes), MOST_FILES_PER_COMMIT)
    for number, start in enumerate(starts, 1):
        part = f" (part {number} of {len(starts)})" if len(starts) > 1 else ""
        _commit(repo, purpose, message + part, changes[start : start + MOST_FILES_PER_COMMIT])


def _commit(repo: str, purpose: str, message: str, changes: Sequence[tuple[str, Path | bytes | None]]) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    def commit() -> None:
        # Listed on each try: a commit can succeed while its answer is lost.
        there = set(HfApi().list_repo_files(repo)) if any(source is None for _, source in changes) else set()
        operations = [
            CommitOperationAdd(name, source) if source else CommitOperationDelete(name)
            for name, source in changes
            if source or name in there
        ]
        if operations:
            HfApi().create_commit(repo, operations, commit_message=message)

    hub_call(purpose, commit)


def free_pruned(repo: str, is_pruned: Callable[[PurePosixPath], bool]) -> int:
    """Frees the storage of pruned checkpoints for good, and returns how many bytes that was.

    The Hub stores a large file once for each content, and keeps it when a commit deletes its path. A file is freed
    only if it has a name that Staticfire writes, `is_pruned` accepts the path that it was committed under, and no
    branch, tag or pull request has the same content under any path. That is worked out from the repo alone, so a
    later call frees what a killed process left. For the same reason a failure is only a warning.
    """
    from huggingface_hub import HfApi

    purpose = f"free the storage of pruned checkpoints in {repo}"

    def free() -> int:
        files = [
            file
            for file in _committed_large_files(repo)
            if (path := PurePosixPath(file.filename)).name in _LARGE_RUN_FILES and is_pruned(path)
        ]
        in_use = _ContentInUse(repo)
        if files:
            shared = in_use.paths_by_hash()
            files = [file for file in files if file.file_oid not in shared]
        if not files:
            return 0
        # Rewriting history would change the commits that readers, other supervisors and `hf:REPO@COMMIT` have pinned.
        HfApi().permanently_delete_lfs_files(repo, files, rewrite_history=False)
        shared = in_use.paths_by_hash()
        for name in (shared[file.file_oid] for file in files if file.file_oid in shared):
            warn(f"{name} was added to {repo} just as a pruned file with the same content was freed. Upload it again.")
        return sum(file.size for file in files)

    try:
        with without_waiting():  # a GPU may be waiting for this
            return hub_call(purpose, free)
    except StaticfireError as error:
        warn(f"{error} The next upload frees what is left.")
        return 0


def _committed_large_files(repo: str) -> list[Any]:
    """Lists the repo's LFS files. `HfApi.list_lfs_files` fails on unfinished uploads, which have no name."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import LFSFileInfo
    from huggingface_hub.utils import build_hf_headers, paginate

    items = paginate(f"{HfApi().endpoint}/api/models/{repo}/lfs-files", params={}, headers=build_hf_headers())
    return [LFSFileInfo(**item) for item in items if item.get("filename")]


class _ContentInUse:
    """The large files at the tip of every branch, tag and pull request of a repo."""

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._by_commit: dict[str, dict[str, str]] = {}

    def paths_by_hash(self) -> dict[str, str]:
        """Returns the paths by content hash, looking again until no commit lands: freeing cannot be conditional."""
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        for _ in range(_MOST_LOOKS):
            refs = HfApi().list_repo_refs(self._repo, include_pull_requests=True)
            kinds = refs.branches, refs.tags, refs.converts, refs.pull_requests or []
            tips = {ref.target_commit for kind in kinds for ref in kind}
            if not (unseen := tips - self._by_commit.keys()):
                return {sha256: path for tip in tips for sha256, path in self._by_commit[tip].items()}
            for tip in unseen:
                entries = HfApi().list_repo_tree(self._repo, recursive=True, revision=tip)
                self._by_commit[tip] = {e.lfs.sha256: e.path for e in entries if isinstance(e, RepoFile) and e.lfs}
        raise UnreachableError(f"Others keep committing to {self._repo}, so no pruned checkpoint was freed.")
