"""Runs SVD in diffusers, as the reference for `cavia convert --verify`, tests and benchmarks.

Needs the parity extra. Arguments and results are channels-last, like those of the Flax model.
"""

from typing import Any

import torch
from diffusers import AutoencoderKLTemporalDecoder, UNetSpatioTemporalConditionModel
from diffusers.models.attention_processor import AttnProcessor2_0
from diffusers.pipelines.stable_video_diffusion.pipeline_stable_video_diffusion import (
    _resize_with_antialiasing,
)
from einops import rearrange, repeat
from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from cavia_jax.models.config import ModelConfig, Switches
from cavia_jax.weights.converters.diffusers_configs import make_network_configs


def build_network(part: str, config: ModelConfig) -> Any:
    """Returns a randomly initialised "unet", "vae" or "image_encoder" (`part`) for `config`."""
    sizes = make_network_configs(config)[part]
    if part == "image_encoder":
        return CLIPVisionModelWithProjection(CLIPVisionConfig(**sizes))
    cls = UNetSpatioTemporalConditionModel if part == "unet" else AutoencoderKLTemporalDecoder
    return cls(**sizes)


def use_original_epsilons(unet: Any) -> None:
    """Sets the ResNet norms of `unet` to Stability's epsilon, 1e-5. diffusers mostly has 1e-6."""
    for name, module in unet.named_modules():
        if isinstance(module, torch.nn.GroupNorm) and ".resnets." in name:
            module.eps = 1e-5


class _RegroupedAttnProcessor:
    """Self-attention over tokens that are rearranged between two einops patterns."""

    def __init__(self, input_pattern: str, attention_pattern: str, **sizes: int) -> None:
        self.input_pattern = input_pattern
        self.attention_pattern = attention_pattern
        self.sizes = sizes
        self.processor = AttnProcessor2_0()

    def __call__(self, attn: Any, hidden_states: Any, **_: Any) -> Any:
        tokens = rearrange(
            hidden_states, f"{self.input_pattern} -> {self.attention_pattern}", **self.sizes
        )
        return rearrange(
            self.processor(attn, tokens),
            f"{self.attention_pattern} -> {self.input_pattern}",
            **self.sizes,
        )


def patch_unet_for_cavia(
    unet: Any, switches: Switches, shape: tuple[int, ...], ray_kernel: Any
) -> None:
    """Adds the attention and ray inputs that `switches` enables to a diffusers `unet`, in place.

    `shape` begins with the inputs' [batch, view, frame] sizes. `ray_kernel` is [out, h, w, 6].
    """
    sizes = dict(zip("bvf", shape[:3], strict=True))
    for name, module in unet.named_modules():
        if not name.endswith("attn1"):
            continue
        if "temporal" in name and switches.cross_frame:
            module.set_processor(_RegroupedAttnProcessor("(b v n) f c", "(b v) (n f) c", **sizes))
        elif "temporal" not in name and switches.cross_view:
            module.set_processor(_RegroupedAttnProcessor("(b v f) n c", "(b f) (v n) c", **sizes))
    if switches.plucker:
        weight = unet.conv_in.weight.detach()
        ray_weight = rearrange(torch.as_tensor(ray_kernel).to(weight), "o h w i -> o i h w")
        unet.conv_in.weight = torch.nn.Parameter(torch.cat([weight, ray_weight], dim=1))


def predict_raw_output(unet: Any, latents: Any, noise_level: Any, conditions: Any) -> Any:
    """Returns the raw output of `unet` for `latents` [B, V, F, h, w, c] at `noise_level` [B].

    `conditions` is a `Conditions` of PyTorch tensors.
    """
    batch, views, frames = latents.shape[:3]
    channels = [latents, repeat(conditions.image, "b h w c -> b v f h w c", v=views, f=frames)]
    if unet.conv_in.weight.shape[1] > 2 * latents.shape[-1]:
        channels.append(conditions.rays)
    dtype = unet.conv_in.weight.dtype
    output = unet(
        rearrange(torch.cat(channels, dim=-1), "b v f h w c -> (b v) f c h w").to(dtype),
        repeat(noise_level, "b -> (b v)", v=views),
        repeat(conditions.context, "b c -> (b v) 1 c", v=views).to(dtype),
        repeat(conditions.ids, "b c -> (b v) c", v=views),
    ).sample
    return rearrange(output, "(b v) f c h w -> b v f h w c", b=batch).float()


def denoise_latents(unet: Any, noisy: Any, sigma: Any, conditions: Any) -> Any:
    """Returns EDM's denoised estimate of `noisy` [B, V, F, h, w, c] at `sigma` [B]."""
    broadcast_sigma = sigma.reshape(-1, 1, 1, 1, 1, 1)
    output = predict_raw_output(
        unet, noisy / (broadcast_sigma**2 + 1).sqrt(), sigma.log() / 4, conditions
    )
    return (
        noisy / (broadcast_sigma**2 + 1)
        - broadcast_sigma / (broadcast_sigma**2 + 1).sqrt() * output
    )


def compute_loss(unet: Any, clean: Any, noise: Any, sigma: Any, conditions: Any) -> Any:
    """Returns the EDM loss for the latents `clean` + `sigma` · `noise`, with `sigma` [B]."""
    broadcast_sigma = sigma.reshape(-1, 1, 1, 1, 1, 1)
    error = denoise_latents(unet, clean + broadcast_sigma * noise, sigma, conditions) - clean
    return ((1 + broadcast_sigma**2) / broadcast_sigma**2 * error**2).mean()


def encode_pixels(vae: Any, pixels: Any) -> Any:
    """Returns the posterior's mean and std [N, h, w, 2c] of `pixels` [N, H, W, 3]."""
    posterior = vae.encode(rearrange(pixels, "n h w c -> n c h w").to(vae.dtype)).latent_dist
    return rearrange([posterior.mean, posterior.std], "m n c h w -> n h w (m c)").float()


def decode_latents(vae: Any, latents: Any) -> Any:
    """Returns pixels [B, F, H, W, 3] for scaled `latents` [B, F, h, w, c]."""
    flat = rearrange(latents / vae.config.scaling_factor, "b f h w c -> (b f) c h w")
    pixels = vae.decode(flat.to(vae.dtype), num_frames=latents.shape[1]).sample
    return rearrange(pixels, "(b f) c h w -> b f h w c", b=len(latents)).float()


def embed_image(clip: Any, pixels: Any) -> Any:
    """Returns the CLIP embedding of `pixels` [B, H, W, 3] in [-1, 1]."""
    image_size = clip.config.image_size
    resized = _resize_with_antialiasing(
        rearrange(pixels, "b h w c -> b c h w"), (image_size, image_size)
    )
    mean, std = (resized.new_tensor(x)[:, None, None] for x in (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD))
    return clip((((resized + 1) / 2 - mean) / std).to(clip.dtype)).image_embeds.float()
