"""Any script under the ledger, the cap and the retries, on this machine."""

import json
import signal
import zipfile
from pathlib import Path

import psutil
import pytest

from staticfire.config.errors import InputError
from staticfire.features.scripts import config
from staticfire.features.scripts.environment import read_requirements
from staticfire.features.scripts.process import Mirror, stamps
from tests.running import ROOT, arguments, call, finish, start, wait_for

slow = pytest.mark.slow
HEAD = """
import json, os, pathlib, signal, subprocess, sys, time
folder = pathlib.Path(os.environ["STATICFIRE_RUN_DIR"])
"""
COUNTS = """
count = int((folder / "count").read_text()) if (folder / "count").exists() else 0
def save(*_):
    (folder / "count").write_text(str(count + 1))
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
(folder / "started").touch()
print("attempt", count)
time.sleep(600 * (count == 0))
"""
STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
daemon = "import os, time; os.setsid(); os.fork() and os._exit(0); print(os.getpid(), flush=True); time.sleep(600)"
pid = int(subprocess.Popen([sys.executable, "-c", daemon], stdout=subprocess.PIPE).stdout.readline())
(folder / "new").write_text(json.dumps([os.getpid(), pid]))
(folder / "new").rename(folder / "pids")
time.sleep(600)
"""
EXAMPLE = {"script": ROOT / "examples" / "trainer" / "train.py"}


@pytest.fixture
def script(tmp_path):
    def write(body):
        (folder := tmp_path / "my code").mkdir(exist_ok=True)
        (folder / "train.py").write_text(HEAD + body)
        return folder / "train.py"

    return write


def run(**flags):
    return call("run_script", *arguments(**flags))


def files(workspace):
    return workspace.runs / "r" / "script" / "files"


def are_gone(pids):
    return not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)


def test_it_gets_its_folder_arguments_and_data_and_its_output_is_kept(script, tmp_path, workspace):
    path = script("import training\nprint(json.dumps([sys.argv[1:], training.X, os.listdir('.')]))\nopen('out', 'w')")
    (path.parent / "training.py").write_text("X = 7")
    (path.parent / ".env").write_text("a secret")
    (data := path.parent / "rows $x.txt").write_text("rows")
    flags = {"script": path, "data": data, "args": "a 'b c;' $HOME --in=$STATICFIRE_DATA ${STATICFIRE_RUN_DIR}/m"}
    result = run(**flags).result
    words, imported, there = json.loads(Path(result["output"]).read_text())
    assert (words, imported) == (["a", "b c;", "$HOME", f"--in={data}", f"{result['files']}/m"], 7)
    assert set(there) - {"__pycache__"} == {"train.py", "training.py"}
    assert (Path(result["files"]).parent / "code" / "out").exists()
    assert not (path.parent / "out").exists()

    assert "has finished already" in run(**flags).stderr
    (path.parent / "training.py").write_text("X = 18")
    again = run(**flags)
    assert (again.result["run"], "inputs have changed" in again.stderr, ", 18, " in again.stderr) == (
        result["run"],
        True,
        True,
    )
    assert run(**flags | {"args": "other"}).result["run"] != result["run"]
    assert {each["status"] for each in call("runs", "--local").result["runs"]} == {"finished"}
    call("report", result["run"], "--out", tmp_path / "r.html")
    assert "b c;" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("dry_run", [None, True])
def test_its_own_failure_is_shown(script, dry_run):
    ran = run(script=script("sys.exit('no such column')"), dry_run=dry_run)
    assert (ran.status, ran.result["error"]) == (1, "train.py ended with status 1. It last wrote:\nno such column")


def test_a_limit_gives_it_time_to_save_and_a_higher_one_continues(script, workspace):
    path = script(COUNTS)
    paused = run(script=path, run="r", hours=1.5 / 3600).result
    assert (paused["status"], paused["reason"], (files(workspace) / "count").read_text()) == ("paused", "hours", "1")
    assert run(script=path, run="r", hours=1.5 / 3600).result["seconds"] == paused["seconds"]
    assert run(script=path, run="r", hours=1).result["status"] == "finished"
    assert Path(paused["output"]).read_text() == "attempt 0\nattempt 1\n"


@slow
def test_one_that_ignores_the_signal_is_killed_within_the_cap_with_its_children(script, workspace):
    ran = run(script=script(STUBBORN), run="r", gpu="L4", max_usd=0.003, save_seconds=1)
    assert (ran.result["status"], ran.result["reason"], "was killed" in ran.stderr) == ("paused", "max_usd", True)
    assert 0.002 < ran.result["usd"] <= 0.003
    assert are_gone(json.loads((files(workspace) / "pids").read_text()))


@slow
def test_it_does_not_outlive_a_killed_supervisor(script, workspace):
    process = start("run_script", "--script", script(STUBBORN), "--run", "r")
    wait_for((files(workspace) / "pids").exists)
    process.kill()
    finish(process)
    assert wait_for(lambda: are_gone(json.loads((files(workspace) / "pids").read_text())))


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_reaches_it_as_sigterm(script, workspace, number):
    process = start("run_script", "--script", script(COUNTS), "--run", "r")
    wait_for((files(workspace) / "started").exists)
    process.send_signal(number)
    assert (finish(process).status, (files(workspace) / "count").read_text()) == (128 + number, "1")


@slow
@pytest.mark.parametrize(
    ("body", "warnings"),
    [
        (COUNTS, []),
        ("time.sleep(600)", ["SIGTERM ended the script at once", "wrote nothing"]),
        (STUBBORN, ["had not ended"]),
    ],
    ids=["saves", "dies", "ignores"],
)
def test_the_dry_run_tries_the_signal_and_prices_the_hours(script, workspace, body, warnings):
    result = run(script=script(body), dry_run=True, trial_seconds=1.5, save_seconds=1, hours=2, gpu="A100:2").result
    assert len(result["warnings"]) == len(warnings)
    assert all(part in whole for part, whole in zip(warnings, result["warnings"], strict=True))
    (plan,) = [plan for plan in result["plans"] if plan["gpu"] == "A100:2"]
    assert plan["usd"] == pytest.approx((2 + 1 / 60) * plan["usd_per_hour"])
    assert plan["usd_per_hour"] > 2 * 3600 * 0.000583
    assert not workspace.home.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"args": "it's"}, "No closing quotation"),
        ({"gpu": "auto"}, "name a GPU"),
        ({"data": "nowhere"}, "no such file"),
        ({"gpu": "L4", "max_usd": 0.01, "dry_run": True}, "does not cover starting L4"),
    ],
)
def test_mistakes_are_refused(script, flags, cause, workspace):
    ran = run(script=script(""), **flags)
    assert (ran.status, cause in ran.result["error"], workspace.runs.exists()) == (2, True, False), ran.result


def test_a_folder_that_is_too_large_is_refused_by_its_largest_file(script, monkeypatch):
    monkeypatch.setattr(config, "MOST_CODE_BYTES", 1000)
    (large := script("").with_name("weights.bin")).write_bytes(bytes(2000))
    assert "weights.bin" in run(script=script("")).result["error"]
    assert run(script=script(""), data=large).status == 0


def test_requirements_as_people_save_them(tmp_path):
    (tmp_path / "base.txt").write_text("numpy>=1  # arrays\n")
    (file := tmp_path / "requirements.txt").write_text("-r base.txt\r\n\r\nrich\r\n", encoding="utf-16")  # PowerShell's
    assert read_requirements(str(file)) == "numpy>=1  # arrays\nrich"
    for content, cause in [
        ("rich\n-e .", "line 2: the image has no such file"),
        ("-r requirements.txt", "includes itself"),
    ]:
        file.write_text(content)
        with pytest.raises(InputError, match=cause):
            read_requirements(str(file))


@slow
def test_its_requirements_come_first_and_ours_stay(script, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "rich-0.1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("rich.py", "OLD = True")
        wheel.writestr("rich-0.1.dist-info/METADATA", "Metadata-Version: 2.1\nName: rich\nVersion: 0.1\n")
        wheel.writestr("rich-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("rich-0.1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    flags = {"script": script("import numpy, rich\nassert rich.OLD"), "requirements": tmp_path / "requirements.txt"}
    flags["requirements"].write_text("rich==0.1\n")
    assert run(**flags).status == 0
    assert finish(start("runs", "--local")).status == 0, "that needs our own rich"
    flags["requirements"].write_text("rich==0.0.7\n")
    refused = run(**flags, dry_run=True)
    assert (refused.status, "rich==0.0.7" in refused.result["error"]) == (2, True)


def test_a_mirror_follows_changes_and_comes_back_in_another_container(tmp_path):
    working, stored = tmp_path / "working", tmp_path / "stored"
    mirror = Mirror(working, stored, lambda: None)
    for name in ("old/a", "log", "new/b"):
        (working / name).parent.mkdir(exist_ok=True)
        (working / name).write_text(name)
        mirror.store()
    (working / "old" / "a").unlink()
    (working / "log").write_text("longer")
    (working / "latest").symlink_to("new")
    mirror.store()
    assert sorted(path.name for path in stored.iterdir()) == ["latest", "log", "new"]
    Mirror(tmp_path / "second", stored, lambda: None)
    assert stamps(tmp_path / "second") == stamps(working)
    assert (tmp_path / "second" / "latest" / "b").read_text() == "new/b"


def test_a_mirror_deletes_no_old_checkpoint_while_the_new_one_is_incomplete(tmp_path):
    working, stored, hooks = tmp_path / "working", tmp_path / "stored", []
    mirror = Mirror(working, stored, lambda: hooks and hooks.pop()())
    (working / "1").write_text("whole")
    mirror.store()
    (working / "1").unlink()
    for name in ("2a", "2b"):
        (working / name).write_text("half")
    hooks.append(lambda: [path.unlink() for path in working.iterdir()])
    mirror.store()
    assert (stored / "1").exists()
    (working / "3").write_text("whole")
    mirror.store()
    assert [path.name for path in stored.iterdir()] == ["3"]


@slow
def test_the_example_saves_at_a_signal_and_resumes_to_the_weights_of_an_unbroken_run(text_file, workspace):
    flags = EXAMPLE | {"data": text_file, "args": "--steps 150 --save-steps 1000", "run": "r"}
    process, output = start("run_script", *arguments(**flags)), files(workspace).with_name("output.log")
    wait_for(lambda: output.exists() and "'loss'" in output.read_text())
    process.terminate()
    assert finish(process).status == 128 + signal.SIGTERM
    (saved,) = files(workspace).glob("checkpoint-*")
    assert f"Resuming from {saved.name}." in run(**flags).stderr
    whole = Path(run(**flags | {"run": "whole"}).result["files"])
    assert (files(workspace) / "model/model.safetensors").read_bytes() == (
        whole / "model/model.safetensors"
    ).read_bytes()
