"""Every model family has this interface, so no caller asks which it has. Importing a family needs no torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.base import Base

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.models.language_model import LanguageModel


@dataclass(frozen=True)
class ModelFiles:
    """Holds a model's folder and the contents of its config files."""

    base: Base
    about: Json
    """The model's staticfire.json. It is empty for a hybrid model, and for one that Staticfire did not train."""

    @property
    def routes(self) -> bool:
        return self.about.get("examples") == "routes"

    @property
    def vocabulary(self) -> Vocabulary:
        return self.base.vocabulary.without_template() if self.routes else self.base.vocabulary


class ModelFamily(ABC):
    @abstractmethod
    def answers(self, files: ModelFiles) -> bool:
        """Returns whether the model was trained on prompts and responses."""

    @abstractmethod
    def seq_len(self, files: ModelFiles) -> int:
        """Returns the sequence length that the model was trained on."""

    @abstractmethod
    def parameters(self, base: Base) -> int:
        """Estimates the number of parameters from the config, erring high."""

    @abstractmethod
    def load(self, files: ModelFiles, device: "Where", workspace: Workspace) -> "LanguageModel": ...

    @abstractmethod
    def write_standard(self, files: ModelFiles, destination: Path, workspace: Workspace) -> Json:
        """Writes the model as plain transformers loads it, and returns what to add to its generation config."""

    @abstractmethod
    def write_random_weights(self, base: Base, vocabulary: Vocabulary) -> None:
        """Writes random weights into a base's folder, which has only a config and a tokenizer."""

    def write_native(self, files: ModelFiles, export: Path) -> None:  # noqa: B027 - most have nothing to add
        """Adds to an export whatever the standard model leaves out."""
