import dataclasses
import json
import math
import os
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from cavia_jax import sharding
from cavia_jax.cli import main
from cavia_jax.errors import CaviaError
from cavia_jax.keyframes import generation
from cavia_jax.keyframes.experiment import Keyframes
from cavia_jax.keyframes.pipeline import Interpolator
from cavia_jax.keyframes.request import resolve_ddim_sampling
from cavia_jax.sampling.result import Result
from cavia_jax.training import hardware, plan
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train
from cavia_jax.weights.finding import open_model
from tests.conftest import ROOT
from tests.keyframes import tiny
from tests.training import tiny as cavia
from tests.training.tiny import read_losses, read_metrics, read_tensors

SHORT = {"sources": "long,photos", "steps": 4, "log_every": 1, "checkpoint_every": 2}


@pytest.fixture(scope="module")
def run(data_dir):
    def run(workdir, devices=1, **keys):
        recipe = tiny.make_config(SHORT | keys, data_dir=data_dir)
        return train(recipe, workdir, devices=jax.devices()[:devices])

    return run


@pytest.fixture(scope="module")
def finished(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("run"))


def test_full_size_config_matches_paper():
    config = read_config("keyframes")
    model = Keyframes(config).model.config
    assert (model.settings.steps, model.settings.guidance) == (50, 1.5)
    assert (config.condition_dropout, config.inpainting.noised_share) == (0.1, 0.8)
    assert dataclasses.astuple(config.interpolation.jitter) == (0.75, 0.5, 0.6, 0.5, 1.0)
    tokens = {count for count, _ in Keyframes(config).attention_shapes()}
    assert tokens == {3_072, 17_408, 33_792, 50_176, 66_560}


def test_ablations_change_only_data():
    full, video, long = (read_config(f"keyframes{x}") for x in ("", "_video_only", "_long_video"))
    assert video == dataclasses.replace(full, sources={"dl3dv": 0.5, "re10k": 0.5})
    assert long == read_config("keyframes_video_only", {"interpolation.strides": (1, 6)})


def test_both_objectives_resume_exactly(run, finished, tmp_path):
    run(tmp_path, steps=2)
    resumed = run(tmp_path)
    assert read_losses(tmp_path) == read_losses(finished.path.parent)
    jax.tree.map(np.testing.assert_array_equal, read_tensors(resumed), read_tensors(finished))
    # It starts at 0.
    assert read_tensors(finished)["transformer/block_0/attention/out/kernel"].any()


def test_unfinished_run_loads_only_in_interpolator(finished, tmp_path):
    shutil.copytree(finished.path.parent, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    loaded = Interpolator.load(tmp_path / "run").params
    jax.tree.map(np.testing.assert_array_equal, loaded, finished.load(np.float32))
    for source in (tmp_path / "run", finished.path, finished.path.parent):
        with pytest.raises(CaviaError, match="`cavia interpolate`"):
            open_model(source)


def test_keyframe_run_is_refused_by_cavia_config(finished, tmp_path):
    with pytest.raises(CaviaError, match="another model"):
        train(cavia.make_config(), finished.path.parent)
    with pytest.raises(CaviaError, match="`cavia interpolate`"):
        train(cavia.make_config(init_from=str(finished.path)), tmp_path)


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("size=18", "multiples of 4"),
        ("frames=14", "no such key"),
        ("kind=cavia", "no such key"),
        ("mesh.view=2", "no views"),
        ("mesh.spatial=2", "mesh.spatial must be 1"),
        ("transformer.heads=3", "multiple of 8 × 3 heads"),
        ("transformer.heads=0", "from 1"),
        ("interpolation.keyframes=(2,6)", "from 2 to 5"),
        ("interpolation.strides=(3,1)", "must be (minimum, maximum)"),
        ("interpolation.jitter.hue=0.6", "jitter.hue"),
        ("inpainting.noised_share=0", "noised_share"),
        ("timesteps.shift=0", "timesteps.shift"),
        ("timesteps.prediction=noise", "prediction"),
        ("sources=photos", "cavia data build photos SOURCE"),
    ],
)
def test_invalid_value_exits_with_one_line_and_no_files(setting, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=re.escape(advice)):
        main(["train", "--config=keyframes_smoke", f"--config.{setting}"])
    assert not list(tmp_path.iterdir())


def test_plan_counts_both_objectives(capsys, monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # it would choose the platform
    main(["plan", "--config=keyframes_smoke", "--hardware=v5p-16"])
    text = capsys.readouterr().out

    def count_flops(tokens):  # the patches in and out, one block's dense layers, and its attention
        return 2 * tokens * (2 * 48 * 32 + 4 * 32 * 32 + 3 * 32 * 128 + 2 * tokens * 32)

    assert "50% of steps are inpainting" in text
    expected_flops = 3 * 8 * (count_flops(3 * 16) + count_flops(17 * 16)) / 2
    assert float(re.search(r"(\S+) TFLOP,", text)[1]) == pytest.approx(
        expected_flops / 1e12, rel=0.05
    )


@pytest.mark.slow
def test_four_devices_with_accumulation_equal_one(run, finished, tmp_path):
    sharded_model = run(tmp_path, devices=4, accumulation=2, remat=True)
    np.testing.assert_allclose(read_losses(tmp_path), read_losses(finished.path.parent), rtol=1e-4)
    actual, expected = (
        read_tensors(model)["transformer/out/kernel"] for model in (sharded_model, finished)
    )
    assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)


@pytest.mark.slow
def test_lora_changes_only_attention(run, tmp_path):
    initial_model = tiny.write_model(tmp_path / "start")
    keys = {"init_from": str(initial_model), "lora.rank": 2, "sources": "photos"}
    after = read_tensors(run(tmp_path / "run", **keys))
    before = dict(tiny.make_tensors(tiny.make_config().model(None)))
    assert {name for name in before if (before[name] != after[name]).any()} == {
        f"transformer/block_0/attention/{part}/kernel" for part in ("query", "key", "value", "out")
    }


@pytest.mark.slow
def test_real_data_trains_and_resumes_through_launcher(samples, tmp_path):
    """From a small SVD, so that its encoder, decoder and CLIP are on the path."""
    sources = {"nerfstudio": samples / "transforms_json/fox", "photos": samples / "landmark"}
    for name, source in sources.items():
        output_directory = f"--out={tmp_path / name}"
        main(["data", "build", name, str(source), "--size=16", "--workers=1", output_directory])
    svd = cavia.write_random_model(tmp_path / "svd", tiny.SVD)
    keys = {"init_from": svd.path, "data_dir": tmp_path, "sources": ",".join(sources)}
    keys |= {"batch_size": 2, "interpolation.keyframes": "2,3"}
    keys |= {"log_every": 1, "checkpoint_every": 2, "sampling.steps": 2}
    keys |= {"validation.every": 2, "validation.videos_every": 4, "validation.videos": 1}

    def launch(name, steps):
        flags = [f"--config.{key}={value}" for key, value in (keys | {"steps": steps}).items()]
        command = [sys.executable, "launch/train.py", "--config=configs/keyframes_smoke.py", *flags]
        command.append(f"--workdir={tmp_path / name}")
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-2000:]
        return process.stderr

    assert "shape 3 of 3" in launch("whole", 4)
    launch("resumed", 2)
    assert "Resuming from step 2" in launch("resumed", 4)
    assert read_losses(tmp_path / "resumed") == read_losses(tmp_path / "whole")
    assert {"validation_loss", "sample_motion"} <= read_metrics(tmp_path / "whole")[-1].keys()
    assert Result.load(tmp_path / "whole/samples/4/0").keyframes == (0, 16)

    photos = map(str, sorted((samples / "landmark/sacre_coeur").iterdir()))
    main(["interpolate", *photos, f"--model={tmp_path / 'resumed'}", f"--out={tmp_path / 'out'}"])
    assert Result.load(tmp_path / "out").frames.shape == (1, 65, 16, 16, 3)
    manifest = json.loads((tmp_path / "resumed/model/model.json").read_text())
    assert manifest["config"]["clip"] == dataclasses.asdict(tiny.SVD.clip)


@pytest.mark.slow
def test_full_size_step_and_sampler_lower_for_64_tpu_chips():
    chip, chips = hardware.parse_hardware_name("v5p-128")
    config = read_config("keyframes")
    mesh = sharding.make_abstract_mesh(config.mesh.shape(chips), chip.kind)
    with jax.sharding.use_abstract_mesh(mesh):
        experiment = Keyframes(config)
        objective, (trained, frozen) = experiment.objective, experiment.get_weight_shapes()

        def sample(params, frozen, batch):
            example = objective.prepare(frozen, batch, jax.random.split(jax.random.key(0), 64))
            inputs = (
                example.conditions,
                example.noise,
                resolve_ddim_sampling(objective.model.config, 50, 1.5),
            )
            return generation.sample_patches(objective.model, params, *inputs)

        def with_batch_shardings(batch):
            return sharding.with_shardings(batch, sharding.get_batch_shardings(batch, mesh))

        weights = sharding.with_weight_shardings((trained, frozen), mesh)
        state, photos = experiment.get_state_shapes(mesh), experiment.planned_batches(64)[0][0][1]
        inpainting = experiment.train_step.make_jitted_step(state, mesh).trace(
            state, weights[1], with_batch_shardings(photos), jax.eval_shape(jax.random.key, 0)
        )
        sampler = jax.jit(sample).trace(
            *weights, with_batch_shardings(plan.get_largest_batch(experiment))
        )
        for traced in (plan.trace_step(experiment, mesh), inpainting, sampler):
            text = traced.lower(lowering_platforms=("tpu",)).as_text()
            assert "mhlo.num_partitions = 64" in text
            assert "splash_mha_fwd" in text
            assert ("splash_mha_dkv" in text) == (traced is not sampler)
            assert ("x66560x" in text) == (traced is not inpainting)
            assert "66560x66560" not in text


def test_unfused_attention_never_materializes_all_scores():
    keys = {"size": "128", "interpolation.keyframes": (5, 5), "batch_size": 1, "remat": True}
    mesh = sharding.make_mesh(sharding.MeshConfig(), jax.devices()[:1])
    with jax.set_mesh(mesh):
        text = plan.trace_step(Keyframes(tiny.make_config(keys)), mesh).lower().as_text()
    shapes = [list(map(int, x.split("x"))) for x in set(re.findall(r"tensor<([\dx]+)x\w+>", text))]
    assert any(66_560 in shape for shape in shapes)
    assert max(map(math.prod, shapes)) < 66_560**2 / 100
