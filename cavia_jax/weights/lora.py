"""Low-rank adaptation (Hu et al. 2021) as operations on weight trees, independent of the model."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from cavia_jax.errors import CaviaError
from cavia_jax.models.codec import Params
from cavia_jax.weights.tensors import Tensors

ADAPTERS_KEY = "lora"  # a top-level key of the weight tree, with two factors for each kernel


def get_trainable_shapes(
    networks: Params,
    rank: int,
    targets: str,
    full_rank_layers: Collection[str] = (),
    full_rank_weights: Collection[str] = (),
) -> Params:
    """Returns the shapes of the weights to train, including any adapters.

    Args:
        networks: the shapes of the trainable networks' weights.
        rank: the adapters' rank. With 0, all of `networks` is trained and there are no adapters.
        targets: a regular expression that selects the kernels to adapt, by their "a/b/c" paths.
        full_rank_layers: names of layers that are trained directly, without an adapter.
        full_rank_weights: "a/b/c" paths of single weights that are trained directly too.
    """
    if not rank:
        return networks
    trainable, adapters = {}, {}
    for path, leaf in flatten_dict(networks).items():
        if "/".join(path) in full_rank_weights or any(layer in path for layer in full_rank_layers):
            trainable[path] = leaf
        elif leaf.ndim > 1 and re.search(targets, "/".join(path)):
            rows, columns = leaf.shape[0], math.prod(leaf.shape[1:])
            for name, shape in (("left", (rows, rank)), ("right", (rank, columns))):
                adapters[ADAPTERS_KEY, *path, name] = jax.ShapeDtypeStruct(shape, jnp.float32)
    if not adapters:
        raise CaviaError(f"config.lora.targets {targets!r} matches no kernel of the model.")
    return unflatten_dict(trainable | adapters)


def get_frozen_shapes(model_shapes: Params, trainable: Params) -> Params:
    """Returns the part of `model_shapes` that is not in `trainable`.

    Adapted kernels are float32, since rounding would lose the adapters' small updates.
    """
    trained, adapted = flatten_dict(trainable), get_adapters_by_kernel(trainable)
    return unflatten_dict(
        {
            path: leaf.update(dtype=jnp.float32) if path in adapted else leaf
            for path, leaf in flatten_dict(model_shapes).items()
            if path not in trained
        }
    )


def init_adapters(shapes: Params, key: Array) -> Params:
    """Returns adapters of `shapes` whose product is zero: "left" is random and "right" is zero."""

    def init_factor(index: int, name: str, shape: tuple[int, int]) -> Array:
        if name == "right":
            return jnp.zeros(shape)
        return jax.random.normal(jax.random.fold_in(key, index), shape) * shape[0] ** -0.5

    leaves = sorted(flatten_dict(shapes).items())
    return unflatten_dict(
        {
            path: init_factor(index, path[-1], leaf.shape)
            for index, (path, leaf) in enumerate(leaves)
        }
    )


def get_adapters_by_kernel(params: Params) -> dict[tuple[str, ...], Mapping[str, Any]]:
    """Returns the {"left", "right"} factors in `params`, by the path of the kernel they adapt."""
    return flatten_dict(params.get(ADAPTERS_KEY, {}), is_leaf=lambda _, node: "left" in node)


def apply_adapter(kernel: Any, adapter: Mapping[str, Any]) -> Any:
    """Returns kernel + left · right, on the device or, given NumPy arrays, on the host."""
    return kernel + (adapter["left"] @ adapter["right"]).reshape(kernel.shape)


def merge_params(trained: Params, frozen: Params) -> Params:
    """Returns a full weight tree: `frozen` updated with `trained`, with the adapters applied."""
    full_rank = {name: tree for name, tree in trained.items() if name != ADAPTERS_KEY}
    weights = flatten_dict(frozen) | flatten_dict(full_rank)
    for path, adapter in get_adapters_by_kernel(trained).items():
        weights[path] = apply_adapter(weights[path], adapter)
    return unflatten_dict(weights)


def make_merged_reader(trained: Params, frozen: Tensors | None) -> Callable[[str], np.ndarray]:
    """Returns a function that computes one tensor of `merge_params` by its name, on the host."""
    trained_tensors, adapters = flatten_dict(trained, sep="/"), get_adapters_by_kernel(trained)

    def read_tensor(name: str) -> np.ndarray:
        is_frozen = name not in trained_tensors
        tensor = frozen.read(name) if frozen and is_frozen else trained_tensors[name]
        adapter = adapters.get(tuple(name.split("/")))
        return apply_adapter(tensor.astype(np.float32), adapter) if adapter else tensor

    return read_tensor
