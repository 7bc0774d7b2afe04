"""The turns of a conversation, and the thinking that an answer may begin with."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

Turn = dict[str, Any]
"""A `role` and its `content`, as in transformers' chat templates.

An answer may have `reasoning_content`, `tool_calls`, and a `weight` of 0, which makes it context only. A tool's reply
may have its `name` and `tool_call_id`. The first turn carries the conversation's `tools` and `chat_template_kwargs`.
In a preference pair, the first scored answer carries under `rejected` the turns that could stand from there on instead.
"""

OPEN_THINKING, CLOSE_THINKING = "<think>", "</think>"
_INLINE = re.compile(rf"(\s*{OPEN_THINKING}|)(.*?)({CLOSE_THINKING}\n*)(.*)", re.DOTALL)


class Answer(NamedTuple):
    """Joined, these are its content with the thinking inline."""

    opening: str
    thinking: str
    closing: str
    text: str

    @classmethod
    def of(cls, turn: Turn, *, may_lack_opening: bool = False) -> "Answer":
        """Where the prompt opens the block, data that such a model wrote has only the closing tag."""
        if thinking := turn.get("reasoning_content"):
            return cls(OPEN_THINKING, f"\n{thinking}\n", f"{CLOSE_THINKING}\n\n", turn["content"])
        if CLOSE_THINKING in turn["content"] and (match := _INLINE.fullmatch(turn["content"])):
            found = cls(*match.groups())
            if found.opening or (may_lack_opening and OPEN_THINKING not in found.thinking):
                return found
        return cls("", "", "", turn["content"])


def is_scored(turn: Turn) -> bool:
    return turn["role"] == "assistant" and turn.get("weight") != 0


def sides(turns: Sequence[Turn]) -> list[Sequence[Turn]]:
    """The conversation, and after it the rejected one if it is a preference pair."""
    return [turns, *([*turns[:at], *turn["rejected"]] for at, turn in enumerate(turns) if "rejected" in turn)]


def has_tools(turns: Sequence[Turn]) -> bool:
    return any(turn["role"] == "tool" or "tool_calls" in turn or "tools" in turn for turn in turns)
