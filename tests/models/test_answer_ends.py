"""Where an answer ends, what it may hold, and what the result says of that."""

import itertools
import json

import pytest
import torch
import transformers

import staticfire
from staticfire.models.decoding.flags import DecodingFlags
from tests.bases import TEMPLATE, byte_level_tokenizer, random_model, stage, write_rows
from tests.running import QUICK

CALLS = "{% for c in m.tool_calls or [] %}[CALL]{{ c.function | tojson }}{% endfor %}"


@pytest.fixture
def scripted(tmp_path):
    """Returns a model that answers with these tokens, each of which leads to the next."""

    def save(tokens, opening="", ends=()):
        tokenizer = byte_level_tokenizer("llama")
        tokenizer.add_special_tokens({"extra_special_tokens": ["[CALL]", "<think>", "<|spare|>"]})
        tokenizer.chat_template = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + CALLS).replace(
            "assistant\n{% endif", f"assistant\n{opening}{{% endif"
        )
        model = random_model("llama", tie_word_embeddings=False, max_position_embeddings=1500)
        chain = tokenizer.convert_tokens_to_ids([opening or "Ċ", *tokens])
        for name, weight in model.named_parameters():
            weight.data.fill_("norm" in name)
        for at, (last, following) in enumerate(itertools.pairwise(chain)):
            model.model.embed_tokens.weight.data[last] = torch.eye(32)[at]
            model.lm_head.weight.data[following, at] = 8
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=tokenizer.convert_tokens_to_ids([*ends, "<|im_end|>"])
        )
        model.save_pretrained(folder := tmp_path / f"model-{len(list(tmp_path.glob('model-*')))}")
        tokenizer.save_pretrained(folder)
        return str(folder)

    return save


def test_every_end_token_ends_an_answer_and_a_trained_special_token_is_written(scripted):
    model = staticfire.load(scripted(["[CALL]", "7", "<|endoftext|>"], ends=["<|endoftext|>"]))
    answer = model.generate("Go", temperature=0, chat=True)
    assert (answer.text, answer.finish_reason) == ("[CALL]7", "stop")
    assert "spare" not in staticfire.load(scripted(["<|spare|>"])).generate("Go", chat=True, max_new_tokens=3).text


def test_the_markers_of_a_raw_prompt_are_tokens_and_those_in_a_message_are_text(scripted):
    model = staticfire.load(scripted(["7", "<|im_end|>"]))
    start = model.vocabulary.tokenizer.token_to_id("<|im_start|>")
    assert model.checked("<|im_start|>user\n", DecodingFlags(chat=False))[0][0] == start
    assert model.checked("<|im_start|>", DecodingFlags(chat=True))[0].count(start) == 3


@pytest.mark.slow
def test_an_answer_that_never_ends_gets_the_context_and_is_counted_as_cut(scripted, tmp_path):
    model = scripted(["4", "2", "4"])
    result = stage("generate", model=model, prompt="Go", chat=True, temperature=0).result
    assert (result["finish_reason"], result["cut"], result["new_tokens"] > 1400) == ("length", 1, True)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "answer": "1"}])
    assert (
        stage("evaluate", model=model, data=rows, metric="exact", max_new_tokens=5).result["metrics"]["cut_rows"] == 1
    )


def test_a_thought_that_the_prompt_has_opened_is_no_answer(scripted, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go", "answer": "7"}])
    for opening, mark in (("", 1), ("<think>", 0)):
        result = stage("evaluate", model=scripted(["7", "<|im_end|>"], opening), data=rows, metric="number").result
        assert result["metrics"]["accuracy"] == mark


def test_grpo_takes_its_limit_from_the_references(scripted, tmp_path, workspace):
    rows = [{"prompt": f"Go {number}", "answer": "~" * 300} for number in range(20)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = {"reward": "exact", "steps": 1, "batch": 1, "generations": 2} | QUICK
    stage("train_grpo", data=data, base=scripted(["7", "<|im_end|>"]), run="r", **flags)
    assert json.loads((workspace.runs / "r" / "config.json").read_text())["config"]["max_new_tokens"] == 600
