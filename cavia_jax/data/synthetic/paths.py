"""Smooth random camera paths from a shared start, which together cover every preset."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cavia_jax.cameras.moves import CONTROLS, controls_to_camera
from cavia_jax.cameras.path import get_center_crop_matrix
from cavia_jax.data.clip import SPLITS

# The maximum of each control: slightly above the presets' default amounts.
MAX_CONTROL_VALUES = {
    "pan": 23.0,
    "tilt": 17.0,
    "roll": 23.0,
    "truck": 1.15,
    "pedestal": 0.7,
    "dolly": 1.15,
    "zoom": 0.7,
    "orbit": 23.0,
    "arc": 17.0,
}
# The probabilities that zero (a static camera), one, two or three controls change at once.
ACTIVE_COUNT_PROBABILITIES = (0.04, 0.41, 0.35, 0.2)


def sample_paths(
    key: Array,
    views: int,
    frames: int,
    size: tuple[int, int],
    winding_probability: float = 0.5,
    view_correlation: float = 0.0,
    control_scale: float = 1.0,
) -> tuple[Array, Array]:
    """Samples random camera paths that start at the identity.

    Args:
        key: a JAX random key.
        views: the number of paths, V.
        frames: the number of cameras in each, F.
        size: the (height, width) that the intrinsics describe.
        winding_probability: the probability that a path oscillates instead of moving linearly.
        view_correlation: the probability that a view roughly follows the first view.
        control_scale: multiplies every move.

    Returns:
        Poses [V, F, 4, 4] and normalised intrinsics [V, F, 3, 3].
    """
    draws = jax.random.uniform(key, (9, views, 1, len(CONTROLS)))
    order, sign, amount = draws[:3]  # each per view and control
    # Each of these has one value per view.
    count_draw, winding_draw, correlation_draw, independence, *_ = jnp.moveaxis(
        draws[3, ..., None], 2, 0
    )
    active_count = (count_draw > np.cumsum(ACTIVE_COUNT_PROBABILITIES)[:-1]).sum(-1, keepdims=True)
    active_mask = order.argsort(-1).argsort(-1) < active_count

    # Some paths are linear; the others add sine waves, and so swing, spiral or return.
    time = jnp.linspace(0, 1, frames)[:, None]
    waves = [jnp.sin(cycles * jnp.pi * time) / cycles**0.5 for cycles in (1, 2, 3, 4)]
    winding = sum(
        (2 * draw - 1) * wave for draw, wave in zip(draws[4:], [time, *waves], strict=True)
    )
    # Without the barrier, XLA spends minutes fusing the generator into this reduction on a GPU.
    peak = jax.lax.optimization_barrier(jnp.abs(winding).max(1, keepdims=True))
    profile = jnp.where(winding_draw < 1 - winding_probability, time, winding / (peak + 1e-6))

    # Combined moves are each smaller, which keeps the camera off the floor and out of the shapes.
    amplitude = (
        jnp.sign(sign - 0.5) * (0.4 + 0.6 * amount**0.5) * jnp.maximum(active_count, 1) ** -0.3
    )
    max_values = np.array([control_scale * MAX_CONTROL_VALUES[name] for name in CONTROLS])
    controls = active_mask * amplitude * profile * max_values
    if view_correlation:
        correlated = (1 - 0.5 * independence) * controls[:1] + 0.5 * independence * controls
        controls = jnp.where(correlation_draw < view_correlation, correlated, controls)
    with jax.default_matmul_precision("highest"):
        poses, intrinsics = controls_to_camera(controls)
        return poses, jnp.matmul(get_center_crop_matrix(1.0, size), intrinsics)


def derive_sample_keys(sample_index: int | Array, seed: int, split: str) -> Array:
    """Returns two keys for sample `sample_index`: that of its scene and that of its paths."""
    key = jax.random.fold_in(jax.random.key(seed), SPLITS.index(split))
    return jax.random.split(jax.random.fold_in(key, sample_index))
