"""Tests with SVD's real tensor shapes and random values: 33 GB of disk and about 15 minutes."""

import dataclasses
import json
import math
import shutil
import zlib

import numpy as np
import pytest
from PIL import Image

from cavia_jax.models.config import ModelConfig
from cavia_jax.weights.folder import ModelFolder, get_tensor_shapes
from tests.commands import run_cavia, run_python
from tests.weights import published

pytestmark = pytest.mark.slow

ORIGINAL_SHAPES = published.read_shapes("original")
RANDOM_VALUES = np.random.default_rng(0).standard_normal(2**26, np.float32)


def make_original_tensor(name):
    """Returns float16 values that are unique to `name`, scaled to keep activations finite."""
    shape = ORIGINAL_SHAPES[name]
    start = zlib.crc32(name.encode()) % 2**22
    values = RANDOM_VALUES[start : start + math.prod(shape)].reshape(shape)
    if len(shape) > 1:
        values = values * 0.5 * math.prod(shape[1:]) ** -0.5
    else:
        values = values * 0.1 + name.endswith("weight")
    return np.asarray(values, np.float16)


def make_diffusers_reader(part):
    """Returns a tensor reader for `part` that uses the published name pairs, not the converter."""
    pairs = published.read_table("key_pairs")
    sources = {
        diffusers_name: (original_name, transform)
        for original_name, diffusers_name, transform in pairs
        if (part == "unet") == (original_name[0] == "m")
    }

    def read_tensor(name):
        original_name, transform = sources[name]
        if "third" in transform:
            return np.split(make_original_tensor(original_name), 3)["qkv".index(transform[0])]
        return (
            make_original_tensor(original_name).T
            if transform == "transpose"
            else make_original_tensor(original_name)
        )

    return read_tensor


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    directory = tmp_path_factory.mktemp("full")
    file = directory / "svd.safetensors"
    published.write_safetensors(
        file, ORIGINAL_SHAPES, "F32", lambda n: make_original_tensor(n).astype(np.float32)
    )
    peak_bytes = run_cavia("convert", file, "--out", directory / "svd")
    file.unlink()
    yield directory / "svd", peak_bytes
    shutil.rmtree(directory)


def test_converting_takes_under_8_gb(converted):
    print(f"converting: {converted[1] / 1e9:.1f} GB")
    assert converted[1] < 8e9


def test_both_layouts_give_identical_parameters(converted):
    directory = converted[0].parent
    run_cavia(
        "convert",
        published.write_diffusers(directory / "hub", make_diffusers_reader),
        "--out",
        directory / "b",
    )
    first, second = ModelFolder.open(converted[0]), ModelFolder.open(directory / "b")
    assert first.config == second.config
    actual, expected = first.open_tensors(), second.open_tensors()
    assert actual.shapes == expected.shapes
    for name in actual.shapes:
        assert np.array_equal(actual.read(name), expected.read(name)), name


def test_two_views_at_256_take_under_20_gb(converted, tmp_path):
    Image.radial_gradient("L").save(tmp_path / "in.png")
    options = "--plucker --cross-frame --cross-view --size 256 --steps 1".split()  # noqa: SIM905
    peak_bytes = run_cavia(
        "generate",
        tmp_path / "in.png",
        "--model",
        converted[0],
        "--out",
        tmp_path / "out",
        *options,
    )
    print(f"generating: {peak_bytes / 1e9:.1f} GB")
    assert peak_bytes < 20e9
    last_frame = np.asarray(Image.open(tmp_path / "out/frames/view_1/013.png"))
    assert last_frame.shape == (256, 256, 3)
    assert last_frame.std() > 1


def test_loading_onto_an_accelerator_fits_colabs_12_gb(tmp_path):
    published.write_safetensors(tmp_path / "zeros", get_tensor_shapes(ModelConfig()), "F32")
    config = dataclasses.asdict(ModelConfig())
    manifest = {"format_version": 1, "config": config, "origin": {}, "shards": ["zeros"]}
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    peak_bytes = run_python(
        "import jax, cavia_jax; nothing = jax.numpy.zeros(0)\n"
        "jax.device_put = lambda value: nothing  # as if it went to another memory\n"
        f"cavia_jax.Pipeline.load({str(tmp_path)!r}, 'bfloat16')"
    )
    print(f"loading: {peak_bytes / 1e9:.1f} GB")
    assert peak_bytes < 2e9


@pytest.mark.parametrize("name", ["cameractrl", "motionctrl"])
def test_public_checkpoints_convert_in_under_4_gb(name, tmp_path):
    """Uses sparse input files, so only the outputs take disk space: 10 GB at a time."""
    shapes = getattr(published, f"get_{name}_shapes")()
    arguments = [published.write_checkpoint(tmp_path / "public.ckpt", shapes, filled=True)]
    if name == "cameractrl":
        arguments += [
            "--base",
            published.write_safetensors(tmp_path / "svd", ORIGINAL_SHAPES, "F32"),
        ]
    try:
        peak_bytes = run_cavia("convert", *arguments, "--out", tmp_path / "out")
        assert ModelFolder.open(tmp_path / "out").config.switches.takes_cameras
    finally:
        shutil.rmtree(tmp_path)
    print(f"converting {name}: {peak_bytes / 1e9:.1f} GB")
    assert peak_bytes < 4e9
