"""The layout of a training workdir: config.json, checkpoints/, metrics.jsonl and model/."""

from pathlib import Path
from typing import Any

from cavia_jax.errors import CaviaError
from cavia_jax.io.json_files import read_json, read_versioned_json
from cavia_jax.io.outputs import get_absolute_path, is_bucket_path, resolve_path
from cavia_jax.weights.folder import MANIFEST_FILENAME
from cavia_jax.weights.model_classes import CUSTOM_CLASS_FORMAT_VERSION

CONFIG_FILENAME = "config.json"
METRICS_FILENAME = "metrics.jsonl"
CHECKPOINTS_DIRECTORY = "checkpoints"
MODEL_DIRECTORY = "model"
SAMPLES_DIRECTORY = "samples"
TENSORBOARD_DIRECTORY = "tensorboard"
FORMAT_VERSION = 1  # of a run of the stock model class


def read_run_record(workdir: Path) -> dict[str, Any]:
    """Reads config.json in `workdir`, which holds the run's "config" and its "model" config."""
    file = workdir / CONFIG_FILENAME
    return read_versioned_json(file, CUSTOM_CLASS_FORMAT_VERSION, keys=("config", "model"))


def read_checkpoint_metadata(directory: Path) -> dict[str, int]:
    """Reads the "format_version" and "checksum" of the checkpoint in `directory`, if it has any."""
    return read_json(directory / "_CHECKPOINT_METADATA").get("custom_metadata") or {}


def list_checkpoint_steps(directory: Path) -> list[int]:
    """Returns the steps of the complete checkpoints in `directory`, in ascending order.

    Orbax commits a checkpoint by renaming it or, in a bucket, by writing a marker file.
    """
    if is_bucket_path(directory):
        names = [marker.parent.name for marker in directory.glob("*/commit_success.txt")]
    else:
        names = [path.name for path in directory.glob("*")]
    return sorted(int(name) for name in names if name.isdigit())


def locate_checkpoint(path: Path) -> tuple[Path, int] | None:
    """Returns the workdir and step of `path`, or None if it is outside any workdir's checkpoints/.

    Raises CaviaError if it is in there, but is no complete checkpoint.
    """
    absolute_path = resolve_path(get_absolute_path(path))
    for directory in (absolute_path.parent, absolute_path):
        if (
            directory.name == CHECKPOINTS_DIRECTORY
            and (directory.parent / CONFIG_FILENAME).exists()
        ):
            steps = list(map(str, list_checkpoint_steps(directory)))
            if absolute_path.name not in steps:
                raise CaviaError(
                    f"{path} is not a complete checkpoint. "
                    f"The run has these steps: {', '.join(steps) or 'none'}."
                )
            return directory.parent, int(absolute_path.name)
    return None


def get_unexported_step(workdir: Path) -> int:
    """Returns the latest checkpoint's step if it is newer than `workdir`/model, or else 0."""
    latest_step = max(list_checkpoint_steps(workdir / CHECKPOINTS_DIRECTORY), default=0)
    manifest_file = workdir / MODEL_DIRECTORY / MANIFEST_FILENAME
    exported_step = 0
    if manifest_file.exists():
        exported_step = read_json(manifest_file).get("origin", {}).get("step", 0)
    return latest_step if latest_step > exported_step else 0
