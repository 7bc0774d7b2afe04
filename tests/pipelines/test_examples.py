"""The pipelines of examples/, with small models in place of theirs."""

import shutil
import tomllib

import tomli_w

from tests.pipelines.files import by_step, pipeline
from tests.running import QUICK, ROOT, SMALL_MODEL


def small_form(name, folder, **changes):
    file = shutil.copytree(ROOT / "examples" / name, folder / name) / "pipeline.toml"
    values = tomllib.loads(file.read_text())
    values["step"] = [step | changes.get(step["name"], {}) for step in values["step"]]
    file.write_text(tomli_w.dumps(values))
    return pipeline(file)


def test_raw_text_becomes_a_chat_model_and_its_gguf(tmp_path, workspace):
    result = small_form(
        "chat_model", tmp_path, pre=SMALL_MODEL | QUICK | {"seq_len": 128, "steps": 5}, chat={"steps": 3}
    )
    assert (workspace.runs / by_step(result, "run")["chat"] / "export" / "model-Q8_0.gguf").exists()


def test_prompts_become_a_classifier(tmp_path, scheduler_base):
    model = str(scheduler_base)
    student = {"teacher": model, "base": model, "steps": 2, "max_new_tokens": 2}
    result = small_form("classifier", tmp_path, student=student, score={"against": model})
    assert (result["status"], result["steps"][1]["result"]["rows"]) == ("finished", 30)


def test_the_weekly_fine_tune_is_promoted(tmp_path, scheduler_base):
    result = small_form(
        "weekly", tmp_path, tune={"base": str(scheduler_base), "steps": 40, "lr": 0.02, "all_weights": True}
    )
    assert (result["promoted"], result["promotion"]["name"]) == (True, "prod")
