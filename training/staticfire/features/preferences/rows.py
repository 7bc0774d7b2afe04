"""Reads the layouts in which a row holds a preference pair: a prompt, a chosen answer and a rejected one."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from staticfire.config.errors import InputError
from staticfire.data.chat.examples import (
    Conversations,
    Example,
    Parsed,
    history_turns,
    template_inputs,
    up_to_last_answer,
)
from staticfire.data.chat.messages import MEDIA_FIELDS, RowReader, is_message
from staticfire.data.chat.sizes import PAIRS
from staticfire.data.chat.template import Turn, in_common, is_scored
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import (
    AFTER_THE_PROMPT,
    CONVERSATIONS,
    PROMPTS,
    RESPONSES,
    Columns,
    Row,
    combined,
    fold,
)

_ADVICE = "--text-field PROMPT+CHOSEN+REJECTED"
_PROMPTS = ("prompt", "question", "instruction", "conversations", "messages")
_OTHER_PROMPTS = tuple(name for name in PROMPTS if name not in _PROMPTS)
"""These columns count as the prompt only where a row has none of `_PROMPTS`."""
_OTHER_LAYOUTS = [
    [["chosen_response", "rejected_response"], ["preferred_output", "non_preferred_output"]],
    combined(RESPONSES, ["rejected_response"]),
    combined(CONVERSATIONS, ["rejected_response", "rejected_messages"]),
]
_MEANINGFUL = ("history", "tools", "functions", "chat_template_kwargs", *MEDIA_FIELDS)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_SAME = "whose chosen and rejected answers are the same"
_IMPLICIT = "have no prompt, so the words that chosen and rejected both begin with are taken as the user's message"


@dataclass(frozen=True)
class Pairs(Conversations):
    """This format reads a pair as the chosen conversation, whose first scored answer carries the `rejected` turns."""

    kind: ClassVar[str] = PAIRS

    def columns(self, flags: DataFlags) -> Columns:
        layout = flags.text_field.split("+") if flags.text_field else ["chosen", "rejected"]
        if not len(set(map(fold, layout))) == len(layout) > 1:
            raise InputError(f"A pair takes two or three different columns. Write {_ADVICE}, or CHOSEN+REJECTED.")
        prompt = [] if layout[2:] else [*_PROMPTS, *AFTER_THE_PROMPT, "system"]
        prompt += _OTHER_PROMPTS if prompt and flags.rules.reads_whole_rows else ()
        others = () if flags.text_field else _OTHER_LAYOUTS
        return Columns([layout], _ADVICE, [*prompt, *_MEANINGFUL], exact_numbers=True, fallbacks=others)

    def parse(self, row: Row, flags: DataFlags) -> list[Example]:
        read = RowReader(row.where, flags)
        cells = list(row.cells.items())
        count = len(self.columns(flags).layouts[0])
        *named, chosen, rejected = cells[:count]
        extra: dict[str, Any] = {fold(name): value for name, value in cells[count:]}
        if isinstance(request := read.parsed(extra.get("input")), dict) and "messages" in request:  # as OpenAI has it
            extra |= {"input": None, "messages": request["messages"], "tools": request.get("tools")}
        for name in _OTHER_PROMPTS:
            if (value := extra.pop(name, None)) and extra.keys() & _PROMPTS:
                read.unused.add(name)
            elif value:
                extra["prompt"] = value
        has_prompt_column = bool(named or extra.keys() & {*_PROMPTS, *AFTER_THE_PROMPT})
        extra = {name: value for name, value in extra.items() if value not in (None, "", [], "[]")}
        read.refuse_media(extra)
        system = read.text("system", extra.pop("system", None))
        opening = history_turns(read, extra.pop("history", None))
        about = template_inputs(read, extra)
        both = [_turns(read, name, value, "assistant") for name, value in (chosen, rejected)]
        if not all(both):
            return Parsed()
        if fold(chosen[0]) in CONVERSATIONS and both[1][0]["role"] == "assistant":  # in place of its last answer
            both[1] = [*both[0][:-1], *both[1]]
        if both[0] == both[1]:
            return Parsed(left_out=_SAME)

        remarks = []
        if all(side[0]["role"] != "assistant" for side in both):
            both = _whole_conversations(read, dict(named) | extra, both)
        elif has_prompt_column or opening:
            prompt = _prompt(read, named, extra, both[0])
            both = [prompt + side for side in both]
        else:
            both = _parted(read, both, row.unused)
            remarks = [_IMPLICIT]
        if both[0][0] != (instructions := {"role": "system", "content": system}):
            opening = [instructions, *opening]
        if not any(turn["role"] == "user" and turn["content"] for turn in opening + both[0]):
            return Parsed()
        pair = _pair(read, *(up_to_last_answer(read, opening + side) for side in both))
        return Parsed(
            [[each[0] | about, *each[1:]] for each in pair], left_out=pair.left_out, unused=read.unused, remarks=remarks
        )


def _turns(read: RowReader, name: str, value: object, role: str) -> list[Turn]:
    """Returns the turns in a cell: messages, one message, a transcript, or else plain text spoken by `role`."""
    parsed = read.parsed(value)
    if (turns := read.conversation(name, [parsed] if is_message(parsed) else value)) is not None:
        return turns
    text = read.text(name, value)
    before, *said = _SPEAKER.split(text)
    if not before and said[:1] == ["Human"] and "Assistant" in said[::2]:
        roles = ["user" if speaker == "Human" else "assistant" for speaker in said[::2]]
        return [{"role": own, "content": read.text(name, part)} for own, part in zip(roles, said[1::2], strict=True)]
    return [{"role": role, "content": text}] if text else []


def _prompt(read: RowReader, named: list[tuple[str, object]], extra: dict[str, Any], chosen: list[Turn]) -> list[Turn]:
    found = {name: turns for name in _PROMPTS if (turns := _asking(read, name, extra.get(name), chosen))}
    if any(turns != next(iter(found.values())) for turns in found.values()):
        raise read.refuse(f"{' and '.join(map(repr, found))} hold different prompts. Choose with {_ADVICE}.")
    prompt = _asking(read, *named[0], chosen) if named else next(iter(found.values()), [])
    for name, value in [*named[1:], *((name, extra.get(name)) for name in AFTER_THE_PROMPT)]:
        if not prompt:
            prompt = _asking(read, name, value, chosen)
        elif (text := read.text(name, value)) and text != prompt[-1]["content"]:
            prompt[-1] = prompt[-1] | {"content": f"{prompt[-1]['content']}\n\n{text}"}
    return prompt


def _asking(read: RowReader, name: str, value: object, chosen: list[Turn]) -> list[Turn]:
    """Returns a prompt's turns, without a final empty assistant turn or a repeat of the chosen answer.

    A transcript ends by calling on the assistant, and some data sets repeat the chosen answer in `messages`.
    """
    turns = _turns(read, name, value, "user")
    for ending in ([{"role": "assistant", "content": ""}], chosen):
        turns = turns[: -len(ending)] if turns[-len(ending) :] == ending else turns
    if turns and turns[-1]["role"] == "assistant":
        raise read.refuse(f"{name!r} ends with an answer. A prompt ends with the message that the pair answers.")
    return turns


def _whole_conversations(read: RowReader, beside: dict[str, Any], both: list[list[Turn]]) -> list[list[Turn]]:
    """Reconciles two whole conversations with a prompt column, which mostly repeats their own prompt.

    Messages that the conversations lack go in front, and other text is unused.
    """
    said = [turn["content"] for turn in both[0]]
    in_front = list[Turn]()
    for name, value in beside.items():
        turns = _turns(read, name, value, "user")
        if not all(turn["content"] in ("", *said) for turn in turns):
            if fold(name) == "prompt" and isinstance(read.parsed(value), list) and turns[-1]["role"] != "user":
                in_front = turns
            else:
                read.unused.add(name)
    return [in_front + side for side in both]


def _parted(read: RowReader, both: list[list[Turn]], others: tuple[str, ...]) -> list[list[Turn]]:
    """Splits off TRL's implicit prompt, which is the common prefix of the two texts, at a word boundary."""
    texts = [side[0]["content"] for side in both]
    shared = re.match(r"(?s)(.*\S)\s", texts[0][: in_common(*texts)])
    if not shared or any(side[0]["role"] != "assistant" for side in both):
        found = f" Its other columns are {', '.join(repr(name[:40]) for name in others[:20])}." if others else ""
        raise read.refuse(
            f"it has no prompt, and chosen and rejected do not begin with the same words.{found} "
            f"Name the prompt's column with {_ADVICE}."
        )
    prompt = {"role": "user", "content": shared[1]}
    return [
        [prompt, side[0] | {"content": side[0]["content"][shared.end() :].lstrip("\n")}, *side[1:]] for side in both
    ]


def _pair(read: RowReader, chosen: Example, rejected: Example) -> Parsed:
    """Builds a pair. The turns that both conversations begin with are the prompt, whose own answers are not scored."""
    if chosen and chosen == rejected:
        return Parsed(left_out=_SAME)
    if (at := in_common(chosen, rejected)) in (len(chosen), len(rejected)):
        return Parsed()
    if not (is_scored(chosen[at]) and is_scored(rejected[at])):
        raise read.refuse(
            f"chosen and rejected first differ in message {at + 1}, which is not a scored answer in both. "
            "A pair is two answers to one prompt."
        )
    prompt = [turn | {"weight": 0} if is_scored(turn) else turn for turn in chosen[:at]]
    return Parsed([[*prompt, chosen[at] | {"rejected": rejected[at:]}, *chosen[at + 1 :]]])
