"""Another parameterisation: flow matching on straight paths (Lipman et al. 2023).

cavia train --config=examples/flow_matching.py
cavia generate photo.jpg --model runs/flow_matching --code examples/flow_matching.py --out out/flow

The network sees x_t = (1 − t)·x + t·ε and predicts the velocity ε − x. The package's noisy sample
x + σ·ε is x_t / (1 − t) at σ = t / (1 − t). So the log-normal σ of `config.noise` is a logit-normal
t, and Euler's steps in σ are Euler's steps along the flow.
"""

import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from cavia_jax.configs import smoke
from cavia_jax.diffusion.parameterization import Denoiser, Network, Parameterization, append_dims
from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions


class Velocity(Parameterization):
    def make_denoiser(self, network: Network) -> Denoiser:
        def denoise(noisy: Array, sigma: Array) -> Array:
            time = append_dims(sigma / (1 + sigma), noisy)
            interpolant = (1 - time) * noisy
            return interpolant - time * network(interpolant, jnp.log(sigma) / 4)

        return denoise

    def make_initial_sample(self, noise: Array, sigma: Array | float) -> Array:
        return sigma * noise

    def reduce_error(self, error: Array, sigma: Array) -> Array:
        velocity_error = error / append_dims(sigma / (1 + sigma), error)
        return jnp.mean(velocity_error**2, axis=range(1, error.ndim))


class FlowMatching(Model):
    def get_parameterization(self, conditions: Conditions) -> Parameterization:
        return Velocity()


def get_config() -> ConfigDict:
    config = smoke.get_config()
    config.model_class = FlowMatching
    return config
