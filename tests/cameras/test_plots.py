"""Tests the camera plots and `cavia cameras`."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from cavia_jax import read_cameras
from cavia_jax.cameras.files import write_cameras
from cavia_jax.cameras.plots import build_path_geometries
from cavia_jax.cameras.presets import PRESETS, preset
from cavia_jax.cli import main
from cavia_jax.models.config import ModelConfig, Switches
from cavia_jax.multiview.request import make_request
from tests.cameras.geometry import assert_cameras_close, project_point, sample_path


@pytest.fixture(autouse=True)
def walk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return read_cameras(write_cameras(sample_path(0, frames=30), "walk.txt"))


def test_frustum_projects_to_image_corners(walk):
    right, ahead, up = build_path_geometries([walk])[0].frustums[7].T
    points = np.unique(np.stack([right, -up, ahead], axis=1), axis=0)
    points = points[np.linalg.norm(points - walk.positions[7], axis=1) > 1e-9]
    projected = {tuple(project_point(walk[7], point)[0].round(6)) for point in points}
    assert projected == {(0, 0), (1, 0), (1, 1), (0, 1), (0.5, -0.25)}


def test_plot_and_model_get_same_poses(monkeypatch):
    figures, views = [], ["walk.txt", "orbit-left:40+pedestal-up"]
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    main(["cameras", *views, "--scale", "0.5", "--out", "plot.png"])
    tracks = [line for line in figures[0].axes[0].lines if line.get_gid() == "track"]

    config, image = ModelConfig(switches=Switches(plucker=True)), np.zeros((8, 8), np.uint8)
    request = make_request(config, image, views, scale=0.5, size=(64, 64))
    for track, cameras in zip(tracks, request.cameras, strict=True):
        right, ahead, up = track.get_data_3d()
        np.testing.assert_allclose(np.stack([right, -up, ahead], axis=1), cameras.positions)


@pytest.mark.parametrize(
    ("name", "start"), [("a/b.png", b"\x89PNG"), ("b.svg", b"<?xml"), ("b.PDF", b"%PDF")]
)
def test_extension_selects_plot_format(name, start, tmp_path):
    (tmp_path / "walk.txt").rename("_$\\oops$.txt")
    main(["cameras", "static", "_$\\oops$.txt", "--out", name])
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize("name", ["copy.txt", "copy.json", "copy"])
def test_conversion_preserves_poses(name, walk):
    main(["cameras", "walk.txt", "--out", name])
    assert_cameras_close(read_cameras(name), walk, 1e-3)


def test_preset_can_be_saved():
    main(["cameras", "spiral,zoom-in", "--frames", "9", "--out", "spiral.txt"])
    assert_cameras_close(read_cameras("spiral.txt"), preset("spiral,zoom-in", 9), 1e-6)


def test_list_shows_every_preset(capsys):
    main(["cameras", "--list"])
    assert set(PRESETS) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("static", "--out"),
        ("static --out mine.png", "already exists"),
        ("static --out walk.txt", "already exists"),
        ("static --out new.gif", "--out is a plot"),
        ("static pan --out new.txt", "holds one path"),
        ("static --frames 0 --out new.png", "--frames must be"),
        ("static --scale nan --out new.png", "--scale must be"),
        ("gone.txt --out new.png", "does not exist"),
        ("pan-lift --out new.png", "Did you mean pan-left"),
    ],
)
def test_invalid_arguments_write_nothing(arguments, message, tmp_path):
    (tmp_path / "mine.png").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match=message):
        main(["cameras", *arguments.split()])
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
