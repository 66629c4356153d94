"""The sparse 3D points that come with a camera file, as evidence of its scene's scale."""

import itertools
import math
import os
from pathlib import Path

import numpy as np

from cavia_jax.cameras.files import colmap
from cavia_jax.cameras.files.text import parse_numbers, read_text, split_fields
from cavia_jax.cameras.path import Cameras
from cavia_jax.cameras.scale import SceneDepth

MIN_POINTS = 10  # in view of the first camera
MAX_POINTS = 1_000_000  # the rest of a file is not read


def read_scene_depth(file: str | os.PathLike[str], cameras: Cameras) -> SceneDepth | None:
    """Returns the median depth of the points of `file` that the first of its `cameras` faces.

    Returns None unless `file` is a COLMAP model that has such points.
    """
    images_file = colmap.find_model(Path(file).expanduser())
    if not images_file or not (points_file := images_file.with_stem("points3D")).is_file():
        return None
    read_points = _read_binary_points if points_file.suffix == ".bin" else _read_text_points
    pose = cameras.camera_to_world[0]
    x, y, z = cameras.intrinsics[0] @ ((read_points(points_file) - pose[:3, 3]) @ pose[:3, :3]).T
    depths = z[(x > 0) & (x < z) & (y > 0) & (y < z)]
    if len(depths) < MIN_POINTS:
        return None
    return SceneDepth(float(np.median(depths)), "sparse points")


def _read_text_points(file: Path) -> np.ndarray:
    """Returns the positions [N, 3] in a points3D.txt `file`."""
    lines = enumerate(read_text(file, math.inf).split("\n"), 1)
    rows = ((line_number, split_fields(line)[1:4]) for line_number, line in lines)
    positions = (parse_numbers(row, f"{file}, line {n}") for n, row in rows if len(row) == 3)
    return np.reshape(list(itertools.islice(positions, MAX_POINTS)), (-1, 3))


def _read_binary_points(file: Path) -> np.ndarray:
    """Returns the positions [N, 3] in a points3D.bin `file`."""
    positions, file_size = [], file.stat().st_size
    with file.open("rb") as stream:
        for _ in range(min(MAX_POINTS, *colmap.read_struct(stream, "Q"))):
            *position, track_length = colmap.read_struct(stream, "8x3d11xQ")
            stream.seek(min(file_size, 8 * track_length), os.SEEK_CUR)
            positions.append(position)
    return np.reshape(positions, (-1, 3))
