"""Runs the compiled step over the batches, with logging, validation, checkpoints and profiling."""

import contextlib
import logging
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cavia_jax import process
from cavia_jax.data.clip import Batch
from cavia_jax.data.loader import load_batch
from cavia_jax.data.mixture import Stream
from cavia_jax.errors import CaviaError
from cavia_jax.io import storage
from cavia_jax.models.codec import Params
from cavia_jax.training import costs, hardware, multihost
from cavia_jax.training.checkpoints import CheckpointWriter, translate_write_errors
from cavia_jax.training.config import RunConfig
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.metric_writers import MetricWriter, resolve_metric_writer
from cavia_jax.training.metrics import MetricAccumulator, WorkdirWriter
from cavia_jax.training.optimizer import get_last_learning_rate
from cavia_jax.training.plan import get_compiled_memory
from cavia_jax.training.step import Metrics, TrainState
from cavia_jax.training.validation import LogEntry, Validator
from cavia_jax.training.workdir import list_permanent_steps
from cavia_jax.weights.runs import CHECKPOINTS_DIRECTORY, read_run_record

PROFILED_STEP_COUNT = 5

log = logging.getLogger(__name__)


class PreemptedError(CaviaError):
    """The run got SIGTERM or Ctrl-C, and has saved a checkpoint of its last step."""


def load_batch_shapes(streams: Sequence[Stream], batch_size: int, mesh: Mesh) -> list[Batch]:
    """Loads one batch of each of `streams`, as a check, and returns the distinct shapes."""
    shapes = {}
    for stream in streams:
        batch = load_batch(stream, np.arange(batch_size), mesh)
        shapes[_get_shape_key(batch)] = jax.tree.map(ocp.utils.to_shape_dtype_struct, batch)
    return list(shapes.values())


def _get_shape_key(batch: Batch) -> Hashable:
    return tuple((name, leaf.shape) for name, leaf in sorted(batch.items()))


class CompiledStep:
    """The training step, compiled ahead for every batch shape, so that errors show before step 1.

    Args:
        experiment: provides the step.
        mesh: the devices.
        state: gives the shapes and shardings of the state.
        frozen: the weights that do not train.
        batch_shapes: the abstract batches, from `load_batch_shapes`.
    """

    def __init__(
        self,
        experiment: Experiment,
        mesh: Mesh,
        state: TrainState,
        frozen: Params,
        batch_shapes: Sequence[Batch],
    ) -> None:
        self.frozen = frozen
        replicated = NamedSharding(mesh, PartitionSpec())
        seed = experiment.config.seed
        self._key = jax.jit(lambda: jax.random.key(seed), out_shardings=replicated)()
        self._programs = {}
        chip = hardware.identify_chip(mesh.devices.flat[0].device_kind)
        for shape_index, batch in enumerate(batch_shapes):
            batch_size, views = jax.tree.leaves(batch)[0].shape[:2]
            log.info(
                f"Compiling the step for {batch_size} × {views} views on {dict(mesh.shape)} "
                f"with remat={experiment.model.remat} "
                f"(shape {shape_index + 1} of {len(batch_shapes)})."
            )
            with jax.set_mesh(mesh):
                jitted_step = experiment.train_step.make_jitted_step(state, mesh)
                lowered_step = jitted_step.lower(state, frozen, batch, self._key)
            ideal_seconds = 0.0
            if chip:
                ideal_seconds = costs.count_step_flops(experiment, batch) / (chip.flops * mesh.size)
            self._programs[_get_shape_key(batch)] = lowered_step.compile(), ideal_seconds

    def count_peak_bytes(self) -> int:
        """Returns the compiler's figure for the largest program's memory on one device."""
        memories = (get_compiled_memory(program) for program, _ in self._programs.values())
        return max((sum(memory.values()) for memory in memories), default=0)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics, float]:
        """Dispatches one step on `batch`, and donates `state`. It does not wait for the device.

        Returns:
            The next state, the metrics, and the step's seconds at peak FLOP/s (0 if unknown).
        """
        program, ideal_seconds = self._programs[_get_shape_key(batch)]
        state, metrics = program(state, self.frozen, batch, self._key)
        return state, metrics, ideal_seconds


class StepRunner:
    """The training loop. Every process runs it, and process 0 writes the metrics."""

    def __init__(
        self,
        config: RunConfig,
        compiled_step: CompiledStep,
        validator: Validator,
        workdir: Path,
        show_progress: bool,
    ) -> None:
        self._config = config
        self._compiled_step = compiled_step
        self._validator = validator
        self._workdir = workdir
        self._checkpoint_directory = workdir / CHECKPOINTS_DIRECTORY
        self._show_progress = show_progress and multihost.is_process_zero()
        self._workdir_writer: WorkdirWriter | None = None
        self._metric_writers: list[MetricWriter] = []  # it, and the config's

    def run(self, state: TrainState, batches: Iterable[Batch]) -> TrainState:
        """Takes one step from `state` for each of `batches`, and returns the final state.

        Raises:
            PreemptedError: if SIGTERM or Ctrl-C arrives before the last step.
        """
        config, initial_step = self._config, int(state.step)
        initial_entry = self._validator.run_initial_validation(
            initial_step, state.eval_params, self._compiled_step.frozen
        )
        with contextlib.ExitStack() as exit_stack, contextlib.ExitStack() as profiler_stack:
            exit_stack.enter_context(process.disable_malloc_trim())
            should_stop = exit_stack.enter_context(multihost.handle_preemption())
            self._open_writers(initial_step, initial_entry, exit_stack)

            for step, batch in enumerate(batches, initial_step + 1):
                state, metrics, ideal_seconds = self._compiled_step(state, batch)
                self._accumulator.add(metrics, ideal_seconds)
                is_last = step == config.steps
                is_preempted = should_stop(step) and not is_last

                if is_last or step % config.log_every == 0 or self._validator.is_due(step):
                    # A preempted run has only seconds left, which the checkpoint needs.
                    self._log_metrics(step, state, validate=not is_preempted)
                if is_preempted or is_last or self._checkpoint_writer.is_due(step):
                    self._save_checkpoint(step, state)
                if is_preempted:
                    raise PreemptedError(
                        f"Stopped and saved at step {step}. The same command resumes."
                    )
                self._update_profiler(step, state, profiler_stack)
        return state

    def _open_writers(
        self, initial_step: int, initial_entry: LogEntry, exit_stack: contextlib.ExitStack
    ) -> None:
        """Opens the metric and checkpoint writers and progress bar, which `exit_stack` closes."""
        with translate_write_errors(self._checkpoint_directory):
            if multihost.is_process_zero():
                self._workdir_writer = storage.with_retries(WorkdirWriter)(
                    self._workdir, initial_step
                )
                self._add_metric_writer(self._workdir_writer, exit_stack)
                create_writer = resolve_metric_writer(self._config.metric_writer)
                self._add_metric_writer(create_writer(self._workdir, initial_step), exit_stack)
                if initial_entry.scalars and initial_step == 0:
                    self._write_entry(0, initial_entry)
        permanent_steps = multihost.run_on_all_processes(list_permanent_steps, self._workdir)
        self._checkpoint_writer = CheckpointWriter(
            self._checkpoint_directory, self._config, permanent_steps
        )
        exit_stack.callback(self._checkpoint_writer.close)
        self._accumulator = MetricAccumulator(self._config, initial_step, self._show_progress)
        exit_stack.callback(self._accumulator.close)

    def _add_metric_writer(self, writer: MetricWriter, exit_stack: contextlib.ExitStack) -> None:
        exit_stack.callback(writer.close)
        writer.write_config(storage.with_retries(read_run_record)(self._workdir)["config"])
        self._metric_writers.append(writer)

    def _write_entry(self, step: int, entry: LogEntry) -> None:
        for writer in self._metric_writers:
            for name, video in entry.videos.items():
                writer.write_video(step, name, *video)
            writer.write_scalars(step, entry.scalars)

    def _log_metrics(self, step: int, state: TrainState, validate: bool) -> None:
        """Writes the row of `step`, with the validation that is due if `validate` is set."""
        config, row, entry = self._config, self._accumulator.flush(step), LogEntry()
        row["learning_rate"] = get_last_learning_rate(
            config.optimizer, config.steps, state.optimizer
        )
        if validate:
            entry = self._validator.run_due_validation(
                step, state.eval_params, self._compiled_step.frozen
            )
        self._accumulator.reset_timer()  # validation does not count against the throughput
        with translate_write_errors(self._checkpoint_directory):
            self._checkpoint_writer.check_for_errors()
            self._write_entry(step, LogEntry(row | entry.scalars, entry.videos))
        self._accumulator.check_skipped_steps(step)

    def _save_checkpoint(self, step: int, state: TrainState) -> None:
        """Starts to write the checkpoint of `step`, and uploads the metrics up to it."""
        self._checkpoint_writer.save(step, state)
        with translate_write_errors(self._checkpoint_directory):
            if self._workdir_writer:
                self._workdir_writer.upload()

    def _update_profiler(
        self, step: int, state: TrainState, profiler_stack: contextlib.ExitStack
    ) -> None:
        """Starts process 0's trace after `config.profile_at`, and stops it some steps later."""
        first_step = self._config.profile_at
        if self._workdir_writer and step == first_step:
            jax.block_until_ready(state)
            trace_directory = self._workdir_writer.tensorboard_directory
            profiler_stack.enter_context(jax.profiler.trace(trace_directory))
        elif first_step and step == first_step + PROFILED_STEP_COUNT:
            jax.block_until_ready(state)
            profiler_stack.close()
