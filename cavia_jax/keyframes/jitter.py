"""Colour jitter, as torchvision defines it: four changes of random size, in a random order."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Image = Float[Array, "height width 3"]  # from 0 to 1

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class Jitter:
    """Draws the first three factors from 1 ± their value, and a hue rotation of ± `hue` turns.

    Args:
        brightness, contrast, saturation, hue: the strength of that jitter, as in torchvision.
        share: the fraction of samples that are jittered.
    """

    brightness: float = 0.75
    contrast: float = 0.5
    saturation: float = 0.6
    hue: float = 0.5
    share: float = 1.0  # of the samples

    def __call__(self, key: Array, images: Float[Array, "frame height width 3"]) -> Array:
        """With probability `share`, jitters each of one sample's `images` independently."""
        amount_draws, order_draws, apply_draws = jax.random.uniform(key, (3, len(images), 4))
        max_amounts = np.array([self.brightness, self.contrast, self.saturation, self.hue])
        jittered = jax.vmap(apply_color_adjustments)(
            images, (2 * amount_draws - 1) * max_amounts, order_draws.argsort()
        )
        return jnp.where(apply_draws[0, 0] < self.share, jittered, images)


def apply_color_adjustments(image: Image, amounts: Float[Array, " 4"], order: Array) -> Image:
    """Changes brightness (0), contrast (1), saturation (2) and hue (3) by `amounts`, in `order`."""

    def apply_operation(image: Array, operation: Array) -> tuple[Array, None]:
        gray = jnp.sum(image * LUMA_WEIGHTS, axis=-1, keepdims=True)
        neutral = jnp.select([operation == 1, operation == 2], [gray.mean(), gray], 0.0)
        blended = jnp.clip(image + amounts[operation] * (image - neutral), 0, 1)
        return jnp.where(operation == 3, _rotate_hue(image, amounts[3]), blended), None

    return jax.lax.scan(apply_operation, image, order)[0]


def _rotate_hue(image: Image, rotation: Array) -> Image:
    """Rotates the HSV hue by `rotation` turns, keeping each pixel's maximum and minimum channel."""
    red, green, blue = jnp.unstack(image, axis=-1)
    max_channel = jnp.maximum(jnp.maximum(red, green), blue)
    chroma = max_channel - jnp.minimum(jnp.minimum(red, green), blue)
    hue_sextants = jnp.select(
        [max_channel == red, max_channel == green],
        [green - blue, blue - red + 2 * chroma],
        red - green + 4 * chroma,
    ) / jnp.maximum(chroma, 1e-12)
    distance = (hue_sextants[..., None] + 6 * rotation + np.array([5, 3, 1])) % 6
    return max_channel[..., None] - chroma[..., None] * jnp.clip(
        jnp.minimum(distance, 4 - distance), 0, 1
    )
