"""Converts CameraCtrl and MotionCtrl, which add camera inputs to SVD."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from cavia_jax.cameras.path import Unit
from cavia_jax.errors import CaviaError
from cavia_jax.models.config import Switches, VideoSettings
from cavia_jax.weights.converters import camera_names, unet
from cavia_jax.weights.converters.conversion import (
    CONVERTED,
    Conversion,
    get_expected_torch_shapes,
    plan_svd_conversion,
    read_flax_tensor,
    squeeze_shape,
)
from cavia_jax.weights.converters.svd_names import UNET_PREFIXES, Layout
from cavia_jax.weights.converters.svd_sources import (
    VARIANT_NAMES,
    get_variant,
    make_single_file_checkpoint,
)
from cavia_jax.weights.folder import get_tensor_shapes
from cavia_jax.weights.tensors import Shape, Tensors, check_shapes

POSE_SIZE = 12  # a flattened 3×4 matrix
CAMERACTRL_UNIT = Unit(reach=1.3)  # its published examples move 0.5 to 2.9 units, median 1.3
MOTIONCTRL_UNIT = Unit(reach=4.5)  # its published examples move 2.3 to 9.1 units


def plan_cameractrl_conversion(file: Path, tensors: Tensors, base: Conversion) -> Conversion:
    """Plans a model of the CameraCtrl `tensors` in `file` and the SVD weights of `base`."""
    position_shapes = (shape for name, shape in tensors.shapes.items() if name.endswith(".pe"))
    frame_count = max(
        (shape[1] for shape in position_shapes if len(shape) == 3), default=VideoSettings.frames
    )
    _check_base_variant(file, frame_count, base)
    config = dataclasses.replace(
        base.config,
        unet=dataclasses.replace(base.config.unet, diffusers_epsilons=True),
        switches=Switches(ray_encoder=True),
        settings=VideoSettings(frame_count, (320, 576), guidance=(1.0, 3.0)),
        max_frames=frame_count,
        unit=CAMERACTRL_UNIT,
    )
    shapes = get_tensor_shapes(config)
    sources = {
        flax_name: source
        for flax_name in shapes
        if (source := camera_names.get_cameractrl_source(flax_name, config))
    }
    actual = {name: squeeze_shape(shape) for name, shape in tensors.shapes.items()}
    check_shapes(actual, get_expected_torch_shapes(sources, config), file)
    readers: dict[str, Callable[[], np.ndarray]] = {
        flax_name: partial(read_flax_tensor, tensors.read, source, flax_name, shapes[flax_name])
        for flax_name, source in sources.items()
    }
    status_counts = Counter({CONVERTED: len(actual)}) + tensors.skipped_counts
    origin = {"converted_from": file.name, "method": "CameraCtrl"}
    conversion = Conversion("cameractrl", config, origin, status_counts, readers)
    return unet.fill_from_base(conversion, base)


def _check_base_variant(file: Path, frame_count: int, base: Conversion) -> None:
    """Raises CaviaError unless `base` is the SVD variant that has the `frame_count` of `file`.

    SVD and SVD-XT have the same tensor shapes, so no other check would detect a mismatch.
    """
    expected, actual = get_variant(frame_count), get_variant(base.config.settings.frames)
    if expected != actual:
        raise CaviaError(
            f"{file} was trained on {VARIANT_NAMES[expected]}, "
            f"and the base looks like {VARIANT_NAMES[actual]}.",
            hint=f"If --base is the right one, add --variant {expected}.",
        )


def plan_motionctrl_conversion(file: Path, tensors: Tensors, base_name: str | None) -> Conversion:
    """Plans a model of the MotionCtrl `tensors` in `file`.

    MotionCtrl also trained parts of SVD's UNet, so the base model `base_name`, if there is one,
    provides only the autoencoder and CLIP.
    """
    projection_shapes = {
        name: shape
        for name, shape in tensors.shapes.items()
        if camera_names.PROJECTION_LAYER in name
    }
    svd_shapes = {
        name: shape for name, shape in tensors.shapes.items() if name not in projection_shapes
    }
    svd_tensors = Tensors(svd_shapes, tensors.read, tensors.skipped_counts)
    is_unet_only = all(name.startswith(UNET_PREFIXES[Layout.ORIGINAL]) for name in svd_shapes)
    if base_name is None and not is_unet_only:
        svd = plan_svd_conversion(make_single_file_checkpoint(file, svd_tensors))
    else:
        base = unet.open_base(base_name, None, f"{file} is MotionCtrl's UNet alone")
        svd = unet.plan_unet_file_conversion(file, svd_tensors, base)
    config = dataclasses.replace(
        svd.config,
        switches=Switches(pose_vector=True),
        settings=VideoSettings(fps_id=10),
        inverse_poses=True,
        unit=MOTIONCTRL_UNIT,
    )
    readers = dict(svd.readers)
    expected: dict[str, Shape] = {}
    for flax_name, shape in get_tensor_shapes(config).items():
        if source := camera_names.get_motionctrl_source(flax_name, config):
            expected[source.name] = (shape[1], shape[1] + POSE_SIZE) if len(shape) > 1 else shape
            readers[flax_name] = partial(_read_projection_part, tensors, source.name, flax_name)
    check_shapes(projection_shapes, expected, file)
    status_counts = svd.tensor_status_counts + Counter({CONVERTED: len(projection_shapes)})
    origin = svd.origin | {"method": "MotionCtrl"}
    return Conversion("motionctrl", config, origin, status_counts, readers)


def _read_projection_part(tensors: Tensors, torch_name: str, flax_name: str) -> np.ndarray:
    """Reads the part of MotionCtrl's projection `torch_name` that becomes `flax_name`.

    MotionCtrl replaces x by W·[x, pose], whereas the Flax layer is residual and so stores W − I.
    The result is float32, since half precision cannot represent that difference.
    """
    value = tensors.read(torch_name).astype(np.float32).T
    if value.ndim == 1:
        return value
    feature_kernel, pose_kernel = np.split(value, [-POSE_SIZE])
    if flax_name.endswith("/pose/kernel"):
        return pose_kernel
    return feature_kernel - np.eye(len(feature_kernel), dtype=np.float32)
