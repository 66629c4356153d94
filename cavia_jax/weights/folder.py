"""Reads and writes model folders, which hold model.json and safetensors shards."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from cavia_jax import sharding
from cavia_jax.errors import CaviaError
from cavia_jax.io.fingerprint import SAMPLE_KEY, Fingerprint, combine_digests, hash_bytes
from cavia_jax.io.json_files import parse_dataclass, read_versioned_json
from cavia_jax.io.outputs import create_output_directory, open_local_copy, resolve_path
from cavia_jax.models.codec import LatentModel, Params
from cavia_jax.models.config import ModelConfig
from cavia_jax.models.model import Model
from cavia_jax.weights import hub
from cavia_jax.weights.model_classes import (
    CLASS_KEY,
    CUSTOM_CLASS_FORMAT_VERSION,
    Code,
    describe_class,
    find_class,
    make_missing_code_error,
)
from cavia_jax.weights.tensors import Shape, TensorFiles, Tensors, check_shapes, save_tensors

MANIFEST_FILENAME = "model.json"
FORMAT_VERSION = 1  # of a model of the stock class
SHARD_BYTES = 2**30

NamedTensors = Iterable[tuple[str, np.ndarray]]
Config = TypeVar("Config", bound=Any)  # the dataclass that describes a model

CAVIA = "cavia"
KEYFRAMES = "keyframes"
_KIND_DESCRIPTIONS = {  # (description, hint)
    CAVIA: ("a model that follows cameras", "Use it with `cavia generate`."),
    KEYFRAMES: ("a model that makes video between photos", "Use it with `cavia interpolate`."),
}


def get_model_kind(record: dict[str, Any]) -> str:
    """Returns the model kind in `record`, a model.json or config.json. The default is `CAVIA`."""
    return str(record.get("kind", CAVIA))


class ModelKindError(CaviaError):
    """A directory holds a model of another kind than the one that it was opened as."""


def check_kind(record: dict[str, Any], expected_kind: str, directory: Path) -> None:
    """Raises CaviaError unless `record`, read from `directory`, describes an `expected_kind`."""
    if (kind := get_model_kind(record)) != expected_kind:
        unknown = (
            f"a model of the kind {kind!r}, not {expected_kind!r}",
            "Open it with the `Folder` subclass of the code that wrote it.",
        )
        description, hint = _KIND_DESCRIPTIONS.get(kind, unknown)
        raise ModelKindError(f"{directory} holds {description}.", hint=hint)


def named_tensors(params: Params) -> Iterator[tuple[str, np.ndarray]]:
    """Flattens a weight tree into the `tensors` argument of `write_model`.

    Args:
        params: nested dicts of arrays, as `Folder.load` returns.

    Returns:
        An iterator of (name, NumPy array) pairs, with names such as "unet/conv_in/kernel". Each
            array is copied to the host only when the iterator reaches it.
    """
    return ((name, np.asarray(leaf)) for name, leaf in flatten_dict(params, sep="/").items())


def with_dtype(shapes: Params, dtype: DTypeLike) -> Params:
    """Returns a tree of ShapeDtypeStructs with the leaf shapes of `shapes` and with `dtype`."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), shapes)


@dataclass(frozen=True)
class Folder(Generic[Config]):
    """A model folder whose model.json has been read. The weights are read on demand.

    Each kind of model has a subclass that sets the class variables. Get an instance from `open` or
    `write`.

    Attributes:
        kind: the name of this kind of model in model.json.
        config_type: the dataclass that describes the model.
        model_type: the stock class, which defines its networks.
        shipped: the directory that holds the bundled models, each as NAME_model/.
        borrows_from: another kind of model folder that a run may be initialised from.
        path: the directory that holds model.json.
        config: the model's description, a `config_type`.
        origin: JSON values that record where the weights came from.
        shards: the names of the safetensors files.
        checked: the config as stored in model.json, and the digest that `write` recorded after
            checking the tensor shapes against it.
        digests: the digest of each network's tensors, and of a sample, as `write` stored them.
        hub_name: for a model from the hub, its name pinned to a commit.
        class_name: the name of the model's class, if that is a subclass of `model_type`.
        custom_class: that subclass, if the `code` given to `open` defines it.
        open_checkpoint: for a checkpoint, which has no `shards`, returns its tensors.
    """

    kind: ClassVar[str]
    config_type: ClassVar[type]
    model_type: ClassVar[type[LatentModel]]
    shipped: ClassVar[Path]
    borrows_from: ClassVar[type["Folder"] | None] = None

    path: Path
    config: Config
    origin: dict[str, Any]
    shards: list[str]
    checked: tuple[Any, str | None] = (None, None)
    digests: Fingerprint | None = None
    hub_name: str | None = None
    class_name: str | None = None
    custom_class: type[LatentModel] | None = None
    open_checkpoint: Callable[[], Tensors] | None = None

    @property
    def model_class(self) -> type[Any]:
        """The class that runs these weights. Raises CaviaError if `open` lacked its code."""
        self.check_code()
        return self.custom_class or self.model_type

    def check_code(self) -> None:
        """Raises CaviaError if the model has a custom class, and `open` lacked its code."""
        if self.class_name and not self.custom_class:
            raise make_missing_code_error(self.path, self.class_name)

    @classmethod
    def get_tensor_shapes(
        cls, config: Config, model_class: type[LatentModel] | None = None
    ) -> dict[str, Shape]:
        """Lists the tensors of a model, without allocating them.

        Args:
            config: the model's description.
            model_class: the model's class; by default, `model_type`.

        Returns:
            Each tensor's shape, by names such as "unet/conv_in/kernel".
        """
        flat = flatten_dict((model_class or cls.model_type).get_param_shapes(config), sep="/")
        return {name: leaf.shape for name, leaf in flat.items()}

    @classmethod
    def open(cls, folder: str | os.PathLike[str], code: Code = None) -> Self:
        """Reads a model folder's model.json, but not its weights.

        Args:
            folder: a local directory, a gs:// path or hf://OWNER/NAME.
            code: for a model of a custom class: a Python file that defines it, the class itself,
                or a list of those. Without it, `model_class` and `load` raise CaviaError.

        Returns:
            The opened model folder.

        Raises:
            CaviaError: if model.json is missing, invalid, of a newer format or of another kind.
        """
        if hub.is_hub_name(folder):
            local_directory, pinned_name = hub.download_files(str(folder), [MANIFEST_FILENAME])
            return dataclasses.replace(cls.open(local_directory, code), hub_name=pinned_name)
        file = resolve_path(folder) / MANIFEST_FILENAME
        manifest = read_versioned_json(
            file, CUSTOM_CLASS_FORMAT_VERSION, ("config", "origin", "shards")
        )
        check_kind(manifest, cls.kind, file.parent)
        config: Config = parse_dataclass(cls.config_type, manifest["config"], file)
        if not all(re.fullmatch(r"\w[\w.-]*", str(shard)) for shard in manifest["shards"]):
            raise CaviaError(f"{file} is corrupt: its shards must be files beside it.")
        checked = manifest["config"], manifest.get("checked")
        origin, shards, digests = manifest["origin"], manifest["shards"], manifest.get("digests")
        class_name = manifest.get(CLASS_KEY)
        custom_class = find_class(class_name, cls.model_type, code)
        return cls(
            file.parent, config, origin, shards, checked, digests, None, class_name, custom_class
        )

    @classmethod
    def write(
        cls,
        folder: str | os.PathLike[str],
        config: Config,
        tensors: NamedTensors,
        origin: dict[str, Any],
        model_class: type[LatentModel] | None = None,
    ) -> Self:
        """Writes a new model folder atomically, holding one shard in memory at a time.

        Args:
            folder: the output directory, local or gs://, which must be absent or empty.
            config: the model's description.
            tensors: a (name, array) pair for each entry of `get_tensor_shapes(config)`, such as
                `named_tensors` yields. Each is stored in its own dtype.
            origin: JSON values that record where the weights came from.
            model_class: the model's class; by default, `model_type`. Another one is recorded.

        Returns:
            The new model folder.

        Raises:
            CaviaError: if `folder` cannot be written, or a tensor is missing, unexpected, of the
                wrong shape or not finite.
        """
        model_class = model_class or cls.model_type
        with create_output_directory(folder) as directory:
            shards: list[str] = []
            shapes: dict[str, Shape] = {}
            tensor_digests: dict[str, str] = {}
            for group in _group_into_shards(tensors):
                shards.append(f"weights-{len(shards):03d}.safetensors")
                with ThreadPoolExecutor() as pool:  # hashes while the shard is written
                    group_digests = pool.map(_hash_tensor, list(group.values()))
                    save_tensors(group, directory / shards[-1])
                    tensor_digests |= zip(group, group_digests, strict=True)
                shapes |= {name: value.shape for name, value in group.items()}
                group.clear()
            check_shapes(shapes, cls.get_tensor_shapes(config, model_class), folder)
            sample = cls._hash_sample(TensorFiles(directory / shard for shard in shards))
            manifest = {
                "format_version": FORMAT_VERSION,
                "kind": cls.kind,
                "config": dataclasses.asdict(config),
                "origin": origin,
                "shards": shards,
                "checked": _hash_layout(dataclasses.asdict(config), shapes),
                "digests": _combine_by_network(tensor_digests) | {SAMPLE_KEY: sample},
            } | describe_class(model_class, cls.model_type)
            (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest, indent=2) + "\n")
        return cls.open(folder, model_class)

    def open_tensors(self) -> Tensors:
        """Opens the shards, downloading them first from the hub or a bucket.

        They stay open, so every read gives the same weights even if the directory is replaced.

        Returns:
            The tensors' `shapes` by name, and a `read(name)` that returns one as a NumPy array.

        Raises:
            CaviaError: if a shard is missing or corrupt, or the shapes do not match `config`.
        """
        return self._tensors

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """The stored digests of the weights, or only a sample's if model.json has none."""
        return self.digests or {SAMPLE_KEY: self._hash_sample(self.open_tensors())}

    @classmethod
    def _hash_sample(cls, files: Tensors) -> str:
        """Returns the digest of up to 64 small tensors of the trained network in `files`."""
        prefix = f"{cls.model_type.network}/"
        small_names = sorted(
            name
            for name, shape in files.shapes.items()
            if name.startswith(prefix) and np.prod(shape) < 2**18
        )
        stride = len(small_names) // 64 + 1
        sampled = (files.read(name).astype(np.float32) for name in small_names[::stride])
        return hash_bytes(*map(np.ndarray.tobytes, sampled))

    @cached_property
    def _tensors(self) -> Tensors:
        if self.open_checkpoint:
            return self.open_checkpoint()
        directory = self.path
        if self.hub_name:
            directory, _ = hub.download_files(self.hub_name, self.shards)
        # Copies from a bucket are unlinked at once, and remain readable while they are open.
        with contextlib.ExitStack() as exit_stack:
            copies = (open_local_copy(directory / shard) for shard in self.shards)
            files = TensorFiles(map(exit_stack.enter_context, copies))
        stored_config, digest = self.checked
        # Tracing SVD takes seconds, but a custom class may have been edited since `write`.
        if self.custom_class or digest != _hash_layout(stored_config, files.shapes):
            expected = self.get_tensor_shapes(self.config, self.model_class)
            check_shapes(files.shapes, expected, self.path)
        return files

    def load(
        self, dtype: DTypeLike, mesh: Mesh | None = None, networks: Collection[str] | None = None
    ) -> Params:
        """Loads the weights onto the devices.

        Args:
            dtype: the dtype to cast them to.
            mesh: the mesh to shard them over. None puts them on the default device.
            networks: the top-level names to load, such as ["unet"]. None loads all.

        Returns:
            Nested dicts of arrays, keyed first by network.

        Raises:
            CaviaError: as `open_tensors` does and, for the trained network, as `check_code` does.
        """
        if networks is None or self.model_type.network in networks:
            self.check_code()
        requested = {
            name: jax.ShapeDtypeStruct(shape, dtype)
            for name, shape in self.open_tensors().shapes.items()
            if networks is None or name.split("/")[0] in networks
        }
        return self.load_like(unflatten_dict(requested, "/"), mesh)

    def load_like(self, shapes: Params, mesh: Mesh | None = None) -> Params:
        """Loads selected weights tensor by tensor, so that the host never holds them all.

        Args:
            shapes: a subtree of the weights, whose leaves give the dtype to cast each one to.
            mesh: the mesh to shard them over. None puts them on the default device.

        Returns:
            A tree of arrays with the structure of `shapes`.

        Raises:
            CaviaError: as `open_tensors` does.
        """
        files = self.open_tensors()
        requested = flatten_dict(shapes, sep="/")

        def load_tensor(name: str) -> jax.Array:
            value = files.read(name).astype(requested[name].dtype, copy=False)
            if mesh is None:
                return jax.device_put(value).block_until_ready()
            return sharding.make_global_array(
                value, sharding.get_weight_shardings(value, mesh)
            ).block_until_ready()

        with ThreadPoolExecutor(4) as pool:
            return unflatten_dict(
                dict(zip(requested, pool.map(load_tensor, requested), strict=True)), "/"
            )


class ModelFolder(Folder[ModelConfig]):
    """The model folder of a model that follows cameras, whose `config` is a `ModelConfig`.

    `ModelFolder.open(path)` reads one, and `write_model` writes one. See `Folder` for the
    attributes and methods.
    """

    kind = CAVIA
    config_type = ModelConfig
    model_type = Model
    shipped = Path(__file__).parents[1] / "multiview"


write_model = ModelFolder.write
get_tensor_shapes = ModelFolder.get_tensor_shapes


def _hash_tensor(value: np.ndarray) -> str:
    """Returns the digest of the dtype and bytes of the contiguous array `value`."""
    return hash_bytes(value.dtype.name.encode(), value.reshape(-1).view(np.uint8).data)


def _combine_by_network(tensor_digests: dict[str, str]) -> Fingerprint:
    """Returns one digest for each network, from the digests of its tensors by name."""
    entries_by_network = defaultdict(list)
    for name, digest in sorted(tensor_digests.items()):
        entries_by_network[name.split("/")[0]].append(f"{name} {digest}")
    return {network: combine_digests(entries) for network, entries in entries_by_network.items()}


def _hash_layout(config: Any, shapes: dict[str, Shape]) -> str:
    """Returns a hash of `config` and `shapes`, which records that they were checked to match."""
    text = json.dumps([config, shapes], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _group_into_shards(tensors: NamedTensors) -> Iterator[dict[str, np.ndarray]]:
    """Yields `tensors` in groups of about SHARD_BYTES. Raises CaviaError for non-finite values."""
    group, byte_count = {}, 0
    for name, value in tensors:
        if not np.isfinite(value).all():
            raise CaviaError(f"The tensor {name} holds NaN or infinity.")
        group[name] = np.asarray(value, order="C")
        byte_count += value.nbytes
        if byte_count >= SHARD_BYTES:
            yield group
            group, byte_count = {}, 0
    if group:
        yield group
