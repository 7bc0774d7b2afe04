"""Rows as the model will see them, for the dry run."""

import itertools

from staticfire.data.chat.sizes import PAIRS
from staticfire.data.corpus.folder import Corpus

OPEN_MARK, CLOSE_MARK = "⟦", "⟧"
_LONGEST_STRETCH = 400


def marked_rows(corpus: Corpus, seq_len: int, count: int = 2) -> list[str]:
    """The first training row and the one with the most to it, with what is scored between marks.

    Of preference pairs, it gives both rows of the first.
    """
    sizes, tokenizer, rows = corpus.sizes("train"), corpus.tokenizer(), []
    kept, starts = sizes.kept(seq_len), (sizes.lengths + 1).cumsum() - sizes.lengths - 1
    longest = kept[sizes.kept_lengths(seq_len).argmax()]
    titles = dict.fromkeys(list(dict.fromkeys([kept[0], longest, *kept[:count]]))[:count], "")
    if corpus.examples == PAIRS:
        titles = {kept[0]: "Chosen, which becomes more likely:\n", kept[1]: "Rejected, which becomes less likely:\n"}
    for index, title in titles.items():
        span = int(starts[index]), 1 + min(int(sizes.lengths[index]), seq_len)
        ids, scored = corpus.stream("train").read(*span).tolist(), corpus.scored("train").read(*span).tolist()
        text, end, before = title, 0, ""
        for is_scored, stretch in itertools.groupby(scored):
            # Decoded with what precedes it, because some tokenizers drop a leading space.
            so_far = tokenizer.decode(ids[: (end := end + len(list(stretch)))], skip_special_tokens=False)
            part, before = _shortened(so_far[len(before) :]), so_far
            text += f"{OPEN_MARK}{part}{CLOSE_MARK}" if is_scored else part
        rows.append(text + f" [cut at {seq_len:,} tokens]" * bool(sizes.lengths[index] > seq_len))
    return rows


def _shortened(text: str) -> str:
    if len(text) <= 2 * _LONGEST_STRETCH:
        return text
    return f"{text[:_LONGEST_STRETCH]}[{len(text) - 2 * _LONGEST_STRETCH:,} more characters]{text[-_LONGEST_STRETCH:]}"
