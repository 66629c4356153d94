"""Decides how far cameras travel in a model's units, for generation, training and evaluation."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from cavia_jax.cameras.moves import PIVOT_DEPTH
from cavia_jax.cameras.path import Cameras, Unit, is_stationary

MIN_ORBIT_DEGREES = 20.0  # an orbit turns by more than this
MAX_OFF_AXIS_DEGREES = 20.0  # and its centre stays this close to every optical axis

Evidence = Literal["sparse points", "posed frames", "orbit", "scene units", "farthest camera"]


class SceneDepth(NamedTuple):
    """The subject's distance from a path's first camera, in the path's own units."""

    depth: float  # infinite if the frames show no parallax
    evidence: Evidence


class SceneScale(NamedTuple):
    """The factor from a path's own units to the presets', and what decided it."""

    factor: float
    evidence: Evidence


def resolve_scene_scale(
    paths: Sequence[Cameras], unit: Unit, scene_depth: SceneDepth | None, frames: int | None = None
) -> SceneScale:
    """Returns the one scale of all `paths`, the first of which starts at the identity.

    If the model's `unit` is tied to the scene, it puts the subject at the pivot: by `scene_depth`,
    or else by the point that the paths orbit. Otherwise the farthest camera is put at 1, as in the
    paper. That camera is one of `frames` along each path, if given.
    """
    if not unit.normalized and (scene_depth := scene_depth or _find_orbit_depth(paths)):
        return SceneScale(PIVOT_DEPTH / scene_depth.depth, scene_depth.evidence)
    if all(map(is_stationary, paths)):
        return SceneScale(0.0, "farthest camera")
    max_distance = max(path.resampled(frames or len(path)).max_distance for path in paths)
    return SceneScale(1 / max_distance if max_distance > 1e-9 else 0.0, "farthest camera")


def scale_paths(
    paths: Sequence[Cameras],
    unit: Unit,
    scene_depth: SceneDepth | None = None,
    frames: int | None = None,
) -> list[Cameras]:
    """Starts all `paths` at the identity, and scales them by `resolve_scene_scale`.

    Resamples each to `frames` cameras, if given.
    """
    paths = [path.relative() for path in paths]
    factor, _ = resolve_scene_scale(paths, unit, scene_depth, frames)
    return [path.resampled(frames or len(path)).scaled(factor) for path in paths]


def normalize_paths(paths: Sequence[Cameras], frames: int | None = None) -> list[Cameras]:
    """Starts all `paths` at the identity, and scales them together so the farthest camera is at 1.

    Resamples each to `frames` cameras, if given. If all are stationary, every position becomes 0.
    """
    return scale_paths(paths, Unit(normalized=True), None, frames)


def _find_orbit_depth(paths: Sequence[Cameras]) -> SceneDepth | None:
    """Returns the depth of the point that `paths` orbit together, or else that one of them does."""
    poses = [path.camera_to_world for path in paths if not is_stationary(path)]
    candidates = [np.concatenate(poses), *poses] if len(poses) > 1 else poses
    centers = (center for center in map(_find_orbit_center, candidates) if center is not None)
    return next((SceneDepth(float(center[2]), "orbit") for center in centers), None)


def _find_orbit_center(poses: np.ndarray) -> np.ndarray | None:
    """Returns the point nearest to the optical axes of `poses` [N, 4, 4], if they orbit it."""
    axes, positions = poses[:, :3, 2], poses[:, :3, 3]
    outermost_axis = axes[(axes @ axes[0]).argmin()]
    if (axes @ outermost_axis).min() > np.cos(np.radians(MIN_ORBIT_DEGREES)):
        return None
    projections = np.eye(3) - axes[:, :, None] * axes[:, None]
    center = np.linalg.lstsq(projections.sum(0), np.einsum("nij,nj->i", projections, positions))[0]
    offsets = center - positions
    min_depths = np.cos(np.radians(MAX_OFF_AXIS_DEGREES)) * np.linalg.norm(offsets, axis=1)
    return center if ((offsets * axes).sum(axis=1) > min_depths).all() else None
