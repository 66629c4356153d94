"""The attention processor, through the two examples that use it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from einops import rearrange

from cavia_jax.cameras.presets import preset
from cavia_jax.data.synthetic.rooms import generate_samples
from cavia_jax.models import transformer
from cavia_jax.models.attention_processor import AttentionLayer, VideoCameras
from cavia_jax.models.kernels.attention import compute_attention
from examples.epipolar_attention import compute_epipolar_mask
from examples.prope import ProjectiveAttention
from tests.cameras.geometry import sample_path

GRID = (1, 2, 3, 4, 5)
GROUPINGS = [transformer.CROSS_VIEW, transformer.CROSS_FRAME]


def sample_cameras():
    paths = [sample_path(seed, 3) for seed in range(2)]
    arrays = ([getattr(path, name) for path in paths] for name in VideoCameras._fields)
    return VideoCameras(*(jnp.array([values], jnp.float32) for values in arrays))


def run_prope(grouping, cameras):
    layer = AttentionLayer(grouping, GRID, False, cameras)
    values = np.random.default_rng(0).standard_normal((3, *GRID, 2, 16), "f4")
    qkv = map(layer.to_tokens, jnp.asarray(values))
    return ProjectiveAttention().apply({}, *qkv, layer)


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_prope_depends_only_on_relative_cameras(grouping):
    cameras, attend = sample_cameras(), jax.jit(run_prope, static_argnums=0)
    world = sample_path(7, 2).camera_to_world[1]
    expected = attend(grouping, cameras)
    in_other_world = cameras._replace(camera_to_world=world @ cameras.camera_to_world)
    np.testing.assert_allclose(attend(grouping, in_other_world), expected, atol=2e-3)

    moved = cameras._replace(camera_to_world=cameras.camera_to_world.at[0, 0, 0, 0, 3].add(0.5))
    zoomed = cameras._replace(intrinsics=cameras.intrinsics.at[0, 0, 0, 0, 0].multiply(2))
    for changed in moved, zoomed:
        assert np.abs(attend(grouping, changed) - expected).max() > 0.1


def test_pairwise_mask_matches_jax_attention():
    rng = np.random.default_rng(0)
    qkv = jnp.asarray(rng.standard_normal((3, 2, 7, 2, 8), "f4"))
    mask = jnp.asarray((rng.random((2, 7, 7)) < 0.4) | np.eye(7, dtype=bool))
    expected = jax.nn.dot_product_attention(*qkv, mask=mask[:, None])
    np.testing.assert_allclose(jax.jit(compute_attention)(*qkv, mask=mask), expected, atol=1e-5)


@pytest.mark.parametrize("move", ["orbit-left:25", "arc-up+dolly-in", "truck-right+zoom-in"])
def test_epipolar_mask_admits_true_match_of_ray_traced_points(move):
    side = 16
    room = generate_samples(np.arange(1), views=2, frames=2, size=(side, side))
    depth, intrinsics = np.asarray(room["depth"])[0, 0, 0], np.asarray(room["intrinsics"])[0, 0, 0]
    other = preset(move, 2)[1]
    centers = (np.stack(np.meshgrid(range(side), range(side)), -1) + 0.5) / side
    points = depth[..., None] * np.insert(centers, 2, 1, -1) @ np.linalg.inv(intrinsics).T
    pose = other.camera_to_world[0]
    projected = ((points - pose[:3, 3]) @ pose[:3, :3] @ other.intrinsics[0].T).reshape(-1, 3)
    columns, rows = np.floor(side * projected[:, :2] / projected[:, 2:]).astype(int).T
    is_inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < side)

    arrays = np.stack([np.eye(4), pose]), np.stack([intrinsics, other.intrinsics[0]])
    cameras = VideoCameras(*(jnp.asarray(x[None, :, None], jnp.float32) for x in arrays))
    layer = AttentionLayer(transformer.CROSS_VIEW, (1, 2, 1, side, side), False, cameras)
    mask = rearrange(
        np.asarray(compute_epipolar_mask(layer)), "1 1 (v n) (u m) -> v u n m", v=2, u=2
    )
    assert is_inside.sum() > 50
    assert mask[0, 1][is_inside.nonzero()[0], (rows * side + columns)[is_inside]].all()
    assert mask[0, 1].mean() < 0.3
    assert mask[0, 0].all()
