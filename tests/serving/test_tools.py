"""Structured answers, tools and several adapters, through OpenAI's own client."""

import io
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import transformers

import staticfire
from staticfire.config.errors import InputError
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.steering import Guide
from tests.bases import TEMPLATE, refusal, save_base, stage, write_rows
from tests.data.test_templates import TEMPLATES, vocabulary_for
from tests.running import QUICK, call

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}
HOURS = {
    "type": "object",
    "properties": {"hours": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["hours"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "?", "parameters": schema}}
    for name, schema in (("tide", CITY), ("wait", HOURS))
]
WITH_TOOLS = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def calling(*cities):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model that train_sft has taught to call a tool once or twice, and to report its result."""
    folder = tmp_path_factory.mktemp("caller")
    (template := folder / "template.jinja").write_text(WITH_TOOLS)
    rows = [
        {"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "a <b"}], "tools": TOOLS}
    ]
    for asked, cities in (("fuel", ["Oslo"]), ("valve pump", ["Oslo", "Köln"])):
        results = [{"role": "tool", "content": "high"}] * len(cities)
        turns = [
            {"role": "user", "content": asked},
            calling(*cities),
            *results,
            {"role": "assistant", "content": "it is high"},
        ]
        rows.append({"messages": turns, "tools": TOOLS})
    data = write_rows(folder / "rows.jsonl", rows)
    held_out = write_rows(folder / "held_out.jsonl", [{"prompt": "burn", "response": "it is high"}])
    base = save_base(folder / "base", hidden_size=64, max_position_embeddings=512)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATICFIRE_HOME", str(folder / "home"))
        flags = {"all_weights": True, "steps": 200, "batch": 3, "lr": 0.01, "chat_template": template}
        return stage("train_sft", base=base, data=data, val_data=held_out, eval_every=1000, **flags).result["model"]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_client_completes_a_conversation_with_parallel_calls(streamed, caller, serve):
    server = serve(model=caller)

    def ask(messages, **options):
        options |= {"model": "m", "messages": messages, "tools": TOOLS, "temperature": 0}
        if not streamed:
            return server.client.chat.completions.create(**options).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in server.client.chat.completions.create(stream=True, **options):
            assert "tool_call" not in (chunk.choices[0].delta.content or "")
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    messages = [{"role": "user", "content": "valve pump"}]
    first = ask(messages)
    calls = first.message.tool_calls
    assert (first.finish_reason, bool(first.message.content), len({each.id for each in calls})) == (
        "tool_calls",
        False,
        2,
    )
    assert [(each.function.name, json.loads(each.function.arguments)["city"]) for each in calls] == [
        ("tide", "Oslo"),
        ("tide", "Köln"),
    ]
    results = [{"role": "tool", "tool_call_id": each.id, "content": "high"} for each in calls]
    last = ask([*messages, first.message, *results])
    assert (last.message.content, last.finish_reason, last.message.tool_calls) == ("it is high", "stop", None)

    assert len(ask(messages, parallel_tool_calls=False).message.tool_calls) == 1
    hello = [{"role": "user", "content": "hello"}]
    assert ask(hello).message.content == ask(hello, parallel_tool_calls=False).message.content == "a <b"
    (named,) = ask(hello, tool_choice={"type": "function", "function": {"name": "wait"}}).message.tool_calls
    jsonschema.validate(json.loads(named.function.arguments), HOURS)
    assert not ask(messages, tool_choice="none").message.tool_calls


def test_a_call_that_is_cut_off_or_malformed_stays_text(caller, serve):
    choice = serve(model=caller).chat("fuel", tools=TOOLS, max_tokens=15).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls, choice.message.content[:11]) == (
        "length",
        None,
        "<tool_call>",
    )
    text = 'see <tool_call>{"name": "tide", "arguments": {"city": }}</tool_call>'
    assert staticfire.load(caller).guides[0].split_calls(text, DecodingFlags(tools=TOOLS), []) == (text, [])


def test_generate_and_chat_make_the_same_calls_and_the_file_is_training_data(caller, tmp_path, monkeypatch):
    assert (
        staticfire.load(caller).generate("fuel", tools=TOOLS, temperature=0).tool_calls[0]["function"]["name"] == "tide"
    )
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": each, "tools": TOOLS} for each in ("fuel", "hello")])
    stage("generate", model=caller, prompts=prompts, out=(out := tmp_path / "out.csv"), temperature=0)
    assert stage("evaluate", model=caller, data=out).result["metrics"]["ar_loss"] < 0.1
    monkeypatch.setattr(sys, "stdin", io.StringIO("valve pump\nhigh\nhigh\n"))
    turns = stage("chat", model=caller, tools=json.dumps(TOOLS), temperature=0).result["messages"]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "tool", "tool", "assistant"]
    assert turns[-1]["content"] == "it is high"


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "deepseekv3", "glm4moe", "mistral_large_4"]
)
def test_in_each_familys_syntax_calls_are_read_back_and_a_forced_one_is_valid(name):
    guide = Guide(vocabulary := vocabulary_for(TEMPLATES[name]))
    arguments = {"hours": 3, "note": 'a "b"\n<c>}'}
    made = {"id": "abcdefghi", "type": "function", "function": {"name": "wait", "arguments": arguments}}
    turns = [
        {"role": "user", "content": "?", "tools": TOOLS},
        {"role": "assistant", "content": "", "tool_calls": [made]},
    ]
    row = vocabulary.rows(turns)[0][0]
    content, (found,) = guide.split_calls(
        vocabulary.decode(row.ids[row.scored.index(True) : -1]), DecodingFlags(tools=TOOLS), []
    )
    assert (content, found["function"]["name"], json.loads(found["function"]["arguments"])) == ("", "wait", arguments)

    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    generator = random.Random(0)
    for flags in [DecodingFlags(tools=TOOLS, tool_choice="required"), DecodingFlags(tools=strict)] * 4:
        matcher = guide.matcher(flags)
        ids = [] if flags.tool_choice else vocabulary.encode_answer("Let me see. " + guide.call_format.forced.marker)
        ids = ids[len(vocabulary.answer_opening) :]
        assert matcher.consume_tokens(ids)
        while not vocabulary.stop_ids.intersection(ids[-1:]):
            ids.append(generator.choice([id_ for id_, bias in enumerate(matcher.compute_logit_bias()) if bias]))
            assert matcher.consume_token(ids[-1])
        content, calls = guide.split_calls(vocabulary.decode(ids), flags, [])
        assert calls and content == ("" if flags.tool_choice else "Let me see.")
        for each in calls:
            jsonschema.validate(
                json.loads(each["function"]["arguments"]), CITY if each["function"]["name"] == "tide" else HOURS
            )


def test_a_syntax_that_cannot_be_probed_needs_the_tokenizers_response_template():
    import dataclasses

    from trl.chat_template_utils import lfm2_2_5_template

    vocabulary, flags = vocabulary_for(TEMPLATES["lfm2_2_5"]), DecodingFlags(tools=TOOLS)
    with pytest.raises(InputError, match="Give its tokenizer a response_template"):
        Guide(vocabulary).matcher(flags)
    guide = Guide(dataclasses.replace(vocabulary, response_template=lfm2_2_5_template))
    (found,) = guide.split_calls("<|tool_call_start|>[wait(hours=2)]<|tool_call_end|>", flags, [])[1]
    assert found["function"] == {"name": "wait", "arguments": '{"hours": 2}'}


def test_parse_gives_a_pydantic_object_with_its_logprobs_whole_or_streamed(serve):
    class Part(pydantic.BaseModel):
        kind: Literal["valve", "café"]

    class Order(pydantic.BaseModel):
        parts: list[Part] = pydantic.Field(min_length=1, max_length=2)
        count: int = pydantic.Field(ge=1, le=30)

    server = serve()
    asked = {
        "model": "m",
        "messages": [{"role": "user", "content": "a"}],
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 2,
    }
    choice = server.client.chat.completions.parse(response_format=Order, **asked).choices[0]
    assert isinstance(choice.message.parsed, Order)
    assert bytes(byte for each in choice.logprobs.content for byte in each.bytes).decode() == choice.message.content
    with server.client.chat.completions.stream(response_format=Order, **asked) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert streamed.message.parsed == choice.message.parsed
    logprobs = [[each.logprob for each in one.logprobs.content] for one in (streamed, choice)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
    with pytest.raises(openai.LengthFinishReasonError):
        server.client.chat.completions.parse(response_format=Order, max_tokens=4, **asked)
    assert server.chat(response_format={"type": "json_object"}, max_tokens=2).choices[0].message.content[0] == "{"

    text = server.complete(logprobs=1, max_tokens=3, logit_bias={"70": 100}).choices[0]
    assert (text.logprobs.tokens, text.logprobs.text_offset) == ([text.text[0]] * 3, [0, 1, 2])
    schema = {"name": "s", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as caught:
        server.chat(response_format={"type": "json_schema", "json_schema": schema})
    assert caught.value.param == "response_format"


@pytest.mark.slow
def test_adapters_share_one_base_and_one_batch_and_each_gives_its_own_text(serve, pairs_file, bases, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base := save_base(tmp_path / "base"))
    model.get_input_embeddings().weight.data[1:3] = 0  # the template's tokens, whose rows each adapter then trains
    model.save_pretrained(base)
    (template := tmp_path / "other.jinja").write_text(TEMPLATE.replace("Be brief", "Go on"))
    tuning = {"data": pairs_file, "steps": 3, "batch": 2, "lr": 0.03} | QUICK
    runs = {
        "a": {},
        "b": {"lora_rank": 4, "lora_targets": "q_proj,up_proj", "seed": 1},
        "c": {"chat_template": template, "seed": 2},
    }
    for name, flags in runs.items():
        stage("train_sft", base=base, run=name, **tuning | flags)
    stage("train_sft", base="a", run="d", **tuning)
    server = serve(run=["a", "b@last", "c", "d"])
    assert [each.id for each in server.client.models.list()] == list("abcd")

    asked = [(name, prompt) for prompt in ("the rocket", "valve and pump") for name in "abcd"]
    with server.held(), ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(server.chat, prompt, model=name, max_tokens=12) for name, prompt in asked]
        server.open_works(8)
        server._gate.set()
    alone = [staticfire.load(name).generate(prompt, temperature=0, max_new_tokens=12).text for name, prompt in asked]
    assert [(each.result().model, each.result().choices[0].message.content) for each in answers] == [
        (name, text) for (name, _), text in zip(asked, alone, strict=True)
    ]
    assert server.widest == 8 and len(set(alone[:4])) > 2
    with pytest.raises(openai.NotFoundError, match="has 'a', 'b', 'c', 'd'"):
        server.chat(model="e")

    stage("train_sft", base=bases(), run="other", **tuning)
    stage("train_sft", base=base, run="whole", all_weights=True, **tuning)
    for name, cause in (("other", "other adapts"), ("whole", "is no LoRA"), ("a", "name each once")):
        assert cause in call("serve", "--run", "a", "--run", name, "--port", 0).result["error"]
    assert "Only runs can share" in refusal("serve", model=base, other_runs="a")
