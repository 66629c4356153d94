"""Resolves a model name: a bundled model, a model folder, a workdir, a checkpoint or hf://."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jax.typing import DTypeLike

from cavia_jax import sharding
from cavia_jax.errors import CaviaError
from cavia_jax.io.fingerprint import SAMPLE_KEY, UNREADABLE, Fingerprint, is_same_content
from cavia_jax.io.json_files import parse_dataclass, read_json
from cavia_jax.io.outputs import get_absolute_path, resolve_path
from cavia_jax.models.codec import Params
from cavia_jax.weights import hub, lora
from cavia_jax.weights.folder import (
    MANIFEST_FILENAME,
    Folder,
    ModelFolder,
    ModelKindError,
    check_kind,
    get_model_kind,
    with_dtype,
)
from cavia_jax.weights.model_classes import CLASS_KEY, Code, find_class, make_missing_code_error
from cavia_jax.weights.runs import (
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILENAME,
    MODEL_DIRECTORY,
    get_unexported_step,
    locate_checkpoint,
    read_checkpoint_metadata,
    read_run_record,
)
from cavia_jax.weights.tensors import Tensors, check_shapes

ModelName = str | os.PathLike[str]


class ModelNotFoundError(CaviaError):
    """No finished model exists at `init_from`. The hint says how to create one."""


@dataclass(frozen=True)
class CheckpointModel:
    """A workdir's checkpoint, which is described and loaded as a `Folder` is.

    Its trained weights (their EMA, if the run has one) are merged with any LoRA adapters and with
    the frozen weights of the run's `init_from` model. Reading them raises CaviaError if those have
    changed since the run used them.
    """

    path: Path  # as it was named: `workdir` for its latest checkpoint, or else the checkpoint
    workdir: Path
    config: Any
    origin: dict[str, Any]
    folder_type: type[Folder]
    model_class: type[Any]
    class_name: str | None
    code: Code

    @property
    def fingerprint(self) -> Fingerprint:
        """The checkpoint's checksum, unless its release stored none."""
        metadata = read_checkpoint_metadata(self._checkpoint_directory)
        return {SAMPLE_KEY: str(metadata.get("checksum", UNREADABLE))}

    @property
    def _checkpoint_directory(self) -> Path:
        return self.workdir / CHECKPOINTS_DIRECTORY / str(self.origin["step"])

    def load(self, dtype: DTypeLike, mesh: Mesh | None = None) -> Params:
        """Returns all weights in `dtype`, sharded over `mesh` if it is given."""
        trained_shapes, read_trained, base = self._open_sources()
        if lora.ADAPTERS_KEY not in trained_shapes:
            trained_shapes = with_dtype(trained_shapes, dtype)
        model_shapes = with_dtype(self.model_class.get_param_shapes(self.config), dtype)
        frozen_shapes = lora.get_frozen_shapes(model_shapes, trained_shapes)
        frozen = base.load_like(frozen_shapes, mesh) if base else {}
        trained = read_trained(sharding.with_weight_shardings(trained_shapes, mesh))
        return jax.tree.map(lambda x: x.astype(dtype), lora.merge_params(trained, frozen))

    def open_tensors(self) -> Tensors:
        """Reads the trained weights into host memory. The frozen ones are read on demand."""
        trained_shapes, read_trained, base = self._open_sources()
        host = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        trained = read_trained(jax.tree.map(lambda x: x.update(sharding=host), trained_shapes))
        frozen = base.open_tensors() if base else None
        read = lora.make_merged_reader(jax.device_get(trained), frozen)
        return Tensors(self.folder_type.get_tensor_shapes(self.config, self.model_class), read)

    def to_folder(self) -> Folder:
        """Returns a `folder_type` that reads its tensors from this checkpoint."""
        return self.folder_type(
            self.path,
            self.config,
            self.origin,
            shards=[],
            digests=self.fingerprint,
            class_name=self.class_name,
            custom_class=self.model_class if self.class_name else None,
            open_checkpoint=self.open_tensors,
        )

    def _open_sources(self) -> tuple[Params, Callable[[Params], Params], Folder | None]:
        """Checks that the checkpoint and `init_from` together have the tensors of `model_class`.

        Returns:
            The trained weights' shapes; a function that reads those weights like the shapes that it
            is given; and the `init_from` model, if it provides any weights.
        """
        from cavia_jax.weights import checkpoint  # Orbax is slow to import

        run_record, directory = read_run_record(self.workdir), self._checkpoint_directory
        field = "ema" if run_record["config"]["optimizer"]["ema_decay"] else "params"
        trained_shapes = checkpoint.read_shapes(directory)[field]
        expected = self.folder_type.get_tensor_shapes(self.config, self.model_class)
        actual = {
            "/".join(path): leaf.shape
            for path, leaf in flatten_dict(trained_shapes).items()
            if path[0] != lora.ADAPTERS_KEY
        }
        frozen_names, base = expected.keys() - actual.keys(), None
        if frozen_names and run_record["config"]["init_from"]:
            networks = {name.split("/")[0] for name in frozen_names}
            base = self._open_unchanged_base(run_record, networks)
            base_shapes = base.open_tensors().shapes
            actual |= {name: base_shapes[name] for name in frozen_names & base_shapes.keys()}
        check_shapes(actual, expected, directory)

        def read_trained(shapes: Params) -> Params:
            return checkpoint.read_fields(directory, {field: shapes})[field]

        return trained_shapes, read_trained, base

    def _open_unchanged_base(self, run_record: dict[str, Any], networks: Collection[str]) -> Folder:
        """Opens the run's `init_from`, unless its `networks` differ from those in `run_record`."""
        name = run_record["config"]["init_from"]
        base = open_start(name, self.folder_type, self.code)
        keys = set(networks)
        is_unchanged = True
        if base.model_type.network in networks:  # which the sample and the origin describe
            keys.add(SAMPLE_KEY)
            is_unchanged = (run_record.get("start") or {}).get("origin", base.origin) == base.origin
        current = {key: digest for key, digest in base.fingerprint.items() if key in keys}
        stored = run_record.get("weights", {}).get("init_from", {})
        if not is_unchanged or not is_same_content(stored, current):
            raise CaviaError(
                f"{self.workdir} was trained on other weights than init_from={name!r} has now.",
                hint=format_changed_base_hint(run_record),
            )
        return base


def format_changed_base_hint(run_record: dict[str, Any]) -> str:
    """Returns advice for the run of `run_record`, whose `init_from` model has changed."""
    step = (run_record.get("start") or {}).get("origin", {}).get("step")
    # Training a workdir further renames its earlier model to model-STEP.
    backup = resolve_path(f"{run_record['config']['init_from']}-{step}")
    original = backup if step and backup.exists() else "ORIGINAL_MODEL"
    return f"Resume the run with --config.init_from={original}, or start in another --workdir."


def open_model(
    name: ModelName, kind: type[Folder] = ModelFolder, code: Code = None
) -> Folder | CheckpointModel:
    """Opens the model `name` as the `Folder` subclass `kind`, without loading its weights.

    For a workdir, returns the newer of its exported model and its latest checkpoint. Raises
    CaviaError if the model has a custom class that `code` does not define.
    """

    def open_directory(directory: ModelName) -> Folder:
        model = kind.open(directory, code)
        model.check_code()
        return model

    if hub.is_hub_name(name):
        return open_directory(name)
    path = _resolve_model_path(name, kind)
    if (path / MANIFEST_FILENAME).exists():
        return open_directory(path)
    if location := locate_checkpoint(path):
        return _open_checkpoint(path, *location, kind, code)
    if not (path / CONFIG_FILENAME).exists():
        hint = "`cavia train` makes both."
        if kind is ModelFolder:
            hint = "`cavia convert` makes the first, and `cavia train` the second."
        verb = "is" if path.exists() else "does not exist, so it is"
        raise CaviaError(f"{path} {verb} neither a model folder nor a training workdir.", hint=hint)
    step = get_unexported_step(path)
    if not step and (path / MODEL_DIRECTORY / MANIFEST_FILENAME).exists():
        return open_directory(path / MODEL_DIRECTORY)
    return _open_checkpoint(path, path, step, kind, code)


def open_model_of_any_kind(
    name: ModelName, kinds: Sequence[type[Folder]], code: Code = None
) -> tuple[Folder | CheckpointModel, type[Folder]]:
    """Returns `open_model` of `name` as the first of `kinds` that it is, and that kind."""
    bundling_kinds = [kind for kind in kinds if name in _list_bundled_models(kind)]
    *first_kinds, last_kind = bundling_kinds or kinds
    for kind in first_kinds:
        with contextlib.suppress(ModelKindError):
            return open_model(name, kind, code), kind
    return open_model(name, last_kind, code), last_kind


def _open_checkpoint(
    path: Path, workdir: Path, step: int, kind: type[Folder], code: Code
) -> CheckpointModel:
    """Opens the checkpoint of `step` in `workdir`, which was named as `path`. Step 0 is none."""
    run_record = read_run_record(workdir)
    check_kind(run_record, kind.kind, path)
    if not step:
        raise CaviaError(f"{path} has no checkpoint yet.")
    config: Any = parse_dataclass(kind.config_type, run_record["model"], workdir / CONFIG_FILENAME)
    class_name = run_record.get(CLASS_KEY)
    custom_class = find_class(class_name, kind.model_type, code)
    if class_name and not custom_class:
        raise make_missing_code_error(path, class_name)
    model_class = custom_class or kind.model_type
    origin = {"step": step}
    return CheckpointModel(path, workdir, config, origin, kind, model_class, class_name, code)


def open_start(name: ModelName, kind: type[Folder] = ModelFolder, code: Code = None) -> Folder:
    """Opens a finished model, such as a run's `init_from`, without loading its weights.

    Args:
        name: a bundled model's name, a model folder, a finished workdir, one of a workdir's
            checkpoints, or hf://OWNER/NAME.
        kind: the `Folder` subclass to open it as. A model of `kind.borrows_from` is accepted too.
        code: defines the model's class, if that is custom; see `Folder.open`.

    Returns:
        The model folder, as an instance of `kind` or of `kind.borrows_from`.

    Raises:
        ModelNotFoundError: if there is no finished model at `name`.
        CaviaError: if the workdir has a checkpoint newer than its model, the model is of another
            kind, or its model.json is invalid or cannot be downloaded.
    """
    if hub.is_hub_name(name):
        path, _ = hub.download_files(str(name), [MANIFEST_FILENAME])
    else:
        path = _resolve_model_path(name, kind)
    if not (path / MANIFEST_FILENAME).exists():
        if location := locate_checkpoint(path):
            kind = _select_folder_type(read_run_record(location[0]), kind)
            return _open_checkpoint(path, *location, kind, code).to_folder()
        step = get_unexported_step(path)
        hint = f"Finish that run, or name its checkpoint: {path / CHECKPOINTS_DIRECTORY}/{step}"
        if not (path / MODEL_DIRECTORY / MANIFEST_FILENAME).exists():
            raise ModelNotFoundError(
                f"init_from: there is no finished model at {name}.",
                hint=hint if step else _get_missing_model_hint(name, path),
            )
        if step:
            raise CaviaError(
                f"init_from: {name} has trained on to step {step} since its model was written.",
                hint=f"{hint} or the older model: {path / MODEL_DIRECTORY}",
            )
        path /= MODEL_DIRECTORY
    kind = _select_folder_type(read_json(path / MANIFEST_FILENAME), kind)
    return kind.open(name if hub.is_hub_name(name) else path, code)


def _select_folder_type(record: dict[str, Any], kind: type[Folder]) -> type[Folder]:
    """Returns `kind.borrows_from` if `record` describes such a model, and otherwise `kind`."""
    lender = kind.borrows_from
    return lender if lender and get_model_kind(record) == lender.kind else kind


def get_canonical_name(model: Folder | CheckpointModel) -> str:
    """Returns a name that resolves to `model` from any working directory."""
    if isinstance(model, Folder):
        if model.hub_name:
            return model.hub_name
        if model.path.parent == model.shipped:
            return model.path.name.removesuffix("_model")
    return get_absolute_path(model.path)


def _resolve_model_path(name: ModelName, kind: type[Folder]) -> Path:
    """Returns the path of `name`. A bundled model takes precedence; ./name means a directory."""
    bundled = _list_bundled_models(kind)
    return bundled[name] if isinstance(name, str) and name in bundled else resolve_path(name)


def _list_bundled_models(kind: type[Folder]) -> dict[str, Path]:
    """Returns the directory of each model of `kind` that comes with the package, by its name."""
    return {path.name.removesuffix("_model"): path for path in kind.shipped.glob("*_model")}


def _get_missing_model_hint(name: ModelName, path: Path) -> str:
    """Returns advice on creating the model `name`, which resolves to `path`."""
    if path.parent.name == "models":
        return f"Make it: cavia convert svd.safetensors --out {name}"
    if (resources.files("cavia_jax.configs") / f"{path.name}.py").is_file():
        return f"Make it: cavia train --config={path.name} --workdir={name}"
    return "Train it first."
