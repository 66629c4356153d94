import dataclasses
import subprocess
import sys
from collections import Counter

import jax
import numpy as np
import pytest
from PIL import Image

from cavia_jax import sharding
from cavia_jax.data import loader
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.clip import Clip, View
from cavia_jax.data.latents import compute_encoder_fingerprint
from cavia_jax.data.mixture import make_stream_schedule
from cavia_jax.data.packing import Strides
from cavia_jax.data.store import Store
from cavia_jax.data.streams import DataConfig, open_streams
from cavia_jax.errors import CaviaError
from cavia_jax.models.config import AutoencoderConfig, ModelConfig, UNetConfig
from cavia_jax.models.model import Model
from cavia_jax.weights.folder import get_tensor_shapes, write_model
from tests.data.footage import make_indexed_clip, make_scenes, read_frame_indices

SMALL_SETTINGS = BuildSettings(size=(16, 16), test_fraction=0)
TINTS = {"rooms": 0, "renders": 100, "videos": 200}
SHORT_CLIP_TINT, TEST_CLIP_TINT = 50, 150


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Builds three stores, which differ in the blue channel of their frames."""
    directory = tmp_path_factory.mktemp("data")
    rooms = [
        *make_scenes(*(make_indexed_clip(20, seed=seed) for seed in range(5))),
        *make_scenes(make_indexed_clip(6, tint=SHORT_CLIP_TINT), prefix="short"),
        *make_scenes(make_indexed_clip(20, tint=TEST_CLIP_TINT), split="test", prefix="test"),
    ]
    build_store(rooms, directory / "rooms", SMALL_SETTINGS)
    build_store(
        make_scenes(make_indexed_clip(4, "dynamic", 2, 100)), directory / "renders", SMALL_SETTINGS
    )
    build_store(
        make_scenes(make_indexed_clip(9, "monocular", tint=200)),
        directory / "videos",
        SMALL_SETTINGS,
    )
    weights = {"rooms": 0.5, "renders": 0.2, "videos": 0.3}
    return DataConfig(str(directory), weights, 2, 4, (16, 16), Strides(), seed=0)


def read_tints(batch):
    return (np.rint(np.asarray(batch["frames"])[:, 0, 0, 0, 0, 2] / 50) * 50).astype(int).tolist()


def test_sources_are_sampled_by_weight(config):
    streams, counts = open_streams(config), Counter()
    for index, count in make_stream_schedule(streams)[:100]:
        batch = streams[index].get_batch(2 * count + np.arange(2))
        assert batch["frames"].shape[1] == (1 if TINTS["videos"] in read_tints(batch) else 2)
        counts.update(read_tints(batch))
    assert set(counts) == set(TINTS.values())  # no short clip, and no test clip
    for name, weight in config.sources.items():
        assert counts[TINTS[name]] / 200 == pytest.approx(weight, abs=0.015)


def test_batch_depends_only_on_step_and_seed(config):
    def load_batches(config, steps, threads):
        mesh = sharding.make_mesh(sharding.MeshConfig())
        return jax.device_get(
            list(loader.iterate_batches(open_streams(config), 8, steps, mesh, threads))
        )

    reordered = dataclasses.replace(config, sources=dict(reversed(config.sources.items())))
    all_batches = load_batches(config, range(6), 1)
    np.testing.assert_equal(load_batches(reordered, range(3, 6), 3), all_batches[3:])
    [reseeded] = load_batches(dataclasses.replace(config, seed=1), range(1), 1)
    assert not np.array_equal(reseeded["camera_to_world"], all_batches[0]["camera_to_world"])


def test_test_split_omits_streams_without_test_clips(config):
    [stream] = open_streams(config, "test")
    assert read_tints(stream.get_batch(np.arange(3))) == [TEST_CLIP_TINT] * 3


def test_data_dir_may_be_a_single_store(config):
    single_store = dataclasses.replace(
        config, data_dir=f"{config.data_dir}/videos", sources={"mine": 1}
    )
    [stream] = open_streams(single_store)
    assert (stream.views, read_tints(stream.get_batch(np.arange(1)))) == (1, [TINTS["videos"]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sources": {"dl3dv": 1}}, r"cavia data build dl3dv SOURCE --out .*dl3dv"),
        ({"sources": {"rooms": 1}, "frames": 14}, "20 frames of the 27 needed"),
        ({"sources": {"renders": 1}, "views": 3}, "2 views of the 3 needed"),
        ({"sources": {"footage": 1}}, r"cavia curate VIDEO... --static --out .*footage"),
        ({"size": (32, 32)}, "cavia data build .* --size 32x32"),
        ({"sources": {"rooms": 0}}, "positive weights"),
    ],
)
def test_missing_requirement_is_named(config, change, message):
    with pytest.raises(CaviaError, match=message):
        open_streams(dataclasses.replace(config, **change))


def test_single_view_source_logs_warning(config, caplog):
    open_streams(config)
    assert caplog.messages == [
        "The clips of videos have one view, so they do not train across views."
    ]


@pytest.mark.parametrize(
    ("stride_range", "expected_strides"), [((2, 2), {2}), ((2, 8), {2, 3}), ((8, 8), {3})]
)
def test_source_strides_are_capped_by_clip_length(config, stride_range, expected_strides):
    strides = Strides(by_source={"rooms": stride_range})  # 20 frames allow 2 × 4 at stride 3
    stream, videos = open_streams(dataclasses.replace(config, strides=strides))
    batch = stream.get_batch(np.arange(28))
    steps = np.abs(np.diff(read_frame_indices(batch["frames"][:, 0, :2])))[:, 0]
    assert {
        s for s, tint in zip(steps, read_tints(batch), strict=True) if tint == 0
    } == expected_strides
    np.testing.assert_equal(
        videos.get_batch(np.arange(4)), open_streams(config)[1].get_batch(np.arange(4))
    )


def test_missing_store_error_keeps_bucket_url(config):
    in_bucket = dataclasses.replace(config, data_dir="gs://bucket/data", sources={"co3d": 1})
    with pytest.raises(CaviaError, match=r"at gs://bucket/data/co3d\.\n.*build co3d.*copy"):
        open_streams(in_bucket)


def test_synthetic_training_imports_neither_tfds_nor_pyav():
    code = (
        "import sys, cavia_jax.data.loader;"
        "print(*{'tensorflow_datasets', 'av', 'cv2', 'apache_beam'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()


def write_random_model(directory, seed):
    unet = UNetConfig((8,), (1,), (False,), layers_per_block=0, id_features=8, norm_groups=4)
    config = ModelConfig(
        unet, autoencoder=AutoencoderConfig((32, 32), layers_per_block=1), clip=None
    )
    rng = np.random.default_rng(seed)
    tensors = (
        (name, rng.normal(0, 0.2, shape).astype(np.float32))
        for name, shape in get_tensor_shapes(config).items()
    )
    return write_model(directory, config, tensors, {})


def test_cached_latents_match_encoder_and_require_its_fingerprint(config, tmp_path):
    model, other_model = (
        write_random_model(tmp_path / "a", 0),
        write_random_model(tmp_path / "b", 1),
    )
    video = make_indexed_clip(11)
    render = Clip([View([Image.new("RGBA", (16, 16))] * 11, video.views[0].cameras)])
    settings = dataclasses.replace(SMALL_SETTINGS, latents=model.path)
    build_store(make_scenes(video), tmp_path / "set", settings)
    build_store(make_scenes(render, video), tmp_path / "renders", settings)
    config = dataclasses.replace(config, data_dir=str(tmp_path), sources={"set": 1})

    for sources in ({"set": 1}, {"renders": 1}, {"set": 3, "renders": 1}):
        mixed = dataclasses.replace(config, sources=sources)
        [uncached], [cached] = (
            open_streams(mixed, encoder_fingerprint=e)
            for e in (None, compute_encoder_fingerprint(model))
        )
        assert cached.latents == ("renders" not in sources)
        expected, actual = (stream.get_batch(np.arange(8)) for stream in (uncached, cached))
        np.testing.assert_array_equal(actual["camera_to_world"], expected["camera_to_world"])
        np.testing.assert_array_equal(actual["frames"][:, :, 0], expected["frames"][:, :, 0])

    [cached] = open_streams(config, encoder_fingerprint=compute_encoder_fingerprint(model))
    batch = cached.get_batch(np.arange(2))
    assert batch["frames"].shape == (2, 2, 1, 16, 16, 3)

    record = Store.open(tmp_path / "set").records("train")[0]
    pixels = np.array([record.image(index) for index in range(11)], np.float32) / 127.5 - 1
    mean, std = jax.jit(Model(model.config).encode)(model.load(np.float32), pixels)
    # Each frame has its own focal length, which tells the frames that were taken.
    gaps = np.abs(batch["intrinsics"][..., 0, 0, None] - record.cameras.intrinsics[:, 0, 0])
    np.testing.assert_allclose(batch["latent_mean"], mean[gaps.argmin(-1)], rtol=2e-3, atol=1e-4)
    np.testing.assert_allclose(batch["latent_std"], std[gaps.argmin(-1)], rtol=2e-3)

    smaller = dataclasses.replace(config, size=(8, 8))
    for data_config, encoder in ((config, None), (config, other_model), (smaller, model)):
        [stream] = open_streams(
            data_config, encoder_fingerprint=encoder and compute_encoder_fingerprint(encoder)
        )
        assert "latent_mean" not in stream.get_batch(np.arange(1))
