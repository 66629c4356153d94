"""Opens the sources of a Cavia run as streams of posed multi-view clips."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from cavia_jax.cameras.path import Unit
from cavia_jax.data import synthetic
from cavia_jax.data.clip import Batch, LiveSource
from cavia_jax.data.mixture import ClipSelection, StoreMixture, Stream
from cavia_jax.data.packing import Packer, Strides
from cavia_jax.data.store import Store
from cavia_jax.errors import CaviaError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataConfig:
    """The keys of `MultiViewRunConfig` that decide the training data."""

    data_dir: str
    sources: Mapping[str, float]  # name: weight
    views: int
    frames: int
    size: tuple[int, int]
    strides: Strides
    seed: int
    live_sources: Mapping[str, LiveSource] = field(default_factory=dict)
    scene_scale: bool | None = None  # see MultiViewRunConfig

    @property
    def live(self) -> dict[str, LiveSource]:
        """The synthetic sources and the config's own live sources, by name."""
        return {**synthetic.SOURCES, **self.live_sources}


def open_streams(
    config: DataConfig,
    split: str = "train",
    encoder_fingerprint: str | None = None,
    unit: Unit | None = None,
    shift_probability: float = 0.0,
) -> list[Stream]:
    """Returns one stream for each live source, and one for each view count among the stores.

    Args:
        config: the sources and the shape of a sample.
        split: "train" or "test". For "test", sources without test clips are omitted.
        encoder_fingerprint: of the model's encoder. Without it, cached latents are not used.
        unit: the model's unit of length. By default, stored clips are normalised as in the paper.
        shift_probability: that a sample starts after its views' shared first frame.

    Raises:
        MissingInputsError: naming every store that is missing or has no usable clip.
    """
    unknown_names = config.strides.by_source.keys() - config.sources.keys()
    if split == "train" and unknown_names:
        log.warning(
            f"strides.by_source names {min(unknown_names)}, which is not among the sources."
        )
    mixture = StoreMixture(config, split, config.live)
    live_streams = [
        _make_live_stream(config, split, name, shift_probability) for name in mixture.live_names
    ]
    for name in mixture.store_names:
        with mixture.defer_errors():
            store = mixture.open_store(name)
            selections = _select_clips(config, split, name, store, unit, shift_probability)
            if split == "train":  # validation needs the frames, to show them beside its samples
                selections = [
                    _use_cached_latents(s, store, encoder_fingerprint) for s in selections
                ]
            mixture.add_clips(name, store, selections)
    return live_streams + mixture.build_streams()


def _make_live_stream(
    config: DataConfig, split: str, name: str, shift_probability: float
) -> Stream:
    """Wraps the live source `name`, checking the shapes of every batch that it returns."""
    source, size = config.live[name], config.size
    views = 1 if source.kind == "monocular" else config.views
    trailing_shapes = {"frames": (*size, 3), "camera_to_world": (4, 4), "intrinsics": (3, 3)}

    def get_samples(sample_indices: np.ndarray, frames: int) -> Batch:
        batch = source.samples(
            sample_indices, views=views, frames=frames, size=size, seed=config.seed, split=split
        )
        for key, trailing_shape in trailing_shapes.items():
            expected = (len(sample_indices), views, frames, *trailing_shape)
            actual = np.shape(batch[key]) if key in batch else "nothing"
            if actual != expected:
                raise CaviaError(
                    f"The source {name} must give {key!r} as {expected}, not {actual}."
                )
        if batch["frames"].dtype != np.uint8:
            raise CaviaError(f"The source {name} must give 'frames' as uint8.")
        return batch

    def get_batch(sample_indices: np.ndarray) -> Batch:
        frames = config.frames
        batch = get_samples(sample_indices, frames)
        if not shift_probability or min(views, frames) == 1:
            return batch
        # Every sample is made at both lengths, because a compiled source has one batch size.
        batch, longer_batch = (
            {key: np.array(values) for key, values in samples.items()}
            for samples in (batch, get_samples(sample_indices, 2 * frames - 1))
        )
        for row, sample_index in enumerate(sample_indices):
            rng = np.random.default_rng([config.seed, sample_index])
            if rng.random() < shift_probability:
                shift = rng.integers(1, frames)
                for key, values in longer_batch.items():
                    has_frames = values.shape[2:3] == (2 * frames - 1,)
                    batch[key][row] = (
                        values[row, :, shift : shift + frames] if has_frames else values[row]
                    )
                poses = batch["camera_to_world"][row]
                poses[:] = np.linalg.inv(poses[0, 0]) @ poses
        return batch

    return Stream(config.sources[name], views, get_batch)


def _select_clips(
    config: DataConfig,
    split: str,
    name: str,
    store: Store,
    unit: Unit | None,
    shift_probability: float,
) -> list[ClipSelection]:
    """Groups the store's usable clips by view count, with each group weighted by its size."""
    if unit is None or (config.scene_scale is False and not store.scene_units):
        unit = Unit(normalized=True)
    packer = Packer(
        1,
        config.frames,
        config.size,
        config.strides,
        False,
        name,
        unit,
        store.scene_units,
        shift_probability,
    )
    packers = {views: replace(packer, views=views) for views in (1, config.views)}
    indices_by_views = defaultdict(list)
    for clip_index, clip in enumerate(store.index[split]):
        views = 1 if clip.kind == "monocular" else config.views
        if packers[views].can_pack(clip.kind, clip.views, clip.length):
            indices_by_views[views].append(clip_index)
    if split == "train" and not indices_by_views:
        raise CaviaError(_describe_unusable_store(store, packers[config.views]))
    if split == "train" and config.views not in indices_by_views:
        log.warning(f"The clips of {name} have one view, so they do not train across views.")
    return [
        ClipSelection(packers[views], clip_indices, len(clip_indices))
        for views, clip_indices in indices_by_views.items()
    ]


def _use_cached_latents(
    selection: ClipSelection, store: Store, encoder_fingerprint: str | None
) -> ClipSelection:
    """Switches a training `selection` to cached latents, if all its clips have matching ones."""
    packer = selection.packer
    assert isinstance(packer, Packer)
    if not encoder_fingerprint or not store.encoder:
        return selection
    if (store.encoder, store.size) != (encoder_fingerprint, packer.size):
        log.warning(
            f"The latents in {store.path} are for another encoder or size, so its samples of "
            f"{packer.size[0]}x{packer.size[1]} are encoded anew."
        )
        return selection
    if not all(store.index["train"][index].has_latents for index in selection.clip_indices):
        log.warning(f"{store.path} has transparent clips, so its latents are not used.")
        return selection
    return selection._replace(packer=replace(packer, latents=True))


def _describe_unusable_store(store: Store, packer: Packer) -> str:
    """Returns the error message for a `store` in which `packer` can use no training clip."""
    longest = max(store.index["train"], key=lambda clip: (clip.kind != "photos", clip.length))
    if longest.kind == "photos":
        return f"{store.path} holds photos without poses, and this model needs cameras."
    min_length = packer.get_min_length(longest.kind)
    if longest.length < min_length:
        shortfall = f"{longest.length} frames of the {min_length}"
    else:
        shortfall = f"{longest.views} views of the {packer.views}"
    return (
        f"No clip in {store.path} gives {packer.views} views of {packer.frames} frames: the "
        f"longest has {shortfall} needed. Lower frames, views or the minimum stride in the config."
    )
