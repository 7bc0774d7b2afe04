"""A transformers model with its tokenizer, which scores text and writes it on the batcher's static cache."""

from collections.abc import Callable, Iterator, Sequence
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
from staticfire.models.causal import batched
from staticfire.models.causal.fusing import fuse_norms
from staticfire.models.causal.loading import blocks_of, load_model, workspace_of
from staticfire.models.causal.scorer import Scorer, continue_reading
from staticfire.models.causal.workload import Dimensions, trained_on_answers, trained_seq_len, used_in_4bit
from staticfire.models.decoding.decoders import Canvas, autoregressive
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.kv_cache import Pass, Span, StaticCache
from staticfire.models.decoding.network import Network, has_room
from staticfire.models.decoding.packing import packed
from staticfire.models.decoding.sampler import Sampler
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
        self.embedding_VD = model.get_input_embeddings().weight
        self.head_VD = model.get_output_embeddings().weight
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
    ids_N = torch.arange(min(6, context), device=network.device)
    cache = StaticCache()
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


@dataclass(frozen=True)
class CausalModel(LanguageModel):
    scorer: Scorer
    vocabulary: Vocabulary
    answers: bool
    seq_len: int
    context: int
    begin_tokens: bool = False
    """Whether it was trained on text with the begin token in front of each document."""

    @classmethod
    def load(cls, folder: Path | str, device: Where = "cpu", workspace: Workspace | None = None) -> "CausalModel":
        """Load a run's model/ folder, or any that transformers or peft saved."""
        workspace = workspace or workspace_of(Path(folder))
        return cls.of(
            ModelFiles(find_base(str(Path(folder).absolute()), workspace), read_about(Path(folder))), device, workspace
        )

    @classmethod
    def of(cls, found: ModelFiles, device: Where, workspace: Workspace) -> "CausalModel":
        model = load_model(found.base.folder, workspace, device, used_in_4bit(found)).eval()
        context = Dimensions.of(found.base).context
        rows = trained_on_answers(found), trained_seq_len(found), context, "begin_tokens" in found.about
        return cls(Scorer(model, context), found.vocabulary, *rows)

    def opening(self, text: str) -> list[int]:
        return self.vocabulary.tokenizer.encode(text).ids or [self.vocabulary.special.bos]

    def causal_nats(self, rows: TokenRows, micro_batch: int) -> Nats:
        if self.begin_tokens and rows.end_id is None:
            rows = rows.with_begin_tokens(self.vocabulary.special)
        return self.scorer.nats(rows, micro_batch)

    @torch.no_grad()
    def causal_logits(self, ids: Sequence[int], last: int) -> Tensor:
        return _Reader(self.scorer).logits(ids, last)

    def greedy(
        self,
        prompts: Sequence[Sequence[int]],
        most_tokens: int,
        is_done: Callable[[int, list[int]], bool] = lambda place, answer: False,
    ) -> list[list[int]]:
        room = [min(most_tokens, self.context + 1 - len(prompt)) for prompt in prompts]
        return batched.complete(self.scorer, prompts, self.vocabulary.stop_ids, room, is_done=is_done)

    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        return batched.likelihoods(self.scorer, pairs)

    def network(self) -> Network | None:
        return network_of(self.scorer, self.context)

    def longest_context(self, flags: DecodingFlags) -> tuple[int, bool]:
        return self.context, False

    def require_mode(self, flags: DecodingFlags) -> None:
        if flags.mode != "ar":
            stages = "train_diffusion" + (" or a train_drafter" if flags.mode == "speculative" else "")
            raise InputError(f"--mode {flags.mode} needs a {stages} run. This model is causal: use --mode ar.")

    def decoder(self, sampler: Sampler, context: Sequence[int], count: int, suffix: Sequence[int]) -> Iterator[Canvas]:
        return autoregressive(_Reader(self.scorer), sampler, context, count)


class _Reader:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._state: dict[str, Any] = {}
        self._unkept: list[int] = []

    def next_logits(self, ids: Sequence[int]) -> Tensor:
        return self.logits(ids, 1)[0]

    def logits(self, ids: Sequence[int], last: int) -> Tensor:
        model = self._scorer.model
        self._unkept = [*self._unkept, *ids]
        with self._scorer.usual_attention():
            ids_1T = torch.tensor([self._unkept], device=model.device)
            logits, self._state = continue_reading(model, ids_1T, self._state, last)
        if self._state:  # a model that keeps none reads all of the text again
            self._unkept = []
        return logits[0]
