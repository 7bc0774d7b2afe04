"""The routers that a model may hold, the flags that combine their scores, and the files of a router's model folder."""

import json
import re
import shutil
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from staticfire.config.flags import Flags, Text
from staticfire.config.storage import MANIFEST, MANIFEST_VERSION, is_sealed, read_json, verify
from staticfire.config.workspace import Workspace
from staticfire.models.base import ROUTER_MODEL, base_folder
from staticfire.models.saved import SavedModel

Method = Literal["combined", "encoder", "model", "probe", "tfidf", "bm25"]
TFIDF_WEIGHT = 1.25
WEIGHTS_WITH_PROBE = {"model": 0.5, "probe": 2.0}
"""This and TFIDF_WEIGHT are the weights for a router whose own were not fitted."""

TfidfWeight = Annotated[float, Field(ge=0, le=100)]
WantedPrecision = Annotated[float, Field(gt=0, lt=1)]


class CombiningFlags(Flags):
    """Routers."""

    tfidf_weight: TfidfWeight | None = None
    """The weight of TF-IDF's log-probabilities in the combined router. Without it: the one that training fitted."""


class RouterEvaluationFlags(CombiningFlags):
    """Routers."""

    off_topic: Text | None = None
    """A file of queries that the router should refuse. Without it: 50 model-written ones on general subjects."""
    encoder: Text | None = None
    """For a router without an encoder, the frozen one to compare it with, or none. Without it: all-mpnet-base-v2."""


ROUTER_VERSION = 1
"""The format version of held_out.json, and of each file that came with the sentence encoder."""


FROZEN_FILE = "frozen.safetensors"
"""The baseline: logistic regression on the frozen encoder."""
NOTES_FILE = "notes.json"
EMBEDDINGS_FILE = "embeddings.safetensors"
WITHOUT_HELD_OUT = "without_held_out"
"""The folder of the classifiers before they learnt the held-out rows. Only these can be measured on those rows."""
UPDATE_FOLDER = re.compile(r"update-(\d+)")
_CLASSIFIERS = ("router.json", "lexical.safetensors", "ridge.safetensors", FROZEN_FILE, NOTES_FILE, EMBEDDINGS_FILE)
"""The files that depend on which slugs there are. An update of notes replaces them."""
ENCODER_FILES = ("encoder", "onnx", "encoder.json", "encoder_changes.safetensors")
ROUTER_FILES = (*_CLASSIFIERS, "probe.safetensors", "combination.json", *ENCODER_FILES)


def is_encoder_alone(folder: Path) -> bool:
    """Returns whether the folder holds a router without a language model."""
    if not all((folder / name).is_file() for name in ("encoder.json", "config.json")):
        return False
    return json.loads((folder / "config.json").read_bytes()).get("model_type") == ROUTER_MODEL


def classifiers_of(folder: Path) -> Path:
    """Returns the model's folder, or that of its last update. An update that the manifest lacks was cut short."""
    names = read_json(folder / MANIFEST, MANIFEST_VERSION)["files"] if is_sealed(folder) else ()
    updates = {name.partition("/")[0] for name in names if UPDATE_FOLDER.match(name)}
    return folder / min(updates, default="")


def copy_router_files(source: Path, destination: Path, names: tuple[str, ...] = ROUTER_FILES) -> None:
    """Copies those of the named files that the router has, taking the classifiers from its last update."""
    for name in names:
        path = (classifiers_of(source) if name in _CLASSIFIERS else source) / name
        if path.exists():
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, destination / name)


def find_router(name: str, workspace: Workspace) -> Path | None:
    """Returns a router's folder, or None for another model. It skips hashing the encoder, which takes a second."""
    folder = base_folder(name, workspace)
    if folder and is_sealed(folder) and is_encoder_alone(folder):
        verify(folder, hashes=lambda name: not name.startswith((*ENCODER_FILES, "model.")))
        return folder
    return found.base.folder if (found := SavedModel.find(name, workspace)).routes else None
