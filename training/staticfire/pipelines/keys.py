"""A step's key is a hash of all that decides its result. The step runs again when its key changes, and only then."""

from pathlib import Path

from staticfire.cloud.uploads import MODEL_FLAGS, is_here, local_input
from staticfire.config.console import hushed
from staticfire.config.hub import hub_call, parse_reference
from staticfire.config.storage import Json, json_sha256
from staticfire.data.flags import BUILTIN_SOURCE
from staticfire.data.prepare import is_path
from staticfire.data.readers.sources import content_sha256
from staticfire.data.user_code import PythonFile
from staticfire.engine.flags import RUN_NAME, RunFlags
from staticfire.grading.flags import FUNCTION_FLAGS
from staticfire.models.of_runs import split_step
from staticfire.pipelines.spec import GATE, PipelineSpec, Reference, StepSpec, inputs_of, map_inputs
from staticfire.runs.files import Files
from staticfire.runs.promotions import promoted_model

_LIMITS = {"gpu", "max_usd", "budget", "prices", "device", "secret", "hub_token", "replace"}
_HOW_IT_TRAINS = RunFlags.model_fields.keys() - {"hours"}
_DATA_SETS = ("data", "val_data", "mix", "prompts", "queries", "documents")


def step_keys(spec: PipelineSpec, runs: Files, elsewhere: str | None = None) -> dict[str, str]:
    """Returns each step's key. Paths that begin with `elsewhere` cannot be read here, and count as they are written."""
    keys: dict[str, str] = {}

    def content(step: StepSpec, flag: str, value: str) -> str:
        if reference := Reference.of(value):
            return json_sha256([keys[reference.step], reference.checkpoint, reference.path])
        if elsewhere and value.startswith(elsewhere):
            return value
        with step.blamed(flag):
            return _content(spec, step, flag, value, runs)

    for step in spec.steps:
        unimportant = _LIMITS | (_HOW_IT_TRAINS if step.stage.trains else set())
        flags = {name: value for name, value in step.flags.items() if name not in unimportant}
        flags = map_inputs(flags, lambda flag, value, step=step: content(step, flag, value))
        if "requirements" in flags:
            with step.blamed("requirements"):
                flags["requirements"] = step.config().requirements_text()
        keys[step.name] = json_sha256([step.stage_name, flags, spec.promote_as if step.name == GATE else None])
    return keys


def _content(spec: PipelineSpec, step: StepSpec, flag: str, value: str, runs: Files) -> str:
    if value.startswith("hf:") and flag in _DATA_SETS:
        from huggingface_hub import HfApi

        repo, revision = parse_reference(value)
        return str(hub_call(f"find the data set {value}", lambda: HfApi().dataset_info(repo, revision=revision)).sha)
    if flag in FUNCTION_FLAGS:
        return json_sha256(PythonFile.find(value).hashes)
    if flag in ("run", *MODEL_FLAGS) and RUN_NAME.fullmatch(split_step(value)[0]):
        return json_sha256([value, _state_of_run(split_step(value)[0], spec, runs)])
    if value == BUILTIN_SOURCE or not (is_path(value) and is_here(flag, value)):
        return value
    with hushed(warnings=True):
        files = local_input(flag, value, step.config()).files
    if flag == "script":
        files = _without_other_inputs(files, step, spec)
    return json_sha256({name: content_sha256(path) for name, path in files.items()})


def _state_of_run(name: str, spec: PipelineSpec, runs: Files) -> Json | None:
    """Returns what changes with a run's model. The name that the pipeline promotes is left out, or it would loop."""
    if name == spec.promote_as:
        return None
    promoted = promoted_model(name, runs)
    run = promoted.run if promoted else name
    manifest = runs.read_bytes(f"{run}/model/manifest.json") or b""
    return {"model": promoted and promoted.model, "files": manifest.decode(), "steps": runs.names(f"{run}/checkpoints")}


def _without_other_inputs(files: dict[str, Path], script: StepSpec, spec: PipelineSpec) -> dict[str, Path]:
    """Leaves out of a script's folder the pipeline's file, and what the other steps read and write."""
    named = [value for step in spec.steps if step is not script for _, value in inputs_of(step.flags)]
    named += [step.flags["out"] for step in spec.steps if "out" in step.flags]
    own = Path(script.flags["script"])
    others = [path for path in (spec.path.absolute(), *map(Path, named)) if not own.is_relative_to(path)]
    return {name: path for name, path in files.items() if not any(map(path.is_relative_to, others))}
