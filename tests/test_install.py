"""The last commit, installed in new environments and used outside the checkout."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cavia_jax import Pipeline, Result
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.models.model import Model
from cavia_jax.training.config import read_config
from cavia_jax.weights.finding import open_model
from tests.conftest import ROOT
from tests.data.footage import make_indexed_clip, make_scenes
from tests.demo.notebook import read_install_cell
from tests.training import tiny

pytestmark = pytest.mark.slow

# Nothing of the test run's own set-up may help the installed package.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHONPATH", "JAX_", "XLA_"))
}


def run_command(*command, cwd):
    environment = ENVIRONMENT | {"XDG_CACHE_HOME": str(cwd / "cache")}
    subprocess.run(command, cwd=cwd, env=environment, check=True)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    run_command("git", "clone", "--quiet", ROOT, "clone", cwd=directory)
    run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=directory)
    return {"wheel": next(directory.glob("*.whl")), "git": f"git+{(directory / 'clone').as_uri()}"}


@pytest.fixture(params=["python3.11", "python3.12", "python3.13"])
def bin_directory(request, tmp_path):
    """The bin folder of an empty environment."""
    # Run, and not just looked for: pyenv has a stand-in on PATH for versions that are not in use.
    if subprocess.run(f"{request.param} --version", shell=True, capture_output=True).returncode:
        pytest.skip(f"{request.param} does not run here")
    run_command(request.param, "-m", "venv", "venv", cwd=tmp_path)
    yield tmp_path / "venv" / "bin"
    shutil.rmtree(tmp_path / "venv")  # over a gigabyte


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_demo_and_training(bin_directory, source, sources, tmp_path):
    if source == "wheel":
        run_command(bin_directory / "pip", "install", "--quiet", sources[source], cwd=tmp_path)
    else:  # the notebook's first cell is `pip install` of a URL, and is tested this way too
        run_command(
            bin_directory / "python", "-c", read_install_cell(SOURCE=sources[source]), cwd=tmp_path
        )

    run_command(bin_directory / "cavia", "train", "--config=smoke", cwd=tmp_path)
    assert (tmp_path / "runs/smoke/model/model.json").is_file()
    run_command(bin_directory / "cavia", "demo", cwd=tmp_path)
    assert json.loads((tmp_path / "out/demo/run.json").read_text())["model"]["path"] == "demo"
    assert (tmp_path / "out/demo/demo.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize("example", ["flow_matching", "prope", "epipolar_attention"])
def test_example_model_runs_as_itself_from_wheel(example, sources, tmp_path):
    site, code = tmp_path / "site", shutil.copy(ROOT / f"examples/{example}.py", tmp_path)
    install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site
    run_command(*install, sources["wheel"], cwd=tmp_path)

    def run_cavia(arguments, device_count=1):
        environment = os.environ | {
            "PYTHONPATH": str(site),
            "JAX_NUM_CPU_DEVICES": str(device_count),
        }
        command = site / "bin/cavia", *arguments.split()
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    keys = {"frames": 2, "batch_size": 1, "remat": True, "optimizer.learning_rate": 0.03}
    keys |= {"optimizer.ema_decay": 0, "sampling.steps": 3, "sampling.guidance": 1}
    keys["init_from"] = tiny.write_random_model(
        tmp_path / "stock", read_config("smoke").model(None)
    ).path
    flags = " ".join(f"--config.{key}={value}" for key, value in keys.items())
    for steps in (10, 20):  # one sample on two devices, so that its views are sharded
        run_cavia(f"train --config={code} --workdir=run --config.steps={steps} {flags}", 2)
    photo, views = ROOT / "docs/coffee.jpg", ["orbit-left", "arc-up"]
    cameras = " ".join(f"--camera={view}" for view in views)
    run_cavia(f"generate {photo} {cameras} --model=run --code={code} --out=result")

    actual = Result.load(tmp_path / "result").frames
    stored = open_model(tmp_path / "run", code=code)
    own, stock = (
        Pipeline(model_class(stored.config), stored.load(np.float32))(photo, views).frames
        for model_class in (runpy.run_path(code)[stored.class_name], Model)
    )
    np.testing.assert_array_equal(actual, own)
    assert (actual != stock).any()

    scenes = make_scenes(make_indexed_clip(4, size=16), split="test")
    build_store(scenes, tmp_path / "set", BuildSettings(size=(16, 16)))
    checkpoints = "run/checkpoints/10 run/checkpoints/20"
    run_cavia(f"evaluate --model {checkpoints} --code={code} --data=set --frames=2 --out=a.json")
    assert json.loads((tmp_path / "a.json").read_text())["step_curves"][0]["steps"] == [10, 20]


def test_mypy_checks_options_under_editable_install(sources, tmp_path):
    run_command(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    clone, python = sources["wheel"].with_name("clone"), tmp_path / "venv/bin/python"
    run_command(python, "-m", "pip", "install", "--quiet", "--no-deps", "-e", clone, cwd=tmp_path)
    lines = [
        "import cavia_jax as cavia",
        'cavia.Pipeline.load()("a.png", ["spiral"], steps=2)',
        'cavia.Pipeline.load()("a.png", ["spiral"], stepz="many")',
        'cavia.Interpolator.load()(["a.png"], steps="many")',
        "cavia.Pipline",
    ]
    (tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--python-executable", python, "use.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"use.py:(\d): error", output) == ["3", "4", "5"], output


def test_wheel_runs_generate_and_examples(sources, tmp_path):
    """The wheel goes in front of this environment, whose libraries it borrows."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target=site"]
    run_command(*pip, sources["wheel"], cwd=tmp_path)
    python = ["env", "PYTHONPATH=site", sys.executable]
    location_check = "import cavia_jax; assert '/site/' in cavia_jax.__file__"
    run_command(*python, "-c", location_check, cwd=tmp_path)

    Image.radial_gradient("L").resize((400, 300)).save(tmp_path / "photo.jpg")
    run_command(
        *python, "site/bin/cavia", "generate", "photo.jpg", "--steps=2", "--out=out", cwd=tmp_path
    )
    assert Result.load(tmp_path / "out").frames.shape == (2, 14, 192, 256, 3)

    unoptimized_python = ["env", "XLA_FLAGS=--xla_backend_optimization_level=0", *python]
    for file in shutil.copytree(ROOT / "examples", tmp_path / "examples").glob("*.py"):
        run_command(
            *unoptimized_python,
            "site/bin/cavia",
            "train",
            f"--config={file}",
            "--config.steps=2",
            cwd=tmp_path,
        )
        assert (tmp_path / "runs" / file.stem / "model/model.json").is_file()
    arguments = ["examples/last_frame.py", "runs/last_frame", "photo.jpg", "photo.jpg", "ends"]
    run_command(*unoptimized_python, *arguments, cwd=tmp_path)
    assert Result.load(tmp_path / "ends").frames.shape == (1, 4, 16, 16, 3)
