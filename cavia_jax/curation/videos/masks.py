"""Masks independently moving pixels, whose optical flow violates the epipolar geometry."""

import itertools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from cavia_jax.curation.videos.images import compute_texture_mask, resize_to_gray

SHORT_SIDE = 192  # the lengths below are pixels at this size
# Flow is followed through a few frames so that a slow walk shows, but not far, since it drifts.
MAX_STEPS, SUFFICIENT_DISPLACEMENT = 3, 10
# A moving pixel is this far from its epipolar line, and this many times farther than most.
EPIPOLAR_TOLERANCE, OUTLIER_RATIO = 0.75, 6
GRID_STRIDE = 4  # between the points that the camera's motion is fitted to
MIN_POINT_COUNT = 50


def compute_motion_masks(frames: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns a bool mask [H, W] of the moving pixels in each of two or more `frames`.

    An object is missed if it moves along its epipolar lines, or fills half of the image.
    """
    images = [resize_to_gray(frame, SHORT_SIDE) for frame in frames]
    flow_estimator: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    forward = [flow_estimator.calc(a, b, None) for a, b in itertools.pairwise(images)]
    backward = [flow_estimator.calc(b, a, None) for a, b in itertools.pairwise(images)]
    masks = []
    for index, image in enumerate(images):
        flow_sequences = [flows for flows in (forward[index:], backward[:index][::-1]) if flows]
        valid_mask = compute_texture_mask(image)
        # An occluded pixel has wrong flow in one time direction, so both must agree.
        moving = np.all(
            [_find_epipolar_outliers(flows, valid_mask) for flows in flow_sequences], axis=0
        )
        mask = cv2.morphologyEx(moving.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
        mask = cv2.dilate(mask, np.ones((7, 7), np.uint8))
        masks.append(cv2.resize(mask, frames[index].shape[1::-1]) > 0)
    return masks


def _find_epipolar_outliers(flows: Sequence[np.ndarray], valid_mask: np.ndarray) -> np.ndarray:
    """Returns which pixels of `valid_mask` [H, W] end far from their epipolar lines.

    `flows` are consecutive fields [H, W, 2], which are chained from the first frame.
    """
    source = target = np.dstack(list(np.indices(valid_mask.shape, np.float32))[::-1])
    for flow in flows[:MAX_STEPS]:
        target = target + cv2.remap(flow, target, None, cv2.INTER_LINEAR)
        x, y = cv2.split(target)
        valid_mask = valid_mask & (x >= 0) & (y >= 0) & (x < x.shape[1] - 1) & (y < y.shape[0] - 1)
        if (
            np.median(np.linalg.norm((target - source)[::GRID_STRIDE, ::GRID_STRIDE], axis=-1))
            > SUFFICIENT_DISPLACEMENT
        ):
            break
    first, second = (
        points[::GRID_STRIDE, ::GRID_STRIDE][valid_mask[::GRID_STRIDE, ::GRID_STRIDE]]
        for points in (source, target)
    )
    if len(first) < MIN_POINT_COUNT:
        return np.zeros_like(valid_mask)
    fundamental, _ = cv2.findFundamentalMat(first, second, cv2.FM_LMEDS)
    if fundamental is None:
        return np.zeros_like(valid_mask)
    a, b, c = cv2.split(cv2.transform(source, fundamental[:3]))
    errors = np.abs(a * x + b * y + c) / np.hypot(a, b).clip(1e-12)
    return valid_mask & (
        errors > max(EPIPOLAR_TOLERANCE, OUTLIER_RATIO * np.median(errors[valid_mask]))
    )
