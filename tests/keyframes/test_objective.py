import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cavia_jax import sharding
from cavia_jax.keyframes import generation
from cavia_jax.keyframes.conditioning import drop_conditions
from cavia_jax.keyframes.model import KeyframeModel, to_latents
from cavia_jax.keyframes.objective import Objective
from cavia_jax.keyframes.request import resolve_ddim_sampling
from tests.keyframes import tiny

OBJECTIVE = tiny.make_objective(condition_dropout=0.0, **{"transformer.depth": 2})
MODEL, PARAMS = OBJECTIVE.model, tiny.make_params(OBJECTIVE.model.config)
BATCHES = {"inpainting": tiny.make_photo_batch, "interpolation": tiny.make_video_batch}
compiled_loss = jax.jit(OBJECTIVE.loss)


def compute_loss(params, example):
    return float(compiled_loss(params, example))


def make_keys(count):
    return jax.random.split(jax.random.key(0), count)


@functools.cache
def get_example(task):
    """Returns two samples with absent patches, at noise levels where every input matters."""
    conditions = get_large_example(task).conditions
    fit = (conditions.timestep == 0) & ~conditions.present.all((1, 2, 3))
    example = jax.tree.map(lambda x: x[fit][:2], get_large_example(task))
    return example._replace(sigma=np.float32([0.7, 2.0]))


@functools.cache
def get_large_example(task):
    objective = tiny.make_objective()
    return jax.device_get(jax.jit(objective.prepare)({}, BATCHES[task](600), make_keys(600)))


@jax.jit
def denoise_example(example):
    noisy = example.clean + example.sigma[:, None, None, None, None] * example.noise
    return MODEL.make_denoiser(PARAMS, example.conditions)(noisy, example.sigma)


def replace_patches(example, where, value):
    """Sets the clean and the given patches of `example` to `value` at the mask `where`."""

    def replace(patches):
        return np.where(where[..., None], np.float32(value), patches)

    conditions = example.conditions._replace(patches=replace(example.conditions.patches))
    return example._replace(clean=replace(example.clean), conditions=conditions)


@pytest.mark.parametrize("task", BATCHES)
@pytest.mark.parametrize("value", [3.0, np.nan])
def test_masked_token_affects_neither_outputs_nor_loss(task, value):
    example = get_example(task)
    present = example.conditions.present
    other = replace_patches(example, ~present, value)
    generated_mask = present & ~example.conditions.given
    np.testing.assert_array_equal(
        denoise_example(other)[generated_mask], denoise_example(example)[generated_mask]
    )
    assert compute_loss(PARAMS, other) == compute_loss(PARAMS, example)

    one = np.zeros_like(present)
    one[tuple(np.argwhere(present & example.conditions.given)[0])] = True
    assert compute_loss(PARAMS, replace_patches(example, one, 3.0)) != compute_loss(PARAMS, example)


def decode_patches(patches):
    return MODEL.decode({}, to_latents(jnp.asarray(patches)))


def test_masking_frame_equals_omitting_it():
    example = get_example("inpainting")
    present = example.conditions.present.copy()
    present[:, 0] = False
    masked = example._replace(conditions=example.conditions._replace(present=present))
    without = jax.tree.map(lambda x: x[:, 1:] if x.ndim > 1 else x, example)
    np.testing.assert_allclose(denoise_example(masked)[:, 1:], denoise_example(without), atol=1e-5)


def test_masked_pixels_do_not_reach_loss_through_encoders():
    objective, batch = (
        tiny.make_objective(tiny.SVD, condition_dropout=0.0),
        jax.device_put(tiny.make_photo_batch()),
    )
    params, valid_mask = tiny.make_params(objective.model.config), batch["masks"][..., None]

    @jax.jit
    def compute_photo_loss(photos):
        return objective.loss(
            params, objective.prepare(params, batch | {"photos": photos}, make_keys(2))
        )

    photos = batch["photos"]
    assert compute_photo_loss(np.where(valid_mask, photos, 255 - photos)) == compute_photo_loss(
        photos
    )
    assert compute_photo_loss(np.where(valid_mask, 255 - photos, photos)) != compute_photo_loss(
        photos
    )


@pytest.mark.parametrize("task", BATCHES)
def test_loss_covers_only_noised_tokens(task):
    example = get_example(task)
    valid_mask = example.conditions.present & ~example.conditions.given
    squares = np.square(denoise_example(example) - example.clean).mean(-1)
    expected_losses = (1 + example.sigma**-2) * np.mean(squares, (1, 2, 3), where=valid_mask)
    assert compute_loss(PARAMS, example) == pytest.approx(np.mean(expected_losses), rel=1e-5)

    given = example.conditions.given[..., None]
    wrong = example._replace(clean=np.where(given, np.float32(100), example.clean))
    assert compute_loss(PARAMS, wrong) == compute_loss(PARAMS, example)


def test_unconditional_branch_ignores_conditions():
    example = get_example("inpainting")
    original, given = example.conditions, example.conditions.given
    altered = replace_patches(example, given, 3.0).conditions._replace(
        lighting=original.lighting + np.float32([1, 1, 0])[:, None],
        present=original.present ^ np.array([True, True, False])[:, None, None],
    )
    dropped = np.array([True, False])
    first, second = (
        denoise_example(example._replace(conditions=drop_conditions(each, dropped, example.noise)))
        for each in (original, altered)
    )
    np.testing.assert_array_equal(first[0], second[0])
    assert np.abs(first[1] - second[1])[~given[1]].max() > 0.01


def test_zero_guidance_ignores_photos():
    def sample_video(seed, guidance):
        photos, light = tiny.sample_pixels(1, 2, seed=seed), tiny.sample_pixels(1)
        conditions = generation.encode_conditions(MODEL, PARAMS, photos, light, None)
        noise = np.random.default_rng(0).standard_normal(conditions.patches.shape, np.float32)
        return generation.sample_patches(
            MODEL, PARAMS, conditions, noise, resolve_ddim_sampling(MODEL.config, 3, guidance)
        )[:, 2:]

    np.testing.assert_array_equal(sample_video(1, 0.0), sample_video(2, 0.0))
    assert np.abs(sample_video(1, 1.5) - sample_video(2, 1.5)).max() > 0.01
    np.testing.assert_allclose(sample_video(1, 1.00001), sample_video(1, 1.0), atol=1e-3)


@pytest.mark.parametrize("name", ["timestep", "indices", "lighting"])
def test_each_input_affects_generated_frames(name):
    example = get_example("interpolation")
    value = getattr(example.conditions, name).copy()
    value.flat[0] += 1
    other = example._replace(conditions=example.conditions._replace(**{name: value}))
    change = np.abs(denoise_example(other) - denoise_example(example))[:, 2:]
    assert change[0].max() > 1e-4
    assert not change[1].any()


def test_frame_order_matters_only_through_indices():
    example = get_example("interpolation")
    order = example.conditions.indices[0].argsort()
    in_time = jax.tree.map(lambda x: x[:, order] if x.ndim > 1 else x, example)
    np.testing.assert_allclose(
        denoise_example(in_time), denoise_example(example)[:, order], atol=1e-5
    )


def test_inpainting_draws_match_paper():
    clean, noise, sigma, conditions = get_large_example("inpainting")
    assert conditions.given[:, :2].all()
    assert set((~conditions.given[:, 2]).sum((1, 2))) == {13}  # 80% of 16
    np.testing.assert_allclose(conditions.given[:, 2].mean(0), 3 / 16, atol=0.06)
    dropped = conditions.timestep == 999
    assert dropped.mean() == pytest.approx(0.1, abs=0.03)
    assert not conditions.timestep[~dropped].any()
    np.testing.assert_allclose(conditions.patches[dropped], noise[dropped], atol=1e-6)
    np.testing.assert_array_equal(conditions.patches[~dropped], clean[~dropped])
    assert (~conditions.present[~dropped]).sum((2, 3)).tolist() == [[2, 1, 6]] * (~dropped).sum()
    assert np.median(sigma) == pytest.approx(4, rel=0.15)


def test_interpolation_jitters_and_drops_only_keyframe_patches():
    clean, _, _, conditions = get_large_example("interpolation")
    batch, valid_mask = tiny.make_video_batch(600), conditions.timestep == 0
    true = np.concatenate([batch["keyframes"], batch["between"]], axis=2)[:, 0] / 127.5 - 1
    change = np.abs(decode_patches(clean) - true).max((2, 3, 4))
    assert change[:, :2].min() > 0.01
    assert change[:, 2:].max() < 1e-5
    np.testing.assert_allclose(
        conditions.lighting[valid_mask, :, :3], 2 * true[valid_mask].mean((2, 3)), atol=1e-5
    )
    assert conditions.given.mean((0, 2, 3)).tolist() == [1, 1, 0, 0, 0]
    absent = 1 - conditions.present[valid_mask].mean((0, 2, 3))
    np.testing.assert_allclose(absent, [0.1, 0.1, 0, 0, 0], atol=0.015)


def test_training_and_sampling_build_same_conditions():
    plain = {"jitter.share": 0.0, "patch_dropout": 0.0, "lighting": "first"}
    objective = tiny.make_objective(
        condition_dropout=0.0, **{f"interpolation.{key}": value for key, value in plain.items()}
    )
    indices = np.int32([[[0, 16, *range(1, 16)]]])
    batch = {
        "keyframes": tiny.sample_pixels(1, 1, 2),
        "between": tiny.sample_pixels(1, 1, 15),
        "indices": indices,
    }
    photos = batch["keyframes"][:, 0]
    trained = jax.jit(objective.prepare)({}, batch, make_keys(1)).conditions
    sampled = generation.encode_conditions(MODEL, PARAMS, photos, photos[:, 0], None)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), trained, sampled)
    np.testing.assert_allclose(
        decode_patches(sampled.patches[:, :2]), photos / 127.5 - 1, atol=1e-6
    )


def test_fully_masked_sample_has_zero_loss():
    batch = tiny.make_photo_batch()
    example = jax.jit(OBJECTIVE.prepare)(
        {}, batch | {"masks": 0 * batch["masks"] > 0}, make_keys(2)
    )
    assert np.isfinite(denoise_example(example)).all()
    assert compute_loss(PARAMS, example) == 0


@pytest.mark.parametrize(
    "task", ["inpainting", pytest.param("interpolation", marks=pytest.mark.slow)]
)
def test_sharded_and_rematerialized_gradients_match(task):
    example = jax.tree.map(lambda x: x[:8], get_large_example(task))
    expected = jax.jit(jax.grad(OBJECTIVE.loss))(PARAMS, example)
    remat_objective = Objective(dataclasses.replace(MODEL, remat=True), OBJECTIVE.config)
    mesh = sharding.make_mesh(sharding.MeshConfig(fsdp=4))
    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, sharding.get_weight_shardings(PARAMS, mesh))
        actual = jax.jit(jax.grad(remat_objective.loss))(params, example)
    assert not params["transformer"]["block_0"]["out"]["kernel"].is_fully_replicated
    for gradient, reference in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.abs(reference).max() > 0
        np.testing.assert_allclose(gradient, reference, atol=1e-4 * np.abs(reference).max())


@pytest.mark.slow
def test_bfloat16_stays_near_float32():
    half = Objective(KeyframeModel(MODEL.config, jnp.bfloat16), OBJECTIVE.config)
    example = get_example("inpainting")
    assert float(jax.jit(half.loss)(PARAMS, example)) == pytest.approx(
        compute_loss(PARAMS, example), rel=0.02
    )
