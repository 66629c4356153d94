"""The names and shapes of SVD's published tensors, and files that have them."""

import functools
import gzip
import io
import json
import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import torch

TABLE_DIRECTORY = Path(__file__).parent / "svd_tensors"
HUB_CONFIGS = json.loads((TABLE_DIRECTORY / "hub_configs.json").read_text())


def read_table(name):
    with gzip.open(TABLE_DIRECTORY / f"{name}.tsv.gz", "rt") as lines:
        return [line.rstrip("\n").split("\t") for line in lines]


def read_shapes(name):
    return {key: tuple(map(int, filter(None, shape.split("x")))) for key, shape in read_table(name)}


def write_safetensors(file, shapes, dtype="F16", values=None):
    """Streams `values(name)` into a file. Without them, the file is sparse and all zeros."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * int(dtype.lstrip("BF")) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in shapes if values else ():
            stream.write(values(name).tobytes())
        stream.truncate(8 + len(text) + end)
    return file


def write_diffusers(directory, values=None):
    for part in ("unet", "vae", "image_encoder"):
        stem = "model" if part == "image_encoder" else "diffusion_pytorch_model"
        file = directory / part / f"{stem}.fp16.safetensors"
        write_safetensors(file, read_shapes(f"diffusers_{part}"), values=values and values(part))
        (directory / part / "config.json").write_text(json.dumps(HUB_CONFIGS[part]))
    return directory


@dataclass
class _Storage:
    key: str
    count: int


def write_checkpoint(file, shapes, filled=False):
    """Writes float32 tensors of `shapes` as `torch.save` would.

    With `filled`, their data is zeros in a sparse file. Otherwise it is omitted.
    """
    storages, saved = [], {}

    class Tensor(tuple):
        def __reduce__(self):
            storages.append(_Storage(str(len(storages)), math.prod(self)))
            strides = tuple(math.prod(self[axis + 1 :]) for axis in range(len(self)))
            layout = (storages[-1], 0, tuple(self), strides, False, OrderedDict())
            return torch._utils._rebuild_tensor_v2, layout

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, _Storage):
                return "storage", torch.FloatStorage, value.key, "cpu", value.count
            return None

    class SparseFile(io.FileIO):
        def write(self, data):
            if data is not zeros:
                return super().write(data)
            self.seek(len(data), io.SEEK_CUR)
            return len(data)

    for name, shape in shapes.items():
        *groups, key = name.split("/")
        functools.reduce(lambda table, group: table.setdefault(group, {}), groups, saved)[key] = (
            Tensor(shape)
        )
    zeros = None
    with SparseFile(file, "w") as stream, zipfile.ZipFile(stream, "w") as archive:
        with archive.open("saved/data.pkl", "w") as member:
            Pickler(member, 2).dump(saved)
        for storage in storages:
            zeros = bytes(4 * storage.count * filled or 4)
            archive.writestr(f"saved/data/{storage.key}", zeros)
    return file


def get_cameractrl_shapes(frames=14):
    """Returns CameraCtrl's tensor shapes, with the two Adam moments of each weight."""
    published_shapes = read_shapes("cameractrl")
    moments = {
        f"optimizer_state_dict/state/{index}/{moment}": shape
        for index, (name, shape) in enumerate(published_shapes.items())
        for moment in ("exp_avg", "exp_avg_sq")
        if not name.endswith(".pe")
    }
    position_tables = {
        name: (1, frames, shape[2])
        for name, shape in published_shapes.items()
        if name.endswith(".pe")
    }
    return published_shapes | position_tables | moments


def get_motionctrl_shapes():
    return {
        f"state_dict/{name}": shape
        for name, shape in (read_shapes("original") | read_shapes("motionctrl")).items()
    }
