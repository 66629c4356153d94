import json

import numpy as np
import pytest
from PIL import Image

from cavia_jax import Result
from cavia_jax.cameras.resolve import resolve_cameras
from cavia_jax.cli import main
from cavia_jax.multiview import demo


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_second_demo_uses_new_directory(toy_model, tmp_path, capsys):
    first, second = tmp_path / "out/demo", tmp_path / "out/demo-2"
    main(["demo", "--model", toy_model])
    before = {file: file.read_bytes() for file in first.rglob("*.*")}
    main(["demo", "--model", toy_model, "--seed", "1"])

    assert {file: file.read_bytes() for file in first.rglob("*.*")} == before
    assert "out/demo-2/demo.gif" in capsys.readouterr().out
    assert {"cameras.png", "view_0.mp4", "view_1.mp4"} <= {file.name for file in second.iterdir()}
    assert json.loads((second / "run.json").read_text())["seed"] == 1
    assert (second / "input.png").read_bytes() != before[first / "input.png"]
    with Image.open(second / "demo.gif") as gif:
        assert gif.n_frames == 3


def test_comparison_places_each_video_in_its_cell():
    views = ["pan-left", "static", "arc-up"]
    shades = np.arange(12, dtype=np.uint8).reshape(2, 3, 2)  # column, view, frame
    generated, true_frames = np.broadcast_to(shades[..., None, None, None], (2, 3, 2, 64, 64, 3))
    result = Result(generated, resolve_cameras(views, 2, (64, 64)), record={"cameras": views})
    video = demo.draw_comparison(result, true_frames)
    for column, view, frame in np.ndindex(shades.shape):
        top, left = demo.HEADING_PIXELS + (demo.TILE_PIXELS + demo.GAP_PIXELS) * np.array(
            [view, column]
        )
        tile = video[frame, top : top + demo.TILE_PIXELS, left : left + demo.TILE_PIXELS]
        assert np.all(tile == shades[column, view, frame])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out .", "not an empty directory"),
        ("--seed -1", "seed is an integer"),
        ("--model nowhere", "neither a model folder"),
        ("--camera orbit-lft", "Did you mean orbit-left"),
    ],
)
def test_bad_input_is_refused_without_output(arguments, message, toy_model, tmp_path):
    (tmp_path / "mine").touch()
    with pytest.raises(SystemExit, match=message):
        main(["demo", "--model", toy_model, *arguments.split()])
    assert [file.name for file in tmp_path.iterdir()] == ["mine"]
