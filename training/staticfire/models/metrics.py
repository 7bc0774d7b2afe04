"""Turns the losses of held-out rows, in nats, into bits per byte, loss and perplexity. This needs no torch."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from staticfire.config.results import of_source
from staticfire.config.storage import Json
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import TokenRows
from staticfire.data.tokenizer import count_bytes

Nats = NDArray[np.float64]
"""An array of this type holds the summed loss of each row."""

_UNIGRAM_TOKENS = 50_000_000


def held_out_metrics(nats: Mapping[str, Nats], rows: TokenRows, tokenizer: Tokenizer) -> dict[str, float]:
    scored = rows.tokens_BT[rows.scored_BT].tolist()
    size = max(count_bytes(tokenizer, scored), 1)
    per_byte = {f"{name}_bits_per_byte": float(row.sum()) / size / math.log(2) for name, row in nats.items()}
    found = per_byte | {f"{name}_val_loss": float(row.sum()) / len(scored) for name, row in nats.items()}
    for label, own in rows.by_source().items():
        figures = held_out_metrics({name: row[own] for name, row in nats.items()}, rows[own], tokenizer)
        found |= {of_source(name, label): figures[name] for name in per_byte}
    return found


def scored_bytes(rows: TokenRows, tokenizer: Tokenizer) -> NDArray[np.int64]:
    pairs = zip(rows.tokens_BT, rows.scored_BT, strict=True)
    return np.array([count_bytes(tokenizer, tokens[scored].tolist()) for tokens, scored in pairs])


def figures(nats: Nats, tokens: NDArray[np.int64], sizes: NDArray[np.int64]) -> Json:
    """Returns the metrics with standard errors, which treat rows, not tokens, as independent and so need two rows."""
    loss, loss_error = _ratio(nats, tokens)
    bits, bits_error = _ratio(nats / math.log(2), sizes)
    perplexity = math.exp(min(loss, 700))
    return {
        "bits_per_byte": bits,
        "bits_per_byte_se": bits_error,
        "perplexity": perplexity,
        "perplexity_se": loss_error and perplexity * loss_error,
        "loss": loss,
        "loss_se": loss_error,
    }


def unigram_nats(rows: TokenRows, vocab_size: int, training: Corpus | None) -> Nats:
    """Returns each row's loss under a unigram model fitted on the training data, or else on these rows."""
    if training is None:
        counts = np.bincount(rows.tokens_BT[rows.scored_BT], minlength=vocab_size).astype(float)
    else:
        stream = training.stream("train")
        counts = np.zeros(vocab_size)
        piece = 1_000_000
        for start in range(0, len(stream), max(piece, len(stream) * piece // _UNIGRAM_TOKENS)):
            length = min(piece, len(stream) - start)
            scored = training.scored("train").read(start, length) if training.examples else None
            counts += np.bincount(stream.read(start, length), scored, vocab_size)
        # Unseen tokens share as many counts as there are distinct seen ones (Witten-Bell smoothing).
        counts += np.count_nonzero(counts) / vocab_size
    odds_BT = np.where(rows.scored_BT, counts[rows.tokens_BT * rows.scored_BT] / counts.sum(), 1)
    return -np.log(odds_BT).sum(1)


def _ratio(above: Nats, below: NDArray[np.int64]) -> tuple[float, float | None]:
    count = len(above)
    total = max(int(below.sum()), 1)
    ratio = float(above.sum()) / total
    return ratio, math.sqrt(np.square(above - ratio * below).sum() * count / (count - 1)) / total if count > 1 else None
