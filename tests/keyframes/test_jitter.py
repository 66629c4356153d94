import itertools

import jax
import numpy as np
import pytest
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from PIL import Image, ImageEnhance

from cavia_jax.keyframes.jitter import Jitter, apply_color_adjustments

ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
MAX_AMOUNTS, DEFAULT_ORDER = np.array([0.75, 0.5, 0.6, 0.5]), np.arange(4)
jitted_adjustments = jax.jit(apply_color_adjustments)


def adjust_with_reference_library(pixels, operation, amount):
    if operation < 3:
        return ENHANCERS[operation](Image.fromarray(pixels)).enhance(1 + amount)
    hsv = rgb_to_hsv(pixels / 255)
    hsv[..., 0] = (hsv[..., 0] + amount) % 1
    return 255 * hsv_to_rgb(hsv)


@pytest.mark.parametrize("operation", range(4))
def test_each_adjustment_matches_pillow_or_matplotlib(operation):
    pixels = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    pixels[0, :3] = np.array([[0], [128], [255]])  # grey has no hue
    for amounts in np.linspace(-1, 1, 8)[:, None] * MAX_AMOUNTS * np.eye(4)[operation]:
        actual = 255 * np.asarray(jitted_adjustments(pixels / 255, amounts, DEFAULT_ORDER))
        rounding = 1.5 if operation < 3 else 1e-3  # Pillow works in whole levels
        np.testing.assert_allclose(
            actual,
            adjust_with_reference_library(pixels, operation, amounts[operation]),
            atol=rounding,
        )


def test_adjustments_apply_in_given_order():
    rng = np.random.default_rng(0)
    for order in itertools.permutations(range(4)):
        image, amounts = rng.random((8, 8, 3)), rng.uniform(-1, 1, 4) * MAX_AMOUNTS
        combined = jitted_adjustments(image, amounts, np.array(order))
        for operation in order:
            image = jitted_adjustments(image, amounts * np.eye(4)[operation], DEFAULT_ORDER)
        np.testing.assert_allclose(combined, image, atol=1e-5)


def test_factors_cover_range_and_vary_within_sample():
    jitter, keys = Jitter(share=0.75), jax.random.split(jax.random.key(0), 2000)
    grey = np.full((2, 1, 1, 3), 0.4, np.float32)  # only brightness changes it
    factors = np.asarray(jax.jit(jax.vmap(jitter, (0, None)))(keys, grey))[..., 0, 0, 0] / 0.4
    jittered_factors = factors[(factors != 1).all(axis=1)]
    assert len(jittered_factors) / len(factors) == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(
        np.quantile(jittered_factors, [0, 0.5, 1]), [0.25, 1, 1.75], atol=0.04
    )
    assert abs(np.corrcoef(jittered_factors.T)[0, 1]) < 0.1
