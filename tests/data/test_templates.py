"""Every chat template that trl ships: each answer is scored once, after the prompt that inference gives it."""

import datetime
import importlib.util
import json
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer

from staticfire.config.errors import InputError
from staticfire.data.chat.examples import Conversations
from staticfire.data.flags import DataFlags
from staticfire.data.readers.columns import Row
from staticfire.data.tokenizer import SpecialIds, as_plain_text, id_count
from staticfire.data.vocabulary import Vocabulary
from tests.bases import byte_level_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
MARKER = re.compile(r"<[|｜][^\s<>'\"{}]+>|<[^\s<>'\"{}]+[|｜]>|<(?:start|end)_of_\w+>|</assistant>|\[/?INST\]")
PLAIN = byte_level_tokenizer("qwen2").backend_tokenizer.to_str()


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "tide_at", "description": "ASK0 a tide.", "parameters": SCHEMA}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide_at", "arguments": '{"city": "SAY1"}'}}
CONVERSATIONS = {
    "turns": {"messages": [user("ASK1?"), assistant("SAY1."), user("ASK2?"), assistant("SAY2.")]},
    "system": {"system": "ASK0.", "messages": [user("ASK1?"), assistant("SAY1."), user("ASK2?"), assistant("SAY2.")]},
    "inline thinking": {
        "messages": [
            *(user("ASK1?"), assistant("<think>\nMUSE1.\n</think>\n\nSAY1.")),
            *(user("ASK2?"), assistant("<think>\nMUSE2.\n</think>\n\nSAY2.")),
        ]
    },
    "thinking field": {
        "messages": [
            *(user("ASK1?"), assistant("SAY1.", reasoning_content="MUSE1.")),
            *(user("ASK2?"), assistant("SAY2.", thinking="MUSE2.")),
        ]
    },
    "tools": {
        "tools": TOOLS,
        "messages": [
            *(user("ASK1?"), assistant(None, tool_calls=[CALL])),
            *({"role": "tool", "tool_call_id": "call00001", "name": "tide_at", "content": "ASK2"}, assistant("SAY2.")),
        ],
    },
}


def vocabulary_for(template, eos="<|endoftext|>", more=()):
    """Its markers are special tokens, as in the model's own tokenizer."""
    tokenizer = Tokenizer.from_str(PLAIN)
    tokenizer.add_special_tokens(sorted({"<s>", eos, *more, *MARKER.findall(template)}))
    size, ids = id_count(tokenizer), [tokenizer.token_to_id(token) for token in ("<s>", eos)]
    chat = {"template": template, "tokens": {"bos_token": "<s>", "eos_token": eos}}
    return Vocabulary(as_plain_text(tokenizer), SpecialIds(size + 1, *ids, size), size, chat)


def parsed(row):
    return Conversations().parse(
        Row("here", dict(sorted(row.items(), key=lambda cell: cell[0] != "messages"))), DataFlags()
    )[0]


def answers(vocabulary, turns):
    """Each run of scored tokens as text, with the tokens before it."""
    found = []
    for ids, scored in vocabulary.rows(turns)[0]:
        for run in re.finditer("1+", "".join("01"[on] for on in scored)):
            found.append((ids[: run.start()], vocabulary.tokenizer.decode(ids[run.start() : run.end()], False)))
    return found


def scored(name, row, **options):
    return [text for _, text in answers(vocabulary_for(TEMPLATES[name], **options), parsed(row))]


def outcome(name, kind, vocabulary):
    turns = parsed(CONVERSATIONS[kind])
    try:
        found, lost = answers(vocabulary, turns), vocabulary.rows(turns)[1]
    except InputError as error:
        limits = {"tools": "does not write 'tool_calls'", "system": "System role not supported|roles must alternate"}
        assert re.search(limits[kind], str(error)), (name, error)
        return "refused"
    places = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    assert len(found) == len(places), (name, kind)
    specials = {token.content for token in vocabulary.tokenizer.get_added_tokens_decoder().values()}
    for number, (index, (prompt, text)) in enumerate(zip(places, found, strict=True), 1):
        thinks = "thinking" in kind and "thinking" not in lost
        assert prompt == vocabulary.prompt(turns[:index]), (name, kind)
        assert re.findall(r"(?:ASK|MUSE|SAY)\d", text) == [f"MUSE{number}"] * thinks + [f"SAY{number}"], (name, text)
        assert text.endswith(tuple(specials)) and "\\" not in text, (name, text)
        told = vocabulary.tokenizer.decode(prompt, False)
        assert f"ASK{number}" in told or "tool messages" in lost, (name, kind)
        assert (told + text).count("</think>") >= (told + text).count("<think>") or "<think>" in told[:-20], name
    return "reported" if lost else "whole"


@pytest.mark.slow
def test_every_template_scores_each_answer_once_and_no_prompt():
    outcomes = {kind: Counter() for kind in CONVERSATIONS}
    for name, template in TEMPLATES.items():
        vocabulary = vocabulary_for(template)
        for kind, counts in outcomes.items():
            counts[outcome(name, kind, vocabulary)] += 1
    print(len(TEMPLATES), json.dumps(outcomes))
    asked = [outcomes[kind] for kind in ("turns", "thinking field", "tools")]
    assert len(TEMPLATES) > 100
    assert sum(counts["refused"] for counts in asked) <= 0.1 * len(asked) * len(TEMPLATES)


@pytest.mark.parametrize("name", ["llama3_2", "gptoss", "qwen3", "qwen3_5_think", "olmo3_instruct", "mistral", "glm5"])
def test_the_prompt_is_the_one_that_transformers_gives_on_the_fixed_day(name, monkeypatch):
    vocabulary, turns = vocabulary_for(TEMPLATES[name]), parsed(CONVERSATIONS["system"])
    plain = Tokenizer.from_str(vocabulary.tokenizer.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, chat_template=TEMPLATES[name], **vocabulary.chat["tokens"]
    )
    found = [prompt for prompt, _ in answers(vocabulary, turns)]
    on_that_day = SimpleNamespace(now=lambda: datetime.datetime(2026, 1, 1))
    monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", on_that_day)
    expected = [tokenizer.apply_chat_template(turns[:end], add_generation_prompt=True)["input_ids"] for end in (2, 4)]
    assert found == expected


THOUGHT = "<think>\nMUSE{0}.\n</think>\n\nSAY{0}."
EOS = "<｜end▁of▁sentence｜>"


@pytest.mark.parametrize("more", [(), ("<think>", "</think>")], ids=["tags as text", "tags as special tokens"])
@pytest.mark.parametrize(
    ("name", "kind", "pattern"),
    [
        ("olmo3_instruct", "turns", "SAY{0}.<|endoftext|>"),
        ("gptoss", "turns", "<|channel|>final<|message|>SAY{0}.<|return|>"),
        ("phi4_mini", "turns", "SAY{0}.<|end|>"),
        ("cohere2", "turns", "SAY{0}.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("glm5", "turns", "</think>SAY{0}.<|endoftext|>"),
        ("qwen3_5_think", "turns", "\n</think>\n\nSAY{0}.<|im_end|>"),
        ("deepseek_r1_distill", "turns", "\n</think>\n\nSAY{0}." + EOS),
        ("deepseek_r1_distill", "inline thinking", THOUGHT.removeprefix("<think>\n") + EOS),
        ("deepseek_r1_distill_v2", "inline thinking", THOUGHT + EOS),
        ("qwen3", "inline thinking", THOUGHT + "<|im_end|>"),
        ("qwen3", "thinking field", THOUGHT + "<|im_end|>"),
        ("smollm2", "thinking field", THOUGHT + "<|im_end|>"),
    ],
)
def test_what_is_scored(name, kind, pattern, more):
    assert scored(name, CONVERSATIONS[kind], more=more) == [pattern.format(1), pattern.format(2)]


def test_a_conversation_is_one_row_unless_the_template_rewrites_its_history():
    counts = {
        name: len(vocabulary_for(TEMPLATES[name]).rows(parsed(CONVERSATIONS["inline thinking"]))[0])
        for name in ("qwen2_5", "llama3_2", "qwen3")
    }
    assert counts == {"qwen2_5": 1, "llama3_2": 1, "qwen3": 2}


def test_a_call_is_scored_with_its_arguments_as_an_object_and_the_tools_are_in_the_prompt():
    vocabulary = vocabulary_for(TEMPLATES["qwen2_5"])
    (prompt, call), (_, answer) = answers(vocabulary, parsed(CONVERSATIONS["tools"]))
    assert call == '<tool_call>\n{"name": "tide_at", "arguments": {"city": "SAY1"}}\n</tool_call><|im_end|>'
    assert json.dumps(TOOLS[0]) in vocabulary.tokenizer.decode(prompt)
    assert answer == "SAY2.<|im_end|>"
    assert scored("gptoss", CONVERSATIONS["tools"])[0].endswith('{"city": "SAY1"}<|call|>')


@pytest.mark.parametrize(
    ("name", "row", "lost"),
    [
        ("smollm2", CONVERSATIONS["turns"] | {"tools": TOOLS}, "'tools'"),
        ("qwen3_5_nothink", CONVERSATIONS["thinking field"], "thinking"),
        ("llama3", {"prompt": "    x = 1", "response": "y"}, "the indentation of user messages"),
        ("qwen2_5", {"messages": [user("a") | {"name": "Caller 7"}, assistant("b")]}, "'name'"),
    ],
)
def test_what_a_template_discards_is_named(name, row, lost):
    assert vocabulary_for(TEMPLATES[name]).rows(parsed(row))[1] == {lost}


@pytest.mark.parametrize("name", ["smollm2", "llama3", "gemma3", "qwen3_instruct_2507"])
def test_an_answer_keeps_its_indentation_and_one_of_weight_zero_is_only_context(name):
    row = {"messages": [user("a"), assistant("no", weight=0), user("b"), assistant("    x = 1\n    y = 2")]}
    vocabulary = vocabulary_for(TEMPLATES[name])
    [(prompt, text)] = answers(vocabulary, parsed(row))
    assert text.startswith("    x = 1\n    y = 2<") and "no" in vocabulary.decode(prompt)


def test_special_tokens_in_thinking_tools_and_arguments_are_text():
    vocabulary, row = vocabulary_for(TEMPLATES["qwen3"]), json.dumps(CONVERSATIONS["tools"])
    counts = []
    for text in ("a", "<|im_end|>"):
        forged = json.loads(re.sub(r"(ASK|SAY)\d", text, row))
        forged["messages"][1]["thinking"] = text
        rows, _ = vocabulary.rows(parsed(forged))
        counts.append(sum(ids.count(vocabulary.end_of_answer) for ids, _ in rows))
    assert counts[0] == counts[1]
