"""Reads a built data set: TFDS in ArrayRecord files, with this package's manifest and index."""

import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from etils import epath

from cavia_jax.data.clip import Kind
from cavia_jax.data.formats import FORMATS
from cavia_jax.data.record import CorruptRecordError, Record
from cavia_jax.errors import CaviaError
from cavia_jax.io.fingerprint import SAMPLE_KEY, UNREADABLE, Fingerprint, hash_bytes
from cavia_jax.io.json_files import read_versioned_json
from cavia_jax.io.outputs import is_bucket_path, resolve_path
from cavia_jax.io.storage import with_retries

FORMAT_VERSION = 1
MANIFEST_FILENAME = "store.json"  # written last: a directory without it is not a store
INDEX_FILENAME = "index.json"
SKIPPED_FILENAME = "skipped.jsonl"
WORK_DIRECTORY_NAME = "unfinished"
SAMPLED_CLIP_COUNT = 16  # in a fingerprint

# The commands for generated data sets, by format or by their name in the recipes.
_GENERATOR_COMMANDS = {
    "render": "cavia render ASSET...",
    "curate": "cavia curate VIDEO...",
    "objaverse": "cavia render ASSET... --kind static",
    "objaverse-dynamic": "cavia render ASSET... --kind dynamic",
    "monocular": "cavia curate VIDEO...",
    "footage": "cavia curate VIDEO... --static",
}
# Where the recipes' sets are published.
_DOWNLOAD_URLS = {
    "re10k": "https://google.github.io/realestate10k",
    "dl3dv": "https://github.com/DL3DV-10K/Dataset",
    "mvimgnet": "https://github.com/GAP-LAB-CUHK-SZ/MVImgNet",
    "co3d": "https://github.com/facebookresearch/co3d",
    "wildrgbd": "https://github.com/wildrgbd/wildrgbd",
    "objaverse": "https://github.com/allenai/objaverse-xl",
    "objaverse-dynamic": "https://github.com/allenai/objaverse-xl",
    "monocular": "https://github.com/NJU-PCALab/OpenVid-1M",
    "photos": "https://github.com/MegaScenes/dataset",
}


class IndexEntry(NamedTuple):
    """A clip's metadata, from which clips are selected without being read."""

    name: str
    kind: Kind
    views: int
    length: int
    has_latents: bool


@dataclass(frozen=True)
class Store:
    """A built data set's manifest and index."""

    path: epath.Path
    format: str  # of the source
    size: tuple[int, int]
    encoder: str | None  # the fingerprint of the encoder that made the cached latents
    skipped: int  # the number of skipped scenes
    shards: dict[str, int]  # each file's size in bytes
    index: dict[str, list[IndexEntry]]  # each split's clips, in the order of its records
    scene_units: bool = False  # see BuildSettings
    digests: dict[str, str] | None = None  # of all clips, by split; early releases stored none

    @classmethod
    @with_retries
    def open(cls, directory: str | os.PathLike[str]) -> "Store":
        """Reads the store in `directory`, and checks that each shard exists at its full size."""
        path = epath.Path(resolve_path(directory))
        if not (path / MANIFEST_FILENAME).exists():
            if (path / WORK_DIRECTORY_NAME).exists():
                raise CaviaError(
                    f"The build of {path} has not finished.",
                    hint="Repeat the `cavia data build`, `curate` or `render` command to resume.",
                )
            if nested_stores := sorted(
                str(file.parent) for file in path.glob(f"*/{MANIFEST_FILENAME}")
            ):
                raise CaviaError(
                    f"{path} is a directory of data sets.",
                    hint=f"Name one: {', '.join(nested_stores)}",
                )
            download_hint = (
                f"Get its files from {_DOWNLOAD_URLS[path.name]}. "
                if path.name in _DOWNLOAD_URLS
                else ""
            )
            raise CaviaError(
                f"No data set at {path}.",
                hint=f"{download_hint}Make it: {format_build_command(path)}",
            )
        keys = ("format", "size", "encoder", "skipped", "shards")
        manifest = read_versioned_json(cast(Any, path / MANIFEST_FILENAME), FORMAT_VERSION, keys)
        _check_shard_files(path, manifest["shards"])
        try:
            splits = json.loads((path / INDEX_FILENAME).read_bytes())
            index = {split: [IndexEntry(*row) for row in rows] for split, rows in splits.items()}
        except (FileNotFoundError, ValueError, TypeError) as error:
            raise _make_corruption_error(path, INDEX_FILENAME) from error
        values = {key: manifest[key] for key in keys}
        values["size"] = tuple(manifest["size"])
        values["scene_units"] = bool(manifest.get("scene_units"))
        return cls(path, index=index, digests=manifest.get("digests"), **values)

    def records(self, split: str) -> "Records":
        """Opens the records of `split`, "train" or "test", for random access."""
        return Records(self.path, split)

    def get_fingerprint(self, split: str) -> Fingerprint:
        """Returns the fingerprint of `split`. Copying a store keeps it, and so does adding latents.

        It has the stored digest of all clips, if any. Its sample covers every clip's name and
        shape, and a few clips' contents.
        """
        clips = self.index[split]
        records = self.records(split)

        def hash_clip(index: int) -> str:
            try:
                return hash_record(records[int(index)])[:8]
            except CorruptRecordError:
                return UNREADABLE

        sampled_indices = np.unique(np.linspace(0, len(clips) - 1, SAMPLED_CLIP_COUNT, dtype=int))
        index_digest = hash_bytes(json.dumps([self.size, [clip[:4] for clip in clips]]).encode())
        with ThreadPoolExecutor(16) as pool:
            sample = " ".join([index_digest[:8], *pool.map(hash_clip, sampled_indices)])
        return {SAMPLE_KEY: sample} | ({"clips": self.digests[split]} if self.digests else {})


def hash_record(record: Record) -> str:
    """Returns the digest of the frames, masks and cameras of `record`."""
    camera_arrays = vars(record.cameras).values() if record.cameras else ()
    return hash_bytes(*record.frames, *record.masks, *map(np.ndarray.tobytes, camera_arrays))


class Records:
    """The records of one split, by index."""

    def __init__(self, path: epath.Path, split: str) -> None:
        self._path = path
        self._split = split
        self._examples = self._open_data_source()

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Record:
        from cavia_jax.data.schema import DecodeError, deserialize

        if not 0 <= index < len(self):
            raise IndexError(index)
        example = self._read_example(index)
        try:
            return deserialize(example)
        except (DecodeError, IndexError, ValueError) as error:
            raise _make_corruption_error(self._path, f"clip {index}", CorruptRecordError) from error

    @with_retries
    def _open_data_source(self) -> Any:
        import tensorflow_datasets as tfds

        try:
            return tfds.builder_from_directory(self._path).as_data_source(
                self._split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
            )
        except (OSError, ValueError) as error:
            raise _make_corruption_error(self._path, "TFDS's description") from error

    @with_retries
    def _read_example(self, index: int) -> bytes:
        """Returns the serialised example at `index`. A failed read is retried, unless corrupt."""
        try:
            return self._examples[index]
        except RuntimeError as error:  # ArrayRecord raises no other type
            if "Corrupted Riegeli" in str(error):  # a checksum has failed
                raise _make_corruption_error(
                    self._path, f"clip {index}", CorruptRecordError
                ) from error
            self._examples = self._open_data_source()  # a failed reader never recovers
            raise OSError(errno.EIO, str(error)) from error


def format_build_command(
    path: epath.Path, source_format: str | None = None, options: str = ""
) -> str:
    """Returns the command line that builds the store at `path`, with the extra flags `options`.

    Without `source_format`, it infers the format from the directory's name.
    """
    inferred_format = path.name if path.name in FORMATS else "FORMAT"
    build_command = f"cavia data build {source_format or inferred_format} SOURCE"
    command = f"{_GENERATOR_COMMANDS.get(source_format or path.name, build_command)}{options} --out"
    return f"{command} DIR, and copy DIR there" if is_bucket_path(path) else f"{command} {path}"


def _check_shard_files(path: epath.Path, shards: dict[str, int]) -> None:
    """Raises CaviaError unless each of `shards` exists in `path` with its recorded size."""

    @with_retries
    def check_shard(name: str) -> None:
        if not (path / name).exists() or (path / name).stat().length != shards[name]:
            raise _make_corruption_error(path, name)

    with ThreadPoolExecutor(16) as pool:  # buckets have high latency
        list(pool.map(check_shard, shards))


def _make_corruption_error(
    path: epath.Path, part: str, cls: type[CaviaError] = CaviaError
) -> CaviaError:
    """Returns an error of type `cls` that reports `part` of the store at `path` as corrupt."""
    return cls(f"In {path}, {part} is missing or corrupt. Copy or build the set again.")
