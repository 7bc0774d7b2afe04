"""The laptop's part of a Modal launch: the cheap checks, the estimate and the uploads. No torch here."""

import posixpath
import tempfile
from pathlib import Path, PurePosixPath
from typing import cast

from staticfire.cloud.uploads import MODEL_FLAGS, RemoteVolume, download, upload_inputs
from staticfire.config.console import counted, say, warn
from staticfire.config.errors import InputError
from staticfire.config.flags import Flags, did_you_mean
from staticfire.config.hub import hub_environment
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
from staticfire.grading.flags import FUNCTION_FLAGS
from staticfire.models.base import (
    ABOUT_FILE,
    ADAPTER_CONFIG,
    Base,
    find_base,
    hub_reference,
    model_config,
    require_weights,
)
from staticfire.models.of_runs import split_step, writer_of
from staticfire.runs.folder import STEP_FOLDER, RunFolder, RunRecord, no_checkpoint
from staticfire.runs.hub_store import HubStore, require_writable
from staticfire.train.config import RunConfig
from staticfire.train.estimate import DEFAULT_MAX_USD, Progress, estimate_job, job_config
from staticfire.train.identity import C, resumed, start_wanted, with_start
from staticfire.train.inference import InferenceFlags, ModelFlags
from staticfire.train.limits import LEAST_CPU_USD
from staticfire.train.text_config import TrainingConfig
from staticfire.train.trackers import require_trackers, wandb_environment


def require_model(name: str, runs: RemoteVolume, step: int | None = None) -> None:
    """Raises unless the run is on Modal, with a finished model or a checkpoint."""
    if name not in (known := runs.names("")):
        local = f" For the one on this machine, give the folder {Workspace().runs / name}."
        hint = local if (Workspace().runs / name).exists() else did_you_mean(name, known) or " `runs` lists them."
        raise InputError(f"There is no run {name!r} on Modal.{hint}")
    steps = checkpoint_steps(name, runs)
    if step and step not in steps:
        raise no_checkpoint(name, step, steps)
    if not steps and MANIFEST not in runs.names(f"{name}/model"):
        raise InputError(
            f"Run {name} has no finished model and no checkpoint on Modal yet. `runs` shows how far it is."
        )


def checkpoint_steps(name: str, runs: RemoteVolume) -> list[int]:
    folders = (path.removesuffix(f"/{MANIFEST}") for path in runs.walk(f"{name}/checkpoints"))
    return [int(match[1]) for folder in folders if (match := STEP_FOLDER.fullmatch(folder))]


def is_remote_run(value: str, runs: RemoteVolume) -> bool:
    """Raises if it can only be a run, and Modal has no such one with a model."""
    name, step = split_step(value)
    if is_run := bool(RUN_NAME.fullmatch(name)) and not (Path(value).exists() or Path(name).exists()):
        require_model(name, runs, step)
    return is_run


def require_modal_device(device: str) -> None:
    if device in ("mps", "xla") or device.removesuffix(":0").startswith("cuda:"):
        raise InputError(f"A Modal container has no --device {device}. Drop it, and choose with --gpu.")


_READ_SECONDS = 5.0


def launch_flags(
    config: DataFlags | RunConfig, default_gpu: str | None, data: RemoteVolume, runs: RemoteVolume, home: PurePosixPath
) -> Json:
    """Refuses what can be refused here, and returns the flags as a container must get them."""
    flags = default_data(config) | config.given()
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(config, RunConfig) and default_gpu:
            flags = _training_flags(config.checked(), flags, default_gpu, data, runs, Path(scratch))
        elif isinstance(config, DataFlags) and not _prepared_on_modal(config, data, Path(scratch)):
            preview_data(config.only_data(), Workspace(), DEFAULT_VOCAB_SIZE, _READ_SECONDS, None)
    return upload_inputs(flags, data, home / "data", config)


def default_data(config: Flags) -> Json:
    """The built-in text is uploaded like any other, so it has to be named."""
    return (
        {} if config.given().keys() & {"mix", "documents"} else config.model_dump(include={"data"}, exclude_none=True)
    )


def capped(max_usd: float | None, what: str = "this run") -> float:
    if not max_usd:
        say(f"No --max-usd was given, so {what} is capped at {DEFAULT_MAX_USD:g} USD.")
    return max_usd or DEFAULT_MAX_USD


def _training_flags(
    config: RunConfig, flags: Json, default_gpu: str, data: RemoteVolume, runs: RemoteVolume, scratch: Path
) -> Json:
    progress = _progress(config, runs, scratch)
    if "data" not in config.given() and (progress or (config.run and config.hf_repo and not config.fresh)):
        flags.pop("data", None)  # it is the run's own
    config = config.model_copy(update={"gpu": config.gpu or default_gpu, "max_usd": capped(config.max_usd)})
    if not (progress or config.start_asked_for()) and (named := config.start_named_by_data()):
        flags["base"] = named  # it may need an upload, or the Hub's token
    for name in flags.keys() & {"world_model", "query_writer"}:
        is_remote_run(flags[name], runs)
    if config.start_asked_for() or not progress:
        config = _with_start(config, runs, scratch)
    started = resumed(config, progress.record) if progress else config
    preview = None
    if progress and not flags.keys() & {"data", "mix"}:
        preview = Preview(0, progress.record.train_tokens, True, "", unit=progress.record.unit)
    elif isinstance(started, TrainingConfig) and isinstance(config, DataFlags):
        preview = _prepared_on_modal(config, data, scratch, started.needs(tokenizing=False))
    preview = preview or started.preview_data(config, None, Workspace(), _READ_SECONDS, None)
    gpu = _check_training(config, preview, progress)
    return {"processes": parse_gpus(gpu)[1]} | flags | {"gpu": gpu, "max_usd": config.max_usd}


def _with_start(asked: C, runs: RemoteVolume, scratch: Path) -> C:
    if (wanted := start_wanted(asked)) and is_remote_run(wanted[0], runs):
        name = split_step(wanted[0])[0]
        folder = download(runs, f"{name}/model", ["config.json", ADAPTER_CONFIG, ABOUT_FILE], scratch / "base")
        if any(folder.iterdir()):
            shape = model_config(folder, Workspace(), name)
        else:
            record = RunFolder(download(runs, name, ["config.json"], scratch / "parent")).record()
            shape = writer_of(name, record).config_of(cast(RunRecord, record))
        return asked.with_base(Base(wanted[0], wanted[0], shape, folder, wanted[1]))
    if (config := with_start(asked, Workspace())).start:
        require_weights(config.start)
    return config


def _check_training(asked: RunConfig, data: Preview, progress: Progress | None) -> str:
    require_modal_device(asked.device)
    if "processes" in asked.given() and asked.processes != (count := parse_gpus(str(asked.gpu))[1]):
        if asked.processes > count:
            raise InputError(f"--processes {asked.processes} needs as many GPUs. Ask for them, as in --gpu L4:2.")
        warn(f"--processes {asked.processes} leaves some of the {count} GPUs idle, and they are billed.")
    require_trackers(asked, installed=False)
    config = job_config(asked, data, progress)
    estimate = estimate_job(asked, config, config.workload(), data, progress, Workspace())
    plan = estimate.chosen()
    assert plan.hours and plan.usd and plan.host
    if config.nodes > 1 and plan.host.gib > (declared := gpu_host(parse_gpus(plan.gpu)[1])).gib:
        raise InputError(
            f"Each node needs {plan.host.gib:g} GiB of memory, and the cluster was declared with {declared.gib:g}, "
            f"before the job was sized. Repeat the command with {HOST_GIB_VARIABLE}={plan.host.gib:g} in front."
        )
    say(
        f"Estimate on {plan.gpu}, with {plan.host}: {plan.hours[0]:.2f} to {plan.hours[1]:.2f} hours and "
        f"{plan.usd[0]:.2f} to {plan.usd[1]:.2f} USD, at the {plan.basis} speed and the prices of "
        f"{estimate.prices.date}."
    )
    if estimate.preparation and estimate.preparation.containers > 1:
        say(estimate.preparation.line())
    if plan.parameters:
        say(f"That buys about {counted(plan.tokens or 0, data.unit)} for {plan.parameters:,} parameters.")
    for warning in estimate.warnings_for(plan):
        warn(warning)
    if config.hf_repo:
        HubStore(config.hf_repo, "").require_writable(create=False)
    if config.publish:
        require_writable(config.publish, "--publish", create=False)
    return plan.gpu


def _prepared_on_modal(flags: DataFlags, data: RemoteVolume, scratch: Path, needs: Needs = ANY_TEXT) -> Preview | None:
    """None unless --data is a name that prepare_data printed."""
    if not is_prepared_name(flags.data):
        return None
    folder = download(data, flags.data, [CORPUS_FILE], scratch / flags.data)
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
            download(data, name, [file], scratch / name)
    return Preview.of(corpus)


def _progress(config: RunConfig, runs: RemoteVolume, scratch: Path) -> Progress | None:
    if not config.run or config.fresh:
        return None
    run = RunFolder(download(runs, config.run, ["config.json", LEDGER_FILE], scratch / "run"))
    if not (record := run.record()):
        return None
    return Progress(config.run, record, max(checkpoint_steps(config.run, runs), default=0), Ledger.read(run.path))


def credentials(flags: Json) -> dict[str, str]:
    """The environment that a job needs, and no more. It travels as a Modal secret, never as an argument."""
    # A resume that names no data may have to fetch it again, and a user's own code may load anything.
    uses_hub = bool(flags.keys() & {"hf_repo", "publish", "task", "script", *FUNCTION_FLAGS})
    uses_hub = uses_hub or not flags.keys() & {"data", "mix"}
    uses_hub = (
        uses_hub or any(str(value).startswith("hf:") for value in flags.values()) or "hf:" in flags.get("mix", "")
    )
    uses_hub = uses_hub or any(hub_reference(flags[name]) for name in MODEL_FLAGS if name in flags)
    logins = (hub_environment() if uses_hub else {}) | (wandb_environment() if "wandb" in flags else {})
    return logins | host_environment()


DEFAULT_INFERENCE_USD = 1.0


def inference_flags(
    config: ModelFlags,
    default_gpu: str | None,
    data: RemoteVolume,
    runs: RemoteVolume,
    home: PurePosixPath,
    timed: bool = True,
) -> Json:
    """Refuses what can be refused here, and returns the flags as a container must get them.

    `timed` says that the cap is the timeout of one container.
    """
    flags = config.given()
    if config.run:
        require_model(config.run, runs, config.checkpoint)
    elif not is_remote_run(str(config.model), runs):
        require_weights(find_base(str(config.model), Workspace()))
    if "out" in flags:
        raise InputError("On Modal an export goes into its run's folder. Give --run, and drop --out.")
    if "live_seconds" in flags:
        raise InputError(
            "A live trial measures the scheduler of your own machine. Fetch the run, and evaluate it there."
        )
    if "publish" in flags:
        require_writable(flags["publish"], "--publish", create=False, public=flags.get("public", False))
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
    """The timeout that holds a single attempt under what is left of the cap after preparing."""
    rate = Prices.load().usd_per_second(flags["gpu"], host=host or gpu_host())
    if (seconds := (flags["max_usd"] - prepared_for) / rate - 2 * STARTUP_SECONDS) < STARTUP_SECONDS:
        raise InputError(
            f"--max-usd {flags['max_usd']:g} does not cover starting {flags['gpu']}. "
            f"Raise it to {prepared_for + 3 * STARTUP_SECONDS * rate + 0.005:.2f} at the least."
        )
    return int(min(seconds, LEG_SECONDS))
