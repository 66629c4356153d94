"""Reads and writes camera files. The format is detected from a file's contents."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cavia_jax.cameras.files import (
    colmap,
    matrices,
    motionctrl,
    nerfstudio,
    re10k,
    record3d,
    tables,
    viewers,
)
from cavia_jax.cameras.files.arrays import load_arrays
from cavia_jax.cameras.files.matrices import CONVENTIONS
from cavia_jax.cameras.files.nerfstudio import to_nerfstudio_frames
from cavia_jax.cameras.files.order import describe_jump, split_into_paths
from cavia_jax.cameras.files.posed_images import PosedImage, to_cameras
from cavia_jax.cameras.files.text import (
    JsonFile,
    NotCameraFileError,
    check_no_convention,
    read_text,
)
from cavia_jax.cameras.path import Cameras
from cavia_jax.errors import CaviaError
from cavia_jax.io.outputs import (
    check_output_file,
    create_output_directory,
    resolve_path,
    write_text_atomically,
)

__all__ = ["CONVENTIONS", "read_cameras", "read_views", "to_nerfstudio_frames", "write_cameras"]

NOMINAL_SIDE = 1024  # pixels on the longer side, for formats that need a size when none is given

# `Cameras` for a format that lists poses, or else the posed images of each path.
_Contents = Cameras | list[list[PosedImage]]


def read_cameras(file: str | os.PathLike[str], convention: str | None = None) -> Cameras:
    """Reads the one camera path in a file or directory.

    Args:
        file: a camera file, a COLMAP directory, or a result's frames/view_K directory.
        convention: one of `CONVENTIONS`, for bare matrices, which do not state theirs.

    Returns:
        The path, in the file's coordinate frame and unit of length.

    Raises:
        CaviaError: if the file is unreadable or holds several paths, or if `convention` is missing
            or does not apply.
    """
    path = Path(file).expanduser()
    contents = _read_any_format(path, convention)
    if isinstance(contents, Cameras):
        return contents
    first_path, *other_paths = contents
    if other_paths and nerfstudio.group_by_view(first_path):
        directory = path if path.is_dir() else path.parent
        raise CaviaError(
            f"{file} holds {len(contents)} views.",
            hint=f"Name one, as {directory / 'frames' / 'view_0'}.",
        )
    if other_paths:
        jump = describe_jump(first_path[-1], other_paths[0][0])
        raise CaviaError(
            f"{jump} These are {len(contents)} paths, as from a rig: keep the frames of one."
        )
    return to_cameras(first_path)


def read_views(file: str | os.PathLike[str], convention: str | None = None) -> list[Cameras]:
    """Reads every camera path in a file or directory.

    Args:
        file: as for `read_cameras`, or a result directory.
        convention: one of `CONVENTIONS`, for bare matrices.

    Returns:
        One path for each view of a result, or for each camera of a rig.

    Raises:
        CaviaError: if the file is unreadable, or if `convention` is missing or does not apply.
    """
    contents = _read_any_format(Path(file).expanduser(), convention)
    return [contents] if isinstance(contents, Cameras) else list(map(to_cameras, contents))


def _read_any_format(path: Path, convention: str | None) -> _Contents:
    """Reads the file or directory `path` with the reader for its format."""
    if convention not in (None, *CONVENTIONS):
        raise CaviaError(f"A convention is one of {', '.join(CONVENTIONS)}, not {convention!r}.")
    contents: _Contents
    if model := colmap.find_model(path):
        contents = split_into_paths(colmap.read_model(model))
    elif path.is_dir():
        contents = _read_directory(path)
    else:
        contents = _READERS_BY_SUFFIX.get(path.suffix.lower(), tables.read_table)(path, convention)
    if not isinstance(contents, Cameras):
        check_no_convention(convention, path)
    return contents


def _read_json(file: Path, convention: str | None) -> _Contents:
    """Reads the JSON `file` in the first of `_JSON_FORMATS` that matches, or as named matrices."""
    document = JsonFile.read(file)
    for is_format, parse in _JSON_FORMATS:
        if is_format(document.values):
            return parse(document, convention)
    values = document.values if isinstance(document.values, dict) else {}
    return matrices.find_cameras_in_arrays(values, convention, file)


def _read_json_or_table(file: Path, convention: str | None) -> _Contents:
    is_json = read_text(file).lstrip().startswith("{")
    return (_read_json if is_json else tables.read_table)(file, convention)


def _is_transforms(values: Any) -> bool:
    return isinstance(values, dict) and isinstance(values.get("frames"), list)


def _parse_transforms(document: JsonFile, convention: str | None) -> _Contents:
    posed_images = nerfstudio.parse_transforms(document)
    return list(nerfstudio.group_by_view(posed_images).values()) or split_into_paths(posed_images)


def _read_arrays(file: Path, convention: str | None) -> _Contents:
    """Reads a .npy or .npz `file` as LLFF poses or bare matrices."""
    arrays = load_arrays(file)
    if "" in arrays and arrays[""].shape[1:] == (matrices.LLFF_COLUMNS,) and len(arrays[""]):
        return split_into_paths(matrices.parse_llff(arrays[""], file))
    return matrices.find_cameras_in_arrays(arrays, convention, file)


_READERS_BY_SUFFIX: dict[str, Callable[[Path, str | None], _Contents]] = {
    ".json": _read_json,
    ".npy": _read_arrays,
    ".npz": _read_arrays,
    ".r3d": record3d.read_archive,
    "": _read_json_or_table,
}
# Each format's test of the JSON values, and its parser of the document with a convention.
_JSON_FORMATS: list[tuple[Callable[[Any], bool], Callable[[JsonFile, str | None], _Contents]]] = [
    (viewers.is_splat, lambda document, _: split_into_paths(viewers.parse_splat_cameras(document))),
    (lambda values: isinstance(values, list), motionctrl.parse_rows),
    (viewers.is_camera_path, lambda document, _: [viewers.parse_camera_path(document)]),
    (_is_transforms, _parse_transforms),
    (record3d.is_metadata, record3d.parse_metadata),
    (matrices.is_keyed_by_frame, matrices.parse_frames_by_index),
]


def _read_directory(directory: Path) -> _Contents:
    """Reads the transforms.json in `directory`, or the result view that `directory` holds.

    Returns:
        The posed images of each path; a result view is one path.

    Raises:
        NotCameraFileError: if `directory` is neither.
    """
    if (directory / nerfstudio.TRANSFORMS_FILENAME).is_file():
        return _read_json(directory / nerfstudio.TRANSFORMS_FILENAME, None)
    result_transforms = directory.resolve().parent.parent / nerfstudio.TRANSFORMS_FILENAME
    if result_transforms.is_file():
        views = nerfstudio.group_by_view(
            nerfstudio.parse_transforms(JsonFile.read(result_transforms))
        )
        if view := views.get(directory.resolve().name):
            return [view]
    raise NotCameraFileError(
        f"{directory} holds neither a {nerfstudio.TRANSFORMS_FILENAME} nor a COLMAP model."
    )


def write_cameras(
    cameras: Cameras, path: str | os.PathLike[str], size: tuple[int, int] | None = None
) -> Path:
    """Writes a camera path, in the format that the suffix of `path` selects.

    Args:
        cameras: the path to write.
        path: a .txt file (RealEstate10K), a .json file (nerfstudio), or a directory (COLMAP text).
        size: the images' (height, width), for the formats that use pixels. By default the longer
            side is `NOMINAL_SIDE`.

    Returns:
        The path that was written.

    Raises:
        CaviaError: if `path` exists and is not an empty directory, or has another suffix.
    """
    path = resolve_path(path)
    height, width = min(1, 1 / cameras.aspect), min(1, cameras.aspect)
    size = size or (max(1, round(NOMINAL_SIDE * height)), max(1, round(NOMINAL_SIDE * width)))
    images = [f"{index:05d}.png" for index in range(len(cameras))]
    if path.is_dir() or not path.suffix:
        with create_output_directory(path) as directory:
            colmap.write_model(cameras, images, size, directory)
        return path
    if path.suffix.lower() == ".txt":
        text = re10k.to_text(cameras)
    elif path.suffix.lower() == ".json":
        text = nerfstudio.to_text(cameras, [f"images/{image}" for image in images], size)
    else:
        raise CaviaError(
            f"Cannot write cameras as {path.suffix}: "
            "use .txt (RealEstate10K), .json (nerfstudio) or a directory (COLMAP)."
        )
    check_output_file(path).parent.mkdir(parents=True, exist_ok=True)
    write_text_atomically(path, text)  # a truncated file would block the next attempt
    return path
