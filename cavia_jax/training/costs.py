"""Counts a step's FLOPs and estimates its memory from its jaxpr, without compiling it."""

import dataclasses
import math
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import Var

from cavia_jax import sharding
from cavia_jax.data.clip import Batch
from cavia_jax.sampling.memory_estimation import count_bytes, estimate_peak_bytes, get_subjaxprs
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.step import count_samples
from cavia_jax.weights import lora


def use_abstract_tpu() -> AbstractContextManager[Any]:
    """Returns a context in which tracing selects one TPU's kernels, and not the CPU's.

    A TPU's kernels trace on any machine, and save about the same residuals as cuDNN's.
    """
    return jax.sharding.use_abstract_mesh(sharding.make_abstract_mesh((1, 1, 1), "TPU v5p"))


def count_step_flops(experiment: Experiment, batch: Batch) -> float:
    """Returns the FLOPs of one step on `batch`: the frozen encoders, forward and backward.

    Backward counts as two forward passes, or as one under LoRA, whose frozen weights need no
    gradient. A teacher has no backward pass. Recomputation does not count, as is usual for MFU.
    """
    # In float32 no fused kernel hides its arithmetic from the jaxpr.
    config = dataclasses.replace(experiment.config, dtype="float32", remat=False)
    experiment = dataclasses.replace(experiment, config=config)
    trainable, frozen = experiment.get_weight_shapes()
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), batch)
    prepare = jax.jit(experiment.prepare).trace(frozen, batch, _make_abstract_keys(batch))

    def compute_loss(network_weights: Any, other_weights: Any, example: Any) -> Any:
        return experiment.loss(network_weights | other_weights, example)

    other_weights = jax.eval_shape(lora.merge_params, trainable, frozen)
    network_weights = {experiment.model.network: other_weights.pop(experiment.model.network)}
    forward = jax.make_jaxpr(compute_loss)(network_weights, other_weights, prepare.out_info).jaxpr

    # Only the equations that depend on the trained network's weights have a backward pass.
    dependent_vars = set(forward.invars[: len(jax.tree.leaves(network_weights))])
    dependent_equations = []
    for equation in forward.eqns:
        if any(isinstance(v, Var) and v in dependent_vars for v in equation.invars):
            dependent_vars.update(equation.outvars)
            dependent_equations.append(equation)
    backward_factor = 1 if config.lora.rank else 2
    backward_flops = backward_factor * count_flops(forward.replace(eqns=dependent_equations))
    return count_flops(prepare.jaxpr) + count_flops(forward) + backward_flops


def count_flops(jaxpr: Any) -> float:
    """Returns twice the multiply-adds of the matmuls and convolutions in `jaxpr` and its calls."""
    total = 0.0
    for equation in jaxpr.eqns:
        primitive = equation.primitive.name
        if primitive == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            left_shape = equation.invars[0].aval.shape
            reduction_size = math.prod(left_shape[axis] for axis in contracted_axes)
        elif primitive == "conv_general_dilated":
            output_axis = equation.params["dimension_numbers"].rhs_spec[0]
            kernel_shape = equation.invars[1].aval.shape
            reduction_size = math.prod(kernel_shape) // kernel_shape[output_axis]
        else:
            iterations = equation.params["length"] if primitive == "scan" else 1
            total += iterations * sum(map(count_flops, get_subjaxprs(equation)))
            continue
        total += 2 * reduction_size * math.prod(equation.outvars[0].aval.shape)
    return total


def estimate_activation_bytes(
    experiment: Experiment, batch: Batch, gradient_fraction: float
) -> int:
    """Returns the peak bytes of activations and gradients on one device.

    Args:
        experiment: provides the loss.
        batch: the abstract batch that this device gets.
        gradient_fraction: the fraction of each gradient that this device keeps after reduction.
    """

    def compute_gradients(trainable: Any, frozen: Any, batch: Batch, keys: Any) -> Any:
        example = experiment.prepare(frozen, batch, keys)
        return experiment.train_step.compute_gradients(trainable, example, frozen)

    inputs = *experiment.get_weight_shapes(), batch, _make_abstract_keys(batch)
    return estimate_peak_bytes(jax.make_jaxpr(compute_gradients)(*inputs).jaxpr, gradient_fraction)


def estimate_key_value_bytes(experiment: Experiment, batch: Batch, mesh: sharding.AnyMesh) -> int:
    """Returns the peak bytes of the keys and values that a device of `mesh` gathers for `batch`.

    One block's have gradients. Under remat, only that block's are in memory.
    """

    def compute_loss(trainable: Any, frozen: Any, example: Any) -> Any:
        return experiment.loss(lora.merge_params(trainable, frozen), example)

    trainable, frozen = experiment.get_weight_shapes()
    abstract_mesh = sharding.make_abstract_mesh(mesh.axis_sizes, "TPU v5p")
    with jax.sharding.use_abstract_mesh(abstract_mesh):
        example = jax.eval_shape(experiment.prepare, frozen, batch, _make_abstract_keys(batch))
        forward = jax.make_jaxpr(compute_loss)(trainable, frozen, example)
    block_bytes = [_count_gathered_bytes(equation) for equation in forward.eqns]
    return max(block_bytes) + (max(block_bytes) if experiment.config.remat else sum(block_bytes))


def _count_gathered_bytes(equation: Any) -> int:
    """Returns the bytes on one device of the explicit all-gathers in `equation` and its calls."""
    if equation.primitive.name == "all_gather":
        return count_bytes([variable.aval for variable in equation.outvars])
    return sum(_count_gathered_bytes(e) for jaxpr in get_subjaxprs(equation) for e in jaxpr.eqns)


def _make_abstract_keys(batch: Batch) -> Any:
    """Returns the shape of one PRNG key for each sample of `batch`."""
    return jax.eval_shape(lambda: jax.random.split(jax.random.key(0), count_samples(batch)))
