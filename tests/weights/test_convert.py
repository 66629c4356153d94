"""Tests the converter against SVD's published tensor lists, and on files that are not SVD."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from cavia_jax import CaviaError, Pipeline
from cavia_jax.cli import main
from cavia_jax.models.config import ModelConfig
from cavia_jax.weights.converters import verify
from cavia_jax.weights.converters.conversion import convert_svd, count_tensor_statuses
from cavia_jax.weights.converters.svd_names import Layout, get_tensor_source
from cavia_jax.weights.converters.svd_sources import SUBFOLDERS, SvdCheckpoint, open_svd
from cavia_jax.weights.folder import ModelFolder, get_tensor_shapes
from cavia_jax.weights.tensors import TensorFiles
from tests import svd
from tests.weights import published

ORIGINAL_SHAPES = published.read_shapes("original")


def get_convert_error(source, tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        main(["convert", str(source), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()
    assert "\n" not in exit_info.value.code
    return exit_info.value.code


def assert_same_tensors(model_folder, rounding=np.float32):
    actual, expected = model_folder.open_tensors(), svd.get_converted_model().open_tensors()
    assert actual.shapes == expected.shapes
    for name in expected.shapes:
        assert np.array_equal(actual.read(name), expected.read(name).astype(rounding)), name


def test_names_follow_the_published_pairs():
    pairs = {
        (original_name, diffusers_name): transform
        for original_name, diffusers_name, transform in published.read_table("key_pairs")
    }
    config = ModelConfig()
    for flax_name in get_tensor_shapes(config).keys() - {"unet/conv_rays/kernel"}:
        original, diffusers = (get_tensor_source(flax_name, config, layout) for layout in Layout)
        transform = pairs[original.name, diffusers.name.split(".", 1)[1]]
        assert original.part == (
            "qkv".index(transform[0]) if "third" in transform else diffusers.part
        )


@pytest.mark.parametrize(("name", "frames"), [("svd", 14), ("svd_xt_1_1", 25), ("next", 14)])
def test_original_tensor_counts_match_published_list(tmp_path, name, frames):
    checkpoint = open_svd(
        str(published.write_safetensors(tmp_path / f"{name}.safetensors", ORIGINAL_SHAPES))
    )
    assert sorted(count_tensor_statuses(checkpoint).values()) == [6, 106, 128, 140, 2066]
    assert checkpoint.config.settings.frames == frames


def test_hub_configs_match_default_model_config(tmp_path):
    checkpoint = open_svd(str(published.write_diffusers(tmp_path)))
    assert checkpoint.config == ModelConfig()
    assert sorted(count_tensor_statuses(checkpoint).values()) == [128, 1428 + 374 + 520 - 128]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.diffusion_model.out.2.bias": None}, "1 missing (first: model.diffusion_model.out"),
        ({"model.diffusion_model.camera.weight": (4,)}, "1 unexpected"),
        ({"model.diffusion_model.time_embed.0.weight": (320, 1280)}, "is [320, 1280], not [1280"),
    ],
)
def test_wrong_tensor_is_rejected(tmp_path, change, message):
    shapes = {
        name: shape for name, shape in (ORIGINAL_SHAPES | change).items() if shape is not None
    }
    assert message in get_convert_error(
        published.write_safetensors(tmp_path / "a.safetensors", shapes), tmp_path
    )


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:3e\nsize 95\n",
            "Git LFS pointer",
        ),
        (b"<!DOCTYPE html><html>Sign in", "web page"),
        (b"PK\x03\x04" + bytes(60), "pickle"),
        (b"", "truncated"),
        (b"just some words in a file", "not a safetensors file"),
    ],
)
def test_invalid_file_error_names_its_contents(tmp_path, contents, message):
    (tmp_path / "svd.safetensors").write_bytes(contents)
    assert message in get_convert_error(tmp_path / "svd.safetensors", tmp_path)


@pytest.mark.parametrize("length", [5000, 10**7])
def test_truncated_file_is_rejected(tmp_path, length):
    file = published.write_safetensors(tmp_path / "svd.safetensors", ORIGINAL_SHAPES)
    with file.open("r+b") as stream:
        stream.truncate(length)
    assert "truncated" in get_convert_error(file, tmp_path)


def test_other_or_partial_model_is_rejected(tmp_path):
    image_model = {name: shape for name, shape in ORIGINAL_SHAPES.items() if "time_" not in name}
    file = published.write_safetensors(tmp_path / "sd.safetensors", image_model)
    assert "another model" in get_convert_error(file, tmp_path)
    part = svd.get_diffusers_directory() / "unet/diffusion_pytorch_model.safetensors"
    assert "add --base" in get_convert_error(part, tmp_path)
    assert "give the directory" in get_convert_error(part.parents[1] / "vae" / part.name, tmp_path)
    assert "does not exist" in get_convert_error("downloads/svd.safetensors", tmp_path)


@pytest.mark.parametrize(
    ("dtype", "rounding"), [(torch.float16, np.float16), (torch.bfloat16, ml_dtypes.bfloat16)]
)
def test_sharded_half_precision_variant_converts(tmp_path, dtype, rounding):
    source = svd.save_diffusers(tmp_path / "in", dtype=dtype, variant="fp16", max_shard_size="1MB")
    assert_same_tensors(convert_svd(open_svd(str(source)), tmp_path / "model"), rounding)
    next((source / "unet").glob("*00002-of*")).unlink()
    assert "is missing" in get_convert_error(source, tmp_path)


def test_hub_repository_downloads_one_variant(monkeypatch):
    names = [f"{part}/config.json" for part in SUBFOLDERS]
    names += [f"{part}/{stem}.safetensors" for part, stem in SUBFOLDERS.items()]
    unneeded_files = ["svd.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors"]

    def download(repository, allow_patterns):
        assert (repository, sorted(allow_patterns)) == ("someone/svd", sorted(names))
        return svd.get_diffusers_directory()

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda _: names + unneeded_files)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert open_svd("someone/svd").config.unet == svd.CONFIG.unet


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.float8_e4m3fn])
def test_single_file_converts_from_other_float_types(tmp_path, dtype):
    source, parts = open_svd(str(svd.get_diffusers_directory())), {}
    for flax_name in get_tensor_shapes(svd.CONFIG).keys() - {"unet/conv_rays/kernel"}:
        original, diffusers = (
            get_tensor_source(flax_name, svd.CONFIG, layout) for layout in Layout
        )
        value = source.read(diffusers.name).astype(dtype)
        part = original.part if original.parts == 3 else 0
        parts.setdefault(original.name, {})[part] = value.T if "l.proj" in original.name else value
    tensors = {name: np.concatenate([p[i] for i in sorted(p)]).copy() for name, p in parts.items()}
    save_file(tensors, tmp_path / "svd.safetensors")
    files = {"": TensorFiles([tmp_path / "svd.safetensors"])}
    checkpoint = SvdCheckpoint(tmp_path, Layout.ORIGINAL, svd.CONFIG, files)
    model_folder = convert_svd(checkpoint, tmp_path / "model")
    assert_same_tensors(model_folder, dtype)
    assert max(error for _, error in verify.compare_with_diffusers(checkpoint, model_folder)) < 1e-4


def test_verify_detects_one_changed_tensor(tmp_path):
    model_folder = shutil.copytree(svd.get_converted_model().path, tmp_path / "model")
    tensors = load_file(model_folder / "weights-000.safetensors")
    tensors["unet/middle_0_transformer/mix"] *= -1
    save_file(tensors, model_folder / "weights-000.safetensors")
    with pytest.raises(SystemExit, match="Verification failed: unet"):
        main(
            ["convert", str(svd.get_diffusers_directory()), "--out", str(model_folder), "--verify"]
        )


def test_existing_model_is_not_overwritten():
    with pytest.raises(SystemExit, match="already exists"):
        main(
            [
                "convert",
                str(svd.get_diffusers_directory()),
                "--out",
                str(svd.get_converted_model().path),
            ]
        )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=3), "upgrade"),
        (lambda manifest: manifest["config"]["unet"].update(id_features=16), "misshapen"),
        (lambda manifest: manifest["config"].update(colour=1), "colour"),
        (lambda manifest: manifest["shards"].append("gone.safetensors"), "missing"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, edit, message):
    model_folder = shutil.copytree(svd.get_converted_model().path, tmp_path / "model")
    manifest = json.loads((model_folder / "model.json").read_text())
    edit(manifest)
    (model_folder / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(CaviaError, match=message):
        Pipeline.load(model_folder)


def test_converted_weights_are_plain_svd():
    model_folder = ModelFolder.open(svd.get_converted_model().path)
    assert not any(vars(model_folder.config.switches).values())
    assert model_folder.config.settings.size == (576, 1024)
    assert not model_folder.open_tensors().read("unet/conv_rays/kernel").any()
