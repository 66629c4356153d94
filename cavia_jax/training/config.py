"""An experiment's settings: ml_collections at the edge, frozen dataclasses inside."""

import ast
import dataclasses
import difflib
import pkgutil
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict, FieldReference

from cavia_jax.errors import CaviaError
from cavia_jax.io.json_files import parse_dataclass
from cavia_jax.io.outputs import resolve_default_path
from cavia_jax.io.python_files import import_file
from cavia_jax.models.config import REMAT_POLICIES, Remat
from cavia_jax.sharding import MeshConfig

MAX_INT32 = 2**31 - 1  # steps and seeds are 32-bit on the device
_REMAT_NAMES = ("auto", *REMAT_POLICIES)
_OPEN_GROUPS = (["sources"], ["strides", "by_source"])  # the user names their keys
_BUILTIN_EXPERIMENTS = {
    "cavia": "cavia_jax.multiview.experiment:MultiView",
    "keyframes": "cavia_jax.keyframes.experiment:Keyframes",
}


def check_range(
    group: object, prefix: str, keys: str, minimum: float, maximum: float = MAX_INT32
) -> None:
    """Raises CaviaError unless every number under `keys` is from `minimum` to `maximum`.

    Args:
        group: a config dataclass.
        prefix: its dotted path with a final dot, for the message; "" at the top level.
        keys: space-separated fields of `group`. Each holds a number, a tuple or a dictionary.
    """
    for key in keys.split():
        value = getattr(group, key)
        numbers = value.values() if isinstance(value, dict) else np.ravel(value)
        if not all(minimum <= number <= maximum for number in numbers):
            raise CaviaError(
                f"config.{prefix}{key} must be from {minimum} to {maximum}, not {value}."
            )


@dataclass(frozen=True)
class OptimizerConfig:
    """The keys under `config.optimizer`.

    Args:
        name: "adamw" or "muon".
        learning_rate: the peak learning rate.
        warmup_steps: the steps over which the rate rises to its peak.
        beta1, beta2: the decay of Adam's first and second moment.
        weight_decay: applies to matrices only.
        clip_norm: the global norm at which gradients are clipped.
        ema_decay: the decay is min(ema_decay, step / (step + 10)), so that a short
            run has a usable average. 0 keeps no average.
    """

    name: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = 1e-4
    warmup_steps: int = 1000
    decay_share: float = 0.0  # the final fraction of the run, over which the rate decays to zero
    beta1: float = 0.9
    beta2: float = 0.999
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    ema_decay: float = 0.9999  # 0 keeps no average

    def __post_init__(self) -> None:
        check_range(self, "optimizer.", "learning_rate decay_share weight_decay ema_decay", 0, 1)
        check_range(self, "optimizer.", "beta1 beta2", 0, 0.999999)
        check_range(self, "optimizer.", "warmup_steps", 0)
        check_range(self, "optimizer.", "clip_norm", 1e-6)


@dataclass(frozen=True)
class LoraConfig:
    """The keys under `config.lora`."""

    rank: int = 0  # 0 trains every weight
    targets: str = "attention/(query|key|value|out)/kernel"  # a regex over tensor names

    def __post_init__(self) -> None:
        check_range(self, "lora.", "rank", 0, 1024)
        try:
            re.compile(self.targets)
        except re.error as error:
            raise CaviaError(
                f"config.lora.targets is not a regular expression: {error}."
            ) from error


@dataclass(frozen=True)
class ValidationConfig:
    """The keys under `config.validation`.

    Args:
        batches: the batches of test clips in each validation.
        sigmas: the noise levels at which the loss is measured.
        videos: the number of sample videos.
    """

    every: int = 0  # steps between losses on held-out clips; 0 for never
    batches: int = 2
    sigmas: tuple[float, ...] = (0.2, 1.0, 5.0, 25.0, 200.0)
    videos_every: int = 0  # steps between sample videos; 0 for never
    videos: int = 2

    def __post_init__(self) -> None:
        check_range(self, "validation.", "every videos_every", 0)
        check_range(self, "validation.", "batches videos", 1)
        check_range(self, "validation.", "sigmas", 0.001, 1000)
        if not self.sigmas:
            raise CaviaError("config.validation.sigmas needs at least one noise level.")


@dataclass(frozen=True)
class RunConfig:
    """The keys that the trainer reads for any model. A model's subclass adds keys and `model`.

    Args:
        experiment: the `Experiment` subclass that runs it.
        model_class: a subclass of the experiment's stock model to train. If None, the class is
            that of `init_from`, or else the stock one.
        code: a Python file that defines the class of `init_from`, unless `model_class` is or
            inherits from that class.
        init_from: a model's name, directory, finished workdir or checkpoint. Empty trains from
            scratch.
        resume_from: another run's checkpoint, to continue from in a new workdir.
        data_dir: the directory of the built data sets.
        sources: each source's weight in the mixture, by its name.
        steps: the number of updates.
        batch_size: the samples in one update, over all devices.
        accumulation: the number of passes that an update is split into, to save memory.
            Samples and noise stay the same.
        seed: of the initial weights, the data order and the noise.
        checkpoint_every: the steps between checkpoints.
        checkpoint_minutes: also save when this many minutes have passed, by the clock on logged
            steps; 0 for never.
        log_every: the steps between rows of metrics. In between, the host does not wait for
            the device.
        metric_writer: where else to log: "wandb", or a subclass of `MetricWriter`.
        optimizer, lora, validation, mesh: groups of keys.
        dtype: "bfloat16", "float32" or "auto", for the networks' arithmetic.
        remat: True keeps only each block's input, and recomputes the block for its gradient.
            "attention" also keeps attention's output, "matmuls" those of dense layers and
            convolutions too, and False everything. "auto" takes the last of these that fits by
            the estimate of `cavia plan`, and the one before if the compiled step does not fit.
            On a CPU, "auto" is True.
        loader_threads: the threads that read batches ahead.
        keep_checkpoints: the number of recent checkpoints to keep.
        keep_every: the steps between checkpoints that are never deleted, even by a run that resumes
            with another value; 0 for none.
        max_skipped: the number of consecutive non-finite steps that stops the run.
        check_kernels: compare the fused attention kernels with a reference before step 1.
        check_gradients: compare sharded gradients with one device's before step 1.
        profile_at: trace the five steps after this one on process 0, for TensorBoard or XProf;
            0 for never.

    Raises:
        CaviaError: if a value is out of range, or two values conflict.
    """

    experiment: Any = None
    model_class: Any = None
    code: str | None = None
    init_from: str = ""
    resume_from: str = ""
    data_dir: str = "data"
    sources: dict[str, float] = field(default_factory=dict)
    steps: int = 500_000
    batch_size: int = 128
    accumulation: int = 1
    seed: int = 0
    checkpoint_every: int = 1000
    checkpoint_minutes: float = 10.0
    log_every: int = 20
    metric_writer: Any = None

    optimizer: OptimizerConfig = OptimizerConfig()
    lora: LoraConfig = LoraConfig()
    validation: ValidationConfig = ValidationConfig()

    dtype: str = "auto"
    remat: Remat | Literal["auto"] = "auto"
    mesh: MeshConfig = MeshConfig()
    loader_threads: int = 4
    keep_checkpoints: int = 3
    keep_every: int = 25_000
    max_skipped: int = 10
    check_kernels: bool = True
    check_gradients: bool = True
    profile_at: int = 0

    def __post_init__(self) -> None:
        check_range(self, "", "steps batch_size accumulation max_skipped", 1)
        check_range(self, "", "checkpoint_every log_every", 1)
        check_range(self, "", "seed sources profile_at checkpoint_minutes keep_every", 0)
        check_range(self, "", "loader_threads", 0, 1024)
        check_range(self, "", "keep_checkpoints", 2)  # one to fall back on
        if self.batch_size % self.accumulation:
            raise CaviaError(
                f"config.accumulation {self.accumulation} does not divide "
                f"batch_size {self.batch_size}."
            )
        if self.lora.rank and not self.init_from:
            raise CaviaError("LoRA adapts a trained model: set config.init_from.")

    @property
    def samples_per_pass(self) -> int:
        return self.batch_size // self.accumulation

    def model(self, start: Any) -> Any:
        """Builds the config of the model to train. A subclass must implement it.

        Args:
            start: the config of the model that `init_from` names, or None.

        Returns:
            An instance of the experiment's `folder_type.config_type`.
        """
        raise NotImplementedError

    def resolve_inherited_defaults(self, pretrained_config: Any) -> Self:
        """Returns this config with the values inherited from `pretrained_config` filled in."""
        return self

    def without_dropout(self) -> Self:
        """Returns this config with condition dropout disabled, for validation."""
        return self


def default_config(experiment: str | type = "cavia") -> ConfigDict:
    """Returns the defaults that a config file's `get_config` starts from.

    Args:
        experiment: "cavia", "keyframes", or an `Experiment` subclass.

    Returns:
        A mutable `ConfigDict` with every key of the experiment's `config_type`.

    Raises:
        CaviaError: if `experiment` is an unknown name.
    """
    cls: Any = experiment
    if isinstance(experiment, str):
        if experiment not in _BUILTIN_EXPERIMENTS:
            names = " or ".join(_BUILTIN_EXPERIMENTS)
            raise CaviaError(f"The kind of model is {names}, not {experiment!r}.")
        cls = pkgutil.resolve_name(_BUILTIN_EXPERIMENTS[experiment])
    values = dataclasses.asdict(cls.config_type(experiment=cls))
    return ConfigDict(values | {"remat": FieldReference(values["remat"], object)})  # text or bool


def find_config(name: str) -> Path:
    """Returns the file at the path `name`, or else the installed config called `name`."""
    if Path(name).is_file():
        return Path(name)
    config_directory = Path(str(resources.files("cavia_jax.configs")))
    files = {file.stem: file for file in sorted(config_directory.glob("[!_]*.py"))}
    if name not in files:
        raise CaviaError(f"{name} is neither a file nor one of the configs: {', '.join(files)}.")
    return files[name]


def read_config(name: str, overrides: Mapping[str, Any] | None = None) -> Any:
    """Runs a config file's `get_config`, applies overrides, and validates the result.

    The file's own default paths follow CAVIA_ROOT.

    Args:
        name: a Python file, or the name of an installed config such as "static".
        overrides: values by dotted key, such as "optimizer.learning_rate". Text is parsed as on
            the command line.

    Returns:
        The frozen `RunConfig` of the file's experiment.

    Raises:
        CaviaError: if the file is missing or raises, a key is unknown, or a value is invalid.
    """
    file = find_config(name)
    try:
        values = import_file(file).get_config().to_dict()
        config_type = values["experiment"].config_type
        values = dataclasses.asdict(config_type()) | values  # a user's own keys have defaults too
    except Exception as error:  # the file is the user's own code
        raise CaviaError(f"{file}: get_config() failed: {error!r}") from error
    for key in ("data_dir", "init_from", "resume_from"):
        values[key] = resolve_default_path(values[key])
    for key, value in (overrides or {}).items():
        _apply_override(values, key, value, file.name)
    origin = f"{file.name} with its overrides" if overrides else file.name
    return parse_dataclass(config_type, values, origin)


def _apply_override(values: dict[str, Any], key: str, value: Any, filename: str) -> None:
    """Sets the dotted `key` in the nested `values`. Raises CaviaError if `filename` lacks it."""
    *group_names, leaf_name = key.split(".")
    group: Any = values
    for group_name in group_names:
        group = group.get(group_name) if isinstance(group, dict) else None
    if not isinstance(group, dict) or (leaf_name not in group and group_names not in _OPEN_GROUPS):
        matches = _find_similar_keys(key, flatten_dict(values, sep="."))
        suggestion = f" Nearest: {', '.join(matches)}." if matches else ""
        raise CaviaError(f"config.{key}: {filename} has no such key.{suggestion}")
    default = group.get(leaf_name)
    group[leaf_name] = _parse_value(value, default) if isinstance(value, str) else value
    if isinstance(default, tuple) and isinstance(group[leaf_name], str):
        example = ",".join(map(str, default))
        raise CaviaError(f"config.{key} takes a list such as {example}, not {value!r}.")


def _find_similar_keys(key: str, known_keys: Collection[str]) -> list[str]:
    """Returns the dotted `known_keys` that `key` abbreviates, as lr does, or else resembles."""

    def get_initials(dotted_key: str) -> str:
        return "".join(word[:1] for word in dotted_key.rpartition(".")[2].split("_"))

    expansions = [known for known in known_keys if get_initials(known) == key.rpartition(".")[2]]
    return expansions or difflib.get_close_matches(key, known_keys, n=3, cutoff=0.5)


def _parse_value(text: str, default: Any) -> Any:
    """Parses a command-line `text` into the type of `default`, or returns it as it is."""
    if isinstance(default, str) and not (
        default in _REMAT_NAMES and text.lower() in ("true", "false")
    ):
        return text
    if isinstance(default, tuple):
        text = re.sub(r"(?<=\d)[xX×](?=\d)", ",", text)  # a size, as other commands take it
    try:
        value = ast.literal_eval(text if isinstance(default, dict) else text.title())  # for "true"
    except (ValueError, SyntaxError):
        value = text.split(",") if isinstance(default, dict) else text
    if type(default) is int and isinstance(value, float) and value.is_integer():
        return int(value)  # such as 5e5
    if isinstance(default, dict) and isinstance(value, list | tuple):
        return dict.fromkeys(map(str, value), 1.0)  # sources without weights get equal ones
    if isinstance(default, tuple) and isinstance(value, int | float):
        return (value,) * len(default)
    return value
