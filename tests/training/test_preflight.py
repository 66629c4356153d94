from functools import partial

import jax
import jax.numpy as jnp
import pytest

from cavia_jax.errors import CaviaError
from cavia_jax.models.kernels import attention
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import preflight
from tests.training import tiny, toy


def attend_without_scaling(query, key, value):
    return attention.reference_attention(8 * query, key, value)


def attend_without_key_gradient(query, key, value):
    return attention.reference_attention(query, jax.lax.stop_gradient(key), value)


def attend_with_nan_output(query, key, value):
    return attention.reference_attention(query, key, value) * jnp.nan


@pytest.mark.parametrize(
    "kernel", [attend_without_scaling, attend_without_key_gradient, attend_with_nan_output]
)
def test_wrong_kernel_stops_run_before_writing(kernel, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "choose_kernel", lambda *_: kernel)
    with pytest.raises(CaviaError, match="fused attention over 128 tokens"):
        toy.train(tmp_path / "run")
    assert not (tmp_path / "run").exists()
    assert toy.train(tmp_path / "run", check_kernels=False, steps=1).any()


def test_correct_bfloat16_kernel_is_well_within_tolerance():
    kernel = partial(attention.splash_attention, interpret=True)
    assert (
        preflight.compute_kernel_error(kernel, 224, 64, jnp.bfloat16)
        < preflight.KERNEL_TOLERANCE / 5
    )


def test_ignored_key_mask_fails_only_masked_check(monkeypatch):
    def kernel(query, key, value, key_mask=None):
        return attention.reference_attention(query, key, value)

    monkeypatch.setattr(attention, "choose_kernel", lambda *_: kernel)
    preflight.check_kernels({(32, 8)}, jnp.float32)
    with pytest.raises(CaviaError, match="over 32 tokens"):
        preflight.check_kernels({(32, 8)}, jnp.float32, masked=True)


def test_kernel_that_needs_all_queries_fails_only_sharded_check(monkeypatch):
    def kernel(query, key, value):
        return attention.reference_attention(query, *(x[:, : query.shape[1]] for x in (key, value)))

    monkeypatch.setattr(attention, "choose_kernel", lambda *_: kernel)
    preflight.check_kernels({(32, 8)}, jnp.float32)
    with pytest.raises(CaviaError, match="over 32 tokens"):
        preflight.check_kernels({(32, 8)}, jnp.float32, query_shards=2)


def test_long_sequence_is_checked_against_blocked_attention(monkeypatch):
    kernel = attention.reference_attention
    monkeypatch.setattr(preflight, "MAX_REFERENCE_TOKENS", 16)
    monkeypatch.delattr(attention, "reference_attention")
    assert preflight.compute_kernel_error(kernel, 32, 8, jnp.float32, masked=True) < 1e-5


def test_attention_shapes_match_unet(monkeypatch):
    unet = {"unet.widths": (8, 16), "unet.heads": (1, 4), "unet.attention": (True, False)}
    experiment, used_shapes = MultiView(tiny.make_config(unet, frames=3)), set()
    trained, objective = experiment.get_weight_shapes()[0], experiment.objective

    def record(token_count, head_dim, dtype):
        used_shapes.add((token_count, head_dim))
        return attention.reference_attention

    def loss(params, batch):
        return objective.loss(params, objective.prepare({}, batch, jax.random.key(0)[None]))

    monkeypatch.setattr(attention, "choose_kernel", record)
    for _, batch in experiment.planned_batches(1)[0]:
        jax.eval_shape(loss, trained, batch)
    assert used_shapes == experiment.attention_shapes()
