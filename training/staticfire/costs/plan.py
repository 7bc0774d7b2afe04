"""What a job would take on each GPU in memory, time and money, and the table that shows it."""

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from staticfire.config.console import table
from staticfire.config.storage import Json
from staticfire.costs.host import HostWeights, training_host
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.prices import LEG_SECONDS, Gpu, Host, Prices, gpus_label, parse_gpus
from staticfire.engine.flags import RunFlags
from staticfire.engine.workload import PACKED_BYTES, Layout, Memory, Workload, leanest

Range = tuple[float, float]

# Assumptions, as (optimistic, pessimistic). None has been measured on a GPU.
PRODUCT_EFFICIENCY = (0.65, 0.40)
_PASSES_OVER_ACTIVATIONS = (4, 8)
_HOST_SECONDS_PER_PASS = (0.010, 0.030)  # a small model waits for Python, whatever the GPU
_LINK_SHARE_OF_BANDWIDTH = (0.1, 0.02)  # between GPUs, against a GPU's own memory
_BESIDES_STEPS = (1.01, 1.05)  # evaluations and checkpoints
_MEASURED_MARGIN = (0.9, 1.15)

_DEVICE_NAMES = {
    "T4": r"T4",
    "L4": r"L4",
    "A10": r"A10G?",
    "L40S": r"L40S",
    "A100": r"A100.*40GB",
    "A100-80GB": r"A100.*80GB",
    "H100": r"H100",
    "H200": r"H200",
    "B200": r"B200",
}


def gpu_of_device(device_name: str) -> str | None:
    """Returns the GPU that CUDA's name for a card stands for, if it is one of Modal's."""
    return next((gpu for gpu, pattern in _DEVICE_NAMES.items() if re.search(rf"\b{pattern}\b", device_name)), None)


@dataclass
class Plan:
    gpu: str
    fits: bool
    peak_gib: float
    """The peak memory at `micro_batch`, or at one row if nothing fits."""
    usable_gib: float
    usd_per_hour: float
    memory: Memory
    micro_batch: int | None = None
    grad_ckpt: bool = False
    fsdp: bool = False
    hours: Range | None = None
    usd: Range | None = None
    tokens_per_second: Range | None = None
    utilisation: Range | None = None
    basis: str | None = None
    """"assumed", or "measured" by an earlier run."""
    cheapest: bool = False
    fastest: bool = False
    command: str | None = None
    host: Host | None = None
    """What each machine asks for beside its GPUs. `usd_per_hour` includes it."""
    micro_batch_tokens: int | None = None
    """If set, a micro-batch is filled up to this many tokens, whatever the number of rows."""
    best_value: bool = False
    """Whether --gpu auto takes it."""
    parameters: int | None = None
    """The model size that --budget or --hours buys, if that sets the target. So too for `tokens` and `passes`."""
    tokens: int | None = None
    passes: float | None = None

    @property
    def speed(self) -> float:
        """Returns the midpoint of `tokens_per_second`, or zero if the job does not fit."""
        return sum(self.tokens_per_second or ()) / 2


def make_plans(
    workload: Workload,
    steps: int | None,
    flags: RunFlags,
    prices: Prices,
    speeds: Sequence[Json] = (),
    weights: HostWeights = "drawn",
) -> list[Plan]:
    """Plans `steps` more steps on each GPU, or --hours if there is no target. `speeds` are from earlier results."""
    asked, count = parse_gpus(flags.gpu or "auto")
    plans = [
        plan_for(
            workload, steps, flags.model_copy(update={"gpu": gpus_label(gpu.name, count)}), prices, speeds, weights
        )
        for gpu in prices.gpus.values()
        if (gpu.always_listed or gpu.name == asked) and count <= gpu.most_in_a_container
    ]
    if fitting := [plan for plan in plans if plan.fits]:
        (best := min(fitting, key=lambda plan: sum(plan.usd or ()))).cheapest = True
        max(fitting, key=lambda plan: plan.speed).fastest = True
        if steps is None:  # the most tokens for a dollar
            best = min(fitting, key=lambda plan: plan.usd_per_hour / plan.speed)
        best.best_value = True
    return plans


def item_bytes(flags: RunFlags) -> int:
    return 4 if flags.precision == "fp32" else 2


def seconds_at_least(workload: Workload, steps: int | None, device_name: str) -> float:
    """Returns the optimistic time of these steps on one card. A card that is not in the table counts as an A100."""
    gpu = Prices().gpus[gpu_of_device(device_name) or "A100"]
    return math.inf if steps is None else steps * _assumed_step_seconds(workload, gpu, Layout(workload.batch), 2)[0]


def plan_for(
    workload: Workload,
    steps: int | None,
    flags: RunFlags,
    prices: Prices,
    speeds: Sequence[Json] = (),
    weights: HostWeights = "drawn",
) -> Plan:
    """Plans the job on the GPU that the flags name. The arguments are those of `make_plans`."""
    name, count = parse_gpus(str(flags.gpu))
    gpu = prices.gpus[name]
    label = gpus_label(name, count)
    processes = count * flags.nodes
    size = item_bytes(flags)
    layout = workload.layout(gpu.usable_gib * 2**30, "cuda", size, flags, processes)
    memory = workload.memory(layout or leanest(flags, processes), "cuda", size)
    host = training_host(workload, flags, gpu, count, weights)
    rate = 3600 * prices.usd_per_second(label, flags.nodes, host)
    plan = Plan(label, bool(layout), round(memory.peak / 2**30, 2), gpu.usable_gib, rate, memory, host=host)
    if not layout:
        return plan
    plan.micro_batch = layout.micro_batch
    plan.grad_ckpt = layout.grad_ckpt
    plan.fsdp = layout.sharded
    plan.micro_batch_tokens = layout.tokens
    measured = _measured_step_seconds(workload, gpu, processes, speeds)
    fast, slow = measured or _assumed_step_seconds(workload, gpu, layout, size)
    plan.basis = "measured" if measured else "assumed"
    plan.tokens_per_second = workload.tokens_per_step / slow, workload.tokens_per_step / fast
    at_peak = workload.tokens_per_step * workload.flops_per_token / (processes * gpu.tflops * 1e12)
    plan.utilisation = at_peak / slow, at_peak / fast
    low = high = flags.hours or 0.0
    if steps is not None:
        low = steps * fast * _BESIDES_STEPS[0] / 3600
        high = steps * slow * _BESIDES_STEPS[1] / 3600
    low, high = (hours + (1 + hours * 3600 // LEG_SECONDS) * STARTUP_SECONDS / 3600 for hours in (low, high))
    plan.hours = (low, high)
    plan.usd = (low * rate, high * rate)
    return plan


def _assumed_step_seconds(workload: Workload, gpu: Gpu, layout: Layout, size: int) -> Range:
    row = (workload.packed and workload.row_tokens) or workload.seq_len
    rows = max(int(layout.tokens // row), 1) if layout.tokens else layout.micro_batch
    passes = -(-workload.batch // (rows * layout.processes))
    tokens = -(-workload.batch // layout.processes) * row * (4 / 3 if layout.grad_ckpt else 1)
    peak = gpu.tflops * 1e12 / (1 if size == 2 else 8)  # fp32 does without the tensor cores
    # DDP exchanges the gradients once. FSDP2 gathers twice and scatters once in every pass.
    gathered = workload.parameters - workload.packed_parameters
    exchanged = 12 * gathered * passes if layout.sharded else 8 * workload.trained_parameters
    if layout.processes <= 1:
        exchanged = 0
    # A matrix in 4 bits is unpacked for each product, and a stack of experts is read and written to add its adapter.
    rebuilt = (PACKED_BYTES + size) * workload.packed_parameters + 2 * size * workload.copied_parameters
    rebuilt *= passes * (workload.serial_passes + 1 + layout.grad_ckpt)

    def seconds(case: int) -> float:
        products = tokens * workload.flops_per_token / (peak * PRODUCT_EFFICIENCY[case])
        traffic = tokens * workload.saved_bytes_per_token[size] * _PASSES_OVER_ACTIVATIONS[case] + rebuilt
        link = gpu.gb_per_second * 1e9 * _LINK_SHARE_OF_BANDWIDTH[case]
        on_device = products + traffic / (gpu.gb_per_second * 1e9) + exchanged / link
        return max(on_device, passes * workload.serial_passes * _HOST_SECONDS_PER_PASS[case])

    return seconds(0), seconds(1)


def _measured_step_seconds(workload: Workload, gpu: Gpu, processes: int, speeds: Sequence[Json]) -> Range | None:
    """Estimates a step's time from runs on this GPU whose FLOPs a token and tokens a step are within 2x of ours."""
    rates = [
        speed["tokens_per_second"] * speed["flops_per_token"]
        for speed in speeds
        if gpu_of_device(speed["device"]) == gpu.name
        and speed["processes"] == processes
        and 0.5 <= speed["flops_per_token"] / workload.flops_per_token <= 2
        and 0.5 <= min(speed["tokens_per_step"], 65_536) / min(workload.tokens_per_step, 65_536) <= 2
    ]
    if not rates:
        return None
    seconds = workload.tokens_per_step * workload.flops_per_token / statistics.median(rates)
    return seconds * _MEASURED_MARGIN[0], seconds * _MEASURED_MARGIN[1]


def plan_table(plans: Sequence[Plan], unit: str = "token") -> list[str]:
    bought = any(plan.parameters for plan in plans)
    header = ["GPU", "Fits", "Micro-batch", "Peak GiB", "Utilisation"]
    header += [*(["Parameters", f"{unit.capitalize()}s", "Passes"] if bought else []), "Hours", "USD", ""]
    rows = [_row(plan, bought) for plan in plans]
    return table(
        header, [row + ["-"] * (len(header) - len(row) - 1) + ([""] if len(row) < len(header) else []) for row in rows]
    )


def _row(plan: Plan, bought: bool) -> list[str]:
    memory = f"{plan.peak_gib:.1f} of {plan.usable_gib:g}"
    if not (plan.utilisation and plan.hours and plan.usd):
        return [plan.gpu, "no", "-", memory]
    if bought and not plan.tokens:
        return [plan.gpu, "yes", "-", memory, "too dear to start"]
    size = f"{plan.micro_batch_tokens:,} tokens" if plan.micro_batch_tokens else str(plan.micro_batch)
    passes = "-" if plan.passes is None else f"{plan.passes:,.0f}" if plan.passes >= 100 else f"{plan.passes:.2g}"
    return [
        *(
            plan.gpu,
            "yes",
            size + (", recomputing" if plan.grad_ckpt else "") + (", FSDP2" if plan.fsdp else ""),
            memory,
        ),
        f"{plan.utilisation[0]:.0%}-{plan.utilisation[1]:.0%} {plan.basis}",
        *([_short(plan.parameters or 0), _short(plan.tokens or 0), passes] if bought else []),
        *(span(plan.hours), span(plan.usd)),
        ", ".join(
            (["cheapest"] if plan.cheapest else [])
            + (["fastest"] if plan.fastest else [])
            + (["best value"] if bought and plan.best_value else [])
        ),
    ]


def span(ends: Range) -> str:
    return "-".join(dict.fromkeys(f"{end:,.2f}" for end in ends))


def _short(count: int) -> str:
    """Formats a count as flags take it, such as 110M."""
    rounded = float(f"{count:.3g}")
    size, letter = next(
        (each for each in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")) if rounded >= each[0]), (1, "")
    )
    return f"{rounded / size:g}{letter}"
