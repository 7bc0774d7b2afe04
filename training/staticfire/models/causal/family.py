"""This model family covers any causal language model of transformers."""

from pathlib import Path
from typing import TYPE_CHECKING

from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.base import Base
from staticfire.models.causal.workload import Dimensions, trained_on_answers, trained_seq_len
from staticfire.models.family import ModelFamily, ModelFiles

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.models.language_model import LanguageModel


class CausalFamily(ModelFamily):
    def answers(self, files: ModelFiles) -> bool:
        return trained_on_answers(files)

    def seq_len(self, files: ModelFiles) -> int:
        return trained_seq_len(files)

    def parameters(self, base: Base) -> int:
        size = Dimensions.of(base)
        blocks = size.layers * sum(rows * columns for rows, columns in size.matrices.values())
        return blocks + size.others + 2 * base.vocab_size * size.width

    def load(self, files: ModelFiles, device: "Where", workspace: Workspace) -> "LanguageModel":
        from staticfire.models.causal.model import CausalModel

        return CausalModel.of(files, device, workspace)

    def write_standard(self, files: ModelFiles, destination: Path, workspace: Workspace) -> Json:
        from staticfire.models.causal.loading import copy_tokenizer, load_model

        load_model(files.base.folder, workspace).save_pretrained(destination)
        copy_tokenizer(files.base.folder, destination)
        return {}

    def write_random_weights(self, base: Base, vocabulary: Vocabulary) -> None:
        from staticfire.models.causal.loading import new_model

        if base.pretrained:
            new_model(base, vocabulary, 0).save_pretrained(base.folder)
