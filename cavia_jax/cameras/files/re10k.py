"""RealEstate10K text: a URL, then per frame a timestamp, fx fy cx cy, two zeros and a 3×4 pose."""

from pathlib import Path

import numpy as np

from cavia_jax.cameras.files.posed_images import from_world_to_camera
from cavia_jax.cameras.files.text import Table, to_row
from cavia_jax.cameras.path import Cameras, pinhole

COLUMN_COUNT = 19
FRAME_MICROSECONDS = 33_333  # the step between the timestamps that we write
ROW_FORMATS = {COLUMN_COUNT: "RealEstate10K (timestamp, fx fy cx cy, two zeros, a 3×4 matrix) has"}


def read_camera_file(file: Path) -> tuple[Cameras, np.ndarray]:
    """Returns the cameras in `file`, and their timestamps [F] in microseconds."""
    rows, locations, _ = Table.read(file, lambda header: ROW_FORMATS)
    return from_rows(rows[:, 1:], locations), rows[:, 0]


def from_rows(rows: np.ndarray, locations: list[str]) -> Cameras:
    """Returns cameras from `rows` [F, 18] without timestamps. Errors name `locations`."""
    return from_world_to_camera(rows[:, 6:].reshape(-1, 3, 4), pinhole(*rows[:, :4].T), locations)


def to_text(cameras: Cameras) -> str:
    """Returns `cameras` as the text of a RealEstate10K file."""
    # Other readers always skip the first line, so it must be present.
    lines = ["cavia_jax"]
    poses = np.linalg.inv(cameras.camera_to_world)[:, :3]
    for index, (pose, intrinsics) in enumerate(zip(poses, cameras.intrinsics, strict=True)):
        values = [*intrinsics.diagonal()[:2], *intrinsics[:2, 2], 0, 0, *pose.flat]
        lines.append(f"{index * FRAME_MICROSECONDS} {to_row(values)}")
    return "\n".join(lines) + "\n"
