"""Reads or estimates a photo's depth map, and fits it to the output frame."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cavia_jax.cameras.moves import PIVOT_DEPTH
from cavia_jax.errors import CaviaError, CaviaWarning
from cavia_jax.io.hub import load_processor_and_network
from cavia_jax.io.media import get_crop_box
from cavia_jax.multiview.depth_files import check_value_count, read_depth_file

DepthLike = str | os.PathLike[str] | np.ndarray

ASPECT_TOLERANCE = 1.04  # the ratio between the aspect ratios of a photo and its depth map
ESTIMATOR_INPUT_SIDE = 1024
# A relative estimate says nothing of how far its farthest point is. It is put at this many times
# the nearest, which gives clear parallax and keeps the default moves out of the foreground.
RELATIVE_DEPTH_RATIO = 5.0
# The ranges that relative maps are stretched over: (the highest minimum that counts as 0, maximum).
_INTEGER_RANGES = ((5, 255), (150, 65535))
_FLOAT_RANGES = ((0.02, 1),)
SKY_GAP_RATIO = 10.0  # a map's maximum is the sky if it is this many times the next value
MAX_DEPTH_RATIO = 1e6  # so is any value this many times the nearest
_SATURATED_VALUES = (65504, 65535)  # and so is the maximum of float16 or uint16
_METRIC_MODELS = ("depth_pro", "glpn", "tipsv2_dpt", "zoedepth")


def fit_depth(
    source: DepthLike, photo: Image.Image, size: tuple[int, int], is_inverse: bool, normalize: bool
) -> tuple[np.ndarray, list[CaviaWarning]]:
    """Returns float32 distances along the optical axis, fitted like `photo`, and any warnings.

    Args:
        source: an array, a depth file, or a depth model's directory or hub name.
        photo: the upright image that the depth belongs to.
        size: the output's (height, width).
        is_inverse: the array or file holds inverse depth or disparity.
        normalize: puts the median depth at the pivot, as is always done for a relative map.
    """
    if is_estimator(source):
        if is_inverse:
            raise CaviaError(
                "inverse_depth does not apply to a depth model, whose output type is known.",
                hint="Leave out --inverse-depth.",
            )
        inverse_depth, is_metric = _estimate_inverse_depth(os.fspath(source), photo)  # type: ignore[arg-type]
        warnings: list[CaviaWarning] = []
    else:
        inverse_depth, is_metric, warnings = _read_inverse_depth(source, photo, is_inverse)
    normalize |= not is_metric

    # Averaging would create floating points between a near surface and a far one.
    resampling = (
        Image.Resampling.NEAREST if len(inverse_depth) >= size[0] else Image.Resampling.BILINEAR
    )
    image = Image.fromarray(_fill_missing_depth(inverse_depth))
    crop_box = get_crop_box(image, size, photo.width / photo.height)
    inverse_depth = np.asarray(image.resize(size[::-1], resampling, crop_box))
    if normalize and inverse_depth.any():
        inverse_depth = inverse_depth / (
            PIVOT_DEPTH * (np.median(inverse_depth) or np.median(inverse_depth[inverse_depth > 0]))
        )
    with np.errstate(divide="ignore"):
        return (1 / inverse_depth).astype(np.float32), warnings


def is_estimator(source: DepthLike) -> bool:
    """Returns whether `source` names a depth model: a directory, or OWNER/NAME that is no file."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    is_hub_name = isinstance(source, str) and source.count("/") == 1 and source[0] not in "./~"
    is_file = path.exists() or re.fullmatch(r"\.[A-Za-z]{2,4}", path.suffix)
    return path.is_dir() or (is_hub_name and not is_file)


def _read_inverse_depth(
    source: DepthLike, photo: Image.Image, is_inverse: bool
) -> tuple[np.ndarray, bool, list[CaviaWarning]]:
    """Returns the inverse depth in the array or file `source`, whether it is metric, and warnings.

    `is_inverse` says that `source` holds inverse depth already.
    """
    if isinstance(source, str | os.PathLike):
        name = f"The depth map {Path(source).name}"
        values, states_inverse = read_depth_file(
            Path(source).expanduser(), f"The depth map {source}"
        )
        is_inverse |= states_inverse
    else:
        name, values = "The depth map", np.asarray(source)
    values = _check_depth_map(values, name, photo)
    if is_relative := _is_stretched(values):
        values = _to_relative_range(values)
    elif not is_inverse:
        values = np.where(_find_sky(values), np.inf, values)
    with np.errstate(divide="ignore"):
        inverse_depth = values if is_inverse else 1 / values
    return inverse_depth, not is_relative, _check_depth_direction(inverse_depth, name, is_inverse)


def _is_stretched(values: np.ndarray) -> bool:
    """Returns whether `values` fill a whole range, such as 0 to 65535, so that their zero is lost.

    A wide range alone does not count, and neither do zeros, which mark a metric map's holes.
    """
    positive_values = values[np.isfinite(values) & (values > 0)]
    is_integral = (positive_values % 1 == 0).all()
    return any(
        positive_values.min() <= max_low and 0.98 * high <= positive_values.max() <= 1.001 * high
        for max_low, high in (_INTEGER_RANGES if is_integral else _FLOAT_RANGES)
    )


def _to_relative_range(values: np.ndarray) -> np.ndarray:
    """Maps the finite range of `values` linearly onto 1 to `RELATIVE_DEPTH_RATIO`."""
    finite_values = values[np.isfinite(values)]
    fractions = (values - finite_values.min()) / (np.ptp(finite_values) or 1)
    return 1 + (RELATIVE_DEPTH_RATIO - 1) * fractions


def _find_sky(depth: np.ndarray) -> np.ndarray:
    """Returns the mask of the finite values in `depth` that a renderer wrote for "no surface"."""
    finite_values = depth[np.isfinite(depth) & (depth > 0)]
    far_value = finite_values.max()
    other_values = finite_values[finite_values < far_value]
    if not other_values.size:
        return np.zeros(depth.shape, bool)
    is_marker = far_value in _SATURATED_VALUES or far_value >= SKY_GAP_RATIO * other_values.max()
    # Resizing a map blends the marker into the pixels along the skyline.
    return (is_marker & (depth == far_value)) | (depth > MAX_DEPTH_RATIO * finite_values.min())


def _check_depth_map(values: np.ndarray, name: str, photo: Image.Image) -> np.ndarray:
    """Returns `values` as float32 [H, W]. Raises CaviaError unless they can be `photo`'s depth."""
    check_value_count(values.size, name)
    values = values.squeeze()
    if values.ndim == 3 and len(values) == 3:
        values = np.moveaxis(values, 0, -1)
    if values.shape[2:] == (3,) and values.dtype.kind in "fiu":
        if not np.array_equal(values[..., :2], values[..., 1:], equal_nan=True):
            raise CaviaError(f"{name} is in colour, a visualisation of depth: give the raw values.")
        values = values[..., 0]
    if values.ndim != 2 or not values.size or values.dtype.kind not in "fiu":
        raise CaviaError(
            f"{name} must be numbers [height, width], not {values.dtype} {list(values.shape)}."
        )
    height, width = values.shape
    if abs(np.log(width / height * photo.height / photo.width)) > np.log(ASPECT_TOLERANCE):
        raise CaviaError(
            f"{name} is {width}×{height}, which is not the shape of its photo "
            f"({photo.width}×{photo.height} when upright)."
        )
    if not (np.isfinite(values) & (values > 0)).any():
        raise CaviaError(f"{name} holds no positive number.")
    return values.astype(np.float32)


def _fill_missing_depth(inverse_depth: np.ndarray) -> np.ndarray:
    """Fills each infinite, negative or NaN pixel of `inverse_depth` from the nearest valid one."""
    missing_mask = ~(np.isfinite(inverse_depth) & (inverse_depth >= 0))
    if not missing_mask.any():
        return inverse_depth
    from scipy.ndimage import distance_transform_edt

    return inverse_depth[tuple(distance_transform_edt(missing_mask, None, False, True))]


def _check_depth_direction(
    inverse_depth: np.ndarray, name: str, is_inverse: bool
) -> list[CaviaWarning]:
    """Returns a warning if the top of `inverse_depth` is nearer than its bottom, as in few photos.

    Few files state whether they hold depth or its inverse, so `is_inverse` may have been wrong.
    """
    top, _, bottom = (part[np.isfinite(part)] for part in np.array_split(inverse_depth, 3))
    if not (top.size and bottom.size and np.median(top) > 1.5 * np.median(bottom)):
        return []
    advice = "distance, leave out" if is_inverse else "inverse depth or disparity, add"
    message = f"{name} has its top nearer than its bottom."
    return [CaviaWarning("inverse_depth", message, f"If it holds {advice} --inverse-depth.")]


def _estimate_inverse_depth(name: str, photo: Image.Image) -> tuple[np.ndarray, bool]:
    """Runs the depth model `name` on `photo`. Returns inverse depth, and whether it is metric."""
    processor, network = _load_estimator(os.path.expanduser(name))
    import torch

    photo = ImageOps.contain(photo, (ESTIMATOR_INPUT_SIDE, ESTIMATOR_INPUT_SIDE))
    sizes = {"target_sizes": [photo.size[::-1]]}
    if network.config.model_type == "zoedepth":  # it has to undo its padding
        sizes["source_sizes"] = sizes["target_sizes"]
    with torch.inference_mode():
        outputs = network(**processor(images=photo, return_tensors="pt"))
        (prediction,) = processor.post_process_depth_estimation(outputs, **sizes)
    values = prediction["predicted_depth"].float().numpy()
    if not np.isfinite(values).all() or values.max() <= 0:
        raise CaviaError(f"{name} found no depth in this photo.")
    if is_metric_estimator(network.config):
        return 1 / np.maximum(values, 1e-3), True
    return _to_relative_range(values), False


def is_metric_estimator(config: Any) -> bool:
    """Returns whether transformers' model of `config` gives metres, or relative inverse depth."""
    if config.model_type == "chmv2":
        raise CaviaError("This model estimates the height of trees from above, and not depth.")
    if config.model_type == "dpt":  # DINOv2's NYU and KITTI heads, unlike those of MiDaS
        return getattr(config.backbone_config, "model_type", None) == "dinov2"
    estimation_type = getattr(config, "depth_estimation_type", None)
    return estimation_type == "metric" or config.model_type in _METRIC_MODELS


@functools.lru_cache(maxsize=1)
def _load_estimator(name: str) -> tuple[Any, Any]:
    return load_processor_and_network(name, "AutoModelForDepthEstimation")
