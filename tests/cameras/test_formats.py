"""Tests other tools' camera formats, which all store one path, and the ordering of image sets."""

import json
import shutil
import struct

import numpy as np
import pytest
from PIL import Image

from cavia_jax.cameras import Cameras, pinhole
from cavia_jax.cameras.files import CONVENTIONS, nerfstudio, read_cameras, read_views, write_cameras
from cavia_jax.cameras.files.text import JsonFile
from cavia_jax.cameras.presets import PRESETS, preset
from cavia_jax.cli import main
from cavia_jax.data.readers import find_scenes
from cavia_jax.errors import CaviaError
from tests.cameras.geometry import assert_cameras_close, make_rigid_transforms
from tests.conftest import ROOT

CASES = ROOT / "tests/cases/cameras"
GROUND_TRUTH = json.loads((CASES / "truth.json").read_text())
POSES, INTRINSICS = (
    np.array(GROUND_TRUTH["camera_to_world"]),
    pinhole(GROUND_TRUTH["fx"], GROUND_TRUTH["fy"]),
)
OPENGL = np.diag([1, -1, -1, 1])


def assert_true_poses(cameras):
    np.testing.assert_allclose(cameras.camera_to_world, POSES, atol=1e-6)


def write_transforms(directory, names, poses, **calibration):
    frames = [
        {"file_path": name, "transform_matrix": (pose @ OPENGL).tolist()}
        for name, pose in zip(names, poses, strict=True)
    ]
    calibration = calibration or {"fl_x": 16, "w": 16, "h": 16}
    (directory / "transforms.json").write_text(json.dumps(calibration | {"frames": frames}))
    return directory


@pytest.mark.parametrize(
    "name",
    [
        *("camera_path.json", "splat_cameras.json", "rows_of_18.json", "poses_bounds.npy"),
        *("listed_order", "unnamed_frames", "angle_only", "two_models", "simple_fisheye"),
    ],
)
def test_formats_with_intrinsics_read_correctly(name, caplog):
    assert_cameras_close(read_cameras(CASES / name), Cameras(POSES, INTRINSICS), 1e-6)
    assert ("sparse/1 has the most" in caplog.text) == (name == "two_models")
    with pytest.raises(CaviaError, match="convention of its own"):
        read_cameras(CASES / name, "w2c-opencv")


@pytest.mark.parametrize("name", ["bare.npz", "bare_3x4.json", "bare_kitti.txt"])
def test_bare_matrices_require_convention(name, tmp_path):
    with pytest.raises(SystemExit, match="--convention"):
        main(["cameras", str(CASES / name), "--out", str(tmp_path / "a.txt")])
    arguments = [CASES / name, "--convention", "C2W-OpenCV", "--out", tmp_path / "a.txt"]
    main(["cameras", *map(str, arguments)])
    assert_true_poses(read_cameras(tmp_path / "a.txt"))


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_each_convention_reads_with_pixel_intrinsics(tmp_path, convention):
    poses = POSES @ OPENGL if "opengl" in convention else POSES
    poses = np.linalg.inv(poses) if "w2c" in convention else poses
    arrays = {"extrinsic": poses[None, :, :3], "K": pinhole(200, 200, 96, 54)}
    np.savez(tmp_path / "a.npz", **arrays, depth=np.ones((7, 9, 16)))
    (tmp_path / "a.JSON").write_text(json.dumps({k: v.tolist() for k, v in arrays.items()}))
    for name in ("a.npz", "a.JSON"):
        assert_cameras_close(
            read_cameras(tmp_path / name, convention), Cameras(POSES, INTRINSICS), 1e-6
        )


@pytest.mark.parametrize(
    ("name", "convention"), [("tum.txt", None), ("bare_kitti.txt", "c2w-opencv")]
)
@pytest.mark.parametrize(
    "heading", ["", "# timestamp tx ty tz qx qy qz qw\n", "2 walks\n\nTake 1\n"]
)
@pytest.mark.parametrize(
    ("separator", "newline"), [(" ", "\n"), ("\t", "\r"), (",", "\r\n"), (";", "\n\n")]
)
def test_text_variants_read_correctly(tmp_path, name, convention, heading, separator, newline):
    text = (CASES / name).read_text().upper().replace(" ", separator)
    (file := tmp_path / "A.CSV").write_bytes((heading + text).replace("\n", newline).encode())
    assert_true_poses(read_cameras(file, convention))
    file.write_text(heading + text.replace(".", ","))
    with pytest.raises(CaviaError, match=r"not commas|values|not a rotation"):
        read_cameras(file, convention)


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.txt", b"Dear diary", "formats read are RealEstate10K, TUM"),
        ("a.txt", b"1 2 3 4 5 6 7 8 9", "9 values. The formats read"),
        ("a.txt", b"#t,p_x,p_y,p_z,q_w,q_x,q_y,q_z\n0,0,0,0,1,0,0,0,0", "9 values"),
        ("a.txt", b"x 0 0 0 0 0 0 1\n1 0 0 0 0 0 0 1", "line 1"),
        ("a.csv", b"0,#N/A,0,0,0,0,0,1\n1,0,0,0,0,0,0,1", "line 1.*#N/A"),
        ("a.json", b'{"name": "walk"}', "formats read"),
        ("a.json", b"[" * 100_000, "nested too deeply"),
        ("a.json", b'{"camera_path": [], "camera_type": "fisheye"}', "only perspective"),
        ("a.npz", b"PK\x03\x04truncated", "corrupt"),
        ("a.npy", b"\x80\x04K\x01.", "more than numbers"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_unreadable_file_error_names_cause(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(CaviaError, match=cause):
        read_cameras(tmp_path / name)


@pytest.mark.parametrize("name", ["camera_path.json", "splat_cameras.json", "tum.txt", "bare.npz"])
def test_corrupt_files_raise_only_cavia_error(tmp_path, name):
    rng, original, error_count = np.random.default_rng(0), (CASES / name).read_bytes(), 0
    for start in rng.integers(len(original), size=100):
        patch = rng.choice([b"", b"[", b"]", b"\n", b"x", b"-", b'"', b",", b"null"])
        (tmp_path / name).write_bytes(
            original[:start] + patch + original[start + rng.integers(12) :]
        )
        try:
            read_cameras(tmp_path / name, "c2w-opencv" if "bare" in name else None)
        except CaviaError:
            error_count += 1
    assert error_count > 30


def test_unsupported_camera_model_is_named(tmp_path):
    shutil.copy(CASES / "simple_fisheye/images.bin", tmp_path)
    (tmp_path / "cameras.bin").write_bytes(struct.pack("<QIiQQ", 1, 1, 16, 192, 108))
    with pytest.raises(CaviaError, match="camera model EUCM"):
        read_cameras(tmp_path)


def test_distortion_params_list_is_read(tmp_path):
    calibration = {"fl_x": 9, "w": 9, "h": 9, "distortion_params": [0.1, 0.2, 0.3, 0, 0.5, 0.6]}
    file = write_transforms(tmp_path, ["a.png"], POSES[:1], **calibration) / "transforms.json"
    [posed_image] = nerfstudio.parse_transforms(JsonFile.read(file))
    assert posed_image.distortion.coefficients[:5] == (0.1, 0.2, 0.5, 0.6, 0.3)  # OpenCV's order


def test_shuffled_frames_are_ordered_by_name(tmp_path):
    order = [3, 0, 6, 1, 5, 2, 4]
    assert_true_poses(
        read_cameras(write_transforms(tmp_path, [f"{n}.png" for n in order], POSES[order]))
    )


def test_rig_splits_into_paths():
    with pytest.raises(CaviaError, match=r"jumps from camera0/6\.png to camera1/0\.png"):
        read_cameras(CASES / "rig")
    first, second = read_views(CASES / "rig")
    assert_true_poses(first)
    assert len(second) == 7


@pytest.mark.parametrize("naming", ["cam{c}/{t}.png", "{t:03}_{side}.png", "{n}.png"])
def test_rig_yields_one_clip_per_camera(tmp_path, naming):
    rig = [POSES, POSES @ make_rigid_transforms(positions=(0.05, 0, 0))]
    frames = [(c, t) for t in range(7) for c in range(2)]
    names = [naming.format(c=c, t=t, n=7 * c + t, side="LR"[c]) for c, t in frames]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (16, 16)).save(tmp_path / name)
    [scene] = find_scenes(
        "nerfstudio", write_transforms(tmp_path, names, [rig[c][t] for c, t in frames])
    )
    actual = [clip.views[0].cameras.camera_to_world for clip in scene.read()]
    np.testing.assert_allclose(actual, rig, atol=1e-9)


@pytest.mark.parametrize("count", [10, 30, 100])
def test_unordered_views_are_rejected(tmp_path, count):
    orbit = preset("orbit-left:360", count).camera_to_world
    poses = np.random.default_rng(count).permutation(orbit)
    with pytest.raises(CaviaError, match=r"jumps from r_\d+ to r_\d+.*no order"):
        read_views(write_transforms(tmp_path, [f"r_{n}" for n in range(count)], poses))


def test_dropped_frames_do_not_split_path(tmp_path):
    frame_indices = [*range(10), *range(30, 40)]
    poses = preset("orbit-left:120", 40).camera_to_world[frame_indices]
    assert (
        len(read_cameras(write_transforms(tmp_path, [f"{n}.png" for n in frame_indices], poses)))
        == 20
    )


@pytest.mark.parametrize("frames", [7, 25])
def test_presets_round_trip_as_single_paths(tmp_path, frames):
    for index, name in enumerate(
        [*PRESETS, "orbit:360", "static,static,pan:90", "dolly,dolly-out"]
    ):
        file = write_cameras(preset(name, frames), tmp_path / f"{index}.json")
        assert_cameras_close(read_cameras(file), preset(name, frames))
