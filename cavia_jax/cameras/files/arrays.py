"""Loads NumPy files without unpickling."""

from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.cameras.files.text import MAX_BYTES
from cavia_jax.errors import CaviaError


def load_arrays(file: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of a .npz `file` up to `MAX_BYTES`, by name.

    A pickled member is returned as an empty array. A .npy file's array has the empty name.
    """
    try:
        loaded = np.load(file, mmap_mode="r")
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            member_names = (
                member.filename for member in loaded.zip.infolist() if member.file_size <= MAX_BYTES
            )
            return {name.removesuffix(".npy"): _load_member(loaded, name) for name in member_names}
    except Exception as error:  # zipfile and NumPy raise many types for a corrupt file
        reason = getattr(error, "strerror", None) or "it is corrupt, or holds more than numbers"
        raise CaviaError(f"Cannot read {file} as NumPy's arrays: {reason}.") from error


def _load_member(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    try:
        return archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return np.empty(0)


def to_numeric_array(value: Any) -> np.ndarray | None:
    """Returns `value` as a non-empty array of real numbers, or None if it is anything else."""
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "fiu" and array.size else None
