"""nerfstudio scenes, which is also how DL3DV-10K is published."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cavia_jax.cameras.files import nerfstudio
from cavia_jax.cameras.files.text import JsonFile
from cavia_jax.data.clip import Clip, Scene
from cavia_jax.data.readers.directories import get_scene_name, walk_directories
from cavia_jax.data.readers.images import (
    DOWNSCALED_DIRECTORY_NAMES,
    list_image_directories,
    make_image_finder,
    make_posed_clips,
    make_posed_view,
)


def iterate_scenes(source: Path) -> Iterator[Scene]:
    """Yields a scene for each directory under `source` that has a transforms.json or images.

    A directory with images and no cameras is included, so that it is reported as failed.
    """
    for directory, subdirectories, files in walk_directories(source):
        nested_transforms = directory / "nerfstudio" / nerfstudio.TRANSFORMS_FILENAME
        if nested_transforms.is_file() and "gaussian_splat" in subdirectories:
            subdirectories[:] = ["nerfstudio"]  # DL3DV's benchmark has a second copy beside it
        image_directories = {"images", *DOWNSCALED_DIRECTORY_NAMES}.intersection(subdirectories)
        if nerfstudio.TRANSFORMS_FILENAME in files:
            subdirectories.clear()
        elif image_directories:
            subdirectories[:] = [name for name in subdirectories if name not in image_directories]
        else:
            continue
        paths = [directory / nerfstudio.TRANSFORMS_FILENAME, *list_image_directories(directory)]
        yield Scene(get_scene_name(directory, source), partial(_read_clips, directory), files=paths)


def _read_clips(directory: Path) -> Iterator[Clip]:
    """Yields one clip with all the views of a result, or else one clip for each camera path."""
    posed_images = nerfstudio.parse_transforms(
        JsonFile.read(directory / nerfstudio.TRANSFORMS_FILENAME)
    )
    find_image = make_image_finder(directory, [posed_image.image for posed_image in posed_images])
    if views := [
        make_posed_view(view, find_image)
        for view in nerfstudio.group_by_view(posed_images).values()
    ]:
        yield Clip(views, "dynamic" if len(views) > 1 else "static")
    else:
        yield from make_posed_clips(posed_images, find_image)
