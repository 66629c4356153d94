"""A model's config selects one parameterisation for its denoiser, loss and initial sample."""

import numpy as np
import pytest

from cavia_jax.diffusion.parameterization import EDM, CleanPrediction, Inpainting, InpaintingTarget
from cavia_jax.models.config import ModelConfig, Switches
from cavia_jax.models.model import Model
from cavia_jax.models.unet import Conditions

CLEAN, NOISE, FILL = np.random.default_rng(0).standard_normal((3, 2, 5, 6), np.float32)
PIXEL_MASK = np.broadcast_to([True, False], (2, 5, 2))  # the first three channels
TARGET = InpaintingTarget(FILL, PIXEL_MASK)
SIGMA = np.float32([0.5, 4.0])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, EDM),
        ({"predicts_clean": True}, CleanPrediction),
        ({"inpaints": True}, Inpainting),
        ({"inpaints": True, "predicts_clean": True}, Inpainting),
    ],
)
def test_config_and_not_conditions_selects_parameterization(keys, expected):
    model = Model(ModelConfig(switches=Switches(warp=True), autoencoder=None, **keys))
    conditions = Conditions(*[None] * 5, inpainting_target=TARGET)
    assert type(model.get_parameterization(conditions)) is expected


def test_clean_prediction_loss_weight_is_bounded_at_low_noise():
    parameterization = CleanPrediction()
    denoiser = parameterization.make_denoiser(lambda *_: CLEAN + 1)
    losses = parameterization.compute_losses(denoiser, CLEAN, NOISE, np.float32([1e-4, 1e4]))
    np.testing.assert_allclose(losses, [1 / 0.3**2, 1], rtol=1e-5)


def test_inpainting_changes_and_scores_only_masked_pixels():
    parameterization = Inpainting(TARGET)
    denoiser = parameterization.make_denoiser(lambda *_: CLEAN - FILL)
    denoised = denoiser(CLEAN + NOISE, SIGMA)
    np.testing.assert_allclose(denoised[..., :3], CLEAN[..., :3], atol=1e-6)
    np.testing.assert_array_equal(denoised[..., 3:], FILL[..., 3:])
    assert parameterization.compute_losses(denoiser, CLEAN, NOISE, SIGMA).max() < 1e-10
    assert parameterization.compute_losses(denoiser, CLEAN + 1, NOISE, SIGMA).min() > 0.4


def test_inpainting_starts_around_fill_latents():
    actual = Inpainting(TARGET).make_initial_sample(NOISE, 0.75)
    np.testing.assert_allclose(actual, FILL + 1.25 * NOISE, atol=1e-6)
