"""The dry run's first look at a reward: real answers of the base, marked."""

import dataclasses
import time
from contextlib import closing

import numpy as np
import psutil
import torch

from staticfire.config.console import counted, hushed, say
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.features.rewards.objective import equal_groups
from staticfire.features.rewards.tracking import shown
from staticfire.grading.corpus import stored_functions
from staticfire.grading.flags import PolicyFlags
from staticfire.grading.grader import Grader
from staticfire.grading.rows import PromptRow, StoredRows
from staticfire.models.base import Base, with_weights
from staticfire.models.causal.batched import complete
from staticfire.models.causal.loading import load_model
from staticfire.models.causal.scorer import Scorer
from staticfire.models.saved import family_of
from staticfire.train.config import Trial

MOST_PARAMETERS = 2.5e9
_MOST_GROUPS, _LEAST_GROUPS, _SECONDS = 16, 2, 45.0


def try_rewards(
    base: Base, corpus: Corpus, seq_len: int, policy: PolicyFlags, timeout: float, workspace: Workspace
) -> Trial:
    if (parameters := family_of(base).parameters(base)) > min(MOST_PARAMETERS, psutil.virtual_memory().available / 5):
        return Trial(
            warnings=[
                f"The base has about {parameters / 1e9:.1f}B parameters, too many to answer on this machine, so the "
                "reward has marked only a random model's text. Before a long run, try --steps 5 on the GPU, and "
                "see that `equal_groups` is well under 1."
            ],
            unproven=["that the reward tells the base's answers apart"],
        )
    say("Drawing real answers from the base, and marking them.")
    stored, vocabulary, size = StoredRows(corpus, "train", seq_len), corpus.vocabulary(), policy.generations
    with hushed():
        scorer = Scorer(load_model(with_weights(base).folder, workspace).eval(), seq_len)
    rows: list[PromptRow] = []
    answers, deadline = list[list[int]](), time.monotonic() + _SECONDS
    for place in evenly_spaced(len(stored), _MOST_GROUPS):
        if len(rows) >= _LEAST_GROUPS and time.monotonic() > deadline:
            break
        rows.append(row := stored[place])
        most = min(policy.max_new_tokens, seq_len + 1 - len(row.ids))
        noise_BT = np.random.default_rng(place).random((size, most))
        with torch.no_grad():
            answers += complete(scorer, [row.ids], vocabulary.stop_ids, most, noise_BT, policy.temperature)
    with closing(Grader(stored_functions(corpus), timeout)) as grader:
        marks = grader.mark(rows, answers, vocabulary)

    equal, ranks_B = equal_groups(marks.total_B, size), np.nan_to_num(marks.total_B, nan=-np.inf)
    ends = {"Best": int(ranks_B.argmax()), "Worst": int(np.where(np.isnan(marks.total_B), np.inf, ranks_B).argmin())}
    cut = float(np.mean([answer[-1] not in vocabulary.stop_ids for answer in answers]))
    trial = Trial(
        note=f"The base gave {size} answers to each of {counted(len(rows), 'prompt')}. "
        f"In {int((~equal).sum())} of those groups the rewards differ, and only such a group teaches.",
        samples={
            f"{end} answer": shown(rows[at // size], marks.texts[at], marks.total_B[at]) for end, at in ends.items()
        },
        figures={"groups": len(rows), "equal_groups": float(equal.mean()), "truncated": cut},
    )
    warnings = [
        f"All rewards are equal within each of the {len(rows)} groups that were drawn, so this run may learn nothing. "
        + _why_equal(marks.total_B)
    ] * bool(equal.all())
    warnings += [f"{cut:.0%} of the answers were cut off by --max-new-tokens {policy.max_new_tokens}."] * (cut > 0.5)
    return dataclasses.replace(trial, warnings=warnings)


def _why_equal(rewards_B: "np.typing.NDArray[np.float64]") -> str:
    if np.isnan(rewards_B).all():
        return "The reward returned None for every answer."
    return (
        "Check the reward against the answers shown. If they are all wrong, give partial credit, use easier prompts, "
        "or begin with train_sft. If they are all right, use harder ones."
    )
