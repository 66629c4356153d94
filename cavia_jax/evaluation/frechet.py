"""The Fréchet distance between Gaussians fitted to two sets of features."""

from collections.abc import Sequence

import numpy as np

from cavia_jax.evaluation.intervals import Estimate

RESAMPLE_COUNT = 30  # each costs seconds at FID's 2,048 features


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns |μ₁ − μ₂|² + tr(Σ₁ + Σ₂ − 2 √(Σ₁Σ₂)) for features `first` and `second` [N, D].

    The covariances are unbiased.
    """
    (mean_a, root_a), (mean_b, root_b) = _compute_moments(first), _compute_moments(second)
    # With Σ = RᵀR, the trace of the root is the sum of these singular values. Unlike a matrix
    # square root, they stay real and exact where there are fewer samples than features.
    trace_of_root = np.linalg.svd(root_a @ root_b.T, compute_uv=False).sum()
    covariance_term = np.square(root_a).sum() + np.square(root_b).sum() - 2 * trace_of_root
    return max(0.0, float(np.square(mean_a - mean_b).sum() + covariance_term))


def estimate_frechet_distance(
    first: Sequence[np.ndarray], second: Sequence[np.ndarray]
) -> Estimate:
    """Returns the Fréchet distance ± 1.96 bootstrap standard errors.

    `first` and `second` hold the features [N, D] of each sample. Resampling repeats samples, which
    inflates the distance, so a percentile interval would not contain the value.
    """

    def compute_distance(indices: Sequence[int] | np.ndarray) -> float:
        sets = (np.concatenate([features[i] for i in indices]) for features in (first, second))
        return compute_frechet_distance(*sets)

    count = len(first)
    value = compute_distance(range(count))
    if count < 2:
        return Estimate(value, None, count)
    resamples = np.random.default_rng(0).integers(count, size=(RESAMPLE_COUNT, count))
    margin = 1.96 * float(np.std([compute_distance(indices) for indices in resamples], ddof=1))
    return Estimate(value, (max(0.0, value - margin), value + margin), count)


def _compute_moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean of `features` [N, D], and a factor R of at most D rows with Σ = RᵀR."""
    mean = features.mean(axis=0, dtype=np.float64)
    root = features - mean
    root /= np.sqrt(len(features) - 1)
    if len(root) > len(mean):
        variances, axes = np.linalg.eigh(root.T @ root)
        root = (axes * np.sqrt(np.maximum(variances, 0))).T
    return mean, root
