"""Reads a Particle-SfM workspace: frames in images/, and their COLMAP model in sfm/model/.

The frames come from images/ because the model does not record which video frames they were.
"""

import struct
from pathlib import Path

from cavia_jax.cameras.files import colmap
from cavia_jax.cameras.files.posed_images import PosedImage, get_natural_sort_key
from cavia_jax.data.readers.images import IMAGE_SUFFIXES
from cavia_jax.errors import CaviaError

MAX_FRAMES = 300
FRAME_RATE = 20  # is not recorded; the paper takes 30 or 15


def is_workspace(directory: Path) -> bool:
    return (directory / "sfm").is_dir()


def list_image_files(directory: Path) -> list[Path]:
    """Returns the frames of the workspace `directory`, in natural sort order."""
    files = [
        file for file in directory.glob("images/[!.]*") if file.suffix.lower() in IMAGE_SUFFIXES
    ]
    if not files:
        raise CaviaError(f"{directory} has no images/: copy or link Particle-SfM's input there.")
    if len(files) > MAX_FRAMES:
        raise CaviaError(f"{directory} has {len(files)} images, and the limit is {MAX_FRAMES}.")
    return sorted(files, key=lambda file: get_natural_sort_key(file.name))


def read_model(directory: Path) -> tuple[dict[str, PosedImage], int]:
    """Returns the registered images by name and the 3D point count, or ({}, 0) if SfM failed."""
    if not (
        model := colmap.find_model(directory / "sfm/model") or colmap.find_model(directory / "sfm")
    ):
        return {}, 0
    with model.with_stem("points3D").open("rb") as points_file:
        if model.suffix == ".bin":
            [point_count] = struct.unpack("<Q", points_file.read(8))
        else:
            point_count = sum(line.lstrip()[:1].isdigit() for line in points_file)
    return {
        Path(posed_image.image).name: posed_image for posed_image in colmap.read_model(model)
    }, point_count
