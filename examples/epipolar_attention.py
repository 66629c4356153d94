"""A mask with weights of its own: across views, a token attends along its epipolar lines.

cavia train --config=examples/epipolar_attention.py

The views of one moment see one rigid scene, even if it moves. Each head blends the masked attention
in through a gate that starts at zero, so a pretrained model is unchanged at step 0.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from cavia_jax.cameras.rays import compute_plucker_rays
from cavia_jax.configs import smoke
from cavia_jax.models.attention_processor import AttentionLayer, AttentionProcessor
from cavia_jax.models.kernels.attention import compute_attention
from cavia_jax.models.model import Model

MAX_DISTANCE_CELLS = 1.5  # both tokens' centres may be half a diagonal from the true match


def compute_epipolar_mask(layer: AttentionLayer) -> Array:
    """Returns [*rows, queries, keys]: whether two tokens' rays lie in about one plane."""
    poses, intrinsics = layer.cameras
    height, width = layer.grid[3:]
    rays = layer.to_tokens(compute_plucker_rays(poses, intrinsics, height, width))
    origins = layer.to_tokens(poses[:, :, :, None, None, :3, 3])
    cell_angles = layer.to_tokens(1 / (width * intrinsics[:, :, :, None, None, 0, 0]))

    # The baseline and the query's ray span the epipolar plane. Tokens of one camera have no
    # baseline, so they all pass.
    query_rays, key_rays = rays[..., :, None, :3], rays[..., None, :, :3]
    baselines = origins[..., None, :, :] - origins[..., :, None, :]
    normals = jnp.cross(baselines, query_rays)
    distances = jnp.abs(jnp.vecdot(normals, key_rays, precision="highest"))
    query_scales = jnp.linalg.norm(jnp.cross(baselines, key_rays), axis=-1)
    tolerances = (
        jnp.linalg.norm(normals, axis=-1) * cell_angles[..., None, :]
        + query_scales * cell_angles[..., :, None]
    )
    return distances <= MAX_DISTANCE_CELLS / 2 * tolerances


class GatedEpipolarAttention(AttentionProcessor):
    @nn.compact
    def __call__(self, query: Array, key: Array, value: Array, layer: AttentionLayer) -> Array:
        attended = compute_attention(query, key, value)
        if layer.temporal:  # between moments, a moving point leaves its epipolar line
            return attended
        gate = self.param("gate", nn.initializers.zeros, (query.shape[-2], 1))
        masked = compute_attention(query, key, value, mask=compute_epipolar_mask(layer))
        return attended + gate * (masked - attended)


class Epipolar(Model):
    attention_processor = GatedEpipolarAttention


def get_config() -> ConfigDict:
    config = smoke.get_config()
    config.model_class = Epipolar
    return config
