"""CLIP's image encoder, with the resize that SVD puts before it."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from jaxtyping import Array, Float

from cavia_jax.models.blocks import BlockCaller
from cavia_jax.models.config import ClipConfig
from cavia_jax.models.layers import Dense, LayerNorm, SelfAttention, get_or_create_param

MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)
STD = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)


def preprocess_images(
    pixels: Float[Array, "batch height width 3"], side: int
) -> Float[Array, "batch side side 3"]:
    """Resizes `pixels` in [-1, 1] to `side` × `side`, without cropping, and normalises them."""
    row_matrix, column_matrix = (
        _make_bicubic_matrix(length, side) @ _make_blur_matrix(length, side)
        for length in pixels.shape[1:3]
    )
    resized = jnp.einsum("yh,bhwc,xw->byxc", row_matrix, pixels, column_matrix, precision="highest")
    return ((resized + 1) / 2 - MEAN) / STD


def _make_blur_matrix(length: int, target: int) -> np.ndarray:
    """Returns the [length, length] reflect-padded Gaussian blur for a resize to `target`."""
    sigma = max((length / target - 1) / 2, 0.001)
    radius = int(max(4 * sigma, 3)) // 2
    taps = np.exp(-(np.arange(-radius, radius + 1) ** 2) / (2 * sigma**2))
    padded = np.pad(np.eye(length), ((radius, radius), (0, 0)), mode="reflect")
    return np.lib.stride_tricks.sliding_window_view(padded, len(taps), 0) @ (taps / taps.sum())


def _make_bicubic_matrix(length: int, target: int, a: float = -0.75) -> np.ndarray:
    """Returns the [target, length] matrix of PyTorch's bicubic resize with aligned corners.

    `a` is the parameter of Keys' cubic kernel. jax.image.resize has another, and aligns centres.
    """
    positions = np.linspace(0, length - 1, target)[:, None]
    neighbors = np.floor(positions).astype(int) + np.arange(-1, 3)
    d = np.abs(positions - neighbors)
    inner_weights = ((a + 2) * d - (a + 3)) * d * d + 1
    outer_weights = a * (((d - 5) * d + 8) * d - 4)
    weights = np.where(d <= 1, inner_weights, outer_weights)
    matrix = np.zeros((target, length))
    np.add.at(matrix, (np.arange(target)[:, None], neighbors.clip(0, length - 1)), weights)
    return matrix


class ClipLayer(nn.Module):
    """A pre-norm transformer layer: self-attention, then an MLP."""

    config: ClipConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config = self.config
        x += SelfAttention(config.heads, True, name="attention")(LayerNorm(name="norm1")(x))
        h = Dense(config.mlp_width, name="hidden")(LayerNorm(name="norm2")(x))
        h = h * nn.sigmoid(1.702 * h) if config.quick_gelu else nn.gelu(h, approximate=False)
        return x + Dense(config.width, name="out")(h)


class ClipEncoder(nn.Module):
    """Maps preprocessed images to their projected class token, which is not normalised."""

    config: ClipConfig

    @nn.compact
    def __call__(self, images: Float[Array, "batch side side 3"]) -> Float[Array, "batch context"]:
        config = self.config
        init = nn.initializers.normal(0.02)
        patches = rearrange(
            images, "b (h p) (w q) c -> b (h w) (c p q)", p=config.patch_size, q=config.patch_size
        )
        x = Dense(config.width, use_bias=False, name="patches")(patches)
        token = get_or_create_param(self, "class_token", init, (config.width,)).astype(x.dtype)
        x = jnp.concatenate([repeat(token, "c -> b 1 c", b=len(x)), x], axis=1)
        x += get_or_create_param(self, "positions", init, x.shape[1:]).astype(x.dtype)
        x = LayerNorm(name="norm_in")(x)
        call_block = BlockCaller(self)
        for index in range(config.layers):
            x = call_block(f"layer_{index}", ClipLayer(config, parent=None), x)
        pooled = LayerNorm(name="norm_out")(x[:, 0])
        return Dense(config.projection_width, use_bias=False, name="projection")(pooled)
