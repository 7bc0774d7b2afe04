"""Finds and loads a saved model, and keeps a copy of it in the workspace. Importing this needs no torch."""

import dataclasses
import functools
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from staticfire.config.console import say
from staticfire.config.storage import MANIFEST, is_sealed, json_sha256, seal
from staticfire.config.workspace import Workspace
from staticfire.data.cache import cached_folder
from staticfire.models.base import (
    ABOUT_FILE,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DRAFTER_WEIGHTS,
    MERGED_ADAPTER,
    ROUTER_MODEL,
    Base,
    base_of_adapter,
    find_base,
    is_router,
    model_files,
    read_about,
    with_weights,
)
from staticfire.models.causal.family import CausalFamily
from staticfire.models.causal.workload import Dimensions
from staticfire.models.encoder_family import EncoderFamily
from staticfire.models.family import ModelFamily, ModelFiles
from staticfire.models.hybrid.family import HybridFamily
from staticfire.models.hybrid.llama_family import shape_of

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.models.language_model import LanguageModel

_MOST_TRIED_PARAMETERS = 2.5e9


def family_of(base: Base) -> ModelFamily:
    if base.config.get("model_type") == ROUTER_MODEL:
        return EncoderFamily()
    return HybridFamily() if base.hybrid else CausalFamily()


def cached_values(base: Base) -> int:
    """Returns how many numbers the KV cache holds for each token."""
    if base.config.get("model_type") == ROUTER_MODEL:
        return 1
    if base.hybrid:
        shape = shape_of(base)
        return 2 * shape.n_layers * shape.kv_heads * shape.head_width
    size = Dimensions.of(base)
    return 2 * size.layers * size.matrices.get("k_proj", (0, size.width))[1]


def runs_on_this_cpu(base: Base) -> bool:
    """Returns whether a dry run may load the real model, to show what it answers."""
    return family_of(base).parameters(base) <= min(_MOST_TRIED_PARAMETERS, psutil.virtual_memory().available / 5)


@dataclass(frozen=True)
class SavedModel(ModelFiles):
    @classmethod
    def find(cls, value: str, workspace: Workspace) -> "SavedModel":
        """Finds a run, a folder or a Hub name, and fetches its weights and those of an adapter's base."""
        base = find_base(value, workspace)
        about = read_about(base.folder)
        if base.source.startswith("hf:"):
            return cls(stage_base(base, workspace), about)
        if (base.folder / ADAPTER_CONFIG).exists():
            stage_base(base_of_adapter(base.folder, workspace), workspace)
        return cls(base, about)

    @property
    def family(self) -> ModelFamily:
        return family_of(self.base)

    @property
    def answers(self) -> bool:
        return self.family.answers(self)

    @property
    def seq_len(self) -> int:
        return self.family.seq_len(self)

    def load(self, device: "Where", workspace: Workspace) -> "LanguageModel":
        model = self.family.load(self, device, workspace)
        if not (path := self.base.folder / DRAFTER_WEIGHTS).is_file():
            return model
        from staticfire.models.drafter.decoding import CachedDrafter

        return model.with_drafter(functools.partial(CachedDrafter, path))


def stage_base(base: Base, workspace: Workspace, found_in: Workspace | None = None) -> Base:
    """Copies the base into the workspace, so that no GPU downloads it and no later change to it reaches the run."""
    if base.folder.parent == workspace.data and is_sealed(base.folder):
        return base

    def build(destination: Path, _: Path) -> None:
        say(f"Fetching {base.source}.")
        copy_base(base, found_in or workspace, destination)
        seal(destination)

    key = json_sha256([base.identity, base.pretrained])[:12]
    folder, _ = cached_folder(workspace, f"base-{base.label}", key, build)
    return dataclasses.replace(base, folder=folder)


def copy_base(base: Base, workspace: Workspace, destination: Path) -> None:
    """Copies the base as a model that loads by itself, so an adapter is merged into its own base."""
    folder = with_weights(base).folder
    if base.pretrained and (folder / ADAPTER_CONFIG).is_file():
        from staticfire.models.causal.loading import write_merged

        write_merged(folder, workspace, destination)
        (destination / MERGED_ADAPTER).mkdir()
        for name in filter(lambda name: (folder / name).exists(), (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ABOUT_FILE)):
            shutil.copyfile(folder / name, destination / MERGED_ADAPTER / name)
    elif base.source.startswith("hf:") and is_router(folder):
        shutil.copytree(folder, destination, ignore=shutil.ignore_patterns(MANIFEST, "*.gguf"), dirs_exist_ok=True)
    else:
        for file in model_files(folder, base.pretrained):
            shutil.copyfile(file, destination / ("config.json" if file == folder else file.name))
