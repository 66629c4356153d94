"""Cameras enter through attention: PRoPE (Li et al. 2025, arXiv 2507.10496).

cavia train --config=examples/prope.py
cavia generate photo.jpg --model runs/prope --code examples/prope.py --out out/prope

Each token has a matrix D: its camera's projection on half of a head's channels, and rotary
embeddings of its column and row on a quarter each. Attention between tokens i and j goes through
D_i·D_j⁻¹, in the scores and in the values, so the world frame cancels.
"""

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jax import Array
from ml_collections import ConfigDict

from cavia_jax.cameras.rays import compute_plucker_rays
from cavia_jax.configs import smoke
from cavia_jax.models.attention_processor import AttentionLayer, AttentionProcessor, VideoCameras
from cavia_jax.models.kernels.attention import compute_attention
from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions

ROTARY_BASE = 100.0


def compute_projections(cameras: VideoCameras) -> tuple[Array, Array]:
    """Returns each camera's world-to-image matrix [B, V, F, 4, 4], and its inverse."""
    centered = cameras.intrinsics.at[..., :2, 2].add(-0.5)
    lifted = jnp.zeros_like(cameras.camera_to_world).at[..., 3, 3].set(1)
    lifted = lifted.at[..., :3, :3].set(centered)
    projections = jnp.matmul(lifted, jnp.linalg.inv(cameras.camera_to_world), precision="highest")
    return projections, jnp.linalg.inv(projections)


def transform_heads(x: Array, matrices: Array, positions: Array) -> Array:
    """Multiplies `x` by D, from each token's camera `matrices` [4, 4] and `positions` [2]."""
    projective, rotary = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    projective = rearrange(projective, "... heads (n j) -> ... (heads n) j", j=4)
    projective = jnp.einsum("...ij,...nj->...ni", matrices, projective, precision="highest")

    real, imaginary = rearrange(rotary, "... (part xy n) -> part ... xy n", part=2, xy=2)
    frequencies = ROTARY_BASE ** -jnp.linspace(0, 1, real.shape[-1], endpoint=False)
    angles = positions[..., None, :, None] * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    halves = projective, jnp.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], -3)
    return jnp.concatenate([half.reshape(rotary.shape) for half in halves], -1).astype(x.dtype)


class ProjectiveAttention(AttentionProcessor):
    @nn.compact
    def __call__(self, query: Array, key: Array, value: Array, layer: AttentionLayer) -> Array:
        if query.shape[-1] % 8:
            raise ValueError(f"PRoPE needs a multiple of 8 channels a head, not {query.shape[-1]}.")
        projections, inverses = (
            layer.to_tokens(matrices[:, :, :, None, None])
            for matrices in compute_projections(layer.cameras)
        )
        cell_indices = jnp.moveaxis(jnp.indices(layer.grid[3:], jnp.float32), 0, -1)
        positions = layer.to_tokens(cell_indices[None, None, None])
        attended = compute_attention(
            transform_heads(query, projections.mT, -positions),
            transform_heads(key, inverses, -positions),
            transform_heads(value, inverses, -positions),
        )
        return transform_heads(attended, projections, positions)


class Prope(Model):
    attention_processor = ProjectiveAttention

    def predict(
        self, params: dict, latents: Array, noise_level: Array, conditions: Conditions
    ) -> Array:
        # The paper's "CamRay" input: rays in each camera's own axes, which tell nothing of poses.
        assert conditions.cameras
        rays = compute_plucker_rays(jnp.eye(4), conditions.cameras.intrinsics, *latents.shape[3:5])
        return super().predict(params, latents, noise_level, conditions._replace(rays=rays))


def get_config() -> ConfigDict:
    config = smoke.get_config()
    config.model_class = Prope
    return config
