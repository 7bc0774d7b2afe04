"""Large data: read as far as the target needs, in pieces that outlive their process. The sizes are scaled down."""

import gzip
import json
import shutil

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Conversations
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.order import Read, shuffled, within_reads
from staticfire.data.corpus.rows import rows_of
from staticfire.data.flags import DataFlags
from staticfire.data.pieces import head, worker
from staticfire.data.prepare import Needs, prepare_corpus
from staticfire.data.readers.decoding import skipped_rows
from staticfire.data.vocabulary import Vocabulary
from staticfire.runs.folder import RunFolder
from tests.bases import VOCAB_SIZE, refusal, stage, write_rows
from tests.running import QUICK, prose, train, weights

LINES = prose(120_000).splitlines()


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(head, "HEAD_CHARS", 20_000)
    monkeypatch.setattr(worker, "_PIECE_CHARS", (3000, 8000))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "web").mkdir()
    for part in range(6):
        write_rows(tmp_path / "web" / f"{part}.jsonl", [{"text": line} for line in LINES[part::6]])
    return tmp_path / "web"


def prepared(data, home, tokens=None, needs=None, **flags):
    return prepare_corpus(DataFlags(data=str(data), **flags), Workspace(home), 300, 16, needs or Needs(), tokens)


def ids(corpus, split="train"):
    return (stream := corpus.stream(split)).read(0, len(stream)).tolist()


def documents(corpus, split="train"):
    tokens = np.array(ids(corpus, split))
    parts = np.split(tokens, np.flatnonzero(tokens == corpus.special_ids.eos) + 1)
    decode = corpus.vocabulary().decode
    return [decode(part.tolist()) for part in parts if len(part)]


def data_of(workspace, run="r"):
    return Corpus.open(workspace.data / RunFolder(workspace.runs / run).record().data_name)


def test_every_document_is_there_once_whatever_the_workers_and_the_order_of_reading(folder, tmp_path):
    whole = prepared(folder, tmp_path / "a")
    assert sorted(documents(whole) + documents(whole, "val")) == sorted(LINES)
    assert whole.meta["documents"] == len(LINES) and whole.portions[0].whole
    assert ids(prepared(folder, tmp_path / "b", workers=2)) == ids(whole)
    part = prepared(folder, tmp_path / "c", tokens=25_000)
    assert 25_000 < part.train_tokens < 28_000 and ids(part) == ids(whole)[: part.train_tokens]
    assert ids(rest := prepared(folder, tmp_path / "c")) == ids(whole)
    assert (rest.fingerprint, len(rest.other_folders)) == (whole.fingerprint, 3)
    limited = prepared(folder, tmp_path / "d", limit=1000)
    assert len(documents(limited) + documents(limited, "val")) == 1000


def test_one_long_text_gives_the_same_tokens_however_it_is_saved(tmp_path):
    text = "\n".join(LINES)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(text.replace("\n", "\r\n").encode("utf-16")))
    clean, other = (prepared(tmp_path / name, tmp_path / "home") for name in ("a.txt", "b.txt.gz"))
    assert ids(clean) == ids(other) and clean.is_assembled
    letters = "".join("".join(documents(clean) + documents(clean, "val")).split())
    assert sorted(letters) == sorted("".join(text.split()))


def write_sorted(path, rows):
    if path.suffix == ".txt":
        path.write_text("".join(row["text"] + "\n" for row in rows))
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(pyarrow.Table.from_pylist(rows), path)
    else:
        write_rows(path, rows)
    return path


@pytest.mark.slow
def test_a_sorted_file_gives_training_text_and_held_out_text_from_all_of_it(tmp_path):
    lines = prose(600_000).splitlines()
    rows = [{"text": f"part{3 * at // len(lines)} {line}"} for at, line in enumerate(lines)]
    found = {}
    for ending in ("jsonl", "jsonl.gz", "json", "csv", "parquet", "txt"):
        corpus = prepared(write_sorted(tmp_path / f"a.{ending}", rows), tmp_path / "home", tokens=60_000)
        trained, held_out = (" ".join(documents(corpus, split)) for split in ("train", "val"))
        assert len(trained) < 200_000 and all(trained.count(f"part{n}") > trained.count("part") / 8 for n in range(3))
        assert ending == "txt" or sum(f"part{n}" in held_out for n in range(3)) == 3
        found[ending] = ids(corpus)[:60_000]
    assert found["jsonl"] == found["jsonl.gz"] == found["csv"] == found["parquet"]


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
def test_a_bad_row_of_a_large_file_is_named_by_its_own_line(tmp_path, ending):
    rows = [{"text": line} for line in LINES]
    rows[1500] = {"text": 7}
    assert (
        "line 1501"
        in skipped_rows(prepared(write_sorted(tmp_path / f"a.{ending}", rows), tmp_path, skip_bad_rows=1).folder)[0]
    )


def test_later_copies_of_held_out_documents_are_left_out(tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [{"text": line} for line in [*LINES, *map(str.upper, LINES)]])
    corpus = prepared(path, tmp_path / "home")
    held_out = documents(corpus, "val")
    assert not set(map(str.lower, held_out)) & set(map(str.lower, documents(corpus)))
    late = [text for text in held_out if text.swapcase() not in held_out]  # a copy in the head is held out too
    assert f"{len(late)} row(s) are copies of held-out ones" in capsys.readouterr().err


def test_finished_pieces_survive_and_bad_rows_are_counted_once(folder, tmp_path, monkeypatch, workspace):
    for path in folder.iterdir():
        lines = path.read_text().splitlines()
        path.write_text("\n".join([*lines[:150], "{oops", *lines[150:]]))
    whole, encode, encoded = prepared(folder, tmp_path / "a", skip_bad_rows=6), worker.encode_text, []

    def interrupted(batch, vocabulary):
        encoded.append(sum(len(piece.text) for piece in batch))
        if len(encoded) == 15:
            raise KeyboardInterrupt
        return encode(batch, vocabulary)

    monkeypatch.setattr(worker, "encode_text", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepared(folder, workspace.home, skip_bad_rows=6)
    again = prepared(folder, workspace.home, skip_bad_rows=6)
    assert ids(again) == ids(whole) and sum(encoded) < 120_000
    assert len((again.folder / "skipped_rows.txt").read_text().splitlines()) == 6
    assert "than the 5 that" in refusal("prepare_data", data=folder, vocab_size=300, skip_bad_rows=5)
    assert not list(workspace.data.glob("*.unfinished")) and not list((workspace.cache / "scratch").rglob("*.text"))


def test_what_a_read_adds_is_visited_once_before_anything_is_repeated():
    def visited(reads, rows):
        spans = (within_reads(row, reads, [read.tokens for read in reads]) for row in range(rows))
        return [start + shuffled(row, end - start, 0) for start, end, row in spans]

    # The second read comes before the first is used up, and the third after the run has gone round.
    reads = [Read(0, 10), Read(4, 25), Read(30, 40)]
    order = visited(reads, 85)
    assert order[:10] == visited(reads[:1], 10) and order[:30] == visited(reads[:2], 30)
    assert [sorted(order[a:b]) for a, b in [(0, 25), (30, 45), (45, 85)]] == [
        [*range(25)],
        [*range(25, 40)],
        [*range(40)],
    ]


@pytest.mark.slow
def test_a_raised_target_reads_more_and_changes_no_batch(folder, workspace):
    def batches(steps):
        rows = rows_of(data_of(workspace), 16)
        return np.concatenate([rows.training(step, 200).tokens_BT for step in range(steps)])

    assert "1 pass over what was read of web" in train(folder, run="r", batch=200, steps=6).stderr
    first, before = data_of(workspace), batches(6)
    assert first.portions[0].reads == [(0, 19_200)] and first.train_tokens < 22_000
    stage("train_diffusion", run="r", steps=10, **QUICK)
    assert "finished already" in stage("train_diffusion", run="r", steps=10).stderr
    assert data_of(workspace).portions[0].reads == [(0, 19_200), (1200, 32_016)]
    assert np.array_equal((after := batches(10))[:1200], before) and data_of(workspace).train_tokens < 36_000

    # Beyond the end of the data, and again on a machine that has only the run.
    result = stage("train_diffusion", run="r", steps=30, ckpt_every=20, **QUICK).result
    assert result["passes"]["web"] == 30 * 3200 / data_of(workspace).train_tokens > 1
    trained, run = weights(workspace.runs / "r"), workspace.runs / "r"
    for path in (workspace.data, run / "model", run / "checkpoints" / "step_000000000030"):
        shutil.rmtree(path)
    stage("train_diffusion", run="r", **QUICK)
    assert weights(run) == trained and np.array_equal(batches(10), after)


def test_a_target_in_passes_reads_all_and_a_changed_source_is_refused(folder, workspace):
    result = train(folder, run="all", batch=2000, epochs=1).result
    assert data_of(workspace, "all").portions[0].whole
    assert result["steps"] == -(-data_of(workspace, "all").train_tokens // 32_000)
    train(folder, run="r", vocab_size=290, steps=1)
    write_rows(folder / "5.jsonl", [{"text": "other"}])
    assert "has changed since its beginning" in refusal("train_diffusion", run="r", steps=1000)


@pytest.mark.slow
def test_prepared_data_of_several_folders_serves_by_name_and_as_a_folder(folder, tmp_path, monkeypatch):
    made = stage("prepare_data", data=folder, vocab_size=300, tokens=20_000).result
    assert made["train_tokens"] == 20_000
    by_name = train(made["data"], run="r", batch=2000, steps=2).result
    assert by_name["passes"] == {"web": 3.2}
    monkeypatch.setenv("STATICFIRE_HOME", str(tmp_path / "elsewhere"))
    assert train(made["folder"], run="r", batch=2000, steps=2).result["metrics"] == by_name["metrics"]


@pytest.mark.slow
def test_conversations_are_read_in_pieces_too(bases, tmp_path, workspace):
    rows = [
        {"prompt": line[:40] + line[-8:], "response": line[40:], "label": n % 10 > 0} for n, line in enumerate(LINES)
    ]
    path, needs = (
        write_rows(tmp_path / "a.jsonl", rows),
        Needs(Vocabulary.pretrained(bases(), VOCAB_SIZE, "b"), Conversations()),
    )
    whole = prepared(path, tmp_path / "a", needs=needs)
    assert len(whole.sizes("train").lengths) + len(whole.sizes("val").lengths) == sum(row["label"] for row in rows)
    stage("train_sft", base=bases(), data=path, run="r", batch=100, steps=5, **QUICK)
    part = data_of(workspace)
    assert ids(part) == ids(whole)[: part.train_tokens] and part.train_tokens < whole.train_tokens / 2
    seen = np.concatenate([rows_of(part, 96).training(step, 100).tokens_BT for step in range(5)])
    assert len({json.dumps(row.tolist()) for row in seen}) == 500
