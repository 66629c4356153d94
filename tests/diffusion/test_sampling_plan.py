import dataclasses

import numpy as np
import pytest

from cavia_jax import Sampler
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.models.config import ModelConfig, VideoSettings
from cavia_jax.multiview.config import SamplingConfig
from tests.training import tiny

STUDENT = VideoSettings(steps=2, guidance=(3.0, 3.0), student_sigmas=(20.0, 1.0))


@pytest.mark.parametrize(
    ("settings", "options", "steps", "pass_count"),
    [
        (VideoSettings(), {}, 25, 50),
        (VideoSettings(), {"guidance": 1}, 25, 25),
        (VideoSettings(), {"sampler": "fast"}, 8, 16),
        (VideoSettings(), {"sampler": Sampler(guided_sigmas=(1, 100)), "steps": 4}, 4, 6),
        (VideoSettings(sampler="fast", steps=8), {}, 8, 16),
        (VideoSettings(sampler="fast", steps=8), {"sampler": "default"}, 25, 50),
        (VideoSettings(steps=2), {"sampler": "fast"}, 2, 4),
        (STUDENT, {}, 2, 2),
    ],
)
def test_only_guided_steps_cost_two_passes(settings, options, steps, pass_count):
    plan = resolve_sampling(ModelConfig(settings=settings, autoencoder=None), **options)
    assert (plan.steps, plan.pass_count) == (steps, pass_count)


@pytest.mark.parametrize(("steps", "expected"), [(None, 8), (8, 8), (12, 12)])
def test_model_trained_with_fast_sampler_takes_its_configured_steps(steps, expected):
    config = tiny.make_config()
    config = dataclasses.replace(config, sampling=SamplingConfig(sampler="fast", steps=steps))
    assert resolve_sampling(config.model(None)).steps == expected


def test_fast_sampler_of_latent_model_is_euler_on_diffusers_aligned_sigmas():
    from diffusers.schedulers import AysSchedules

    expected = AysSchedules["StableDiffusionVideoSigmas"]
    sigmas, *coefficients = resolve_sampling(ModelConfig(), "fast").schedule
    np.testing.assert_allclose(sigmas[:11], expected, rtol=1e-6)
    assert not np.any(coefficients)
    doubled = resolve_sampling(ModelConfig(), "fast", 19).schedule.sigmas
    np.testing.assert_allclose(doubled[[1, 2]], [np.sqrt(700 * 54.5), 54.5], rtol=1e-6)


def test_student_plan_uses_its_own_sigmas():
    plan = resolve_sampling(ModelConfig(settings=STUDENT))
    assert plan.is_distilled
    assert plan.schedule.sigmas[:3].tolist() == [20, 1, 0]
    assert "σ = [20.0, 1.0], with guidance 3 to 3 built in" in plan.description
