"""Files as people save them give the text of clean ones. The rest are refused with file, line and cause."""

import codecs
import csv
import gzip
import io
import json
import random
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

from staticfire.config.errors import InputError
from staticfire.data.flags import DataFlags
from staticfire.data.readers import decoding
from staticfire.data.readers.decoding import MAX_ROW_CHARS
from staticfire.data.readers.documents import PIECE_CHARS
from staticfire.data.readers.sources import LocalFiles

TEXTS = ["Café au lait, s'il vous plaît", 'She said "no"; twice\nand left', "plain words", "tab\there"]
PROSE = "\n\n".join(TEXTS)


def table(rows, separator=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def parquet(columns):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), content)
    return content.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]
OBJECTS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
CLEAN = {
    "txt": PROSE + "\n",
    "md": PROSE + "\n",
    "csv": table(ROWS),
    "tsv": table(ROWS, "\t"),
    "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS),
    "json": json.dumps(OBJECTS, indent=1, ensure_ascii=False) + "\n",
}
WAYS_TO_SAVE = {
    "clean": str.encode,
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n \n{text}\n  \n\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **flags):
        (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        documents = LocalFiles.find(str(path)).documents(DataFlags(data=str(path), **flags))
        return [text for document in documents if (text := "".join(document.pieces))]

    return read


def expected(kind):
    return [PROSE] if kind in ("txt", "md") else TEXTS


@pytest.mark.parametrize("kind", CLEAN)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("block_bytes", [20, 65_536])
def test_every_text_format_however_it_is_saved(read, kind, way, block_bytes, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    name = f"data.{kind.upper()}" + ".gz" * (way == "gzip")
    assert read(name, WAYS_TO_SAVE[way](CLEAN[kind])) == expected(kind)


@pytest.mark.parametrize("kind", CLEAN)
def test_a_code_page_is_never_guessed_and_never_forced_on_utf8(read, kind):
    line = CLEAN[kind][: CLEAN[kind].index("é")].count("\n") + 1
    with pytest.raises(InputError, match=rf"data.{kind}, line {line}: byte 0xe9 .*--encoding"):
        read(f"data.{kind}", CLEAN[kind].encode("cp1252"))
    for encoding in ("cp1252", "utf-8"):
        assert read(f"data.{kind}", CLEAN[kind].encode(encoding), encoding="cp1252") == expected(kind)


@pytest.mark.parametrize("kind", CLEAN)
def test_a_file_cut_in_its_gzip_stream_or_in_a_character_is_refused(read, kind):
    content = CLEAN[kind].encode()
    with pytest.raises(InputError, match=r"line \d+: the gzip data is cut short"):
        read(f"data.{kind}.gz", gzip.compress(content)[:-20])
    with pytest.raises(InputError, match=r"line \d+: the file ends in the middle of a character"):
        read(f"data.{kind}", content[: content.index("é".encode()) + 1])


@pytest.mark.parametrize(
    ("kind", "separator"), [("csv", ","), ("csv", ";"), ("csv", "|"), ("csv", "\t"), ("tsv", "\t"), ("tsv", ",")]
)
@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [[" ID", "TEXT "], *ROWS[1:]],
        [["Support tickets"], [], *ROWS],
        [["Text", "as exported"], [], *ROWS],
        [["Text"], *ROWS],
        [["Report", ""], ["Made on", "Monday"], ["", ""], *ROWS],
        [*ROWS[:2], [], ["", ""], ["  "], *ROWS[2:], ["", ""]],
        [[*row, "", ""] for row in ROWS],
        [row[::-1] for row in ROWS],
        [*ROWS[:3], ROWS[0], *ROWS[3:]],
    ],
    ids="clean header-case title title-like-a-header title-text details blanks spare-columns reversed joined".split(),  # noqa: SIM905
)
def test_tables_as_spreadsheets_lay_them_out(read, kind, separator, rows):
    assert read(f"data.{kind}", table(rows, separator)) == TEXTS
    assert read(f"data.{kind}", table(rows, separator, quoting=csv.QUOTE_ALL)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "sep=;\n" + table(ROWS, ";"), TEXTS),
        ("a.csv", table([row[1:] for row in ROWS]), TEXTS),
        ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("a.csv", table([row[1:] for row in ROWS], ";"), TEXTS),
        ("a.csv", "Response,Prompt\nfine,how\n", ["how\nfine"]),
        ("a.tsv", 'id\ttext\n1\t"Yes," she said\n2\t5" nails\n', ['"Yes," she said', '5" nails']),
        ("a.json", CLEAN["jsonl"], TEXTS),
        ("a.jsonl", CLEAN["json"], TEXTS),
        ("a.jsonl", CLEAN["jsonl"].replace('"text"', '"Text "').replace("}\n", "}\n\n"), TEXTS),
        ("a.jsonl", "\ufeff" + CLEAN["jsonl"] + "\ufeff" + CLEAN["jsonl"], TEXTS * 2),
        ("a.jsonl", '{"text": null}\n{}\n{"text": "a\\r\\nb"}', ["a\nb"]),
        ("a.json", json.dumps({"version": 1, "items": OBJECTS}), TEXTS),
        ("a.json", json.dumps(TEXTS), TEXTS),
        ("a.txt", "  indented \t\nnext \n", ["  indented\nnext"]),
        ("a.md", "a break   \nnone \n   \nend\n", ["a break  \nnone\n\nend"]),
        ("a.parquet", parquet({"id": range(6), " Text": [*TEXTS, None, ""]}), TEXTS),
        ("a.parquet", parquet({"text": ["\ufeff" + text.replace("\n", "\r\n") for text in TEXTS]}), TEXTS),
        ("a.parquet", parquet({"text": [text.encode() for text in TEXTS]}), TEXTS),
        ("a.parquet.gz", gzip.compress(parquet({"response": ["b"], "prompt": ["a"]})), ["a\nb"]),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_other_forms(read, name, content, texts):
    assert read(name, content) == texts


def test_text_field_names_one_column_or_joins_several(read):
    content = "text,prompt,response,Body\nt,p,r,b\n"
    assert read("a.csv", content, text_field="body") == ["b"]
    assert read("a.csv", content, text_field="prompt+response") == ["p\nr"]


LONG = "x" * (MAX_ROW_CHARS + 1)
REFUSALS = [
    ("a.csv", 'id,text\n1,ok\n2,"cut sh', "line 3: a quote opens and never closes"),
    ("a.tsv", 'id\ttext\n1\tok\n2\t"cut\nsh', "line 3: a quote opens and never closes"),
    ("a.csv", 'id,text,more\n1,"two\nlines",x\n2,cut', "line 4: 2 cells, but the header on line 1 has 3"),
    ("a.tsv", "id\ttext\n1\tok\n2", "line 3: 1 cells"),
    ("a.csv", "text\nHello,1\nworld,2\n", "line 2: 2 cells.*double quotes"),
    ("a.csv", 'text\n"a" b\n', "line 2: broken quoting"),
    ("a.csv", "id;body\n1;x\n", "lines 1 to 2: no column 'text'.*found 'id', 'body'.*--text-field"),
    ("a.csv", "text,Text\na,b\n", "line 1: 2 columns are named 'text'"),
    ("a.csv", "text,prompt,response\na,b,c\n", "line 1: there is a text column, and also"),
    ("a.csv", "```csv\ntext\na\n```\n", "line 1: a Markdown code fence"),
    ("a.csv", f"text\nok\n{LONG}\n", "line 3: a row may have 8,000,000"),
    ("a.csv", 'text\n"' + ("y" * 999 + "\n") * 8001, "line 2: a row may have 8,000,000"),
    ("a.csv", b"PK\x03\x04rest", "line 1: this file is a zip archive or an Office file"),
    ("a.jsonl", '{"text": "a"}\n{"text": "cut', "line 2: the file is cut short"),
    ("a.jsonl", '{"text": "a"}\n{text: 1}\n{"text": "b"}\n', "line 2: not valid JSON"),
    ("a.jsonl", 'My export\n{"text": "a"}\n', "line 1: not valid JSON.*My export"),
    ("a.jsonl", '// note\n{"text": "a"}\n', "line 1: a comment"),
    ("a.jsonl", '{"text": "a"}\n\n{"body": "b"}\n', "line 3: no column 'text'"),
    ("a.jsonl", '{"text": "a", "text": "b"}\n', "line 1: 2 columns are named"),
    ("a.jsonl", '{"text": 12}\n', "line 1: 'text' holds a number"),
    ("a.jsonl", '{"text": ["a"]}\n', "line 1: 'text' holds a list"),
    ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: 'text' is not valid Unicode"),
    ("a.jsonl", '{"text": "a"}\n{"text": "' + LONG * 2, "line 2: a row may have"),
    ("a.jsonl", '{"text": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "line 1: a row may nest 32"),
    ("a.json", "[" * 1_000_000, "line 1: a row may nest 32"),
    ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 4: .*cut short"),
    ("a.json", '[\n{"text": "a"},\n', "line 3: .*cut short"),
    ("a.json", "[1, 2]", "line 1: a row must be an object"),
    ("a.txt", b"one\ntwo\x00\n" + b"more " * 20, "line 2: a NUL character"),
    ("a.txt", b"%PDF-1.7", "line 1: this file is a PDF"),
    ("a.parquet", parquet({"text": TEXTS})[:-30], "row 1: this Parquet file is cut short"),
    ("a.parquet", parquet({"text": [b"ok", b"caf\xe9"]}), "row 2: 'text' is not valid Unicode"),
    ("a.parquet", parquet({"text": ["ok", LONG]}), "row 2: a row may have"),
]


@pytest.mark.parametrize(("name", "content", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_what_is_broken_or_ambiguous_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=f"{name}, {message}"):
        read(name, content)


def test_a_wrapped_array_streams_past_the_limit_of_a_row(read):
    rows = [{"text": f"{index} " + "word " * 200} for index in range(9000)]
    assert len(read("a.json", json.dumps({"data": rows}))) == 9000


@pytest.mark.parametrize(
    "alphabet", [["word", " a", "\n", "e\u0301", "  b", "."], ["漢", "字", "e\u0301", "\u1112\u1161\u11ab"]]
)
def test_long_text_is_cut_into_the_same_bounded_pieces_whatever_its_encoding(tmp_path, alphabet):
    text = "a" + "".join(random.Random(0).choices(alphabet, k=90_000)) + "z"
    found = []
    for encoding in ("utf-8", "utf-16"):
        (path := tmp_path / "a.md").write_text(text, encoding=encoding)
        found += [list(document.pieces) for document in LocalFiles.find(str(path)).documents(DataFlags())]
    assert found[0] == found[1]
    assert "".join(found[0]) == unicodedata.normalize("NFC", text)
    assert max(map(len, found[0])) <= PIECE_CHARS


def test_a_folder_is_read_in_name_order_without_hidden_or_foreign_files(tmp_path, capsys):
    files = {"b.txt": "two", "a/z.jsonl": '{"text": "one"}', ".git/x.txt": "no", "._b.txt": "no", "c.png": "no"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert ["".join(d.pieces) for d in LocalFiles.find(str(tmp_path)).documents(DataFlags())] == ["one", "two"]
    assert "1 file(s) of other types are not read, such as c.png" in capsys.readouterr().err
