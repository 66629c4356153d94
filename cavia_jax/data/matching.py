"""Matches features between the frames of a stored clip, and measures its scene depth from them."""

import functools
from collections.abc import Iterator

import numpy as np

from cavia_jax.cameras import epipolar
from cavia_jax.cameras.scale import SceneDepth
from cavia_jax.data.record import Record

PAIRS_PER_CLIP = 4
MAX_ERROR_FRACTION = 0.01  # of a frame's shorter side: the epipolar error of a point that is still
MIN_STILL_POINTS = 10
MIN_BASELINE_FRACTION = 0.1  # of a clip's longest baseline; a shorter one mostly measures noise


def measure_inverse_depths(record: Record) -> np.ndarray:
    """Returns rows [K, 2] of a frame's index and its matched points' median inverse depth.

    The rows are in frame order. Without usable matches, there is one row, whose depth is NaN.
    """
    rows = []
    if record.cameras is not None and np.ptp(record.cameras.positions, axis=0).any():
        size = record.image(0).shape[:2]
        intrinsics = epipolar.to_pixel_intrinsics(record.cameras.intrinsics, size)
        for pair, matches in find_matched_pairs(record):
            cameras = record.cameras.camera_to_world[pair], intrinsics[pair]
            errors = epipolar.compute_epipolar_errors(matches, *cameras)
            matches = matches[:, errors < MAX_ERROR_FRACTION * min(size)]
            if matches.shape[1] >= MIN_STILL_POINTS:
                inverse_depth = np.median(epipolar.triangulate_inverse_depths(matches, *cameras))
                baseline = record.cameras[pair].relative().max_distance
                rows.append((pair[0], max(inverse_depth, 0), baseline))
    min_baseline = MIN_BASELINE_FRACTION * max((baseline for *_, baseline in rows), default=0)
    return np.array([row[:2] for row in sorted(rows) if row[2] > min_baseline] or [(0, np.nan)])


def interpolate_scene_depth(inverse_depths: np.ndarray, frame_index: int) -> SceneDepth | None:
    """Returns the scene depth at `frame_index`, from the rows of `measure_inverse_depths`."""
    inverse_depth = float(np.interp(frame_index, *inverse_depths.T))
    if np.isnan(inverse_depth):
        return None
    return SceneDepth(1 / inverse_depth if inverse_depth else np.inf, "posed frames")


def find_matched_pairs(record: Record) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields (two frame indices, matches [2, N, 2]) for up to `PAIRS_PER_CLIP` pairs of `record`.

    Each pair is as far apart as still matches, because any pose fits nearby frames.
    """

    @functools.cache
    def get_features(index: int) -> epipolar.Features:
        return epipolar.find_features(record.image(index))

    last_index = record.length - 1
    for anchor in np.unique(np.linspace(0, last_index, PAIRS_PER_CLIP).astype(int)).tolist():
        gap = max(1, last_index // 2)
        while gap:
            if record.views > 1:  # the scene moves, so compare two views at one time
                time = min(last_index, gap + gap * anchor // last_index)
                pair = [time, time + record.length * (1 + anchor % (record.views - 1))]
            else:
                pair = [anchor, anchor + gap if anchor + gap <= last_index else anchor - gap]
            if (matches := epipolar.match_features(*map(get_features, pair))) is not None:
                yield pair, matches
                break
            gap //= 2
