"""This model family is for routers that have only a sentence encoder, and so generate no text."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from staticfire.config.errors import InputError
from staticfire.config.storage import write_json
from staticfire.config.workspace import Workspace
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.base import ABOUT_FILE, Base
from staticfire.models.family import ModelFamily, ModelFiles

if TYPE_CHECKING:
    from staticfire.engine.placement import Where


class EncoderFamily(ModelFamily):
    def answers(self, files: ModelFiles) -> bool:
        return False

    def seq_len(self, files: ModelFiles) -> NoReturn:
        _refuse(files.base)

    def parameters(self, base: Base) -> int:
        return base.config["parameters"]

    def load(self, files: ModelFiles, device: "Where", workspace: Workspace) -> NoReturn:
        _refuse(files.base)

    def write_standard(self, files: ModelFiles, destination: Path, workspace: Workspace) -> NoReturn:
        _refuse(files.base)

    def write_random_weights(self, base: Base, vocabulary: Vocabulary) -> NoReturn:
        _refuse(base)

    def write_native(self, files: ModelFiles, export: Path) -> None:
        for name in ("config.json", "model.safetensors"):
            shutil.copyfile(files.base.folder / name, export / name)
        write_json(export / ABOUT_FILE, files.about | {"exported_from": files.base.identity})


def _refuse(base: Base) -> NoReturn:
    raise InputError(f"{base.label} is a router with a sentence encoder, and has no language model. Use route.")
