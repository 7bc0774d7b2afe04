"""Sealed folders in the workspace's data, each built once for its key."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from staticfire.config.console import say, warn
from staticfire.config.storage import DamagedError, json_sha256, verify
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import CORPUS_VERSION, Corpus

Build = Callable[[Path, Path], None]
"""A function that fills its first folder and seals it. The second folder is for scratch."""


def cached_corpus(workspace: Workspace, label: str, content: object, build: Build, announce: bool = True) -> Corpus:
    folder, built = cached_folder(workspace, label, corpus_key(content), build)
    corpus = Corpus.open(folder)
    if built and announce:
        training = f"{corpus.train_tokens:,} training tokens, " if corpus.train_tokens else ""
        which = "the beginning of " if "rest" in corpus.meta else ""
        say(f"Prepared {which}{corpus.name}: {training}{corpus.val_tokens:,} held out.")
    return corpus


def corpus_key(content: object) -> str:
    return json_sha256([CORPUS_VERSION, content])[:12]


def slug_of(label: str) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", label.lower()).strip("-")[:32] or "data"


def cached_folder(workspace: Workspace, label: str, key: str, build: Build) -> tuple[Path, bool]:
    """Returns this key's sealed folder in the workspace, and whether `build(folder, scratch)` had to make it."""
    with workspace.claim(f"data/{key}", wait=True):
        folder = next(workspace.data.glob(f"*-{key}"), workspace.data / f"{slug_of(label)}-{key}")
        if folder.exists():
            try:
                verify(folder)
                return folder, False
            except DamagedError as error:
                warn(f"{error}. Preparing it again.")
                shutil.rmtree(folder)
        folder.mkdir(parents=True)
        try:
            with workspace.scratch(f"data/{key}") as scratch:
                build(folder, scratch)
        except BaseException:
            shutil.rmtree(folder)
            raise
        workspace.commit()
    return folder, True
