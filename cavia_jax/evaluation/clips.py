"""The test clips of a protocol: cameras and real frames, as in the paper's section 5.1."""

import re
from typing import NamedTuple

import numpy as np

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.scale import SceneDepth
from cavia_jax.data.packing import Packer, Strides, get_view_indices
from cavia_jax.data.store import Store
from cavia_jax.errors import CaviaError

BACKGROUND_COLOR = (255, 255, 255)  # behind transparent frames
DEFAULT_STRIDE = 4


class GroundTruth(NamedTuple):
    """The real frames and cameras of one test clip."""

    frames: np.ndarray  # uint8 [V, F, H, W, 3]
    cameras: list[Cameras]  # in the store's own units, each starting at the identity
    scene_depth: SceneDepth | None


class TestClips:
    """A store's test clips in a seeded order, so that a larger count extends a smaller one."""

    def __init__(
        self,
        data: str,
        views: int,
        frames: int,
        size: tuple[int, int],
        stride: int | None,
        seed: int,
    ) -> None:
        """Selects the test clips that are long enough.

        Args:
            data: the store's directory.
            views: the number of views to take from each clip.
            frames: the number of frames in each view.
            size: the frames' (height, width), at most the store's.
            stride: the frame stride. None takes the largest up to DEFAULT_STRIDE that any clip
                allows.
            seed: seeds the order of the clips.
        """
        self.store = store = Store.open(data)
        if size[0] > store.size[0] or size[1] > store.size[1]:
            raise CaviaError(
                f"{data} holds frames of {store.size[0]}x{store.size[1]}, and enlarging them to "
                f"{size[0]}x{size[1]} would not give valid references.",
                hint="Give a smaller --size.",
            )
        self.index = store.index.get("test", [])
        if not any(clip.kind != "photos" for clip in self.index):
            raise CaviaError(f"{data} has no test clips with cameras.")
        for self.stride in [stride] if stride else range(DEFAULT_STRIDE, 0, -1):
            self.packer = Packer(
                views,
                frames,
                size,
                Strides(*[(self.stride,) * 2] * 3),
                unit=None,
                scene_units=store.scene_units,
            )
            usable = [
                clip_index
                for clip_index, clip in enumerate(self.index)
                if self.packer.can_pack(clip.kind, clip.views, clip.length)
            ]
            if usable:
                break
        else:
            raise CaviaError(
                f"None of the {len(self.index)} test clips in {data} gives {views} × {frames} "
                f"frames at stride {self.stride}: a static clip needs "
                f"{self.packer.get_min_length('static')} frames, and a moving one {views} views.",
                hint="Lower --stride, --frames or --views.",
            )
        self.order: list[int] = np.random.default_rng(seed).permutation(usable).tolist()
        self.records = store.records("test")

    def get_name(self, position: int) -> str:
        """Returns a unique directory name for the clip at `position` in the order."""
        clip_index = self.order[position]
        return f"{clip_index:06d}-" + re.sub(r"[^\w-]+", "_", self.index[clip_index].name)[:60]

    def read_clip(self, position: int) -> GroundTruth:
        """Reads the clip at `position` in the order, from the start of its record.

        Two views of 14 frames span 27 frames of a static clip, and both begin at the 14th.
        """
        record = self.records[self.order[position]]
        views, frames = self.packer.views, self.packer.frames
        frame_indices = self.stride * get_view_indices(views, frames)
        if record.kind != "static":
            frame_indices = record.length * np.arange(views)[:, None] + self.stride * np.arange(
                frames
            )
            frame_indices[:, 0] = 0
        sample = self.packer.pack(record, frame_indices, BACKGROUND_COLOR)
        paths = map(Cameras, sample["camera_to_world"], sample["intrinsics"])
        scene_depth = self.packer.get_scene_depth(record, frame_indices[0, 0])
        return GroundTruth(sample["frames"], list(paths), scene_depth)
