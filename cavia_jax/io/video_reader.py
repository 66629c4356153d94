"""Decodes videos as a player shows them: deinterlaced, upright and in sRGB."""

import contextlib
import itertools
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cavia_jax.errors import CaviaError
from cavia_jax.io.color import build_srgb_graph, is_hdr_or_wide_gamut
from cavia_jax.io.filter_graph import build_filter_graph

if TYPE_CHECKING:
    import av

TimedFrame = tuple[float, "av.VideoFrame"]  # the time is in seconds

_BWDIF_OPTIONS = "mode=send_frame:parity=tff:deint=interlaced"
_CONTAINERS_WITHOUT_PTS = ("avi", "asf")  # containers without presentation timestamps


def read_video(file: Path, start: float = 0.0) -> Iterator[tuple[float, Image.Image]]:
    """Yields (time, upright frame) from time `start` on, in seconds since the first frame."""
    with _open_video_stream(file) as stream:
        converter = None
        for time, frame in _read_frames(stream, file, start):
            converter = converter or _FrameConverter(frame)
            yield time, Image.fromarray(converter.convert_frame(frame, frame.width, frame.height))


def read_resampled_video(
    file: Path, short_side: int, max_rate: float
) -> Iterator[tuple[float, np.ndarray]]:
    """Yields (seconds, uint8 [H, W, 3]) like `read_video`, at a bounded size and an even rate.

    Pixels become square, and frames shrink to `short_side` pixels. A video above `max_rate` frames
    per second yields every nth frame, and a variable-rate video is subsampled to its mean rate.
    """
    with _open_video_stream(file) as stream:
        rate = float(stream.average_rate or stream.guessed_rate or max_rate)
        interval = max(1, math.ceil(rate / max_rate - 0.05)) / rate
        next_time = -math.inf
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        converter = None
        for time, frame in _read_frames(stream, file, 0):
            if time < next_time - 0.5 / rate:
                continue
            next_time = (next_time if time < next_time + interval else time) + interval
            if converter is None:  # fix the size now: a stream may change it later
                converter = _FrameConverter(frame)
                display_size = np.array([frame.width * pixel_aspect, frame.height])
                size = (
                    np.rint(display_size * min(1, short_side / display_size.min()))
                    .astype(int)
                    .tolist()
                )
            yield time, converter.convert_frame(frame, *size)


class _FrameConverter:
    """Converts the frames of one stream to sRGB, and applies the stream's display matrix."""

    def __init__(self, first_frame: "av.VideoFrame") -> None:
        side_data: Any = first_frame.side_data.get("DISPLAYMATRIX")
        self.display_matrix = (
            np.frombuffer(side_data, np.int32)[[0, 1, 3, 4]] if side_data else [1, 0, 0, 1]
        )
        self.filter_graphs: dict[tuple[Any, ...], Any] = {}

    def convert_frame(self, frame: "av.VideoFrame", width: int, height: int) -> np.ndarray:
        """Returns `frame` as uint8 RGB, resized to `width` × `height` and then oriented."""
        if is_hdr_or_wide_gamut(frame.color_primaries, frame.color_trc):
            key = _get_frame_layout(frame)
            if key not in self.filter_graphs:  # configuring a graph takes a second
                self.filter_graphs[key] = build_srgb_graph(frame, width, height)
            self.filter_graphs[key].push(frame)
            frame = self.filter_graphs[key].pull()
        pixels = frame.reformat(width, height, "rgb24", interpolation="AREA").to_ndarray()
        x_scale, x_to_y, y_to_x, y_scale = self.display_matrix
        if abs(x_to_y) > abs(x_scale):  # a rotation by 90° or 270°
            pixels = pixels.swapaxes(0, 1)
            x_scale, y_scale = y_to_x, x_to_y
        if y_scale < 0:
            pixels = pixels[::-1]
        if x_scale < 0:
            pixels = pixels[:, ::-1]
        return np.ascontiguousarray(pixels)


@contextlib.contextmanager
def _open_video_stream(file: Path) -> Iterator["av.VideoStream"]:
    """Yields the first video stream of `file`, and converts FFmpeg's errors to CaviaError."""
    import av

    try:
        with av.open(to_ffmpeg_path(file)) as container:
            if not container.streams.video:
                raise CaviaError(f"{file} has no video stream.")
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise CaviaError(f"Cannot read the video {file}: {error.strerror}.") from error


def to_ffmpeg_path(file: Path) -> str:
    """Returns an absolute path: FFmpeg would parse a name such as 12:30.mp4 as a protocol."""
    return os.path.abspath(file)


def _get_frame_layout(frame: "av.VideoFrame") -> tuple[int, int, str]:
    """Returns what a filter graph is configured for. A stream may change it midway."""
    return frame.width, frame.height, frame.format.name


def _read_frames(stream: Any, file: Path, start: float) -> Iterator[TimedFrame]:
    """Yields each frame of `stream` from time `start` on, deinterlaced. Errors name `file`."""
    timed_frames = _decode_frames(stream, file, start)
    for _, segment in itertools.groupby(timed_frames, lambda pair: _get_frame_layout(pair[1])):
        for time, frame in _deinterlace_frames(segment):
            if time >= start or start <= 0:
                yield time, frame


def _deinterlace_frames(timed_frames: Iterable[TimedFrame]) -> Iterator[TimedFrame]:
    """Yields `timed_frames`, with each one that is flagged as interlaced rebuilt by bwdif.

    Frame counts and timestamps do not change. The top field is kept whatever the flagged field
    order, which encoders often get wrong.
    """
    graph, pending_time = None, None
    for time, frame in timed_frames:
        if graph is None and not frame.interlaced_frame:
            yield time, frame
            continue
        graph = graph or build_filter_graph(frame, bwdif=_BWDIF_OPTIONS)
        graph.push(frame)
        if pending_time is not None:  # bwdif looks one frame ahead
            yield pending_time, graph.pull()
        pending_time = time
    if graph and pending_time is not None:
        graph.push(None)
        yield pending_time, graph.pull()


def _decode_frames(stream: Any, file: Path, start: float) -> Iterator[TimedFrame]:
    """Yields the frames of `stream` from a keyframe before `start`. Errors name `file`."""
    first_timestamp = stream.start_time or 0
    time_base = float(stream.time_base or 0)
    # In these containers FFmpeg's guessed timestamps are out of order around B-frames, so the
    # nth frame gets the nth decoding timestamp.
    uses_dts = stream.container.format.name in _CONTAINERS_WITHOUT_PTS
    pending_dts = deque[int]()
    if start > 0 and time_base and not uses_dts:
        stream.container.seek(first_timestamp + int(start / time_base), stream=stream)
    for packet in stream.container.demux(stream):
        if uses_dts and packet.dts is not None:
            pending_dts.append(packet.dts)
        for frame in packet.decode():
            if (timestamp := pending_dts.popleft() if pending_dts else frame.pts) is None:
                raise CaviaError(f"{file} has no timestamps: put it in a container (.mp4).")
            yield (timestamp - first_timestamp) * time_base, frame
