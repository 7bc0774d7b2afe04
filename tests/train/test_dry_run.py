"""--dry-run: the mistakes that it catches, and the estimate."""

import dataclasses
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from staticfire.costs.plan import gpu_of_device, make_plans, plan_table
from staticfire.costs.prices import Prices
from staticfire.data import preview
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import prepare_corpus
from staticfire.models.tracing import traced_workload
from staticfire.runs.results import remember_speed
from staticfire.stages.train_diffusion import Config
from staticfire.train.quote import quote_job
from tests.running import arguments, call, finish, prose, start, task_builder, train, training

FILES = {
    "empty.txt": b"",
    "short.txt": b"only a few words here",
    "latin.txt": "café ".encode("cp1252") * 999,
    "sheet.xlsx": b"PK\x03\x04",
    "columns.csv": b"id,body\n1,hello\n",
    "cut.jsonl": b'{"text": "hello"}\n' * 5000 + b'{"text": "hel',
    "cut.parquet": b"PAR1\x15\x00",
    "pictures/cat.png": b"\x89PNG",
    "tokens/train.bin": b"\x05\x00" * 999,
    "tokenizer.json": b"{}",
    "typo.toml": b"stepz = 5",
    "broken.toml": b"steps: 5",
    "hourly.toml": b"L4 = 0.80",
}
# The flags, the cause, and the fix.
MISTAKES = [
    ({"token": "2B"}, "no flag --token", "Did you mean --tokens"),
    ({"tokens": "2 billion"}, "--tokens '2 billion'", "such as 5000, 200M"),
    ({"steps": 10, "tokens": "1M"}, "each set the target", "Give only one"),
    ({"size": "huge"}, "--size 'huge'", "'tiny'"),
    ({"ar_fraction": 50}, "--ar-fraction '50'", "less than or equal to 1"),
    ({"lr": "nan"}, "--lr 'nan'", "finite"),
    ({"run": "../elsewhere"}, "--run '../elsewhere'", "letters, digits"),
    ({"config": "typo.toml"}, "no setting 'stepz'", "Did you mean steps"),
    ({"config": "broken.toml"}, "line 1", "Write it as TOML"),
    ({"data": "shortt.txt"}, "no such file", "Did you mean short.txt"),
    ({"data": "hf:corpus"}, "not a Hub name", "hf:OWNER/NAME"),
    ({"data": "notes-0123456789ab"}, "nor data prepared", "Give the text itself"),
    ({"data": "empty.txt"}, "holds no text", "Check the export"),
    ({"data": "short.txt", "seq_len": 64}, "too short", "Add text"),
    ({"data": "latin.txt"}, "line 1: byte 0xe9", "--encoding cp1252"),
    ({"data": "sheet.xlsx"}, "no Excel workbook", "Save it again"),
    ({"data": "columns.csv"}, "no column 'text'", "--text-field"),
    ({"data": "cut.jsonl"}, "line 5001: the file is cut short", "Copy it again"),
    ({"data": "cut.parquet"}, "cut short or damaged", "Copy it again"),
    ({"data": "pictures"}, "holds no data", ".txt"),
    ({"data": "tokens"}, "no tokenizer.json", "It needs"),
    ({"val_data": "empty.txt"}, "empty.txt holds no text", "Check the export"),
    ({"split": "test"}, "are for hf: data sets", "Drop them"),
    ({"tokenizer": "tokenizer.json", "vocab_size": None}, "is not a tokenizer.json", "save_pretrained"),
    ({"tokenizer": "tokenizer.json"}, "brings its own vocabulary", "Drop --vocab-size"),
    ({"vocab_size": 100}, "--vocab-size 100", "at least 260"),
    ({"d_model": 100, "n_heads": 12}, "does not split into 12 heads", "multiple of 24"),
    ({"seq_len": 16384}, "--seq-len '16384'", "8192"),
    ({"lr": 30}, "diverges", "Lower --lr"),
    ({"lr": 1e30}, "not finite", "Lower --lr"),
    ({"d_model": 4096, "n_layers": 40, "gpu": "T4"}, "does not fit on T4", "makes it fit: --gpu A100,"),
    ({"d_model": 16384, "n_layers": 128}, "does not fit on any listed GPU", "smaller model"),
    (
        {"d_ff": 65536, "seq_len": 4096, "batch": 64, "micro_batch": 64, "gpu": "L4"},
        "--micro-batch 64 does not fit",
        "Lower it",
    ),
    ({"gpu": "A1OO"}, "no GPU 'A1OO'", "Choose from T4"),
    ({"gpu": "T4", "precision": "bf16"}, "no bf16", "Drop --precision"),
    ({"hf_repo": "checkpoints"}, "--hf-repo 'checkpoints'", "OWNER/NAME"),
    ({"wandb": "project"}, "needs an account", "Set WANDB_API_KEY"),
    ({"max_usd": 0}, "--max-usd '0'", "greater than 0"),
    ({"max_usd": 0.05, "gpu": "H100"}, "starting H100", "Raise it to 0.17"),
    ({"prices": "hourly.toml"}, "L4 is 0.8", "USD a second"),
]


def dry_run(data, **flags):
    return train(data, **flags, dry_run=True)


@pytest.mark.parametrize(("flags", "cause", "fix"), MISTAKES, ids=[case[1] for case in MISTAKES])
def test_a_mistake_exits_2_with_its_cause_and_fix(text_file, tmp_path, monkeypatch, workspace, flags, cause, fix):
    monkeypatch.chdir(tmp_path)
    for name, content in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    ran = dry_run(**{"data": text_file} | flags)
    assert ran.status == 2
    assert cause in ran.result["error"]
    assert fix in ran.result["error"]
    assert not workspace.home.exists()


def test_mistakes_about_the_workspace(text_file, workspace, monkeypatch):
    train(text_file, run="r", steps=2)
    assert "--seed is 0 there and 1 here" in dry_run(text_file, run="r", seed=1).result["error"]
    assert dry_run(text_file, run="r", steps=9).result["resumes"] == {"run": "r", "step": 2}
    monkeypatch.setenv("STATICFIRE_HOME", str(text_file))
    assert "Set STATICFIRE_HOME" in dry_run(text_file).result["error"]


@pytest.mark.slow
def test_the_full_size_model_is_counted_and_priced_and_nothing_is_left(workspace):
    ran = finish(start("train_diffusion", "--size", "base", "--tokens", "2B", "--max-usd", 1, "--dry-run"))
    result, plans = ran.result, {plan["gpu"]: plan for plan in ran.result["plans"]}
    assert (ran.status, result["parameters"], workspace.home.exists()) == (0, 135_287_040, False)
    assert "--d-model 768 to 128" in result["shrunk"]
    assert list(plans) == ["T4", "L4", "A10", "A100", "A100-80GB", "H100"]
    assert sum(plan["cheapest"] for plan in plans.values()) == sum(plan["fastest"] for plan in plans.values()) == 1
    l4 = plans["L4"]
    assert l4["usd_per_hour"] == pytest.approx(3600 * (0.000222 + 2.125 * 0.0000131 + 16.5 * 0.00000222))
    assert l4["usd"] == pytest.approx([hours * l4["usd_per_hour"] for hours in l4["hours"]])
    assert l4["hours"][0] > 2e9 * result["flops_per_token"] / 121e12 / 3600 / l4["utilisation"][1]
    assert (l4["basis"], l4["peak_gib"] < 22) == ("assumed", True)
    assert "passes over" in result["warnings"][0]
    assert "cap of 1 USD is below the estimate" in result["warnings"][1]


def test_the_printed_command_is_the_same_job(text_file, tmp_path):
    awkward = shutil.copy(text_file, tmp_path / "it's $(my) text.txt")
    plan = dry_run(awkward, steps=3, mode_embedding=True).result["plans"][1]
    words = shlex.split(plan["command"])
    assert words[:3] == ["staticfire", "launch", "train_diffusion"]
    assert (
        call("train_diffusion", *words[3:]).result["run"] == train(awkward, steps=3, mode_embedding=True).result["run"]
    )


def test_a_measurement_replaces_the_assumption_for_that_gpu_and_a_like_model(text_file, workspace):
    speed = train(text_file, steps=30, gpu="A100").result["speed"]  # on a CPU, whatever was rehearsed
    remember_speed({"run": "a", "speed": speed | {"device": "NVIDIA L4", "tokens_per_second": 1234}}, workspace)
    remember_speed({"run": "b", "speed": speed | {"device": "Tesla T4", "flops_per_token": 1e9}}, workspace)
    plans = dry_run(text_file, steps=30).result["plans"]
    (measured,) = [plan for plan in plans if plan["basis"] == "measured"]
    assert measured["gpu"] == "L4"
    assert measured["tokens_per_second"][0] < 1234 < measured["tokens_per_second"][1]


def test_device_names_are_matched_whole():
    names = ["NVIDIA A10G", "NVIDIA A100-SXM4-40GB", "NVIDIA A100 80GB PCIe", "NVIDIA L40S", "NVIDIA L40", "2 threads"]
    assert list(map(gpu_of_device, names)) == ["A10", "A100", "A100-80GB", "L40S", None, None]


def test_prices_can_be_overridden(text_file, tmp_path):
    (prices := tmp_path / "prices.toml").write_text('date = "today"\nH100 = 1e-6\nA100-80GB = 0.001\ncore = 1e-9\n')
    result = dry_run(text_file, steps=3, prices=prices).result
    assert (result["prices_date"], result["gpu"]) == ("today", "H100")


@pytest.mark.slow
def test_checkpoints_that_outgrow_the_disk_get_a_warning_and_no_repo_is_made(text_file, hub):
    flags = {"d_model": 1024, "n_layers": 8, "tokens": "500B", "keep_checkpoints": "1B", "hf_repo": "me/new"}
    warnings = " ".join(finish(start(*training(text_file, dry_run=True, **flags))).result["warnings"])
    assert "me/new" not in warnings, "however many are uploaded, the pruned ones are freed"
    assert "Lower --keep-checkpoints" in warnings
    assert not hub.repos


@pytest.mark.parametrize(("layers", "warned"), [(8, False), (16, True)])
def test_the_hub_needs_room_for_four_checkpoints(workspace, layers, warned):
    shape = {"d_model": 4096, "n_heads": 32, "d_ff": 11_008, "n_layers": layers}
    job = task_builder(Config(steps=100_000, gpu="H200:8", hf_repo="me/new", **shape)).filled(32_768, None)
    workload = job.task.workload()
    quote = quote_job(job, job, preview.Preview(32_768, 10**12, True, ""), None, workspace)
    warnings = [text for text in quote.warnings_for(quote.chosen()) if "me/new" in text]
    assert (4 * workload.checkpoint_bytes > 100e9, len(warnings)) == (warned, warned)
    assert all(f"up to {4 * workload.checkpoint_bytes / 1e9:.0f} GB" in text for text in warnings)


def test_short_rows_fill_a_micro_batch_by_tokens_and_so_take_fewer_passes():
    job = task_builder(Config(gpu="H100", batch=4096, seq_len=4096, size="small")).filled(32_768, None)
    flags = job.config
    workload = dataclasses.replace(job.task.workload(), packed=True, row_tokens=20.0, serial_passes=100)

    def plan(flags):
        return next(plan for plan in make_plans(workload, 10, flags, Prices()) if plan.gpu == "H100")

    filled = plan(flags)
    counted = plan(flags.model_copy(update={"micro_batch": filled.micro_batch}))
    passes = -(-4096 // (filled.micro_batch_tokens // 20))  # each of which waits a second for the host, at best
    assert filled.tokens_per_second[1] == pytest.approx(workload.tokens_per_step / passes)
    assert counted.tokens_per_second[1] < filled.tokens_per_second[1] / 10
    shown = [re.split("  +", line)[2] for line in plan_table([filled, counted])[1:]]
    assert shown == [f"{filled.micro_batch_tokens:,} tokens", str(filled.micro_batch)]


@pytest.mark.slow
def test_of_a_large_source_it_says_how_much_it_read(tmp_path, monkeypatch):
    monkeypatch.setattr(preview, "SAMPLE_CHARS", 200_000)
    monkeypatch.setattr(preview, "READ_SECONDS", 0)
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in prose(2_000_000).split("\n")))
    flags = arguments(data=path, vocab_size=300)
    data = call("prepare_data", *flags, "--dry-run").result["data"]
    assert not data["exact"]
    assert "the first 200," in data["note"]
    assert data["train_tokens"] == pytest.approx(call("prepare_data", *flags).result["train_tokens"], rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"ar_fraction": 1}, {}, {"size": "small", "n_layers": 3, "full_sequence": True}])
def test_the_formulas_of_a_launch_agree_with_the_traced_model(text_file, workspace, flags):
    corpus = prepare_corpus(DataFlags(data=str(text_file)), workspace, 1024, 2)
    job = task_builder(Config(**flags)).filled(1024, None)
    formula = job.task.workload()
    traced = traced_workload(lambda: job.task.build(corpus), formula)
    assert traced.parameters == formula.parameters
    # Beside blocks, a CPU computes the attention that the mask hides, and the formula leaves that out.
    assert traced.flops_per_token == pytest.approx(formula.flops_per_token, rel=0.13 if job.config.block_size else 0.01)
    # The formula allows for the copy that a mixed micro-batch makes, which a purely causal one does not.
    assert traced.saved_bytes_per_token == pytest.approx(formula.saved_bytes_per_token, rel=0.05)
