"""How a network's output becomes a denoiser, a loss and an initial sample. All is in float32."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# Both take a batch and one noise level per sample: c_noise for a network, σ for a denoiser.
Network = Callable[[Array, Array], Array]
Denoiser = Callable[[Array, Array], Array]

# Bounds the loss weight of a network without EDM's skip, whose error does not vanish with σ.
NO_SKIP_SIGMA_FLOOR = 0.3


@dataclass(frozen=True)
class LogNormal:
    """The distribution of a positive number whose logarithm is N(mean, std²).

    Args:
        mean: the mean of the logarithm.
        std: the standard deviation of the logarithm.
    """

    mean: float
    std: float

    def sample(self, key: Array) -> Array:
        """Draws one scalar with the PRNG `key`."""
        return jnp.exp(self.mean + self.std * jax.random.normal(key))


def append_dims(values: Array, batch: Array) -> Array:
    """Appends axes of length 1 to per-sample `values` [B], to broadcast against `batch`."""
    return jnp.expand_dims(values, range(1, batch.ndim))


def compute_weighted_mse(
    error: Float[Array, "batch *shape"], sigma: Float[Array, " batch"], sigma_floor: float = 0.0
) -> Float[Array, " batch"]:
    """Returns each sample's mean squared `error`, times (1 + σ²)/(σ² + sigma_floor²).

    With `sigma_floor` 0 this is EDM's weighting, under which all noise levels count equally.
    """
    weight = (1 + sigma**2) / (sigma**2 + sigma_floor**2)
    return weight * jnp.mean(error**2, axis=range(1, error.ndim))


class Parameterization(abc.ABC):
    """A model's denoiser, loss and initial sample.

    Training, validation, sampling and distillation all get it from the model's
    `get_parameterization`, so they cannot disagree.
    """

    sigma_floor: ClassVar[float] = 0.0  # see `compute_weighted_mse`

    @abc.abstractmethod
    def make_denoiser(self, network: Network) -> Denoiser:
        """Wraps `network` as D(x; σ), which estimates the clean sample from a noisy one."""

    def make_initial_sample(self, noise: Array, sigma: Array | float) -> Array:
        """Returns the sample at which a sampler starts, from unit `noise` and its highest σ."""
        return noise * (1 + sigma**2) ** 0.5

    def compute_losses(
        self,
        denoiser: Denoiser,
        clean: Float[Array, "batch *shape"],
        noise: Float[Array, "batch *shape"],
        sigma: Float[Array, " batch"],
    ) -> Float[Array, " batch"]:
        """Returns each sample's loss, for `denoiser` applied to `clean` + `sigma` × `noise`."""
        noisy = clean + append_dims(sigma, clean) * noise
        return self.reduce_error(denoiser(noisy, sigma) - clean, sigma)

    def reduce_error(
        self, error: Float[Array, "batch *shape"], sigma: Float[Array, " batch"]
    ) -> Float[Array, " batch"]:
        """Reduces the denoiser's `error` at noise level `sigma` to one loss for each sample."""
        return compute_weighted_mse(error, sigma, self.sigma_floor)


class EDM(Parameterization):
    """EDM's preconditioning and loss (Karras et al. 2022), with SVD's constants."""

    def make_denoiser(self, network: Network) -> Denoiser:
        """Returns D(x; σ) = c_skip·x + c_out·F(c_in·x; c_noise), for F = `network`."""

        def denoise(noisy: Array, sigma: Array) -> Array:
            broadcast_sigma = append_dims(sigma, noisy)
            c_in = jax.lax.rsqrt(broadcast_sigma**2 + 1)
            output = network(c_in * noisy, jnp.log(sigma) / 4)
            return c_in**2 * noisy - broadcast_sigma * c_in * output

        return denoise


class CleanPrediction(Parameterization):
    """The network outputs the clean sample. With EDM's skip, a narrow network leaks noise."""

    sigma_floor = NO_SKIP_SIGMA_FLOOR

    def make_denoiser(self, network: Network) -> Denoiser:
        """Returns D(x; σ) = F(c_in·x; c_noise), for F = `network`."""

        def denoise(noisy: Array, sigma: Array) -> Array:
            c_in = jax.lax.rsqrt(append_dims(sigma, noisy) ** 2 + 1)
            return network(noisy * c_in, jnp.log(sigma) / 4)

        return denoise


class GivenLatents(NamedTuple):
    """The frames of a sample that are known, and so are not generated."""

    latents: Float[Array, "*frames height width channel"]
    mask: Bool[Array, "*frames"]

    def wrap_denoiser(self, denoiser: Denoiser) -> Denoiser:
        """Returns `denoiser` with `latents` as its output in `mask`, where it then has no loss."""
        mask = self.mask[..., None, None, None]
        return lambda noisy, sigma: jnp.where(mask, self.latents, denoiser(noisy, sigma))


class InpaintingTarget(NamedTuple):
    """A first estimate of a sample, and the pixels at which it is to be replaced."""

    fill_latents: Float[Array, "batch *cells channel"]
    inpaint_mask: Bool[Array, "batch *cells pixel"]  # for each pixel of a latent cell


@dataclass(frozen=True)
class Inpainting(Parameterization):
    """Diffuses only the masked pixels of an RGB patch model, as a residual on the fill latents."""

    target: InpaintingTarget

    sigma_floor = NO_SKIP_SIGMA_FLOOR

    def make_denoiser(self, network: Network) -> Denoiser:
        """Returns a denoiser for a `network` that maps the noisy residual to the clean one.

        The input decays as 1/(σ² + 1). With EDM's scaling and skip, a narrow network leaks noise.
        """
        fill_latents = self.target.fill_latents

        def denoise(noisy: Array, sigma: Array) -> Array:
            scale = 1 / (append_dims(sigma, noisy) ** 2 + 1)
            residual = self._apply_mask(scale * (noisy - fill_latents))
            return fill_latents + self._apply_mask(network(residual, jnp.log(sigma) / 4))

        return denoise

    def make_initial_sample(self, noise: Array, sigma: Array | float) -> Array:
        """Returns the scaled `noise`, centred on the fill latents."""
        return super().make_initial_sample(noise, sigma) + self.target.fill_latents

    def reduce_error(self, error: Array, sigma: Array) -> Float[Array, " batch"]:
        """Reduces `error` as usual, with zero error outside the mask."""
        return super().reduce_error(self._apply_mask(error), sigma)

    def _apply_mask(self, latents: Array) -> Array:
        """Zeroes `latents` outside the mask, whose every pixel covers three colour channels."""
        return jnp.where(self.target.inpaint_mask.repeat(3, axis=-1), latents, 0)
