"""The server on loopback, through OpenAI's own client."""

import contextlib
import http.client
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from staticfire.models.decoding.batcher import Batcher
from staticfire.serving.engine import ApiError
from staticfire.serving.flags import KEY_VARIABLE
from tests.bases import refusal, stage
from tests.features.routing.encoders import routes, write_sheet
from tests.running import finish, start, train, wait_for

PROMPTS = ["the rocket", "valve and pump", "café naïve 🚀", "slowly", "over under then", "a engine burns fuel"]


def error_of(response):
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.status_code, response.json()["error"]


def sent(server, body, path="/v1/completions"):
    """A connection whose request is on its way."""
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", path, json.dumps(body))
    return contextlib.closing(connection)


def test_answers_are_those_of_generate_whole_or_streamed(serve):
    server = serve()
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]
    for prompt, sampling in zip(PROMPTS, [{"temperature": 0}, {"temperature": 0.9, "seed": 5, "top_p": 0.9}] * 2):  # noqa: B905
        text, chat = (server.engine.model.generate(prompt, max_new_tokens=9, chat=c, **sampling) for c in (False, True))
        answer = server.complete(prompt, max_tokens=9, **sampling)
        assert (answer.choices[0].text, answer.usage.completion_tokens) == (text.completion, text.new_tokens)
        assert answer.usage.total_tokens == text.new_tokens + len(server.engine.model.opening(prompt))
        chunks = list(server.complete(prompt, max_tokens=9, stream=True, echo=True, **sampling))
        assert "".join(chunk.choices[0].text for chunk in chunks) == text.text

        answer = server.chat(prompt, max_completion_tokens=9, **sampling)
        assert (answer.choices[0].message.content, answer.choices[0].message.role) == (chat.text, "assistant")
        *chunks, last = server.chat(
            prompt, max_tokens=9, stream=True, stream_options={"include_usage": True}, **sampling
        )
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == chat.text
        assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
        assert (last.choices, last.usage, last.object) == ([], answer.usage, "chat.completion.chunk")


def test_stops_choices_seeds_and_the_end_of_the_context(serve):
    server, sampled = serve(), {"temperature": 1, "seed": 3, "max_tokens": 30}
    whole = server.complete(**sampled).choices[0].text
    stop = next(whole[at : at + 3] for at in range(10, len(whole)) if whole[at : at + 3].isascii())
    answer = server.complete(stop=["never", stop], **sampled)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (whole[: whole.index(stop)], "stop")
    assert answer.usage.completion_tokens < 30
    streamed = server.complete(stop=stop, stream=True, **sampled)
    assert "".join(chunk.choices[0].text for chunk in streamed) == answer.choices[0].text

    several = server.complete(PROMPTS[:2], n=2, **sampled).choices
    alone = [server.complete(p, **sampled | {"seed": seed}).choices[0].text for p in PROMPTS[:2] for seed in (3, 4)]
    assert ([(each.index, each.text) for each in several], len(set(alone))) == (list(enumerate(alone)), 4)
    assert len({server.complete(temperature=1).choices[0].text for _ in range(3)}) > 1
    assert server.complete(temperature=1, top_p=0).choices[0].text == server.complete().choices[0].text

    for answer in (server.complete("1" * 150, max_tokens=10**9), server.chat("1" * 110)):
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (161, "length")
    with pytest.raises(openai.BadRequestError) as raised:
        server.chat("1" * 160)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")


def test_the_end_token_finishes_an_answer(serve):
    server = serve()
    answers = server.complete(n=40, temperature=100, max_tokens=100, seed=0)
    assert {each.finish_reason for each in answers.choices} == {"stop", "length"}
    assert not any("<|im_end|>" in each.text for each in answers.choices)


def test_messages_in_parts_and_parameters_that_change_nothing(serve):
    server = serve()
    plain = [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "c"},
        {"role": "user", "content": "d"},
    ]
    parts = [{"role": "developer", "content": [{"type": "text", "text": text} for text in "ab"]}, *plain[1:]]
    parts[1] = parts[1] | {"tool_calls": None, "refusal": None, "annotations": []}
    idle = {"frequency_penalty": 0.0, "logprobs": False, "tools": [], "user": "me", "stop": None, "logit_bias": {}}
    first, second = server.chat(plain, max_tokens=8), server.chat(parts, max_tokens=8, **idle)
    assert (first.choices, first.usage) == (second.choices, second.usage)
    assert first.usage.prompt_tokens == len(server.engine.model.vocabulary.prompt(plain))


def test_what_is_not_served_is_refused_by_name(serve):
    server, user = serve(slots=2, max_queue=1), {"role": "user", "content": "a"}
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    for change, param in [
        *(({name: 30}, name) for name in ("frequency_penalty", "presence_penalty", "temprature", "top_logprobs")),
        *(({name: value}, name) for name, value in [("max_tokens", 0), ("temperature", -1), ("n", 4), ("seed", "1")]),
        ({"tool_choice": "required"}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"logit_bias": {"999": 5}}, "logit_bias"),
        ({"stop": [""]}, "stop[0]"),
        ({"mode": "diffusion"}, "mode"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [user, user | {"content": [image]}]}, "messages[1].content"),
        ({"messages": [user | {"role": "function"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "messages[0].tool_calls[0].function"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, None),
        ({"prompt": [1, 2]}, "prompt"),
        ({"prompt": "a", "logprobs": 0, "echo": True}, None),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
    ]:
        path, body = (
            ("completions", change) if "prompt" in change else ("chat/completions", {"messages": [user]} | change)
        )
        status, error = error_of(httpx.post(f"{server.url}/v1/{path}", json=body, verify=False))
        assert (status, error["param"]) == (400, param), error
    for content in (
        b"",
        b"[1]",
        b"{",
        b"\xff\xfe\xfd",
        b"[" * 100_000,
        rb'{"prompt": "\ud83d"}',
        b'{"prompt": "", "top_p": NaN}',
    ):
        assert error_of(httpx.post(f"{server.url}/v1/completions", content=content, verify=False))[0] == 400
    with pytest.raises(openai.NotFoundError, match="This server has 'm'"):
        server.chat(model="gpt-4")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        server.client.embeddings.create(model="m", input="a")
    assert not server.passes


def test_concurrent_requests_share_passes_and_keep_their_own_answers(serve):
    server = serve(slots=4)

    def ask(number):
        options = {"temperature": number % 2, "seed": number, "max_tokens": 12 + number}
        if number % 3:
            return server.complete(PROMPTS[number], **options).choices[0].text
        return "".join(chunk.choices[0].text for chunk in server.complete(PROMPTS[number], stream=True, **options))

    alone, passes = [ask(number) for number in range(6)], server.passes
    with ThreadPoolExecutor(6) as threads:
        with server.held():
            together = threads.map(ask, range(6))
            server.open_works(6)
        assert (list(together), len(set(alone))) == (alone, 6)
    assert server.passes - passes < passes / 2


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_for_a_client_that_has_left(serve, stream):
    server = serve(slots=1)
    body = {"prompt": "the", "max_tokens": 150, "temperature": 0, "stream": stream}
    with server.held():
        with sent(server, body):
            server.open_works(1)
            with sent(server, body):
                running, queued = server.open_works(2)
                server.allow(3)
            wait_for(lambda: queued.cancelled)
            assert not running.cancelled
        wait_for(lambda: running.cancelled)
    server.open_works(0)
    assert (running.text.tokens, queued.text.tokens, server.engine._batcher.running) == (3, 0, 0)
    assert server.complete(max_tokens=2).usage.completion_tokens == 2
    assert httpx.get(f"{server.url}/health").json() == {"running": 0, "waiting": 0, "answered": 1}


def test_a_full_queue_and_a_large_request_get_clear_errors(serve):
    server = serve(slots=1, max_queue=1, max_request_bytes=1000)
    with ThreadPoolExecutor() as threads:
        with server.held():
            accepted = [threads.submit(server.complete, max_tokens=2) for _ in range(2)]
            server.open_works(2)
            for stream in (False, True):
                with pytest.raises(openai.RateLimitError, match="takes 2 answers at once"):
                    server.complete(stream=stream)
        assert [each.result().usage.completion_tokens for each in accepted] == [2, 2]
    for size in (1000, 5_000_000):
        with pytest.raises(openai.APIStatusError, match="more than 1,000 bytes") as raised:
            server.complete("a" * size)
        assert raised.value.status_code == 413
    undeclared = httpx.post(f"{server.url}/v1/completions", content=iter([b" " * 600] * 2))
    assert error_of(undeclared)[0] == 413
    assert server.complete(max_tokens=1).choices


def test_a_failed_pass_fails_its_requests_alone_and_closing_ends_a_stream_with_an_error(serve):
    server = serve()
    expected = server.complete().choices
    server.failure = MemoryError()
    with pytest.raises(openai.InternalServerError, match="Out of memory"):
        server.complete()
    assert server.complete().choices == expected

    with server.held():
        stream = server.chat(stream=True)
        server.allow(2)
        server.engine.close(ApiError(402, "No money."), wait_seconds=0)
    with pytest.raises(openai.APIError, match="No money"):
        list(stream)
    with pytest.raises(openai.APIStatusError, match="402"):
        server.complete()


def test_a_bad_request_fails_alone(serve, monkeypatch):
    server = serve()
    expected = server.complete().choices
    run = Batcher._run

    def failing(self, *arguments):
        assert all(row.stream.flags.seed != 13 for row in self._rows)
        return run(self, *arguments)

    monkeypatch.setattr(Batcher, "_run", failing)
    tiny = {"temperature": 1, "top_p": 5e-324, "extra_body": {"prompt_cache_options": {"mode": "implicit"}}}
    with ThreadPoolExecutor(3) as clients:
        with server.held():
            answers = [clients.submit(server.complete, **options) for options in ({}, tiny, {"seed": 13})]
            server.open_works(3)
        assert [answer.result().choices for answer in answers[:2]] == [expected] * 2
        assert isinstance(answers[2].exception(), openai.InternalServerError)


def test_without_a_key_no_page_of_another_site_is_answered(serve):
    def status(server, origin, **headers):
        headers |= {"Origin": origin, "Content-Type": "text/plain"}
        return httpx.post(f"{server.url}/v1/completions", content='{"prompt": "a"}', headers=headers).status_code

    server = serve()
    assert [status(server, each) for each in ("https://example.org", "null", "http://localhost:3000")] == [
        403,
        403,
        200,
    ]
    assert status(serve(api_key="k"), "https://example.org", Authorization="Bearer k") == 200


def test_a_key_guards_every_route_and_without_one_only_loopback_is_served(serve, bases, monkeypatch):
    model = {"model": bases()}
    assert "needs a key" in refusal("serve", host="0.0.0.0", **model)
    assert error_of(httpx.get(f"{serve().url}/v1/models", headers={"Host": "example.org"}))[0] == 403
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal("serve", port=taken.getsockname()[1], **model)
    monkeypatch.setenv(KEY_VARIABLE, "")
    assert "is empty" in refusal("serve", port=0, **model)
    assert "with space" not in refusal("serve", port=0, api_key="with space", **model)

    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    server = serve()
    for path in ("health", "v1/models", "v1/models/m"):
        assert error_of(httpx.get(f"{server.url}/{path}", verify=False))[0] == 401
    with pytest.raises(openai.AuthenticationError):
        server.complete(extra_headers={"Authorization": "Bearer sesam"})
    assert server.complete().choices
    config = serve(api_key="barleycorn").engine.config
    assert config.key() == "barleycorn" and "barleycorn" not in f"{config.given()}{config!r}{config.model_dump_json()}"


def test_a_hybrid_run_serves_its_modes_a_suffix_and_a_chat_without_a_template(serve, text_file, capsys):
    train(text_file, run="r", steps=2)
    server = serve(run="r", name=None)
    assert "no chat template" in capsys.readouterr().err
    for asked in ({"mode": "diffusion"}, {"mode": "diffusion", "suffix": " pump"}):
        expected = stage("generate", run="r", prompt="the", max_new_tokens=4, temperature=0, **asked).result
        more = {"suffix": asked["suffix"]} if "suffix" in asked else {"extra_body": asked}
        assert server.complete("the", model="r", max_tokens=4, **more).choices[0].text == expected["completion"]
    assert server.chat("the", model="r", max_tokens=3).usage.completion_tokens == 3


def test_a_router_answers_at_route(serve, bases, tmp_path, monkeypatch):
    monkeypatch.setattr("staticfire.serving.engine._QUERIES_IN_A_BATCH", 2)
    stage("train_router", data=write_sheet(tmp_path / "a.csv", routes(4)), base=bases(), run="r", steps=1)
    server, queries = serve(run="r"), ["the engine under", "a fuel", "rocket café"]
    (tmp_path / "queries.txt").write_text("\n".join(queries))
    expected = stage("route", run="r", queries=tmp_path / "queries.txt", top_k=2).result["results"]

    def ask(**body):
        return httpx.post(f"{server.url}/route", json=body, verify=False)

    with ThreadPoolExecutor() as threads, server.held():
        bodies = [{"queries": queries, "top_k": 2}, {"query": queries[1], "top_k": 2}, {"query": "a", "threshold": 1}]
        asked = [threads.submit(ask, **body) for body in bodies]
        server.open_works(3)
        server.allowed = 99
    several, one, unsure = (each.result().json() for each in asked)
    for found, wanted in zip([*several["results"], one], [*expected, expected[1]], strict=True):
        assert (found["query"], found["slug"], len(found["routes"])) == (wanted["query"], wanted["slug"], 2)
        assert found["routes"][0]["score"] == pytest.approx(wanted["routes"][0]["score"], abs=1e-4)
    assert unsure["abstained"]
    lacking = [{"query": "a"} | own for own in ({"method": "x"}, {"method": "encoder"}, {"wanted_precision": 0.9})]
    assert [error_of(ask(**body))[0] for body in ({}, {"query": " "}, *lacking)] == [400] * 5
    with pytest.raises(openai.NotFoundError, match="/route"):
        server.complete()
    assert "does not chat" in refusal("chat", run="r")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_answers_finish_and_ends_the_command_cleanly(text_file, number, monkeypatch):
    train(text_file, run="r", steps=4, ckpt_every=2, keep_checkpoints=2)
    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    process = start("serve", "--run", "r", "--checkpoint", 2, "--port", 0)
    try:
        line = next(line for line in process.stderr if line.startswith("Serving r at "))
        with openai.OpenAI(base_url=line.split()[3].rstrip(","), api_key="sesame", max_retries=0) as client:
            stream = client.completions.create(model="r", prompt="the", n=40, stream=True)
            process.send_signal(number)
            assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == 40
            ran = finish(process)
    finally:
        process.kill()
    assert (ran.status, ran.result["answered"], ran.result["checkpoint"]) == (0, 40, 2)
    assert "sesame" not in f"{line}{ran}"
