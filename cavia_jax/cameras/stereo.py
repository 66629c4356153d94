"""Estimates the depth of posed frames by plane sweeping.

Unlike feature matching, it works on frames as small as 64×64.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cavia_jax.cameras import Cameras, epipolar, pinhole

SWEEP_SIDE = 192  # the maximum longer side of the images used for depth estimation
PLANE_COUNT = 64
WINDOW_SIZE = 7
# by distance: near views overlap more, and far ones resolve depth better
NEIGHBOR_RANKS = (1, 2, 3, 4, 6, 9)
MAX_MATCHING_COST = 40.0  # summed over channels; a higher cost only indicates occlusion
CONSISTENCY_TOLERANCE = 0.05  # in log depth, for two depth maps to agree
MIN_CONSISTENT_VIEWS = 2  # other depth maps that must agree


class DepthMap(NamedTuple):
    """One frame's depth, with its camera-to-world pose and its intrinsics."""

    depth: np.ndarray  # [h, w], along the camera's axis
    pose: np.ndarray
    intrinsics: np.ndarray

    def unproject(self) -> np.ndarray:
        """Returns the world position of each cell, as [h·w, 3]."""
        v, u = ((np.indices(self.depth.shape).T + 0.5) / self.depth.shape).T
        image_points = np.dstack([u, v, np.ones_like(v)]) * self.depth[..., None]
        return (
            image_points.reshape(-1, 3) @ (self.pose[:3, :3] @ np.linalg.inv(self.intrinsics)).T
            + self.pose[:3, 3]
        )

    def compare_depths(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the flat cell index and absolute log-depth error of each of `points` [N, 3].

        The error is infinite for a point outside the view.
        """
        projected = (points - self.pose[:3, 3]) @ self.pose[:3, :3] @ self.intrinsics.T
        depths = np.maximum(projected[:, 2], 1e-9)
        cell_coordinates = np.floor(
            projected[:, 1::-1] / depths[:, None] * self.depth.shape
        ).astype(int)
        inside = (projected[:, 2] > 0) & (
            (cell_coordinates >= 0) & (cell_coordinates < self.depth.shape)
        ).all(axis=1)
        cells = np.ravel_multi_index(tuple(cell_coordinates.T), self.depth.shape, mode="clip")
        return cells, np.where(inside, np.abs(np.log(depths / self.depth.ravel()[cells])), np.inf)


def estimate_typical_depth(
    frames: np.ndarray, cameras: Cameras, indices: Sequence[int] = ()
) -> float:
    """Returns the median depth at `indices` of `frames`; by default the first, middle and last."""
    downscaled = _downscale_frames(frames, SWEEP_SIDE // 2)
    max_translation = np.linalg.norm(cameras.positions - cameras.positions[0], axis=1).max()
    depths = max_translation * np.geomspace(0.1, 300, PLANE_COUNT)
    indices = indices or sorted({0, len(frames) // 2, len(frames) - 1})
    return float(
        np.median([estimate_depth_map(downscaled, cameras, index, depths) for index in indices])
    )


def estimate_consistent_depths(
    frames: np.ndarray,
    cameras: Cameras,
    indices: Sequence[int],
    typical_depth: float,
    size: tuple[int, int],
) -> list[tuple[DepthMap, np.ndarray]]:
    """Returns a depth map of `size` for each of `frames`[`indices`], and where the others agree.

    Elsewhere its depth is interpolated. The candidates span 1/4 to 25 times `typical_depth`.
    """
    downscaled = _downscale_frames(frames, SWEEP_SIDE)
    planes = typical_depth / np.linspace(0.2, 2, PLANE_COUNT) ** 2
    maps = []
    for index in indices:
        depth = estimate_depth_map(downscaled, cameras, index, planes)
        depth = cv2.resize(depth, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        maps.append(DepthMap(depth, cameras.camera_to_world[index], cameras.intrinsics[index]))
    masks = [_compute_consistency_mask(x, [y for y in maps if y is not x]) for x in maps]
    return [
        (depth_map._replace(depth=_interpolate_depth(depth_map.depth, mask)), mask)
        for depth_map, mask in zip(maps, masks, strict=True)
    ]


def estimate_depth_map(
    frames: np.ndarray, cameras: Cameras, index: int, depths: np.ndarray
) -> np.ndarray:
    """Returns the depth [H, W] of `frames`[`index`], chosen from the candidates `depths`.

    Each pixel gets the depth with the lowest matching cost against the neighbouring views.
    """
    size = frames.shape[1:3]
    to_opencv_pixels = pinhole(1, 1, -0.5, -0.5)  # whose first pixel's centre is at 0
    intrinsics = to_opencv_pixels @ epipolar.to_pixel_intrinsics(cameras.intrinsics, size)
    neighbors = _select_neighbors(cameras, index)
    relative = np.linalg.inv(cameras.camera_to_world[neighbors]) @ cameras.camera_to_world[index]
    images = frames[[index, *neighbors]].astype(np.float32)
    # Subtract most of the local mean, since exposure changes as a camera moves.
    images -= 0.8 * np.array([cv2.blur(image, (2 * WINDOW_SIZE + 1,) * 2) for image in images])
    costs = np.empty((len(depths), *size), np.float32)
    for plane, depth in enumerate(depths):
        homographies = relative[:, :3, :3] + relative[:, :3, 3:] * [0, 0, 1 / depth]
        warps = intrinsics[neighbors] @ homographies @ np.linalg.inv(intrinsics[index])
        differences = np.sort(
            [
                _compute_matching_cost(images[0], *pair)
                for pair in zip(images[1:], warps, strict=True)
            ],
            0,
        )
        # A point may be occluded in half of the neighbours, or outside their images.
        costs[plane] = differences[: (len(neighbors) + 1) // 2].mean(0)
    # Where a patch has no texture, its surroundings decide.
    costs += 0.3 * np.array([cv2.blur(cost, (3 * WINDOW_SIZE,) * 2) for cost in costs])
    return cv2.medianBlur(depths[costs.argmin(0)].astype(np.float32), 5)


def _compute_matching_cost(image: np.ndarray, other: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Returns the windowed difference [H, W] of `image` and `other` under homography `warp`."""
    warped = cv2.warpPerspective(
        other,
        warp,
        image.shape[1::-1],
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderValue=(1e3, 1e3, 1e3),
    )
    summed = cv2.transform(cv2.absdiff(image, warped), np.ones((1, 3)))
    return cv2.blur(np.minimum(summed, MAX_MATCHING_COST), (WINDOW_SIZE, WINDOW_SIZE))


def _select_neighbors(cameras: Cameras, index: int) -> np.ndarray:
    """Returns the views at NEIGHBOR_RANKS of distance from `index`, ignoring coincident ones."""
    distances = np.linalg.norm(cameras.positions - cameras.positions[index], axis=1)
    order = np.argsort(distances, kind="stable")
    order = order[distances[order] > 0.02 * distances.max()]
    return order[np.unique(np.minimum(NEIGHBOR_RANKS, len(order))) - 1]


def _compute_consistency_mask(depth_map: DepthMap, others: list[DepthMap]) -> np.ndarray:
    """Returns where `depth_map` agrees with `others`. Without texture, their errors differ."""
    points = depth_map.unproject()
    votes = np.sum(
        [other.compare_depths(points)[1] < CONSISTENCY_TOLERANCE for other in others], axis=0
    )
    return (votes >= min(MIN_CONSISTENT_VIEWS, len(others))).reshape(depth_map.depth.shape)


def _interpolate_depth(depth: np.ndarray, consistent_mask: np.ndarray) -> np.ndarray:
    """Returns `depth`, with the cells outside `consistent_mask` interpolated from those inside.

    It interpolates inverse depth, in which planes are linear.
    """
    weighted = np.dstack([1 / depth, np.ones_like(depth)]) * consistent_mask[..., None]
    total = np.full_like(weighted, 1e-12)  # gives the typical depth if no cell is consistent
    for sigma in 2.0 ** np.arange(np.log2(max(depth.shape))):
        total += cv2.GaussianBlur(weighted, (0, 0), sigma) / sigma**3
    return np.where(consistent_mask, depth, total[..., 1] / total[..., 0])


def _downscale_frames(frames: np.ndarray, max_side: int) -> np.ndarray:
    factor = min(1, max_side / max(frames.shape[1:3]))
    size = [max(1, round(factor * n)) for n in frames.shape[2:0:-1]]
    return np.array([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])
