"""Random cameras, and a reference projection that is independent of the package's."""

import numpy as np
from scipy.spatial.transform import Rotation

from cavia_jax.cameras import Cameras, pinhole


def make_rigid_transforms(rotation_vectors=(0, 0, 0), positions=(0, 0, 0)):
    """Returns poses [..., 4, 4] from `rotation_vectors` and `positions`, each [..., 3]."""
    rotations, positions = np.broadcast_arrays(np.array(rotation_vectors, float), positions)
    poses = np.tile(np.eye(4), (*rotations.shape[:-1], 1, 1))
    poses[..., :3, :3] = Rotation.from_rotvec(rotations.copy()).as_matrix()
    poses[..., :3, 3] = positions
    return poses


def make_path_through(positions):
    """Returns unrotated cameras at `positions` [F, 3]."""
    return Cameras(make_rigid_transforms(positions=np.array(positions, float)), pinhole(1, 1))


def sample_path(seed, frames=6):
    """Returns a random walk from a random pose, with an off-centre principal point."""
    rng = np.random.default_rng(seed)
    walk = make_rigid_transforms(*rng.normal(0, [[[0.1]], [[0.5]]], (2, frames, 3)).cumsum(axis=1))
    intrinsics = pinhole(*rng.uniform(0.6, 1.4, 2), *rng.uniform(0.4, 0.6, 2))
    return Cameras(make_rigid_transforms(*rng.normal(0, 2, (2, 3))) @ walk, intrinsics)


def project_point(cameras, point):
    """Projects the world `point` into `cameras`, as [F, 2] in fractions of the width and height."""
    x, y, z, _ = (np.linalg.inv(cameras.camera_to_world) @ [*point, 1]).T
    (fx, _, cx), (_, fy, cy), _ = cameras.intrinsics.transpose(1, 2, 0)
    return np.stack([fx * x / z + cx, fy * y / z + cy], axis=-1)


def assert_cameras_close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual.camera_to_world, expected.camera_to_world, atol=tolerance)
    np.testing.assert_allclose(actual.intrinsics, expected.intrinsics, atol=tolerance)
