"""The command line, imports, installation, and the docs' list of flags."""

import os
import pty
import subprocess
import sys

import pytest

import local_runner
from staticfire.cloud.stage import all_stages
from staticfire.config.console import counted
from staticfire.config.flags import build_config, flag, parse_count
from staticfire.stages.train_diffusion import Config
from tests.running import ROOT, call, training


def modules_imported_by(*words):
    command = [sys.executable, "-X", "importtime", "local_runner.py", *map(str, words)]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in child.stderr.splitlines()}


@pytest.mark.parametrize("words", [[], ["train_diffusion"], ["train_custom"], ["campaign"]], ids=str)
def test_help_imports_no_torch(words):
    modules = modules_imported_by(*words, "--help")
    assert "pydantic" in modules
    assert not modules & {"torch", "modal"}


@pytest.mark.slow
def test_pre_training_imports_no_cloud_or_data_set_library(text_file):
    modules = modules_imported_by(*training(text_file, steps=1))
    assert "torch" in modules
    assert not modules & {"modal", "datasets", "trl"}


@pytest.mark.parametrize(("text", "count"), [("50B", 50 * 10**9), ("1.5m", 1_500_000), ("2e3", 2000), ("1_024", 1024)])
def test_counts(text, count):
    assert parse_count(text) == count


@pytest.mark.parametrize("text", ["1.5", "1,000", "M", "", "0", "-3", "1e99", "inf"])
def test_what_is_no_count(text):
    assert call("train_diffusion", f"--steps={text}").status == 2


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.toml", 'd-model = 64\r\ntokens = "2M"\r\nseed = 1'), ("a.json", '{"d_model": 64, "tokens": 2e6}')],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_a_config_file(tmp_path, name, content, encoding):
    (tmp_path / name).write_text(content, encoding=encoding)
    config = build_config(Config, {"seed": "2", "lr": None}, str(tmp_path / name))
    assert config.given() == {"d_model": 64, "tokens": 2_000_000, "seed": 2}


@pytest.mark.parametrize("name", all_stages())
def test_help_shows_one_default_at_most(name, capsys):
    with pytest.raises(SystemExit):
        local_runner.main([name, "--help"])
    entries = {
        text.split()[0].rstrip(","): " ".join(text.split()) for text in capsys.readouterr().out.split("\n  --")[1:]
    }
    assert not [text for text in entries.values() if text.count("Default:") + text.count("Without it:") > 1]
    expected = {
        "train_router": ("query-dropout", "Default: 0.15."),
        "train_world_model": ("lora-dropout", "Default: 0.05."),
    }
    assert name not in expected or expected[name][1] in entries[expected[name][0]]
    on_text = name in ("prepare_data", "train_diffusion", "train_lm", "sweep")
    assert ("python-docs" in entries.get("data", "")) == on_text


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("--stpes", "--steps"),
        ("--learning-rate", "--lr"),
        ("--batch-size", "--batch"),
        ("--max", "--max-usd"),
        ("--verbose", None),
        ("--output-dir", None),
        ("--foo", None),
    ],
)
def test_only_a_close_flag_is_suggested(typed, hint):
    ending = f"Did you mean {hint}?" if hint else "See --help."
    assert call("train_diffusion", typed, "3").result["error"] == f"There is no flag {typed}. {ending}"


def test_a_flag_given_twice_keeps_its_last_value_and_says_so(text_file):
    ran = call(*training(text_file, steps=5), "--steps=1")
    assert (ran.result["step"], "--steps is given 2 times" in ran.stderr, " 1 step of " in ran.stderr) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize(("number", "text"), [(1, "1 pass"), (1570.3, "1,570 passes"), (0.254, "0.254 passes")])
def test_counts_read_as_people_write_them(number, text):
    assert counted(number, "pass") == text


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_pipe_gets_the_summary(text_file):
    screen, terminal = pty.openpty()
    command = [sys.executable, "local_runner.py", *training(text_file, steps=20)]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=terminal, text=True)
    os.close(terminal)
    shown = b""
    while b"20/20" not in shown:
        shown += os.read(screen, 4096)
    summary = process.communicate()[0]
    os.close(screen)
    assert "━" in shown.decode(errors="replace")
    assert all(text in summary for text in ("Autoregressive sample", "Diffusion sample", "bits per byte"))


def test_the_docs_list_every_flag():
    docs = (ROOT / "docs" / "stages.md").read_text(encoding="utf-8")
    assert not [
        name for stage in all_stages().values() for name in stage.config.model_fields if f"`{flag(name)}" not in docs
    ]
