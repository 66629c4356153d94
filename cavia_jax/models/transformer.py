"""The UNet's transformer, with cross-view and cross-frame attention."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import parse_shape, rearrange
from jaxtyping import Array

from cavia_jax import sharding
from cavia_jax.models.attention_processor import AttentionLayer, AttentionProcessor, VideoCameras
from cavia_jax.models.config import Switches
from cavia_jax.models.kernels.geglu import compute_geglu
from cavia_jax.models.layers import (
    Dense,
    GroupNorm,
    LayerNorm,
    Mlp,
    SelfAttention,
    Video,
    get_mix_logit,
    get_or_create_param,
    get_sinusoidal_embedding,
    make_kernel_init,
)
from cavia_jax.models.tokens import (
    CROSS_FRAME,
    CROSS_VIEW,
    WITHIN_FRAME,
    WITHIN_PIXEL,
    resolve_grouping,
)


class GEGLU(nn.Module):
    """A gated linear unit: value(x) × GELU(gate(x))."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (x.shape[-1], self.features)
        init = make_kernel_init(shape[0])
        weights = (
            get_or_create_param(self, "value_kernel", init, shape),
            get_or_create_param(self, "gate_kernel", init, shape),
            get_or_create_param(self, "value_bias", nn.initializers.zeros, shape[1:]),
            get_or_create_param(self, "gate_bias", nn.initializers.zeros, shape[1:]),
        )
        return compute_geglu(x, jax.tree.map(lambda w: w.astype(x.dtype), weights))


class FeedForward(nn.Module):
    """A layer norm, a GEGLU of four times the width, and a projection back."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        hidden = GEGLU(4 * width, name="hidden")(LayerNorm(name="norm")(x))
        return Dense(width, name="out")(hidden)


class TransformerBlock(nn.Module):
    """Self-attention over one grouping of the tokens, the image context, and a feed-forward."""

    heads: int
    grouping: str
    temporal: bool = False
    processor_class: type[AttentionProcessor] | None = None

    @nn.compact
    def __call__(
        self,
        x: Video,
        context: Array | None,
        poses: Array | None = None,
        rays: Array | None = None,
        cameras: VideoCameras | None = None,
    ) -> Video:
        width = x.shape[-1]
        if self.temporal:
            x += FeedForward(name="feed_in")(x)

        tokens = LayerNorm(name="norm")(x)
        if rays is not None:  # the features from CameraCtrl's ray encoder
            tokens += Dense(width, zero_init=True, name="merge_rays")(tokens + rays)
        grouping, width_axis = resolve_grouping(self.grouping, x)
        tokens = rearrange(tokens, f"b v f h w c -> {grouping}")
        layer = cameras and AttentionLayer(grouping, x.shape[:-1], self.temporal, cameras)
        attention = SelfAttention(self.heads, False, self.processor_class, name="attention")
        with sharding.use_width_axis(width_axis):
            tokens = attention(tokens, layer=layer)
        x += rearrange(tokens, f"{grouping} -> b v f h w c", **parse_shape(x, "b v f h w c"))

        if poses is not None:
            # MotionCtrl projects [features, pose] by a matrix that starts as the identity.
            x += Dense(width, zero_init=True, name="pose_features")(x)
            x += Dense(width, False, zero_init=True, name="pose")(poses)
        if context is not None:
            # A softmax over one context token is 1, so cross-attention needs no query or key.
            value = Dense(width, use_bias=False, name="context_value")(context)
            x += Dense(width, name="context_out")(value)[:, None, None, None, None]
        return x + FeedForward(name="feed")(x)


class VideoTransformer(nn.Module):
    """A spatial block and then a temporal one, whose outputs are blended by a learned weight."""

    heads: int
    depth: int
    groups: int
    switches: Switches
    processor_class: type[AttentionProcessor] | None = None
    epsilon: float = 1e-6

    @nn.compact
    def __call__(
        self,
        x: Video,
        context: Array | None,
        poses: Array | None,
        rays: Array | None,
        cameras: VideoCameras | None = None,
    ) -> Video:
        _, views, frames, _, _, width = x.shape
        spatial = CROSS_VIEW if self.switches.cross_view and views > 1 else WITHIN_FRAME
        temporal = CROSS_FRAME if self.switches.cross_frame else WITHIN_PIXEL

        frame_indices = jnp.arange(frames, dtype=jnp.float32)
        sinusoids = get_sinusoidal_embedding(frame_indices, width).astype(x.dtype)
        frame_embedding = Mlp(4 * width, width, name="frame_embedding")(sinusoids)[:, None, None]
        spatial_weight = nn.sigmoid(get_mix_logit(self))

        h = Dense(width, name="project_in")(GroupNorm(self.epsilon, self.groups, name="norm")(x))
        make_block = partial(TransformerBlock, self.heads, processor_class=self.processor_class)
        for index in range(self.depth):
            h = make_block(spatial, name=f"spatial_{index}")(h, context, cameras=cameras)
            block = make_block(temporal, temporal=True, name=f"temporal_{index}")
            temporal_output = block(h + frame_embedding, context, poses, rays, cameras)
            h = (spatial_weight * h + (1 - spatial_weight) * temporal_output).astype(x.dtype)
        return x + Dense(width, zero_init=True, name="project_out")(h)
