"""Cameras that look at the origin, in a world whose y is up and whose objects face +z.

A direction is an azimuth and an elevation, in degrees. Azimuth 0 sees an object's front.
"""

from collections.abc import Iterable

import numpy as np

from cavia_jax.cameras import Cameras, pinhole
from cavia_jax.cameras.files.posed_images import to_homogeneous

FIELD_OF_VIEW = 40.0  # across the shorter side
MAX_FILL = 0.92  # of the way from the frame's centre to its edge, which the object may reach
MAX_ELEVATION = 89.0
FRONT_DIRECTION = (0.0, 10.0)
AZIMUTH_JITTER = 0.3  # of a step, so that the frames stay in order
# How far an animation's view may get from the front: up to 5° and 2° a frame, in 14 frames.
MAX_ANGLES = (60.0, 25.0)


def sample_orbit(rng: np.random.Generator, frame_count: int) -> np.ndarray:
    """Returns directions [F, 2] for one orbit of varying elevation (the paper's appendix B)."""
    progress = np.arange(frame_count) / frame_count
    jitter = AZIMUTH_JITTER * rng.uniform(-1, 1, frame_count) / frame_count
    azimuth = 360 * (rng.random() + progress + jitter)

    # Whole numbers of cycles close the loop.
    cycles = np.arange(1, 5)[:, None]
    weights, phases = rng.random((2, len(cycles), 1))
    wave = (weights / cycles * np.sin(2 * np.pi * (cycles * progress + phases))).sum(0)
    elevation = rng.uniform(-5, 30) + rng.uniform(10, 70) * wave / np.abs(wave).max()
    smooth = (np.roll(elevation, 1) + 2 * elevation + np.roll(elevation, -1)) / 4
    return np.stack([azimuth, smooth.clip(-MAX_ELEVATION, MAX_ELEVATION)], axis=-1)


def sample_frontal_paths(rng: np.random.Generator, view_count: int, frame_count: int) -> np.ndarray:
    """Returns directions [V, F, 2] along smooth random paths that start at FRONT_DIRECTION."""
    time = np.linspace(0, 1, frame_count)
    basis = np.stack([time, np.sin(np.pi * time) / 3, np.sin(2 * np.pi * time) / 8], axis=-1)
    curves = basis @ rng.uniform(-1, 1, (view_count, 3, 2))
    # The views end on alternating sides, so that they differ.
    curves[..., 0] *= (np.sign(curves[:, -1, 0]) * (-1) ** np.arange(view_count))[:, None]
    extent = rng.uniform(0.25, 1, (view_count, 1, 2)) * MAX_ANGLES
    return FRONT_DIRECTION + extent * curves / np.abs(curves).max(1, keepdims=True)


def make_cameras(directions: np.ndarray, distance: float, size: tuple[int, int]) -> Cameras:
    """Returns cameras at `distance` along `directions` [F, 2], for frames of `size` (H, W)."""
    azimuth, elevation = np.radians(directions).T
    cos_elevation = np.cos(elevation)
    outward = np.stack(
        [np.sin(azimuth) * cos_elevation, np.sin(elevation), np.cos(azimuth) * cos_elevation], -1
    )
    right = np.stack([np.cos(azimuth), 0 * azimuth, -np.sin(azimuth)], -1)
    poses = np.stack([right, np.cross(right, outward), -outward, distance * outward], -1)
    focal = min(size) / 2 / np.tan(np.radians(FIELD_OF_VIEW / 2))
    return Cameras(to_homogeneous(poses), pinhole(focal / size[1], focal / size[0]))


def compute_min_distance(
    point_sets: Iterable[np.ndarray], directions: np.ndarray, size: tuple[int, int]
) -> float:
    """Returns the smallest camera distance at which all `point_sets` [N, 3] are in the frame.

    This holds from all `directions` [F, 2], for frames of `size` (H, W).
    """
    cameras = make_cameras(directions, 0, size)
    # Two pixels stay free at any size, since the renderer's filter spreads the outline.
    fill = min(MAX_FILL, 1 - 4 / min(size))
    slopes = fill / 2 / cameras.intrinsics[0].diagonal()[:2]
    camera_points = (
        cloud @ rotation for cloud in point_sets for rotation in cameras.camera_to_world[:, :3, :3]
    )
    return max(float((np.abs(p[:, :2]) / slopes - p[:, 2:]).max()) for p in camera_points)
