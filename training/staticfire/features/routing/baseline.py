"""The baseline that every router is compared with: logistic regression on a frozen sentence encoder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from staticfire.config.console import say
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import examples_of
from staticfire.features.routing.folder import FROZEN_FILE
from staticfire.features.routing.linear import Arrays, Scores, fit_softmax, log_probabilities, read_arrays
from staticfire.features.routing.note_index import stored_notes
from staticfire.features.routing.preparing import frozen_embeddings
from staticfire.features.routing.rows import as_answer, plain_query
from staticfire.features.routing.training_rows import ROWS_FILE, TrainingRows

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.features.routing.encoder import SentenceEncoder

Baseline = Callable[[Sequence[str]], Scores]
_FITTING = "Fitting the baseline: the frozen encoder, with logistic regression."


def own_baseline(folder: Path, classifiers: Path, device: "Where") -> Baseline:
    """With the router's encoder as it was before fine-tuning. For notes, it is fitted to them as they are now."""
    from staticfire.features.routing.encoder import SentenceEncoder

    encoder = _placed(SentenceEncoder.frozen_of(folder), device)
    if not (notes := stored_notes(classifiers)):
        return _scoring(encoder, read_arrays(classifiers / FROZEN_FILE))
    say(_FITTING)
    targets_R = np.repeat(np.arange(len(notes)), [len(note.passages) for note in notes.values()])
    passages = [each for note in notes.values() for each in note.passages]
    return _scoring(encoder, fit_softmax(encoder.encode(passages), targets_R))


def fitted_baseline(encoder_folder: Path, training: Corpus, slugs: Sequence[str], device: "Where") -> Baseline:
    """For a router that has no encoder, on the rows that it was trained on."""
    from staticfire.features.routing.encoder import SentenceEncoder

    say(_FITTING)
    encoder, rows = _placed(SentenceEncoder(encoder_folder), device), _training_rows(training, slugs)
    chosen_R, embeddings_RD = frozen_embeddings(encoder, rows)
    return _scoring(encoder, fit_softmax(embeddings_RD, rows.targets_R[chosen_R]))


def _training_rows(corpus: Corpus, slugs: Sequence[str]) -> TrainingRows:
    """The first release kept only their tokens."""
    if (corpus.folder / ROWS_FILE).is_file():
        return TrainingRows.read(corpus.folder)
    vocabulary = corpus.vocabulary()
    by_answer = {(*vocabulary.encode(as_answer(slug)),): slug for slug in slugs}
    rows = [(vocabulary.decode(prompt[1:-1]), by_answer[(*answer[:-1],)]) for prompt, answer in examples_of(corpus)]
    return TrainingRows.of(rows, [], share=0)


def _placed(encoder: "SentenceEncoder", device: "Where") -> "SentenceEncoder":
    from staticfire.engine.placement import Placement

    return encoder.to(Placement.of(device).device)


def _scoring(encoder: "SentenceEncoder", fitted: Arrays) -> Baseline:
    return lambda queries: log_probabilities(encoder.encode(list(map(plain_query, queries))), fitted)
