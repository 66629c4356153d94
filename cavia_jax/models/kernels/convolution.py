"""2D convolution, in the form that each back end runs fastest."""

import itertools
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from jaxtyping import Array, Float

from cavia_jax import runtime
from cavia_jax.models.kernels.matmul import sum_outer_products

Images = Float[Array, "image height width inputs"]
Kernel = Float[Array, "outputs rows columns inputs"]
Padding = Sequence[tuple[int, int]]  # before and after, for each axis

# XLA's CPU convolution is 30 times slower on an image that is smaller than the window.
MAX_MATMUL_SIDE = 4

# For an even and an odd row of the upsampled image: the kernel rows that read each source row.
_TAP_TO_PIXEL = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]])


def convolve(x: Images, kernel: Kernel, stride: int, padding: Padding) -> Array:
    """Convolves `x` with `kernel`, after zero `padding`. `stride` applies to both axes."""
    if runtime.get_platform() == "cpu" and min(x.shape[1:3]) <= MAX_MATMUL_SIDE:
        return _convolve_as_matmul(x, kernel, stride, padding)
    keeps_size = stride == 1 and tuple(sum(ends) + 1 for ends in padding) == kernel.shape[1:3]
    if runtime.is_single_cpu_device() and keeps_size:
        return _convolve_same_on_cpu(x, kernel, tuple(padding))
    return _convolve_with_xla(x, kernel, stride, padding)


def upsample_and_convolve(x: Images, kernel: Float[Array, "outputs 3 3 inputs"]) -> Array:
    """Repeats each pixel of `x` 2×2, and convolves the result with padding that keeps its size."""
    if not runtime.is_single_cpu_device():
        return convolve(repeat(x, "n h w c -> n (h 2) (w 2) c"), kernel, 1, [(1, 1)] * 2)
    # A window then covers only 2×2 distinct pixels, which saves five products in nine.
    tap_to_pixel = _TAP_TO_PIXEL.astype(kernel.dtype)
    kernels = jnp.einsum("pra,qcb,oabi->pqorci", tap_to_pixel, tap_to_pixel, kernel)
    phases = [convolve(x, kernels[p, q], 1, [(1 - p, p), (1 - q, q)]) for p, q in np.ndindex(2, 2)]
    return rearrange(phases, "(p q) n h w c -> n (h p) (w q) c", p=2)


def _convolve_with_xla(x: Images, kernel: Kernel, stride: int, padding: Padding) -> Array:
    order = "OHWI"
    if runtime.get_platform() == "cpu":
        # Inside a loop, XLA's CPU back end runs any other order tens of times slower.
        order, kernel = "HWIO", jnp.moveaxis(kernel, 0, -1)
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", order, "NHWC")
    )


def _convolve_as_matmul(x: Images, kernel: Kernel, stride: int, padding: Padding) -> Array:
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    (height, width), (rows, columns) = x.shape[1:3], kernel.shape[1:3]
    taps = [
        x[:, i : i + height - rows + 1 : stride, j : j + width - columns + 1 : stride]
        for i, j in itertools.product(range(rows), range(columns))
    ]
    return jnp.einsum("nhwk,ok->nhwo", jnp.concatenate(taps, -1), kernel.reshape(len(kernel), -1))


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_same_on_cpu(x: Array, kernel: Array, padding: Padding) -> Array:
    return _convolve_with_xla(x, kernel, 1, padding)


def _convolve_same_fwd(
    x: Array, kernel: Array, padding: Padding
) -> tuple[Array, tuple[Array, Array]]:
    return _convolve_same_on_cpu(x, kernel, padding), (x, kernel)


def _convolve_same_bwd(
    padding: Padding, residuals: tuple[Array, Array], grad: Array
) -> tuple[Array, Array]:
    """Computes the kernel's gradient as one matmul, twice as fast as XLA's convolution for it."""
    x, kernel = residuals
    (above, below), (left, right) = padding
    [x_grad] = jax.linear_transpose(lambda x: _convolve_with_xla(x, kernel, 1, padding), x)(grad)
    rows = _get_shifted_copies(x, 1, above, below)
    columns = _get_shifted_copies(grad, 2, right, left)[::-1]
    products = sum_outer_products(jnp.concatenate(columns, -1), jnp.concatenate(rows, -1))
    kernel_grad = rearrange(products, "(c o) (r i) -> o r c i", c=len(columns), r=len(rows))
    return x_grad, kernel_grad.astype(kernel.dtype)


def _get_shifted_copies(images: Array, axis: int, before: int, after: int) -> list[Array]:
    """Returns `images` shifted along `axis` by each offset from -`before` to `after`."""
    padded = jnp.pad(images, [(before, after) if i == axis else (0, 0) for i in range(4)])
    starts = range(before + after + 1)
    return [jax.lax.slice_in_dim(padded, i, i + images.shape[axis], axis=axis) for i in starts]


_convolve_same_on_cpu.defvjp(_convolve_same_fwd, _convolve_same_bwd)
