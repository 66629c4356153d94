"""Solvers of the probability-flow ODE. A solver is a table of coefficients for one shared loop."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cavia_jax.diffusion.parameterization import Denoiser, append_dims
from cavia_jax.errors import CaviaError

NOISE_RANGE = (700.0, 0.002)  # SVD's highest and lowest σ
RHO = 7.0  # the exponent of Karras et al.'s schedule
MAX_STEPS = 1000

# A denoiser's output changes uniformly with ln σ inside this range, and little outside it.
ACTIVE_SIGMA_RANGE = (80.0, 0.06)
# SVD's ten noise levels from Align Your Steps (Sabour et al. 2024).
ALIGNED_SIGMAS = (700.0, 54.5, 15.886, 7.977, 4.248, 1.789, 0.981, 0.403, 0.173, 0.034)


class Schedule(NamedTuple):
    """Step i goes from sigmas[i] to sigmas[i + 1], towards an extrapolated denoised sample."""

    sigmas: np.ndarray
    # The weights of the denoised sample's last change and of the change before. Euler's are 0.
    first_order_coefficients: np.ndarray
    second_order_coefficients: np.ndarray

    @classmethod
    def from_euler_sigmas(cls, sigmas: np.ndarray) -> "Schedule":
        """Returns Euler's method over `sigmas`."""
        return cls(sigmas, np.zeros(len(sigmas)), np.zeros(len(sigmas)))

    @classmethod
    def from_uniform_change_sigmas(cls, sigmas: np.ndarray) -> "Schedule":
        """Returns Adams-Bashforth of order two, with a damped third term.

        The coefficients assume `sigmas` from `get_uniform_change_sigmas`.
        """
        first_order = np.full(len(sigmas), 0.78)
        second_order = np.full(len(sigmas), -0.28)
        first_order[:2] = 0, 0.8  # the first two steps lack a history
        second_order[:2] = 0
        return cls(sigmas, first_order, second_order)

    def pad_to_max_steps(self) -> "Schedule":
        """Pads to one length, so that every step count uses the same compiled program."""
        padded = (np.pad(values, (0, MAX_STEPS + 1 - len(values))) for values in self)
        return Schedule(*(values.astype(np.float32) for values in padded))


class SamplerState(NamedTuple):
    """What a multistep solver carries from one step to the next."""

    sample: Array  # at the current noise level
    denoised: Array  # the denoiser's output in the last step
    denoised_delta: Array  # its change from the step before

    @classmethod
    def from_sample(cls, sample: Array) -> "SamplerState":
        """Returns the state before the first step, which has no history."""
        return cls(sample, jnp.zeros_like(sample), jnp.zeros_like(sample))


@dataclass(frozen=True)
class Sampler:
    """A solver, its noise levels and its guided steps. Override `sigmas` for other noise levels.

    Args:
        multistep: use DPM-Solver++(2M) in place of Euler's method.
        guided_sigmas: the (lowest, highest) σ at which guidance is applied.
        step_share: the default step count, as a fraction of the default sampler's.
    """

    multistep: bool = False
    guided_sigmas: tuple[float, float] = (0.0, np.inf)
    step_share: float = 1.0

    def sigmas(self, steps: int, highest: float, lowest: float) -> np.ndarray:
        """Returns the noise level at the start of each step, by default as in Karras et al.

        Args:
            steps: the number of steps.
            highest: the highest σ of the model's noise range.
            lowest: the lowest σ of that range.

        Returns:
            [steps] positive, strictly decreasing values. The last step ends at σ = 0.
        """
        return np.linspace(highest ** (1 / RHO), lowest ** (1 / RHO), steps) ** RHO

    def compute_coefficients(self, sigmas: np.ndarray) -> Schedule:
        """Returns the solver's schedule for `sigmas` [steps + 1], whose last value is 0."""
        schedule = Schedule.from_euler_sigmas(sigmas)
        if self.multistep:
            # The first step has no history, and the last one ends at σ = 0.
            log_step_sizes = -np.diff(np.log(sigmas[:-1]))
            schedule.first_order_coefficients[1:-2] = log_step_sizes[1:] / (2 * log_step_sizes[:-1])
        return schedule

    def make_schedule(self, steps: int, noise_range: tuple[float, float] = NOISE_RANGE) -> Schedule:
        """Returns the padded schedule of `steps` steps. Raises CaviaError for invalid sigmas."""
        sigmas = np.asarray(self.sigmas(steps, *noise_range), float)
        if sigmas.shape != (steps,) or not np.all(np.diff([np.inf, *sigmas, 0]) < 0):
            raise CaviaError(
                f"{type(self).__name__}.sigmas() must return {steps} positive, strictly "
                f"decreasing values; got {np.array2string(sigmas, 10_000, threshold=8)}."
            )
        return self.compute_coefficients(np.append(sigmas, 0)).pad_to_max_steps()

    def get_guidance_mask(
        self, steps: int, noise_range: tuple[float, float] = NOISE_RANGE
    ) -> list[bool]:
        """Returns whether each of `steps` steps starts inside `guided_sigmas`."""
        lowest, highest = self.guided_sigmas
        return [bool(lowest <= sigma <= highest) for sigma in self.sigmas(steps, *noise_range)]


class FastSampler(Sampler):
    """Concentrates its steps in `ACTIVE_SIGMA_RANGE`, and extrapolates from the last three."""

    def sigmas(self, steps: int, highest: float, lowest: float) -> np.ndarray:
        return get_uniform_change_sigmas(steps, highest, lowest)[:-1]

    def compute_coefficients(self, sigmas: np.ndarray) -> Schedule:
        return Schedule.from_uniform_change_sigmas(sigmas)


class AlignedSampler(Sampler):
    """Euler's method on `ALIGNED_SIGMAS`, interpolated in ln σ for other step counts."""

    def sigmas(self, steps: int, highest: float, lowest: float) -> np.ndarray:
        levels = [highest, *(sigma for sigma in ALIGNED_SIGMAS if lowest <= sigma < highest)]
        levels += [lowest] * (len(levels) == 1)
        positions = np.linspace(0, len(levels) - 1, steps)
        return np.exp(np.interp(positions, np.arange(len(levels)), np.log(levels)))


@dataclass(frozen=True)
class StudentSampler(Sampler):
    """Euler's method on the noise levels that a distilled model was trained on."""

    levels: tuple[float, ...] = ()

    def sigmas(self, steps: int, highest: float, lowest: float) -> np.ndarray:
        return np.array(self.levels)


SAMPLERS = {"default": Sampler(), "fast": FastSampler(step_share=0.32)}
# For models with SVD's autoencoder, on which Sabour et al. found higher-order solvers unstable.
LATENT_SAMPLERS = SAMPLERS | {"fast": AlignedSampler(step_share=0.4)}


def get_uniform_change_sigmas(steps: int, highest: float, lowest: float) -> np.ndarray:
    """Returns [steps + 1] sigmas from `highest` to `lowest`, with equal denoiser change between."""
    active_high, active_low = ACTIVE_SIGMA_RANGE
    first_ratio = (highest + active_low) / (highest + active_high)
    last_ratio = (lowest + active_low) / (lowest + active_high)
    ratios = np.geomspace(first_ratio, last_ratio, steps + 1)
    sigmas = (active_high * ratios - active_low) / (1 - ratios)
    return np.r_[highest, sigmas[1:-1], lowest]


def apply_classifier_free_guidance(paired_denoiser: Denoiser, scale: Array) -> Denoiser:
    """Returns a denoiser that extrapolates from the unconditional output through the conditional.

    Args:
        paired_denoiser: denoises a doubled batch, unconditional in the first half.
        scale: the guidance scale. It broadcasts against the batch, so it may differ by frame.
    """

    def denoise(noisy: Array, sigma: Array) -> Array:
        outputs = paired_denoiser(jnp.concatenate([noisy, noisy]), jnp.concatenate([sigma, sigma]))
        unconditional, conditional = jnp.split(outputs, 2)
        return unconditional + scale * (conditional - unconditional)

    return denoise


def run_sampler_steps(
    denoiser: Denoiser,
    state: SamplerState,
    schedule: Schedule,
    start: int | Array,
    stop: int | Array,
) -> SamplerState:
    """Advances `state` through the steps range(start, stop) of `schedule`, in one compiled loop.

    `schedule` may have one row for each sample. After its last step, `sample` is the result.
    """
    batch_size = len(state.sample)
    sigmas, first_order, second_order = (
        jnp.broadcast_to(values, (batch_size, values.shape[-1])).T for values in schedule
    )

    def step(index: Array, state: SamplerState) -> SamplerState:
        denoised = denoiser(state.sample, sigmas[index])
        denoised_delta = denoised - state.denoised
        target = (
            denoised
            + append_dims(first_order[index], denoised) * denoised_delta
            + append_dims(second_order[index], denoised) * state.denoised_delta
        )
        sigma_ratio = append_dims(sigmas[index + 1] / sigmas[index], denoised)
        sample = target + sigma_ratio * (state.sample - target)
        return SamplerState(sample, denoised, denoised_delta)

    return jax.lax.fori_loop(start, stop, step, state)
