"""A file as users save it gives all of its rows, or a refusal that names the cause."""

import csv
import datetime
import decimal
import json
import random
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from staticfire.config.errors import InputError
from staticfire.config.workspace import Workspace
from staticfire.data.chat.examples import Conversations, read_examples
from staticfire.data.chat.split import ExampleSplit
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import Needs, prepare_corpus
from staticfire.data.readers.sources import open_sources
from staticfire.data.vocabulary import Vocabulary
from staticfire.features.preferences.rows import Pairs
from staticfire.features.routing.rows import Routes
from staticfire.grading.rows import Prompts
from staticfire.migrations.reading import RULES, TODAY
from staticfire.runs.folder import RunFolder
from tests.bases import VOCAB_SIZE, refusal, save_base, stage, write_rows
from tests.data.test_examples import turns
from tests.running import prose

TWO = [["where", "here"], ["when", "now"]]


def read(path, kind=Conversations(), rules=TODAY, **flags):  # noqa: B008
    flags = DataFlags(data=str(path), **flags).under(rules)
    return list(read_examples(open_sources(flags, rows=True)[0], flags.data, flags, kind, None))


def texts(*arguments, **options):
    return [[turn["content"] for turn in example] for example in read(*arguments, **options)]


def write_csv(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding=options.pop("encoding", "utf-8")) as file:
        csv.writer(file, **options).writerows(rows)
    return path


def write_workbook(path, rows, change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "names", [["Question", "Answer"], ["input", "output"], ["problem", "solution"], ["query", "response"]]
)
def test_every_stage_takes_the_usual_names_and_says_which_it_used(tmp_path, names, capsys):
    path = write_csv(tmp_path / "a.csv", [[*names, "id"], *([*row, 1] for row in TWO)])
    assert texts(path) == TWO
    assert [(each[0]["content"], each[1]["row"]["reference"]) for each in read(path, Prompts())] == list(
        map(tuple, TWO)
    )
    assert capsys.readouterr().err.count(f"Columns used: {names[0]!r}, {names[1]!r}.") == 2


@pytest.mark.parametrize("kind", [Conversations(), Prompts()])
def test_two_parts_of_a_prompt_are_never_halved(tmp_path, kind):
    path = write_rows(tmp_path / "a.jsonl", [{"instruction": "Be brief.", "question": "Why?", "response": "So."}])
    with pytest.raises(InputError, match="line 1: its prompt lacks the text of 'question'"):
        read(path, kind)
    assert texts(path, kind, text_field="instruction+question+response")[0][0] == "Be brief.\n\nWhy?"


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_lists_in_cells_are_messages(tmp_path, spell):
    asked, said = turns("where", "here")
    for number, rows in enumerate(
        [
            [["prompt", "completion"], [spell([asked]), spell([said])]],
            [["prompt", "response"], ["where", spell([said])]],
            [["messages"], [spell([asked, said])]],
        ]
    ):
        assert texts(write_csv(tmp_path / f"{number}.csv", rows)) == TWO[:1]
    assert texts(tmp_path / "0.csv", rules=RULES[2]) == [[spell([asked]), spell([said])]]


def test_a_label_of_0_is_refused_and_false_leaves_its_row_out(tmp_path):
    rows = [["prompt", "response", "label"], [*TWO[0], 0], [*TWO[1], 1]]
    with pytest.raises(InputError, match="line 2: 'label' is 0, which may be a class"):
        read(path := write_csv(tmp_path / "a.csv", rows))
    assert texts(path, text_field="prompt+response") == TWO
    assert texts(write_csv(path, [rows[0], [*TWO[0], False], [*TWO[1], True]])) == TWO[1:]


def test_calls_in_a_row_are_one_turn_and_parts_may_hold_a_value(tmp_path):
    def call(town):
        return {"role": "tool_call", "content": {"name": "f", "arguments": json.dumps(json.dumps({"town": town}))}}

    answer = [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "both"}]
    messages = [
        *turns("two?"),
        call("A"),
        call("B"),
        {"role": "tool", "content": "1"},
        {"role": "assistant", "content": answer},
    ]
    (example,) = read(write_rows(tmp_path / "a.jsonl", [{"messages": messages}]))
    assert [each["function"]["arguments"] for each in example[1]["tool_calls"]] == [{"town": "A"}, {"town": "B"}]
    assert example[3] == {"role": "assistant", "content": "both", "reasoning_content": "hm"}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("why", "so"), "rejected_response": "no"},
        {"query": "why", "response": "so", "rejected_response": "no"},
        {
            "input": {"messages": turns("why")},
            "preferred_output": turns("", "so")[1:],
            "non_preferred_output": turns("", "no")[1:],
        },
    ],
)
def test_pairs_in_other_trainers_layouts(tmp_path, row):
    (example,) = read(write_rows(tmp_path / "a.jsonl", [row]), Pairs())
    assert example == [turns("why")[0], turns("", "so")[1] | {"rejected": turns("", "no")[1:]}]


def test_rows_that_hold_their_template_are_refused(bases, tmp_path):
    rows = [{"prompt": f"p{n}", "response": "a<|im_end|>\n"} for n in range(4)]
    assert "holds the chat template already" in refusal(
        "train_sft", base=bases(), data=write_rows(tmp_path / "a.jsonl", rows)
    )


@pytest.mark.parametrize(
    ("names", "read_names"),
    [
        (["billing", "blood test questions", "dev tools", "dev_tools", "a_test_of_time"], None),
        (["train tickets", "eval harness"], None),
        (["faq", "faq_test"], ["faq"]),
        (["my train set", "my test set"], ["my train set"]),
        (["train", "test_hard", "other test"], ["other test", "train"]),
    ],
)
def test_a_word_in_a_name_is_a_split_only_where_the_other_names_agree(tmp_path, names, read_names):
    for name in names:
        write_csv(tmp_path / f"{name}.csv", [["prompt", "response"], [name, "a"]])
    assert sorted(row[0] for row in texts(tmp_path)) == sorted(read_names or names)


def test_a_name_that_may_be_a_split_is_asked_about(tmp_path):
    for name in ("billing", "blood_test"):
        write_csv(tmp_path / f"{name}.csv", [["prompt", "response"], [name, "a"]])
    with pytest.raises(InputError, match=r"blood_test.csv may be held-out data"):
        read(tmp_path)
    assert [len(read(tmp_path, split=split)) for split in ("all", "train", "test")] == [2, 1, 1]


def test_what_stands_beside_the_data_is_named_and_not_read(tmp_path, capsys):
    write_rows(tmp_path / "docs.jsonl", [{"prompt": "where", "response": "here"}])
    (tmp_path / "index.html").write_text("<p>" * 20)
    (tmp_path / "stats.json").write_text('{"rows": 1}')
    assert texts(tmp_path) == TWO[:1]
    flags = DataFlags(data=str(tmp_path))
    assert ["".join(each.pieces) for each in open_sources(flags)[0].documents(flags)] == ["where\nhere"]
    said = capsys.readouterr().err
    assert "index.html" in said and "stats.json is not read" in said


def test_evaluate_scores_a_folders_test_split(tmp_path):
    for name in ("train", "val", "test"):
        write_csv(tmp_path / f"{name}.csv", [["prompt", "response"], [name, "a"]])
    for name in ("test", "val", "train"):
        assert open_sources(DataFlags(data=str(tmp_path)), to_score=True)[0].files == [tmp_path / f"{name}.csv"]
        (tmp_path / f"{name}.csv").unlink()


def test_partitions_decimals_dates_and_narrow_floats(tmp_path):
    table = pyarrow.table({"utterance": ["where", "when"], "intent": ["a b", "c"]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "parts", partition_cols=["intent"])
    assert [(query["content"], end["slug"]) for query, end in read(tmp_path / "parts", Routes())] == [
        ("where", "a b"),
        ("when", "c"),
    ]
    answers = {
        "12.50": [decimal.Decimal("12.50")],
        "2020-02-29": [datetime.date(2020, 2, 29)],
        "0.3": pyarrow.array([0.3], "float32"),
    }
    for text, column in answers.items():
        pyarrow.parquet.write_table(pyarrow.table({"prompt": ["p"], "response": column}), tmp_path / "a.parquet")
        assert texts(tmp_path / "a.parquet") == [["p", text]]


def test_other_ways_to_save_a_table(tmp_path):
    table = [["prompt", "response"], *TWO]
    (tmp_path / "columns.json").write_text(
        json.dumps({name: {"4": a, "9": b} for name, a, b in zip(*table, strict=True)})
    )
    (tmp_path / "split.json").write_text(json.dumps({"columns": table[0], "index": [0, 1], "data": TWO}))
    write_csv(tmp_path / "unicode.txt", table, delimiter="\t", encoding="utf-16")
    write_csv(tmp_path / "joined.csv", [*table[:2], ["PROMPT", "Response "], table[2]])
    with zipfile.ZipFile(tmp_path / "rows.csv.zip", "w") as archive:
        archive.write(tmp_path / "joined.csv", "rows.csv")
    assert [texts(path) for path in tmp_path.iterdir()] == [TWO] * 5


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.125, "0.0%", "12.5%"),
        (501, "00000", "00501"),
        (-1234.5, '#,##0.00 "kg";(#,##0.00)', "(1,234.50)"),
        (9.995, '"$"0.00', "$10.00"),
        (0.5, "#.##", ".5"),
        (datetime.date(2024, 3, 1), "yyyy-mm-dd", "2024-03-01"),
        (0.25, "# ?/?", None),
        (datetime.date(2024, 3, 1), "d mmm", None),
    ],
)
def test_a_cell_is_read_as_it_is_shown_or_refused(tmp_path, value, number_format, shown):
    rows = [["prompt", "response"], ["p", value]]
    path = write_workbook(
        tmp_path / "a.xlsx", rows, lambda book: setattr(book.active["B2"], "number_format", number_format)
    )
    if shown:
        assert texts(path) == [["p", shown]]
    else:
        with pytest.raises(InputError, match=r"the cell B2 .* Save the sheet as CSV"):
            read(path)


@pytest.mark.parametrize(
    ("value", "cause"), [("=A2", "formula in B2 has no saved value"), ("#N/A", "B2 shows the error")]
)
def test_a_cell_without_a_value_is_refused(tmp_path, value, cause):
    with pytest.raises(InputError, match=cause):
        read(write_workbook(tmp_path / "a.xlsx", [["prompt", "response"], ["p", value]]))


def test_a_workbook_gives_its_one_visible_table(tmp_path):
    def clutter(book):
        book.active.merge_cells("B4:B5")
        book.active["XFD1048576"] = " "
        for title, rows in {
            "old": [["question", "answer"], ["a", "b"]],
            "notes": [["Name", "Use"], ["question", "To ask"], ["id", "None"]],
        }.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book["old"].sheet_state = "hidden"

    rows = [["Query"], ["Of May"], ["question", "answer"], ["where", "here"], ["when"]]
    found = read(write_workbook(tmp_path / "a.xlsx", rows, clutter), Prompts())
    assert [(each[0]["content"], each[1]["row"]["reference"]) for each in found] == [
        ("where", "here"),
        ("when", "here"),
    ]
    assert texts(write_csv(tmp_path / "a.csv", rows[:4]), Prompts())[0][0] == "where"


@pytest.mark.parametrize("seed", range(12))
def test_no_held_out_row_shares_its_prompt_or_its_opening_with_a_training_row(tmp_path, seed):
    generator = random.Random(seed)
    greeting = ["Hi", "Hello"] if seed % 3 == 0 else []
    examples = []
    for topic in range(generator.randint(2, 90)):
        said = [f"topic {topic}", "yes"]
        for turn in range(generator.randint(1, 6)):
            examples.append(turns(*greeting, *[generator.choice([text, text.upper(), f" {text}"]) for text in said]))
            said = [*said[: generator.choice([2, len(said)])], f"more {turn}", generator.choice("ab")]
    split = ExampleSplit.of(examples, None, Conversations(), tmp_path, TODAY)
    held, trained = (
        {each[len(greeting)]["content"].lower().strip() for each in side()} for side in (split.held_out, split.training)
    )
    assert held and trained and not held & trained


@pytest.mark.parametrize("conversations", [False, True])
def test_what_one_source_holds_out_no_other_trains_on(bases, tmp_path, workspace, conversations):
    lines = list(dict.fromkeys(prose(30_000).splitlines()))
    rows = [{"prompt": line, "response": "yes"} if conversations else {"text": line} for line in lines]
    files = [str(write_rows(tmp_path / f"{name}.jsonl", own)) for name, own in (("a", rows[:150]), ("b", rows[::-1]))]
    vocabulary = Vocabulary.pretrained(bases(), VOCAB_SIZE, "base")
    corpus = prepare_corpus(
        DataFlags(data=files), workspace, 0, 2, Needs(vocabulary, Conversations() if conversations else None)
    )
    trained, held = (
        vocabulary.tokenizer.decode((stream := corpus.stream(split)).read(0, len(stream)).tolist(), False)
        for split in ("train", "val")
    )
    held_lines = [line for line in lines if len(line) > 40 and line in held]
    assert len(held_lines) > 10 and not any(line in trained for line in held_lines)


def test_the_default_row_holds_the_longest_example_that_the_model_can_read(bases, tmp_path):
    base = save_base(tmp_path / "base", max_position_embeddings=2048)
    rows = [{"prompt": f"p{n}", "response": prose(200 + 5500 * (n == 3), n)} for n in range(6)]
    result = stage(
        "train_sft", base=base, data=write_rows(tmp_path / "a.jsonl", rows), steps=1, batch=1, run="r"
    ).result
    assert result["rows"] == {"rows": 5, "truncated": 0, "dropped": 0}
    assert 1024 < RunFolder(Workspace().runs / "r").recipe()["seq_len"] < 2048
