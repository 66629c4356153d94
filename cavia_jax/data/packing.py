"""Packs a stored clip into V views that share their first frame (the paper's section 4.1)."""

import io
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from cavia_jax.cameras.moves import PIVOT_DEPTH
from cavia_jax.cameras.path import Unit
from cavia_jax.cameras.scale import SceneDepth, resolve_scene_scale
from cavia_jax.data.clip import Batch, Kind
from cavia_jax.data.record import Record
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import fit_image


@dataclass(frozen=True)
class Strides:
    """The minimum and maximum frame stride, for each kind of clip.

    Args:
        static, dynamic, monocular: (minimum, maximum) for clips of that kind.
        by_source: ranges for single sources, such as {"re10k": (8, 8)}.
    """

    static: tuple[int, int] = (1, 8)
    dynamic: tuple[int, int] = (1, 1)
    monocular: tuple[int, int] = (1, 2)
    # Overrides by source name. A clip too short for them gets the largest stride that fits, down
    # to the minimum of its kind.
    by_source: dict[str, tuple[int, int]] = field(default_factory=dict, hash=False, kw_only=True)

    def __post_init__(self) -> None:
        ranges = {kind: getattr(self, kind) for kind in ("static", "dynamic", "monocular")}
        ranges |= {f"by_source.{name}": strides for name, strides in self.by_source.items()}
        for kind, (min_stride, max_stride) in ranges.items():
            if not 1 <= min_stride <= max_stride:
                raise CaviaError(
                    f"strides.{kind} must rise from at least 1, "
                    f"unlike ({min_stride}, {max_stride})."
                )


def get_view_indices(views: int, frames: int) -> np.ndarray:
    """Returns each view's frame indices [V, F] in a sequence of (F − 1)·V + 1 frames.

    All views start at one frame near the middle. Half of them go backwards from it and the rest
    forwards; those that go the same way interleave.
    """
    backward_count = views // 2
    start = backward_count * (frames - 1)
    steps = np.arange(frames - 1)
    return np.array(
        [
            [start, *(start + sign * (1 + offset + view_count * steps))]
            for sign, view_count in ((-1, backward_count), (1, views - backward_count))
            for offset in range(view_count)
        ]
    )


@dataclass(frozen=True)
class Packer:
    """Packs records into samples of `views` × `frames` frames of `size` (height, width)."""

    views: int
    frames: int
    size: tuple[int, int]
    strides: Strides = Strides()
    latents: bool = False  # return the cached latents, and only the first frame's pixels
    source: str = ""  # its name in `strides.by_source`
    unit: Unit | None = Unit(normalized=True)  # the model's; None keeps the record's own
    scene_units: bool = False  # whether the records are scaled as the presets are
    shift_probability: float = 0.0  # of starting after the views' shared first frame
    # The measurements of records from before stores held them, by each one's name and first frame.
    _inverse_depths: dict[tuple[str, int], np.ndarray] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def label(self) -> tuple[int, ...]:
        """Identifies the shape of its samples, and seeds their order. A cache changes neither."""
        return self.views, False

    def get_min_length(self, kind: Kind) -> int:
        """Returns the number of frames that a clip of this `kind` needs."""
        min_stride = min(getattr(self.strides, kind)[0], self._get_stride_range(kind)[0])
        return self._count_strides(kind) * min_stride + 1

    def can_pack(self, kind: Kind, views: int, length: int) -> bool:
        """Returns whether a `kind` clip with `views` views of `length` frames gives a sample."""
        has_views = kind == "static" or (kind != "photos" and views >= self.views)
        return has_views and length >= self.get_min_length(kind)

    def __call__(self, record: Record, rng: np.random.Generator) -> Batch:
        """Returns one random sample of `record`, without the batch axis."""
        shift = self._sample_shift(record, rng)
        longer_packer = replace(self, frames=self.frames + shift)
        frame_indices = longer_packer.sample_frame_indices(record, rng)[:, shift:]
        background = tuple(rng.integers(256, size=3))
        return self.pack(record, frame_indices, background)

    def sample_frame_indices(self, record: Record, rng: np.random.Generator) -> np.ndarray:
        """Returns indices [V, F] into `record.frames`, at a random offset, stride and direction."""
        if not self.can_pack(record.kind, record.views, record.length):
            raise CaviaError(f"{record.name} cannot give {self.views} × {self.frames} frames.")
        stride_count = self._count_strides(record.kind)
        min_stride, max_stride = self._get_stride_range(record.kind)
        if stride_count:
            max_stride = min(max_stride, (record.length - 1) // stride_count)
        stride = rng.integers(min(min_stride, max_stride), max_stride + 1)
        sequence = stride * np.arange(stride_count + 1)
        # Synchronised views diverge after their first frame, so a multi-view sample starts there.
        if record.kind == "static" or self.views == 1:
            sequence += rng.integers(record.length - sequence[-1])
        if record.kind == "static":
            if rng.random() < 0.5:
                sequence = sequence[::-1]
            return sequence[get_view_indices(self.views, self.frames)]
        frame_indices = rng.permutation(record.views)[: self.views, None] * record.length + sequence
        frame_indices[:, 0] = frame_indices[0, 0]
        return frame_indices

    def pack(self, record: Record, frame_indices: np.ndarray, background: tuple[int, ...]) -> Batch:
        """Returns the sample of the frames of `record` at `frame_indices` [V, F].

        Transparent pixels get the RGB `background`. No other frame is decoded.
        """
        if record.cameras is None:
            raise CaviaError(f"{record.name} has no cameras.")
        decoded_indices = frame_indices[:, :1] if self.latents else frame_indices
        images = {index: record.image(index, background) for index in np.unique(decoded_indices)}
        height, width, _ = images[frame_indices[0, 0]].shape
        if (height, width) != self.size:
            images = {
                i: fit_image(Image.fromarray(image), self.size) for i, image in images.items()
            }
        first_index = frame_indices[0, 0]
        origin = record.cameras[first_index]
        paths = [record.cameras[view].relative(origin) for view in frame_indices]
        if unit := self.unit:
            scene_depth = None if unit.normalized else self.get_scene_depth(record, first_index)
            factor, _ = resolve_scene_scale(paths, unit, scene_depth)
            paths = [path.scaled(factor * unit.reach) for path in paths]
        paths = [path.cropped(self.size, width / height) for path in paths]
        sample = {
            "frames": np.array([[images[index] for index in view] for view in decoded_indices]),
            "camera_to_world": np.array([path.camera_to_world for path in paths], np.float32),
            "intrinsics": np.array([path.intrinsics for path in paths], np.float32),
        }
        if self.latents:
            moments = [
                [np.load(io.BytesIO(record.latents[i])) for i in view] for view in frame_indices
            ]
            mean, log_variance = np.moveaxis(np.array(moments, np.float32), 2, 0)
            sample |= {"latent_mean": mean, "latent_std": np.exp(log_variance / 2)}
        return sample

    def get_scene_depth(self, record: Record, frame_index: int) -> SceneDepth | None:
        """Returns the scene depth of `record` at `frame_index`, measuring it if none is stored."""
        from cavia_jax.data import matching  # keeps OpenCV out of synthetic training

        if self.scene_units:
            return SceneDepth(PIVOT_DEPTH, "scene units")
        inverse_depths = record.inverse_depths
        if inverse_depths is None:
            key = record.name, hash(record.frames[0])
            if key not in self._inverse_depths:
                self._inverse_depths[key] = matching.measure_inverse_depths(record)
            inverse_depths = self._inverse_depths[key]
        return matching.interpolate_scene_depth(inverse_depths, frame_index % record.length)

    def _sample_shift(self, record: Record, rng: np.random.Generator) -> int:
        """Draws how many frames after the shared first frame a sample of `record` starts."""
        if not self.shift_probability or self.views == 1 or rng.random() >= self.shift_probability:
            return 0
        clip_shape = record.kind, record.views, record.length
        shifts = range(1, self.frames)
        fitting = [n for n in shifts if replace(self, frames=self.frames + n).can_pack(*clip_shape)]
        return int(rng.choice(fitting or [0]))

    def _get_stride_range(self, kind: Kind) -> tuple[int, int]:
        return self.strides.by_source.get(self.source, getattr(self.strides, kind))

    def _count_strides(self, kind: Kind) -> int:
        """Returns the number of strides that one sample of this `kind` spans."""
        return (self.frames - 1) * (self.views if kind == "static" else 1)
