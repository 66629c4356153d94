"""Train a model. Running the same command again resumes."""

import argparse
import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cavia_jax.cli import _arguments, _cluster
from cavia_jax.errors import CaviaError, MissingInputsError, format_for_terminal

USES_JAX = True

# XPK, and the scripts in launch/, restart a run after the exit codes 42 and 127 to 255.
RETRY_EXIT_CODE = 42
PREEMPTED_EXIT_CODE = 128 + 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_config_arguments(parser)
    parser.add_argument(
        "--workdir", help="a directory or a gs:// path; default: runs/<config name>"
    )
    _cluster.add_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    """Trains, and maps each kind of failure to the exit code that the launchers act on."""
    import jax

    from cavia_jax.io.storage import is_transient_error
    from cavia_jax.training import multihost
    from cavia_jax.training.runner import PreemptedError

    exit_code = 1
    try:
        _run_training(args)
    except PreemptedError as stop:
        print(f"cavia: {stop}", file=sys.stderr)
        sys.exit(exit_code := PREEMPTED_EXIT_CODE)
    except MissingInputsError as error:
        sys.exit("\n".join(f"cavia: {line}" for line in error.format_with_hint().splitlines()))
    except Exception as error:
        if isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
            raise CaviaError(
                f"{str(error).splitlines()[0]} Raise --config.accumulation or use LoRA; "
                "`cavia plan` shows what fits."
            ) from error
        if is_transient_error(error):
            print(f"cavia: {format_for_terminal(error)}", file=sys.stderr)
        elif multihost.is_lost_device_or_host(error) and _cluster.is_distributed(args):
            traceback.print_exc()
        else:
            raise
        sys.exit(exit_code := RETRY_EXIT_CODE)
    finally:
        if sys.exception():
            multihost.schedule_forced_exit(exit_code)


def _run_training(args: argparse.Namespace) -> None:
    """Reads the config that `args` names, joins the other processes, and trains."""
    from cavia_jax.io.outputs import resolve_default_path
    from cavia_jax.io.storage import with_retries
    from cavia_jax.training import hardware, multihost
    from cavia_jax.training.config import read_config
    from cavia_jax.training.loop import train

    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # the older name, which clashes
        # JAX would keep to 75% of a GPU, and full fine-tuning needs more of 40 GB than that.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(hardware.USABLE_MEMORY_FRACTION))

    config = with_retries(read_config)(args.config, dict(args.overrides))
    workdir = args.workdir or resolve_default_path(f"runs/{Path(args.config).stem}")
    _cluster.join_processes(args)

    with _show_library_log(logging.INFO if multihost.is_process_zero() else logging.WARNING):
        model = train(config, workdir, progress=True)
    if multihost.is_process_zero():
        print(f"The model is in {model.path}")


@contextlib.contextmanager
def _show_library_log(level: int) -> Iterator[None]:
    """Shows the library's log messages from `level` up, above the progress bar."""
    from tqdm.contrib.logging import logging_redirect_tqdm

    # Orbax and gcsfs log a traceback for each write that fails, and then raise the error too.
    for name in ("absl", "asyncio", "gcsfs"):
        logging.getLogger(name).addFilter(_has_no_traceback)
    sys.unraisablehook = _report_unraisable_error
    log = logging.getLogger("cavia_jax")
    log.setLevel(level)
    # Orbax gives the root logger a handler, which would repeat each line.
    log.handlers, log.propagate = [logging.StreamHandler()], False
    try:
        with logging_redirect_tqdm([log]):
            yield
    finally:
        log.handlers, log.propagate = [], True


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


def _report_unraisable_error(unraisable: Any) -> None:
    """Reports `unraisable`, unless it is an Orbax write that outlived its failed event loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
