"""GGUF files for llama.cpp, from a standard model's folder."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np

from staticfire.config.console import warn
from staticfire.config.errors import InputError, RunError
from staticfire.exporting.gguf_model import GgufModel
from staticfire.exporting.gguf_tokenizer import add_tokenizer, tokenizer_kind
from staticfire.models.base import Base

TYPES = ("F16", "Q8_0", "Q4_K_M")
_MOST_ERROR = {"F16": 0.002, "Q8_0": 0.03, "Q4_K_M": 0.25}  # of a tensor, relative to its size


def require_convertible(base: Base, types: list[str]) -> None:
    model = GgufModel.of(base)
    if model.context_length < model.config.max_position_embeddings:
        warn(
            "llama.cpp cannot slide this model's attention window, so the GGUF file's context is that window: "
            f"{model.context_length:,} tokens."
        )
    tokenizer_kind(base.vocabulary)
    if "Q4_K_M" in types:
        llama_cpp("llama-quantize")


def llama_cpp(program: str, needed_by: str = "Q4_K_M") -> str:
    if not (path := shutil.which(program, path=os.environ.get("LLAMA_CPP_BIN")) or shutil.which(program)):
        raise InputError(
            f"{needed_by} needs llama.cpp's {program}, which is not on PATH. Install it with `conda install -c "
            "conda-forge llama.cpp` or `brew install llama.cpp`, or name its folder in LLAMA_CPP_BIN."
            + " F16 and Q8_0 need nothing, and Modal's image has it."
            * (needed_by in TYPES)
        )
    return path


def write_gguf(base: Base, kind: str, path: Path, name: str) -> None:
    """Write it, and read it back."""
    model = GgufModel.of(base)
    if kind == "Q4_K_M":
        _write(model, "F16", wide := path.with_suffix(".f16"), name)
        command = [llama_cpp("llama-quantize"), str(wide), str(path), kind]
        ran = subprocess.run(command, capture_output=True, text=True, errors="replace")
        wide.unlink()
        if ran.returncode:
            raise RunError(f"llama-quantize ended with status {ran.returncode}: {ran.stderr.strip()[-500:]}")
    else:
        _write(model, kind, path, name)
    _verify(model, kind, path)


def _write(model: GgufModel, kind: str, path: Path, name: str) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, model.architecture, use_temp_file=True)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    model.add_settings(writer)
    add_tokenizer(writer, model.base.vocabulary)
    for key, values in model.tensors():
        # Q8_0 packs 32 values of a row at a time.
        stored = "F32" if values.ndim == 1 else "F16" if values.shape[1] % 32 else kind
        quantized = gguf.GGMLQuantizationType[stored]
        writer.add_tensor(key, gguf.quantize(values, quantized), raw_dtype=quantized)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _verify(model: GgufModel, kind: str, path: Path) -> None:
    import gguf

    written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, values in model.tensors():
        read = gguf.dequantize(written[name].data, written[name].tensor_type).reshape(values.shape)
        if not np.linalg.norm(read - values) <= _MOST_ERROR[kind] * np.linalg.norm(values) + 1e-4:
            raise RunError(f"{name} does not survive {kind}: {path.name} holds other values. Nothing was written.")
