"""The teacher: its answers to prompts, and its distribution at each token of any answer.

Shapes: S scored tokens, X the teacher's width or else its vocabulary, V the vocabulary that both models have.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from staticfire.config.errors import InputError
from staticfire.data.corpus.rows import TokenRows
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.task import Share
from staticfire.grading.rows import PromptRow
from staticfire.models.causal.model import CausalModel
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.language_model import LanguageModel

Pair = tuple[Sequence[int], Sequence[int]]
"""A prompt and its answer."""
_LOWEST_LOGIT = -1e4
"""This stands for a token that the teacher never writes, where minus infinity would make the loss NaN."""


class Teacher:
    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._scorer = model.scorer if isinstance(model, CausalModel) else None
        self._head_VD = (
            self._scorer.model.get_output_embeddings().weight if self._scorer and self._scorer.fused else None
        )
        self.context = model.longest_context(DecodingFlags())[0]

    @property
    def has_states_when_decoding(self) -> bool:
        """Returns whether writing an answer gives its `states` too, so that no pass need be made for them."""
        return self._head_VD is not None and self.model.prepared_network is not None

    def prompt(self, row: PromptRow) -> list[int]:
        """Returns a row's prompt in the teacher's own chat template."""
        try:
            return self.model.checked(row.conversation, DecodingFlags())[0]
        except InputError as error:
            raise InputError(f"{row.where}, for the teacher: {error}") from None

    @torch.no_grad()
    def states(self, pairs: Sequence[Pair]) -> Tensor:
        """Returns each answer token's hidden state for `logits`, or its logits if the head is no plain product."""
        if not (scorer := self._scorer):
            return torch.cat([self.model.causal_logits([*one, *other[:-1]], len(other)) for one, other in pairs])
        (batch,) = scorer.batches(TokenRows.of(pairs), Share(len(pairs)))
        batch = scorer.on_device(batch)
        states_SX = scorer.hidden(batch) if scorer.fused else scorer.logits(batch)
        return states_SX[batch.rows_S.argsort(stable=True)]

    def logits(self, states_SX: Tensor, vocab_size: int) -> Tensor:
        if self._head_VD is None:
            return states_SX[:, :vocab_size].clamp(min=_LOWEST_LOGIT)
        return F.linear(states_SX.to(self._head_VD.dtype), self._head_VD[:vocab_size].detach())


def in_students_tokens(answer: Sequence[int], teacher: Vocabulary, student: Vocabulary) -> list[int]:
    """Returns the teacher's text in other tokens. An answer that was cut off gets no end token."""
    ended = answer[-1] in teacher.stop_ids
    ids = student.encode_answer(teacher.decode(answer[: len(answer) - ended]))
    return [*ids, student.end_of_answer] if ended else ids
