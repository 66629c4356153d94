"""Cavia's training loss on a batch."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cavia_jax import sharding
from cavia_jax.data.clip import Batch
from cavia_jax.diffusion.parameterization import GivenLatents
from cavia_jax.models.codec import Params, normalize_pixels
from cavia_jax.models.layers import sample_normal
from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions
from cavia_jax.multiview.conditioning import (
    ConditioningInputs,
    build_conditions,
    conditional_denoiser,
    drop_image,
)
from cavia_jax.multiview.config import NoiseConfig
from cavia_jax.multiview.frame_masks import FrameMaskConfig


class NoisedClips(NamedTuple):
    """A batch after the frozen encoders and the random draws: the `example` that a loss gets.

    Attributes:
        latents: the clean videos, encoded and scaled to about unit variance, [B, V, F, h, w, c].
        noise: unit noise in the same shape.
        sigma: each sample's noise level, [B].
        conditions: what the UNet is conditioned on.
    """

    latents: Array
    noise: Array
    sigma: Array
    conditions: Conditions


@dataclass(frozen=True)
class Objective:
    """The denoising loss, with one noise level for all the views and frames of a sample."""

    model: Model
    noise: NoiseConfig
    frame_masks: FrameMaskConfig = FrameMaskConfig()

    def sample_noise(
        self, key: Array, image_shape: tuple[int, ...], latent_shape: tuple[int, ...]
    ) -> tuple[Array, ...]:
        """Draws one sample's σ, cond_aug, image dropout, image noise, posterior noise and noise."""
        sigma_key, cond_aug_key, dropout_key, image_key, latent_key = jax.random.split(key, 5)
        return (
            self.noise.sigma.sample(sigma_key),
            self.noise.cond_aug.sample(cond_aug_key),
            jax.random.bernoulli(dropout_key, self.noise.image_dropout),
            sample_normal(image_key, image_shape),
            *sample_normal(latent_key, (2, *latent_shape)),
        )

    def prepare(self, frozen: Params, batch: Batch, keys: Array) -> NoisedClips:
        """Encodes `batch` with the `frozen` networks, and draws each sample's noise from its key.

        With one of `keys` for each sample, the noise does not depend on how the batch is sharded.
        """
        model = self.model
        inputs = ConditioningInputs.from_batch(batch, model.config)
        frozen = sharding.gather(frozen, model.dtype)
        if "latent_mean" in batch:
            mean, std = batch["latent_mean"], batch["latent_std"]
        else:
            mean, std = model.encode(frozen, normalize_pixels(batch["frames"]))

        sample_noise = partial(
            self.sample_noise, image_shape=inputs.image.shape[1:], latent_shape=mean.shape[1:]
        )
        draws = jax.vmap(sample_noise)(keys)
        sigma, cond_aug, drop_mask, image_noise, posterior_noise, noise = draws
        latents = (mean + std * posterior_noise) * model.latent_scale
        given = None
        if model.config.switches.conditioning_frames:
            mask_keys = jax.vmap(lambda key: jax.random.split(key, 6)[5])(keys)  # after the noise's
            masks = jax.vmap(self.frame_masks.sample)(mask_keys, inputs.camera_to_world)
            given = GivenLatents(latents, masks)
        conditions = build_conditions(model, frozen, inputs, cond_aug, image_noise, given)
        return NoisedClips(
            latents=sharding.constrain_activations(latents),
            noise=sharding.constrain_activations(noise),
            sigma=sigma,
            conditions=drop_image(conditions, drop_mask),
        )

    def losses(self, params: Params, example: NoisedClips) -> Float[Array, " batch"]:
        """Returns the loss of each sample in `example`, under the model's parameterisation."""
        params = sharding.gather(params, self.model.dtype)
        denoiser = conditional_denoiser(self.model, params, example.conditions)
        parameterization = self.model.get_parameterization(example.conditions)
        return parameterization.compute_losses(
            denoiser, example.latents, example.noise, example.sigma
        )

    def loss(self, params: Params, example: NoisedClips) -> Float[Array, ""]:
        """Returns the mean of `losses`."""
        return jnp.mean(self.losses(params, example))
