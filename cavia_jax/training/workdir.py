"""Records a run in its workdir's config.json, and checks whether a run may resume there."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from cavia_jax.data.mixture import Stream
from cavia_jax.errors import CaviaError
from cavia_jax.io.fingerprint import is_same_content
from cavia_jax.io.json_files import read_json
from cavia_jax.io.lock import LOCK_FILENAME
from cavia_jax.io.outputs import (
    check_output_directory,
    list_directory,
    rename_to_backup,
    resolve_path,
    write_text_atomically,
)
from cavia_jax.training.config import RunConfig
from cavia_jax.training.experiment import Experiment
from cavia_jax.weights.finding import format_changed_base_hint
from cavia_jax.weights.folder import MANIFEST_FILENAME, get_model_kind
from cavia_jax.weights.model_classes import CLASS_KEY, describe_class
from cavia_jax.weights.runs import (
    CHECKPOINTS_DIRECTORY,
    CONFIG_FILENAME,
    FORMAT_VERSION,
    MODEL_DIRECTORY,
    list_checkpoint_steps,
    read_run_record,
)

RunRecord = dict[str, Any]  # the contents of config.json

# Any other change to the config would make the run another experiment.
_MUTABLE_ON_RESUME_KEYS = (
    *("steps", "checkpoint_every", "log_every", "keep_checkpoints", "data_dir", "init_from"),
    *("mesh", "accumulation", "remat", "dtype", "loader_threads"),
    *("sampling", "validation", "max_skipped", "check_kernels", "profile_at"),
    *("checkpoint_minutes", "keep_every", "check_gradients", "code", "metric_writer"),
)
# What a run leaves if it is killed before it has written config.json.
_STARTUP_FILE_PREFIXES = (LOCK_FILENAME, f".{CONFIG_FILENAME}.partial", ".probe-")
_NEW_WORKDIR_HINT = "Choose another --workdir."

log = logging.getLogger(__name__)


def describe_run(experiment: Experiment, streams: Sequence[Stream] = ()) -> RunRecord:
    """Returns the run record of `experiment`, with fingerprints of the stores in `streams`."""
    pretrained = experiment.pretrained_model
    config = experiment.config.resolve_inherited_defaults(pretrained and pretrained.config)
    input_models = experiment.teachers() | ({"init_from": pretrained} if pretrained else {})
    stores = {name: store for stream in streams for name, store in stream.stores.items()}
    class_keys = describe_class(type(experiment.model), experiment.folder_type.model_type)
    record = {
        "format_version": FORMAT_VERSION,
        "kind": experiment.folder_type.kind,
        "config": dataclasses.replace(
            config, experiment=type(experiment), model_class=class_keys.get(CLASS_KEY)
        ),
        "model": experiment.model.config,
        "start": pretrained and {"origin": pretrained.origin, **vars(pretrained.config)},
        "weights": {name: model.fingerprint for name, model in input_models.items()},
        "data": {name: store.get_fingerprint("train") for name, store in stores.items()},
    }
    return _to_json_value(record | class_keys)


def adopt_stored_values(experiment: Experiment, workdir: Path) -> Experiment:
    """Returns `experiment` with the values of the run in `workdir` for its unset, changed keys.

    A config field has an "earlier_value" in its metadata if releases without that key behaved
    otherwise than its default. Their runs then resume as they began.
    """
    config = experiment.config
    if not (_has_weights(workdir) and (workdir / CONFIG_FILENAME).exists()):
        return experiment
    stored_config = read_run_record(workdir)["config"]
    values = {
        key: stored_config.get(key, earlier_value)
        for key, earlier_value in _get_earlier_values(config).items()
        if getattr(config, key) is None
    }
    return dataclasses.replace(experiment, config=dataclasses.replace(config, **values))


def _get_earlier_values(config: RunConfig) -> dict[str, Any]:
    """Returns the "earlier_value" of each field of `config` that has one, by key."""
    fields = dataclasses.fields(config)
    return {f.name: f.metadata["earlier_value"] for f in fields if "earlier_value" in f.metadata}


def _has_weights(workdir: Path) -> bool:
    """Returns whether `workdir` holds a checkpoint or a model."""
    has_checkpoint = bool(list_checkpoint_steps(workdir / CHECKPOINTS_DIRECTORY))
    return has_checkpoint or (workdir / MODEL_DIRECTORY).exists()


def list_permanent_steps(workdir: Path) -> list[int]:
    """Returns the checkpoints in `workdir` that any `keep_every` has made permanent."""
    if not (workdir / CONFIG_FILENAME).exists():
        return []
    record = read_run_record(workdir)
    interval = record["config"].get("keep_every")
    return [
        step
        for step in list_checkpoint_steps(workdir / CHECKPOINTS_DIRECTORY)
        if step in record.get("permanent_steps", ()) or (interval and step % interval == 0)
    ]


def write_run_record(workdir: Path, record: RunRecord) -> None:
    """Replaces config.json in `workdir` with `record`, and carries its permanent steps over."""
    record = record | {"permanent_steps": list_permanent_steps(workdir)}
    write_text_atomically(workdir / CONFIG_FILENAME, json.dumps(record, indent=2) + "\n")


def _to_json_value(value: Any) -> Any:
    """Converts `value` to JSON types. Classes and functions become names, never to be imported."""

    def serialize(item: Any) -> Any:
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        definition = getattr(item, "func", item)  # unwraps a partial
        if not hasattr(definition, "__qualname__"):
            definition = type(definition)
        prefix = "cavia_jax." if definition.__module__.startswith("cavia_jax.") else ""
        return prefix + definition.__qualname__

    return json.loads(json.dumps(value, default=serialize))


def check_workdir(workdir: Path, experiment: Experiment, streams: Sequence[Stream] = ()) -> None:
    """Raises CaviaError unless `workdir` is unused, or holds `experiment` on the same data."""
    steps = list_checkpoint_steps(workdir / CHECKPOINTS_DIRECTORY)
    has_weights = _has_weights(workdir)
    if experiment.config.resume_from and not has_weights:
        _check_resume_from(experiment)
    if not (workdir / CONFIG_FILENAME).exists():
        if not _has_only_startup_files(workdir):
            check_output_directory(workdir)
        return
    stored, current = read_run_record(workdir), describe_run(experiment, streams)
    if not has_weights:
        return
    if get_model_kind(stored) != get_model_kind(current):
        raise CaviaError(f"{workdir} holds a run of another model.", hint=_NEW_WORKDIR_HINT)

    hint = _NEW_WORKDIR_HINT
    if steps:
        checkpoint = workdir / CHECKPOINTS_DIRECTORY / str(steps[-1])
        hint += f" To continue there from these weights, add --config.resume_from={checkpoint}"
    if changes := _describe_config_changes(stored, current, experiment):
        raise CaviaError(f"{workdir} was trained with {'; '.join(changes.values())}.", hint=hint)
    _check_input_models(workdir, stored, current)
    stored_data = stored.get("data", {})
    rebuilt_names = [
        name
        for name, fingerprint in current["data"].items()
        if not is_same_content(stored_data.get(name, fingerprint), fingerprint)
    ]
    if rebuilt_names:
        raise CaviaError(
            f"{workdir} was trained on other data than is now in {', '.join(rebuilt_names)}, "
            "and resumes only if the old set is restored.",
            hint=hint,
        )


def _has_only_startup_files(workdir: Path) -> bool:
    return workdir.is_dir() and all(
        entry.name.startswith(_STARTUP_FILE_PREFIXES) for entry in list_directory(workdir)
    )


def _check_resume_from(experiment: Experiment) -> None:
    """Raises CaviaError unless `resume_from` is a complete checkpoint that fits `experiment`."""
    checkpoint = resolve_path(experiment.config.resume_from)
    current = describe_run(experiment)
    source_workdir, step = checkpoint.parent.parent, checkpoint.name
    sibling_steps = list_checkpoint_steps(checkpoint.parent)
    if not step.isdigit() or int(step) not in sibling_steps:
        steps = sibling_steps or list_checkpoint_steps(checkpoint / CHECKPOINTS_DIRECTORY)
        choices = f", where STEP is one of {', '.join(map(str, steps))}" if steps else ""
        raise CaviaError(
            f"resume_from: {checkpoint} is no checkpoint. "
            f"Name WORKDIR/{CHECKPOINTS_DIRECTORY}/STEP{choices}."
        )
    if int(step) > experiment.config.steps:
        raise CaviaError(
            f"resume_from: step {step} is past config.steps={experiment.config.steps}."
        )

    stored = read_run_record(source_workdir)
    changes = _describe_config_changes(stored, current, experiment)
    current_structure = _get_state_structure(current)
    for key, value in _get_state_structure(stored).items():
        if current_structure.get(key) != value:
            raise CaviaError(
                f"resume_from: {source_workdir} has another {key}, so its state does not fit. "
                "To take only its weights, use init_from."
            )
    _check_input_models(source_workdir, stored, current)
    changes.pop("resume_from", None)
    settings = "; ".join(changes.values()) or "the same settings"
    log.info(f"{source_workdir} was trained with {settings}.")


def _get_state_structure(record: RunRecord) -> dict[str, Any]:
    """Returns the values in `record` that determine the shapes of `TrainState`, by dotted key."""
    config = record["config"]
    optimizer = {"name": config["optimizer"]["name"], "ema": bool(config["optimizer"]["ema_decay"])}
    networks = record["model"] | {"settings": {}, "unit": {}}
    values = {"kind": get_model_kind(record), "lora": config["lora"], "optimizer": optimizer}
    values[CLASS_KEY] = record.get(CLASS_KEY)
    return flatten_dict(values | networks, sep=".")


def _describe_config_changes(
    stored: RunRecord, current: RunRecord, experiment: Experiment
) -> dict[str, str]:
    """Returns "key=stored, not current" for each immutable key that differs, by dotted key."""
    # A key that an earlier release lacked had its "earlier_value", or else today's default.
    default_config = type(experiment.config)(experiment=type(experiment))
    defaults = _to_json_value(default_config.resolve_inherited_defaults(None))
    defaults |= _get_earlier_values(default_config)
    old = _get_immutable_values(defaults) | _get_immutable_values(stored["config"])
    new = _get_immutable_values(current["config"])
    changed_keys = (key for key in sorted(old | new) if old.get(key) != new.get(key))
    return {key: f"{key}={old.get(key)}, not {new.get(key)}" for key in changed_keys}


def _get_immutable_values(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the values in `config` that a resumed run must keep, by dotted key."""
    values = {key: value for key, value in config.items() if key not in _MUTABLE_ON_RESUME_KEYS}
    return flatten_dict(values | {"sources": sorted(config["sources"].items())}, sep=".")


def _check_input_models(workdir: Path, stored: RunRecord, current: RunRecord) -> None:
    """Raises CaviaError if `init_from` or a teacher differs between `stored` and `current`."""

    def flatten_description(record: RunRecord) -> dict[Any, Any]:
        description = {"start": record.get("start", current["start"])}
        return flatten_dict(description, is_leaf=lambda path, _: "origin" in path)

    # A later release may describe a model by more keys, but gives it the same origin.
    if not flatten_description(stored).items() <= flatten_description(current).items():
        init_from = current["config"]["init_from"]
        raise CaviaError(
            f"{workdir} started from another model than init_from={init_from!r} now holds.",
            hint=format_changed_base_hint(stored),
        )
    for name, fingerprint in stored.get("weights", {}).items():
        if name not in current["weights"] or not is_same_content(
            fingerprint, current["weights"][name]
        ):
            raise CaviaError(
                f"{workdir} was trained with other weights than {name} has now.",
                hint="Restore those, or start afresh in another --workdir.",
            )


def is_finished(workdir: Path, experiment: Experiment) -> bool:
    """Returns whether `workdir` has the final model. Raises CaviaError if it is unreachable."""
    final_step = experiment.config.steps
    saved_steps = list_checkpoint_steps(workdir / CHECKPOINTS_DIRECTORY)
    if saved_steps and saved_steps[-1] > final_step:
        raise CaviaError(
            f"{workdir} is at step {saved_steps[-1]} already, past config.steps={final_step}."
        )
    if not (workdir / MODEL_DIRECTORY / MANIFEST_FILENAME).exists():
        return False
    model = experiment.folder_type.open(workdir / MODEL_DIRECTORY)
    if (model.origin["step"], model.config) == (final_step, experiment.model.config):
        return True
    if not saved_steps:
        raise CaviaError(
            f"{workdir} has a model but no checkpoint to resume from.",
            hint=f"Choose another --workdir, with --config.init_from={workdir}",
        )
    return False


def prepare_model_directory(workdir: Path) -> None:
    """Renames an earlier workdir/model to model-STEP."""
    model_directory = workdir / MODEL_DIRECTORY
    if model_directory.exists():
        manifest_file = model_directory / MANIFEST_FILENAME
        label = (
            read_json(manifest_file)["origin"]["step"] if manifest_file.exists() else "unfinished"
        )
        rename_to_backup(model_directory, f"{MODEL_DIRECTORY}-{label}")
