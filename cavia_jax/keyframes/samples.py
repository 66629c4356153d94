"""Packs stored clips into samples for the two objectives. A batch's arrays all begin [batch, 1].

| Objective | Key | Contents |
|---|---|---|
| Interpolation | `keyframes`, `between` | uint8 [frame, H, W, 3] |
| | `indices` | the index in the video of each keyframe, then of each frame between |
| Inpainting | `photos` | uint8 [photo, H, W, 3]; the last is the target |
| | `masks` | bool [photo, H, W], true at valid pixels |
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

from cavia_jax.data.clip import Batch
from cavia_jax.data.record import Record
from cavia_jax.io.media import fit_image
from cavia_jax.keyframes.config import InterpolationConfig
from cavia_jax.keyframes.model_config import KEYFRAME_SPACING, count_frames

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class VideoPacker:
    """Cuts one interpolation sample from a video."""

    views: ClassVar[int] = 1
    latents: ClassVar[bool] = False

    keyframes: int
    frames_per_gap: int  # taken from between each two keyframes
    strides: tuple[int, int]  # the minimum and the maximum
    size: Size

    @property
    def label(self) -> tuple[int, ...]:
        return self.keyframes, self.frames_per_gap

    @property
    def frame_count(self) -> int:
        """The number of frames in a sample, keyframes included."""
        return self.keyframes + self.frames_per_gap * (self.keyframes - 1)

    @property
    def min_length(self) -> int:
        """The number of frames that a clip needs."""
        return (count_frames(self.keyframes) - 1) * self.strides[0] + 1

    def sample_frame_indices(
        self, clip_length: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws a start, stride and direction in a clip of `clip_length` frames.

        Returns:
            Each frame's index in the sample's video, and in the clip. The keyframes come first.
        """
        keyframe_indices = KEYFRAME_SPACING * np.arange(self.keyframes)
        gap_indices = [
            first + 1 + np.sort(rng.permutation(KEYFRAME_SPACING - 1)[: self.frames_per_gap])
            for first in keyframe_indices[:-1]
        ]
        video_indices = np.concatenate([keyframe_indices, *gap_indices], dtype=np.int32)
        last_index = keyframe_indices[-1]
        max_stride = min(self.strides[1], (clip_length - 1) // last_index)
        stride = rng.integers(self.strides[0], max_stride + 1)
        offsets = last_index - video_indices if rng.random() < 0.5 else video_indices
        start = rng.integers(clip_length - stride * last_index)
        return video_indices, start + stride * offsets

    def __call__(self, record: Record, rng: np.random.Generator) -> Batch:
        video_indices, record_indices = self.sample_frame_indices(record.length, rng)
        record_indices += record.length * rng.integers(record.views)
        background = tuple(rng.integers(256, size=3))
        images = [
            _fit_array(record.image(index, background), self.size) for index in record_indices
        ]
        keyframes, between = np.split(np.array([images]), [self.keyframes], axis=1)
        return {"keyframes": keyframes, "between": between, "indices": video_indices[None]}


@dataclass(frozen=True)
class PhotoPacker:
    """Draws one inpainting sample from a set of photos."""

    views: ClassVar[int] = 1
    latents: ClassVar[bool] = False
    label: ClassVar[tuple[int, ...]] = ()

    min_length: int  # the number of photos in a sample
    size: Size

    def __call__(self, record: Record, rng: np.random.Generator) -> Batch:
        indices = rng.permutation(record.length)[: self.min_length]
        photos = np.array([[_fit_array(record.image(index), self.size) for index in indices]])
        masks = np.ones(photos.shape[:-1], bool)
        if record.masks:
            masks[0] = [_fit_mask(record.decode_mask(index), self.size) for index in indices]
        return {"photos": photos, "masks": masks}


def make_video_packers(config: InterpolationConfig, size: Size) -> dict[VideoPacker, float]:
    """Returns a packer for each sample shape, with its fraction of the interpolation steps.

    Every keyframe count in `config.keyframes` gets an equal fraction.
    """
    keyframe_counts = range(config.keyframes[0], config.keyframes[1] + 1)
    gap_fractions = {
        KEYFRAME_SPACING - 1: 1 - config.thinned_share,
        config.thinned_frames: config.thinned_share,
    }
    return {
        VideoPacker(count, frames_per_gap, config.strides, size): fraction / len(keyframe_counts)
        for count in keyframe_counts
        for frames_per_gap, fraction in gap_fractions.items()
        if fraction
    }


def _fit_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    """Crops and resizes a bool `mask` [H, W] to `size`, as its image is."""
    return _fit_array(255 * mask.astype(np.uint8), size) > 127


def _fit_array(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Centre-crops and resizes uint8 `pixels` to `size`, unless they have it already."""
    return pixels if pixels.shape[:2] == size else fit_image(Image.fromarray(pixels), size)
