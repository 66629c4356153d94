"""Initialises Gaussians from depth maps, which replaces thousands of densification steps."""

from functools import partial

import cv2
import jax.numpy as jnp
import numpy as np

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.stereo import estimate_consistent_depths
from cavia_jax.reconstruction.gaussians import Gaussians

SOURCE_FRAME_COUNT = 12  # that get a depth map
SURFACE_TOLERANCE = 0.2  # in log depth, for two points to be on one surface
SPACING = 1.5  # pixels between Gaussians
MAX_PER_FRAME = 2**16


def init_gaussians(frames: np.ndarray, cameras: Cameras) -> Gaussians:
    """Returns Gaussians on the surfaces in uint8 `frames` [N, H, W, 3].

    `cameras` must be scaled so that the typical depth is 1. Each source frame adds Gaussians only
    where the earlier ones have none.
    """
    height, width = frames.shape[1:3]
    spacing = max(SPACING, (height * width / MAX_PER_FRAME) ** 0.5)
    grid = max(1, round(width / spacing)), max(1, round(height / spacing))
    sources = np.unique(np.linspace(0, len(frames) - 1, SOURCE_FRAME_COUNT).round().astype(int))
    maps = estimate_consistent_depths(frames, cameras, sources.tolist(), 1, grid[::-1])

    gaussian_rows = np.empty((0, 7))  # position, colour, radius
    for index, (depth_map, consistent_mask) in zip(sources, maps, strict=True):
        colors = cv2.resize(frames[index], grid, interpolation=cv2.INTER_AREA) / 255
        radii = 0.6 * depth_map.depth / (depth_map.intrinsics[0, 0] * grid[0])
        # Skip interpolated depths where a Gaussian already projects: they could occlude confirmed
        # geometry.
        cells, depth_errors = depth_map.compare_depths(gaussian_rows[:, :3])
        is_new = np.ones(depth_map.depth.size, bool)
        is_new[
            cells[
                depth_errors < np.where(consistent_mask.ravel()[cells], SURFACE_TOLERANCE, np.inf)
            ]
        ] = False
        rows = np.column_stack([depth_map.unproject(), colors.reshape(-1, 3), radii.ravel()])
        gaussian_rows = np.concatenate([gaussian_rows, rows[is_new]])
    to_float32 = partial(jnp.asarray, dtype=np.float32)
    return Gaussians(
        centers=to_float32(gaussian_rows[:, :3]),
        log_scales=to_float32(np.log(gaussian_rows[:, 6:]).repeat(3, axis=1)),
        quaternions=to_float32(np.tile([1.0, 0, 0, 0], (len(gaussian_rows), 1))),
        logit_opacities=to_float32(np.ones(len(gaussian_rows))),
        colors=to_float32(gaussian_rows[:, 3:6]),
    )
