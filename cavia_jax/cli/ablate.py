"""Train the paper's four variants and the warp on synthetic scenes, and compare them."""

import argparse

from cavia_jax.cli import _arguments

USES_JAX = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_config_arguments(parser, default="ablation_small")
    add = parser.add_argument
    add("--out", required=True, help="for five workdirs and report.json; run again to resume")
    add("--scenes", type=int, default=64, help="unseen scenes to score; default: %(default)s")


def run_command(args: argparse.Namespace) -> None:
    from cavia_jax.errors import CaviaError
    from cavia_jax.evaluation.ablation.study import REPORT_FILENAME, run_study
    from cavia_jax.evaluation.ablation.table import format_table
    from cavia_jax.training.config import read_config

    if any(key.startswith("switches") for key, _ in args.overrides):
        raise CaviaError("The variants set config.switches themselves.")
    config = read_config(args.config, dict(args.overrides))
    print(format_table(run_study(config, args.out, args.scenes, progress=True)))
    print(
        f"\nIn brackets: 95% intervals over {args.scenes} scenes. See {args.out}/{REPORT_FILENAME}"
    )
