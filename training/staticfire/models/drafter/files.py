"""Saves a drafter as one more file beside those of its base model. Importing this needs no torch."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from staticfire.config.storage import write_json
from staticfire.models.base import ABOUT_FILE, DRAFTER_WEIGHTS, MODEL_VERSION, model_files
from staticfire.models.saved import SavedModel

if TYPE_CHECKING:
    from staticfire.models.drafter.network import DrafterShape

DRAFTS = "drafts"
"""The staticfire.json of a model with a drafter has this value under `examples`."""


def write_model(base: SavedModel, shape: "DrafterShape", folder: Path) -> None:
    """Completes a folder whose model.safetensors is a checkpoint's drafter. The base's files are copied as they are."""
    from safetensors.torch import load

    from staticfire.models.drafter.network import Drafter

    Drafter.save(shape, load((trained := folder / "model.safetensors").read_bytes()), folder / DRAFTER_WEIGHTS)
    trained.unlink()
    for file in model_files(base.base.folder):
        if file.name != DRAFTER_WEIGHTS:
            shutil.copyfile(file, folder / file.name)
    kept = {name: value for name, value in base.about.items() if name in ("seq_len", "begin_tokens")}
    about = {"format_version": MODEL_VERSION, "examples": DRAFTS, "answers": base.answers}
    write_json(folder / ABOUT_FILE, about | kept)
