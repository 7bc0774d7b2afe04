"""A conversation as one row, by the first release's rule. Runs that began under it resume with it.

It takes each answer to end at one and the same token, and refuses a template that rewrites its history.
"""

from collections.abc import Callable, Sequence

from staticfire.config.errors import InputError
from staticfire.data.chat.template import QUOTED, ChatTemplate, Turn

Encoder = Callable[[str], tuple[list[int], list[int]]]
"""Gives the ids of a rendered text, and the character at which each ends."""


def one_row(
    turns: Sequence[Turn], template: ChatTemplate, encode: Encoder, end_id: int
) -> tuple[list[int], list[bool]]:
    text = template.as_given(turns, False)
    ids, ends = encode(text)
    scored = [False] * len(ids)
    for index in (index for index, turn in enumerate(turns) if turn["role"] == "assistant"):
        before = template.as_given(turns[:index], True)
        if not text.startswith(before):
            raise InputError(
                "The model's chat template writes a prompt differently once it is answered, so the conversation "
                "is not one row. Vocabulary.rows gives its rows."
            )
        start = len(before.replace(QUOTED, ""))
        first = next((at for at, end in enumerate(ends) if end > start), len(ids))
        if end_id in ids[first:]:
            last = ids.index(end_id, first)
        else:  # the template has no end token, and the model must learn one
            end = len(template.as_given(turns[: index + 1], False).replace(QUOTED, ""))
            last = sum(token_end <= end for token_end in ends)
            ids[last:last] = [end_id]
            ends[last:last] = [end]
            scored[last:last] = [True]
        scored[first : last + 1] = [True] * (last + 1 - first)
    length = len(scored) - scored[::-1].index(True)
    return ids[:length], scored[:length]
