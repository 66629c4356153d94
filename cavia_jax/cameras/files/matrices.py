"""Poses stored as plain arrays: bare matrices, MotionCtrl's rows, and LLFF's."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.cameras.files.arrays import to_numeric_array
from cavia_jax.cameras.files.intrinsics import INTRINSICS_NAME, find_intrinsics
from cavia_jax.cameras.files.nerfstudio import OPENCV_TO_OPENGL
from cavia_jax.cameras.files.posed_images import PosedImage, check_cameras, to_homogeneous
from cavia_jax.cameras.files.text import JsonFile, NotCameraFileError, parse_numbers
from cavia_jax.cameras.moves import CONTROLS, controls_to_camera
from cavia_jax.cameras.path import Cameras, pinhole
from cavia_jax.errors import CaviaError

CONVENTIONS = ("c2w-opencv", "w2c-opencv", "c2w-opengl", "w2c-opengl")
LLFF_COLUMNS = 17

_DIRECTION_NAMES = {
    "c2w": re.compile(r"c2w|cam(era)?_?(2|to)_?world", re.IGNORECASE),
    "w2c": re.compile(r"w2c|world_?(2|to)_?cam", re.IGNORECASE),
}


class MissingConventionError(CaviaError):
    """A file of bare matrices was read without a convention for their direction and axes."""


def convert_matrices(
    matrices: np.ndarray,
    convention: str | None,
    locations: Sequence[str],
    file: Path,
    intrinsics: np.ndarray | None = None,
) -> Cameras:
    """Converts bare matrices to cameras.

    Args:
        matrices: [F, 3, 4] or [F, 4, 4], or those flattened.
        convention: one of `CONVENTIONS`. None raises MissingConventionError.
        locations: each frame's file and line, for error messages.
        file: the source, for error messages.
        intrinsics: normalised [F, 3, 3]. The default is the presets'.
    """
    poses = matrices.reshape(len(matrices), -1, 4)
    poses = to_homogeneous(poses) if poses.shape[1] == 3 else poses
    if intrinsics is None:
        _, intrinsics = controls_to_camera(np.zeros((len(poses), len(CONTROLS))))
    check_cameras(poses, intrinsics, locations)
    if convention is None:
        raise MissingConventionError(
            f"{file} holds bare matrices, which do not say their convention.",
            hint="Convert it with "
            f"`cavia cameras FILE --convention {'|'.join(CONVENTIONS)} --out path.txt`, "
            "or give read_cameras a convention.",
        )
    poses = np.linalg.inv(poses) if convention.startswith("w2c") else poses
    return Cameras(poses @ OPENCV_TO_OPENGL if convention.endswith("gl") else poses, intrinsics)


def find_cameras_in_arrays(
    arrays: Mapping[str, Any], convention: str | None, file: Path
) -> Cameras:
    """Converts the one stack of poses among `arrays`, with its intrinsics if there are any."""
    stacks = {
        name: stack
        for name, value in arrays.items()
        if not INTRINSICS_NAME.search(name) and (stack := _to_pose_stack(value)) is not None
    }
    if not stacks:
        raise NotCameraFileError(
            f'{file} has no list of "frames", and no array of 3×4 or 4×4 matrices.'
        )
    if len(stacks) > 1:
        raise CaviaError(f"{file} has matrices under {' and '.join(stacks)}: keep one of them.")
    [(name, stack)] = stacks.items()
    matrices = parse_numbers(stack, str(file))
    locations = [f"{file}, frame {index}" for index in range(len(matrices))]
    intrinsics = find_intrinsics(arrays, len(matrices), file)
    name = name or file.stem
    directions = [key for key, pattern in _DIRECTION_NAMES.items() if pattern.search(name)]
    if convention and directions and convention[:3] not in directions:
        raise CaviaError(f"{file} names its matrices {name}, which contradicts {convention}.")
    # K·[R|t] projects in OpenCV axes. Camera-to-world matrices are common in both axes.
    if directions == ["w2c"] and intrinsics is not None:
        convention = convention or "w2c-opencv"
    return convert_matrices(matrices, convention, locations, file, intrinsics)


def _to_pose_stack(value: Any) -> np.ndarray | None:
    """Returns `value` as [F, rows, 4] if it holds 3×4 or 4×4 matrices, or else None."""
    if (array := to_numeric_array(value)) is None:
        return None
    if array.ndim == 2 and array.shape[1] in (12, 16):
        return array.reshape(len(array), -1, 4)
    has_pose_shape = array.shape[-2:] in ((3, 4), (4, 4)) and set(array.shape[:-3]) <= {1}
    return array.reshape(-1, *array.shape[-2:]) if has_pose_shape else None


def is_keyed_by_frame(values: Any) -> bool:
    """Returns whether the JSON `values` are an object whose keys are all frame indices."""
    return isinstance(values, dict) and bool(values) and all(map(str.isdecimal, values))


def parse_frames_by_index(document: JsonFile, convention: str | None) -> Cameras:
    """Parses a `document` that maps each frame index to a matrix, or to named matrices."""
    entries = [document.values[index] for index in sorted(document.values, key=float)]
    frames = [entry if isinstance(entry, dict) else {"": entry} for entry in entries]
    names = dict.fromkeys(name for frame in frames for name in frame)
    arrays = {name: [frame.get(name) for frame in frames] for name in names}
    return find_cameras_in_arrays(arrays, convention, document.path)


def parse_llff(rows: np.ndarray, file: Path) -> list[PosedImage]:
    """Parses LLFF `rows` [F, 17]: each is a 3×5 matrix and two depth bounds.

    The matrix's columns are down, right, back, position and (height, width, focal length).
    """
    posed_images = []
    for index, row in enumerate(parse_numbers(rows, str(file))):
        down, right, back, position, (height, width, focal) = row[:15].reshape(3, 5).T
        if min(height, width) <= 0:
            raise CaviaError(f"{file}, frame {index}: the image size is not positive.")
        pose = to_homogeneous(np.column_stack([right, down, -back, position]))
        intrinsics = pinhole(focal / width, focal / height)
        posed_images.append(
            PosedImage(f"frame {index}", f"{file}, frame {index}", pose, intrinsics)
        )
    return posed_images
