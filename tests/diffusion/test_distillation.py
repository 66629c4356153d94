"""Against Gaussian data, whose exact sample is a linear function of the noise."""

import jax.numpy as jnp
import numpy as np
import pytest

from cavia_jax.diffusion.distillation import ProgressiveDistillation
from cavia_jax.diffusion.parameterization import EDM
from tests.diffusion.test_diffusion import MEAN, STD, denoise_gaussian

LEVELS = (40.0, 8.0, 2.0, 0.5)
CLEAN, NOISE = np.random.default_rng(0).standard_normal((2, 4, 1000), np.float32)


def denoise_as_perfect_student(noisy, sigma):
    """Returns the output whose Euler step to the next level reaches the exact solution."""
    following = jnp.array([*LEVELS[1:], 0])[:, None]
    sigma = sigma[:, None]
    # The first step starts from noise alone, which the teacher takes to be at its own σ = 700.
    start = jnp.where(sigma == 40, 700, sigma)
    unit = (noisy * jnp.hypot(1, start) / jnp.hypot(1, sigma) - MEAN) / jnp.hypot(STD, start)
    end, sigma_ratio = MEAN + unit * jnp.hypot(STD, following), following / sigma
    return (end - sigma_ratio * noisy) / (1 - sigma_ratio)


def test_only_student_on_teacher_trajectory_has_zero_loss():
    def compute_losses(student, sigmas=LEVELS):
        distillation = ProgressiveDistillation(
            LEVELS, teacher_steps=40, teacher_max_sigma=700, parameterization=EDM()
        )
        inputs = MEAN + STD * CLEAN, NOISE, jnp.array(sigmas)
        return np.array(distillation.compute_losses(student, denoise_gaussian, *inputs))

    assert np.all(
        compute_losses(denoise_as_perfect_student) < compute_losses(denoise_gaussian) / 300
    )
    assert compute_losses(denoise_gaussian, (200, 6, 2.5, 0.01)) == pytest.approx(
        compute_losses(denoise_gaussian)
    )
