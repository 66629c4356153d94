import numpy as np
import pytest

from cavia_jax import Cameras, Result
from cavia_jax.cameras.path import pinhole
from cavia_jax.errors import CaviaError

FRAMES = np.random.default_rng(0).integers(256, size=(2, 3, 16, 24, 3), dtype=np.uint8)


def make_sliding_cameras(step):
    poses = np.tile(np.eye(4), (3, 1, 1))
    poses[:, 0, 3] = step * np.arange(3)
    return Cameras(poses, np.tile(pinhole(0.8, 1.2, 0.5, 0.5), (3, 1, 1)))


def test_saved_result_round_trips(tmp_path):
    cameras = [make_sliding_cameras(1), make_sliding_cameras(-2)]
    loaded = Result.load(Result(FRAMES, cameras, 9, {"seed": 4}).save(tmp_path / "out"))
    np.testing.assert_array_equal(loaded.frames, FRAMES)
    assert (loaded.fps, loaded.record["seed"], loaded.keyframes) == (9, 4, ())
    for actual, expected in zip(loaded.cameras, cameras, strict=True):
        np.testing.assert_allclose(actual.camera_to_world, expected.camera_to_world)
        np.testing.assert_allclose(actual.intrinsics, expected.intrinsics)


def test_loaded_result_saves_complete_copy(tmp_path):
    rng = np.random.default_rng(1)
    depth, noise, edges = rng.random((16, 24)), rng.random((2, 3, 2, 3, 4)), rng.random((1, 1, 16))
    inputs = {"image": FRAMES[0, 0], "depth": depth, "noise": noise, "inputs": {"edges": edges}}
    original = Result(FRAMES, [make_sliding_cameras(1)] * 2, **inputs).save(tmp_path / "a")
    copy = Result.load(original).save(tmp_path / "b")
    original_files, copied_files = (
        {file.relative_to(root): file.read_bytes() for file in root.rglob("*.*")}
        for root in (original, copy)
    )
    assert original_files == copied_files
    assert {"input.png", "depth.npy", "noise.npy", "inputs.npz"} < set(map(str, copied_files))


def test_record_names_only_files_that_are_written(tmp_path):
    result = Result(FRAMES[:1], [make_sliding_cameras(1)], record={"fitted_image": "input.png"})
    assert "fitted_image" not in Result.load(result.save(tmp_path)).record


def test_unposed_result_has_keyframes_and_no_cameras(tmp_path):
    directory = Result(FRAMES[:1], [], keyframes=[0, 2]).save(tmp_path / "out")
    loaded = Result.load(directory)
    assert not (directory / "transforms.json").exists()
    assert (loaded.keyframes, loaded.cameras) == ((0, 2), [])
    with pytest.raises(CaviaError, match="from 0 to 2"):
        Result(FRAMES[:1], [], keyframes=[0, 3])


@pytest.mark.parametrize("lost", ["frames/view_1/001.png", "transforms.json", "run.json"])
def test_incomplete_result_directory_is_refused(tmp_path, lost):
    directory = Result(FRAMES, [make_sliding_cameras(1), make_sliding_cameras(2)]).save(
        tmp_path / "out"
    )
    (directory / lost).unlink()
    with pytest.raises(CaviaError, match="out"):
        Result.load(directory)


def test_record_is_uploaded_last(bucket, monkeypatch):
    names, copy = [], type(bucket).copy
    monkeypatch.setattr(
        type(bucket), "copy", lambda file, *a, **k: names.append(file.name) or copy(file, *a, **k)
    )
    Result(FRAMES[:1], [make_sliding_cameras(1)]).save(bucket / "out")
    assert "transforms.json" in names
    assert names[-1] == "run.json"
