"""Holds several LoRA adapters beside one copy of their base, so that one forward pass serves them all.

Each adapted layer multiplies by the A matrices of all adapters side by side, zeroes the columns that belong to other
adapters than the token's, and multiplies by the B matrices. That is two small products, however the batch is mixed.

Shapes: N tokens in a pass, S of them that are scored, R the ranks of all adapters together, K trained token rows,
I and O the widths of a layer's input and output, D width.
"""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.engine.placement import Where
from staticfire.models.base import ADAPTER_CONFIG, ADAPTER_WEIGHTS, base_of_adapter, with_weights
from staticfire.models.causal.loading import load_model
from staticfire.models.causal.model import CausalModel, CausalNetwork
from staticfire.models.causal.scorer import Scorer
from staticfire.models.causal.workload import used_in_4bit
from staticfire.models.decoding.kv_cache import Pass
from staticfire.models.decoding.network import Network
from staticfire.models.decoding.steering import Guide
from staticfire.models.family import ModelFiles

_WEIGHT = re.compile(r"base_model\.model\.(.+)\.(lora_[AB]\.weight|token_adapter\.trainable_tokens_delta)")


class Adapter(NamedTuple):
    factors: dict[str, tuple[Tensor, Tensor]]
    """Each adapted layer's A, and its B with the scale."""
    rows: dict[str, tuple[list[int], Tensor]]
    """For the embedding and the head, the tokens whose rows were trained, and those rows."""

    @classmethod
    def read(cls, name: str, found: ModelFiles) -> "Adapter":
        config = json.loads((found.base.folder / ADAPTER_CONFIG).read_bytes())
        stored = load_file(found.base.folder / ADAPTER_WEIGHTS)
        matches = {key: _WEIGHT.fullmatch(key) for key in stored}
        others = [key for key, match in matches.items() if not match]
        if other := next(
            iter(others + [key for key in ("target_parameters", "alpha_pattern") if config.get(key)]), None
        ):
            raise InputError(f"{name} is more than a plain LoRA: it has {other}. Serve it by itself.")
        adapter = cls({}, {})
        for key, match in matches.items():
            assert match
            if match[2] == "lora_A.weight":
                rank = len(stored[key])
                scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
                adapter.factors[match[1]] = stored[key], stored[key.replace(".lora_A.", ".lora_B.")] * scale
            elif match[2] != "lora_B.weight":
                ids = config["trainable_token_indices"]
                adapter.rows[match[1]] = ids[match[1]] if isinstance(ids, dict) else ids, stored[key]
        return adapter


class SwitchingNetwork(CausalNetwork):
    def __init__(self, scorer: Scorer, adapters: Sequence[Adapter]) -> None:
        super().__init__(scorer, in_training=False)
        self._adapters_N = self._adapters_S = torch.empty(0)
        self._masks: dict[tuple[bool, int], Tensor] = {}
        """The masks of this pass, by the owners of the columns. Most layers have the same."""
        self._owners: dict[tuple[int, ...], Tensor] = {}
        model = self._model
        names = {module: name for name, module in model.named_modules()}
        embedding, head = (names[each] for each in (model.get_input_embeddings(), model.get_output_embeddings()))
        for name in dict.fromkeys(name for adapter in adapters for name in adapter.factors):
            factors = {at: adapter.factors[name] for at, adapter in enumerate(adapters) if name in adapter.factors}
            self._adapt(model.get_submodule(name), factors, is_head=name == head)
        self._replace_rows({at: each.rows[embedding] for at, each in enumerate(adapters) if embedding in each.rows})
        tied = self.head_VD is self.embedding_VD
        factors = {}
        for at, adapter in enumerate(adapters):
            if rows := adapter.rows.get(embedding if tied else head):  # new rows of the head are a low-rank change too
                ids_K = torch.tensor(rows[0])
                factors[at] = rows[1] - self.head_VD[ids_K].cpu(), F.one_hot(ids_K, len(self.head_VD)).T.float()
        if factors:
            self._adapt(model.get_output_embeddings(), factors, is_head=True)

    def __call__(self, ids_N: Tensor, scored_S: Tensor, this: Pass) -> tuple[Tensor, Tensor]:
        assert this.adapters_N is not None
        self._adapters_N = this.adapters_N
        self._adapters_S = this.adapters_N[scored_S]
        self._masks = {}
        return super().__call__(ids_N, scored_S, this)

    @torch.no_grad()
    def _adapt(self, layer: nn.Module, factors: Mapping[int, tuple[Tensor, Tensor]], is_head: bool) -> None:
        a_IR = torch.cat([a for a, _ in factors.values()]).T.contiguous().to(self.head_VD)
        b_RO = torch.cat([b for _, b in factors.values()], 1).T.contiguous().to(self.head_VD)
        owners = tuple(at for at, (a, _) in factors.items() for _ in a)
        owners_R = self._owners.setdefault(owners, torch.tensor(owners, device=self.device))
        key = (is_head, id(owners_R))

        base = layer.forward

        def forward(x: Tensor) -> Tensor:
            if (mask_NR := self._masks.get(key)) is None:
                adapters_N = self._adapters_S if is_head else self._adapters_N
                mask_NR = self._masks[key] = (adapters_N[:, None] == owners_R).to(a_IR.dtype)
            x_NI = x.flatten(0, -2)
            low_NR = torch.mm(x_NI.to(a_IR.dtype), a_IR).mul_(mask_NR)
            return torch.addmm(base(x_NI), low_NR, b_RO).view(*x.shape[:-1], -1)

        layer.forward = forward  # a hook would slow down each of hundreds of calls

    def _replace_rows(self, rows: Mapping[int, tuple[list[int], Tensor]]) -> None:
        if not rows:
            return
        pairs = [(at, id_) for at, (ids, _) in rows.items() for id_ in ids]
        owners_K, ids_K = torch.tensor(pairs, device=self.device).T
        rows_KD = torch.cat([each for _, each in rows.values()]).to(self.device)

        def replace(embedding: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            trained, places = ((inputs[0][..., None] == ids_K) & (self._adapters_N[:, None] == owners_K)).max(-1)
            return torch.where(trained[..., None], rows_KD[places] * getattr(embedding, "embed_scale", 1), output)

        self._model.get_input_embeddings().register_forward_hook(replace)


@dataclass(frozen=True)
class AdaptedModels(CausalModel):
    """A base whose batcher takes the number of an adapter with each request."""

    members: Sequence[CausalModel] = ()
    """Each adapter's chat template and limits. They check and tokenise requests, and never run."""
    adapters: Sequence[Adapter] = ()

    @classmethod
    def of_several(cls, found: Mapping[str, ModelFiles], device: Where, workspace: Workspace) -> "AdaptedModels":
        first_name, first = next(iter(found.items()))
        for name, each in found.items():
            if each.routes or not (each.base.folder / ADAPTER_CONFIG).is_file():
                raise InputError(
                    f"{name} is no LoRA on a language model, so it cannot share a base. Serve it by itself."
                )
        base = base_of_adapter(first.base.folder, workspace)
        for name, each in found.items():
            if (own := base_of_adapter(each.base.folder, workspace)).identity != base.identity:
                raise InputError(f"{name} adapts {own.source}, and {first_name} {base.source}. Serve each by itself.")
            if used_in_4bit(each) != used_in_4bit(first):
                raise InputError(f"Only one of {first_name} and {name} has its base in 4 bits. Serve each by itself.")
        adapters = [Adapter.read(name, each) for name, each in found.items()]
        model = load_model(with_weights(base).folder, workspace, device, used_in_4bit(first)).eval()
        plain = CausalModel.around(model, first)
        members = [CausalModel.around(model, each, plain.scorer) for each in found.values()]
        fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
        return cls(**fields, members=members, adapters=adapters)

    @functools.cached_property
    def guides(self) -> Sequence[Guide]:
        return [member.guides[0] for member in self.members]

    def network(self) -> Network:
        if not super().network():
            raise InputError(
                "Several adapters need the static cache, which cannot hold this model. Serve each by itself."
            )
        return SwitchingNetwork(self.scorer, self.adapters)
