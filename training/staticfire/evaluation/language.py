"""Computes a language model's held-out metrics, and a hybrid model's trade of quality for tokens per pass."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from staticfire.config.console import say, warn
from staticfire.config.storage import Json
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import TokenRows, evenly_spaced, rows_of
from staticfire.evaluation.intervals import Interval
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.language_model import LanguageModel
from staticfire.models.metrics import Nats, figures, scored_bytes, unigram_nats

_NORMAL_QUANTILE = 1.96
_DRAFTING_PROMPTS = 16
_DRAFTING_TOKENS = 48


class RowLosses(NamedTuple):
    """Each scored row's loss and bytes, by the causal mode, or by diffusion in a model that has no other."""

    nats: Nats
    sizes: NDArray[np.int64]

    @classmethod
    def of(
        cls, model: LanguageModel, data: Corpus, seq_len: int, most_tokens: int, micro_batch: int | None
    ) -> "RowLosses":
        seq_len = min(seq_len, model.longest_context(DecodingFlags())[0])
        rows = rows_of(data, seq_len).held_out(most_tokens)
        micro_batch = micro_batch or -(-4096 // seq_len)
        if model.default_mode == "diffusion":
            nats = next(model.diffusion_nats(rows, micro_batch, most_tokens))[1]
        else:
            nats = model.causal_nats(rows, micro_batch)
        return cls(nats, scored_bytes(rows, model.vocabulary.tokenizer))

    def compared(self, rival: "RowLosses") -> tuple[Json, Interval | None]:
        """Returns the difference in bits per byte. Its interval is paired, unless the tokenizers cut other rows."""
        own, theirs = (figures(each.nats, each.sizes, each.sizes) for each in (self, rival))
        difference = own["bits_per_byte"] - theirs["bits_per_byte"]
        errors = [own["bits_per_byte_se"], theirs["bits_per_byte_se"]]
        if np.array_equal(self.sizes, rival.sizes):
            errors = [figures(self.nats - rival.nats, self.sizes, self.sizes)["bits_per_byte_se"]]
        half = None if None in errors else _NORMAL_QUANTILE * math.hypot(*errors)
        metrics = {"against_bits_per_byte": theirs["bits_per_byte"], "difference": difference}
        return metrics, None if half is None else (difference - half, difference + half)


def language_figures(
    model: LanguageModel, data: Corpus, training: Corpus | None, most_tokens: int, micro_batch: int | None
) -> tuple[Json, RowLosses]:
    if data.examples:
        examples = data.sizes("val")
        examples.require_scored(model.seq_len, "held-out")
        if warning := examples.warning(model.seq_len, adjustable=False):
            warn(warning)
    rows = rows_of(data, model.seq_len).held_out(most_tokens)
    tokens = rows.scored_BT.sum(1)
    sizes = scored_bytes(rows, model.vocabulary.tokenizer)
    of = functools.partial(figures, tokens=tokens, sizes=sizes)
    micro_batch = micro_batch or -(-4096 // model.seq_len)
    say(f"Scoring {int(tokens.sum()):,} tokens in {len(rows):,} row(s).")
    objectives = dict[str, Json]()
    curve = list[Json]()
    losses = []

    def point(mode: str, tokens_per_pass: float, quality: Json) -> Json:
        quality = {name: quality[name] for name in ("bits_per_byte", "bits_per_byte_se")}
        return {"mode": mode, "tokens_per_pass": tokens_per_pass} | quality

    if model.default_mode != "diffusion":  # only a model with no causal mode defaults to diffusion
        losses.append(model.causal_nats(rows, micro_batch))
        objectives["ar"] = of(losses[0])
    drafting = None
    causal = [point("ar", 1, quality) for quality in objectives.values()]
    for per_pass, nats in model.diffusion_nats(rows, micro_batch, most_tokens):
        losses.append(nats)
        objectives.setdefault("diffusion", of(nats))
        curve = [*(curve or causal), point("diffusion", per_pass, of(nats))]
    if model.drafts:
        say("Decoding speculatively.")
        drafting = {"greedy": _drafting(model, rows, 0.0), "sampled": _drafting(model, rows, 1.0)}
        curve.append(point("speculative", drafting["sampled"], objectives["ar"]))
    objectives["unigram"] = of(unigram_nats(rows, model.vocabulary.size, training))
    facts = {
        "rows": len(rows),
        "tokens": int(tokens.sum()),
        "bytes": int(sizes.sum()),
        "metrics": {f"{name}_{key}": value for name, each in objectives.items() for key, value in each.items()},
        "upper_bounds": ["diffusion"] if "diffusion" in objectives else [],
        "unigram_fitted_on": "the training data" if training else "the scored text itself",
        "curve": curve,
        "speculative_tokens_per_pass": drafting,
    }
    return facts, RowLosses(losses[0], sizes)


def held_out_prompts(rows: TokenRows, count: int) -> list[list[int]]:
    """Returns prompts from evenly spaced rows: an example's prompt, or the first quarter of a window of text."""
    chosen = evenly_spaced(len(rows), count)
    if rows.end_id is not None:
        return [rows.prompt(row) for row in chosen]
    inputs_BT = rows.inputs_BT
    lengths_B = rows.lengths_B
    return [inputs_BT[row, : 1 + lengths_B[row] // 4].tolist() for row in chosen]


def _drafting(model: LanguageModel, rows: TokenRows, temperature: float) -> float:
    tokens = passes = 0
    for seed, prompt in enumerate(held_out_prompts(rows, _DRAFTING_PROMPTS)):
        flags = DecodingFlags(mode="speculative", temperature=temperature, max_new_tokens=_DRAFTING_TOKENS, seed=seed)
        ids, count = model.continuation(prompt, flags)
        tokens += len(ids)
        passes += count
    return tokens / passes
