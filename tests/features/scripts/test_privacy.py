"""What stays at home when a script runs, and what becomes of its run when it is edited."""

# ruff: noqa: F811 - `script` is a fixture
from pathlib import PurePosixPath

import pytest

from staticfire.cloud.uploads import unpack_uploads, upload_inputs
from staticfire.config.secrets import keys_as_variables, masked_arguments
from staticfire.config.workspace import Workspace
from staticfire.features.scripts.config import ScriptFlags
from staticfire.runs.files import FolderFiles
from tests.features.scripts.test_run_script import files, run, script  # noqa: F401
from tests.running import call

KEY = "b4d" * 9


def write(folder, names):
    for name, text in names.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def uploaded(tmp_path, **flags):
    config = ScriptFlags(**{name: str(value) for name, value in flags.items()})
    volume = FolderFiles(tmp_path / f"volume-{len(flags)}")
    upload_inputs(config.given(), volume, PurePosixPath("/srv/data"), config)
    return {name.split("/", 1)[1] for name in volume.walk("uploads") if "/" in name}


def test_ignored_hidden_and_linked_files_stay_at_home_unless_they_are_named(script, tmp_path):
    code = (path := script("")).parent
    write(tmp_path, {".git/info/exclude": "*.local", ".gitignore": "*.pem\ndata/", "outside/id_rsa": "", "far.txt": ""})
    write(code, {".gitignore": "keys/\n*.json\n!kept.json", "keys/a": "", "b.json": "", "kept.json": "", "c.pem": ""})
    write(code, {"d.local": "", ".env": "", "lib/.gitignore": "e.py", "lib/e.py": "", "lib/f.py": ""})
    write(tmp_path / "data", {"rows.txt": "", ".env": "", ".ssh/id": ""})
    links = {
        "far": tmp_path / "outside",
        "g.txt": tmp_path / "far.txt",
        "env": code / ".env",
        "near.py": code / "lib/f.py",
    }
    for name, target in links.items():
        (code / name).symlink_to(target)
    flags = {"script": path, "data": tmp_path / "data"}
    usual = {"train.py", "kept.json", "lib/f.py", "near.py", "data/rows.txt"}
    assert uploaded(tmp_path, **flags) == usual
    assert uploaded(tmp_path, **flags, include="far/, b.json") == usual | {"far/id_rsa", "b.json"}


def test_many_small_files_travel_as_one(tmp_path):
    write(tmp_path / "notes", {f"{number}.txt": f"note {number}" for number in range(300)})
    there = Workspace(tmp_path / "container")
    flags = upload_inputs({"data": str(tmp_path / "notes")}, FolderFiles(there.data), PurePosixPath(there.data))
    assert len(FolderFiles(there.data).walk("")) == 2
    unpack_uploads(flags, there)
    assert FolderFiles(tmp_path / flags["data"]).sizes("") == FolderFiles(tmp_path / "notes").sizes("")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (f"--lr 1 --api-key {KEY} --max-tokens 5", "--lr 1 --api-key *** --max-tokens 5"),
        (f"--hub_token={KEY} --eos-token '</s>'", "--hub_token=*** --eos-token '</s>'"),
        ("db.password='a b c' --tokenizer gpt2", "db.password=*** --tokenizer gpt2"),
        (f"--from https://me:{KEY}@example.org/a hf_{KEY}", "--from https://***@example.org/a ***"),
        ("--api-key $MINE --sort-key name --use-token --fast", "--api-key $MINE --sort-key name --use-token --fast"),
    ],
)
def test_keys_are_masked_and_nothing_else_is(arguments, shown):
    assert masked_arguments(arguments) == shown
    assert KEY not in keys_as_variables(arguments)[0]


@pytest.mark.parametrize("through_the_environment", [False, True])
def test_a_key_reaches_the_script_and_no_file_or_output(
    script, workspace, tmp_path, monkeypatch, through_the_environment
):
    path = script("print(sys.argv)\n(folder / 'length').write_text(str(len(sys.argv[2])))")
    monkeypatch.setenv("MINE", KEY)
    flags = {"script": path, "run": "r", "args": f"--api-key {'$MINE' if through_the_environment else KEY}"}
    printed = [run(**flags, dry_run=True), run(**flags), call("report", "--out", workspace.home / "r.html")]
    assert (files(workspace) / "length").read_text() == str(len(KEY))
    assert KEY not in str(printed)
    assert not [path for path in workspace.home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_finished_script_that_is_edited_does_not_find_its_old_model(script, workspace):
    body = "model = folder / 'model'\nmodel.exists() or model.write_text('{}')"
    for rate in ("0.1", "0.2"):
        assert run(script=script(body.format(rate)), run="r").status == 0
        assert (files(workspace) / "model").read_text() == rate
    assert [path.read_text() for path in workspace.runs.glob("r.old-*/script/files/model")] == ["0.1"]


def test_a_mended_script_keeps_what_it_wrote_in_its_own_folder_and_its_limits(script, workspace):
    body = "state = pathlib.Path('state.json')\nstate.write_text(state.read_text() + '+')\nsys.exit({})"
    write(script(body.format(1)).parent, {"state.json": "0"})
    assert run(script=script(body.format(1)), run="r", hours=2).status == 1
    assert run(script=script(body.format(0)), run="r").status == 0
    assert (workspace.runs / "r" / "script" / "code" / "state.json").read_text() == "0++"
    assert '"hours": 2' in (workspace.runs / "r" / "config.json").read_text()
