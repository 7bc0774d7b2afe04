"""The laptop's part of a Modal launch is the cheap checks, the estimate and the uploads. It imports no torch."""

import os
import posixpath
import tempfile
from pathlib import Path, PurePosixPath
from typing import cast

from staticfire.cloud.uploads import MODEL_FLAGS, PATH_FLAGS, default_data, upload_inputs
from staticfire.config.console import counted, say, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import did_you_mean
from staticfire.config.hub import hub_environment
from staticfire.config.secrets import key_variables
from staticfire.config.storage import MANIFEST, Json
from staticfire.config.workspace import Workspace
from staticfire.costs.host import HOST_GIB_VARIABLE, gpu_host, host_environment
from staticfire.costs.ledger import LEDGER_FILE, Ledger
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import LEG_SECONDS, Host, Prices, parse_gpus
from staticfire.data.corpus.folder import CORPUS_FILE, Corpus
from staticfire.data.flags import DEFAULT_VOCAB_SIZE, DataFlags
from staticfire.data.prepare import ANY_TEXT, Needs, is_prepared_name, refuse_text_flags
from staticfire.data.preview import Preview, preview_data
from staticfire.engine.flags import RUN_NAME
from staticfire.models.base import (
    ABOUT_FILE,
    ADAPTER_CONFIG,
    Base,
    find_base,
    hub_reference,
    model_config,
    require_weights,
)
from staticfire.models.of_runs import Checkpoint, split_step, writer_of
from staticfire.runs.files import Files
from staticfire.runs.folder import STEP_FOLDER, RunFolder, RunRecord, limits_in_force, no_checkpoint
from staticfire.runs.hub_store import require_publishable
from staticfire.runs.promotions import promoted_model
from staticfire.train.builders import TextData
from staticfire.train.config import RunConfig
from staticfire.train.dry_run import require_repos
from staticfire.train.identity import base_wanted, with_base
from staticfire.train.inference import InferenceFlags, ModelFlags
from staticfire.train.job import TrainingJob, WantedBase
from staticfire.train.limits import DEFAULT_MAX_USD, LEAST_CPU_USD
from staticfire.train.quote import Progress, quote_job, resolve
from staticfire.train.trackers import require_trackers, wandb_environment


def require_model(name: str, runs: Files, step: Checkpoint | None = None) -> None:
    """Raises unless the run is on Modal, with a finished model or a checkpoint."""
    if name not in (known := runs.names("")) and (promoted := promoted_model(name, runs)):
        name = promoted.run
    if name not in known:
        local = f" For the one on this machine, give the folder {Workspace().runs / name}."
        hint = local if (Workspace().runs / name).exists() else did_you_mean(name, known) or " `runs` lists them."
        raise InputError(f"There is no run {name!r} on Modal.{hint}")
    steps = checkpoint_steps(name, runs)
    if isinstance(step, int) and step not in steps:
        raise no_checkpoint(name, step, steps)
    if not steps and MANIFEST not in runs.names(f"{name}/model"):
        raise InputError(
            f"Run {name} has no finished model and no checkpoint on Modal yet. `runs` shows how far it is."
        )


def checkpoint_steps(name: str, runs: Files) -> list[int]:
    folders = (path.removesuffix(f"/{MANIFEST}") for path in runs.walk(f"{name}/checkpoints"))
    return [int(match[1]) for folder in folders if (match := STEP_FOLDER.fullmatch(folder))]


def is_remote_run(value: str, runs: Files) -> bool:
    """Returns whether the value names a run on Modal. Raises if it must be one, and Modal has no model for it."""
    name, step = split_step(value)
    if is_run := bool(RUN_NAME.fullmatch(name)) and not (Path(value).exists() or Path(name).exists()):
        require_model(name, runs, step)
    return is_run


def require_modal_device(device: str) -> None:
    if device in ("mps", "xla") or device.removesuffix(":0").startswith("cuda:"):
        raise InputError(f"A Modal container has no --device {device}. Drop it, and choose with --gpu.")


_READ_SECONDS = 5.0


def launch_flags(
    config: DataFlags | RunConfig, default_gpu: str | None, data: Files, runs: Files, home: PurePosixPath
) -> Json:
    """Checks what the laptop can, uploads the inputs, and returns the flags for the container."""
    flags = default_data(config) | config.given()
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(config, RunConfig) and default_gpu:
            flags = _training_flags(
                TrainingJob.of(config).task.checked(), flags, default_gpu, data, runs, Path(scratch)
            )
        elif isinstance(config, DataFlags) and not prepared_on_modal(config, data, Path(scratch)):
            preview_data(config.only_data(), Workspace(), DEFAULT_VOCAB_SIZE, _READ_SECONDS, None)
    return upload_inputs(flags, data, home / "data", config)


def capped(max_usd: float | None, what: str = "this run") -> float:
    if not max_usd:
        say(f"No --max-usd was given, so {what} is capped at {DEFAULT_MAX_USD:g} USD.")
    return max_usd or DEFAULT_MAX_USD


def _training_flags(asked: TrainingJob, flags: Json, default_gpu: str, data: Files, runs: Files, scratch: Path) -> Json:
    config = asked.config
    progress = _progress(config, runs, scratch)
    if progress:
        config = config.model_copy(update=(limits := limits_in_force(config.given(), progress.record.limits)))
        asked = asked.but(config=config)
        flags = flags | limits
    if "data" not in config.given() and (progress or (config.run and config.hf_repo and not config.fresh)):
        flags.pop("data", None)  # it is the run's own
    asked = asked.with_flags(gpu=config.gpu or default_gpu, max_usd=capped(config.max_usd))
    if not (progress or asked.task.base_asked_for()) and (named := asked.data.base_named()):
        flags["base"] = named  # it may need an upload, or the Hub's token
    for name in flags.keys() & {"world_model", "query_writer"}:
        is_remote_run(flags[name], runs)
    if asked.task.base_asked_for() or not progress:
        asked = _with_base(asked, runs, scratch)
    # The paths in a run's record are those of a container, so only the command's files are read here.
    builder = (TrainingJob.resuming(asked.config, progress.record).but(record=None) if progress else asked).data
    preview = None
    if progress and not flags.keys() & {"data", "mix"}:
        preview = Preview(0, progress.record.train_tokens, True, "", unit=progress.record.unit)
    elif isinstance(builder, TextData):
        preview = prepared_on_modal(builder.asked, data, scratch, builder.needs(tokenizing=False))
    gpu = _check_training(asked, preview or builder.preview(Workspace(), _READ_SECONDS), progress)
    return {"processes": parse_gpus(gpu)[1]} | flags | {"gpu": gpu}


def _with_base(asked: TrainingJob, runs: Files, scratch: Path) -> TrainingJob:
    wanted = {"base": base_wanted(asked), "teacher": asked.task.teacher_asked_for()}
    remote = {
        role: remote_model(each, runs, scratch / role)
        for role, each in wanted.items()
        if each and is_remote_run(each.name, runs)
    }
    job = with_base(asked.but(**remote), Workspace(), only_to_price=True)
    for model in job.models.values():
        require_weights(model)
    return job


def remote_model(wanted: WantedBase, runs: Files, scratch: Path) -> Base:
    """Returns as much of a run on Modal as tells the size of its model."""
    name = split_step(wanted.name)[0]
    name = promoted.run if (promoted := promoted_model(name, runs)) else name
    folder = runs.download(f"{name}/model", ["config.json", ADAPTER_CONFIG, ABOUT_FILE], scratch / "model")
    if any(folder.iterdir()):
        shape = model_config(folder, Workspace(), name)
    else:
        record = RunFolder(runs.download(name, ["config.json"], scratch / "run")).record()
        shape = writer_of(name, record).config_of(cast(RunRecord, record))
    return Base(wanted.name, wanted.name, shape, folder, wanted.pretrained)


def _check_training(asked: TrainingJob, data: Preview, progress: Progress | None) -> str:
    config = asked.config
    require_modal_device(config.device)
    if "processes" in config.given() and config.processes != (count := parse_gpus(str(config.gpu))[1]):
        if config.processes > count:
            raise InputError(f"--processes {config.processes} needs as many GPUs. Ask for them, as in --gpu L4:2.")
        warn(f"--processes {config.processes} leaves some of the {count} GPUs idle, and they are billed.")
    require_trackers(config, installed=False)
    quote = quote_job(asked, resolve(asked, data, progress), data, progress, Workspace())
    plan = quote.chosen()
    assert plan.hours and plan.usd and plan.host
    if config.nodes > 1 and plan.host.gib > (declared := gpu_host(parse_gpus(plan.gpu)[1])).gib:
        raise InputError(
            f"Each node needs {plan.host.gib:g} GiB of memory, and the cluster was declared with {declared.gib:g}, "
            f"before the job was sized. Repeat the command with {HOST_GIB_VARIABLE}={plan.host.gib:g} in front."
        )
    say(
        f"Estimate on {plan.gpu}, with {plan.host}: {plan.hours[0]:.2f} to {plan.hours[1]:.2f} hours and "
        f"{plan.usd[0]:.2f} to {plan.usd[1]:.2f} USD, at the {plan.basis} speed and the prices of "
        f"{quote.prices.date}."
    )
    if quote.preparation.containers > 1:
        say(quote.preparation.line())
    if plan.parameters:
        say(f"That buys about {counted(plan.tokens or 0, data.unit)} for {plan.parameters:,} parameters.")
    for warning in quote.warnings_for(plan):
        warn(warning)
    require_repos(config)
    return plan.gpu


def prepared_on_modal(flags: DataFlags, data: Files, scratch: Path, needs: Needs = ANY_TEXT) -> Preview | None:
    """Previews data that prepare_data left on Modal. Returns None unless --data is a name that it printed."""
    if not is_prepared_name(flags.data):
        return None
    folder = data.download(flags.data, [CORPUS_FILE], scratch / flags.data)
    if not (folder / CORPUS_FILE).exists():
        raise InputError(
            f"{flags.data} is neither a file nor data prepared on Modal. Give the text itself, or the folder "
            "of data that was prepared here."
        )
    refuse_text_flags(flags, Corpus.open(folder).vocab_size)
    needs.require_met(corpus := Corpus.open(folder), flags.data)
    if corpus.examples:
        for shard in (*corpus.meta["train_sizes"]["shards"], *corpus.meta["val_sizes"]["shards"]):
            name, file = posixpath.split(posixpath.normpath(f"{flags.data}/{shard}"))
            data.download(name, [file], scratch / name)
    return Preview.of(corpus)


def _progress(config: RunConfig, runs: Files, scratch: Path) -> Progress | None:
    if not config.run or config.fresh:
        return None
    run = RunFolder(runs.download(config.run, ["config.json", LEDGER_FILE], scratch / "run"))
    if not (record := run.record()):
        return None
    return Progress(config.run, record, max(checkpoint_steps(config.run, runs), default=0), Ledger.read(run.path))


def remote_record(name: str, runs: Files) -> RunRecord | None:
    with tempfile.TemporaryDirectory() as scratch:
        return RunFolder(runs.download(name, ["config.json"], Path(scratch))).record()


def credentials(flags: Json) -> dict[str, str]:
    """Returns only the environment variables that a job needs. They travel as a Modal secret, never as an argument."""
    uses_hub = any(map(flags.get, ("hub_token", "hf_repo", "publish"))) or "hf:" in flags.get("mix", "")
    uses_hub |= any(str(flags.get(name)).startswith("hf:") for name in PATH_FLAGS)
    uses_hub |= any(hub_reference(flags[name]) for name in MODEL_FLAGS if name in flags)
    hub = {name: value for name, value in hub_environment().items() if uses_hub or name != "HF_TOKEN"}
    keys = {name: os.environ[name] for name in key_variables(flags.get("args", "")) if name in os.environ}
    return hub | keys | (wandb_environment() if "wandb" in flags else {}) | host_environment()


DEFAULT_INFERENCE_GPU = "L4"
DEFAULT_INFERENCE_USD = 1.0


def inference_flags(
    config: ModelFlags,
    default_gpu: str | None,
    data: Files,
    runs: Files,
    home: PurePosixPath,
    timed: bool = True,
) -> Json:
    """Checks what the laptop can, uploads the inputs, and returns the flags for the container.

    `timed` says that the cap is the timeout of one container.
    """
    flags = config.given()
    for each in config.models():
        if each.run:
            require_model(each.run, runs, each.checkpoint)
        elif not is_remote_run(str(each.model), runs):
            require_weights(find_base(str(each.model), Workspace()))
    if "out" in flags and not isinstance(config, InferenceFlags):
        raise InputError("On Modal an export goes into its run's folder. Give --run, and drop --out.")
    if "live_seconds" in flags:
        raise InputError(
            "A live trial measures the scheduler of your own machine. Fetch the run, and evaluate it there."
        )
    if "publish" in flags:
        replace = flags.get("replace", False)
        require_publishable(flags["publish"], config.run, replace, create=False, public=flags.get("public", False))
    if isinstance(config, InferenceFlags):
        config.check_inputs()
        require_modal_device(config.device)
        flags |= {"gpu": config.gpu or default_gpu, "max_usd": config.max_usd or DEFAULT_INFERENCE_USD}
        if parse_gpus(flags["gpu"]) != (flags["gpu"], 1) or flags["gpu"] == "auto":
            raise InputError("This stage uses one GPU, which it does not choose itself. Name one, as in --gpu L4.")
        if timed:
            seconds = inference_seconds(flags)
            say(f"Using {flags['gpu']} for {seconds:,} seconds at most, within {flags['max_usd']:g} USD.")
    return upload_inputs(flags, data, home / "data", config)


def inference_seconds(flags: Json, host: Host | None = None, prepared_for: float = LEAST_CPU_USD) -> int:
    """Returns the timeout that keeps a single attempt within what is left of the cap after preparing."""
    rate = Prices.load().usd_per_second(flags["gpu"], host=host or gpu_host())
    if (seconds := (flags["max_usd"] - prepared_for) / rate - 2 * STARTUP_SECONDS) < STARTUP_SECONDS:
        raise InputError(
            f"--max-usd {flags['max_usd']:g} does not cover starting {flags['gpu']}. "
            f"Raise it to {prepared_for + 3 * STARTUP_SECONDS * rate + 0.005:.2f} at the least."
        )
    return int(min(seconds, LEG_SECONDS))
