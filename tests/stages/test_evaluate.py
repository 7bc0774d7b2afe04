"""The evaluate stage, its place in the report, and the adapter for lm-evaluation-harness."""

import contextlib
import json
import math
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from staticfire.models.hybrid.model import HybridModel
from staticfire.models.metrics import figures
from tests.bases import refusal, stage, write_rows
from tests.cli.test_listing import Page
from tests.running import ROOT, call, prose, summary, train


@pytest.mark.slow
@pytest.mark.parametrize("block_size", [None, 4])
def test_it_repeats_the_runs_figures_and_the_report_plots_them(text_file, tmp_path, block_size):
    objective = {"block_size": block_size} if block_size else {"full_sequence": True}
    trained = train(text_file, run="r", steps=120, eval_tokens=4096, **objective).result["metrics"]
    result = stage("evaluate", run="r", eval_tokens=4096).result
    metrics = result["metrics"]
    for name in ("ar", "diffusion"):
        assert metrics[f"{name}_bits_per_byte"] == pytest.approx(trained[f"{name}_bits_per_byte"])
        assert metrics[f"{name}_perplexity"] == pytest.approx(math.exp(trained[f"{name}_val_loss"]))
        assert 0 < metrics[f"{name}_bits_per_byte_se"] < 0.1 * metrics[f"{name}_bits_per_byte"]
    assert metrics["ar_loss"] < metrics["unigram_loss"] < math.log(300)
    curve = {(point["mode"], point["tokens_per_pass"]): point["bits_per_byte"] for point in result["curve"]}
    assert curve["diffusion", 1] == metrics["diffusion_bits_per_byte"] < curve["diffusion", block_size or 16]
    assert ("speculative" in dict(curve.keys())) == bool(block_size)
    assert "Diffusion (upper bound)" in summary(result)

    def report():
        call("report", "r", "--out", tmp_path / "out.html")
        return Page(tmp_path / "out.html").text

    assert all(text in report() for text in ("tokens a forward pass", "Unigram baseline"))
    train(text_file, run="r", steps=121, **objective)
    assert "Unigram baseline" not in report(), "those figures are of another model"


def test_all_of_other_data_is_scored(text_file, tmp_path, workspace):
    folder = train(text_file, run="r", steps=5).result["model"]
    (other := tmp_path / "other.txt").write_text(text := "a rocket, naïve", encoding="utf-8")
    model, result = HybridModel.load(folder), stage("evaluate", model=folder, data=other).result
    ids = [*model.opening(text), model.special.eos]
    nats = -model.causal_logits(ids[:-1], len(ids) - 1).log_softmax(1)[range(len(ids) - 1), ids[1:]].sum()
    assert result["metrics"]["ar_bits_per_byte"] == pytest.approx(
        float(nats) / math.log(2) / len(text.encode()), rel=1e-5
    )
    assert (result["metrics"]["ar_bits_per_byte_se"], result["unigram_fitted_on"]) == (None, "the scored text itself")

    assert "With --model, give --data" in refusal("evaluate", model=folder)
    assert "says how to read --data" in refusal("evaluate", run="r", limit=3)
    prepared = stage("prepare_data", data=text_file, vocab_size=280).result["data"]
    assert "another tokenizer" in refusal("evaluate", run="r", data=prepared)
    shutil.rmtree(workspace.data)
    assert "Repeat its training command" in refusal("evaluate", run="r")


def test_the_standard_error_is_the_spread_over_samples():
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 50, (1500, 60))
    results = [figures(n * generator.normal(3, 1, 60), n, 4 * n) for n in lengths]
    for name in ("loss", "bits_per_byte"):
        assert np.mean([r[f"{name}_se"] for r in results]) == pytest.approx(
            np.std([r[name] for r in results]), rel=0.08
        )


@pytest.mark.slow
def test_the_real_harness_gives_the_figures_of_its_own_transformers_adapter(bases, text_file, tmp_path):
    from lm_eval.models.huggingface import HFLM

    lines = [line.split() for line in prose(500, seed=3).splitlines()]
    rows = [
        {"start": " ".join(w[:5]), "endings": [w[5], "pump café"], "long": prose(900, seed=n)}
        for n, w in enumerate(lines)
    ]
    common = {"dataset_path": "json", "test_split": "train"}
    common["dataset_kwargs"] = {"data_files": str(write_rows(tmp_path / "rows.jsonl", rows))}
    tasks = {
        "choice": {
            "output_type": "multiple_choice",
            "doc_to_text": "start",
            "doc_to_choice": "endings",
            "doc_to_target": 0,
        },
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "long"},
        "writing": {"output_type": "generate_until", "doc_to_text": "start", "doc_to_target": "start"},
    }
    tasks["writing"]["generation_kwargs"] = {"until": ["e"], "max_gen_toks": 8, "do_sample": False}
    (tmp_path / "tasks").mkdir()
    for name, task in tasks.items():
        (tmp_path / "tasks" / f"{name}.yaml").write_text(json.dumps(common | task | {"task": f"local_{name}"}))
    stage("train_diffusion", data=text_file, base=bases("qwen2"), run="r", steps=40, seq_len=32, block_size=3, lr=0.01)
    exported = stage("export", run="r").result["folder"]

    words = ["--model", "staticfire", "--model_args", "model=r,mode=speculative", "--device", "cpu", "--batch_size", 4]
    words += ["--tasks", ",".join(f"local_{name}" for name in tasks), "--include_path", tmp_path / "tasks"]
    words += ["--log_samples", "--output_path", tmp_path / "out"]
    command = [sys.executable, "-m", "local_runner", "harness", *map(str, words)]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    files = {name: next((tmp_path / "out").rglob(f"samples_local_{name}_*")) for name in tasks}
    ours = {name: [json.loads(row)["filtered_resps"] for row in path.open()] for name, path in files.items()}

    theirs, options = HFLM(exported, device="cpu"), tasks["writing"]["generation_kwargs"]
    written = theirs.generate_until([SimpleNamespace(args=(row["start"], dict(options))) for row in rows])
    assert ([text for (text,) in ours["writing"]], any(written)) == (written, True)
    asked = [SimpleNamespace(args=(row["start"], f" {ending}")) for row in rows for ending in row["endings"]]
    scores = [float(score) for row in ours["choice"] for score, _ in row]
    assert scores == pytest.approx([score for score, _ in theirs.loglikelihood(asked)], rel=1e-4)
    # Left to itself, the other adapter would also score the begin token that this tokenizer adds.
    other = HFLM(exported, device="cpu", add_bos_token=False)
    expected = other.loglikelihood_rolling([SimpleNamespace(args=(row["long"],)) for row in rows])
    assert [float(score) for (score,) in ours["rolling"]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_the_harness_applies_the_chat_template_and_works_in_batches(bases):
    from lm_eval.models.huggingface import HFLM

    from staticfire.evaluation.harness import StaticfireLM

    ours, theirs = StaticfireLM(str(bases()), "cpu", "3"), HFLM(str(bases()), device="cpu", add_bos_token=False)
    chats = [[{"role": "user", "content": line[: 10 + 4 * n]}] for n, line in enumerate(prose(400).splitlines())]
    begun = [*chats[0], {"role": "assistant", "content": "the valve"}]
    texts = [*map(ours.apply_chat_template, chats), ours.apply_chat_template(begun, False)]
    assert texts == [*map(theirs.apply_chat_template, chats), theirs.apply_chat_template(begun, False)]
    writing = [SimpleNamespace(args=(text, {"until": ["o"], "max_gen_toks": 6})) for text in texts]
    assert ours.generate_until(writing) == theirs.generate_until(writing)
    # The other adapter would score the line end of the prompt too.
    asked = [(text, answer) for text in texts for answer in (" pump", " burns slowly")]
    tokens = [(pair, theirs.tok_encode(pair[0]), theirs.tok_encode(pair[1])) for pair in asked]
    scores = ours.loglikelihood([SimpleNamespace(args=pair) for pair in asked])
    np.testing.assert_allclose(scores, theirs._loglikelihood_tokens(tokens), rtol=1e-4)


def write_tasks(folder):
    """A task whose data lies beside its file."""
    folder.mkdir()
    lines = [line.split() for line in prose(700, seed=3).splitlines()]
    write_rows(folder / "rows.jsonl", [{"start": " ".join(w[:5]), "endings": [w[5], "pump café"]} for w in lines])
    task = {"task": "endings", "dataset_path": "json", "dataset_kwargs": {"data_files": "rows.jsonl"}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "start", "doc_to_target": 0}
    (folder / "endings.yaml").write_text(json.dumps(task | {"doc_to_choice": "endings"}))
    return folder


@pytest.mark.slow
def test_tasks_are_a_stage_with_a_dry_run_a_rival_and_a_place_in_the_report(bases, text_file, tmp_path, workspace):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    stage("train_lm", base=bases(), data=text_file, run="r", steps=20, seq_len=32, lr=0.01)
    flags = {"run": "r", "tasks": "endings", "task_folder": (folder := write_tasks(tmp_path / "tasks"))}
    assert stage("evaluate", dry_run=True, **flags).result["plans"][0]["usd"][1] > 0
    assert not (workspace.runs / "r" / "evaluations.json").exists()
    result = stage("evaluate", against=bases(), **flags).result
    with contextlib.chdir(folder):
        manager = TaskManager(include_path=folder, include_defaults=False)
        theirs = [
            lm_eval.simple_evaluate(HFLM(str(model), device="cpu"), tasks=["endings"], task_manager=manager)
            for model in (workspace.runs / "r" / "model", bases())
        ]
    assert [result["metrics"]["endings/acc"], result["against_value"]] == [
        each["results"]["endings"]["acc,none"] for each in theirs
    ]
    call("report", "r", "--out", page := tmp_path / "page.html")
    assert "acc_norm" in page.read_text()
    assert "Did you mean endings" in refusal("evaluate", **flags | {"tasks": "ending"})
    assert "Drop --data" in refusal("evaluate", data=text_file, **flags)
