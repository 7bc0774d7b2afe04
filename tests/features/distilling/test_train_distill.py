"""A small model learns a teacher's answers from prompts alone."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import staticfire
from staticfire.features.answers import Answers
from staticfire_kernels import linear_divergence
from staticfire_kernels.divergence import divergence
from tests.bases import byte_level_tokenizer, pairs, refusal, save_base, stage, write_rows
from tests.running import arguments, call, summary, train

LEARNING = {"steps": 120, "batch": 8, "lr": 0.01, "max_new_tokens": 12, "all_weights": True}
SHORT = {"steps": 4, "batch": 4, "max_new_tokens": 6, "answer_batch": 8}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A wider model that has learnt which of two answers goes with a prompt."""
    folder = tmp_path_factory.mktemp("teacher")
    base = save_base(folder / "base", hidden_size=48)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATICFIRE_HOME", str(folder / "home"))
        data = write_rows(folder / "pairs.jsonl", pairs(200))
        return stage("train_sft", base=base, data=data, all_weights=True, steps=120, batch=8, lr=0.01).result["model"]


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in pairs(200, seed=1)])


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_loss_and_its_gradients_are_trls(beta):
    from trl.trainer.distillation_trainer import _chunked_divergence_loss

    torch.manual_seed(0)
    hidden, head = torch.randn(23, 8, requires_grad=True), torch.randn(50, 8, requires_grad=True)
    states, their_head = torch.randn(23, 12), torch.randn(50, 12)
    theirs = _chunked_divergence_loss(hidden[None], states[None], head, their_head, torch.ones(1, 23), beta)[0]
    chunked = linear_divergence(hidden, head, lambda rows: states[rows] @ their_head.T, beta, chunk_rows=5)
    for ours in (chunked / 23, divergence(hidden @ head.T, states @ their_head.T, beta) / 23):
        torch.testing.assert_close(ours, theirs)
        gradients = (torch.autograd.grad(loss, [hidden, head], retain_graph=True) for loss in (ours, theirs))
        torch.testing.assert_close(*gradients)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"on_policy": 0.25, "beta": 0.1}, {"text_only": True}])
def test_the_student_comes_to_agree_and_its_figure_is_that_of_its_greedy_answers(
    flags, teacher, prompts, bases, tmp_path
):
    held_out = [row["prompt"] for row in pairs(40, seed=2)]
    (val_data := tmp_path / "held_out.txt").write_text("\n".join(held_out), encoding="utf-8")
    result = stage(
        "train_distill", teacher=teacher, base=bases(), data=prompts, val_data=val_data, **LEARNING | flags
    ).result
    metrics = result["metrics"]
    assert metrics["base_agreement"] == 0 and metrics["val_agreement"] > 0.5
    own, theirs = (
        staticfire.load(each).generate_many(held_out, temperature=0, max_new_tokens=12)
        for each in (result["run"], teacher)
    )
    assert sum(a.ids == b.ids for a, b in zip(own, theirs, strict=True)) / 40 == metrics["val_agreement"]
    assert all(
        metrics[f"{model}_{unit}_per_1000"] > 0 for model in ("student", "teacher") for unit in ("seconds", "usd")
    )
    assert "(before: 0.0%)" in summary(result, "train_distill")
    assert call("report", "--out", tmp_path / "report.html").status == 0
    assert "USD for 1,000 answers, teacher" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_with_another_tokenizer_it_learns_the_text_and_says_so(teacher, prompts, tmp_path):
    flags = {"teacher": teacher, "base": save_base(tmp_path / "other", "qwen2"), "data": prompts}
    ran = stage("train_distill", **flags | LEARNING)
    assert "so the student learns its text" in ran.stderr
    answer = staticfire.load(ran.result["run"]).generate("valve pump 7", temperature=0)
    assert (answer.text in {row["response"] for row in pairs()}, answer.finish_reason) == (True, "stop")
    assert "--on-policy needs a teacher with the student's tokenizer" in refusal(
        "train_distill", on_policy=0.5, **flags
    )


def test_a_student_without_a_template_takes_the_teachers(teacher, prompts, tmp_path):
    tokenizer = byte_level_tokenizer("llama")
    tokenizer.chat_template, tokenizer.eos_token = None, "<|endoftext|>"
    ran = stage(
        "train_distill", teacher=teacher, base=save_base(tmp_path / "plain", tokenizer=tokenizer), data=prompts, **SHORT
    )
    assert "learns its text" not in ran.stderr
    assert "<|im_start|>" in transformers.AutoTokenizer.from_pretrained(ran.result["model"]).chat_template


@pytest.mark.slow
@pytest.mark.parametrize("side", ["teacher", "base"])
def test_either_model_may_cap_its_logits_and_have_a_larger_vocabulary(side, bases, prompts, tmp_path):
    odd = save_base(tmp_path / "odd", "gemma2", byte_level_tokenizer("llama"), head_dim=8, vocab_size=448)
    flags = {"teacher": bases(), "base": bases(), side: odd, "data": prompts, "on_policy": 0.5, "lr": 0.02}
    losses = [
        stage("train_distill", run="r", **flags | SHORT | {"steps": steps}).result["metrics"]["val_loss"]
        for steps in (1, 20)
    ]
    assert 0 < losses[1] < losses[0]


def test_a_model_has_nothing_to_learn_from_itself_and_a_hybrid_run_can_teach(bases, prompts, text_file):
    metrics = stage("train_distill", teacher=bases(), base=bases(), data=prompts, lr=1e-9, **SHORT).result["metrics"]
    assert metrics["val_loss"] < 1e-4
    train(text_file, run="hybrid", steps=2, seq_len=64)
    assert (
        stage("train_distill", teacher="hybrid", base=bases(), data=prompts, **SHORT).result["metrics"]["val_loss"] > 0
    )


@pytest.mark.slow
def test_answers_are_made_once_and_a_paused_run_ends_as_an_unbroken_one(teacher, prompts, bases, tmp_path, monkeypatch):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    flags = {"teacher": copy, "base": bases(), "data": prompts, "on_policy": 0.5, "precision": "bf16"} | SHORT
    whole = stage("train_distill", **flags).result
    monkeypatch.setattr(Answers, "_generate", lambda *_: pytest.fail("the teacher answered again"))
    assert stage("train_distill", run="r", pause_at=0.5, **flags).result["status"] == "paused"
    assert "it learnt from" in refusal("train_distill", run="r", teacher=bases())
    shutil.rmtree(copy)
    resumed = stage("train_distill", run="r", precision="bf16").result
    torch.testing.assert_close(
        *(load_file(f"{each['model']}/adapter_model.safetensors") for each in (whole, resumed)), rtol=0, atol=0
    )


def test_a_dry_run_shows_the_teachers_answer_and_prices_its_work(teacher, prompts, bases, workspace):
    result = stage("train_distill", teacher=teacher, base=bases(), data=prompts, dry_run=True).result
    assert any(row["response"] in json.dumps(result["samples"]) for row in pairs())
    assert all(plan["usd"][1] > 0 for plan in result["plans"]) and not workspace.runs.exists()


def test_refusals(teacher, prompts, bases, tmp_path):
    assert "--teacher is needed" in refusal("train_distill", base=bases(), data=prompts)
    short = save_base(tmp_path / "short", max_position_embeddings=24)
    assert "and the teacher reads 24" in refusal("train_distill", teacher=short, base=bases(), data=prompts)
    ran = call("train_distill", *arguments(teacher=teacher, text_only=True, beta=1))
    assert "--beta is for the teacher's distribution" in ran.result["error"]
    stage("train_distill", teacher=teacher, base=bases(), data=prompts, run="r", **SHORT)
    assert "have no answers" in refusal("evaluate", run="r")
