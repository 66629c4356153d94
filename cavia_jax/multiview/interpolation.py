"""Builds the request for a video through unposed photos, whose cameras COLMAP finds."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cavia_jax.cameras import Cameras, sfm
from cavia_jax.cameras.scale import SceneDepth
from cavia_jax.errors import CaviaError, check_integer
from cavia_jax.io.media import ImageLike, read_image
from cavia_jax.models.config import ModelConfig
from cavia_jax.multiview.given_frames import MAX_FRAMES
from cavia_jax.multiview.photo_depths import MAX_PHOTOS
from cavia_jax.multiview.request import Request, make_request
from cavia_jax.sampling.result import get_source_name

FRAMES_PER_GAP = 16  # as the keyframe model makes
MATCHING_SIDE = 1024  # the longer side at which COLMAP sees the photos


def make_interpolation_request(
    config: ModelConfig, photos: Sequence[ImageLike], frames: int | None = None, **options: Any
) -> Request:
    """Returns the request for a path through `photos`, each of which is a given frame on it.

    `frames` is rounded up so that the photos are evenly spaced. `options` are `make_request`'s.
    """
    gap_count = check_integer("The number of photos", len(photos), 2, MAX_PHOTOS) - 1
    gap = FRAMES_PER_GAP
    if frames is not None:
        gap = math.ceil((check_integer("frames", frames, len(photos), MAX_FRAMES) - 1) / gap_count)
    images = [_shrink_image(read_image(photo)) for photo in photos]
    conditioning_frames = {(0, gap * index): images[index] for index in range(1, len(images))}
    options |= {"frames": gap * gap_count + 1, "conditioning_frames": conditioning_frames}
    # Validates the model and the options before COLMAP runs.
    size = make_request(config, images[0], **options).window_shape[2:]

    names = [get_source_name(photo) for photo in photos]
    cameras, scene_depth = _register_photos(images, names, (size[0], size[1]))
    request = make_request(config, images[0], cameras, scene_depth=scene_depth, **options)
    record = request.record | {"image": names[0], "conditioning_frames": None, "photos": names}
    return dataclasses.replace(request, record=record)


def _shrink_image(image: Image.Image) -> Image.Image:
    """Returns `image` with a longer side of at most `MATCHING_SIDE`."""
    side = min(MATCHING_SIDE, max(image.size))
    return ImageOps.contain(image, (side, side), Image.Resampling.LANCZOS)


def _register_photos(
    images: Sequence[Image.Image], names: Sequence[str | None], size: tuple[int, int]
) -> tuple[Cameras, SceneDepth]:
    """Returns the cameras of `images` after their crop to `size`, and the first one's depth."""
    reconstruction = sfm.estimate_cameras(list(map(np.asarray, images)), free_focal=True)
    cameras = reconstruction.cameras
    if cameras is None or not reconstruction.registered.all():
        indices = np.flatnonzero(~reconstruction.registered)
        missing_names = ", ".join(names[index] or f"photo {index}" for index in indices.tolist())
        raise CaviaError(
            f"No camera was found for {missing_names}. The photos must show one still scene with "
            "texture, from different positions, and each must overlap the next by about half."
        )
    pose = cameras.camera_to_world[0]
    depth = np.median((reconstruction.points - pose[:3, 3]) @ pose[:3, 2])
    intrinsics = np.concatenate([cameras[i].cropped(size).intrinsics for i in range(len(cameras))])
    return Cameras(cameras.camera_to_world, intrinsics), SceneDepth(float(depth), "sparse points")
