"""How much of large data a run reads: what its target needs, and more when that is raised."""

import math
from collections.abc import Callable

from staticfire.config.console import hushed
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus, Portion
from staticfire.data.further import reads_for_rows, reads_for_tokens
from staticfire.data.prepare import is_tokenized
from staticfire.runs.folder import RunRecord
from staticfire.train.budget import Market
from staticfire.train.config import RunConfig
from staticfire.train.targets import most_steps

SPARE_FOR_SPEED = 2.0
"""Where --budget or --hours sets the target, the machine may prove this much faster than it was estimated to be."""


def with_exact_size(asked: RunConfig, corpus: Corpus, workspace: Workspace) -> Corpus:
    """Reads all of it, if the target is a pass or more over all of it."""
    if not corpus.is_assembled or all(portion.whole for portion in corpus.portions) or is_fixed(asked):
        return corpus
    size = sum(portion.size for portion in corpus.portions)
    with hushed():
        config = asked.for_data(asked.preview_of(corpus))
    targets = [config.target_tokens(config.workload().parameters, each) for each in (size, 2 * size)]
    if targets[0] == targets[1] or (targets[0] or 0) < size:
        return corpus
    return asked.read_further(asked, None, corpus, reads_for_tokens(corpus, None), workspace)


def is_fixed(asked: RunConfig) -> bool:
    """Data that is given as prepared has what it has."""
    return "data" in (given := asked.given()) and is_tokenized(given["data"])


def with_enough_data(
    asked: RunConfig,
    config: RunConfig,
    record: RunRecord,
    corpus: Corpus,
    step: int,
    market: Callable[[], Market],
    workspace: Workspace,
) -> RunRecord:
    """The record of a run at `step`, whose recipe is `config`, with data that lasts until its target."""
    before = list(map(Portion.of, record.sources))
    reads = [portion.reads for portion in before]
    if not all(portion.whole for portion in before):
        work, spare = config.workload(), 1.0
        steps = record.schedule.steps if record.schedule else market().steps(config, record.train_tokens)
        if (config.budget and not record.finishing) or not record.schedule:
            most = most_steps(config, record.train_tokens) if config.budget else math.inf
            spare = max(min(SPARE_FOR_SPEED, most / max(steps, 1)), 1)
        reads = reads_for_rows(corpus, before, step * work.batch, math.ceil(steps) * work.batch, work.seq_len, spare)
    if before and reads != [portion.reads for portion in corpus.portions]:
        corpus = config.read_further(asked, record, corpus, reads, workspace)
        record = record.model_copy(update={"sources": corpus.meta["sources"]})
    return record.model_copy(update={"data_name": corpus.name})
