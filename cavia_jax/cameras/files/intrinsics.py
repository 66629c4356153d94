"""Finds the intrinsics of bare poses, among the values of their file or in a file beside it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.cameras.files.arrays import load_arrays, to_numeric_array
from cavia_jax.cameras.files.text import JsonFile, parse_numbers, read_text, split_fields
from cavia_jax.cameras.path import pinhole
from cavia_jax.errors import CaviaError

INTRINSICS_NAME = re.compile(r"intrinsic|camera_matrix|^ks?$", re.IGNORECASE)
PARAMETER_NAMES = ("fx", "fy", "cx", "cy")
MAX_NORMALIZED_CENTER = 4  # a principal point beyond this is in pixels

_POSES_STEM = re.compile(r"traj(ectory)?|poses?|extrinsics?", re.IGNORECASE)
_SIDECAR_FILENAMES = {"odometry.csv": "camera_matrix.csv"}  # Stray Scanner
_MATRIX_SHAPES = ((3, 3), (3, 4), (4, 4))


def find_intrinsics(values: Mapping[str, Any], frame_count: int, file: Path) -> np.ndarray | None:
    """Returns normalised intrinsics [frame_count, 3, 3] for the poses in `file`, or None.

    The named `values` of `file` take precedence over a sidecar file. Without an image size among
    them, a principal point in pixels is assumed to be the image's centre.
    """
    source, parameters = file, _find_parameters(values, file)
    if parameters is None and (sidecar := _find_sidecar(file)):
        sidecar_values = _read_sidecar(sidecar)
        source, parameters = sidecar, _find_parameters(sidecar_values, sidecar)
        if parameters is None:
            raise CaviaError(f"{sidecar} has no K, and no fx, fy, cx and cy, for {file.name}.")
        values = {**sidecar_values, **values}
    if parameters is None:
        return None
    if len(parameters) not in (1, frame_count):
        raise CaviaError(f"{source} has {len(parameters)} intrinsics for {frame_count} poses.")
    focal, center = parameters[:, :2], parameters[:, 2:]
    if center.max() > MAX_NORMALIZED_CENTER:
        size = _find_image_size(values, frame_count, file)
        if size is None:
            size = 2 * center
        if not ((center > 0) & (center < size)).all():
            raise CaviaError(f"{source}: the principal point is outside the image.")
        focal, center = focal / size, center / size
    return np.broadcast_to(pinhole(*focal.T, *center.T), (frame_count, 3, 3))


def _find_parameters(values: Mapping[str, Any], file: Path) -> np.ndarray | None:
    """Returns the fx, fy, cx, cy [N, 4] among the named `values` of `file`, or None."""
    if all(name in values for name in PARAMETER_NAMES):
        columns = parse_numbers([values[name] for name in PARAMETER_NAMES], str(file))
        return columns.reshape(4, -1).T
    names = [name for name in values if INTRINSICS_NAME.search(name) and values[name] is not None]
    for name in names:
        if (array := to_numeric_array(values[name])) is None:
            continue
        array = parse_numbers(array, f"{file}, {name}")
        array = array.reshape(-1, 3, 3) if array.shape[-1:] == (9,) else array
        # The zeros under the diagonal distinguish a matrix from rows of fx fy cx cy.
        if array.shape[-2:] in _MATRIX_SHAPES and not np.tril(array, -1).any():
            return array[..., [0, 1, 0, 1], [0, 1, 2, 2]].reshape(-1, 4)
        if array.shape[-1:] == (4,):
            return array.reshape(-1, 4)
    if names:
        raise CaviaError(f"{file}: {names[0]} is neither 3×3 matrices nor rows of fx fy cx cy.")
    return None


def _find_image_size(values: Mapping[str, Any], frame_count: int, file: Path) -> np.ndarray | None:
    """Returns the (width, height) [1 or frame_count, 2] among the `values` of `file`, or None."""
    sizes = {re.sub(r"^(image|img)_?", "", name.lower()): value for name, value in values.items()}
    for names in (("width", "height"), ("w", "h")):
        if all(name in sizes for name in names):
            size = parse_numbers([sizes[name] for name in names], f"{file}, image size")
            if size.size not in (2, 2 * frame_count):
                raise CaviaError(f"{file} has {size[0].size} image sizes for {frame_count} poses.")
            return size.reshape(2, -1).T
    return None


def _find_sidecar(file: Path) -> Path | None:
    """Returns the intrinsics file beside `file`, as pred_intrinsics.txt is beside pred_traj.txt."""
    names = (
        _SIDECAR_FILENAMES.get(file.name),
        _POSES_STEM.sub("intrinsics", file.stem) + file.suffix,
        f"intrinsics{file.suffix}",
    )
    candidates = (file.with_name(name) for name in names if name and name != file.name)
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _read_sidecar(file: Path) -> dict[str, Any]:
    """Returns the named values of the intrinsics `file`. A lone array is "intrinsics"."""
    values: Any
    if file.suffix.lower() in (".npy", ".npz"):
        arrays = load_arrays(file)
        values = next(iter(arrays.values())) if len(arrays) == 1 else arrays
    elif file.suffix.lower() == ".json":
        values = JsonFile.read(file).values
    else:
        rows = filter(None, map(split_fields, read_text(file).split("\n")))
        values = parse_numbers(list(rows), str(file))
    return values if isinstance(values, dict) else {"intrinsics": values}
