"""95% percentile bootstrap intervals. Whole samples are resampled, as their frames correlate."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 2000
PERCENTILES = (2.5, 97.5)


class Estimate(NamedTuple):
    """A statistic, its 95% interval and the number of samples behind it."""

    value: float
    interval: tuple[float, float] | None  # None with fewer than two samples
    samples: int


def estimate_by_bootstrap(
    statistic: Callable[[np.ndarray], float],
    sample_count: int,
    resample_count: int = RESAMPLE_COUNT,
) -> Estimate:
    """Estimates `statistic`, a function of an array of sample indices, with a fixed seed."""
    value = float(statistic(np.arange(sample_count)))
    if sample_count < 2:
        return Estimate(value, None, sample_count)
    rng = np.random.default_rng(0)
    statistics = [
        statistic(rng.integers(sample_count, size=sample_count)) for _ in range(resample_count)
    ]
    low, high = np.percentile(statistics, PERCENTILES).tolist()
    return Estimate(value, (low, high), sample_count)


def estimate_mean(samples: Sequence[ArrayLike] | np.ndarray) -> Estimate:
    """Estimates the mean of all values in `samples`, each of which has one value or several.

    NaN values are ignored. If there are no others, the result is NaN, from 0 samples.
    """
    rows = [np.asarray(sample, np.float64) for sample in samples]
    totals = np.array([np.nansum(row) for row in rows])
    counts = np.array([np.count_nonzero(~np.isnan(row)) for row in rows], int)
    totals, counts = totals[counts > 0], counts[counts > 0]
    if not len(counts):
        return Estimate(np.nan, None, 0)
    return estimate_by_bootstrap(
        lambda indices: totals[indices].sum() / counts[indices].sum(), len(counts)
    )
