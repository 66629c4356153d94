"""Real footage through build and packing. Run with -s to print the epipolar errors."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from cavia_jax.cameras import Cameras, epipolar
from cavia_jax.data.builder import build_store
from cavia_jax.data.check import check_cameras
from cavia_jax.data.packing import Strides
from cavia_jax.data.readers import find_scenes
from cavia_jax.data.streams import DataConfig, open_streams
from cavia_jax.io.media import read_video
from tests.data import layouts
from tests.data.footage import Footage


def compute_packed_error(directory):
    """Returns the median epipolar error from the first frame, in samples of 2 × 4 frames."""
    config = DataConfig(str(directory), {"set": 1}, 2, 4, (256, 256), Strides(), seed=0)
    batch, errors = open_streams(config)[0].get_batch(np.arange(7)), []
    for frames, poses, intrinsics in zip(*(batch[key] for key in batch), strict=True):
        first = epipolar.find_features(frames[0, 0])
        for view, time in ((0, 1), (1, 1), (0, 3), (1, 3)):
            matches = epipolar.match_features(first, epipolar.find_features(frames[view, time]))
            if matches is not None:
                pair = poses[view, [0, time]].astype(float), 256 * intrinsics[view, [0, time]]
                pair[1][:, 2, 2] = 1
                errors.append(np.median(epipolar.compute_epipolar_errors(matches, *pair)))
    assert len(errors) >= 5
    return np.median(errors)


def assert_cameras_pass_and_inversion_fails(source_format, source, output_directory, label):
    store = build_store(find_scenes(source_format, source), output_directory)
    records = list(store.records("train"))
    check, packed = check_cameras(records), compute_packed_error(output_directory)
    inverted = check_cameras(
        dataclasses.replace(
            record,
            cameras=Cameras(
                np.linalg.inv(record.cameras.camera_to_world), record.cameras.intrinsics
            ),
        )
        for record in records
    )
    print(f"{label}: packed {packed:.2f}, check {check.error:.2f}, inverted {inverted.error:.1f}")
    assert packed < 1
    assert check.error < 1
    assert check.error_message is None
    assert "look inverted" in inverted.error_message


@pytest.mark.parametrize(
    ("source_format", "directory"),
    [
        ("re10k", "re10k"),
        ("colmap", "colmap/sceaux_bin"),
        pytest.param("colmap", "colmap/sceaux_txt", marks=pytest.mark.slow),
        ("nerfstudio", "transforms_json/fox"),
    ],
)
def test_published_files_pass_camera_check(samples, tmp_path, source_format, directory):
    assert_cameras_pass_and_inversion_fails(source_format, samples / directory, tmp_path, directory)


def test_co3d_frames_pass_camera_check(samples, tmp_path):
    cameras = np.load(samples / "co3d/apple/gt_cameras.npz")
    viewpoints = [
        {"R": r.tolist(), "T": t.tolist(), "focal_length": f.tolist(), "principal_point": [0, 0]}
        | {"intrinsics_format": "ndc_isotropic"}
        for r, t, f in zip(cameras["gtR"], cameras["gtT"], cameras["gtFL"], strict=True)
    ]
    images = [Image.open(file) for file in sorted(samples.glob("co3d/apple/*.jpg"))]
    layouts.write_co3d_category(tmp_path / "source", {"apple": (images, viewpoints)})
    assert_cameras_pass_and_inversion_fails(
        "co3d", tmp_path / "source", tmp_path / "set", "co3d apple"
    )


@pytest.fixture(scope="module")
def house(samples):
    """Returns every fourth frame of a whole RealEstate10K clip, at pixelSplat's size."""
    video = samples / "re10k_full_clip/018f7907401f2fef.mp4"
    info = json.loads(video.with_suffix(".camera_info.json").read_text())
    images = [frame.resize((640, 360)) for _, frame in read_video(video)][::4]
    poses = np.linalg.inv([[*pose, [0, 0, 0, 1]] for pose in info["w2c"][::4]])
    return Footage(images, poses, np.diag([0.625, 0.625, 1]) @ info["intrinsics"][0])


@pytest.mark.slow
@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_real_clip_passes_camera_check_in_each_layout(house, tmp_path, layout):
    source_format, write = layouts.LAYOUTS[layout]
    write(house, tmp_path / "source")
    assert_cameras_pass_and_inversion_fails(
        source_format, tmp_path / "source", tmp_path / "set", layout
    )
