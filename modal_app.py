"""Run a Staticfire stage on Modal: `modal run modal_app.py::train_diffusion [flags]`.

This file declares each function's GPU, image, volumes and retries. staticfire/cloud/conductor.py says how a job passes
through them, and `staticfire STAGE --help` explains the flags.
"""

import sys
from pathlib import Path, PurePosixPath
from typing import Any

import modal

import staticfire_images as images
from staticfire.cloud.billing import APP_TAGS
from staticfire.cloud.card_check import launch_check, run_check
from staticfire.cloud.conductor import conduct_job, work_on_cpu, work_on_gpu, work_once_on_gpu
from staticfire.cloud.launch import credentials
from staticfire.cloud.modal_backend import ModalBackend, conclude, errors_end_the_command
from staticfire.cloud.spreading import tokenize_in_container
from staticfire.config.storage import Json
from staticfire.config.workspace import Cluster
from staticfire.costs.host import check_host, cpu_host, cron_host, gpu_host
from staticfire.costs.prices import CONDUCTOR_HOST, beside_gpus
from staticfire.pipelines.launching import app_name, scheduled_pipeline
from staticfire.serving.container import endpoint_app

# Only `modal deploy` reads pipeline.toml and campaign.toml by itself, so a mistake in them never stops a `modal run`.
DEPLOYING = modal.is_local() and "deploy" in sys.argv[1:3]
with errors_end_the_command():
    SCHEDULED = scheduled_pipeline() if DEPLOYING else None

app = modal.App(app_name(SCHEDULED), tags=APP_TAGS)

HOME = PurePosixPath("/srv/staticfire")
VOLUMES = {
    name: modal.Volume.from_name(f"staticfire-{name}", create_if_missing=True) for name in ("data", "runs", "cache")
}
SHARED = modal.Dict.from_name("staticfire-state", create_if_missing=True)  # leases, and calls under way
backend = ModalBackend(app, HOME, VOLUMES, SHARED)

DAY = 24 * 3600  # Modal's limit for one attempt
EVERY_FUNCTION: dict[str, Any] = {
    "volumes": {HOME / name: volume for name, volume in VOLUMES.items()},
    # Exactly one secret, so that none need exist. A job that needs credentials replaces it.
    "secrets": [modal.Secret.from_dict({})],
    "single_use_containers": True,
    "startup_timeout": 600,  # or else a container that hangs before our code runs is billed for the whole timeout
}
# A job replaces these cores and this memory by what it needs.
with errors_end_the_command():
    WITH_A_GPU = beside_gpus(1) | EVERY_FUNCTION
    WITH_A_CPU = cpu_host().options() | EVERY_FUNCTION
    SCRIPT_IMAGE = images.script_image(
        SCHEDULED.requirements if SCHEDULED else backend.command.flags.get("requirements")
    )


def _trains_on(stage: str, gpu: str, image: modal.Image) -> None:
    """Declares STAGE_on_gpu, with its default GPU. A container finds its function by that name in this module."""

    def work(job: Json) -> Json:
        return work_on_gpu(job, backend)

    work.__name__ = work.__qualname__ = f"{stage}_on_gpu"
    globals()[work.__name__] = backend.function(gpu=gpu, image=image, timeout=DAY, retries=5, **WITH_A_GPU)(work)


_trains_on("train_diffusion", "L4", images.GPU_IMAGE)
_trains_on("train_lm", "A100", images.GPU_IMAGE)
_trains_on("train_sft", "A10", images.GRPO_IMAGE)
_trains_on("train_dpo", "A10", images.GPU_IMAGE)
_trains_on("train_grpo", "A10", images.GRPO_IMAGE)
_trains_on("train_distill", "A10", images.GPU_IMAGE)
_trains_on("train_drafter", "A10", images.GRPO_IMAGE)
_trains_on("train_router", "L4", images.GPU_IMAGE)
_trains_on("train_world_model", "A10", images.GPU_IMAGE)
_trains_on("train_strategist", "A100", images.GPU_IMAGE)
_trains_on("train_custom", "L4", images.GRPO_IMAGE)
_trains_on("run_script", "L4", SCRIPT_IMAGE)


@backend.function(gpu="L4", image=images.INFERENCE_IMAGE, timeout=DAY, retries=0, **WITH_A_GPU)
def use_on_gpu(job: Json) -> Json:
    """generate, evaluate and route. Their cap is the timeout that `conduct` sets."""
    return work_once_on_gpu(job, backend)


@backend.web_function(image=images.SERVE_IMAGE, timeout=3600, **EVERY_FUNCTION)
def serve_on_gpu() -> Any:
    """`serve` deploys it as an app of its own. Its timeout is that of one request."""
    return endpoint_app(backend)


@backend.function(image=images.CPU_IMAGE, timeout=DAY, retries=2, **WITH_A_CPU)
def prepare_on_cpu(job: Json) -> Json:
    return work_on_cpu(job, backend)


# A container takes one file after another, and ends as soon as none is left.
_MAPPED = WITH_A_CPU | {"single_use_containers": False, "scaledown_window": 2}


@backend.function(image=images.CPU_IMAGE, timeout=DAY, retries=2, **_MAPPED)
def tokenize_on_cpu(job: Json) -> Json:
    """What `prepare_on_cpu` maps over large data."""
    return tokenize_in_container(job, backend)


@backend.function(image=images.EXPORT_IMAGE, timeout=2 * 3600, retries=1, **WITH_A_CPU)
def export_on_cpu(job: Json) -> Json:
    return work_on_cpu(job, backend)


@backend.function(image=images.CONDUCTOR_IMAGE, timeout=DAY, retries=2, **EVERY_FUNCTION | CONDUCTOR_HOST.options())
def conduct(job: Json) -> Json:
    return conduct_job(job, backend)


@backend.function(gpu="L4", image=images.CHECK_IMAGE, timeout=900, retries=0, **EVERY_FUNCTION | check_host().options())
def check_on_gpu(launch: str, device: str, timeout: int = 900) -> Json:
    return run_check(backend, launch, device, timeout)


# Not every account may declare a cluster, so the laptop does that only for a command that has --nodes. Its machines
# and its credentials are fixed here: whatever `with_options` changes, it sends new resources without RDMA.
NODES = backend.command.nodes
if NODES > 1:
    _NODE: dict[str, Any] = EVERY_FUNCTION | gpu_host(8).options() | {"gpu": backend.command.gpus}
    if modal.is_local():
        _NODE["secrets"] = [modal.Secret.from_dict(dict(credentials(backend.command.flags)))]

    @app.function(image=images.CLUSTER_IMAGE, timeout=DAY, retries=5, **_NODE)
    @modal.clustered(size=NODES, rdma=True)
    def train_on_cluster(job: Json) -> Json:
        cluster = modal.Cluster.from_context()
        return work_on_gpu(job, backend, Cluster(cluster.container_rank(), cluster.container_ips("ipv4")))

    backend.functions["train_on_cluster"] = train_on_cluster

_CRON = EVERY_FUNCTION | cron_host().options()
if DEPLOYING:
    from staticfire.campaign.deploying import cron_options

    with errors_end_the_command():
        _CRON |= cron_options(backend, SCHEDULED)


@backend.function(image=images.CRON_IMAGE, timeout=DAY, retries=0, max_containers=1, **_CRON)
def tick_campaign() -> Json:
    from staticfire.campaign.deploying import tick_in_container

    return tick_in_container(backend)


globals().update(backend.entrypoints())


@app.local_entrypoint()
def gpu_check(gpu: str = "L4", max_usd: float = 1.0, device: str = "cuda", out: str = "gpu-check.json") -> str:
    """`make gpu-check` on a rented card."""
    return conclude(
        lambda: launch_check(backend, gpu, max_usd, device, Path(out)), lambda r: f"Wrote {out}: {r.status}"
    )
