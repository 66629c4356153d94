"""Reads checkpoint files one tensor at a time."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from cavia_jax.errors import CaviaError
from cavia_jax.io import torch_file

Shape = tuple[int, ...]

# Importing ml_dtypes registers bfloat16 with NumPy, but safetensors cannot return these two.
_FLOAT8_DTYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2}


@dataclass
class Tensors:
    """The shapes of a checkpoint's tensors by name, and a function that reads one by name."""

    shapes: dict[str, Shape]
    read: Callable[[str], np.ndarray]
    # tensors that are not weights, counted by reason
    skipped_counts: Counter[str] = field(default_factory=Counter)


class TensorFiles(Tensors):
    """The tensors of one or more safetensors files, read on demand."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = {}
        for file in files:
            handle = _open_safetensors(file)
            self._files.update(dict.fromkeys(handle.keys(), (file, handle)))
        shapes = {
            name: tuple(handle.get_slice(name).get_shape())
            for name, (_, handle) in self._files.items()
        }
        super().__init__(shapes, self._read_tensor)

    def _read_tensor(self, name: str) -> np.ndarray:
        file, handle = self._files[name]
        if (dtype := _FLOAT8_DTYPES.get(handle.get_slice(name).get_dtype())) is None:
            return handle.get_tensor(name)
        with file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start, stop = header[name]["data_offsets"]
            return np.fromfile(stream, dtype, stop - start, offset=start).reshape(self.shapes[name])


def save_tensors(
    tensors: dict[str, np.ndarray], file: Path, metadata: dict[str, str] | None = None
) -> None:
    """Writes `tensors` as the safetensors `file`. Raises OSError if that fails."""
    for name, value in tensors.items():  # in place, so that a network is never held twice
        tensors[name] = np.asarray(value, order="C")
    try:
        save_file(tensors, file, metadata)
    except SafetensorError as error:
        if match := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
        raise
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes its files private


def open_tensors(file: Path) -> Tensors:
    """Opens a safetensors or `torch.save` file, and reads only the names and shapes."""
    with file.open("rb") as stream:
        if file.suffix.lower() == ".safetensors" or stream.read(4) != b"PK\x03\x04":
            return TensorFiles([file])
    saved, archive = torch_file.load_torch_file(file)
    groups = saved if isinstance(saved, dict) else {}
    # A checkpoint is a state dict or contains several. Their keys, except "state_dict", become
    # prefixes of the tensor names.
    state_dicts = {
        f"{key}/".removeprefix("state_dict/"): state_dict for key, state_dict in groups.items()
    }
    lazy_tensors = {
        f"{prefix}{name}": value
        for prefix, state_dict in ({"": groups} | state_dicts).items()
        if isinstance(state_dict, dict)
        for name, value in state_dict.items()
        if isinstance(value, torch_file.LazyTensor)
    }
    storages = {name for name in archive.namelist() if name.split("/")[1:-1] == ["data"]}
    unused_storages = storages - {tensor.member for tensor in lazy_tensors.values()}
    return Tensors(
        {name: tensor.shape for name, tensor in lazy_tensors.items()},
        lambda name: lazy_tensors[name].read(archive),
        Counter({"the optimiser's state": len(unused_storages)}),
    )


def _open_safetensors(file: Path) -> safe_open:
    if not file.is_file():
        raise CaviaError(f"{file} is missing.")
    try:
        # Mapped pages would count against the process's memory until the file is closed.
        return safe_open(file, "numpy", backend="pread")
    except SafetensorError as error:
        raise CaviaError(f"{file} {_describe_invalid_file(file)}") from error


def _describe_invalid_file(file: Path) -> str:
    """Returns the likely reason why safetensors rejects `file`, to follow its path in an error."""
    with file.open("rb") as stream:
        head = stream.read(64)
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights: run `git lfs pull`, or download the file."
    if head.lstrip().startswith(b"<"):
        return "is a web page, not the weights: the download probably needed a login."
    if head.startswith((b"PK", b"\x80")) and head[8:9] != b"{":
        return "is a pickle of a kind that is not read: use the .safetensors or the .ckpt file."
    if len(head) <= 8 or head[8:9] == b"{":
        return f"is truncated or corrupt ({file.stat().st_size:,} bytes): download it again."
    return "is not a safetensors file."


def check_shapes(actual: dict[str, Shape], expected: dict[str, Shape], origin: object) -> None:
    """Raises CaviaError, naming `origin`, unless `actual` and `expected` shapes are equal."""
    problems = {
        "missing": [name for name in expected if name not in actual],
        "unexpected": [name for name in actual if name not in expected],
        "misshapen": [
            f"{name} is {list(actual[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if actual.get(name, shape) != shape
        ],
    }
    summaries = [
        f"{len(names)} {problem} (first: {names[0]})"
        for problem, names in problems.items()
        if names
    ]
    if summaries:
        raise CaviaError(f"{origin} has the wrong tensors: {'; '.join(summaries)}.")
