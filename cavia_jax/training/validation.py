"""Losses and sample videos on held-out data, with the same samples and noise every time."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from cavia_jax import runtime
from cavia_jax.data.clip import Batch
from cavia_jax.data.loader import load_batch
from cavia_jax.data.mixture import Stream, make_stream_schedule
from cavia_jax.io import media
from cavia_jax.io.outputs import create_output_directory, remove_directory
from cavia_jax.models.codec import Params
from cavia_jax.sampling.result import RECORD_FILENAME, Result
from cavia_jax.training import multihost
from cavia_jax.training.experiment import Experiment
from cavia_jax.weights import lora
from cavia_jax.weights.runs import SAMPLES_DIRECTORY

IndexedBatch = tuple[np.ndarray, Batch]  # the samples' indices, which seed their noise

log = logging.getLogger(__name__)


class Video(NamedTuple):
    """A sample's tiled views, above the true ones if those are known."""

    frames: np.ndarray  # uint8 [F, H, W, 3]
    fps: int


@dataclasses.dataclass
class LogEntry:
    """What a run logs for one step."""

    scalars: dict[str, float] = dataclasses.field(default_factory=dict)
    videos: dict[str, Video] = dataclasses.field(default_factory=dict)


def measure_motion(videos: np.ndarray) -> float:
    """Returns the mean frame-to-frame pixel change, from 0 to 1, of uint8 [..., F, H, W, 3]."""
    changes = np.abs(np.diff(videos.astype(np.float32), axis=-4))
    return float(changes.mean() / 255) if changes.size else 0.0


class Validator:
    """Validates a run. It loads its data on construction, so that errors show before step 1."""

    def __init__(self, experiment: Experiment, mesh: Mesh, workdir: Path) -> None:
        self._experiment = experiment
        self._config = experiment.config.validation
        self._mesh = mesh
        self._workdir = workdir
        self._batches: list[IndexedBatch] = []
        self._wrong_camera_batches: list[IndexedBatch] = []  # with other samples' cameras
        if self._config.every or self._config.videos_every:
            streams = _open_validation_streams(experiment)
            if self._config.every:
                self._load_loss_batches(streams)
            if self._config.videos_every:
                preview_batch = experiment.get_preview_batch(streams, self._config.videos)
                self._preview_batch = jax.device_get(preview_batch)
        self._jitted_losses = jax.jit(
            self._compute_batch_losses, compiler_options=runtime.get_compiler_options()
        )

    def is_due(self, step: int) -> bool:
        """Returns whether losses or sample videos are due at `step`."""
        intervals = (self._config.every, self._config.videos_every)
        return any(self._is_scheduled(step, interval) for interval in intervals)

    def run_due_validation(self, step: int, params: Params, frozen: Params) -> LogEntry:
        """Returns what is due at `step`, for the trainable `params` and `frozen`."""
        entry = LogEntry()
        if self._is_scheduled(step, self._config.every):
            entry.scalars = self._compute_loss_scores(params, frozen)
        if self._is_scheduled(step, self._config.videos_every):
            self._add_videos(entry, step, params, frozen)
        return entry

    def run_initial_validation(self, step: int, params: Params, frozen: Params) -> LogEntry:
        """Returns all that is enabled at `step`, so that a lack of memory shows before training."""
        entry = LogEntry()
        if self._config.every:
            log.info("Validating the weights that the run starts with.")
            entry.scalars = scores = self._compute_loss_scores(params, frozen)
            log.info(f"The validation loss at step {step} is {scores['validation_loss']:.4f}.")
        if self._config.videos_every:
            log.info(f"Sampling into {self._workdir / SAMPLES_DIRECTORY / str(step)}.")
            self._add_videos(entry, step, params, frozen)
        return entry

    def _is_scheduled(self, step: int, interval: int) -> bool:
        """Returns whether `interval` is enabled, and `step` is a multiple of it or the last."""
        return interval > 0 and (step % interval == 0 or step == self._experiment.config.steps)

    def _load_loss_batches(self, streams: list[Stream]) -> None:
        """Loads the first batches of `streams`, each also with the next batch's cameras."""
        run_config = self._experiment.config
        batch_size = run_config.samples_per_pass
        batch_count = self._config.batches * run_config.accumulation
        camera_keys = self._experiment.get_camera_keys()
        for stream_index, batch_index in _schedule_loss_batches(streams, batch_count):
            sample_indices = batch_index * batch_size + np.arange(batch_size)
            batch = load_batch(streams[stream_index], sample_indices, self._mesh)
            self._batches.append((sample_indices, batch))
            if camera_keys:
                next_batch = load_batch(
                    streams[stream_index], sample_indices + batch_size, self._mesh
                )
                wrong_cameras = {key: next_batch[key] for key in camera_keys}
                self._wrong_camera_batches.append((sample_indices, batch | wrong_cameras))

    def _compute_loss_scores(self, params: Params, frozen: Params) -> dict[str, float]:
        """Returns `validation_loss` and `camera_gap`, averaged and at each noise level."""

        def compute_mean_losses(batches: list[IndexedBatch]) -> np.ndarray:
            with jax.set_mesh(self._mesh):
                losses = [self._jitted_losses(params, frozen, *batch) for batch in batches]
            return np.mean(jax.device_get(losses), axis=0)

        def label_by_sigma(name: str, values: np.ndarray) -> dict[str, float]:
            names = (f"{name}_{sigma:g}" for sigma in self._config.sigmas)
            return {name: float(values.mean()), **dict(zip(names, values.tolist(), strict=True))}

        losses = compute_mean_losses(self._batches)
        scores = label_by_sigma("validation_loss", losses)
        if self._wrong_camera_batches:  # the gap is 0 for a model that ignores its cameras
            wrong_camera_losses = compute_mean_losses(self._wrong_camera_batches)
            scores |= label_by_sigma("camera_gap", wrong_camera_losses / losses - 1)
        return scores

    def _add_videos(self, entry: LogEntry, step: int, params: Params, frozen: Params) -> None:
        """Saves the sample videos of `step`, and adds them and their motion to `entry`."""
        weights = lora.merge_params(params, frozen)
        previews = self._experiment.preview(weights, self._preview_batch, self._mesh)
        step_directory = self._workdir / SAMPLES_DIRECTORY / str(step)
        for index, (result, true_frames) in enumerate(previews):
            directory = step_directory / str(index)
            multihost.run_on_process_zero(_save_sample, result, true_frames, directory)
            comparison = _stack_with_truth(result, true_frames)
            entry.videos[f"{SAMPLES_DIRECTORY}/{index}"] = Video(comparison, result.fps)
        videos = np.stack([result.frames for result, _ in previews])
        true_videos = np.stack([true_frames for _, true_frames in previews])
        entry.scalars["sample_motion"] = measure_motion(videos)
        if true_videos.shape == videos.shape:  # cached latents come without their frames
            entry.scalars["true_motion"] = measure_motion(true_videos)

    def _compute_batch_losses(
        self, params: Params, frozen: Params, sample_indices: Array, batch: Batch
    ) -> Array:
        """Returns the experiment's loss on `batch` at each validation σ, without dropout."""
        config = self._experiment.config.without_dropout()
        experiment = dataclasses.replace(self._experiment, config=config)
        weights = lora.merge_params(params, frozen)
        example = experiment.prepare(frozen, batch, jax.vmap(jax.random.key)(sample_indices))

        def compute_loss(sigma: Array) -> Array:
            fixed_sigma_example = example._replace(sigma=jnp.full(len(sample_indices), sigma))
            return experiment.loss(weights, fixed_sigma_example)[0]

        return jax.lax.map(compute_loss, jnp.array(self._config.sigmas, jnp.float32))


def _schedule_loss_batches(streams: list[Stream], batch_count: int) -> list[tuple[int, int]]:
    """Returns the schedule's first `batch_count` entries, and one for each shape that they miss."""
    entries = list(make_stream_schedule(streams)[:batch_count])
    for index, stream in sorted(enumerate(streams), key=lambda item: -item[1].weight):
        if all(streams[scheduled].shape_name != stream.shape_name for scheduled, _ in entries):
            entries.append((index, 0))
    return entries


def _open_validation_streams(experiment: Experiment) -> list[Stream]:
    """Returns the test streams or, with a warning if there are none, the training streams."""
    if streams := experiment.streams("test"):
        return streams
    log.warning("No source has test clips, so validation uses training clips.")
    return experiment.streams("train")


def _stack_with_truth(result: Result, true_frames: np.ndarray) -> np.ndarray:
    """Returns the grid of `result`, above that of `true_frames` if those have the same shape."""
    if true_frames.shape != result.frames.shape:
        return result.grid()
    true_grid = dataclasses.replace(result, frames=true_frames).grid()
    return np.concatenate([result.grid(), true_grid], axis=1)


def _save_sample(result: Result, true_frames: np.ndarray, directory: Path) -> None:
    """Saves `result`, with a GIF of it above `true_frames`, unless `directory` has it already."""
    if (directory / RECORD_FILENAME).exists():
        return
    remove_directory(directory)  # an interrupted upload may have left part of it
    with create_output_directory(directory) as output_directory:
        result.save(output_directory)
        if true_frames.shape == result.frames.shape:
            comparison = _stack_with_truth(result, true_frames)
            media.write_gif(output_directory / "with_truth.gif", comparison, result.fps)
