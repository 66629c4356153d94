"""Writes shards. A shard task is a run of scenes that one worker turns into a shard per split.

A task's report is written last, so a task is either complete or will run again.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

from cavia_jax.data import schema
from cavia_jax.data.clip import SPLITS, Clip, Scene, SceneDroppedError, View
from cavia_jax.data.frames import has_enough_pixels
from cavia_jax.data.matching import measure_inverse_depths
from cavia_jax.data.record import Record, to_records
from cavia_jax.data.store import IndexEntry, hash_record
from cavia_jax.errors import CaviaError
from cavia_jax.io.fingerprint import are_files_unchanged, compute_file_fingerprint
from cavia_jax.io.outputs import create_file_atomically, write_text_atomically

# One record to a group, for random access. JPEGs do not compress any further.
WRITER_OPTIONS = "group_size:1,uncompressed,max_parallelism:1"
MAX_SIDE = 2048

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildSettings:
    """The settings that determine a store's contents, besides its scenes.

    Args:
        size: the (height, width) in pixels that frames are cropped and resized to.
        min_frames: clips with fewer frames are dropped.
        max_frames: a longer single-view video is cut into equal clips of at most this length.
        test_fraction: the fraction held out for testing, of the scenes that have no `split`.
        latents: the model folder whose encoder makes cached latents, or None for no cache.
        enlarge: whether to upscale frames that are smaller than `size`, instead of rejecting them.
        scene_units: whether every clip is already scaled as the presets are, with its scene about
            three units away.

    Raises:
        CaviaError: if `test_fraction` is outside 0 to 1, `min_frames` is outside 1 to half of
            `max_frames`, or a side exceeds `MAX_SIDE`.
    """

    size: tuple[int, int] = (256, 256)
    min_frames: int = 2
    max_frames: int = 300
    test_fraction: float = 0.01
    latents: Path | None = None
    enlarge: bool = False
    scene_units: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not 0 <= self.test_fraction <= 1:
            raise CaviaError(f"The test fraction is from 0 to 1, not {self.test_fraction}.")
        if not 1 <= self.min_frames <= self.max_frames / 2:
            raise CaviaError(
                f"min_frames, {self.min_frames}, must be from 1 to half of max_frames, "
                f"{self.max_frames}, since a long video is cut into equal clips."
            )
        if max(self.size) > MAX_SIDE:
            raise CaviaError(f"Frames are stored at up to {MAX_SIDE} pixels a side.")


@dataclass(frozen=True)
class ShardTask:
    """The scenes that one worker writes, and the paths of its output files."""

    stem: Path  # each of its files is this path with a suffix
    scenes: Sequence[Scene]
    settings: BuildSettings

    @property
    def report_file(self) -> Path:
        return self.stem.with_suffix(".json")

    @property
    def progress_file(self) -> Path:
        """The file that grows by one byte for each finished scene."""
        return self.stem.with_suffix(".progress")

    def get_shard_file(self, split: str) -> Path:
        return self.stem.with_suffix(f".{split}")

    def read_report(self) -> dict[str, list[Any]]:
        """Returns the task's report.

        It has the index entries under each split's name, the clips' digests under "SPLIT_digests",
        the skipped scenes under "skipped", and each scene's fingerprint under "sources".
        """
        return json.loads(self.report_file.read_bytes())

    def is_up_to_date(self) -> bool:
        """Returns whether the task has finished, and its scenes' files are unchanged since."""
        if not self.report_file.exists():
            return False
        fingerprints = self.read_report().get("sources", ())
        return len(fingerprints) == len(self.scenes) and all(
            are_files_unchanged(fingerprint, scene.files)
            for fingerprint, scene in zip(fingerprints, self.scenes, strict=True)
        )


def write_shard(task: ShardTask) -> None:
    """Writes the shard of each split of `task`, and then its report.

    The writes are atomic, because a Beam runner may run one task twice concurrently.
    """
    keys = (*SPLITS, *(f"{split}_digests" for split in SPLITS), "skipped", "sources")
    report: dict[str, list[Any]] = {key: [] for key in keys}
    try:
        with contextlib.ExitStack() as exit_stack:
            progress = exit_stack.enter_context(task.progress_file.open("wb", buffering=0))
            temporary_files = {
                split: exit_stack.enter_context(create_file_atomically(task.get_shard_file(split)))
                for split in SPLITS
            }
            writers = {}
            for split, file in temporary_files.items():
                writers[split] = ArrayRecordWriter(str(file), WRITER_OPTIONS)
                exit_stack.callback(writers[split].close)  # runs before the files are renamed
            for scene in task.scenes:
                split = scene.split or "train"
                report["sources"].append(compute_file_fingerprint(scene.files))
                for record in read_scene_records(scene, task.settings, report["skipped"]):
                    record = _add_latents(record, task.settings.latents)
                    if not task.settings.scene_units:
                        inverse_depths = measure_inverse_depths(record)
                        record = dataclasses.replace(record, inverse_depths=inverse_depths)
                    writers[split].write(schema.serialize(record))
                    entry = IndexEntry(
                        record.name, record.kind, record.views, record.length, bool(record.latents)
                    )
                    report[split].append(entry)
                    report[f"{split}_digests"].append(hash_record(record))
                progress.write(b".")
    except RuntimeError as error:  # how ArrayRecord reports a full disk
        raise CaviaError(f"Cannot write {task.stem}: {error}") from error
    write_text_atomically(task.report_file, json.dumps(report))


def read_scene_records(scene: Scene, settings: BuildSettings, skipped: list[Any]) -> list[Record]:
    """Returns all the records of `scene`, or appends the reason to `skipped` and returns []."""
    try:
        records: list[Record] = []
        for clip_index, clip in enumerate(iterate_clips(scene, settings)):
            if isinstance(clip, Record):  # filtering has resized and compressed it already
                records.append(clip)
                continue
            name = f"{scene.name}#{clip_index}" if clip_index else scene.name
            records += to_records(clip, name, settings.size, settings.max_frames)
        max_length = max((record.length for record in records), default=0)
        if max_length < settings.min_frames:
            raise SceneDroppedError(f"{max_length} frames are fewer than {settings.min_frames}.")
        return [record for record in records if record.length >= settings.min_frames]
    except MemoryError:
        raise
    except Exception as error:  # large downloads contain every kind of corrupt file
        failed = not isinstance(error, SceneDroppedError)
        skipped.append(
            {
                "scene": scene.name,
                "failed": failed,
                "reason": describe_error(error),
                "hint": get_hint(error),
            }
        )
        return []


def iterate_clips(scene: Scene, settings: BuildSettings) -> Iterator[Clip | Record]:
    """Yields the clips of `scene`, with a check of their frame size unless `settings.enlarge`."""
    for clip in scene.read():
        if isinstance(clip, Record) or settings.enlarge:
            yield clip
        else:
            yield Clip(
                [_reject_small_frames(view, settings.size) for view in clip.views], clip.kind
            )


def _reject_small_frames(view: View, size: tuple[int, int]) -> View:
    """Wraps `view` so that a frame too small for `size` raises CaviaError when it is read.

    Unposed photos come in all sizes, so a small one is only dropped, with its mask.
    """
    masks = iter(view.masks or ())

    def iterate_frames() -> Iterator[Image.Image]:
        small_sizes = []
        accepted_count = 0
        for frame in view.frames:
            if has_enough_pixels(frame.size[::-1], size, view.aspect):
                accepted_count += 1
                yield frame
                continue
            small_sizes.append(f"{frame.height}x{frame.width}")
            if view.cameras:
                break
            next(masks, None)
        if small_sizes:
            problem = f"A frame of {small_sizes[0]} is too small for {size[0]}x{size[1]}"
            if view.cameras or not accepted_count:
                raise CaviaError(f"{problem}.", hint="Lower --size, or add --enlarge.")
            total = len(small_sizes) + accepted_count
            log.warning(f"{problem}. Photos left out for that: {len(small_sizes)} of {total}.")

    return dataclasses.replace(
        view, frames=iterate_frames(), masks=None if view.masks is None else masks
    )


def describe_error(error: Exception) -> str:
    """Returns the message of `error` without its hint, and with its type if that is unexpected."""
    if isinstance(error, CaviaError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def get_hint(error: Exception) -> str | None:
    """Returns the command-line advice of `error`, if it has any."""
    return error.hint if isinstance(error, CaviaError) else None


def join_sentences(*sentences: str | None) -> str:
    """Joins `sentences` with spaces, and omits those that are None or empty."""
    return " ".join(filter(None, sentences))


def hash_text(text: str) -> str:
    """Returns the hexadecimal SHA-256 digest of `text`."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _add_latents(record: Record, model_directory: Path | None) -> Record:
    """Returns `record` with latents from the encoder in `model_directory`, if it can have them."""
    # A transparent frame gets a new background each time it is used.
    if model_directory is None or record.has_alpha:
        return record
    from cavia_jax.data import latents

    return dataclasses.replace(record, latents=latents.encode_record(record, model_directory))
