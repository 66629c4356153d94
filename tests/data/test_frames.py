import av
import numpy as np
import pytest
from PIL import Image

from cavia_jax.cameras import pinhole
from cavia_jax.cameras.files.posed_images import Distortion
from cavia_jax.data.frames import fit_frame
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import read_video, write_video
from tests.data.footage import make_indexed_image, read_frame_indices


def test_crop_keeps_square_pixels():
    _, intrinsics = fit_frame(Image.new("RGB", (640, 360)), pinhole(0.5, 0.8889), (256, 256))
    np.testing.assert_allclose(256 * intrinsics.diagonal()[:2], 227.6, atol=0.05)


def distort_point(x, y, distortion):
    """Applies `distortion` to the normalised point (`x`, `y`), by COLMAP's formulas."""
    r2 = x * x + y * y
    if distortion is None:
        return x, y
    if distortion.fisheye:
        angle = np.arctan(r2**0.5)
        distorted_angle = angle * np.polyval([*distortion.coefficients[::-1], 1], angle**2)
        return x * distorted_angle / r2**0.5, y * distorted_angle / r2**0.5
    k1, k2, p1, p2 = distortion.coefficients[:4]
    radial = 1 + k1 * r2 + k2 * r2 * r2
    return (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
    )


@pytest.mark.parametrize("size", [(128, 128), (96, 192)])
@pytest.mark.parametrize(
    "distortion",
    [
        None,
        Distortion.from_named_coefficients({"k1": -0.2}, fisheye=False),
        Distortion.from_named_coefficients(
            {"k1": 0.3, "k2": -0.05, "p1": 0.02, "p2": -0.01}, fisheye=False
        ),
        Distortion.from_named_coefficients({"k1": 0.1, "k2": 0.02}, fisheye=True),
    ],
)
def test_fitted_intrinsics_project_points_correctly(size, distortion):
    intrinsics, (width, height) = pinhole(0.7, 1.05, 0.52, 0.47), (600, 400)
    for x, y in np.random.default_rng(0).uniform(-0.18, 0.18, (3, 2)):
        u, v, _ = intrinsics @ [*distort_point(x, y, distortion), 1] * [width, height, 1]
        rows, columns = np.mgrid[:height, :width] + 0.5
        spot = 250 * np.exp(-((columns - u) ** 2 + (rows - v) ** 2) / 100)
        fitted, new_intrinsics = fit_frame(
            Image.fromarray(spot.astype(np.uint8)), intrinsics, size, None, distortion
        )
        grid = np.mgrid[: size[0], : size[1]][::-1] + 0.5
        center = (grid * np.asarray(fitted)).sum((1, 2)) / np.asarray(fitted).sum()
        np.testing.assert_allclose(center, (new_intrinsics @ [x, y, 1])[:2] * size[::-1], atol=0.08)


def test_undistortion_stays_inside_source_image():
    intrinsics = pinhole(0.7, 0.7)
    distortion = Distortion.from_named_coefficients({"k1": 0.4}, fisheye=False)
    _, new_intrinsics = fit_frame(
        Image.new("RGB", (200, 200)), intrinsics, (100, 100), None, distortion
    )
    x, y, _ = np.linalg.inv(new_intrinsics) @ [1, 1, 1]
    assert 0.98 < (intrinsics @ [*distort_point(x, y, distortion), 1])[0] < 1.01


def test_video_is_read_from_start_time(tmp_path):
    write_video(tmp_path / "a.mp4", np.array([make_indexed_image(i) for i in range(300)]), 10)
    times, frames = zip(*read_video(tmp_path / "a.mp4", start=27.95), strict=True)
    np.testing.assert_allclose(times, np.arange(280, 300) / 10)
    np.testing.assert_array_equal(read_frame_indices(np.array(frames)), np.arange(280, 300))


def test_video_rotation_is_applied(tmp_path):
    sideways = np.zeros((32, 64, 3), np.uint8)
    sideways[:, :16] = 255
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=32)
        stream.set_display_rotation(-90)  # clockwise: the left edge becomes the top
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(sideways)), *stream.encode()])
    [(_, frame)] = read_video(tmp_path / "a.mp4")
    np.testing.assert_allclose(frame, np.rot90(sideways, -1), atol=30)


def test_non_video_file_is_rejected(tmp_path):
    (tmp_path / "a.mp4").write_text("<html>Video unavailable</html>")
    with pytest.raises(CaviaError, match=r"a\.mp4"):
        next(read_video(tmp_path / "a.mp4"))
