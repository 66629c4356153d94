"""Baseline videos that need no model, for comparison with a model's scores."""

from collections.abc import Sequence

import jax
import numpy as np
from PIL import Image

from cavia_jax import runtime
from cavia_jax.cameras import Cameras
from cavia_jax.cameras.path import Unit
from cavia_jax.cameras.scale import scale_paths
from cavia_jax.data.clip import Clip, View
from cavia_jax.data.matching import interpolate_scene_depth, measure_inverse_depths
from cavia_jax.data.record import to_records
from cavia_jax.models.codec import to_uint8
from cavia_jax.multiview.conditioning import ConditioningInputs


def scale_to_scene(cameras: Sequence[Cameras], frames: np.ndarray) -> list[Cameras]:
    """Scales the paths `cameras` by the scene depth in `frames` [F, H, W, 3], those of view 0."""
    clip = Clip([View(map(Image.fromarray, frames), cameras[0])])
    (record,) = to_records(clip, "reference", frames.shape[1:3], len(frames))
    return scale_paths(cameras, Unit(), interpolate_scene_depth(measure_inverse_depths(record), 0))


def render_warp_baseline(
    image: np.ndarray, cameras: Sequence[Cameras], depth: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Warps `image` [H, W, 3] into the V paths `cameras`, through `depth` if it is given.

    Returns:
        Uint8 frames [V, F, H, W, 3] with their holes inpainted, and a mask that is false in the
            holes.
    """
    poses = np.stack([view.camera_to_world for view in cameras], dtype=np.float32)
    intrinsics = np.stack([view.intrinsics for view in cameras], dtype=np.float32)
    inputs = jax.tree.map(lambda x: x[None], (image, poses, intrinsics, {}, depth))
    frames, visibility_mask = jax.jit(
        ConditioningInputs.warp_image, compiler_options=runtime.get_compiler_options()
    )(ConditioningInputs(*inputs))
    return np.asarray(to_uint8(frames[0])), np.asarray(visibility_mask[0])
