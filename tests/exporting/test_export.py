"""export: the standard folder, GGUF under the real llama-server, and publishing."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from staticfire.config.errors import InputError
from staticfire.config.storage import verify
from staticfire.exporting import gguf_file
from staticfire.models.causal.model import CausalModel
from staticfire.models.hybrid.model import HybridModel
from tests.bases import VOCAB_SIZE, refusal, save_base, stage
from tests.models.test_bases import LLAMA3
from tests.running import arguments, finish, prose, start, train, training, wait_for
from tests.standins.hub_server import READ_ONLY_TOKEN, Repo

PROMPTS = ["the rocket burns 12345 and 3.14", "naïve café über 東京 2026", "valve,  pump\n\nthen 🚀 007"]


@pytest.fixture
def llama_server():
    try:
        return gguf_file.llama_cpp("llama-server")
    except InputError:
        assert not os.environ.get("LLAMA_CPP_BIN"), "LLAMA_CPP_BIN has no llama-server"
        pytest.skip("llama.cpp is not installed")


@contextlib.contextmanager
def serving(program, path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    exact = ["-t", "1", "-np", "1", "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    log = Path.home() / "server.log"
    process = subprocess.Popen(
        [program, "-m", path, "--host", "127.0.0.1", "--port", str(port), *exact], stderr=log.open("w")
    )

    def ask(route, **body):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode(), 120) as answer:
            return json.load(answer)

    def ready():
        assert process.poll() is None, log.read_text(errors="replace")
        with contextlib.suppress(urllib.error.URLError, ConnectionError):
            return ask("tokenize", content="a")

    try:
        wait_for(ready)
        yield ask
    finally:
        process.kill()
        process.wait()


def assert_llama_cpp_agrees(program, folder, prompts, tokens, tie=0.0):
    """Greedy output is compared up to the first two logits within `tie`, which fp16 may order either way."""
    compared = 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with serving(program, folder / "model-F16.gguf") as ask:
        for prompt in prompts:
            ids = tokenizer(prompt).input_ids
            assert ask("tokenize", content=prompt, add_special=True)["tokens"] == ids
            kept = {"output_scores": True, "return_dict_in_generate": True}
            written = model.generate(torch.tensor([ids]), max_new_tokens=tokens, do_sample=False, **kept)
            clear = int((-torch.cat(written.scores).topk(2).values.diff()[:, 0] >= tie).cumprod(0).sum())
            options = {"n_predict": tokens, "temperature": 0, "return_tokens": True, "cache_prompt": False}
            expected = written.sequences[0, len(ids) :].tolist()
            assert ask("completion", prompt=ids, **options)["tokens"][:clear] == expected[:clear]
            compared += clear
        assert compared >= tokens
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompts[0]}]
            expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            assert ask("apply-template", messages=messages)["prompt"] == expected


def sentencepiece_tokenizer():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(prose(9000).splitlines(), trainers.BpeTrainer(vocab_size=120, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab, merges = {token: id_ for id_, token in enumerate(tokens)}, list(map(tuple, learnt["merges"]))
    assert len(vocab) <= VOCAB_SIZE
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_an_adapter_is_merged_into_a_folder_that_needs_nothing_else(bases, pairs_file, workspace, tmp_path, family):
    trained = stage("train_sft", data=pairs_file, base=bases(family), run="r", steps=5, lr=0.01, gpu="L4").result
    adapter = CausalModel.load(trained["model"])
    assert not stage("export", run="r", dry_run=True).result.get("files")
    stage("export", run="r", out=(out := tmp_path / "out"))
    shutil.rmtree(workspace.home)

    messages = [{"role": "user", "content": "the rocket"}]
    ids = (
        transformers.AutoTokenizer.from_pretrained(out)
        .apply_chat_template(messages, add_generation_prompt=True)
        .input_ids
    )
    assert ids == adapter.vocabulary.prompt(messages)
    logits = transformers.AutoModelForCausalLM.from_pretrained(out)(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(logits, adapter.causal_logits(ids, len(ids)), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits, CausalModel.load(bases(family)).causal_logits(ids, len(ids)), atol=0.1)
    card = (out / "README.md").read_text()
    assert all(text in card for text in ('"lora_rank": 16', '"data": "pairs.jsonl"', "ar_bits_per_byte", "0.00 USD"))
    assert not [path for path in out.iterdir() if str(tmp_path.parent).encode() in path.read_bytes()]


def test_a_hybrid_run_exports_whole_and_as_a_standard_model(text_file, workspace):
    train(text_file, run="r", steps=40, mode_embedding=True, rope_scale=2, block_size=4)
    result = stage("export", run="r", gguf="f16, q8_0").result
    out = workspace.runs / "r" / "export"
    expected = HybridModel.load(out / "hybrid").generate("the café", temperature=0, max_new_tokens=8).text
    pipeline = transformers.pipeline("text-generation", out, device="cpu")
    assert pipeline("the café", max_new_tokens=8, do_sample=False)[0]["generated_text"] == expected
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(out / "model-Q8_0.gguf").tensors}
    assert [types[f"blk.0.{name}.weight"] for name in ("attn_q", "ffn_down", "attn_norm")] == ["Q8_0", "F16", "F32"]
    assert types["output.weight"] == "Q8_0"
    train(text_file, run="tied", steps=1, tie_head=True, no_qk_norm=True)
    tied = gguf.GGUFReader(stage("export", run="tied", gguf="F16").result["folder"] + "/model-F16.gguf")
    assert not {"output.weight", "blk.0.attn_q_norm.weight"} & {tensor.name for tensor in tied.tensors}
    assert set(verify(out)) == result["files"].keys() - {"manifest.json"}

    assert "model-F16.gguf" not in stage("export", run="r").result["files"]
    (out / "notes.txt").write_text("mine")
    assert "more than an earlier export" in refusal("export", run="r")
    assert "overlaps the model" in refusal("export", run="r", out=workspace.runs)
    train(text_file, run="masked", steps=1, ar_fraction=0)
    assert "config.json" not in stage("export", run="masked").result["files"]
    assert "no causal mode" in refusal("export", run="masked", gguf="F16")


def test_what_cannot_become_gguf_is_refused_before_any_work(bases, tmp_path, monkeypatch):
    assert "the architecture 'gpt2'" in refusal("export", model=bases("gpt2"), out=tmp_path / "out", gguf="F16")
    assert "choose from F16" in refusal("export", model=bases(), out=tmp_path / "out", gguf="Q5")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("LLAMA_CPP_BIN", raising=False)
    assert "conda install -c conda-forge llama.cpp" in refusal(
        "export", model=bases(), out=tmp_path / "out", gguf="Q4_K_M"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama3", "qwen2", "sentencepiece", "hybrid"])
def test_llama_server_reads_and_writes_the_tokens_of_transformers(llama_server, text_file, tmp_path, kind):
    if kind == "hybrid":
        train(text_file, run="r", steps=100, seq_len=64, rope_scale=2)
    else:
        rope = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}} if kind == "llama3" else {}
        tokenizer = sentencepiece_tokenizer() if kind == "sentencepiece" else None
        base = save_base(tmp_path / "base", "qwen2" if kind == "qwen2" else "llama", tokenizer, hidden_size=64, **rope)
        stage("train_lm", data=text_file, base=base, run="r", steps=60, seq_len=64, batch=4, lr=0.01)
    files = stage("export", run="r", out=tmp_path / "out", gguf="F16,Q8_0,Q4_K_M").result["files"]
    assert files["model-Q4_K_M.gguf"] < files["model-Q8_0.gguf"] < files["model-F16.gguf"]
    assert_llama_cpp_agrees(llama_server, tmp_path / "out", PROMPTS, tokens=8, tie=0.01)


@pytest.mark.slow
@pytest.mark.skipif("STATICFIRE_TEST_EXPORT" not in os.environ, reason="names the F16 export of a real model")
def test_llama_server_agrees_on_a_real_model(llama_server):
    prompts = [*PROMPTS, "The sum of 1234 and 5678 is", "¿Dónde está la estación? Está a 250 metros"]
    assert_llama_cpp_agrees(llama_server, Path(os.environ["STATICFIRE_TEST_EXPORT"]), prompts, tokens=16)


@pytest.mark.slow
def test_a_finished_run_is_published_in_private_and_a_failure_loses_nothing(hub, text_file):
    words = training(text_file, run="r", steps=2, publish="me/model")
    hub.fault = lambda method, path: 403 if path.endswith("/commit/main") else None
    failed = finish(start(*words))
    assert (failed.status, failed.result["status"], "repeat the command" in failed.stderr) == (1, "finished", True)
    hub.fault = lambda method, path: None
    assert finish(start(*words)).result["published"] == "me/model"
    repo = hub.repos["me/model"]
    assert (repo.private, len(repo.commits)) == (True, 2)
    assert {"README.md", "model.safetensors", "tokenizer.json", "hybrid/model.safetensors"} <= repo.files.keys()
    assert finish(start("generate", *arguments(model="me/model", prompt="the", max_new_tokens=2))).status == 0

    repo.files["model-F16.gguf"] = repo.files["LICENSE"] = b"earlier"
    repo.private = False
    assert "is public" in finish(start("export", "--run", "r", "--publish", "me/model")).result["error"]
    assert finish(start("export", *arguments(run="r", publish="me/model", public=True))).status == 0
    assert ("LICENSE" in repo.files, "model-F16.gguf" in repo.files) == (True, False)

    train(text_file, run="other", steps=1)
    before = dict(repo.files)
    words = ["export", *arguments(run="other", publish="me/model", public=True)]
    assert "holds the model of r" in finish(start(*words)).result["error"]
    hub.repos.setdefault("me/theirs", Repo()).files["pytorch_model.bin"] = b"another's"
    refused = finish(start(*training(text_file, steps=2, publish="me/theirs")))
    assert ("--replace" in refused.result["error"], repo.files) == (True, before)
    assert finish(start(*words, "--replace")).status == 0
    assert b"# other" in repo.files["README.md"]


@pytest.mark.parametrize("exists", [False, True])
def test_write_access_is_checked_before_training(hub, text_file, workspace, monkeypatch, exists):
    monkeypatch.setenv("HF_TOKEN", READ_ONLY_TOKEN)
    hub.repos |= {"me/model": Repo()} if exists else {}
    ran = finish(start(*training(text_file, steps=2, publish="me/model", dry_run=None if exists else True)))
    assert (ran.status, "access" in ran.result["error"], workspace.data.exists()) == (2, True, False)


@pytest.mark.slow
def test_a_default_hybrid_has_its_own_logits_as_qwen3_and_in_llama_cpp(text_file, tmp_path, llama_server):
    own = HybridModel.load(train(text_file, run="r", steps=30, seq_len=32).result["model"])
    stage("export", run="r", out=(out := tmp_path / "out"), gguf="F16")
    standard, ids = transformers.AutoModelForCausalLM.from_pretrained(out), own.opening("the rocket engine burns")
    assert type(standard).__name__ == "Qwen3ForCausalLM"
    logits = standard(torch.tensor([ids])).logits[0].detach()
    logits[:, own.special.mask] = -torch.inf
    torch.testing.assert_close(logits, expected := own.causal_logits(ids, len(ids)), atol=1e-4, rtol=1e-4)
    with serving(llama_server, out / "model-F16.gguf") as ask:
        (step,) = ask("completion", prompt=ids, n_predict=1, temperature=0, n_probs=10)["completion_probabilities"]
    found = {each["id"]: each["logprob"] for each in step["top_logprobs"]}
    assert len(found) == 10
    assert list(found.values()) == pytest.approx(expected[-1].log_softmax(0)[list(found)].tolist(), abs=0.01)
