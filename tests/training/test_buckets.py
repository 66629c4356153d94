"""gs:// paths, on a file system in memory. Checkpoints are not here: Orbax has its own client."""

import json

import numpy as np
import pytest

from cavia_jax.errors import CaviaError
from cavia_jax.io import lock, outputs
from cavia_jax.training.metrics import WorkdirWriter
from cavia_jax.weights.finding import open_start
from cavia_jax.weights.folder import ModelFolder, write_model
from cavia_jax.weights.runs import list_checkpoint_steps
from tests.training import tiny


def test_model_directory_round_trips_through_bucket_without_overwrite(bucket, pretrained_model):
    tensors = tiny.read_tensors(pretrained_model)
    write_model("gs://bucket/run/model", pretrained_model.config, tensors.items(), {})
    directory = open_start("gs://bucket/run").path
    assert outputs.get_absolute_path(directory) == "gs://bucket/run/model"
    np.testing.assert_equal(tiny.read_tensors(ModelFolder.open(directory)), tensors)
    with pytest.raises(CaviaError, match="already exists"):
        write_model(directory, pretrained_model.config, tensors.items(), {})


def test_failed_model_write_leaves_nothing_in_bucket(bucket, pretrained_model):
    with pytest.raises(CaviaError, match="missing"):
        write_model(
            bucket / "model",
            pretrained_model.config,
            list(tiny.read_tensors(pretrained_model).items())[1:],
            {},
        )
    assert not (bucket / "model").exists()


def test_resumed_metrics_replace_later_rows(bucket):
    for initial_step, loss in ((0, 1.0), (2, 0.5)):
        writer = WorkdirWriter(bucket, initial_step)
        for step in range(initial_step + 1, 5):
            writer.write_scalars(step, {"loss": loss})
        writer.close()
    rows = map(json.loads, (bucket / "metrics.jsonl").read_text().splitlines())
    assert [(row["step"], row["loss"]) for row in rows] == [(1, 1), (2, 1), (3, 0.5), (4, 0.5)]
    assert len(list((bucket / "tensorboard").iterdir())) == 2


def test_only_committed_checkpoints_are_listed(bucket):
    for name in ("10/commit_success.txt", "20/_CHECKPOINT_METADATA"):
        (bucket / name).write_text("")
    assert list_checkpoint_steps(bucket) == [10]


def test_bucket_lock_is_taken_only_after_heartbeat_stops(bucket, monkeypatch):
    file = bucket / lock.LOCK_FILENAME
    file.write_text("beat 1")
    monkeypatch.setattr(lock.time, "sleep", lambda _: file.write_text("beat 2"))
    with pytest.raises(CaviaError, match="in use"), lock.lock_directory(bucket):
        pass
    with lock.lock_directory(bucket):  # this time the file stays as it was
        assert file.read_text() != "beat 2"
    assert not file.exists()
