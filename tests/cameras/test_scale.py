import struct

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cavia_jax.cameras import Cameras, read_cameras
from cavia_jax.cameras.files import write_cameras
from cavia_jax.cameras.path import Unit
from cavia_jax.cameras.presets import preset
from cavia_jax.cameras.resolve import resolve_views
from cavia_jax.cameras.scale import SceneDepth

SIZE = (64, 64)


def move_to_random_frame(path, seed):
    """Returns `path` in another world frame and unit, and that unit's length."""
    rng = np.random.default_rng(seed)
    transform, factor = np.eye(4), 10 ** rng.uniform(-1, 2)
    transform[:3] = np.column_stack([Rotation.random(rng=rng).as_matrix(), rng.normal(size=3)])
    return Cameras(transform @ path.camera_to_world, path.intrinsics).scaled(factor), factor


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("text", ["orbit-left:25", "orbit:360", "arc-up:60+dolly-in", "spiral:30"])
def test_orbit_in_any_unit_circles_pivot(text, seed):
    expected = preset(text, 14)
    (actual,), scale = resolve_views([move_to_random_frame(expected, seed)[0]], 14, SIZE)
    assert scale.evidence == "orbit"
    np.testing.assert_allclose(actual.positions, expected.positions, atol=1e-6)


def test_views_that_orbit_only_together_circle_pivot():
    paths = [preset(text, 5).scaled(9) for text in ("orbit-left:15", "orbit-right:15")]
    assert resolve_views(paths, 5, SIZE).scene_scale == (pytest.approx(1 / 9), "orbit")


@pytest.mark.parametrize(
    "text", ["orbit-left:15", "dolly-in:2+pan-left:40", "truck-right:2+pan-right:40"]
)
def test_path_that_is_no_orbit_is_normalized(text):
    (actual,), scale = resolve_views([preset(text, 14)], 14, SIZE)
    assert (actual.max_distance, scale.evidence) == (pytest.approx(1), "farthest camera")


def write_points(directory, points, suffix):
    if suffix == ".txt":
        rows = (f"{i} {x} {y} {z} 0 0 0 0.5 1 {i}\n" for i, (x, y, z) in enumerate(points))
        (directory / "points3D.txt").write_text("# a comment\n" + "".join(rows))
        return
    import pycolmap

    pycolmap.Reconstruction(directory).write_binary(directory)
    rows = (struct.pack("<Q3d3BdQ2I", i, *p, 0, 0, 0, 0.5, 1, 1, i) for i, p in enumerate(points))
    (directory / "points3D.bin").write_bytes(struct.pack("<Q", len(points)) + b"".join(rows))


@pytest.mark.parametrize("suffix", [".txt", ".bin"])
def test_visible_sparse_points_precede_other_evidence(tmp_path, suffix):
    path, _ = move_to_random_frame(preset("orbit-left:40", 6), 0)
    visible = np.random.default_rng(0).uniform([-1, -1, 5], [1, 1, 9], (31, 3))
    points = np.concatenate([visible, -visible, visible * [1, 1, 0.001]])
    pose = path.camera_to_world[0]
    write_cameras(path, tmp_path / "model")
    write_points(tmp_path / "model", points @ pose[:3, :3].T + pose[:3, 3], suffix)
    arguments = [tmp_path / "model"], 6, SIZE
    scale = resolve_views(*arguments, scene_depth=SceneDepth(1, "posed frames")).scene_scale
    assert scale == (pytest.approx(3 / np.median(visible[:, 2]), rel=1e-4), "sparse points")

    (normalized,), _ = resolve_views(*arguments, unit=Unit(normalized=True))
    assert normalized.max_distance == pytest.approx(1)
    (unscaled,), no_scale = resolve_views(*arguments, normalize=False)
    assert (unscaled.max_distance, no_scale) == (pytest.approx(path.relative().max_distance), None)


def test_measured_depth_precedes_orbit_and_scale_multiplies_it():
    path = preset("orbit-left:40", 6)
    (actual,), _ = resolve_views([path], 6, SIZE, 2, scene_depth=SceneDepth(12, "posed frames"))
    np.testing.assert_allclose(actual.positions, path.positions / 2, atol=1e-9)


@pytest.mark.parametrize("size", [(36, 64), (36, 36), (72, 40), (16, 64)])
def test_crop_keeps_focal_length_in_photo_pixels(size):
    (path,), _ = resolve_views(["zoom-in"], 2, size, image_size=(900, 1600))
    photo_pixels_per_pixel = min(900 / size[0], 1600 / size[1])
    focal_lengths = path.intrinsics[0].diagonal()[:2] * size[::-1] * photo_pixels_per_pixel
    np.testing.assert_allclose(focal_lengths, 800 / np.tan(np.radians(30)))


def test_real_orbits_are_scaled_and_real_walks_are_not(samples):
    def get_travel(file):
        (path,), scale = resolve_views([samples / file], 14, SIZE)
        return pytest.approx(path.max_distance, rel=0.15), scale.evidence

    for suffix in ("txt", "bin"):
        assert get_travel(f"colmap/sceaux_{suffix}") == (3, "sparse points")
    assert get_travel("transforms_json/fox") == (3.35, "orbit")
    for file in (samples / "re10k").glob("*.txt"):
        assert resolve_views([read_cameras(file)], 14, SIZE).scene_scale.evidence != "orbit"
