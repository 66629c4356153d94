import numpy as np
import pytest

from cavia_jax.data.mixture import make_stream_schedule
from cavia_jax.errors import CaviaError
from cavia_jax.keyframes.streams import open_streams
from tests.keyframes import tiny


@pytest.fixture
def streams(data_dir):
    def open_test_streams(sources, **keys):
        keys = {f"interpolation.{key}": value for key, value in keys.items()}
        return open_streams(tiny.make_config(keys, data_dir=data_dir, sources=sources))

    return open_test_streams


def get_frame_strides(batch):
    frames = np.concatenate([batch["keyframes"], batch["between"]], axis=2)[:, 0]
    numbers, indices = np.rint(frames.mean((2, 3, 4)) / 2), batch["indices"][:, 0]
    strides = (numbers[:, 1:] - numbers[:, :1]) / indices[:, 1:]
    assert (strides == strides[:, :1]).all()
    return strides[:, 0]


def test_samples_have_fifteen_frames_per_gap(streams):
    actual = streams("long", keyframes=(2, 5))
    assert [stream.weight for stream in actual] == [0.25] * 4
    for count, stream in enumerate(actual, 2):
        batch = stream.get_batch(np.arange(12))
        assert batch["keyframes"].shape == (12, 1, count, 16, 16, 3)
        assert batch["indices"][0, 0, :count].tolist() == list(range(0, 16 * count, 16))
        assert sorted(batch["indices"][0, 0]) == list(range(16 * (count - 1) + 1))
        assert set(get_frame_strides(batch)) == {-1, 1}


def test_strides_are_limited_by_clip_length(streams):
    pairs, triples = streams("long", keyframes=(2, 3), strides=(1, 6))
    assert set(np.abs(get_frame_strides(pairs.get_batch(np.arange(60))))) == {1, 2, 3, 4, 5, 6}
    assert set(np.abs(get_frame_strides(triples.get_batch(np.arange(30))))) == {1, 2, 3}


def test_thinned_samples_keep_true_frame_indices(streams):
    complete, thinned = streams("long", thinned_share=0.75, thinned_frames=2)
    assert (complete.weight, thinned.weight) == (0.25, 0.75)
    batch = thinned.get_batch(np.arange(60))
    assert set(batch["indices"][:, 0, 2:].flat) == set(range(1, 16))
    assert set(get_frame_strides(batch)) == {-1, 1}


def test_source_keeps_its_weight_with_short_clips(streams):
    weights = [stream.weight for stream in streams("mixed", keyframes=(2, 5))]
    assert weights == pytest.approx([2 / 3, 1 / 3])


def test_photo_samples_have_distinct_photos_with_masks(streams):
    batch = streams("photos")[0].get_batch(np.arange(30))
    indices = np.rint(batch["photos"][:, 0].mean((2, 3, 4)) / 2)
    assert {len(set(row)) for row in indices} == {3}
    assert set(indices[:, -1]) == set(range(5))
    np.testing.assert_array_equal((~batch["masks"][:, 0, :, :, 0]).sum(-1), 2 * indices)


def test_objectives_alternate(streams):
    schedule = make_stream_schedule(streams("long,photos"))
    assert [schedule[step][0] for step in range(6)] == [0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("source", "keys", "advice"),
    [
        ("short", {}, "16 frames of the 17 needed"),
        ("photos-few", {}, "the 3 photos"),
        ("synthetic-static", {"strides": (5, 5)}, "65 frames of the 81 needed"),
        ("synthetic-dynamic", {}, "synthetic-static and synthetic-photos"),
    ],
)
def test_unusable_source_error_names_cause(streams, source, keys, advice):
    with pytest.raises(CaviaError, match=advice):
        streams(source, **keys)


@pytest.mark.slow
def test_synthetic_samples_depend_only_on_index_and_split():
    for train, test in zip(
        *(open_streams(tiny.make_config(), s) for s in ("train", "test")), strict=True
    ):
        first, shifted = train.get_batch(np.arange(8)), train.get_batch(np.arange(8) + 4)
        name = "photos" if "photos" in first else "between"
        np.testing.assert_array_equal(first[name][4:], shifted[name][:4])
        assert np.mean(first[name] != test.get_batch(np.arange(8))[name]) > 0.9
        if name == "photos":
            assert 0.5 < first["masks"].mean() < 0.99
