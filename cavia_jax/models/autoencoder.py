"""SVD's autoencoder: an image encoder, and a decoder with temporal convolutions."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from cavia_jax import sharding
from cavia_jax.models.config import AutoencoderConfig
from cavia_jax.models.layers import Conv, Dense, GroupNorm, ResBlock, SelfAttention
from cavia_jax.models.tokens import flatten_pixels, unflatten_pixels

EPSILON = 1e-6


class FrameAttention(nn.Module):
    """Residual single-head attention among the pixels of each frame."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        tokens = flatten_pixels(GroupNorm(EPSILON, name="norm")(x))
        with sharding.use_width_axis(tokens.ndim - 2 if sharding.is_width_sharded(x) else None):
            tokens = SelfAttention(heads=1, qkv_bias=True, name="attention")(tokens)
        return x + unflatten_pixels(tokens, x)


class Encoder(nn.Module):
    """Maps pixels in [-1, 1] to the posterior's mean and log-variance, concatenated as channels."""

    config: AutoencoderConfig

    @nn.compact
    def __call__(self, pixels: Float[Array, "*images height width 3"]) -> Array:
        widths = self.config.widths
        moment_channels = 2 * self.config.latent_channels
        res_block = partial(ResBlock, epsilon=EPSILON, temporal=False)
        x = Conv(widths[0], name="conv_in")(pixels)
        for level, width in enumerate(widths):
            for index in range(self.config.layers_per_block):
                x = res_block(width, name=f"down_{level}_{index}_resnet")(x)
            if level < len(widths) - 1:
                x = Conv(width, stride=2, padding=(0, 1), name=f"downsample_{level}")(x)
        x = res_block(widths[-1], name="middle_0_resnet")(x)
        x = FrameAttention(name="middle_attention")(x)
        x = res_block(widths[-1], name="middle_1_resnet")(x)
        x = GroupNorm(EPSILON, silu=True, name="norm_out")(x)
        x = Conv(moment_channels, name="conv_out")(x)
        return Dense(moment_channels, name="quant_conv")(x)


class Decoder(nn.Module):
    """Maps unscaled latents to pixels. Its norms pool over frames, so it needs whole clips."""

    config: AutoencoderConfig

    @nn.compact
    def __call__(self, latents: Float[Array, "*clips frame height width channel"]) -> Array:
        widths = self.config.widths
        res_block = partial(ResBlock, epsilon=EPSILON, mix_weighs_temporal=True)
        x = Conv(widths[-1], name="conv_in")(latents)
        x = res_block(widths[-1], name="middle_0_resnet")(x)
        if self.config.layers_per_block > 1:
            x = FrameAttention(name="middle_attention")(x)
            x = res_block(widths[-1], name="middle_1_resnet")(x)
        for level, width in reversed(list(enumerate(widths))):
            for index in range(self.config.layers_per_block + 1):
                x = res_block(width, name=f"up_{level}_{index}_resnet")(x)
            if level > 0:
                x = Conv(width, upsample=True, name=f"upsample_{level}")(x)
        x = Conv(3, name="conv_out")(GroupNorm(EPSILON, silu=True, name="norm_out")(x))
        return unflatten_pixels(Conv(3, (3, 1), name="conv_time")(flatten_pixels(x)), x)
