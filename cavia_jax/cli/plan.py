"""Estimate a run's memory per chip, FLOPs and duration. Needs no accelerator, data or weights."""

import argparse
import dataclasses
import os

from cavia_jax.cli import _arguments
from cavia_jax.process import disable_accelerators


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_config_arguments(parser)
    parser.add_argument(
        "--hardware", required=True, help="such as v5p-128 (64 chips), v6e-256, h100-8 or a100-40gb"
    )
    parser.add_argument("--slices", type=int, default=1, help="how many of those, or machines")
    parser.add_argument(
        "--mfu", type=float, default=0.3, help="the fraction of the peak rate; default: %(default)s"
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="also compile the step for that TPU, and print the compiler's memory; needs libtpu",
    )


def run_command(args: argparse.Namespace) -> None:
    disable_accelerators()
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu waits for a TPU VM's metadata server

    from cavia_jax.training import compile_check, hardware
    from cavia_jax.training.config import read_config
    from cavia_jax.training.plan import make_plan

    config = read_config(args.config, dict(args.overrides))
    chip, count = hardware.parse_hardware_name(args.hardware)
    chips = count * args.slices
    devices = compile_check.make_tpu_devices(chip, count, args.slices) if args.compile else []
    print(f"Tracing {args.config} for {chips} × {chip.kind}...", flush=True)
    plan = make_plan(config, chip, count, args.slices, args.mfu)

    hours = plan.seconds_per_step * config.steps / 3600
    print("Mesh:", ", ".join(f"{axis} {size}" for axis, size in plan.mesh.items()))
    _print_memory("Memory per chip:", plan.memory, chip.memory)
    print(f"FLOPs per step: {plan.flops / 1e12:.4g} TFLOP, in {plan.seconds_per_step:.3g} s")
    print(f"Duration: {hours:,.1f} hours for {config.steps:,} steps", end="")
    print(f" ({hours * chips:,.0f} chip-hours)")
    print("Assumptions:", *plan.assumptions, sep="\n  ")
    if args.compile:
        print("Compiling the step...", flush=True)
        config = dataclasses.replace(config, remat=plan.remat)
        memory = compile_check.measure_step_memory(config, chip, plan.mesh, devices)
        _print_memory("Memory per chip, from the compiler:", memory, chip.memory)


def _print_memory(title: str, memory: dict[str, int], chip_bytes: float) -> None:
    """Prints the bytes of each category in `memory`, and whether their sum fits in `chip_bytes`."""
    from cavia_jax.training.hardware import GIB, USABLE_MEMORY_FRACTION

    print(title)
    for name, size in memory.items():
        print(f"  {name:26}{size / GIB:7.2f} GiB")
    total, usable = sum(memory.values()), USABLE_MEMORY_FRACTION * chip_bytes
    verdict = "fits" if total <= usable else "does not fit"
    print(f"  {'total':26}{total / GIB:7.2f} GiB: {verdict} in the ", end="")
    print(f"{usable / GIB:.1f} usable of {chip_bytes / GIB:g} GiB")
