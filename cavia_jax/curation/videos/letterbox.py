"""Finds the black bars of letterboxed and pillarboxed video.

PyAV's wheels lack FFmpeg's cropdetect, which would also crop the dark parts of a scene.
"""

from collections.abc import Sequence

import cv2
import numpy as np

MAX_BLACK_LEVEL = 24  # of 255; a wrong range tag lifts black to 16
BLACK_TOLERANCE = 4  # levels above a bar's own, for compression noise
EDGE_WIDTH = 3  # rows over which resizing and compression may blur a bar's edge
MIN_CONTENT_COVERAGE = 0.5  # the fraction of the content's first row that is not black
MAX_BAR_COVERAGE = 0.25  # the same for a bar's rows, which may hold a logo


def find_content_region(frames: Sequence[np.ndarray]) -> tuple[slice, slice]:
    """Returns the rows and the columns of `frames`, uint8 [H, W, 3], that lie between bars."""
    image = sum(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32) for frame in frames)
    mean_image = np.divide(image, len(frames))
    return _find_content_rows(mean_image), _find_content_rows(mean_image.T)


def _find_content_rows(image: np.ndarray) -> slice:
    """Returns the rows of the greyscale `image` between a pair of bars, or else all rows.

    Unlike a dark part of a scene, bars lie on opposite sides and end in a straight edge.
    """
    black_level = np.median(image[[0, -1]], axis=1).max()
    if black_level > MAX_BLACK_LEVEL:
        return slice(0, len(image))
    coverage = (image > black_level + BLACK_TOLERANCE).mean(axis=1)
    brightness = image.mean(axis=1)
    top, bottom = (_measure_bar(coverage[::step], brightness[::step]) for step in (1, -1))
    if not (top and bottom):
        # Dark content may hide one bar's edge. That bar is then taken to match the other.
        thickness = top or bottom
        opposite_rows = coverage[:: -1 if top else 1][: max(1, thickness - EDGE_WIDTH)]
        top = bottom = thickness if opposite_rows.max() <= MAX_BAR_COVERAGE else 0
    return slice(top, len(image) - bottom) if top + bottom < len(image) else slice(0, len(image))


def _measure_bar(coverage: np.ndarray, brightness: np.ndarray) -> int:
    """Returns the number of leading rows that form a bar with a straight edge, or 0.

    `coverage` is the fraction of each row that is not black, and `brightness` is its mean.
    """
    edge = int(np.argmax(coverage > MIN_CONTENT_COVERAGE))
    if not edge or coverage[max(0, edge - EDGE_WIDTH)] > MAX_BAR_COVERAGE:
        return 0
    blurred_rows = brightness[edge : edge + EDGE_WIDTH + 1]
    return edge + int(np.argmax(blurred_rows >= 0.9 * blurred_rows[-1]))
