"""Resolves `remat="auto"` to the least recomputation that fits a device's memory."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from cavia_jax.models.config import REMAT_POLICIES
from cavia_jax.training import hardware
from cavia_jax.training.experiment import Experiment

Step = TypeVar("Step")

log = logging.getLogger(__name__)


def get_memory_limit(device: Any) -> float | None:
    """Returns the bytes that a step may take on `device`, or None for a CPU."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    chip = hardware.identify_chip(device.device_kind)
    return limit and min(limit, hardware.USABLE_MEMORY_FRACTION * chip.memory if chip else limit)


def list_candidates(
    experiment: Experiment, limit_bytes: float | None, estimate_bytes: Callable[[Experiment], int]
) -> list[Experiment]:
    """Returns `experiment` with each remat policy to try, from the least recomputation on.

    "auto" starts at the first policy whose `estimate_bytes` is within `limit_bytes`, and ends with
    full rematerialisation, which is its only policy without a limit.
    """
    if experiment.config.remat != "auto":
        return [experiment]
    configs = (dataclasses.replace(experiment.config, remat=remat) for remat in REMAT_POLICIES)
    candidates = [dataclasses.replace(experiment, config=config) for config in configs]
    while len(candidates) > 1 and not (
        limit_bytes and estimate_bytes(candidates[0]) <= limit_bytes
    ):
        del candidates[0]
    return candidates


def compile_first_fitting(
    candidates: Sequence[Experiment],
    compile_step: Callable[[Experiment], Step],
    fits: Callable[[Step], bool],
) -> Step:
    """Returns the compiled step of the first of `candidates` that `fits`, or else of the last."""
    for experiment in candidates[:-1]:
        try:
            if fits(step := compile_step(experiment)):
                return step
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):  # with which a TPU's compiler refuses it
                raise
        log.info(f"The step does not fit with remat={experiment.config.remat} after all.")
    return compile_step(candidates[-1])
