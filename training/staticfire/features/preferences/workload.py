"""What a step on preference pairs needs. No torch here."""

import dataclasses

from staticfire.engine.flags import RunFlags
from staticfire.engine.workload import Layout, Memory, Workload


class PairWorkload(Workload):
    """A row is a pair. Each of its two sides may take `seq_len` tokens, so memory is planned for twice that."""

    @classmethod
    def of(cls, tuning: Workload) -> "PairWorkload":
        """From supervised tuning on the same tokens. The reference's pass is counted in every step, as in the first."""
        lora, head = bool(tuning.frozen_parameters), tuning.vocab_size * tuning.width
        # A trained head has its logits computed again in the backward pass.
        besides = 2 * (tuning.hidden_parameters + head) + (0 if lora else 2 * head)
        changed = dataclasses.replace(
            tuning,
            flops_per_token=tuning.flops_per_token + besides,
            serial_passes=2,
            other_weight_bytes=0 if lora else 4 * tuning.parameters,
        )
        return cls(**vars(changed))

    def memory(self, layout: Layout, device_type: str, item_bytes: int) -> Memory:
        return self._whole_pairs().memory(layout, device_type, item_bytes)

    def layout(
        self, memory_bytes: float, device_type: str, item_bytes: int, flags: RunFlags, processes: int = 1
    ) -> Layout | None:
        return self._whole_pairs().layout(memory_bytes, device_type, item_bytes, flags, processes)

    def _whole_pairs(self) -> Workload:
        return dataclasses.replace(Workload(**vars(self)), seq_len=2 * self.seq_len)
