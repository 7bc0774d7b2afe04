"""Streamed text is the text that decoding all at once gives."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from staticfire.data.vocabulary import Vocabulary
from staticfire.serving.text import TextStream
from tests.bases import byte_level_tokenizer

TEXT = "the café 🚀🚀 burns  naïve 火箭 fuel\nand then stops"


def sentencepiece():
    """As Llama's: bytes for what it lacks, and no space in front of a text."""
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefhlnoprstuv"]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def vocabulary(request):
    bytewise = request.param == "byte-level"
    return Vocabulary.of(byte_level_tokenizer("llama").backend_tokenizer if bytewise else sentencepiece(), None)


def streamed(stream, ids, at_once=1):
    return [stream.read(ids[:end], last=end >= len(ids)) for end in range(at_once, len(ids) + at_once, at_once)]


@pytest.mark.parametrize("at_once", [1, 3])
def test_no_piece_has_half_a_character(vocabulary, at_once):
    pieces = streamed(TextStream(vocabulary), [*vocabulary.encode(TEXT), vocabulary.special.eos], at_once)
    assert ("".join(pieces), sum(map(bool, pieces)) > 4) == (TEXT, True)


def test_a_continuation_keeps_its_leading_space(vocabulary):
    ids, start = vocabulary.encode("the valve stops"), len(vocabulary.encode("the"))
    assert "".join(streamed(TextStream(vocabulary, after=ids[:start]), ids[start:])) == " valve stops"


@pytest.mark.parametrize("at_once", [1, 4])
def test_every_stop_string_ends_the_text_before_itself(vocabulary, at_once):
    ids = vocabulary.encode(TEXT)
    for start in range(len(TEXT)):
        for stop in (TEXT[start : start + length] for length in (1, 2, 7)):
            stream = TextStream(vocabulary, ["café 🚀!", stop])
            assert ("".join(streamed(stream, ids, at_once)), stream.stopped) == (TEXT[: TEXT.index(stop)], True)
            assert stop not in vocabulary.decode(ids[: stream.tokens - 1]), "no token is counted after the stop"


def test_what_only_begins_like_a_stop_string_comes_out(vocabulary):
    stream = TextStream(vocabulary, ["burns slowly", "stops here"])
    assert ("".join(streamed(stream, vocabulary.encode(TEXT))), stream.stopped) == (TEXT, False)


def test_bytes_that_are_no_text_stream_as_they_decode():
    vocabulary, generator = Vocabulary.of(byte_level_tokenizer("llama").backend_tokenizer, None), random.Random(0)
    for _ in range(200):
        ids = [generator.randrange(300) for _ in range(20)]
        assert "".join(streamed(TextStream(vocabulary), ids)) == vocabulary.decode(ids)


def test_the_markup_that_opens_an_answer_is_never_shown():
    tokenizer = byte_level_tokenizer("llama").backend_tokenizer
    tokenizer.add_special_tokens(["<|channel|>", "<|message|>"])
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' else '' }}"
        "<|message|>{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant' if add_generation_prompt else '' }}"
    )
    vocabulary = Vocabulary.of(tokenizer, None).with_template(template)
    (row,), _ = vocabulary.rows([{"role": "user", "content": "a"}, {"role": "assistant", "content": "the valve"}])
    ids = row.ids[row.scored.index(True) :]
    assert (ids[0], "".join(streamed(TextStream(vocabulary), ids))) == (
        tokenizer.token_to_id("<|channel|>"),
        "the valve",
    )
