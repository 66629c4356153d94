"""Compares merged LoRAs with the conversion of a UNet that was merged in PyTorch's layout."""

import functools
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cavia_jax import CaviaError
from cavia_jax.cli import main
from cavia_jax.models.config import UNetConfig
from cavia_jax.weights.folder import ModelFolder
from cavia_jax.weights.importing import plan_conversion
from cavia_jax.weights.tensors import open_tensors
from tests.conftest import ROOT
from tests.training.tiny import read_tensors
from tests.weights import golden_models as golden

CASE = ROOT / "tests/cases/weights/pytorch_lora_weights.safetensors"
UNET_FILE = golden.CAMERACTRL / "unet/diffusion_pytorch_model.safetensors"
BLOCK = "mid_block.attentions.0.temporal_transformer_blocks.0"
LAYERS = (
    f"{BLOCK}.attn1.to_q",
    f"{BLOCK}.attn2.to_k",  # left out of the model
    f"{BLOCK}.attn2.to_out.0",
    f"{BLOCK}.ff.net.0.proj",  # two Flax kernels
    "mid_block.resnets.0.temporal_res_block.conv1",
    "conv_in",
)
RANK = 4


def plan_with_base(file):
    return plan_conversion(str(file), str(golden.get_cameractrl_base().path))


@functools.cache
def read_unet_weights():
    tensors = open_tensors(UNET_FILE)
    return {name: tensors.read(name).astype(np.float32) for name in tensors.shapes}


def sample_factors():
    """Returns random (down, up) for each of LAYERS, with the shapes that PEFT gives them."""
    rng, weights, factors = np.random.default_rng(0), read_unet_weights(), {}
    for layer in LAYERS:
        output_count, *input_shape = weights[f"{layer}.weight"].shape
        shapes = (RANK, *input_shape), (output_count, RANK, *[1] * (len(input_shape) - 1))
        factors[layer] = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return factors


def assert_merged(actual, factors, scales, directory):
    weights = {name: value.copy() for name, value in read_unet_weights().items()}
    for (layer, (down, up)), scale in zip(factors.items(), scales, strict=True):
        weights[f"{layer}.weight"] += scale * np.tensordot(up.squeeze(), down, 1)
    save_file(weights, directory / "merged.safetensors")
    for name, read in plan_with_base(directory / "merged.safetensors").readers.items():
        assert np.allclose(actual[name], read(), atol=1e-5), name


def read_planned_tensors(file):
    return {name: read() for name, read in plan_with_base(file).readers.items()}


def test_lora_without_base_is_named():
    with pytest.raises(CaviaError, match=r"is a LoRA.*\n.*add --base"):
        plan_conversion(str(CASE))


def test_case_adds_up_times_down(tmp_path, capsys):
    base = golden.get_base_model(unet=UNetConfig((32,), (2,), (False,), 1, id_features=8))
    main(["convert", str(CASE), f"--base={base.path}", f"--out={tmp_path}/out"])
    assert "Variant: SVD, 14 frames" in capsys.readouterr().out
    actual, expected = read_tensors(ModelFolder.open(tmp_path / "out")), read_tensors(base)
    tensors = load_file(CASE)
    for block, torch_block in (("spatial", ""), ("temporal", "temporal_")):
        for layer, torch_layer in {"query": "q", "key": "k", "value": "v", "out": "out.0"}.items():
            path = f"unet.mid_block.attentions.0.{torch_block}transformer_blocks.0.attn1"
            up, down = (tensors[f"{path}.to_{torch_layer}.lora.{x}.weight"] for x in ("up", "down"))
            name = f"unet/middle_0_transformer/{block}_0/attention/{layer}/kernel"
            expected[name] = expected[name] + (up @ down).T
    for name, value in expected.items():
        assert np.allclose(actual[name], value, atol=1e-6), name


def save_lora(file, factors, get_name, roles=("lora_A", "lora_B"), alpha=None, metadata=None):
    tensors = {}
    for layer, values in factors.items():
        tensors |= {f"{get_name(layer)}{r}.weight": v for r, v in zip(roles, values, strict=True)}
        if alpha:
            tensors[f"{get_name(layer)}alpha"] = np.array(alpha, np.float16)
    save_file(tensors, file, metadata)
    return file


@pytest.mark.parametrize(
    ("get_name", "roles", "alpha"),
    [
        ("unet.{}.".format, ("lora.down", "lora.up"), None),
        ("{}.".format, ("lora_A.default", "lora_B.default"), None),
        (lambda layer: f"lora_unet_{layer.replace('.', '_')}.", ("lora_down", "lora_up"), 2),
        (
            lambda layer: layer.replace(".to_", ".processor.to_").replace("out.0", "out") + "_",
            ("lora.down", "lora.up"),
            None,
        ),
    ],
    ids=["diffusers", "peft", "kohya", "processor"],
)
def test_each_naming_merges(tmp_path, get_name, roles, alpha):
    factors = sample_factors()
    file = save_lora(tmp_path / "a.safetensors", factors, get_name, roles, alpha)
    scales = [(alpha or RANK) / RANK] * len(LAYERS)
    assert_merged(read_planned_tensors(file), factors, scales, tmp_path)


def test_original_layout_names_merge(tmp_path):
    factors = {LAYERS[0]: sample_factors()[LAYERS[0]]}
    name = "lora_unet_middle_block_1_time_stack_0_attn1_to_q."
    file = save_lora(tmp_path / "a.safetensors", factors, lambda _: name, ("lora_down", "lora_up"))
    assert_merged(read_planned_tensors(file), factors, [1], tmp_path)


def test_alpha_is_read_from_diffusers_metadata(tmp_path):
    factors, config = sample_factors(), {"unet.lora_alpha": 8, "unet.alpha_pattern": {"to_q": 1}}
    metadata = {"lora_adapter_metadata": json.dumps(config)}
    file = save_lora(tmp_path / "a.safetensors", factors, "unet.{}.".format, metadata=metadata)
    assert_merged(read_planned_tensors(file), factors, [0.25, 2, 2, 2, 2, 2], tmp_path)


def test_alpha_is_read_from_peft_config(tmp_path):
    factors = sample_factors()
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 6, "use_rslora": true}')
    file = save_lora(tmp_path / "adapter_model.safetensors", factors, "base_model.model.{}.".format)
    assert_merged(read_planned_tensors(file), factors, [3] * len(LAYERS), tmp_path)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"conv_out.lora_A.weight": (4, 8)}, "lacks the down or the up projection of conv_out"),
        ({"conv_in.lora_A.weight": (4, 8)}, "1 misshapen"),
        ({"conv_in.lora_magnitude_vector": (32,)}, "1 unexpected"),
        ({"text.lora_A.weight": (4, 8), "text.lora_B.weight": (8, 4)}, "2 unexpected"),
    ],
)
def test_mismatched_lora_is_rejected(tmp_path, shapes, cause):
    file = save_lora(tmp_path / "a.safetensors", sample_factors(), "{}.".format)
    changes = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(load_file(file) | changes, tmp_path / "b.safetensors")
    with pytest.raises(CaviaError, match=cause):
        plan_with_base(tmp_path / "b.safetensors")
