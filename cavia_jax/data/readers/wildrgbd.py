"""WildRGBD: camera-to-world poses in OpenCV axes, and one column-major K."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from cavia_jax.cameras.files.posed_images import PosedImage
from cavia_jax.cameras.files.text import parse_numbers, read_text, split_fields
from cavia_jax.data.clip import Clip, Scene
from cavia_jax.data.readers.directories import find_directories_with, get_scene_name
from cavia_jax.data.readers.images import make_image_finder, make_posed_view
from cavia_jax.errors import CaviaError
from cavia_jax.io.json_files import read_json

POSES_FILENAME = "cam_poses.txt"


def iterate_scenes(source: Path) -> Iterator[Scene]:
    """Yields a scene for each directory under `source` that has poses or rgb/."""
    for directory in find_directories_with(source, (POSES_FILENAME, "rgb")):
        files = [directory / name for name in (POSES_FILENAME, "metadata", "rgb")]
        yield Scene(get_scene_name(directory, source), partial(_read_clips, directory), files=files)


def _read_clips(directory: Path) -> Iterator[Clip]:
    """Yields the clip in `directory`, ordered by frame number."""
    metadata = read_json(directory / "metadata")
    width, height = metadata["w"], metadata["h"]
    intrinsics = np.diag([1 / width, 1 / height, 1]) @ np.reshape(metadata["K"], (3, 3), order="F")
    posed_images = {}
    for line_number, line in enumerate(read_text(directory / POSES_FILENAME).split("\n"), 1):
        location = f"{directory / POSES_FILENAME}, line {line_number}"
        if not (row := parse_numbers(split_fields(line), location)).size:
            continue
        if row.size != 17:
            raise CaviaError(f"{location}: {row.size} values, not a frame's number and a 4×4 pose.")
        image = f"rgb/{int(row[0]):05d}.png"
        posed_images[row[0]] = PosedImage(
            image, location, row[1:].reshape(4, 4), intrinsics, width / height
        )
    if not posed_images:
        raise CaviaError(f"{directory / POSES_FILENAME} is empty.")
    ordered_images = [posed_images[frame] for frame in sorted(posed_images)]
    yield Clip([make_posed_view(ordered_images, make_image_finder(directory, []))])
