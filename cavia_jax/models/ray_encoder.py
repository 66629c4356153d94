"""CameraCtrl's encoder, which maps a clip's per-pixel rays to features for each UNet level."""

import flax.linen as nn
from einops import rearrange, reduce
from jaxtyping import Array, Float

from cavia_jax import sharding
from cavia_jax.models.layers import (
    Conv,
    Dense,
    LayerNorm,
    SelfAttention,
    Video,
    get_or_create_param,
)
from cavia_jax.models.tokens import WITHIN_PIXEL, resolve_grouping
from cavia_jax.models.transformer import FeedForward

LAYERS_PER_LEVEL = 2
HEAD_COUNT = 8


class RayLayer(nn.Module):
    """A residual convolution, then attention over each pixel's frames, then a feed-forward."""

    width: int
    max_frames: int

    @nn.compact
    def __call__(self, x: Video) -> Video:
        width, frames = self.width, x.shape[2]
        if x.shape[-1] != width:
            x = Dense(width, name="shortcut")(x)
        x += Dense(width, name="conv2")(nn.relu(Conv(width, name="conv1")(x)))

        positions = get_or_create_param(
            self, "positions", nn.initializers.zeros, (self.max_frames, width)
        )
        grouping, width_axis = resolve_grouping(WITHIN_PIXEL, x)
        tokens = rearrange(LayerNorm(name="norm")(x), f"b v f h w c -> {grouping}")
        tokens += positions[:frames].astype(x.dtype)
        with sharding.use_width_axis(width_axis):
            tokens = SelfAttention(HEAD_COUNT, name="attention")(tokens)
        x += rearrange(tokens, f"{grouping} -> b v f h w c")
        return x + FeedForward(name="feed")(x)


class RayEncoder(nn.Module):
    """Encodes each view separately. Its rays are (o × d, d), unlike `compute_plucker_rays`'."""

    widths: tuple[int, ...]
    patch_size: int
    max_frames: int

    @nn.compact
    def __call__(self, rays: Float[Array, "batch view frame rows columns 6"]) -> tuple[Array, ...]:
        side = self.patch_size
        features = []
        x = rearrange(rays, "... (h p) (w q) c -> ... h w (c p q)", p=side, q=side)
        x = Conv(self.widths[0], name="conv_in")(x)
        for level, width in enumerate(self.widths):
            if level:
                x = reduce(x, "... (h 2) (w 2) c -> ... h w c", "mean")
            for index in range(LAYERS_PER_LEVEL):
                layer = RayLayer(width, self.max_frames, name=f"layer_{level}_{index}")
                x = layer(sharding.constrain_activations(x))
            features.append(x)
        return tuple(features)
