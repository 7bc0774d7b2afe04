"""Building and loading the C++ back end, and the parts of torch.cuda that a CPU-only build lacks."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import filelock


class Model(NamedTuple):
    name: str
    capability: tuple[int, int]
    gib: float
    gigabytes_per_second: int


MODELS = {
    "T4": Model("Tesla T4", (7, 5), 14.5, 320),
    "L4": Model("NVIDIA L4", (8, 9), 22, 300),
    "A100": Model("NVIDIA A100-SXM4-40GB", (8, 0), 39, 1600),
    "H100": Model("NVIDIA H100 80GB HBM3", (9, 0), 79, 3350),
}


class NoSimulation(Exception):
    """This machine or this build of torch cannot have a simulated card."""


class Registers(ctypes.Structure):
    """What Python and device.cpp share. The allocation whose count is `failing_allocation` runs out of memory."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for names in (
            ("capacity", "in_use", "peak", "allocations", "failing_allocation", "synchronisations", "sync_debug_mode"),
            ("has_bf16", "inside_kernel"),
        )
        for name in names
    )


class Card:
    def __init__(self, registers):
        self.registers = registers
        self.attention_calls = []
        """The back end and the shape of the queries, for each call."""
        self.replays = 0
        """Of CUDA graphs."""
        self.capturing = False

    def become(self, model, gib=None):
        """Change into another model, with clean counters. Tensors stay where they are."""
        self.model, registers = MODELS[model], self.registers
        registers.capacity = int((gib or self.model.gib) * 2**30)
        registers.has_bf16, registers.peak = self.model.capability >= (8, 0), registers.in_use
        registers.failing_allocation = registers.synchronisations = registers.sync_debug_mode = 0
        self.attention_calls.clear()
        self.replays = 0

    def fail_allocation(self, number):
        """Have the allocation that is `number` from now run out of memory, once."""
        self.registers.failing_allocation = self.registers.allocations + number

    @contextlib.contextmanager
    def inside_kernel(self):
        """What Python does here stands for one kernel, so it takes no card memory and never makes the host wait."""
        self.registers.inside_kernel += 1
        try:
            yield
        finally:
            self.registers.inside_kernel -= 1


_cards = []


def plugged_in():
    """This process's simulated card, or None."""
    return _cards[0] if _cards else None


def plug_in(model="L4", gib=None):
    if "torch" in sys.modules:
        raise RuntimeError("The simulated card must be plugged in before torch is imported.")
    library = ctypes.CDLL(str(_built()))
    _cards.append(card := Card(Registers.in_dll(library, "registers")))
    card.become(model, gib)
    _complete_torch_cuda(card, library)

    from tests.standins.simulated_cuda import graphs, kernels

    kernels.register(card)
    graphs.register(card)
    return card


def _built():
    """torch.utils.cpp_extension is of no use here, because it imports torch."""
    source, torch_folder = Path(__file__).with_name("device.cpp"), Path(importlib.util.find_spec("torch").origin).parent
    if sys.platform != "linux" or not shutil.which("g++"):
        raise NoSimulation("The simulated card needs Linux and g++.")
    if any(torch_folder.glob("lib/libtorch_cuda*")):
        raise NoSimulation("The simulated card needs a CPU-only build of torch, and this one is built for CUDA.")
    inputs = source.read_bytes() + bytes(torch_folder) + (torch_folder / "version.py").read_bytes()
    library = source.parent / "__pycache__" / f"device-{hashlib.sha256(inputs).hexdigest()[:12]}.so"
    library.parent.mkdir(exist_ok=True)
    with filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            print("Compiling the simulated card, which takes about a minute, once.", file=sys.stderr)
            linking = [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
            command = ["g++", "-std=c++20", "-O1", "-fPIC", "-shared", f"-I{torch_folder}/include", source, *linking]
            subprocess.run([*command, "-o", unfinished := library.with_suffix(".part")], check=True)
            unfinished.rename(library)
    return library


def _complete_torch_cuda(card, library):
    import torch

    registers, cuda = card.registers, torch.cuda
    generator = torch.Generator("cuda")
    library.adopt_default_generator(ctypes.c_void_p(generator._cdata))

    def properties(device=None):
        (major, minor), memory = card.model.capability, registers.capacity
        bus = {"memory_bus_width": 4000, "memory_clock_rate": 1000 * card.model.gigabytes_per_second}
        return SimpleNamespace(
            name=card.model.name, major=major, minor=minor, total_memory=memory, multi_processor_count=64, **bus
        )

    def statistics(device):
        counted = {"all": {"current": registers.in_use, "peak": registers.peak}}
        return {f"{kind}_bytes": counted for kind in ("active", "allocated", "reserved")}

    def synchronise():
        registers.synchronisations += 1

    class OnlyStream(torch.Stream):
        cuda_stream = 0

        def __new__(cls, *arguments, **options):
            return torch.Stream.__new__(cls, "cuda")

    native = torch._C
    native._cuda_getDeviceCount = cuda.device_count = lambda: 1
    native._cuda_getDevice = native._cuda_getCurrentRawStream = lambda *_: 0
    native._cuda_setDevice = native._cuda_setStream = native._cuda_emptyCache = lambda *_, **__: None
    native._cuda_synchronize, native._cuda_memoryStats = synchronise, statistics
    native._cuda_resetPeakMemoryStats = lambda device: setattr(registers, "peak", registers.in_use)
    native._cuda_get_sync_debug_mode = lambda: registers.sync_debug_mode
    native._cuda_set_sync_debug_mode = functools.partial(setattr, registers, "sync_debug_mode")
    cuda._initialized, cuda.default_generators, cuda.get_device_properties = True, (generator,), properties
    cuda._exchange_device, cuda._maybe_exchange_device = lambda device: 0, lambda device: 0  # Dynamo needs two
    cuda.Stream = cuda.current_stream = cuda.default_stream = OnlyStream
    cuda.is_current_stream_capturing = lambda: card.capturing
    cuda.mem_get_info = lambda device=None: (registers.capacity - registers.in_use, registers.capacity)

    def storage(cls, *arguments, device=None, **options):
        """copy.deepcopy asks for one on the card."""
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(arguments or 0, dtype=torch.uint8, device=device).untyped_storage()
        return native.StorageBase.__new__(cls, *arguments, **options | ({} if device is None else {"device": device}))

    torch.UntypedStorage.__new__ = staticmethod(storage)
    # Inductor would generate Triton for the card. Dynamo and AOTAutograd run as usual, and their graph runs unfused.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
