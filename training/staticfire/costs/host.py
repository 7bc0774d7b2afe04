"""The cores and the memory that a container asks for. Each request is also its limit, so the price is known.

The figures here are assumptions that err high, because a container that passes its memory limit is killed.
"""

import math
import os
from typing import Literal

from staticfire.config.errors import InputError
from staticfire.costs.prices import CORES_PER_GPU, GIB_PER_GPU, Gpu, Host
from staticfire.engine.flags import RunFlags
from staticfire.engine.workload import Layout, Workload

HOST_GIB_VARIABLE = "STATICFIRE_HOST_GIB"
COMPILE_WORKERS = 4
"""The compile workers of each training process. By default torch.compile starts one for each core of the machine."""

HostWeights = Literal["drawn", "streamed", "merged"]
"""How a model passes through host memory: drawn there at random, streamed to the GPU from its files, or streamed
and at the end merged there with its adapter."""

CPU_HOST = Host(4.0, 16)
"""The smallest host for preparing and exporting. Downloads from the Hub buffer gigabytes."""
_CONTAINER_GIB = 2.0  # Modal's runtime, the supervisor and torchrun
_PROCESS_GIB = 5.0  # Python, torch and CUDA's libraries
_COMPILE_WORKER_GIB = 0.5
_MARGIN = 1.25  # on tensors, for what the allocator keeps


def training_host(workload: Workload, flags: RunFlags, gpu: Gpu, count: int, weights: HostWeights) -> Host:
    """Returns the host for each machine of a job that trains on `count` of this GPU."""
    fp32 = 4 * workload.parameters
    processes = count * flags.nodes
    if weights == "drawn":
        # A job that might run under DDP is sized for that, because the layout is only settled on the GPU.
        lean_ddp = workload.memory(Layout(1, True, processes), "cuda", 2).peak
        sharded = processes > 1 and (flags.fsdp or (flags.fsdp is None and lean_ddp > gpu.usable_gib * 2**30))
        tensors = fp32 * (1 if sharded else count)
    else:
        # The mapped 16-bit files, which the processes share, and in each process its largest tensor with a cast.
        largest = max(workload.vocab_size * workload.width, workload.largest_matrix)
        frozen_bytes = 4 if flags.precision == "fp32" else 2
        # The leader loads a model whole before FSDP2 shards it, and running out of GPU memory can lead there too.
        may_shard = processes > 1 and flags.fsdp is not False
        whole = fp32 - (4 - frozen_bytes) * workload.frozen_parameters if may_shard else 0
        tensors = max(fp32 // 2, whole) + count * 8 * largest
        if weights == "merged":
            tensors += 2 * fp32
        if workload.packed_parameters:  # each process stacks the experts on the host, before it quantises them
            tensors += count * 2 * workload.copied_parameters
    tensors += workload.checkpoint_bytes + workload.other_weight_bytes
    if flags.device == "cpu" and (layout := workload.layout(math.inf, "cpu", 4, flags, processes)):
        tensors += count * workload.memory(layout, "cpu", 4).peak
    compiling = 0.0 if flags.compile is False else COMPILE_WORKERS * _COMPILE_WORKER_GIB
    return _sized(count * CORES_PER_GPU, count * GIB_PER_GPU, count * (_PROCESS_GIB + compiling), tensors)


def gpu_host(count: int = 1, tensor_bytes: int = 0) -> Host:
    """Returns the host for GPUs that do not train, or whose job is not known yet."""
    return _sized(count * CORES_PER_GPU, count * GIB_PER_GPU, count * _PROCESS_GIB, tensor_bytes)


def cpu_host(tensor_bytes: int = 0) -> Host:
    """Returns the host for a container without a GPU that prepares or exports."""
    return _sized(CPU_HOST.cores, int(CPU_HOST.gib), _PROCESS_GIB, tensor_bytes)


def check_host() -> Host:
    """Returns the host for the GPU check, whose tests and benchmarks load whole models in several processes."""
    return _sized(CORES_PER_GPU, 2 * GIB_PER_GPU, 2 * _PROCESS_GIB, 0)


def cron_host() -> Host:
    """Returns the host for the container that supervises a campaign."""
    return _sized(1.0, 8, _PROCESS_GIB, 0)


def host_environment() -> dict[str, str]:
    """Returns the user's memory override, if any, which each container of a job needs in order to price itself."""
    return {HOST_GIB_VARIABLE: str(gib)} if (gib := _least_gib()) else {}


def _sized(cores: float, usual_gib: int, programs_gib: float, tensor_bytes: int) -> Host:
    needed = math.ceil(_CONTAINER_GIB + programs_gib + _MARGIN * tensor_bytes / 2**30)
    return Host(cores, max(usual_gib, needed, _least_gib()))


def _least_gib() -> int:
    value = os.environ.get(HOST_GIB_VARIABLE) or "0"
    if not (value.isascii() and value.isdecimal() and len(value) <= 4):
        raise InputError(f"{HOST_GIB_VARIABLE} is {value!r}. Give whole GiB of memory, such as 64.")
    return int(value)
