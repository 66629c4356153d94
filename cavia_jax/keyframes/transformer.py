"""The diffusion transformer: every patch of every frame attends to every other."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Bool, Float, Int

from cavia_jax import sharding
from cavia_jax.keyframes.model_config import TransformerConfig
from cavia_jax.models.blocks import get_remat_policy
from cavia_jax.models.config import Remat
from cavia_jax.models.kernels.attention import compute_attention
from cavia_jax.models.layers import Dense, Mlp, get_sinusoidal_embedding
from cavia_jax.models.transformer import GEGLU

Patches = Float[Array, "batch frame row column values"]
PatchFlags = Bool[Array, "batch frame row column"]
Tokens = Float[Array, "batch tokens width"]

SINUSOID_FEATURES = 64  # for each of timestep, frame index, row and column
ROTARY_RATES = ((0.2, 0.01), (1.6, 0.04), (1.6, 0.04))  # radians for each frame, row and column


class Conditions(NamedTuple):
    """The transformer's inputs besides the noisy patches and their timestep."""

    patches: Patches  # they replace the noisy ones where `given`
    given: PatchFlags
    timestep: Float[Array, " batch"]  # of the given patches
    indices: Int[Array, "batch frame"]  # each frame's index in the video
    lighting: Float[Array, "batch frame features"]
    present: PatchFlags | None = None  # the other tokens affect nothing


class _Context(NamedTuple):
    """The inputs that all blocks share."""

    timesteps: Float[Array, "batch 2 width"]  # embedded: the noisy tokens', then the given ones'
    given: Bool[Array, "batch tokens"]
    present: Bool[Array, "batch tokens"] | None
    angles: Float[Array, "batch tokens 1 pairs"]


class Transformer(nn.Module):
    """Maps noisy patches to a prediction, for any number, size and order of frames."""

    config: TransformerConfig
    remat: Remat = False

    @nn.compact
    def __call__(
        self, noisy: Patches, timestep: Float[Array, " batch"], conditions: Conditions
    ) -> Patches:
        config, dtype, present = self.config, noisy.dtype, conditions.present
        patches = jnp.where(conditions.given[..., None], conditions.patches.astype(dtype), noisy)
        if present is not None:
            patches = jnp.where(present[..., None], patches, 0)

        def embed(name: str, features: Array) -> Array:
            return Dense(config.width, name=name)(features.astype(dtype))

        row, column = jnp.indices(noisy.shape[2:4])
        # Tripled, so that the highest frequency advances by almost π from one patch to the next.
        position = jnp.concatenate(
            [
                get_sinusoidal_embedding(3.0 * coordinate, SINUSOID_FEATURES)
                for coordinate in (row, column)
            ],
            axis=-1,
        )
        per_frame = embed(
            "index",
            get_sinusoidal_embedding(conditions.indices.astype(jnp.float32), SINUSOID_FEATURES),
        )
        per_frame += embed("lighting", conditions.lighting)
        x = embed("patches", patches) + embed("position", position) + per_frame[:, :, None, None]

        timesteps = get_sinusoidal_embedding(
            jnp.stack([timestep, conditions.timestep], axis=1), SINUSOID_FEATURES
        )
        angles = _compute_rotary_angles(
            conditions.indices, row, column, config.width // config.heads // 2
        )
        context = _Context(
            nn.silu(Mlp(config.width, config.width, name="timestep")(timesteps.astype(dtype))),
            _flatten_tokens(conditions.given),
            None if present is None else _flatten_tokens(present),
            _flatten_tokens(angles)[:, :, None],
        )
        block = nn.remat(Block, policy=get_remat_policy(self.remat)) if self.remat else Block
        x = _flatten_tokens(x)
        for index in range(config.depth):
            x = block(config, name=f"block_{index}")(sharding.constrain_activations(x), context)
        x = TimestepNorm(name="norm")(x, context)
        return Dense(noisy.shape[-1], zero_init=True, name="out")(x).reshape(noisy.shape)


class Block(nn.Module):
    """Self-attention and a gated feed-forward, each with a pre-norm and a residual connection."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: Tokens, context: _Context) -> Tokens:
        h = TimestepNorm(name="attention_norm")(x, context)
        x += RotaryAttention(self.config.heads, name="attention")(h, context)
        h = TimestepNorm(name="feed_norm")(x, context)
        h = GEGLU(self.config.feed_width, name="hidden")(h)
        return x + Dense(self.config.width, zero_init=True, name="out")(h)


class TimestepNorm(nn.Module):
    """An RMS norm whose gain comes from each token's own timestep."""

    @nn.compact
    def __call__(self, x: Tokens, context: _Context) -> Tokens:
        # A sample has two timesteps, so choosing is cheaper than projecting for each token.
        gains = Dense(x.shape[-1], zero_init=True, name="gain")(context.timesteps)
        gain = 1 + jnp.where(context.given[..., None], gains[:, 1:], gains[:, :1]).astype(
            jnp.float32
        )
        x_float32 = x.astype(jnp.float32)
        normalized = x_float32 * jax.lax.rsqrt(
            jnp.mean(x_float32 * x_float32, axis=-1, keepdims=True) + 1e-6
        )
        return (normalized * gain).astype(x.dtype)


class RotaryAttention(nn.Module):
    """Self-attention with rotary position embeddings over frame, row and column."""

    heads: int

    @nn.compact
    def __call__(self, x: Tokens, context: _Context) -> Tokens:
        width, cos, sin = x.shape[-1], jnp.cos(context.angles), jnp.sin(context.angles)
        query, key, value = (
            Dense(width, name=name)(x).reshape(*x.shape[:-1], self.heads, -1)
            for name in ("query", "key", "value")
        )

        def apply_rotary_embedding(heads: Array) -> Array:
            a, b = jnp.split(heads, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)

        attended = compute_attention(
            apply_rotary_embedding(query), apply_rotary_embedding(key), value, context.present
        )
        return Dense(width, zero_init=True, name="out")(attended.reshape(x.shape))


def _compute_rotary_angles(indices: Array, row: Array, column: Array, pair_count: int) -> Array:
    """Returns angles [batch, frame, row, column, pair_count], from each token's three coordinates.

    A quarter of the pairs encode the frame `indices`, and the rest `row` and `column`.
    """
    frame_pairs, row_pairs = pair_count // 4, 3 * pair_count // 8
    counts = (frame_pairs, row_pairs, pair_count - frame_pairs - row_pairs)
    positions = jnp.broadcast_arrays(indices[:, :, None, None], row, column)
    return jnp.concatenate(
        [
            position[..., None] * np.geomspace(*rates, count, endpoint=False, dtype=np.float32)
            for position, rates, count in zip(positions, ROTARY_RATES, counts, strict=True)
        ],
        axis=-1,
    )


def _flatten_tokens(per_patch: Array) -> Array:
    """Merges the frame, row and column axes of `per_patch` into one token axis."""
    return rearrange(per_patch, "b f r c ... -> b (f r c) ...")
