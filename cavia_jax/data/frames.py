"""Undistorts, crops and resizes frames, and adjusts their intrinsics to match."""

import functools
import math

import cv2
import numpy as np
from PIL import Image

from cavia_jax.cameras.files.posed_images import Distortion
from cavia_jax.cameras.path import get_center_crop_matrix, pinhole
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import fit_image

OVERSAMPLING = 2  # remapping does not filter, so it works at this multiple of the final size
MAX_ZOOM = 3.0


def has_enough_pixels(
    shape: tuple[int, ...], size: tuple[int, int], aspect: float | None = None
) -> bool:
    """Returns whether a frame of `shape` (height, width) can be cropped to `size` without
    upscaling.

    `aspect` is its true width over height. A frame with non-square pixels needs enough along only
    one side.
    """
    zoom = get_center_crop_matrix(aspect or shape[1] / shape[0], size).diagonal()[1::-1]
    return bool((np.rint(shape[:2] / zoom) >= size).any())


def fit_frame(
    image: Image.Image,
    intrinsics: np.ndarray,
    size: tuple[int, int],
    aspect: float | None = None,
    distortion: Distortion | None = None,
) -> tuple[Image.Image, np.ndarray]:
    """Undistorts `image`, crops its centre and resizes it.

    Args:
        image: the frame at its original size.
        intrinsics: its normalised intrinsics [3, 3].
        size: the output's (height, width).
        aspect: its true width over height, if its pixels are not square.
        distortion: its lens distortion, if any.

    Returns:
        A pinhole image of `size`, and its normalised intrinsics.
    """
    crop = get_center_crop_matrix(aspect or image.width / image.height, size)
    if distortion is None:
        return Image.fromarray(fit_image(image, size, aspect)), crop @ intrinsics

    oversampled_size = (OVERSAMPLING * size[0], OVERSAMPLING * size[1])
    required_size = np.ceil(crop.diagonal()[:2] * oversampled_size[::-1])
    width, height = (int(side) for side in np.minimum(required_size, image.size))
    source = image.resize((width, height), Image.Resampling.LANCZOS)
    new_intrinsics, maps = _compute_undistortion_maps(
        tuple(intrinsics.flat), tuple(crop.flat), distortion, (height, width), oversampled_size
    )
    pixels = cv2.remap(np.asarray(source), *maps, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
    return Image.fromarray(fit_image(Image.fromarray(pixels), size)), new_intrinsics


@functools.lru_cache(maxsize=2)  # most clips have one calibration
def _compute_undistortion_maps(
    intrinsics: tuple[float, ...],
    crop: tuple[float, ...],
    distortion: Distortion,
    source_size: tuple[int, int],
    size: tuple[int, int],
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Returns the new intrinsics and remap grids, zoomed until every pixel lies in the source.

    `intrinsics` and `crop` are flattened 3×3 matrices, so that the cache can hash them.
    """
    source_intrinsics = np.reshape(intrinsics, (3, 3))
    make_maps = (cv2.fisheye if distortion.fisheye else cv2).initUndistortRectifyMap
    for zoom in 1.01 ** np.arange(math.log(MAX_ZOOM, 1.01)):
        zoom_matrix = pinhole(zoom, zoom, (1 - zoom) / 2, (1 - zoom) / 2)
        new_intrinsics = zoom_matrix @ np.reshape(crop, (3, 3)) @ source_intrinsics
        x, y = make_maps(
            _get_opencv_pixel_matrix(source_size) @ source_intrinsics,
            np.array(distortion.coefficients),
            np.eye(3),
            _get_opencv_pixel_matrix(size) @ new_intrinsics,
            size[::-1],
            cv2.CV_32FC1,
        )
        if min(x.min(), y.min()) >= -1 and x.max() <= source_size[1] and y.max() <= source_size[0]:
            return new_intrinsics, (x, y)
    raise CaviaError(f"The lens distortion {distortion.coefficients} is too strong to undo.")


def _get_opencv_pixel_matrix(size: tuple[int, int]) -> np.ndarray:
    """Returns the map from normalised coordinates to OpenCV's pixels, which are centred on 0."""
    return pinhole(size[1], size[0], -0.5, -0.5)
