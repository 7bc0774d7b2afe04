"""A router from a folder of notes, and keeping it up to date."""

import shutil
from pathlib import Path

import pytest

from staticfire.campaign.recurring import run_here, tick_recurring
from staticfire.campaign.spec import Spec
from staticfire.config.errors import InputError
from staticfire.config.storage import verify
from staticfire.features.routing import note_index
from staticfire.features.routing.folder import classifiers_of
from staticfire.features.routing.note_index import stored_notes
from staticfire.features.routing.notes import read_notes, with_written_queries
from staticfire.features.routing.router import Router
from tests.bases import refusal, stage
from tests.features.routing.encoders import WORDS, routes, write_sheet

NEW_NOTE = "# Turbines\n\nThe turbine spins. A rocket turbine spins over.\n"


def write_notes(folder):
    folder.mkdir()
    for slug in list(WORDS)[:4]:
        lines = [f"- {query}\n" for query, own in routes(12) if own == slug]
        (folder / f"{slug}.md").write_text("".join(lines), encoding="utf-8")
    return folder


def test_repeating_the_command_takes_in_added_changed_and_removed_notes(encoder, tmp_path, monkeypatch):
    notes = write_notes(tmp_path / "notes")
    first = stage("train_router", documents=notes, encoder=encoder).result
    model, weights = Path(first["model"]), verify(Path(first["model"]))["model.safetensors"]
    assert stored_notes(model) == read_notes(str(notes))  # with the passages that were held out

    (notes / "more").mkdir()
    (notes / "more" / "turbines.md").write_text(NEW_NOTE)
    (notes / "pump.md").write_text("The engine burns brightly.")
    (notes / "pump_stops_then.md").unlink()
    with monkeypatch.context() as patch:  # an update that is cut short leaves the router as it was
        patch.setattr(note_index, "reseal", lambda *_, **__: (_ for _ in ()).throw(InputError("cut short")))
        refusal("train_router", documents=notes, encoder=encoder)
    assert Router.load(model).slugs == list(WORDS)[:4]

    second = stage("train_router", documents=notes, encoder=encoder).result
    assert second["notes"] == {"added": ["more/turbines"], "changed": ["pump"], "removed": ["pump_stops_then"]}
    assert (second["run"], verify(model)["model.safetensors"]) == (first["run"], weights)
    found = Router.load(model).route(["the turbine spins", "the engine brightly", "the rocket under"])
    assert [each.slug for each in found] == ["more/turbines", "pump", "valve"]

    stage("export", run=first["run"], out=tmp_path / "out")
    shutil.rmtree(notes / "more")
    stage("train_router", documents=notes, run=first["run"])
    assert [path.name for path in model.glob("update-*")] == [classifiers_of(model).name]
    stage("export", run=first["run"], out=tmp_path / "out", keep_current=True)
    assert Router.load(tmp_path / "out").slugs == ["pump", "pump_stops", "valve"]

    assert "Give real queries" in refusal("evaluate", run=first["run"])
    data = write_sheet(tmp_path / "test.csv", [row for row in routes(5, seed=1) if row[1] == "valve"])
    metrics = stage("evaluate", run=first["run"], data=data).result["metrics"]
    assert (metrics["hit_at_1"], metrics["frozen_hit_at_5"]) == (1, 1)


def test_a_recurring_job_updates_a_router_with_model_written_queries(encoder, bases, tmp_path, workspace):
    notes = write_notes(tmp_path / "notes")
    flags = {"documents": str(notes), "encoder": str(encoder), "query_writer": str(bases()), "written_queries": 1}
    job = {"name": "notes", "stage": "train_router", "flags": flags | {"run": "r", "steps": 1}, "on": "local"}
    spec = Spec.model_validate({"name": "daily", "recurring": [job]})

    def tick():
        return tick_recurring(spec, "local", workspace, run_here(workspace))["notes"]

    assert (tick(), tick()) == ("finished", "its data is unchanged since it finished")
    (notes / "turbines.txt").write_text(NEW_NOTE)
    assert "Without training, it has added 1 note" in tick()
    stored = stored_notes(classifiers_of(workspace.runs / "r" / "model"))
    assert stored["turbines"] == with_written_queries(read_notes(str(notes)), str(bases()), 1, workspace)["turbines"]
    assert any(note.model_written for note in stored.values())
    assert [path.name for path in workspace.runs.iterdir() if path.is_dir()] == ["r"]


def passages(tmp_path, text, name="a.md", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    (tmp_path / "other.txt").write_text("Other.")
    return read_notes(str(tmp_path))[Path(name).stem].passages


MARKDOWN = """---
title: "Late fees"
tags: [a, b]
---
# Paying *late*

You pay [a fee](https://example.com) after thirty
days. It is ten euros! Sorry.

- Can it be waived
- Ask the <b>café</b> first

| Days | Fee |
|---|---|

<!-- hidden -->
"""


@pytest.mark.parametrize(("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), (" \r\n", "utf-16")])
def test_a_note_gives_its_title_headings_and_sentences_without_markup(tmp_path, line_end, encoding):
    assert passages(tmp_path, MARKDOWN.replace("\n", line_end), "lateFees_2.md", encoding) == [
        *("Late fees", "Paying late", "You pay a fee after thirty days.", "It is ten euros! Sorry."),
        *("Can it be waived", "Ask the café first", "Days", "Fee", "late Fees 2"),
    ]


def test_text_keeps_its_signs_and_no_word_of_a_long_sentence_is_lost(tmp_path):
    found = passages(tmp_path, "# not a <heading>\nWhere is my card\n\n" + " ".join(map(str, range(130))), "a.txt")
    assert found[:2] == ["# not a <heading>", "Where is my card"]
    assert " ".join(found[2:-1]).split() == list(map(str, range(130)))


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({"a.md": b"x", "b.pdf": b"y"}, {}, "nothing to route"),
        ({"a.md": b"x", "a.txt": b"y"}, {}, "would both be the slug 'a'"),
        ({"a.md": b"x", "b.md": b"caf\xe9 au lait"}, {}, "b.md, line 1: byte 0xe9"),
        ({"a.md": b"x", "b.md": b"y " * 100_001}, {}, "200,000 characters at most"),
        ({}, {"data": "rows.csv"}, "takes the place of rows"),
        ({}, {"base": "some/model"}, "Drop --base"),
        ({}, {"written_queries": 2}, "for --query-writer"),
        ({}, {"all_weights": True}, "--all-weights is for a language model"),
    ],
)
def test_notes_that_cannot_make_a_router_are_refused(encoder, tmp_path, files, flags, cause):
    (folder := tmp_path / "notes").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert cause in refusal("train_router", documents=folder, encoder=encoder, **flags)
