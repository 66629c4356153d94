"""The interface of a metric writer, and the writer for Weights & Biases."""

import io
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.errors import CaviaError, require_extra
from cavia_jax.io import media


class MetricWriter:
    """Receives what a run logs, on process 0. A subclass overrides the methods that it needs.

    Args:
        workdir: the run's directory, local or gs://.
        initial_step: the step that this session starts from. An earlier session may have logged
            later steps, which are now repeated.
    """

    def __init__(self, workdir: Path, initial_step: int) -> None:
        self.workdir = workdir
        self.initial_step = initial_step

    def write_config(self, config: Mapping[str, Any]) -> None:
        """Records the run's `config`, as nested JSON values. It is called once, first."""

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Records the `values` of `step`: one row of metrics.jsonl, which may hold NaN."""

    def write_video(self, step: int, name: str, frames: np.ndarray, fps: int) -> None:
        """Records the sample video `name`, uint8 `frames` [F, H, W, 3], before `step`'s scalars."""

    def close(self) -> None:
        """Ends the session, also after an error or a preemption."""


class WandbWriter(MetricWriter):
    """Logs to Weights & Biases. Each session is a W&B run, in a group named after the workdir.

    Args:
        workdir, initial_step: as for `MetricWriter`.
        options: arguments of `wandb.init`, which also reads its WANDB_* environment variables.
    """

    def __init__(self, workdir: Path, initial_step: int, **options: Any) -> None:
        import wandb

        super().__init__(workdir, initial_step)
        # W&B drops the steps that a resumed session repeats, unless it is a run of its own.
        defaults: dict[str, Any] = {
            "project": os.environ.get("WANDB_PROJECT", "cavia"),
            "group": os.environ.get("WANDB_RUN_GROUP", workdir.name),
            "name": os.environ.get("WANDB_NAME", f"{workdir.name}-from-{initial_step}"),
        }
        try:
            self._run = wandb.init(**defaults | options)
        except wandb.Error as error:
            raise CaviaError(
                f"Weights & Biases did not start: {error}",
                hint="Run `wandb login`, or set WANDB_MODE=offline.",
            ) from error

    def write_config(self, config: Mapping[str, Any]) -> None:
        self._run.config.update(dict(config), allow_val_change=True)

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def write_video(self, step: int, name: str, frames: np.ndarray, fps: int) -> None:
        import wandb

        video = wandb.Video(io.BytesIO(encode_gif(frames, fps)), format="gif")
        self._run.log({name: video}, step=step, commit=False)  # the step's scalars follow

    def close(self) -> None:
        self._run.finish()


MetricWriterFactory = Callable[[Path, int], MetricWriter]


def resolve_metric_writer(value: Any) -> MetricWriterFactory:
    """Returns the factory that `value`, a `config.metric_writer`, stands for.

    Raises:
        CaviaError: if `value` is invalid, or its writer needs an extra that is not installed.
    """
    if value is None:
        return MetricWriter  # which records nothing
    factory = WandbWriter if value == "wandb" else value
    if not callable(factory):
        raise CaviaError(
            f'config.metric_writer must be "wandb" or a subclass of MetricWriter, not {value!r}.'
        )
    if getattr(factory, "func", factory) is WandbWriter:  # unwraps a partial
        require_extra("wandb", "wandb")
    return factory


def encode_gif(frames: np.ndarray, fps: int) -> bytes:
    """Returns the uint8 `frames` [F, H, W, 3] as a looping GIF at about `fps`."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "video.gif"
        media.write_gif(file, frames, fps)
        return file.read_bytes()
