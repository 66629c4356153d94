import numpy as np
import pytest
from PIL import Image

from cavia_jax.cameras import Cameras, pinhole
from cavia_jax.evaluation import geometry, pairs, poses
from cavia_jax.evaluation.matchers import Matches, load_matcher, match_sift
from cavia_jax.evaluation.videos import Videos
from cavia_jax.io.media import fit_image
from tests.cameras.geometry import make_rigid_transforms, project_point, sample_path
from tests.evaluation.auc import compute_auc
from tests.evaluation.scenes import render_preset


def render_views(*moves):
    frames, cameras = zip(*map(render_preset, moves), strict=True)
    return Videos(np.stack(frames)[:, :4], [view[:4] for view in cameras])


@pytest.mark.parametrize("rotation_only", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_relative_pose_is_robust_to_outliers(seed, rotation_only):
    rng = np.random.default_rng(seed)
    path = sample_path(seed, 2).relative().scaled(not rotation_only)
    cameras = Cameras(path.camera_to_world, pinhole([0.9, 1.2], [1.0, 1.4], 0.45, [0.5, 0.6]))
    points = rng.uniform([-2, -2, 4], [2, 2, 8], (100, 3))
    matches = 1000 * np.stack([project_point(cameras, point) for point in points], axis=1)
    matches[1, :25] = rng.uniform(0, 1000, (25, 2))
    intrinsics = np.diag([1000, 1000, 1]) @ cameras.intrinsics
    estimated = np.stack(
        [np.eye(4), pairs.estimate_relative_pose(matches, intrinsics, rotation_only)]
    )
    (rotation,), (direction,) = poses.compute_pose_errors(estimated, cameras.camera_to_world)
    assert rotation < 0.05
    assert np.isnan(direction) if rotation_only else direction < 1  # RANSAC admits a pixel's error


@pytest.mark.parametrize("rotation_only", [False, True])
def test_degenerate_matches_give_deterministic_pose_or_nan(rotation_only):
    rng, intrinsics = np.random.default_rng(0), np.stack([pinhole(200, 200, 128, 128)] * 2)
    for count in (0, 5, 6, 8, 9, 30):
        first, second = rng.uniform(0, 256, (2, count, 2))
        repeated = second[rng.integers(3, size=count)]
        cases = (
            (first, first),
            (first, second),
            (first, repeated),
            (repeated, repeated),
            (first * [1, 0], second),
        )
        for matches in (*map(np.stack, cases), np.zeros((2, count, 2))):
            pose = pairs.estimate_relative_pose(matches, intrinsics, rotation_only)
            assert np.isnan(pose).all() or np.linalg.det(pose) == pytest.approx(1)
            np.testing.assert_array_equal(
                pairs.estimate_relative_pose(matches, intrinsics, rotation_only), pose
            )


def test_precision_and_matching_score_match_hand_computed_values():
    """Uses a horizontal baseline: a match is correct if 2 (Δy / f)² < 5e-4, or Δy < 1.58% of f."""
    stationary, translating = (
        Cameras(make_rigid_transforms(positions=[[0, 0, 0], [x, 0, 0]]), pinhole(1, 1))
        for x in (0, 1)
    )
    first = np.array([[10.0, 10], [20, 30], [70, 50], [40, 90]])
    second = first + np.array([[-5, 0], [-9, 1.5], [-2, -1.7], [-5, 30]])
    videos = Videos(np.zeros((2, 2, 200, 200, 3), np.uint8), [stationary, translating])
    measures = geometry.measure_view_agreement(
        videos, lambda *_: Matches(2 * np.stack([first, second]), 10)
    )
    assert {name: values.tolist() for name, values in measures.items()} == {
        "rotation": [np.inf],  # four matches give no pose
        "translation": [np.inf],
        "precision": [50],
        "matching_score": [20],
    }


def test_true_views_agree_and_swapped_views_do_not():
    videos = render_views("orbit-left", "orbit-right")
    correct = geometry.measure_view_agreement(videos, match_sift)
    swapped = geometry.measure_view_agreement(
        Videos(videos.frames, videos.cameras[::-1]), match_sift
    )
    assert len(correct["rotation"]) == 3  # the shared first frame is left out
    assert compute_auc(correct["rotation"])["20"] > 85 > 30 > compute_auc(swapped["rotation"])["20"]
    assert (
        compute_auc(correct["translation"])["20"]
        > 70
        > 1
        > compute_auc(swapped["translation"])["20"]
    )
    assert correct["precision"].mean() > 75


def test_small_frames_can_be_scored():
    frames, cameras = render_preset("orbit-left")
    small = np.array([fit_image(Image.fromarray(frame), (64, 64)) for frame in frames])
    measures = geometry.measure_camera_errors(small, cameras.cropped((64, 64)))
    assert not measures["failed"]
    assert compute_auc(measures["rotation"])["20"] > 90


def test_pure_rotation_is_scored_on_rotation_only():
    videos = render_views("pan-left", "pan-right")
    per_video = geometry.measure_camera_errors(videos.frames[0], videos.cameras[0])
    cross_view = geometry.measure_view_agreement(videos, match_sift)
    assert not per_video["failed"]
    for measures in (per_video, cross_view):
        assert measures["rotation"].max() < 0.5
        assert np.isnan(measures["translation"]).all()
    assert geometry.measure_camera_errors(videos.frames[0], videos.cameras[1])["rotation"].min() > 5
    assert geometry.measure_camera_errors(0 * videos.frames[0], videos.cameras[0])["failed"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["SuperGlue", "LightGlue"])
def test_learned_matcher_returns_points_in_frame_pixels(tmp_path, family):
    """Compares with transformers' own post-processing, since the weights are random.

    The saved SuperGlue has transformers' defaults, and the reference those of its own evaluation.
    """
    import torch
    import transformers

    torch.manual_seed(0)
    detector = {"model_type": "superpoint", "max_keypoints": 1500, "keypoint_threshold": 0.0}
    detector["nms_radius"] = 0
    small = {"gnn_layers_types": ["self"]} if family == "SuperGlue" else {"filter_threshold": 0.0}
    config = getattr(transformers, f"{family}Config")(keypoint_detector_config=detector, **small)
    model = getattr(transformers, f"{family}ForKeypointMatching")(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight, mode="fan_in" if "conv" in name else "fan_out")
        if "final_proj.weight" in name:
            weight.data *= 27  # so that about half of SuperGlue's matches score over 0.2
    processor = getattr(transformers, f"{family}ImageProcessorPil")(
        size={"height": 96, "width": 80}
    )
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    frames = render_preset("orbit-left")[0][:2]
    if family == "SuperGlue":
        config.update({"matching_threshold": 0.2, "sinkhorn_iterations": 20})
        config.keypoint_detector_config.max_keypoints = 1024
        model = type(model).from_pretrained(tmp_path, config=config)
    match = load_matcher(str(tmp_path))
    points, keypoints = match(*frames)
    with torch.no_grad():
        output = model(**processor(list(frames), return_tensors="pt"))
    (postprocessed,) = processor.post_process_keypoint_matching(
        output, [[frames.shape[1:3]] * 2], -1
    )
    assert keypoints == (1024 if family == "SuperGlue" else 1500)
    assert points.shape[1] > 0
    half_a_pixel = np.array([256 / 80, 192 / 96]) / 2
    expected = np.stack([postprocessed["keypoints0"], postprocessed["keypoints1"]]) + half_a_pixel
    np.testing.assert_allclose(points, expected + 0.5, atol=0.51)
    assert match(*(0 * frames)).points.shape[::2] == (2, 2)
