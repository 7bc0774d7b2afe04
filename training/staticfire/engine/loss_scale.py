"""fp16 loss scaling that stays on the device. torch.amp.GradScaler reads the device at every step."""

import torch
from torch import Tensor

from staticfire.config.errors import DivergedError

_GROWTH_INTERVAL = 2000
_LOWEST, _FIRST, _HIGHEST = 2.0**-10, 2.0**16, 2.0**24
_MOST_SKIPPED_SHARE = 0.75


class LossScale:
    """Halves after an overflow, which skips the step, and doubles after a long stretch without one."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), _FIRST, device=device)
        self.good_steps = torch.zeros((), device=device)
        self.skipped_steps = torch.zeros((), device=device)

    def update(self, overflowed: Tensor) -> None:
        """If this runs out of memory, it has changed nothing. It writes in place, as a CUDA graph needs."""
        good_steps = (self.good_steps + 1) * ~overflowed
        grows = good_steps >= _GROWTH_INTERVAL
        value = (self.value * (1 + grows - 0.5 * overflowed)).clamp(_LOWEST, _HIGHEST)
        updated = [value, good_steps * ~grows, self.skipped_steps + overflowed]
        torch._foreach_copy_([self.value, self.good_steps, self.skipped_steps], updated)

    def require_progress(self, step: int, last: bool = False) -> None:
        """Fail a run that overflows at any scale, and one that comes to its `last` step having done little else."""
        skipped = int(self.skipped_steps.item())
        if skipped > _MOST_SKIPPED_SHARE * step if last else self.value.item() <= _LOWEST:
            raise DivergedError(
                f"The gradients overflowed fp16 in {skipped:,} of {step:,} steps, which were skipped, so the run has "
                f"stopped. Repeat it{' with --fresh, and' * last} with --precision fp32 or on a GPU that has bf16, "
                "such as an L4."
            )
