"""Camera rays and pose vectors, which condition the model."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def compute_ray_directions(
    camera_to_world: Float[Array, "*cameras 4 4"],
    intrinsics: Float[Array, "*cameras 3 3"],
    height: int,
    width: int,
) -> Float[Array, "*cameras height width 3"]:
    """Returns world-space unit rays R·K⁻¹·p through the cell centres of a height × width grid."""
    grid_intrinsics = intrinsics[..., None, None, :, :]
    v = (jnp.arange(height)[:, None] + 0.5) / height
    u = (jnp.arange(width) + 0.5) / width
    y = (v - grid_intrinsics[..., 1, 2]) / grid_intrinsics[..., 1, 1]
    fx, skew, cx = (grid_intrinsics[..., 0, column] for column in range(3))
    x = (u - cx - skew * y) / fx
    # Written out, because accelerators multiply matrices at reduced precision.
    axes = camera_to_world[..., None, None, :3, :]
    directions = x[..., None] * axes[..., 0] + y[..., None] * axes[..., 1] + axes[..., 2]
    # Not jnp.linalg.norm: XLA takes minutes to tile a reduction with this many axes for a GPU.
    return directions / jnp.sqrt(x**2 + y**2 + 1)[..., None]


def compute_plucker_rays(
    camera_to_world: Float[Array, "*cameras 4 4"],
    intrinsics: Float[Array, "*cameras 3 3"],
    height: int,
    width: int,
) -> Float[Array, "*cameras height width 6"]:
    """Returns the Plücker coordinates (d, o × d) of the rays of `compute_ray_directions`."""
    directions = compute_ray_directions(camera_to_world, intrinsics, height, width)
    origins = camera_to_world[..., None, None, :3, 3]
    return jnp.concatenate([directions, jnp.cross(origins, directions)], axis=-1)


def compute_pose_vectors(
    camera_to_world: Float[Array, "*cameras 4 4"], inverse: bool = False
) -> Float[Array, "*cameras 12"]:
    """Flattens each [R|t] row by row. With `inverse`, inverts it first, as MotionCtrl expects."""
    matrix = camera_to_world[..., :3, :]
    if inverse:
        inverse_rotation = matrix[..., :3].swapaxes(-1, -2)
        inverse_translation = -(inverse_rotation * matrix[..., None, :, 3]).sum(-1, keepdims=True)
        matrix = jnp.concatenate([inverse_rotation, inverse_translation], axis=-1)
    return matrix.reshape(*matrix.shape[:-2], 12)
