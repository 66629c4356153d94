import re

import jax
import jax.numpy as jnp
import pytest

from cavia_jax import sharding
from cavia_jax.cli import main
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.errors import CaviaError
from cavia_jax.models.codec import make_shape_struct
from cavia_jax.models.unet import Conditions
from cavia_jax.multiview import generation
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.sampling import jit_cache
from cavia_jax.training import costs, hardware, plan
from cavia_jax.training.config import read_config
from tests.training import tiny

HIGH_RESOLUTION = {"size": (576, 1024), "batch_size": 32, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("name", "kind", "chips"),
    [
        ("v5p-128", "TPU v5", 64),
        ("v5litepod-128", "TPU v5 lite", 128),
        ("v6e-256", "TPU v6 lite", 256),
        ("tpu7x-256", "TPU7x", 256),
        ("H100-8", "NVIDIA H100 80GB HBM3", 8),
        ("a100-80gb", "NVIDIA A100-SXM4-80GB", 1),
    ],
)
def test_hardware_name_matches_device_kind(name, kind, chips):
    assert hardware.parse_hardware_name(name) == (hardware.identify_chip(kind), chips)


@pytest.mark.parametrize("name", ["v5p-7", "v5p-0", "v9", ""])
def test_unknown_hardware_is_refused(name):
    with pytest.raises(CaviaError, match="v5p-128"):
        hardware.parse_hardware_name(name)


def test_flop_count_includes_matmuls_convolutions_and_loops():
    def program(x, kernel, matrix):
        x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME")
        return jax.lax.map(jax.checkpoint(lambda image: image @ matrix), x)

    shapes = ((2, 3, 8, 8), (5, 3, 3, 3), (8, 7))
    jaxpr = jax.make_jaxpr(program)(*map(jnp.ones, shapes))
    assert costs.count_flops(jaxpr) == 2 * (2 * 5 * 8 * 8 * 27 + 2 * 5 * 8 * 7 * 8)


def test_peak_memory_excludes_fused_values():
    def chain(x, matrix):
        for _ in range(10):
            x = jnp.tanh(2 * (x @ matrix) + 1)
        return x.sum()

    x, matrix = jnp.ones((4096, 8)), jnp.ones((8, 8))
    forward, backward = (jax.make_jaxpr(f)(x, matrix).jaxpr for f in (chain, jax.grad(chain, 1)))
    assert costs.estimate_peak_bytes(forward) == 2 * x.nbytes
    assert 9 * x.nbytes < costs.estimate_peak_bytes(backward) < 14 * x.nbytes


def test_plan_prints_memory_flops_and_duration(capsys, monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # it would choose the platform
    config = [f"--config={tiny.__file__}", "--config.steps=1000000000"]
    main(["plan", *config, "--hardware=v5p-32", "--mfu=0.001"])
    text = capsys.readouterr().out
    assert "16 × TPU v5p" in text
    assert "Mesh: data 1, fsdp 8, view 2" in text
    assert "fits in the 87.4 usable of 95 GiB" in text
    flops, hours = (re.search(rf"(\S+) {unit}", text)[1] for unit in ("TFLOP,", "hours"))
    assert float(hours) == pytest.approx(1e9 * float(flops) / (0.001 * 16 * 459) / 3600, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "compiled", "gpu"), [("static", 27.3, 40), ("one_gpu", 6.6, 16)])
def test_memory_estimate_matches_xla_and_fits_gpu(name, compiled, gpu):
    """GiB for one sample on an H100, from `python benchmarks/memory.py static one_gpu`."""
    config = read_config(name, {"dtype": "bfloat16", "batch_size": 4, "accumulation": 4})
    rows = plan.estimate_memory(MultiView(config), sharding.make_abstract_mesh((1, 1, 1)))
    assert sum(rows.values()) < hardware.USABLE_MEMORY_FRACTION * gpu * hardware.GIB
    one_pass = sum(rows.values()) - rows["accumulated gradients"] - rows["batch"] * 3 / 4
    assert one_pass / hardware.GIB == pytest.approx(compiled, rel=0.08)


def make_tpu_mesh(config, hardware_name):
    chip, chips = hardware.parse_hardware_name(hardware_name)
    latent_width = config.size[1] // 8
    mesh_config = config.mesh.resolve_for_batch(config.batch_size, 2, chips, latent_width)
    return sharding.make_abstract_mesh(mesh_config.shape(chips), chip.kind)


def lower_for_tpu(traced, mesh):
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert f"mhlo.num_partitions = {mesh.size}" in text
    assert "tpu_custom_call" in text
    assert "splash_mha_fwd" in text
    assert ("stablehlo.all_gather" in text) == (mesh.shape["spatial"] > 1)
    return text


def test_full_size_unet_lowers_for_tpu_pod_at_high_resolution():
    """The one full-size lowering of `make test`: no gradient and no encoder, to keep it short."""
    config = read_config("re10k", HIGH_RESOLUTION)
    mesh, model = make_tpu_mesh(config, "v5e-256"), MultiView(config).model
    video = (config.batch_size, 2, 14, 72, 128)
    conditions = Conditions(
        image=make_shape_struct(video[0], *video[3:], 4),
        context=make_shape_struct(video[0], 1024),
        ids=make_shape_struct(video[0], 3),
        rays=make_shape_struct(*video, 6),
        poses=make_shape_struct(*video[:3], 12),
    )
    inputs = make_shape_struct(*video, 4), make_shape_struct(video[0]), conditions
    with jax.sharding.use_abstract_mesh(mesh):
        params = sharding.with_weight_shardings(model.get_trainable_shapes(), mesh)
        lower_for_tpu(jax.jit(model.predict).trace(params, *inputs), mesh)


@pytest.mark.slow
def test_high_resolution_fits_v5e_pod():
    config = read_config("re10k", HIGH_RESOLUTION)
    chip, chips = hardware.parse_hardware_name("v5e-256")
    estimate = plan.make_plan(config, chip, chips, 1, 0.3)
    print(estimate)
    assert estimate.mesh == {"data": 4, "fsdp": 8, "view": 2, "spatial": 4}
    assert sum(estimate.memory.values()) < hardware.USABLE_MEMORY_FRACTION * chip.memory


@pytest.mark.parametrize(("remat", "copies"), [(True, 2), (False, 3)])
def test_gathered_keys_and_values_are_counted(remat, copies):
    keys = {"batch_size": 1, "unet.attention": (True,), "remat": remat}  # two transformers
    experiment = MultiView(tiny.make_config(keys))
    batch, mesh = plan.get_largest_batch(experiment), sharding.make_abstract_mesh((1, 1, 2, 4))
    view_bytes = 2 * 4 * 4 * 64 * 4  # frames, height, width, channels, float32
    # Each transformer has two attention layers.
    assert costs.estimate_key_value_bytes(experiment, batch, mesh) == copies * 4 * view_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys", "hardware_name"),
    [
        ("dynamic", {}, "v5p-256"),
        ("dynamic", {"mesh.view": 2}, "v5e-128"),
        ("dynamic", {}, "v6e-128"),
        ("re10k", HIGH_RESOLUTION, "v5e-256"),
    ],
)
def test_full_size_step_and_sampler_lower_for_tpu_pod(name, keys, hardware_name):
    config = read_config(name, keys)
    mesh = make_tpu_mesh(config, hardware_name)
    with jax.sharding.use_abstract_mesh(mesh):
        experiment = MultiView(config)
        objective, (trained, frozen) = experiment.objective, experiment.get_weight_shapes()

        def sample(params, frozen, batch):
            sample_keys = jax.random.split(jax.random.key(0), config.batch_size)
            example = objective.prepare(frozen, batch, sample_keys)
            inputs = (
                example.conditions,
                example.noise,
                resolve_sampling(objective.model.config),
            )
            return generation.sample_latents(objective.model, params, *inputs)

        batch = plan.get_largest_batch(experiment)
        sampler = jax.jit(sample).trace(
            *sharding.with_weight_shardings((trained, frozen), mesh),
            sharding.with_shardings(batch, sharding.get_batch_shardings(batch, mesh)),
        )
        assert "splash_mha_dkv" in lower_for_tpu(plan.trace_step(experiment, mesh), mesh)
        assert "splash_mha_dkv" not in lower_for_tpu(sampler, mesh)


@pytest.mark.slow
def test_full_size_distillation_and_decoder_lower_for_128_tpu_chips():
    config = read_config("distill")
    mesh = sharding.make_abstract_mesh(config.mesh.shape(128), "TPU v5")
    with jax.sharding.use_abstract_mesh(mesh):
        experiment = plan.open_experiment_for_planning(config)
        model = experiment.model
        weights = {"decoder": model.get_param_shapes(model.config)["decoder"]}
        latents = jax.ShapeDtypeStruct((128, 2, 14, 32, 32, 4), jnp.float32)
        decoder = jax.jit(jit_cache._decode_latents, static_argnums=0).trace(
            model,
            sharding.with_weight_shardings(weights, mesh),
            sharding.with_shardings(latents, sharding.get_batch_shardings(latents, mesh)),
        )
        assert decoder.out_info[0].shape == (128, 2, 14, 256, 256, 3)
        for traced, expected_text in (
            (decoder, "convolution"),
            (plan.trace_step(experiment, mesh), "splash_mha_dkv"),
        ):
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
            assert "mhlo.num_partitions = 128" in text
            assert expected_text in text
