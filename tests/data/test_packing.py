import dataclasses

import numpy as np
import pytest
from PIL import Image

from cavia_jax.cameras import Cameras
from cavia_jax.data.clip import Clip, View
from cavia_jax.data.packing import Packer, Strides, get_view_indices
from cavia_jax.data.record import to_records
from cavia_jax.errors import CaviaError
from tests.data.footage import make_indexed_clip, read_frame_indices

SIZE = (16, 16)


def make_record(clip):
    [record] = to_records(clip, "clip", SIZE, 1000)
    return record


def assert_cameras_match_frames(sample, record):
    """Checks that the cameras of `sample` are those of its frames, and returns their indices."""
    frame_indices = read_frame_indices(sample["frames"])
    poses = record.cameras.camera_to_world[frame_indices]
    expected = np.linalg.inv(poses[0, 0]) @ poses
    expected[..., :3, 3] /= np.linalg.norm(expected[..., :3, 3], axis=-1).max()
    np.testing.assert_allclose(sample["camera_to_world"], expected, atol=1e-5)
    np.testing.assert_allclose(
        sample["intrinsics"], record.cameras.intrinsics[frame_indices], atol=1e-6
    )
    assert (sample["frames"][:, 0] == sample["frames"][0, 0]).all()
    assert (sample["camera_to_world"][:, 0] == np.eye(4)).all()
    distances = np.linalg.norm(sample["camera_to_world"][..., :3, 3], axis=-1)
    assert distances.max() == pytest.approx(1)
    return frame_indices


def test_two_view_indices_match_paper():
    np.testing.assert_array_equal(get_view_indices(2, 14), [range(13, -1, -1), range(13, 27)])


@pytest.mark.parametrize(("views", "frames"), [(1, 5), (2, 4), (3, 3), (4, 3), (5, 2)])
def test_static_clips_use_every_stride_and_direction(views, frames):
    record, rng, signed_strides = (
        make_record(make_indexed_clip(70)),
        np.random.default_rng(views),
        set(),
    )
    for _ in range(100):
        frame_indices = assert_cameras_match_frames(
            Packer(views, frames, SIZE)(record, rng), record
        )
        sequence = np.unique(frame_indices)
        [stride] = set(np.diff(sequence))
        assert len(sequence) == (frames - 1) * views + 1
        assert (np.diff(np.abs(frame_indices - frame_indices[0, 0])) > 0).all()
        signed_strides.add(stride * np.sign(frame_indices[-1, 1] - frame_indices[-1, 0]))
    assert signed_strides == set(range(-8, 9)) - {0}


def test_only_fitting_strides_are_sampled_and_cover_all_frames():
    record, rng = make_record(make_indexed_clip(20)), np.random.default_rng(0)
    sequences = [
        np.unique(Packer(2, 4, SIZE).sample_frame_indices(record, rng)) for _ in range(200)
    ]
    assert {sequence[1] - sequence[0] for sequence in sequences} == {1, 2, 3}
    assert set(np.concatenate(sequences)) == set(range(20))
    with pytest.raises(CaviaError, match="cannot give"):
        Packer(2, 4, SIZE, Strides(static=(4, 8)))(record, rng)


def test_monocular_clips_run_forwards():
    record, rng = make_record(make_indexed_clip(20, "monocular")), np.random.default_rng(0)
    frame_indices = [
        assert_cameras_match_frames(Packer(1, 4, SIZE)(record, rng), record) for _ in range(20)
    ]
    assert {tuple(np.diff(sequence[0])) for sequence in frame_indices} == {(1, 1, 1), (2, 2, 2)}


def test_dynamic_views_stay_synchronized():
    record = make_record(make_indexed_clip(6, "dynamic", 3))
    rng = np.random.default_rng(0)
    pairs = set()
    for _ in range(40):
        view, time = np.divmod(
            assert_cameras_match_frames(Packer(2, 4, SIZE)(record, rng), record), 6
        )
        assert (time == np.arange(4)).all()
        assert (view[:, 1:] == view[:, 1:2]).all()
        pairs.add(tuple(view[:, 1]))
    assert pairs == {(a, b) for a in range(3) for b in range(3) if a != b}


def test_sample_is_invariant_to_world_scale_and_offset():
    record = make_record(make_indexed_clip(7))
    poses = record.cameras.scaled(100).camera_to_world
    poses[:, :3, 3] += 6e6
    transformed = dataclasses.replace(record, cameras=Cameras(poses, record.cameras.intrinsics))
    expected, actual = (
        Packer(2, 4, SIZE)(r, np.random.default_rng(0)) for r in (record, transformed)
    )
    np.testing.assert_allclose(expected["camera_to_world"], actual["camera_to_world"], atol=1e-6)


def test_transparent_sample_has_one_random_background():
    pixels = np.zeros((*SIZE, 4), np.uint8)
    pixels[:8] = 200, 100, 0, 255
    clip = Clip([View([Image.fromarray(pixels)] * 7, make_indexed_clip(7).views[0].cameras)])
    record, rng, colors = make_record(clip), np.random.default_rng(0), set()
    for _ in range(5):
        frames = Packer(2, 4, SIZE)(record, rng)["frames"]
        assert (frames[:, :, :8] == [200, 100, 0]).all()
        [color] = np.unique(frames[:, :, 8:].reshape(-1, 3), axis=0)
        colors.add(tuple(color))
    assert len(colors) == 5


def test_unused_frames_are_not_decoded():
    record, packer = make_record(make_indexed_clip(60)), Packer(2, 4, SIZE)
    frame_indices = packer.sample_frame_indices(record, np.random.default_rng(0))
    frames = [
        frame if i in frame_indices else b"no picture" for i, frame in enumerate(record.frames)
    ]
    sample = packer(dataclasses.replace(record, frames=frames), np.random.default_rng(0))
    np.testing.assert_array_equal(read_frame_indices(sample["frames"]), frame_indices)


def test_smaller_size_crops_intrinsics():
    record = make_record(make_indexed_clip(7))
    sample = Packer(2, 4, (4, 8))(record, np.random.default_rng(0))
    stored = record.cameras.intrinsics[read_frame_indices(sample["frames"])]
    assert sample["frames"].shape == (2, 4, 4, 8, 3)
    np.testing.assert_allclose(sample["intrinsics"][..., 1, 1], 2 * stored[..., 1, 1], rtol=1e-6)
