"""Converts a PyTorch checkpoint's tensors to a model folder, and accounts for each of them."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from cavia_jax.models.config import ModelConfig
from cavia_jax.weights.converters.svd_names import (
    TensorSource,
    get_tensor_source,
    get_unused_reason,
)
from cavia_jax.weights.converters.svd_sources import SvdCheckpoint
from cavia_jax.weights.folder import ModelFolder, get_tensor_shapes, write_model
from cavia_jax.weights.tensors import Shape, check_shapes

CONVERTED = "converted"
FROM_BASE = "taken from --base"


@dataclass(frozen=True)
class Conversion:
    """A validated plan for writing a model folder. No tensor is read until `write`."""

    name: str  # the kind of source: "svd", "unet", "lora", "cameractrl" or "motionctrl"
    config: ModelConfig
    origin: dict[str, Any]
    tensor_status_counts: Counter[str]  # by CONVERTED, FROM_BASE or the reason for skipping
    readers: Mapping[str, Callable[[], np.ndarray]]  # by Flax name

    def write(self, out: str | os.PathLike[str], progress: bool = False) -> ModelFolder:
        """Streams the tensors into a new model folder at `out`, keeping 16-bit dtypes.

        `progress` shows a progress bar.
        """
        names = tqdm(
            get_tensor_shapes(self.config), "Converting", unit="tensor", disable=not progress
        )
        return write_model(
            out, self.config, ((name, self.readers[name]()) for name in names), self.origin
        )


def plan_svd_conversion(checkpoint: SvdCheckpoint) -> Conversion:
    """Validates the tensor names and shapes of `checkpoint`, and returns its conversion."""
    readers = {
        flax_name: partial(import_tensor, checkpoint, flax_name, shape)
        for flax_name, shape in _get_provided_shapes(checkpoint).items()
    }
    origin = {"converted_from": checkpoint.path.name}
    return Conversion("svd", checkpoint.config, origin, count_tensor_statuses(checkpoint), readers)


def convert_svd(
    checkpoint: SvdCheckpoint, output_directory: str | os.PathLike[str], progress: bool = False
) -> ModelFolder:
    """Converts `checkpoint` to a new model folder at `output_directory`."""
    return plan_svd_conversion(checkpoint).write(output_directory, progress)


def count_tensor_statuses(checkpoint: SvdCheckpoint) -> Counter[str]:
    """Counts the tensors of `checkpoint` by status: CONVERTED, or the reason for skipping them.

    Raises CaviaError if any tensor is missing, unexpected or of the wrong shape.
    """
    config, layout = checkpoint.config, checkpoint.layout
    actual = checkpoint.shapes
    sources = {
        name: source
        for name in _get_provided_shapes(checkpoint)
        if (source := get_tensor_source(name, config, layout))
    }
    expected = get_expected_torch_shapes(sources, config)
    reasons = {
        name: None if name in expected else get_unused_reason(name, config, checkpoint.unet_only)
        for name in actual
    }
    needed = {name: squeeze_shape(shape) for name, shape in actual.items() if not reasons[name]}
    check_shapes(needed, expected, checkpoint.path)
    status_counts = Counter(reason or CONVERTED for reason in reasons.values())
    return sum((files.skipped_counts for files in checkpoint.files.values()), status_counts)


def _get_provided_shapes(checkpoint: SvdCheckpoint) -> dict[str, Shape]:
    """Returns the Flax shapes of the networks that `checkpoint` provides: all, or the UNet."""
    prefix = "unet/" if checkpoint.unet_only else ""
    shapes = get_tensor_shapes(checkpoint.config)
    return {name: shape for name, shape in shapes.items() if name.startswith(prefix)}


def get_expected_torch_shapes(
    sources: Mapping[str, TensorSource], config: ModelConfig
) -> dict[str, Shape]:
    """Returns the squeezed shape of each tensor in `sources`, by PyTorch name.

    `sources` is keyed by the Flax names of a model of `config`.
    """
    shapes = get_tensor_shapes(config)
    expected = {}
    for flax_name, source in sources.items():
        first, *rest = get_torch_shape(flax_name, source, shapes[flax_name], config)
        expected[source.name] = squeeze_shape((first * source.parts, *rest))
    return expected


def import_tensor(checkpoint: SvdCheckpoint, flax_name: str, shape: Shape) -> np.ndarray:
    """Reads the tensor `flax_name` of `shape` from `checkpoint`, or zeros if SVD lacks it."""
    source = get_tensor_source(flax_name, checkpoint.config, checkpoint.layout)
    if source is None:
        return np.zeros(shape, np.float32)
    return read_flax_tensor(checkpoint.read, source, flax_name, shape)


def read_flax_tensor(
    read: Callable[[str], np.ndarray], source: TensorSource, flax_name: str, shape: Shape
) -> np.ndarray:
    """Reads `source` with `read`, and rearranges it into the tensor `flax_name` of `shape`.

    16-bit values keep their dtype, and all others become float32.
    """
    value = np.split(np.atleast_1d(read(source.name)), source.parts)[source.part]
    value = value if value.itemsize == 2 else value.astype(np.float32, copy=False)
    if len(shape) == 4:  # [out, in, *window] to [out, *window, in]
        return np.moveaxis(value.reshape(shape[0], shape[3], *shape[1:3]), 1, -1)
    if is_transposed(flax_name, source):
        return value.reshape(shape[::-1]).T
    return value.reshape(shape)


def is_transposed(flax_name: str, source: TensorSource) -> bool:
    """Returns whether the tensor `flax_name` is the transpose of its PyTorch `source`.

    PyTorch's dense layers are [out, in], but OpenCLIP's projection is a bare [in, out] matrix.
    """
    return flax_name.endswith("kernel") and source.name.endswith("weight")


def get_torch_shape(
    flax_name: str, source: TensorSource, shape: Shape, config: ModelConfig
) -> Shape:
    """Returns the PyTorch shape of `source`, given the `shape` of the tensor `flax_name`."""
    if len(shape) == 4:
        return shape[0], shape[3], *shape[1:3]
    if flax_name == "clip/patches/kernel" and (clip := config.clip):
        return clip.width, 3, clip.patch_size, clip.patch_size
    return shape[::-1] if is_transposed(flax_name, source) else shape


def squeeze_shape(shape: Shape) -> Shape:
    """Drops axes of size 1, since the layouts use 1×1 convolutions and dense layers alike."""
    return tuple(size for size in shape if size != 1)
