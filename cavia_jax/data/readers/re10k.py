"""RealEstate10K: camera files, with whole YouTube videos, clips cut from them, or frames.

Copies of it are often resized to another aspect ratio, so the intrinsics give the true one.
"""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

from cavia_jax.cameras.files import re10k
from cavia_jax.cameras.files.posed_images import get_natural_sort_key
from cavia_jax.data.clip import Clip, Scene, View
from cavia_jax.data.readers.directories import get_published_split, get_scene_name, walk_directories
from cavia_jax.data.readers.images import IMAGE_SUFFIXES, check_enough_images, open_frame
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import VIDEO_SUFFIXES, read_video

TOLERANCE_SECONDS = 0.025  # from a timestamp to its frame: half a frame at 20 fps

_YOUTUBE_ID = re.compile(rb"(?:[?&]v=|youtu\.be/)([\w-]+)")


def iterate_scenes(source: Path) -> Iterator[Scene]:
    """Yields a scene for each camera file under `source`, paired with its video or frames."""
    camera_files = []
    footage = {}
    for directory, _, names in walk_directories(source):
        for path in (directory / name for name in names):
            if (suffix := path.suffix.lower()) == ".txt":
                camera_files.append(path)
            elif suffix in VIDEO_SUFFIXES:
                footage[path.with_suffix("")] = path
        if any(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
            footage[directory] = directory
    by_name = {stem.name: path for stem, path in footage.items()}
    for file in camera_files:
        video_id = _read_youtube_id(file)
        clip_footage = footage.get(file.with_suffix("")) or by_name.get(file.stem)
        scene_footage = clip_footage or by_name.get(video_id)
        read = partial(_read_clips, file, scene_footage, bool(clip_footage))
        files = [file, scene_footage] if scene_footage else [file]
        name = get_scene_name(file.with_suffix(""), source)
        # Clips of one video show one house, so they must not be split apart.
        yield Scene(name, read, get_published_split(file), group=video_id or None, files=files)


def _read_youtube_id(file: Path) -> str:
    """Returns the YouTube id at the start of the camera `file`, or ""."""
    try:
        with file.open("rb") as stream:
            match = _YOUTUBE_ID.search(stream.read(256))
    except OSError:
        return ""  # reading the scene lists the reason
    return match[1].decode() if match else ""


def _read_clips(file: Path, footage: Path | None, is_per_clip: bool) -> Iterator[Clip]:
    """Yields the clip of the camera `file`, with frames from the video or directory `footage`.

    `is_per_clip` says that `footage` is named after this clip, and not after its whole video.
    """
    cameras, timestamps = re10k.read_camera_file(file)
    if footage is None:
        names = " or ".join(filter(None, (file.stem, _read_youtube_id(file))))
        raise CaviaError(f"There is no video or directory of frames named {names}.")
    if footage.is_dir():
        images = _match_frame_files(footage, timestamps, is_per_clip)
        cameras = cameras[list(images)]
        frames: Iterator[Image.Image] = map(open_frame, images.values())
    else:
        frames = _match_video_frames(footage, timestamps / 1e6, is_per_clip)
    yield Clip([View(frames, cameras, cameras.aspect)])


def _match_frame_files(
    directory: Path, timestamps: np.ndarray, is_per_clip: bool
) -> dict[int, Path]:
    """Returns the image in `directory` for each camera index that has one.

    Images are matched by their `timestamps` in microseconds or, if `is_per_clip`, in name order.
    """
    images = [
        f for f in directory.iterdir() if f.suffix.lower() in IMAGE_SUFFIXES and f.name[0] != "."
    ]
    by_time = {int(image.stem): image for image in images if image.stem.isdecimal()}
    files_by_index = {
        index: by_time[time] for index, time in enumerate(timestamps) if time in by_time
    }
    if len(set(files_by_index.values())) > 1 and (np.diff(timestamps) > 0).all():
        check_enough_images(len(files_by_index), len(timestamps))
        return files_by_index
    if is_per_clip and len(images) == len(timestamps):
        return dict(enumerate(sorted(images, key=lambda image: get_natural_sort_key(image.name))))
    raise CaviaError(
        f"{directory} has {len(images)} images for {len(timestamps)} cameras, "
        "and they are not named by timestamp."
    )


def _match_video_frames(video: Path, times: np.ndarray, is_per_clip: bool) -> Iterator[Image.Image]:
    """Returns the frame of `video` for each of `times`, in seconds.

    If `is_per_clip`, the video may be cut to the clip, or hold exactly its frames.
    """
    frame_count, duration = _probe_video(video) if is_per_clip else (0, np.inf)
    if frame_count == len(times):
        return (frame for _, frame in read_video(video))
    if (np.diff(times) > 0).all():
        if duration + TOLERANCE_SECONDS >= times[-1]:
            return _read_nearest_frames(video, times)
        # A clip cut with a margin could start anywhere, and a guess would give wrong poses.
        if abs(duration - (times[-1] - times[0])) < TOLERANCE_SECONDS:
            return _read_nearest_frames(video, times - times[0])
    raise CaviaError(
        f"{video} has {frame_count or 'its'} frames for {len(times)} cameras, and their "
        f"timestamps, {times[0]:.2f} to {times[-1]:.2f} s, do not say which belong together."
    )


def _probe_video(video: Path) -> tuple[int, float]:
    """Returns the frame count of `video` and the seconds from first to last, without decoding."""
    try:
        with av.open(str(video)) as container:
            packets = (packet for packet in container.demux(video=0) if not packet.is_discard)
            times = [float(p.pts * p.time_base) for p in packets if p.pts is not None]
            return len(times), max(times) - min(times)
    except (av.FFmpegError, IndexError, ValueError) as error:
        raise CaviaError(f"{video} is not a video, or is truncated.") from error


def _read_nearest_frames(video: Path, times: np.ndarray) -> Iterator[Image.Image]:
    """Yields the frame of `video` nearest to each of the increasing `times`, in seconds."""
    frames = read_video(video, times[0] - TOLERANCE_SECONDS)
    current, upcoming = next(frames, None), next(frames, None)
    for time in times:
        while current and upcoming and abs(upcoming[0] - time) <= abs(current[0] - time):
            current, upcoming = upcoming, next(frames, None)
        if current is None or abs(current[0] - time) > TOLERANCE_SECONDS:
            raise CaviaError(f"{video} has no frame at {time:.3f} s.")
        yield current[1]
        current, upcoming = upcoming, next(frames, None)
