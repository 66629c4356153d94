"""Compiles a run's step for a TPU topology, with libtpu and no accelerator."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from cavia_jax import sharding
from cavia_jax.errors import CaviaError, require_extra
from cavia_jax.training import plan
from cavia_jax.training.config import RunConfig
from cavia_jax.training.hardware import CHIPS, Chip


class TpuGeneration(NamedTuple):
    """How libtpu describes the slices of one kind of chip."""

    name: str
    rank: int  # of the grid of chips
    chip_config: str = "default"  # "megacore" makes one device of a chip's two cores
    devices_per_chip: int = 1


_GENERATIONS = {
    CHIPS["v4"]: TpuGeneration("v4", 3, "megacore"),
    CHIPS["v5p"]: TpuGeneration("v5", 3, "megacore"),
    CHIPS["v5e"]: TpuGeneration("v5e", 2),
    CHIPS["v6e"]: TpuGeneration("v6e", 2),
    CHIPS["tpu7x"]: TpuGeneration("tpu7x", 3, devices_per_chip=2),
}


def describe_topology(chip: Chip, device_count: int) -> dict[str, Any]:
    """Returns libtpu's arguments for the standard slice of `device_count` devices of `chip`."""
    if not (generation := _GENERATIONS.get(chip)):
        raise CaviaError(
            f"Only a TPU can be compiled for without the hardware, and not {chip.kind}.",
            hint="On that GPU, benchmarks/memory.py compiles the step.",
        )
    chip_count, rank = device_count // generation.devices_per_chip, generation.rank
    exponent = chip_count.bit_length() - 1
    if chip_count < 4 or device_count.bit_count() != 1:
        raise CaviaError(
            f"Compiling needs a slice of 4, 8, 16 or a higher power of two chips, not {chip_count}."
        )
    sides = [2 ** ((exponent + axis) // rank) for axis in range(rank)]
    if sides == [1, 2, 2]:
        sides.reverse()  # one host
    # Links wrap around in whole 4×4×4 cubes, and along the full 16 chips of a flat pod's side.
    wrap = [chip_count >= 64] * 3 if rank == 3 else [*(side == 16 for side in sides), False]
    return {
        "topology_name": f"{generation.name}:{'x'.join(map(str, sides))}",
        "chip_config_name": generation.chip_config,
        "chips_per_host_bounds": (2, 2, 1),
        "wrap": tuple(wrap),
    }


def make_tpu_devices(chip: Chip, devices_per_slice: int, slice_count: int) -> list[Any]:
    """Returns compile-only devices for `slice_count` slices. Needs TPU_SKIP_MDS_QUERY=1."""
    topology = describe_topology(chip, devices_per_slice)
    require_extra("tpu", "libtpu")
    try:
        description = topologies.get_topology_desc(
            platform="tpu", num_slices=slice_count, **topology
        )
    except RuntimeError as error:
        raise CaviaError(
            f"libtpu cannot describe {slice_count} × {topology['topology_name']}: "
            f"{str(error).splitlines()[0]}"
        ) from error
    return description.devices


def measure_step_memory(
    config: RunConfig, chip: Chip, axis_sizes: Mapping[str, int], devices: Sequence[Any]
) -> dict[str, int]:
    """Compiles the largest step of `config`, and returns the compiler's bytes per device.

    Args:
        config: the run's settings.
        chip: decides an "auto" dtype.
        axis_sizes: the mesh, as in `Plan.mesh`.
        devices: real or compile-only ones.

    Raises:
        CaviaError: if the compiler rejects the step, as a TPU's does when it does not fit.
    """
    if config.dtype == "auto":
        config = dataclasses.replace(config, dtype=chip.dtype)
    experiment = plan.open_experiment_for_planning(config)
    mesh_config = sharding.MeshConfig(**{axis: axis_sizes[axis] for axis in sharding.WEIGHT_AXES})
    mesh = sharding.make_mesh(mesh_config, devices)
    try:
        # Under `jax.set_mesh`, eager operations would run on devices that can only compile.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            compiled_step = plan.trace_step(experiment, mesh).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        raise CaviaError(f"The step does not compile: {str(error).splitlines()[0]}") from error
    return plan.get_compiled_memory(compiled_step)
