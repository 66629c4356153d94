"""SVD and Cavia: a UNet inside the autoencoder and CLIP."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cavia_jax import sharding
from cavia_jax.diffusion.parameterization import EDM, CleanPrediction, Inpainting, Parameterization
from cavia_jax.models.attention_processor import AttentionProcessor, VideoCameras
from cavia_jax.models.codec import LatentModel, Params, init_params, make_shape_struct
from cavia_jax.models.config import ModelConfig
from cavia_jax.models.ray_encoder import RayEncoder
from cavia_jax.models.unet import Conditions, UNet


class Model(LatentModel[ModelConfig]):
    """Cavia's networks, as pure functions of their weights. With no switch on, it is SVD.

    The weights come from `ModelFolder.load` or `init`. `LatentModel` has the autoencoder's and
    CLIP's methods.

    Args:
        config: the networks' sizes and switches.
        dtype: the dtype that the networks compute in.
        remat: what the gradient recomputes: whole blocks (True), nothing (False), or all but the
            outputs of "attention", or of attention and all "matmuls" and convolutions.
    """

    network = "unet"
    attention_processor: ClassVar[type[AttentionProcessor] | None] = None  # for a subclass to set

    @property
    def unet(self) -> UNet:
        return UNet(self.config.unet, self.config.switches, self.remat, self.attention_processor)

    @property
    def ray_encoder(self) -> RayEncoder:
        config = self.config
        return RayEncoder(config.unet.widths, config.pixels_per_latent, config.max_frames)

    def get_parameterization(self, conditions: Conditions) -> Parameterization:
        """Selects how the output of `predict` becomes a denoised sample.

        Args:
            conditions: the batch's conditions, of which an inpainting model needs the warp.

        Returns:
            The model's denoiser, loss and initial sample for that batch.
        """
        if self.config.inpaints:
            assert conditions.inpainting_target  # the warp provides it
            return Inpainting(conditions.inpainting_target)
        return CleanPrediction() if self.config.predicts_clean else EDM()

    def encode_rays(self, params: Params, rays: Array) -> tuple[Array, ...]:
        """Runs CameraCtrl's ray encoder.

        Args:
            params: weights that include "ray_encoder".
            rays: Plücker rays (d, o × d) for every pixel, [B, V, F, H, W, 6].

        Returns:
            `Conditions.ray_features`: for each UNet level, [B, V, F, h, w, width] in `dtype`.
        """
        moment_first = jnp.roll(rays, 3, axis=-1).astype(self.dtype)
        with sharding.pinned_layers():
            features: Any = self.ray_encoder.apply({"params": params["ray_encoder"]}, moment_first)
        return features

    def predict(
        self, params: Params, latents: Array, noise_level: Array, conditions: Conditions
    ) -> Array:
        """Runs the UNet once.

        Args:
            params: weights that include "unet".
            latents: the noisy latents [B, V, F, h, w, c], already scaled by EDM's c_in.
            noise_level: EDM's c_noise, which is ln(σ) / 4, for each sample [B].
            conditions: the image, the cameras and SVD's ids.

        Returns:
            The raw output [B, V, F, h, w, c], which is F in EDM's notation.
        """
        variables = {"params": params["unet"]}
        # A teacher gets its student's conditions, which may be more than its own.
        extra = {name: conditions.extra[name] for name in self.config.extra_channels}
        conditions = conditions._replace(extra=extra)
        with sharding.pinned_layers():
            output = self.unet.apply(variables, latents.astype(self.dtype), noise_level, conditions)
        return jnp.asarray(output, jnp.float32)

    def init(self, key: Array | None) -> Params:
        """Initialises the UNet.

        Args:
            key: a PRNG key, or None for only the weights' shapes.

        Returns:
            Its float32 weights, under "unet".
        """
        if key is None and self.attention_processor:  # Flax's own layers need a key
            return jax.eval_shape(lambda: Model.init(self, jax.random.key(0)))
        config = self.config
        side, channels = 2 ** len(config.unet.widths), config.latent_channels
        conditions = Conditions(
            image=make_shape_struct(1, side, side, channels),
            context=make_shape_struct(1, config.clip.projection_width) if config.clip else None,
            ids=make_shape_struct(1, 3),
            rays=make_shape_struct(1, 1, 1, side, side, 6),
            poses=make_shape_struct(1, 1, 1, 12),
            extra={
                name: make_shape_struct(1, 1, 1, side, side, channel_count)
                for name, channel_count in config.extra_channels.items()
            },
            ray_features=tuple(
                make_shape_struct(1, 1, 1, side >> level, side >> level, width)
                for level, width in enumerate(config.unet.widths)
            ),
            cameras=VideoCameras(
                make_shape_struct(1, 1, 1, 4, 4), make_shape_struct(1, 1, 1, 3, 3)
            ),
        )
        latents = make_shape_struct(1, 1, 1, side, side, channels)
        return {"unet": init_params(self.unet, key, latents, make_shape_struct(1), conditions)}

    def get_trainable_shapes(self) -> Params:
        return self.init(None)

    def init_frozen(self, key: Array | None) -> Params:
        """Returns what `LatentModel.init_frozen` does, and the "ray_encoder" if there is one."""
        params = super().init_frozen(key)
        if self.config.switches.ray_encoder:
            side = self.config.size_multiple
            rays = make_shape_struct(1, 1, 1, side, side, 6)
            params["ray_encoder"] = init_params(self.ray_encoder, key, rays)
        return params
