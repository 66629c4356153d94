import json
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cavia_jax.cli import main
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.store import Store
from tests.data import layouts
from tests.data.footage import make_indexed_clip, make_scenes, render_room


def run_cli(*arguments):
    main([str(word) for word in arguments])


def test_build_then_show(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layouts.write_dl3dv(render_room(frames=5), tmp_path / "download")
    (tmp_path / "dl3dv-samples.png").write_text("mine")
    run_cli("data", "build", "dl3dv", "download", "--out", "data/dl3dv", "--size", "144x192")
    run_cli("data", "show", "data/dl3dv", "--frames", 2)
    printed = capsys.readouterr().out
    assert "train: 1 static clip of 5 frames" in printed
    assert "long enough for 2 frames in 2 views: 1" in printed
    assert float(re.findall(r"error: ([\d.]+) px", printed)[-1]) < 0.5
    assert (tmp_path / "dl3dv-samples.png").read_text() == "mine"
    assert np.std(Image.open(tmp_path / "dl3dv-samples-2.png")) > 20


def test_single_view_clips_are_reported_as_one_view(tmp_path, capsys):
    clips = make_scenes(make_indexed_clip(4, "monocular"))
    build_store(clips, tmp_path / "set", BuildSettings(size=(16, 16)))
    run_cli("data", "show", tmp_path / "set", "--frames", 2, "--out", tmp_path / "shown.png")
    assert "in 1 view (they train nothing across views): 1" in capsys.readouterr().out


def test_frames_are_enlarged_only_on_request(tmp_path):
    layouts.write_dl3dv(render_room(frames=2, width=48, height=27), tmp_path / "download")
    arguments = [
        "data",
        "build",
        "dl3dv",
        tmp_path / "download",
        "--out",
        tmp_path / "set",
        "--size",
    ]
    with pytest.raises(SystemExit, match=r"27x48 is too small for 28x28\. Lower --size"):
        run_cli(*arguments, 28)
    run_cli(*arguments, 28, "--enlarge")
    assert Store.open(tmp_path / "set").size == (28, 28)


def test_inverted_poses_need_trust_flag_and_fail_in_show(tmp_path):
    footage = render_room(frames=3)
    layouts.write_wildrgbd(footage.with_poses(np.linalg.inv(footage.poses)), tmp_path / "download")
    arguments = ["data", "build", "wildrgbd", tmp_path / "download", "--out", tmp_path / "set"]
    with pytest.raises(SystemExit, match=r"look inverted.*--trust-cameras"):
        run_cli(*arguments, "--size", 240)
    assert not (tmp_path / "set").exists()
    run_cli(*arguments, "--size", 240, "--trust-cameras")
    with pytest.raises(SystemExit, match="look inverted"):
        run_cli("data", "show", tmp_path / "set", "--out", tmp_path / "picture.png")
    assert (tmp_path / "picture.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build re10k nowhere --out set", "nowhere is not a directory"),
        ("build re10k . --out set", "no re10k scenes"),
        ("build re10k . --out gs://bucket/set", "mounted bucket"),
        ("build re10k . --out set --size 9000", "up to 2048"),
        ("build re10k . --out set --test-fraction 5", "from 0 to 1"),
        ("show set", "No data set at set"),
    ],
)
def test_invalid_arguments_write_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run_cli("data", *arguments.split())
    assert not any(tmp_path.iterdir())


def test_chunks_are_built_without_pytorch_or_tensorflow(tmp_path):
    layouts.write_pixelsplat(render_room(frames=2), tmp_path)
    code = (
        "import sys; from cavia_jax.cli import main; main(sys.argv[1:]);"
        "assert not {'torch', 'tensorflow'} & set(sys.modules)"
    )
    arguments = ["data", "build", "pixelsplat", tmp_path, "--out", tmp_path / "set", "--size", "64"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert json.loads((tmp_path / "set/index.json").read_text())["train"][0][0] == "train/0a"


@pytest.mark.slow
def test_training_runs_on_three_built_sets(tmp_path):
    weights = {"dl3dv": 0.5, "mvimgnet": 0.3, "wildrgbd": 0.2}
    for name in weights:
        layouts.LAYOUTS[name][1](
            render_room(frames=8, width=64, height=48), tmp_path / "download" / name
        )
        source = tmp_path / "download" / name
        run_cli("data", "build", name, source, "--out", tmp_path / name, "--size", 16)
    keys = [f"--config.data_dir={tmp_path}", f"--config.sources={weights}", "--config.batch_size=8"]
    run_cli("train", "--config=smoke", "--workdir", tmp_path / "run", *keys, "--config.steps=40")
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if "loss" in row]
    assert losses[-1] < losses[0]
