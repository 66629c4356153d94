"""COLMAP models, text or binary: world-to-camera quaternions, intrinsics in pixels."""

import itertools
import logging
import math
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cavia_jax.cameras.files.posed_images import (
    Distortion,
    PosedImage,
    get_natural_sort_key,
    quaternion_to_matrix,
    to_homogeneous,
)
from cavia_jax.cameras.files.text import parse_numbers, read_text, split_fields, to_row
from cavia_jax.cameras.path import Cameras, pinhole
from cavia_jax.errors import CaviaError

# Each supported camera model's name and parameters, by its id in binary files.
_MODELS = {
    0: ("SIMPLE_PINHOLE", "f cx cy"),
    1: ("PINHOLE", "f fy cx cy"),
    2: ("SIMPLE_RADIAL", "f cx cy k1"),
    3: ("RADIAL", "f cx cy k1 k2"),
    4: ("OPENCV", "f fy cx cy k1 k2 p1 p2"),
    5: ("OPENCV_FISHEYE", "f fy cx cy k1 k2 k3 k4"),
    6: ("FULL_OPENCV", "f fy cx cy k1 k2 p1 p2 k3 k4 k5 k6"),
    8: ("SIMPLE_RADIAL_FISHEYE", "f cx cy k1"),
    9: ("RADIAL_FISHEYE", "f cx cy k1 k2"),
    14: ("SIMPLE_FISHEYE", "f cx cy"),
    15: ("FISHEYE", "f fy cx cy"),
}
_UNSUPPORTED_MODEL_NAMES = {
    7: "FOV",
    10: "THIN_PRISM_FISHEYE",
    11: "RAD_TAN_THIN_PRISM_FISHEYE",
    12: "SIMPLE_DIVISION",
    13: "DIVISION",
    16: "EUCM",
    17: "EQUIRECTANGULAR",
}
_SUPPORTED_MODEL_NAMES = {model_id: name for model_id, (name, _) in _MODELS.items()}
_MODEL_NAMES = _SUPPORTED_MODEL_NAMES | _UNSUPPORTED_MODEL_NAMES
_PARAMETERS = {name: parameters.split() for name, parameters in _MODELS.values()}
_POINT_BYTES = 24  # x, y and a 3D point's id
_MODEL_DIRECTORIES = ("sparse", "colmap/sparse")
_SUFFIXES = (".bin", ".txt")

log = logging.getLogger(__name__)


class _Calibration(NamedTuple):
    """The calibration of one COLMAP camera."""

    intrinsics: np.ndarray
    aspect: float
    distortion: Distortion | None


class _ImageEntry(NamedTuple):
    """One entry of a COLMAP images file."""

    name: str
    location: str  # the file and line, for error messages
    pose: Sequence[Any]  # qw qx qy qz tx ty tz
    camera: str


def find_model(path: Path) -> Path | None:
    """Returns the images file of the COLMAP model that `path` belongs to or contains, or None."""
    if not path.is_dir():
        is_model_file = path.stem in ("cameras", "images", "points3D") and path.suffix in _SUFFIXES
        return _find_images_file(path.parent, [path.suffix]) if is_model_file else None
    if direct_model := _find_images_file(path):
        return direct_model
    for directory in (path, *map(path.joinpath, _MODEL_DIRECTORIES)):
        # COLMAP numbers the sub-models that it could not merge, and the first may be a fragment.
        submodels = sorted(filter(None, map(_find_images_file, directory.glob("[0-9]"))))
        if len(submodels) > 1 and (largest := max(submodels, key=_count_images)) != submodels[0]:
            log.warning(
                f"Of {len(submodels)} models, {largest.parent} has the most images: it is taken."
            )
            return largest
        if images_file := next(iter(submodels), None) or _find_images_file(directory):
            return images_file
    return None


def list_model_paths(directory: Path) -> list[Path]:
    """Returns the paths in `directory` that could hold the model which `find_model` selects."""
    files = (f"{stem}{suffix}" for stem in ("cameras", "images") for suffix in _SUFFIXES)
    names = (*_MODEL_DIRECTORIES, *files)
    return [*map(directory.joinpath, names), *sorted(directory.glob("[0-9]"))]


def _find_images_file(directory: Path, suffixes: Sequence[str] = _SUFFIXES) -> Path | None:
    """Returns the images file in `directory` that has a matching cameras file, or None."""
    files = (directory / f"images{suffix}" for suffix in suffixes)
    return next((f for f in files if f.is_file() and f.with_stem("cameras").is_file()), None)


def _count_images(file: Path) -> int:
    """Returns the number of registered images in the images `file`."""
    if file.suffix == ".txt":
        return sum(1 for _ in _read_text_images(file))
    with file.open("rb") as stream:
        return int.from_bytes(stream.read(8), "little")


def read_model(images_file: Path) -> list[PosedImage]:
    """Returns the registered images, sorted by name: their ids and order are not chronological."""
    cameras_file = images_file.with_stem("cameras")
    if images_file.suffix == ".bin":
        calibrations = dict(_read_binary_cameras(cameras_file))
        images = list(_read_binary_images(images_file))
    else:
        calibrations = dict(_read_text_cameras(cameras_file))
        images = list(_read_text_images(images_file))
    if not images:
        raise CaviaError(f"{images_file} has no registered images.")
    posed_images = []
    for image in sorted(images, key=lambda image: get_natural_sort_key(image.name)):
        if image.camera not in calibrations:
            raise CaviaError(f"{image.location}: camera {image.camera} is not in {cameras_file}.")
        name = image.name.replace("\\", "/")
        posed_images.append(
            PosedImage(name, image.location, _parse_pose(image), *calibrations[image.camera])
        )
    return posed_images


def _parse_pose(image: _ImageEntry) -> np.ndarray:
    """Returns the camera-to-world pose [4, 4] of `image`."""
    quaternion, translation = np.split(parse_numbers(image.pose, image.location), [4])
    pose = np.column_stack([quaternion_to_matrix(quaternion, image.location), translation])
    return np.linalg.inv(to_homogeneous(pose))


def _parse_calibration(model: str, values: Sequence[Any], location: str) -> _Calibration:
    """Parses `values`: the width, the height, and the parameters of the camera `model`."""
    names = ["width", "height", *_get_parameter_names(model, location)]
    if len(values) != len(names):
        raise CaviaError(f"{location}: {len(values)} values, where {model} has {' '.join(names)}.")
    parameters = dict(zip(names, parse_numbers(values, location).tolist(), strict=True))
    width, height = parameters["width"], parameters["height"]
    fx = parameters["f"]
    fy = parameters.get("fy", fx)
    if min(width, height, fx, fy) <= 0:
        raise CaviaError(f"{location}: the size and the focal length must be positive.")
    intrinsics = pinhole(
        fx / width, fy / height, parameters["cx"] / width, parameters["cy"] / height
    )
    return _Calibration(
        intrinsics,
        width / height,
        Distortion.from_named_coefficients(parameters, "FISHEYE" in model),
    )


def _get_parameter_names(model: str, location: str) -> list[str]:
    """Returns the parameter names of the camera `model`. Errors name `location`."""
    if model not in _PARAMETERS:
        raise CaviaError(
            f"{location}: camera model {model} is not supported.",
            hint="`colmap image_undistorter` converts a scene to PINHOLE.",
        )
    return _PARAMETERS[model]


def _read_text_cameras(file: Path) -> Iterator[tuple[str, _Calibration]]:
    """Yields (camera id, calibration) for each line of a cameras.txt `file`."""
    for line_number, line in enumerate(read_text(file).split("\n"), 1):
        if fields := split_fields(line):
            yield (
                fields[0],
                _parse_calibration(
                    "".join(fields[1:2]).upper(), fields[2:], f"{file}, line {line_number}"
                ),
            )


def _read_text_images(file: Path) -> Iterator[_ImageEntry]:
    """Yields the entries of an images.txt `file`, and skips their 2D points."""
    expects_points = False
    # The lines of 2D points make real files large.
    for line_number, line in enumerate(read_text(file, math.inf).split("\n"), 1):
        if line.lstrip().startswith("#"):
            continue
        fields, location = split_fields(line), f"{file}, line {line_number}"
        # Hand-written files may omit the line of points instead of leaving it blank.
        if not fields or (
            expects_points and len(fields) % 3 == 0 and fields[-1].lstrip("-").isdigit()
        ):
            expects_points = False
            continue
        if len(fields) < 10:
            raise CaviaError(
                f"{location}: {len(fields)} values, where COLMAP has 10 "
                "(id, qw qx qy qz, tx ty tz, camera, name)."
            )
        # A name may contain spaces and commas, so it is sliced from the line, not its fields.
        end = 0
        for field in fields[:9]:
            end = line.replace("−", "-").index(field, end) + len(field)
        yield _ImageEntry(line[end:].strip(' \t,;"'), location, fields[1:8], fields[8])
        expects_points = True


def read_struct(stream: BinaryIO, layout: str) -> tuple[Any, ...]:
    """Reads the little-endian values of the `struct` format `layout` from `stream`."""
    try:
        return struct.unpack(f"<{layout}", stream.read(struct.calcsize(f"<{layout}")))
    except struct.error as error:
        raise CaviaError(f"{stream.name} is truncated, or not a COLMAP file.") from error


def _read_binary_cameras(file: Path) -> Iterator[tuple[str, _Calibration]]:
    """Yields (camera id, calibration) for each camera in a cameras.bin `file`."""
    with file.open("rb") as stream:
        for _ in range(*read_struct(stream, "Q")):
            camera, model_id, *size = read_struct(stream, "IiQQ")
            model, location = (
                _MODEL_NAMES.get(model_id, f"number {model_id}"),
                f"{file}, camera {camera}",
            )
            values = read_struct(stream, "d" * len(_get_parameter_names(model, location)))
            yield str(camera), _parse_calibration(model, [*size, *values], location)


def _read_binary_images(file: Path) -> Iterator[_ImageEntry]:
    """Yields the entries of an images.bin `file`, and skips their 2D points."""
    file_size = file.stat().st_size
    with file.open("rb") as stream:
        for _ in range(*read_struct(stream, "Q")):
            _, *pose, camera = read_struct(stream, "I7dI")
            name_bytes = (read_struct(stream, "c")[0] for _ in itertools.count())
            name = os.fsdecode(b"".join(itertools.takewhile(b"\0".__ne__, name_bytes)))
            stream.seek(min(file_size, _POINT_BYTES * read_struct(stream, "Q")[0]), os.SEEK_CUR)
            yield _ImageEntry(name, f"{file}, image {name}", pose, str(camera))


def write_model(
    cameras: Cameras, images: Sequence[str], size: tuple[int, int], directory: Path
) -> None:
    """Writes a text model without 3D points. Frames with equal intrinsics share a camera.

    Args:
        cameras: the path to write.
        images: each frame's file name.
        size: the images' (height, width) in pixels.
        directory: an existing directory.
    """
    from scipy.spatial.transform import Rotation

    height, width = size
    rotations = Rotation.from_matrix(cameras.camera_to_world[:, :3, :3]).inv()
    poses = np.hstack([rotations.as_quat(scalar_first=True), -rotations.apply(cameras.positions)])
    in_pixels = cameras.intrinsics[:, [0, 1, 0, 1], [0, 1, 2, 2]] * [width, height, width, height]
    unique_intrinsics, camera_indices = np.unique(in_pixels, axis=0, return_inverse=True)
    camera_rows = [
        f"{index} PINHOLE {width} {height} {to_row(camera)}\n"
        for index, camera in enumerate(unique_intrinsics, 1)
    ]
    image_rows = [
        f"{index} {to_row(pose)} {camera + 1} {image}\n\n"
        for index, (pose, camera, image) in enumerate(
            zip(poses, camera_indices.flat, images, strict=True), 1
        )
    ]
    (directory / "cameras.txt").write_text("".join(camera_rows))
    (directory / "images.txt").write_text("".join(image_rows))
    (directory / "points3D.txt").touch()
