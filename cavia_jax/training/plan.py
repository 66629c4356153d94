"""Estimates a run's memory, FLOPs and step time, without its hardware, data or weights."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding

from cavia_jax import sharding
from cavia_jax.data.clip import Batch
from cavia_jax.errors import CaviaError
from cavia_jax.models.config import Remat
from cavia_jax.sampling.memory_estimation import count_bytes
from cavia_jax.training import costs, preflight, remat
from cavia_jax.training.config import RunConfig
from cavia_jax.training.experiment import Experiment
from cavia_jax.training.hardware import USABLE_MEMORY_FRACTION, Chip
from cavia_jax.weights import lora
from cavia_jax.weights.finding import ModelNotFoundError


@dataclass(frozen=True)
class Plan:
    """The estimates that `cavia plan` prints."""

    mesh: dict[str, int]
    remat: Remat
    memory: dict[str, int]  # bytes on one chip, by category
    flops: float  # of an average step
    seconds_per_step: float
    assumptions: list[str]


def make_plan(
    config: RunConfig, chip: Chip, chips_per_slice: int, slice_count: int, mfu: float
) -> Plan:
    """Estimates the run of `config` on `slice_count` slices of `chip`, at utilisation `mfu`."""
    if slice_count < 1 or not 0 < mfu <= 1:
        raise CaviaError(
            f"Cannot plan for {slice_count} slices at an MFU of {mfu}.",
            hint="--slices must be at least 1, and --mfu above 0 and at most 1.",
        )
    if config.dtype == "auto":
        config = dataclasses.replace(config, dtype=chip.dtype)
    experiment = open_experiment_for_planning(config)
    batches, data_assumptions = experiment.planned_batches(config.batch_size)
    max_views = max(jax.tree.leaves(batch)[0].shape[1] for _, batch in batches)
    chip_count = chips_per_slice * slice_count
    mesh_config = config.mesh.resolve_for_batch(
        config.samples_per_pass, max_views, chip_count, experiment.get_latent_width()
    )
    mesh = sharding.make_abstract_mesh(mesh_config.shape(chip_count, slice_count))
    preflight.check_batch_layout(config, mesh, max_views)
    memories = {}  # by remat policy, since each takes seconds to trace

    def estimate_bytes(candidate: Experiment) -> int:
        memories[candidate.model.remat] = memory = estimate_memory(candidate, mesh)
        return sum(memory.values())

    experiment, *_ = remat.list_candidates(
        experiment, USABLE_MEMORY_FRACTION * chip.memory, estimate_bytes
    )
    policy = experiment.model.remat

    with costs.use_abstract_tpu():
        flops = sum(
            fraction * costs.count_step_flops(experiment, batch)
            for fraction, batch in batches
            if fraction
        )
    assumptions = [
        f"The run reaches an MFU of {mfu:.0%} of {chip.flops / 1e12:g} TFLOP/s per chip; "
        "checkpoints, validation and compiling are left out.",
        f"It computes in {config.dtype}, with remat={policy}.",
        "Activations are estimated from the traced step, and the other rows are exact. "
        "The runtime's own memory is left out.",
    ]
    if data_assumptions:
        assumptions.append(data_assumptions)
    if config.init_from and not experiment.pretrained_model:
        assumptions.append(f"{config.init_from} does not exist yet, so it is assumed to be SVD.")
    step_seconds = flops / (mfu * chip.flops * mesh.size)
    memory = memories.get(policy) or estimate_memory(experiment, mesh)
    return Plan(dict(mesh.shape), policy, memory, flops, step_seconds, assumptions)


def open_experiment_for_planning(config: RunConfig) -> Experiment:
    """Opens the experiment of `config`, without its pretrained model if that does not exist yet."""
    with contextlib.suppress(ModelNotFoundError):
        return config.experiment.open(config)
    return config.experiment(config)


def get_largest_batch(experiment: Experiment) -> Batch:
    """Returns the abstract global batch that needs the most memory."""
    batches, _ = experiment.planned_batches(experiment.config.batch_size)
    return batches[-1][1]


def trace_step(experiment: Experiment, mesh: sharding.AnyMesh) -> jax.stages.Traced:
    """Traces the training step on the largest batch, from shapes alone. `mesh` must be active."""
    state = experiment.get_state_shapes(mesh)
    _, frozen = experiment.get_weight_shapes()
    return experiment.train_step.make_jitted_step(state, mesh).trace(
        state,
        sharding.with_weight_shardings(frozen, mesh),
        _with_batch_shardings(get_largest_batch(experiment), mesh),
        jax.eval_shape(jax.random.key, 0),
    )


def estimate_memory(experiment: Experiment, mesh: sharding.AnyMesh) -> dict[str, int]:
    """Returns the bytes on one accelerator of `mesh` during the largest step, by category."""
    config = experiment.config
    state = experiment.get_state_shapes(mesh)
    trainable, frozen = experiment.get_weight_shapes()
    sharded_bytes = sharding.count_bytes_per_device(state.params)
    unsharded_bytes = count_bytes(trainable)
    merged = jax.eval_shape(lora.merge_params, trainable, frozen)
    gathered_leaves = jax.tree.leaves([merged[name] for name in merged if name in trainable])
    gathered_bytes = sum(leaf.size for leaf in gathered_leaves) * experiment.dtype.itemsize

    batch = get_largest_batch(experiment)
    views = jax.tree.leaves(batch)[0].shape[1]
    pass_shape = (config.samples_per_pass, views)
    pass_sharding = NamedSharding(mesh, sharding.get_batch_spec(pass_shape, mesh))
    width_shards = sharding.count_width_shards(pass_shape, mesh, experiment.get_latent_width())
    local_experiment = experiment.scale_width(1 / width_shards)
    with costs.use_abstract_tpu():
        local_batch = {
            name: x.update(shape=(*pass_sharding.shard_shape(pass_shape), *x.shape[2:]))
            for name, x in get_largest_batch(local_experiment).items()
        }
        gradient_fraction = sharded_bytes / unsharded_bytes
        activation_bytes = costs.estimate_activation_bytes(
            local_experiment, local_batch, gradient_fraction
        )
    if width_shards > 1:
        batches, _ = experiment.planned_batches(config.samples_per_pass)
        activation_bytes += costs.estimate_key_value_bytes(experiment, batches[-1][1], mesh)
    sharded_frozen = sharding.with_weight_shardings(frozen, mesh)
    return {
        "trained weights": sharded_bytes,
        "optimiser": sharding.count_bytes_per_device(state.optimizer),
        "EMA": sharding.count_bytes_per_device(state.ema),
        "frozen weights": sharding.count_bytes_per_device(sharded_frozen),
        "batch": sharding.count_bytes_per_device(_with_batch_shardings(batch, mesh)),
        "gathered weights": gathered_bytes if sharded_bytes < unsharded_bytes else 0,
        "accumulated gradients": sharded_bytes if config.accumulation > 1 else 0,
        "activations and gradients": activation_bytes,
    }


def estimate_total_bytes(experiment: Experiment, mesh: sharding.AnyMesh) -> int:
    """Returns the sum of `estimate_memory` for `experiment` on `mesh`."""
    return sum(estimate_memory(experiment, mesh).values())


def get_compiled_memory(compiled_step: Any) -> dict[str, int]:
    """Returns the compiler's own byte counts for `compiled_step`, by category."""
    analysis = compiled_step.memory_analysis()
    return {
        "state, weights and batch": analysis.argument_size_in_bytes,
        "new outputs": analysis.output_size_in_bytes - analysis.alias_size_in_bytes,
        "temporary": analysis.temp_size_in_bytes,
    }


def _with_batch_shardings(batch: Batch, mesh: sharding.AnyMesh) -> Batch:
    return sharding.with_shardings(batch, sharding.get_batch_shardings(batch, mesh))
