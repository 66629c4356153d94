"""Holds a pipeline's weights, and evicts those that it can read again from their model folder."""

import math
import weakref
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from cavia_jax.models.codec import FROZEN_NETWORKS, LatentModel, Params
from cavia_jax.weights.folder import Folder

STAGES = ("condition", "denoise", "decode")


def _get_stage(tensor_name: str) -> str:
    """Returns the one of `STAGES` that uses the tensor `tensor_name`."""
    network = tensor_name.split("/")[0]
    if network not in FROZEN_NETWORKS:
        return "denoise"
    return "decode" if network == "decoder" else "condition"


class ResidentWeights:
    """The weights of `model` that are in memory. A tensor that the user has changed always is.

    Args:
        model: the networks, whose dtype the weights have.
        params: the weights that are in memory now.
        model_folder: provides every tensor, and starts with all of them evicted.
    """

    def __init__(
        self, model: LatentModel, params: Params, model_folder: Folder | None = None
    ) -> None:
        self._model = model
        self._params = params
        self._model_folder = model_folder
        self._shapes = model_folder.open_tensors().shapes if model_folder else {}
        self._evicted_names = set(self._shapes)
        # JAX arrays are immutable, so a leaf that is still the one that was read is unchanged.
        self._unchanged_leaves = weakref.WeakValueDictionary[str, jax.Array]()

    def replace(self, params: Params) -> None:
        """Makes `params` the complete weights."""
        self._params, self._evicted_names = params, set()

    def load_all(self) -> Params:
        """Makes every weight resident, and returns them."""
        if self._evicted_names:
            leaves = self._read_tensors(self._evicted_names)
            self._unchanged_leaves.update(leaves)
            self.replace(unflatten_dict(leaves | flatten_dict(self._params, sep="/"), "/"))
        return self._params

    def load_stage(self, stage: str, previous_output: object = None) -> Params:
        """Returns the weights of `stage`, without keeping those that are evicted.

        It reads them once `previous_output` is ready, when the previous stage's have been freed.
        """
        if not self._evicted_names:
            return self._params
        jax.block_until_ready(previous_output)
        leaves = self._read_tensors(self._select_stage(self._evicted_names, stage))
        return unflatten_dict(leaves | flatten_dict(self._params, sep="/"), "/")

    def evict(self) -> None:
        """Frees the weights that are unchanged since they were read."""
        self._evicted_names = self._list_evictable_names()
        leaves = flatten_dict(self._params, sep="/")
        changed_names = leaves.keys() - self._evicted_names
        self._params = unflatten_dict({name: leaves[name] for name in changed_names}, "/")

    def count_evicted_bytes(self) -> int:
        """Returns the memory that `load_all` would take."""
        return self._count_bytes(self._evicted_names)

    def count_evictable_bytes(self) -> dict[str, int]:
        """Returns the memory that `load_stage` would take after `evict`, by stage."""
        names = self._list_evictable_names()
        return {stage: self._count_bytes(self._select_stage(names, stage)) for stage in STAGES}

    def _list_evictable_names(self) -> set[str]:
        """Returns the names of the tensors that are evicted, or resident and unchanged."""
        leaves = flatten_dict(self._params, sep="/").items()
        unchanged = {name for name, leaf in leaves if self._unchanged_leaves.get(name) is leaf}
        return self._evicted_names | unchanged

    def _select_stage(self, names: Iterable[str], stage: str) -> list[str]:
        return [name for name in names if _get_stage(name) == stage]

    def _count_bytes(self, names: Iterable[str]) -> int:
        value_count = sum(math.prod(self._shapes[name]) for name in names)
        return jnp.dtype(self._model.dtype).itemsize * value_count

    def _read_tensors(self, names: Iterable[str]) -> dict[str, jax.Array]:
        """Reads the tensors `names` from the model folder onto the device."""
        assert self._model_folder
        dtype = self._model.dtype
        shapes = {name: jax.ShapeDtypeStruct(self._shapes[name], dtype) for name in sorted(names)}
        return flatten_dict(self._model_folder.load_like(unflatten_dict(shapes, "/")), sep="/")
