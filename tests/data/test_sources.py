"""Compressed files, workbooks, Arrow, folders and globs, and what becomes of bad rows."""

import bz2
import datetime
import gzip
import io
import json
import lzma

import openpyxl
import pyarrow
import pyarrow.feather
import pytest
import xopen

from staticfire.config.errors import InputError
from staticfire.data.chat.examples import read_examples
from staticfire.data.flags import DataFlags
from staticfire.data.readers.sources import open_sources
from staticfire.features.routing.rows import Routes
from staticfire.migrations.reading import RULES
from tests.bases import refusal, stage, write_rows
from tests.data.test_readers import CLEAN, ROWS, TEXTS, WAYS_TO_SAVE, expected, parquet
from tests.running import prose


def first_rules(**flags):
    return DataFlags(**flags).under(RULES[1])


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path if len(files) == 1 else folder


def texts(source, flags):
    return [text for document in source.documents(flags) if (text := "".join(document.pieces))] if source else None


def read(data, kind=DataFlags, **given):
    return texts(open_sources(flags := kind(data=str(data), **given))[0], flags)


def splits(data, **given):
    flags = DataFlags(data=str(data), **given)
    return tuple(texts(source, flags) for source in open_sources(flags))


def workbook(**sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content)
    return content.getvalue()


def zstd(content):
    with xopen.xopen(stored := io.BytesIO(), "wb", format="zst", threads=0) as file:
        file.write(content)
    return stored.getvalue()


PACKERS = {".zst": zstd, ".xz": lzma.compress, ".bz2": bz2.compress, ".1.gz": gzip.compress, ".1": bytes}


@pytest.mark.parametrize("ending", PACKERS)
@pytest.mark.parametrize("kind", CLEAN)
def test_compressed_and_numbered_files_however_windows_saved_them(tmp_path, kind, ending):
    for way in ("clean", "utf-8 mark", "utf-16", "crlf"):
        content = PACKERS[ending](WAYS_TO_SAVE[way](CLEAN[kind]))
        assert read(write(tmp_path, {f"a.{kind}{ending}": content})) == read(tmp_path) == expected(kind)
    if ending != ".1":
        with pytest.raises(InputError, match="cut short or damaged"):
            read(write(tmp_path, {f"a.{kind}{ending}": content[:-12]}))


@pytest.mark.parametrize(
    "sheets",
    [
        {"a": ROWS},
        {"a": [["Tickets"], [], *([None, *row] for row in [[" ID", "TEXT "], *ROWS[1:]])]},
        {"a": [["Text"], *ROWS[:2], [], [None, " "], *ROWS[2:]]},
        {"a": ROWS[:3], "empty": [], "notes": [["made on Monday"]], "b": [ROWS[0], *ROWS[3:]]},
        {"a": [[str(cell).replace("\n", "_x000D_\n") for cell in row] for row in ROWS]},
    ],
    ids=["clean", "title and margin", "blanks", "sheets", "Windows line ends"],
)
def test_workbooks(tmp_path, sheets, capsys):
    assert read(write(tmp_path, {"a.xlsx": workbook(**sheets)})) == TEXTS
    assert ("sheet 'notes' is not read" in capsys.readouterr().err) == ("notes" in sheets)


def test_a_workbooks_numbers_and_dates_are_read_as_typed(tmp_path):
    cells = [6, 0.1 + 0.2, True, datetime.date(2026, 3, 1), "    x = 1"]
    path = write(tmp_path, {"a.xlsx": workbook(a=[["text"], *([cell] for cell in cells)])})
    assert read(path) == ["6", "0.3", "TRUE", "2026-03-01", "    x = 1"]
    with pytest.raises(InputError, match=r"no column 'body'; found 'text'"):
        read(path, text_field="body")


def test_arrow_and_what_save_to_disk_writes(tmp_path):
    import datasets

    pyarrow.feather.write_feather(pyarrow.table({"text": TEXTS}), tmp_path / "a.feather")
    assert read(tmp_path / "a.feather") == TEXTS
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bill", "card"]))
    parts = {"train": TEXTS[:2], "validation": TEXTS[2:3], "test": TEXTS[3:]}
    parts = {name: {"text": rows, "label": [1, 0][: len(rows)]} for name, rows in parts.items()}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(part, features) for name, part in parts.items()})
    saved.save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})
    assert splits(tmp_path / "saved") == (TEXTS[:2], TEXTS[2:3])
    assert read(tmp_path / "saved/test") == read(tmp_path / "saved", split="test") == TEXTS[3:]

    saved["train"].to_parquet(tmp_path / "a.parquet")
    for name, kind, slugs in [
        ("saved", DataFlags, "card bill"),
        ("a.parquet", DataFlags, "card bill"),
        ("a.parquet", first_rules, "1 0"),
    ]:
        flags = kind(data=str(tmp_path / name))
        assert [
            row[1]["slug"] for row in read_examples(open_sources(flags)[0], name, flags, Routes(), None)
        ] == slugs.split()
    (cut := next((tmp_path / "saved/train").glob("data-*"))).write_bytes(cut.read_bytes()[:-40])
    with pytest.raises(InputError, match="this Arrow file is cut short"):
        read(cut)


@pytest.mark.parametrize(
    ("name", "content", "found"),
    [
        ("a.jl", CLEAN["jsonl"], TEXTS),
        ("a.jsonl-00001-of-00002", CLEAN["jsonl"], TEXTS),
        ("a.jsonl", '{"text": "\\n \\n\\tif x:\\n\\t\\ty \\n"}', ["\tif x:\n\t\ty"]),
        ("a.csv", "id,text\n1,    x = 1\n2, padded \n", ["    x = 1", "padded"]),
        ("a.csv", 'id,text\n1, "a, b"\n', ["a, b"]),
        ("a.csv", 'id, text\n1,     x = 1\n2,   "a,   b"\n', ["    x = 1", "a,   b"]),
        ("a.csv", "id,    text\n1,     aligned\n", ["aligned"]),
        ("a.tsv", 'id\ttext\n1\t"Stop\n2\tgo\n3\tnow"\n', ['"Stop', "go", 'now"']),
        ("a.tsv", 'text\tid\n"Stop\t1\ngo\t2\n', ['"Stop', "go"]),
        ("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
        ("a.parquet", parquet({"text": ["  two"]}), ["  two"]),
    ],
)
def test_text_stays_as_it_is(tmp_path, name, content, found):
    assert read(write(tmp_path, {name: content})) == found


def test_a_quote_that_joins_rows_is_never_silent(tmp_path, capsys):
    with pytest.raises(InputError, match=r"line 4: .*joins 2 lines that are whole rows"):
        read(write(tmp_path, {"a.tsv": 'id\ttext\n1\t"two\nlines"\n2\t"Stop\n3\tnow"\n'}))
    assert read(write(tmp_path, {"a.tsv": 'text\n"Stop\nnow"\n'})) == ["Stop\nnow"]
    assert "line 2: a cell in quotes spans lines" in capsys.readouterr().err


def test_verbatim_trims_and_composes_nothing(tmp_path):
    text = "\n e\u0301  \n\n"
    assert read(write(tmp_path, {"a.txt": text.replace("\n", "\r\n")}), verbatim=True) == [text]
    assert read(write_rows(tmp_path / "a.jsonl", [{"text": text}]), verbatim=True) == [text]


@pytest.mark.parametrize(
    ("names", "training", "held_out"),
    [
        (["README.md", "train.txt", "Validation.txt", "test.txt"], ["train.txt"], ["Validation.txt"]),
        (
            ["data/train-00000-of-00001.txt", "data/dev-0.txt", "data/my_eval.txt"],
            ["data/train-00000-of-00001.txt"],
            ["data/dev-0.txt"],
        ),
        (["train/test_of_time.txt", "val/a.txt", "testing/a.txt"], ["train/test_of_time.txt"], ["val/a.txt"]),
        (["The Test.txt", "contest.txt", "x.test.txt", "dataset_infos.json"], ["The Test.txt", "contest.txt"], None),
        (["test-0.txt", "test-1.txt"], ["test-0.txt", "test-1.txt"], None),
    ],
)
def test_a_folders_splits_follow_the_hubs_conventions(tmp_path, capsys, names, training, held_out):
    assert splits(write(tmp_path, {name: name for name in names})) == (training, held_out)
    told = capsys.readouterr().err
    assert all(name in told for name in names if name not in training)


def test_the_user_chooses_among_splits(tmp_path):
    folder = write(tmp_path / "set", {f"{name}.txt": name for name in ("train", "val", "test", "extra_hard")})
    other = write(tmp_path, {"other.txt": "other"})
    assert splits(folder, split="test") == (["test"], None)
    assert splits(folder, split="all") == (["extra_hard", "test", "train", "val"], None)
    assert splits(folder, split="extra_hard") == (["extra_hard"], None)
    assert splits(folder, val_data=str(other)) == (["extra_hard", "train"], ["other"])
    assert splits(other, val_data=str(folder)) == (["other"], ["val"])
    assert read(folder, first_rules) == ["extra_hard", "test", "train", "val"]
    with pytest.raises(InputError, match="named for the split 'tset'"):
        read(folder, split="tset")


def test_a_folder_of_source_code_is_read_with_its_tests_and_without_its_packages(tmp_path, capsys):
    code = {"Makefile": "all:\n\tcc a.c", "src/a.py": "def f():\n    return 1", "tests/test_a.rs": "    fn t() {}"}
    other = {"README.md": "About", "package.json": "{}", "node_modules/x/i.js": "no", "logo.png": b"\0"}
    for encoding, end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        write(tmp_path, {name: text.replace("\n", end).encode(encoding) for name, text in code.items()} | other)
        assert splits(tmp_path) == (list(code.values()), None)
    assert "read as source code: Makefile, src/a.py, tests/test_a.rs" in capsys.readouterr().err
    write(tmp_path, {"train.jsonl": '{"text": "row"}'})
    (tmp_path / "package.json").unlink()
    assert read(tmp_path) == ["row"]


def test_a_glob_takes_what_matches_and_a_name_that_exists_is_no_glob(tmp_path):
    write(tmp_path, {"a/1.log": "one", "a/b/2.log": "two", "a/3.txt": "no", "a/~$4.log": "no", "[x].txt": "brackets"})
    assert read(tmp_path / "a/**/*.log") == ["one", "two"]
    assert read(tmp_path / "[x].txt") == ["brackets"]
    with pytest.raises(InputError, match="no file matches"):
        read(tmp_path / "a/*.csv")


BAD_ROWS = {
    "a.jsonl": b'{"text": "a"}\n{"text": "cut\n{"text": 1}\n{"body": "x"}\n'
    b'{"text": "\\u0000"}\n{"text": "\xe9"}\n{"text": "b"}\n',
    "a.csv": b'id,text\n1,a\n2\n3,x,y\n4,"open\n5,\x00\n6,\xe9\n7,b\n',
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_bad_rows_are_left_out_up_to_a_number(tmp_path, name):
    flags = DataFlags(data=str(write(tmp_path, {name: BAD_ROWS[name]})), skip_bad_rows=5)
    source, _ = open_sources(flags)
    assert texts(source, flags) == ["a", "b"]
    first = 2 + name.endswith("csv")
    assert [row.split(": ")[0] for row in source.bad_rows.found] == [
        f"{flags.data}, line {first + n}" for n in range(5)
    ]
    with pytest.raises(InputError, match=f"than the 4 that --skip-bad-rows allows. The first: .*line {first}"):
        read(flags.data, skip_bad_rows=4)


def test_skipped_rows_are_listed_and_the_cache_does_not_excuse_them(tmp_path, workspace):
    lines = [json.dumps({"text": line}) for line in prose(20_000).splitlines()]
    clean = stage("prepare_data", data=write(tmp_path, {"clean.jsonl": "\n".join(lines)}), vocab_size=300).result
    flags = {"data": write(tmp_path, {"a.jsonl": "\n".join([*lines[:9], "{oops", *lines[9:]])}), "vocab_size": 300}
    for _ in range(2):
        assert "line 10: not valid JSON" in (error := refusal("prepare_data", **flags)) and "--skip-bad-rows N" in error
        ran = stage("prepare_data", skip_bad_rows=1, **flags)
        assert ran.result["fingerprint"] == clean["fingerprint"]
        assert str(listed := workspace.data / ran.result["data"] / "skipped_rows.txt") in ran.stderr
        assert listed.read_text().startswith(f"{flags['data']}, line 10")
