"""Estimates a program's peak memory from its jaxpr, without compiling or allocating."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

# These primitives read and write whole arrays in memory. XLA fuses the others into them.
KERNEL_PRIMITIVES = (
    *("dot_general", "conv_general_dilated", "pallas_call", "scan", "while", "sort"),
    *("scatter", "scatter-add", "scatter-min", "scatter-max"),
)
# These return their input's buffer.
ALIASING_PRIMITIVES = ("reshape", "squeeze", "stop_gradient", "sharding_constraint", "copy")
# A sampler holds the noise, its three-part state before and after a step, and one denoiser output.
SAMPLER_LATENT_COPIES = 8


@dataclass(eq=False)
class _Value:
    """One array in the traced program."""

    size: float  # bytes; 0 for the program's inputs, which the caller counts
    is_materialized: bool = False


_Operation = tuple[Sequence[_Value], Sequence[_Value]]  # inputs, outputs


def trace_peak_bytes(function: Callable[..., Any], *inputs: Any) -> tuple[int, Any]:
    """Traces `function` on abstract `inputs`. Returns its peak bytes and its output's shapes."""
    traced = jax.jit(function).trace(*inputs)
    return estimate_peak_bytes(traced.jaxpr.jaxpr), traced.out_info


def count_bytes(tree: Any) -> int:
    """Returns the total size of the real or abstract arrays in `tree`."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def with_batch_size(tree: Any, batch_size: int) -> Any:
    """Returns abstract arrays like those in `tree`, with `batch_size` as their first axis."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((batch_size, *leaf.shape[1:]), leaf.dtype), tree
    )


def bound_peak_bytes(largest_element_count: int) -> int:
    """Returns a loose bound for a stage: eight float32 copies of its largest array, and 512 MiB."""
    return 2**29 + 8 * 4 * largest_element_count


def estimate_peak_bytes(jaxpr: Any, output_fraction: float = 1.0) -> int:
    """Simulates `jaxpr` in order, with each materialised array alive until its last use.

    Elementwise results are recomputed by each consumer and take no memory, unless several
    consumers would each read more bytes than the result has.

    Args:
        jaxpr: the program. Its inputs are not counted.
        output_fraction: the fraction of each output that stays on this device once it is complete.
    """
    operations: list[_Operation] = []
    program_outputs = _flatten_jaxpr(jaxpr, [_Value(0, True) for _ in jaxpr.invars], operations)
    consumer_counts = Counter(value for inputs, _ in operations for value in set(inputs))

    buffers: dict[_Value, set[_Value]] = {}  # the materialised arrays that each value reads
    allocation_times: dict[_Value, int] = {}
    last_use_times: dict[_Value, int] = {}
    for time, (inputs, outputs) in enumerate(operations):
        input_buffers = set().union(*(buffers.get(value, ()) for value in inputs))
        last_use_times |= dict.fromkeys(input_buffers, time)
        for value in outputs:
            if value.is_materialized or (
                consumer_counts[value] > 1 and sum(b.size for b in input_buffers) > value.size
            ):
                allocation_times[value] = time
                buffers[value] = {value}
            else:
                buffers[value] = input_buffers

    output_buffers = set().union(*(buffers.get(value, ()) for value in program_outputs))
    byte_changes = np.zeros(len(operations) + 1)
    for value, time in allocation_times.items():
        retained_fraction = output_fraction if value in output_buffers else 0
        byte_changes[time] += value.size
        byte_changes[last_use_times.get(value, time) + 1] -= value.size * (1 - retained_fraction)
    return int(byte_changes.cumsum().max())


def _flatten_jaxpr(
    jaxpr: Any, arguments: Sequence[_Value], operations: list[_Operation]
) -> list[_Value]:
    """Appends the equations of `jaxpr` to `operations`, inlining calls. Returns its outputs."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def get_values(variables: Sequence[Any]) -> list[_Value]:
        constant = _Value(0, True)
        return [values.get(v, constant) if isinstance(v, Var) else constant for v in variables]

    for equation in jaxpr.eqns:
        primitive = equation.primitive.name
        inputs = get_values(equation.invars)
        subjaxprs = [] if primitive == "pallas_call" else list(get_subjaxprs(equation))
        is_kernel = primitive in KERNEL_PRIMITIVES
        if is_kernel or equation.params.get("differentiated"):  # a remat saves its inputs
            for value in inputs:
                value.is_materialized = True
        if primitive in ALIASING_PRIMITIVES:
            outputs = inputs
        elif not is_kernel and len(subjaxprs) == 1:
            outputs = _flatten_jaxpr(subjaxprs[0], inputs, operations)
        else:
            is_materialized = is_kernel or primitive.startswith("reduce_")
            outputs = [
                _Value(v.aval.size * v.aval.dtype.itemsize, is_materialized)
                for v in equation.outvars
            ]
            operations.append((inputs, outputs))
            for body in subjaxprs:  # one loop iteration, with the loop's own arrays alive
                _flatten_jaxpr(body, [_Value(0, True) for _ in body.invars], operations)
                operations.append(([*inputs, *outputs], []))
        values |= zip(equation.outvars, outputs, strict=True)
    return get_values(jaxpr.outvars)


def get_subjaxprs(equation: Any) -> Iterator[Any]:
    """Yields the jaxprs that `equation` calls, such as a loop's body."""
    for value in equation.params.values():
        if hasattr(value, "eqns"):
            yield getattr(value, "jaxpr", value)
