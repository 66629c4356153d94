"""Averages the steps' metrics, and writes them to metrics.jsonl and to TensorBoard."""

import contextlib
import json
import logging
import math
import tempfile
import textwrap
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tqdm import tqdm

from cavia_jax.errors import CaviaError
from cavia_jax.io import storage
from cavia_jax.io.outputs import is_bucket_path, upload_directory, write_text_atomically
from cavia_jax.training.config import RunConfig
from cavia_jax.training.metric_writers import MetricWriter, encode_gif
from cavia_jax.training.step import Metrics
from cavia_jax.weights.runs import METRICS_FILENAME, TENSORBOARD_DIRECTORY

MAX_EVENTS_BYTES = 2**24  # in a bucket workdir, where every upload sends the whole file

log = logging.getLogger(__name__)


class MetricAccumulator:
    """Collects each step's metrics without waiting for the device, and shows the progress bar."""

    def __init__(self, config: RunConfig, initial_step: int, show_progress: bool) -> None:
        self._config = config
        self._pending_metrics: list[Metrics] = []
        self._ideal_seconds = 0.0
        self._consecutive_skips = 0
        self._max_consecutive_skips = 0
        self._progress_bar = tqdm(
            desc="Training",
            total=config.steps,
            initial=initial_step,
            unit="step",
            disable=not show_progress,
        )
        self._start_time = time.monotonic()

    def add(self, metrics: Metrics, ideal_step_seconds: float) -> None:
        """Queues one step's `metrics`, with the seconds that it would take at peak FLOP/s."""
        self._pending_metrics.append(metrics)
        self._ideal_seconds += ideal_step_seconds

    def flush(self, step: int) -> dict[str, float]:
        """Waits for the queued steps up to `step`, and returns their means and throughput."""
        step_metrics = jax.device_get(self._pending_metrics)
        elapsed_seconds = time.monotonic() - self._start_time
        finite_metrics = [metrics for metrics in step_metrics if not metrics["skipped"]]
        row = {}
        for name in dict.fromkeys(name for metrics in step_metrics for name in metrics):
            values = [metrics[name] for metrics in finite_metrics if name in metrics]
            row[name] = float(np.mean(values)) if values else math.nan
        row["skipped"] = len(step_metrics) - len(finite_metrics)
        row["samples_per_second"] = len(step_metrics) * self._config.batch_size / elapsed_seconds
        postfix = f"loss {row['loss']:.4f}, {row['samples_per_second']:.3g} samples/s"
        if self._ideal_seconds:
            row["mfu"] = self._ideal_seconds / elapsed_seconds
            postfix += f", MFU {row['mfu']:.0%}"
        self._progress_bar.set_postfix_str(postfix, refresh=False)
        self._progress_bar.update(len(step_metrics))

        for metrics in step_metrics:
            self._consecutive_skips = self._consecutive_skips + 1 if metrics["skipped"] else 0
            self._max_consecutive_skips = max(self._max_consecutive_skips, self._consecutive_skips)
        if row["skipped"]:
            log.warning(f"By step {step}: skipped {row['skipped']} steps that were not finite.")
        self._pending_metrics = []
        self._ideal_seconds = 0.0
        return row

    def reset_timer(self) -> None:
        """Starts the interval over which the next `flush` measures the throughput."""
        self._start_time = time.monotonic()

    def check_skipped_steps(self, step: int) -> None:
        """Raises CaviaError if `config.max_skipped` consecutive steps were not finite by `step`."""
        if self._max_consecutive_skips >= min(self._config.max_skipped, self._config.steps):
            raise CaviaError(
                f"Stopped at step {step}: {self._max_consecutive_skips} steps in a row were not "
                "finite. None of them reached the weights. Check the data, or try a lower "
                "learning rate."
            )

    def close(self) -> None:
        self._progress_bar.close()


class WorkdirWriter(MetricWriter):
    """Appends rows to metrics.jsonl, and those, the config and videos to TensorBoard's events.

    Objects in a bucket cannot be appended to, so for a bucket the files grow in a temporary
    directory, and are uploaded.

    Args:
        workdir: the run's directory.
        initial_step: the step that the run starts from. Later rows are dropped, to be repeated.
    """

    def __init__(self, workdir: Path, initial_step: int) -> None:
        super().__init__(workdir, initial_step)
        self._exit_stack = contextlib.ExitStack()
        self._local_directory = workdir
        if is_bucket_path(workdir):
            temporary_directory = self._exit_stack.enter_context(tempfile.TemporaryDirectory())
            self._local_directory = Path(temporary_directory)
        self._metrics_file = self._local_directory / METRICS_FILENAME
        rows = _read_rows(workdir / METRICS_FILENAME) if initial_step else ()
        lines = [f"{line}\n" for line, step in rows if step <= initial_step]
        write_text_atomically(self._metrics_file, "".join(lines))

        self.tensorboard_directory = self._local_directory / TENSORBOARD_DIRECTORY
        self.tensorboard_directory.mkdir(exist_ok=True)
        self._last_step = initial_step
        self._events = self._open_events()
        self._exit_stack.callback(lambda: self._events.close())
        # TensorBoard discards an earlier session's events from the step of this marker on.
        purge_step = initial_step + 1 if initial_step else 0
        self._events.write_event(Event(step=purge_step, session_log=SessionLog(status="START")))

    def write_config(self, config: Mapping[str, Any]) -> None:
        code_block = textwrap.indent(json.dumps(config, indent=2), "    ")  # in Markdown
        self._write_event(self.initial_step, summary.text("config", code_block))

    def write_video(self, step: int, name: str, frames: np.ndarray, fps: int) -> None:
        _, height, width, channel_count = frames.shape
        image = Summary.Image(
            height=height,
            width=width,
            colorspace=channel_count,
            encoded_image_string=encode_gif(frames, fps),  # TensorBoard plays it as an image
        )
        self._write_event(step, Summary(value=[Summary.Value(tag=name, image=image)]))

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Appends the `values` of `step`. In metrics.jsonl, non-finite ones become null."""
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._metrics_file.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write_event(step, Summary(value=scalars))

    def _open_events(self) -> EventsWriter:
        # SummaryWriter's thread would hang the run on a full disk, where EventsWriter raises.
        return EventsWriter(str(self.tensorboard_directory / "events"), f".{self._last_step}")

    def _write_event(self, step: int, values: Summary) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, summary=values))
        self._events.flush()
        self._last_step = step

    def upload(self) -> None:
        """Copies the files to a bucket workdir. A failure only warns, as later uploads retry."""
        if not is_bucket_path(self.workdir):
            return
        (events_file,) = self.tensorboard_directory.glob("events*")
        try:
            for file in (self._metrics_file, events_file):
                destination = self.workdir / file.relative_to(self._local_directory).as_posix()
                destination.write_bytes(file.read_bytes())
        except Exception as error:
            if not storage.is_storage_error(error):
                raise
            cause = storage.describe_root_cause(error)
            log.warning(f"The logs were not uploaded this time: {cause}")
            return
        if events_file.stat().st_size > MAX_EVENTS_BYTES:
            self._events.close()
            events_file.unlink()
            self._events = self._open_events()

    def close(self) -> None:
        """Closes the files, and uploads them and any profile to a bucket workdir."""
        with self._exit_stack:
            if is_bucket_path(self.workdir):
                upload_directory(self._local_directory, self.workdir)


def _read_rows(metrics_file: Path) -> Iterator[tuple[str, int]]:
    """Yields each complete line of `metrics_file` with its step."""
    if not metrics_file.exists():
        return
    for line in metrics_file.read_bytes().decode(errors="ignore").splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # truncated by a kill
            yield line, json.loads(line)["step"]
