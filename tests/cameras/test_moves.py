import jax.numpy as jnp
import numpy as np
import pytest

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.moves import CONTROLS, FIELD_OF_VIEW, PIVOT_DEPTH, controls_to_camera
from tests.cameras.geometry import project_point

PIVOT = (0, 0, PIVOT_DEPTH)


def sample_controls(*names):
    rng = np.random.default_rng(0)
    return rng.uniform(-1, 1, (20, 9)) * [name in names for name in CONTROLS]


def test_zero_controls_give_identity_and_default_field_of_view():
    camera = Cameras(*controls_to_camera(np.zeros((1, 9))))
    np.testing.assert_allclose(camera.camera_to_world[0], np.eye(4))
    half = np.radians(FIELD_OF_VIEW / 2)
    np.testing.assert_allclose(project_point(camera, (np.sin(half), 0, np.cos(half))), [(1, 0.5)])


def test_orbits_and_arcs_face_pivot_at_constant_distance():
    cameras = Cameras(*controls_to_camera(80 * sample_controls("orbit", "arc")))
    np.testing.assert_allclose(project_point(cameras, PIVOT), 0.5)
    np.testing.assert_allclose(np.linalg.norm(cameras.positions - PIVOT, axis=1), PIVOT_DEPTH)
    np.testing.assert_allclose(cameras.camera_to_world[:, 1, 0], 0, atol=1e-12)  # level


def test_rotation_and_translation_controls_are_independent():
    rotated = controls_to_camera(80 * sample_controls("pan", "tilt", "roll"))[0]
    np.testing.assert_allclose(rotated[:, :3, 3], 0, atol=1e-12)
    controls = sample_controls("truck", "pedestal", "dolly")
    translated = controls_to_camera(controls)[0]
    np.testing.assert_allclose(translated[:, :3, :3], [np.eye(3)] * len(translated))
    np.testing.assert_allclose(translated[:, :3, 3], controls[:, 3:6] * (1, -1, 1))


@pytest.mark.parametrize("shape", [(20,), (4, 5)])
def test_jax_and_numpy_agree(shape):
    controls = 3 * sample_controls(*CONTROLS).reshape(*shape, 9)
    pairs = zip(
        controls_to_camera(jnp.asarray(controls)), controls_to_camera(controls), strict=True
    )
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-5)
