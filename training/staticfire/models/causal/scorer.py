"""Computes a transformers model's total, per-token and load-balancing losses by the fastest path that is exact.

transformers takes the load-balancing loss over whichever rows share a pass. Here it is taken for each row alone and
then averaged, so that neither the micro-batch nor padding nor packing changes it.

Shapes: N tokens of a pass, S of them that are scored, B rows, T positions, D width, V vocabulary, E experts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn

from staticfire.config.console import say
from staticfire.data.corpus.rows import TokenRows
from staticfire.engine.placement import Placement, own_precision
from staticfire.engine.task import Share, map_tensors
from staticfire.models.causal.packing import CausalBatch, RowwiseBatch, causal_batches, packed_attention
from staticfire.models.dense import DenseBatch, dense_causal_batches, static_share, summed_nats
from staticfire.models.lora_tokens import AdaptedHead
from staticfire.models.metrics import Nats
from staticfire_kernels import linear_cross_entropy
from staticfire_kernels.cross_entropy import token_cross_entropies


def balance_losses(router_logits: Sequence[Tensor], active: int, batch: RowwiseBatch) -> Tensor:
    """Returns each row's load-balancing loss: E times the sum over experts of token share times mean probability."""
    probabilities = [logits.flatten(0, -2).float().softmax(1) for logits in router_logits]
    chosen = [torch.zeros_like(each).scatter_(1, each.topk(active).indices, 1.0) for each in probabilities]

    def mean_of_each_row(layers: list[Tensor]) -> Tensor:
        values_NE = sum(layers[1:], layers[0]) / len(layers)
        return (values_NE[batch.places_BT] * batch.shares_BT[..., None]).sum(1)

    return (mean_of_each_row(chosen) * mean_of_each_row(probabilities)).sum(1) * probabilities[0].shape[1]


_LOGITS_AT_ONCE = 512
"""`likelihoods` computes the logits of this many positions at a time."""
_PACKED = "staticfire_packed"
transformers.AttentionInterface.register(_PACKED, packed_attention)


@contextmanager
def attending(model: Any, implementation: str) -> Iterator[None]:
    """Makes a transformers model use this attention implementation inside the block."""
    before = model.config._attn_implementation
    model.config._attn_implementation = implementation
    try:
        yield
    finally:
        model.config._attn_implementation = before


class Scorer:
    """Computes a model's loss. A fast path is used only if it matches transformers in a trial on the model itself."""

    def __init__(self, model: Any, seq_len: int) -> None:
        self.model = model
        self._usual_attention = model.config._attn_implementation
        self.packed = self.fused = False
        training = model.training
        with torch.no_grad(), torch.random.fork_rng(devices=[]), own_precision(model):
            model.eval()
            group = Placement.current().group  # only its leader is sure to have the weights
            not_fused, not_packed = group.follow(lambda: (self._why_not_fused(), self._why_not_packed(seq_len)))
        model.train(training)
        self.fused = not not_fused
        self.packed = not not_packed
        self._attend(self.packed)
        if not_fused:
            say(f"Using the plain loss, with all logits, because this model {not_fused}.")
        if not_packed:
            say(f"Padding the rows and not packing them, because this model {not_packed}.")

    def can_capture(self) -> bool:
        """Returns whether a pass can be a CUDA graph: its shapes can be padded, and it never syncs with the host.

        A mixture of experts cannot, because it counts each expert's tokens.
        """
        if not self.packed or any("expert" in name for name, _ in self.model.named_modules()):
            return False
        rows = TokenRows(np.zeros((1, 4), np.int64), np.ones(1, np.int64), np.arange(4)[None] < 3)
        (padded,) = self.batches(rows, Share(1, few_shapes=True))
        try:
            with torch.no_grad():
                self._run(self.model.base_model, self.on_device(padded))
        except NotImplementedError:
            return False
        return True

    def batches(self, rows: TokenRows, share: Share, rowwise: bool = False) -> Iterator[CausalBatch]:
        return causal_batches(rows, share, self.packed, rowwise)

    def loss(self, batch: CausalBatch) -> tuple[Tensor, Tensor]:
        """Returns the loss summed over the scored tokens, and each token's loss."""
        return self._loss_of(self.hidden(batch) if self.fused else self.logits(batch), batch)

    def loss_and_balance(self, batch: RowwiseBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what `loss` does, and each row's load-balancing loss, from one pass."""
        output = self._output(self.model.base_model if self.fused else self.model, batch, output_router_logits=True)
        states = output.last_hidden_state if self.fused else output.logits
        active = self.model.config.get_text_config().num_experts_per_tok
        total, losses_S = self._loss_of(states.flatten(0, 1).index_select(0, batch.scored_S), batch)
        return total, losses_S, balance_losses(output.router_logits, active, batch)

    def _loss_of(self, states: Tensor, batch: CausalBatch) -> tuple[Tensor, Tensor]:
        """Computes `loss` from `states`, which are the last hidden states if the loss is fused, and else logits."""
        targets_S = batch.targets_S
        if not self.fused:
            losses_S = F.cross_entropy(states.float(), targets_S, reduction="none")
            return batch.sum_of(losses_S), losses_S.detach()
        losses_S = torch.empty_like(targets_S, dtype=torch.float32)
        head = self.model.get_output_embeddings()
        head_VD = head.weight.detach() if isinstance(head, AdaptedHead) else head.weight
        total = linear_cross_entropy(states, head_VD, targets_S, batch.real_S, all_scored=True, losses_out=losses_S)
        if isinstance(head, AdaptedHead) and torch.is_grad_enabled():
            total = total + batch.sum_of(head.gradient_term(states, head_VD, targets_S, losses_S))
        return total, losses_S

    def hidden(self, batch: CausalBatch) -> Tensor:
        """Returns the last layer's output at the scored positions."""
        return self._run(self.model.base_model, batch)

    def logits(self, batch: CausalBatch, tokens: Tensor | slice = slice(None), hidden: Tensor | None = None) -> Tensor:
        """Returns the logits of `tokens` at the scored positions. With a plain head, giving `hidden` saves a pass."""
        if not self.fused:
            return self._run(self.model, batch)[:, tokens]
        return F.linear(
            self.hidden(batch) if hidden is None else hidden, self.model.get_output_embeddings().weight[tokens]
        )

    def all_logits(self, batch: DenseBatch) -> Tensor:
        """Returns all logits, with eager attention: XLA has no fused attention, and its autocast skips that call."""
        with attending(self.model, "eager"):
            return self.model(input_ids=batch.inputs_BL, use_cache=False)[0]

    @torch.no_grad()
    def nats(self, rows: TokenRows, micro_batch: int, check: Callable[[], None] = lambda: None) -> Nats:
        if self.model.device.type == "xla":
            batches = dense_causal_batches(rows, static_share(micro_batch))
            return summed_nats(batches, self.all_logits, (1, len(rows)), check)[0]
        nats = np.zeros(len(rows))
        for batch in self.batches(rows, Share(micro_batch)):
            check()
            np.add.at(nats, batch.rows_S.numpy(), self.loss(self.on_device(batch))[1].cpu().numpy())
        return nats

    def on_device(self, batch: CausalBatch) -> CausalBatch:
        return map_tensors(batch, lambda tensor: tensor.to(self.model.device))

    def usual_attention(self) -> AbstractContextManager[None]:
        """Switches to the model's original attention, for calls whose inputs are not packed."""
        return attending(self.model, self._usual_attention)

    def _attend(self, packed: bool) -> None:
        self.model.config._attn_implementation = _PACKED if packed else self._usual_attention

    @staticmethod
    def _output(module: Any, batch: CausalBatch, **options: bool) -> Any:
        packing = {"position_ids": batch.positions_BT, "packing": batch} if batch.buckets else {}
        return module(input_ids=batch.ids_BT, use_cache=False, **packing, **options)

    @classmethod
    def _run(cls, module: Any, batch: CausalBatch) -> Tensor:
        return cls._output(module, batch)[0].flatten(0, 1).index_select(0, batch.scored_S)

    def _why_not_fused(self) -> str | None:
        model = self.model
        head = self.model.get_output_embeddings()
        plain = head.base_layer if isinstance(head, AdaptedHead) else head
        if type(plain) is not nn.Linear or plain.bias is not None:
            return "has a bias in its output head"
        if plain.weight.is_meta:  # the dry run's full-size model, which holds no data
            return None
        # Logits of an untrained model are too small to show a cap. So a hook makes the head return large ones.
        seen = {}
        ids = torch.arange(4, device=model.device)[None]

        def answer(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            seen.update(hidden=inputs[0], logits=100 * torch.randn(output.shape).to(output))
            return seen["logits"].clone()

        with head.register_forward_hook(answer):
            logits = model(input_ids=ids, use_cache=False)[0]
        hidden = model.base_model(input_ids=ids, use_cache=False)[0]
        exact = seen and torch.equal(logits, seen["logits"].to(logits))
        exact = exact and _agree(seen["hidden"], hidden.to(seen["hidden"]))
        return None if exact else "scales or caps its logits"

    def _why_not_packed(self, seq_len: int) -> str | None:
        config = self.model.config.get_text_config()
        if any(0 < (getattr(config, key, None) or 0) < seq_len for key in ("sliding_window", "attention_chunk_size")):
            return "attends within a window"
        if not self.model._supports_attention_backend:
            return "has an attention of its own"
        if self.model.device.type == "meta":
            return None
        tokens_BT = np.random.default_rng(0).integers(config.vocab_size, size=(3, 6))
        lengths_B = np.array([6, 3, 5])
        tokens_BT[2, :2] = tokens_BT[0, :2]

        def hidden(tokens_BT: NDArray[np.int64], packed: bool) -> Tensor:
            self._attend(packed)
            rows = TokenRows(tokens_BT, np.ones(3, np.int64), np.arange(6) < lengths_B[:, None])
            (batch,) = causal_batches(rows, Share(3), packed)
            return self._run(self.model.base_model, self.on_device(batch))[batch.rows_S.argsort(stable=True)].float()

        try:
            padded = hidden(tokens_BT, False)
            packed = hidden(tokens_BT, True)
        except (NotImplementedError, TypeError):
            return "has an attention of its own"
        exact = _agree(padded, packed)
        if not exact and torch.is_autocast_enabled(self.model.device.type):
            # In 16 bits the two differ by rounding, which could hide a small leak. But a row that is read in the same
            # layout gives the same bits, whatever the others hold.
            exact = bool((padded - packed).norm() <= 0.1 * padded.norm())
            for row, end in enumerate(np.cumsum(lengths_B)):
                changed_BT = (np.arange(3) != row)[:, None] & (np.arange(6) >= [[3], [1], [3]])
                again = hidden((tokens_BT + changed_BT) % config.vocab_size, True)
                own = slice(end - lengths_B[row], end)
                exact = exact and _agree(packed[own], again[own])
        return None if exact else "lets a row reach into the next"


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= 1e-4 * first.abs().max())


def token_nats(scorer: Scorer, batch: CausalBatch, temperature: float = 1.0) -> Tensor:
    """Returns the negative log-probability of each scored token."""
    if not scorer.fused:
        return F.cross_entropy(scorer.logits(batch).float() / temperature, batch.targets_S, reduction="none")
    hidden_SD = scorer.hidden(batch) / temperature
    head = scorer.model.get_output_embeddings()
    if not (isinstance(head, AdaptedHead) and torch.is_grad_enabled()):
        return token_cross_entropies(hidden_SD, head.weight, batch.targets_S)
    nats_S = token_cross_entropies(hidden_SD, head_VD := head.weight.detach(), batch.targets_S)
    return nats_S + head.gradient_term(hidden_SD, head_VD, batch.targets_S, nats_S.detach())


def likelihoods(scorer: Scorer, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[tuple[float, bool]]:
    """Returns each continuation's log-probability after its context, and whether greedy decoding gives it."""
    return [(-nats, not missed) for nats, missed in zip(*nats_and_misses(scorer, pairs), strict=True)]


@torch.no_grad()
def nats_and_misses(scorer: Scorer, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[list[float]]:
    """Returns each continuation's loss, and then how many of its tokens are not the likeliest at their place."""
    (batch,) = scorer.batches(TokenRows.of(pairs), Share(len(pairs)))
    rows_S = batch.rows_S.numpy()
    batch = scorer.on_device(batch)
    hidden = scorer.hidden(batch).split(_LOGITS_AT_ONCE) if scorer.fused else [None]
    parts = []
    for own, targets_S in zip(
        hidden, batch.targets_S.split(_LOGITS_AT_ONCE if scorer.fused else len(rows_S)), strict=True
    ):
        logits_SV = scorer.logits(batch, hidden=own).float()
        parts.append(
            torch.stack([F.cross_entropy(logits_SV, targets_S, reduction="none"), logits_SV.argmax(1) != targets_S])
        )
    return [np.bincount(rows_S, each, len(pairs)).tolist() for each in torch.cat(parts, 1).cpu().numpy()]
