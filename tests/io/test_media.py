"""Tests reading and writing images and videos."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

from cavia_jax import CaviaError, configure_process
from cavia_jax.data.readers import find_scenes
from cavia_jax.data.readers.images import IMAGE_SUFFIXES, open_frame
from cavia_jax.io import media
from cavia_jax.multiview.batch_outputs import assign_output_directories
from tests.conftest import ROOT
from tests.curation.videos import render_rotation, save_interlaced_video, save_video

COLORS = np.uint8([[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[0] * 3, [128] * 3, [255] * 3]])


def save_and_read(image, file, **options):
    image.save(file, **options)
    return np.asarray(media.read_image(file))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "CMYK", "P"])
def test_color_modes_read_as_rgb(tmp_path, mode):
    image = Image.fromarray(COLORS).convert(mode, palette=Image.Palette.ADAPTIVE)
    np.testing.assert_array_equal(save_and_read(image, tmp_path / "a.tiff"), COLORS)


@pytest.mark.parametrize(
    ("dtype", "max_value"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)]
)
def test_grayscale_reads_at_any_bit_depth(tmp_path, dtype, max_value):
    gray = (COLORS[..., 0] / 255 * max_value + 1e-4 * (max_value > 1)).astype(dtype)
    np.testing.assert_array_equal(
        save_and_read(Image.fromarray(gray), tmp_path / "a.tiff"), COLORS[..., [0] * 3]
    )
    np.testing.assert_array_equal(media.read_image(gray), COLORS[..., [0] * 3])


def test_transparency_becomes_white(tmp_path):
    assert (save_and_read(Image.new("RGBA", (2, 2), (9, 9, 9, 0)), tmp_path / "a.png") == 255).all()


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.fromarray(np.rot90(COLORS))
    np.testing.assert_array_equal(save_and_read(sideways, tmp_path / "a.png", exif=exif), COLORS)


@pytest.mark.parametrize(
    "source", [np.zeros((3, 8, 8)), np.full((8, 8, 3), 200.0), "no/such.png", __file__]
)
def test_invalid_image_is_rejected(source):
    with pytest.raises(CaviaError):
        media.read_image(source)


def test_fit_image_center_crops_without_stretching():
    wide = np.zeros((360, 640, 3), np.uint8)
    wide[90:270, 230:410] = 255
    square = media.fit_image(Image.fromarray(wide), (256, 256))[..., 0] > 127
    assert np.argwhere(square)[[0, -1]].tolist() == [[64, 64], [191, 191]]


def test_written_video_keeps_rate_frames_and_colors(tmp_path):
    frames = np.broadcast_to(COLORS[0][:, None, None], (3, 17, 32, 3))
    media.write_video(tmp_path / "a.mp4", frames, 7)
    with av.open(tmp_path / "a.mp4") as container:
        assert container.streams.video[0].average_rate == 7
        tags = container.streams.video[0].codec_context
        assert (tags.colorspace, tags.color_primaries, tags.color_trc) == (6, 1, 13)
        decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    np.testing.assert_allclose(decoded[:, :17], frames, atol=4)


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_resampled_video_is_upright_with_square_pixels(tmp_path, codec, rotation):
    displayed = np.kron(COLORS, np.ones((64, 64, 1), np.uint8))
    squeezed = np.rot90(displayed, -rotation // 90)[:, ::2]
    file = save_video(tmp_path / "a.mov", [squeezed] * 8, None, codec, rotation, pixel_aspect=2)
    _, (time, frame), *_ = media.read_resampled_video(file, 32, 30)
    assert (time, frame.shape) == (pytest.approx(1 / 30), (32, 48, 3))
    np.testing.assert_allclose(frame[8::16, 8::16], COLORS, atol=6)


@pytest.mark.parametrize(
    ("steps", "expected_rate"),
    [([1 / 24] * 24, 24), ([1 / 50] * 50, 25), ([1 / 120] * 120, 30)],
)
def test_high_frame_rate_is_subsampled_evenly(tmp_path, steps, expected_rate):
    file = save_video(
        tmp_path / "a.mp4", np.zeros((len(steps), 16, 16, 3), np.uint8), np.cumsum(steps)
    )
    times = [time for time, _ in media.read_resampled_video(file, 16, 30)]
    np.testing.assert_allclose(times, np.arange(expected_rate) / expected_rate, atol=1e-3)


def test_variable_frame_rate_is_resampled_without_duplicates(tmp_path):
    timestamps = np.cumsum([1 / 120] * 120 + [1 / 30] * 30)
    file = save_video(tmp_path / "a.mp4", np.zeros((150, 16, 16, 3), np.uint8), timestamps)
    times = np.array([time for time, _ in media.read_resampled_video(file, 16, 30)])
    assert np.diff(times).min() > 0.03
    assert abs((times < 1).sum() - (times >= 1).sum()) <= 1


MEDIA = ROOT / "tests/cases/media"
TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
PATCH_CENTERS = np.s_[16::32, 16::32]
EXPECTED_COLORS = np.asarray(Image.open(MEDIA / "truth.png"))[PATCH_CENTERS]


@pytest.mark.parametrize("name", ["wide_gamut.jpg", "phone.HEIC"])
@pytest.mark.parametrize("read", [media.read_image, open_frame])
def test_phone_photos_convert_to_srgb(name, read):
    image = read(MEDIA / name)
    np.testing.assert_allclose(np.asarray(image)[PATCH_CENTERS], EXPECTED_COLORS, atol=6)
    np.testing.assert_array_equal(media.read_image(image), image)


@pytest.mark.parametrize(
    ("name", "read"), [("p3_nclx.heic", media.read_image), ("pq_nclx.heic", open_frame)]
)
def test_heic_with_nclx_tags_converts_to_srgb_once(name, read):
    image = read(MEDIA / name)
    np.testing.assert_allclose(np.asarray(image)[32::64, 32::64], EXPECTED_COLORS, atol=6)
    np.testing.assert_array_equal(media.read_image(image), image)


def encode_srgb(linear):
    return 1.055 * linear ** (1 / 2.4) - 0.055


def encode_hlg(linear):
    """Encodes by ITU-R BT.2100 for a display of 1,000 nits, with white at 203 nits."""
    luminance = 0.203 * linear @ [0.2627, 0.678, 0.0593]
    scene = 12 * 0.203 * linear * luminance[..., None] ** (-0.2 / 1.2)
    return np.where(
        scene < 1, np.sqrt(scene) / 2, 0.17883 * np.log(np.maximum(scene, 1) - 0.28467) + 0.55991
    )


@pytest.mark.parametrize(("transfer", "encode"), [(13, encode_srgb), (18, encode_hlg)])
def test_bt2020_nclx_converts_to_srgb_and_keeps_alpha(transfer, encode):
    linear = ((EXPECTED_COLORS / 255 + 0.055) / 1.055) ** 2.4 @ np.transpose(TO_BT2020)
    image = Image.fromarray(np.uint8(np.rint(255 * encode(linear))))
    image.putalpha(99)
    image.info["nclx_profile"] = {"color_primaries": 9, "transfer_characteristics": transfer}
    actual = np.asarray(media.to_srgb(image))
    np.testing.assert_allclose(actual[..., :3], EXPECTED_COLORS, atol=10)
    assert (actual[..., 3] == 99).all()


@pytest.mark.parametrize("tags", [(1, 13), (2, 2), (12, 9)], ids=["srgb", "absent", "unsupported"])
def test_other_nclx_tags_leave_pixels_unchanged(tmp_path, tags):
    data = (MEDIA / "p3_nclx.heic").read_bytes()
    old_box, new_box = (b"nclx" + struct.pack(">HH", *pair) for pair in ((12, 13), tags))
    (tmp_path / "a.heic").write_bytes(data.replace(old_box, new_box))
    assert media.read_image(tmp_path / "a.heic").getpixel((32, 32)) == (202, 59, 51)


def test_directory_searches_include_hif_files(tmp_path):
    (photo := tmp_path / "DSC_1.HIF").write_bytes((MEDIA / "phone.HEIC").read_bytes())
    assert list(assign_output_directories([tmp_path], tmp_path / "out")) == [photo]
    assert len(list(find_scenes("photos", tmp_path))) == 1
    assert ".hif" in IMAGE_SUFFIXES


def test_corrupt_icc_profile_is_ignored(tmp_path):
    pixels = save_and_read(Image.fromarray(COLORS), tmp_path / "a.png", icc_profile=b"damaged")
    np.testing.assert_array_equal(pixels, COLORS)


def test_pixel_limit_admits_200_megapixels_only(tmp_path):
    configure_process()
    Image.new("L", (16320, 12240), 90).save(tmp_path / "a.jpg")
    photo = media.read_image(tmp_path / "a.jpg")
    assert (photo.size, photo.getpixel((9, 9))) == ((8160, 6120), (90, 90, 90))
    (tmp_path / "a.pgm").write_bytes(b"P5 30000 30000 255 ")
    with pytest.raises(CaviaError, match="over 268,435,456 pixels"):
        media.read_image(tmp_path / "a.pgm")


def read_first_frames(file):
    """Returns the first frame of `file` from `read_video` and from `read_resampled_video`."""
    _, image = next(media.read_video(file))
    _, resampled = next(media.read_resampled_video(file, 64, 30))
    return np.asarray(image), resampled


@pytest.mark.parametrize(("name", "tolerance"), [("hdr.mov", 40), ("mirrored.mp4", 6)])
def test_hdr_and_mirrored_videos_convert_for_display(name, tolerance):
    for frame in read_first_frames(MEDIA / name):
        np.testing.assert_allclose(frame[PATCH_CENTERS], EXPECTED_COLORS, atol=tolerance)


def test_pq_video_is_tone_mapped(tmp_path):
    """Encodes by ITU-R BT.2087 and BT.2100, with white at 203 nits."""
    displayed = np.asarray(Image.open(MEDIA / "truth.png")) / 255
    scaled_linear = (
        ((displayed + 0.055) / 1.055) ** 2.4 @ np.transpose(TO_BT2020) * 0.0203
    ) ** 0.1593
    signal = ((0.8359 + 18.8516 * scaled_linear) / (1 + 18.6875 * scaled_linear)) ** 78.8438
    luma = signal @ [0.2627, 0.678, 0.0593]
    blue, red = (signal[..., 2] - luma) / 1.8814, (signal[..., 0] - luma) / 1.4746
    planes = np.dstack([64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red]).round()
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 30, width=64, height=64, pix_fmt="yuv444p16le")
        frame = av.VideoFrame.from_ndarray(np.uint16(64 * planes), "yuv444p16le")
        for tags in (stream.codec_context, frame):
            tags.colorspace, tags.color_primaries, tags.color_trc, tags.color_range = 9, 9, 16, 1
        container.mux([*stream.encode(frame), *stream.encode()])
    np.testing.assert_allclose(
        next(media.read_resampled_video(tmp_path / "a.mkv", 64, 30))[1][PATCH_CENTERS],
        EXPECTED_COLORS,
        atol=40,
    )


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_mirrored_rotation_is_applied(tmp_path, rotation):
    displayed = np.asarray(Image.open(MEDIA / "truth.png"))
    stored = np.ascontiguousarray(np.rot90(displayed[:, ::-1], -rotation // 90))
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=64, height=64)
        stream.set_display_rotation(rotation, hflip=True)
        frame = av.VideoFrame.from_ndarray(stored, "rgb24")
        container.mux([*stream.encode(frame), *stream.encode()])
    for frame in read_first_frames(tmp_path / "a.mp4"):
        np.testing.assert_allclose(frame[PATCH_CENTERS], EXPECTED_COLORS, atol=6)


def test_interlaced_case_matches_progressive_control():
    (times, frames), (expected_times, expected) = (
        zip(*media.read_video(ROOT / "tests/cases/video" / name), strict=True)
        for name in ("interlaced.mts", "clean.mp4")
    )
    np.testing.assert_allclose(times, expected_times)
    errors = np.abs(np.int16(frames) - np.int16(expected))
    assert errors[:, 1::2].mean() < 4.5  # the woven frames' bottom field gives 7


@pytest.mark.parametrize(
    ("name", "codec", "field_order"),
    [("a.mp4", "libx264", "tff"), ("a.mkv", "libx264", "bff"), ("a.mpg", "mpeg2video", "bff")],
)
def test_interlaced_video_keeps_top_field_in_both_readers(tmp_path, name, codec, field_order):
    fields = render_rotation((24, 0, 0), 16)[0]
    file = save_interlaced_video(tmp_path / name, fields, field_order, codec)
    expected = np.int16(fields[field_order == "bff" :: 2])
    for timed_frames in (media.read_video(file), media.read_resampled_video(file, 120, 30)):
        times, frames = zip(*timed_frames, strict=True)
        np.testing.assert_allclose(times, np.arange(8) / 25)
        assert np.abs(np.int16(frames) - expected).mean() < 9  # the two fields differ by 28


def test_seeking_in_interlaced_video_keeps_frames_and_times(tmp_path):
    file = save_interlaced_video(tmp_path / "a.mp4", render_rotation((24, 0, 0), 16)[0])
    assert list(media.read_video(file, 0.19)) == list(media.read_video(file))[5:]


def test_avi_b_frames_get_correct_timestamps():
    times, frames = zip(
        *media.read_resampled_video(MEDIA / "b_frames/clip.avi", 16, 30), strict=True
    )
    np.testing.assert_allclose(times, np.arange(30) / 30)
    np.testing.assert_allclose(np.mean(frames, (1, 2, 3)), 8 * np.arange(30), atol=3)
    [scene] = find_scenes("re10k", MEDIA / "b_frames")
    [clip] = scene.read()
    assert [round(np.mean(frame) / 8) for frame in clip.views[0].frames] == [5, 9, 13, 17, 21]
