"""The flags of train_drafter, and what a step of it costs. No torch here."""

from typing import Annotated

from pydantic import Field

from staticfire.config.flags import Count
from staticfire.engine.flags import RecipeFlags
from staticfire.engine.workload import Workload
from staticfire.models.hybrid.shape import ModelShape

ANCHORS = 64
"""The number of positions in an answer after which a training step drafts a block."""


class DrafterFlags(RecipeFlags):
    """Drafter and answers (part of the recipe)."""

    block_size: Annotated[Count, Field(ge=2, le=64)] = 6
    """The most tokens that are drafted for one pass."""
    d_model: Annotated[Count, Field(multiple_of=32, le=8192)] | None = None
    """The drafter's width, a multiple of 32. Without it: about 0.4 of the base's, up to 1024."""
    n_layers: Annotated[Count, Field(le=16)] = 1
    """The drafter's layers."""
    frequent_tokens: Count = 2048
    """It drafts this many of the answers' most frequent tokens, and any other only by copying it from the text."""
    max_new_tokens: Count = 256
    """The most tokens of an answer."""
    answer_batch: Annotated[Count, Field(le=4096)] = 64
    """The prompts that are answered, and saved, together."""

    def drafter_sizes(self, base: ModelShape) -> tuple[int, int, int, int, int, int]:
        """Returns the drafter's sizes, in the order of the fields of `DrafterShape`."""
        width = self.d_model or min(max(round(base.d_model * 0.4 / 64) * 64, 64), 1024)
        frequent = min(self.frequent_tokens, base.vocab_size)
        return base.vocab_size, base.d_model, width, self.n_layers, self.block_size, frequent

    def drafter_workload(
        self, base: ModelShape, seq_len: int, batch: int, row_tokens: float | None, passes: float
    ) -> Workload:
        """Estimates a step's cost. It assumes answers of full length, and spreads their cost over all `passes`."""
        vocab_size, base_width, width, layers, size, frequent = self.drafter_sizes(base)
        row = row_tokens or seq_len
        square = width * width
        memory = 2 * base_width * width + (7 + 2 * layers) * square
        head = 10 * square + base_width * width
        matrices = memory + head + 10 * layers * square
        trained = matrices + vocab_size + (size + 35) * width + 26 * (width + 1)
        drafts = ANCHORS * size / row
        of_a_draft = head + 10 * layers * square + (frequent + (1 + 2 * layers) * row) * width
        training = 6 * (memory + drafts * of_a_draft) + 2 * base_width * (frequent + row)
        cached = 2 * base.n_layers * base.kv_heads * base.head_width * min(seq_len, 2 * row)
        saved = 4 * (base_width + 20 * width + frequent + seq_len) + 4 * ANCHORS * size / seq_len * (
            (20 + 25 * layers) * width + 4 * frequent + (12 + layers * width // 16) * seq_len
        )
        # A decoding pass reads all of the base's weights however few its rows, so it is far from a product's peak.
        generating = 2 * base.parameters * max(1, 256 / self.answer_batch)
        return Workload(
            parameters=trained,
            hidden_parameters=matrices,
            largest_matrix=max(4 * square, base_width * width),
            vocab_size=frequent,
            width=width,
            layers=layers,
            flops_per_token=training + generating / passes,
            saved_bytes_per_token={2: saved, 4: saved},
            optimizer=self.optimizer,
            low_memory=self.low_memory,
            batch=batch,
            seq_len=seq_len,
            row_tokens=row_tokens,
            serial_passes=1 + round(self.max_new_tokens * batch / self.answer_batch / passes),
            other_weight_bytes=int(4 * (base.parameters + self.answer_batch * cached)),
        )
