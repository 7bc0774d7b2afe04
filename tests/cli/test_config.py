"""`staticfire config` prints a file that repeats a run."""

import pytest

from tests.bases import stage, write_rows
from tests.features.preferences.test_train_dpo import preferences
from tests.running import QUICK, SMALL_MODEL, call
from tests.tasks import write_task


def cases(text_file, pairs_file, base, folder):
    pre = {"data": text_file, "steps": 2}
    tuning = {"data": pairs_file, "base": base, "steps": 2}
    return {
        "from scratch": ("train_diffusion", pre | SMALL_MODEL | {"tie_head": True, "seed": 3}),
        "first recipe": ("train_diffusion", pre | SMALL_MODEL | {"recipe_version": 1}),
        "a size by its tokens": ("train_diffusion", {"data": text_file, "size": "auto", "tokens": 2000}),
        "adapted": ("train_diffusion", pre | {"base": base, "lora_rank": 2, "seq_len": 16}),
        "an architecture": ("train_lm", pre | {"architecture": base, "vocab_size": 300, "seq_len": 16}),
        "lora": ("train_sft", tuning | {"lora_targets": "q_proj", "text_field": "prompt+response"}),
        "default target": ("train_sft", {"data": pairs_file, "base": base, "all_weights": True}),
        "pairs": ("train_dpo", tuning | {"data": write_rows(folder / "pairs.jsonl", preferences(40)), "beta": 0.3}),
        "rewards": ("train_grpo", tuning | {"reward": "exact", "max_new_tokens": 3, "generations": 2, "batch": 2}),
        "teacher": ("train_distill", tuning | {"teacher": base, "max_new_tokens": 3}),
        "custom": ("train_custom", {"task": write_task(folder / "task"), "steps": 2}),
    }


NAMES = ["from scratch", "first recipe", "a size by its tokens", "adapted", "an architecture", "lora", "default target"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "pairs", "rewards", "teacher", "custom"])
def test_the_file_gives_the_same_weights(name, text_file, pairs_file, bases, tmp_path, workspace):
    command, flags = cases(text_file, pairs_file, bases(), tmp_path)[name]
    stage(command, run="first", **flags | QUICK)
    (file := tmp_path / "run.toml").write_text(call("config", "first").result["toml"])
    stage(command, run="second", config=file, **QUICK)
    first, second = (
        next((workspace.runs / run / "model").glob("*.safetensors")).read_bytes() for run in ("first", "second")
    )
    assert first == second
