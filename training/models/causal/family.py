"""Any causal language model of transformers, as a model family."""

from pathlib import Path
from typing import TYPE_CHECKING

from training.data.vocabulary import Vocabulary
from training.models.base import Base
from training.models.causal.workload import Dimensions, trained_on_answers, trained_seq_len
from training.models.family import ModelFamily, ModelFiles
from training.storage import Json
from training.workspace import Workspace

if TYPE_CHECKING:
    from training.engine.placement import Where
    from training.models.language_model import LanguageModel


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
        from training.models.causal.model import CausalModel

        return CausalModel.of(files, device, workspace)

    def write_standard(self, files: ModelFiles, destination: Path, workspace: Workspace) -> Json:
        from training.models.causal.loading import copy_tokenizer, load_model

        load_model(files.base.folder, workspace).save_pretrained(destination)
        copy_tokenizer(files.base.folder, destination)
        return {}

    def write_random_weights(self, base: Base, vocabulary: Vocabulary) -> None:
        from training.models.causal.loading import new_model

        if base.pretrained:
            new_model(base, vocabulary, 0).save_pretrained(base.folder)
