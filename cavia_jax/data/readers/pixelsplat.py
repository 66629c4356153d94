"""pixelSplat's chunks of RealEstate10K, with their split."""

import functools
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cavia_jax.cameras.files.re10k import COLUMN_COUNT, from_rows
from cavia_jax.data.clip import Clip, Scene, View
from cavia_jax.data.readers.directories import get_published_split, get_scene_name, walk_directories
from cavia_jax.data.readers.images import open_frame
from cavia_jax.errors import CaviaError
from cavia_jax.io import torch_file
from cavia_jax.io.json_files import read_json

INDEX_FILENAME = "index.json"


def iterate_scenes(source: Path) -> Iterator[Scene]:
    """Yields a scene for each example in each .torch chunk under `source`."""
    for directory, _, files in walk_directories(source):
        chunks = [directory / name for name in files if name.endswith(".torch")]
        # The index avoids opening 500 GB of chunks. It may list some that were not downloaded.
        keys = defaultdict(list)
        if chunks and INDEX_FILENAME in files:
            for key, name in read_json(directory / INDEX_FILENAME).items():
                keys[name].append(key)
        for chunk in chunks:
            for key in keys.get(chunk.name) or _read_keys(chunk):
                read = functools.partial(_read_clips, chunk, key)
                name = get_scene_name(directory / key, source)
                yield Scene(name, read, get_published_split(chunk), files=[chunk])


def _read_keys(chunk: Path) -> list[str]:
    """Returns the keys of the examples in `chunk`."""
    try:
        return list(_open_chunk(chunk, chunk.stat().st_mtime_ns)[0])
    except CaviaError:
        return [chunk.name]  # reading this scene fails, and so lists the reason


@functools.lru_cache(maxsize=1)  # a chunk's scenes are read one after another
def _open_chunk(chunk: Path, mtime_ns: int) -> tuple[dict[str, Any], zipfile.ZipFile]:
    """Returns the examples of `chunk` by key, and its archive. `mtime_ns` only keys the cache."""
    examples, archive = torch_file.load_torch_file(chunk)
    try:
        return {example["key"]: example for example in examples}, archive
    except (TypeError, KeyError) as error:
        raise CaviaError(f'{chunk} is not a list of scenes, each with a "key".') from error


def _read_clips(chunk: Path, key: str) -> Iterator[Clip]:
    """Yields the clip of the example `key` in `chunk`."""
    examples, archive = _open_chunk(chunk, chunk.stat().st_mtime_ns)
    if key not in examples:
        raise CaviaError(f"{INDEX_FILENAME} puts it in {chunk}, where it is not.")
    rows = examples[key]["cameras"].read(archive).astype(float)
    if rows.shape[1:] != (COLUMN_COUNT - 1,):
        raise CaviaError(
            f"{chunk}: its cameras are {list(rows.shape)}, not [N, {COLUMN_COUNT - 1}]."
        )
    cameras = from_rows(rows, [f"{chunk}, frame {index}" for index in range(len(rows))])
    frames = (open_frame(image.read(archive).tobytes()) for image in examples[key]["images"])
    yield Clip([View(frames, cameras, cameras.aspect)])
