"""The flags that join several processes, for the commands that can use them."""

import argparse

from cavia_jax.errors import CaviaError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several processes")
    group.add_argument(
        "--distributed",
        action=argparse.BooleanOptionalAction,
        help="find the others from Cloud TPU, GKE, Slurm or Open MPI; default: only on a TPU pod",
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="or name the first by hand")
    group.add_argument("--processes", type=int, metavar="N", help="with --coordinator")
    group.add_argument("--process-id", type=int, metavar="I", help="with --coordinator; from 0")


def join_processes(args: argparse.Namespace) -> None:
    """Initialises distributed JAX if the flags in `args` or the environment ask for it."""
    from cavia_jax.training import multihost

    manual_settings = (args.coordinator, args.processes, args.process_id)
    if None not in manual_settings:
        multihost.join_coordinator(*manual_settings)
    elif any(value is not None for value in manual_settings):
        raise CaviaError("--coordinator, --processes and --process-id go together.")
    elif is_distributed(args):
        multihost.join_cluster()


def is_distributed(args: argparse.Namespace) -> bool:
    """Returns whether this process is one of several, by `args` or else by the environment."""
    from cavia_jax.training.multihost import is_tpu_pod

    return bool(
        args.coordinator or (is_tpu_pod() if args.distributed is None else args.distributed)
    )
