"""Converts a standalone UNet, taking the autoencoder and CLIP from a base model."""

import dataclasses
from collections import Counter
from functools import partial
from pathlib import Path

from cavia_jax.errors import CaviaError
from cavia_jax.io.outputs import is_bucket_path
from cavia_jax.models.config import Switches
from cavia_jax.weights import hub
from cavia_jax.weights.converters.conversion import FROM_BASE, Conversion, plan_svd_conversion
from cavia_jax.weights.converters.svd_sources import (
    VARIANTS,
    SvdCheckpoint,
    detect_unet_layout,
    open_svd,
)
from cavia_jax.weights.finding import open_start
from cavia_jax.weights.folder import MANIFEST_FILENAME, get_tensor_shapes
from cavia_jax.weights.tensors import Tensors


def open_base(name: str | None, variant: str | None, reason: str = "") -> Conversion:
    """Opens plain SVD as the base model of a conversion.

    Args:
        name: a model folder, or any source that `open_svd` accepts.
        variant: "svd" or "xt", to override the base's sampling settings.
        reason: why a base is needed. It begins the error that is raised if `name` is None.
    """
    if name is None:
        raise CaviaError(
            f"{reason}, which needs the rest of SVD.",
            hint="To supply it, add --base svd.safetensors, or, to download it, "
            "--base stabilityai/stable-video-diffusion-img2vid",
        )
    is_model_folder = (
        hub.is_hub_name(name)
        or is_bucket_path(name)
        or (Path(name).expanduser() / MANIFEST_FILENAME).exists()
    )
    if not is_model_folder:
        return plan_svd_conversion(open_svd(name, variant))
    model = open_start(name)
    config = model.config
    tensors = model.open_tensors()
    is_trained = model.class_name or config.switches != Switches()
    if is_trained or not config.autoencoder or not config.clip:
        raise CaviaError(
            f"The base must be plain SVD, and {name} is a trained model.",
            hint="Give another --base.",
        )
    if variant:
        config = dataclasses.replace(config, settings=VARIANTS[variant])
    readers = {flax_name: partial(tensors.read, flax_name) for flax_name in tensors.shapes}
    origin = {"converted_from": model.origin.get("converted_from", model.path.name)}
    return Conversion("svd", config, origin, Counter(), readers)


def plan_unet_file_conversion(file: Path, tensors: Tensors, base: Conversion) -> Conversion:
    """Plans a model of the UNet in the `tensors` of `file`, with the sizes and rest of `base`."""
    layout, prefix = detect_unet_layout(file, tensors)
    checkpoint = SvdCheckpoint(file, layout, base.config, {prefix: tensors}, unet_only=True)
    return plan_unet_conversion(checkpoint, base)


def plan_unet_conversion(checkpoint: SvdCheckpoint, base: Conversion) -> Conversion:
    """Plans a model of the UNet in `checkpoint` and the autoencoder and CLIP of `base`."""
    config = dataclasses.replace(
        base.config, unet=checkpoint.config.unet, settings=checkpoint.config.settings
    )
    conversion = plan_svd_conversion(dataclasses.replace(checkpoint, config=config))
    return fill_from_base(dataclasses.replace(conversion, name="unet"), base)


def fill_from_base(conversion: Conversion, base: Conversion) -> Conversion:
    """Returns `conversion` with every tensor that it lacks taken from `base`."""
    base_readers = {
        name: base.readers[name]
        for name in get_tensor_shapes(conversion.config)
        if name not in conversion.readers
    }
    base_counts = Counter({FROM_BASE: len(base_readers)})
    return dataclasses.replace(
        conversion,
        origin=conversion.origin | {"base": base.origin["converted_from"]},
        tensor_status_counts=conversion.tensor_status_counts + base_counts,
        readers={**conversion.readers, **base_readers},
    )
