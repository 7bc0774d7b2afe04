"""--base: finding and pinning a model, and starting the hybrid model from it."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from staticfire.config.workspace import Workspace
from staticfire.models.base import find_base
from staticfire.models.causal.model import CausalModel
from staticfire.models.hybrid.llama_family import shape_of
from staticfire.models.hybrid.model import HybridModel
from staticfire.models.hybrid.task import started_from
from staticfire.models.lora import Lora
from tests.bases import random_model, refusal, save_base, stage
from tests.running import arguments, finish, flip_a_bit, start, train, weights
from tests.standins.hub_server import Repo

IDS = torch.randint(380, (2, 150), generator=torch.Generator().manual_seed(0))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 100}
QUICK = {"seq_len": 32, "batch": 2, "eval_tokens": 64}


@torch.no_grad()
def causal_logits(model):
    return model(IDS, 2, torch.zeros(2)) @ model.head_VD.T


@pytest.mark.parametrize("lora", [None, Lora(4, 8)], ids=["all", "lora"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"head_dim": 16, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
        ("qwen2", {}),
    ],
)
def test_before_the_first_step_the_causal_logits_are_the_sources(tmp_path, workspace, family, changes, lora):
    source = random_model(family, **changes)
    source.save_pretrained(tmp_path / "base", max_shard_size="40KB")
    base = find_base(str(tmp_path / "base"), workspace)
    torch.testing.assert_close(
        causal_logits(started_from(base, shape_of(base), lora, 0)), source(IDS).logits, atol=1e-4, rtol=1e-4
    )
    assert shape_of(base).parameters == source.num_parameters() + 32


def test_lora_checkpoints_hold_the_adapter_and_the_model_is_whole(bases, pairs_file, tmp_path, workspace, monkeypatch):
    base = shutil.copytree(bases("qwen2"), tmp_path / "base")
    flags = {"data": pairs_file, "base": base, "steps": 12, "block_size": 3, "response_only": True, "batch": 4}
    flags |= {"lora_rank": 4, "lora_dropout": 0.2, "lora_targets": "q_proj,down", "lr": 0.02}
    whole = stage("train_diffusion", run="whole", **flags).result
    stored = load_file(next((workspace.runs / "whole" / "checkpoints").iterdir()) / "model.safetensors")
    assert {name.split(".")[2] for name in stored if name != "mask_embedding"} == {"query", "down"}
    # The merged model scores as the adapter did.
    evaluated = stage("evaluate", run="whole").result["metrics"]
    assert evaluated["ar_loss"] == pytest.approx(whole["metrics"]["ar_val_loss"], rel=1e-4)
    assert evaluated["diffusion_loss"] == pytest.approx(whole["metrics"]["diffusion_val_loss"], rel=1e-4)

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "deadline", 1.0)
        assert stage("train_diffusion", run="parts", **flags).result["status"] == "paused"
    shutil.rmtree(base)
    stage("train_diffusion", run="parts")
    assert weights(workspace.runs / "parts") == weights(workspace.runs / "whole")
    answer = HybridModel.load(whole["model"]).generate("the", mode="speculative", max_new_tokens=5)
    assert answer.text == answer.completion


def test_an_earlier_run_is_a_base_and_later_changes_to_it_do_not_reach_the_child(text_file, workspace):
    parent = HybridModel.load(train(text_file, run="parent", steps=10).result["model"])
    flags = {"data": text_file, "run": "child", "steps": 1, "lr": 1e-12, "block_size": 4, "mode_embedding": True}
    child = HybridModel.load(stage("train_diffusion", base="parent", **flags).result["model"])
    torch.testing.assert_close(child.causal_logits([1, 50, 60], 3), parent.causal_logits([1, 50, 60], 3))
    train(text_file, run="parent", steps=12)
    assert "it started from" in refusal("train_diffusion", base="parent", **flags)
    assert stage("train_diffusion", run="child", steps=2).result["step"] == 2
    causal = CausalModel.load(stage("train_lm", base="child", data=text_file, steps=1, lr=1e-12).result["model"])
    usable = (expected := parent.causal_logits([1, 50, 60], 3)).isfinite()  # which the mask token is not
    torch.testing.assert_close(causal.causal_logits([1, 50, 60], 3)[usable], expected[usable])


def test_a_damaged_copy_is_made_again_and_a_changed_source_is_refused(bases, text_file, tmp_path, workspace):
    base = shutil.copytree(bases(), tmp_path / "base")
    stage("train_diffusion", data=text_file, base=base, run="r", steps=1, **QUICK)
    (copy,) = workspace.data.glob("base-*/model.safetensors")
    flip_a_bit(copy)
    assert "Taking the base from" in stage("train_diffusion", run="r", steps=2).stderr
    flip_a_bit(copy), flip_a_bit(base / "model.safetensors")
    assert "has changed" in refusal("train_diffusion", run="r", steps=3)


@pytest.mark.slow
def test_a_hub_model_is_pinned_at_its_commit(bases, pairs_file, hub, workspace):
    files = {path.name: path.read_bytes() for path in bases().iterdir()} | {"modeling.py": b"raise SystemExit"}
    hub.repos["me/base"] = repo = Repo(commits=[files])
    words = ["train_sft", *arguments(data=pairs_file, base="me/base", steps=2, batch=2)]
    first, commit = finish(start(*words)).result, repo.sha
    adapter = json.loads((workspace.runs / first["run"] / "model" / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("me/base", commit)
    repo.commits.append(files | {"model.safetensors": b"broken"})
    shutil.rmtree(next(workspace.data.glob("base-*")))
    assert finish(start(*words)).result == first
    assert not [path for _, path in hub.requests if path.endswith((".py", f"{repo.sha}/model.safetensors"))]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"base": "gpt2"}, "the architecture 'gpt2'"),
        ({"base": "llama", "size": "base"}, "brings its own shape"),
        ({"base": "llama", "vocab_size": 500}, "brings its own tokenizer"),
        ({"base": "llama", "lora_rank": 2, "lora_targets": "qproj"}, "there is no 'qproj'"),
        ({"base": "llama", "lora_alpha": 2}, "only with --lora-rank"),
        ({"base": "tests/absent"}, "no folder and no run"),
        ({"base": "tests"}, "no model.safetensors"),
        ({"lora_rank": 2}, "Give it as --base"),
        ({"block_size": 64, "seq_len": 32}, "more than a row"),
        ({"response_only": True}, "needs rows with prompt and response"),
    ],
    ids=str,
)
def test_mistakes_are_refused_and_leave_no_run(bases, text_file, workspace, flags, cause):
    if flags.get("base") in ("gpt2", "llama"):
        flags = flags | {"base": bases(flags["base"])}
    assert cause in refusal("train_diffusion", data=text_file, **flags)
    assert not list(workspace.runs.glob("*"))


@pytest.mark.parametrize("name", ["train_diffusion", "train_lm"])
def test_a_missing_weight_is_an_error_and_not_a_random_draw(tmp_path, text_file, name):
    path = save_base(tmp_path / "base") / "model.safetensors"
    save_file({key: value for key, value in load_file(path).items() if key != "model.norm.weight"}, path)
    assert "model.norm.weight" in refusal(name, data=text_file, base=path.parent, steps=1, **QUICK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("train_diffusion", {"block_size": 4, "lora_rank": 2, "response_only": True}),
        ("train_diffusion", {"response_only": True}),
        ("train_lm", {}),
        ("train_sft", {"lora_dropout": 0.1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("large", [False, True])
def test_a_dry_run_counts_what_the_formula_gives(
    bases, pairs_file, tmp_path, workspace, monkeypatch, name, flags, large
):
    base = shutil.copytree(bases("qwen2"), tmp_path / "base")
    config = transformers.AutoConfig.from_pretrained(base)
    if large:  # its weights are never read
        config.update(
            {
                "hidden_size": 1024,
                "intermediate_size": 4096,
                "num_hidden_layers": 20,
                "layer_types": ["full_attention"] * 20,
            }
        )
        config.save_pretrained(base)
    result = stage(name, data=pairs_file, base=base, dry_run=True, **flags).result
    assert any("random weights" in note for note in result["shrunk"]) == large
    assert not workspace.home.exists() or not [*workspace.runs.glob("*"), *workspace.data.glob("*")]
    assert f"--base {base}" in result["plans"][1]["command"]
    if not large:
        trained = stage(name, data=pairs_file, base=base, **flags).result
        record = json.loads((workspace.runs / trained["run"] / "config.json").read_text())
        assert (result["parameters"], result["steps"]) == (record["parameters"], trained["steps"])


@pytest.mark.slow
def test_the_dry_run_of_lora_on_an_8b_llama_fits_an_l4(bases, pairs_file, tmp_path):
    base = shutil.copytree(bases(), tmp_path / "base")
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    transformers.LlamaConfig(**sizes, **heads).save_pretrained(base)  # its weights are never read
    result = stage("train_sft", data=pairs_file, base=base, seq_len=2048, gpu="L4", dry_run=True).result
    fits = {plan["gpu"]: plan["fits"] for plan in result["plans"]}
    assert (round(result["parameters"] / 1e9), fits["L4"], fits["T4"]) == (8, True, False)
    assert result["memory"]["weights"] == pytest.approx(2 * result["parameters"], rel=0.01)
