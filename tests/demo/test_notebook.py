import ast
import base64
import importlib.metadata
import json
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from nbclient import NotebookClient
from PIL import Image

from cavia_jax.io.media import read_video
from cavia_jax.models.model import Model
from cavia_jax.multiview import generation
from cavia_jax.sampling.weights import ResidentWeights
from cavia_jax.weights import importing
from cavia_jax.weights.folder import get_tensor_shapes
from tests.conftest import ROOT
from tests.demo.notebook import read_code_cells, read_install_cell, read_notebook
from tests.weights import golden_models as golden
from tests.weights import published


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs the notebook, and gives its run.json, its pictures and the frames of its video."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def run(**fields):
        notebook = NotebookClient(read_notebook(**fields)).execute(cwd=tmp_path)
        outputs = [
            output_directory
            for cell in notebook.cells
            for output_directory in cell.get("outputs", [])
        ]
        shown = [
            output_directory.data for output_directory in outputs if "data" in output_directory
        ]
        video = tmp_path / "shown.mp4"
        video.write_bytes(base64.b64decode(re.search('base64,([^"]+)', shown[-1]["text/html"])[1]))
        return (
            json.loads((tmp_path / "out/notebook/run.json").read_text()),
            [data for data in shown if "image/png" in data],
            [frame for _, frame in read_video(video)],
        )

    return run


def test_notebook_runs_with_custom_model_image_and_paths(execute, toy_model, tmp_path):
    Image.new("RGB", (40, 30), "teal").save(tmp_path / "photo.jpg")
    paths = ["spiral", "static", "zoom-in:2"]
    record, images, frames = execute(MODEL=toy_model, IMAGE="photo.jpg", PATHS=paths)
    assert (record["model"]["path"], record["image"]) == (toy_model, "photo.jpg")
    assert record["cameras"] == paths
    assert len(images) == 2  # the image and the cameras
    assert [frame.size for frame in frames] == [(3 * 320, 320)] * 3


@pytest.mark.slow
def test_photo_model_accepts_photo_and_depth(execute, tmp_path):
    Image.radial_gradient("L").resize((400, 200)).save(tmp_path / "photo.jpg")
    np.save(tmp_path / "depth.npy", np.linspace(4, 2, 20)[:, None].repeat(40, axis=1))
    record, _, frames = execute(MODEL="photo", IMAGE="photo.jpg", DEPTH="depth.npy")
    assert (record["model"]["path"], record["depth"], len(frames)) == ("photo", "depth.npy", 14)
    assert record["size"][1] == 2 * record["size"][0]


@pytest.mark.slow
def test_notebook_renders_scene_without_photo(execute):
    record, _, frames = execute(MODEL="demo")
    assert (record["model"]["path"], record["image"], len(frames)) == ("demo", None, 14)


def test_install_cell_asks_for_source():
    bare_python = [sys.executable, "-I", "-S", "-c", read_install_cell()]
    assert "Set SOURCE" in subprocess.run(bare_python, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    ("installed", "gpu", "expected"),
    [
        ("jax jax_cuda12_plugin", True, "jax[cuda12]"),  # Colab's GPU runtimes
        ("jax jax-cuda12-plugin", False, "jax[cuda12-local]"),  # its CPU runtime, of one image
        ("jax libtpu", False, "jax[tpu]"),
        ("jax libtpu_nightly", False, "jax[tpu]"),
        ("jax jax-cuda13-plugin", True, "jax[cuda13]"),
        ("", True, "jax[cuda12]"),
        ("", False, "jax[cpu]"),
    ],
)
def test_install_cell_selects_runtime_jax_plugin(installed, gpu, expected, monkeypatch):
    cell, commands = read_install_cell(SOURCE="git+file:///cavia"), []
    offered = importlib.metadata.metadata("jax").get_all("Provides-Extra")

    def run(command, **_):
        commands.append(command[3:])
        return SimpleNamespace(returncode=int(command[0] == "nvidia-smi" and not gpu))

    with monkeypatch.context() as patch:
        names = [SimpleNamespace(name=name) for name in installed.split()]
        patch.setattr("importlib.metadata.distributions", lambda: names)
        patch.setattr("importlib.util.find_spec", lambda _: None)
        patch.setattr("shutil.which", lambda _: "nvidia-smi")
        patch.setattr("subprocess.run", run)
        exec(cell, {})
    assert commands[-1] == ["install", "--quiet", "git+file:///cavia", expected]
    assert expected[4:-1] in offered
    assert any("uninstall" in command for command in commands) == ("nightly" in installed)


def test_cameractrl_choice_downloads_converts_and_loads(tmp_path, monkeypatch):
    cell, base = read_code_cells(MODEL="cameractrl")[1], str(golden.get_cameractrl_base().path)
    expected = golden.get_cameractrl().config
    plan, file = importing.plan_conversion, str(golden.CAMERACTRL / "cameractrl.ckpt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")  # so that it is put back
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: file)
    monkeypatch.setattr(importing, "plan_conversion", lambda source, _: plan(source, base))
    with pytest.raises(RuntimeError, match="needs a GPU or TPU"):
        exec(cell, {})
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr("cavia_jax.runtime.get_cuda_capability", lambda: 7.5)
    for _ in range(2):  # the second finds the folder
        exec(cell, names := {})
        assert names["config"] == expected
        assert names["pipeline"]._weights.count_evicted_bytes()  # on a T4, each stage loads its own


@pytest.mark.slow
def test_cameractrl_fits_t4_in_float32(tmp_path, monkeypatch):
    files = (
        published.write_checkpoint(tmp_path / "a.ckpt", published.get_cameractrl_shapes()),
        published.write_diffusers(tmp_path / "svd"),
    )
    config = importing.plan_conversion(*map(str, files)).config
    views = ast.literal_eval(re.search(r"PATHS = (.*\])", "".join(read_code_cells()))[1])
    video = (len(views), config.settings.frames, *config.settings.size)
    monkeypatch.setattr("cavia_jax.runtime.get_platform", lambda: "gpu")
    monkeypatch.setattr("cavia_jax.runtime.get_cuda_capability", lambda: 7.5)
    model_folder = mock.Mock(**{"open_tensors.return_value.shapes": get_tensor_shapes(config)})
    weights = ResidentWeights(Model(config), {}, model_folder).count_evictable_bytes()
    activation_bytes = generation.estimate_activation_bytes(Model(config), video, True)
    print(
        {
            stage: f"{weights[stage] / 1e9:.1f} + {activation_bytes[stage] / 1e9:.1f} GB"
            for stage in activation_bytes
        }
    )
    assert max(weights[stage] + activation_bytes[stage] for stage in activation_bytes) < 0.9 * 15e9
    assert max(activation_bytes.values()) < generation.bound_activation_bytes(config, video)
