import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cavia_jax.cameras import epipolar
from cavia_jax.data.check import check_cameras
from cavia_jax.data.clip import Clip, View
from cavia_jax.data.record import to_records
from tests.data.footage import make_indexed_clip, render_room, sample_poses

OPENGL = np.diag([1, -1, -1, 1])


@pytest.fixture(scope="module")
def footage():
    return render_room(frames=4)


def check_clip(clip):
    return check_cameras(to_records(clip, "room", (192, 192), 100))


def check_poses(footage, poses):
    return check_clip(Clip([View(footage.images, footage.with_poses(poses).cameras)]))


@pytest.mark.parametrize("seed", range(10))
def test_epipolar_errors_match_opencv(seed):
    rng = np.random.default_rng(seed)
    poses = sample_poses(rng, 2)
    intrinsics = np.array([[[f, 0, 120], [0, 1.1 * f, 130], [0, 0, 1]] for f in (200, 300)])
    points = np.vstack([rng.normal(size=(3, 200)), np.ones(200)])
    projected = (intrinsics @ (np.linalg.inv(poses) @ points)[:, :3]).swapaxes(1, 2)
    exact = projected[..., :2] / projected[..., 2:]
    assert epipolar.compute_epipolar_errors(exact, poses, intrinsics).max() < 1e-6

    exact = exact[:, (np.abs(exact) < 1000).all((0, 2))]
    fundamental, _ = cv2.findFundamentalMat(*exact, cv2.FM_8POINT)
    noisy = exact + rng.normal(size=exact.shape)
    distances = []
    for side, (start, end) in enumerate((noisy, noisy[::-1]), 1):
        a, b, c = cv2.computeCorrespondEpilines(start, side, fundamental).reshape(-1, 3).T
        distances.append(np.abs(a * end[:, 0] + b * end[:, 1] + c))
    errors = epipolar.compute_epipolar_errors(noisy, poses, intrinsics)
    np.testing.assert_allclose(errors, np.mean(distances, axis=0), atol=0.02)


def test_pure_rotation_has_reprojection_error():
    poses, intrinsics = np.array([np.eye(4)] * 2), np.array([np.diag([100, 100, 1])] * 2)
    poses[1, :3, :3] = Rotation.from_euler("z", 90, degrees=True).as_matrix()
    matches = np.array([[[10, 0], [10, 0]], [[0, -10], [3, -14]]])
    np.testing.assert_allclose(
        epipolar.compute_epipolar_errors(matches, poses, intrinsics), [0, 5], atol=1e-9
    )


def test_correct_cameras_pass(footage):
    result = check_poses(footage, footage.poses)
    assert result.error < 0.3
    assert result.error_message is None


@pytest.mark.parametrize(
    ("corrupt_poses", "expected_text"),
    [
        (np.linalg.inv, "look inverted"),
        (lambda poses: np.linalg.inv(poses @ OPENGL) @ OPENGL, "look inverted"),
        (lambda poses: poses @ OPENGL, "OpenGL"),
        (lambda poses: poses @ np.diag([-1, -1, 1, 1]), "PyTorch3D"),
        (lambda poses: np.diag([-1, -1, -1, 1]) @ poses @ np.diag([-1, -1, -1, 1]), "behind"),
        (lambda poses: poses[[2, 0, 3, 1]], "do not fit"),
    ],
)
def test_convention_mistakes_are_diagnosed(footage, corrupt_poses, expected_text):
    assert expected_text in check_poses(footage, corrupt_poses(footage.poses)).error_message


def test_synchronized_views_are_compared_with_each_other(footage):
    def check_two_views(cameras):
        views = [View([footage.images[i] for i in v], cameras[v]) for v in ([0, 1], [0, 3])]
        return check_clip(Clip(views, "dynamic"))

    assert check_two_views(footage.cameras).error < 0.3
    assert (
        "inverted"
        in check_two_views(footage.with_poses(np.linalg.inv(footage.poses)).cameras).error_message
    )


def test_blank_frames_give_no_diagnosis():
    result = check_clip(make_indexed_clip(3))
    assert (result.error, result.error_message, result.attempted_count) == (None, None, 1)
