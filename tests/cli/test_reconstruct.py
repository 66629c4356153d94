import json

import numpy as np
import pytest
from PIL import Image
from plyfile import PlyData

from cavia_jax import Result
from cavia_jax.cameras.presets import preset
from cavia_jax.cli import main
from cavia_jax.io import media
from cavia_jax.reconstruction import fitting
from tests.commands import run_cavia
from tests.evaluation.scenes import render_preset

MOVES = ("orbit-left", "orbit-right")


@pytest.fixture
def orbits(tmp_path):
    frames, cameras = zip(*map(render_preset, MOVES), strict=True)
    return Result(np.stack(frames), cameras).save(tmp_path / "result")


def test_static_scene_generalizes_to_held_out_frames(orbits, tmp_path):
    output_directory = tmp_path / "out"
    run_cavia(
        "reconstruct",
        orbits,
        "--out",
        output_directory,
        "--size",
        "48x64",
        "--steps",
        120,
        "--hold-out",
        4,
    )
    record = json.loads((output_directory / "run.json").read_text())
    assert (record["fitted"]["frames"], record["held_out"]["frames"]) == (8, 3)
    assert record["held_out"]["psnr"] > 25

    vertex = PlyData.read(output_directory / "splat.ply")["vertex"]
    assert len(vertex) == record["gaussians"]
    # In the result's own units, the floor is 1.7 below the first camera, which looks 24° down.
    below = vertex["y"] * np.cos(np.radians(24)) + vertex["z"] * np.sin(np.radians(24))
    assert np.mean(np.abs(below - 1.7) < 0.15) > 0.3
    assert len(list(media.read_video(output_directory / "view_0.mp4"))) == 16
    assert Result.load(output_directory).frames.shape == (1, 16, 48, 64, 3)


@pytest.mark.slow
def test_unposed_result_gets_cameras_from_colmap(tmp_path, monkeypatch):
    frames = np.concatenate([render_preset(MOVES[0])[0][:0:-1], render_preset(MOVES[1])[0]])
    result = Result(frames[None], (), keyframes=(0, 10)).save(tmp_path / "result")
    monkeypatch.setattr(fitting, "CAPACITY_FACTOR", 1.02)  # so that the capacity has to grow
    options = ["--size", "48x64", "--steps", "120", "--hold-out", "4"]
    main(["reconstruct", str(result), "--out", str(tmp_path / "out"), *options])
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert record["poses"] == "COLMAP"
    assert record["held_out"]["psnr"] > 25


@pytest.mark.parametrize(
    ("cameras", "options", "message"),
    [
        ("pan-left", [], "stay in one place"),
        (None, [], "COLMAP registered 0 of its 4 frames"),
        ("truck-left", ["--hold-out", "1"], "hold_out must be 2 or more.* Change --hold-out"),
        ("truck-left", ["--steps", "0"], "steps must be from 1.* Change --steps"),
        ("truck-left", ["--size", "9000"], "from 16 to 2048 pixels"),
    ],
)
def test_invalid_input_is_rejected_without_output(tmp_path, cameras, options, message):
    blank = np.zeros((1, 4, 32, 32, 3), np.uint8)
    result = Result(blank, [preset(cameras, 4)]) if cameras else Result(blank, (), keyframes=(0, 3))
    result.save(tmp_path / "result")
    with pytest.raises(SystemExit, match=message):
        main(["reconstruct", str(tmp_path / "result"), "--out", str(tmp_path / "out"), *options])
    assert not (tmp_path / "out").exists()


def test_existing_output_is_not_overwritten(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "mine.png")
    with pytest.raises(SystemExit, match="already exists"):
        main(["reconstruct", "anything", "--out", str(tmp_path)])
