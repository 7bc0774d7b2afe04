"""The chat stage, through pipes and on a terminal."""

import io

import pytest

import local_runner
from staticfire.config.console import printable
from staticfire.models.causal.model import CausalModel
from staticfire.models.decoding.batcher import Batcher
from tests.bases import refusal, stage
from tests.running import call


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def chat(bases, monkeypatch):
    def talk(typed, kind=io.StringIO, family="llama", **flags):
        monkeypatch.setattr("sys.stdin", kind(typed))
        return stage("chat", **{"model": bases(family), "temperature": 0, "max_new_tokens": 6} | flags)

    return talk


def answer_to(bases, turns):
    return CausalModel.load(bases()).generate(turns, temperature=0, max_new_tokens=6).text


def test_each_line_is_answered_with_the_history_and_only_answers_reach_standard_output(
    chat, bases, monkeypatch, capsys
):
    turns = chat("the rocket\n\nvalve\r\n", system="Be a pump.").result["messages"]
    assert [turn["content"] for turn in turns if turn["role"] != "assistant"] == ["Be a pump.", "the rocket", "valve"]
    assert [turns[at]["content"] for at in (2, 4)] == [answer_to(bases, turns[:at]) for at in (2, 4)]

    monkeypatch.setattr("sys.stdin", io.StringIO("the rocket"))
    words = ["chat", "--model", str(bases()), "--temperature", "0", "--max-new-tokens", "6", "--system", "Be a pump."]
    assert local_runner.main(words) == 0
    shown = capsys.readouterr()
    assert (shown.out, "cut after 6 tokens" in shown.err) == (printable(turns[2]["content"]) + "\n", True)


def test_a_full_context_loses_its_oldest_exchanges_and_keeps_the_system_message(chat, bases):
    ran = chat("".join(f"{digit * 25}\n" for digit in "123"), system="pump")
    turns = ran.result["messages"]
    assert (len(turns), "forgets the oldest 1 exchange" in ran.stderr) == (7, True)
    assert turns[-1]["content"] == answer_to(bases, [turns[0], *turns[3:6]])


def test_a_message_that_cannot_fit_ends_a_pipe_and_not_a_terminal(chat, bases, monkeypatch):
    typed = f"valve\n{'1' * 200}\nrocket\n/clear\npump\n"
    ran = chat(typed, Terminal)
    turns = ran.result["messages"]
    assert ([turn["content"] for turn in turns[::2]], "Shorten it" in ran.stderr) == (["valve", "rocket", "pump"], True)
    assert [turns[3]["content"], turns[5]["content"]] == [answer_to(bases, turns[:3]), answer_to(bases, turns[4:5])]
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    assert "Shorten it" in refusal("chat", model=bases(), max_new_tokens=2)


def test_ctrl_c_stops_an_answer_on_a_terminal_and_sigterm_the_command(chat, bases, monkeypatch):
    step, passes = Batcher.step, []

    def interrupted(batcher):
        passes.append(None)
        if len(passes) == 3:
            raise interrupt
        return step(batcher)

    monkeypatch.setattr(Batcher, "step", interrupted)
    interrupt = KeyboardInterrupt()
    turns = chat("valve\nrocket\n", Terminal).result["messages"]
    assert len(turns[1]["content"]) < len(answer_to(bases, turns[:1]))
    assert turns[3]["content"] == answer_to(bases, turns[:3])
    for kind, named, status in [(io.StringIO, [], 130), (Terminal, ["SIGTERM"], 143)]:
        interrupt = KeyboardInterrupt(*named)
        passes.clear()
        monkeypatch.setattr("sys.stdin", kind("valve\nrocket\n"))
        assert call("chat", "--model", bases()).status == status


def test_a_model_without_a_template_chats_after_a_warning(chat, bases):
    ran = chat("valve\n", family="gpt2")
    assert (len(ran.result["messages"]), "no chat template" in ran.stderr) == (2, True)
    assert "is for the generate stage" in refusal("chat", model=bases(), chat=True)
