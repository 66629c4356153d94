"""Resuming, stopping and failing, on a model small enough to run dozens of times."""

import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from cavia_jax import sharding
from cavia_jax.errors import CaviaError
from cavia_jax.io import lock
from cavia_jax.training import checkpoints, hardware
from cavia_jax.training.config import OptimizerConfig, ValidationConfig
from cavia_jax.training.runner import PreemptedError
from cavia_jax.weights.runs import list_checkpoint_steps
from tests.training import toy
from tests.training.tiny import read_events, read_losses, read_metrics


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    return workdir, toy.train(workdir)


@pytest.fixture
def at_step_4(reference_run, tmp_path):
    """The workdir of a run that was killed before its last checkpoint."""
    workdir = shutil.copytree(reference_run[0], tmp_path / "run")
    for directory in ("model", "checkpoints/6"):
        shutil.rmtree(workdir / directory)
    return workdir


def read_state_fields(checkpoint):
    mesh = sharding.make_mesh(sharding.MeshConfig(), jax.devices()[:1])
    return checkpoints.read_fields(checkpoint, toy.Toy(toy.CONFIG).get_state_shapes(mesh)._asdict())


def assert_matches_reference_run(workdir, reference_run):
    np.testing.assert_array_equal(toy.train(workdir), reference_run[1])
    assert read_losses(workdir) == read_losses(reference_run[0])


def test_killed_run_resumes_and_removes_partial_files(at_step_4, reference_run):
    with (at_step_4 / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    leftovers = [
        at_step_4 / "checkpoints/6.orbax-checkpoint-tmp",
        at_step_4 / ".model.partial-01234567",
    ]
    for directory in leftovers:
        directory.mkdir()
        (directory / "weights").touch()
    assert_matches_reference_run(at_step_4, reference_run)
    assert not any(directory.exists() for directory in leftovers)


def test_resume_on_other_layout_reads_same_samples(at_step_4, reference_run):
    kernel = toy.train(at_step_4, devices=4, accumulation=2)
    np.testing.assert_allclose(read_losses(at_step_4), read_losses(reference_run[0]), rtol=1e-5)
    np.testing.assert_allclose(kernel, reference_run[1], atol=1e-5)


def test_longer_run_keeps_earlier_model_and_newest_checkpoints(tmp_path):
    earlier = toy.train(tmp_path, steps=2)
    toy.train(tmp_path, keep_checkpoints=2)
    np.testing.assert_array_equal(toy.read_kernel(tmp_path / "model-2"), earlier)
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [4, 6]


def test_keep_every_checkpoints_are_not_deleted(tmp_path):
    toy.train(tmp_path, steps=8, keep_checkpoints=2, keep_every=3)
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [3, 6, 8]


def test_permanent_checkpoints_survive_resumes_without_keep_every(tmp_path):
    toy.train(tmp_path, steps=7, keep_checkpoints=2, keep_every=3)
    toy.train(tmp_path, steps=10, keep_checkpoints=2)
    toy.train(tmp_path, steps=14, keep_checkpoints=2)
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [3, 6, 12, 14]


def test_checkpoint_minutes_saves_slow_steps(tmp_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def advance_clock(step):
        now[0] = 240 * (step - 1)
        return 1.0

    toy.train(tmp_path, advance_clock, steps=8, checkpoint_every=100)
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [4, 7, 8]


def test_resume_from_allows_new_learning_rate_or_seed(reference_run, tmp_path):
    checkpoint, expected_losses = (
        str(reference_run[0] / "checkpoints/4"),
        read_losses(reference_run[0])[4:],
    )
    np.testing.assert_array_equal(
        toy.train(tmp_path / "same", resume_from=checkpoint), reference_run[1]
    )
    assert read_losses(tmp_path / "same") == expected_losses

    zero_rate_optimizer = OptimizerConfig(learning_rate=0.0, warmup_steps=1)
    toy.train(tmp_path / "rate", resume_from=checkpoint, optimizer=zero_rate_optimizer)
    before, after = (
        read_state_fields(Path(checkpoint)),
        read_state_fields(tmp_path / "rate/checkpoints/6"),
    )
    np.testing.assert_equal(*jax.device_get((before["params"], after["params"])))
    toy.train(tmp_path / "seed", resume_from=checkpoint, seed=1)
    assert (
        expected_losses[0]
        != read_losses(tmp_path / "seed")[0]
        == pytest.approx(expected_losses[0], rel=0.2)
    )
    assert list_checkpoint_steps(reference_run[0] / "checkpoints") == [2, 4, 6]


@pytest.mark.parametrize(
    ("step", "keys", "advice"),
    [
        (3, {}, "one of 2, 4, 6"),
        (4, {"steps": 3}, "past config.steps"),
        (4, {"optimizer": OptimizerConfig("muon")}, "another optimizer.name"),
    ],
)
def test_invalid_resume_from_is_refused(reference_run, tmp_path, step, keys, advice):
    with pytest.raises(CaviaError, match=advice):
        toy.train(tmp_path, resume_from=str(reference_run[0] / f"checkpoints/{step}"), **keys)


def test_only_extending_finished_run_needs_checkpoints(reference_run, tmp_path):
    workdir = shutil.copytree(reference_run[0], tmp_path / "run")
    with pytest.raises(CaviaError, match="at step 6 already"):
        toy.train(workdir, steps=3)
    shutil.rmtree(workdir / "checkpoints")
    assert_matches_reference_run(workdir, reference_run)
    with pytest.raises(CaviaError, match="no checkpoint to resume from"):
        toy.train(workdir, steps=8)


def find_largest_file(directory):
    return max(filter(os.path.isfile, directory.rglob("*")), key=os.path.getsize)


def truncate_largest_file(directory):
    os.truncate(find_largest_file(directory), 100)


def flip_one_bit(directory):
    data = bytearray(find_largest_file(directory).read_bytes())
    data[len(data) // 2] ^= 1
    find_largest_file(directory).write_bytes(data)


def corrupt_metadata(directory):
    (directory / "_CHECKPOINT_METADATA").write_text("{")


def delete_arrays(directory):
    shutil.rmtree(directory / "default")


@pytest.mark.parametrize(
    "damage", [truncate_largest_file, flip_one_bit, corrupt_metadata, delete_arrays]
)
def test_corrupt_checkpoint_falls_back_to_previous(at_step_4, reference_run, damage, caplog):
    damage(at_step_4 / "checkpoints/4")
    assert_matches_reference_run(at_step_4, reference_run)
    assert "step 4 is corrupt" in caplog.text
    assert "repeats 2 steps" in caplog.text
    assert (at_step_4 / "checkpoints/damaged-4").is_dir()


def test_all_corrupt_checkpoints_leave_workdir_unchanged(at_step_4):
    for step in ("2", "4"):
        truncate_largest_file(at_step_4 / "checkpoints" / step)
    with pytest.raises(CaviaError, match="Every checkpoint is corrupt"):
        toy.train(at_step_4)
    assert list_checkpoint_steps(at_step_4 / "checkpoints") == [2, 4]
    assert len(read_metrics(at_step_4)) == 6


def test_newer_checkpoint_format_is_not_treated_as_corrupt(at_step_4):
    file = at_step_4 / "checkpoints/4/_CHECKPOINT_METADATA"
    metadata = json.loads(file.read_text())
    metadata["custom_metadata"]["format_version"] += 1
    file.write_text(json.dumps(metadata))
    with pytest.raises(CaviaError, match="upgrade"):
        toy.train(at_step_4)


def test_full_disk_during_model_write_resumes(tmp_path, limit_file_size):
    kernel = toy.train(tmp_path, steps=2)
    shutil.rmtree(tmp_path / "model")
    with limit_file_size(100_000), pytest.raises(CaviaError, match=r"disk full\?.* from step 2"):
        toy.train(tmp_path, steps=2)
    np.testing.assert_array_equal(toy.train(tmp_path, steps=2), kernel)


def test_full_disk_loses_only_unsaved_steps(at_step_4, reference_run, limit_file_size):
    with (
        limit_file_size(100_000),  # the logs fit, and a kernel does not
        pytest.raises(CaviaError, match=r"Is the disk full\?.* from step 4"),
    ):
        toy.train(at_step_4, keep_checkpoints=2)
    assert list_checkpoint_steps(at_step_4 / "checkpoints") == [2, 4]
    assert_matches_reference_run(at_step_4, reference_run)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_current_step(tmp_path, reference_run, number):
    def signal_at_3(step):
        if step == 3:
            signal.raise_signal(number)
        return 1.0

    handler = signal.getsignal(number)
    with pytest.raises(PreemptedError, match="step 3"):
        toy.train(tmp_path, signal_at_3)
    assert list_checkpoint_steps(tmp_path / "checkpoints") == [2, 3]
    assert signal.getsignal(number) is handler
    assert_matches_reference_run(tmp_path, reference_run)


def test_non_finite_step_changes_only_step_count(tmp_path):
    toy.train(tmp_path, lambda step: np.nan if step == 3 else 1.0, steps=4, checkpoint_every=1)
    before, after = (read_state_fields(tmp_path / "checkpoints" / step) for step in "23")
    assert (before.pop("step"), after.pop("step")) == (2, 3)
    jax.tree.map(np.testing.assert_array_equal, before, after)
    assert [row["skipped"] for row in read_metrics(tmp_path)] == [0, 0, 1, 0]
    assert read_losses(tmp_path)[2] is None


def test_repeated_non_finite_steps_stop_run(tmp_path):
    with pytest.raises(CaviaError, match="step 5: 3 steps in a row"):
        toy.train(tmp_path, lambda step: np.inf if step > 2 else 1.0, max_skipped=3)
    assert not (tmp_path / "model").exists()


def test_ema_of_short_run_is_near_final_weights(reference_run, tmp_path):
    optimizer = OptimizerConfig(**vars(toy.CONFIG.optimizer) | {"ema_decay": 0.0})
    last = toy.train(tmp_path, optimizer=optimizer)
    lag, update_norm = (np.linalg.norm(last - x) for x in (reference_run[1], np.eye(toy.WIDTH)))
    assert 0 < lag < 0.2 * update_norm


def test_changed_config_is_refused_with_its_key(at_step_4):
    before = (at_step_4 / "config.json").read_text()
    optimizer = OptimizerConfig(learning_rate=0.5, warmup_steps=1)
    with pytest.raises(CaviaError, match=r"optimizer.learning_rate=0.01, not 0.5"):
        toy.train(at_step_4, optimizer=optimizer)
    assert (at_step_4 / "config.json").read_text() == before


def test_workdir_without_checkpoint_accepts_changed_config(tmp_path, reference_run):
    with pytest.raises(CaviaError, match="not finite"):
        toy.train(tmp_path, lambda step: np.nan, max_skipped=1, seed=1)
    assert_matches_reference_run(tmp_path, reference_run)


def test_non_empty_directory_is_not_used_as_workdir(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CaviaError, match="not an empty directory"):
        toy.train(tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_locked_workdir_is_refused_until_released(tmp_path, reference_run):
    with lock.lock_directory(tmp_path), pytest.raises(CaviaError, match="in use"):
        toy.train(tmp_path)
    assert_matches_reference_run(tmp_path, reference_run)


def test_indivisible_batch_is_refused_before_writing(tmp_path):
    with pytest.raises(CaviaError, match="multiple of 16"):
        toy.train(tmp_path / "run", devices=8, accumulation=2)
    assert not (tmp_path / "run").exists()


def test_validation_and_profiling_do_not_change_training(tmp_path, reference_run, monkeypatch):
    monkeypatch.setitem(hardware.CHIPS, "cpu", hardware.Chip("cpu", 1, flops=1e9))
    validation = ValidationConfig(every=4, videos_every=3)
    kernel = toy.train(tmp_path, log_every=2, validation=validation, profile_at=2)
    np.testing.assert_array_equal(kernel, reference_run[1])

    logged = {row["step"]: row for row in read_metrics(tmp_path)}
    assert list(logged) == [0, 2, 3, 4, 6]
    assert logged[2]["loss"] == pytest.approx(np.mean(read_losses(reference_run[0])[:2]))
    assert [step for step, row in logged.items() if "validation_loss" in row] == [0, 4, 6]
    assert [step for step, row in logged.items() if "sample_motion" in row] == [0, 3, 6]
    flops_per_sample = 3 * 2 * toy.WIDTH**2
    assert logged[2]["mfu"] == pytest.approx(
        logged[2]["samples_per_second"] * flops_per_sample / 1e9
    )

    (file,) = (tmp_path / "tensorboard").glob("events*")
    scalars = {(e.step, v.tag): v.simple_value for e in read_events(file) for v in e.summary.value}
    assert scalars[6, "validation_loss"] == pytest.approx(logged[6]["validation_loss"])
    assert list((tmp_path / "tensorboard").rglob("*.xplane.pb"))
