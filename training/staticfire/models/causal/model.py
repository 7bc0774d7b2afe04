"""A transformers model with its tokenizer, as something that writes and scores text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.rows import TokenRows
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.placement import Where
from staticfire.models.base import find_base, read_about
from staticfire.models.causal import batched
from staticfire.models.causal.loading import load_model, workspace_of
from staticfire.models.causal.network import network_of
from staticfire.models.causal.scorer import Scorer, continue_reading
from staticfire.models.causal.workload import Dimensions, trained_on_answers, trained_seq_len, used_in_4bit
from staticfire.models.decoding.decoders import Canvas, autoregressive
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.network import Network
from staticfire.models.decoding.sampler import Sampler
from staticfire.models.family import ModelFiles
from staticfire.models.language_model import LanguageModel
from staticfire.models.metrics import Nats


@dataclass(frozen=True)
class CausalModel(LanguageModel):
    scorer: Scorer
    vocabulary: Vocabulary
    answers: bool
    seq_len: int
    context: int
    begin_tokens: bool = False
    """Whether it was trained on text with the begin token in front of each document."""

    @classmethod
    def load(cls, folder: Path | str, device: Where = "cpu", workspace: Workspace | None = None) -> "CausalModel":
        """Load a run's model/ folder, or any that transformers or peft saved."""
        workspace = workspace or workspace_of(Path(folder))
        return cls.of(
            ModelFiles(find_base(str(Path(folder).absolute()), workspace), read_about(Path(folder))), device, workspace
        )

    @classmethod
    def of(cls, found: ModelFiles, device: Where, workspace: Workspace) -> "CausalModel":
        model, context = (
            load_model(found.base.folder, workspace, device, used_in_4bit(found)).eval(),
            Dimensions.of(found.base).context,
        )
        rows = trained_on_answers(found), trained_seq_len(found), context, "begin_tokens" in found.about
        return cls(Scorer(model, context), found.vocabulary, *rows)

    def opening(self, text: str) -> list[int]:
        return self.vocabulary.tokenizer.encode(text).ids or [self.vocabulary.special.bos]

    def causal_nats(self, rows: TokenRows, micro_batch: int) -> Nats:
        if self.begin_tokens and rows.end_id is None:
            rows = rows.with_begin_tokens(self.vocabulary.special)
        return self.scorer.nats(rows, micro_batch)

    @torch.no_grad()
    def causal_logits(self, ids: Sequence[int], last: int) -> Tensor:
        return _Reader(self.scorer).logits(ids, last)

    def greedy(
        self,
        prompts: Sequence[Sequence[int]],
        most_tokens: int,
        is_done: Callable[[int, list[int]], bool] = lambda place, answer: False,
    ) -> list[list[int]]:
        room = [min(most_tokens, self.context + 1 - len(prompt)) for prompt in prompts]
        return batched.complete(self.scorer, prompts, self.vocabulary.stop_ids, room, is_done=is_done)

    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        return batched.likelihoods(self.scorer, pairs)

    def network(self) -> Network | None:
        return network_of(self.scorer, self.context)

    def longest_context(self, flags: DecodingFlags) -> tuple[int, bool]:
        return self.context, False

    def require_mode(self, flags: DecodingFlags) -> None:
        if flags.mode != "ar":
            stages = "train_diffusion" + " or a train_drafter" * (flags.mode == "speculative")
            raise InputError(f"--mode {flags.mode} needs a {stages} run. This model is causal: use --mode ar.")

    def decoder(self, sampler: Sampler, context: Sequence[int], count: int, suffix: Sequence[int]) -> Iterator[Canvas]:
        return autoregressive(_Reader(self.scorer), sampler, context, count)


class _Reader:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer = scorer
        self._state: dict[str, Any] = {}
        self._unkept: list[int] = []

    def next_logits(self, ids: Sequence[int]) -> Tensor:
        return self.logits(ids, 1)[0]

    def logits(self, ids: Sequence[int], last: int) -> Tensor:
        model, self._unkept = self._scorer.model, [*self._unkept, *ids]
        with self._scorer.usual_attention():
            ids_1T = torch.tensor([self._unkept], device=model.device)
            logits, self._state = continue_reading(model, ids_1T, self._state, last)
        if self._state:  # a model that keeps none reads all of the text again
            self._unkept = []
        return logits[0]
