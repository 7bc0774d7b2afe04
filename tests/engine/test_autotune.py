"""A run on a card times the paths that compute its step, keeps the fastest, and remembers it."""

import dataclasses
import json
import shutil

import pytest
import torch

from staticfire.engine import autotune, compiling
from staticfire.engine.workload import Layout
from staticfire.models.hybrid.task import HybridTask
from staticfire.runs.folder import RunFolder
from staticfire.train import compilation
from staticfire_kernels.attention import suits_flex_attention
from tests.bases import stage
from tests.running import train

PLAIN, COMPILED, FLEX = "uncompiled, CUDA graphs", "compiled, CUDA graphs", "compiled, FlexAttention, CUDA graphs"
ON_CARD = {"device": "cuda", "steps": 4}


@pytest.fixture
def timed(monkeypatch):
    """Makes every run long enough. Takes the seconds that each path is to seem to take, and lists those timed."""
    if not suits_flex_attention(torch.device("cuda")):
        pytest.skip("this card has no FlexAttention")
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 0)
    monkeypatch.setattr(compiling, "CACHED_COMPILE_SECONDS", 0)
    monkeypatch.setattr(compilation, "LEAST_TIMED_STEPS", 1)
    monkeypatch.setattr(autotune, "_MOST_PASSES", 2)
    rehearse, paths = autotune._rehearse, []

    def seeming(seconds):
        def rehearsed(trainer, layout):
            paths.append(layout.path)
            return rehearse(trainer, layout)._replace(seconds=seconds.get(layout.path, 9.0))

        paths.clear()
        monkeypatch.setattr(autotune, "_rehearse", rehearsed)
        return paths

    return seeming


def path_of(workspace, run):
    return RunFolder(workspace.runs / run).record().layout().path


def test_a_later_path_must_be_clearly_faster_and_a_failed_graph_gives_way_to_its_eager_form():
    plain = Layout(1, graphed=True)
    compiled = dataclasses.replace(plain, compiled=True)
    cases = [
        ({PLAIN: 1.0, COMPILED: 0.99}, PLAIN),
        ({PLAIN: 1.0, COMPILED: 0.9}, COMPILED),
        ({PLAIN: 1.0, COMPILED: None}, PLAIN),
        ({PLAIN: 1.0, COMPILED: None, "compiled": 0.5}, "compiled"),
    ]
    assert [autotune.fastest([plain, compiled], timings).path for timings, _ in cases] == [path for _, path in cases]
    assert autotune.fastest([plain], {PLAIN: None}) is None


@pytest.mark.gpu
def test_the_fastest_path_is_kept_by_a_resume_and_remembered_for_the_next_run(timed, text_file, workspace):
    expected = train(text_file, run="plain", no_compile=True, **ON_CARD).result["metrics"]["ar_val_loss"]
    paths = timed({PLAIN: 3.0, COMPILED: 2.0, FLEX: 1.0})
    ran = train(text_file, run="a", **ON_CARD)
    assert (paths, f"From step 2 on: {FLEX}." in ran.stderr) == ([PLAIN, COMPILED, FLEX], True), ran.stderr
    assert ran.result["metrics"]["ar_val_loss"] == pytest.approx(expected, rel=0.002)

    paths = timed({PLAIN: 1.0})
    assert "An earlier run timed" in train(text_file, run="b", **ON_CARD).stderr
    shutil.rmtree(workspace.cache / "timings")
    assert f", {FLEX}." in train(text_file, run="a", **ON_CARD | {"steps": 6}).stderr
    assert (paths, path_of(workspace, "a"), path_of(workspace, "b")) == ([], FLEX, FLEX)


@pytest.mark.gpu
def test_a_card_on_which_compiling_gains_nothing_stays_uncompiled(timed, text_file, workspace):
    paths = timed({PLAIN: 1.0})
    for steps in (4, 8):
        assert train(text_file, run="r", log_every=1, **ON_CARD | {"steps": steps}).status == 0
    assert (paths, path_of(workspace, "r")) == ([PLAIN, COMPILED, FLEX], PLAIN)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["raises", "is wrong"])
def test_a_path_that_fails_gives_way_and_the_log_says_so(timed, text_file, workspace, monkeypatch, fault):
    loss = HybridTask.loss

    def faulty(task, batch):
        if not (task.model.flex_attention and torch.is_grad_enabled()):
            return loss(task, batch)
        if fault == "raises":
            raise RuntimeError("no kernel image")
        total, totals = loss(task, batch)
        return 2 * total, totals

    monkeypatch.setattr(HybridTask, "loss", faulty)
    timed({COMPILED: 2.0, FLEX: 1.0})
    ran = train(text_file, run="r", **ON_CARD)
    assert (ran.status, f"The path '{FLEX}' failed" in ran.stderr, path_of(workspace, "r")) == (0, True, COMPILED)
    (remembered,) = (workspace.cache / "timings").iterdir()
    assert json.loads(remembered.read_text())["seconds"].keys() == {PLAIN, COMPILED}


@pytest.mark.gpu
def test_examples_do_without_graphs_where_their_padding_costs_more(timed, pairs_file, bases, workspace):
    timed({PLAIN: 2.0, "uncompiled": 1.0})
    for steps in (3, 5):
        stage("train_sft", run="r", data=pairs_file, base=bases(), no_compile=True, **ON_CARD | {"steps": steps})
        assert path_of(workspace, "r") == "uncompiled"


@pytest.mark.gpu
def test_a_short_run_times_nothing_and_still_takes_graphs(text_file, workspace):
    ran = train(text_file, run="r", **ON_CARD)
    assert ("Timed" in ran.stderr, path_of(workspace, "r")) == (False, PLAIN)
    assert "CUDA graphs" not in train(text_file, run="eager", no_cuda_graphs=True, **ON_CARD).stderr


@pytest.mark.gpu
def test_a_deterministic_run_times_nothing_and_stays_so_on_a_resume(timed, text_file, monkeypatch):
    paths, modes, loss = timed({}), set(), HybridTask.loss

    def watched(task, batch):
        modes.add(torch.are_deterministic_algorithms_enabled())
        return loss(task, batch)

    monkeypatch.setattr(HybridTask, "loss", watched)
    assert train(text_file, run="r", deterministic=True, no_compile=True, **ON_CARD).status == 0
    assert train(text_file, run="r", no_compile=True, **ON_CARD | {"steps": 6}).status == 0
    assert (paths, modes, torch.are_deterministic_algorithms_enabled()) == ([], {True}, False)
