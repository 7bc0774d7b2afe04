"""Finds the model that `--base` names, pins it to its content, and locates its weights. This needs no torch."""

import dataclasses
import fnmatch
import functools
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.config.flags import did_you_mean
from staticfire.config.hub import REPO_ID, download_snapshot, hub_call, parse_reference
from staticfire.config.storage import MANIFEST, DamagedError, Json, is_sealed, json_sha256, read_json, verify
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import LEDGER_FILE, OTHER_USES
from staticfire.data.readers.sources import content_sha256
from staticfire.data.tokenizer import TOKENIZER_FILE, SpecialIds, load_tokenizer
from staticfire.data.vocabulary import Vocabulary, has_thinking
from staticfire.engine.flags import RUN_NAME
from staticfire.models.of_runs import Checkpoint, announce, model_of_run, split_step
from staticfire.runs.folder import RunFolder
from staticfire.runs.promotions import promoted_model

HYBRID = "staticfire-hybrid"
ROUTER_MODEL = "staticfire-router"
"""The model_type of a router that has a sentence encoder, and no language model."""
MODEL_VERSION = 2
STACKED_MODEL_VERSION = 3
"""The format version of an adapter that includes an earlier one. Its staticfire.json names the model it `adapts`."""
ABOUT_FILE = "staticfire.json"
"""This file holds Staticfire's own metadata in a model folder that transformers or peft loads."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MERGED_ADAPTER = "adapter"
"""When a base was an adapter, this subfolder of its merged copy keeps the adapter itself."""
TUNING_PREFIX = "tuning-"
"""A base's copy begins with this if it differs from its source, as tuning_base.py describes."""
DRAFTER_WEIGHTS = "drafter.safetensors"
_READABLE_QUANTISATIONS = ("bitsandbytes", "mxfp4", "fp8")

_LIGHT_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", ADAPTER_WEIGHTS]


@dataclass(frozen=True)
class Base:
    source: str
    """The source is hf:OWNER/NAME@COMMIT, or an absolute path."""
    identity: str
    """The identity changes with the content. It is the Hub name and commit, or a hash of the files."""
    config: Json
    """The model's config.json. An adapter has the config of its own base."""
    folder: Path
    """The folder that holds the files now. For a Hub model it lacks the weights until the model is staged."""
    pretrained: bool = True
    """False if only the architecture is taken, and the weights are drawn at random."""
    own_tokenizer: bool = True
    """False if the data brings its own tokenizer."""

    @classmethod
    def of_record(cls, record: Json, data: Path) -> "Base":
        return cls(folder=data / record["name"], **{key: value for key, value in record.items() if key != "name"})

    def record(self) -> Json:
        kept = {key: value for key, value in dataclasses.asdict(self).items() if key != "folder"}
        return kept | {"name": self.folder.name}

    @property
    def label(self) -> str:
        """Returns the name of the model's repo, run or folder."""
        return Path(self.source.removesuffix("/model")).name.split("@")[0]

    @property
    def is_changed_copy(self) -> bool:
        return self.folder.name.startswith(TUNING_PREFIX)

    @property
    def hybrid(self) -> bool:
        return self.config.get("model_type") == HYBRID

    @property
    def text_config(self) -> Json:
        return self.config.get("text_config") or self.config

    @property
    def in_4bit(self) -> bool:
        """Returns whether bitsandbytes saved the model in 4 bits."""
        return bool(quantisation(self.config).get("load_in_4bit"))

    @property
    def vocab_size(self) -> int:
        return self.config["shape"]["vocab_size"] if self.hybrid else self.text_config.get("vocab_size", 32_768)

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in (TOKENIZER_FILE, "tokenizer.model", "vocab.json"))

    @property
    def thinks(self) -> bool:
        """Returns whether the chat template supports thinking. Unlike `vocabulary`, this loads no tokenizer."""
        if (path := self.folder / "chat_template.jinja").is_file():
            return has_thinking(path.read_text(encoding="utf-8"))
        settings = self.folder / "tokenizer_config.json"
        return settings.is_file() and has_thinking(str(_read_object(settings, self.source).get("chat_template")))

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        if not self.has_tokenizer:
            raise InputError(f"{self.source} has no tokenizer. Save it there too, with save_pretrained.")
        if not self.hybrid:
            return Vocabulary.pretrained(self.folder, self.vocab_size, self.source)
        special = SpecialIds(**self.config["special_ids"])
        return Vocabulary(
            load_tokenizer(self.folder / TOKENIZER_FILE), special, self.vocab_size, self.config.get("chat")
        )


def run_named(value: str, workspace: Workspace) -> tuple[RunFolder, Checkpoint | None] | None:
    """Returns the run that `value` names by its name, its folder or a promoted name, and the step of RUN@STEP."""
    for name, step in ((value, None), split_step(value)):
        if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 - as in `base_folder`
            return (RunFolder(Path(path)), step) if Path(path, LEDGER_FILE).exists() else None
        if RUN_NAME.fullmatch(name) and (workspace.runs / name).is_dir():
            return RunFolder(workspace.runs / name), step
        if promoted := promoted_model(name, workspace.runs):
            return RunFolder(workspace.runs / promoted.run), step or split_step(promoted.model)[1]
    return None


def run_names(workspace: Workspace) -> list[str]:
    return sorted(path.name for path in workspace.runs.glob("*") if path.is_dir() and path.name != OTHER_USES)


def base_folder(value: str, workspace: Workspace) -> Path | None:
    """Returns the file or folder that `value` names, which may be a run's model, or None if it names a Hub repo."""
    if found := run_named(value, workspace):
        return model_of_run(found[0], workspace, found[1])
    if os.path.exists(path := os.path.expanduser(value)):  # noqa: PTH110, PTH111 - Path raises on long names and ~name
        return Path(path)
    if hub_reference(value):
        return None
    hint = did_you_mean(value, run_names(workspace))
    raise InputError(f"{value} is no folder and no run.{hint} For a model on the Hub, write OWNER/NAME.")


def hub_reference(value: str) -> tuple[str, str | None] | None:
    """Parses a Hub name. A bare OWNER/NAME counts, unless a local folder is called OWNER: then it is a wrong path."""
    bare = re.fullmatch(rf"{REPO_ID}(@\S+)?", value, re.ASCII) and not os.path.lexists(value.split("/")[0])
    return parse_reference("hf:" + value.removeprefix("hf:")) if bare or value.startswith("hf:") else None


def find_base(value: str, workspace: Workspace, pretrained: bool = True) -> Base:
    """Resolves a model's name. From the Hub it downloads the config, the tokenizer and no weights but an adapter's."""
    if (path := base_folder(value, workspace)) is None:
        repo, revision = hub_reference(value) or ("", None)
        folder = _download(repo, revision, _LIGHT_FILES)
        source = identity = f"hf:{repo}@{folder.name}"
        if (folder / ADAPTER_CONFIG).is_file() and not read_about(folder):  # only its weights tell its vocabulary
            _download(repo, folder.name, [ADAPTER_WEIGHTS])
    else:
        if pretrained and not any(_matching(path, _WEIGHT_FILES)):
            raise _no_weights(value)
        if run := run_named(value, workspace):
            announce(run[0].name, path)
        hashes = verify(path) if is_sealed(path) else {}
        folder = path
        source = str(path.absolute())
        own = {file.name: hashes.get(file.name) or content_sha256(file) for file in model_files(path, pretrained)}
        updates = {name: sha256 for name, sha256 in hashes.items() if name.startswith("update-")}  # of a router's notes
        identity = json_sha256(own | updates)
    return Base(source, identity, model_config(folder, workspace, value), folder, pretrained)


def model_config(folder: Path, workspace: Workspace, name: str) -> Json:
    if (folder / ADAPTER_CONFIG).is_file():
        about = read_about(folder)
        return about["base"]["config"] if about else _with_adapters_rows(base_of_adapter(folder, workspace), folder)
    if folder.is_dir() and "task" in read_about(folder):
        raise InputError(f"{name} was trained by train_custom, and is no language model. Open it with staticfire.load.")
    config = _read_object(folder if folder.is_file() else folder / "config.json", name)
    if config.get("model_type") == HYBRID:
        return read_json(folder / "config.json", MODEL_VERSION)
    if "model_type" not in config:
        raise InputError(f"The config of {name} has no model_type. Give a model that transformers saved.")
    if (found := quantisation(config)) and found["quant_method"] not in _READABLE_QUANTISATIONS:
        raise InputError(
            f"{name} is quantised with {found['quant_method']}, which cannot be read here. Give the model that it was "
            "made from, with --load-in-4bit if that is too large."
        )
    return config


def quantisation(config: Json) -> Json:
    """Returns the model's quantization config, which is empty if the weights are not quantised."""
    found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not found:
        return {}
    found = found if isinstance(found, dict) else {}
    return {"quant_method": "bitsandbytes" if "load_in_8bit" in found else "an unnamed method"} | found


def _with_adapters_rows(base: Base, adapter: Path) -> Json:
    """Returns the base's config with the adapter's vocabulary size.

    An adapter that added tokens holds an embedding of another size, or rows beyond the end of the base's.
    """
    try:
        with safe_open(adapter / ADAPTER_WEIGHTS, "np") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 - it is no dict
    except (SafetensorError, OSError) as error:
        raise InputError(f"The adapter in {adapter} does not load: {error}") from error
    whole = r".*\.(embed_tokens|embed_in|embeddings?|wte|word_embeddings|lm_head)(\.base_layer)?\.weight"
    sizes = [shape[0] for key, shape in shapes.items() if re.fullmatch(whole, key)]
    trained = _read_object(adapter / ADAPTER_CONFIG, str(adapter)).get("trainable_token_indices") or []
    ids = [id_ for each in trained.values() for id_ in each] if isinstance(trained, dict) else trained
    if (size := max(sizes or [base.vocab_size, *(id_ + 1 for id_ in ids)])) == base.vocab_size:
        return base.config
    text = base.text_config | {"vocab_size": size}
    return text if base.text_config is base.config else base.config | {"text_config": text}


def read_about(folder: Path) -> Json:
    return read_json(folder / ABOUT_FILE, STACKED_MODEL_VERSION) if (folder / ABOUT_FILE).is_file() else {}


def is_router(folder: Path) -> bool:
    return read_about(folder).get("examples") == "routes"


def base_of_adapter(folder: Path, workspace: Workspace) -> Base:
    if about := read_about(folder):
        return reopen_base(about.get("adapts") or about["base"], workspace)
    config = _read_object(folder / ADAPTER_CONFIG, str(folder))
    revision = f"@{config['revision']}" if config.get("revision") else ""
    return find_base(f"{config.get('base_model_name_or_path')}{revision}", workspace)


def reopen_base(record: Json, workspace: Workspace) -> Base:
    """Returns the base that a run pinned: its staged copy, or else its source, if that has not changed."""
    base = Base.of_record(record, workspace.data)
    try:
        verify(base.folder)
        return base
    except DamagedError as error:
        if base.is_changed_copy:
            raise InputError(
                f"{error}. Repeat the command that trained from {base.source}: it makes that copy again."
            ) from error
        if base.folder.exists():
            warn(f"{error}. Taking the base from {base.source} again.")
    if not base.source.startswith("hf:") and not Path(base.source).exists():
        raise InputError(f"The base {base.source} is gone, and so is its copy in {base.folder}. Restore either.")
    found = find_base(base.source, workspace, base.pretrained)
    if found.identity != base.identity:
        raise InputError(f"The base {base.source} has changed, and its copy in {base.folder} is gone. Restore either.")
    return dataclasses.replace(found, own_tokenizer=base.own_tokenizer)


def require_weights(base: Base) -> None:
    """Raises if a Hub model has no safetensors weights. It lists the repo's files, and downloads none."""
    if base.pretrained and base.source.startswith("hf:") and not _matching(base.folder, _WEIGHT_FILES):
        from huggingface_hub import HfApi

        repo, commit = parse_reference(base.source)
        info = hub_call(f"list the files of {repo}", lambda: HfApi().model_info(repo, revision=commit))
        names = [file.rfilename for file in info.siblings or []]
        if not any(fnmatch.filter(names, pattern) for pattern in _WEIGHT_FILES):
            raise _no_weights(repo)


def with_weights(base: Base) -> Base:
    if not (base.pretrained and base.source.startswith("hf:")):
        return base
    repo, commit = parse_reference(base.source)
    if base.folder.name != commit:  # it is staged. A manifest would be no proof: a published export has one too
        return base
    if is_router(base.folder):  # a router keeps its parts in further files and folders
        folder = download_snapshot(f"download the router {repo}", repo, commit, ignore_patterns="*.gguf")
    else:
        folder = _download(repo, commit, [*_LIGHT_FILES, *_WEIGHT_FILES, DRAFTER_WEIGHTS])
    if not _matching(folder, _WEIGHT_FILES):
        raise _no_weights(repo)
    return dataclasses.replace(base, folder=folder)


def model_files(path: Path, weights: bool = True) -> list[Path]:
    """Returns the files that loading the model needs. Code in a folder or a repo is never among them."""
    return (
        [path]
        if path.is_file()
        else _matching(path, _LIGHT_FILES + ([*_WEIGHT_FILES, DRAFTER_WEIGHTS] if weights else []))
    )


def tokenizer_files(folder: Path) -> list[Path]:
    """Returns the tokenizer's files and the generation config, which lists the end tokens."""
    return _matching(
        folder,
        ["*token*.json", "tokenizer.model", "vocab.*", "merges.txt", "chat_template.*", "generation_config.json"],
    )


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.name != MANIFEST})


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    return download_snapshot(
        f"download the model {repo}", repo, revision, allow_patterns=patterns, ignore_patterns="*/*"
    )


def _read_object(path: Path, name: str) -> Json:
    try:
        config = json.loads(path.read_bytes(), parse_float=_number, parse_constant=_number)
    except FileNotFoundError:
        raise InputError(f"{name} is not a model: it has no {path.name}. Give one that transformers saved.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a model's config: expected values by name, in an object.")
    return config


def _number(text: str) -> float | Json:
    """Parses a float. JSON has no infinity, so a non-finite value is kept as transformers 5 writes it."""
    return value if math.isfinite(value := float(text)) else {"__float__": json.dumps(value)}


def _no_weights(name: str) -> InputError:
    return InputError(
        f"{name} has no model.safetensors. Other formats can run code, so they are not read: convert it with "
        "save_pretrained."
    )


EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MULTIMODAL = ("mistral3", "gemma3")
"""These multimodal models process text exactly as the text model inside them does."""

_COMPARED_AT_ONCE = 1 << 20
_ITEM_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]


def stored_weights(base: Base) -> dict[str, Stored]:
    """Lists every tensor under its name in the weight files. A Hub model has none until it is fetched."""
    found: dict[str, Stored] = {}
    for path in sorted(base.folder.glob("model*.safetensors")):
        try:
            with safe_open(path, "np") as file:
                keys = file.keys()
                found |= {key: Stored(path, key, tuple(file.get_slice(key).get_shape())) for key in keys}
        except SafetensorError as error:
            raise InputError(
                f"The weights of {base.source} are cut short or damaged ({error}). Copy it again."
            ) from error
    return found


def text_weights(base: Base) -> dict[str, Stored]:
    """Lists the tensors under their names in a text-only model. A tied head is listed as the embedding."""
    found = stored_weights(base)
    if base.config["model_type"] in MULTIMODAL:
        found = {name: stored for key, stored in found.items() if (name := _name_in_text_model(key))}
    if says_tied(base) and HEAD in found and _are_equal(found.setdefault(EMBEDDING, found[HEAD]), found[HEAD]):
        del found[HEAD]
    return found


def says_tied(base: Base) -> bool:
    """Returns whether the config ties head and embedding. transformers overrules it if the stored ones differ."""
    by_default = base.config["model_type"] in (*MULTIMODAL, "gemma3_text")
    return bool(base.config.get("tie_word_embeddings", by_default) or base.text_config.get("tie_word_embeddings"))


def _name_in_text_model(key: str) -> str | None:
    """Returns a weight's name in the text model, or None if it is not part of that.

    The files may hold the text model alone, as those of a merged adapter and of the dry run's miniature do.
    """
    if key in (HEAD, f"language_model.{HEAD}"):
        return HEAD
    match = re.fullmatch(r"(?:model\.|language_model\.)+((?:embed_tokens|layers|norm)\..+)", key)
    return f"model.{match[1]}" if match else None


def _are_equal(first: Stored, second: Stored) -> bool:
    versions = tuple(each.file.stat().st_mtime_ns for each in (first, second))
    return first == second or (first.shape == second.shape and _have_equal_values(first, second, versions))


@functools.cache
def _have_equal_values(first: Stored, second: Stored, versions: tuple[int, ...]) -> bool:
    """Compares two stored tensors. `versions` only keys the cache.

    The result is cached, because planning asks many times and a head can have a gigabyte.
    """
    return all(np.array_equal(*pair) for pair in zip(_pieces(first), _pieces(second), strict=True))


def _pieces(stored: Stored) -> Iterator[NDArray[np.floating]]:
    """Yields a tensor's values in chunks, straight from the file, because safetensors reads bf16 only through torch."""
    with stored.file.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[stored.key]
        if entry["dtype"] not in _ITEM_TYPES:
            raise InputError(f"{stored.key} in {stored.file} is {entry['dtype']}. Give a model that is not quantised.")
        file.seek(entry["data_offsets"][0], 1)
        for left in range(math.prod(stored.shape), 0, -_COMPARED_AT_ONCE):
            values = np.fromfile(file, _ITEM_TYPES[entry["dtype"]], min(left, _COMPARED_AT_ONCE))
            yield (values.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else values
