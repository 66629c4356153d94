"""Preconditioning and the solvers, against Gaussian data, for which all is known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cavia_jax.diffusion import sampling
from cavia_jax.diffusion.parameterization import EDM
from cavia_jax.diffusion.sampling import apply_classifier_free_guidance

NOISE = np.random.default_rng(0).standard_normal((2, 5), np.float32)
MEAN, STD = 0.3, 0.5


def denoise_gaussian(noisy, sigma):
    return MEAN + (noisy - MEAN) * STD**2 / (STD**2 + sigma[:, None] ** 2)


def compute_solver_error(sampler, steps):
    start = sampling.SamplerState.from_sample(EDM().make_initial_sample(jnp.asarray(NOISE), 700.0))
    actual = sampling.run_sampler_steps(
        denoise_gaussian, start, sampler.make_schedule(steps), 0, steps
    ).sample
    exact = MEAN + (start.sample - MEAN) * STD / np.hypot(STD, 700)
    return float(np.abs(actual - exact).max())


def test_default_sigmas_match_svd():
    sigmas = sampling.Sampler().make_schedule(25).sigmas
    np.testing.assert_allclose(
        sigmas[[0, 1, 2, 24, 25]], [700, 545.73, 421.57, 0.002, 0], rtol=1e-4
    )


@pytest.mark.parametrize(
    ("sampler", "order"),
    [
        (sampling.Sampler(), 1),
        (sampling.Sampler(multistep=True), 2),
        (sampling.SAMPLERS["fast"], 2),
    ],
)
def test_solvers_converge_at_their_order(sampler, order):
    coarse, fine = (compute_solver_error(sampler, steps) for steps in (50, 100))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2)


def test_fast_sampler_matches_default_in_third_of_steps():
    default, fast = sampling.SAMPLERS.values()
    steps = round(25 * fast.step_share)
    assert steps <= 25 / 3
    assert (
        compute_solver_error(fast, steps)
        < compute_solver_error(default, 25)
        < compute_solver_error(default, steps) / 2
    )


@pytest.mark.parametrize("steps", [1, 2, 3, 1000])
@pytest.mark.parametrize("noise_range", [(700, 0.002), (40, 0.15)])
def test_fast_sigmas_stay_in_noise_range(steps, noise_range):
    sigmas = sampling.SAMPLERS["fast"].make_schedule(steps, noise_range).sigmas
    assert sigmas[0] == noise_range[0]
    assert sigmas[steps - 1] > noise_range[1] > sigmas[steps] == 0


def test_guidance_is_limited_to_guided_sigmas():
    limited = sampling.Sampler(guided_sigmas=(1, 100))
    assert limited.get_guidance_mask(4) == [False, True, True, False]  # 700, 70.5, 2.3 and 0.002


def test_edm_loss_is_zero_for_perfect_and_one_for_zero_output():
    clean, noise = jax.random.normal(jax.random.key(0), (2, 3, 20_000))
    sigma = jnp.array([0.05, 2.0, 80.0])
    velocity = (noise - sigma[:, None] * clean) / jnp.sqrt(1 + sigma[:, None] ** 2)
    for output, expected in (velocity, 0), (0 * velocity, 1):
        denoiser = EDM().make_denoiser(lambda *_, output=output: output)
        loss = EDM().compute_losses(denoiser, clean, noise, sigma)
        np.testing.assert_allclose(loss, expected, rtol=0.05, atol=1e-8)


def test_guidance_extrapolates_from_unconditional_output():
    def paired(noisy, sigma):
        return noisy + jnp.array([0, 0, 1, 1])[:, None]

    actual = apply_classifier_free_guidance(paired, jnp.arange(5.0))(
        jnp.asarray(NOISE), jnp.ones(2)
    )
    np.testing.assert_allclose(actual, NOISE + np.arange(5), atol=1e-6)
