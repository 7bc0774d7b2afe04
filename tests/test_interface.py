"""The command line, imports, installation, and the docs' list of flags."""

import ast
import json
import os
import pty
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.running import ROOT, call, training
from training.flags import build_config, flag, parse_count
from training.stages import STAGES
from training.stages.train_diffusion import Config


def modules_imported_by(*words):
    command = [sys.executable, "-X", "importtime", "local_runner.py", *map(str, words)]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in child.stderr.splitlines()}


@pytest.mark.parametrize("words", [[], *([name] for name in [*STAGES, "runs", "report", "campaign"])], ids=str)
def test_help_imports_no_torch(words):
    modules = modules_imported_by(*words, "--help")
    assert "pydantic" in modules
    assert not modules & {"torch", "modal"}


def test_pre_training_imports_no_cloud_or_data_set_library(text_file):
    modules = modules_imported_by(*training(text_file, steps=1))
    assert "torch" in modules
    assert not modules & {"modal", "datasets", "trl"}


def test_imports_point_one_way():
    layers = [{"campaign"}, {"stages"}, {"jobs", "reporting"}, {"export"}, {"evaluation"}, {"routing", "scheduling"}]
    layers += [{"cloud", "models"}, {"data", "engine"}]
    depth = {name: index for index, layer in enumerate(layers) for name in layer}
    for path in [*ROOT.glob("training/**/*.py"), *ROOT.glob("kernels/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parts = (getattr(node, "module", None) or node.names[0].name).split(".")
                assert parts[0] not in ("modal_app", "local_runner"), path
                assert parts[0] != "modal" or path.name in ("modal_files.py", "on_modal.py"), path
                if parts[0] == "training" and len(parts) > 1:
                    assert "kernels" not in path.parts
                    assert depth.get(parts[1], 9) >= depth.get(path.relative_to(ROOT).parts[1], 9), (path, parts)
    assert not (ROOT / "kernels" / "__init__.py").exists()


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
    assert not [name for stage in STAGES.values() for name in stage.Config.model_fields if f"`{flag(name)}" not in docs]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(tmp_path, source):
    def run(*command, cwd=tmp_path):
        child = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
        assert child.returncode == 0, child.stdout + child.stderr
        return child.stdout

    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    # The new environment borrows the dependencies. A path in a .pth file does not bring the editable install.
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, offline = [tmp_path / "env/bin/python", "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, copy)
        (package,) = tmp_path.glob("staticfire-*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-m", "t"],
        ):
            run("git", *words, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(*pip, "install", *offline, "--ignore-installed", package)
    shutil.rmtree(copy)

    installed = {path.name for path in site.iterdir() if not path.name.endswith(("-info", ".pth", "__pycache__"))}
    assert installed == {"training", "staticfire_kernels", "images", "local_runner.py", "modal_app.py"}
    assert json.loads(run(tmp_path / "env/bin/staticfire", *training(None, steps=2), "--json"))["step"] == 2
    assert "--ar-fraction" in run(pip[0], "-m", "modal", "run", "-m", "modal_app::train_diffusion", "--help")
