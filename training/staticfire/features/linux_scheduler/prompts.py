"""States and actions as the models read and write them. A digit is a token, so numbers are kept short.

Shapes: N states, F features, D features of a prompt.
"""

import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from staticfire.data.chat.template import Turn
from staticfire.data.vocabulary import Vocabulary
from staticfire.features.linux_scheduler.transitions import (
    COUNTERS,
    FEATURES,
    LARGEST_LOG,
    Numbers,
    logged,
    plain,
    symlog,
)

ACTIONS = np.arange(-10, 11) / 10
_LETTERS = dict(zip(string.ascii_uppercase, ACTIONS.tolist(), strict=False))
# What seldom changes comes first, because rows that begin alike share those tokens.
_ORDER = [
    FEATURES.index(n) for n in ("cpus", "cpu", "prio", "sprio", "nprio", "migr", "vrt", "exec_ns", "csw", "wt_us")
]
_NUMBER = r"([-+]?[0-9]{1,20}(?:\.[0-9]+)?)"
_OUTCOME = re.compile(" ".join(f"{FEATURES[at]} {_NUMBER}" for at in _ORDER) + f"(?: others {_NUMBER})?")


def state_text(state_F: Numbers, counter_digits: int = 3) -> str:
    return " ".join(f"{FEATURES[at]} {_short(state_F[at], counter_digits if at in COUNTERS else 3)}" for at in _ORDER)


def action_text(action: float) -> str:
    return f"{round(action, 2) + 0.0:+.2f}"  # adding 0.0 turns -0.0 into 0.0


def parse_action(text: str) -> float | None:
    """Returns the number, in range or not, if the answer is one number and nothing else."""
    return float(match[1]) if (match := re.fullmatch(_NUMBER, text.strip())) else None


def asking_action(state_F: Numbers) -> list[Turn]:
    return [{"role": "user", "content": state_text(state_F)}]


def asking_outcome(state_F: Numbers, action: float) -> list[Turn]:
    return [{"role": "user", "content": f"{state_text(state_F)} action {action_text(action)}"}]


def answered(turns: list[Turn], answer: str) -> list[Turn]:
    return [*turns, {"role": "assistant", "content": answer}]


def outcome_text(state_F: Numbers, next_F: Numbers, others: float | None) -> str:
    """Returns the next state as text. A counter is the log of its change, which the log of its total would not show."""
    written = next_F.copy()
    written[COUNTERS] = symlog((plain(next_F) - plain(state_F))[COUNTERS].round())
    return state_text(written, counter_digits=4) + ("" if others is None else f" others {_short(others, 3)}")


def parse_outcome(state_F: Numbers, text: str) -> tuple[Numbers, float | None] | None:
    """Returns the next state and any change in the other tasks' wait, or None if the answer does not parse."""
    if not (match := _OUTCOME.fullmatch(text.strip())):
        return None
    *numbers, others = match.groups()
    written = np.empty(len(FEATURES))
    written[_ORDER] = list(map(float, numbers))
    if np.abs(written[COUNTERS]).max() > LARGEST_LOG:
        return None
    values = plain(written)
    values[COUNTERS] += plain(state_F)[COUNTERS]
    return logged(values), float(others) if others else None


class Prompt:
    """How a strategist is asked, and how it answers. This one writes all ten numbers, and the action as a number."""

    def asking(self, state_F: Numbers) -> list[Turn]:
        return asking_action(state_F)

    def answer(self, action: float) -> str:
        return action_text(action)

    def answer_ids(self, vocabulary: Vocabulary, action: float) -> list[int]:
        return [*vocabulary.encode(self.answer(action)), vocabulary.end_of_answer]

    def parse(self, text: str) -> float | None:
        return parse_action(text)

    def numbers(self, texts: Sequence[str]) -> Numbers:
        """Returns the answers as numbers, with NaN where one does not parse."""
        return np.array(list(map(self.parse, texts)), float)


NUMBERS = Prompt()
_MARK = "staticfire strategist"


@dataclass(frozen=True)
class DecilePrompt(Prompt):
    """A prompt of a few features' names and a digit for each: "csw wt_us:73". The answer is a letter: A is -1, U 1."""

    edges: dict[str, list[float]]
    """A feature's digit is the number of its edges that it exceeds."""

    def digits(self, states_NF: Numbers) -> NDArray[np.intp]:
        return np.column_stack([np.searchsorted(e, states_NF[:, FEATURES.index(n)]) for n, e in self.edges.items()])

    def asking(self, state_F: Numbers) -> list[Turn]:
        digits = "".join(map(str, self.digits(state_F[None])[0]))
        return [{"role": "user", "content": f"{' '.join(self.edges)}:{digits}"}]

    def answer(self, action: float) -> str:
        return min(_LETTERS, key=lambda letter: abs(_LETTERS[letter] - action))

    def answer_ids(self, vocabulary: Vocabulary, action: float) -> list[int]:
        own = vocabulary.tokenizer.token_to_id(letter := self.answer(action))  # `encode` may put a space in front
        return vocabulary.encode(letter)[-1:] if own is None else [own]

    def parse(self, text: str) -> float | None:
        return _LETTERS.get(text.strip())

    def template(self, window_ms: float | None) -> str:
        """Returns a chat template that adds no token after the state. A GGUF file carries it, and needs no other."""
        facts = json.dumps({"deciles": self.edges, "window_ms": window_ms})
        return (
            f"{{# {_MARK} {facts} #}}{{{{ bos_token }}}}"
            "{% for message in messages %}{{ message['content'] }}"
            "{{ eos_token if message['role'] == 'assistant' else '' }}{% endfor %}"
        )


def of_template(template: str) -> tuple[Prompt, float | None]:
    """Returns the prompt and the window of the strategist that has this chat template."""
    if not (match := re.search(f"{{# {_MARK} (.*?) #}}", template)):
        return NUMBERS, None
    facts = json.loads(match[1])
    return DecilePrompt(facts["deciles"]), facts["window_ms"]


def decile_edges(values_N: Numbers) -> list[float]:
    """Returns the deciles' edges, each halfway between two values. Where many are equal, there are fewer than nine."""
    distinct = np.unique(values_N)
    below = np.searchsorted(distinct, np.quantile(values_N, np.arange(1, 10) / 10, method="lower"))
    below = np.unique(below.clip(max=len(distinct) - 2)) if len(distinct) > 1 else below[:0]
    return ((distinct[below] + distinct[below + 1]) / 2).tolist()


def _short(value: float, digits: int) -> str:
    return np.format_float_positional(round(float(value), 6) + 0.0, digits, fractional=False, trim="-")
