"""A router's sentence encoder under onnxruntime, without torch."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from staticfire.config.storage import read_json
from staticfire.data.tokenizer import TOKENIZER_FILE, load_tokenizer
from staticfire.features.routing.encoder_files import ENCODER_FOLDER, TextReader, of_like_length
from staticfire.features.routing.flags import ROUTER_VERSION
from staticfire.features.routing.linear import Vectors

ONNX_FILE, SETTINGS_FILE = "onnx/encoder.onnx", "encoder.json"
INPUTS = ("input_ids", "attention_mask")
_TOKENS_AT_ONCE, _MOST_THREADS = 1024, 8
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
        """Unless `on_cpu`, it takes the first provider that onnxruntime lists, which is its fastest."""
        import onnxruntime

        settings = read_json(folder / SETTINGS_FILE, ROUTER_VERSION)
        self._read = TextReader(load_tokenizer(folder / ENCODER_FOLDER / TOKENIZER_FILE), **settings["text"])
        self._pad = settings["pad_id"]
        available = [each for each in onnxruntime.get_available_providers() if each != _REMOTE_PROVIDER]
        providers = ["CPUExecutionProvider"] if on_cpu else available
        self._session = onnxruntime.InferenceSession(folder / ONNX_FILE, _options(providers[0]), providers)

    def encode(self, texts: Sequence[str], check: Callable[[], None] = lambda: None) -> Vectors:
        rows, order, parts = self._read(texts), [], []
        for group in of_like_length(rows, _TOKENS_AT_ONCE, 1.2):
            check()
            lengths_B = np.array([len(rows[at]) for at in group])
            mask_BT = np.arange(lengths_B.max()) < lengths_B[:, None]
            ids_BT = np.full(mask_BT.shape, self._pad, np.int64)
            ids_BT[mask_BT] = np.concatenate([rows[at] for at in group])
            parts.append(self._session.run(None, dict(zip(INPUTS, (ids_BT, mask_BT.astype(np.int64)), strict=True)))[0])
            order += group
        return np.concatenate(parts)[np.argsort(order)]
