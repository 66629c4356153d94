"""Estimates the relative pose of two frames from matches, and checks matches against poses."""

import cv2
import numpy as np

from cavia_jax.cameras import epipolar

# These three are as in SuperGlue's evaluation.
RANSAC_THRESHOLD_PIXELS = 1.0
RANSAC_CONFIDENCE = 0.99999
MAX_EPIPOLAR_ERROR = 5e-4  # the sum of both squared distances to the lines, at focal length 1

MIN_MATCHES = 5
MIN_ROTATION_MATCHES = 8


def estimate_relative_pose(
    matches: np.ndarray, intrinsics: np.ndarray, rotation_only: bool
) -> np.ndarray:
    """Returns the second camera's pose [4, 4] in the first one's axes, or NaN on failure.

    `matches` [2, N, 2] and `intrinsics` [2, 3, 3] are in pixels. Without translation there is no
    essential matrix, so `rotation_only` fits only a rotation.
    """
    points = _normalize_points(matches, intrinsics)
    tolerance = RANSAC_THRESHOLD_PIXELS / intrinsics[:, 0, 0].mean()
    pose = (_fit_rotation if rotation_only else _fit_essential)(points, tolerance)
    return np.full((4, 4), np.nan) if pose is None else np.linalg.inv(pose)


def count_correct_matches(matches: np.ndarray, poses: np.ndarray, intrinsics: np.ndarray) -> int:
    """Counts the `matches` near their epipolar lines under camera-to-world `poses` [2, 4, 4].

    `matches` [2, N, 2] and `intrinsics` [2, 3, 3] are in pixels.
    """
    points = _normalize_points(matches, intrinsics)
    identity = np.stack([np.eye(3)] * 2)
    forward = epipolar.compute_line_distances(points, poses, identity)
    backward = epipolar.compute_line_distances(points[::-1], poses[::-1], identity)
    return int(np.count_nonzero(forward**2 + backward**2 < MAX_EPIPOLAR_ERROR))


def _normalize_points(matches: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    return (matches - intrinsics[:, None, :2, 2]) / intrinsics[:, None, [0, 1], [0, 1]]


def _fit_essential(points: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Returns the first-to-second transform [4, 4] for normalised `points` [2, N, 2], or None."""
    if points.shape[1] < MIN_MATCHES:
        return None
    first, second = points
    # OpenCV 5's plain RANSAC raises an error when it draws five points that are degenerate.
    solutions, inlier_mask = cv2.findEssentialMat(
        first, second, np.eye(3), cv2.USAC_DEFAULT, RANSAC_CONFIDENCE, tolerance
    )
    best_count, pose = 0, None
    for essential in () if solutions is None else solutions.reshape(-1, 3, 3):
        point_count, rotation, translation, *_ = cv2.recoverPose(
            essential, first, second, np.eye(3), distanceThresh=1e9, mask=inlier_mask.copy()
        )
        if point_count > best_count:
            best_count, pose = point_count, np.block([[rotation, translation], [np.eye(4)[3]]])
    return pose


def _fit_rotation(points: np.ndarray, tolerance: float) -> np.ndarray | None:
    """Returns a first-to-second rotation, as [4, 4], for normalised `points` [2, N, 2], or None."""
    from scipy.spatial.transform import Rotation

    if points.shape[1] < MIN_ROTATION_MATCHES:
        return None
    _, inlier_mask = cv2.findHomography(points[0], points[1], cv2.RANSAC, 2 * tolerance)
    if inlier_mask is None or inlier_mask.sum() < MIN_ROTATION_MATCHES:
        return None
    rays = np.insert(points[:, inlier_mask.ravel() > 0], 2, 1, axis=-1)
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    pose = np.eye(4)
    pose[:3, :3] = Rotation.align_vectors(rays[1], rays[0])[0].as_matrix()
    return pose
