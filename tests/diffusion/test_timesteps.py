import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from cavia_jax.diffusion.sampling import SamplerState, run_sampler_steps
from cavia_jax.diffusion.timesteps import TimestepParameterization, Timesteps

NOISE = np.random.default_rng(0).standard_normal((3, 5), np.float32)


def compute_alpha_bar(timestep, shift):
    return 1 / (1 + (shift * np.tan(np.pi / 2 * timestep / 1000)) ** 2)


def test_sampling_matches_reference_ddim():
    def network(x, timestep):
        return jnp.tanh(x) + timestep[:, None] / 2000

    timesteps, x = Timesteps(shift=3.0), NOISE.astype(np.float64)
    parameterization = TimestepParameterization(timesteps, np.ones(3, bool))
    schedule = timesteps.make_ddim_schedule(50)
    state = SamplerState.from_sample(
        parameterization.make_initial_sample(NOISE, schedule.sigmas[0])
    )
    actual = run_sampler_steps(parameterization.make_denoiser(network), state, schedule, 0, 50)
    times = np.linspace(999, 0, 51).round()
    for now, then in itertools.pairwise(times):
        a, b, v = compute_alpha_bar(now, 3), compute_alpha_bar(then, 3), np.tanh(x) + now / 2000
        clean, noise = a**0.5 * x - (1 - a) ** 0.5 * v, (1 - a) ** 0.5 * x + a**0.5 * v
        x = b**0.5 * clean + (1 - b) ** 0.5 * noise
    np.testing.assert_allclose(actual.sample, x, atol=1e-4)


@pytest.mark.parametrize("prediction", ["v", "clean"])
def test_loss_equals_mse_of_network_output(prediction):
    timesteps, times, clean = Timesteps(2.0, prediction), np.float32([1, 500, 999]), NOISE[::-1]
    a, sigma = compute_alpha_bar(times, 2)[:, None].astype(np.float64), timesteps.to_sigma(times)
    target = a**0.5 * NOISE - (sigma**2 / (1 + sigma**2))[:, None] ** 0.5 * clean

    def network(_, timestep):
        np.testing.assert_allclose(timestep, times, rtol=1e-5)
        return (target if prediction == "v" else clean) + 0.5

    parameterization = TimestepParameterization(timesteps, np.ones(3, bool))
    losses = parameterization.compute_losses(
        parameterization.make_denoiser(network), clean, NOISE, sigma
    )
    np.testing.assert_allclose(losses, 0.25, rtol=1e-2)


@pytest.mark.parametrize("steps", [1, 7, 1000])
def test_only_last_sigma_is_zero(steps):
    sigmas = Timesteps().make_ddim_schedule(steps).sigmas
    assert (sigmas[:steps] > 0).all()
    assert sigmas[steps] == 0
