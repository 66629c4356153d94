"""Classifies camera motion into the paper's eight classes, from Farnebäck's optical flow."""

import itertools
from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from cavia_jax.curation.videos.images import compute_texture_mask, resize_to_gray

SHORT_SIDE = 128  # the flow is exact to a small part of a pixel, so this is enough
# Open-Sora's bound is one pixel in half a second, at any size. Here it is at 360 lines.
STATIC_SPEED = 2 / 360  # shorter sides per second
# A moving camera leaves almost no pixel static. Against a plain wall, moving objects may have most
# of the texture, so the median speed would miss a static camera.
SPEED_QUANTILE = 0.25
STEP_SECONDS = 0.5  # seconds
MIN_AGREEMENT = 0.3  # the mean cosine between the flow and that of its class
MIN_TEXTURED_FRACTION = 0.01


def classify_steps(frames: Sequence[np.ndarray], times: Sequence[float]) -> list[tuple[str, float]]:
    """Returns the motion class and speed of each interval of about `STEP_SECONDS` in `frames`.

    `times` are in seconds. The flow between neighbouring frames is summed, which follows a fast pan
    and cancels camera shake.
    """
    images = [resize_to_gray(frame, SHORT_SIDE) for frame in frames]
    step_count = int(np.clip(round((times[-1] - times[0]) / STEP_SECONDS), 1, len(frames) - 1))
    bounds = np.linspace(0, len(frames) - 1, step_count + 1).round().astype(int)
    steps = []
    for first, last in itertools.pairwise(bounds):
        pairs = itertools.pairwise(images[first : last + 1])
        flow = np.sum([_compute_flow(*pair) for pair in pairs], axis=0)
        seconds = max(times[last] - times[first], 1e-3)
        steps.append(
            classify_flow(
                flow / np.float32(SHORT_SIDE * seconds), compute_texture_mask(images[first])
            )
        )
    return steps


def classify_flow(flow: np.ndarray, texture_mask: np.ndarray) -> tuple[str, float]:
    """Returns the motion class and speed of `flow` [H, W, 2], in shorter sides per second.

    Only the pixels in `texture_mask` [H, W] are used.
    """
    if texture_mask.mean() < MIN_TEXTURED_FRACTION:
        return "unknown", 0.0
    speeds, angles = cv2.cartToPolar(flow[..., 0], flow[..., 1])
    if (speed := float(np.quantile(speeds[texture_mask], SPEED_QUANTILE))) < STATIC_SPEED:
        return "static", speed
    height, width = texture_mask.shape
    rows, columns = np.indices(texture_mask.shape)
    outward = np.arctan2(rows - (height - 1) / 2, columns - (width - 1) / 2)
    # The image moves opposite to the camera, and y points down.
    expected = {
        "pan left": 0,
        "tilt up": np.pi / 2,
        "pan right": np.pi,
        "tilt down": -np.pi / 2,
        "zoom in": outward,
        "zoom out": outward + np.pi,
    }
    agreement, name = max(
        (np.cos(angles - direction)[texture_mask].mean(), name)
        for name, direction in expected.items()
    )
    return name if agreement >= MIN_AGREEMENT else "unknown", speed


def vote_motion_class(classes: Sequence[str]) -> str:
    """Returns a clip's class from its steps' `classes`, by the paper's rule.

    Any static or unknown step makes it "static". Otherwise it is the majority class, or "mixed".
    """
    if {"static", "unknown"} & {*classes}:
        return "static"
    [(name, votes)] = Counter(classes).most_common(1)
    return name if votes > len(classes) / 2 else "mixed"


def _compute_flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return cv2.calcOpticalFlowFarneback(first, second, np.empty(0), 0.5, 3, 15, 3, 5, 1.2, 0)
