"""Checks, on the run's own mesh, that sharding does not change the gradients.

XLA's partitioner has silently produced wrong ones (openxla/xla issues 40034 and 42481).
"""

import logging
import math
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh

from cavia_jax import runtime, sharding
from cavia_jax.data.clip import Batch
from cavia_jax.errors import CaviaError
from cavia_jax.models.codec import Params
from cavia_jax.training import multihost
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.step import Metrics

TOLERANCE = 0.01  # relative, in the L2 norm of each tensor
# This fraction of the global norm is added to each tensor's, which may be zero but for rounding.
NORM_FLOOR_FRACTION = 1e-4

log = logging.getLogger(__name__)


def check_sharded_gradients(
    experiment: Experiment, view_counts: Collection[int], mesh: Mesh
) -> None:
    """Raises CaviaError if the narrow version of `experiment` gets other gradients on `mesh`.

    It checks each batch shape whose number of views is in `view_counts`.
    """
    if mesh.size == 1 or not (narrow_experiment := experiment.narrow()):
        return
    log.info(f"Checking a narrow model's gradients on {dict(mesh.shape)}.")
    config = narrow_experiment.config
    for index, (_, batch_shapes) in enumerate(narrow_experiment.planned_batches(1)[0]):
        views = jax.tree.leaves(batch_shapes)[0].shape[1]
        if views not in view_counts:
            continue
        # Widened so that every level is sharded: one that does not divide would go unchecked.
        width_shards = sharding.count_width_shards((config.samples_per_pass, views), mesh)
        widened = narrow_experiment.scale_width(width_shards)
        _, batch_shapes = widened.planned_batches(config.batch_size)[0][index]
        error, name = compute_max_gradient_error(widened, batch_shapes, mesh)
        with multihost.propagate_errors():
            if not error <= TOLERANCE:
                raise CaviaError(
                    f"On the mesh {dict(mesh.shape)}, XLA's {name} is off by "
                    f"{error:.2g}. Use another config.mesh, or another version of JAX."
                )
        log.info(f"Sharded gradients are within {error:.1e} of one device's.")


def compute_max_gradient_error(
    experiment: Experiment, batch_shapes: Batch, mesh: Mesh
) -> tuple[float, str]:
    """Compares the loss and gradients on `mesh` and on one device, for random weights and data.

    Returns:
        The largest relative error, and what has it: "loss" or "gradient of TENSOR".
    """
    rng = np.random.default_rng(0)
    weight_shapes = experiment.get_weight_shapes()
    weights = jax.tree.map(lambda leaf: _sample_weight(leaf.shape, rng), weight_shapes)
    batch = jax.tree.map(lambda leaf: _sample_batch_array(leaf, rng), batch_shapes)

    def compute_gradients(weights: tuple[Params, Params], batch: Batch) -> tuple[Metrics, Params]:
        return experiment.train_step.compute_batch_gradients(*weights, batch, jax.random.key(0))

    weight_shardings = sharding.get_weight_shardings(weights, mesh)
    shardings = weight_shardings, sharding.get_batch_shardings(batch, mesh)
    sharded_inputs = jax.tree.map(sharding.make_global_array, (weights, batch), shardings)
    options = runtime.get_compiler_options()
    with jax.default_matmul_precision("highest"):
        expected_metrics, single_device_gradients = jax.jit(
            compute_gradients, compiler_options=options
        )(weights, batch)
        with jax.set_mesh(mesh):
            actual_metrics, sharded_gradients = jax.jit(
                compute_gradients,
                out_shardings=(None, weight_shardings[0]),
                compiler_options=options,
            )(*sharded_inputs)

    actual = flatten_dict(multihost.allgather_to_host(sharded_gradients), sep="/")
    expected = flatten_dict(jax.device_get(single_device_gradients), sep="/")
    norms = {name: np.linalg.norm(value) for name, value in expected.items()}
    norm_floor = NORM_FLOOR_FRACTION * np.linalg.norm(list(norms.values()))
    errors = {
        f"gradient of {name}": np.linalg.norm(actual[name] - expected[name]) / (norm + norm_floor)
        for name, norm in norms.items()
    }
    errors["loss"] = abs(float(actual_metrics["loss"]) / float(expected_metrics["loss"]) - 1)
    worst_name = list(errors)[np.argmax(list(errors.values()))]  # or the first NaN
    return float(errors[worst_name]), worst_name


def _sample_weight(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Draws a non-zero weight. A zero-initialised output layer would hide upstream gradients."""
    std = 0.5 if len(shape) < 2 else (math.prod(shape) / shape[0]) ** -0.5
    return (std * rng.standard_normal(shape)).astype(np.float32)


def _sample_batch_array(struct: Any, rng: np.random.Generator) -> np.ndarray:
    """Draws an array like `struct`: bytes for integers, and near-identity matrices for floats."""
    if not np.issubdtype(struct.dtype, np.floating):
        return rng.integers(256, size=struct.shape).astype(struct.dtype)
    identity = np.eye(*struct.shape[-2:])  # so that it can be a camera matrix
    return (identity + 0.1 * rng.standard_normal(struct.shape)).astype(struct.dtype)
