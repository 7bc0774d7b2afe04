"""This module uploads local files to the data volume, and never uploads the same content twice."""

import contextlib
import functools
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from staticfire.config.console import say
from staticfire.config.flags import Flags
from staticfire.config.storage import Json, is_sealed, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.chat.template import find_template
from staticfire.data.corpus.folder import Corpus, is_corpus
from staticfire.data.corpus.pretokenized import FILES, Pretokenized
from staticfire.data.flags import BUILTIN_SOURCE, parse_mix, write_mix
from staticfire.data.prepare import is_path
from staticfire.data.readers.folders import Listing, existing_path, split_glob
from staticfire.data.readers.sources import PythonDocs, content_sha256
from staticfire.data.tokenizer import find_tokenizer
from staticfire.data.user_code import PythonFile
from staticfire.grading.flags import FUNCTION_FLAGS, with_files
from staticfire.models.base import ADAPTER_CONFIG, base_folder, base_of_adapter, model_files
from staticfire.runs.files import Content, Files

MODEL_FLAGS = ("base", "teacher", "against", "architecture", "model", "world_model", "encoder", "query_writer")
PATH_FLAGS = (
    "data",
    "val_data",
    "tokenizer",
    "chat_template",
    "prices",
    "prompts",
    "queries",
    "documents",
    "off_topic",
    "task",
    "task_folder",
    "script",
    *MODEL_FLAGS,
)
UPLOADS = "uploads"
COMPLETE = ".complete"
"""A marker file with this suffix says that an upload is complete."""
_UNPACKED = "unpacked"
"""Archives are unpacked into this folder, which lies beside the volumes on each container's own disk."""
_ARCHIVE = "packed.tar"
# A volume is best under 50,000 files, and each file is a request of its own.
_MOST_LOOSE_FILES = 200
_SMALL_FILE_BYTES = 256_000


def default_data(config: Flags) -> Json:
    """Returns --data even when it is the default, because the built-in text is uploaded like any other."""
    return (
        {} if config.given().keys() & {"mix", "documents"} else config.model_dump(include={"data"}, exclude_none=True)
    )


def map_paths(flags: Json, change: Callable[[str, str], str]) -> Json:
    """Returns the flags with `change(flag, value)` in place of each value that may name a file or a model.

    A value that is malformed stays, because the stage's config says what is wrong with it.
    """

    def changed(flag: str, value: Any) -> Any:
        if isinstance(value, list) and flag != "mix":
            return [changed(flag, each) for each in value]
        if not (isinstance(value, str) and value):
            return value
        with contextlib.suppress(ValueError):
            if flag in FUNCTION_FLAGS:
                return with_files(value, functools.partial(change, flag))
            if flag == "mix" and re.search(r"[^\d\s.,%]", value):  # and not only the weights of several --data
                return write_mix(each._replace(data=change(flag, each.data)) for each in parse_mix(value))
        return change(flag, value) if flag in PATH_FLAGS else value

    return {flag: changed(flag, value) for flag, value in flags.items()}


def upload_inputs(flags: Json, volume: Files, mounted_at: PurePosixPath, config: Flags | None = None) -> Json:
    """Returns the flags with each local path replaced by that of its copy. `config` may choose the files."""

    def uploaded(flag: str, value: str) -> str:
        stays = value.startswith(f"{mounted_at.parent}/") or not is_here(flag, value)
        return value if stays else _upload("data" if flag == "mix" else flag, value, volume, mounted_at, config)

    moved: Json = {}
    if (step := flags.get("checkpoint")) and (base := flags.get("base")) and Path(base).expanduser().exists():
        # Only that checkpoint's model is uploaded.
        flags = {name: value for name, value in flags.items() if name != "checkpoint"}
        moved["base"] = _upload("base", f"{base}@{step}", volume, mounted_at, config)
    if config and "hub_token" in type(config).model_fields and any(map(_has_base_on_hub, _local_models(flags))):
        moved["hub_token"] = True
    return map_paths(flags | moved, uploaded)


def _local_models(flags: Json) -> list[Path]:
    names = [flags[name] for name in MODEL_FLAGS if name in flags and is_here(name, flags[name])]
    return [folder for name in names if (folder := base_folder(name, Workspace()))]


def _has_base_on_hub(model: Path) -> bool:
    """Returns whether the model is an adapter whose base a container must download from the Hub."""
    return (model / ADAPTER_CONFIG).is_file() and base_of_adapter(model, Workspace()).source.startswith("hf:")


def is_here(flag: str, value: str) -> bool:
    """Returns whether the value is local. The built-in text is, because it differs between Python versions."""
    if value.startswith("@") and not os.path.lexists(value):  # what an earlier step of a pipeline makes
        return False
    return value == BUILTIN_SOURCE or (Path(value).expanduser().exists() if flag in MODEL_FLAGS else is_path(value))


class LocalInput(NamedTuple):
    root: Path
    top: str
    pattern: str | None
    files: dict[str, Path]
    """The files that a flag's value stands for, by their paths in an upload."""


def local_input(flag: str, value: str, config: Flags | None) -> LocalInput:
    finders = {"tokenizer": find_tokenizer, "chat_template": find_template}
    if flag in MODEL_FLAGS:
        root = base_folder(value, Workspace()) or existing_path(value)
        pattern = None
    else:
        root, pattern = (finders[flag](value), None) if flag in finders else split_glob(value)
    top = root.absolute().name if root.is_file() else root.resolve().name
    paths = (
        Listing.of(value).uploads() if pattern else (config and config.files_of(flag, root)) or _files_of(root, flag)
    )
    under, inside = (Path(), root.parent) if root.is_file() else (Path(top), root)
    files = {(under / path.relative_to(inside)).as_posix(): path for path in paths}
    if not pattern and root.is_dir() and is_corpus(root):
        for folder in map((corpus := Corpus.open(root)).beside, corpus.other_folders):
            files |= {f"{folder.name}/{path.name}": path for path in folder.iterdir()}
    return LocalInput(root, top, pattern, files)


def _upload(flag: str, value: str, volume: Files, mounted_at: PurePosixPath, config: Flags | None) -> str:
    if flag in FUNCTION_FLAGS:
        return _upload_code(value, volume, mounted_at)
    if value == BUILTIN_SOURCE:
        top = f"{PythonDocs.label}.txt"
        docs = PythonDocs()
        return str(mounted_at / _store(volume, value, docs.fingerprint(), {top: docs.text().encode()}) / top)
    root, top, pattern, files = local_input(flag, value, config)
    digest = json_sha256({key: content_sha256(path) for key, path in files.items()})
    has_many = len(files) > _MOST_LOOSE_FILES and flag not in MODEL_FLAGS and not is_corpus(root)
    if has_many and sum(path.stat().st_size for path in files.values()) < len(files) * _SMALL_FILE_BYTES:
        return str(mounted_at.parent / _UNPACKED / _store_packed(volume, value, digest, files) / top / (pattern or ""))
    return str(mounted_at / _store(volume, value, digest, files) / top / (pattern or ""))


def _upload_code(value: str, volume: Files, mounted_at: PurePosixPath) -> str:
    code = PythonFile.find(value)
    files = dict(zip(code.hashes, code.files, strict=True))
    return str(mounted_at / _store(volume, value, json_sha256(code.hashes), files) / code.path.name)


def upload_text(text: str, name: str, volume: Files, mounted_at: PurePosixPath) -> str:
    """Uploads the text as a file of this name, and returns its path in a container."""
    return str(mounted_at / _store(volume, name, json_sha256([name, text]), {name: text.encode()}) / name)


def _files_of(root: Path, flag: str) -> list[Path]:
    if root.is_dir() and (is_corpus(root) or (flag in MODEL_FLAGS and is_sealed(root))):
        return sorted(filter(Path.is_file, root.rglob("*")))
    if flag in MODEL_FLAGS:
        return model_files(root, weights=flag != "architecture")
    if root.is_dir() and Pretokenized.find(root):
        return [root / name for name in FILES]
    return Listing.of(str(root)).uploads()


def _store_packed(volume: Files, label: str, digest: str, files: Mapping[str, Path]) -> str:
    """Uploads the files as one archive, and returns the upload's name."""
    name = json_sha256([digest, _ARCHIVE])[:24]
    if not volume.names(f"{UPLOADS}/{name}{COMPLETE}"):
        with tempfile.TemporaryDirectory() as scratch:
            with tarfile.open(packed := Path(scratch, _ARCHIVE), "w", dereference=True) as archive:
                for inside, path in files.items():
                    archive.add(path, inside)
            _store(volume, label, name, {_ARCHIVE: packed})
    return name


def unpack_uploads(flags: object, workspace: Workspace) -> None:
    """Unpacks, in a container, each packed upload that the flags name, to the path that they give."""
    for name in set(re.findall(rf"{re.escape(str(workspace.home))}/{_UNPACKED}/([0-9a-f]{{24}})", json.dumps(flags))):
        packed = workspace.data / UPLOADS / name / _ARCHIVE
        if packed.exists() and not (folder := workspace.home / _UNPACKED / name).exists():
            with tarfile.open(packed) as archive:
                archive.extractall(partial := folder.with_suffix(".partial"), filter="data")
            partial.rename(folder)


def _store(volume: Files, label: str, digest: str, files: Mapping[str, Content]) -> str:
    folder = f"{UPLOADS}/{digest[:24]}"
    marker = folder + COMPLETE
    if not volume.names(marker):
        say(f"Uploading {label}.")
        volume.upload({f"{folder}/{name}": file for name, file in files.items()})
        volume.upload({marker: b"complete\n"})
    return folder
