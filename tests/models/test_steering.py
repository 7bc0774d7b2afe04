"""Constraints, penalties and log-probabilities in the one decoding engine."""

import json
import math
import re

import jsonschema
import pydantic
import pytest
import torch
import transformers

import staticfire
from staticfire.config.errors import InputError
from staticfire.config.flags import build_config
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.sampler import Sampler
from tests.bases import refusal, stage
from tests.models.test_batcher import base, causal, hybrid, together  # noqa: F401
from tests.running import ROOT

# ruff: noqa: F811 - `base` is a fixture
NOTE = {"type": "string", "maxLength": 6}
SCHEMAS = [
    {
        "type": "object",
        "properties": {
            "größe": {"enum": ["klein", "größer", "巨大", 'a"b\\c', None]},
            "count": {"type": "integer", "minimum": -3, "maximum": 120},
            "inner": {
                "type": "object",
                "properties": {"ok": {"type": "boolean"}},
                "required": ["ok"],
                "additionalProperties": False,
            },
        },
        "required": ["größe", "count", "inner"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5}, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [NOTE | {"minLength": 2}, {"const": "🚀"}], "items": False, "minItems": 2},
    {"anyOf": [{"type": "string", "pattern": "^[α-ω]{2,4}$"}, {"type": "string", "format": "date"}]},
    {
        "$defs": {"tree": {"anyOf": [NOTE, {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}]}},
        "$ref": "#/$defs/tree",
    },
]


def test_five_hundred_sampled_answers_that_stop_are_valid_by_jsonschema(base):
    model = causal(base)
    stopped = 0
    for schema in SCHEMAS:
        answers = model.generate_many(["the rocket"] * 120, batch=120, json_schema=schema, temperature=1.5)
        for answer in answers:
            if answer.finish_reason == "stop":
                jsonschema.validate(json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker())
                stopped += 1
        assert len({answer.text for answer in answers}) > 30
    assert stopped >= 500


@pytest.mark.parametrize("kind", ["llama", "gemma2", "hybrid"])
def test_patterns_and_choices_hold_on_every_cache_and_a_cut_answer_says_length(kind, base):
    model = hybrid(base) if kind == "hybrid" else causal(base, kind, head_dim=8)
    for pattern in (r"\d{2}/\d{2}", r"^(é|ü\n)+x$"):
        answers = model.generate_many(["a"] * 6, regex=pattern, chat=True)
        assert all(re.fullmatch(pattern, each.text) for each in answers if each.finish_reason == "stop")
        assert any(each.finish_reason == "stop" for each in answers)
    for choices in ('yes, "no, never", 是', ["yes", "no, never", "是"]):
        answers = model.generate_many(["a"] * 40, choices=choices, temperature=5)
        assert {each.completion for each in answers} == {"yes", "no, never", "是"}
    assert model.generate("a", json_schema=SCHEMAS[0], max_new_tokens=5).finish_reason == "length"


def test_steered_and_free_requests_share_a_batch_and_each_gets_its_own_text(base):
    model = causal(base)
    settings = [{}, {"json_schema": SCHEMAS[0]}, {"repetition_penalty": 1.7, "temperature": 0}, {"regex": "[a-c]+"}]
    settings += [{"logit_bias": {40: 6}, "min_p": 0.2}, {"frequency_penalty": 2, "top_logprobs": 3}, {"temperature": 0}]
    asked = [([1, 5 + at, 9], DecodingFlags(max_new_tokens=20, seed=at, **each)) for at, each in enumerate(settings)]
    assert together(model, asked, slots=5) == [together(model, [each])[0] for each in asked]


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_drafter_stays_lossless_under_constraints_and_penalties(temperature):
    model = staticfire.load(ROOT / "tests" / "stored_models" / "drafter_v1")
    saved = 0
    for steering in (
        {"regex": "the valve [a-z ]{3,9}"},
        {"choices": "the pump,the valve"},
        {"json_schema": SCHEMAS[1]},
        {"frequency_penalty": 2, "top_logprobs": 2},
    ):
        settings = {"temperature": temperature, "max_new_tokens": 24} | steering
        plain = model.generate_many(["the rocket"] * 5, **settings)
        drafted = model.generate_many(["the rocket"] * 5, mode="speculative", draft_tokens=4, **settings)
        assert [each.ids for each in drafted] == [each.ids for each in plain]
        saved += sum(one.forward_passes - other.forward_passes for one, other in zip(plain, drafted, strict=True))
    assert saved > 0


def test_penalties_and_biases_are_those_of_transformers_and_of_openai(base):
    model = causal(base)
    settings = {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.4,
        "presence_penalty": -0.7,
        "logit_bias": "50=2.5,60=-100",
    }
    context, expected = [1, 50, 7, 7], []
    while len(expected) < 25 and 2 not in expected:
        text = torch.tensor([context + expected])
        logits = transformers.RepetitionPenaltyLogitsProcessor(1.3)(text, model.causal_logits(text[0].tolist(), 1))[0]
        counts = torch.tensor(expected, dtype=torch.int64).bincount(minlength=len(logits))
        logits += -0.4 * counts + 0.7 * (counts > 0)
        logits[[50, 60]] += torch.tensor([2.5, -100])
        logits[model.vocabulary.unspeakable()] = -torch.inf
        expected.append(int(logits.argmax()))
    flags = DecodingFlags(temperature=0, max_new_tokens=25)
    assert (
        together(model, [(context, DecodingFlags(**flags.given() | settings))])
        == [expected]
        != together(model, [(context, flags)])
    )


def test_min_p_is_that_of_transformers():
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)) * 2
    expected = transformers.MinPLogitsWarper(0.2)(None, logits / 0.7).softmax(-1).double()
    torch.testing.assert_close(
        Sampler(DecodingFlags(temperature=0.7, min_p=0.2), []).distribution(logits), expected, atol=1e-6, rtol=0
    )


def test_logprobs_are_the_models_own_and_under_choices_they_sum_to_one(base):
    model = causal(base)
    answer = model.generate("the rocket", top_logprobs=3, max_new_tokens=6, temperature=2, frequency_penalty=1)
    context = model.checked("the rocket", DecodingFlags())[0]
    expected = model.causal_logits(context + answer.ids[:-1], 6).log_softmax(-1)
    for entry, id_, row in zip(answer.logprobs, answer.ids, expected, strict=True):
        assert entry["logprob"] == pytest.approx(float(row[id_]), abs=1e-4)
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert bytes(byte for entry in answer.logprobs for byte in entry["bytes"]).decode(errors="replace") == answer.text

    (first,) = model.generate("the rocket", choices="1,2,3", top_logprobs=20).logprobs
    assert sorted(top["token"] for top in first["top_logprobs"]) == ["1", "2", "3"]
    assert sum(math.exp(top["logprob"]) for top in first["top_logprobs"]) == pytest.approx(1)


def test_a_schema_may_be_a_file_as_windows_saves_it_or_a_pydantic_class(bases, tmp_path):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        ok: bool

    (path := tmp_path / "schema.json").write_text(
        json.dumps({"name": "v", "schema": Verdict.model_json_schema()}), "utf-16"
    )
    from_file = stage("generate", model=bases(), prompt="a", json_schema=path).result["text"]
    assert from_file == staticfire.generate(model=bases(), prompt="a", json_schema=Verdict).text
    assert isinstance(Verdict.model_validate_json(from_file).ok, bool)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            {"json_schema": '{"type": "array", "uniqueItems": true}'},
            "cannot be enforced: Unimplemented keys: .*uniqueItems",
        ),
        ({"json_schema": '{"items": {"type": "string", "maxlength": 2}}'}, "Did you mean maxLength"),
        ({"json_schema": '{"type": "object", "requierd": ["a"]}'}, "Did you mean required"),
        ({"json_schema": '{"oneOf": [{"type": "integer"}, {"type": "number"}]}'}, "Write anyOf"),
        ({"json_schema": '{"type": "string", "format": "isbn"}'}, "Unknown format: isbn"),
        ({"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'}, "Unsatisfiable"),
        ({"json_schema": '{"intent": "refund"}'}, "is no JSON Schema"),
        ({"json_schema": "{'type': 'object'}"}, "not valid JSON"),
        ({"json_schema": "schema.json"}, "No such file"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"choices": "a,,b"}, "A choice is empty"),
        ({"choices": "a", "regex": "a"}, "Give only one"),
        ({"choices": "a", "mode": "diffusion"}, "--choices needs an answer that is written from left to right"),
        ({"logit_bias": "5=101"}, "from -100 to 100"),
        ({"tools": '[{"name": "f"}]', "tool_choice": "g"}, "There is no tool 'g'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_before_any_model_is_read(flags, cause):
    with pytest.raises(InputError, match=cause):
        build_config(DecodingFlags, flags)


def test_a_model_refuses_what_it_lacks(bases):
    assert "names token 999" in refusal("generate", model=bases(), logit_bias="999=1")
    assert "has no tool calls" in refusal("generate", model=bases(), prompt="a", tools='{"name": "f"}')
