"""Record3D's metadata: a JSON object, alone or in a .r3d archive."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.cameras.files.arrays import to_numeric_array
from cavia_jax.cameras.files.intrinsics import find_intrinsics
from cavia_jax.cameras.files.matrices import convert_matrices
from cavia_jax.cameras.files.nerfstudio import OPENCV_TO_OPENGL
from cavia_jax.cameras.files.posed_images import quaternions_to_poses
from cavia_jax.cameras.files.text import MAX_BYTES, JsonFile, check_no_convention, parse_numbers
from cavia_jax.cameras.path import Cameras
from cavia_jax.errors import CaviaError


def is_metadata(values: Any) -> bool:
    """Returns whether the JSON `values` have Record3D's keys, with poses of seven numbers."""
    if not isinstance(values, dict) or not {"poses", "K", "w", "h"} <= values.keys():
        return False
    poses = to_numeric_array(values["poses"])
    return poses is not None and poses.shape[1:] == (7,)


def parse_metadata(document: JsonFile, convention: str | None) -> Cameras:
    """Parses `document`: qx qy qz qw and position, OpenGL camera-to-world, and K by columns."""
    file, values = document.path, document.values
    check_no_convention(convention, file)
    rows = parse_numbers(values["poses"], f"{file}, poses")
    locations = [f"{file}, frame {index}" for index in range(len(rows))]
    # The world's axes are flipped too, so that an identity pose stays the identity.
    poses = OPENCV_TO_OPENGL @ quaternions_to_poses(rows[:, [3, 0, 1, 2]], rows[:, 4:], locations)
    if (matrix := parse_numbers(values["K"], f"{file}, K")).size != 9:
        raise CaviaError(f"{file}: K has {matrix.size} values, not 9.")
    parameters = values.get("perFrameIntrinsicCoeffs") or np.reshape(matrix, (3, 3)).T
    calibration = {"K": parameters, "w": values["w"], "h": values["h"]}
    intrinsics = find_intrinsics(calibration, len(poses), file)
    return convert_matrices(poses, "c2w-opengl", locations, file, intrinsics)


def read_archive(file: Path, convention: str | None) -> Cameras:
    """Reads the metadata in the .r3d `file`, a ZIP archive that also holds the frames."""
    try:
        with zipfile.ZipFile(file) as archive, archive.open("metadata") as stream:
            values = json.loads(stream.read(MAX_BYTES))
    except Exception as error:  # zipfile raises many types for a corrupt file
        reason = getattr(error, "strerror", None) or "it is corrupt, or has no metadata"
        raise CaviaError(f"Cannot read {file} as a Record3D archive: {reason}.") from error
    if not is_metadata(values):
        raise CaviaError(f"{file} has no Record3D poses in its metadata.")
    return parse_metadata(JsonFile(file, "", values), convention)
