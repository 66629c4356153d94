"""SVD's UNet with a view axis and camera inputs."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from cavia_jax import sharding
from cavia_jax.diffusion.parameterization import GivenLatents, InpaintingTarget
from cavia_jax.models.attention_processor import AttentionProcessor, VideoCameras
from cavia_jax.models.blocks import BlockCaller
from cavia_jax.models.config import Remat, Switches, UNetConfig
from cavia_jax.models.layers import Conv, GroupNorm, Mlp, ResBlock, Video, get_sinusoidal_embedding
from cavia_jax.models.transformer import VideoTransformer


class Conditions(NamedTuple):
    """The UNet's inputs other than the noisy latents and their noise level."""

    image: Float[Array, "batch height width channel"]  # unscaled latent of the first frame
    context: Float[Array, "batch context"] | None  # its CLIP embedding
    ids: Float[Array, "batch 3"]  # fps id, motion id, cond_aug
    rays: Float[Array, "batch view frame height width 6"]
    poses: Float[Array, "batch view frame 12"]
    extra: Mapping[str, Video] = {}  # each has a convolution of its own, which starts at zero
    inpainting_target: InpaintingTarget | None = None  # the warp, never dropped; for `Inpainting`
    ray_features: tuple[Array, ...] = ()  # the ray encoder's, for each level
    cameras: VideoCameras | None = None  # for an attention processor
    given: GivenLatents | None = None  # never dropped; the denoiser returns them as they are


class UNet(nn.Module):
    """The denoiser. No weight depends on the view or frame count, or on Cavia's three switches."""

    config: UNetConfig
    switches: Switches
    remat: Remat = False
    processor_class: type[AttentionProcessor] | None = None
    epsilon: float = 1e-5  # the original's; diffusers has 1e-6 in most blocks

    @nn.compact
    def __call__(
        self,
        latents: Float[Array, "batch view frame height width channel"],
        noise_level: Float[Array, " batch"],
        conditions: Conditions,
    ) -> Float[Array, "batch view frame height width channel"]:
        config, dtype = self.config, latents.dtype
        levels = range(len(config.widths))
        embedding = self._embed_noise_and_ids(noise_level, conditions.ids, dtype)
        context = None if conditions.context is None else conditions.context.astype(dtype)
        poses = None
        if self.switches.pose_vector:  # as a video of one pixel, since axis -2 is a layer's width
            poses = conditions.poses[:, :, :, None, None].astype(dtype)
        cameras = conditions.cameras if self.processor_class else None
        groups = config.norm_groups
        call_block = BlockCaller(self, self.remat)

        def apply_layer(x: Array, level: int, name: str, has_attention: bool) -> Array:
            epsilon = self.epsilon
            is_down_with_attention = name.startswith("down") and has_attention
            if config.diffusers_epsilons and (name.startswith("up") or is_down_with_attention):
                epsilon = 1e-6
            resnet = ResBlock(
                config.widths[level], epsilon, groups, temporal_epsilon=epsilon, parent=None
            )
            x = call_block(f"{name}_resnet", resnet, sharding.constrain_activations(x), embedding)
            if not has_attention:
                return x
            rays = None
            if self.switches.ray_encoder:
                rays = conditions.ray_features[level].astype(dtype)
            transformer = VideoTransformer(
                config.heads[level],
                config.transformer_depth,
                groups,
                self.switches,
                self.processor_class,
                parent=None,
            )
            inputs = sharding.constrain_activations(x), context, poses, rays, cameras
            return call_block(f"{name}_transformer", transformer, *inputs)

        x = self._convolve_inputs(latents, conditions)
        skips = [x]
        for level in levels:
            for index in range(config.layers_per_block):
                x = apply_layer(x, level, f"down_{level}_{index}", config.attention[level])
                skips.append(x)
            if level != levels[-1]:
                x = Conv(x.shape[-1], stride=2, name=f"downsample_{level}")(x)
                skips.append(x)

        x = apply_layer(x, levels[-1], "middle_0", has_attention=True)
        x = apply_layer(x, levels[-1], "middle_1", has_attention=False)

        for level in reversed(levels):
            for index in range(config.layers_per_block + 1):
                x = jnp.concatenate([x, skips.pop()], axis=-1)
                x = apply_layer(x, level, f"up_{level}_{index}", config.attention[level])
            if level != 0:
                x = Conv(x.shape[-1], upsample=True, name=f"upsample_{level}")(x)

        x = GroupNorm(self.epsilon, config.norm_groups, silu=True, name="norm_out")(x)
        x = Conv(latents.shape[-1], zero_init=True, name="conv_out")(x)
        return sharding.constrain_activations(x)

    def _embed_noise_and_ids(self, noise_level: Array, ids: Array, dtype: jnp.dtype) -> Array:
        """Returns the embedding [batch, 4 × widths[0]] that every ResNet block adds."""
        width = self.config.widths[0]
        noise_features = get_sinusoidal_embedding(noise_level, width).astype(dtype)
        id_features = get_sinusoidal_embedding(ids, self.config.id_features)
        id_features = id_features.reshape(len(ids), -1).astype(dtype)
        noise_embedding = Mlp(4 * width, 4 * width, name="noise_embedding")(noise_features)
        return noise_embedding + Mlp(4 * width, 4 * width, name="id_embedding")(id_features)

    def _convolve_inputs(self, latents: Video, conditions: Conditions) -> Video:
        """Convolves all the per-pixel inputs. Each one that SVD lacks has a separate kernel."""
        width = self.config.widths[0]
        image = jnp.broadcast_to(conditions.image[:, None, None], latents.shape)
        x = Conv(width, name="conv_in")(jnp.concatenate([latents, image], -1, latents.dtype))
        rays = {"rays": conditions.rays} if self.switches.plucker or self.is_initializing() else {}
        for name, values in {**rays, **conditions.extra}.items():
            conv = Conv(width, use_bias=False, zero_init=True, name=f"conv_{name}")
            x += conv(values.astype(x.dtype))
        return x
