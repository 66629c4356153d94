"""Tests the initial depth estimate and the elliptical path."""

import cv2
import numpy as np
import pytest

from cavia_jax.cameras import Cameras, pinhole, stereo
from cavia_jax.cameras.presets import preset
from cavia_jax.reconstruction import initialization
from cavia_jax.reconstruction.run import make_ellipse_path
from tests.cameras.geometry import make_rigid_transforms, project_point, sample_path


def render_wall(depth):
    """Returns frames and cameras of a flat wall at `depth`, which shifts two pixels per frame."""
    texture = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    texture = cv2.resize(texture, (96, 64), interpolation=cv2.INTER_CUBIC)
    frames = np.array([texture[:, 2 * i : 2 * i + 64] for i in range(7)])
    positions = np.arange(7)[:, None] * [2 / 64 * depth, 0, 0]
    return frames, Cameras(make_rigid_transforms(positions=positions), pinhole(1, 1))


@pytest.mark.parametrize("depth", [0.01, 1, 700])
def test_typical_depth_is_recovered_at_any_scale(depth):
    assert stereo.estimate_typical_depth(*render_wall(depth)) == pytest.approx(depth, rel=0.08)


def test_initial_gaussians_cover_surface_once():
    scene = initialization.init_gaussians(*render_wall(1))
    assert np.mean(np.abs(scene.centers[:, 2] - 1) < 0.05) > 0.97
    assert len(scene.centers) == pytest.approx(64 * 76 / initialization.SPACING**2, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_path_is_elliptical_and_faces_one_point(seed):
    cameras = sample_path(seed)
    path = make_ellipse_path(cameras, depth=9)
    offsets = path.positions - cameras.positions.mean(0)
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)[:, None]
    np.testing.assert_allclose(
        offsets, np.cos(angles) * offsets[0] + np.sin(angles) * offsets[4], atol=1e-9
    )
    assert offsets[0] @ offsets[4] == pytest.approx(0, abs=1e-9)
    focus = (cameras.positions + 9 * cameras.camera_to_world[:, :3, 2]).mean(0)
    np.testing.assert_allclose(project_point(path, focus), path.intrinsics[:, :2, 2], atol=1e-9)


@pytest.mark.parametrize("move", ["truck-left", "dolly-in", "orbit-right"])
@pytest.mark.parametrize("depth", [0.3, 3])
def test_simple_paths_give_upright_forward_views(move, depth):
    path = make_ellipse_path(preset(move, 14), depth)
    assert len(np.unique(path.positions.round(3), axis=0)) == 16
    assert (path.camera_to_world[:, 1, 1] > 0.8).all()
    assert (path.camera_to_world[:, 2, 2] > 0).all()
