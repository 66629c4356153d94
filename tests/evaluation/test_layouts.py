"""Tests reading the same videos and cameras from the layouts of different programs."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cavia_jax import CaviaError, Result
from cavia_jax.cameras.files import write_cameras
from cavia_jax.cameras.presets import preset
from cavia_jax.evaluation import videos
from cavia_jax.evaluation.layouts import find_results
from cavia_jax.evaluation.samples import pair_with_references
from cavia_jax.io import media
from tests.cameras.geometry import assert_cameras_close

SIZE = (16, 32)
CAMERAS = [preset(move, 11).cropped(SIZE) for move in ("orbit-left", "dolly-in")]
FRAMES = np.broadcast_to(np.uint8(10 * np.arange(22)).reshape(2, 11, 1, 1, 1), (2, 11, *SIZE, 3))


def write_files(directory, files):
    """Writes `files`, a dict of file name to view index or text. The name selects the format."""
    for name, view in files.items():
        file = directory / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(view, str):
            file.write_text(view)
        elif "{}" in name:
            for index, frame in enumerate(FRAMES[view]):
                Image.fromarray(frame).save(directory / name.format(index))
        elif file.suffix.lower() in (".mp4", ".gif"):
            (media.write_gif if file.suffix == ".gif" else media.write_video)(file, FRAMES[view], 7)
        elif file.suffix == ".png":
            Image.new("RGB", (5, 5)).save(file)
        else:
            write_cameras(CAMERAS[view], file, SIZE)
    return directory


@pytest.mark.parametrize(
    "files",
    [
        {"out.MP4": 0, "out.gif": 1, "walk.txt": 0, "prompt.txt": "a room", "._out.mp4": ""},
        {"sample.gif": 0, "Poses.TXT": 0, "config.json": "{}"},
        {"frame_{}.JPG": 0, "input.png": 0, "transforms.json": 0},
        {"frames/{}.png": 0, "video.mp4": 1, "sparse/0": 0},
        {"images/0000{}.png": 0, "camera.txt": 0, "depth/{}.png": 1},
        {"view_0.mp4": 0, "view_1.mp4": 1, "grid.mp4": 1, "view_0.txt": 0, "view_1.json": 1},
        {"cam9/{}.png": 0, "cam10/{}.png": 1, "cam9/pose.txt": 0, "cam10/pose.txt": 1},
    ],
    ids=lambda files: next(iter(files)),
)
def test_each_layout_gives_same_frames_and_cameras(tmp_path, files):
    directory = write_files(tmp_path / "run" / "room", files)
    assert find_results(directory) == find_results(directory.parent) == {"room": directory}
    loaded = videos.read_videos(directory)
    views = 2 if next(iter(files)).startswith(("view", "cam")) else 1
    np.testing.assert_allclose(loaded.frames.astype(int), FRAMES[:views], atol=3)
    for actual, expected in zip(loaded.cameras, CAMERAS[:views], strict=True):
        assert_cameras_close(actual, expected, 1e-6)


def test_unnumbered_videos_are_separate_results(tmp_path):
    write_files(tmp_path, {"a.mp4": 0, "a.txt": 0, "b.mp4": 1, "b.txt": 1, "more/c/x.mp4": 0})
    write_files(tmp_path, {"more/summary.mp4": 0, "more/notes.txt": "", "images/input_{}.png": 0})
    Result(FRAMES, CAMERAS).save(tmp_path / "more/ours")
    results = find_results(tmp_path)
    assert list(results) == ["a", "b", "more/c", "more/ours"]
    assert_cameras_close(videos.read_videos(results["b"]).cameras[0], CAMERAS[1], 1e-6)


def test_aspect_mismatch_requires_fit(tmp_path):
    write_files(tmp_path, {"video.mp4": 0})
    square = preset("orbit-left", 11)
    write_cameras(square, tmp_path / "camera.txt")
    with pytest.raises(CaviaError, match="--fit crop or --fit stretch"):
        videos.read_videos(tmp_path)
    assert_cameras_close(videos.read_videos(tmp_path, "crop").cameras[0], CAMERAS[0], 1e-6)
    assert_cameras_close(videos.read_videos(tmp_path, "stretch").cameras[0], square, 1e-6)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": "none"}, "holds no result"),
        ({"a.mp4": "not a video"}, "Cannot read the video"),
        ({"a.mp4": 0, "cameras.txt": "1 2 3"}, "cameras.txt, line 1"),
        ({"view_0.mp4": 0, "view_1.mp4": 1, "pose.txt": 0}, "each frame needs one camera"),
        ({"{}.png": 0, "11.png": 0}, "differ in size"),
    ],
)
def test_invalid_result_error_names_cause(tmp_path, files, message):
    with pytest.raises(CaviaError, match=message):
        videos.read_videos(*find_results(write_files(tmp_path, files)).values())


def test_video_over_frame_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "MAX_FRAMES", 10)
    with pytest.raises(CaviaError, match="over the limit of 10 frames"):
        videos.read_videos(write_files(tmp_path, {"a.mp4": 0}))


def test_references_are_paired_by_name(tmp_path):
    generated = write_files(tmp_path / "made", {"a/x.mp4": 0, "b/x.mp4": 1})
    references = write_files(tmp_path / "real", {"b.mp4": 1, "a.mp4": 0, "c.mp4": 0})
    pairs = pair_with_references([generated, generated / "a"], references)
    assert pairs == {generated / "a": references / "a.mp4", generated / "b": references / "b.mp4"}
    (references / "b.mp4").unlink()
    with pytest.raises(CaviaError, match="no reference named b"):
        pair_with_references([generated], references)


def test_search_skips_reconstructions_and_evaluation_outputs(tmp_path):
    for name in ("room", "room-3d", "q.work/results/a", "q.work/references/a"):
        Result(FRAMES, CAMERAS).save(tmp_path / name)
    (tmp_path / "room-3d/splat.ply").touch()
    (tmp_path / "q.work/measurements").mkdir()
    assert list(find_results(tmp_path)) == ["room"]
    assert list(find_results(tmp_path / "q.work")) == ["results/a"]
    assert list(find_results(tmp_path / "q.work/references")) == ["a"]
    assert list(find_results(tmp_path / "room-3d")) == ["room-3d"]


def test_different_first_cameras_require_same_first_frame(tmp_path):
    cameras = [CAMERAS[0], CAMERAS[1][::-1]]
    assert (
        len(videos.read_videos(Result(FRAMES[[0, 0]], cameras).save(tmp_path / "a")).cameras) == 2
    )
    with pytest.raises(CaviaError, match="must share their first frame"):
        videos.read_videos(Result(FRAMES, cameras).save(tmp_path / "rig"))


def test_colon_in_video_name_is_not_a_url_scheme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        videos.read_videos(write_files(Path(), {"T12:30.mp4": 0}) / "T12:30.mp4").frames.shape[1]
        == 11
    )


def test_only_malformed_camera_files_raise(tmp_path):
    write_files(tmp_path, {"view_0.mp4": 0})
    (tmp_path / "prompt.txt").write_text("3 cats on a sofa")
    (tmp_path / "scores.json").write_text('{"psnr": [1, 2, 3, 4, 5, 6, 7, 8], "frames": 8}')
    np.save(tmp_path / "depth.npy", np.ones((11, 32, 32)))
    assert not videos.read_videos(tmp_path).cameras
    (tmp_path / "walk.txt").write_text("0 0.5 1 0.5 0.5 0 0 1 0 0 0 0 1 0")
    with pytest.raises(CaviaError, match=r"walk\.txt, line 1: 14 values"):
        videos.read_videos(tmp_path)
