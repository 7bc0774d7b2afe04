"""Turn text into a tokenizer and token shards."""

import tempfile
from pathlib import Path
from typing import Any

from staticfire.cloud.launch import launch_flags
from staticfire.cloud.paid_calls import PREPARE
from staticfire.cloud.stage import Requirements, register
from staticfire.cloud.workflows import CpuStage
from staticfire.config.flags import Count, Positive
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.preparing import Preparation
from staticfire.costs.prices import Prices
from staticfire.data.flags import DEFAULT_VOCAB_SIZE, DataFlags, SeqLen
from staticfire.data.prepare import prepare_corpus
from staticfire.data.preview import READ_SECONDS, preview_data


class Config(DataFlags):
    """Checks."""

    seq_len: SeqLen = 128
    """Refuse data that has no training window of this many tokens. The shards serve any length."""
    tokens: Count | None = None
    """Of large data, prepare only this many training tokens. Without it: all."""
    max_usd: Positive | None = None
    """On Modal, stop before the command has cost this much. Without it: 2."""
    dry_run: bool = False
    """Check the data and tokenise a sample of it, keeping nothing."""


class PreparedData(Result):
    data: str
    """This is the name to give as --data."""
    folder: str
    fingerprint: str
    vocab_size: int
    dtype: str
    documents: Any
    train_tokens: int
    val_tokens: int

    def lines(self) -> list[str]:
        return [
            f"{self.train_tokens:,} training tokens and {self.val_tokens:,} held out, with a vocabulary of "
            f"{self.vocab_size:,}. Train on them with: --data {self.data}"
        ]


class CheckedData(Result):
    vocab_size: int
    data: Json
    preparation: Preparation | None = None

    def lines(self) -> list[str]:
        count = self.data["train_tokens"]
        tokens = f"{'' if self.data['exact'] else 'about '}{count:,}" if count else "unknown"
        line = f"{self.data['note']} Training tokens: {tokens}, with a vocabulary of {self.vocab_size:,}."
        return [line, *([self.preparation.line()] if self.preparation else [])]


def prepare_data(config: Config, workspace: Workspace) -> PreparedData | CheckedData:
    if config.dry_run:
        with tempfile.TemporaryDirectory(prefix="staticfire-") as folder:
            data = preview_data(config.only_data(), workspace, DEFAULT_VOCAB_SIZE, READ_SECONDS, Path(folder))
        data.require_window(config.seq_len)
        tokens = min(filter(None, [data.train_tokens, config.tokens]), default=None)
        facts = data.vocab_size, False, data.files, config.workers, Prices.load()
        preparation = Preparation.of(tokens * (not data.prepared), *facts) if tokens else None
        return CheckedData(dry_run=True, vocab_size=data.vocab_size, data=data.facts(), preparation=preparation)
    corpus = prepare_corpus(config.only_data(), workspace, DEFAULT_VOCAB_SIZE, config.seq_len, tokens=config.tokens)
    return PreparedData(
        data=corpus.name,
        folder=str(corpus.folder),
        fingerprint=corpus.fingerprint,
        vocab_size=corpus.vocab_size,
        dtype=corpus.meta["dtype"],
        documents=corpus.meta.get("documents"),
        train_tokens=sum(portion.reads[-1].tokens for portion in corpus.portions),
        val_tokens=corpus.val_tokens,
    )


STAGE = register(
    CpuStage(
        name="prepare_data",
        about=__doc__,
        config=Config,
        run=prepare_data,
        result=PreparedData,
        requires=Requirements(PREPARE),
        check=launch_flags,
        recurs=True,
    )
)
