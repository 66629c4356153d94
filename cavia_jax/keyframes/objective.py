"""The two objectives: view interpolation on videos, and multi-view inpainting on photos."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cavia_jax import sharding
from cavia_jax.data.clip import Batch
from cavia_jax.diffusion.parameterization import append_dims
from cavia_jax.diffusion.timesteps import LAST_TIMESTEP
from cavia_jax.keyframes.conditioning import (
    apply_masks,
    build_conditions,
    drop_conditions,
    get_valid_patch_mask,
)
from cavia_jax.keyframes.config import KeyframeRunConfig
from cavia_jax.keyframes.model import KeyframeModel
from cavia_jax.keyframes.transformer import Conditions, Patches
from cavia_jax.models.codec import Params, normalize_pixels
from cavia_jax.models.layers import sample_normal


class NoisedPatches(NamedTuple):
    """A batch after the frozen encoders and the random draws."""

    clean: Patches
    noise: Patches
    sigma: Float[Array, " batch"]
    conditions: Conditions


@dataclass(frozen=True)
class Objective:
    """The keyframe model's loss. A batch's keys select the objective; see `keyframes.samples`."""

    model: KeyframeModel
    config: KeyframeRunConfig

    def prepare(self, frozen: Params, batch: Batch, keys: Array) -> NoisedPatches:
        """Encodes `batch` with the `frozen` networks, and draws each sample's noise from its key.

        With one of `keys` for each sample, the noise does not depend on how the batch is sharded.
        """
        frozen = sharding.gather(frozen, self.model.dtype)
        batch = {name: values[:, 0] for name, values in batch.items()}
        split_keys = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(keys)
        objective_keys, noise_keys, timestep_keys = split_keys
        if "photos" in batch:
            clean, conditions = self._prepare_inpainting(frozen, batch, objective_keys)
        else:
            clean, conditions = self._prepare_interpolation(frozen, batch, objective_keys)

        noise = jax.vmap(lambda key: sample_normal(key, clean.shape[1:]))(noise_keys)
        noise = sharding.constrain_activations(noise)
        timestep_draw, dropout_draw = _sample_uniform(timestep_keys, (2,)).T
        sigma = self.model.config.timesteps.to_sigma(1 + jnp.floor(LAST_TIMESTEP * timestep_draw))
        drop_mask = dropout_draw < self.config.condition_dropout
        conditions = drop_conditions(conditions, drop_mask, noise)
        return NoisedPatches(sharding.constrain_activations(clean), noise, sigma, conditions)

    def loss(self, params: Params, example: NoisedPatches) -> Float[Array, ""]:
        """Returns the mean, over the samples of `example`, of the loss on their noised tokens."""
        clean, noise, sigma, conditions = example
        denoiser = self.model.make_denoiser(sharding.gather(params, self.model.dtype), conditions)
        parameterization = self.model.get_parameterization(conditions)
        return jnp.mean(parameterization.compute_losses(denoiser, clean, noise, sigma))

    def _prepare_interpolation(
        self, frozen: Params, batch: Batch, keys: Array
    ) -> tuple[Array, Conditions]:
        """Returns the clean patches of a video batch, and conditions on its jittered keyframes."""
        model, config = self.model, self.config.interpolation
        keyframes = normalize_pixels(batch["keyframes"])
        between = normalize_pixels(batch["between"])
        keyframe_count = keyframes.shape[1]
        # The lighting vectors come from before the jitter, so only they carry the true colours.
        frames = jnp.concatenate([keyframes, between], axis=1)
        lighting = model.embed_lighting(
            frozen, frames if config.lighting == "own" else frames[:, :1]
        )

        jitter_keys, dropout_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        if config.jitter.share:
            keyframes = 2 * jax.vmap(config.jitter)(jitter_keys, (keyframes + 1) / 2) - 1
        clean = model.to_patches(frozen, jnp.concatenate([keyframes, between], axis=1))
        present = None
        if config.patch_dropout:
            # The first draw sets the sample's dropout rate, and the rest decide each patch.
            draws = _sample_uniform(dropout_keys, (1 + keyframe_count, *clean.shape[2:4]))
            present = draws[:, 1:] >= config.patch_dropout * draws[:, :1, :1, :1]
        conditions = build_conditions(
            clean[:, :keyframe_count], batch["indices"], lighting, present
        )
        return clean, conditions

    def _prepare_inpainting(
        self, frozen: Params, batch: Batch, keys: Array
    ) -> tuple[Array, Conditions]:
        """Returns the clean patches of a photo batch, with most of each last photo not given."""
        model = self.model
        photos = apply_masks(normalize_pixels(batch["photos"]), batch["masks"])
        clean = model.to_patches(frozen, photos)
        batch_size, photo_count, rows, columns, _ = clean.shape
        ranks = _sample_uniform(keys, (rows * columns,)).argsort()
        noised_count = max(round(self.config.inpainting.noised_share * rows * columns), 1)
        is_noised = ranks.reshape(batch_size, rows, columns) < noised_count
        present = get_valid_patch_mask(batch["masks"], model.config.pixels_per_token)
        # Attention needs at least one key, so a fully masked sample attends to its grey photos.
        is_fully_masked = ~present.any(axis=(1, 2, 3))
        present = present.at[:, :-1].max(append_dims(is_fully_masked, present))

        indices = jnp.broadcast_to(jnp.arange(photo_count), (batch_size, photo_count))
        conditions = build_conditions(clean, indices, model.embed_lighting(frozen, photos), present)
        return clean, conditions._replace(given=conditions.given.at[:, -1].set(~is_noised))


def _sample_uniform(keys: Array, shape: tuple[int, ...]) -> Array:
    """Draws [len(keys), *shape] values in [0, 1), each sample's from its own key."""
    return jax.vmap(lambda key: jax.random.uniform(key, shape))(keys)
