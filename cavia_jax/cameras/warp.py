"""Re-projects an image into other cameras through its depth map.

A point is a position in an image, in fractions of its sides, with its inverse depth along the
optical axis. So the sky, at inverse depth 0, needs no special case.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import repeat
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Bool, Float

from cavia_jax.cameras.moves import PIVOT_DEPTH
from cavia_jax.cameras.path import Cameras

# The default surface's change of inverse depth from top to bottom, over its mean.
DEFAULT_DEPTH_SLOPE = 0.6
EDGE_DEPTH_RATIO = 1.12  # adjacent depths at this ratio lie on different surfaces
MAX_PARALLAX_PIXELS = 2.0  # between a point and the surface that is accepted as showing it
SPLATS_PER_SIDE = 2  # projected points along each side of a pixel
UPSAMPLING_FACTOR = 3  # odd; bilinear sampling of the original image would blur it


class WarpResult(NamedTuple):
    """The warped frames, and the mask of their pixels that the source image shows."""

    frames: Float[Array, "frame height width channel"]  # inpainted where `seen` is false
    seen: Bool[Array, "frame height width"]


def get_default_depth(height: int, width: int) -> np.ndarray:
    """Returns a depth map [height, width] of a plane through the pivot, farther at the top."""
    rows = (np.arange(height, dtype=np.float32) + 0.5) / height - 0.5
    return np.repeat(PIVOT_DEPTH / (1 + DEFAULT_DEPTH_SLOPE * rows)[:, None], width, axis=1)


def estimate_coverage(path: Cameras, depth: np.ndarray | None = None) -> np.ndarray:
    """Returns the fraction [F] of each frame of `path` that its first camera's image covers.

    The scene is taken as the plane that best fits that image's `depth`, so nothing is compiled.
    """
    side = 32
    centers = (np.arange(side) + 0.5) / side
    points = np.stack([*np.meshgrid(centers, centers), np.ones((side, side))]).reshape(3, -1)
    depth = get_default_depth(side, side) if depth is None else depth
    rows, columns = ((centers * length).astype(int) for length in depth.shape)
    plane = np.linalg.lstsq(points.T, 1 / depth[np.ix_(rows, columns)].ravel())[0]

    # In the image's projective coordinates, the plane holds each X for which plane · X = 1.
    origins = path.positions @ path.intrinsics[0].T
    rotations = path.camera_to_world[:, :3, :3]
    rays = path.intrinsics[0] @ rotations @ np.linalg.inv(path.intrinsics) @ points
    clearances = (1 - origins @ plane)[:, None]
    hits = origins[..., None] * (plane @ rays)[:, None] + clearances[..., None] * rays
    x, y, z = hits.swapaxes(0, 1)
    return ((clearances > 0) & (x >= 0) & (x < z) & (y >= 0) & (y < z)).mean(axis=1)


def warp(
    image: Float[Array, "height width channel"],
    depth: Float[Array, "height width"],
    lens: Float[Array, "3 3"],
    camera_to_world: Float[Array, "frame 4 4"],
    intrinsics: Float[Array, "frame 3 3"],
) -> WarpResult:
    """Re-projects an image into other cameras. Near surfaces occlude far ones.

    Args:
        image: floats [H, W, C] in any range, taken by a camera at the identity.
        depth: [H, W] along the optical axis, in the poses' unit. It may be infinite.
        lens: the image's normalised intrinsics [3, 3].
        camera_to_world: the target poses [F, 4, 4].
        intrinsics: the targets' normalised intrinsics [F, 3, 3].

    Returns:
        `frames` [F, H, W, C], and the mask `seen` [F, H, W] of the pixels that the image shows. The
            other pixels are inpainted smoothly.
    """
    colors, visibility_mask = _warp_visible_pixels(image, depth, lens, camera_to_world, intrinsics)
    return WarpResult(jax.vmap(push_pull_inpaint)(colors, visibility_mask), visibility_mask)


def _warp_visible_pixels(
    image: Array, depth: Array, lens: Array, camera_to_world: Array, intrinsics: Array
) -> WarpResult:
    """Returns what `warp` does, with arbitrary colours where the image shows nothing."""
    height, width, channels = image.shape
    # Edge pixels mix two colours. Assign them to the near surface, or they leave a ghost outline.
    inverse_depth = 1 / depth
    dilated = _dilate(inverse_depth)
    inverse_depth = jnp.where(dilated > EDGE_DEPTH_RATIO * inverse_depth, dilated, inverse_depth)
    u_slope, v_slope, intercept = _fit_tangent_planes(inverse_depth)
    splats = repeat(inverse_depth, "h w -> (h p) (w q)", p=SPLATS_PER_SIDE, q=SPLATS_PER_SIDE)
    upsampled = jax.image.resize(
        image, (UPSAMPLING_FACTOR * height, UPSAMPLING_FACTOR * width, channels), "cubic"
    )
    upsampled = jnp.clip(upsampled, image.min(), image.max())

    def render_frame(pose: Array, target_intrinsics: Array) -> WarpResult:
        rotation, translation = pose[:3, :3], pose[:3, 3]
        with jax.default_matmul_precision("highest"):
            forward = (
                target_intrinsics @ rotation.T @ _invert_matrix(lens),
                -target_intrinsics @ rotation.T @ translation,
            )
            backward = lens @ rotation @ _invert_matrix(target_intrinsics), lens @ translation

        # Project forwards to find the nearest surface in each pixel. Closing it fills the
        # cracks that magnification opens, through which farther surfaces would show.
        u, v, projected_inverse_depth, inside = _reproject_pixels(*forward, splats)
        pixel_index = jnp.floor(v * height).astype(int) * width + jnp.floor(u * width).astype(int)
        surface = jnp.full(height * width, -1.0)
        surface = surface.at[jnp.where(inside, pixel_index, surface.size)].max(
            projected_inverse_depth, mode="drop"
        )
        surface = _erode(_dilate(surface.reshape(height, width)))
        surface = push_pull_inpaint(surface[..., None], surface >= 0)[..., 0]

        # Project backwards to sample the image. A pixel is visible if the image has its surface.
        u, v, projected_inverse_depth, inside = _reproject_pixels(*backward, surface)
        depth_error = jnp.abs(projected_inverse_depth - _sample_plane(inverse_depth, u, v, 0))
        parallax = depth_error * jnp.linalg.norm(translation)
        visibility_mask = inside & (parallax * lens[0, 0] * width < MAX_PARALLAX_PIXELS)
        # From behind its tangent plane, a surface would show mirrored.
        x, y, z = backward[1]
        clearance = 1 - u_slope * x - v_slope * y - intercept * z
        visibility_mask &= _sample_plane(clearance, u, v, 0) > 0
        # Thin visible regions would show as specks, so an opening removes them.
        visibility_mask = _dilate(_erode(visibility_mask.astype(jnp.float32))) > 0
        colors = jax.vmap(lambda plane: _sample_plane(plane, u, v, 1), -1, -1)(upsampled)
        return WarpResult(colors, visibility_mask)

    return jax.vmap(render_frame)(camera_to_world, intrinsics)


def blend_warps(
    images: Float[Array, "source height width channel"],
    depths: Float[Array, "source height width"],
    source_poses: Float[Array, "source 4 4"],
    source_intrinsics: Float[Array, "source 3 3"],
    camera_to_world: Float[Array, "frame 4 4"],
    intrinsics: Float[Array, "frame 3 3"],
) -> WarpResult:
    """Warps each of the posed `images` into the target cameras, and blends what they show.

    An image's weight is the inverse square of the distance between its pose and the target's.
    """

    def add_source(totals: Array, source: tuple[Array, ...]) -> tuple[Array, None]:
        image, depth, pose, image_intrinsics = source
        offsets = (camera_to_world - pose)[:, :3]
        relative = jnp.eye(4)[:3] + jnp.matmul(pose[:3, :3].T, offsets, precision="highest")
        frames, visibility_mask = _warp_visible_pixels(
            image, depth, image_intrinsics, relative, intrinsics
        )
        weights = visibility_mask / (jnp.square(offsets).sum((1, 2))[:, None, None] + 1e-8)
        return totals + jnp.insert(frames, 0, 1, axis=-1) * weights[..., None], None

    height, width, channels = images.shape[1:]
    totals = jnp.zeros((len(intrinsics), height, width, 1 + channels))
    totals, _ = jax.lax.scan(add_source, totals, (images, depths, source_poses, source_intrinsics))
    visibility_mask = totals[..., 0] > 0
    colors = totals[..., 1:] / jnp.maximum(totals[..., :1], 1e-30)
    return WarpResult(jax.vmap(push_pull_inpaint)(colors, visibility_mask), visibility_mask)


def push_pull_inpaint(
    values: Float[Array, "height width channel"], known: Bool[Array, "height width"]
) -> Float[Array, "height width channel"]:
    """Fills `values` where `known` is false: averages down a pyramid, then interpolates back up."""
    weight = known[..., None].astype(jnp.float32)
    levels = [jnp.concatenate([jnp.where(known[..., None], values, 0), weight], axis=-1)]
    while max(levels[-1].shape[:2]) > 1:
        height, width, channels = levels[-1].shape
        halved = (-(-height // 2), -(-width // 2), channels)
        levels.append(jax.image.resize(levels[-1], halved, "linear"))
    filled = jnp.zeros((1, 1, values.shape[-1]))
    for level in reversed(levels):
        total, weight = level[..., :-1], level[..., -1:]
        confidence = jnp.minimum(2 * weight, 1) if level is not levels[-1] else 1
        coarse = jax.image.resize(filled, total.shape, "linear")
        filled = confidence * total / jnp.maximum(weight, 1e-9) + (1 - confidence) * coarse
    return filled


def _fit_tangent_planes(inverse_depth: Array) -> tuple[Array, ...]:
    """Returns a, b and c [H, W] such that `inverse_depth` is a·u + b·v + c around each pixel."""
    slopes = []
    for axis in (1, 0):
        side = inverse_depth.shape[axis]
        padding = [(1, 1) if index == axis else (0, 0) for index in range(2)]
        padded = jnp.pad(inverse_depth, padding, "reflect", reflect_type="odd")
        differences = side * jnp.diff(padded, axis=axis)
        before, after = (jax.lax.slice_in_dim(differences, i, i + side, axis=axis) for i in (0, 1))
        # The smaller difference is the one that does not cross a depth edge (the minmod limiter).
        slopes.append(jnp.clip(0, jnp.minimum(before, after), jnp.maximum(before, after)))
    u, v = _get_pixel_centers(*inverse_depth.shape)
    return *slopes, inverse_depth - slopes[0] * u - slopes[1] * v


def _get_pixel_centers(height: int, width: int) -> tuple[Array, Array]:
    """Returns the normalised coordinates u [W] and v [H, 1] of an image's pixels."""
    return (jnp.arange(width) + 0.5) / width, (jnp.arange(height)[:, None] + 0.5) / height


def _reproject_pixels(
    matrix: Array, offset: Array, inverse_depth: Array
) -> tuple[Array, Array, Array, Array]:
    """Projects each pixel into another camera, by `matrix` @ (u, v, 1) + `offset` × inverse depth.

    Returns u, v, the inverse depth there, and whether the point is inside that image; each [H, W].
    """
    u, v = _get_pixel_centers(*inverse_depth.shape)
    x, y, z = (
        a * u + b * v + c + d * inverse_depth for (a, b, c), d in zip(matrix, offset, strict=True)
    )
    in_front = z > 1e-6
    z = jnp.maximum(z, 1e-6)
    inside = in_front & (x >= 0) & (x < z) & (y >= 0) & (y < z)
    return jnp.clip(x / z, 0, 1), jnp.clip(y / z, 0, 1), inverse_depth / z, inside


def _sample_plane(plane: Array, u: Array, v: Array, order: int) -> Array:
    """Samples `plane` [H, W] at normalised (`u`, `v`). `order` is 0 (nearest) or 1 (bilinear)."""
    height, width = plane.shape
    return map_coordinates(plane, [v * height - 0.5, u * width - 0.5], order, mode="nearest")


def _invert_matrix(matrix: Array) -> Array:
    """Inverts a 3×3 `matrix` by cofactors, because a solver call cannot be sharded."""
    cofactors = jnp.cross(jnp.roll(matrix, -1, axis=0), jnp.roll(matrix, -2, axis=0))
    return cofactors.T / (matrix[0] * cofactors[0]).sum()


def _dilate(plane: Array) -> Array:
    """Returns the maximum of each 3×3 neighbourhood of `plane`."""
    return jax.lax.reduce_window(plane, -jnp.inf, jax.lax.max, (3, 3), (1, 1), "SAME")


def _erode(plane: Array) -> Array:
    """Returns the minimum of each 3×3 neighbourhood of `plane`."""
    return -_dilate(-plane)
