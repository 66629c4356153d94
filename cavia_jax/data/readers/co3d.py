"""CO3Dv2: PyTorch3D's cameras, in one annotation file for each category."""

import dataclasses
import functools
import gzip
import json
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cavia_jax.cameras.files.posed_images import PosedImage, to_homogeneous
from cavia_jax.cameras.files.text import parse_numbers
from cavia_jax.cameras.path import pinhole
from cavia_jax.data.clip import Clip, Scene, SceneDroppedError
from cavia_jax.data.readers.directories import find_directories_with
from cavia_jax.data.readers.images import make_image_finder, make_posed_view
from cavia_jax.errors import CaviaError

FRAME_ANNOTATIONS_FILENAME = "frame_annotations.jgz"
SEQUENCE_ANNOTATIONS_FILENAME = "sequence_annotations.jgz"
MIN_QUALITY_SCORE = 0.5  # the paper's threshold on a sequence's viewpoint_quality_score
PYTORCH3D_TO_OPENCV = np.diag([-1.0, -1.0, 1.0])
MAX_BLACK_LEVEL = 2  # the brightest value that JPEG leaves in a black frame

log = logging.getLogger(__name__)


def iterate_scenes(source: Path) -> Iterator[Scene]:
    """Yields a scene for each sequence of each category under `source`."""
    for category in find_directories_with(source, [FRAME_ANNOTATIONS_FILENAME]):
        if not (category / SEQUENCE_ANNOTATIONS_FILENAME).exists():
            log.warning(
                f"{category} has no {SEQUENCE_ANNOTATIONS_FILENAME}, "
                "so badly posed sequences are kept too."
            )
        for images in sorted(category.glob("*/images")):
            sequence = images.parent
            read = functools.partial(_read_clips, sequence)
            files = [
                images,
                category / FRAME_ANNOTATIONS_FILENAME,
                category / SEQUENCE_ANNOTATIONS_FILENAME,
            ]
            yield Scene(f"{category.name}/{sequence.name}", read, files=files)


def _read_clips(sequence: Path) -> Iterator[Clip]:
    """Yields the clip of the directory `sequence`, unless its cameras' score is too low."""
    if (file := sequence.parent / SEQUENCE_ANNOTATIONS_FILENAME).exists():
        score = _read_quality_scores(file, file.stat().st_mtime_ns).get(sequence.name)
        if score is None or not score > MIN_QUALITY_SCORE:
            raise SceneDroppedError(
                f"Its viewpoint_quality_score is {score}, not over {MIN_QUALITY_SCORE}."
            )
    file = sequence.parent / FRAME_ANNOTATIONS_FILENAME
    entries = _read_frame_annotations(file, file.stat().st_mtime_ns).get(sequence.name)
    if not entries:
        raise CaviaError(f"{file} has no cameras for it.")
    posed_images = [
        _parse_annotation(entry, file)
        for entry in sorted(entries, key=lambda entry: entry["frame_number"])
    ]
    view = make_posed_view(posed_images, make_image_finder(sequence / "images", []))
    yield Clip([dataclasses.replace(view, frames=_reject_black_frames(view.frames))])


def _read_entries(file: Path) -> list[dict[str, Any]]:
    """Reads the gzipped JSON list in `file`."""
    try:
        return json.loads(gzip.decompress(file.read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise CaviaError(f"{file} is not gzipped JSON, or is truncated: {error}.") from error


@functools.lru_cache(maxsize=1)  # a category's sequences are read one after another
def _read_quality_scores(file: Path, mtime_ns: int) -> dict[str, float | None]:
    """Returns each sequence's quality score from `file`. `mtime_ns` only keys the cache."""
    return {
        entry["sequence_name"]: entry.get("viewpoint_quality_score")
        for entry in _read_entries(file)
    }


@functools.lru_cache(maxsize=1)
def _read_frame_annotations(file: Path, mtime_ns: int) -> dict[str, list[dict[str, Any]]]:
    """Returns each sequence's posed frames from `file`. `mtime_ns` only keys the cache."""
    by_sequence = defaultdict(list)
    for entry in _read_entries(file):
        if entry.get("viewpoint"):
            annotation = {key: entry[key] for key in ("frame_number", "image", "viewpoint")}
            by_sequence[entry["sequence_name"]].append(annotation)
    return by_sequence


def _parse_annotation(entry: dict[str, Any], file: Path) -> PosedImage:
    """Converts one frame annotation `entry` of `file` from PyTorch3D's convention."""
    image, viewpoint = entry["image"], entry["viewpoint"]
    location = f"{file}, {image['path']}"
    rotation, translation, focal, principal = (
        parse_numbers(viewpoint[key], location)
        for key in ("R", "T", "focal_length", "principal_point")
    )
    world_to_camera = to_homogeneous(
        PYTORCH3D_TO_OPENCV @ np.column_stack([rotation.T, translation])
    )

    sides = np.array(image["size"][::-1], float)
    # The fraction of each side that one unit of normalised device coordinates covers.
    units = {"ndc_isotropic": sides.min() / sides / 2, "ndc_norm_image_bounds": 0.5}
    unit = units[viewpoint.get("intrinsics_format", "ndc_norm_image_bounds").lower()]
    intrinsics = pinhole(*(focal * unit), *(0.5 - principal * unit))
    name = Path(image["path"]).name
    return PosedImage(
        name, location, np.linalg.inv(world_to_camera), intrinsics, sides[0] / sides[1]
    )


def _reject_black_frames(frames: Iterable[Image.Image]) -> Iterator[Image.Image]:
    """Yields `frames`, and drops the scene at a black one: CO3D's challenge blanks test frames."""
    for index, frame in enumerate(frames):
        if np.max(frame.convert("RGB").getextrema()) <= MAX_BLACK_LEVEL:
            raise SceneDroppedError(f"Frame {index} is black.")
        yield frame
