"""A config and `--code` file: the tiny UNet with another parameterisation and extra weights."""

import jax.numpy as jnp

from cavia_jax.diffusion.parameterization import CleanPrediction
from cavia_jax.keyframes.model import KeyframeModel
from cavia_jax.models.model import Model
from tests.training import tiny

INITIAL_GAIN, INITIAL_OFFSET = 0.5, 0.25


class Gained(Model):
    def init(self, key):
        offset = jnp.full(self.config.latent_channels, INITIAL_OFFSET)
        unet = super().init(key)["unet"] | {"offset": offset}
        return {"unet": unet, "head": {"gain": jnp.float32(INITIAL_GAIN)}}

    def predict(self, params, *inputs):
        return params["head"]["gain"] * super().predict(params, *inputs) + params["unet"]["offset"]

    def get_parameterization(self, conditions):
        return CleanPrediction()


class CustomKeyframes(KeyframeModel):
    pass


def get_config():
    config = tiny.get_config()
    config.model_class = Gained
    return config
