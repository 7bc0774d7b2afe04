"""Reading preference pairs."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from staticfire.config.errors import InputError
from staticfire.data.chat.template import is_scored, sides
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import Needs, prepare_corpus
from staticfire.data.preview import Preview, preview_data
from staticfire.data.readers.columns import Row
from staticfire.data.readers.sources import open_sources
from staticfire.features.preferences.rows import Pairs
from staticfire.models.base import find_base
from staticfire.train.dry_run import marked_rows
from tests.bases import TEMPLATE, refusal, write_rows


def said(*texts, first="user"):
    roles = ["user", "assistant"][:: 1 if first == "user" else -1]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def answer(*texts):
    return said(*texts, first="assistant")


def read(path, **flags):
    """Each pair as its two conversations, with what is scored in brackets."""
    flags = DataFlags(data=str(path), **flags)
    return [
        [
            " / ".join(f"[{t['content']}]" if is_scored(t) else f"{t['role'][0]}:{t['content']}" for t in side)
            for side in sides(pair)
        ]
        for row in open_sources(flags)[0].rows(flags, Pairs().columns(flags))
        for pair in Pairs().parse(row, flags)
    ]


TEXTS = {"chosen": "yes", "rejected": "no"}
MESSAGES = {"chosen": answer("yes"), "rejected": answer("no")}
WHOLE = {"chosen": said("q", "yes"), "rejected": said("q", "no")}
SYSTEM = {"role": "system", "content": "s"}
TRANSCRIPT = "\n\nHuman: p\n\nAssistant: a\n\nHuman: q\n\nAssistant:"
LAYOUTS = {
    "text": ({"prompt": "q"} | TEXTS, "u:q"),
    "messages": ({"prompt": said("p", "a", "q")} | MESSAGES, "u:p / a:a / u:q"),
    "text and messages": ({"prompt": "q"} | MESSAGES, "u:q"),
    "no prompt": ({name: said("p", "a", "q", text) for name, text in TEXTS.items()}, "u:p / a:a / u:q"),
    "no prompt, text": ({"chosen": "It is so: yes", "rejected": "It is so: no"}, "u:It is so:"),
    "a system prompt in front": ({"prompt": [SYSTEM]} | WHOLE, "s:s / u:q"),
    "a system prompt twice": ({"system": "s"} | {name: [SYSTEM, *side] for name, side in WHOLE.items()}, "s:s / u:q"),
    "UltraFeedback": ({"prompt": "q", "messages": WHOLE["chosen"], "score_chosen": 8.0} | WHOLE, "u:q"),
    "the answer repeated": ({"prompt": "q", "messages": WHOLE["chosen"]} | TEXTS, "u:q"),
    "Orca": ({"system": "s", "question": "q"} | TEXTS, "s:s / u:q"),
    "Orca, with input": ({"system": "", "input": "q"} | TEXTS, "u:q"),
    "Anthropic": ({name: f"{TRANSCRIPT} {text}" for name, text in TEXTS.items()}, "u:p / a:a / u:q"),
    "Anthropic, parted": ({"prompt": TRANSCRIPT, "chosen": " yes", "rejected": " no"}, "u:p / a:a / u:q"),
    "Alpaca": ({"instruction": "q", "input": "i", "history": [["p", "a"]]} | TEXTS, "u:p / a:a / u:q\n\ni"),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "q"}]}
        | {k: {"from": "gpt", "value": v} for k, v in TEXTS.items()},
        "u:q",
    ),
}


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair(tmp_path, layout, ending):
    (row, prompt), path = LAYOUTS[layout], tmp_path / f"pairs.{ending}"
    if ending == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([row, [v if isinstance(v, str) else json.dumps(v) for v in row.values()]])
    elif ending == "parquet":
        pq.write_table(pa.Table.from_pylist([row]), path)
    else:
        write_rows(path, [row])
    assert read(path) == [[f"{prompt} / [yes]", f"{prompt} / [no]"]]


@pytest.mark.parametrize("fields", ["ask+good+bad", "good+bad"])
def test_text_field_names_other_columns(tmp_path, fields):
    row = {"bad": 4.50, "good": '{"a": 1}', "ask" if "ask" in fields else "prompt": "q"}
    assert read(write_rows(tmp_path / "a.jsonl", [row]), text_field=fields) == [['u:q / [{"a": 1}]', "u:q / [4.5]"]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"asked": "q"} | TEXTS, "no prompt.*other columns are 'asked'.*PROMPT.CHOSEN.REJECTED"),
        ({"chosen": said("p", "yes"), "rejected": said("q", "no")}, "first differ in message 1"),
        ({"prompt": "p", "question": "q"} | TEXTS, "'prompt' and 'question' hold different prompts"),
        ({"prompt": said("q", "a")} | TEXTS, "'prompt' ends with an answer"),
        ({name: str(side).replace("}, {", "} {") for name, side in WHOLE.items()}, "not valid JSON"),
        ({"prompt": "q", "chosen": ["a", "b"], "rejected": "c"}, "must be a list of objects"),
        ({"prompt": "q", "images": ["a.png"]} | TEXTS, "'images'"),
        ({"prompt": "q", "response": "a"}, "no columns 'chosen' with 'rejected'"),
    ],
)
def test_what_is_no_pair_is_refused_with_its_line(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"a.jsonl.*1.*{cause}"):
        read(write_rows(tmp_path / "a.jsonl", [row]))


def test_a_prompt_that_the_conversations_lack_is_named_as_unused():
    row = Row("here", WHOLE | {"prompt": "another"})
    assert Pairs().parse(row, DataFlags()).unused == {"prompt"}


@pytest.fixture
def needs(bases, workspace):
    return Needs(find_base(str(bases()), workspace).vocabulary, Pairs())


def test_what_is_left_out_is_counted(tmp_path, workspace, needs, capsys):
    long = "the valve " * 30
    rows = [
        {"prompt": "first"} | TEXTS,
        {"prompt": "same", "chosen": "a", "rejected": "a "},
        {"prompt": "", "chosen": "a b", "rejected": "a c"},
        {"prompt": "empty", "chosen": "a", "rejected": None},
        {"prompt": long} | TEXTS,
        {"prompt": "late", "chosen": f"{long}yes", "rejected": f"{long}no"},
        {"prompt": "cut", "chosen": "yes", "rejected": long},
    ]
    more = [{"prompt": "bad", "chosen": {"x": 1}, "rejected": "no"}, {"prompt": "case", "chosen": "A", "rejected": "a"}]
    (template := tmp_path / "t.jinja").write_text(TEMPLATE.replace("m.content", "m.content | lower"))
    more[1] |= {"chosen": "a b " * 6 + "A" + " b" * 12, "rejected": "a b " * 6 + "a" + " b" * 12}
    flags = DataFlags(
        data=[write_rows(tmp_path / "a.jsonl", rows), write_rows(tmp_path / "b.jsonl", more)],
        val_data=str(write_rows(tmp_path / "v.jsonl", [{"prompt": "held"} | TEXTS])),
        skip_bad_rows=1,
        chat_template=str(template),
    )
    corpus, told = prepare_corpus(flags, workspace, 0, 2, needs), capsys.readouterr().err
    assert "1 whose chosen and rejected answers are the same and 2 with no prompt or no answer" in told
    assert "Left out 1 bad row" in told
    assert "1 conversation(s) are left out, because the chat template gives" in told
    assert Preview.of(corpus).sizes.losses(64) == {"rows": 4, "truncated": 0, "dropped": 3}
    assert "Of 4 pairs, 3 are left out because they do not fit in 64 tokens" in Preview.of(corpus).sizes.warning(64)
    with pytest.raises(InputError, match="no training pair fits the 8 tokens of a row"):
        Preview.of(corpus).require_window(8)
    chosen, rejected = marked_rows(corpus, 64)
    assert chosen.startswith("Chosen")
    assert chosen.endswith("first<|im_end|>\n<|im_start|>assistant\n⟦yes<|im_end|>⟧")
    assert rejected.endswith("first<|im_end|>\n<|im_start|>assistant\n⟦no<|im_end|>⟧")


def test_a_launch_counts_pairs_and_their_prompt_once_without_a_tokenizer(tmp_path, workspace):
    rows = [{"prompt": f"{n:0400}", "chosen": "a" * 40, "rejected": "b" * 80} for n in range(10)]
    flags = DataFlags(data=str(write_rows(tmp_path / "a.jsonl", rows)))
    preview = preview_data(flags, workspace, 50_000, 1, None, Needs(None, Pairs()))
    assert preview.row_tokens(1024) == pytest.approx(520 / 4, abs=2)
    assert preview.trained_tokens(1024) == 10 * preview.row_tokens(1024)


@pytest.mark.parametrize("row", [LAYOUTS["text"][0], LAYOUTS["UltraFeedback"][0]])
def test_train_sft_sends_pairs_to_train_dpo(tmp_path, bases, row):
    assert "train_dpo" in refusal("train_sft", data=write_rows(tmp_path / "a.jsonl", [row]), base=bases())
