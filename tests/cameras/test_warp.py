import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cavia_jax.cameras import pinhole
from cavia_jax.cameras.presets import preset
from cavia_jax.cameras.warp import (
    blend_warps,
    estimate_coverage,
    get_default_depth,
    push_pull_inpaint,
    warp,
)

HEIGHT, WIDTH = 36, 48
INTRINSICS = pinhole(1.0, WIDTH / HEIGHT)
PIXEL_CENTERS = np.dstack(np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5))


def render_frame(image, depth, translation=(0, 0, 0), rotation=(0, 0, 0), intrinsics=INTRINSICS):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(rotation).as_matrix(), translation
    frames, visibility_mask = jax.jit(warp)(image, depth, INTRINSICS, pose[None], intrinsics[None])
    return np.asarray(frames[0]), np.asarray(visibility_mask[0])


def test_identity_camera_reproduces_image_at_any_depth():
    rng = np.random.default_rng(0)
    image = rng.random((HEIGHT, WIDTH, 2))
    frame, visibility_mask = render_frame(
        image, np.where(image[..., 0] < 0.1, np.inf, 5 * image[..., 1] + 0.1)
    )
    assert visibility_mask.all()
    np.testing.assert_allclose(frame, image, atol=1e-3)


@pytest.mark.parametrize("seed", range(8))
def test_plane_warps_by_its_homography(seed):
    rng = np.random.default_rng(seed)
    translation, rotation = rng.uniform(-0.7, 0.7, 3), rng.uniform(-0.2, 0.2, 3)
    intrinsics = INTRINSICS * [[zoom := rng.uniform(0.7, 3), 1, 1], [1, zoom, 1], [1, 1, 1]]
    frame, visibility_mask = render_frame(
        PIXEL_CENTERS, get_default_depth(HEIGHT, WIDTH), translation, rotation, intrinsics
    )

    # The default surface holds the points whose product with this is 1.
    normal = np.array([0, 0.6 * INTRINSICS[1, 1], 1]) / 3
    rays = np.insert(PIXEL_CENTERS / [WIDTH, HEIGHT], 2, 1, axis=-1) @ np.linalg.inv(intrinsics).T
    rays = rays @ Rotation.from_rotvec(rotation).as_matrix().T
    points = (
        translation + rays * ((1 - translation @ normal) / (rays @ normal))[..., None]
    ) @ INTRINSICS.T
    expected = points[..., :2] / points[..., 2:] * [WIDTH, HEIGHT]
    margin = np.minimum(expected, [WIDTH, HEIGHT] - expected).min(-1)
    assert visibility_mask[margin > 2].all()
    assert not visibility_mask[margin < -1].any()
    errors = np.abs(frame - expected)[margin > 2]
    assert errors.max() < 0.5  # depth is known to the nearest pixel
    assert errors.mean() < 0.15


def make_card_scene():
    """Returns (image, depth) of a card at depth 2 before a wall at 8. The image holds its depth."""
    depth = np.full((HEIGHT, WIDTH), 8.0)
    depth[8:28, 20:32] = 2
    return np.dstack([depth, depth]), depth


def test_near_surface_occludes_far_and_disocclusions_are_masked():
    # The card goes 12 pixels left, and the wall 3.
    frame, visibility_mask = render_frame(*make_card_scene(), translation=(0.5, 0, 0))
    row, known = frame[18, :, 0], visibility_mask[18]
    np.testing.assert_allclose(row[8:20], 2, atol=0.01)
    np.testing.assert_allclose(row[np.r_[:7, 31:44]], 8, atol=0.01)
    assert known[np.r_[:20, 31:44]].all()
    assert not known[np.r_[23:29, 45:48]].any()  # an outline may grow by three pixels


def test_magnification_opens_no_cracks():
    frame, visibility_mask = render_frame(*make_card_scene(), translation=(0.1, 0, 1.5))
    assert visibility_mask[:, 8:40].all()
    np.testing.assert_allclose(frame[:, 8:40], 2, atol=0.01)


def test_reversed_camera_sees_nothing():
    frame, visibility_mask = render_frame(*make_card_scene(), rotation=(0, np.pi, 0))
    assert not visibility_mask.any()
    assert np.isfinite(frame).all()


def test_inpainting_keeps_known_values_and_interpolates_smoothly():
    known = np.broadcast_to(np.abs(np.arange(45) - 22) > 12, (13, 45))
    values = np.where(known, np.arange(45) > 22, np.nan)[..., None]
    filled = np.asarray(jax.jit(push_pull_inpaint)(values, known))[..., 0]
    np.testing.assert_allclose(filled[known], values[known][:, 0], atol=1e-6)
    assert -1e-3 < np.diff(filled).min() < np.diff(filled).max() < 0.15


@pytest.mark.parametrize("text", ["orbit-right:180", "arc-down:75", "dolly-in:5+pan-right:180"])
def test_image_is_not_seen_from_behind(text):
    path = preset(text, 2).cropped((HEIGHT, WIDTH))
    arguments = path.intrinsics[0], path.camera_to_world[1:], path.intrinsics[1:]
    result = jax.jit(warp)(PIXEL_CENTERS, get_default_depth(HEIGHT, WIDTH), *arguments)
    assert not result.seen.any()
    assert estimate_coverage(path).tolist() == [1, 0]


@pytest.mark.parametrize("text", ["pan-left:40", "orbit-left:60", "dolly-out:2", "arc-up:50"])
def test_estimated_coverage_matches_warp(text):
    path = preset(text, 2).cropped((HEIGHT, WIDTH))
    arguments = path.intrinsics[0], path.camera_to_world[1:], path.intrinsics[1:]
    result = jax.jit(warp)(PIXEL_CENTERS, get_default_depth(HEIGHT, WIDTH), *arguments)
    assert estimate_coverage(path)[1] == pytest.approx(float(result.seen.mean()), abs=0.04)


def test_blend_weighs_visible_images_by_inverse_square_distance():
    poses = np.tile(np.eye(4), (3, 1, 1))
    poses[:, 0, 3] = 0, 1.5, 0.5  # two sources, and the target
    images = np.ones((2, HEIGHT, WIDTH, 1)) * np.reshape([0, 10], (2, 1, 1, 1))
    depths, intrinsics = np.full((2, HEIGHT, WIDTH), 3.0), np.stack([INTRINSICS] * 2)
    result = jax.jit(blend_warps)(images, depths, poses[:2], intrinsics, poses[2:], intrinsics[:1])
    assert result.seen.all()
    np.testing.assert_allclose(result.frames[0, 5, [2, 24, 45], 0], [0, 2, 10], atol=1e-4)
