"""A sentence-transformers model in torch: embedding texts, its LoRA, and writing it into a router's folder.

Shapes: B rows, T positions, D width.
"""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from torch import Tensor, nn

from staticfire.config.console import hushed
from staticfire.config.errors import InputError, RunError
from staticfire.config.storage import write_json
from staticfire.data.tokenizer import as_plain_text
from staticfire.features.routing.encoder_files import (
    ENCODER_FOLDER,
    INPUTS,
    ONNX_FILE,
    SETTINGS_FILE,
    OnnxEncoder,
    TextReader,
    of_like_length,
)
from staticfire.features.routing.folder import ROUTER_VERSION
from staticfire.features.routing.linear import Vectors
from staticfire.models.lora import Lora, add_lora

_CHANGES_FILE = "encoder_changes.safetensors"
"""What fine-tuning added to each matrix, as two factors. Taking it away gives the frozen encoder."""
_TUNED_SHARE = 2 / 3
"""The share of the blocks that are tuned, from the last. The first add little, and would lengthen the backward pass."""
_MOST_TOKENS = 512
_TOKENS_AT_ONCE = {"cpu": 1024}
_CHECKS = ["Why?", "Static fire no. 42: the café's 1,024 engines ran for longer than anyone had planned.", "It ran."]


class SentenceEncoder(nn.Module):
    def __init__(self, folder: Path) -> None:
        """Loads the encoder on the CPU, in fp32."""
        super().__init__()
        transformers.logging.disable_progress_bar()
        # Queries are too short to gain from a fused attention, and the plain one is what ONNX gets.
        options = {"dtype": torch.float32, "use_safetensors": True, "attn_implementation": "eager"}
        try:
            self.model: Any = SentenceTransformer(
                str(folder), device="cpu", local_files_only=True, model_kwargs=options
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"sentence-transformers cannot load the encoder: {error}") from error
        model = self.model
        prompts = self.model.prompts
        self.pad_id = model.tokenizer.pad_token_id or 0
        self.read = TextReader(
            as_plain_text(Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())),
            prompts.get("query") or prompts.get(model.default_prompt_name) or "",
            min(model.max_seq_length or _MOST_TOKENS, _MOST_TOKENS),
            bool(getattr(model[0], "do_lower_case", False)),
        )
        self.requires_grad_(False).eval()

    @classmethod
    def frozen_of(cls, router: Path) -> "SentenceEncoder":
        """Returns a router's encoder as it was before fine-tuning."""
        encoder = cls(router / ENCODER_FOLDER)
        encoder._add(load_file(router / _CHANGES_FILE), -1)
        return encoder

    def train(self, mode: bool = True) -> Self:
        """Turns on dropout in the adapter only. The encoder's own takes time, and query dropout does its work."""
        for name, module in self.named_modules():
            module.training = mode and "lora_dropout" in name
        return self

    def blocks(self) -> list[nn.Module]:
        lists = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters())))

    def add_lora(self, lora: Lora, seed: int) -> None:
        blocks = self.blocks()
        tuned = set(nn.ModuleList(blocks[int(len(blocks) * (1 - _TUNED_SHARE)) :]).modules())
        names = [name for name, each in self.named_modules() if each in tuned and isinstance(each, nn.Linear)]
        # By names that are whole within the transformer, or else peft would adapt the other blocks' layers too.
        targets = tuple(name.split(".", 3)[3] for name in names)
        add_lora(self.model, blocks, Lora(lora.rank, lora.alpha, lora.dropout, targets), seed)

    def forward(self, ids_BT: Tensor, mask_BT: Tensor) -> Tensor:
        embeddings_BD = self.model(dict(zip(INPUTS, (ids_BT, mask_BT), strict=True)))["sentence_embedding"]
        return nn.functional.normalize(embeddings_BD.float(), dim=1)

    def padded(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        ids_BT = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, self.pad_id)
        return ids_BT, (torch.arange(ids_BT.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]).long()

    @torch.no_grad()
    def encode(self, texts: Sequence[str], check: Callable[[], None] = lambda: None) -> Vectors:
        device = next(self.parameters()).device
        rows = self.read(texts)
        order = []
        parts = []
        for group in of_like_length(rows, _TOKENS_AT_ONCE.get(device.type, 16_384), 1.2):
            check()
            parts.append(self(*(each.to(device) for each in self.padded([rows[at] for at in group]))).cpu().numpy())
            order += group
        return np.concatenate(parts)[np.argsort(order)]

    def write_tuned(self, trained: dict[str, Tensor], lora: Lora, router: Path) -> None:
        """Merges a checkpoint's adapter into this frozen encoder, and writes it for sentence-transformers and ONNX."""
        changes = {
            name.replace(".default.weight", ""): values.float() * (lora.alpha / lora.rank if ".lora_B." in name else 1)
            for name, values in trained.items()
        }
        self._add(changes, 1)
        save_file(changes, router / _CHANGES_FILE)
        self.model.save(str(router / ENCODER_FOLDER), create_model_card=False)
        settings = {"format_version": ROUTER_VERSION, "text": self.read.settings(), "pad_id": self.pad_id}
        write_json(router / SETTINGS_FILE, settings)
        with hushed(warnings=True):  # its checks may be longer than this encoder reads
            self._write_onnx(router)

    @torch.no_grad()
    def _add(self, changes: dict[str, Tensor], sign: int) -> None:
        for layer in (name.removesuffix(".lora_A") for name in changes if name.endswith(".lora_A")):
            up = changes[f"{layer}.lora_B"]
            down = changes[f"{layer}.lora_A"]
            self.get_parameter(f"{layer}.weight").addmm_(up, down, alpha=sign)

    def _write_onnx(self, router: Path) -> None:
        """Exports to ONNX by tracing, in a third of torch.export's time, and so checks the result on other shapes."""
        (router / ONNX_FILE).parent.mkdir()
        expected_BD = self.encode(_CHECKS)
        axes = {name: {0: "rows", 1: "tokens"} for name in INPUTS}
        with tempfile.TemporaryDirectory(prefix="staticfire-") as scratch, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                self,
                self.padded(self.read(["a b c d e f", "a"])),
                traced := Path(scratch, "traced.onnx"),
                input_names=list(INPUTS),
                output_names=["embedding"],
                dynamic_axes=axes | {"embedding": {0: "rows"}},
                opset_version=17,
                dynamo=False,
            )
            # onnxruntime maps weights that are in a file of their own, which takes a third of the time to load.
            onnx.save(onnx.load(traced), router / ONNX_FILE, save_as_external_data=True, location="encoder.data")
        if not (difference := np.abs(OnnxEncoder(router).encode(_CHECKS) - expected_BD).max()) < 1e-3:
            raise RunError(f"Under ONNX, this encoder's embeddings are off by {difference:.3g}. Choose another.")
