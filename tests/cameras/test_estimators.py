"""Tests the files of pose estimators, world models and scanning apps."""

import json
import os
import shutil
import zipfile

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cavia_jax.cameras import Cameras, pinhole
from cavia_jax.cameras.files import read_cameras, read_views
from cavia_jax.cameras.resolve import load_cameras
from cavia_jax.cli import main
from cavia_jax.errors import CaviaError
from tests.cameras.geometry import assert_cameras_close, sample_path
from tests.conftest import ROOT

CASES = ROOT / "tests/cases/estimated_cameras"
TRUTH = json.loads((CASES / "truth.json").read_text())
POSES = np.array(TRUTH["camera_to_world"])
INTRINSICS = pinhole(*TRUTH["fx_fy_cx_cy"])
DEFAULT_INTRINSICS = pinhole(3**0.5 / 2, 3**0.5 / 2)
OPENGL = np.diag([1, -1, -1, 1])


@pytest.mark.parametrize(
    ("name", "convention", "intrinsics"),
    [
        ("pred_traj.txt", None, INTRINSICS),
        ("true_tum.txt", None, DEFAULT_INTRINSICS),
        ("predictions.npz", "w2c-opencv", INTRINSICS),
        ("sized.npz", None, pinhole(*TRUTH["fx_fy_cx_cy_of_sized.npz"])),
        ("two_files/poses.npy", "c2w-opencv", INTRINSICS),
        ("by_frame.json", "c2w-opencv", INTRINSICS),
        ("capture.r3d", None, INTRINSICS),
        ("metadata", None, INTRINSICS),
        ("odometry.csv", None, DEFAULT_INTRINSICS),
    ],
)
def test_case_gives_true_cameras(tmp_path, name, convention, intrinsics):
    flags = [f"--convention={convention}"] if convention else []
    main(["cameras", str(CASES / name), *flags, f"--out={tmp_path / 'a.txt'}"])
    actual = [*read_views(CASES / name, convention), read_cameras(tmp_path / "a.txt")]
    if convention:
        with pytest.raises(CaviaError, match="do not say their convention"):
            read_cameras(CASES / name)
    else:
        actual.append(load_cameras(str(CASES / name), 12))
    for cameras in actual:
        assert_cameras_close(cameras, Cameras(POSES, intrinsics), 1e-6)


def to_quaternions(poses, scalar_first=False):
    return Rotation.from_matrix(poses[:, :3, :3]).as_quat(scalar_first=scalar_first)


def to_parameters(matrices):
    return matrices[:, [0, 1, 0, 1], [0, 1, 2, 2]]


# Each writer takes camera-to-world poses, pixel intrinsics and the image size, and returns the
# arguments of read_cameras.
def write_monst3r(directory, poses, matrices, width, height):
    rows = np.column_stack([range(len(poses)), poses[:, :3, 3], to_quaternions(poses, True)])
    np.savetxt(directory / "pred_traj.txt", rows)
    np.savetxt(directory / "pred_intrinsics.txt", matrices.reshape(-1, 9))
    return directory / "pred_traj.txt", None


def write_vggt(directory, poses, matrices, width, height):
    np.savez(
        directory / "a.npz", unused=None, extrinsic=np.linalg.inv(poses)[:, :3], intrinsic=matrices
    )
    return directory / "a.npz", "w2c-opencv"


def write_lyra(directory, poses, matrices, width, height):
    size = {"image_width": width, "image_height": height}
    np.savez(directory / "a.npz", w2c=np.linalg.inv(poses), intrinsics=matrices, **size)
    return directory / "a.npz", None


def write_lingbot(directory, poses, matrices, width, height):
    np.save(directory / "poses.npy", poses)
    np.save(directory / "intrinsics.npy", to_parameters(matrices))
    return directory / "poses.npy", "c2w-opencv"


def write_worldplay(directory, poses, matrices, width, height):
    frames = {
        str(index): {"extrinsic": pose.tolist(), "K": matrices[index].tolist()}
        for index, pose in enumerate(poses)
    }
    (directory / "a.json").write_text(json.dumps(frames, sort_keys=True))  # "10" before "2"
    return directory / "a.json", "c2w-opencv"


def write_record3d(directory, poses, matrices, width, height):
    poses = OPENGL @ poses @ OPENGL
    values = {
        "poses": np.column_stack([to_quaternions(poses), poses[:, :3, 3]]).tolist(),
        "K": matrices[0].T.ravel().tolist(),
        "perFrameIntrinsicCoeffs": to_parameters(matrices).tolist(),
    }
    with zipfile.ZipFile(directory / "a.r3d", "w") as archive:
        archive.writestr("metadata", json.dumps(values | {"w": width, "h": height}))
    return directory / "a.r3d", None


def write_stray_scanner(directory, poses, matrices, width, height):
    indices = np.arange(len(poses))
    columns = [indices / 60, indices, poses[:, :3, 3], to_quaternions(poses)]
    header = "timestamp, frame, x, y, z, qx, qy, qz, qw, fx, fy, cx, cy, distortion_center_x"
    rows = np.column_stack([*columns, to_parameters(matrices)])
    lines = [header, *(", ".join(map(str, row)) + ", " for row in rows)]
    (directory / "odometry.csv").write_text("\n".join(lines))
    return directory / "odometry.csv", None


@pytest.mark.parametrize("frame_count", [1, 3, 4, 9, 12, 16])  # each is also an axis of a camera
@pytest.mark.parametrize(
    ("write", "has_size"),
    [
        (write_monst3r, False),
        (write_vggt, False),
        (write_lyra, True),
        (write_lingbot, False),
        (write_worldplay, False),
        (write_record3d, True),
        (write_stray_scanner, False),
    ],
)
def test_random_cameras_round_trip(tmp_path, write, has_size, frame_count):
    rng = np.random.default_rng(frame_count)
    width, height = rng.integers(64, 2000, 2).tolist()
    center = rng.uniform(0.3, 0.7, 2) if has_size else (0.5, 0.5)
    intrinsics = pinhole(*rng.uniform(0.5, 2, (2, frame_count)), *center)
    poses = sample_path(frame_count, frame_count).camera_to_world
    arguments = write(tmp_path, poses, np.diag([width, height, 1]) @ intrinsics, width, height)
    assert_cameras_close(read_cameras(*arguments), Cameras(poses, intrinsics))


@pytest.mark.parametrize(
    ("source", "name", "header"),
    [
        ("pred_traj.txt", "walk.txt", "# time x y z qw qx qy qz"),
        ("pred_traj.txt", "walk.txt", "#timestamp [ns],p_R_x [m],p_R_y,p_R_z,q_w,q_x,q_y,q_z"),
        ("pred_traj.txt", "walk.txt", "# The quaternion's order is (qw, qx, qy, qz)"),
        ("true_tum.txt", "pred_traj.txt", "# time x y z qx qy qz qw"),
        ("true_tum.txt", "pred_traj.txt", "# Each row has time(s) tx ty tz qx qy qz qw"),
    ],
)
def test_ambiguous_quaternion_order_requires_column_names(tmp_path, source, name, header):
    file = shutil.copy(CASES / source, tmp_path / name)
    with pytest.raises(CaviaError, match=r"order .* is ambiguous.*qw qx qy qz"):
        read_cameras(file)
    file.write_text(f"{header}\n{file.read_text()}")
    assert_cameras_close(read_cameras(file), Cameras(POSES, DEFAULT_INTRINSICS))


def test_quaternion_before_position_requires_convention(tmp_path):
    inverse = np.linalg.inv(POSES)
    rows = np.column_stack([to_quaternions(inverse, True), inverse[:, :3, 3]])
    np.savetxt(file := tmp_path / "a.txt", rows, header="QW QX QY QZ TX TY TZ")
    with pytest.raises(CaviaError, match="convention"):
        read_cameras(file)
    assert_cameras_close(read_cameras(file, "w2c-opencv"), Cameras(POSES, DEFAULT_INTRINSICS))


@pytest.mark.parametrize(
    ("name", "sidecar", "text"),
    [
        ("odometry.csv", "camera_matrix.csv", "100, 0, 80\n0, 100, 50\n0, 0, 1"),
        ("true_tum.txt", "intrinsics.txt", "# fx fy cx cy\n100 100 80 50"),
        ("true_tum.txt", "intrinsics.txt", "100 0 80 0\n0 100 50 0\n0 0 1 0\n0 0 0 1"),
    ],
)
def test_shared_intrinsics_are_read_from_sidecar(tmp_path, name, sidecar, text):
    (tmp_path / sidecar).write_text(text)
    actual = read_cameras(shutil.copy(CASES / name, tmp_path))
    assert_cameras_close(actual, Cameras(POSES, pinhole(100 / 160, 1)))


@pytest.mark.parametrize(
    ("arrays", "convention", "cause"),
    [
        ({"w2c": POSES}, "c2w-opencv", "w2c, which contradicts c2w-opencv"),
        ({"world_to_camera": POSES}, "c2w-opengl", "contradicts"),
        ({"cam_c2w": POSES}, "w2c-opencv", "contradicts"),
        ({"c2w": POSES, "K": INTRINSICS}, None, "do not say their convention"),
        ({"w2c": POSES, "K": [INTRINSICS] * 5}, None, "5 intrinsics for 12 poses"),
        ({"w2c": POSES, "K": [90, 90, 80, 50], "W": 64, "H": 64}, None, "outside the image"),
        ({"w2c": POSES, "K": {"fx": 90}}, None, "K is neither"),
    ],
)
def test_contradictory_or_incomplete_arrays_are_rejected(tmp_path, arrays, convention, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(CaviaError, match=cause):
        read_cameras(tmp_path / "a.npz", convention)


def test_contradictory_filename_or_sidecar_is_rejected(tmp_path):
    np.save(file := tmp_path / "c2w.npy", POSES)
    with pytest.raises(CaviaError, match="contradicts"):
        read_cameras(file, "w2c-opencv")
    np.save(tmp_path / "intrinsics.npy", np.full((5, 4), 50))
    with pytest.raises(CaviaError, match=r"intrinsics\.npy has 5 intrinsics for 12 poses"):
        read_cameras(file, "c2w-opencv")


def test_pickled_member_is_not_executed(tmp_path):
    class SideEffect:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    np.savez(tmp_path / "a.npz", poses=POSES, unused=SideEffect())
    assert len(read_cameras(tmp_path / "a.npz", "c2w-opencv")) == 12
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_windows_encodings_are_read(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("# café\n" + (CASES / "true_tum.txt").read_text(), encoding)
    assert_cameras_close(read_cameras(tmp_path / "a.txt"), Cameras(POSES, DEFAULT_INTRINSICS))


@pytest.mark.parametrize("name", ["by_frame.json", "capture.r3d", "metadata", "odometry.csv"])
def test_corrupt_files_raise_only_cavia_error(tmp_path, name):
    rng, original, messages = np.random.default_rng(0), (CASES / name).read_bytes(), []
    for start in rng.integers(len(original), size=60):
        patch = rng.choice([b"", b"[", b"]", b"\n", b"x", b"-", b'"', b",", b"null"])
        (tmp_path / name).write_bytes(original[:start] + patch + original[start + 5 :])
        try:
            read_cameras(tmp_path / name, "c2w-opencv" if name == "by_frame.json" else None)
        except CaviaError as error:
            messages.append(str(error))
    assert len(messages) > 20
    assert all(name in message for message in messages)
