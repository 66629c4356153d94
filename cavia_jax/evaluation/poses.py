"""Angular errors between two camera paths, and the area under their cumulative curve."""

import numpy as np
from numpy.typing import ArrayLike

THRESHOLDS = (5, 10, 20)  # degrees
# a translation below this fraction of the path's longest has no direction
MIN_TRANSLATION_FRACTION = 1e-3


def compute_pose_errors(
    estimated: np.ndarray, expected: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rotation and translation-direction errors [F - 1], in degrees.

    `estimated` and `expected` are camera-to-world [F, 4, 4]. Each is taken relative to its first
    frame, so a similarity transform of either has no effect. A NaN in `estimated` marks a frame
    without a pose, whose errors are infinite. Where the `expected` camera is at its first position,
    the direction error is NaN.
    """
    rotations, translations = _get_relative_motion(estimated)
    true_rotations, true_translations = _get_relative_motion(expected)
    rotation = compute_rotation_angle(rotations.swapaxes(-1, -2) @ true_rotations)
    direction = compute_vector_angle(translations, true_translations)
    rotation, direction = (np.where(np.isnan(x), np.inf, x) for x in (rotation, direction))
    return rotation, np.where(has_moved(true_translations, expected), direction, np.nan)


def has_moved(translations: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Returns which `translations` [N, 3] are significant at the scale of `poses` [..., 4, 4]."""
    positions = poses[..., :3, 3].reshape(-1, 3)
    max_translation = np.linalg.norm(positions - positions[0], axis=-1).max()
    rounding = 1e-6 * max(1, np.abs(positions).max())  # of single precision
    return np.linalg.norm(translations, axis=-1) > max(
        MIN_TRANSLATION_FRACTION * max_translation, rounding
    )


def compute_rotation_angle(rotations: np.ndarray) -> np.ndarray:
    """Returns the angles of `rotations` [..., 3, 3] in degrees. Unlike arccos, it is exact at 0."""
    sine = np.linalg.norm(rotations - rotations.swapaxes(-1, -2), axis=(-1, -2)) / 8**0.5
    return np.degrees(np.arctan2(sine, (np.trace(rotations, axis1=-1, axis2=-2) - 1) / 2))


def compute_vector_angle(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the degrees (0 to 180) between vectors [..., 3], or NaN if either is zero."""
    sine = np.linalg.norm(np.cross(first, second), axis=-1)
    cosine = (first * second).sum(-1)
    return np.where((sine == 0) & (cosine == 0), np.nan, np.degrees(np.arctan2(sine, cosine)))


def compute_auc_terms(errors: ArrayLike, threshold: float) -> np.ndarray:
    """Returns a percentage for each of `errors`, whose mean is the AUC up to `threshold`.

    The AUC is the exact area under the cumulative error curve. Infinite errors give 0, and NaN
    stays NaN.
    """
    return 100 * np.clip(1 - np.asarray(errors, np.float64) / threshold, 0, 1)


def _get_relative_motion(poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rotations and translations of `poses`[1:] in the first camera's axes."""
    inverse_rotation = poses[0, :3, :3].T
    return inverse_rotation @ poses[1:, :3, :3], (
        poses[1:, :3, 3] - poses[0, :3, 3]
    ) @ inverse_rotation.T
