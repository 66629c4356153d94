"""What TensorBoard, a config's own metric writer and Weights & Biases receive."""

import io
import json
import math
from functools import partial

import numpy as np
import pytest
from PIL import Image

from cavia_jax import CaviaError
from cavia_jax.training import metrics
from cavia_jax.training.config import OptimizerConfig, ValidationConfig
from cavia_jax.training.loop import train
from cavia_jax.training.metric_writers import MetricWriter, WandbWriter
from tests.training import tiny, toy

VALIDATION = ValidationConfig(videos_every=3)


def test_tensorboard_gets_videos_and_config(tmp_path):
    toy.train(tmp_path, validation=VALIDATION, seed=7)
    (file,) = (tmp_path / "tensorboard").glob("events*")
    values = {(e.step, v.tag): v for e in tiny.read_events(file) for v in e.summary.value}
    assert json.loads(values[0, "config/text_summary"].tensor.string_val[0])["seed"] == 7
    assert [step for step, tag in values if tag == "samples/0"] == [0, 3, 6]
    gif = values[6, "samples/0"].image.encoded_image_string
    assert gif == (tmp_path / "samples/6/0/with_truth.gif").read_bytes()
    assert Image.open(io.BytesIO(gif)).n_frames == 2


def test_learning_rate_follows_schedule_and_waits_for_skipped_step(tmp_path):
    optimizer = OptimizerConfig(learning_rate=0.04, warmup_steps=4)
    toy.train(tmp_path, lambda step: math.nan if step == 3 else 1, optimizer=optimizer)
    rates = [row["learning_rate"] for row in tiny.read_metrics(tmp_path)]
    assert rates == pytest.approx([0.01, 0.02, 0.02, 0.03, 0.04, 0.04])


def test_writer_added_on_resume_gets_later_rows(tmp_path):
    calls = []

    class RecordingWriter(MetricWriter):
        def write_scalars(self, step, values):
            calls.append({"step": step, **values})

        def close(self):
            calls.append(self.initial_step)

    toy.train(tmp_path, steps=4)
    toy.train(tmp_path, metric_writer=RecordingWriter)
    assert calls == [*tiny.read_metrics(tmp_path)[4:], 4]


def test_unknown_writer_is_rejected_before_training(tmp_path):
    with pytest.raises(CaviaError, match="metric_writer must be"):
        train(tiny.make_config(metric_writer="mlflow"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_large_events_file_is_uploaded_once(bucket, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_EVENTS_BYTES", 1000)
    frames = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    writer = metrics.WorkdirWriter(bucket, 0)
    writer.write_video(1, "video", frames, 7)
    writer.upload()
    writer.write_scalars(2, {"loss": 1.0})
    writer.close()
    files = sorted((bucket / "tensorboard").iterdir())
    tags = [[v.tag for e in tiny.read_events(file) for v in e.summary.value] for file in files]
    assert tags == [["video"], ["loss"]]


def test_offline_wandb_run_gets_metrics_videos_and_config(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    logged = {}

    class InspectedWriter(WandbWriter):
        def close(self):
            run = wandb.run
            logged.update(loss=run.summary["loss"], seed=run.config["seed"], group=run.group)
            super().close()

    # conftest.py turns off the network and error reports; these stop the probes of the machine.
    settings = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info"), True)
    writer = partial(InspectedWriter, settings=settings)
    try:
        toy.train(tmp_path / "mine", metric_writer=writer, validation=VALIDATION, seed=7)
    finally:
        wandb.teardown()
    assert logged == {"loss": tiny.read_losses(tmp_path / "mine")[-1], "seed": 7, "group": "mine"}
    (run_directory,) = (tmp_path / "wandb").glob("offline-run-*")
    assert len(list(run_directory.rglob("*.gif"))) == 3
