"""Samples for the two objectives from the synthetic scenes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cavia_jax.data import synthetic
from cavia_jax.data.clip import SPLITS, Batch, Kind
from cavia_jax.data.synthetic.paths import sample_paths
from cavia_jax.data.synthetic.render import render_shape_ids
from cavia_jax.data.synthetic.scene import BALL_COUNT
from cavia_jax.keyframes.model_config import MAX_KEYFRAMES, count_frames
from cavia_jax.keyframes.samples import PhotoPacker, Size, VideoPacker

VIDEO_SOURCE, PHOTO_SOURCE = "synthetic-static", "synthetic-photos"
SOURCE_KINDS: dict[str, Kind] = {VIDEO_SOURCE: "static", PHOTO_SOURCE: "photos"}
VIDEO_FRAME_COUNT = count_frames(MAX_KEYFRAMES)  # of each scene's video
MOVING_SHAPE_IDS = np.array([0, 1, BALL_COUNT])


def generate_videos(
    sample_indices: np.ndarray, packer: VideoPacker, seed: int, split: str
) -> Batch:
    """Renders one static scene per index in `sample_indices`, cut as `packer` cuts a clip."""
    # All streams use the same indices, and would otherwise show the same scenes.
    seed = int(np.random.default_rng([seed, *packer.label]).integers(2**31))
    rngs = (
        np.random.default_rng([seed, SPLITS.index(split), sample_index])
        for sample_index in sample_indices
    )
    indices, frame_indices = np.stack(
        [packer.sample_frame_indices(VIDEO_FRAME_COUNT, rng) for rng in rngs], axis=1
    )
    frames = np.asarray(_render_videos(sample_indices, frame_indices, seed, split, packer.size))[
        :, None
    ]
    keyframes, between = np.split(frames, [packer.keyframes], axis=2)
    return {
        "keyframes": keyframes,
        "between": between,
        "indices": indices[:, None].astype(np.int32),
    }


@partial(jax.jit, static_argnames=("split", "size"))
def get_video_cameras(
    sample_index: Array,
    frame_indices: Array,
    seed: int,
    split: str,
    size: Size,
    winding_probability: float = 0.0,
) -> tuple[Array, Array]:
    """Returns the poses and intrinsics of scene `sample_index`'s video, at `frame_indices`.

    By default paths do not wind, since two keyframes cannot reveal a detour between them.
    """
    key = synthetic.derive_sample_keys(sample_index, seed, split)[1]
    poses, intrinsics = sample_paths(key, 1, VIDEO_FRAME_COUNT, size, winding_probability)
    return poses[0, frame_indices], intrinsics[0, frame_indices]


@partial(jax.jit, static_argnames=("split", "size"))
def _render_videos(
    sample_indices: Array, frame_indices: Array, seed: int, split: str, size: Size
) -> Array:
    """Renders uint8 [B, F, H, W, 3]: each scene of `sample_indices` at its `frame_indices`."""

    def render_sample(sample_index: Array, frame_indices: Array) -> Array:
        scene = synthetic.get_scene(sample_index, seed, split, moving=False)
        return synthetic.render_scene(
            scene, *get_video_cameras(sample_index, frame_indices, seed, split, size), size
        )

    return jax.vmap(render_sample)(sample_indices, frame_indices)


@partial(jax.jit, static_argnames=("packer", "split"))
def generate_photos(sample_indices: Array, packer: PhotoPacker, seed: int, split: str) -> Batch:
    """Renders each scene of `sample_indices` at several times and poses, masking moving shapes."""

    def render_sample(sample_index: Array) -> Batch:
        key = synthetic.derive_sample_keys(sample_index, seed, split)[1]
        cameras = [x[:, -1] for x in sample_paths(key, packer.min_length, 2, packer.size, 0.0)]
        render_inputs = synthetic.get_scene(sample_index, seed, split), *cameras, packer.size
        is_moving = jnp.isin(render_shape_ids(*render_inputs), MOVING_SHAPE_IDS)
        return {"photos": synthetic.render_scene(*render_inputs)[None], "masks": ~is_moving[None]}

    return jax.vmap(render_sample)(sample_indices)
