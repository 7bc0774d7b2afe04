"""An installed copy, outside the checkout, and the extras that it may lack."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest

import staticfire
from staticfire.config.extras import EXTRAS
from tests.bases import refusal
from tests.cloud.test_modal import cloud  # noqa: F401 - a fixture
from tests.running import ROOT, call, training

THE_USERS_OWN = ("training.py", "images.py", "modal_app.py", "local_runner.py")


def run(*command, cwd):
    child = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


def install(source, folder):
    """Returns a new environment, which borrows the dependencies, and its site-packages."""
    copy = shutil.copytree(ROOT, folder / "copy", ignore=shutil.ignore_patterns(".*", "__pycache__", "dist"))
    venv.create(folder / "env", symlinks=True)
    (site,) = (folder / "env").glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # this does not bring the editable install
    pip, offline = [folder / "env/bin/python", "-m", "pip"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, copy, cwd=folder)
        (package,) = folder.glob("staticfire-*.whl")
    else:
        author = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
        for words in (["init"], ["add", "."], [*author, "commit", "-m", "t"]):
            run("git", *words, cwd=copy)
        package = f"git+{copy.as_uri()}"
    run(*pip, "install", *offline, "--ignore-installed", package, cwd=folder)
    shutil.rmtree(copy)
    return folder / "env", site


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_and_launches_beside_the_users_own_modules(cloud, text_file, tmp_path, source):  # noqa: F811
    environment, site = install(source, tmp_path)
    installed = {path.name for path in site.iterdir() if not path.name.endswith(("-info", ".pth", "__pycache__"))}
    assert installed == {"staticfire", "staticfire_kernels", "staticfire_images"}

    (project := tmp_path / "project").mkdir()
    for name in THE_USERS_OWN:
        (project / name).write_text(f"raise SystemExit('the user\\'s {name} was imported')")
    command = environment / "bin" / "staticfire"
    assert json.loads(run(command, *training(text_file, steps=2), "--json", cwd=project))["step"] == 2
    if source == "wheel":
        example = (ROOT / "README.md").read_text(encoding="utf-8").split("```python\n")[1].split("```")[0]
        assert run(environment / "bin" / "python", "-c", example, cwd=project).startswith("finished")

    words = map(str, [command, "launch", *training(text_file, steps=2, device="cpu"), "--json"])
    launched = subprocess.run(list(words), cwd=project, env=cloud.environment, capture_output=True, text=True)
    assert launched.returncode == 0, launched.stdout + launched.stderr + cloud.logs()
    (result,) = (json.loads(line) for line in launched.stdout.splitlines() if line.startswith("{"))
    assert (result["status"], result["step"]) == ("finished", 2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "Name the stage first"), (["train_sfx"], "Did you mean train_sft?"), (["chat"], "on this machine alone")],
)
def test_launch_refuses_what_modal_cannot_run(words, cause):
    ran = call("launch", *words)
    assert (ran.status, cause in ran.result["error"]) == (2, True)


def test_every_extra_that_an_error_names_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(EXTRAS.values()) == project["optional-dependencies"].keys() - {"dev"}


@pytest.mark.parametrize(
    ("module", "name", "flags", "extra"),
    [
        ("sentence_transformers", "train_router", {"data": "rows.csv"}, "router"),
        ("sklearn", "train_strategist", {"data": "transitions"}, "scheduler"),
        ("fastapi", "serve", {"run": "r"}, "serve"),
        ("gguf", "export", {"model": ROOT / "tests/stored_models/v2/hybrid", "gguf": "F16", "out": "out"}, "gguf"),
        ("onnxruntime", "route", {"model": ROOT / "tests/stored_models/notes_v1", "query": "a"}, "router"),
        ("lm_eval", "harness", {}, "harness"),
    ],
)
def test_a_missing_extra_is_named_with_the_command_that_installs_it(monkeypatch, module, name, flags, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert refusal(name, **flags).endswith(f"Run: pip install 'staticfire[{extra}]'")


def test_load_names_a_missing_extra_too(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(staticfire.InputError, match=r"staticfire\[router\]"):
        staticfire.load(ROOT / "tests/stored_models/notes_v1").route(["a"])
