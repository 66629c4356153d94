"""JSON lists of rows: MotionCtrl's, ComfyUI's for CameraCtrl, and bare matrices."""

import numpy as np

from cavia_jax.cameras.files import matrices, re10k
from cavia_jax.cameras.files.intrinsics import find_intrinsics
from cavia_jax.cameras.files.text import (
    SUPPORTED_FORMATS_TEXT,
    JsonFile,
    NotCameraFileError,
    check_no_convention,
    parse_numbers,
)
from cavia_jax.cameras.path import Cameras
from cavia_jax.errors import CaviaError

CONVENTION = "w2c-opencv"  # of MotionCtrl's flat rows of 12 numbers

_BARE_MATRIX_SHAPES = ((12,), (16,), (3, 4), (4, 4))
_RE10K_ROW_SHAPES = ((re10k.COLUMN_COUNT - 1,), (re10k.COLUMN_COUNT,))


def parse_rows(document: JsonFile, convention: str | None = None) -> Cameras:
    """Parses a JSON list with one camera per row. `convention` applies to bare matrices."""
    if not any(isinstance(row, list) for row in document.values):
        raise NotCameraFileError(f"{document.path} has no cameras.")
    locations = document.locate_frames(r"\[(?!\s*\[)", len(document.values))
    rows = [
        parse_numbers(row, location)
        for row, location in zip(document.values, locations, strict=True)
    ]
    shape = next(
        (row.shape for row in rows if row.shape in _BARE_MATRIX_SHAPES + _RE10K_ROW_SHAPES), None
    )
    for row, location in zip(rows, locations, strict=True):
        if row.shape != shape:
            shape_text = "×".join(map(str, row.shape or [1]))
            raise CaviaError(
                f"{location}: {shape_text} values, which fit no format or no other row. "
                f"{SUPPORTED_FORMATS_TEXT}"
            )
    if shape in _RE10K_ROW_SHAPES:
        check_no_convention(convention, document.path)
        return re10k.from_rows(np.array(rows)[:, 1 - re10k.COLUMN_COUNT :], locations)
    convention = convention or (CONVENTION if shape == (12,) else None)
    intrinsics = find_intrinsics({}, len(rows), document.path)
    return matrices.convert_matrices(
        np.array(rows), convention, locations, document.path, intrinsics
    )
