"""Merges a LoRA of SVD's UNet, with the names of diffusers, PEFT or kohya, into a base model."""

import dataclasses
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from cavia_jax.errors import CaviaError
from cavia_jax.io.json_files import read_json
from cavia_jax.models.config import ModelConfig
from cavia_jax.weights.converters.conversion import (
    CONVERTED,
    Conversion,
    get_expected_torch_shapes,
    read_flax_tensor,
)
from cavia_jax.weights.converters.svd_names import (
    Layout,
    TensorSource,
    get_tensor_source,
    get_unused_reason,
)
from cavia_jax.weights.converters.unet import fill_from_base
from cavia_jax.weights.folder import get_tensor_shapes
from cavia_jax.weights.tensors import Shape, TensorFiles, Tensors, check_shapes

# The suffix of each role's tensor name. PEFT may insert the adapter's name before "weight".
_ROLE_SUFFIXES = {
    "down": re.compile(r"[._]lora[._](down|A)(\.\w+)?\.weight$"),
    "up": re.compile(r"[._]lora[._](up|B)(\.\w+)?\.weight$"),
    "alpha": re.compile(r"(_lora)?\.alpha$"),
}
_UNET_PREFIX = re.compile(r"^((base_model|model|diffusion_model|unet)\.|lora_unet_)+")


@dataclasses.dataclass(frozen=True)
class _Adapter:
    """The update of one layer."""

    tensors: Tensors
    names: dict[str, str]  # the tensor names by role
    scale: float  # from the LoRA's config; an alpha tensor takes precedence

    def compute_update(self) -> np.ndarray:
        """Returns scale · up @ down, as a float32 matrix with one row per output."""
        values = {role: self.tensors.read(name).astype("f") for role, name in self.names.items()}
        rank = len(values["down"])
        scale = values["alpha"].item() / rank if "alpha" in values else self.scale
        return scale * values["up"].reshape(-1, rank) @ values["down"].reshape(rank, -1)


def is_lora(tensors: Tensors) -> bool:
    """Returns whether `tensors` include a LoRA's down projection."""
    return any(map(_ROLE_SUFFIXES["down"].search, tensors.shapes))


def plan_lora_conversion(file: Path, tensors: Tensors, base: Conversion) -> Conversion:
    """Plans the model `base` with the LoRA `tensors` of `file` added to its UNet's kernels.

    Raises CaviaError if a tensor is unpaired, is misshapen or matches no layer of `base`.
    """
    layers: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors.shapes:
        for role, suffix in _ROLE_SUFFIXES.items():
            if suffix.search(name):
                layers[suffix.sub("", name)][role] = name
    config, lora_config = base.config, _read_lora_config(file, tensors)
    shapes, targets = get_tensor_shapes(config), _get_targets(config)
    unused_reasons = _get_unused_reasons(targets, config)
    actual = {name: _flatten_shape(shape) for name, shape in tensors.shapes.items()}
    expected: dict[str, Shape] = {}
    readers: dict[str, Callable[[], np.ndarray]] = {}
    status_counts = Counter(tensors.skipped_counts)
    for layer, names in layers.items():
        if not {"down", "up"} <= names.keys():
            raise CaviaError(f"{file} lacks the down or the up projection of {layer}.")
        key = _get_layer_key(layer)
        status_counts[unused_reasons.get(key, CONVERTED)] += len(names)
        if key in unused_reasons:
            expected |= {name: actual[name] for name in names.values()}
        elif sources := targets.get(key):
            [(output_count, *input_shape)] = get_expected_torch_shapes(sources, config).values()
            rank = actual[names["down"]][0]
            role_shapes = {"down": (rank, math.prod(input_shape)), "up": (output_count, rank)}
            expected |= {name: role_shapes.get(role, (1, 1)) for role, name in names.items()}
            adapter = _Adapter(tensors, names, _get_scale(lora_config, layer, rank, file))
            for name, source in sources.items():
                readers[name] = partial(_merge_kernel, base, adapter, source, name, shapes[name])
    check_shapes(actual, expected, f"The LoRA {file}")
    origin = {"converted_from": file.name}
    return fill_from_base(Conversion("lora", config, origin, status_counts, readers), base)


def _merge_kernel(
    base: Conversion, adapter: _Adapter, source: TensorSource, flax_name: str, shape: Shape
) -> np.ndarray:
    """Returns the kernel `flax_name` of `base` plus its part of the update of `adapter`.

    The result is float32, since half precision would round small updates away.
    """
    update = read_flax_tensor(lambda _: adapter.compute_update(), source, flax_name, shape)
    return base.readers[flax_name]().astype(np.float32) + update


def _flatten_shape(shape: Shape) -> Shape:
    """Returns `shape` as a matrix's: the first axis, and all the others."""
    return math.prod(shape[:1]), math.prod(shape[1:])


def _get_layer_key(layer: str) -> str:
    """Returns the PyTorch path `layer` without prefix, and with underscores as kohya writes it."""
    key = _UNET_PREFIX.sub("", layer).replace(".", "_")
    # diffusers' older files name the attention processor, and omit the index of to_out.
    return re.sub(r"to_out$", "to_out_0", key.replace("_processor", ""))


def _get_targets(config: ModelConfig) -> dict[str, dict[str, TensorSource]]:
    """Maps each UNet layer's key, in both layouts, to its kernels' sources by Flax name."""
    targets: defaultdict[str, dict[str, TensorSource]] = defaultdict(dict)
    for name in get_tensor_shapes(config):
        if name.startswith("unet/") and name.endswith("kernel"):
            for source in filter(None, (get_tensor_source(name, config, x) for x in Layout)):
                targets[_get_layer_key(source.name.removesuffix(".weight"))][name] = source
    return targets


def _get_unused_reasons(
    targets: dict[str, dict[str, TensorSource]], config: ModelConfig
) -> dict[str, str]:
    """Returns why the model omits a query or key projection beside `targets`, by layer key."""
    names = (
        source.name.replace(".to_v.", projection)
        for sources in targets.values()
        for source in sources.values()
        for projection in (".to_q.", ".to_k.")
    )
    return {
        _get_layer_key(name.removesuffix(".weight")): reason
        for name in names
        if (reason := get_unused_reason(name, config))
    }


def _read_lora_config(file: Path, tensors: Tensors) -> dict[str, Any]:
    """Returns the LoraConfig that PEFT stores beside `file`, or diffusers in its header, or {}."""
    config_file = file.with_name("adapter_config.json")
    if file.stem == "adapter_model" and config_file.is_file():
        return read_json(config_file)
    if not isinstance(tensors, TensorFiles):
        return {}
    with safe_open(file, "numpy") as handle:
        text = (handle.metadata() or {}).get("lora_adapter_metadata", "{}")
    try:
        return {key.removeprefix("unet."): value for key, value in json.loads(text).items()}
    except (ValueError, AttributeError) as error:
        raise CaviaError(f"{file}: lora_adapter_metadata is not a JSON object.") from error


def _get_scale(lora_config: dict[str, Any], layer: str, rank: int, file: Path) -> float:
    """Returns PEFT's factor for a `layer` of `rank`, under the `lora_config` of `file`."""
    try:
        alphas = (
            alpha
            for pattern, alpha in (lora_config.get("alpha_pattern") or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", _UNET_PREFIX.sub("", layer))
        )
        alpha = next(alphas, lora_config.get("lora_alpha", rank))
        return alpha / (math.sqrt(rank) if lora_config.get("use_rslora") else rank)
    except (TypeError, AttributeError, ZeroDivisionError, re.error) as error:
        raise CaviaError(f"{file} has an invalid alpha or rank for {layer}: {error}.") from error
