"""Opens the sources of a keyframe run as streams: one for each objective and sample shape."""

from functools import partial

from cavia_jax.data.mixture import ClipSelection, StoreMixture, Stream
from cavia_jax.data.store import Store
from cavia_jax.data.synthetic import SOURCES
from cavia_jax.errors import CaviaError
from cavia_jax.keyframes import synthetic
from cavia_jax.keyframes.config import KeyframeRunConfig
from cavia_jax.keyframes.samples import PhotoPacker, VideoPacker, make_video_packers


def open_streams(config: KeyframeRunConfig, split: str = "train") -> list[Stream]:
    """Returns the streams of `split`. Raises MissingInputsError for missing or unusable stores."""
    mixture = StoreMixture(config, split, (*SOURCES, synthetic.PHOTO_SOURCE))
    live_streams = []
    for name in mixture.live_names:
        live_streams += _make_synthetic_streams(config, split, name)
    for name in mixture.store_names:
        with mixture.defer_errors():
            store = mixture.open_store(name)
            mixture.add_clips(name, store, _select_clips(config, split, store))
    return live_streams + mixture.build_streams()


def make_photo_packer(config: KeyframeRunConfig) -> PhotoPacker:
    """Returns the packer of inpainting samples: the conditioning photos and one target."""
    return PhotoPacker(config.inpainting.conditions + 1, config.size)


def _make_synthetic_streams(config: KeyframeRunConfig, split: str, name: str) -> list[Stream]:
    """Returns the streams of the synthetic source `name`, which divide its weight."""
    weight, seed = config.sources[name], config.seed
    if name == synthetic.PHOTO_SOURCE:
        packer = make_photo_packer(config)
        get_batch = partial(synthetic.generate_photos, packer=packer, seed=seed, split=split)
        return [Stream(weight, 1, get_batch)]
    if name != synthetic.VIDEO_SOURCE:
        raise CaviaError(
            f"{name} is for Cavia. A keyframe model's synthetic sources are "
            f"{synthetic.VIDEO_SOURCE} and {synthetic.PHOTO_SOURCE}."
        )
    packer_fractions = make_video_packers(config.interpolation, config.size)
    min_length = max(packer.min_length for packer in packer_fractions)
    if min_length > synthetic.VIDEO_FRAME_COUNT:
        raise _make_short_clip_error(name, synthetic.VIDEO_FRAME_COUNT, min_length)
    generate_videos = partial(synthetic.generate_videos, seed=seed, split=split)
    return [
        Stream(weight * fraction, 1, partial(generate_videos, packer=packer))
        for packer, fraction in packer_fractions.items()
    ]


def _select_clips(config: KeyframeRunConfig, split: str, store: Store) -> list[ClipSelection]:
    """Gives each packer the clips that are long enough for it, and weights it by their count."""
    clips = store.index[split]
    photo_packer = make_photo_packer(config)
    video_packers = make_video_packers(config.interpolation, config.size)
    packer_fractions: list[tuple[PhotoPacker | VideoPacker, float]] = [(photo_packer, 1.0)]
    packer_fractions += video_packers.items()

    selections = []
    for packer, fraction in packer_fractions:
        takes_photos = packer is photo_packer
        clip_indices = [
            index
            for index, clip in enumerate(clips)
            if (clip.kind == "photos") == takes_photos and clip.length >= packer.min_length
        ]
        if clip_indices:
            selections.append(ClipSelection(packer, clip_indices, fraction * len(clip_indices)))
    if selections or split != "train":
        return selections

    longest = max(clips, key=lambda clip: clip.length)
    if longest.kind == "photos":
        raise CaviaError(
            f"No scene in {store.path} has the {photo_packer.min_length} photos that inpainting "
            "needs."
        )
    min_length = min(packer.min_length for packer in video_packers)
    raise _make_short_clip_error(store.path, longest.length, min_length)


def _make_short_clip_error(source: object, length: int, min_length: int) -> CaviaError:
    return CaviaError(
        f"The longest clip of {source} has {length} frames of the {min_length} needed. "
        "Lower interpolation.keyframes or the minimum of interpolation.strides."
    )
