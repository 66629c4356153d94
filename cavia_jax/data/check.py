"""Checks cameras against their frames by epipolar error, and diagnoses convention mistakes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from cavia_jax.cameras import epipolar
from cavia_jax.data.matching import find_matched_pairs
from cavia_jax.data.record import Record
from cavia_jax.data.store import Store

REFERENCE_SIDE = 256  # errors are in pixels of a frame whose shorter side is this
GOOD_ERROR_PIXELS = 1.0  # correct cameras measure below this
BAD_ERROR_PIXELS = 2.0  # wrong cameras mostly measure above this
MAX_CORRECTED_ERROR_RATIO = 0.5  # of the corrected error to the original, to report a mistake

_OPENGL = np.diag([1.0, -1, -1, 1])
_PYTORCH3D = np.diag([-1.0, -1, 1, 1])


def _transpose_rotations(poses: np.ndarray) -> np.ndarray:
    poses = poses.copy()
    poses[:, :3, :3] = poses[:, :3, :3].swapaxes(1, 2)
    return poses


_INVERTED = "inverted (world-to-camera and camera-to-world are mixed up)"
# Pairs of a diagnosis, and the correction of the poses that undoes that mistake.
MISTAKES: tuple[tuple[str, Callable[[np.ndarray], np.ndarray]], ...] = (
    (_INVERTED, np.linalg.inv),
    (_INVERTED, lambda poses: np.linalg.inv(poses @ _OPENGL) @ _OPENGL),  # in a nerfstudio file
    (_INVERTED, lambda poses: np.linalg.inv(poses @ _PYTORCH3D) @ _PYTORCH3D),  # CO3D
    ("to have y and z flipped (OpenGL and OpenCV axes are mixed up)", lambda p: p @ _OPENGL),
    ("to have x and y flipped (PyTorch3D and OpenCV axes are mixed up)", lambda p: p @ _PYTORCH3D),
    ("inverted, and in OpenGL axes", lambda poses: np.linalg.inv(poses) @ _OPENGL),
    ("inverted, and in OpenGL axes", lambda poses: np.linalg.inv(poses @ _OPENGL)),
    ("to have transposed rotations", _transpose_rotations),
)


@dataclass(frozen=True)
class CameraCheck:
    """Epipolar errors in pixels: medians over a pair's matches, a clip's pairs, and the clips."""

    clips: dict[str, float]  # the error of each clip that has enough matches
    attempted_count: int
    error: float | None = None
    mistake: str | None = None
    corrected_error: float | None = None
    fraction_behind: float = 0.0  # of the matched points that lie behind the cameras

    @property
    def error_message(self) -> str | None:
        """The diagnosis if the cameras look wrong, or else None."""
        if self.mistake:
            return (
                f"The poses look {self.mistake}: the epipolar error is {self.error:.2f} px, "
                f"and {self.corrected_error:.2f} px with that undone."
            )
        if self.error and self.error > BAD_ERROR_PIXELS:
            return (
                f"The cameras do not fit the images: the epipolar error is {self.error:.2f} px. "
                "Check the intrinsics, and that each pose belongs to its frame."
            )
        if self.fraction_behind > 0.5:
            return (
                "The poses look inverted, or their translations negated: "
                f"{self.fraction_behind:.0%} of the matched points lie behind the cameras."
            )
        return None


def sample_records(store: Store, count: int, seed: int = 0) -> Iterator[Record]:
    """Yields up to `count` random posed clips from all splits of `store`."""
    posed_clips = [
        (split, clip_index)
        for split, clips in store.index.items()
        for clip_index, clip in enumerate(clips)
        if clip.kind != "photos" and clip.length > 1
    ]
    get_records = functools.cache(store.records)
    for position in np.random.default_rng(seed).permutation(len(posed_clips))[:count]:
        split, clip_index = posed_clips[position]
        yield get_records(split)[clip_index]


def check_cameras(records: Iterable[Record]) -> CameraCheck:
    """Measures the epipolar error of `records`, and tests whether a known correction lowers it."""
    measured = [(record.name, _measure_errors(record)) for record in records]
    errors = {name: row for name, row in measured if row is not None}
    if not errors:
        return CameraCheck({}, len(measured))
    clips = {name: float(row[0]) for name, row in errors.items()}
    error, *corrected_errors, fraction_behind = np.median(list(errors.values()), axis=0).tolist()
    best_index = int(np.argmin(corrected_errors))
    is_improved = corrected_errors[best_index] < min(
        BAD_ERROR_PIXELS, MAX_CORRECTED_ERROR_RATIO * error
    )
    # Under half a pixel, noise in the matches can favour any correction of a small move.
    if is_improved and error > GOOD_ERROR_PIXELS / 2:
        return CameraCheck(
            clips, len(measured), error, MISTAKES[best_index][0], corrected_errors[best_index]
        )
    return CameraCheck(clips, len(measured), error, fraction_behind=fraction_behind)


def _measure_errors(record: Record) -> np.ndarray | None:
    """Returns [error, error under each of `MISTAKES`, fraction behind], or None without matches."""
    if record.cameras is None:
        return None
    height, width, _ = record.image(0).shape
    intrinsics = epipolar.to_pixel_intrinsics(record.cameras.intrinsics, (height, width))
    rows = []
    for pair, matches in find_matched_pairs(record):
        poses = record.cameras.camera_to_world[pair]
        pose_variants = [poses, *(correct(poses) for _, correct in MISTAKES)]
        errors = [
            epipolar.compute_epipolar_errors(matches, variant, intrinsics[pair])
            for variant in pose_variants
        ]
        scaled = np.median(errors, axis=1) * REFERENCE_SIDE / min(width, height)
        rows.append([*scaled, epipolar.compute_fraction_behind(matches, poses, intrinsics[pair])])
    return np.median(rows, axis=0) if rows else None
