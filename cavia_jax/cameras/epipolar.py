"""Feature matching, and the epipolar error of matches under a pair of cameras.

Throughout, `matches` is [2, N, 2] in pixels, `poses` is camera-to-world [2, 4, 4], and `intrinsics`
is [2, 3, 3] in pixels.
"""

from typing import NamedTuple

import cv2
import numpy as np

MAX_DISTANCE_RATIO = 0.8  # of Lowe's ratio test
RANSAC_THRESHOLD_PIXELS = 2.0
MIN_MATCHES = 20


class Features(NamedTuple):
    """The SIFT keypoints and descriptors of one image."""

    points: np.ndarray  # [N, 2] in pixels, the first pixel's centre at 0.5
    descriptors: np.ndarray


def find_features(image: np.ndarray) -> Features:
    """Returns the SIFT features of `image`, uint8 [H, W, 3]."""
    sift = cv2.SIFT.create(2000, contrastThreshold=0.02, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), None)
    return Features(np.reshape([point.pt for point in keypoints], (-1, 2)) + 0.5, descriptors)


def find_candidate_matches(first: Features, second: Features) -> np.ndarray:
    """Returns the matches [2, N, 2] between `first` and `second` that pass Lowe's ratio test."""
    if min(len(first.points), len(second.points)) < 2:
        return np.empty((2, 0, 2))
    candidates = cv2.BFMatcher().knnMatch(first.descriptors, second.descriptors, k=2)
    good_matches = [
        match
        for match, second_best in candidates
        if match.distance < MAX_DISTANCE_RATIO * second_best.distance
    ]
    pairs = [[*first.points[m.queryIdx], *second.points[m.trainIdx]] for m in good_matches]
    # SIFT repeats a keypoint for each of its orientations.
    return np.stack(np.split(np.unique(np.reshape(pairs, (-1, 4)), axis=0), 2, axis=1))


def match_features(first: Features, second: Features) -> np.ndarray | None:
    """Returns the RANSAC inlier matches [2, N, 2], or None if there are under `MIN_MATCHES`.

    The selection does not depend on any camera pose.
    """
    points = find_candidate_matches(first, second)
    if min(points.shape[1], len(second.points)) < MIN_MATCHES:
        return None
    _, inlier_mask = cv2.findFundamentalMat(
        points[0], points[1], cv2.FM_RANSAC, RANSAC_THRESHOLD_PIXELS, 0.999
    )
    if inlier_mask is None or inlier_mask.sum() < MIN_MATCHES:
        return None
    return points[:, inlier_mask.ravel() > 0]


def to_pixel_intrinsics(intrinsics: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Converts normalised `intrinsics` [..., 3, 3] to pixels of `size` (height, width)."""
    return np.diag([size[1], size[0], 1.0]) @ intrinsics


def compute_epipolar_lines(
    points: np.ndarray, poses: np.ndarray, intrinsics: np.ndarray
) -> np.ndarray | None:
    """Returns the epipolar lines [N, 3] in the second image of `points` [N, 2] in the first.

    The lines have unit normals. Returns None if the two `poses` have the same position.
    """
    relative = np.linalg.inv(poses[1]) @ poses[0]
    if np.linalg.norm(relative[:3, 3]) <= 1e-9 * max(1, np.abs(poses[:, :3, 3]).max()):
        return None
    lines = np.cross(relative[:3, 3], _compute_rays(points, poses, intrinsics)) @ np.linalg.inv(
        intrinsics[1]
    )
    return lines / np.maximum(np.linalg.norm(lines[:, :2], axis=1, keepdims=True), 1e-300)


def compute_epipolar_errors(
    matches: np.ndarray, poses: np.ndarray, intrinsics: np.ndarray
) -> np.ndarray:
    """Returns each match's distance [N] from its epipolar line, averaged over the two images.

    Under a pure rotation, it is the distance from the point's rotated position.
    """
    forward = compute_line_distances(matches, poses, intrinsics)
    backward = compute_line_distances(matches[::-1], poses[::-1], intrinsics[::-1])
    return (forward + backward) / 2


def compute_fraction_behind(
    matches: np.ndarray, poses: np.ndarray, intrinsics: np.ndarray
) -> float:
    """Returns the fraction of `matches` that triangulate behind the cameras, beyond noise.

    Negated translations give the same epipolar lines as the true ones, so only this detects them.
    """
    parallax, unit_parallax = _compute_parallax(matches, poses, intrinsics)
    is_behind = (unit_parallax * parallax).sum(axis=1) < -1e-12
    has_parallax = np.linalg.norm(parallax, axis=1) * intrinsics[1, 0, 0] > RANSAC_THRESHOLD_PIXELS
    return float(np.mean(is_behind & has_parallax))


def triangulate_inverse_depths(
    matches: np.ndarray, poses: np.ndarray, intrinsics: np.ndarray
) -> np.ndarray:
    """Returns each match's inverse depth [N] in the first camera. Noise can make it negative."""
    parallax, unit_parallax = _compute_parallax(matches, poses, intrinsics)
    squared_norms = np.maximum(np.square(unit_parallax).sum(axis=1), 1e-300)
    return (unit_parallax * parallax).sum(axis=1) / squared_norms


def _compute_parallax(
    matches: np.ndarray, poses: np.ndarray, intrinsics: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cross products [N, 3] of each match's rays, and what they would be at depth 1."""
    first_rays = _compute_rays(matches[0], poses, intrinsics)
    second_rays = _compute_rays(matches[1], poses[[1, 1]], intrinsics[[1, 1]])
    baseline = (np.linalg.inv(poses[1]) @ poses[0])[:3, 3]
    return np.cross(second_rays, first_rays), np.cross(baseline, second_rays)


def compute_line_distances(
    matches: np.ndarray, poses: np.ndarray, intrinsics: np.ndarray
) -> np.ndarray:
    """Returns the distances [N] of `compute_epipolar_errors`, in the second image only."""
    if (lines := compute_epipolar_lines(matches[0], poses, intrinsics)) is not None:
        return np.abs((lines[:, :2] * matches[1]).sum(axis=1) + lines[:, 2])
    projected = _compute_rays(matches[0], poses, intrinsics) @ intrinsics[1].T
    return np.linalg.norm(projected[:, :2] / projected[:, 2:] - matches[1], axis=1)


def _compute_rays(points: np.ndarray, poses: np.ndarray, intrinsics: np.ndarray) -> np.ndarray:
    """Returns the first camera's rays [N, 3] through `points`, in the second camera's axes."""
    rotation = poses[1, :3, :3].T @ poses[0, :3, :3]
    return (
        np.column_stack([points, np.ones(len(points))])
        @ (rotation @ np.linalg.inv(intrinsics[0])).T
    )
