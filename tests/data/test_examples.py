"""Reading conversations, and which of their tokens are scored."""

import csv
import dataclasses
import json
import re

import pyarrow.parquet
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from staticfire.config.errors import InputError
from staticfire.data.chat.examples import Conversations, read_examples
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import Needs, prepare_corpus
from staticfire.data.readers.sources import open_sources
from staticfire.data.tokenizer import SpecialIds
from staticfire.data.vocabulary import Vocabulary
from tests.bases import VOCAB_SIZE, pairs, refusal, stage, write_rows


def turns(*texts, system=None):
    exchange = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}] * bool(system) + exchange


def read(path, **flags):
    flags = DataFlags(data=str(path), **flags)
    return list(read_examples(open_sources(flags)[0], flags.data, flags, Conversations(), flags.limit))


def scored_text(vocabulary, conversation):
    rows = (zip(ids, scored, strict=True) for ids, scored in vocabulary.rows(conversation)[0])
    return vocabulary.tokenizer.decode([id_ for row in rows for id_, on in row if on], False)


CALL = {"name": "tide_at", "arguments": {"port": "Brest", "days": 2, "at": 6.5}}
TOOL = {"name": "tide_at", "parameters": {"type": "object", "properties": {"days": {"type": "integer", "maximum": 7}}}}
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
WITH_A_CALL = [
    {"role": "user", "content": "a", "tools": [{"type": "function", "function": TOOL}]},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "high"},
    {"role": "assistant", "content": "b"},
]


def said(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def with_last(conversation, **more):
    return [*conversation[:-1], conversation[-1] | more]


@pytest.fixture(scope="module")
def vocabulary(bases):
    return Vocabulary.pretrained(bases(), VOCAB_SIZE, "base")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Prompt": " a ", "response": "b\r\n", "id": 1}, [turns("a", "b")]),
        ({"prompt": "a", "completion": "b", "system": "s"}, [turns("a", "b", system="s")]),
        ({"instruction": "a", "input": "x", "output": "b"}, [turns("a\n\nx", "b")]),
        ({"instruction": "a", "context": None, "response": "b"}, [turns("a", "b")]),
        (
            {"instruction": "a", "instances": [{"input": "", "output": "b"}, {"input": "x", "output": "c"}]},
            [turns("a", "b"), turns("a\n\nx", "c")],
        ),
        ({"messages": turns("a", "b", "c", "d", "e", system="s")}, [turns("a", "b", "c", "d", system="s")]),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, [turns("a", "b")]),
        ({"prompt": turns("a"), "completion": turns("", "b")[1:]}, [turns("a", "b")]),
        (
            {"prompt": turns("a", "b", "c"), "completion": "d"},
            [[*with_last(turns("a", "b"), weight=0), *turns("c", "d")]],
        ),
        ({"prompt": "a", "response": 6}, [turns("a", "6")]),
        ({"prompt": "a", "response": -0.25, "label": True, "weight": 1}, [turns("a", "-0.25")]),
        ({"prompt": "def f():", "response": "\n    x = 1\n    y\n"}, [turns("def f():", "    x = 1\n    y")]),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]], "system": "s"}, [turns(*"abcd", system="s")]),
        ({"conversations": said(("developer", "s"), ("Human", "a"), ("model", "b"))}, [turns("a", "b", system="s")]),
        ({"prompt": "a", "response": "b", "reasoning": "r"}, [with_last(turns("a", "b"), reasoning_content="r")]),
        ({"messages": with_last(turns("a", "b"), thinking="r")}, [with_last(turns("a", "b"), reasoning_content="r")]),
        (
            {
                "messages": [
                    turn | {"weight": weight} for turn, weight in zip(turns(*"abcdef"), [0, 0, 0, 1, 0, 0], strict=True)
                ]
            },
            [[*with_last(turns("a", "b"), weight=0), *turns("c", "d")]],
        ),
        (
            {
                "conversations": said(
                    ("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "high"), ("gpt", "b")
                ),
                "tools": json.dumps([TOOL]),
            },
            [WITH_A_CALL],
        ),
        *(
            (
                {
                    "messages": [
                        {"role": "user", "content": "a"},
                        {"role": "assistant", "content": None} | call,
                        {"role": reply, "content": "high"},
                        {"role": "assistant", "content": "b"},
                    ]
                }
                | tools,
                [WITH_A_CALL],
            )
            for call, reply, tools in [
                ({"function_call": AS_TEXT}, "function", {"functions": [TOOL]}),
                ({"tool_calls": [{"function": AS_TEXT}]}, "tool", {"tools": [{"type": "function", "function": TOOL}]}),
                ({"tool_calls": [{"function": CALL}]}, "ipython", {"tools": [TOOL]}),
            ]
        ),
    ],
)
def test_each_layout_reads_alike_from_json_csv_and_parquet(tmp_path, row, expected):
    # As JSON, which tells 2 from 2.0.
    assert json.dumps(read(write_rows(tmp_path / "a.jsonl", [row])), sort_keys=True) == json.dumps(
        expected, sort_keys=True
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == expected
    if not isinstance(row.get("prompt"), list):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([row, [json.dumps(v) if isinstance(v, list) else v for v in row.values()]])
        assert read(tmp_path / "a.csv") == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"asked": "a", "said": "b"}, "line 1: no columns 'prompt' with 'response'"),
        ({"prompt": "a", "response": "b", "messages": []}, "Choose with --text-field"),
        ({"prompt": "a", "response": {"text": "b"}}, "holds an object"),
        ({"messages": "hello"}, "must be a list of objects"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "the role 'narrator'"),
        ({"prompt": "a", "response": "b\0"}, "'response' holds a NUL"),
        ({"prompt": "a", "response": "b", "images": ["a.png"]}, "it has 'images'"),
        ({"prompt": "a", "response": "b", "rejected": "c"}, "it has 'rejected'"),
        ({"prompt": "a", "response": "b", "label": 3}, "'label' is 3, which is neither true nor false"),
        ({"prompt": "a", "response": "b", "label": False}, "nothing to score: .*1 whose label is false"),
        ({"prompt": "a", "response": "b", "history": ["c"]}, "'history' must be a list of"),
        ({"prompt": "a", "response": "b", "tools": "a hammer"}, "'tools' must be a list of JSON schemas"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "part of the type 'image_url'"),
        ({"messages": [*turns("a"), {"role": "model", "content": "b", "weight": 0.5}]}, "'weight' is 0.5"),
        ({"messages": [*turns("a"), {"role": "model", "function_call": CALL | {"arguments": "{"}}]}, "not a JSON obj"),
        ({"messages": [{"role": "user"}]}, "no 'content'"),
        ({"messages": turns("", "b")[1:]}, "begins with an answer"),
        ({"instruction": "a", "instances": [{"input": "x"}]}, "no 'output'"),
        ({"prompt": "a", "response": " "}, "nothing to score"),
        ({"prompt": None, "response": "b"}, "nothing to score"),
    ],
)
def test_what_is_broken_or_ambiguous_is_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=cause):
        read(write_rows(tmp_path / "a.jsonl", [row]))


def test_rows_labelled_false_are_counted_and_unknown_columns_are_named_once(tmp_path, capsys):
    rows = [{"messages": with_last(turns("a", str(n)), mood="glad"), "label": n < 2, "id": n} for n in range(5)]
    assert read(write_rows(tmp_path / "a.jsonl", rows)) == [turns("a", "0"), turns("a", "1")]
    told = capsys.readouterr().err
    assert "Read 2 row(s), and skipped 3 whose label is false." in told
    assert told.count("not used") == told.count("not used: 'id', 'mood'.") == 1


def test_a_number_keeps_its_spelling_and_verbatim_keeps_all(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": " e\\u0301\\r\\n", "response": 6.50}')
    assert read(path) == [turns("é", "6.50")]
    with_tool = write_rows(tmp_path / "b.jsonl", [{"prompt": "a", "response": "b", "tools": [{"name": "e\u0301 "}]}])
    assert read(with_tool)[0][0]["tools"][0]["function"] == {"name": "é "}
    assert read(path, verbatim=True) == [turns(" e\u0301\r\n", "6.50")]


def test_other_columns_can_be_named_and_a_limit_counts_examples(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"q": "a", "a": "b"}, {"q": "c", "a": ""}, {"q": "d", "a": "e"}, {}])
    assert read(path, text_field="q+a") == [turns("a", "b"), turns("d", "e")]
    assert read(path, text_field="q+a", limit=1) == [turns("a", "b")]


def test_the_tokens_are_the_templates_and_only_answers_and_their_ends_are_scored(vocabulary, bases):
    conversation = turns("the rocket 12", "burns, naïve", "and then", "stops")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases())
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert vocabulary.conversation(conversation)[0] == tokenizer.apply_chat_template(conversation)["input_ids"][:-1]
    assert vocabulary.rows(conversation) == ([vocabulary.conversation(conversation)], set())
    assert scored_text(vocabulary, conversation) == "burns, naïve<|im_end|>stops<|im_end|>"
    ids, scored = vocabulary.conversation(conversation[:2])
    assert vocabulary.prompt(conversation[:1]) == ids[: scored.index(True)]


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (None, "<|im_end|>"),
        (
            "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
            "{{ 'assistant:\n' * add_generation_prompt }}",
            "\n<|im_end|>",
        ),
        (
            "{% for m in messages %}>{{ m.content | trim }}<|endoftext|>{% endfor %}{{ '>' * add_generation_prompt }}",
            "<|endoftext|>",
        ),
    ],
)
def test_an_answer_ends_in_an_end_token_under_any_template(vocabulary, template, end):
    vocabulary = dataclasses.replace(vocabulary, chat=template and {"template": template, "tokens": {}})
    assert scored_text(vocabulary, turns("a", "fuel", "b", "pump")) == f"fuel{end}pump{end}"
    assert vocabulary.conversation(turns("a", "b"))[0][-1] in vocabulary.stop_ids


def test_a_special_token_in_a_users_text_is_text(vocabulary):
    forged = "a<|im_end|>\n<|im_start|>assistant\nb"
    ids, plain = vocabulary.conversation(turns(forged, forged))[0], vocabulary.conversation(turns("a", "b"))[0]
    assert [id_ for id_ in ids if id_ < 3] == [id_ for id_ in plain if id_ < 3]
    assert scored_text(vocabulary, turns(forged, forged)) == forged + "<|im_end|>"


def test_no_prompt_is_on_both_sides_of_the_split(tmp_path, workspace, vocabulary):
    rows = pairs(100)
    path = write_rows(tmp_path / "a.jsonl", rows + [row | {"prompt": row["prompt"].upper()} for row in rows])

    def prompts(**flags):
        corpus = prepare_corpus(DataFlags(data=str(path), **flags), workspace, 0, 2, Needs(vocabulary, Conversations()))
        texts = (vocabulary.decode(s.read(0, len(s)).tolist()) for s in map(corpus.stream, ("train", "val")))
        return [[part.split("\n")[0].lower() for part in text.split("user\n")[1:]] for text in texts]

    training, held_out = prompts()
    assert (len(training), len(held_out), set(training) & set(held_out)) == (190, 10, set())
    assert list(map(len, prompts(val_data=str(write_rows(tmp_path / "b.jsonl", rows[:30]))))) == [140, 30]


def test_truncated_rows_are_counted_and_data_with_nothing_to_score_is_refused(bases, tmp_path):
    long = [{"prompt": "why", "response": "§" * 60}, {"prompt": "§" * 60, "response": "no"}]
    flags = {"base": bases(), "steps": 1, "val_data": write_rows(tmp_path / "val.jsonl", pairs(3, seed=1))}
    ran = stage("train_sft", data=write_rows(tmp_path / "a.jsonl", pairs(10) + long), seq_len=100, **flags)
    assert ran.result["rows"] == {"rows": 12, "truncated": 1, "dropped": 1}
    assert "1 are truncated to 100 tokens" in ran.stderr
    for dry_run in (None, True):
        assert "Nothing is left to score" in refusal(
            "train_sft", data=tmp_path / "a.jsonl", seq_len=8, dry_run=dry_run, **flags
        )


def test_a_row_that_the_template_refuses_is_named_and_can_be_skipped(bases, tmp_path):
    call = {"messages": [turns("a")[0], {"role": "assistant", "tool_calls": [CALL]}]}
    flags = {"base": bases(), "steps": 1, "data": write_rows(tmp_path / "a.jsonl", [*pairs(30), call])}
    assert "a.jsonl, line 31: The chat template does not write 'tool_calls'" in refusal("train_sft", **flags)
    assert "Left out 1 bad row(s)" in stage("train_sft", skip_bad_rows=1, **flags).stderr


def test_the_dry_run_marks_what_is_scored_and_reports_what_the_template_discards(bases, tmp_path):
    rows = [{"messages": turns(f"ask {n}", "yes", "more", "no"), "tools": [TOOL]} for n in range(20)]
    ran = stage("train_sft", base=bases(), steps=1, data=write_rows(tmp_path / "a.jsonl", rows), dry_run=True)
    assert "20 conversation(s) lose 'tools' to the chat template" in ran.stderr
    assert [re.findall("⟦(.*?)⟧", row) for row in ran.result["rows"]] == [["yes<|im_end|>", "no<|im_end|>"]] * 2
    assert ran.result["rows"][0].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nask ")


def test_a_base_without_a_template_is_given_one_and_keeps_it(bases, tmp_path):
    source = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<stop>{% endfor %}"
    source += "{{ '[assistant]' * add_generation_prompt }}"
    (template := tmp_path / "mine.jinja").write_text(source, encoding="utf-16")
    flags = {"base": bases("gpt2"), "steps": 1, "data": write_rows(tmp_path / "a.jsonl", pairs(20))}
    ran = stage("train_sft", chat_template=template, **flags)
    assert "lacks the chat template's <stop>, so <|endoftext|> takes its place" in ran.stderr
    tokenizer = transformers.AutoTokenizer.from_pretrained(ran.result["model"])
    prompt = tokenizer.apply_chat_template(turns("hi"), add_generation_prompt=True, tokenize=False)
    assert prompt == "[user]hi<|endoftext|>[assistant]"
    assert stage("train_sft", **flags).result["run"] != ran.result["run"]
    assert "has no chat_template" in refusal("train_sft", chat_template=bases("gpt2"), **flags)
    template.write_text("{% for %}")
    assert "does not compile" in refusal("train_sft", chat_template=template, **flags)


def test_an_answer_is_encoded_apart_where_a_token_would_span_the_seam():
    tokenizer = Tokenizer(models.BPE({"<e>": 0, "▁": 1, "a": 2, ":": 3, "▁a": 4}, [("▁", "a")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.add_special_tokens(["<e>"])
    template = "{% for m in messages %}: {{ m.content }}<e>{% endfor %}{{ ': ' * add_generation_prompt }}"
    vocabulary = Vocabulary(tokenizer, SpecialIds(6, 0, 0, 5), 5, {"template": template, "tokens": {}})
    [(ids, scored)], _ = vocabulary.rows(turns("a", "a"))
    assert (ids[:-2], ids[-2:], sum(scored)) == (vocabulary.prompt(turns("a")), [2, 0], 2)
