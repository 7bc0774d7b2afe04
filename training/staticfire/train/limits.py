"""This module sizes the host for each part of a job, and derives its time and cost limits. It imports no torch."""

from staticfire.config.flags import Flags
from staticfire.config.workspace import Workspace
from staticfire.costs.host import CPU_HOST, HostWeights, cpu_host, gpu_host, training_host
from staticfire.costs.meter import STARTUP_SECONDS, Limits
from staticfire.costs.prices import Host, Prices, parse_gpus
from staticfire.models.base import ADAPTER_CONFIG, Base, base_folder, find_base, model_config, run_named
from staticfire.models.of_runs import has_finished, writer_of
from staticfire.models.saved import family_of
from staticfire.runs.folder import RunFolder
from staticfire.train.config import RunConfig
from staticfire.train.inference import InferenceFlags, ModelFlags
from staticfire.train.job import TrainingJob

# These count the whole fp32 models that may be in host memory at once.
_COPIES_TO_LOAD = 1.5  # with its 16-bit files mapped
_COPIES_TO_EXPORT = 3  # the one that is written, and the two that are compared

DEFAULT_MAX_USD = 2.0
DEFAULT_CAP = {"max_usd": DEFAULT_MAX_USD}
"""This cap applies to anything that is launched on Modal without one."""
LEAST_CPU_SECONDS = 2 * STARTUP_SECONDS
PUBLISHING_SECONDS = 900
"""A container that prepares or publishes a run gets these seconds, however little money is left."""
LEAST_CPU_USD = STARTUP_SECONDS * Prices().cpu_usd_per_second(CPU_HOST)


def publishing_usd(prices: Prices) -> float:
    return PUBLISHING_SECONDS * prices.cpu_usd_per_second(cpu_host())


def host_weights(job: TrainingJob) -> HostWeights:
    if not (job.base and job.base.pretrained):
        return "drawn"
    return "merged" if job.task.merges_adapter and job.task.workload().frozen_parameters else "streamed"


def host_to_train(job: TrainingJob) -> Host:
    """Sizes the machine of a job that names its GPU and has its recipe filled in."""
    name, count = parse_gpus(str(job.config.gpu))
    return training_host(job.task.workload(), job.config, Prices().gpus[name], count, host_weights(job))


def host_of_run(asked: RunConfig, workspace: Workspace) -> Host:
    """Sizes the machine of the run that `asked` names, with the recipe that its folder holds."""
    record = RunFolder(workspace.runs / str(asked.run)).record()
    assert record
    return host_to_train(TrainingJob.resuming(asked, record))


def inference_host(config: InferenceFlags, workspace: Workspace) -> Host:
    """Sizes the GPU machine for generate, evaluate and route. An adapter is merged in host memory."""
    return gpu_host(1, int(_COPIES_TO_LOAD * _largest_bytes(config, workspace)))


def host_on_cpu(config: Flags, workspace: Workspace) -> Host:
    """Sizes the CPU machine that runs a stage without a GPU, or that prepares any other stage."""
    if isinstance(config, ModelFlags):
        copies = _COPIES_TO_LOAD if isinstance(config, InferenceFlags) else _COPIES_TO_EXPORT
        return cpu_host(int(copies * _largest_bytes(config, workspace)))
    if not isinstance(config, RunConfig):
        return cpu_host()
    if config.run and not config.fresh and RunFolder(workspace.runs / config.run).record():
        return cpu_host()  # it has its copy of the base, and must resume without the Hub
    # Training only copies the files of its models, except that it merges an adapter, or makes a checkpoint's model.
    teacher = TrainingJob.of(config).task.teacher_asked_for()  # a strategist's --teacher is no model
    names = [*map(config.given().get, ("base", "world_model")), teacher and teacher.name]
    models = [_look_up(name, workspace) for name in names if name]
    adapters = [
        model for model in models if (model.folder / ADAPTER_CONFIG).is_file() or model.folder.name == "checkpoints"
    ]
    return cpu_host(int(_COPIES_TO_LOAD * max(map(_fp32_bytes, adapters), default=0)))


def _largest_bytes(config: ModelFlags, workspace: Workspace) -> int:
    return max(_fp32_bytes(_model_of(each, workspace)) for each in config.models())


def _model_of(config: ModelFlags, workspace: Workspace) -> Base:
    return _look_up(str(run.path) if (run := config.run_folder(workspace)) else str(config.model), workspace)


def _look_up(name: str, workspace: Workspace) -> Base:
    """Finds a model's config. Unlike `find_base`, it does not hash weights or make a checkpoint's model."""
    if (found := run_named(name, workspace)) and not has_finished(run := found[0]) and (record := run.record()):
        return Base(name, name, writer_of(run.name, record).config_of(record), run.checkpoints.root)
    name = str(found[0].model) if found else name
    if (folder := base_folder(name, workspace)) is None:
        return find_base(name, workspace)
    return Base(name, name, model_config(folder, workspace, name), folder)


def _fp32_bytes(model: Base) -> int:
    return 4 * family_of(model).parameters(model)


# These speeds are pessimistic: guessing low costs a few seconds, and guessing high loses a checkpoint.
_DISK_BYTES_PER_SECOND = 50e6
_UPLOAD_BYTES_PER_SECOND = 20e6
_TORCHRUN_EXIT_SECONDS = 6  # torchrun must end before the attempt can report


def limits_of(job: TrainingJob, rented: bool) -> Limits:
    config = job.config
    size = job.task.workload().checkpoint_bytes
    save_seconds = (10 if rented else 4) + 2 * size / _DISK_BYTES_PER_SECOND
    if config.processes * config.nodes > 1:
        save_seconds += _TORCHRUN_EXIT_SECONDS
    if config.hf_repo:
        save_seconds += 5 + size / _UPLOAD_BYTES_PER_SECOND
    prices = Prices.load(config.prices)
    rate = prices.usd_per_second(config.gpu, config.nodes, host_to_train(job)) if config.gpu else 0.0
    kept_usd = publishing_usd(prices) if rented and config.publish else 0.0
    return Limits(config.hours, config.cap, config.gpu, rate, rented, save_seconds, kept_usd)
