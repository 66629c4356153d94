import numpy as np
import pytest

from cavia_jax.cameras import Cameras, pinhole
from cavia_jax.cameras.rays import compute_plucker_rays
from tests.cameras.geometry import project_point, sample_path

HEIGHT, WIDTH = 3, 5
seeds = pytest.mark.parametrize("seed", range(4))


def compute_directions_and_moments(cameras):
    plucker = compute_plucker_rays(cameras.camera_to_world, cameras.intrinsics, HEIGHT, WIDTH)
    return np.split(np.asarray(plucker), 2, axis=-1)


@seeds
def test_ray_projects_to_cell_center(seed):
    camera = sample_path(seed)[0]
    directions = compute_directions_and_moments(camera)[0][0]
    for row, column in np.ndindex(HEIGHT, WIDTH):
        projected = project_point(camera, camera.positions[0] + 4 * directions[row, column])[0]
        np.testing.assert_allclose(
            projected * (WIDTH, HEIGHT), (column + 0.5, row + 0.5), atol=1e-4
        )
    assert np.all(directions @ camera.camera_to_world[0, :3, 2] > 0)


@seeds
def test_any_point_on_ray_gives_its_moment(seed):
    path = sample_path(seed)
    directions, moments = compute_directions_and_moments(path)
    np.testing.assert_allclose(np.linalg.norm(directions, axis=-1), 1, atol=1e-6)
    points = path.positions[:, None, None] + 7 * directions
    np.testing.assert_allclose(np.cross(points, directions), moments, atol=1e-5)


@seeds
def test_directions_are_independent_of_position(seed):
    path = sample_path(seed)
    np.testing.assert_array_equal(
        compute_directions_and_moments(path)[0], compute_directions_and_moments(path.scaled(50))[0]
    )


def test_channels_match_hand_computed_values():
    pose = np.eye(4)
    pose[0, 3] = 2
    directions, moments = compute_directions_and_moments(Cameras([pose], pinhole(1, 1)))
    np.testing.assert_allclose(directions[0, 1, 2], (0, 0, 1), atol=1e-6)
    np.testing.assert_allclose(moments[0, 1, 2], (0, -2, 0), atol=1e-6)


def test_skewed_intrinsics_are_inverted():
    intrinsics = pinhole(0.9, 1.2, 0.4, 0.6)
    intrinsics[0, 1] = 0.3
    expected = np.linalg.solve(intrinsics, (0.5 / WIDTH, 0.5 / HEIGHT, 1))
    corner = compute_directions_and_moments(Cameras([np.eye(4)], intrinsics))[0][0, 0, 0]
    np.testing.assert_allclose(corner, expected / np.linalg.norm(expected), atol=1e-6)
