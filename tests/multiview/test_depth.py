import numpy as np
import pytest
from PIL import Image

from cavia_jax import CaviaError
from cavia_jax.multiview.depth import fit_depth, is_estimator, is_metric_estimator

PHOTO, SIZE = Image.new("RGB", (120, 80)), (16, 16)
ROWS, COLUMNS = np.mgrid[:32, :48]
DEPTH_METERS = 6 - ROWS / 8 + COLUMNS / 48
CROPPED = DEPTH_METERS[1::2, 9:40:2]


def fit_test_depth(source, inverse=False, normalize=True):
    return fit_depth(source, PHOTO, SIZE, inverse, normalize)[0]


def test_depth_is_cropped_and_normalized_to_pivot():
    np.testing.assert_allclose(fit_test_depth(DEPTH_METERS, normalize=False), CROPPED, rtol=1e-6)
    np.testing.assert_allclose(
        fit_test_depth(DEPTH_METERS), 3 * CROPPED / np.median(CROPPED), rtol=1e-4
    )
    np.testing.assert_allclose(
        fit_test_depth(DEPTH_METERS[2::4, 2::4], normalize=False), CROPPED, rtol=0.07
    )


def write_rotated_depth(file):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(np.uint16(1000 * DEPTH_METERS))).save(file, exif=exif)


@pytest.mark.parametrize(
    ("name", "write", "inverse"),
    [
        ("mm.png", lambda file: Image.fromarray(np.uint16(1000 * DEPTH_METERS)).save(file), False),
        ("turned.PNG", write_rotated_depth, False),
        ("near.png", lambda file: Image.fromarray(np.uint16(1e5 / DEPTH_METERS)).save(file), True),
        (
            "grey.png",
            lambda file: (
                Image.fromarray(np.uint8(np.rint(500 / DEPTH_METERS))).convert("RGBA").save(file)
            ),
            True,
        ),
        ("float.tiff", lambda file: Image.fromarray(np.float32(DEPTH_METERS)).save(file), False),
        (
            "batched.npy",
            lambda file: np.save(file, DEPTH_METERS[None, :, :, None].astype(">f2")),
            False,
        ),
        ("near.npy", lambda file: np.save(file, np.asfortranarray(7 / DEPTH_METERS)), True),
    ],
)
def test_all_file_formats_give_same_depth(tmp_path, name, write, inverse):
    write(tmp_path / name)
    np.testing.assert_allclose(
        fit_test_depth(str(tmp_path / name), inverse), fit_test_depth(DEPTH_METERS), rtol=0.01
    )


def test_holes_are_filled_and_sky_stays_infinite():
    depth_with_holes = DEPTH_METERS.copy()
    depth_with_holes[11, 19], depth_with_holes[21, 29], depth_with_holes[:2] = 0, np.nan, np.inf
    actual = fit_test_depth(depth_with_holes, normalize=False)
    assert np.isinf(actual[0]).all()
    np.testing.assert_allclose(actual[1:], CROPPED[1:], atol=0.13)


def test_mostly_sky_map_normalizes_foreground_to_pivot():
    assert np.median(
        fit_test_depth(np.where(ROWS < 24, 0, 5.0), inverse=True)[12:]
    ) == pytest.approx(3)


@pytest.mark.parametrize(("is_inverse", "advice"), [(False, "add"), (True, "leave out")])
def test_only_inverted_depth_gets_warning(is_inverse, advice):
    correct = 1 / DEPTH_METERS if is_inverse else DEPTH_METERS
    assert not fit_depth(correct, PHOTO, SIZE, is_inverse, True)[1]
    (warning,) = fit_depth(1 / correct, PHOTO, SIZE, is_inverse, True)[1]
    assert "--" not in warning.message
    assert f"{advice} --inverse-depth" in warning.hint


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (DEPTH_METERS.T, "32×48, which is not the shape of its photo"),
        (np.dstack([DEPTH_METERS, DEPTH_METERS, 0 * DEPTH_METERS]), "in colour"),
        (0 * DEPTH_METERS, "no positive number"),
        (np.ones(5), "must be numbers"),
        ("depth/absent.png", "No such file"),
        (__file__, "cannot be read"),
    ],
)
def test_invalid_depth_map_is_refused(source, message):
    with pytest.raises(CaviaError, match=message):
        fit_test_depth(source)


def test_pickled_array_is_not_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(CaviaError, match="cannot be read"):
        fit_test_depth(tmp_path / "objects.npy")


def test_hub_name_is_distinguished_from_file():
    assert is_estimator("depth-anything/Depth-Anything-V2-Small-hf")
    assert not any(
        map(
            is_estimator,
            ["maps/room.PNG", "maps/room.pgn", "./room", "room", "a/b/c", DEPTH_METERS],
        )
    )


def test_metric_estimators_are_recognized_by_config():
    import transformers

    dinov2_head = transformers.DPTConfig(backbone_config=transformers.Dinov2Config())
    metric_configs = [dinov2_head, transformers.Tipsv2DptConfig(), transformers.GLPNConfig()]
    midas_configs = [
        transformers.DPTConfig(),
        transformers.DPTConfig(is_hybrid=True),
        transformers.DPTConfig(backbone_config=transformers.BeitConfig()),
    ]
    assert all(map(is_metric_estimator, metric_configs))
    assert not any(map(is_metric_estimator, midas_configs))


@pytest.mark.parametrize("kind", ["relative", "metric"])
def test_depth_anything_matches_transformers_pipeline(tmp_path, kind):
    """A small one with random weights, against transformers' own pipeline."""
    import torch
    import transformers

    torch.manual_seed(1)
    backbone = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=28,
        out_indices=[1, 2], reshape_hidden_states=False,
    )  # fmt: skip
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, reassemble_factors=[2, 1],
        neck_hidden_sizes=[8, 8], fusion_hidden_size=8, head_hidden_size=8,
        depth_estimation_type=kind, max_depth=20, initializer_range=0.15,
    )  # fmt: skip
    network = transformers.DepthAnythingForDepthEstimation(config)
    processor = transformers.DPTImageProcessorPil(
        size=56, keep_aspect_ratio=True, ensure_multiple_of=14
    )
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)

    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8))
    photo = photo.resize((1024, 683), Image.Resampling.BICUBIC)
    estimate = transformers.pipeline("depth-estimation", network, image_processor=processor)
    expected = estimate(photo)["predicted_depth"].numpy()
    actual, _ = fit_depth(str(tmp_path), photo, (683, 1024), is_inverse=False, normalize=False)
    assert np.ptp(expected) > 0.01
    if kind == "metric":
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
    else:
        assert np.corrcoef(1 / actual.ravel(), expected.ravel())[0, 1] > 0.9999
        assert (np.median(actual), actual.max() / actual.min()) == pytest.approx((3, 5), rel=1e-3)
