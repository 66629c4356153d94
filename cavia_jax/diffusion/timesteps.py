"""Diffusion over timesteps from 0 to 999, expressed in noise levels σ for the shared sampler."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from cavia_jax.diffusion.parameterization import Denoiser, Network, Parameterization, append_dims
from cavia_jax.diffusion.sampling import Schedule
from cavia_jax.errors import CaviaError

LAST_TIMESTEP = 999
_RADIANS_PER_TIMESTEP = math.pi / 2 / (LAST_TIMESTEP + 1)


@dataclass(frozen=True)
class Timesteps:
    """The cosine schedule, shifted: σ(t) = shift · tan(π/2 · t/1000). Timestep 0 is clean."""

    shift: float = 4.0  # σ at timestep 500
    prediction: Literal["v", "clean"] = "v"  # what the network outputs

    def __post_init__(self) -> None:
        if not 0.1 <= self.shift <= 100:
            raise CaviaError(f"timesteps.shift must be from 0.1 to 100, not {self.shift}.")

    def to_sigma(self, timestep: Any) -> Any:
        """Converts a NumPy or JAX array of timesteps to noise levels."""
        return self.shift * timestep.__array_namespace__().tan(_RADIANS_PER_TIMESTEP * timestep)

    def to_timestep(self, sigma: Array) -> Array:
        """Converts noise levels to timesteps, which need not be integers."""
        return jnp.arctan(sigma / self.shift) / _RADIANS_PER_TIMESTEP

    def make_ddim_schedule(self, steps: int) -> Schedule:
        """Returns `steps` Euler steps over σ, which is DDIM, at evenly spaced timesteps."""
        timesteps = np.linspace(LAST_TIMESTEP, 0, steps + 1).round()
        return Schedule.from_euler_sigmas(self.to_sigma(timesteps)).pad_to_max_steps()


@dataclass(frozen=True)
class TimestepParameterization(Parameterization):
    """A network that takes timesteps, and predicts v or the clean sample for each token."""

    timesteps: Timesteps
    loss_mask: Bool[Array, "batch *tokens"]  # the tokens that the loss averages over

    def make_denoiser(self, network: Network) -> Denoiser:
        """Returns the denoiser for `network`, which takes each sample's timestep.

        For v-prediction its input has unit variance. For clean prediction its input is the best
        linear estimate, which decays with σ, so a narrow network need not learn to ignore noise.
        """

        def denoise(noisy: Array, sigma: Array) -> Array:
            broadcast_sigma = append_dims(sigma, noisy)
            c_in = jax.lax.rsqrt(broadcast_sigma**2 + 1)
            linear_estimate = c_in**2 * noisy
            timestep = self.timesteps.to_timestep(sigma)
            if self.timesteps.prediction == "clean":
                return network(linear_estimate, timestep)
            return linear_estimate - broadcast_sigma * c_in * network(c_in * noisy, timestep)

        return denoise

    def reduce_error(
        self, error: Float[Array, "batch *tokens channel"], sigma: Float[Array, " batch"]
    ) -> Float[Array, " batch"]:
        """Converts the denoiser's `error` to the network output's MSE over `loss_mask`."""
        token_axes = tuple(range(1, self.loss_mask.ndim))
        token_errors = jnp.mean(jnp.where(self.loss_mask[..., None], error, 0) ** 2, axis=-1)
        mse = token_errors.sum(token_axes) / jnp.maximum(self.loss_mask.sum(token_axes), 1)
        return (1 + sigma**-2) * mse if self.timesteps.prediction == "v" else mse
