import json
import signal
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.order import permute
from staticfire.data.corpus.rows import ShuffledWindows, held_out_windows
from staticfire.data.corpus.shards import ShardWriter, TokenStream
from staticfire.data.tokenizer import count_bytes
from tests.data.test_readers import parquet, table
from tests.running import arguments, call, finish, flip_a_bit, prose, start, train, wait_for
from tests.standins.hub_server import Repo

LINES = prose(30_000).split("\n")


def prepare(data, **flags):
    return call("prepare_data", *arguments(**{"data": data, "vocab_size": 300, "seq_len": 16} | flags))


def corpus_of(ran):
    assert ran.status == 0, ran.stderr
    return Corpus.open(Path(ran.result["folder"]))


def ids(corpus, split):
    return corpus.stream(split).read(0, len(corpus.stream(split))).tolist()


def documents(corpus, split):
    return (
        corpus.tokenizer()
        .decode(ids(corpus, split), skip_special_tokens=False)
        .removesuffix("<|eos|>")
        .split("<|eos|>")
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows))
    return path


def test_a_single_document_holds_out_its_last_twentieth_and_loses_nothing(text_file):
    corpus, text = corpus_of(prepare(text_file)), text_file.read_text(encoding="utf-8")
    (training,), (held_out,) = documents(corpus, "train"), documents(corpus, "val")
    assert training + held_out == text
    assert len(held_out) / len(text) == pytest.approx(0.05, abs=0.005)
    assert ids(corpus, "train") == corpus.tokenizer().encode(training).ids, "pieces must not change tokens"
    assert count_bytes(corpus.tokenizer(), ids(corpus, "val")) == len(held_out.encode())


def test_copies_of_a_document_fall_on_one_side(tmp_path):
    short = [line[-20:].strip() for line in LINES]  # too short to be dropped as shared lines
    corpus = corpus_of(prepare(write_rows(tmp_path / "a.jsonl", short + short + [text.upper() for text in short])))
    training, held_out = ([text.casefold() for text in documents(corpus, split)] for split in ("train", "val"))
    assert not set(training) & set(held_out)
    assert len(training) + len(held_out) == 3 * len(short)
    assert 0.03 < len(held_out) / len(training) < 0.07


def test_rows_with_one_prompt_fall_on_one_side(tmp_path):
    rows = [{"prompt": f"question {index % 100}", "response": line} for index, line in enumerate(LINES)]
    corpus = corpus_of(prepare(write_rows(tmp_path / "a.jsonl", rows)))
    training, held_out = ({text.split("\n")[0] for text in documents(corpus, split)} for split in ("train", "val"))
    assert held_out
    assert not training & held_out


def test_boilerplate_is_dropped_from_the_held_out_text(tmp_path):
    notice = "All rights reserved by the owner of this text, for ever."
    corpus = corpus_of(prepare(write_rows(tmp_path / "a.jsonl", [f"{notice}\n{line}" for line in LINES])))
    assert notice not in "".join(documents(corpus, "val"))
    assert all(text.startswith(notice) for text in documents(corpus, "train"))


def test_text_that_only_repeats_itself_gets_a_warning(tmp_path):
    (path := tmp_path / "a.txt").write_text((prose(2000) + "\n") * 30, encoding="utf-8")
    assert "held-out figures will flatter the model" in prepare(path).stderr


def test_val_data_is_the_held_out_text_and_is_kept_out_of_training(tmp_path):
    data, val = write_rows(tmp_path / "a.jsonl", LINES[:100]), write_rows(tmp_path / "b.jsonl", LINES[90:120])
    corpus = corpus_of(prepare(data, val_data=val))
    assert (documents(corpus, "train"), documents(corpus, "val")) == (LINES[:90], LINES[90:120])
    assert "Nothing is left to train on" in prepare(data, val_data=data).result["error"]


def test_every_format_gives_the_same_tokens(tmp_path):
    (tmp_path / "a.csv").write_text(table([["Export"], ["Text", "n"], *([line, 1] for line in LINES)], ";"), "utf-16")
    (tmp_path / "a.parquet").write_bytes(parquet({"text": LINES}))
    write_rows(tmp_path / "a.jsonl", LINES)
    assert len({prepare(tmp_path / f"a.{kind}").result["fingerprint"] for kind in ("csv", "parquet", "jsonl")}) == 1


def test_special_tokens_in_the_text_stay_text(tmp_path):
    corpus = corpus_of(prepare(write_rows(tmp_path / "a.jsonl", [f"<|mask|> <|pad|> {line}" for line in LINES])))
    assert not {corpus.special_ids.mask, corpus.special_ids.pad} & set(ids(corpus, "train"))


def test_limit_stops_reading(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [*LINES[:50], {"broken": 1}])
    assert prepare(path, limit=50).result["documents"] == 50


def test_the_cache_goes_by_content(text_file, tmp_path):
    first = prepare(text_file)
    (copy := tmp_path / "renamed.txt").write_bytes(text_file.read_bytes())
    again = prepare(copy)
    assert (again.result, again.stderr) == (first.result, "")
    assert prepare(first.result["data"]).result == first.result
    assert prepare(first.result["folder"]).result["fingerprint"] == first.result["fingerprint"]
    assert prepare(copy, vocab_size=301).result["data"] != first.result["data"]
    copy.write_bytes(text_file.read_bytes().replace(b"rocket", b"socket"))
    assert prepare(copy).result["data"] != first.result["data"]
    assert "--vocab-size cannot apply" in prepare(first.result["data"], vocab_size=400).result["error"]


def test_damaged_shards_are_noticed_and_made_again(text_file):
    first = prepare(text_file)
    flip_a_bit(Path(first.result["folder"]) / "train_00000.bin")
    assert "is damaged" in prepare(first.result["data"]).result["error"]
    again = prepare(text_file)
    assert (again.result, "Preparing it again" in again.stderr) == (first.result, True)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_an_interrupted_preparation_is_not_taken_for_a_finished_one(tmp_path, workspace, number):
    (path := tmp_path / "a.txt").write_text(prose(3_000_000), encoding="utf-8")
    process = start("prepare_data", "--data", path, "--vocab-size", 300)
    (shard,) = wait_for(lambda: list(workspace.data.glob("*/train_00000.bin")))
    process.send_signal(number)
    assert finish(process).status in (-signal.SIGKILL, 128 + signal.SIGTERM)
    assert prepare(shard.parent.name).status == 2
    corpus = corpus_of(prepare(path))
    assert documents(corpus, "train")[0] + documents(corpus, "val")[0] == path.read_text(encoding="utf-8")
    assert not list(workspace.cache.glob("scratch/*/*"))


@pytest.mark.parametrize(("text", "cause"), [("", "holds no text"), ("too little to learn from", "too short")])
def test_too_little_text_is_refused_and_leaves_nothing(tmp_path, workspace, text, cause):
    (path := tmp_path / "a.txt").write_text(text)
    ran = prepare(path, seq_len=128)
    assert (ran.status, cause in ran.stderr) == (2, True)
    assert not list(workspace.data.iterdir())


def test_a_large_foreign_tokenizer_gets_uint32_and_the_missing_special_tokens(text_file, tmp_path):
    vocab = {f"filler{index}": index for index in range(70_000)} | {"rocket": 70_000, "?": 70_001}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(8)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    corpus = corpus_of(prepare(text_file, tokenizer=tmp_path, vocab_size=None))
    assert (corpus.meta["dtype"], corpus.special_ids.mask) == ("uint32", 70_005)
    assert (ids(corpus, "train") + ids(corpus, "val")).count(70_000) == text_file.read_text("utf-8").count("rocket")


@pytest.fixture
def tokenised(text_file, tmp_path):
    corpus = corpus_of(prepare(text_file))
    (folder := tmp_path / "tokens").mkdir()
    np.array(ids(corpus, "train")[:2000], "<u2").tofile(folder / "train.bin")
    corpus.tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "meta.json").write_text(json.dumps({"seq_len": 24, "vocab_size": 300, "n_tokens": 2000}), "utf-8-sig")
    return folder


def test_a_tokenised_folder_trains_at_its_own_row_length(tokenised):
    corpus = corpus_of(prepare(tokenised))
    assert ids(corpus, "train") + ids(corpus, "val") == np.fromfile(tokenised / "train.bin", "<u2").tolist()
    assert corpus.val_tokens == 100
    assert train(tokenised, steps=2, seq_len=None).result["tokens"] == 2 * 4 * 24


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("train.bin", lambda content: content[:-3], "It is cut short"),
        ("train.bin", lambda content: content[:-2] + b"\xff\xff", "token 1,999: id 65535 is beyond"),
        ("meta.json", lambda content: content.replace(b"n_tokens", b"tokens"), "n_tokens must be there"),
        ("meta.json", lambda content: content[:-5], "meta.json, line 1: not valid JSON"),
        ("tokenizer.json", lambda content: content[:100], "is not a tokenizer.json"),
    ],
)
def test_a_broken_tokenised_folder_is_refused(tokenised, name, change, cause):
    (tokenised / name).write_bytes(change((tokenised / name).read_bytes()))
    ran = prepare(tokenised)
    assert (ran.status, cause in ran.stderr) == (2, True), ran.stderr


def test_a_mistyped_path_is_never_tried_on_the_hub(hub):
    ran = finish(start("prepare_data", "--data", "me/corpus"))
    assert (ran.status, "no such file or folder" in ran.stderr, hub.requests) == (2, True, [])


@pytest.mark.slow
def test_a_hub_data_set_is_streamed_at_a_revision(hub, tmp_path):
    def files(lines):
        return {
            "data/train-00000-of-00001.parquet": parquet({"Text": lines}),
            "data/test-00000-of-00001.parquet": parquet({"Text": lines[:99]}),
        }

    hub.repos["me/corpus"] = Repo(commits=[files(LINES), files(LINES[:200])])

    def from_hub(source, *flags):
        return finish(start("prepare_data", "--data", source, "--vocab-size", 300, *flags))

    local = prepare(write_rows(tmp_path / "a.jsonl", LINES))
    assert from_hub(f"hf:me/corpus@{1:040}").result["fingerprint"] == local.result["fingerprint"]
    assert from_hub("hf:me/corpus").result["documents"] == 200
    assert from_hub("hf:me/corpus", "--split", "test").result["documents"] == 99
    for mistake in (["hf:me/absent"], ["hf:me/corpus", "--split", "dev"], ["hf:me/corpus", "--subset", "fr"]):
        assert from_hub(*mistake).status == 2


@pytest.fixture
def stream(tmp_path):
    writer = ShardWriter(tmp_path, "train", "uint16", shard_tokens=30)
    for part in np.array_split(np.arange(103), 5):
        writer.write(part)
    return TokenStream([tmp_path / name for name in writer.summary()["shards"]], "uint16")


def test_each_pass_reads_every_window_once_across_shards_and_in_a_new_order(stream):
    windows = ShuffledWindows(stream, 10, seed=0)
    passes = [np.stack([windows[row] for row in range(first, first + 10)]) for first in (0, 10)]
    for rows in passes:
        assert len(np.unique(rows)) == 100
        assert (np.diff(rows) % 103 == 1).all()
    assert not np.array_equal(*passes)
    assert not np.array_equal(windows[0], ShuffledWindows(stream, 10, seed=1)[0])


def test_held_out_windows_cover_a_small_stream_and_spread_over_a_large_one(stream):
    assert held_out_windows(stream, 10, 1000, -1).ravel().tolist() == [*range(103), *[-1] * 7]
    assert held_out_windows(stream, 10, 30, -1)[:, 0].tolist() == [0, 30, 70]


@pytest.mark.parametrize("size", [1, 2, 3, 64, 65, 1000])
def test_permute_is_a_permutation(size):
    assert sorted(permute(index, size, key=size) for index in range(size)) == list(range(size))
