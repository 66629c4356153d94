"""Runs each measurement in its own process, and decides which of them may use the device."""

import fcntl
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from benchmarks.speed.rows import Row


def lock_device(workdir: Path) -> TextIO:
    """Takes the device's lock in shared mode, until the returned file is closed.

    Processes compile side by side under the shared lock. One that is timed makes it exclusive.
    """
    lock_file = (workdir / "lock").open("w")
    fcntl.flock(lock_file, fcntl.LOCK_SH)
    return lock_file


def run_row(row: Row, workdir: Path, timeout_seconds: float | None = None) -> str | None:
    """Measures `row` in a new process. Returns the reason if that fails, and otherwise None."""
    arguments = ["benchmarks.speed.measure", str(workdir), row.name]
    return run_module(row.name, arguments, workdir, row.runner != "ours", timeout_seconds)


def run_module(
    name: str,
    arguments: Sequence[str],
    workdir: Path,
    jax_on_cpu: bool = False,
    timeout_seconds: float | None = None,
) -> str | None:
    """Runs `python -m *arguments`, with its output in `workdir`/`name`.log.

    Returns:
        None on success, and otherwise the last line of the output or "timed out".
    """
    # The caches are in `workdir`, so that a new one measures compiling from nothing.
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_COMPILATION_CACHE_DIR": str(workdir.resolve() / "xla"),
        "TORCHINDUCTOR_CACHE_DIR": str(workdir.resolve() / "inductor"),
    }
    if jax_on_cpu:
        environment["JAX_PLATFORMS"] = "cpu"
    command = [sys.executable, "-m", *arguments]
    log_path, failure = workdir / f"{name}.log", None
    try:
        with log_path.open("w") as log:
            subprocess.run(
                command,
                stdout=log,
                stderr=log,
                env=environment,
                timeout=timeout_seconds,
                check=True,
            )
    except subprocess.TimeoutExpired:
        failure = "timed out"
    except subprocess.CalledProcessError:
        lines = log_path.read_text().strip().splitlines()
        failure = lines[-1][:200] if lines else "killed"
    print(name, f"failed: {failure}" if failure else "done", file=sys.stderr, flush=True)
    return failure
