"""Measures depth from the given frames of a request, by plane sweeping between them."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.warp import get_default_depth
from cavia_jax.errors import CaviaError, CaviaWarning
from cavia_jax.multiview.given_frames import FrameKey

MAX_PHOTOS = 64  # that the warp re-projects; its time grows with their number
MIN_BASELINE = 1e-3  # in the model's units; photos that are closer together show no parallax
MAX_ERROR_FRACTION = 0.02  # of the shorter side: the epipolar error of photos that fit their path


def sweep_scene_depth(
    image: np.ndarray, frames: Mapping[FrameKey, np.ndarray], paths: Sequence[Cameras]
) -> float | None:
    """Returns the median depth in `image`, in the units of `paths`, or None without parallax."""
    keys = sorted(frames)[:: len(frames) // MAX_PHOTOS + 1]
    images, cameras = _stack_posed_images(image, {key: frames[key] for key in keys}, paths)
    if cameras.max_distance < MIN_BASELINE:
        return None
    from cavia_jax.cameras import stereo  # OpenCV, which one image does not need

    return stereo.estimate_typical_depth(images, cameras, [0])


def sweep_depth_maps(
    image: np.ndarray, photos: Mapping[FrameKey, np.ndarray], paths: Sequence[Cameras]
) -> tuple[np.ndarray, dict[FrameKey, np.ndarray], list[CaviaWarning]]:
    """Returns the depth [H, W] of `image`, that of each of `photos`, and any warnings."""
    from cavia_jax.cameras import stereo

    if len(photos) >= MAX_PHOTOS:
        raise CaviaError(f"This model takes at most {MAX_PHOTOS} photos, not {len(photos) + 1}.")
    images, cameras = _stack_posed_images(image, photos, paths)
    size = images.shape[1:3]
    depths = [get_default_depth(*size)] * len(images)
    if cameras.max_distance >= MIN_BASELINE:
        typical_depth = stereo.estimate_typical_depth(images, cameras)
        indices = range(len(images))
        maps = stereo.estimate_consistent_depths(images, cameras, indices, typical_depth, size)
        depths = [depth_map.depth.astype(np.float32) for depth_map, _ in maps]
    return depths[0], dict(zip(photos, depths[1:], strict=True)), _check_poses(images, cameras)


def _check_poses(images: np.ndarray, cameras: Cameras) -> list[CaviaWarning]:
    """Returns a warning if the matches between consecutive `images` contradict their `cameras`."""
    from cavia_jax.cameras import epipolar

    size = images.shape[1:3]
    poses, intrinsics = (
        cameras.camera_to_world,
        epipolar.to_pixel_intrinsics(cameras.intrinsics, size),
    )
    errors = [
        np.median(
            epipolar.compute_epipolar_errors(matches, poses[i : i + 2], intrinsics[i : i + 2])
        )
        for i, features in enumerate(itertools.pairwise(map(epipolar.find_features, images)))
        if (matches := epipolar.match_features(*features)) is not None
    ]
    if not errors or np.median(errors) <= MAX_ERROR_FRACTION * min(size):
        return []
    message = (
        "The photos do not fit their cameras on the path: their matches are "
        f"{np.median(errors):.0f} pixels off."
    )
    return [
        CaviaWarning("conditioning_frames", message, "`cavia interpolate` finds their cameras.")
    ]


def _stack_posed_images(
    image: np.ndarray, frames: Mapping[FrameKey, np.ndarray], paths: Sequence[Cameras]
) -> tuple[np.ndarray, Cameras]:
    """Returns `image` and then `frames` as uint8 [N, H, W, 3], with their cameras on `paths`."""
    return np.stack([image, *frames.values()]), select_cameras(paths, list(frames))


def select_cameras(paths: Sequence[Cameras], keys: Sequence[FrameKey]) -> Cameras:
    """Returns the first image's camera, and then those at `keys` on `paths`."""
    all_keys = [(keys[0][0] if keys else 0, 0), *keys]
    return Cameras(
        [paths[view].camera_to_world[frame] for view, frame in all_keys],
        [paths[view].intrinsics[frame] for view, frame in all_keys],
    )
