"""The baselines of every router: logistic regression on a frozen encoder, and model-written off-topic queries."""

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
from staticfire.features.routing.rows import ROWS_FILE, TrainingRows, as_answer, plain_query

if TYPE_CHECKING:
    from staticfire.engine.placement import Where
    from staticfire.features.routing.encoder import SentenceEncoder


Baseline = Callable[[Sequence[str]], Scores]
_FITTING = "Fitting the baseline: the frozen encoder, with logistic regression."


def own_baseline(folder: Path, classifiers: Path, device: "Where") -> Baseline:
    """Returns the baseline on the router's encoder before fine-tuning. For notes, it is fitted to the current ones."""
    from staticfire.features.routing.encoder import SentenceEncoder

    encoder = _placed(SentenceEncoder.frozen_of(folder), device)
    if not (notes := stored_notes(classifiers)):
        return _scoring(encoder, read_arrays(classifiers / FROZEN_FILE))
    say(_FITTING)
    targets_R = np.repeat(np.arange(len(notes)), [len(note.passages) for note in notes.values()])
    passages = [each for note in notes.values() for each in note.passages]
    return _scoring(encoder, fit_softmax(encoder.encode(passages), targets_R))


def fitted_baseline(encoder_folder: Path, training: Corpus, slugs: Sequence[str], device: "Where") -> Baseline:
    """Fits a baseline for a router that has no encoder, on the rows that the router was trained on."""
    from staticfire.features.routing.encoder import SentenceEncoder

    say(_FITTING)
    encoder = _placed(SentenceEncoder(encoder_folder), device)
    rows = _training_rows(training, slugs)
    chosen_R, embeddings_RD = frozen_embeddings(encoder, rows)
    return _scoring(encoder, fit_softmax(embeddings_RD, rows.targets_R[chosen_R]))


def _training_rows(corpus: Corpus, slugs: Sequence[str]) -> TrainingRows:
    """Returns the training rows as text. The first release kept only their tokens, which are then decoded."""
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


OFF_TOPIC = """\
Who painted the ceiling of the Sistine Chapel?
how long do giant tortoises live
Is Pluto larger than our moon?
I think the ferns in the hallway have got too much sun.
What is the past tense of to lie?
my knitting keeps curling at the edges
Explain the offside rule to a child.
Why did the Western Roman Empire fall?
good morning, lovely to meet you
Can penguins taste fish?
Write four lines about an autumn river.
the neighbours' cat is on our shed again
Which is heavier, gold or lead?
How do I get candle wax out of a tablecloth?
What key has three sharps?
asdf qwer zxcv
My grandmother used to keep bees.
Are there volcanoes in Antarctica?
How does a knight move in chess?
Prove that the square root of two is irrational.
what do tadpoles eat
I dreamt that I was a lighthouse.
Who wrote Middlemarch?
How deep should tulip bulbs go?
Why is the sea salty but not the rain?
the tent pole snapped in the wind last night
What is the difference between a moth and a butterfly?
How were the stones of Stonehenge moved?
Is it bad luck to see one magpie?
teach me to juggle
My watercolours turn muddy when I mix them.
What do the five Olympic rings stand for?
How many bones are in a human foot?
blue elephants whisper under seven umbrellas
Why do leaves change colour?
Which knot holds best on wet rope?
The mayor opened the new bridge on Tuesday.
Do octopuses sleep?
What did Stoic philosophers believe?
how to sharpen a chisel by hand
When is the next total eclipse of the sun?
I can never remember the words to that sea shanty.
Is a tomato a berry?
What makes a violin sound different from a viola?
How high can a flea jump?
we walked along the canal until it got dark
Where did the potato come from?
What glaze is safe for a clay teapot?
Why do cats purr?
Name a river that flows north.
""".splitlines()
