"""Estimates cameras that only rotate, to which structure from motion would give a false path."""

import itertools
from collections.abc import Sequence

import cv2
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.spatial.transform import Rotation

from cavia_jax.cameras import Cameras, pinhole
from cavia_jax.cameras.sfm import FOCAL_GUESS

MAX_CORNER_COUNT = 1000
MIN_TRACK_COUNT = 50
MAX_ROUND_TRIP_ERROR = 0.5  # pixels, for a corner tracked forwards and then backwards
MAX_RELATIVE_ERROR = 1 / 256  # of the shorter side: a pixel, at the size of training
# The fraction of corners that the rotation must explain. The rest are outliers or on moving
# objects, which the masks miss most often under pure rotation.
STATIC_INLIER_FRACTION = 0.8
INLIER_FRACTION = 0.5
FOCAL_RANGE = (0.3, 6.0)  # longer sides

# A frame's index, and the positions [N, 2] of the same corners in it and in a later frame.
Tracks = tuple[int, np.ndarray, np.ndarray]


def estimate_rotating_cameras(
    frames: Sequence[np.ndarray], motion_masks: Sequence[np.ndarray] | None
) -> tuple[Cameras, int] | None:
    """Returns cameras for `frames` and the track count, or None if pure rotation does not fit.

    `motion_masks` marks the moving pixels of each frame, and is None for a static scene.
    """
    images = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]
    if not (tracks := _track_corners(images, motion_masks)):
        return None
    size = np.array(images[0].shape[::-1])
    inlier_fraction = STATIC_INLIER_FRACTION if motion_masks is None else INLIER_FRACTION
    longest_tracks = list({track[0]: track for track in tracks}.values())

    def compute_error(log_focal: float) -> float:
        focal = np.exp(log_focal) * size.max()
        errors = (_fit_rotation(a, b, focal, size)[1] for _, a, b in longest_tracks)
        return max(np.quantile(error, inlier_fraction) for error in errors) / size.min()

    best = minimize_scalar(compute_error, bounds=np.log(FOCAL_RANGE), options={"xatol": 0.005})
    # A small rotation barely constrains the focal length, so the default may fit as well as any.
    is_focal_ambiguous = compute_error(np.log(FOCAL_GUESS)) < min(
        1.2 * best.fun, MAX_RELATIVE_ERROR
    )
    # At the longest focal length, a rotation is indistinguishable from a slide along a wall.
    if best.fun > MAX_RELATIVE_ERROR or (
        not is_focal_ambiguous and np.exp(best.x) > 0.9 * FOCAL_RANGE[1]
    ):
        return None
    focal = (FOCAL_GUESS if is_focal_ambiguous else np.exp(best.x)) * size.max()

    poses = np.tile(np.eye(4), (len(frames), 1, 1))
    for pose, (start_index, a, b) in zip(poses[1:], tracks, strict=True):
        pose[:3, :3] = poses[start_index, :3, :3] @ _fit_rotation(a, b, focal, size)[0].as_matrix()
    return Cameras(poses, pinhole(*focal / size)), sum(len(a) for _, a, _ in longest_tracks)


def _track_corners(
    images: Sequence[np.ndarray], motion_masks: Sequence[np.ndarray] | None
) -> list[Tracks]:
    """Returns tracks to each of `images`[1:], from the last frame at which corners were detected.

    Corners are detected again once two thirds are lost. Returns [] if tracking fails.
    """
    tracks: list[Tracks] = []
    start_points: np.ndarray = np.empty((0, 2))
    points = start_points
    start_index = detected_count = 0
    for index, (before, after) in enumerate(itertools.pairwise(images)):
        if len(points) <= detected_count / 3:
            corners = cv2.goodFeaturesToTrack(before, MAX_CORNER_COUNT, 0.01, 7)
            if corners is None:
                return []
            start_index = index
            detected_count = len(corners)
            start_points = points = corners[:, 0]
        tracked, forward_status, _ = cv2.calcOpticalFlowPyrLK(before, after, points, points.copy())
        returned, backward_status, _ = cv2.calcOpticalFlowPyrLK(
            after, before, tracked, tracked.copy()
        )
        valid_mask = np.logical_and(forward_status, backward_status)[:, 0]
        valid_mask &= np.linalg.norm(returned - points, axis=-1) < MAX_ROUND_TRIP_ERROR
        valid_mask &= ((tracked >= 0) & (tracked < after.shape[::-1])).all(-1)
        if motion_masks is not None:
            valid_mask[valid_mask] = ~motion_masks[index + 1][
                *tracked[valid_mask].astype(int).T[::-1]
            ]
        start_points, points = start_points[valid_mask], tracked[valid_mask]
        if len(points) < MIN_TRACK_COUNT:
            return []
        tracks.append((start_index, start_points, points))
    return tracks


def _fit_rotation(
    first: np.ndarray, second: np.ndarray, focal: float, size: np.ndarray
) -> tuple[Rotation, np.ndarray]:
    """Returns the second camera's rotation in the first's axes, and each corner's pixel error.

    `first` and `second` [N, 2], `focal` and `size` (width, height) are in pixels.
    """
    a, b = (np.c_[p + 0.5 - size / 2, np.full(len(p), focal)] for p in (first, second))
    rays = [x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b)]
    errors = np.zeros(len(a))
    for _ in range(5):  # iteratively reweighted, to suppress outliers
        rotation = Rotation.align_vectors(*rays, 1 / (0.25 + errors**2))[0]
        rotated = rotation.apply(b)
        errors = np.linalg.norm(rotated[:, :2] * focal / rotated[:, 2:] - a[:, :2], axis=-1)
    return rotation, errors
