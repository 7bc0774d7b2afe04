"""Wraps a transformers model and its tokenizer, to score text and to generate on the batcher's static cache."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.rows import TokenRows
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.placement import Where, own_precision
from staticfire.models.base import find_base, read_about
from staticfire.models.causal.fusing import fuse_norms
from staticfire.models.causal.loading import blocks_of, load_model, workspace_of
from staticfire.models.causal.scorer import Scorer, attending, likelihoods
from staticfire.models.causal.workload import Dimensions, trained_on_answers, trained_seq_len, used_in_4bit
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.kv_cache import Pass, Span, StaticCache
from staticfire.models.decoding.network import Network, has_room
from staticfire.models.decoding.packing import packed
from staticfire.models.family import ModelFiles
from staticfire.models.language_model import LanguageModel
from staticfire.models.metrics import Nats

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
    """Attends over the static cache, for transformers' attention interface: (1, H, N, K) in, and (1, N, H, K) out."""
    if this_pass is None or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention is not the usual one")
    q, k, v = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return this_pass.attend(q, k, v, scaling, sliding_window)[None], None


transformers.AttentionInterface.register(_CACHED, _cached_attention)


class CausalNetwork(Network):
    def __init__(self, scorer: Scorer, in_training: bool) -> None:
        super().__init__(scorer.model, in_training)
        self._model = model = scorer.model if in_training else packed(scorer.model, has_room)
        self._plain_head = scorer.fused
        self.embedding_VD = model.get_input_embeddings().weight
        self.head_VD = model.get_output_embeddings().weight
        if not in_training:
            fuse_norms(blocks_of(model))

    def __call__(self, ids_N: Tensor, scored_S: Tensor, this: Pass) -> tuple[Tensor, Tensor]:
        model = self._model
        inputs = {"input_ids": ids_N[None], "position_ids": this.positions_N[None], "this_pass": this}
        with attending(model, _CACHED):
            if not self._plain_head:  # only a drafter needs the states, and its base always has a plain head
                return ids_N[:0], model(**inputs, use_cache=False, logits_to_keep=scored_S).logits[0]
            states_ND = model.base_model(**inputs, use_cache=False)[0][0]
        return states_ND, model.get_output_embeddings()(states_ND[scored_S])


class TransformersCache:
    """Decodes left-padded texts on whatever cache transformers keeps for the model. Equal texts are read once."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._state: dict[str, Any] = {}
        """The cache as keywords, because architectures name it differently. Those with none reread the whole text."""
        self._rows: dict[int, int] = {}
        """Maps a text's key to its row in the cache."""
        self._width = 0
        """The positions in the cache, padding included."""

    def next_logits(self, texts: Mapping[int, Sequence[int]]) -> Tensor:
        model = self._scorer.model
        rows = [self._rows.get(key, 0) for key in texts]
        if rows != list(range(len(self._rows))):
            self._state = self._state if all(hasattr(each, "reorder_cache") for each in self._state.values()) else {}
            for cache in self._state.values():
                cache.reorder_cache(torch.tensor(rows, device=model.device))
        read = [tuple(text) for text in texts.values()]
        rows = list(range(len(read)))
        if not self._state:
            distinct = {text: row for row, text in enumerate(dict.fromkeys(read))}
            rows = [distinct[text] for text in read]
            read = list(distinct)
        self._width = longest = self._width + 1 if self._state else max(map(len, read))
        ids_BT = torch.tensor([(-1,) * (longest - len(text)) + text for text in read], device=model.device)
        unread = slice(-1 if self._state else 0, None)
        inputs: dict[str, Any] = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        if any(len(text) < longest for text in read):
            mask_BT = (ids_BT >= 0).long()
            inputs |= {"attention_mask": mask_BT, "position_ids": (mask_BT.cumsum(1) - 1).clamp(min=0)[:, unread]}
        with self._scorer.usual_attention():
            output = model(ids_BT[:, unread].clamp(min=0), use_cache=True, **inputs, **self._state)
        self._state = {key: value for key, value in output.items() if "cache" in key or key == "past_key_values"}
        self._rows = dict(zip(texts, rows, strict=True))
        return output.logits[rows, -1]


@torch.no_grad()
def network_of(scorer: Scorer, context: int, in_training: bool) -> Network | None:
    """Returns the network for the static cache, or says why that would differ from transformers and returns None."""
    with own_precision(scorer.model):
        if not (cause := _why_not_by_config(scorer.model)):
            network = CausalNetwork(scorer, in_training)
            if not (cause := _why_not_by_trial(network, scorer, context)):
                return network
    say(f"Decoding on transformers' own cache, which is slower, because this model {cause}.")
    return None


def _why_not_by_config(model: Any) -> str | None:
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if getattr(model, "_is_stateful", False) or kinds:
        return "has layers that are not plain attention"
    if _rotates_by_longest(model):
        return "chooses its rotation by the longest text in a batch"
    if not (model._supports_attention_backend and model._supports_logits_to_keep()):
        return "has an attention of its own"
    return "attends in chunks" if getattr(config, "attention_chunk_size", None) else None


def _rotates_by_longest(model: Any) -> bool:
    return "longrope" in str(getattr(model.config.get_text_config(), "rope_parameters", ""))


def _why_not_by_trial(network: Network, scorer: Scorer, context: int) -> str | None:
    """Runs a few tokens through the static cache in two passes, and returns why it differs from transformers, if so."""
    ids_N = torch.arange(min(6, context), device=network.device)
    cache = StaticCache(1, len(ids_N))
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
    return "keeps a state beside its keys and values" if _differ(ours, theirs) else None


def _differ(ours: Tensor, theirs: Tensor) -> bool:
    """Returns whether two sets of logits differ. Non-finite ones do not count, because the sampler reports those."""
    tolerance = 0.1 if torch.is_autocast_enabled(ours.device.type) else 1e-3
    return bool((ours - theirs).float().norm() > tolerance * theirs.float().norm())


@dataclass(frozen=True)
class CausalModel(LanguageModel):
    scorer: Scorer
    vocabulary: Vocabulary
    answers: bool
    seq_len: int
    context: int
    begin_tokens: bool = False
    """Whether it was trained on text with the begin token in front of each document."""
    in_training: bool = False

    @classmethod
    def sharing(cls, scorer: Scorer, vocabulary: Vocabulary, context: int | None = None) -> "CausalModel":
        """Wraps the scorer's own model without copying it, so that generation follows any training."""
        context = context or getattr(scorer.model.config.get_text_config(), "max_position_embeddings", None) or 2**20
        return cls(scorer, vocabulary, True, context, context, in_training=True)

    @classmethod
    def load(cls, folder: Path | str, device: Where = "cpu", workspace: Workspace | None = None) -> "CausalModel":
        """Loads a run's model/ folder, or any folder that transformers or peft saved."""
        workspace = workspace or workspace_of(Path(folder))
        return cls.of(
            ModelFiles(find_base(str(Path(folder).absolute()), workspace), read_about(Path(folder))), device, workspace
        )

    @classmethod
    def of(cls, found: ModelFiles, device: Where, workspace: Workspace) -> "CausalModel":
        model = load_model(found.base.folder, workspace, device, used_in_4bit(found)).eval()
        return cls.around(model, found)

    @classmethod
    def around(cls, model: Any, found: ModelFiles, scorer: Scorer | None = None) -> "CausalModel":
        """Wraps a loaded model with the vocabulary and the limits of these files."""
        context = Dimensions.of(found.base).context
        rows = trained_on_answers(found), trained_seq_len(found), context, "begin_tokens" in found.about
        return cls(scorer or Scorer(model, context), found.vocabulary, *rows)

    def opening(self, text: str) -> list[int]:
        return self.vocabulary.tokenizer.encode(text).ids or [self.vocabulary.special.bos]

    def causal_nats(self, rows: TokenRows, micro_batch: int) -> Nats:
        if self.begin_tokens and rows.end_id is None:
            rows = rows.with_begin_tokens(self.vocabulary.special)
        return self.scorer.nats(rows, micro_batch)

    @torch.no_grad()
    def causal_logits(self, ids: Sequence[int], last: int) -> Tensor:
        model = self.scorer.model
        options = {"logits_to_keep": last} if model._supports_logits_to_keep() else {}
        with self.scorer.usual_attention():
            return model(torch.tensor([ids], device=model.device), use_cache=False, **options).logits[0, -last:]

    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        return likelihoods(self.scorer, pairs)

    def network(self) -> Network | None:
        return network_of(self.scorer, self.context, self.in_training)

    def own_cache(self) -> TransformersCache:
        return TransformersCache(self.scorer)

    @functools.cached_property
    def may_pad(self) -> bool:
        """Tests whether left padding leaves the logits unchanged, because a recurrent layer may read the padding."""
        if _rotates_by_longest(self.scorer.model):
            return False
        cache = self.own_cache()
        with torch.no_grad(), own_precision(self.scorer.model):
            cache.next_logits({0: [1, 2, 3, 4], 1: [5, 6]})
            padded = cache.next_logits({0: [1, 2, 3, 4, 5], 1: [5, 6, 7]})[1]
            return not _differ(padded, self.causal_logits([5, 6, 7], 1)[0])

    def longest_context(self, flags: DecodingFlags) -> tuple[int, bool]:
        return self.context, False

    def require_mode(self, flags: DecodingFlags) -> None:
        if flags.mode != "ar":
            stages = "train_diffusion" + (" or a train_drafter" if flags.mode == "speculative" else "")
            raise InputError(f"--mode {flags.mode} needs a {stages} run. This model is causal: use --mode ar.")
