"""Computes 95% confidence intervals of means. Shapes: B rows."""

import math

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]


def share_interval(hits_B: NDArray[np.float64]) -> Interval:
    """Returns Wilson's interval for a share of ones among zeros."""
    from scipy import stats

    low, high = stats.binomtest(round(hits_B.sum()), len(hits_B)).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_interval(values_B: NDArray[np.float64]) -> Interval | None:
    """Returns Student's interval, which needs two values."""
    from scipy import stats

    if len(values_B) < 2:
        return None
    half = stats.t.ppf(0.975, len(values_B) - 1) * stats.sem(values_B)
    return float(values_B.mean() - half), float(values_B.mean() + half)


def verdict(interval: Interval | None, higher_is_better: bool = True, scale: float = 1) -> str:
    """Returns a sentence on what the interval of a model's difference from another shows."""
    if not interval:
        return ""
    low, high = (scale * end for end in interval)
    found = "not shown to differ" if low <= 0 <= high else "better" if (low > 0) == higher_is_better else "worse"
    return f" Its 95% interval is {low:+.3g} to {high:+.3g}, so the model is {found}."


def paired_interval(gains_B: NDArray[np.float64], is_binary: bool) -> Interval | None:
    """Returns the interval of a mean paired difference.

    Right-or-wrong scores get Agresti and Min's interval, which holds when few rows differ. scipy lacks it.
    """
    from scipy import stats

    if not is_binary:
        return mean_interval(gains_B)
    better = (gains_B > 0).sum() + 0.5
    worse = (gains_B < 0).sum() + 0.5
    count = len(gains_B) + 2
    middle = (better - worse) / count
    half = stats.norm.ppf(0.975) * math.sqrt(better + worse - count * middle**2) / count
    return max(float(middle - half), -1), min(float(middle + half), 1)
