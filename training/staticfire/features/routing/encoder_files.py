"""The sentence encoder that `--encoder` names: its files, its size, and running it under onnxruntime. No torch here."""

import functools
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.config.hub import download_snapshot
from staticfire.config.storage import Json, json_sha256, read_json
from staticfire.data.flags import SMALLEST_VOCAB_SIZE
from staticfire.data.readers.folders import existing_path
from staticfire.data.readers.sources import content_sha256
from staticfire.data.tokenizer import TOKENIZER_FILE, load_tokenizer
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.workload import Workload
from staticfire.features.routing.folder import ROUTER_VERSION
from staticfire.features.routing.linear import Vectors
from staticfire.models.base import hub_reference

DEFAULT_ENCODER = "sentence-transformers/all-mpnet-base-v2"
ENCODER_FOLDER = "encoder"
"""The folder that holds the original encoder in prepared data, and the fine-tuned one in a model."""
_LIGHT_FILES = ["*config*.json", "modules.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]
_WEIGHT_FILES = ["model*.safetensors*", "[0-9]_*/model.safetensors"]
_SIZE_NAMES = (
    ("hidden_size", "dim", "d_model", "n_embd"),
    ("num_hidden_layers", "n_layers", "num_layers", "n_layer"),
    ("vocab_size",),
)


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists() or not hub_reference(name)


def files_in_encoder(folder: Path) -> list[Path]:
    """Returns the files that loading an encoder needs. Code and pickles are never among them."""
    patterns = [*_LIGHT_FILES, *_WEIGHT_FILES, "[0-9]_*/*.json"]
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


@dataclass(frozen=True)
class EncoderFiles:
    name: str

    @functools.cached_property
    def folder(self) -> Path:
        """The encoder's folder. If it comes from the Hub, it may lack the weights."""
        folder = self._fetched(_LIGHT_FILES)
        for needed in ("config.json", TOKENIZER_FILE):
            if not (folder / needed).is_file():
                raise InputError(
                    f"--encoder {self.name} has no {needed}. Give a folder that SentenceTransformer.save wrote, or "
                    f"a model on the Hub such as {DEFAULT_ENCODER}."
                )
        modules = self._read(folder / "modules.json") if (folder / "modules.json").is_file() else []
        if foreign := [each["type"] for each in modules if not each["type"].startswith("sentence_transformers.")]:
            raise InputError(f"--encoder {self.name} needs code of its own, {foreign[0]}, which is never run.")
        return folder

    @functools.cached_property
    def files(self) -> dict[str, Path]:
        """The encoder's files, including the weights, by their names within its folder."""
        folder = self.folder if is_local(self.name) else self._fetched([*_LIGHT_FILES, *_WEIGHT_FILES])
        if not any(folder.glob("model*.safetensors")):
            raise InputError(f"--encoder {self.name} has no model.safetensors. Other formats can run code.")
        return {path.relative_to(folder).as_posix(): path for path in files_in_encoder(folder)}

    @functools.cached_property
    def identity(self) -> str:
        """A hash of the files' content, so that a commit which changes only the model card starts no new run."""
        return json_sha256({name: content_sha256(path) for name, path in self.files.items()})

    def vocabulary(self) -> Vocabulary:
        """Returns the encoder's vocabulary, by which prepared data counts a query's tokens."""
        return Vocabulary.of(load_tokenizer(self.folder / TOKENIZER_FILE), SMALLEST_VOCAB_SIZE)

    def copy_to(self, destination: Path) -> None:
        for name, path in self.files.items():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination / name)

    def workload(self) -> Workload:
        """Estimates the frozen encoder's workload, by the formula for a standard transformer."""
        config = self._read(self.folder / "config.json")
        sizes = [next((config[name] for name in names if name in config), None) for names in _SIZE_NAMES]
        if None in sizes:
            raise InputError(f"The config of --encoder {self.name} has no {_SIZE_NAMES[sizes.index(None)][0]}.")
        width, layers, vocab_size = map(int, map(str, sizes))
        inner = config.get("intermediate_size") or 4 * width
        hidden = layers * width * (4 * width + 2 * inner)
        return Workload(
            parameters=hidden + vocab_size * width,
            frozen_parameters=hidden + vocab_size * width,
            hidden_parameters=hidden,
            largest_matrix=width * inner,
            vocab_size=1,  # it has no head over its vocabulary
            width=width,
            layers=layers,
            flops_per_token=4 * hidden,  # a frozen matrix has no gradient of its own
            saved_bytes_per_token={size: layers * (size * (8 * width + 2 * inner) + 8 * width) for size in (2, 4)},
            optimizer="adamw",
            low_memory=False,
            batch=1,
            seq_len=1,
        )

    def _fetched(self, patterns: list[str]) -> Path:
        if is_local(self.name):
            return existing_path(self.name)
        repo, revision = hub_reference(self.name) or ("", None)
        return download_snapshot(f"download the encoder {repo}", repo, revision, allow_patterns=patterns)

    def _read(self, path: Path) -> Any:
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from error


@dataclass(frozen=True)
class TextReader:
    """Turns texts into an encoder's tokens, in the same way for torch and for ONNX."""

    tokenizer: Tokenizer
    prompt: str
    most_tokens: int
    lower_case: bool

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        self.tokenizer.enable_truncation(self.most_tokens)
        prompted = [self.prompt + text for text in texts]
        encoded = self.tokenizer.encode_batch([text.lower() for text in prompted] if self.lower_case else prompted)
        if long := sum(bool(each.overflowing) for each in encoded):
            warn(f"{long:,} queries have over {self.most_tokens:,} tokens. The encoder reads only so many of each.")
        return [each.ids or [0] for each in encoded]

    def settings(self) -> Json:
        return {"prompt": self.prompt, "most_tokens": self.most_tokens, "lower_case": self.lower_case}


def of_like_length(rows: Sequence[Sequence[int]], most_tokens: int, slack: float) -> list[list[int]]:
    """Groups the rows' indices by length.

    A padded group has `most_tokens` at most, and no row is padded to over `slack` times its length.
    """
    groups: list[list[int]] = []
    for at in sorted(range(len(rows)), key=lambda at: len(rows[at])):
        length = len(rows[at])
        if not groups or length > slack * len(rows[groups[-1][0]]) or length * (len(groups[-1]) + 1) > most_tokens:
            groups.append([])
        groups[-1].append(at)
    return groups


ONNX_FILE = "onnx/encoder.onnx"
SETTINGS_FILE = "encoder.json"
INPUTS = ("input_ids", "attention_mask")
_TOKENS_AT_ONCE = 1024
_MOST_THREADS = 8
_REMOTE_PROVIDER = "AzureExecutionProvider"


def _options(provider: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if hasattr(os, "sched_getaffinity"):  # its own count includes cores that this process may not use
        options.intra_op_num_threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    options.enable_mem_pattern = provider != "DmlExecutionProvider"  # which DirectML does not support
    return options


class OnnxEncoder:
    def __init__(self, folder: Path, on_cpu: bool = True) -> None:
        """Loads the encoder. Unless `on_cpu`, it takes onnxruntime's first provider, which is the fastest."""
        import onnxruntime

        settings = read_json(folder / SETTINGS_FILE, ROUTER_VERSION)
        self._read = TextReader(load_tokenizer(folder / ENCODER_FOLDER / TOKENIZER_FILE), **settings["text"])
        self._pad = settings["pad_id"]
        available = [each for each in onnxruntime.get_available_providers() if each != _REMOTE_PROVIDER]
        providers = ["CPUExecutionProvider"] if on_cpu else available
        self._session = onnxruntime.InferenceSession(folder / ONNX_FILE, _options(providers[0]), providers)

    def encode(self, texts: Sequence[str], check: Callable[[], None] = lambda: None) -> Vectors:
        rows = self._read(texts)
        order = []
        parts = []
        for group in of_like_length(rows, _TOKENS_AT_ONCE, 1.2):
            check()
            lengths_B = np.array([len(rows[at]) for at in group])
            mask_BT = np.arange(lengths_B.max()) < lengths_B[:, None]
            ids_BT = np.full(mask_BT.shape, self._pad, np.int64)
            ids_BT[mask_BT] = np.concatenate([rows[at] for at in group])
            parts.append(self._session.run(None, dict(zip(INPUTS, (ids_BT, mask_BT.astype(np.int64)), strict=True)))[0])
            order += group
        return np.concatenate(parts)[np.argsort(order)]
