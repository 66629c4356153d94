"""Procedural scenes with exact cameras, ray-traced from a seed.

Their cameras are in the model's units already, like presets, and are not normalised.
"""

from functools import partial

import jax
from jaxtyping import Array

from cavia_jax.data.clip import Batch, LiveSource
from cavia_jax.data.synthetic import rooms
from cavia_jax.data.synthetic.paths import derive_sample_keys, sample_paths
from cavia_jax.data.synthetic.render import render_scene
from cavia_jax.data.synthetic.scene import SyntheticScene, sample_scene, to_single_ball_scene

__all__ = [
    "SOURCES",
    "SyntheticScene",
    "derive_sample_keys",
    "generate_samples",
    "get_scene",
    "render_scene",
]


def get_scene(
    sample_index: int | Array,
    seed: int = 0,
    split: str = "test",
    moving: bool = True,
    single_ball: bool = False,
) -> SyntheticScene:
    """Returns the scene of sample `sample_index`; the other arguments are `generate_samples`'s."""
    scene = sample_scene(derive_sample_keys(sample_index, seed, split)[0], moving)
    return to_single_ball_scene(scene) if single_ball else scene


@partial(jax.jit, static_argnames=("split", "moving", "single_ball", "views", "frames", "size"))
def generate_samples(
    sample_indices: Array,
    *,
    views: int,
    frames: int,
    size: tuple[int, int],
    seed: int = 0,
    split: str = "test",
    moving: bool = True,
    single_ball: bool = False,
) -> Batch:
    """Renders one scene for each of `sample_indices`, along `views` random camera paths.

    Args:
        sample_indices: integers [B].
        views: the number of paths, V.
        frames: the number of frames in each, F.
        size: the frames' (height, width).
        seed: seeds the scenes and the paths.
        split: "train" or "test". The splits share no scene.
        moving: whether the shapes move.
        single_ball: whether to render only one large ball, with smaller camera moves.

    Returns:
        A batch with "frames" [B, V, F, H, W, 3], "camera_to_world" and "intrinsics".
    """

    def generate_sample(sample_index: Array) -> Batch:
        key = derive_sample_keys(sample_index, seed, split)[1]
        poses, intrinsics = sample_paths(
            key, views, frames, size, control_scale=0.5 if single_ball else 1.0
        )
        pixels = render_scene(
            get_scene(sample_index, seed, split, moving, single_ball), poses, intrinsics, size
        )
        return {"frames": pixels, "camera_to_world": poses, "intrinsics": intrinsics}

    return jax.vmap(generate_sample)(sample_indices)


SOURCES = {
    "synthetic-static": LiveSource("static", partial(generate_samples, moving=False)),
    "synthetic-dynamic": LiveSource("dynamic", generate_samples),
    "synthetic-ball": LiveSource("dynamic", partial(generate_samples, single_ball=True)),
    "synthetic-monocular": LiveSource("monocular", generate_samples),
    "synthetic-rooms": LiveSource("static", rooms.generate_samples),
}
