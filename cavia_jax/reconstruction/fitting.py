"""Fits Gaussians by gradient descent, one frame per step, and renders the result."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from cavia_jax.cameras import Cameras
from cavia_jax.errors import CaviaError
from cavia_jax.reconstruction import rasteriser
from cavia_jax.reconstruction.gaussians import Gaussians

# Adam's initial learning rates. That of the centres is in pixels at the typical depth.
LEARNING_RATES = {
    "centers": 0.4,
    "log_scales": 0.06,
    "quaternions": 0.02,
    "logit_opacities": 0.2,
    "colors": 0.015,
}
FINAL_RATE_FRACTION = 0.05  # of the initial learning rates
CAPACITY_FACTOR = 1.3  # spare capacity, since exceeding it forces a recompilation

_adam = optax.scale_by_adam(b2=0.99, eps=1e-12)


def fit_gaussians(
    scene: Gaussians,
    frames: np.ndarray,
    cameras: Cameras,
    step_count: int,
    seed: int = 0,
    progress: Callable[[], object] = lambda: None,
) -> Gaussians:
    """Optimises `scene` for the mean absolute error on uint8 `frames` [N, H, W, 3].

    Args:
        scene: the initial Gaussians.
        frames: the target images.
        cameras: one for each frame, in units of the typical depth.
        step_count: the number of Adam steps, each on one frame.
        seed: seeds the frame order and the backgrounds.
        progress: called after each step.
    """
    rng = np.random.default_rng(seed)
    size = frames.shape[1:3]
    poses, intrinsics = _to_float32_matrices(cameras)
    pixel_size = float(1 / np.median(intrinsics[:, 0, 0] * size[1]))
    rates = LEARNING_RATES | {"centers": LEARNING_RATES["centers"] * pixel_size}
    capacity = round(CAPACITY_FACTOR * _compute_capacity(scene, cameras, size))
    state = scene, _adam.init(scene)
    order = np.concatenate(
        [rng.permutation(len(frames)) for _ in range(step_count // len(frames) + 1)]
    )
    for step, index in enumerate(order[:step_count]):
        step_rates = {
            name: rate * FINAL_RATE_FRACTION ** (step / step_count) for name, rate in rates.items()
        }
        # A random background is visible through every gap, so the loss closes the gaps.
        inputs = (
            frames[index],
            poses[index],
            intrinsics[index],
            rng.random(3, np.float32),
            step_rates,
        )
        new_state, overlap_count = _train_step(*state, *inputs, capacity)
        if overlap_count > capacity:
            capacity = round(CAPACITY_FACTOR * int(overlap_count))
            new_state, _ = _train_step(*state, *inputs, capacity)
        state = new_state
        progress()
    scene = jax.device_get(state[0])
    if not all(np.isfinite(values).all() for values in scene):
        raise CaviaError("The fit diverged. Check that the cameras belong to the frames.")
    return scene


def render_video(scene: Gaussians, cameras: Cameras, size: tuple[int, int]) -> np.ndarray:
    """Renders `scene` from `cameras` on black, as uint8 [F, H, W, 3] of `size` (H, W)."""
    capacity = _compute_capacity(scene, cameras, size)
    views = zip(*_to_float32_matrices(cameras), strict=True)
    return np.stack([_render_frame(scene, *view, size, capacity) for view in views])


def _to_float32_matrices(cameras: Cameras) -> tuple[np.ndarray, np.ndarray]:
    return cameras.camera_to_world.astype(np.float32), cameras.intrinsics.astype(np.float32)


def _compute_capacity(scene: Gaussians, cameras: Cameras, size: tuple[int, int]) -> int:
    """Returns a rasteriser capacity that suffices for `scene` from all `cameras`."""
    views = zip(*_to_float32_matrices(cameras), strict=True)
    # The margin covers rounding, which may differ between this count and the render's.
    return rasteriser.CHUNK_SIZE**2 + max(
        int(rasteriser.count_overlaps(scene, *view, size)) for view in views
    )


@partial(jax.jit, static_argnames=("size", "capacity"))
def _render_frame(
    scene: Gaussians, pose: Array, intrinsics: Array, size: tuple[int, int], capacity: int
) -> Array:
    image, _ = rasteriser.render_gaussians(
        scene, pose, intrinsics, jnp.zeros(3), size=size, capacity=capacity
    )
    return jnp.rint(255 * jnp.clip(image, 0, 1)).astype(jnp.uint8)


@partial(jax.jit, static_argnames="capacity")
def _train_step(
    scene: Gaussians,
    optimizer_state: optax.OptState,
    frame: Array,
    pose: Array,
    intrinsics: Array,
    background: Array,
    rates: dict[str, Array],
    capacity: int,
) -> tuple[tuple[Gaussians, optax.OptState], Array]:
    """Returns the scene and optimiser state after one Adam step on `frame`, and the overlap count.

    The update is invalid if that count exceeds `capacity`.
    """

    def compute_loss(scene: Gaussians) -> tuple[Array, Array]:
        size = frame.shape[0], frame.shape[1]
        image, overlap_count = rasteriser.render_gaussians(
            scene, pose, intrinsics, background, size=size, capacity=capacity
        )
        return jnp.abs(image - frame / 255).mean(), overlap_count

    gradients, overlap_count = jax.grad(compute_loss, has_aux=True)(scene)
    updates, optimizer_state = _adam.update(gradients, optimizer_state)
    scene = jax.tree.map(
        lambda x, update, rate: x - rate * update, scene, updates, Gaussians(**rates)
    )
    return (scene._replace(colors=jnp.clip(scene.colors, 0, 1)), optimizer_state), overlap_count
