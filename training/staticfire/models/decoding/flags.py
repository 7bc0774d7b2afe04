"""The decoding settings are flags of the generate stage, and keywords of a model's `generate`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from staticfire.config.flags import Count, Flags, flag

Mode = Literal["ar", "diffusion", "speculative"]
FinishReason = Literal["stop", "length"]
DEFAULT_NEW_TOKENS = 128
"""The default limit for continuing a text, which has no end of its own."""
_LEAST_ANSWER_TOKENS = 1024
_THINKING_TOKENS = 32_768
CPU_SLOTS = 16
MOST_CUDA_SLOTS = 256
"""Beyond this many rows, matmuls are no faster per row, and every answer waits longer for its next token."""


def answer_limit(longest_known: int, thinks: bool) -> int:
    """Returns how many tokens an answer may have by default, given the longest training row or reference.

    It is far beyond any proper answer, and only ends a model that repeats itself. The context may allow fewer.
    """
    return max(2 * longest_known, _THINKING_TOKENS if thinks else _LEAST_ANSWER_TOKENS)


def most_slots(device_type: str) -> int:
    """Returns the default limit on sequences in a batch. A GPU takes fewer if its memory is short."""
    return MOST_CUDA_SLOTS if device_type == "cuda" else CPU_SLOTS


class DecodingFlags(Flags):
    """Decoding."""

    mode: Mode = "ar"
    """Left to right; by unmasking; or left to right with drafts, which needs a drafter or a block run."""
    draft_tokens: Annotated[Count, Field(le=64)] | None = None
    """Verify this many of a drafter's tokens in every pass. Without it: as many as pay, by measurement."""
    max_new_tokens: Count | None = None
    """The most tokens to add. Without it: 128 of a text, and of an answer 1,024 or more, within the context."""
    temperature: Annotated[float, Field(ge=0)] = 0.8
    """0 is greedy."""
    top_k: Count | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    """Sample among the fewest likeliest tokens that have this probability together."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the samples."""
    diffusion_steps: Count | None = None
    """Passes in which to unmask each block, or all of a full-sequence row. Without it: one for each token."""
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    """Instead, unmask in each pass every token of which the model is this sure, and at least one."""
    suffix: str | None = None
    """Fill the gap between the prompt and this text, with --max-new-tokens tokens."""
    chat: bool | None = None
    """Ask the prompt as a user's message, and return the answer. Without it: if the model was trained on answers."""

    @model_validator(mode="after")
    def _fits_the_mode(self) -> Self:
        given = [flag(name) for name in ("diffusion_steps", "threshold", "suffix") if getattr(self, name) is not None]
        if given and self.mode != "diffusion":
            raise ValueError(f"{given[0]} is for --mode diffusion. Add that, or drop it.")
        if self.draft_tokens and self.mode != "speculative":
            raise ValueError("--draft-tokens is for --mode speculative. Add that, or drop it.")
        if self.diffusion_steps and self.threshold:
            raise ValueError("--diffusion-steps and --threshold each decide what a pass unmasks. Give only one.")
        return self
