"""Defaults as rules of the model's width and the token target. docs/performance.md has the evidence."""

import math

from staticfire.engine.flags import OptimizerName

_LR_AT_WIDTH_128 = {"muon": 1e-2, "adamw": 1.5e-3}
_MOST_TOKENS_A_STEP = 2**20
_LORA_LR_AT_WIDTH_576 = 1e-3
_FULL_LR_AT_WIDTH_576 = 1e-4


def batch_for(target_tokens: float, seq_len: int) -> int:
    """Returns the default batch size, a power of two.

    The number of steps and their size share a growing budget equally: 2k tokens a step at 600k, and 128k at 2B.
    """
    tokens_per_step = min(2.6 * math.sqrt(target_tokens), _MOST_TOKENS_A_STEP)
    return 2 ** max(round(math.log2(tokens_per_step / seq_len)), 0)


def fine_tuning_lr(width: int, lora: bool) -> float:
    """Returns the learning rate for pretrained weights. A LoRA adapter begins at zero, and bears a far higher one."""
    return float(f"{(_LORA_LR_AT_WIDTH_576 if lora else _FULL_LR_AT_WIDTH_576) * min(576 / width, 2) ** 0.75:.2g}")


def lr_for(optimizer: OptimizerName, width: int, tokens_per_step: int) -> float:
    """Returns the default learning rate: lower for a wider model, and a little lower for a noisy, very small batch."""
    lr = _LR_AT_WIDTH_128[optimizer] * (128 / width) ** 0.75 * min(tokens_per_step / 2048, 1) ** 0.25
    return float(f"{lr:.2g}")


def tuned_batch_for(target_tokens: float, seq_len: int) -> int:
    """Returns the batch size of the hybrid model's tuned recipe: 1k tokens a step at 1M, and 64k at 2B."""
    return batch_for(target_tokens / 4, seq_len)


def tuned_lr_for(optimizer: OptimizerName, width: int, tokens_per_step: int) -> float:
    """Returns the learning rate of the hybrid model's tuned recipe. QK-norm and NorMuon bear a higher rate."""
    return float(f"{lr_for(optimizer, width, tokens_per_step) * (5 / 3 if optimizer == 'muon' else 1):.2g}")
