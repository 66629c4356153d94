"""Transient storage errors, corrupt clips, and data sets that change during a run."""

import dataclasses
import errno
import shutil
import threading
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from array_record.python.array_record_data_source import ArrayRecordDataSource
from gcsfs.retry import HttpError

from cavia_jax.cli import main
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.packing import Strides
from cavia_jax.data.store import Store
from cavia_jax.data.streams import DataConfig, open_streams
from cavia_jax.errors import CaviaError
from cavia_jax.io import lock, storage
from cavia_jax.io.fingerprint import is_same_content
from cavia_jax.training import metrics
from cavia_jax.training.loop import run_experiment
from cavia_jax.weights.runs import list_checkpoint_steps
from tests.data.footage import make_indexed_clip, make_scenes
from tests.training import toy
from tests.training.stores import corrupt_clip
from tests.training.tiny import read_losses

BACKEND_ERROR = HttpError({"code": 503, "message": "Backend Error"})
TRANSIENT_ERRORS = [
    BACKEND_ERROR,
    OSError(errno.EIO, "Input/output error"),
    ValueError("UNAVAILABLE: CURL error"),
]
PERMANENT_ERRORS = [
    HttpError({"code": 401, "message": "Anonymous caller"}),
    PermissionError(13, "Denied"),
]


def patch_to_fail(owner, name, error, times):
    """Patches a function to raise the first `times` times."""
    original, remaining_failures = getattr(owner, name), iter(range(times))

    def function(*args, **kwargs):
        if next(remaining_failures, None) is not None:
            raise error
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, function)


@pytest.fixture(scope="module")
def at_step_4(tmp_path_factory):
    toy.train(workdir := tmp_path_factory.mktemp("run"), steps=4)
    return workdir


@pytest.fixture
def workdir(at_step_4, tmp_path):
    return shutil.copytree(at_step_4, tmp_path / "run")


@pytest.mark.parametrize("error", TRANSIENT_ERRORS)
def test_checkpoint_read_retries_transient_error(workdir, error, caplog):
    with patch_to_fail(ocp.PyTreeCheckpointHandler, "restore", error, 3):
        toy.train(workdir)
    assert caplog.text.count("Trying again") == 3
    assert sorted(path.name for path in (workdir / "checkpoints").iterdir()) == ["2", "4", "6"]


@pytest.mark.parametrize("error", TRANSIENT_ERRORS + PERMANENT_ERRORS)
def test_storage_error_does_not_mark_checkpoint_corrupt(workdir, error):
    # After these failures, a wrong fallback to the previous checkpoint would succeed.
    attempt_count = 1 if error in PERMANENT_ERRORS else len(storage.RETRY_DELAYS_SECONDS) + 1
    failure_patch = patch_to_fail(ocp.PyTreeCheckpointHandler, "restore", error, attempt_count)
    with failure_patch, pytest.raises(CaviaError) as error_info:
        toy.train(workdir)
    assert isinstance(error_info.value, storage.StorageUnavailableError) == (
        error in TRANSIENT_ERRORS
    )
    assert list_checkpoint_steps(workdir / "checkpoints") == [2, 4]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (BACKEND_ERROR, 42),
        (TimeoutError("at a barrier"), 42),
        (OSError(errno.ENOSPC, "No space"), 1),
    ],
)
def test_only_transient_errors_exit_with_42(tmp_path, error, status):
    with (
        patch_to_fail(ocp.CheckpointManager, "save", error, 1),
        pytest.raises(SystemExit) as error_info,
    ):
        main(["train", f"--config={toy.__file__}", f"--workdir={tmp_path}"])
    assert (1 if isinstance(error_info.value.code, str) else error_info.value.code) == status


def test_checkpoint_is_saved_before_log_upload(tmp_path):
    with (
        patch_to_fail(metrics.WorkdirWriter, "upload", KeyboardInterrupt, 1),
        pytest.raises(KeyboardInterrupt),
    ):
        toy.train(tmp_path)
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [2]


def test_failed_log_upload_is_repeated_on_close(bucket):
    writer = metrics.WorkdirWriter(bucket, 0)
    writer.write_scalars(1, {"loss": 1.0})
    with patch_to_fail(type(bucket), "write_bytes", BACKEND_ERROR, 1):
        writer.upload()
    assert not (bucket / "metrics.jsonl").exists()
    writer.close()
    assert read_losses(bucket) == [1]


def test_heartbeat_survives_failed_writes(bucket, monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.001)
    heartbeat_written = threading.Event()
    with lock.lock_directory(bucket):
        monkeypatch.setattr(type(bucket), "write_text", lambda *_: heartbeat_written.set())
        with patch_to_fail(type(bucket), "write_text", BACKEND_ERROR, 3):
            heartbeat_written.clear()
            assert heartbeat_written.wait(60)


def build_test_store(directory, seed=0):
    """Builds four clips. `seed` changes the cameras, but not the index or the file sizes."""
    clips = (make_indexed_clip(5, tint=50 * n, seed=seed + n) for n in range(4))
    return build_store(make_scenes(*clips), directory, BuildSettings((16, 16), test_fraction=0))


@pytest.fixture(scope="module")
def intact_store(tmp_path_factory):
    return build_test_store(tmp_path_factory.mktemp("data") / "set")


@pytest.fixture
def store_copy(intact_store, tmp_path):
    return shutil.copytree(intact_store.path, tmp_path / "set")


def open_store_streams(directory):
    return open_streams(DataConfig(str(directory), {"set": 1}, 2, 2, (16, 16), Strides(), seed=0))


def read_poses(directory, sample_indices=range(12)):
    return open_store_streams(directory)[0].get_batch(np.array(sample_indices))["camera_to_world"]


def test_corrupt_clip_gets_deterministic_replacement(intact_store, store_copy, caplog):
    corrupt_clip(store_copy, 2)
    actual = read_poses(store_copy)
    assert caplog.text.count("Skipping 'scene2', clip 2") == 1
    # Once in each epoch.
    assert (actual != read_poses(intact_store.path)).any(axis=(1, 2, 3, 4)).sum() == 3
    np.testing.assert_array_equal(read_poses(store_copy, range(11, 5, -1)), actual[:5:-1])


def test_too_many_corrupt_clips_stop_run(store_copy):
    for clip_index in (1, 2):
        corrupt_clip(store_copy, clip_index)
    with pytest.raises(CaviaError, match=r"2 of the 4 clips .* at most 1%"):
        read_poses(store_copy)


def test_storage_error_never_skips_clip(intact_store):
    error, expected = RuntimeError("Retry policy exhausted"), read_poses(intact_store.path)
    with patch_to_fail(ArrayRecordDataSource, "__getitem__", error, 3):
        np.testing.assert_array_equal(read_poses(intact_store.path), expected)
    failure_patch = patch_to_fail(ArrayRecordDataSource, "__getitem__", error, 100)
    with failure_patch, pytest.raises(storage.StorageUnavailableError):
        read_poses(intact_store.path)


def test_store_open_retries_transient_error(intact_store):
    with patch_to_fail(type(intact_store.path), "read_bytes", BACKEND_ERROR, 2):
        assert Store.open(intact_store.path) == intact_store


def test_fingerprint_survives_identical_rebuild_and_corruption(intact_store, store_copy, tmp_path):
    expected = intact_store.get_fingerprint("train")
    assert build_test_store(tmp_path / "again").get_fingerprint("train") == expected
    corrupt_clip(store_copy, 2)
    assert is_same_content(expected, Store.open(store_copy).get_fingerprint("train"))


@pytest.mark.parametrize("steps", [2, 4], ids=["finished", "resumed"])
def test_rebuilt_store_is_refused(intact_store, store_copy, tmp_path, steps):
    class Stored(toy.Toy):
        def streams(self, split):
            [toy_stream], [stored] = super().streams(split), open_store_streams(store_copy)
            return [dataclasses.replace(stored, get_batch=toy_stream.get_batch, views=1)]

    def train(steps):
        experiment = Stored(dataclasses.replace(toy.CONFIG, steps=steps))
        run_experiment(experiment, tmp_path / "run", devices=jax.devices()[:1])

    train(2)
    shutil.rmtree(store_copy)
    assert build_test_store(store_copy, seed=9).shards == intact_store.shards
    with pytest.raises(CaviaError, match=r"(?s)other data than is now in set.*resume_from=.*/2$"):
        train(steps)
    assert list_checkpoint_steps(tmp_path / "run/checkpoints") == [2]
