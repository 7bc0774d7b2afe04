"""An export with its model card: built and checked on local disk, and only then put in its place and published."""

import gc
import json
import re
import shutil
from pathlib import Path, PurePath

from staticfire import __version__
from staticfire.config.console import duration, say, warn
from staticfire.config.errors import InputError, StaticfireError
from staticfire.config.hub import hub_call
from staticfire.config.storage import (
    MANIFEST,
    DamagedError,
    Json,
    copy_folder,
    full_disk_errors,
    is_sealed,
    json_sha256,
    seal,
    verify,
)
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.data.flags import parse_mix, write_mix
from staticfire.exporting.gguf_file import require_convertible, write_gguf
from staticfire.features.routing.folder import ROUTER_FILES, copy_router_files, is_encoder_alone
from staticfire.features.routing.router import Router
from staticfire.grading.flags import with_files
from staticfire.models.base import find_base, read_about
from staticfire.models.of_runs import checkpoint_step
from staticfire.models.saved import SavedModel
from staticfire.runs.folder import RunFolder
from staticfire.runs.hub_files import ENTRY_POINTS, MOST_FILES_PER_COMMIT, commit_files
from staticfire.runs.hub_store import require_publishable
from staticfire.runs.results import NOT_METRICS, model_step, read_evaluations


def model_card(name: str, run: RunFolder | None, folder: Path, checkpoint: int | None = None) -> str:
    """Returns the model card for the files in `folder`, which may be from a `checkpoint`. It names no local path."""
    record = run and run.record()
    standard = (folder / "config.json").exists() and not is_encoder_alone(folder)
    task = "text-classification" if is_encoder_alone(folder) else "text-generation"
    header: Json = {"pipeline_tag": task, "tags": ["staticfire"]}
    header |= {"library_name": "transformers"} if standard else {}
    if record and record.base and record.base["pretrained"] and record.base["source"].startswith("hf:"):
        header["base_model"] = record.base["source"].removeprefix("hf:").partition("@")[0]
    contents = ["A standard model, which `AutoModelForCausalLM.from_pretrained` loads."] if standard else []
    if (folder / "hybrid").exists():
        contents.append("`hybrid/`: the whole model with its diffusion mode, which Staticfire's `generate` loads.")
    if (folder / "custom_generate").exists():
        contents.append(
            "`drafter.safetensors` and `custom_generate/`: speculative decoding, which gives the same text sooner. "
            "Call `model.generate(**inputs, custom_generate=THIS_REPO, trust_remote_code=True)`."
        )
    if (folder / "encoder").exists():
        contents.append("`encoder/` and `onnx/`: the fine-tuned sentence encoder, for `SentenceTransformer` and ONNX.")
    if (folder / "router.json").exists():
        contents.append("`router.json`, with the classifiers' files: what Staticfire's `route` needs besides.")
    contents += [f"`{path.name}`: for llama.cpp." for path in sorted(folder.glob("*.gguf"))]
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {name}",
        f"{f'Trained by {record.stage} and e' if record else 'E'}xported with Staticfire {__version__}.",
        "\n".join(f"- {line}" for line in contents),
    ]
    if run and record:
        result = run.result() or {}
        ledger = Ledger.read(run.path)
        if checkpoint:
            row = next((row for row in run.metrics() if row["step"] == checkpoint), {})
            metrics = {name: value for name, value in row.items() if name not in NOT_METRICS}
            result = {"step": checkpoint, "metrics": metrics}
        step = model_step(result)
        size = {"parameters": record.parameters, "steps": step, "tokens": step * record.tokens_per_step}
        base = {"base": _public(record.base["source"])} if record.base else {}
        data = {key: _public(value) for key, value in record.source.items()}
        if reward := record.source.get("reward"):
            data["reward"] = with_files(reward, lambda file: str(_public(file)))
        if mix := record.source.get("mix"):
            data["mix"] = write_mix(each._replace(data=str(_public(each.data))) for each in parse_mix(mix))
        data |= {"training_tokens": record.train_tokens, "fingerprint": record.data_fingerprint, "rows": record.rows}
        figures = {
            f"at the checkpoint of step {step}"
            if checkpoint or result.get("best_step") == step
            else "at the end of training": result.get("metrics")
        } | {
            f"evaluated on {label}": each["metrics"]
            for label, each in read_evaluations(run.path).items()
            if each["step"] == step
        }
        hardware = ", ".join(sorted({a.gpu for a in ledger.attempts if a.gpu and not a.rehearsed}))
        parts += ["## Recipe", _block(base | record.config | size), "## Data", _block(data), "## Figures"]
        parts += ["Losses named `val_loss` and the other figures are held out. Diffusion figures are upper bounds."]
        parts += [_block(figures), "## Cost"]
        where = hardware or "a local machine"
        parts += [f"{duration(ledger.seconds())} on {where}, and {ledger.usd():.2f} USD at Modal's prices."]
    return "\n\n".join(parts) + "\n"


def _public(value: object) -> object:
    return (
        PurePath(value.removesuffix("/model")).name
        if isinstance(value, str) and PurePath(value).is_absolute()
        else value
    )


def _block(values: Json) -> str:
    """Returns the values as a fenced JSON block, so that users' text is not read as Markdown."""
    text = json.dumps({key: value for key, value in values.items() if value is not None}, indent=2)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}json\n{text}\n{fence}"


EXPORT_FOLDER = "export"
CARD = "README.md"
_WEIGHTS = r"(model[^/]*|drafter)\.(safetensors|gguf|json)|custom_generate/.*"


def require_exportable(found: SavedModel, types: list[str], out: Path) -> None:
    if types and is_encoder_alone(found.base.folder):
        raise InputError("This router has no language model for GGUF, and its export has ONNX. Drop --gguf.")
    if types and not has_causal_mode(found):
        raise InputError("The model was trained with --ar-fraction 0, so it has no causal mode for GGUF. Drop --gguf.")
    if types:
        require_convertible(found.base, types)
    if found.base.folder.resolve().is_relative_to(out.resolve()) or out.resolve().is_relative_to(
        found.base.folder.resolve()
    ):
        raise InputError(f"--out {out} overlaps the model itself. Choose another folder.")
    require_replaceable(out)


def require_replaceable(out: Path) -> None:
    if out.exists() and not (out.is_dir() and (not any(out.iterdir()) or _is_earlier_export(out))):
        raise InputError(f"{out} exists, and holds more than an earlier export. Remove it, or choose another --out.")


def has_causal_mode(found: SavedModel) -> bool:
    return found.base.config.get("ar_fraction") != 0 and not is_encoder_alone(found.base.folder)


def export_model(found: SavedModel, run: RunFolder | None, types: list[str], out: Path, workspace: Workspace) -> Json:
    key = f"cache/export-{json_sha256(str(out.absolute()))[:12]}"
    advice = "The model and any earlier export are intact. Free some disk space, and repeat the command."
    with full_disk_errors(advice), workspace.claim(key), workspace.scratch(key) as built:
        difference = _build(found, run, types, built, workspace)
        put_in_place(built, out)
        gc.collect()  # a model that is still alive keeps its files open
        workspace.commit()
    return {"folder": str(out), "files": file_sizes(out), "log_probability_difference": difference}


def put_in_place(built: Path, out: Path) -> None:
    partial = out.absolute().with_name(f".{out.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        copy_folder(built, partial)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if out.exists():
        shutil.rmtree(out)
    partial.rename(out)


def is_current(out: Path, found: SavedModel, types: list[str]) -> bool:
    """Returns whether an export is of this very model and has these types. `require_exportable` has verified it."""
    complete = is_sealed(out) and all((out / f"model-{kind}.gguf").exists() for kind in types)
    return complete and read_about(out).get("exported_from") == found.base.identity


def file_sizes(out: Path) -> dict[str, int]:
    return {path.relative_to(out).as_posix(): path.stat().st_size for path in sorted(out.rglob("*")) if path.is_file()}


def publish(folder: Path, repo: str, name: str, replace: bool = False, public: bool = False) -> str:
    """Uploads an export. It also removes weights of an earlier export that this one lacks, which would be stale."""
    from huggingface_hub import HfApi

    require_publishable(repo, name, replace, public=public)
    files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    say(f"Uploading {sum(path.stat().st_size for path in files.values()) / 1e6:,.0f} MB to {repo}.")
    there = set(hub_call(purpose := f"publish to {repo}", lambda: HfApi().list_repo_files(repo)))
    stale = [
        name
        for name in sorted(there - files.keys())
        if MANIFEST in there and (re.fullmatch(_WEIGHTS, name) or name.partition("/")[0] in ROUTER_FILES)
    ]
    if len(files) + len(stale) > MOST_FILES_PER_COMMIT:  # between its commits, nobody may load a mix of two models
        stale = [*(name for name in ENTRY_POINTS if name in files), *stale]
    commit_files(repo, purpose, "Export from Staticfire", files, stale)
    return repo


def publish_run(name: str, repo: str, replace: bool, workspace: Workspace) -> Json:
    """Publishes a finished run, and returns what to add to its result. A failure leaves the run finished."""
    run = RunFolder(workspace.runs / name)
    try:
        with full_disk_errors("Free some disk space."), workspace.scratch(f"cache/publish-{name}") as built:
            _build(SavedModel.find(str(run.model), workspace), run, [], built, workspace)
            return {"published": publish(built, repo, name, replace)}
    except StaticfireError as error:
        warn(message := f"{error} The model is safe in {run.model}; repeat the command to publish it.")
        return {"upload_error": message}


def export_name(found: SavedModel, run: RunFolder | None) -> str:
    return run.name if run else re.sub(r"[^\w.-]+", "-", found.base.label)


def _build(
    found: SavedModel, run: RunFolder | None, types: list[str], built: Path, workspace: Workspace
) -> float | None:
    from staticfire.exporting.standard import verify_standard, write_standard

    name = export_name(found, run)
    difference = None
    if has_causal_mode(found):
        say("Writing the standard model, and loading it again.")
        write_standard(found, built, workspace)
        difference = verify_standard(found, built, workspace)
    elif not found.routes:
        say("The model has no causal mode, so only the hybrid model is written.")
    if types:
        standard = find_base(str(built), workspace)
        for kind in types:
            say(f"Writing {kind}, and reading it again.")
            write_gguf(standard, kind, built / f"model-{kind}.gguf", name)
    found.family.write_native(found, built)
    if found.routes:
        copy_router_files(found.base.folder, built)
        say("Loading the router again.")
        Router.load(built, "cpu", workspace).route("Static fire")
    (built / CARD).write_text(model_card(name, run, built, checkpoint_step(found.base.folder)), encoding="utf-8")
    seal(built)
    return difference


def _is_earlier_export(folder: Path) -> bool:
    """Returns whether the folder is an export with nothing added or changed, so that replacing it loses nothing."""
    if not (is_sealed(folder) and (folder / CARD).exists()):
        return False
    try:
        names = verify(folder)
    except DamagedError:
        return False
    return {path for path in folder.rglob("*") if path.is_file()} == {folder / name for name in [*names, MANIFEST]}
