"""Before a billed GPU container works, it checks here that CUDA starts and that a cluster has RDMA."""

import ctypes

from staticfire.config.errors import RunError
from staticfire.config.flags import F

_VERBS_LIBRARY = "libibverbs.so.1"


class CudaStartError(RuntimeError):
    """The container is at fault and the job is not, so another container may succeed."""

    def after(self, containers: int) -> RunError:
        """Returns the error for a job that gives up after trying so many containers."""
        return RunError(
            f"{self} That makes {containers} container(s) without progress, so the job has stopped. "
            "Launch it again later, or with another --gpu."
        )


def on_cuda(config: F, gpus: int = 1) -> F:
    """Returns the config with the device that `rented_device` gives."""
    return config.model_copy(update={"device": rented_device(config.model_dump()["device"], gpus)})


def rented_device(device: str, gpus: int = 1) -> str:
    """Turns --device auto into cuda, so that nothing falls back to the CPU. Raises if CUDA does not start.

    An explicit --device cpu is left alone.
    """
    if device == "cpu":
        return device
    import torch

    # `is_available` starts the driver, which `device_count` may not. Neither takes memory on a GPU.
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found < gpus:
        raise CudaStartError(f"CUDA did not start in the container: torch finds {found} of its {gpus} GPU(s).")
    return "cuda" if device in ("auto", "cuda:0") else device


def require_rdma() -> None:
    """Raises unless libibverbs finds a device, as NCCL will need. Failing here saves retrying a whole cluster."""
    try:
        verbs = ctypes.CDLL(_VERBS_LIBRARY)
        count = ctypes.c_int(0)
        verbs.ibv_get_device_list(ctypes.byref(count))
        cause = "" if count.value > 0 else "libibverbs finds no device"
    except OSError as error:
        cause = str(error)
    if cause:
        raise RunError(
            f"This cluster has no RDMA: {cause}. Gradients would cross a network that is slow and may be metered, so "
            "nothing was trained. Ask Modal for RDMA clusters, or drop --nodes."
        )
