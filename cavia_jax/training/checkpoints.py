"""Writes and restores Orbax checkpoints. A checkpoint's step is also its position in the data."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jaxtyping import Array, PyTree

from cavia_jax.errors import CaviaError
from cavia_jax.io import storage
from cavia_jax.io.outputs import get_absolute_path, rename_to_backup
from cavia_jax.training import multihost
from cavia_jax.training.config import RunConfig
from cavia_jax.training.step import TrainState
from cavia_jax.weights.checkpoint import CorruptCheckpointError, read_fields
from cavia_jax.weights.runs import list_checkpoint_steps, read_checkpoint_metadata

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@jax.jit
def compute_checksum(state: TrainState) -> Array:
    """Sums the bit patterns in `state`, whatever its sharding. Orbax does not detect bit rot."""
    words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(state))
    return jnp.stack([leaf.sum() for leaf in words]).sum()


def restore_newest(directory: Path, shapes: TrainState) -> TrainState | None:
    """Restores the newest intact checkpoint in `directory`, and renames newer corrupt ones.

    Args:
        directory: the workdir's directory of checkpoints.
        shapes: the abstract state, with the shardings to restore it into.

    Returns:
        The state, or None if no checkpoint was saved.

    Raises:
        CaviaError: if every checkpoint is corrupt.
    """
    steps = multihost.run_on_all_processes(list_checkpoint_steps, directory)
    errors_by_step: dict[int, str] = {}
    for step in reversed(steps):
        try:
            state = restore_checkpoint(directory / str(step), shapes)
        except CorruptCheckpointError as error:
            errors_by_step[step] = str(error)
            continue
        for corrupt_step, reason in errors_by_step.items():
            backup = multihost.run_on_process_zero(
                rename_to_backup, directory / str(corrupt_step), f"damaged-{corrupt_step}"
            )
            if backup:
                log.warning(
                    f"The checkpoint of step {corrupt_step} is corrupt, and is now {backup}. "
                    f"Going back to step {step} repeats {corrupt_step - step} steps. {reason}"
                )
        return state
    if errors_by_step:
        raise CaviaError(
            f"Every checkpoint is corrupt; move {directory} away to start again. "
            f"{errors_by_step[steps[-1]]}"
        )
    return None


def restore_checkpoint(directory: Path, shapes: TrainState) -> TrainState:
    """Restores the checkpoint in `directory` into the shardings of the abstract state `shapes`.

    Raises:
        CorruptCheckpointError: on every process, if any finds corruption. A storage error is
            raised as itself, since it says nothing about the files.
    """

    def try_read() -> tuple[str, dict[str, int], dict[str, PyTree]]:
        try:
            metadata = read_checkpoint_metadata(directory)
            is_supported = metadata.get("format_version", FORMAT_VERSION) <= FORMAT_VERSION
            return "", metadata, read_fields(directory, shapes._asdict()) if is_supported else {}
        except CaviaError as error:
            if storage.is_storage_error(error):
                raise
            return str(error), {}, {}

    local_error, metadata, fields = multihost.run_on_all_processes(try_read)
    if first_error := multihost.broadcast_first_message(local_error):
        raise CorruptCheckpointError(first_error)
    if not fields:
        raise CaviaError(f"{directory} is from a later release: upgrade cavia_jax.")
    state = TrainState(**fields)
    if "checksum" in metadata and metadata["checksum"] != int(compute_checksum(state)):
        raise CorruptCheckpointError(f"The tensors in {directory} do not match their checksum.")
    return state


class CheckpointWriter:
    """Writes checkpoints in the background, and deletes an old one only after a new one is done.

    It never deletes the multiples of `config.keep_every`, or `permanent_steps`.
    """

    def __init__(
        self, directory: Path, config: RunConfig, permanent_steps: Sequence[int] = ()
    ) -> None:
        self._directory = directory
        self._config = config
        self._last_save_time = time.monotonic()
        policies = [
            ocp.checkpoint_managers.LatestN(config.keep_checkpoints),
            ocp.checkpoint_managers.CustomSteps(permanent_steps),
        ]
        if config.keep_every:
            policies.append(ocp.checkpoint_managers.EveryNSteps(config.keep_every))
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.AnyPreservationPolicy(policies),
            cleanup_tmp_directories=True,
            lightweight_initialize=True,
        )
        with self._translate_errors():
            self._manager = ocp.CheckpointManager(get_absolute_path(directory), options=options)

    def is_due(self, step: int) -> bool:
        """Returns whether `step` is to be saved. Every process must call it.

        The processes compare their clocks only on the steps that are logged.
        """
        config = self._config
        intervals = (config.checkpoint_every, config.keep_every)
        if any(interval and step % interval == 0 for interval in intervals):
            return True
        if not config.checkpoint_minutes or step % config.log_every:
            return False
        is_overdue = time.monotonic() - self._last_save_time >= 60 * config.checkpoint_minutes
        return multihost.is_true_on_any_process(is_overdue)

    def save(self, step: int, state: TrainState) -> None:
        """Copies `state` off the devices, and starts to write it as the checkpoint of `step`."""
        metadata = {"format_version": FORMAT_VERSION, "checksum": int(compute_checksum(state))}
        with self._translate_errors():
            arguments = ocp.args.PyTreeSave(state._asdict())
            self._manager.save(step, args=arguments, force=True, custom_metadata=metadata)
        self._last_save_time = time.monotonic()

    def check_for_errors(self) -> None:
        """Raises CaviaError if a write in the background has failed."""
        with self._translate_errors():
            self._manager.check_for_errors()

    def close(self) -> None:
        """Waits for the last write to finish."""
        with self._translate_errors():
            self._manager.close()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise many types
            raise make_write_error(self._directory, "a checkpoint", error) from error


@contextlib.contextmanager
def translate_write_errors(checkpoint_directory: Path) -> Iterator[None]:
    """Raises an OSError from a write to the workdir on all processes, as `make_write_error`'s."""
    with multihost.propagate_errors():
        try:
            yield
        except OSError as error:
            raise make_write_error(checkpoint_directory, "to the workdir", error) from error


def make_write_error(checkpoint_directory: Path, target: str, error: Exception) -> CaviaError:
    """Returns the error for a failed write of `target`, which says how the run resumes."""
    cause = f"Could not write {target}: {storage.describe_root_cause(error)}"
    if storage.is_transient_error(error):
        return storage.StorageUnavailableError(f"{cause} The same command resumes.")
    last_step = max(list_checkpoint_steps(checkpoint_directory), default=0)
    return CaviaError(
        f"{cause} Is the disk full? Free some space and run the same command: "
        f"it resumes from step {last_step}."
    )
