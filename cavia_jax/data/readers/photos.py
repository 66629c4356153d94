"""Photos without poses. Each directory of them is one scene, as a category of MegaScenes is."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from PIL import Image

from cavia_jax.data.clip import Clip, Scene, View
from cavia_jax.data.readers.directories import get_published_split, get_scene_name, walk_directories
from cavia_jax.data.readers.images import (
    DOWNSCALED_DIRECTORY_NAMES,
    IMAGE_SUFFIXES,
    check_enough_images,
)
from cavia_jax.data.readers.masks import load_segmenter, read_mask, segment_photo
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import read_image

MASK_DIRECTORY_NAME = "masks"
PHOTO_DIRECTORY_NAMES = ("images", "pictures", "photos")  # their masks may lie beside them
PHOTO_SUFFIXES = (*IMAGE_SUFFIXES, ".tif", ".tiff", ".avif", ".gif")
PHOTOS_PER_CLIP = 64  # training reads a whole clip to take three photos from it

log = logging.getLogger(__name__)


def iterate_scenes(source: Path, segmenter: str | None = None) -> Iterator[Scene]:
    """Yields a scene for each photo directory under `source`. `segmenter` makes missing masks."""
    if segmenter:
        load_segmenter(segmenter)  # fail now, and not once for every scene
    for directory, subdirectories, files in walk_directories(source):
        copies = DOWNSCALED_DIRECTORY_NAMES if "images" in subdirectories else ()
        subdirectories[:] = [
            name for name in subdirectories if name.lower() not in (MASK_DIRECTORY_NAME, *copies)
        ]
        if names := [name for name in files if name.lower().endswith(PHOTO_SUFFIXES)]:
            name = get_scene_name(directory, source)
            read = partial(_read_clips, directory, names, segmenter)
            # The categories of one MegaScenes scene share photos, so they share a split.
            group = name.split("/commons/")[0]
            paths = [*map(directory.joinpath, names), *_list_mask_files(directory).values()]
            yield Scene(name, read, get_published_split(directory), group, paths)


def _read_clips(directory: Path, names: Sequence[str], segmenter: str | None) -> Iterator[Clip]:
    """Yields the photos `names` in `directory`, with masks, in clips of up to `PHOTOS_PER_CLIP`."""
    mask_files = _list_mask_files(directory)
    clip_count = math.ceil(len(names) / PHOTOS_PER_CLIP)
    if mask_files and not any(_find_mask_file(name, mask_files) for name in names):
        raise CaviaError(
            f"No file in {next(iter(mask_files.values())).parent} is named as a photo is."
        )

    def iterate_photos(names: Sequence[str], masks: deque[Image.Image]) -> Iterator[Image.Image]:
        """Yields each photo after queueing its mask in `masks`, to hold one at a time in memory."""
        readable_count = 0
        for name in names:
            try:
                photo = read_image(directory / name)
            except CaviaError as error:  # one corrupt file should not fail the scene
                log.warning(f"{error.format_with_hint().rstrip('.')}. It is left out.")
                continue
            readable_count += 1
            if file := _find_mask_file(name, mask_files):
                masks.append(read_mask(file, photo))
            elif segmenter:
                masks.append(segment_photo(photo, segmenter))
            else:
                masks.append(Image.new("1", (1, 1), 1))
            yield photo
        check_enough_images(readable_count, len(names), " or unreadable")

    for clip_index in range(clip_count):
        masks = deque[Image.Image]()
        view = View(
            iterate_photos(names[clip_index::clip_count], masks), masks=iter(masks.popleft, None)
        )
        yield Clip([view], "photos")


def _list_mask_files(directory: Path) -> dict[str, Path]:
    """Returns the mask files for the photos in `directory`, by lower-case stem."""
    search_directories = (
        [directory.parent, directory]
        if directory.name.lower() in PHOTO_DIRECTORY_NAMES
        else [directory]
    )
    return {
        file.stem.lower(): file
        for parent in search_directories
        for masks in parent.iterdir()
        if masks.name.lower() == MASK_DIRECTORY_NAME and masks.is_dir()
        for file in sorted(masks.iterdir())
        if file.suffix.lower() in PHOTO_SUFFIXES and not file.name.startswith(".")
    }


def _find_mask_file(photo: str, mask_files: dict[str, Path]) -> Path | None:
    """Returns the mask file of `photo`: for a.jpg, COLMAP's a.jpg.png or else a.png."""
    return mask_files.get(photo.lower()) or mask_files.get(Path(photo).stem.lower())
