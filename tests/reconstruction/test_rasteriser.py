"""Tests the tiled rasteriser against a reference that evaluates every Gaussian at every pixel."""

from functools import partial

import jax
import numpy as np
import pytest
from plyfile import PlyData
from scipy.spatial.transform import Rotation
from scipy.special import expit

from cavia_jax.cameras import pinhole
from cavia_jax.reconstruction import rasteriser
from cavia_jax.reconstruction.gaussians import Gaussians, write_ply
from tests.cameras.geometry import make_rigid_transforms

SIZE, CAPACITY = (22, 31), 6000  # neither side is a whole number of tiles
POSE, INTRINSICS = (
    make_rigid_transforms([0.3, -0.5, 0.2], [1, 2, -1]),
    pinhole(0.8, 1.2, 0.45, 0.55),
)
BACKGROUND = np.array([0.2, 0.9, 0.5])
WEIGHTS = np.random.default_rng(0).normal(size=(*SIZE, 3))


def sample_scene(seed, count=300):
    """Returns Gaussians of varied size, shape and opacity, some outside or behind the view."""
    rng = np.random.default_rng(seed)
    local = rng.uniform([-1.5, -1, -0.5], [1.5, 1, 3], (count, 3))
    return Gaussians(
        local @ POSE[:3, :3].T + POSE[:3, 3],
        rng.normal(-2.8, 0.8, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.normal(-1, 3, count),
        rng.random((count, 3)),
    )


def render_reference(scene):
    """Renders `scene` by Kerbl et al.'s equations, back to front, in double precision."""
    to_camera = np.linalg.inv(POSE)
    intrinsics = np.diag([SIZE[1], SIZE[0], 1]) @ INTRINSICS
    pixels = np.dstack(np.meshgrid(np.arange(SIZE[1]), np.arange(SIZE[0]))) + 0.5
    local = scene.centers @ to_camera[:3, :3].T + to_camera[:3, 3]
    rotations = Rotation.from_quat(scene.quaternions, scalar_first=True).as_matrix()
    image = np.broadcast_to(BACKGROUND, (*SIZE, 3))
    for i in np.argsort(-local[:, 2]):
        if (depth := local[i, 2]) <= 0.05:
            break
        center = (intrinsics @ local[i] / depth)[:2]
        clamped = np.clip(center, -0.15 * np.array(SIZE[::-1]), 1.15 * np.array(SIZE[::-1]))
        jacobian = np.column_stack([intrinsics[:2, :2], intrinsics[:2, 2] - clamped]) / depth
        axes = jacobian @ to_camera[:3, :3] @ rotations[i] @ np.diag(np.exp(scene.log_scales[i]))
        conic, offset = np.linalg.inv(axes @ axes.T + 0.3 * np.eye(2)), pixels - center
        falloff = np.exp(-0.5 * np.einsum("hwi,ij,hwj->hw", offset, conic, offset))
        alpha = np.minimum(expit(scene.logit_opacities[i]) * falloff, 0.99)[..., None]
        image = image + (alpha >= 1 / 255) * alpha * (scene.colors[i] - image)
    return image


@jax.jit
@partial(jax.grad, has_aux=True)
def compute_gradient_and_image(scene):
    camera = (np.float32(x) for x in (POSE, INTRINSICS, BACKGROUND))
    image, overlap_count = rasteriser.render_gaussians(scene, *camera, size=SIZE, capacity=CAPACITY)
    return (image * WEIGHTS).sum(), (image, overlap_count)


@pytest.mark.parametrize("seed", range(5))
def test_image_matches_reference_rasterizer(seed):
    scene = sample_scene(seed)
    _, (image, overlap_count) = compute_gradient_and_image(scene)
    # More than one chunk for each tile, and more than one batch of them.
    assert 48 * rasteriser.CHUNK_SIZE < overlap_count <= CAPACITY
    np.testing.assert_allclose(image, render_reference(scene), atol=1e-4)


@pytest.mark.parametrize("field", Gaussians._fields)
def test_gradients_match_finite_differences(field):
    scene = sample_scene(0)
    values = getattr(scene, field)
    perturbation = 1e-8 * np.random.default_rng(1).normal(size=values.shape)
    plus, minus = (
        render_reference(scene._replace(**{field: values + sign * perturbation}))
        for sign in (1, -1)
    )
    gradient = np.asarray(getattr(compute_gradient_and_image(scene)[0], field), np.float64)
    expected = ((plus - minus) * WEIGHTS).sum() / 2
    assert (gradient * perturbation).sum() == pytest.approx(expected, rel=2e-3, abs=0)


def test_scene_behind_camera_renders_background():
    scene = sample_scene(0)
    gradient, (image, overlap_count) = compute_gradient_and_image(
        scene._replace(centers=scene.centers - 9 * POSE[:3, 2])
    )
    assert overlap_count == 0
    np.testing.assert_allclose(image, np.broadcast_to(BACKGROUND, image.shape), atol=1e-6)
    assert not any(np.any(values) for values in gradient)


@pytest.mark.slow
def test_backward_pass_does_not_store_per_pixel_overlaps():
    size, capacity = (1024, 1024), 2**23
    scene = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((2**20, *x.shape[1:]), np.float32), sample_scene(0)
    )

    def compute_loss(scene):
        camera = (np.float32(x) for x in (POSE, INTRINSICS, BACKGROUND))
        return rasteriser.render_gaussians(scene, *camera, size=size, capacity=capacity)[0].sum()

    step = jax.jit(jax.grad(compute_loss))
    temp_bytes = step.lower(scene).compile().memory_analysis().temp_size_in_bytes
    assert temp_bytes < 200 * capacity  # autodiff would keep several arrays of 64 bytes for each
    assert jax.export.export(step, platforms=["tpu", "cuda"])(scene).mlir_module()


def test_ply_round_trips_through_plyfile(tmp_path):
    scene = sample_scene(0)
    write_ply(tmp_path / "splat.ply", scene.scaled(2))
    vertex = PlyData.read(tmp_path / "splat.ply")["vertex"]

    def stack_columns(*names):
        return np.stack([vertex[name] for name in names], axis=1)

    assert len(vertex.properties) == 62
    loaded = Gaussians(
        stack_columns("x", "y", "z") / 2,
        np.log(np.exp(stack_columns("scale_0", "scale_1", "scale_2")) / 2),
        stack_columns("rot_0", "rot_1", "rot_2", "rot_3"),
        vertex["opacity"],
        0.5 + 0.28209479177387814 * stack_columns("f_dc_0", "f_dc_1", "f_dc_2"),
    )
    np.testing.assert_allclose(render_reference(loaded), render_reference(scene), atol=1e-4)
    np.testing.assert_allclose(np.linalg.norm(loaded.quaternions, axis=1), 1, atol=1e-6)
