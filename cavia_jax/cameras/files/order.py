"""Orders a set of posed images into paths, for formats that do not record an order."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cavia_jax.cameras.files.posed_images import PosedImage, get_natural_sort_key, to_cameras
from cavia_jax.cameras.path import is_stationary
from cavia_jax.errors import CaviaError

# A distance combines the rotation, in radians, and the translation, in extents of the whole set.
MIN_JUMP_DISTANCE = 0.25
JUMP_RATIO = 4.0  # of a jump to the adjacent steps
RIG_JUMP_RATIO = 2.0  # the same, where the names suggest a rig
MAX_LENGTH_RATIO = 0.9  # of the path in file order to the path in name order, to prefer the former
# Along a path, frames a few apart are farther from each other than neighbours are.
MIN_DISTANCE_GROWTH = 1.4
FRAME_OFFSETS = (2, 3, 4)
MIN_FRAMES_TO_CHECK = 10  # fewer frames may be keyframes, which are far apart on purpose


def split_into_paths(posed_images: Sequence[PosedImage]) -> list[list[PosedImage]]:
    """Orders `posed_images` along a path, and splits it wherever the camera jumps.

    Raises CaviaError if neither the file's order nor the names' order is a path.
    """
    pose_vectors = dict(zip(posed_images, _compute_pose_vectors(posed_images), strict=True))

    def get_vectors(order: Sequence[PosedImage]) -> np.ndarray:
        return np.array([pose_vectors[posed_image] for posed_image in order])

    rig_order = _sort_by_rig_camera(posed_images)
    order = rig_order or sorted(
        posed_images, key=lambda posed_image: get_natural_sort_key(posed_image.image)
    )
    lacks_unique_names = len({posed_image.image for posed_image in posed_images} - {""}) < len(
        posed_images
    )
    if not rig_order and (
        lacks_unique_names or _is_file_order_better(get_vectors(posed_images), get_vectors(order))
    ):
        order = list(posed_images)

    boundaries = [
        0,
        *_find_jumps(order, _compute_step_lengths(get_vectors(order)), bool(rig_order)),
        len(order),
    ]
    paths = [order[start:stop] for start, stop in itertools.pairwise(boundaries)]
    for path in (path for path in paths if len(path) >= MIN_FRAMES_TO_CHECK):
        near, *far = (
            _compute_step_lengths(get_vectors(path), frame_offset)
            for frame_offset in (1, *FRAME_OFFSETS)
        )
        if (
            near.mean() > MIN_JUMP_DISTANCE / 2
            and max(map(np.mean, far)) < MIN_DISTANCE_GROWTH * near.mean()
        ):
            jump = describe_jump(*path[near.argmax() :][:2])
            raise CaviaError(f"{jump} The frames are in no order: list or name them along a path.")
    return paths


def describe_jump(before: PosedImage, after: PosedImage) -> str:
    """Returns a sentence that reports a jump between the images `before` and `after`."""
    names = (posed_image.image or "an unnamed frame" for posed_image in (before, after))
    return f"{after.location}: the camera jumps from {' to '.join(names)}."


def _compute_pose_vectors(posed_images: Sequence[PosedImage]) -> np.ndarray:
    """Returns each pose as a vector [F, 12] whose Euclidean distances compare cameras."""
    cameras = to_cameras(posed_images).relative()
    extent = np.inf if is_stationary(cameras) else np.linalg.norm(np.ptp(cameras.positions, axis=0))
    rotations = cameras.camera_to_world[:, :3, :3].reshape(-1, 9) / 2**0.5
    return np.hstack([cameras.positions / extent, rotations])


def _compute_step_lengths(vectors: np.ndarray, frame_offset: int = 1) -> np.ndarray:
    """Returns the distances between `vectors` [F, D] that are `frame_offset` apart."""
    return np.linalg.norm(vectors[frame_offset:] - vectors[:-frame_offset], axis=-1)


def _is_file_order_better(in_file_order: np.ndarray, in_name_order: np.ndarray) -> bool:
    """Returns whether the path `in_file_order` is clearly shorter than that `in_name_order`.

    A path that is shorter only by zigzagging between the cameras of a rig does not count.
    """
    if (
        _compute_step_lengths(in_file_order).sum()
        >= MAX_LENGTH_RATIO * _compute_step_lengths(in_name_order).sum()
    ):
        return False
    file_roughness, name_roughness = (
        np.median(_compute_step_lengths(np.diff(points, axis=0)))
        for points in (in_file_order, in_name_order)
    )
    return bool(file_roughness <= 2 * name_roughness + 1e-6)


def _split_frame_number(posed_image: PosedImage) -> tuple[str, int]:
    """Returns the image's name with its last number replaced by #, and that number."""
    match = re.fullmatch(r"(.*?)(\d{1,18})(\D*)", posed_image.image[-256:])
    return (f"{match[1]}#{match[3]}", int(match[2])) if match else (posed_image.image, 0)


def _sort_by_rig_camera(posed_images: Sequence[PosedImage]) -> list[PosedImage]:
    """Sorts a rig's images by camera, then by frame. Returns [] if they are not from a rig.

    A rig has several name patterns with mostly the same frame numbers.
    """
    numbers_by_pattern = defaultdict(set)
    for name, number in map(_split_frame_number, posed_images):
        numbers_by_pattern[name].add(number)
    shared_count = len(set.intersection(*numbers_by_pattern.values()))
    if len(numbers_by_pattern) < 2 or shared_count < max(
        2, 0.7 * max(map(len, numbers_by_pattern.values()))
    ):
        return []
    return sorted(
        posed_images,
        key=lambda posed_image: (
            get_natural_sort_key(_split_frame_number(posed_image)[0]),
            _split_frame_number(posed_image)[1],
        ),
    )


def _find_jumps(order: Sequence[PosedImage], steps: np.ndarray, is_rig: bool) -> list[int]:
    """Returns the indices of the frames that follow a jump, given the distances `steps` [F - 1].

    A long step is no jump if a gap in the frame numbers explains it.
    """
    names, numbers = map(np.array, zip(*map(_split_frame_number, order), strict=True))
    has_same_pattern = names[1:] == names[:-1]
    gaps = np.where(has_same_pattern, np.abs(np.diff(numbers)), 0)
    median_gap = np.median(gaps[gaps > 0]) if gaps.any() else 1
    speeds = steps / np.maximum(gaps / median_gap, 1)
    adjacent_steps = np.maximum(np.r_[0, steps[:-1]], np.r_[steps[1:], 0])[: len(steps)]
    jumps = is_rig & ~has_same_pattern & (steps > RIG_JUMP_RATIO * adjacent_steps + 1e-6)
    if len(order) >= MIN_FRAMES_TO_CHECK and (nonzero_steps := steps[steps > 1e-6]).size:
        jumps |= (steps > MIN_JUMP_DISTANCE) & (
            speeds > JUMP_RATIO * np.maximum(adjacent_steps, np.median(nonzero_steps))
        )
    return (np.flatnonzero(jumps) + 1).tolist()
