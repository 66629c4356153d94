"""Exports a model for diffusers or for the hub. Neither needs PyTorch."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.errors import CaviaError
from cavia_jax.io.outputs import check_output_directory, create_output_directory
from cavia_jax.models.config import ModelConfig
from cavia_jax.weights.converters import cards
from cavia_jax.weights.converters.conversion import get_torch_shape, is_transposed
from cavia_jax.weights.converters.diffusers_configs import make_json_files
from cavia_jax.weights.converters.svd_names import Layout, get_tensor_source
from cavia_jax.weights.converters.svd_sources import SUBFOLDERS
from cavia_jax.weights.finding import CheckpointModel, ModelName, open_model
from cavia_jax.weights.folder import Folder, get_tensor_shapes, write_model
from cavia_jax.weights.model_classes import Code
from cavia_jax.weights.tensors import save_tensors

TensorReader = Callable[[str], np.ndarray]
TORCH_METADATA = {"format": "pt"}  # transformers requires it
SCRIPT_PATH = Path(__file__).with_name("diffusers_script.py")


def export_to_hub(
    model: ModelName,
    output_directory: str | os.PathLike[str],
    progress: bool = False,
    code: Code = None,
) -> None:
    """Writes `model` to `output_directory` as a model folder with a model card.

    For a workdir, only the latest weights are exported. `progress` shows a progress bar. `code`
    defines a custom class, and is not copied.
    """
    check_output_directory(output_directory)
    stored_model = open_model(model, code=code)
    read = stored_model.open_tensors().read
    shapes = get_tensor_shapes(stored_model.config, stored_model.model_class)
    names = tqdm(shapes, "Exporting", unit="tensor", disable=not progress)
    with create_output_directory(output_directory) as directory:
        write_model(
            directory,
            stored_model.config,
            ((name, read(name)) for name in names),
            stored_model.origin,
            stored_model.model_class,
        )
        _write_card(directory, stored_model, "cavia_jax")


def export_to_diffusers(
    model: ModelName,
    output_directory: str | os.PathLike[str],
    progress: bool = False,
    code: Code = None,
) -> None:
    """Writes `model` to `output_directory` as a diffusers SVD pipeline.

    A script is included that adds the rays and the cross-frame and cross-view attention. `progress`
    shows a progress bar. A custom class is refused, even if `code` defines it.
    """
    check_output_directory(output_directory)
    stored_model = open_model(model, code=code)
    config = stored_model.config
    if reason := _get_unsupported_reason(config, stored_model.class_name):
        raise CaviaError(f"diffusers cannot run {model}: it {reason}.", hint="Use --format hub.")
    read = stored_model.open_tensors().read
    with create_output_directory(output_directory) as directory:
        for name, values in make_json_files(config).items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(json.dumps(values, indent=2) + "\n")
        for part, stem in tqdm(SUBFOLDERS.items(), "Exporting", unit="part", disable=not progress):
            file = directory / part / f"{stem}.safetensors"
            save_tensors(dict(_convert_to_diffusers(part, config, read)), file, TORCH_METADATA)
        rays = np.moveaxis(read("unet/conv_rays/kernel"), -1, 1)
        save_tensors({"conv_rays.weight": rays}, directory / "cavia.safetensors", TORCH_METADATA)
        shutil.copyfile(SCRIPT_PATH, directory / "cavia_diffusers.py")
        _write_card(directory, stored_model, "diffusers")


def _get_unsupported_reason(config: ModelConfig, class_name: str | None) -> str | None:
    """Returns why diffusers cannot run a model of `config` and `class_name`, or None if it can."""
    unet, switches = config.unet, config.switches
    reasons = {
        f"has the custom class {class_name}": bool(class_name),
        "lacks SVD's autoencoder or CLIP": not config.autoencoder or not config.clip,
        "has other inputs than rays": bool(config.extra_channels)
        or switches.pose_vector
        or switches.ray_encoder,
        "has other norms than SVD": unet.norm_groups != 32 or unet.diffusers_epsilons,
        "has a CLIP for another size than 224": bool(config.clip and config.clip.image_size != 224),
        "does not sample as SVD does": resolve_sampling(config).is_distilled
        or config.predicts_clean,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _convert_to_diffusers(
    part: str, config: ModelConfig, read: TensorReader
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the tensors of the network `part` with diffusers' names and shapes.

    `read` returns a tensor of the model of `config` by its Flax name.
    """
    for flax_name, shape in get_tensor_shapes(config).items():
        source = get_tensor_source(flax_name, config, Layout.DIFFUSERS)
        if not source or source.part or not source.name.startswith(f"{part}."):
            continue
        name = source.name.removeprefix(f"{part}.")
        value = read(flax_name)
        if source.parts == 2:
            value = np.concatenate([value, read(flax_name.replace("/value_", "/gate_"))], axis=-1)
        if len(shape) == 4:
            value = np.moveaxis(value, -1, 1)
        elif is_transposed(flax_name, source):
            value = value.T
        value = value.reshape(-1, *get_torch_shape(flax_name, source, shape, config)[1:])
        if name.endswith(("conv_shortcut.weight", "quant_conv.weight")):
            value = value[..., None, None]
        elif value.shape[2:] == (3, 1):  # a temporal convolution, which is 3D in diffusers
            value = value[..., None]
        yield name, value
        yield from _make_unused_tensors(name, value, config)


def _make_unused_tensors(
    name: str, value: np.ndarray, config: ModelConfig
) -> Iterator[tuple[str, np.ndarray]]:
    """Returns zeros for the tensors in the block of `name` that diffusers needs but never uses.

    `value` is the tensor `name`, and gives their sizes and dtype.
    """
    width = len(value)
    shapes: dict[str, tuple[int, ...]] = {}
    if (block := name.removesuffix("attn2.to_v.weight")) != name:
        shapes = {"attn2.to_q.weight": (width, width), "attn2.to_k.weight": value.shape}
        shapes |= {"norm2.weight": (width,), "norm2.bias": (width,)}
    elif name == "decoder.conv_in.bias" and getattr(config.autoencoder, "layers_per_block", 0) == 1:
        block = "decoder.mid_block.attentions.0."
        for layer in ("group_norm", "to_q", "to_k", "to_v", "to_out.0"):
            shapes[f"{layer}.weight"] = (width,) * (1 if layer == "group_norm" else 2)
            shapes[f"{layer}.bias"] = (width,)
    return ((block + key, np.zeros(shape, value.dtype)) for key, shape in shapes.items())


def _write_card(directory: Path, stored_model: Folder | CheckpointModel, library: str) -> None:
    """Writes README.md in `directory`, the card of `stored_model` for loading with `library`."""
    text = cards.format_model_card(
        stored_model.config, stored_model.origin, library, stored_model.class_name
    )
    (directory / "README.md").write_text(text, encoding="utf-8")
