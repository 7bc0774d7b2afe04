"""What answering a file of prompts would take on each GPU. Like those of training, the speeds are assumptions."""

from staticfire.config.console import table
from staticfire.config.results import Record
from staticfire.costs.host import gpu_host
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.plan import PRODUCT_EFFICIENCY, Range, span
from staticfire.costs.prices import Gpu, Prices

# As (optimistic, pessimistic).
_BANDWIDTH_EFFICIENCY = (0.8, 0.5)
_HOST_SECONDS_PER_PASS = (0.005, 0.030)  # a pass that also reads a prompt is no CUDA graph
_SHARE_OF_SLOTS_IN_USE = (0.9, 0.5)


class AnsweringWork(Record):
    parameters: int
    cached_values: int
    """The numbers that the KV cache holds for each token."""
    prompts: int
    prompt_tokens: int
    new_tokens: int
    slots: int


class AnsweringPlan(Record):
    gpu: str
    hours: Range | None = None
    """This is None if the model does not fit."""
    usd: Range | None = None


def answering_plans(work: AnsweringWork, prices: Prices, asked: str | None) -> list[AnsweringPlan]:
    return [_plan(work, gpu, prices) for gpu in prices.gpus.values() if gpu.always_listed or gpu.name == asked]


def _plan(work: AnsweringWork, gpu: Gpu, prices: Prices) -> AnsweringPlan:
    row_bytes = 2 * work.cached_values * (work.prompt_tokens + work.new_tokens) / work.prompts
    fitting = int(0.6 * (gpu.usable_gib * 2**30 - 2 * work.parameters) / row_bytes)
    if (slots := min(work.slots, work.prompts, fitting)) < 1:
        return AnsweringPlan(gpu=gpu.name)

    def seconds(case: int) -> float:
        passes = work.new_tokens / max(slots * _SHARE_OF_SLOTS_IN_USE[case], 1)
        reading = (2 * work.parameters + slots * row_bytes) / (gpu.gb_per_second * 1e9 * _BANDWIDTH_EFFICIENCY[case])
        products = (
            2
            * work.parameters
            * (work.prompt_tokens + work.new_tokens)
            / (gpu.tflops * 1e12 * PRODUCT_EFFICIENCY[case])
        )
        return 2 * STARTUP_SECONDS + products + passes * max(reading, _HOST_SECONDS_PER_PASS[case])

    rate = prices.usd_per_second(gpu.name, host=gpu_host())
    low, high = seconds(0), seconds(1)
    return AnsweringPlan(gpu=gpu.name, hours=(low / 3600, high / 3600), usd=(low * rate, high * rate))


def answering_table(plans: list[AnsweringPlan]) -> list[str]:
    rows = [
        [each.gpu, *((span(each.hours), span(each.usd)) if each.hours and each.usd else ("does not fit", "-"))]
        for each in plans
    ]
    return table(["GPU", "Hours", "USD"], rows)
