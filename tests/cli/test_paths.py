"""Every command takes ~ and gs:// in its paths, or refuses them before it writes anything."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cavia_jax import Result
from cavia_jax.cameras.presets import preset
from cavia_jax.cli import COMMANDS, main
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.io.outputs import resolve_path
from tests import svd
from tests.conftest import ROOT
from tests.curation.shapes import Box, needs_blender, write_glb
from tests.curation.videos import render_rotation, save_video
from tests.data import layouts
from tests.data.footage import make_indexed_clip, make_scenes, render_room
from tests.keyframes import tiny as tiny_keyframes
from tests.training import emulator, tiny, toy

TINY = f"--config={tiny.__file__}"
RENDER_OPTIONS = "--size=32 --samples=1 --orbit-frames=3 --workers=1"
# Each command up to its output flag, the output's name, and a file that it must write there.
WRITERS = [
    ("cameras orbit-left --out", "plot.png", "plot.png"),
    ("cameras orbit-left --out", "path.txt", "path.txt"),
    ("cameras orbit-left --out", "colmap", "colmap/images.txt"),
    ("convert ~/svd --out", "out", "out/model.json"),
    ("data show ~/set --frames=2 --out", "plot.png", "plot.png"),
    ("demo --model=~/model --out", "out", "out/run.json"),
    ("evaluate --weights=~ --reference=~/result ~/result --out", "r.json", "r.table.md"),
    ("evaluate --weights=~ --model=~/model --data=~/set --frames=2 --out", "r.json", "r.json"),
    ("export ~/model --format=hub --out", "out", "out/model.json"),
    ("generate ~/a.png --model=~/model --out", "out", "out/run.json"),
    ("generate ~/a.png ~/b.png --model=~/model --out", "out", "out/b/run.json"),
    ("interpolate ~/a.png ~/b.png --lighting=~/a.png --model=~/keyframes --out", "o", "o/run.json"),
    ("reconstruct ~/result --steps=1 --out", "out", "out/splat.ply"),
]
# These write through Orbax, which would bypass the tests' bucket for the real one.
TRAINERS = [
    (f"train --config={toy.__file__} --workdir", "run", "run/model/model.json"),
    pytest.param(
        *(f"ablate {TINY} --config.frames=3 --scenes=2 --out", "out", "out/report.json"),
        marks=pytest.mark.slow,
    ),
]
BUILDERS = [
    ("data build dl3dv ~/download --size=16 --workers=1 --out", "out", "out/store.json"),
    ("curate ~/pan.mp4 --skip=text --size=32 --workers=1 --out", "out", "out/summary.png"),
    pytest.param(
        *(f"render ~/box.glb {RENDER_OPTIONS} --out", "out", "out/summary.png"),
        marks=needs_blender,
    ),
]


@pytest.fixture(scope="module")
def inputs(pretrained_model, tmp_path_factory):
    """A directory with an input for every command."""
    directory = tmp_path_factory.mktemp("inputs")
    shutil.copytree(pretrained_model.path, directory / "model")
    shutil.copytree(svd.get_diffusers_directory(), directory / "svd")
    tiny_keyframes.write_model(directory / "keyframes", **{"sampling.steps": 2})
    for name, pixels in zip("ab", tiny_keyframes.sample_pixels(2), strict=True):
        Image.fromarray(pixels).save(directory / f"{name}.png")
    footage = render_room(frames=3, width=32, height=32)
    Result(np.stack(footage.images)[None], [preset("truck-left", 3)]).save(directory / "result")
    layouts.write_dl3dv(footage, directory / "download")
    clip = make_indexed_clip(3)
    scenes = make_scenes(clip, split="test") + make_scenes(clip, split="train", prefix="seen")
    build_store(scenes, directory / "set", BuildSettings((16, 16)))
    save_video(directory / "pan.mp4", render_rotation()[0])
    write_glb(directory / "box.glb", Box())
    return directory


@pytest.fixture(autouse=True)
def _use_temporary_home(inputs, tmp_path, monkeypatch):
    """Makes ~ a new directory with the inputs. The working directory must stay empty."""
    for name in ("home", "cwd"):
        (tmp_path / name).mkdir()
    for entry in inputs.iterdir():
        (tmp_path / "home" / entry.name).symlink_to(entry)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "cwd")
    yield
    assert not list((tmp_path / "cwd").iterdir())


def test_tables_cover_every_command_that_writes():
    rows = (getattr(row, "values", row) for row in WRITERS + TRAINERS + BUILDERS)
    assert {row[0].split()[0] for row in rows} == set(COMMANDS) - {"plan", "ui"}


@pytest.mark.parametrize(("command", "output_name", "expected"), WRITERS + TRAINERS + BUILDERS)
def test_tilde_means_home_directory(tmp_path, command, output_name, expected):
    main(f"{command}=~/{output_name}".split())
    assert (tmp_path / "home" / expected).stat().st_size


@pytest.mark.parametrize(("command", "output_name", "expected"), WRITERS)
def test_output_is_written_to_bucket(command, output_name, expected):
    main(f"{command}=gs://bucket/{output_name}".split())
    assert resolve_path(f"gs://bucket/{expected}").read_bytes()


@pytest.mark.parametrize(("command", "output_name", "expected"), BUILDERS)
def test_builders_refuse_bucket(command, output_name, expected):
    with pytest.raises(SystemExit, match="or a mounted bucket"):
        main(f"{command}=gs://bucket/{output_name}".split())
    assert not resolve_path(f"gs://bucket/{expected}").exists()


@pytest.mark.parametrize("command", ["generate", "interpolate", "evaluate", "curate", "render"])
def test_local_input_refuses_bucket(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "gs://bucket/input", "--out=out"])
    assert "gs://bucket/input is not a local path" in capsys.readouterr().err


def test_evaluation_in_bucket_resumes_after_interrupted_upload(bucket):
    options = "--weights=~ --model=~/model --data=~/set --frames=2"
    command = f"evaluate {options} --out=gs://bucket/r.json"
    main(command.split())
    expected = (bucket / "r.json").read_text()
    assert '"path": "gs://bucket/r.work/results/' in expected
    [record_file] = bucket.glob("r.work/results/*/run.json")
    for file in (record_file, bucket / "r.json"):
        file.unlink()
    main(command.split())
    assert (bucket / "r.json").read_text() == expected


def test_reconstruct_reads_result_from_bucket(tmp_path):
    Result.load("~/result").save("gs://bucket/result")
    main(["reconstruct", "gs://bucket/result", "--steps=1", "--out=~/out"])
    assert (tmp_path / "home/out/splat.ply").stat().st_size


@pytest.mark.parametrize(
    "command",
    ["convert ~/svd --out=out", "export ~/model --format=hub --out=out", "cameras pan --out=a.png"],
)
def test_full_disk_prints_one_line_and_leaves_nothing(command, limit_file_size):
    with limit_file_size(10_000), pytest.raises(SystemExit, match=r"^cavia: .*File too large$"):
        main(command.split())


@pytest.mark.slow
def test_generate_and_evaluate_resume_through_real_bucket_client(tmp_path):
    root = f"gs://{emulator.BUCKET}"
    commands = [
        f"generate ~/a.png ~/b.png --model={root}/model --out={root}/out",
        f"evaluate --weights=~ --model=~/model --data=~/set --frames=2 --out={root}/r.json",
    ]
    code = f"from cavia_jax.cli import main\nfor text in {commands * 2}: main(text.split())"
    shutil.copytree(tmp_path / "home/model", tmp_path / "root/model")
    with emulator.run_emulator() as bucket:
        bucket.upload(tmp_path / "root")
        environment = os.environ | bucket.environment | {"PYTHONPATH": str(ROOT)}
        output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        assert json.loads(bucket.read("r.json"))["samples"] == 1
    assert re.findall(r"This run made (\d)", output) == ["2", "0"]
