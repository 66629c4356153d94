"""A model of a custom class is recorded as such, and runs only as itself."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from PIL import Image

from cavia_jax import CaviaError, Interpolator, Pipeline, Result, sharding
from cavia_jax.cli import main
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.io.json_files import read_versioned_json
from cavia_jax.keyframes.model import KeyframeFolder
from cavia_jax.models.model import Model
from cavia_jax.multiview.distill import Distill
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import costs, plan
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train
from cavia_jax.training.workdir import check_workdir, describe_run, write_run_record
from cavia_jax.weights.finding import open_model
from cavia_jax.weights.folder import ModelFolder
from tests.data.footage import make_indexed_clip, make_scenes
from tests.keyframes import tiny as tiny_keyframes
from tests.training import custom_model, tiny
from tests.training.custom_model import CustomKeyframes, Gained

CODE = custom_model.__file__
IMAGE = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


class Descendant(Gained):
    pass


@pytest.fixture(scope="module")
def stored(pretrained_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom") / "model"
    return tiny.write_random_model(directory, pretrained_model.config, model_class=Gained)


@pytest.mark.parametrize(
    "command",
    [
        "generate a.png --model {model}",
        "demo --model {model}",
        "evaluate --data none --model {model}",
        "export {model} --format hub",
        "train --config=smoke --config.init_from={model}",
    ],
)
def test_command_without_code_names_class_and_flag(stored, tmp_path, command):
    output_flag = "--workdir" if command.startswith("train") else "--out"
    with pytest.raises(SystemExit, match=r"class Gained.*--code FILE"):
        main([*command.format(model=stored.path).split(), output_flag, str(tmp_path / "a.json")])


def test_generate_runs_recorded_class(stored, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    arguments = [tmp_path / "a.png", "--model", stored.path, "--code", CODE, "--camera", "spiral"]
    main(["generate", *map(str, arguments), "--out", str(tmp_path / "out")])
    assert Result.load(tmp_path / "out").record["model"]["model_class"] == "Gained"

    actual = Pipeline.load(stored.path, code=CODE, low_memory=True)(IMAGE, ["spiral"]).frames
    own_frames, stock_frames = (
        Pipeline(cls(stored.config), stored.load("float32"))(IMAGE, ["spiral"]).frames
        for cls in (Gained, Model)
    )
    np.testing.assert_array_equal(actual, own_frames)
    assert np.abs(actual - stock_frames.astype(int)).mean() > 10


def test_only_custom_class_changes_format(stored, pretrained_model):
    stock_manifest = read_versioned_json(pretrained_model.path / "model.json", max_version=1)
    assert "model_class" not in stock_manifest
    with pytest.raises(CaviaError, match="has format 2"):  # as an earlier release reads it
        read_versioned_json(stored.path / "model.json", max_version=1)


def test_weights_do_not_load_without_code(stored):
    with pytest.raises(CaviaError, match="class Gained"):
        ModelFolder.open(stored.path).load("float32")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Other(Model): pass", "class Gained"),
        ("class Gained: pass", "class Gained"),
        ("class Gained(Model): pass", "2 unexpected"),
        ("raise KeyError(1)", "Cannot import the code"),
    ],
)
def test_wrong_code_is_rejected(stored, tmp_path, source, message):
    (tmp_path / "code.py").write_text(f"from cavia_jax.models.model import Model\n{source}\n")
    with pytest.raises(CaviaError, match=message):
        Pipeline.load(stored.path, code=tmp_path / "code.py")


def test_class_in_two_files_is_ambiguous(stored, tmp_path):
    assert open_model(stored.path, code=[CODE, __file__]).class_name == "Gained"  # one imports it
    with pytest.raises(CaviaError, match="ambiguous"):
        open_model(stored.path, code=[CODE, shutil.copy(CODE, tmp_path / "copy.py")])


def test_unknown_kind_does_not_advise_upgrade(tmp_path):
    manifest = {"format_version": 1, "kind": "mine", "config": {}, "origin": {}, "shards": []}
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(CaviaError, match="kind 'mine'") as error:
        open_model(tmp_path)
    assert "upgrade" not in error.value.format_with_hint()


def test_export_keeps_class_for_hub_and_refuses_diffusers(stored, tmp_path):
    arguments = ["export", str(stored.path), "--code", CODE, "--out", str(tmp_path), "--format"]
    with pytest.raises(SystemExit, match="custom class Gained"):
        main([*arguments, "diffusers"])
    main([*arguments, "hub"])
    exported = ModelFolder.open(tmp_path)
    assert (exported.class_name, exported.digests) == ("Gained", stored.digests)
    assert "code=" in (tmp_path / "README.md").read_text()


def test_keyframe_model_records_its_class(tmp_path):
    config = tiny_keyframes.make_config().model(None)
    KeyframeFolder.write(tmp_path, config, tiny_keyframes.make_tensors(config), {}, CustomKeyframes)
    assert type(Interpolator.load(tmp_path, code=CODE).model).__name__ == "CustomKeyframes"
    with pytest.raises(CaviaError, match="class CustomKeyframes"):
        Interpolator.load(tmp_path)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"model_class": Gained}, "Gained"),
        ({"model_class": Descendant}, "Descendant"),
        ({"code": CODE}, "Gained"),
        ({"code": CODE, "model_class": Model}, "Model"),
    ],
)
def test_run_from_custom_model_selects_class(stored, keys, expected):
    experiment = MultiView.open(tiny.make_config(init_from=str(stored.path), **keys))
    assert type(experiment.model).__name__ == type(experiment.narrow().model).__name__ == expected


@pytest.mark.parametrize("rank", [0, 2])
def test_extra_weights_start_at_initial_values(pretrained_model, rank):
    config = read_config(CODE, {"init_from": str(pretrained_model.path), "lora.rank": rank})
    params = MultiView.open(config).init_trainable_params(sharding.make_mesh(config.mesh))
    actual, name = flatten_dict(params, sep="/"), "unet/conv_in/kernel"
    assert actual["head/gain"] == custom_model.INITIAL_GAIN
    np.testing.assert_array_equal(actual["unet/offset"], custom_model.INITIAL_OFFSET)
    np.testing.assert_array_equal(actual[name], pretrained_model.open_tensors().read(name))


def test_distillation_runs_teacher_class(stored, monkeypatch):
    keys = {"frames": 2, "size": (8, 8), "student.sigmas": (20,), "init_from": str(stored.path)}
    experiment = Distill.open(read_config("distill_demo", keys | {"model_class": Gained}))
    classes, predict = [], Model.predict
    monkeypatch.setattr(
        Model, "predict", lambda self, *args: classes.append(type(self)) or predict(self, *args)
    )
    costs.count_step_flops(experiment, plan.get_largest_batch(experiment))
    assert len(classes) > 1
    assert set(classes) == {Gained}


@pytest.mark.parametrize("model_class", ["Gained", CustomKeyframes, type("a.Local", (Model,), {})])
def test_invalid_model_class_is_rejected(tmp_path, model_class):
    with pytest.raises(CaviaError, match="must be a subclass of Model"):
        train(tiny.make_config(model_class=model_class), tmp_path)


def test_workdir_refuses_another_class(tmp_path):
    (tmp_path / "model").mkdir()
    write_run_record(tmp_path, describe_run(MultiView(read_config(CODE))))
    check_workdir(tmp_path, MultiView(read_config(CODE)))
    with pytest.raises(CaviaError, match="model_class=Gained, not None"):
        check_workdir(tmp_path, MultiView(tiny.make_config()))


@pytest.mark.slow
def test_custom_class_trains_resumes_and_is_evaluated(pretrained_model, tmp_path):
    workdir, devices = tmp_path / "run", jax.devices()[:1]
    keys = {"init_from": str(pretrained_model.path), "lora.rank": 2, "validation.videos_every": 2}
    config = read_config(CODE, keys)
    train(dataclasses.replace(config, steps=2), workdir, devices=devices)
    expected = train(config, workdir, devices=devices).load("float32")
    assert expected["head"]["gain"] != custom_model.INITIAL_GAIN

    shutil.rmtree(workdir / "model")
    with pytest.raises(CaviaError, match="class Gained"):
        Pipeline.load(workdir)
    actual = Pipeline.load(workdir, code=CODE).params
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), actual, expected)

    # A LoRA checkpoint of this class starts another LoRA run, whose checkpoint needs all three.
    keys = {"init_from": str(workdir / "checkpoints/4"), "steps": 1, "validation.videos_every": 0}
    model = train(read_config(CODE, {"lora.rank": 2} | keys), tmp_path / "next", devices=devices)
    checkpoint = open_model(tmp_path / "next/checkpoints/1", code=CODE)
    np.testing.assert_equal(tiny.read_tensors(checkpoint), tiny.read_tensors(model))

    scenes = make_scenes(make_indexed_clip(5), split="test")
    scenes += make_scenes(make_indexed_clip(5), split="train", prefix="seen")
    build_store(scenes, tmp_path / "set", BuildSettings((8, 8)))
    options = f"--model {workdir} --code {CODE} --data {tmp_path}/set --weights {tmp_path}"
    main(["evaluate", *options.split(), "--frames=2", f"--out={tmp_path}/report.json"])
    (result,) = (tmp_path / "report.work/results").iterdir()
    assert Result.load(result).record["model"]["model_class"] == "Gained"
