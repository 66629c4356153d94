import numpy as np
import pytest

from cavia_jax import CaviaError
from cavia_jax.cameras import Cameras, normalize_paths, pinhole
from tests.cameras.geometry import (
    assert_cameras_close,
    make_path_through,
    make_rigid_transforms,
    project_point,
    sample_path,
)

seeds = pytest.mark.parametrize("seed", range(4))
INTRINSICS = pinhole(1, 1)


@pytest.mark.parametrize(
    ("poses", "intrinsics", "message"),
    [
        (np.eye(4), INTRINSICS, r"must be \[F, 4, 4\]"),
        (np.zeros((0, 4, 4)), INTRINSICS, r"must be \[F, 4, 4\]"),
        ([np.eye(4)], [INTRINSICS, INTRINSICS], r"intrinsics must be \[1, 3, 3\]"),
        ([np.eye(4), np.full((4, 4), np.nan)], INTRINSICS, "Camera 1: a value is NaN"),
        ([np.diag([2, 2, 2, 1])], INTRINSICS, "not a rotation"),
        ([np.diag([1, 1, -1, 1])], INTRINSICS, "reflection"),
        ([make_rigid_transforms(positions=(1, 2, 3)).T], INTRINSICS, "last row"),
        ([np.eye(4)], pinhole(-1, 1), "focal length"),
        ([np.eye(4)], pinhole(500, 500, 320, 180), "look like pixels"),
    ],
)
def test_invalid_cameras_are_rejected(poses, intrinsics, message):
    with pytest.raises(CaviaError, match=message):
        Cameras(poses, intrinsics)


@pytest.mark.parametrize(
    ("index", "expected"), [(2, [2]), (-1, [3]), (slice(None, None, -2), [3, 1]), ([0, 0], [0, 0])]
)
def test_indexing_returns_cameras(index, expected):
    assert (
        make_path_through([(x, 0, 0) for x in range(4)])[index].positions[:, 0].tolist() == expected
    )


@seeds
def test_relative_path_preserves_projections(seed):
    path, point = sample_path(seed), (0.3, -0.2, 9)
    in_world = (path.camera_to_world[0] @ [*point, 1])[:3]
    np.testing.assert_allclose(project_point(path.relative(), point), project_point(path, in_world))
    np.testing.assert_array_equal(path.relative().camera_to_world[0], np.eye(4))


@seeds
@pytest.mark.parametrize("rotation", [(np.pi / 2, 0, 0), (0.4, -2, 1)])
def test_world_transform_preserves_relative_poses(seed, rotation):
    path = sample_path(seed)
    moved = Cameras(
        make_rigid_transforms(rotation, (5, -3, 8)) @ path.camera_to_world, path.intrinsics
    )
    assert_cameras_close(moved.relative(), path.relative())


def test_rounded_poses_are_orthonormalized():
    path = sample_path(0)
    rotations = (
        Cameras(path.camera_to_world.round(2), INTRINSICS).relative().camera_to_world[:, :3, :3]
    )
    np.testing.assert_allclose(rotations @ rotations.mT, [np.eye(3)] * len(path), atol=1e-12)


@seeds
def test_normalization_is_scale_invariant(seed):
    paths = [sample_path(seed), sample_path(seed + 100)]
    normalized = normalize_paths(paths)
    for actual, expected in zip(
        normalized, normalize_paths([p.scaled(100) for p in paths]), strict=True
    ):
        assert_cameras_close(actual, expected)
    max_distance = max(np.linalg.norm(path.positions, axis=1).max() for path in normalized)
    assert max_distance == pytest.approx(1)


def test_views_and_axes_share_one_scale():
    ends = np.array([(4, 0, 0), (0, 4, 0), (0, 0, 4), (2, 0, 0)])
    normalized = normalize_paths([make_path_through([(7, 7, 7), 7 + end]) for end in ends])
    np.testing.assert_allclose([path.positions[-1] for path in normalized], ends / 4)


@seeds
def test_jitter_is_not_amplified(seed):
    jitter = np.random.default_rng(seed).normal(0, 2e-3, (14, 3))
    rotating = Cameras(make_rigid_transforms(np.linspace(0, (0, 0.5, 0), 14), jitter), INTRINSICS)
    (normalized,) = normalize_paths([rotating])
    assert_cameras_close(normalized, rotating.scaled(0))


def test_short_linear_move_is_not_jitter():
    (normalized,) = normalize_paths([make_path_through(np.linspace(0, (0.01, 0, 0), 14))])
    np.testing.assert_allclose(normalized.positions[-1], (1, 0, 0))


def test_crop_changes_intrinsics():
    wide = Cameras([np.eye(4)], pinhole(0.5, 0.8889))
    focal_lengths = 256 * wide.cropped((256, 256)).intrinsics[0].diagonal()[:2]
    np.testing.assert_allclose(focal_lengths, 227.6, atol=0.05)


@pytest.mark.parametrize(
    ("size", "corner", "extent"),
    [((256, 256), (140, 0), (360, 360)), ((100, 400), (0, 100), (640, 160))],
)
def test_crop_preserves_projected_pixel(size, corner, extent):
    camera = Cameras([np.eye(4)], pinhole(400 / 640, 400 / 360, 0.45, 0.55))
    point = (0.4, -0.1, 2)
    pixel = project_point(camera, point) * (640, 360)
    np.testing.assert_allclose(
        project_point(camera.cropped(size), point), (pixel - corner) / extent
    )


@pytest.mark.parametrize(("source_count", "target_count"), [(2, 14), (5, 14), (100, 14), (14, 1)])
def test_resampling_preserves_constant_velocity(source_count, target_count):
    def make_linear_path(frames):
        time = np.linspace(0, 1, frames)
        poses = make_rigid_transforms(np.outer(time, (0.3, 1, -0.2)), np.outer(time, (1, 2, 3)))
        return Cameras(poses, pinhole(1 + time, 1 + time))

    assert_cameras_close(
        make_linear_path(source_count).resampled(target_count), make_linear_path(target_count), 1e-6
    )


@seeds
def test_resampling_interpolates_keyframes_smoothly(seed):
    keys = sample_path(seed, frames=5)
    path = keys.resampled(401)
    assert_cameras_close(path[::100], keys, 1e-6)
    # Straight lines between the keys would change the velocity by about its own size.
    for part in (path.positions, path.camera_to_world[:, :3, :3]):
        assert np.abs(np.diff(part, 2, axis=0)).max() < 0.1 * np.abs(np.diff(part, axis=0)).max()


def test_sudden_zoom_resamples_to_positive_focal_lengths():
    focal = np.array([0.1, 0.1, 20, 20])
    zoom = Cameras([np.eye(4)] * 4, pinhole(focal, focal)).resampled(40)
    assert np.all(np.diff(zoom.intrinsics[:, 0, 0]) > -1e-9)


def test_single_camera_resamples_to_static_path():
    camera = sample_path(0)[0]
    assert_cameras_close(camera.resampled(3), camera[[0, 0, 0]])


@pytest.mark.parametrize("frames", [4, 14, 100])
@pytest.mark.parametrize("length", [1e-7, 1e-4, 1e-2])
def test_jitter_detection_depends_on_noise_not_length(frames, length):
    time = np.linspace(0, 1, frames)[:, None]
    curve = length * np.hstack([np.sin(time), 0 * time, 1 - np.cos(time)])
    noise = np.random.default_rng(0).normal(0, length / 300, curve.shape)
    (moving,) = normalize_paths([make_path_through(curve + noise)])
    (stationary,) = normalize_paths([make_path_through(noise)])
    np.testing.assert_allclose(moving.positions, curve / np.linalg.norm(curve[-1]), atol=0.03)
    assert not stationary.positions.any()
