"""The extension point of the UNet's self-attention."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from cavia_jax.models.kernels.attention import compute_attention


class VideoCameras(NamedTuple):
    """The camera of every frame in a batch."""

    camera_to_world: Float[Array, "batch view frame 4 4"]
    intrinsics: Float[Array, "batch view frame 3 3"]  # in fractions of the width and height


class AttentionLayer(NamedTuple):
    """What an `AttentionProcessor` knows of its layer.

    Attributes:
        grouping: an einops pattern of the axes b, v, f, h, w and c. The tokens in its last
            brackets attend to each other, and their order may depend on the mesh.
        grid: the sizes of the batch, view, frame, height and width axes at this layer.
        temporal: True in the layers that attend across frames, and False in those that attend
            within a frame, or across the views of one moment.
        cameras: `camera_to_world` [B, V, F, 4, 4] and normalised `intrinsics` [B, V, F, 3, 3].
    """

    grouping: str
    grid: tuple[int, ...]
    temporal: bool
    cameras: VideoCameras

    def to_tokens(self, values: Array) -> Array:
        """Arranges per-cell values as the layer's tokens are.

        Args:
            values: [B, V, F, h, w, ...], where any of the first five axes may have length 1.

        Returns:
            [*rows, tokens, ...], with the leading axes of the query.
        """
        value_shape = values.shape[5:]
        cells = jnp.broadcast_to(values, (*self.grid, *value_shape)).reshape(*self.grid, -1)
        tokens = rearrange(cells, f"b v f h w c -> {self.grouping}")
        return tokens.reshape(*tokens.shape[:-1], *value_shape)


class AttentionProcessor(nn.Module):
    """Computes a layer's attention from its projections. Name a subclass in a `Model` subclass.

    Each layer has its own instance, whose weights come from `self.param` or from submodules.
    """

    @nn.compact
    def __call__(self, query: Array, key: Array, value: Array, layer: AttentionLayer) -> Array:
        """Attends as the stock model does.

        Args:
            query, key, value: [*rows, tokens, heads, head_dim], in the compute dtype.
            layer: the grouping, the grid and the cameras.

        Returns:
            The attended values, in the shape of `value`, before the output projection.
        """
        return compute_attention(query, key, value)
