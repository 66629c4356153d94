import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cavia_jax.diffusion.parameterization import LogNormal, append_dims
from cavia_jax.models.model import Model
from cavia_jax.multiview import generation
from cavia_jax.multiview.conditioning import ConditioningInputs
from cavia_jax.multiview.config import NoiseConfig
from cavia_jax.multiview.objective import Objective
from tests.training import tiny

MODEL = Model(tiny.make_config(fps_id=11, motion_id=40).model(None))


def prepare_random_batch(samples, **noise):
    rng, clips = np.random.default_rng(0), (samples, 2, 2)
    batch = {
        "frames": rng.integers(256, size=(*clips, 8, 8, 3), dtype=np.uint8),
        "camera_to_world": rng.standard_normal((*clips, 4, 4), np.float32),
        "intrinsics": np.tile(np.eye(3, dtype=np.float32), (*clips, 1, 1)),
    }
    keys = jax.random.split(jax.random.key(0), samples)
    return batch, jax.jit(Objective(MODEL, NoiseConfig(**noise)).prepare)({}, batch, keys)


def test_random_draws_have_configured_moments():
    _, example = prepare_random_batch(4000)
    for values, moments in (
        (np.log(example.sigma), (0.7, 1.6)),
        (np.log(example.conditions.ids[:, 2]), (-3, 0.5)),
        (example.noise, (0, 1)),
    ):
        assert (values.mean(), values.std()) == pytest.approx(moments, abs=0.05 * moments[1])
    dropped = ~np.any(example.conditions.image, axis=(1, 2, 3))
    assert dropped.mean() == pytest.approx(0.1, abs=0.015)
    assert np.any(example.conditions.rays[dropped], axis=(1, 2, 3, 4, 5)).all()


def test_perfect_network_has_zero_loss():
    _, example = prepare_random_batch(4)

    class Perfect(Model):
        def predict(self, params, scaled, level, conditions):
            sigma = append_dims(jnp.exp(4 * level), scaled)
            return (example.noise - sigma * example.latents) / jnp.sqrt(1 + sigma**2)

    objective = Objective(Perfect(MODEL.config), NoiseConfig())
    assert objective.loss({}, example) < 1e-8
    assert objective.loss({}, example._replace(noise=-example.noise)) > 0.1


def test_training_and_sampling_build_same_conditions():
    batch, example = prepare_random_batch(4, cond_aug=LogNormal(-20.0, 0.0), image_dropout=0.0)
    image, cameras = batch["frames"][:, 0, 0], (batch["camera_to_world"], batch["intrinsics"])
    no_noise = np.zeros(4, np.float32), np.zeros(image.shape, np.float32)
    sampled = generation.encode_conditions(
        MODEL, {}, ConditioningInputs(image, *cameras), *no_noise
    )
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), example.conditions, sampled)
    assert example.conditions.ids[0, :2].tolist() == [11, 40]
