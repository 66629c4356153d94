"""Layers shared by the networks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import reduce, repeat
from jaxtyping import Array, Bool, Float

from cavia_jax import sharding
from cavia_jax.models.attention_processor import AttentionLayer, AttentionProcessor
from cavia_jax.models.kernels.attention import compute_attention
from cavia_jax.models.kernels.convolution import convolve, upsample_and_convolve
from cavia_jax.models.kernels.matmul import project
from cavia_jax.models.tokens import flatten_pixels, unflatten_pixels

Video = Float[Array, "batch view frame height width _channel"]


def sample_normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Returns the values of `jax.random.normal`, which takes minutes to compile with many axes."""
    return jax.random.normal(key, (math.prod(shape),)).reshape(shape)


def make_kernel_init(fan_in: int, zero: bool = False) -> Callable[..., Array]:
    """Returns an initialiser of normal values with variance 1 / `fan_in`, or of zeros."""

    def init_kernel(key: Array, shape: tuple[int, ...]) -> Array:
        if isinstance(key, jax.core.Tracer):
            return sample_normal(key, shape) * fan_in**-0.5
        # Round the length up, since each one compiles again. A longer draw has the same prefix.
        count = math.prod(shape)
        padded_count = max(2**16, 1 << count.bit_length())
        values = np.asarray(sample_normal(key, (padded_count,)))
        return jax.device_put(values[:count].reshape(shape) * fan_in**-0.5)

    return nn.initializers.zeros if zero else init_kernel


def get_or_create_param(
    module: nn.Module, name: str, init: Callable[..., Array], shape: tuple[int, ...]
) -> Any:
    """Returns the weight `name` of `module`, and creates it with `init` when initialising.

    It replaces `module.param`, whose shape check traces `init` and doubles the time to trace SVD.
    Without a PRNG key a new weight is zero, which is fast when only the shapes are needed.
    """
    if module.is_initializing() and not module.has_rng("params"):
        module.put_variable("params", name, jnp.zeros(shape))
    value: Any = module.get_variable("params", name)
    if value is not None and value.shape == shape:
        return value
    return module.param(name, init, shape)


def _get_bias(module: nn.Module, features: int) -> Array:
    return get_or_create_param(module, "bias", nn.initializers.zeros, (features,))


def get_mix_logit(module: nn.Module) -> Array:
    """Returns the float32 logit [1] with which `module` blends its spatial and temporal paths."""
    return get_or_create_param(module, "mix", nn.initializers.zeros, (1,)).astype(jnp.float32)


def get_sinusoidal_embedding(
    positions: Float[Array, "*shape"], features: int
) -> Float[Array, "*shape features"]:
    """Embeds `positions` as cosines, then sines, in float32: bfloat16 is too coarse near 127."""
    half = features // 2
    frequencies = jnp.exp(-math.log(10_000) * jnp.arange(half, dtype=jnp.float32) / half)
    phases = positions[..., None].astype(jnp.float32) * frequencies
    return jnp.concatenate([jnp.cos(phases), jnp.sin(phases)], axis=-1)


class Dense(nn.Module):
    """A linear layer over the last axis."""

    features: int
    use_bias: bool = True
    zero_init: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        fan_in = x.shape[-1]
        init = make_kernel_init(fan_in, self.zero_init)
        kernel = get_or_create_param(self, "kernel", init, (fan_in, self.features))
        y = project(x, kernel.astype(x.dtype))
        if self.use_bias:
            y += _get_bias(self, self.features).astype(x.dtype)
        return y


class Mlp(nn.Module):
    """Two dense layers around a SiLU, for embeddings."""

    hidden_features: int
    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        hidden = nn.silu(Dense(self.hidden_features, name="hidden")(x))
        return Dense(self.features, name="out")(hidden)


class Conv(nn.Module):
    """Convolves [..., height, width, channel], by default zero-padded to keep the size."""

    features: int
    window: tuple[int, int] = (3, 3)
    stride: int = 1
    padding: tuple[int, int] | None = None  # before and after, on both axes
    use_bias: bool = True
    zero_init: bool = False
    upsample: bool = False  # repeat each pixel 2×2 first

    @nn.compact
    def __call__(self, x: Array) -> Array:
        # Kernels are stored as cuDNN reads them; Flax's order costs a transpose per call.
        shape = (self.features, *self.window, x.shape[-1])
        init = make_kernel_init(math.prod(shape[1:]), self.zero_init)
        kernel = get_or_create_param(self, "kernel", init, shape)
        if sharding.is_width_sharded(x):  # with both operands sharded, XLA's result can be wrong
            kernel = jax.lax.with_sharding_constraint(kernel, jax.P())
        padding = [self.padding or (side // 2, side // 2) for side in self.window]
        images = x.reshape(-1, *x.shape[-3:])
        if self.upsample:
            y = upsample_and_convolve(images, kernel.astype(x.dtype))
        else:
            y = convolve(images, kernel.astype(x.dtype), self.stride, padding)
        if self.use_bias:
            y += _get_bias(self, self.features).astype(x.dtype)
        return y.reshape(*x.shape[:-3], *y.shape[1:])


# Recomputed for the gradient: keeping its float32 intermediates costs more than the arithmetic.
@partial(jax.checkpoint, static_argnums=3)
def _scale_and_shift(x: Array, gain: Array, offset: Array, silu: bool) -> Array:
    y = x.astype(jnp.float32) * gain + offset
    return (nn.silu(y) if silu else y).astype(x.dtype)


class GroupNorm(nn.Module):
    """Normalises each [height, width, channel] image, optionally followed by a SiLU."""

    epsilon: float
    groups: int = 32
    silu: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        channels = x.shape[-1]
        scale = get_or_create_param(self, "scale", nn.initializers.ones, (channels,))
        bias = _get_bias(self, channels)

        def average_groups(values: Array) -> Array:
            # Per channel first: that pass over the activations needs no reshape.
            per_channel = values.mean(axis=(-3, -2), keepdims=True)
            per_group = reduce(per_channel, "... (g c) -> ... g", "mean", g=self.groups)
            return repeat(per_group, "... g -> ... (g c)", c=channels // self.groups)

        x_float32 = x.astype(jnp.float32)
        mean = average_groups(x_float32)
        variance = jnp.maximum(average_groups(x_float32 * x_float32) - mean * mean, 0)
        gain = scale * jax.lax.rsqrt(variance + self.epsilon)
        return _scale_and_shift(x, gain, bias - mean * gain, self.silu)


class LayerNorm(nn.Module):
    """Normalises the last axis, in float32."""

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = get_or_create_param(self, "scale", nn.initializers.ones, x.shape[-1:])
        bias = _get_bias(self, x.shape[-1])

        @jax.checkpoint  # for the same reason as _scale_and_shift
        def normalize(x: Array, scale: Array, bias: Array) -> Array:
            standardized = jax.nn.standardize(x.astype(jnp.float32), epsilon=self.epsilon)
            return (standardized * scale + bias).astype(x.dtype)

        return normalize(x, scale, bias)


class SelfAttention(nn.Module):
    """Attention among the tokens of the second-to-last axis."""

    heads: int
    qkv_bias: bool = False
    processor_class: type[AttentionProcessor] | None = None  # it needs `layer`

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "*rows tokens width"],
        key_mask: Bool[Array, "*rows tokens"] | None = None,
        layer: AttentionLayer | None = None,
    ) -> Float[Array, "*rows tokens width"]:
        width = x.shape[-1]
        query, key, value = (
            Dense(width, self.qkv_bias, name=name)(x).reshape(*x.shape[:-1], self.heads, -1)
            for name in ("query", "key", "value")
        )
        if self.processor_class and layer:
            processor = self.processor_class(name="processor")
            attended = processor(query, key, value, layer).astype(x.dtype)
        else:
            attended = compute_attention(query, key, value, key_mask)
        return Dense(width, name="out")(attended.reshape(x.shape))


class ResidualBranch(nn.Module):
    """Norm, SiLU and convolution, twice, with an optional embedding added between."""

    features: int
    epsilon: float
    groups: int = 32
    window: tuple[int, int] = (3, 3)

    @nn.compact
    def __call__(self, x: Array, embedding: Array | None = None) -> Array:
        norm = partial(GroupNorm, self.epsilon, self.groups, silu=True)
        x = Conv(self.features, self.window, name="conv1")(norm(name="norm1")(x))
        if embedding is not None:
            shift = Dense(self.features, name="embedding")(nn.silu(embedding))
            x += jnp.expand_dims(shift, range(1, x.ndim - 1))
        return Conv(self.features, self.window, zero_init=True, name="conv2")(norm(name="norm2")(x))


class ResBlock(nn.Module):
    """A 2D ResNet block and, if `temporal` is set, a second one along time that is blended in."""

    features: int
    epsilon: float
    groups: int = 32
    temporal: bool = True
    temporal_epsilon: float = 1e-5
    mix_weighs_temporal: bool = False  # the decoder's convention; the UNet's is the opposite

    @nn.compact
    def __call__(self, x: Array, embedding: Array | None = None) -> Array:
        branch = partial(ResidualBranch, self.features, groups=self.groups)
        residual = branch(self.epsilon, name="spatial")(x, embedding)
        if x.shape[-1] != self.features:
            x = Dense(self.features, name="shortcut")(x)
        x += residual
        if not self.temporal:
            return x
        temporal_branch = branch(self.temporal_epsilon, window=(3, 1), name="temporal")
        residual = temporal_branch(flatten_pixels(x), embedding)
        # a·x + (1 − a)·(x + residual) is x + (1 − a)·residual.
        mix_logit = get_mix_logit(self)
        temporal_weight = nn.sigmoid(mix_logit if self.mix_weighs_temporal else -mix_logit)
        return (x + temporal_weight * unflatten_pixels(residual, x)).astype(x.dtype)
