"""These rules say how each release read data files. A run keeps its rules, so that it resumes on the same tokens.

A reader that comes to give other tokens for a file which it accepted before needs a new switch here, and a new number.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.migrations.runs import FIRST_METHOD


@dataclass(frozen=True)
class Rules:
    """Each switch is one change in how data is read. All are on today; an earlier release has the later ones off."""

    number: int = 3

    # Since number 2.
    knows_folders: bool = True
    """Splits, descriptions, source code and installed packages are told apart, and there are more formats."""
    keeps_indentation: bool = True
    checks_cells: bool = True
    """A NUL character is refused, and so is a quote that joins the rows of a TSV file."""
    names_classes: bool = True
    reads_tools_and_thinking: bool = True
    follows_the_template: bool = True
    """A conversation becomes several rows where its template rewrites the history."""
    reads_in_pieces: bool = True

    # Since number 3.
    checks_folder_names: bool = True
    """A word in a name does not alone make a split, a page does not make source code, and partitions are columns."""
    reads_tables_as_shown: bool = True
    """Table readers heed number formats, merged cells, hidden sheets, 32-bit floats, titles and repeated headers."""
    reads_whole_rows: bool = True
    """Lists in cells, a prompt's context, parallel calls and nested answers are read. What is ambiguous is refused."""
    separates_relatives: bool = True
    """Conversations that open alike are held out together, and what one source holds out, all do."""
    samples_whole_files: bool = True
    drops_cut_pairs: bool = True
    heeds_all_ends: bool = True
    """An answer that is drawn in training stops at any end token of the base's generation config."""

    def key(self, *flags: object) -> list[object]:
        """Returns what the rules add to the key of prepared data, with the flags added after the first release."""
        return [] if self.number == 1 else [self.number, *flags]

    def knows(self, flags: Json) -> bool:
        """Returns whether the release with these rules had all these flags."""
        return self.number > 1 or not any(map(flags.get, ("mix", "verbatim", "skip_bad_rows", "chat_template")))

    def implied_flags(self, stage: str) -> Json:
        """Returns the data flags that a stage has gained since this release, set to reproduce its behaviour."""
        later: Json = {"train_router": {"calibration_share": 0.0}, "train_strategist": FIRST_METHOD}
        return later.get(stage, {}) if self.number == 1 else {}


TODAY = Rules()
_SECOND = Rules(
    number=2,
    checks_folder_names=False,
    reads_tables_as_shown=False,
    reads_whole_rows=False,
    separates_relatives=False,
    samples_whole_files=False,
    drops_cut_pairs=False,
    heeds_all_ends=False,
)
_FIRST = replace(
    _SECOND,
    number=1,
    knows_folders=False,
    keeps_indentation=False,
    checks_cells=False,
    names_classes=False,
    reads_tools_and_thinking=False,
    follows_the_template=False,
    reads_in_pieces=False,
)
RULES = {rules.number: rules for rules in (_FIRST, _SECOND, TODAY)}

_FIRST_ENDINGS = (
    *(".txt", ".text", ".rst", ".md", ".markdown"),
    *(".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"),
)


def first_ending(path: PurePath) -> str:
    """Returns the ending that told the first release a file's format, if it knew that one."""
    ending = PurePath(path.name.lower().removesuffix(".gz")).suffix
    return ending if ending in _FIRST_ENDINGS else ""


def first_row(
    turns: Sequence[dict[str, Any]],
    render: Callable[[Sequence[dict[str, Any]], bool], str],
    encode: Callable[[str], tuple[list[int], list[int]]],
    end_id: int,
    quoted: str,
) -> tuple[list[int], list[bool]]:
    """Makes one row of a conversation, as the first release did. Every answer ends at the same token.

    `encode` gives the ids of a rendered text and the character at which each ends. It leaves out the mark `quoted`.
    """
    text = render(turns, False)
    ids, ends = encode(text)
    scored = [False] * len(ids)
    for index in (index for index, turn in enumerate(turns) if turn["role"] == "assistant"):
        before = render(turns[:index], True)
        if not text.startswith(before):
            raise InputError("The model's chat template writes a prompt differently once it is answered. Use --fresh.")
        start = len(before.replace(quoted, ""))
        first = next((at for at, end in enumerate(ends) if end > start), len(ids))
        if end_id in ids[first:]:
            last = ids.index(end_id, first)
        else:  # the template has no end token, and the model must learn one
            end = len(render(turns[: index + 1], False).replace(quoted, ""))
            last = sum(token_end <= end for token_end in ends)
            ids[last:last] = [end_id]
            ends[last:last] = [end]
            scored[last:last] = [True]
        scored[first : last + 1] = [True] * (last + 1 - first)
    length = len(scored) - scored[::-1].index(True)
    return ids[:length], scored[:length]
