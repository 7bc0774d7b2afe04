"""The `config` command prints the TOML that repeats a run."""

from pathlib import Path

import tomli_w

from staticfire.cli.listing import History
from staticfire.config.console import warn
from staticfire.config.errors import InputError
from staticfire.config.secrets import masked_arguments
from staticfire.config.storage import Json
from staticfire.engine.flags import TARGETS
from staticfire.models.of_runs import checkpoint_step
from staticfire.pipelines.spec import PipelineSpec, StepSpec
from staticfire.runs.folder import RunRecord
from staticfire.train.job import TrainingJob


def recipe_file(run: History) -> tuple[Json, str]:
    record = run.record
    command = f"staticfire {record.stage} --config FILE"
    if pipeline := run.pipeline:
        steps = [StepSpec(step.name, step.stage, step.flags) for step in pipeline.steps]
        values = PipelineSpec(Path(), pipeline.name, steps, pipeline.promote_as, pipeline.budget).as_file()
        command = "staticfire pipeline --file FILE"
    elif record.stage == "run_script":
        values = _script_flags(record)
    elif record.stage == "sweep":
        raise InputError(f"{run.name} is a sweep. Name one of its trials, such as {record.members[0]}.")
    else:
        values = _training_flags(run)
    values = {name: value for name, value in values.items() if value is not None}
    text = f"# This repeats {run.name}: {command}\n{tomli_w.dumps(values)}"
    return {"status": "finished", "run": run.name, "stage": record.stage, "config": values, "toml": text}, text.rstrip()


def _training_flags(run: History) -> Json:
    """Returns the data, the models and the recipe. A flag is left out only if a new run would give it that value."""
    record = run.record
    if not run.stage:
        raise InputError(f"The stage of {run.name}, {record.stage}, is not installed here.")
    kind = run.stage.config
    job = TrainingJob.resuming(kind.model_construct(), record)
    decided = job.task.defaults()
    fields = kind.model_fields
    recipe = {
        name: value
        for name, value in record.config.items()
        if name in decided or name not in fields or value != fields[name].default
    }
    if recipe.get("size") == "auto":  # the dimensions that it chose follow
        del recipe["size"]
    if record.schedule and (record.budget or record.timing or record.finishing or not any(map(recipe.get, TARGETS))):
        recipe = {name: value for name, value in recipe.items() if name not in TARGETS} | {
            "steps": record.schedule.steps
        }
    if (record.base and record.base["own_tokenizer"]) or job.but(
        config=kind.model_construct(**record.source)
    ).task.brings_tokenizer():
        recipe.pop("vocab_size", None)
    models = {
        "architecture" if not model["pretrained"] else role: _name_of(model) for role, model in record.models.items()
    }
    return record.source | models | recipe


def _name_of(model: Json) -> str:
    """Returns a run's model by the run's name, which holds on Modal as well as here."""
    source = Path(model["source"])
    if step := checkpoint_step(source):
        return f"{source.parts[-3]}@{step}"
    return source.parent.name if source.name == "model" and source.parts[-3:-2] == ("runs",) else model["source"]


def _script_flags(record: RunRecord) -> Json:
    if record.config["requirements"]:
        warn("The run has requirements. Add the file that lists them, as `requirements`.")
    script = record.source.get("script", record.config["script"])
    return {"script": script, "args": masked_arguments(record.config["args"]) or None, "data": record.source["data"]}
