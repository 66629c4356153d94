"""Drops the repeated frames that a conversion to a higher frame rate inserts."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from cavia_jax.curation.videos.windows import TimedFrame

MAX_REPEAT_COUNT = 4  # a longer run of equal frames is a still shot
# Motion is the mean optical flow in pixels of a thumbnail. Unlike a difference of pixel values, it
# stays small where a repeat is encoded as a keyframe.
FLOW_SIZE = 128
MAX_REPEAT_MOTION = 0.5
MIN_SURROUNDING_MOTION = 0.1  # above the noise of a still shot
MOTION_RATIO = 3  # of the steps around a run of repeats to any step within it


def drop_repeated_frames(timed_frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
    """Yields `timed_frames` without the short runs of repeats that interrupt a motion."""
    steps = _measure_steps(timed_frames)
    pending: deque[tuple[float, TimedFrame]] = deque()
    while True:
        pending.extend(itertools.islice(steps, MAX_REPEAT_COUNT + 2 - len(pending)))
        if not pending:
            return
        repeat_count = _count_repeats([motion for motion, _ in pending])
        yield pending.popleft()[1]
        for _ in range(repeat_count):
            pending.popleft()


def _measure_steps(timed_frames: Iterable[TimedFrame]) -> Iterator[tuple[float, TimedFrame]]:
    """Yields (motion since the previous frame, timed frame). The first motion is infinite."""
    optical_flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    previous, motion = None, math.inf
    for time, frame in timed_frames:
        gray = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        thumbnail = cv2.resize(gray, (FLOW_SIZE,) * 2, interpolation=cv2.INTER_AREA)
        if previous is not None:
            flow = optical_flow.calc(previous, thumbnail, None)  # type: ignore[call-overload]
            motion = np.linalg.norm(flow, axis=-1).mean()
        previous = thumbnail
        yield motion, (time, frame)


def _count_repeats(motions: list[float]) -> int:
    """Returns how many frames repeat the first, given the motion into each frame in `motions`."""
    before, *later = *motions, math.inf  # the sentinel is reached only at the end of the video
    for count in range(min(MAX_REPEAT_COUNT, len(later) - 1), 0, -1):
        within, around = max(later[:count]), min(before, later[count])
        min_around = max(MIN_SURROUNDING_MOTION, MOTION_RATIO * within)
        if within < MAX_REPEAT_MOTION and min_around < around < math.inf:
            return count
    return 0
