"""Run a Staticfire stage on Modal: `modal run modal_app.py::train_diffusion [flags]`.

The entrypoint checks the job on the laptop and spawns one call, `conduct`, which runs the stage's CPU
half and then its GPU half. `python local_runner.py STAGE --help` explains the flags.
"""

import argparse
import inspect
import json
import os
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import modal
import modal.config
from modal.exception import FunctionTimeoutError, InputCancellation, NotFoundError

from images import (
    CHECK_IMAGE,
    CONDUCTOR_IMAGE,
    CPU_IMAGE,
    CRON_IMAGE,
    EXPORT_IMAGE,
    GPU_IMAGE,
    GRPO_IMAGE,
    IN_A_CHECKOUT,
)
from training.cloud import prices
from training.cloud.meter import STARTUP_SECONDS
from training.cloud.prices import LEG_SECONDS, beside_gpus
from training.cloud.speeds import remember_speed
from training.cloud.volume_workspace import VolumeWorkspace
from training.console import say
from training.errors import InputError, RunError, StaticfireError, UnreachableError
from training.flags import build_config, is_switch
from training.jobs.chain import Chain
from training.jobs.launch import credentials, launch_flags
from training.jobs.launch_using import use_flags, use_seconds
from training.jobs.using import ModelFlags
from training.reporting.outcome import exit_status, summary
from training.stages import STAGES
from training.storage import Json
from training.workspace import Cluster, Workspace

app = modal.App("staticfire")

HOME = PurePosixPath("/srv/staticfire")
VOLUMES = {
    name: modal.Volume.from_name(f"staticfire-{name}", create_if_missing=True) for name in ("data", "runs", "cache")
}
SHARED = modal.Dict.from_name("staticfire-state", create_if_missing=True)  # leases, and calls under way

DAY = 24 * 3600  # Modal's limit for one attempt
EVERY_FUNCTION: dict[str, Any] = {
    "volumes": {HOME / name: volume for name, volume in VOLUMES.items()},
    # Exactly one secret, so that none need exist. A job that needs credentials replaces it.
    "secrets": [modal.Secret.from_dict({})],
    "single_use_containers": True,
}


@app.function(gpu="L4", image=GPU_IMAGE, timeout=DAY, retries=5, **beside_gpus(1), **EVERY_FUNCTION)
def train_diffusion_on_gpu(job: Json) -> Json:
    return _in_container(job, "train")


@app.function(gpu="A100", image=GPU_IMAGE, timeout=DAY, retries=5, **beside_gpus(1), **EVERY_FUNCTION)
def train_lm_on_gpu(job: Json) -> Json:
    return _in_container(job, "train")


@app.function(gpu="A10", image=GPU_IMAGE, timeout=DAY, retries=5, **beside_gpus(1), **EVERY_FUNCTION)
def train_sft_on_gpu(job: Json) -> Json:
    return _in_container(job, "train")


@app.function(gpu="L4", image=GPU_IMAGE, timeout=DAY, retries=5, **beside_gpus(1), **EVERY_FUNCTION)
def train_router_on_gpu(job: Json) -> Json:
    return _in_container(job, "train")


@app.function(gpu="A10", image=GPU_IMAGE, timeout=DAY, retries=5, **beside_gpus(1), **EVERY_FUNCTION)
def train_world_model_on_gpu(job: Json) -> Json:
    return _in_container(job, "train")


@app.function(gpu="A100", image=GRPO_IMAGE, timeout=DAY, retries=5, **beside_gpus(1), **EVERY_FUNCTION)
def train_strategist_on_gpu(job: Json) -> Json:
    return _in_container(job, "train")


@app.function(gpu="L4", image=GPU_IMAGE, timeout=DAY, retries=0, **beside_gpus(1), **EVERY_FUNCTION)
def use_on_gpu(job: Json) -> Json:
    """generate, evaluate and route. Their cap is the timeout that `conduct` sets."""
    return _repeated(job["launch"]) or _in_container(job, "run")


@app.function(cpu=4, memory=4096, image=CPU_IMAGE, timeout=DAY, retries=2, **EVERY_FUNCTION)
def prepare_on_cpu(job: Json) -> Json:
    return _in_container(job, "prepare" if job["stage"] in ON_GPU else "run")


@app.function(cpu=4, memory=8192, image=EXPORT_IMAGE, timeout=2 * 3600, retries=1, **EVERY_FUNCTION)
def export_on_cpu(job: Json) -> Json:
    return _in_container(job, "run")


@app.function(gpu="L4", image=CHECK_IMAGE, timeout=900, retries=0, **beside_gpus(1), **EVERY_FUNCTION)
def check_on_gpu(launch: str, device: str) -> Json:
    from benchmarks.gpu_check import gpu_check

    if refusal := _repeated(launch):
        return refusal["result"]
    try:
        return gpu_check(device)
    except InputError as error:
        return error.as_result()


def _repeated(launch: str) -> Json | None:
    """Modal repeats a preempted call whatever `retries` says. A cap that is a timeout has room for one."""
    if SHARED.put(f"once/{launch}", True, skip_if_exists=True):
        return None
    return {"result": RunError("The job was interrupted. Launch it again.").as_result()}


def _nodes_asked_for() -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--nodes", nargs="?")
    nodes = parser.parse_known_args()[0].nodes or ""
    return int(nodes) if nodes.isdecimal() else 1


# A cluster's size is fixed when its function is declared, and not every account may declare one. So the
# laptop declares it only for a command that has --nodes. A container just needs to find it by name.
NODES = _nodes_asked_for() if modal.is_local() else 2
if NODES > 1:

    @app.function(gpu="H100:8", image=GPU_IMAGE, timeout=DAY, retries=5, **beside_gpus(8), **EVERY_FUNCTION)
    @modal.clustered(size=NODES, rdma=True)
    def train_on_cluster(job: Json) -> Json:
        cluster = modal.Cluster.from_context()
        return _in_container(job, "train", Cluster(cluster.container_rank(), cluster.container_ips("ipv4")))


ON_GPU = {
    "train_diffusion": train_diffusion_on_gpu,
    "train_lm": train_lm_on_gpu,
    "train_sft": train_sft_on_gpu,
    "train_router": train_router_on_gpu,
    "train_world_model": train_world_model_on_gpu,
    "train_strategist": train_strategist_on_gpu,
    **dict.fromkeys(["generate", "evaluate", "route"], use_on_gpu),
}
ON_CPU = {"prepare_data": prepare_on_cpu, "export": export_on_cpu}
DECLARED_GPU = {name: function.info().gpus[0][0] for name, function in ON_GPU.items() if modal.is_local()}


@app.function(
    cpu=prices.CONDUCTOR_CORES,
    memory=int(prices.CONDUCTOR_GIB * 1024),
    image=CONDUCTOR_IMAGE,
    timeout=DAY,
    retries=2,
    **EVERY_FUNCTION,
)
def conduct(job: Json) -> Json:
    """Chain the halves here and not on the laptop: under --detach only the last call outlives that."""
    answer = _conduct_stage(job)
    if "chain" not in job or "result" not in answer:
        return answer
    chain = Chain(**job["chain"]).after(answer["result"])
    return {"next_call": _spawn_next(chain, job)} if chain.next_stage() else {"result": chain.result()}


def _spawn_next(chain: Chain, job: Json) -> str:
    """Each stage of a chain has a conductor, which starts the next one's."""
    stage, flags = chain.next_stage() or ("", {})
    job = job | {"stage": stage, "flags": flags, "chain": chain.model_dump(), "launch": f"{job['launch']}+", "leg": 0}
    return _spawn_once(conduct, job, "conduct")


def _conduct_stage(job: Json) -> Json:
    deadline = time.time() + job["leg_seconds"]
    if job["stage"] in ON_CPU:
        return _answer(_spawn_once(ON_CPU[job["stage"]], job, "run"))
    if job["leg"] == 0:
        answer = _answer(_spawn_once(prepare_on_cpu, job, "prepare"))
        if "result" in answer:
            return _published(job, answer)
        job = job | answer
    gpus = job["flags"]["gpu"]
    on_gpu = train_on_cluster if job["flags"].get("nodes", 1) > 1 else ON_GPU[job["stage"]]
    options = {"gpu": gpus, **beside_gpus(prices.parse_gpus(gpus)[1])}
    if on_gpu is use_on_gpu:
        try:
            return _answer(_spawn_once(on_gpu, job, "use", timeout=use_seconds(job["flags"]), **options))
        except FunctionTimeoutError:
            return {"result": RunError("It reached --max-usd before its end. Raise that, or give it less.").as_result()}
    answer = _answer(_spawn_once(on_gpu, job | {"deadline": deadline}, "train", **options))
    if answer["result"].get("reason") != "deadline":
        return _published(job, answer)
    return {"next_call": _spawn_once(conduct, job | {"leg": job["leg"] + 1}, "conduct")}


def _published(job: Json, answer: Json) -> Json:
    result, repo = answer["result"], job["flags"].get("publish")
    if not repo or result["status"] != "finished":
        return answer
    export = job | {"stage": "export", "flags": {"run": result["run"], "publish": repo}}
    exported = _answer(_spawn_once(export_on_cpu, export, "publish"))["result"]
    return {"result": result | ({"upload_error": exported["error"]} if "error" in exported else {"published": repo})}


def _spawn_once(function: Any, job: Json, step: str, **options: Any) -> str:
    """A preempted conductor is run again, and must find its call instead of paying for a second."""
    key = f"call/{job['launch']}/{job['leg']}/{step}"
    if call_id := SHARED.get(key):
        return call_id
    later = [flags for _, flags in job.get("chain", {}).get("waiting", [])] if function is conduct else []
    if environment := {k: v for flags in [job["flags"], *later] for k, v in credentials(flags).items()}:
        options["secrets"] = [modal.Secret.from_dict(dict(environment))]
    call = (function.with_options(**options) if options else function).spawn(job)
    SHARED.put(key, call.object_id)
    return call.object_id


def _answer(call_id: str) -> Json:
    return modal.FunctionCall.from_id(call_id).get()


def _in_container(job: Json, half: str, cluster: Cluster | None = None) -> Json:
    stage, call_id = STAGES[job["stage"]], str(modal.current_function_call_id())
    if key := job.get("only_call"):  # a campaign's job, which its supervisor finds under this key
        SHARED.put(key, call_id, skip_if_exists=True)
        if SHARED.get(key) != call_id:
            return {"result": RunError("Its campaign had given this job up before it started.").as_result()}
    workspace = VolumeWorkspace(Path(HOME), VOLUMES, SHARED, call_id, job["launch"], job.get("deadline"))
    workspace.cluster = cluster
    try:
        result = getattr(stage, half)(build_config(stage.Config, job["flags"]), workspace)
    except (InputError, RunError) as error:  # returned, because Modal would retry an exception
        return {"result": error.as_result()}
    if half == "prepare" and isinstance(result, dict):
        return {"flags": result}
    if half == "prepare":
        return {"result": result.result} if result.result else {"flags": result.config.given()}
    if result["status"] == "interrupted":
        # It is saved and committed. Returning now would report half a job as a success.
        raise InputCancellation() if result["reason"] == "SIGUSR1" else KeyboardInterrupt()
    return {"result": result}


class _Remote:
    """A volume, seen from the laptop."""

    def __init__(self, volume: modal.Volume) -> None:
        self._volume = volume

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(PurePosixPath(entry.path).name for entry in self._volume.listdir(folder or "/"))
        except (NotFoundError, FileNotFoundError):
            return []
        except modal.Error as error:
            raise UnreachableError(f"Modal refused or did not answer: {error}") from error

    def read(self, path: str) -> bytes | None:
        try:
            return b"".join(self._volume.read_file(path))
        except FileNotFoundError:
            return None

    def upload(self, files: dict[str, Any]) -> None:
        with self._volume.batch_upload(force=True) as batch:
            for path, file in files.items():
                batch.put_file(file, f"/{path}")


def runs_volume() -> _Remote | None:
    """For `runs` and `report`, which need no app. None without a login."""
    if not modal.config.config.get("token_id"):
        return None
    return _Remote(modal.Volume.from_name("staticfire-runs"))


def _schedule() -> dict[str, Any]:
    """Only `modal deploy` reads campaign.toml, so a mistake in it never stops a `modal run`."""
    if not (modal.is_local() and "deploy" in sys.argv[1:3]):
        return {}
    from training.campaign.deploying import deployment

    try:
        found = deployment(DECLARED_GPU, _Remote(VOLUMES["data"]), HOME)
    except StaticfireError as error:
        say(f"error: {error}")
        raise SystemExit(error.exit_status) from None
    return {"schedule": modal.Cron(found[0]), "secrets": [modal.Secret.from_dict(dict(found[1]))]} if found else {}


@app.function(
    cpu=1, memory=4096, image=CRON_IMAGE, timeout=DAY, retries=0, max_containers=1, **EVERY_FUNCTION | _schedule()
)
def tick_campaign() -> Json:
    from training.campaign.deploying import deployed_tick

    call_id = str(modal.current_function_call_id())
    workspace = VolumeWorkspace(Path(HOME), VOLUMES, SHARED, call_id, call_id, None)
    return deployed_tick(workspace, _run_recurring)


def _run_recurring(stage: str, flags: Json, launch: str) -> Json | None:
    """Start it unless it has been started. Returns its result, once it has one."""
    from training.campaign.platforms.on_modal import answer_of

    job = {"stage": stage, "flags": flags, "launch": launch, "leg": 0, "leg_seconds": LEG_SECONDS}
    answer = answer_of(_spawn_once(conduct, job, "conduct"))
    while answer and "next_call" in answer:
        answer = answer_of(answer["next_call"])
    return answer and answer["result"]


def _launch(name: str, values: Json) -> Json:
    stage = STAGES[name]
    config = build_config(stage.Config, values, values.pop("config"))
    if getattr(config, "dry_run", False):
        return stage.run(config, Workspace())
    if getattr(config, "nodes", 1) != NODES:
        raise InputError("Give --nodes on the command line, as a plain number: it is needed before --config is read.")
    data, runs = _Remote(VOLUMES["data"]), _Remote(VOLUMES["runs"])
    leg_seconds = min(float(os.environ.get("STATICFIRE_LEG_SECONDS", LEG_SECONDS)), LEG_SECONDS)
    job = {"stage": name, "launch": uuid.uuid4().hex, "leg": 0, "leg_seconds": leg_seconds}
    if hasattr(stage, "launch_chain"):
        answer = _answer(_spawn_next(stage.launch_chain(config, DECLARED_GPU, data, runs, HOME), job))
    else:
        checked: Any = use_flags if isinstance(config, ModelFlags) else launch_flags
        job["flags"] = checked(config, DECLARED_GPU.get(name), data, runs, HOME)
        answer = _answer(_spawn_once(ON_CPU.get(name, conduct), job, "conduct"))
    while "next_call" in answer:
        answer = _answer(answer["next_call"])
    remember_speed(answer["result"], Workspace())
    return answer["result"]


def _check(gpu: str, max_usd: float, device: str, out: Path) -> Json:
    if not IN_A_CHECKOUT:
        raise InputError("gpu_check runs the project's tests, so it needs a checkout. Clone one, and run it there.")
    rate = prices.Prices().usd_per_second(gpu := prices.gpu_name(gpu))
    seconds = min(max_usd / rate - 2 * STARTUP_SECONDS, 900)
    if not seconds >= 300:
        raise InputError(f"--max-usd {max_usd:g} is too little for {gpu}. Give {420 * rate + 0.005:.2f} or more.")
    say(f"Checking {gpu} for {seconds:.0f} seconds at most, within {max_usd:g} USD.")
    call = check_on_gpu.with_options(gpu=gpu, timeout=int(seconds), **beside_gpus(1)).spawn(uuid.uuid4().hex, device)
    try:
        result = call.get()
    except FunctionTimeoutError as error:
        raise RunError(f"The check did not finish in {seconds:.0f} seconds. Its log shows how far it came.") from error
    out.write_text(json.dumps(result, indent=2))
    return result


def _conclude(work: Callable[[], Json], describe: Callable[[Json], str]) -> str:
    """Show a result, and return it for --write-result or exit with its status."""
    try:
        result = work()
    except StaticfireError as error:
        result = error.as_result()
    if "error" in result:
        say(f"error: {result['error']}")
    if "upload_error" in result:
        say(f"error: {result['upload_error']}")
    if "error" not in result or describe is json.dumps:
        print(describe(result))
    if status := exit_status(result):
        raise SystemExit(status)
    return json.dumps(result)


def _entrypoint(name: str) -> Callable[..., str]:
    """A local entrypoint whose parameters are the stage's flags."""

    def entrypoint(**values: Any) -> str:
        as_json = values.pop("json")
        return _conclude(lambda: _launch(name, values), json.dumps if as_json else summary)

    # Strings, so that the config alone checks them, and None for a flag that was not given.
    fields = STAGES[name].Config.model_fields
    types = {"config": str | None, "json": bool | None}
    types |= {key: bool | None if is_switch(field) else str | None for key, field in fields.items()}
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter(key, keyword, default=None, annotation=kind) for key, kind in types.items()]
    entrypoint.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    entrypoint.__annotations__ = types
    entrypoint.__name__ = entrypoint.__qualname__ = name
    return app.local_entrypoint(name=name)(entrypoint)


prepare_data = _entrypoint("prepare_data")
train_diffusion = _entrypoint("train_diffusion")
train_lm = _entrypoint("train_lm")
train_sft = _entrypoint("train_sft")
train_router = _entrypoint("train_router")
train_world_model = _entrypoint("train_world_model")
train_strategist = _entrypoint("train_strategist")
train_scheduler = _entrypoint("train_scheduler")
generate = _entrypoint("generate")
evaluate = _entrypoint("evaluate")
route = _entrypoint("route")
export = _entrypoint("export")


@app.local_entrypoint()
def gpu_check(gpu: str = "L4", max_usd: float = 1.0, device: str = "cuda", out: str = "gpu-check.json") -> str:
    """`make gpu-check` on a rented card."""
    return _conclude(lambda: _check(gpu, max_usd, device, Path(out)), lambda result: f"Wrote {out}: {result['status']}")
