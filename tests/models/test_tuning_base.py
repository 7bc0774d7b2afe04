"""Models that were pre-trained here, as the base of train_sft and train_dpo."""

import shutil

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

import staticfire
from tests.bases import refusal, stage, write_rows
from tests.features.preferences.test_train_dpo import preferences
from tests.running import QUICK, train

QUESTION = [{"role": "user", "content": "the rocket"}]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["train_diffusion", "train_lm"])
def test_it_gets_a_template_whose_tokens_an_adapter_learns(first, text_file, pairs_file, bases, workspace):
    if first == "train_lm":
        stage(first, architecture=bases(), vocab_size=320, data=text_file, run="pre", steps=100, seq_len=64, **QUICK)
    else:
        train(text_file, run="pre", steps=10, seq_len=64, vocab_size=320)
    folder = stage("train_sft", base="pre", data=pairs_file, run="chat", steps=60, batch=8, lr=0.02, **QUICK).result[
        "model"
    ]
    answer = staticfire.load("chat").generate(QUESTION, temperature=0, max_new_tokens=30)
    assert answer.finish_reason == "stop", answer.text

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids).count("<|im_start|>") == 2
    assert ids == staticfire.load("chat").vocabulary.prompt(QUESTION)
    written = AutoPeftModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([ids]), max_new_tokens=30, do_sample=False
    )
    assert tokenizer.decode(written[0, len(ids) :]) == f"{answer.text}<|im_end|>"

    shutil.rmtree(next(workspace.data.glob("tuning-*")))
    assert "makes that copy again" in refusal("generate", run="chat")
    stage("train_sft", run="chat")
    assert staticfire.load("chat").generate(QUESTION, temperature=0, max_new_tokens=30).text == answer.text


def test_dpo_starts_from_the_hybrids_causal_mode(text_file, tmp_path, workspace):
    train(text_file, run="pre", steps=10, seq_len=64)
    stage("train_dpo", base="pre", data=write_rows(tmp_path / "pairs.jsonl", preferences(40)), steps=1, **QUICK)
    ids = list(range(4, 30))
    copy = staticfire.load(next(workspace.data.glob("tuning-*"))).causal_logits(ids, len(ids))
    own = staticfire.load("pre").causal_logits(ids, len(ids))
    torch.testing.assert_close(copy[:, 4:300], own[:, 4:300], atol=1e-4, rtol=1e-4)
