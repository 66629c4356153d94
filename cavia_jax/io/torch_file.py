"""Reads what `torch.save` wrote, without PyTorch and without running the file's code."""

import collections
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from cavia_jax.errors import CaviaError

_DTYPES = {
    "ByteStorage": "u1",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "HalfStorage": "<f2",
    "BFloat16Storage": ml_dtypes.bfloat16.__name__,  # NumPy knows it once ml_dtypes is imported
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
}


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """The location and layout of a tensor in a `torch.save` archive."""

    dtype: str
    member: str  # the archive member that holds the storage
    offset: int  # in elements, like the strides
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, archive: zipfile.ZipFile) -> np.ndarray:
        """Reads the tensor from `archive`. NumPy rejects a layout that exceeds the storage."""
        item_size = np.dtype(self.dtype).itemsize
        strides = [stride * item_size for stride in self.strides]
        try:
            storage = archive.read(self.member)
            return np.ndarray(self.shape, self.dtype, storage, self.offset * item_size, strides)
        except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
            raise CaviaError(f"{archive.filename} is corrupt: {error}") from error


def _rebuild_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_: Any) -> LazyTensor:
    """Returns a `LazyTensor` from the arguments of `torch._utils._rebuild_tensor_v2`."""
    dtype, member = storage
    if dtype not in _DTYPES.values():
        raise pickle.UnpicklingError(f"it has a storage of type {dtype!r}")
    return LazyTensor(dtype, str(member), int(offset), (*map(int, shape),), (*map(int, strides),))


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that creates only lists, dictionaries, strings, numbers and lazy tensors."""

    member_prefix: str  # the archive's top-level directory

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            # A fresh lambda, because a pickle can mutate the object that it is given.
            return lambda *arguments: _rebuild_tensor(*arguments)
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, dtype, key, *_ = pid
        return dtype, f"{self.member_prefix}data/{key}"


def load_torch_file(file: Path) -> tuple[Any, zipfile.ZipFile]:
    """Returns the object in `file`, with `LazyTensor`s, and the open archive to read them from."""
    try:
        archive = zipfile.ZipFile(file)
        (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(member) as stream:
            unpickler = _RestrictedUnpickler(stream)
            unpickler.member_prefix = member.removesuffix("data.pkl")
            return unpickler.load(), archive
    except (zipfile.BadZipFile, ValueError, EOFError, TypeError, AttributeError) as error:
        raise CaviaError(f"{file} is truncated, or was not written by torch.save.") from error
    except pickle.UnpicklingError as error:
        raise CaviaError(f"{file} is refused: {error}.") from error
