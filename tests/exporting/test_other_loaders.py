"""What a run writes gives our own logits in peft and in transformers 4."""

import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import staticfire
from staticfire.models.causal.loading import load_model
from tests.bases import logits, save_base, stage
from tests.models.test_bases import LLAMA3
from tests.running import QUICK, ROOT, train

TRANSFORMERS_4 = ROOT / ".venv" / "transformers4"
TUNING = {"steps": 2, "batch": 2, "lr": 0.02} | QUICK
TEXT = "the rocket burns 12345<|im_end|> naïve"
READER = """
import json, sys, torch, transformers
found = []
for folder in sys.argv[2:]:
    ids = transformers.AutoTokenizer.from_pretrained(folder)(sys.argv[1]).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    found.append([ids, model(torch.arange(3, 20)[None]).logits.tolist()])
print(json.dumps([transformers.__version__, found]))
"""


def test_an_adapter_on_an_adapter_is_one_adapter_on_the_first_base(pairs_file, workspace, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(base := save_base(tmp_path / "base"))
    model.get_input_embeddings().weight.data[1:3] = 0  # the template's tokens, which the first adapter then trains
    model.save_pretrained(base)
    stage("train_sft", data=pairs_file, base=base, run="a", lora_targets="q_proj,up_proj", lora_rank=4, **TUNING)
    stage("train_sft", data=pairs_file, base="a", run="b", lora_targets="q_proj,v_proj", lora_alpha=5, **TUNING)
    result = stage("train_sft", data=pairs_file, base="b", run="c", **TUNING).result
    evaluated = stage("evaluate", run="c", **QUICK).result
    assert evaluated["metrics"]["ar_loss"] == pytest.approx(result["metrics"]["ar_val_loss"], rel=2e-3)

    ours = logits(load_model(folder := workspace.runs / "c" / "model"))
    assert json.loads((folder / "adapter_config.json").read_text())["trainable_token_indices"]
    shutil.rmtree(workspace.data)
    theirs = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), folder)
    torch.testing.assert_close(logits(theirs), ours, atol=1e-4, rtol=1e-4)
    stage("export", run="c", out=tmp_path / "out")
    assert not list((tmp_path / "out").glob("adapter*")), "vLLM refuses an adapter that has trained tokens"


def test_an_adapter_names_a_copy_of_a_base_that_its_run_may_replace(pairs_file, bases, workspace):
    stage("train_sft", data=pairs_file, base=bases(), run="a", all_weights=True, **TUNING)
    stage("train_sft", data=pairs_file, base="a", run="b", **TUNING)
    stage("train_sft", run="a", steps=4)
    folder = workspace.runs / "b" / "model"
    named = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    theirs = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(named), folder)
    torch.testing.assert_close(logits(theirs), logits(load_model(folder)), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS_4.exists(), reason="`make test-all` installs transformers 4")
def test_transformers_4_reads_exports_and_model_folders(text_file, pairs_file, workspace, tmp_path):
    thetas = {"sliding_attention": 300.0, "full_attention": 70.0}
    gemma = {"head_dim": 8, "sliding_window": 8, "layer_types": list(thetas)}
    gemma["rope_parameters"] = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()}
    settings = {
        "llama": {"rope_parameters": LLAMA3 | {"rope_theta": 50.0}},
        "qwen2": {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        "gemma3_text": gemma,
    }
    folders = []
    for family, changes in settings.items():
        base = save_base(tmp_path / family, family, **changes)
        stage("train_sft", data=pairs_file, base=base, run=family, all_weights=family == "llama" or None, **TUNING)
        folders.append(staticfire.export(run=family).folder)
    train(text_file, run="hybrid", steps=2)
    folders += [staticfire.export(run="hybrid").folder, str(workspace.runs / "llama" / "model")]

    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}
    read = subprocess.run(
        [sys.executable, "-c", READER, TEXT, *folders], env=environment, capture_output=True, text=True
    )
    assert read.returncode == 0, read.stderr
    version, found = json.loads(read.stdout)
    assert version.startswith("4.57")
    for folder, (ids, theirs) in zip(folders, found, strict=True):
        assert ids == transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids, folder
        ours = logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
        torch.testing.assert_close(torch.tensor(theirs), ours, atol=1e-4, rtol=1e-4, msg=folder)
