"""This module runs `make gpu-check` on a GPU rented from Modal, under a cost cap."""

import json
import uuid
from pathlib import Path

from staticfire.cloud.calls import Answer, Backend, Job, until_cuda_starts
from staticfire.cloud.conductor import only_once
from staticfire.cloud.modal_backend import ModalBackend
from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.host import check_host
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import Prices, gpu_name
from staticfire.runs.results import remember_check
from staticfire.train.rented_gpu import rented_device
from staticfire_images import IN_A_CHECKOUT


def launch_check(backend: ModalBackend, gpu: str, max_usd: float, device: str, out: Path) -> Result:
    if not IN_A_CHECKOUT:
        raise InputError("gpu_check runs the project's tests, so it needs a checkout. Clone one, and run it there.")
    rate = Prices.load().usd_per_second(gpu := gpu_name(gpu), host=check_host())
    seconds = min(max_usd / rate - 2 * STARTUP_SECONDS, 2 * 3600)
    if not seconds >= 300:
        raise InputError(f"--max-usd {max_usd:g} is too little for {gpu}. Give {420 * rate + 0.005:.2f} or more.")
    say(f"Checking {gpu} for {seconds:.0f} seconds at most, within {max_usd:g} USD.")

    def check(_: int, timeout: int) -> Answer:
        options = {"gpu": gpu, "timeout": timeout, **check_host().options()}
        function = backend.functions["check_on_gpu"].with_options(**options)
        too_slow = f"The check did not finish in {timeout} seconds. Its log shows how far it came."
        return backend.follow(lambda: function.spawn(uuid.uuid4().hex, device, timeout).object_id, too_slow)

    report = until_cuda_starts(int(seconds), check).result
    assert report
    if not report.error:
        out.write_text(json.dumps(report.as_json(), indent=2))
        remember_check(report.as_json(), Workspace())
    return report


def run_check(backend: Backend, launch: str, device: str, timeout: int) -> Json:
    """Runs the check, and ends it before the call's `timeout`, which would lose the results so far."""
    from benchmarks.gpu_check import gpu_check

    def check() -> Answer:
        try:
            return Answer(result=Result(**gpu_check(rented_device(device), seconds=timeout - STARTUP_SECONDS)))
        except InputError as error:
            return Answer(result=Result.of_error(error))

    return only_once(Job(stage="gpu_check", launch=launch, timeout=timeout), backend, check).as_json()
