"""Reads the frames that a request gives: an image, a video, an earlier result, or single frames."""

import itertools
import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cavia_jax.errors import CaviaError, check_integer
from cavia_jax.io.media import VIDEO_SUFFIXES, ImageLike, fit_image, read_image
from cavia_jax.io.outputs import resolve_path
from cavia_jax.io.video_reader import read_resampled_video
from cavia_jax.sampling.result import RECORD_FILENAME, Result

MAX_FRAMES = 10_000
MAX_PIXELS = 2**31  # over all views and frames of a result, which takes three bytes for each
MAX_FPS = 120
MAX_SIDE = 4096

SourceLike = ImageLike | Result
FrameKey = tuple[int, int]  # view, frame


class Source(NamedTuple):
    """The first argument of a generation, opened."""

    photo: Image.Image  # its first frame, before any crop
    video_file: Path | None = None
    result: Result | None = None


def is_result_directory(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a directory that `Result.save` wrote."""
    return (resolve_path(path) / RECORD_FILENAME).exists()


def open_source(source: SourceLike) -> Source:
    """Opens an image, a video file, a `Result` or its directory. It decodes no later frame."""
    if isinstance(source, str | os.PathLike):
        if is_result_directory(source):
            return open_source(Result.load(source))
        if (file := Path(source).expanduser()).suffix.lower() in VIDEO_SUFFIXES:
            _, first_frame = next(read_resampled_video(file, MAX_SIDE, MAX_FPS))
            return Source(Image.fromarray(first_frame), video_file=file)
    if not isinstance(source, Result):
        return Source(read_image(source))
    if not source.cameras:
        raise CaviaError("This result has no cameras, so no view can be added to it.")
    image = source.frames[0, 0] if source.image is None else source.image
    return Source(Image.fromarray(image), result=source)


def read_given_views(source: Source, size: tuple[int, int]) -> tuple[np.ndarray, int | None]:
    """Returns the whole views of `source` as uint8 [V, F, H, W, 3] of `size`, and their rate.

    An image has no such views, and no rate.
    """
    if source.result:
        return source.result.frames, source.result.fps
    if not (file := source.video_file):
        return np.empty((0, 0, *size, 3), np.uint8), None
    max_frames = min(MAX_FRAMES, MAX_PIXELS // (2 * size[0] * size[1]))
    timed_frames = itertools.islice(read_resampled_video(file, MAX_SIDE, MAX_FPS), max_frames + 1)
    times, frames = zip(
        *((time, fit_image(Image.fromarray(frame), size)) for time, frame in timed_frames),
        strict=True,
    )
    if len(frames) > max_frames:
        raise CaviaError(f"{file} has more than the limit of {max_frames:,} frames at this size.")
    duration = times[-1] - times[0]
    fps = min(max(round((len(times) - 1) / duration), 1), MAX_FPS) if duration > 0 else None
    return np.stack(frames)[None], fps


def read_conditioning_frames(
    images: Mapping[FrameKey, ImageLike], video_shape: tuple[int, ...], given_view_count: int
) -> dict[FrameKey, np.ndarray]:
    """Fits `images` to `video_shape` (V, F, H, W), with negative frames counted from the end.

    The first `given_view_count` views are given whole already, so `images` may not name them.
    """
    views, frames, height, width = video_shape
    images_by_key = {}
    for key, image in images.items():
        is_pair = isinstance(key, tuple) and len(key) == 2
        if not is_pair or not all(isinstance(index, Integral) for index in key):
            raise CaviaError(f"A key of conditioning_frames is (view, frame), not {key!r}.")
        view, frame = map(int, key)
        check_integer("A conditioning frame's view", view, given_view_count, views - 1)
        check_integer("A conditioning frame's index", frame, 1 - frames, frames - 1)
        if not frame:
            raise CaviaError("Frame 0 is the input image, so it cannot be a conditioning frame.")
        if (view, frame % frames) in images_by_key:
            raise CaviaError(f"Frame {frame % frames} of view {view} is given twice.")
        images_by_key[view, frame % frames] = image
    return {
        key: fit_image(read_image(images_by_key[key]), (height, width))
        for key in sorted(images_by_key)
    }
