"""Sets up a run, trains it to its last step, and exports its model."""

import contextlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from cavia_jax import sharding
from cavia_jax.data.loader import iterate_batches
from cavia_jax.data.mixture import Stream
from cavia_jax.errors import CaviaError
from cavia_jax.io import lock, storage
from cavia_jax.io.outputs import resolve_path
from cavia_jax.training import checkpoints, gradients, multihost, plan, preflight, remat
from cavia_jax.training.config import RunConfig
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.runner import CompiledStep, StepRunner, load_batch_shapes
from cavia_jax.training.step import TrainState
from cavia_jax.training.validation import Validator
from cavia_jax.training.workdir import (
    adopt_stored_values,
    check_workdir,
    describe_run,
    is_finished,
    prepare_model_directory,
    write_run_record,
)
from cavia_jax.weights.folder import Folder
from cavia_jax.weights.runs import CHECKPOINTS_DIRECTORY, MODEL_DIRECTORY

_WORKDIR_IN_USE_HINT = (
    "Stop it, or choose another --workdir. The processes of one run need --distributed."
)

log = logging.getLogger(__name__)


def train(
    config: RunConfig,
    workdir: str | Path,
    progress: bool = False,
    devices: Sequence[Any] | None = None,
) -> Folder:
    """Trains the model of `config`, as `cavia train` does. Every process of a run must call it.

    Args:
        config: the run's settings, as `read_config` returns them.
        workdir: a new or empty directory or gs:// path, or one whose run is to be resumed from
            its newest checkpoint.
        progress: shows a progress bar.
        devices: the JAX devices to train on; by default, all.

    Returns:
        The trained model, in workdir/model.

    Raises:
        CaviaError: if an input is missing, `workdir` holds another run, a check before the first
            step fails, a write fails, or SIGTERM or Ctrl-C stops the run after a checkpoint.
    """
    experiment = multihost.run_on_all_processes(preflight.open_experiment, config)
    model_directory = run_experiment(experiment, resolve_path(workdir), progress, devices)
    return multihost.run_on_all_processes(
        experiment.folder_type.open, model_directory, type(experiment.model)
    )


def run_experiment(
    experiment: Experiment,
    workdir: Path,
    progress: bool = False,
    devices: Sequence[Any] | None = None,
) -> Path:
    """Trains an opened `experiment` as `train` does, and returns the path of its model."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise CaviaError(
            f"These devices span {jax.process_count()} hosts, and JAX is not distributed.",
            hint="Add --distributed.",
        )
    preflight.configure_shared_compilation_cache()
    experiment = multihost.run_on_all_processes(adopt_stored_values, experiment, workdir)
    config = experiment.config
    multihost.run_on_all_processes(experiment.get_weight_shapes)  # raises for an invalid model
    streams = multihost.run_on_all_processes(experiment.streams, "train")
    multihost.run_on_process_zero(check_workdir, workdir, experiment, streams)
    if multihost.run_on_all_processes(is_finished, workdir, experiment):
        return workdir / MODEL_DIRECTORY

    mesh = _make_training_mesh(experiment, streams, devices or jax.devices())
    batch_shapes = multihost.run_on_all_processes(
        load_batch_shapes, streams, config.batch_size, mesh
    )
    validator = multihost.run_on_all_processes(Validator, experiment, mesh, workdir)
    memory_limit = remat.get_memory_limit(mesh.local_devices[0])
    candidates = remat.list_candidates(
        experiment, memory_limit, lambda candidate: plan.estimate_total_bytes(candidate, mesh)
    )
    _check_numerics(candidates[0], streams, mesh)

    with contextlib.ExitStack() as exit_stack:
        _lock_workdir(workdir, exit_stack)
        state = _restore_or_init_state(experiment, mesh, workdir)
        steps = range(int(state.step), config.steps)
        frozen = multihost.run_on_all_processes(experiment.load_frozen_params, mesh)
        compiled_step = remat.compile_first_fitting(
            candidates,
            lambda candidate: CompiledStep(
                candidate, mesh, state, frozen, batch_shapes if steps else []
            ),
            lambda step: step.count_peak_bytes() <= (memory_limit or 0),
        )
        # Recorded last, so that a run that cannot start leaves the workdir free for another config.
        multihost.run_on_process_zero(
            lambda: write_run_record(workdir, describe_run(experiment, streams))
        )
        if steps:
            batches = iterate_batches(
                streams, config.batch_size, steps, mesh, config.loader_threads
            )
            runner = StepRunner(config, compiled_step, validator, workdir, progress)
            state = runner.run(state, batches)
        _export_model(experiment, state, workdir)
    return workdir / MODEL_DIRECTORY


def _make_training_mesh(
    experiment: Experiment, streams: Sequence[Stream], devices: Sequence[Any]
) -> Mesh:
    """Returns the mesh of `devices`. Raises CaviaError if the batches do not divide over it."""
    config, max_views = experiment.config, max(stream.views for stream in streams)
    mesh_config = config.mesh.resolve_for_batch(
        config.samples_per_pass, max_views, len(devices), experiment.get_latent_width()
    )
    mesh = sharding.make_mesh(mesh_config, devices)
    preflight.check_batch_layout(config, mesh, max_views)
    return mesh


def _check_numerics(experiment: Experiment, streams: Sequence[Stream], mesh: Mesh) -> None:
    """Checks the attention kernels and the sharded gradients, if the config enables that."""
    config, view_counts = experiment.config, {stream.views for stream in streams}
    if config.check_kernels:
        shapes, dtype = experiment.attention_shapes(), experiment.dtype
        query_shards = sharding.count_width_shards(
            (config.samples_per_pass, min(view_counts)), mesh
        )
        multihost.run_on_all_processes(
            preflight.check_kernels, shapes, dtype, experiment.masks_keys, query_shards
        )
    if config.check_gradients:
        gradients.check_sharded_gradients(experiment, view_counts, mesh)


def _lock_workdir(workdir: Path, exit_stack: contextlib.ExitStack) -> None:
    """Creates `workdir`, locks it until `exit_stack` closes, and checks that it is shared."""
    multihost.run_on_process_zero(partial(workdir.mkdir, parents=True, exist_ok=True))
    multihost.run_on_process_zero(
        lambda: exit_stack.enter_context(lock.lock_directory(workdir, _WORKDIR_IN_USE_HINT))
    )
    preflight.check_workdir_is_shared(workdir)


def _restore_or_init_state(experiment: Experiment, mesh: Mesh, workdir: Path) -> TrainState:
    """Returns the workdir's newest checkpoint, else that of `resume_from`, else a new state."""
    shapes = experiment.get_state_shapes(mesh)
    state = checkpoints.restore_newest(workdir / CHECKPOINTS_DIRECTORY, shapes)
    if not state and experiment.config.resume_from:
        state = checkpoints.restore_checkpoint(resolve_path(experiment.config.resume_from), shapes)
    if state:
        log.info(f"Resuming from step {int(state.step)}.")
        return state
    shardings = sharding.get_weight_shardings(shapes, mesh)
    init_state = jax.jit(experiment.train_step.init, out_shardings=shardings, donate_argnums=0)
    return init_state(storage.with_retries(experiment.init_trainable_params)(mesh))


def _export_model(experiment: Experiment, state: TrainState, workdir: Path) -> None:
    """Gathers the evaluation weights of `state`, and writes workdir/model from process 0."""
    params = multihost.allgather_to_host(state.eval_params)
    origin = {"step": int(state.step)}

    @storage.with_retries
    def write_model() -> None:
        prepare_model_directory(workdir)
        experiment.export(params, workdir / MODEL_DIRECTORY, origin)

    log.info("Writing the model.")
    with checkpoints.translate_write_errors(workdir / CHECKPOINTS_DIRECTORY):
        if multihost.is_process_zero():
            write_model()
