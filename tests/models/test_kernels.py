"""Tests each kernel against a reference implementation, with gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from cavia_jax import sharding
from cavia_jax.models.kernels import attention, convolution, geglu, matmul


def sample_normals(*shapes, scale=1.0):
    rng = np.random.default_rng(0)
    return [jnp.asarray(scale * rng.standard_normal(shape, np.float32)) for shape in shapes]


def assert_same_with_gradients(kernel, reference, inputs, tolerance=1e-5):
    def compute_outputs(function):
        def run_with_vjp(*inputs):
            value, vjp = jax.vjp(function, *inputs)
            return function(*inputs), value, vjp(sample_normals(value.shape)[0])

        return jax.tree.leaves(jax.jit(run_with_vjp)(*inputs))

    for actual, expected in zip(compute_outputs(kernel), compute_outputs(reference), strict=True):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("max_scores", [10**6, 4 * 37**2, 37**2, 37 * 5, 1])
def test_blocked_attention_matches_reference(max_scores):
    blocked = partial(attention.blocked_attention, max_scores=max_scores)
    assert_same_with_gradients(
        blocked, attention.reference_attention, sample_normals(*[(3, 37, 2, 8)] * 3)
    )


@pytest.mark.parametrize("tokens", [224, 896, 1100, pytest.param(3584, marks=pytest.mark.slow)])
def test_splash_attention_matches_reference(tokens):
    splash = partial(attention.splash_attention, interpret=True)
    assert_same_with_gradients(
        splash, attention.reference_attention, sample_normals(*[(1, tokens, 2, 64)] * 3)
    )


@pytest.mark.parametrize("kernel", ["blocked", "splash", "cudnn"])
def test_masked_keys_are_ignored_by_fewer_queries(kernel, monkeypatch):
    dot_product_attention = jax.nn.dot_product_attention
    # XLA replaces the cuDNN call, so that the code around it runs on a CPU.
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *a, **k: dot_product_attention(*a, **k | {"implementation": "xla"}),
    )
    function = {
        "blocked": partial(attention.blocked_attention, max_scores=130 * 13),
        "splash": partial(attention.splash_attention, interpret=True),
        "cudnn": attention.cudnn_attention,
    }[kernel]
    mask = np.random.default_rng(0).random((2, 130)) < np.array([[0.3], [0.8]])

    def attend_to_unmasked(query, key, value):
        return jnp.stack(
            [dot_product_attention(query[i], key[i][mask[i]], value[i][mask[i]]) for i in range(2)]
        )

    assert_same_with_gradients(
        partial(function, key_mask=jnp.asarray(mask)),
        attend_to_unmasked,
        sample_normals((2, 65, 1, 64), *[(2, 130, 1, 64)] * 2),
    )


def test_sharded_queries_attend_to_all_unmasked_keys():
    key_mask = jnp.asarray(np.random.default_rng(0).random((2, 12)) < 0.6)

    def attend_on_mesh(*qkv):
        with sharding.use_width_axis(2):
            return attention.compute_attention(*(x[:, None] for x in qkv), key_mask[:, None])[:, 0]

    reference = partial(attention.reference_attention, key_mask=key_mask)
    with jax.set_mesh(sharding.make_mesh(sharding.MeshConfig(spatial=4))):
        assert_same_with_gradients(attend_on_mesh, reference, sample_normals(*[(2, 12, 1, 4)] * 3))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_large_scores_stay_finite_in_half_precision(dtype):
    large = jnp.full((1, 50, 1, 64), 40, dtype)
    np.testing.assert_array_equal(attention.compute_attention(large, large, large), large)


def test_cross_frame_attention_does_not_materialize_scores():
    tokens = 14 * 32 * 32
    shape = jax.ShapeDtypeStruct((1, tokens, 5, 64), jnp.float32)
    gradient = jax.grad(lambda *qkv: attention.compute_attention(*qkv).sum(), (0, 1, 2))
    memory = jax.jit(gradient).lower(shape, shape, shape).compile().memory_analysis()
    assert memory.temp_size_in_bytes < tokens**2  # a quarter of one head's scores


@pytest.mark.parametrize("rows", [(), (4,), (4, 2), (4, 1), (4, 3, 2)])
def test_sharded_attention_matches_reference(rows):
    qkv = sample_normals(*[(*rows, 8, 1, 4)] * 3)
    expected = attention.reference_attention(*(x.reshape(-1, 8, 1, 4) for x in qkv))
    with jax.set_mesh(sharding.make_mesh(sharding.MeshConfig(fsdp=2, view=2), jax.devices()[:4])):
        actual = jax.jit(attention.compute_attention)(*qkv)
    np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=1e-5)


def test_tpu_mesh_selects_splash_for_supported_shapes():
    device = AbstractDevice("TPU v5p", 2, "tpu")
    mesh = AbstractMesh((1, 4, 1, 1), sharding.AXES, (AxisType.Auto,) * 4, abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        assert attention.choose_kernel(896, 64, jnp.bfloat16) is attention.splash_attention
        for arguments in (896, 64, jnp.float32), (14, 64, jnp.bfloat16), (1024, 512, jnp.bfloat16):
            assert attention.choose_kernel(*arguments) is attention.blocked_attention


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"),
    [
        ((2, 2), (3, 3), 1, [(1, 1), (1, 1)]),
        ((4, 7), (3, 3), 2, [(1, 1), (1, 1)]),
        ((4, 6), (3, 3), 2, [(0, 1), (0, 1)]),
        ((1, 9), (3, 1), 1, [(1, 1), (0, 0)]),
        ((4, 8), (4, 4), 4, [(0, 0), (0, 0)]),
    ],
)
def test_small_image_convolution_matches_xla(size, window, stride, padding):
    def reference(x, kernel):
        axes = ("NHWC", "OHWI", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, axes)

    actual = partial(convolution.convolve, stride=stride, padding=padding)
    assert_same_with_gradients(actual, reference, sample_normals((3, *size, 5), (6, *window, 5)))


@pytest.mark.parametrize("size", [(1, 1), (3, 4), (5, 7)])
def test_upsample_and_convolve_matches_explicit_upsampling(size):
    def reference(x, kernel):
        doubled, axes = x.repeat(2, axis=1).repeat(2, axis=2), ("NHWC", "OHWI", "NHWC")
        return jax.lax.conv_general_dilated(doubled, kernel, (1, 1), "SAME", None, None, axes)

    inputs = sample_normals((2, *size, 3), (4, 3, 3, 3))
    assert_same_with_gradients(convolution.upsample_and_convolve, reference, inputs)


@pytest.mark.parametrize("rows", [128, 75])
def test_fused_geglu_matches_unfused(rows):
    x, *weights = sample_normals((2, rows, 192), (192, 256), (192, 256), (256,), (256,), scale=0.5)
    fused = lambda x, weights: geglu.compute_fused_geglu(x, weights, True)  # noqa: E731
    assert_same_with_gradients(fused, geglu.compute_unfused_geglu, [x, tuple(weights)])


def test_kernel_gelu_matches_exact_gelu():
    gates = np.concatenate([np.linspace(-12, 12, 1020), [-1e4, -40, 40, 1e4]], dtype=np.float32)
    zeros = np.zeros((64, len(gates)), np.float32)
    weights = zeros, zeros, np.ones_like(gates), gates
    actual = jax.jit(geglu.compute_fused_geglu, static_argnums=2)(zeros[:, :1].T, weights, True)
    np.testing.assert_allclose(actual[0], jax.nn.gelu(gates, approximate=False), atol=2e-6, rtol=0)


@pytest.mark.parametrize("window", [(3, 3), (3, 1), (2, 4)])
def test_custom_cpu_gradients_match_xla(window):
    inputs = sample_normals((2, 6, 5, 3), (4, *window, 3), (4, 7))
    padding = [((side - 1) // 2, side // 2) for side in window]

    def reference(x, kernel, dense):
        axes = ("NHWC", "OHWI", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), padding, None, None, axes) @ dense

    def actual(x, kernel, dense):
        return matmul.project(convolution.convolve(x, kernel, 1, padding), dense)

    assert str(jax.make_jaxpr(actual)(*inputs)).count("custom_vjp_call") == 2
    assert_same_with_gradients(actual, reference, inputs)


@pytest.mark.parametrize(
    ("tokens", "block"), [(200, 256), (3584, 896), (5760, 1024), (10_080, 1024), (14_400, 768)]
)
def test_splash_block_sizes_lower_for_tpu(tokens, block):
    assert attention.choose_splash_block_size(tokens) == block
    heads = jax.ShapeDtypeStruct((1, tokens, 1, 64), jnp.bfloat16)
    gradient = jax.jit(jax.grad(lambda x: attention.splash_attention(x, x, x).sum()))
    with jax.sharding.use_abstract_mesh(sharding.make_abstract_mesh((1, 1, 1), "TPU v5")):
        text = gradient.trace(heads).lower(lowering_platforms=("tpu",)).as_text()
    assert "splash_mha_dkv" in text
    assert f"x{tokens + -tokens % block}x64xbf16" in text
