"""The decoding settings are flags of the generate stage, and keywords of a model's `generate`."""

import json
import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Text, flag
from staticfire.models.decoding.grammars import (
    MOST_CHARACTERS,
    choices_rule,
    choices_text,
    json_text,
    regex_rule,
    schema_rule,
)
from staticfire.models.decoding.tools import TOOL_CHOICES, Tool, parse_tools

Mode = Literal["ar", "diffusion", "speculative"]
FinishReason = Literal["stop", "length", "tool_calls"]
DEFAULT_NEW_TOKENS = 128
"""The default limit for continuing a text, which has no end of its own."""
USUAL_ANSWER = 512
"""The cache is allocated ahead for this many new tokens. It grows if an answer has more."""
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


def _biases_text(value: object) -> object:
    return ",".join(f"{id_}={bias}" for id_, bias in value.items()) or None if isinstance(value, dict) else value


JsonText = Annotated[str, BeforeValidator(json_text)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class SteeringFlags(Flags):
    """Constraints and penalties."""

    json_schema: JsonText | None = None
    """Answer with JSON that fits this JSON Schema: a file, or the schema itself."""
    regex: Annotated[Text, Field(max_length=MOST_CHARACTERS)] | None = None
    """Answer with text that matches this regular expression as a whole."""
    choices: Annotated[Text, Field(max_length=MOST_CHARACTERS), BeforeValidator(choices_text)] | None = None
    """Answer with one of these texts, as in "yes,no"."""
    frequency_penalty: Penalty = 0.0
    """Lower a token's logit by this much for each time that the answer has had it."""
    presence_penalty: Penalty = 0.0
    """Lower a token's logit by this much once the answer has had it."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Shrink the logit of each token in the prompt or the answer by this factor, as transformers does."""
    logit_bias: Annotated[Text | None, BeforeValidator(_biases_text)] = None
    """Add to the logits of these token ids, from -100 to 100, as in "504=-100,28=2.5"."""
    logprobs: bool = False
    """Give each token's log-probability. Under a constraint, it is among the tokens that were allowed."""
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    """Give this many of the likeliest tokens at each place too."""

    @model_validator(mode="after")
    def _can_be_enforced(self) -> Self:
        if len(given := [flag(name) for name in ("json_schema", "regex", "choices") if getattr(self, name)]) > 1:
            raise ValueError(f"{given[0]} and {given[1]} each decide the answer's form. Give only one.")
        try:
            _ = self.rule, self.biases
        except InputError as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def rule(self) -> str | None:
        """Returns the constraint as a Lark expression."""
        if self.json_schema:
            return schema_rule(json.loads(self.json_schema))
        if self.regex:
            return regex_rule(self.regex)
        return choices_rule(self.choices) if self.choices else None

    @property
    def biases(self) -> dict[int, float]:
        biases = {}
        for pair in (self.logit_bias or "").replace(",", " ").split():
            match = re.fullmatch(r"(\d{1,9})=([-+]?\d+(?:\.\d*)?(?:e-?\d+)?)", pair, re.ASCII)
            if not match or abs(float(match[2])) > 100:
                raise InputError(
                    f"--logit-bias has {pair!r:.40}. Write a token's id, =, and a number from -100 to 100."
                )
            biases[int(match[1])] = float(match[2])
        return biases

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or bool(self.top_logprobs)


class ToolFlags(Flags):
    """Tools."""

    tools: JsonText | None = None
    """The functions that the model may call, as OpenAI's API takes them: a JSON file, or the list itself."""
    tool_choice: Text | None = None
    """auto, required, none, or the name of the function to call. Without it: auto."""
    parallel_tool_calls: bool = True
    """An answer may make several calls."""

    @model_validator(mode="after")
    def _has_the_tools(self) -> Self:
        try:
            names = [tool.name for tool in self.tool_list]
            if self.tools and self.tool_choice not in (None, *TOOL_CHOICES, *names):
                raise InputError(f"There is no tool {self.tool_choice!r}. There are: {', '.join(names)}.")
            for tool in self.tool_list:
                if tool.strict or self.tool_choice in ("required", tool.name):
                    tool.arguments_rule()
        except InputError as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def tool_list(self) -> list[Tool]:
        return parse_tools(self.tools) if self.tools else []

    @property
    def offers_tools(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"


class DecodingFlags(SteeringFlags, ToolFlags):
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
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Sample among the tokens that have at least this share of the likeliest one's probability."""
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
        if self.mode == "diffusion" and (needing := self.needs_left_to_right):
            raise ValueError(f"{needing} needs an answer that is written from left to right. Use --mode ar.")
        return self

    @property
    def needs_left_to_right(self) -> str | None:
        """Returns the first of these flags that depends on the tokens before each new one."""
        neutral = {name: field.default for name, field in SteeringFlags.model_fields.items()} | {"tools": None}
        return next((flag(name) for name, value in neutral.items() if getattr(self, name) != value), None)

    @property
    def forces_calls(self) -> bool:
        """Returns whether a grammar holds the tool calls to their form."""
        is_free = self.tool_choice in (None, "auto") and self.parallel_tool_calls and not self.rule
        return self.offers_tools and (not is_free or any(tool.strict for tool in self.tool_list))
