"""A differentiable tile-based rasteriser for Gaussians, with the static shapes that XLA needs.

Each tile's Gaussians are sorted by depth and split into fixed-length chunks. Each chunk is blended
independently into a colour and a transmittance for the tile's pixels, and a tile's chunks are then
composited. So the cost depends on the total number of overlaps rather than on the fullest tile, no
Gaussian is dropped, and only one batch of chunks is expanded to pixels at a time.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from cavia_jax import runtime
from cavia_jax.reconstruction.gaussians import (
    NEAR_PLANE,
    Gaussians,
    ProjectedGaussians,
    project_gaussians,
)

TILE_SIZE = 4  # pixels on each side
CHUNK_SIZE = 16  # Gaussians
MIN_ALPHA, MAX_ALPHA = 1 / 255, 0.99
CPU_BATCH, ACCELERATOR_BATCH = 256, 2**15  # chunks; the first fits a core's cache

_matmul = partial(jnp.tensordot, axes=1, precision="highest")


class _TileBounds(NamedTuple):
    """The rectangle of tiles that each Gaussian overlaps."""

    left: Array
    top: Array
    columns: Array
    tiles: Array  # the number of tiles in the rectangle


def render_gaussians(
    scene: Gaussians,
    camera_to_world: Array,
    intrinsics: Array,
    background: Array,
    *,
    size: tuple[int, int],
    capacity: int,
) -> tuple[Float[Array, "height width 3"], Array]:
    """Renders `scene` from one camera.

    Args:
        scene: the Gaussians.
        camera_to_world: the camera's pose [4, 4].
        intrinsics: [3, 3], in fractions of the image.
        background: an RGB colour [3] from 0 to 1.
        size: the image's (height, width).
        capacity: the maximum number of Gaussian-tile overlaps.

    Returns:
        The image, and the number of overlaps. The image is invalid if that exceeds `capacity`.
    """
    rows, columns = _get_tile_grid(size)
    projected = project_gaussians(scene, camera_to_world, intrinsics, size)
    batch_size = CPU_BATCH if runtime.get_platform() == "cpu" else ACCELERATOR_BATCH
    batch_size = min(batch_size, capacity // CHUNK_SIZE + rows * columns)
    gaussian_indices, tiles, overlap_count = _assign_chunks(
        jax.lax.stop_gradient(projected), size, capacity, batch_size
    )

    conic = [value / projected.determinant for value in (projected.yy, -projected.xy, projected.xx)]
    attributes = jnp.stack(
        [projected.x, projected.y, *conic, projected.log_opacity, *scene.colors.T], axis=1
    )
    chunks = attributes.at[gaussian_indices].get(mode="fill", fill_value=0)
    colors, log_transmittance = jax.lax.map(
        lambda chunk_batch: jax.checkpoint(partial(_blend_unless_empty, columns=columns))(
            *chunk_batch
        ),
        jax.tree.map(
            lambda x: x.reshape(-1, batch_size, *x.shape[1:]),
            (chunks, gaussian_indices < len(attributes), tiles),
        ),
    )
    colors = colors.reshape(-1, 3, TILE_SIZE**2)
    log_transmittance = log_transmittance.reshape(-1, TILE_SIZE**2)
    log_transmittance_in_front = (
        _compute_segmented_cumsum(tiles, log_transmittance) - log_transmittance
    )
    sum_per_tile = partial(jax.ops.segment_sum, segment_ids=tiles, num_segments=rows * columns)
    image = sum_per_tile(jnp.exp(log_transmittance_in_front)[:, None] * colors)
    image += jnp.exp(sum_per_tile(log_transmittance))[:, None] * background[:, None]
    image = rearrange(image, "(row column) c (y x) -> (row y) (column x) c", row=rows, y=TILE_SIZE)
    return image[: size[0], : size[1]], overlap_count


@partial(jax.jit, static_argnames="size")
def count_overlaps(
    scene: Gaussians, camera_to_world: Array, intrinsics: Array, size: tuple[int, int]
) -> Array:
    """Counts the Gaussian-tile overlaps, which is the `capacity` that `render_gaussians` needs."""
    return _compute_tile_bounds(
        project_gaussians(scene, camera_to_world, intrinsics, size), size
    ).tiles.sum()


def _get_tile_grid(size: tuple[int, int]) -> tuple[int, int]:
    """Returns the rows and columns of tiles that cover an image of `size`."""
    return -(-size[0] // TILE_SIZE), -(-size[1] // TILE_SIZE)


def _compute_tile_bounds(projected: ProjectedGaussians, size: tuple[int, int]) -> _TileBounds:
    """Returns the tiles in which each `projected` Gaussian's alpha can exceed MIN_ALPHA."""
    squared_radius = 2 * (projected.log_opacity - np.log(MIN_ALPHA))  # in variances

    def get_tile_span(center: Array, variance: Array, tiles: int) -> tuple[Array, Array]:
        radius = jnp.sqrt(jnp.maximum(squared_radius, 0) * variance)
        first, last = jnp.ceil(center - radius - 0.5), jnp.floor(center + radius - 0.5)
        start, stop = (
            jnp.clip(x, 0, tiles).astype(int) for x in (first // TILE_SIZE, last // TILE_SIZE + 1)
        )
        return start, jnp.maximum(stop - start, 0)

    rows, columns = _get_tile_grid(size)
    left, width = get_tile_span(projected.x, projected.xx, columns)
    top, height = get_tile_span(projected.y, projected.yy, rows)
    return _TileBounds(
        left,
        top,
        width,
        jnp.where((projected.depth > NEAR_PLANE) & (squared_radius > 0), width * height, 0),
    )


def _assign_chunks(
    projected: ProjectedGaussians, size: tuple[int, int], capacity: int, batch_size: int
) -> tuple[Array, Array, Array]:
    """Groups the overlaps of the `projected` Gaussians into K chunks, by tile and by depth.

    Returns:
        Each chunk's Gaussian indices [K, CHUNK_SIZE], each chunk's tile [K] and the overlap count.
            K is a multiple of `batch_size`, and padding has out-of-range indices.
    """
    rows, columns = _get_tile_grid(size)
    nearest_first = jnp.argsort(projected.depth)
    bounds = jax.tree.map(lambda x: x[nearest_first], _compute_tile_bounds(projected, size))
    ends = jnp.cumsum(bounds.tiles)
    pair = jnp.arange(capacity)
    pair_gaussian = jnp.repeat(jnp.arange(len(ends)), bounds.tiles, total_repeat_length=capacity)
    row_offset, column_offset = jnp.divmod(
        pair - (ends - bounds.tiles)[pair_gaussian], jnp.maximum(bounds.columns, 1)[pair_gaussian]
    )
    tile = (
        (bounds.top[pair_gaussian] + row_offset) * columns
        + bounds.left[pair_gaussian]
        + column_offset
    )
    tile = jnp.where(pair < ends[-1], tile, rows * columns)
    tile, gaussian = jax.lax.sort_key_val(tile, nearest_first[pair_gaussian], is_stable=True)

    starts = jnp.searchsorted(tile, jnp.arange(rows * columns + 1))
    lengths = -(-jnp.diff(starts) // CHUNK_SIZE)
    chunk_ends = jnp.cumsum(lengths)
    chunk = jnp.arange(-(-(capacity // CHUNK_SIZE + rows * columns) // batch_size) * batch_size)
    tiles = jnp.searchsorted(chunk_ends, chunk, side="right")
    first = starts[tiles] + CHUNK_SIZE * (chunk - jnp.append(chunk_ends - lengths, 0)[tiles])
    pair_indices = first[:, None] + jnp.arange(CHUNK_SIZE)
    valid_mask = pair_indices < jnp.append(starts[1:], 0)[tiles, None]
    return jnp.where(valid_mask, gaussian[pair_indices], len(ends)), tiles, ends[-1]


def _blend_unless_empty(
    chunks: Array, valid_mask: Array, tiles: Array, columns: int
) -> tuple[Array, Array]:
    """Calls `_blend_chunks`, or returns zeros if the batch is all padding."""
    zeros = jnp.zeros((len(tiles), 3, TILE_SIZE**2)), jnp.zeros((len(tiles), TILE_SIZE**2))
    return jax.lax.cond(
        valid_mask[0, 0], lambda: _blend_chunks(chunks, valid_mask, tiles, columns), lambda: zeros
    )


def _blend_chunks(
    chunks: Array, valid_mask: Array, tiles: Array, columns: int
) -> tuple[Array, Array]:
    """Returns each chunk's colours [K, 3, P] and log transmittance [K, P] at its tile's pixels.

    `chunks` [K, CHUNK_SIZE, 9] holds the Gaussians' attributes, and `valid_mask` excludes padding.
    `tiles` [K] indexes a grid that is `columns` wide.
    """
    x, y, xx, xy, yy, log_opacity, *colors = chunks.T[:, :, None]  # each [CHUNK, 1, K]
    row_offset, column_offset = np.divmod(
        np.arange(TILE_SIZE**2, dtype=np.float32)[:, None], TILE_SIZE
    )
    dx = tiles % columns * TILE_SIZE + 0.5 - x + column_offset
    dy = tiles // columns * TILE_SIZE + 0.5 - y + row_offset
    log_alpha = log_opacity - 0.5 * (xx * dx * dx + yy * dy * dy) - xy * dx * dy
    alpha = jnp.exp(jnp.minimum(log_alpha, np.log(MAX_ALPHA)))
    alpha = jnp.where(valid_mask.T[:, None] & (alpha >= MIN_ALPHA), alpha, 0)
    log_transmittance = jnp.log1p(-alpha)
    weights = alpha * jnp.exp(
        _matmul(np.tri(CHUNK_SIZE, k=-1, dtype=np.float32), log_transmittance)
    )
    blended = jnp.stack([(weights * channel).sum(0) for channel in colors])
    return rearrange(blended, "c p k -> k c p"), log_transmittance.sum(0).T


def _compute_segmented_cumsum(segment_ids: Array, values: Array) -> Array:
    """Returns cumulative sums of `values` [K, P] that restart at each of the sorted `segment_ids`.

    Differences of one global cumulative sum would lose precision.
    """

    def add_shifted(sums: Array, distance: Array) -> tuple[Array, None]:
        in_same_segment = (jnp.roll(segment_ids, distance) == segment_ids) & (
            jnp.arange(len(segment_ids)) >= distance
        )
        return sums + jnp.where(in_same_segment[:, None], jnp.roll(sums, distance, axis=0), 0), None

    # Not associative_scan, which unrolls and takes seconds to compile.
    return jax.lax.scan(add_shifted, values, 2 ** jnp.arange(len(segment_ids).bit_length()))[0]
