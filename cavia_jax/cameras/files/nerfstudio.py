"""nerfstudio's transforms.json: camera-to-world poses in OpenGL axes, intrinsics in pixels."""

import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.cameras.files.posed_images import (
    Distortion,
    PosedImage,
    get_natural_sort_key,
    to_homogeneous,
)
from cavia_jax.cameras.files.text import JsonFile, parse_numbers
from cavia_jax.cameras.path import Cameras, pinhole
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import open_image

TRANSFORMS_FILENAME = "transforms.json"
OPENCV_TO_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])  # its own inverse

_CAMERA_MODELS = (
    "OPENCV",
    "OPENCV_FISHEYE",
    "PINHOLE",
    "SIMPLE_PINHOLE",
    "SIMPLE_RADIAL",
    "RADIAL",
)
_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
_CALIBRATION_KEYS = (
    "w",
    "h",
    "fl_x",
    "fl_y",
    "cx",
    "cy",
    "camera_angle_x",
    "camera_angle_y",
    *_DISTORTION_KEYS,
)

log = logging.getLogger(__name__)


def parse_transforms(document: JsonFile) -> list[PosedImage]:
    """Returns the frames of `document` in file order. The poses include `applied_transform`."""
    shared = document.values
    frames = shared.get("frames") if isinstance(shared, dict) else None
    if not frames or not isinstance(frames, list) or not all(isinstance(f, dict) for f in frames):
        raise CaviaError(f'{document.path} has no list of "frames", as nerfstudio files do.')
    # Checked first, so that an invalid shared value is not reported at the first frame.
    for key in _CALIBRATION_KEYS:
        if shared.get(key) is not None:
            _parse_number(shared, key, document.locate_text(f'"{key}"'))
    locations = document.locate_frames(r'"transform_matrix"\s*:', len(frames))
    size_keys = (shared | frames[0]).keys() & {"w", "h", "camera_angle_x", "camera_angle_y"}
    if size_keys == {"camera_angle_x"}:
        shared = shared | _read_image_size(frames, document.path)
    return [
        _parse_frame(shared | frame, location)
        for frame, location in zip(frames, locations, strict=True)
    ]


def _read_image_size(frames: Sequence[dict[str, Any]], file: Path) -> dict[str, int]:
    """Returns {"w", "h"} from the first image of `frames` that exists beside `file`, or {}.

    NeRF-style files omit the size, and often the images' suffix too.
    """
    for name in filter(None, map(_get_image_name, frames)):
        for image in (file.parent / f"{name}{suffix}" for suffix in ("", ".png", ".jpg")):
            if os.path.isfile(image):
                return dict(zip("wh", open_image(image).size, strict=True))
    log.warning(f'{file} has no "w" and "h", and its images are absent: they are taken as square.')
    return {}


def _get_image_name(frame: dict[str, Any]) -> str:
    return str(frame.get("file_path") or "").replace("\\", "/")


def group_by_view(posed_images: Sequence[PosedImage]) -> dict[str, list[PosedImage]]:
    """Groups a result's frames by their directory, view_K. Returns {} for any other file."""
    grouped: dict[str, list[PosedImage]] = {}
    for posed_image in sorted(
        posed_images, key=lambda posed_image: get_natural_sort_key(posed_image.image)
    ):
        if not (match := re.search(r"frames/(view_\d+)/", posed_image.image)):
            return {}
        grouped.setdefault(match[1], []).append(posed_image)
    return grouped


def _parse_frame(frame: dict[str, Any], location: str) -> PosedImage:
    """Parses one `frame`, merged with the file's shared keys. Errors name `location`."""
    if "transform_matrix" not in frame:
        raise CaviaError(f'{location}: there is no "transform_matrix".')
    pose = parse_numbers(frame["transform_matrix"], location)
    if pose.shape not in ((3, 4), (4, 4)):
        raise CaviaError(f"{location}: transform_matrix is {list(pose.shape)}, not 4×4.")
    pose = (pose if len(pose) == 4 else to_homogeneous(pose)) @ OPENCV_TO_OPENGL

    model = frame.get("camera_model") or "OPENCV"
    if model not in _CAMERA_MODELS:
        raise CaviaError(
            f"{location}: camera_model {model} is not one of {', '.join(_CAMERA_MODELS)}."
        )
    calibration = {
        key: _parse_number(frame, key, location)
        for key in _CALIBRATION_KEYS
        if frame.get(key) is not None
    }
    if frame.get("distortion_params") is not None:
        coefficients = parse_numbers(frame["distortion_params"], f"{location}, distortion_params")
        if coefficients.shape != (len(_DISTORTION_KEYS),):
            raise CaviaError(
                f"{location}: distortion_params should be {' '.join(_DISTORTION_KEYS)}."
            )
        calibration |= dict(zip(_DISTORTION_KEYS, coefficients.tolist(), strict=True))
    fisheye = model == "OPENCV_FISHEYE" or frame.get("is_fisheye") is True
    if calibration.get("k4") and not fisheye:
        raise CaviaError(f"{location}: k4 is supported for fisheye lenses only.")
    aspect = (
        calibration["w"] / calibration["h"]
        if calibration.get("w") and calibration.get("h")
        else None
    )
    distortion = Distortion.from_named_coefficients(calibration, fisheye)
    return PosedImage(
        _get_image_name(frame),
        location,
        pose,
        _parse_intrinsics(calibration, location),
        aspect,
        distortion,
    )


def _parse_number(frame: dict[str, Any], key: str, location: str) -> float:
    """Returns `frame[key]` as one finite float. Errors name `location`."""
    value = parse_numbers(frame[key], f"{location}, {key}")
    if value.ndim:
        raise CaviaError(f"{location}: {key} should be one number.")
    return float(value)


def _parse_intrinsics(calibration: dict[str, float], location: str) -> np.ndarray:
    """Returns normalised intrinsics [3, 3] from the pixel values or angles in `calibration`."""
    in_pixels = calibration.keys() & {"fl_x", "fl_y", "cx", "cy"}
    width, height = (calibration.get(key, 0 if in_pixels else 1) for key in "wh")
    if min(width, height) <= 0 or ("w" in calibration) != ("h" in calibration):
        raise CaviaError(f'{location}: the image size, "w" and "h", is missing or not positive.')

    def get_focal_length(axis: str, side: float) -> float | None:
        angle = calibration.get(f"camera_angle_{axis}")
        return calibration.get(f"fl_{axis}", side / 2 / np.tan(angle / 2) if angle else None)

    fx, fy = get_focal_length("x", width), get_focal_length("y", height)
    if fx is None:
        raise CaviaError(f'{location}: there is no focal length ("fl_x" or "camera_angle_x").')
    fy = fx if fy is None else fy
    cx, cy = calibration.get("cx", width / 2), calibration.get("cy", height / 2)
    return pinhole(fx / width, fy / height, cx / width, cy / height)


def to_nerfstudio_frames(
    cameras: Cameras, images: Sequence[str], size: tuple[int, int]
) -> list[dict[str, Any]]:
    """Returns the `frames` of a transforms.json, for `images` of `size` (height, width)."""
    height, width = size
    return [
        {
            "file_path": image,
            "transform_matrix": (pose @ OPENCV_TO_OPENGL).tolist(),
            "fl_x": intrinsics[0, 0] * width,
            "fl_y": intrinsics[1, 1] * height,
            "cx": intrinsics[0, 2] * width,
            "cy": intrinsics[1, 2] * height,
            "w": width,
            "h": height,
        }
        for image, pose, intrinsics in zip(
            images, cameras.camera_to_world, cameras.intrinsics, strict=True
        )
    ]


def to_text(cameras: Cameras, images: Sequence[str], size: tuple[int, int]) -> str:
    """Returns the text of a transforms.json; see `to_nerfstudio_frames`."""
    frames = to_nerfstudio_frames(cameras, images, size)
    return json.dumps({"camera_model": "OPENCV", "frames": frames}, indent=1) + "\n"
