import dataclasses

import pytest

from cavia_jax.cli import main
from cavia_jax.models.config import Switches
from cavia_jax.training.config import read_config
from tests.training import tiny


def test_two_stages_match_paper():
    static, dynamic = read_config("static"), read_config("dynamic")
    assert (static.init_from, static.steps) == ("models/svd", 500_000)
    assert (dynamic.init_from, dynamic.steps) == ("runs/static", 300_000)
    for stage in (static, dynamic):
        assert (stage.batch_size, stage.optimizer.learning_rate) == (128, 1e-4)
        assert (stage.views, stage.frames, stage.size) == (2, 14, (256, 256))
        assert dataclasses.astuple(stage.strides)[:3] == ((1, 8), (1, 1), (1, 2))
        assert sum(stage.sources.values()) == pytest.approx(1)
    assert dynamic.sources["monocular"] == 0.3
    assert read_config("re10k") == dataclasses.replace(static, sources={"re10k": 1.0})


@pytest.mark.parametrize(
    ("name", "switches"),
    [
        ("ablation_no_plucker", Switches(pose_vector=True)),
        ("ablation_no_cross_frame", Switches(plucker=True)),
        ("ablation_no_cross_view", Switches(plucker=True, cross_frame=True)),
    ],
)
def test_ablation_changes_only_table_4_switches(name, switches):
    expected = dataclasses.replace(read_config("static"), switches=switches)
    assert read_config(name).resolve_inherited_defaults(
        None
    ) == expected.resolve_inherited_defaults(None)


def test_no_mono_ablation_keeps_other_sources():
    full, ablated = read_config("dynamic").sources, read_config("ablation_no_mono").sources
    assert ablated | {"monocular": 0.3} == full != ablated


def test_overrides_are_parsed_from_text():
    texts = {
        "remat": "false",
        "size": "32",
        "optimizer.learning_rate": "3e-4",
        "sources": "a,true-b",
    }
    config = tiny.make_config(texts)
    assert (config.remat, config.size, config.optimizer.learning_rate) == (False, (32, 32), 3e-4)
    assert config.sources == {"a": 1.0, "true-b": 1.0}
    config = tiny.make_config({"size": "16x32", "steps": "5e5"})
    assert (config.size, repr(config.steps)) == ((16, 32), "500000")


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("stepz=3", "no such key"),
        ("optimizer.lr=1", "Nearest: optimizer.learning_rate."),
        ("steps=0", "steps must be from 1"),
        ("steps=many", "steps"),
        ("steps=2.5", "steps must be an integer, not 2.5"),
        ("seed=-1", "seed"),
        ("seed=99999999999999999999999", "seed"),
        ("accumulation=3", "does not divide"),
        ("mesh.spatial=3", "does not divide 8 devices"),
        ("mesh.fsdp=8 batch_size=6", "multiple of 8"),
        ("size=7", "multiples of 2"),
        ("size=(8,8,8)", "size must be a list of 2 integers"),
        ("dtype=float16", "bfloat16"),
        ("optimizer=5", "optimizer"),
        ("optimizer.name=sgd", "optimizer.name must be adamw or muon"),
        ("optimizer.learning_rate=1e999", "learning_rate"),
        ("optimizer.learning_rate=nan", "learning_rate"),
        ("optimizer.beta2=1", "beta2"),
        ("noise.sigma.std=-1", "noise.sigma.std"),
        ("sampling.steps=0", "sampling.steps"),
        ("validation.sigmas=()", "sigmas"),
        ("unet.id_features=7", "even"),
        ("strides.static=(3,1)", "strides.static"),
        ("strides.by_source.re10k=0,8", "strides.by_source.re10k"),
        ("resume_from=runs/static", "WORKDIR/checkpoints/STEP"),
        ("mesh.view=4", "does not divide 2 views"),
        ("lora.rank=4", "init_from"),
        ("lora.targets=(", "regular expression"),
        ("sources={}", "sources"),
        ("sources=re10k", "cavia data build re10k SOURCE"),
        ("init_from=models/svd", "cavia convert"),
    ],
)
def test_invalid_value_exits_with_one_line_and_no_files(setting, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as exit_info:
        main(["train", f"--config={tiny.__file__}", *(f"--config.{s}" for s in setting.split())])
    assert advice in exit_info.value.code
    assert "\n" not in exit_info.value.code
    assert not list(tmp_path.iterdir())


def test_cavia_root_applies_only_to_default_paths(monkeypatch):
    monkeypatch.setenv("CAVIA_ROOT", "gs://bucket/lab/")
    config = read_config("dynamic")
    assert config.data_dir == "gs://bucket/lab/data"
    assert config.init_from == "gs://bucket/lab/runs/static"
    assert read_config("smoke", {"data_dir": "data"}).data_dir == "data"
    assert read_config("smoke").init_from == ""


def test_missing_inputs_are_listed_together_with_hints(tmp_path, monkeypatch):
    monkeypatch.setenv("CAVIA_ROOT", str(tmp_path))
    with pytest.raises(SystemExit) as exit_info:
        main(["train", "--config=dynamic"])
    weights, stage, *store_lines = exit_info.value.code.splitlines()
    assert "cavia convert" in weights
    assert "https://" in weights
    assert "cavia train --config=static" in stage
    for line, name in zip(store_lines, sorted(read_config("dynamic").sources), strict=True):
        assert line.endswith(f"--out {tmp_path}/data/{name}")
        assert "https://" in line
    assert not list(tmp_path.iterdir())
