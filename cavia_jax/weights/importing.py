"""Selects the converter for a checkpoint: SVD, a UNet, a LoRA, CameraCtrl or MotionCtrl."""

import dataclasses
from pathlib import Path

from cavia_jax.weights.converters import camera_models, camera_names, lora, unet
from cavia_jax.weights.converters.conversion import Conversion, plan_svd_conversion
from cavia_jax.weights.converters.svd_sources import (
    apply_variant,
    infer_variant,
    open_svd,
    open_unet_directory,
)
from cavia_jax.weights.tensors import open_tensors


def plan_conversion(source: str, base: str | None = None, variant: str | None = None) -> Conversion:
    """Validates the tensor names and shapes of a checkpoint, without reading any tensor.

    Args:
        source: a checkpoint file, a diffusers directory or a hub repository.
        base: plain SVD, in any of those forms or as a model folder. It provides the networks
            that `source` lacks.
        variant: "svd" or "xt", to override the variant inferred from the name or config.

    Returns:
        The conversion, whose `write` creates the model folder.

    Raises:
        CaviaError: if `source` is not a supported model, or `base` is missing or does not match.
    """
    path = Path(source).expanduser()
    if path.is_file():
        tensors = open_tensors(path)
        if lora.is_lora(tensors):
            base_model = unet.open_base(base, variant, f"{path} is a LoRA")
            return lora.plan_lora_conversion(path, tensors, base_model)
        if any(name.startswith(camera_names.ENCODER_PREFIX) for name in tensors.shapes):
            base_model = unet.open_base(base, variant, f"{path} is CameraCtrl")
            return camera_models.plan_cameractrl_conversion(path, tensors, base_model)
        if any(camera_names.PROJECTION_LAYER in name for name in tensors.shapes):
            return camera_models.plan_motionctrl_conversion(path, tensors, base)
        if base is not None:
            base_model = unet.open_base(base, variant or infer_variant(path))
            return unet.plan_unet_file_conversion(path, tensors, base_model)
    elif (path / "config.json").is_file():
        base_model = unet.open_base(base, variant, f"{path} is a UNet alone")
        checkpoint = apply_variant(open_unet_directory(path, base_model.config), variant)
        return unet.plan_unet_conversion(checkpoint, base_model)
    elif base is not None:
        checkpoint = dataclasses.replace(open_svd(source, variant), unet_only=True)
        return unet.plan_unet_conversion(checkpoint, unet.open_base(base, variant))
    return plan_svd_conversion(open_svd(source, variant))
