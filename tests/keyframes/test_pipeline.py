"""The mesh, callback and memory check that `Interpolator` shares with `Pipeline`."""

import jax
import numpy as np
import pytest

from cavia_jax import Cancelled, CaviaError, Interpolator
from cavia_jax.keyframes import generation
from cavia_jax.keyframes.model import KeyframeModel
from cavia_jax.keyframes.model_config import KeyframeConfig
from cavia_jax.sampling import memory
from cavia_jax.sharding import MeshConfig
from tests.keyframes import tiny

PHOTOS = tiny.sample_pixels(3)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A model that takes two keyframes at a time, so that three photos make two chunks."""
    return tiny.write_model(tmp_path_factory.mktemp("model"), **{"sampling.steps": 2})


@pytest.fixture(scope="module")
def expected_frames(model_directory):
    return Interpolator.load(model_directory)(PHOTOS).frames


def test_mesh_gives_same_video(model_directory, expected_frames):
    interpolator = Interpolator.load(model_directory, mesh=MeshConfig(fsdp=4))
    assert not all(leaf.is_fully_replicated for leaf in jax.tree.leaves(interpolator.params))
    np.testing.assert_allclose(interpolator(PHOTOS).frames, expected_frames.astype(int), atol=1)


def test_callback_and_progress_count_steps_across_chunks(model_directory, expected_frames):
    steps, progress = [], []
    result = Interpolator.load(model_directory)(
        PHOTOS, callback=steps.append, progress=lambda *counts: progress.append(counts)
    )
    assert [(step.done, step.total) for step in steps] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert progress == [(1, 4), (2, 4), (3, 4), (4, 4)]
    np.testing.assert_array_equal(result.frames, expected_frames)
    np.testing.assert_array_equal(steps[1].frames(), expected_frames[:, :17])
    np.testing.assert_array_equal(steps[3].frames(), expected_frames[:, 16:])
    assert (steps[0].frames() != steps[1].frames()).any()


def test_cancel_reports_steps_of_whole_video(model_directory):
    with pytest.raises(Cancelled, match="after 3 of 4"):
        Interpolator.load(model_directory)(PHOTOS, callback=lambda s: s.done == 3 and s.cancel())


def test_low_memory_gives_same_video(model_directory, expected_frames):
    interpolator = Interpolator.load(model_directory, low_memory=True)
    np.testing.assert_array_equal(interpolator(PHOTOS).frames, expected_frames)
    assert interpolator._weights.count_evicted_bytes()


def test_oversized_request_is_refused_before_sampling(model_directory, monkeypatch):
    interpolator = Interpolator.load(model_directory)
    monkeypatch.setattr(memory, "get_available_memory_bytes", lambda: 1000)
    monkeypatch.setattr(generation, "encode_conditions", None)
    with pytest.raises(CaviaError, match=r"17 frames at 16×16 need about .* fewer photos"):
        interpolator(PHOTOS)


@pytest.mark.slow
def test_memory_bound_exceeds_traced_estimate_at_full_size():
    config = KeyframeConfig()
    traced_bytes = generation.estimate_activation_bytes(KeyframeModel(config), 65, True)
    bound = generation.bound_activation_bytes(config, 65)
    assert max(traced_bytes.values()) < bound < 20 * max(traced_bytes.values())
