import cv2
import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.presets import PRESETS, preset
from cavia_jax.data import synthetic
from cavia_jax.data.synthetic.paths import sample_paths
from cavia_jax.data.synthetic.render import render_shape_ids
from cavia_jax.data.synthetic.scene import BALL_COUNT

SMALL_OPTIONS = {"views": 2, "frames": 4, "size": (24, 32)}


def generate_batch(sample_indices=(0, 1, 2), **options):
    return jax.tree.map(
        np.asarray, synthetic.generate_samples(np.array(sample_indices), **SMALL_OPTIONS | options)
    )


def match_points(first, second):
    """Returns homogeneous SIFT matches [2, N, 3], in pixels whose first centre is at 0.5."""
    sift = cv2.SIFT_create(enable_precise_upscale=True)
    (first_keypoints, first_descriptors), (second_keypoints, second_descriptors) = (
        sift.detectAndCompute(image, None) for image in (first, second)
    )
    pairs = [
        (first_keypoints[best.queryIdx].pt, second_keypoints[best.trainIdx].pt)
        for best, second_best in cv2.BFMatcher().knnMatch(
            first_descriptors, second_descriptors, k=2
        )
        if best.distance < 0.7 * second_best.distance
    ]
    return np.pad(np.add(pairs, 0.5), [(0, 0), (0, 0), (0, 1)], constant_values=1).swapaxes(0, 1)


def compute_epipolar_errors(points, cameras, side):
    """Returns each second point's distance from its epipolar line, in pixels."""
    first_to_second = np.linalg.inv(cameras.camera_to_world[1]) @ cameras.camera_to_world[0]
    to_rays = np.linalg.inv(np.diag([side, side, 1]) @ cameras.intrinsics)
    rays = points[0] @ to_rays[0].T @ first_to_second[:3, :3].T
    lines = np.cross(first_to_second[:3, 3], rays) @ to_rays[1]
    return np.abs((lines * points[1]).sum(-1)) / np.linalg.norm(lines[:, :2], axis=-1)


def test_matched_features_lie_on_epipolar_lines():
    checked_count = 0
    for index in range(8):
        batch = generate_batch([index], views=1, frames=2, size=(256, 256), moving=False)
        cameras = Cameras(batch["camera_to_world"][0, 0], batch["intrinsics"][0, 0])
        if np.linalg.norm(cameras.positions[1]) < 0.2:  # a pure rotation has no epipolar lines
            continue
        points = match_points(*batch["frames"][0, 0])
        errors = compute_epipolar_errors(points, cameras, 256)
        wrong_camera_errors = compute_epipolar_errors(points, preset("roll:3+truck+arc", 2), 256)
        assert (errors < 1).sum() >= 30
        assert np.median(errors) < 0.3
        assert np.median(wrong_camera_errors) > 2
        checked_count += 1
    assert checked_count >= 3


@pytest.mark.parametrize("moving", [False, True])
def test_static_camera_sees_change_only_in_moving_scene(moving):
    static, scene = preset("static", 4), synthetic.get_scene(0, moving=moving)
    video = np.asarray(
        synthetic.render_scene(scene, static.camera_to_world, static.intrinsics, (32, 32))
    )
    changed = (video[1:] != video[0]).any(-1).mean((1, 2))
    assert np.all((changed > 0.01) & (changed < 0.5) if moving else changed == 0)


def test_views_share_first_frame_then_diverge():
    batch = generate_batch()
    np.testing.assert_array_equal(batch["frames"][:, 0, 0], batch["frames"][:, 1, 0])
    assert np.abs(batch["camera_to_world"][:, :, 0] - np.eye(4)).max() < 1e-5
    assert (batch["frames"][:, 0, 1:] != batch["frames"][:, 1, 1:]).any((2, 3, 4)).all()


def test_views_are_synchronized():
    """Where two paths cross, they show the same picture only if they cross at the same time."""
    views = [preset(text, 5) for text in ("static", "pan-left,pan-right,tilt-up,tilt-down")]
    poses = np.stack([view.camera_to_world for view in views])
    intrinsics = np.stack([view.intrinsics for view in views])
    static, panning = np.asarray(
        synthetic.render_scene(synthetic.get_scene(0), poses, intrinsics, (32, 32)), int
    )
    differences = np.abs(static[::2, None] - panning[None, ::2]).mean((2, 3, 4))
    np.testing.assert_array_equal(differences < 0.05, np.eye(3))


def test_every_size_renders_same_scene():
    small, large = generate_batch(), generate_batch(size=(72, 96))
    downsampled = large["frames"].reshape(3, 2, 4, 24, 3, 32, 3, 3).mean((4, 6))
    assert np.abs(downsampled - small["frames"]).mean() < 8
    assert np.abs(downsampled[::-1] - small["frames"]).mean() > 20
    fx, fy = small["intrinsics"][..., 0, 0], small["intrinsics"][..., 1, 1]
    np.testing.assert_allclose(32 * fx, 24 * fy, rtol=1e-5)  # square pixels


def test_scene_depends_only_on_index_seed_and_split():
    frames = generate_batch()["frames"]
    np.testing.assert_array_equal(generate_batch([2, 7, 0])["frames"][::-2], frames[::2])
    batches = [frames, generate_batch(seed=1)["frames"], generate_batch(split="train")["frames"]]
    assert len({scene[0, 0].tobytes() for batch in batches for scene in batch}) == 9


def test_shape_ids_mark_pixels_changed_by_recoloring():
    scene, path = synthetic.get_scene(0), preset("orbit-left", 4)
    render_arguments = (path.camera_to_world, path.intrinsics, (32, 32))
    recolored = scene._replace(colors=scene.colors.at[BALL_COUNT - 1].set(0))
    changed = np.any(
        synthetic.render_scene(scene, *render_arguments)
        != synthetic.render_scene(recolored, *render_arguments),
        -1,
    )
    ball_mask = render_shape_ids(scene, *render_arguments) == BALL_COUNT - 1
    assert changed[ball_mask].all()
    assert ball_mask.sum() > 0.6 * changed.sum()  # the others are on its outline


@pytest.fixture(scope="module")
def many_paths():
    """Returns the flattened poses and intrinsics [N, 14, 25] of many random paths."""
    poses, intrinsics = jax.jit(sample_paths, static_argnums=(1, 2, 3))(
        jax.random.key(0), 20_000, 14, (64, 64)
    )
    return flatten_cameras(np.asarray(poses), np.asarray(intrinsics))


def flatten_cameras(poses, intrinsics):
    return np.concatenate([x.reshape(*x.shape[:-2], -1) for x in (poses, intrinsics)], axis=-1)


@pytest.mark.parametrize("name", [*PRESETS, "orbit-left+dolly-in"])
def test_random_paths_cover_every_preset(name, many_paths):
    path = preset(name, 14)
    expected = flatten_cameras(path.camera_to_world, path.intrinsics)
    tolerance = 0.2 * np.linalg.norm(expected - expected[0], axis=1).max() + 1e-4
    assert cdist(expected, many_paths.reshape(-1, 25)).min(axis=1).max() < tolerance
    # Winding paths have too many shapes for a given one to be drawn whole.
    if not name.startswith(("spiral", "figure-eight")):
        assert np.linalg.norm(many_paths - expected, axis=2).max(axis=1).min() < tolerance
