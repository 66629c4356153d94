"""GEGLU, or value(x) × GELU(gate(x)), as one kernel on the GPUs where that has been tested.

As two matmuls and an elementwise pass, it writes and reads back the widest activations of
the network. The kernel keeps them in registers.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cavia_jax import runtime, sharding
from cavia_jax.models.kernels.matmul import project

Weights = tuple[Array, Array, Array, Array]  # value kernel, gate kernel, value bias, gate bias

# One program's tile: the fastest of 13 on an H100, at each of SVD's widths.
TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 128, 64, 64

# log₂ Φ(−t) as a polynomial in t ≥ 0. The GELU from it is within 1e-6 of the one from erf.
_LOG2_TAIL = (-0.000484587227, 0.00717204382, -0.0520736782, -0.459683691, -1.1509556, -1.00000733)


def compute_geglu(x: Array, weights: Weights) -> Array:
    """Maps `x` [..., width] to [..., features], with the fused kernel where that applies."""
    fits_kernel = x.shape[-1] % TILE_DEPTH == 0 and x.dtype == jnp.bfloat16
    if fits_kernel and runtime.get_cuda_capability() == 9:
        return compute_fused_geglu(x, weights)
    return compute_unfused_geglu(x, weights)


def compute_unfused_geglu(x: Array, weights: Weights) -> Array:
    value_kernel, gate_kernel, value_bias, gate_bias = weights
    return _apply_gate(project(x, value_kernel) + value_bias, project(x, gate_kernel) + gate_bias)


@jax.checkpoint  # saves the two half-precision inputs, and not the GELU's intermediates
def _apply_gate(value: Array, gate: Array) -> Array:
    gate = gate.astype(jnp.float32)
    return (value * gate * 0.5 * (1 + jax.lax.erf(gate * 0.5**0.5))).astype(value.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def compute_fused_geglu(x: Array, weights: Weights, interpret: bool = False) -> Array:
    """Runs the Pallas kernel, in the interpreter if `interpret` is set."""
    return sharding.run_per_shard(partial(_call_kernel, interpret), [x], weights)


# The gradient needs the value and the gate written out, and then fusing gains nothing.
compute_fused_geglu.defvjp(
    lambda x, weights, interpret: jax.vjp(compute_unfused_geglu, x, weights),
    lambda interpret, vjp, grad: vjp(grad),
)


@partial(jax.jit, static_argnums=0)
def _call_kernel(interpret: bool, x: Array, *weights: Array) -> Array:
    """Runs the fused GEGLU on `x`. `weights` are the value and gate kernels, then their biases."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton

    width, features = weights[0].shape
    rows = x.size // width
    tokens = jnp.pad(x.reshape(rows, width), ((0, -rows % TILE_ROWS), (0, 0)))

    def kernel(*refs: Any) -> None:
        x, value_kernel, gate_kernel, value_bias, gate_bias, out = refs

        def accumulate(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            depth_slice = pl.ds(index * TILE_DEPTH, TILE_DEPTH)
            dot = partial(jnp.dot, x[:, depth_slice], preferred_element_type=jnp.float32)
            return sums[0] + dot(value_kernel[depth_slice, :]), sums[1] + dot(
                gate_kernel[depth_slice, :]
            )

        zeros = jnp.zeros((TILE_ROWS, TILE_COLUMNS), jnp.float32)
        value, gate = jax.lax.fori_loop(0, width // TILE_DEPTH, accumulate, (zeros, zeros))
        value, gate = value + value_bias[...][None], gate + gate_bias[...][None]
        abs_gate = jnp.abs(gate)
        log_tail: Any = _LOG2_TAIL[0]
        for coefficient in _LOG2_TAIL[1:]:
            log_tail = log_tail * abs_gate + coefficient
        gelu = jnp.maximum(gate, 0) - abs_gate * jnp.exp2(log_tail)
        out[...] = (value * gelu).astype(out.dtype)

    kernel_spec = pl.BlockSpec((width, TILE_COLUMNS), lambda column, row: (0, column))
    bias_spec = pl.BlockSpec((TILE_COLUMNS,), lambda column, row: (column,))
    input_spec = pl.BlockSpec((TILE_ROWS, width), lambda column, row: (row, 0))
    result = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(tokens), features), x.dtype),
        # Columns vary fastest, so that neighbouring programs share their rows in the cache.
        grid=(features // TILE_COLUMNS, len(tokens) // TILE_ROWS),
        in_specs=[input_spec, kernel_spec, kernel_spec, bias_spec, bias_spec],
        out_specs=pl.BlockSpec((TILE_ROWS, TILE_COLUMNS), lambda column, row: (row, column)),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="geglu",
    )(tokens, *weights)
    return result[:rows].reshape(*x.shape[:-1], features)
