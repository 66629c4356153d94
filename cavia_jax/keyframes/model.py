"""A keyframe model's networks, as pure functions of its parameters, and its model folder."""

from pathlib import Path

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from cavia_jax.diffusion.parameterization import Denoiser, Parameterization
from cavia_jax.diffusion.timesteps import TimestepParameterization
from cavia_jax.keyframes.model_config import PATCH_SIZE, KeyframeConfig
from cavia_jax.keyframes.transformer import Conditions, Patches, Transformer
from cavia_jax.models.codec import LatentModel, Params
from cavia_jax.weights.folder import KEYFRAMES, Folder, ModelFolder

Images = Float[Array, "batch frame height width 3"]  # from -1 to 1

COLOR_STATISTIC_COUNT = 6  # the mean and standard deviation of each channel


class KeyframeModel(LatentModel[KeyframeConfig]):
    """The diffusion transformer, with the autoencoder and CLIP around it."""

    network = "transformer"

    @property
    def transformer(self) -> Transformer:
        return Transformer(self.config.transformer, self.remat)

    def get_parameterization(self, conditions: Conditions) -> Parameterization:
        """Returns the parameterisation, whose loss covers the present patches not given."""
        loss_mask = ~conditions.given
        if conditions.present is not None:
            loss_mask &= conditions.present
        return TimestepParameterization(self.config.timesteps, loss_mask)

    def make_denoiser(self, params: Params, conditions: Conditions) -> Denoiser:
        """Returns D(patches; σ). Its output is undefined at patches that are given or absent."""

        def run_network(noisy: Array, timestep: Array) -> Array:
            variables = {"params": params[self.network]}
            output = self.transformer.apply(
                variables, noisy.astype(self.dtype), timestep, conditions
            )
            return jnp.asarray(output, jnp.float32)

        return self.get_parameterization(conditions).make_denoiser(run_network)

    def to_patches(self, params: Params, images: Images) -> Patches:
        """Encodes `images` to the posterior mean, scaled to about unit variance, as patches."""
        latents = self.encode_video(params, images)
        return rearrange(
            latents, "b f (r p) (c q) v -> b f r c (p q v)", p=PATCH_SIZE, q=PATCH_SIZE
        )

    def embed_lighting(
        self, params: Params, images: Images
    ) -> Float[Array, "batch frame features"]:
        """Returns each image's CLIP embedding or, without CLIP, its colour statistics."""
        if self.config.clip is None:
            statistics = [images.mean((-3, -2)), images.std((-3, -2))]
            return self.latent_scale * jnp.concatenate(statistics, axis=-1)
        embeddings = self.embed_image(params, images.reshape(-1, *images.shape[2:]))
        return jnp.asarray(embeddings).reshape(*images.shape[:2], -1)

    def init(self, key: Array) -> Params:
        clip = self.config.clip
        given = jnp.zeros((1, 1, 1, 1), bool)
        patches = jnp.zeros((*given.shape, self.config.patches_shape[-1]))
        lighting = jnp.zeros((1, 1, clip.projection_width if clip else COLOR_STATISTIC_COUNT))
        conditions = Conditions(patches, given, jnp.zeros(1), jnp.zeros((1, 1), int), lighting)
        inputs = jax.eval_shape(lambda: (patches, jnp.zeros(1), conditions))
        return {self.network: self.transformer.lazy_init(key, *inputs)["params"]}


def to_latents(patches: Array) -> Array:
    """Rearranges `patches` [..., rows, columns, values] into latents [..., h, w, c]."""
    return rearrange(patches, "... r c (p q v) -> ... (r p) (c q) v", p=PATCH_SIZE, q=PATCH_SIZE)


class KeyframeFolder(Folder[KeyframeConfig]):
    """The model folder of a keyframe model."""

    kind = KEYFRAMES
    config_type = KeyframeConfig
    model_type = KeyframeModel
    shipped = Path(__file__).parent
    borrows_from = ModelFolder
