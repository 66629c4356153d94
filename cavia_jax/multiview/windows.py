"""Divides a video that is longer than the model's window into overlapping windows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cavia_jax.cameras import Cameras
from cavia_jax.errors import CaviaError, CaviaWarning, check_integer
from cavia_jax.models.config import ModelConfig

MAX_WINDOW = 256
MAX_OVERLAP = 3  # frames, as in Vista (Gao et al. 2024)

# What a later window starts from. "photo": the original image and world frame, through the warp.
# "prefix": the last frames of all views. "last frame": each view's own, as a separate sample.
Continuation = Literal["photo", "prefix", "last frame"]


@dataclass(frozen=True)
class Windows:
    """Windows of `length` frames that cover `frames`. The last is padded with the final camera."""

    frames: int
    length: int
    continuation: Continuation

    @property
    def overlap(self) -> int:
        """The number of frames that a window shares with the one before."""
        return 1 if self.continuation == "last frame" else min(MAX_OVERLAP, self.length // 2)

    @property
    def starts(self) -> range:
        """The first frame of each window."""
        if self.frames <= self.length:
            return range(1)
        return range(0, self.frames - self.overlap, self.length - self.overlap)

    @property
    def separates_views(self) -> bool:
        """Whether each view is sampled on its own."""
        return self.continuation == "last frame" and len(self.starts) > 1

    def get_frame_indices(self, start: int) -> np.ndarray:
        """Returns the indices [length] of the frames in the window at `start`."""
        return np.minimum(start + np.arange(self.length), self.frames - 1)

    def get_paths(self, paths: Sequence[Cameras], start: int) -> list[Cameras]:
        """Returns the part of `paths` in the window at `start`, with its origin at its image."""
        parts = [path[self.get_frame_indices(start)] for path in paths]
        if not start or self.continuation == "photo":
            return parts
        return [part.relative(part if self.separates_views else parts[0]) for part in parts]

    def get_all_paths(self, paths: Sequence[Cameras]) -> list[Cameras]:
        """Returns every part of `paths` that the model is given, window after window."""
        return [part for start in self.starts for part in self.get_paths(paths, start)]


def plan_windows(
    config: ModelConfig, views: int, frames: int, window: int | None
) -> tuple[Windows, list[CaviaWarning]]:
    """Returns the windows of `views` × `frames` frames for the model of `config`, and warnings.

    Without a `window`, it takes the model's own length, unless that would separate the views of a
    model that could keep them consistent in one longer window.
    """
    switches = config.switches
    continuation: Continuation = "last frame"
    if switches.warp or switches.conditioning_frames:
        continuation = "photo" if switches.warp else "prefix"
    loses_consistency = continuation == "last frame" and switches.cross_view
    if window is None:
        window = frames if loses_consistency and frames <= MAX_WINDOW else config.settings.frames
    length = min(check_integer("window", window, 1, MAX_WINDOW), frames)
    config.check_frames(length)
    if length == 1 < frames:
        raise CaviaError("window must be at least 2, since each shares a frame with the last.")

    windows = Windows(frames, length, continuation)
    if not windows.separates_views:
        return windows, []
    message = (
        f"This model makes {length} frames at a time, and continues from the last alone, so motion "
        f"may jump there{' and the views may disagree' if views > 1 else ''}."
    )
    hint = "A model trained with configs/extended.py continues from several frames of all views."
    return windows, [CaviaWarning("frames", message, hint)]
