"""Tests `cavia convert` on CameraCtrl, MotionCtrl, a standalone UNet and invalid inputs."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from cavia_jax import CaviaError
from cavia_jax.cli import main
from cavia_jax.weights.converters.conversion import FROM_BASE
from cavia_jax.weights.converters.svd_sources import open_svd
from cavia_jax.weights.importing import plan_conversion
from cavia_jax.weights.tensors import open_tensors
from tests.conftest import ROOT
from tests.training.tiny import read_tensors
from tests.weights import golden_models as golden
from tests.weights import published

CAMERACTRL_FILE = golden.CAMERACTRL / "cameractrl.ckpt"


def write_full_size_svd(directory, name="svd"):
    file = directory / f"{name}.safetensors"
    return str(published.write_safetensors(file, published.read_shapes("original")))


def test_cameractrl_tensor_counts_match_published_list(tmp_path):
    shapes, weight_count = (
        published.get_cameractrl_shapes(),
        len(published.read_shapes("cameractrl")),
    )
    file = published.write_checkpoint(tmp_path / "a.ckpt", shapes)
    plan = plan_conversion(str(file), write_full_size_svd(tmp_path))
    del plan.tensor_status_counts[FROM_BASE]
    assert plan.tensor_status_counts == {
        "converted": weight_count,
        "the optimiser's state": len(shapes) - weight_count,
    }
    settings = plan.config.settings
    assert (settings.frames, settings.size, settings.guidance) == (14, (320, 576), (1, 3))


def test_motionctrl_tensor_counts_match_published_list(tmp_path):
    file = published.write_checkpoint(tmp_path / "a.ckpt", published.get_motionctrl_shapes())
    plan = plan_conversion(str(file))
    assert sorted(plan.tensor_status_counts.values()) == [6, 106, 128, 140, 2066 + 32]
    assert (plan.config.settings.size, plan.config.settings.fps_id) == ((576, 1024), 10)


@pytest.mark.slow
def test_cameractrl_xt_requires_xt_base(tmp_path):
    file = str(published.write_checkpoint(tmp_path / "a.ckpt", published.get_cameractrl_shapes(25)))
    with pytest.raises(CaviaError, match=r"trained on SVD-XT.*\n.*--variant xt"):
        plan_conversion(file, write_full_size_svd(tmp_path))
    settings = plan_conversion(file, write_full_size_svd(tmp_path, "svd_xt")).config.settings
    assert (settings.frames, settings.steps, settings.guidance) == (25, 25, (1, 3))


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", ""])
def test_standalone_unet_converts_from_original_layout(tmp_path, prefix):
    source = open_tensors(golden.MOTIONCTRL / "motionctrl.ckpt")
    names = [name for name in source.shapes if "cc_projection" not in name]
    file = tmp_path / "unet.safetensors"
    save_file({prefix + n.split("diffusion_model.")[1]: source.read(n) for n in names}, file)
    with pytest.raises(CaviaError, match=r"UNet alone.*\n.*add --base"):
        plan_conversion(str(file))
    actual = read_tensors(
        plan_conversion(str(file), str(golden.get_base_model().path)).write(tmp_path / "out")
    )
    unet, base_tensors = (
        read_tensors(golden.get_motionctrl()),
        read_tensors(golden.get_base_model()),
    )
    np.testing.assert_equal(
        actual, {n: (unet if "unet/" in n else base_tensors)[n] for n in base_tensors}
    )


def test_standalone_unet_converts_from_diffusers_layout(tmp_path):
    expected = golden.get_cameractrl_base()  # from the folder, with its config
    base = golden.get_base_model(unet=expected.config.unet)
    file = golden.CAMERACTRL / "unet/diffusion_pytorch_model.safetensors"
    actual = read_tensors(plan_conversion(str(file), str(base.path)).write(tmp_path))
    unet, base_tensors = read_tensors(expected), read_tensors(base)
    np.testing.assert_equal(
        actual, {n: (unet if "unet/" in n else base_tensors)[n] for n in base_tensors}
    )


def test_variant_is_inferred_from_community_filenames(tmp_path):
    truth = json.loads((ROOT / "tests/cases/weights/truth.json").read_text())["frames_by_file_name"]
    frame_counts = {
        name.removesuffix(".safetensors"): truth[name] for name in truth.keys() - {"note"}
    }
    frame_counts |= dict.fromkeys(["SVDXT", "img2vidxt", "svd-img2vid-xt-1-1", "svdXtFp16"], 25)
    frame_counts |= dict.fromkeys(["img2vid", "svd_NeXt", "svd_xtra", "svd_text"], 14)
    for name, frame_count in frame_counts.items():
        assert open_svd(write_full_size_svd(tmp_path, name)).config.settings.frames == frame_count


def test_variant_of_unet_file_is_printed_and_can_be_overridden(tmp_path, capsys):
    source = open_tensors(golden.CAMERACTRL / "unet/diffusion_pytorch_model.safetensors")
    file = str(published.write_safetensors(tmp_path / "img2vidXt_unet.safetensors", source.shapes))
    base = str(golden.get_cameractrl_base().path)
    main(["convert", file, f"--base={base}", f"--out={tmp_path}/out"])
    assert "Variant: SVD-XT, 25 frames" in capsys.readouterr().out
    assert plan_conversion(file, base, "svd").config.settings.frames == 14


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            lambda: [CAMERACTRL_FILE],
            "is CameraCtrl, which needs the rest of SVD. To supply it, add --base",
        ),
        (lambda: [golden.MOTIONCTRL / "motionctrl.ckpt"], "add --base"),
        (lambda: [golden.CAMERACTRL / "unet"], "UNet alone"),
        (lambda: [CAMERACTRL_FILE, "--base", golden.get_base_model().path], "wrong tensors"),
        (lambda: [CAMERACTRL_FILE, "--base", golden.get_cameractrl().path], "must be plain SVD"),
        (
            lambda: [CAMERACTRL_FILE, "--base", golden.get_cameractrl_base().path, "--verify"],
            "on the base",
        ),
    ],
)
def test_wrong_or_missing_base_is_rejected(arguments, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(["convert", *map(str, arguments()), f"--out={tmp_path}/out"])
    assert not list(tmp_path.iterdir())


def test_pickle_with_disallowed_global_is_rejected_unexecuted(tmp_path):
    class SideEffect:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "acted"),)

    torch.save(
        {"pose_encoder_state_dict": {"a": torch.ones(1)}, "b": SideEffect()}, tmp_path / "a.ckpt"
    )
    with pytest.raises(SystemExit, match=r"refused: it asks for \w+\.mkdir"):
        main(["convert", str(tmp_path / "a.ckpt"), f"--out={tmp_path}/out"])
    assert [file.name for file in tmp_path.iterdir()] == ["a.ckpt"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torch_checkpoint_tensors_round_trip(tmp_path, dtype):
    original = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    saved = {"whole": original, "view": original.T[1:, ::2], "scalar": original[2, 3]}
    torch.save({"state_dict": saved, "epoch": 3}, tmp_path / "a.ckpt")
    actual = open_tensors(tmp_path / "a.ckpt")
    for name, value in saved.items():
        np.testing.assert_array_equal(actual.read(name).astype("f"), value.float(), strict=True)


def test_corrupt_checkpoint_exits_with_error_message(tmp_path):
    file, original = tmp_path / "a.ckpt", CAMERACTRL_FILE.read_bytes()
    arguments = [
        "convert",
        str(file),
        f"--base={golden.get_cameractrl_base().path}",
        f"--out={tmp_path}/b",
    ]
    flipped = original[:70_000] + bytes([original[70_000] ^ 1]) + original[70_001:]
    for contents, message in ((original[:500_000], "truncated"), (flipped, "corrupt")):
        file.write_bytes(contents)
        with pytest.raises(SystemExit, match=message):
            main(arguments)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps([1, 2]))
    with pytest.raises(SystemExit, match="another model"):
        main(arguments)
    assert not (tmp_path / "b").exists()
