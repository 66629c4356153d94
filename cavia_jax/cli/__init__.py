"""The `cavia` command.

Each public module is a subcommand with `add_arguments` and `run_command`. It imports JAX and the
other heavy libraries inside `run_command`, so that `--help` is immediate. One that samples or
trains sets `USES_JAX`.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from cavia_jax import __version__
from cavia_jax.errors import CaviaError, format_for_terminal
from cavia_jax.process import configure_process

COMMANDS = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


class Parser(argparse.ArgumentParser):
    """Reports a usage error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def build_parser() -> Parser:
    """Returns the parser with one subcommand for each module in `COMMANDS`."""
    parser = Parser(prog="cavia", description="Camera-controlled multi-view video diffusion.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run_command, uses_jax=getattr(module, "USES_JAX", False))
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line `argv`, or sys.argv. An error prints one line, and exits non-zero."""
    arguments = []
    for argument in sys.argv[1:] if argv is None else argv:
        # argparse cannot declare a family of flags such as --config.KEY=VALUE.
        is_config_key = argument.startswith("--config.")
        arguments += ["--set", argument.removeprefix("--config.")] if is_config_key else [argument]
    args = build_parser().parse_args(arguments)
    configure_process(uses_jax=args.uses_jax)
    try:
        args.run(args)
    except (CaviaError, OSError) as error:
        sys.exit(f"cavia: {' '.join(format_for_terminal(error).splitlines())}")
    except KeyboardInterrupt:
        print("cavia: interrupted", file=sys.stderr)
        if argv is None:  # run as a command, and not called from another program
            _exit_immediately(130)
        sys.exit(130)


def _exit_immediately(exit_code: int) -> NoReturn:
    """Exits without Python's shutdown, under which XLA's compiler threads would crash."""
    import multiprocessing

    for child in multiprocessing.active_children():
        child.kill()
    sys.stdout.flush()
    os._exit(exit_code)
