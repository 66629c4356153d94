"""Tests pose errors, AUC, PSNR, SSIM and intervals against hand-computed values."""

import numpy as np
import pytest
from skimage import metrics

from cavia_jax.evaluation import intervals, pixels, poses
from tests.cameras.geometry import make_rigid_transforms, sample_path
from tests.evaluation.auc import compute_auc


def test_pose_errors_match_hand_computed_values():
    true_poses = make_rigid_transforms(
        np.radians([[0, 0, 0], [0, 10, 0], [0, 20, 0], [0, 0, 0]]), np.eye(4, 3, -1)
    )
    estimated = make_rigid_transforms(
        np.radians([[0, 0, 0], [0, 13, 0], [0, -20, 0], [180, 0, 0]]),
        [[0, 0, 0], [5, 5, 0], [0, -1, 0], [0, 3**0.5, 1]],
    )
    rotation, direction = poses.compute_pose_errors(estimated, true_poses)
    np.testing.assert_allclose(rotation, [3, 40, 180])
    np.testing.assert_allclose(direction, [45, 180, 60])


@pytest.mark.parametrize("seed", range(10))
def test_pose_errors_are_invariant_to_similarity_transforms(seed):
    rng = np.random.default_rng(seed)
    true_poses, other = sample_path(seed), sample_path(seed + 100)

    def apply_random_similarity(path):
        scaled = path.scaled(10 ** rng.uniform(-2, 3))
        return make_rigid_transforms(*rng.normal(0, 2, (2, 3))) @ scaled.camera_to_world

    np.testing.assert_allclose(
        poses.compute_pose_errors(
            apply_random_similarity(true_poses), apply_random_similarity(true_poses)
        ),
        0,
        atol=1e-8,
    )
    expected = poses.compute_pose_errors(other.camera_to_world, true_poses.camera_to_world)
    np.testing.assert_allclose(
        poses.compute_pose_errors(
            apply_random_similarity(other), apply_random_similarity(true_poses)
        ),
        expected,
        atol=1e-8,
    )


def test_unregistered_frames_give_inf_and_stationary_frames_nan():
    true_poses = make_rigid_transforms(
        positions=[[0, 0, 0], [0, 0, 0], [1, 0, 0], [2, 0, 0], [1e-5, 0, 0]]
    )
    estimated = make_rigid_transforms(
        positions=[[0, 0, 0], [0, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]]
    )
    estimated[3:] = np.nan
    rotation, direction = poses.compute_pose_errors(estimated, true_poses)
    np.testing.assert_array_equal(rotation, [0, 0, np.inf, np.inf])
    np.testing.assert_array_equal(direction, [np.nan, np.inf, np.inf, np.nan])


def test_auc_matches_hand_computed_values():
    # The curve is 1/4 from 1° on, 2/4 from 4° and 3/4 from 12°.
    areas = {"5": 3 / 4 + 2 / 4, "10": 3 / 4 + 12 / 4, "20": 3 / 4 + 16 / 4 + 24 / 4}
    expected = {threshold: 100 * area / int(threshold) for threshold, area in areas.items()}
    assert compute_auc([4, np.inf, 1, np.nan, 12]) == pytest.approx(expected)
    assert compute_auc([0, 0]) == {"5": 100, "10": 100, "20": 100}


def test_psnr_and_ssim_match_scikit_image():
    rng = np.random.default_rng(0)
    reference = rng.integers(256, size=(2, 5, 7, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    frames = np.clip(reference + rng.normal(5, 20, reference.shape), 0, 255).astype(np.uint8)
    settings = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": -1}
    for i in range(2):
        expected = metrics.structural_similarity(reference[i], frames[i], **settings)
        assert pixels.compute_ssim(frames, reference)[i] == pytest.approx(expected)
        expected = metrics.peak_signal_noise_ratio(reference[i], frames[i])
        assert pixels.compute_psnr(frames, reference)[i] == pytest.approx(expected)


def test_psnr_respects_mask_and_is_capped():
    reference, frames = np.zeros((2, 3, 4, 4, 3), np.uint8)
    frames[:, 0] = 51
    valid_mask = np.zeros((3, 4, 4), bool)
    valid_mask[0, 0] = valid_mask[1, 1] = True
    expected = [20 * np.log10(5), 10 * np.log10(12 * 255**2), np.nan]
    np.testing.assert_allclose(pixels.compute_psnr(frames, reference, valid_mask), expected)


def test_mean_interval_is_normal_and_resamples_whole_samples():
    values = np.random.default_rng(0).normal(3, 2, 400)
    estimate = intervals.estimate_mean(values)
    margin = 1.96 * values.std() / 20 * np.array([-1, 1])
    np.testing.assert_allclose(estimate.interval, values.mean() + margin, atol=0.02)
    repeated = intervals.estimate_mean(values[:, None].repeat(13, axis=1))
    np.testing.assert_allclose(repeated.interval, estimate.interval)


def test_mean_ignores_nan():
    assert intervals.estimate_mean([[1, np.nan, 3], [np.nan]]) == (2, None, 1)
    assert intervals.estimate_mean([[np.nan], []]).samples == 0
