"""COLMAP scenes, which is also how MVImgNet is published."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cavia_jax.cameras.files import colmap
from cavia_jax.data.clip import Clip, Scene
from cavia_jax.data.readers.directories import find_directories_with, get_scene_name
from cavia_jax.data.readers.images import (
    DOWNSCALED_DIRECTORY_NAMES,
    list_image_directories,
    make_image_finder,
    make_posed_clips,
)
from cavia_jax.errors import CaviaError


def iterate_scenes(source: Path) -> Iterator[Scene]:
    """Yields a scene for each directory under `source` that has a model or images."""
    for directory in find_directories_with(
        source, ("sparse", "images", *DOWNSCALED_DIRECTORY_NAMES)
    ):
        files = [*colmap.list_model_paths(directory), *list_image_directories(directory)]
        yield Scene(get_scene_name(directory, source), partial(_read_clips, directory), files=files)


def _read_clips(directory: Path) -> Iterator[Clip]:
    """Yields a clip for each camera path in the COLMAP model of `directory`."""
    if (model := colmap.find_model(directory)) is None:
        raise CaviaError(f"There is no COLMAP model in {directory / 'sparse' / '0'}.")
    posed_images = colmap.read_model(model)
    find_image = make_image_finder(
        directory, [f"images/{posed_image.image}" for posed_image in posed_images]
    )
    yield from make_posed_clips(
        posed_images, lambda name: find_image(f"images/{name}") or find_image(name)
    )
