"""Synthetic test scenes, with the ground truth that scores a model on them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cavia_jax.cameras import Cameras
from cavia_jax.data.synthetic import SyntheticScene, generate_samples, get_scene
from cavia_jax.data.synthetic.render import render_shape_ids

VIEW_COUNT = 2


class RenderedScene(NamedTuple):
    """A synthetic scene with its rendered views."""

    frames: np.ndarray  # uint8 [V, F, H, W, 3]
    cameras: list[Cameras]
    shape_mask: np.ndarray  # bool [V, F, H, W]
    scene: SyntheticScene


def iterate_test_scenes(
    frames: int, size: tuple[int, int], single_ball: bool = False
) -> Iterator[RenderedScene]:
    """Yields the test scenes in order, as two views of `frames` frames of `size` (height, width).

    Skips the scenes in which a camera is stationary.
    """
    for sample_index in itertools.count():
        batch = generate_samples(
            np.array([sample_index]),
            views=VIEW_COUNT,
            frames=frames,
            size=size,
            single_ball=single_ball,
        )
        pixels, poses, intrinsics = (
            np.asarray(batch[key])[0] for key in ("frames", "camera_to_world", "intrinsics")
        )
        camera_change = sum(
            np.ptp(matrices, axis=1).max((1, 2)) for matrices in (poses, intrinsics)
        )
        if np.all(camera_change > 1e-4):
            scene = get_scene(sample_index, single_ball=single_ball)
            shape_mask = np.asarray(render_shape_ids(scene, poses, intrinsics, size)) >= 0
            yield RenderedScene(pixels, list(map(Cameras, poses, intrinsics)), shape_mask, scene)
