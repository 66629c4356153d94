"""Splits a video into shots at its cuts, and shots into windows, holding one window at a time."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cavia_jax.curation.videos.letterbox import find_content_region

CUT_MIN_DIFFERENCE = 12  # between consecutive thumbnails, out of 255
CUT_RATIO = 2.5  # a cut's difference is this many times that of the surrounding steps
CUT_CONTEXT = 3  # the number of surrounding steps on each side
GAP_RATIO = 5  # a frame interval this many times the typical one also counts as a cut
THUMBNAIL_SIZE = 64

TimedFrame = tuple[float, np.ndarray]


class Window(NamedTuple):
    """The frames of one candidate clip, taken at `stride` from a shot."""

    times: Sequence[float]  # seconds
    frames: Sequence[np.ndarray]  # uint8 [H, W, 3]
    stride: int


def split_into_shots(timed_frames: Iterable[TimedFrame]) -> Iterator[Iterator[TimedFrame]]:
    """Yields an iterator of (seconds, frame) for each shot. Each is valid until the next."""
    for _, shot in itertools.groupby(_assign_shot_indices(timed_frames), key=lambda pair: pair[0]):
        yield (timed_frame for _, timed_frame in shot)


def split_into_windows(
    shot: Iterator[TimedFrame], frame_count: int, min_frame_count: int, strides: Iterator[int]
) -> Iterator[Window]:
    """Yields non-overlapping windows of `frame_count` frames from `shot`.

    Each takes the next of `strides`, or the largest smaller stride that fits. The remainder makes a
    window if it has `min_frame_count` frames. A shot shorter than that is yielded whole, so that
    the report can list it.
    """
    buffer: list[TimedFrame] = []
    for window_index, requested_stride in enumerate(strides):
        buffer += itertools.islice(shot, max(0, frame_count * requested_stride - len(buffer)))
        if not buffer or (window_index and len(buffer) < min_frame_count):
            return
        stride = max(1, min(requested_stride, (len(buffer) - 1) // (frame_count - 1)))
        selected = buffer[: frame_count * stride : stride]
        buffer = buffer[frame_count * stride :]
        yield Window([time for time, _ in selected], [frame for _, frame in selected], stride)


def _assign_shot_indices(timed_frames: Iterable[TimedFrame]) -> Iterator[tuple[int, TimedFrame]]:
    """Yields each of `timed_frames` with the index of its shot, which increases at each cut."""
    steps: deque[tuple[float, float]] = deque(maxlen=2 * CUT_CONTEXT + 1)
    pending: deque[TimedFrame] = deque()  # until the steps after them are known
    shot_index, previous = 0, None
    for timed_frame in itertools.chain(timed_frames, [None] * CUT_CONTEXT):
        step = (np.nan, np.nan)
        if timed_frame:
            thumbnail = cv2.resize(
                timed_frame[1], (THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA
            )
            if previous:
                step = (
                    _compute_frame_difference(previous[1], thumbnail),
                    timed_frame[0] - previous[0],
                )
            previous = timed_frame[0], thumbnail
            pending.append(timed_frame)
        steps.append(step)
        if len(steps) > CUT_CONTEXT:
            shot_index += _is_cut(np.array(steps))
            yield shot_index, pending.popleft()


def _compute_frame_difference(before: np.ndarray, after: np.ndarray) -> float:
    """Returns the mean difference of two thumbnails, after compensating for any translation.

    The compensation lets a cut be detected between two fast pans. Black bars are left out,
    since they would dilute the mean.
    """
    region = find_content_region([before, after])
    pair = np.array([before[region], after[region]], np.float32)
    (x, y), _ = cv2.phaseCorrelate(*pair.mean(-1))
    shift = np.nan_to_num([[1, 0, x], [0, 1, y]])
    shifted = cv2.warpAffine(pair[0], shift, pair.shape[2:0:-1], borderMode=cv2.BORDER_REPLICATE)
    return min(
        float(np.abs(cv2.blur(pair[1] - image, (5, 5))).mean()) for image in (pair[0], shifted)
    )


def _is_cut(steps: np.ndarray) -> bool:
    """Returns whether the step with `CUT_CONTEXT` later ones in `steps` is a cut.

    `steps` [N, 2] holds the difference and the seconds between consecutive frames.
    """
    difference, interval = steps[-1 - CUT_CONTEXT]
    if np.isnan(difference):
        return False
    # The second largest, since the largest may be the cut itself.
    typical = np.sort(np.nan_to_num(steps), axis=0)[-2]
    return bool(
        difference > max(CUT_MIN_DIFFERENCE, CUT_RATIO * typical[0])
        or interval > GAP_RATIO * typical[1] > 0
    )
