"""Text files with one camera per line. Column names, or else their count, identify the format."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from cavia_jax.cameras.files import matrices, re10k
from cavia_jax.cameras.files.intrinsics import find_intrinsics
from cavia_jax.cameras.files.posed_images import quaternions_to_poses
from cavia_jax.cameras.files.text import Table, check_no_convention, split_fields
from cavia_jax.cameras.path import Cameras
from cavia_jax.errors import CaviaError

POSITION_NAMES = ("x", "y", "z")
QUATERNION_NAMES = ("qw", "qx", "qy", "qz")
TUM_COLUMNS = ("time", *POSITION_NAMES, "qx", "qy", "qz", "qw")
MONST3R_COLUMNS = ("time", *POSITION_NAMES, *QUATERNION_NAMES)
MONST3R_STEM = "pred_traj"
MAX_IDENTITY_DEGREES = 20  # a smaller rotation counts as an estimator's reference frame
ROW_FORMATS = {
    **re10k.ROW_FORMATS,
    re10k.COLUMN_COUNT - 1: "RealEstate10K without timestamps has",
    len(TUM_COLUMNS): "TUM (time, position, qx qy qz qw) has",
    12: "a 3×4 matrix has",
    16: "a 4×4 matrix has",
}

_POSE_NAMES = {*POSITION_NAMES, *QUATERNION_NAMES}
_POSE_COLUMN = re.compile(r"(?:(q)\w*|[tp]\w*)?([wxyz])")  # as in qw, q_RS_w, tx, pos_x or x
_COMMENT_MARK_OR_UNIT = re.compile(r"[#%]|\[.*?\]|\(\w*\)|[()]")


def read_table(file: Path, convention: str | None = None) -> Cameras:
    """Reads RealEstate10K, quaternion or matrix rows. `convention` applies to the last two."""
    rows, locations, header = Table.read(file, _get_row_formats)
    names, column_count = _parse_column_names(header), rows.shape[1]
    is_fully_named = len(names) == column_count and set(names) >= _POSE_NAMES
    if column_count == len(TUM_COLUMNS) and not is_fully_named:
        names = _infer_tum_columns(rows, names, file)
    if len(names) >= column_count and set(names[:column_count]) >= _POSE_NAMES:
        columns = {name: rows[:, names.index(name)] for name in names[:column_count]}
        return _convert_columns(columns, convention, locations, file)
    if column_count >= re10k.COLUMN_COUNT - 1:
        check_no_convention(convention, file)
        return re10k.from_rows(rows[:, 1 - re10k.COLUMN_COUNT :], locations)
    intrinsics = find_intrinsics({}, len(rows), file)
    return matrices.convert_matrices(rows, convention, locations, file, intrinsics)


def _parse_column_names(header: str) -> list[str]:
    """Returns the words of the line of `header` that names a quaternion, spelled as x and qx."""
    for line in reversed(header.lower().split("\n")):
        names = [
            (match[1] or "") + match[2] if (match := _POSE_COLUMN.fullmatch(word)) else word
            for word in split_fields(_COMMENT_MARK_OR_UNIT.sub(" ", line))
        ]
        if set(names) >= set(QUATERNION_NAMES):
            return names
    return []


def _get_row_formats(header: str) -> Mapping[int, str]:
    """Returns the accepted column counts of a table under `header`, as `Table.read` takes them."""
    names = _parse_column_names(header)
    if not set(names) >= _POSE_NAMES:
        return ROW_FORMATS
    # Stray Scanner leaves its last columns empty.
    min_count = max(map(names.index, _POSE_NAMES)) + 1
    return ROW_FORMATS | dict.fromkeys(range(min_count, len(names) + 1), "the other rows have")


def _infer_tum_columns(rows: np.ndarray, names: list[str], file: Path) -> list[str]:
    """Returns the column names of `rows` [F, 8], whose header has only the words `names`.

    Raises CaviaError if the name of `file` and its rotations suggest different quaternion orders.
    """
    if pose_names := list(dict.fromkeys(name for name in names if name in _POSE_NAMES)):
        return ["time", *(name for name in POSITION_NAMES if name not in pose_names), *pose_names]
    # A tracker's reference is its first frame. A global estimator, which writes frame indices as
    # times, may choose any frame.
    references = rows if np.array_equal(rows[:, 0], np.arange(len(rows))) else rows[:1]
    min_scalar = np.cos(np.radians(MAX_IDENTITY_DEGREES / 2))
    is_scalar_first, is_scalar_last = np.abs(references[:, [4, 7]]).max(axis=0) > min_scalar
    is_monst3r = MONST3R_STEM in file.stem.lower()
    if is_scalar_first != is_scalar_last and is_scalar_first != is_monst3r:
        raise CaviaError(
            f"The quaternion order of {file} is ambiguous. Name the columns in a first line: "
            f'"# {" ".join(TUM_COLUMNS)}" (TUM) or "# {" ".join(MONST3R_COLUMNS)}" (MonST3R).'
        )
    return list(MONST3R_COLUMNS if is_monst3r else TUM_COLUMNS)


def _convert_columns(
    columns: dict[str, np.ndarray], convention: str | None, locations: list[str], file: Path
) -> Cameras:
    """Converts the named `columns` of `file`: position, quaternion and optional intrinsics."""
    quaternions, positions = (
        np.column_stack([columns[name] for name in names])
        for names in (QUATERNION_NAMES, POSITION_NAMES)
    )
    poses = quaternions_to_poses(quaternions, positions, locations)
    # Rows with the quaternion first have no default: COLMAP's are world-to-camera.
    if next(name for name in columns if name in _POSE_NAMES) in POSITION_NAMES:
        convention = convention or "c2w-opencv"
    intrinsics = find_intrinsics(columns, len(poses), file)
    return matrices.convert_matrices(poses, convention, locations, file, intrinsics)
