"""Compiles a model's sampling programs once each, and runs the decoder's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cavia_jax import runtime, sharding
from cavia_jax.errors import CaviaError
from cavia_jax.models.codec import LatentModel, Params, to_uint8


def get_jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` under a cached `jax.jit`, with its first argument (the model) static."""
    # The options are part of the cache key, as they differ under an abstract TPU mesh.
    return _jit_with_options(function, **runtime.get_compiler_options())


@functools.cache
def _jit_with_options(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=0, compiler_options=options)


def decode_frames(model: LatentModel, params: Params, latents: Array) -> np.ndarray:
    """Decodes scaled `latents` [B, V, F, h, w, c] to uint8 [B, V, F, H, W, 3], view by view.

    Raises:
        CaviaError: if a decoded pixel is NaN or infinite.
    """
    frames, is_finite = get_jitted(_decode_latents)(model, params, latents)
    if not is_finite:
        raise CaviaError(
            "The model's output is not finite. Its weights may be corrupt; "
            "if they are not, try dtype float32 or less guidance."
        )
    return np.asarray(frames)


def _decode_latents(model: LatentModel, params: Params, latents: Array) -> tuple[Array, Array]:
    """Returns the uint8 frames, replicated on every process, and whether all were finite."""
    params = sharding.gather(params, model.dtype)

    def decode_views(views: Array) -> tuple[Array, Array]:
        pixels = model.decode(params, sharding.constrain_activations(views))
        return to_uint8(pixels), jnp.isfinite(pixels).all()

    # Each iteration decodes one view on each group of devices that shard a frame.
    mesh = jax.sharding.get_abstract_mesh()
    parallel_views = math.gcd(len(latents), mesh.size // mesh.shape.get("spatial", 1) or 1)
    chunks = latents.reshape(parallel_views, -1, 1, *latents.shape[2:]).swapaxes(0, 1)
    frames, is_finite = jax.lax.map(decode_views, chunks)
    frames = frames.swapaxes(0, 1).reshape(*latents.shape[:2], *frames.shape[3:])
    return sharding.gather(frames, frames.dtype), is_finite.all()
