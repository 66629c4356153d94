import json

import numpy as np
import pytest

from cavia_jax.cameras import Cameras, normalize_paths, pinhole
from cavia_jax.cameras.files import read_cameras, read_views, write_cameras
from cavia_jax.errors import CaviaError
from cavia_jax.sampling.result import Result
from tests.cameras.geometry import sample_path
from tests.data.footage import sample_poses

# One move, worked out by hand for each format: the camera goes to (1, 2, 3) and turns to face +x.
MOVED_POSE = np.array([[0, 0, 1, 1], [0, 1, 0, 2], [-1, 0, 0, 3], [0, 0, 0, 1]])
INTRINSICS = pinhole(0.5, 1, 0.4, 0.6)
WORLD_TO_CAMERA = ["1 0 0 0 0 1 0 0 0 0 1 0", "0 0 -1 3 0 1 0 -2 1 0 0 -1"]
ROWS = [f"{time} 0.5 1 0.4 0.6 0 0 {pose}" for time, pose in enumerate(WORLD_TO_CAMERA)]
URL = "https://www.youtube.com/watch?v=0"
NERFSTUDIO = {"w": 200, "h": 100, "fl_x": 100, "fl_y": 100, "cx": 80, "cy": 60} | {
    "frames": [
        {
            "file_path": "images/10.png",
            "transform_matrix": [[0, 0, -1, 1], [0, -1, 0, 2], [-1, 0, 0, 3], [0, 0, 0, 1]],
        },
        {"file_path": "images/9.png", "transform_matrix": np.diag([1, -1, -1, 1]).tolist()},
    ]
}
COLMAP_IMAGES = [
    "# a comment",
    f"1 {0.5**0.5} 0 {-(0.5**0.5)} 0 3 -2 -1 7 frame 10.png",
    "1.5 2.5 -1",
    "2 1 0 0 0 0 0 0 7 frame 9.png",
    "",
]


def write_file(file, text):
    file.write_bytes(text.encode())
    return file


def write_colmap_model(directory, images=COLMAP_IMAGES, camera="7 PINHOLE 200 100 100 100 80 60"):
    write_file(directory / "cameras.txt", camera)
    return write_file(directory / "images.txt", "\n".join(images)).parent


def assert_expected_move(cameras, intrinsics=INTRINSICS):
    np.testing.assert_allclose(cameras.camera_to_world, [np.eye(4), MOVED_POSE], atol=1e-12)
    np.testing.assert_allclose(cameras.intrinsics, [intrinsics, intrinsics])


def test_same_move_reads_equally_in_every_format(tmp_path):
    assert_expected_move(read_cameras(write_file(tmp_path / "a.txt", "\n".join([URL, *ROWS]))))
    assert_expected_move(read_cameras(write_file(tmp_path / "a.json", json.dumps(NERFSTUDIO))))
    assert_expected_move(read_cameras(write_colmap_model(tmp_path)))
    assert_expected_move(read_cameras(tmp_path / "cameras.txt"))
    rows = json.dumps([list(map(float, row.split())) for row in WORLD_TO_CAMERA])
    sixty_degrees = pinhole(3**0.5 / 2, 3**0.5 / 2)
    assert_expected_move(read_cameras(write_file(tmp_path / "b.json", rows)), sixty_degrees)


@pytest.mark.parametrize("heading", [[URL], [""], [], ["0"], ["Walk 2", "time,fx,fy"], ["# 1 2"]])
@pytest.mark.parametrize("separator", [" ", "\t", ",", ", ", ";"])
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_headers_separators_and_newlines_are_tolerated(tmp_path, heading, separator, mark, newline):
    lines = [*heading, *(row.replace(" ", separator) for row in ROWS), "", ""]
    assert_expected_move(read_cameras(write_file(tmp_path / "a.txt", mark + newline.join(lines))))


def test_colmap_text_may_omit_point_lines(tmp_path):
    assert_expected_move(read_cameras(write_colmap_model(tmp_path, COLMAP_IMAGES[1::2])))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROWS[1].replace("-2", "nan"), "NaN"),
        (ROWS[1].replace("-1 3", "1 3"), "reflection"),
        (ROWS[1].replace("-1 3", "-2 3"), "not a rotation"),
        (ROWS[1][:-3], "18 values"),
        (ROWS[1].replace("-2", "two"), "'two'"),
        ("x" + ROWS[1], "'x1'"),
        (ROWS[1].replace(".", ","), "not commas"),
        (ROWS[1].replace("0.5 1 0.4 0.6", "100 100 80 60"), "pixels"),
    ],
)
@pytest.mark.parametrize("above", [[], [URL, ROWS[0], ""]])
def test_invalid_row_error_names_file_and_line(tmp_path, row, cause, above):
    with pytest.raises(CaviaError, match=rf"a\.txt, line {len(above) + 1}: .*{cause}"):
        read_cameras(write_file(tmp_path / "a.txt", "\n".join([*above, row, ROWS[0]])))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[\n[1,0,0,0,0,1,0,0,0,0,1,0],\n[1,0,0]]", "line 3.*3 values"),
        ("[\n[1,0,0,0,0,1,0,0,0,0,-1,0]]", "line 2.*reflection"),
        ("[\n[1,0,0,NaN,0,1,0,0,0,0,1,0]]", "line 2.*NaN"),
        ("[]", "no cameras"),
        ("{\n,", "line 2: not JSON"),
        (json.dumps(NERFSTUDIO | {"cx": np.nan}, indent=1), "line 6, cx: .*NaN"),
        ("3", '"frames"'),
        (
            json.dumps(NERFSTUDIO).replace('"transform', '\n"transform').replace("3]", "NaN]"),
            "line 2",
        ),
        (json.dumps(NERFSTUDIO | {"fl_x": None}), "no focal length"),
        (json.dumps(NERFSTUDIO | {"w": 0}), "image size"),
        (json.dumps(NERFSTUDIO | {"camera_model": "EQUIRECTANGULAR"}), "EQUIRECTANGULAR"),
    ],
)
def test_invalid_json_error_names_cause(tmp_path, text, cause):
    with pytest.raises(CaviaError, match=rf"a\.json.*{cause}"):
        read_cameras(write_file(tmp_path / "a.json", text))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("3 1 0 0 0 0 0 0 7", "9 values"),
        ("3 2 0 0 0 0 0 0 7 a.png", "not a rotation"),
        ("3 1 0 0 0 nan 0 0 7 a.png", "NaN"),
        ("3 1 0 0 0 0 0 0 8 a.png", "camera 8"),
    ],
)
def test_invalid_colmap_row_error_names_cause(tmp_path, row, cause):
    with pytest.raises(CaviaError, match=rf"images\.txt, line 6: .*{cause}"):
        read_cameras(write_colmap_model(tmp_path, [*COLMAP_IMAGES, row]))


@pytest.mark.parametrize("name", ["a.txt", "a.json", "model/images.txt"])
def test_corrupt_files_raise_only_cavia_error(tmp_path, name):
    rng, file = np.random.default_rng(0), tmp_path / name
    write_cameras(Cameras(sample_poses(rng, 2), INTRINSICS), tmp_path / name.partition("/")[0])
    original, error_messages = file.read_bytes(), []
    for _ in range(150):
        start = rng.integers(len(original))
        patch = rng.choice([b"", b"[", b"]", b"\n", b"x", b"-", b'"', b",", b"\xff", b"null"])
        file.write_bytes(original[:start] + patch + original[start + rng.integers(12) :])
        try:
            read_cameras(file)
        except CaviaError as error:
            error_messages.append(str(error))
    assert error_messages
    assert all(str(file) in message for message in error_messages)


@pytest.mark.parametrize("name", ["a.txt", "a.json", "model"])
@pytest.mark.parametrize("size", [None, (90, 160)])
def test_write_round_trips_and_never_overwrites(tmp_path, name, size):
    rng = np.random.default_rng(1)
    cameras = Cameras(sample_path(1, 12).camera_to_world, pinhole(*rng.uniform(0.3, 1.5, (4, 12))))
    write_cameras(cameras, tmp_path / name, size)
    with pytest.raises(CaviaError, match="already exists"):
        write_cameras(cameras[:1], tmp_path / name)
    actual = read_cameras(tmp_path / name)
    np.testing.assert_allclose(actual.camera_to_world, cameras.camera_to_world, atol=1e-12)
    np.testing.assert_allclose(actual.intrinsics, cameras.intrinsics, atol=1e-12)


def test_applied_transform_preserves_relative_poses(tmp_path):
    applied = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    frames = [
        frame | {"transform_matrix": (applied @ frame["transform_matrix"]).tolist()}
        for frame in NERFSTUDIO["frames"]
    ]
    rotated = NERFSTUDIO | {"frames": frames, "applied_transform": applied[:3].tolist()}
    assert_expected_move(
        read_cameras(write_file(tmp_path / "a.json", json.dumps(rotated))).relative()
    )


def test_result_directory_yields_each_view(tmp_path):
    rng = np.random.default_rng(2)
    views = [Cameras(sample_poses(rng, 2), INTRINSICS) for _ in range(2)]
    Result(np.zeros((2, 2, 16, 16, 3), np.uint8), views).save(tmp_path)
    actual = [*read_views(tmp_path), read_cameras(tmp_path / "frames/view_1")]
    for cameras, view in zip(actual, [*views, views[1]], strict=True):
        np.testing.assert_allclose(cameras.camera_to_world, view.camera_to_world)
    with pytest.raises(CaviaError, match=r"2 views\.\nName one.*view_0"):
        read_cameras(tmp_path / "transforms.json")


def test_real_binary_and_text_models_agree(samples, tmp_path):
    binary, text = (read_cameras(samples / f"colmap/sceaux_{kind}") for kind in ("bin", "txt"))
    np.testing.assert_allclose(binary.camera_to_world, text.camera_to_world, atol=1e-4)
    np.testing.assert_allclose(binary.intrinsics, text.intrinsics, atol=1e-5)
    for file in samples.glob("colmap/sceaux_bin/sparse/0/*.bin"):
        (tmp_path / file.name).write_bytes(file.read_bytes()[:100_000])
    with pytest.raises(CaviaError, match="truncated"):
        read_cameras(tmp_path)


def test_real_authored_paths_match_their_names(samples):
    def get_final_position(name):
        return normalize_paths([read_cameras(samples / name)])[0].positions[-1]

    for name in ("pan_left.txt", "Pan_Left.txt"):
        np.testing.assert_allclose(get_final_position(f"re10k_style_authored/{name}"), [-1, 0, 0])
    np.testing.assert_allclose(get_final_position("re10k_style_authored/zoom_in.txt"), [0, 0, 1])
    np.testing.assert_allclose(get_final_position("motionctrl/test_camera_L.json"), [-1, 0, 0])
    np.testing.assert_allclose(get_final_position("motionctrl/test_camera_U.json"), [0, -1, 0])
    with pytest.raises(CaviaError, match=r"line 2: .*reflection"):
        get_final_position("re10k_style_authored/orbit_left.txt")
