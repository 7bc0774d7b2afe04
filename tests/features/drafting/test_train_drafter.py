"""train_drafter, and decoding with what it trains: here, and in transformers from an export."""

import functools
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import staticfire
from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.engine.stopping import Stop
from staticfire.features.answers import Answers
from staticfire.features.drafting.timing import timed
from staticfire.grading.rows import StoredRows
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.drafter.network import Drafter
from staticfire.models.saved import SavedModel
from tests.bases import pairs, refusal, save_base, stage, write_rows
from tests.models.test_batcher import alone, requests, together
from tests.running import arguments, call

slow = pytest.mark.slow
SMALL = {"max_new_tokens": 16, "answer_batch": 8, "d_model": 32, "block_size": 4, "frequent_tokens": 64, "lr": 0.02}
SMALL |= {"device": "cpu", "eval_every": 1000}


@pytest.fixture(scope="module")
def prompts_file(tmp_path_factory):
    rows = [{"prompt": row["prompt"]} for row in pairs(40)]
    return write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", rows)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, bases, prompts_file):
    """The workspace and the result of a run called `fast`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATICFIRE_HOME", str(home := tmp_path_factory.mktemp("home")))
        ran = stage("train_drafter", base=bases(), data=prompts_file, run="fast", steps=40, **SMALL)
    return Workspace(home), ran.result


@pytest.fixture
def model(trained):
    return staticfire.load(trained[1]["model"], "cpu")


def drafting(asked, **more):
    return [(prompt, flags.model_copy(update={"mode": "speculative"} | more)) for prompt, flags in asked]


def held_out(trained):
    return StoredRows(Corpus.open(next(trained[0].data.glob("prompts-*"))), "val")


def test_the_base_is_untouched_and_the_logged_figure_is_what_decoding_gives(trained, model, bases):
    workspace, result = trained
    assert (workspace.runs / "fast/model/model.safetensors").read_bytes() == (
        bases() / "model.safetensors"
    ).read_bytes()
    flags = DecodingFlags(mode="speculative", draft_tokens=4, temperature=0, max_new_tokens=16)
    written = [model.continuation(row.ids, flags) for row in held_out(trained)]
    per_pass = sum(len(ids) for ids, _ in written) / sum(passes for _, passes in written)
    assert per_pass == pytest.approx(result["metrics"]["val_tokens_per_pass"], rel=0.1)  # stored states are rounded
    assert per_pass > 1.3


@pytest.mark.parametrize("draft_tokens", [None, 1, 4, 9])
def test_drafts_change_no_text_whether_greedy_or_sampled_or_in_a_batch(trained, model, draft_tokens):
    asked = requests(5, 20) + [(row.ids, DecodingFlags(temperature=0, max_new_tokens=16)) for row in held_out(trained)]
    asked.append(([1, *[40, 41] * 77], DecodingFlags(temperature=0, max_new_tokens=14)))  # it outgrows the context
    assert together(model, drafting(asked, draft_tokens=draft_tokens)) == alone(model, asked)


def test_a_draft_sees_nothing_after_its_anchor(trained, model):
    drafter, network = Drafter.load(trained[0].runs / "fast/model/drafter.safetensors", "cpu"), model.prepared_network
    tables, generator = drafter.tables(network.embedding_VD, network.head_VD), torch.Generator().manual_seed(0)
    tokens, states = torch.randint(3, 9, (2, 20), generator=generator), torch.randn(2, 20, 32, generator=generator)
    tokens[1, :12], states[1, :12] = tokens[0, :12], states[0, :12]
    with torch.no_grad():
        memories = drafter.memories(tables, states, tokens, torch.arange(20))
        found = drafter.draft(tables, memories, tokens, torch.tensor([11, 11]), 4, 0)
    torch.testing.assert_close(found[:, 0], found[:, 1])


def test_an_interruption_loses_no_finished_answers_and_resumes_exactly(bases, prompts_file, workspace, monkeypatch):
    flags, generate, batches = {"base": bases(), "data": prompts_file, "steps": 6} | SMALL, Answers._generate, []

    def stopping_once(self, prompts, room, check):
        batches.append(prompts)

        def stop():
            raise Stop("paused", "hours", "The time is over.")

        return generate(self, prompts, room, stop if len(batches) == 2 else check)

    monkeypatch.setattr(Answers, "_generate", stopping_once)
    paused = call("train_drafter", *arguments(run="stopped", **flags)).result
    assert (paused["status"], paused["step"]) == ("paused", 2)
    stage("train_drafter", run="stopped", **flags)
    assert batches[1] == batches[2] and batches.count(batches[0]) == 1

    damaged, before = min((workspace.cache / "answers").rglob("*.safetensors")), len(batches)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert "is damaged" in stage("train_drafter", run="whole", **flags).stderr
    assert len(batches) == before + 1
    stopped, whole = (load_file(workspace.runs / run / "model/drafter.safetensors") for run in ("stopped", "whole"))
    torch.testing.assert_close(stopped, whole, rtol=0, atol=0)


def test_generate_and_evaluate_use_the_drafter(trained, prompts_file, monkeypatch):
    monkeypatch.setenv("STATICFIRE_HOME", str(trained[0].home))
    flags = {"run": "fast", "prompts": prompts_file, "temperature": 0, "max_new_tokens": 12}
    plain, drafted = stage("generate", **flags), stage("generate", mode="speculative", draft_tokens=3, **flags)
    assert drafted.result["text"] == plain.result["text"]
    assert drafted.result["tokens_per_pass"] > 1.3 and plain.result["tokens_per_pass"] == 1
    for data in ({}, {"data": prompts_file, "eval_rows": 3}):
        result = stage("evaluate", run="fast", max_new_tokens=12, **data).result
        assert result["metrics"]["same_answers"] == result["rows"] and result["metrics"]["tokens_per_pass"] > 1


def test_evaluate_names_the_prompts_that_are_too_long(trained, tmp_path):
    flags, long = {"model": trained[1]["model"], "max_new_tokens": 2}, {"prompt": "§ " * 500}
    ran = stage("evaluate", data=write_rows(tmp_path / "a.jsonl", [long, {"prompt": "the rocket"}]), **flags)
    assert (ran.result["rows"], "Leaving out 1 prompt" in ran.stderr) == (1, True)
    assert "Every held-out prompt has" in refusal("evaluate", data=write_rows(tmp_path / "b.jsonl", [long]), **flags)


def test_transformers_decodes_an_export_with_its_drafter(trained, model, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    stage("export", model=trained[1]["model"], out=(out := tmp_path / "export"))
    assert not any(re.search(r"(from|import) staticfire", file.read_text()) for file in out.glob("custom_generate/*"))
    theirs, passes = transformers.AutoModelForCausalLM.from_pretrained(out), []
    theirs.model.norm.register_forward_hook(lambda *_: passes.append(1))
    ids = torch.tensor([held_out(trained)[0].ids])
    plain = functools.partial(theirs.generate, ids, max_new_tokens=16)
    fast = functools.partial(plain, custom_generate=str(out), trust_remote_code=True)
    expected, slower = plain(), len(passes)
    assert torch.equal(fast(draft_tokens=4), expected) and len(passes) - slower < slower
    for settings in ({}, {"repetition_penalty": 1.3}, {"do_sample": True, "temperature": 0.3}):
        written = [(torch.manual_seed(0), generate(**settings))[1] for generate in (plain, fast)]
        assert torch.equal(*written)
    with pytest.warns(UserWarning, match="without drafts"):
        assert torch.equal(fast(num_beams=2), plain(num_beams=2))
    ours = staticfire.load(out, "cpu")
    assert timed(ours, ids[0].tolist(), "speculative", 16).ids == timed(model, ids[0].tolist(), "ar", 16).ids


@slow
def test_the_harness_drafts_too(trained):
    pytest.importorskip("lm_eval")
    from staticfire.evaluation.harness import StaticfireLM

    asked = [SimpleNamespace(args=("the rocket", {"max_gen_toks": 8}))]
    plain, drafted = (StaticfireLM(trained[1]["model"], "cpu", **more) for more in ({}, {"mode": "speculative"}))
    assert plain.generate_until(asked) == drafted.generate_until(asked) != [""]


def test_a_hybrid_run_is_a_base_too(text_file, prompts_file):
    sizes = {"d_model": 32, "n_layers": 1, "n_heads": 2, "d_ff": 32, "vocab_size": 300, "seq_len": 64}
    stage("train_diffusion", data=text_file, run="own", steps=2, batch=2, eval_tokens=64, device="cpu", **sizes)
    stage("train_drafter", base="own", data=prompts_file, run="fast", steps=2, **SMALL)
    own, fast = (staticfire.load(name, "cpu") for name in ("own", "fast"))
    assert (own.default_mode, fast.default_mode, fast.answers) == ("ar", "speculative", False)
    assert fast.generate("a", mode="speculative", max_new_tokens=9).text == own.generate("a", max_new_tokens=9).text


def test_a_prompt_on_each_line_gives_the_drafter_of_the_same_rows(bases, prompts_file, tmp_path, workspace):
    lines = [json.loads(line)["prompt"] for line in prompts_file.read_text().splitlines()]
    (text := tmp_path / "prompts.txt").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    for run, data in (("rows", prompts_file), ("lines", text)):
        stage("train_drafter", base=bases(), data=data, run=run, steps=1, **SMALL)
    rows, lines = ((workspace.runs / run / "model/drafter.safetensors").read_bytes() for run in ("rows", "lines"))
    assert rows == lines


@slow
def test_the_dry_run_proves_and_prices_it(bases, prompts_file, workspace):
    flags = {"base": bases(), "data": prompts_file, "dry_run": True} | SMALL
    once, often = (stage("train_drafter", epochs=epochs, **flags).result for epochs in (1, 8))
    assert once["flops_per_token"] > often["flops_per_token"]  # the answers are paid for once
    assert not once["rows"] and once["samples"]["A prompt, as the base gets it"].endswith("assistant\n")
    assert once["plans"] and not (workspace.cache / "answers").exists()


def test_bad_input_is_named(bases, prompts_file, trained, tmp_path):
    flags = {"base": bases(), "data": prompts_file}
    assert "--data is needed: rows that have a prompt." in refusal("train_drafter", base=bases())
    assert "A drafter needs a Llama" in refusal("train_drafter", **flags | {"base": save_base(tmp_path / "g", "gpt2")})
    assert "one device" in refusal("train_drafter", processes=2, **flags)
    assert "160 positions" in refusal("train_drafter", seq_len=200, **flags)
    assert "train_drafter" in refusal("generate", model=bases(), mode="speculative")
    assert "--mode speculative" in refusal("generate", model=bases(), draft_tokens=2)

    folder = shutil.copytree(trained[1]["model"], tmp_path / "copy", ignore=shutil.ignore_patterns("manifest.json"))
    content = (path := folder / "drafter.safetensors").read_bytes()
    newer = content.replace(*(json.dumps(f'"format_version": {n}')[1:-1].encode() for n in (1, 7)))
    for changed, cause in ((content[:-9], "does not load"), (newer, "format version 7")):
        path.write_bytes(changed)
        with pytest.raises(InputError, match=cause):
            staticfire.load(folder, "cpu").generate("a", mode="speculative")


@pytest.mark.gpu
def test_on_cuda_it_trains_in_16_bits_and_drafts_in_graphs(bases, prompts_file, model, trained):
    flags = SMALL | {"device": "cuda", "max_new_tokens": 6, "limit": 12}
    assert stage("train_drafter", base=bases(), data=prompts_file, steps=2, **flags).result["metrics"]["draft_loss"] > 0
    on_card = SavedModel.find(trained[1]["model"], trained[0]).load("cuda", trained[0])
    asked = [(held_out(trained)[0].ids, DecodingFlags(temperature=0, max_new_tokens=24)), *requests(3, 16)[:2]]
    assert together(on_card, drafting(asked, draft_tokens=2)) == alone(model, asked)
