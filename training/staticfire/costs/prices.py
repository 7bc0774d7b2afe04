"""Modal's GPUs and list prices, and the user's corrections to them."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from staticfire.config.errors import InputError
from staticfire.config.flags import did_you_mean, read_settings

# The least that a job asks for beside each GPU, and the host of the function that waits on it.
CORES_PER_GPU = 2.0
GIB_PER_GPU = 16
CONDUCTOR_CORES = 0.125
CONDUCTOR_GIB = 0.5
LEG_SECONDS = 23 * 3600  # after which a run pauses, and goes on in new containers


@dataclass(frozen=True)
class Gpu:
    name: str
    usd_per_second: float
    usable_gib: float
    tflops: float
    """The dense 16-bit peak."""
    gb_per_second: float
    most_in_a_container: int = 8
    always_listed: bool = True


@dataclass(frozen=True)
class Host:
    """The physical cores and the memory of one container."""

    cores: float
    gib: float

    def options(self) -> dict[str, Any]:
        """Returns a Modal function's options. The limits equal the requests, because use beyond a request is billed."""
        return {"cpu": (self.cores, self.cores), "memory": (round(self.gib * 1024),) * 2}

    def __str__(self) -> str:
        return f"{self.cores:g} cores and {self.gib:g} GiB of memory"


CONDUCTOR_HOST = Host(CONDUCTOR_CORES, CONDUCTOR_GIB)

_GPUS = [
    Gpu("T4", 0.000164, 14.5, 65, 320),
    Gpu("L4", 0.000222, 22.0, 121, 300),
    # Modal's A10 may be an A10G, whose 70 TFLOPS are below the A10's 125.
    Gpu("A10", 0.000306, 22.0, 70, 600, most_in_a_container=4),
    Gpu("L40S", 0.000542, 44.0, 362, 864, always_listed=False),
    Gpu("A100", 0.000583, 39.0, 312, 1600),
    Gpu("A100-80GB", 0.000694, 79.0, 312, 2000),
    Gpu("H100", 0.001097, 79.0, 989, 3350),
    Gpu("H200", 0.001261, 139.0, 989, 4800, always_listed=False),
    Gpu("B200", 0.001736, 178.0, 2250, 8000, always_listed=False),
]
_OTHER_NAMES = {"A10G": "A10", "A100-40GB": "A100"}

LIVE_RATES: dict[str, Any] = {}
"""Modal's live rates, in the form of a --prices file, once this process has them. They replace the list prices."""


def gpu_name(value: str) -> str:
    """Returns Modal's spelling of a GPU. Only whole names match, because A10 is a part of A100, and L4 of L40S."""
    name = value.strip().upper()
    name = _OTHER_NAMES.get(name, name)
    known = [gpu.name for gpu in _GPUS]
    if name not in known:
        raise InputError(f"There is no GPU {value!r}.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
    return name


def parse_gpus(value: str) -> tuple[str, int]:
    """Splits A100:4 into its name, which may be auto, and its count."""
    name, colon, count = value.partition(":")
    name = "auto" if name.lower() == "auto" else gpu_name(name)
    most = next((gpu.most_in_a_container for gpu in _GPUS if gpu.name == name), 8)
    if colon and count not in map(str, range(1, most + 1)):
        raise InputError(f"A container has from 1 to {most} of {name}. Write the count as in {name}:2.")
    return name, int(count or 1)


def beside_gpus(count: int) -> dict[str, Any]:
    """Returns the smallest host for this many GPUs, as a Modal function's options."""
    return _smallest_host(count).options()


def _smallest_host(count: int) -> Host:
    return Host(count * CORES_PER_GPU, count * GIB_PER_GPU)


def gpus_label(name: str, count: int) -> str:
    return name if count == 1 else f"{name}:{count}"


def checked_gpus(value: str | None) -> str | None:
    """Validates a --gpu flag, and returns it in Modal's spelling."""
    try:
        return value and gpus_label(*parse_gpus(value))
    except InputError as error:
        raise ValueError(str(error)) from None


@dataclass(frozen=True)
class Prices:
    date: str = "2026-10"
    core: float = 0.0000131
    """USD a second, like all the other prices."""
    gib: float = 0.00000222
    gpus: dict[str, Gpu] = dataclasses.field(default_factory=lambda: {gpu.name: gpu for gpu in _GPUS})

    @classmethod
    def load(cls, path: str | None = None) -> "Prices":
        """Returns the list prices, overridden by the live ones, and then by those of a --prices file."""
        prices = cls()._overridden(LIVE_RATES) if LIVE_RATES else cls()
        return prices._overridden(read_settings(Path(path), "--prices"), path) if path else prices

    def _overridden(self, overrides: Mapping[str, Any], path: str = "") -> "Prices":
        values = dict(overrides)
        gpus = dict(self.gpus)
        date = str(values.pop("date", f"an unstated date, from {Path(path).name}"))
        for name, usd in values.items():
            if type(usd) not in (int, float) or not math.isfinite(usd) or not 0 < usd < 0.05:
                raise InputError(f"--prices {path}: {name} is {usd!r}. Give USD a second, such as 0.000222.")
        core = values.pop("core", self.core)
        gib = values.pop("gib", self.gib)
        for key, usd in values.items():
            gpu = gpus[gpu_name(key.replace("_", "-"))]
            gpus[gpu.name] = dataclasses.replace(gpu, usd_per_second=usd, always_listed=gpu.always_listed or bool(path))
        return Prices(date, core, gib, gpus)

    def usd_per_second(self, gpus: str, nodes: int = 1, host: Host | None = None) -> float:
        """Returns the whole price of a job that trains on, say, A100:4. `host` is by default the smallest."""
        name, count = parse_gpus(gpus)
        node = count * self.gpus[name].usd_per_second + self.host_usd_per_second(host or _smallest_host(count))
        return nodes * node + self.host_usd_per_second(CONDUCTOR_HOST)

    def cpu_usd_per_second(self, host: Host) -> float:
        """Returns the price of a container without a GPU, plus that of the container that waits on it."""
        return self.host_usd_per_second(host) + self.host_usd_per_second(CONDUCTOR_HOST)

    def host_usd_per_second(self, host: Host) -> float:
        return host.cores * self.core + host.gib * self.gib
