import numpy as np
import pytest

from cavia_jax import CaviaError
from cavia_jax.cameras import sfm
from cavia_jax.evaluation.poses import compute_pose_errors
from tests.evaluation.scenes import render_preset


@pytest.fixture(scope="module")
def orbit():
    frames, cameras = render_preset("orbit-left")
    return frames, cameras, sfm.estimate_cameras(frames, cameras.intrinsics)


def test_estimated_cameras_match_ground_truth(orbit):
    _, cameras, reconstruction = orbit
    assert reconstruction.registered.all()
    rotation, direction = compute_pose_errors(
        reconstruction.cameras.camera_to_world, cameras.camera_to_world
    )
    assert rotation.max() < 1
    assert direction.max() < 3
    np.testing.assert_allclose(reconstruction.cameras.intrinsics, cameras.intrinsics, atol=1e-5)
    first = reconstruction.cameras.camera_to_world[0]
    assert len(reconstruction.points) > 100
    assert ((reconstruction.points - first[:3, 3]) @ first[:3, 2] > 0).all()


def test_estimation_is_silent_and_independent_of_threads(orbit, capfd):
    frames, cameras, reconstruction = orbit
    repeated = sfm.estimate_cameras(frames, cameras.intrinsics, threads=3)
    np.testing.assert_array_equal(
        repeated.cameras.camera_to_world, reconstruction.cameras.camera_to_world
    )
    np.testing.assert_array_equal(repeated.points, reconstruction.points)
    assert capfd.readouterr() == ("", "")


def test_masked_frame_is_unregistered_and_focal_guess_is_kept(orbit):
    frames, *_ = orbit
    ignore_masks = np.zeros(frames.shape[:3], bool)
    ignore_masks[2] = True
    reconstruction = sfm.estimate_cameras(
        frames, ignore_masks=ignore_masks, sequential=True, attempt_count=1
    )
    assert reconstruction.registered.tolist() == [True, True, False, True, True, True]
    np.testing.assert_allclose(reconstruction.cameras.intrinsics[:, 0, 0], 1.2)


def test_free_focal_length_converges_to_ground_truth(orbit):
    frames, cameras, _ = orbit
    reconstruction = sfm.estimate_cameras(frames, free_focal=True)
    np.testing.assert_allclose(reconstruction.cameras.intrinsics, cameras.intrinsics, rtol=0.08)


@pytest.mark.parametrize("count", [0, 1, 4])
def test_blank_frames_register_nothing(count):
    reconstruction = sfm.estimate_cameras(np.zeros((count, 48, 64, 3), np.uint8))
    assert (reconstruction.registered.tolist(), reconstruction.cameras) == ([False] * count, None)
    assert reconstruction.points.shape == (0, 3)


def test_colmap_log_level_is_restored(monkeypatch):
    import pycolmap

    monkeypatch.setattr(pycolmap.logging, "minloglevel", 1)
    sfm.estimate_cameras(np.zeros((2, 48, 64, 3), np.uint8))
    assert pycolmap.logging.minloglevel == 1


def test_masks_must_match_frame_sizes():
    with pytest.raises(CaviaError, match="one mask for each frame"):
        sfm.estimate_cameras(
            np.zeros((2, 8, 8, 3), np.uint8), ignore_masks=np.zeros((2, 4, 4), bool)
        )
