"""What a user would write instead: the same model and objective in a plain PyTorch loop, under torch.compile.

It has all logits, a dense attention mask, PyTorch's fused AdamW and a read of the loss at each step. Its batches are
built before the clock starts, which ours are not.

Shapes: B rows, L tokens in a row, D width, V vocabulary.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from staticfire.data.corpus.folder import Corpus
from staticfire.engine.hardware import Hardware
from staticfire.engine.optimizer import BETAS
from staticfire.engine.task import Share
from staticfire.models.hybrid.block_objective import BlockBatch
from staticfire.models.hybrid.objective import Scoring
from staticfire.models.hybrid.transformer import Block, by_head, rope_rotation
from staticfire.stages.train_diffusion import HybridBuilder
from staticfire.train.job import TrainingJob

_TOKENS_ON_A_CARD_BY_GIB = 450
"""In a micro-batch, for each GiB of the card. All their logits must fit."""


class _Batch(NamedTuple):
    inputs_BL: Tensor
    targets_BL: Tensor
    weights_BL: Tensor
    positions_BL: Tensor
    horizons_BL: Tensor | None = None
    blocks_BL: Tensor | None = None


class PlainLoop:
    def __init__(self, job: TrainingJob, corpus: Corpus, hardware: Hardware, steps: int, compiled: bool = True) -> None:
        self.hardware = hardware
        self.task = HybridBuilder(job).build(corpus)
        self.model = self.task.model.to(hardware.device)
        matrices = [weight for weight in self.model.parameters() if weight.ndim > 1]
        vectors = [weight for weight in self.model.parameters() if weight.ndim == 1]
        groups = [{"params": matrices, "weight_decay": job.config.weight_decay}, {"params": vectors, "weight_decay": 0}]
        self.optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        # Block by block, as PyTorch recommends: all blocks then share one compilation.
        self._block: Any = torch.compile(_block, dynamic=False) if compiled else _block
        self._loss: Any = torch.compile(_loss, dynamic=False) if compiled else _loss
        workload = job.task.workload()
        self.rows = workload.batch
        if hardware.device.type == "cuda":
            gib = torch.cuda.mem_get_info(hardware.device)[1] / 2**30
            fitting = int(gib * _TOKENS_ON_A_CARD_BY_GIB // workload.seq_len)
            self.rows = min(self.rows, 1 << (max(fitting, 1).bit_length() - 1))
        share = Share(self.rows, padded=True)
        self._batches = [[self._dense(each) for each in self.task.micro_batches(step, share)] for step in range(steps)]
        self.losses: list[float] = []

    def advance(self, lr: float) -> None:
        total = torch.zeros((), device=self.hardware.device)
        for batch in self._batches[len(self.losses)]:
            with self.hardware.autocast():
                loss = self._forward(batch)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.losses.append(total.item())

    @torch.no_grad()
    def evaluate(self, most_tokens: int) -> dict[str, float]:
        with self.hardware.autocast():
            return self.task.evaluate(self.rows, most_tokens, lambda: None)

    def _forward(self, batch: _Batch) -> Tensor:
        seen_B1LL = None
        if batch.horizons_BL is not None and batch.blocks_BL is not None:
            earlier = (
                torch.arange(batch.inputs_BL.shape[1], device=self.hardware.device) <= batch.horizons_BL[..., None]
            )
            same_block = (batch.blocks_BL[..., None] == batch.blocks_BL[:, None]) & (batch.blocks_BL[..., None] >= 0)
            seen_B1LL = (earlier | same_block)[:, None]
        x_BLD = self.model.embedding(batch.inputs_BL)
        cos, sin = rope_rotation(self.model.shape, batch.positions_BL)
        for block in self.model.blocks:
            x_BLD = self._block(block, x_BLD, cos, sin, seen_B1LL)
        return self._loss(self.model.norm(x_BLD), self.model.head_VD, batch.targets_BL, batch.weights_BL)

    def _dense(self, batch: Any) -> _Batch:
        assert isinstance(batch, Scoring)
        weights_S = batch.weights_S / batch.all_tokens
        if isinstance(batch, BlockBatch):
            inputs_BL = batch.inputs_BL
            layout = [batch.positions_BL, batch.horizons_BL, batch.blocks_BL]
            weights_S = weights_S * torch.tensor(batch.mode_weights())[batch.noisy_S.long()]
        else:
            inputs_BL = vars(batch)["inputs_BT"]
            layout = [torch.arange(inputs_BL.shape[1])[None]]
        targets_BL = torch.zeros_like(inputs_BL).put_(batch.scored_S, batch.targets_S)
        weights_BL = torch.zeros(inputs_BL.shape).put_(batch.scored_S, weights_S)
        return _Batch(*(tensor.to(self.hardware.device) for tensor in (inputs_BL, targets_BL, weights_BL, *layout)))


def _block(block: Block, x_BLD: Tensor, cos: Tensor, sin: Tensor, seen_B1LL: Tensor | None) -> Tensor:
    q, k, v = by_head(*block.before_attention(x_BLD, cos, sin))
    attended = F.scaled_dot_product_attention(q, k, v, seen_B1LL, is_causal=seen_B1LL is None)
    return block.after_attention(x_BLD, attended.transpose(1, 2).flatten(2))


def _loss(x_BLD: Tensor, head_VD: Tensor, targets_BL: Tensor, weights_BL: Tensor) -> Tensor:
    """The mask token is left in the softmax. Banning it would cost this loop a pass over the logits."""
    losses = F.cross_entropy(F.linear(x_BLD, head_VD).flatten(0, 1), targets_BL.flatten(), reduction="none")
    return (losses * weights_BL.flatten()).sum()
