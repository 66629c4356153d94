"""Reads tensors from an Orbax checkpoint."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from cavia_jax.errors import CaviaError
from cavia_jax.io.outputs import get_absolute_path
from cavia_jax.io.storage import describe_root_cause, is_storage_error, with_retries


class CorruptCheckpointError(CaviaError):
    """A checkpoint's files are incomplete or unreadable, for a reason other than storage."""


@with_retries
def read_shapes(directory: Path) -> dict[str, PyTree]:
    """Returns the shapes and dtypes of the checkpoint in `directory`, by TrainState field."""
    with _open_checkpoint(directory) as (handler, path):
        tree = handler.metadata(path).tree
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


@with_retries
def read_fields(directory: Path, shapes: dict[str, PyTree]) -> dict[str, PyTree]:
    """Restores the fields in `shapes` from the checkpoint in `directory`, with their shardings."""
    restore_args = ocp.checkpoint_utils.construct_restore_args(shapes)
    request = ocp.args.PyTreeRestore(shapes, restore_args=restore_args, partial_restore=True)
    with _open_checkpoint(directory) as (handler, path):
        fields = handler.restore(path, args=request)
    if not all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(fields)):
        raise CorruptCheckpointError(f"{directory} lacks some of the model's tensors.")
    return fields


@contextlib.contextmanager
def _open_checkpoint(directory: Path) -> Iterator[tuple[ocp.PyTreeCheckpointHandler, epath.Path]]:
    """Yields an Orbax handler and the path to give it, and translates errors to CaviaError."""
    try:
        # The bare handler waits for no other process, so one can fail without hanging the rest.
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            yield handler, epath.Path(get_absolute_path(directory)) / "default"
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise  # a device or memory error does not mean that the files are corrupt
    except Exception as error:  # Orbax and TensorStore raise many exception types
        error_type = CaviaError if is_storage_error(error) else CorruptCheckpointError
        raise error_type(f"Cannot read {directory}: {describe_root_cause(error)}") from error
