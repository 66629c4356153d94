import json
from pathlib import Path

import cv2
import numpy as np
import OpenEXR
import pytest
from PIL import Image

from cavia_jax import CaviaError
from cavia_jax.multiview.depth import fit_depth

CASES = Path(__file__).parent.parent / "cases" / "depth"
TRUTH = json.loads((CASES / "truth.json").read_text())
SIZE = (96, 128)
PHOTO = Image.new("RGB", SIZE[::-1])
DISTANCE = np.load(CASES / "true_distance.npy")


def fit_test_depth(source, is_inverse=False, normalize=True):
    return fit_depth(source, PHOTO, SIZE, is_inverse, normalize)[0]


@pytest.mark.parametrize(
    "name", ["true_distance.npy", "millimetres_rgb16.png", "depth.exr", "depth.npz"]
)
def test_metric_case_gives_true_distances(name):
    actual = fit_test_depth(CASES / name)
    np.testing.assert_allclose(actual, DISTANCE * TRUTH["true_nearest"] / DISTANCE.min(), rtol=1e-3)


@pytest.mark.parametrize("name", ["sky_inf.npy", "sky_1e10.npy", "sky_65535.png"])
def test_sky_case_puts_ball_at_pivot(name):
    actual = fit_test_depth(CASES / name)
    assert actual.min() == pytest.approx(TRUTH["nearest_with_sky"], rel=1e-3)
    np.testing.assert_array_equal(np.isinf(actual), np.isinf(np.load(CASES / "sky_inf.npy")))


@pytest.mark.parametrize("marker", [100.0, 65504.0, 1e30])
def test_other_sky_markers_become_infinite(marker):
    depth = np.load(CASES / "sky_inf.npy")
    np.testing.assert_array_equal(fit_test_depth(np.minimum(depth, marker)), fit_test_depth(depth))


@pytest.mark.parametrize(
    ("source", "is_inverse"),
    [
        (CASES / "relative_16bit.png", False),
        (CASES / "relative_inverse_8bit.png", True),
        (0.004 + 0.99 * (DISTANCE - DISTANCE.min()) / np.ptp(DISTANCE), False),
        (cv2.normalize(1 / DISTANCE, None, 0, 65535, cv2.NORM_MINMAX, cv2.CV_16U), True),
    ],
)
def test_relative_map_spans_fixed_ratio_around_pivot(source, is_inverse):
    actual = fit_test_depth(source, is_inverse, normalize=False)
    assert actual.min() >= 0.6
    assert (np.median(actual), actual.max() / actual.min()) == pytest.approx((3, 5), rel=0.01)
    assert np.corrcoef(actual.ravel(), DISTANCE.ravel())[0, 1] > 0.9


@pytest.mark.parametrize(
    ("near", "far", "dtype"), [(0.05, 900, "f4"), (300, 65400, "u2"), (0.2, 1, "f4")]
)
def test_wide_metric_map_with_holes_is_unchanged(near, far, dtype):
    expected = np.geomspace(far, near, SIZE[0]).astype(dtype)[:, None].repeat(SIZE[1], axis=1)
    with_holes = expected.copy()
    with_holes[0, 0] = with_holes[50, 50] = 0
    actual = fit_test_depth(with_holes, normalize=False)
    np.testing.assert_allclose(actual[:, 100], expected[:, 100], rtol=1e-5)


def write_exr(file, channels):
    header = {"compression": OpenEXR.PIZ_COMPRESSION, "type": OpenEXR.scanlineimage}
    OpenEXR.File(header, channels).write(str(file))


WRITERS = {
    "rgba.exr": lambda file, x: write_exr(file, {"RGBA": np.dstack([x, x, x, x**0])}),
    "half.EXR": lambda file, x: write_exr(file, {"V": x.astype(np.float16)}),
    "layers.exr": lambda file, x: write_exr(
        file, {"ViewLayer.Depth.Z": x, "ViewLayer.Position.Z": -x, "ViewLayer.Combined.R": x**2}
    ),
    "unnamed.npz": lambda file, x: np.savez_compressed(file, x),
    "disparity.npz": lambda file, x: np.savez(file, disparity=1 / x, extra=np.array(None)),
    "channels_first.npy": lambda file, x: np.save(file, np.stack([x, x, x])),
    "middlebury.pfm": lambda file, x: cv2.imwrite(str(file), x),
    "rgb.tiff": lambda file, x: cv2.imwrite(str(file), np.uint16(np.dstack([x, x, x]) * 1000)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_random_map_round_trips(tmp_path, name):
    depth = np.random.default_rng(list(name.encode())).uniform(2, 40, SIZE).astype(np.float32)
    WRITERS[name](tmp_path / name, depth)
    np.testing.assert_allclose(fit_test_depth(tmp_path / name), fit_test_depth(depth), rtol=2e-3)


def test_archive_without_depth_member_is_refused(tmp_path):
    np.savez(tmp_path / "maps.npz", normals=DISTANCE, conf=DISTANCE)
    with pytest.raises(CaviaError, match=r"must be named depth, but it has \['conf', 'normals'\]"):
        fit_test_depth(tmp_path / "maps.npz")


@pytest.mark.parametrize("name", ["depth.exr", "depth.npz", "sky_inf.npy", "sky_65535.png"])
@pytest.mark.parametrize("byte_count", [0, 1000])
def test_truncated_file_is_refused(tmp_path, name, byte_count):
    (tmp_path / name).write_bytes((CASES / name).read_bytes()[:byte_count])
    with pytest.raises(CaviaError, match="cannot be read"):
        fit_test_depth(tmp_path / name)
