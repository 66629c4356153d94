"""JSON from viewers: nerfstudio's camera_path.json, and 3D Gaussian Splatting's cameras.json."""

from typing import Any

import numpy as np

from cavia_jax.cameras.files.nerfstudio import OPENCV_TO_OPENGL
from cavia_jax.cameras.files.posed_images import PosedImage, to_homogeneous
from cavia_jax.cameras.files.text import JsonFile, parse_numbers
from cavia_jax.cameras.path import pinhole
from cavia_jax.errors import CaviaError


def is_camera_path(values: Any) -> bool:
    """Returns whether the JSON `values` are a camera_path.json, and do not merely name one."""
    return isinstance(values, dict) and not isinstance(values.get("camera_path", ""), str)


def parse_camera_path(document: JsonFile) -> list[PosedImage]:
    """Parses a camera_path.json: row-major OpenGL camera-to-world, and vertical fov in degrees."""
    values, frames = document.values, document.values["camera_path"]
    camera_type = str(values.get("camera_type") or "perspective").strip().lower()
    if camera_type != "perspective":
        raise CaviaError(
            f"{document.path}: camera_type is {camera_type}, and only perspective is read."
        )
    if not frames or not isinstance(frames, list):
        raise CaviaError(f'{document.path} has no cameras under "camera_path".')
    width, height = _parse_size(values, "render_width", "render_height", str(document.path))
    posed_images = []
    for frame, location in zip(
        frames, document.locate_frames('"camera_to_world"', len(frames)), strict=True
    ):
        pose = _parse_field(frame, "camera_to_world", location, 16).reshape(4, 4) @ OPENCV_TO_OPENGL
        if not 0 < (angle := _parse_field(frame, "fov", location)[0]) < 180:
            raise CaviaError(f"{location}: fov is {angle:g}, not from 0 to 180 degrees.")
        focal = 0.5 / np.tan(np.radians(angle / 2))
        posed_images.append(PosedImage("", location, pose, pinhole(focal * height / width, focal)))
    return posed_images


def is_splat(values: Any) -> bool:
    """Returns whether the JSON `values` are a 3D Gaussian Splatting cameras.json."""
    return isinstance(values, list) and any(isinstance(v, dict) and "rotation" in v for v in values)


def parse_splat_cameras(document: JsonFile) -> list[PosedImage]:
    """Parses a cameras.json: camera-to-world in OpenCV axes, with focal lengths in pixels."""
    frames = document.values
    posed_images = []
    for frame, location in zip(
        frames, document.locate_frames('"position"', len(frames)), strict=True
    ):
        rotation = _parse_field(frame, "rotation", location, 9).reshape(3, 3)
        pose = to_homogeneous(
            np.column_stack([rotation, _parse_field(frame, "position", location, 3)])
        )
        width, height = _parse_size(frame, "width", "height", location)
        intrinsics = pinhole(
            _parse_field(frame, "fx", location)[0] / width,
            _parse_field(frame, "fy", location)[0] / height,
        )
        posed_images.append(
            PosedImage(str(frame.get("img_name") or ""), location, pose, intrinsics)
        )
    return posed_images


def _parse_field(values: Any, key: str, location: str, count: int = 1) -> np.ndarray:
    """Returns `values[key]` as `count` finite floats. Errors name `location`."""
    if not isinstance(values, dict) or key not in values:
        raise CaviaError(f'{location}: there is no "{key}".')
    if (numbers := parse_numbers(values[key], f"{location}, {key}").ravel()).size != count:
        raise CaviaError(f"{location}: {key} has {numbers.size} values, not {count}.")
    return numbers


def _parse_size(values: Any, width_key: str, height_key: str, location: str) -> list[float]:
    """Returns the positive [width, height] under the two keys of `values`."""
    size = [float(_parse_field(values, key, location)[0]) for key in (width_key, height_key)]
    if min(size) <= 0:
        raise CaviaError(f"{location}: the image size is not positive.")
    return size
