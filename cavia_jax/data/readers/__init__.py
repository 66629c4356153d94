"""One reader for each data set format. A reader lists scenes, which read their clips lazily."""

import importlib
from pathlib import Path

from cavia_jax.data.clip import Scene
from cavia_jax.data.formats import FORMATS
from cavia_jax.errors import CaviaError


def find_scenes(source_format: str, source: Path, segmenter: str | None = None) -> list[Scene]:
    """Returns every scene at any depth under `source`, in a fixed order, without reading images.

    Args:
        source_format: a key of `FORMATS`.
        source: the directory of the download.
        segmenter: for photos, the model that masks people and vehicles.
    """
    if source_format not in FORMATS:
        raise CaviaError(f"{source_format!r} is not one of {', '.join(FORMATS)}.")
    module, layout, _ = FORMATS[source_format]
    if not source.expanduser().is_dir():
        raise CaviaError(f"{source} is not a directory. For {source_format}, give one of {layout}.")
    if segmenter and source_format != "photos":
        raise CaviaError("A segmenter is for the format photos alone.")
    reader = importlib.import_module(f"{__name__}.{module}")
    options = {"segmenter": segmenter} if segmenter else {}
    if not (scenes := list(reader.iterate_scenes(source.expanduser().resolve(), **options))):
        raise CaviaError(f"{source} has no {source_format} scenes, which are {layout}.")
    return scenes
