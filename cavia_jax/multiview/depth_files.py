"""Reads the raw values of a depth map from its file."""

import contextlib
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cavia_jax.errors import CaviaError

MAX_VALUES = 2**28
_DEPTH_NAMES = ("z", "depth", "depths", "depth_map", "distance")
_INVERSE_NAMES = ("disparity", "disp", "inverse_depth", "inv_depth", "invdepth")


class DepthFile(NamedTuple):
    """The values in a depth file, before they are validated."""

    values: np.ndarray
    is_inverse: bool = False  # whether the file states that it holds inverse depth


def check_value_count(count: int, name: str) -> None:
    """Raises CaviaError if `count`, the size of the map called `name`, is above `MAX_VALUES`."""
    if count > MAX_VALUES:
        raise CaviaError(f"{name} has more than the limit of {MAX_VALUES:,} values.")


def _read_npy(file: Path) -> DepthFile:
    return DepthFile(np.lib.format.open_memmap(file, "r"))


def _read_npz(file: Path) -> DepthFile:
    """Reads the depth member of a NumPy archive, and no other."""
    with zipfile.ZipFile(file) as archive:
        members = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        name = _select_depth_name(list(members))
        check_value_count(members[name].file_size // 8, "it")
        with archive.open(members[name]) as stream:
            return DepthFile(np.lib.format.read_array(stream), name.lower() in _INVERSE_NAMES)


def _read_exr(file: Path) -> DepthFile:
    """Reads the depth channel of an OpenEXR image, or else its only layer."""
    import OpenEXR

    # The library prints its errors, and then returns a file without parts.
    with contextlib.redirect_stdout(io.StringIO()), OpenEXR.File(str(file)) as image:
        channels = {
            name: channel.pixels for part in image.parts for name, channel in part.channels.items()
        }
    if not channels:
        raise ValueError("it is truncated or corrupt")
    name = _select_depth_name(list(channels))
    values = channels[name]
    return DepthFile(
        values[..., :3] if values.ndim == 3 else values, name.lower() in _INVERSE_NAMES
    )


def _read_image(file: Path) -> DepthFile:
    """Reads an upright image without its alpha. Pillow would cut 16-bit RGB down to 8 bits."""
    import cv2

    data = np.fromfile(file, np.uint8)
    values = cv2.imdecode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR) if data.size else None
    if values is None:
        raise ValueError(f"it is none of {', '.join(DEPTH_SUFFIXES)}")
    return DepthFile(values)


def _select_depth_name(names: list[str]) -> str:
    """Returns the one of `names` that means depth, such as "depth" or "ViewLayer.Depth.Z"."""
    # Position and normal passes have a Z too, so a dotted name needs the word "depth".
    matches = [
        name
        for name in names
        if name.lower() in (*_DEPTH_NAMES, *_INVERSE_NAMES) or "depth" in name.lower().split(".")
    ]
    if len(candidates := matches or names) != 1:
        raise ValueError(f"one of its arrays must be named depth, but it has {sorted(names)}")
    return candidates[0]


_READERS = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".exr": _read_exr,
    **dict.fromkeys((".png", ".tif", ".tiff", ".pfm"), _read_image),
}
DEPTH_SUFFIXES = tuple(_READERS)


def read_depth_file(file: Path, name: str) -> DepthFile:
    """Reads `file` by its suffix, or else as an image. Errors call it `name`."""
    try:
        file.stat()
        return _READERS.get(file.suffix.lower(), _read_image)(file)
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise CaviaError(f"{name} cannot be read: {reason}.") from error
