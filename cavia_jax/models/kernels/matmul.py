"""A dense layer's product, with the weight gradient that each back end runs fastest."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cavia_jax import runtime


def project(x: Float[Array, "*rows inputs"], kernel: Float[Array, "inputs outputs"]) -> Array:
    """Returns `x` · `kernel`."""
    return _project_on_cpu(x, kernel) if runtime.is_single_cpu_device() else jnp.dot(x, kernel)


def sum_outer_products(left: Float[Array, "*rows a"], right: Float[Array, "*rows b"]) -> Array:
    """Returns `left`ᵀ · `right` [a, b] in float32, summed over all the rows.

    The transpose is materialised, because a CPU runs a matmul that includes it at half speed.
    """
    if left.shape[-1] > right.shape[-1]:  # so that the narrower one is copied
        return sum_outer_products(right, left).T
    transposed = jax.lax.optimization_barrier(left.reshape(-1, left.shape[-1]).T)
    return jnp.dot(
        transposed, right.reshape(-1, right.shape[-1]), preferred_element_type=jnp.float32
    )


@jax.custom_vjp
def _project_on_cpu(x: Array, kernel: Array) -> Array:
    return jnp.dot(x, kernel)


def _project_bwd(residuals: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    return jnp.dot(grad, kernel.T), sum_outer_products(x, grad).astype(kernel.dtype)


_project_on_cpu.defvjp(lambda x, kernel: (jnp.dot(x, kernel), (x, kernel)), _project_bwd)
