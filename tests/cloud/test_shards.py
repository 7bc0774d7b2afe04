"""A container reads the corpus from its volume, and copies only the shards that it needs."""

import errno
import functools
import shutil
import sys
import tempfile
import threading

import pytest

from staticfire.data.corpus import folder as corpus
from staticfire.data.corpus import shards
from staticfire.data.corpus.shards import ShardWriter, TokenStream
from staticfire.stages.train_diffusion import Config
from staticfire.train.attempt import train_run
from staticfire.train.preparation import prepare_run
from tests.running import QUICK, SMALL_MODEL, train, weights
from tests.standins.modal_volumes import container_workspace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in finds open files in /proc")


@pytest.fixture(autouse=True)
def container_disk(tmp_path, monkeypatch):
    (disk := tmp_path / "disk").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    return disk


@pytest.fixture
def linked(tmp_path):
    """The workspace, and the links to ten shards that hold the ids 0 to 999."""
    workspace, _ = container_workspace(tmp_path / "volumes")
    (folder := workspace.data / "corpus").mkdir(parents=True)
    (writer := ShardWriter(folder, "train", "uint16", 100)).write(range(1000))
    names = writer.summary()["shards"]
    view = workspace.local_view(folder, names, lambda: None)
    return workspace, [view / name for name in names]


def copied(paths):
    for thread in threading.enumerate():
        if thread.name == "shard-copy":
            thread.join()
    return [index for index, path in enumerate(paths) if not path.is_symlink()]


def test_a_short_run_copies_few_shards_and_ends_with_the_local_weights(
    text_file, tmp_path, workspace, monkeypatch, container_disk
):
    train(text_file, run="r", steps=2)
    monkeypatch.setattr(corpus, "ShardWriter", functools.partial(ShardWriter, shard_tokens=200))
    rented, _ = container_workspace(tmp_path / "volumes")
    config = Config(data=str(text_file), run="r", steps=2, device="cpu", **SMALL_MODEL, **QUICK)
    assert train_run(prepare_run(config, rented).config, rented).status == "finished"

    paths = sorted(container_disk.glob("*/copies/*/train_*.bin"))
    assert 0 < len(copied(paths)) < len(paths) / 4
    assert weights(rented.runs / "r") == weights(workspace.runs / "r")


def test_reads_and_commits_go_on_while_a_shard_is_being_copied(linked, monkeypatch):
    (workspace, paths), opened, release, copy = linked, threading.Event(), threading.Event(), shutil.copyfile

    def slow_copy(source, target):
        with source.open("rb"):
            opened.set()
            release.wait()
            copy(source, target)

    monkeypatch.setattr(shutil, "copyfile", slow_copy)
    first, second = TokenStream(paths, "uint16"), TokenStream(paths, "uint16")  # as two processes have them
    try:
        assert first.read(995, 10).tolist() == [995, 996, 997, 998, 999, 0, 1, 2, 3, 4]
        opened.wait()
        assert [part.tolist() for part in second.read_many([(98, 3), (7, 1)])] == [[98, 99, 100], [7]]
        workspace.commit()
    finally:
        release.set()
    assert copied(paths) == [0, 1, 9]
    for index in (0, 1):
        (workspace.data / "corpus" / paths[index].name).unlink()
    assert first.read(0, 200).tolist() == second.read(0, 200).tolist() == list(range(200))


def test_what_the_disk_cannot_hold_is_read_from_the_volume(linked, monkeypatch, capsys):
    def full_disk(source, target):
        target.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    _, paths = linked
    monkeypatch.setattr(shards, "MOST_CACHED_BYTES", 600)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full_disk)
        assert TokenStream(paths, "uint16").read(0, 1000).tolist() == list(range(1000))
        assert (copied(paths), list(paths[0].parent.glob("*.partial"))) == ([], [])
    assert "No space left on device. It is read from the volume" in capsys.readouterr().err
    assert TokenStream(paths, "uint16").read(0, 1000).tolist() == list(range(1000))
    assert copied(paths) == [0, 1, 2]
