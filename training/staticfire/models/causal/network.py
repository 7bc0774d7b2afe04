"""A transformers model on the batcher's static cache. Its own layers run, with our attention in them."""

from typing import Any

import torch
import transformers
from torch import Tensor

from staticfire.config.console import say
from staticfire.engine.placement import own_precision
from staticfire.models.causal.fusing import fuse_norms
from staticfire.models.causal.loading import blocks_of
from staticfire.models.causal.scorer import Scorer
from staticfire.models.decoding.kv_cache import Pass, Span, StaticCache
from staticfire.models.decoding.network import Network, has_room
from staticfire.models.decoding.packing import packed

_CACHED = "staticfire_cached"


def _cached_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    this_pass: Pass | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """For transformers' attention interface: (1, H, N, K) in, and (1, N, H, K) out."""
    if this_pass is None or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention is not the usual one")
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return this_pass.attend(q, k, v, scaling, sliding_window)[None], None


transformers.AttentionInterface.register(_CACHED, _cached_attention)


class CausalNetwork(Network):
    def __init__(self, scorer: Scorer) -> None:
        super().__init__(scorer.model)
        self._model = model = packed(scorer.model, has_room)
        self._plain_head = scorer.fused
        self.embedding_VD, self.head_VD = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        model.config._attn_implementation = _CACHED
        fuse_norms(blocks_of(model))

    def __call__(self, ids_N: Tensor, scored_S: Tensor, this: Pass) -> tuple[Tensor, Tensor]:
        inputs = {"input_ids": ids_N[None], "position_ids": this.positions_N[None], "this_pass": this}
        if not self._plain_head:  # no base that a drafter takes has another, so nothing wants the states
            return ids_N[:0], self._model(**inputs, use_cache=False, logits_to_keep=scored_S).logits[0]
        states_ND = self._model.base_model(**inputs, use_cache=False)[0][0]
        return states_ND, self._model.get_output_embeddings()(states_ND[scored_S])


@torch.no_grad()
def network_of(scorer: Scorer, context: int) -> Network | None:
    """None, with a word on why, if the static cache would not give what transformers computes."""
    with own_precision(scorer.model):
        if not (cause := _why_not_by_config(scorer.model)):
            network = CausalNetwork(scorer)
            if not (cause := _why_not_by_trial(network, scorer, context)):
                return network
    say(f"Decoding one sequence at a time, because this model {cause}.")
    return None


def _why_not_by_config(model: Any) -> str | None:
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if getattr(model, "_is_stateful", False) or kinds:
        return "has layers that are not plain attention"
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        return "chooses its rotation by the longest text in a batch"
    if not (model._supports_attention_backend and model._supports_logits_to_keep()):
        return "has an attention of its own"
    return "attends in chunks" if getattr(config, "attention_chunk_size", None) else None


def _why_not_by_trial(network: Network, scorer: Scorer, context: int) -> str | None:
    """Reads a few tokens in two passes."""
    ids_N, cache = torch.arange(min(6, context), device=network.device), StaticCache()
    cache.reserve(1, len(ids_N))
    try:
        for part_N in (ids_N[:-2], ids_N[-2:]):
            this = Pass(cache, [Span(0, 1, len(part_N), len(ids_N))], part_N * 0, part_N)
            ours = network(part_N, ids_N[:2], this)[1].float()
    except (NotImplementedError, TypeError):
        return "has an attention of its own"
    config = scorer.model.config.get_text_config()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and 0 < (getattr(config, "sliding_window", None) or 0) < context and not any(this.windows):
        return "does not tell its attention the window"
    with scorer.usual_attention():
        theirs = scorer.model(input_ids=ids_N[None], use_cache=False).logits[0, -2:].float()
    tolerance = 0.1 if torch.is_autocast_enabled(network.device.type) else 1e-3
    # Logits that are not finite are the sampler's to report.
    return "keeps a state beside its keys and values" if (ours - theirs).norm() > tolerance * theirs.norm() else None
