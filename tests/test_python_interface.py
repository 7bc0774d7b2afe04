"""`import staticfire`, and a stage that another package adds."""

import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import staticfire
from staticfire.cloud.stage import all_stages, find_stage
from staticfire.train.loop import Loop
from tests.bases import pairs
from tests.running import QUICK, ROOT, SMALL_MODEL, arguments, finish, start

SMALL = SMALL_MODEL | QUICK


def test_importing_loads_nothing_and_naming_a_stage_loads_no_torch():
    program = "import sys, staticfire; assert 'pydantic' not in sys.modules; staticfire.train_sft; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not set(modules.stdout.split()) & {"torch", "modal", "transformers"}


def test_every_stage_is_a_function_with_typed_keywords():
    for name, stage in all_stages().items():
        assert name in dir(staticfire)
        assert inspect.signature(getattr(staticfire, name)).parameters.keys() >= stage.config.model_fields.keys()
    parameters = inspect.signature(staticfire.train_sft).parameters
    assert (parameters["seed"].annotation, Path in parameters["data"].annotation.__args__) == (int, True)


def test_rows_paths_and_lists_in_and_typed_results_out(bases):
    flags = {"data": pairs(), "base": bases(), "steps": 2, "lora_targets": ["q_proj", "v_proj"], "eval_tokens": 64}
    result = staticfire.train_sft(**flags)
    assert (result.status, result.step, result.metrics["ar_val_loss"] > 0) == ("finished", 2, True)
    assert staticfire.train_sft(**flags).run == result.run
    written = staticfire.generate(run=result.run, prompts=["one\ntwo", "three"], temperature=0, max_new_tokens=4)
    assert [each.prompt for each in written.generations] == ["one\ntwo", "three"]
    for name in (result.run, Path(result.model)):
        assert (
            staticfire.load(name).generate("three", temperature=0, max_new_tokens=4).text == written.generations[1].text
        )


def test_load_gives_each_kind_of_model():
    router = staticfire.load(ROOT / "tests" / "stored_models" / "v2" / "router")
    assert router.route(["the engine under"])[0].slug == "valve"


def test_errors_are_typed_and_a_pause_is_a_result(text_file):
    with pytest.raises(staticfire.InputError, match="Did you mean steps"):
        staticfire.train_diffusion(stpes=3)
    with pytest.raises(staticfire.InputError, match="no folder and no run"):
        staticfire.load("nothing")
    with pytest.raises(staticfire.DivergedError):
        staticfire.train_diffusion(data=text_file, steps=20, lr=1e30, **SMALL)
    assert staticfire.train_diffusion(data=text_file, steps="1B", hours=1e-5, **SMALL).status == "paused"


@pytest.mark.parametrize("last_step", [False, True])
def test_an_interrupt_saves_then_raises_and_the_handlers_are_put_back(text_file, workspace, monkeypatch, last_step):
    log, numbers = Loop._log, (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

    def interrupted(loop, lr):
        signal.raise_signal(signal.SIGINT)
        return log(loop, lr)

    if last_step:  # after the loop's last look at its signals
        monkeypatch.setattr("staticfire.train.recorder.Recorder.model", lambda *_: signal.raise_signal(signal.SIGINT))
    else:
        monkeypatch.setattr(Loop, "_log", interrupted)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    handlers = list(map(signal.getsignal, numbers))
    with pytest.raises(KeyboardInterrupt):
        staticfire.train_diffusion(data=text_file, steps=20, run="r", **SMALL)
    assert list(map(signal.getsignal, numbers)) == handlers
    signal.signal(signal.SIGINT, earlier)
    assert (workspace.runs / "r" / "checkpoints" / f"step_{20 if last_step else 10:012}" / "manifest.json").exists()


PLUGIN = """
from typing import ClassVar

import staticfire
from staticfire.stages import train_diffusion


class Config(train_diffusion.Config):
    stage: ClassVar[str] = "train_poet"
    rhyme: float = 0.25


class Poet(train_diffusion.HybridBuilder):
    def build(self, corpus):
        task = super().build(corpus)
        evaluate = task.evaluate
        task.evaluate = lambda *arguments: evaluate(*arguments) | {"rhyme_rate": self.config.rhyme}
        return task


STAGE = staticfire.training_stage(Config, "Train a poet.", [staticfire.Metric("rhyme_rate", "share", True)], task=Poet)
"""


def test_a_stage_is_refused_without_builders_and_with_methods_that_nothing_would_call():
    class Bare(staticfire.TrainingConfig):
        stage = "train_bare"

    class Overriding(find_stage("train_lm").config):
        stage = "train_overriding"

        def build_task(self, corpus): ...

    with pytest.raises(staticfire.InputError, match="needs its builders"):
        staticfire.training_stage(Bare, "", [])
    with pytest.raises(staticfire.InputError, match="belong in its builders"):
        staticfire.training_stage(Overriding, "", [])


@pytest.mark.slow
def test_another_package_adds_a_stage_with_its_own_metric(text_file, tmp_path, monkeypatch):
    (info := tmp_path / "site" / "poet-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: poet\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[staticfire.stages]\ntrain_poet = poet:STAGE\n")
    (info.parent / "poet.py").write_text(PLUGIN)
    words = ["train_poet", *arguments(data=text_file, steps=4, rhyme=0.5, run="r", **SMALL)]
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
        assert finish(start(*words, "--dry-run")).result["plans"][0]["fits"]
        shown = subprocess.run([sys.executable, ROOT / "local_runner.py", *words], capture_output=True, text=True)
        assert "Held-out rhyme_rate: 0.5 (share)" in shown.stdout, shown.stderr
    # The run carries its metrics, so these two do not even need the package.
    assert finish(start("runs", "--local")).result["runs"][0]["metrics"] == {"rhyme_rate": 0.5}
    assert finish(start("report", "--out", tmp_path / "r.html")).status == 0
    assert "Held-out rhyme_rate (share)" in (tmp_path / "r.html").read_text()
