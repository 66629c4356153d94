"""A scene of 3D Gaussians, its projection into a camera, and its .ply file."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

NEAR_PLANE = 0.05  # in a scene whose typical depth is 1
LOW_PASS_VARIANCE = 0.3  # square pixels added to each 2D covariance, as in splat viewers
FRUSTUM_MARGIN = 0.15  # of the image; beyond it, the linearised projection diverges
_SH_C0 = 0.5 / np.pi**0.5
_SH_REST_COUNT = 45  # all zero, but the original reader requires them


class Gaussians(NamedTuple):
    """The parameters of N Gaussians, whose colours do not depend on the viewing direction."""

    centers: Float[Array, "n 3"]
    log_scales: Float[Array, "n 3"]
    quaternions: Float[Array, "n 4"]  # w x y z, of any length
    logit_opacities: Float[Array, " n"]
    colors: Float[Array, "n 3"]  # from 0 to 1

    def scaled(self, factor: float) -> "Gaussians":
        """Returns the scene scaled by `factor` about the origin."""
        return self._replace(
            centers=self.centers * factor, log_scales=self.log_scales + np.log(factor)
        )


class ProjectedGaussians(NamedTuple):
    """Gaussians projected into one camera, in pixels. Each field has shape [N]."""

    x: Array
    y: Array
    xx: Array  # the covariance
    xy: Array
    yy: Array
    determinant: Array
    depth: Array
    log_opacity: Array


def project_gaussians(
    scene: Gaussians, camera_to_world: Array, intrinsics: Array, size: tuple[int, int]
) -> ProjectedGaussians:
    """Projects `scene` into a camera, for an image of `size` (height, width).

    `camera_to_world` is [4, 4], and `intrinsics` [3, 3] is in fractions of the image. The products
    are written by component, since accelerators multiply matrices at reduced precision.
    """
    height, width = size
    offsets = [scene.centers[:, axis] - camera_to_world[axis, 3] for axis in range(3)]

    def to_camera(vector: list[Array]) -> list[Array]:
        return [sum(camera_to_world[i, j] * vector[i] for i in range(3)) for j in range(3)]  # type: ignore[misc]

    right, down, depth = to_camera(offsets)
    safe_depth = jnp.maximum(depth, NEAR_PLANE)
    (fx, _, cx), (_, fy, cy), _ = intrinsics
    u, v = fx * right / safe_depth + cx, fy * down / safe_depth + cy
    offset_x = jnp.clip(u, -FRUSTUM_MARGIN, 1 + FRUSTUM_MARGIN) - cx
    offset_y = jnp.clip(v, -FRUSTUM_MARGIN, 1 + FRUSTUM_MARGIN) - cy

    # The three axes of each ellipsoid [3, N], through the projection's Jacobian.
    along_right, along_down, along_depth = to_camera(_compute_scaled_rotation(scene))
    axes_x = (fx * along_right - offset_x * along_depth) * width / safe_depth
    axes_y = (fy * along_down - offset_y * along_depth) * height / safe_depth
    xx, xy, yy = (axes_x**2).sum(0), (axes_x * axes_y).sum(0), (axes_y**2).sum(0)
    # As a sum of squares, so that rounding cannot make it negative for a long, thin shape.
    determinant = (jnp.cross(axes_x, axes_y, axis=0) ** 2).sum(0) + LOW_PASS_VARIANCE * (
        xx + yy + LOW_PASS_VARIANCE
    )
    log_opacity = jax.nn.log_sigmoid(scene.logit_opacities)
    return ProjectedGaussians(
        u * width,
        v * height,
        xx + LOW_PASS_VARIANCE,
        xy,
        yy + LOW_PASS_VARIANCE,
        determinant,
        depth,
        log_opacity,
    )


def write_ply(file: Path, scene: Gaussians) -> None:
    """Writes `scene` to `file` in the binary layout of Kerbl et al., which splat viewers read."""
    count = len(scene.centers)
    quaternions = scene.quaternions / np.linalg.norm(scene.quaternions, axis=1, keepdims=True)
    groups: list[tuple[list[str], Array | np.ndarray]] = [
        (["x", "y", "z"], scene.centers),
        (["nx", "ny", "nz"], np.zeros((count, 3))),
        ([f"f_dc_{i}" for i in range(3)], (scene.colors - 0.5) / _SH_C0),
        ([f"f_rest_{i}" for i in range(_SH_REST_COUNT)], np.zeros((count, _SH_REST_COUNT))),
        (["opacity"], scene.logit_opacities[:, None]),
        ([f"scale_{i}" for i in range(3)], scene.log_scales),
        ([f"rot_{i}" for i in range(4)], quaternions),
    ]
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {count}"]
    header += [f"property float {name}" for names, _ in groups for name in names]
    rows = np.concatenate([values for _, values in groups], axis=1, dtype="<f4")
    file.write_bytes("\n".join([*header, "end_header\n"]).encode() + rows.tobytes())


def _compute_scaled_rotation(scene: Gaussians) -> list[Array]:
    """Returns the rows of each Gaussian's rotation × scale matrix, each [3, N]."""
    w, x, y, z = scene.quaternions.T
    rows = (
        (w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z),
    )
    scales = jnp.exp(scene.log_scales.T) / (w * w + x * x + y * y + z * z)
    return [jnp.stack(row) * scales for row in rows]
