"""Frames with exact cameras, large enough for feature matching."""

import functools

import numpy as np

from cavia_jax.cameras.presets import preset
from cavia_jax.data import synthetic

FRAMES, SIZE = 6, (192, 256)


@functools.cache
def render_preset(move, scene=0):
    """Returns uint8 frames [F, H, W, 3] of a static `scene` along `move`, and its cameras."""
    cameras = preset(move, FRAMES).cropped(SIZE)
    poses, intrinsics = np.float32(cameras.camera_to_world), np.float32(cameras.intrinsics)
    frames = synthetic.render_scene(
        synthetic.get_scene(scene, moving=False), poses, intrinsics, SIZE
    )
    return np.asarray(frames), cameras
