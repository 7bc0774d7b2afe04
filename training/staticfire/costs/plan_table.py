"""The plans for a job as a table, with one row for each GPU."""

from collections.abc import Sequence

from staticfire.config.console import table
from staticfire.costs.plan import Plan, Range


def plan_table(plans: Sequence[Plan], unit: str = "token") -> list[str]:
    bought = any(plan.parameters for plan in plans)
    header = ["GPU", "Fits", "Micro-batch", "Peak GiB", "Utilisation"]
    header += [*["Parameters", f"{unit.capitalize()}s", "Passes"] * bought, "Hours", "USD", ""]
    rows = [_row(plan, bought) for plan in plans]
    return table(header, [row + ["-"] * (len(header) - len(row) - 1) + [""] * (len(row) < len(header)) for row in rows])


def _row(plan: Plan, bought: bool) -> list[str]:
    memory = f"{plan.peak_gib:.1f} of {plan.usable_gib:g}"
    if not (plan.utilisation and plan.hours and plan.usd):
        return [plan.gpu, "no", "-", memory]
    if bought and not plan.tokens:
        return [plan.gpu, "yes", "-", memory, "too dear to start"]
    size = f"{plan.micro_batch_tokens:,} tokens" if plan.micro_batch_tokens else str(plan.micro_batch)
    passes = "-" if plan.passes is None else f"{plan.passes:,.0f}" if plan.passes >= 100 else f"{plan.passes:.2g}"
    return [
        *(plan.gpu, "yes", size + ", recomputing" * plan.grad_ckpt + ", FSDP2" * plan.fsdp, memory),
        f"{plan.utilisation[0]:.0%}-{plan.utilisation[1]:.0%} {plan.basis}",
        *[_short(plan.parameters or 0), _short(plan.tokens or 0), passes] * bought,
        *(_span(plan.hours), _span(plan.usd)),
        ", ".join(
            ["cheapest"] * plan.cheapest + ["fastest"] * plan.fastest + ["best value"] * (bought and plan.best_value)
        ),
    ]


def _span(ends: Range) -> str:
    return "-".join(dict.fromkeys(f"{end:,.2f}" for end in ends))


def _short(count: int) -> str:
    """As flags take it: 110M."""
    rounded = float(f"{count:.3g}")
    size, letter = next(
        (each for each in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")) if rounded >= each[0]), (1, "")
    )
    return f"{rounded / size:g}{letter}"
