"""The hybrid model as a model family."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from staticfire.config.storage import Json, write_json
from staticfire.config.workspace import Workspace
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.base import Base
from staticfire.models.family import ModelFamily, ModelFiles
from staticfire.models.hybrid.llama_family import config_of, shape_of, their_name

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.models.language_model import LanguageModel


class HybridFamily(ModelFamily):
    def answers(self, files: ModelFiles) -> bool:
        return files.base.config.get("answers", False)

    def seq_len(self, files: ModelFiles) -> int:
        return shape_of(files.base).seq_len

    def parameters(self, base: Base) -> int:
        return shape_of(base).parameters

    def load(self, files: ModelFiles, device: "Where", workspace: Workspace) -> "LanguageModel":
        from staticfire.models.hybrid.model import HybridModel

        return HybridModel.load(files.base.folder, device)

    def write_standard(self, files: ModelFiles, destination: Path, workspace: Workspace) -> Json:
        """Writes the causal mode as a standard transformers model."""
        from safetensors.torch import load_file, save_file

        from staticfire.models.causal.loading import write_tokenizer

        shape = shape_of(files.base)
        vocabulary = files.vocabulary
        stored = load_file(files.base.folder / "model.safetensors")
        special = vocabulary.special
        weights = {theirs: tensor.clone() for name, tensor in stored.items() if (theirs := their_name(name))}
        if special.mask < shape.vocab_size:
            # Training left the mask out of the softmax, so its logit may be anything. A causal model never
            # reads that token, and the pad token's row is one that training has pushed down.
            head = weights["model.embed_tokens.weight" if shape.tied else "lm_head.weight"]
            head[special.mask] = head[special.pad]
        save_file(weights, destination / "model.safetensors", {"format": "pt"})
        ids = {"bos_token_id": special.bos, "eos_token_id": special.eos}
        write_json(destination / "config.json", config_of(shape) | ids)
        write_tokenizer(vocabulary, destination, begin=not self.answers(files))
        return {"suppress_tokens": vocabulary.unspeakable()}

    def write_random_weights(self, base: Base, vocabulary: Vocabulary) -> None:
        from safetensors.torch import save_file

        from staticfire.models.hybrid.transformer import HybridTransformer

        save_file(HybridTransformer.initialized(shape_of(base), 0).state_dict(), base.folder / "model.safetensors")

    def write_native(self, files: ModelFiles, export: Path) -> None:
        from staticfire.models.hybrid.model import HybridModel

        HybridModel.load(shutil.copytree(files.base.folder, export / "hybrid"))
