"""Coordinates the processes of one run: startup, errors, shared files and preemption."""

import contextlib
import os
import re
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from cavia_jax.errors import CaviaError
from cavia_jax.io import storage
from cavia_jax.io.outputs import is_bucket_path

MAX_MESSAGE_BYTES = 4096
EXIT_TIMEOUT_SECONDS = 20.0
_HINT_SEPARATOR = "\0"  # between a broadcast error's message and its hint
# XLA has one exception type, so only the message tells a lost device or host from a bad program.
_LOST_DEVICE_OR_HOST = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|DATA_LOSS):"
    r"|\bGloo\b|NCCL operation|Connection (reset|closed|refused)|Socket closed"
    r"|TPU initialization failed|halted unexpectedly|SLICE_FAILURE"
    r"|CUDA_ERROR_(\w+_UNCORRECTABLE|DEVICE_UNAVAILABLE|NO_DEVICE)"
)

Value = TypeVar("Value")


def is_tpu_pod() -> bool:
    """Returns whether the environment variables say that this host may be one of several."""
    hostnames = os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    if hostnames:  # GKE lists a slice's hosts, and Colab and Kaggle list their single host
        return "," in hostnames or os.environ.get("MEGASCALE_NUM_SLICES", "1") != "1"
    # A TPU VM lists nothing. JAX sets the first variable when it finds chips in the machine.
    return "TPU_ML_PLATFORM" in os.environ and "TPU_SKIP_MDS_QUERY" not in os.environ


def join_cluster() -> None:
    """Initialises distributed JAX from the environment of Cloud TPU, GKE, Slurm or Open MPI."""
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise CaviaError(
            f"Found no cluster ({error})",
            hint="Give --coordinator, --processes and --process-id, or --no-distributed.",
        ) from error


def join_coordinator(coordinator: str, process_count: int, process_index: int) -> None:
    """Initialises distributed JAX at `coordinator` (HOST:PORT), without cluster detection."""
    if not coordinator.rpartition(":")[2].isdigit() or not 0 <= process_index < process_count:
        raise CaviaError(
            f"Cannot join {coordinator!r} as process {process_index} of {process_count}.",
            hint="--coordinator is HOST:PORT, and --process-id counts from 0.",
        )
    jax.distributed.initialize(
        coordinator, process_count, process_index, cluster_detection_method="deactivate"
    )


def leave_cluster() -> None:
    """Ends distributed JAX, so that a process can work on alone. Every process must call it.

    At exit, JAX aborts all processes unless they reach its shutdown barrier within 300 seconds.
    """
    if jax.distributed.is_initialized():
        # A TPU slice is not usable once some of its hosts have exited.
        jax.config.update("jax_default_device", jax.local_devices(backend="cpu")[0])
        jax.distributed.shutdown()


def is_lost_device_or_host(error: BaseException) -> bool:
    """Returns whether `error` reports a lost device or host, which a restart may replace."""
    return isinstance(error, RuntimeError) and bool(_LOST_DEVICE_OR_HOST.search(str(error)))


def schedule_forced_exit(exit_code: int) -> None:
    """Calls os._exit(exit_code) after EXIT_TIMEOUT_SECONDS, in multi-process runs only.

    The shutdown barrier deadlocks if another process is blocked in a collective.
    """
    if jax.distributed.is_initialized():
        timer = threading.Timer(EXIT_TIMEOUT_SECONDS, os._exit, [exit_code])
        timer.daemon = True
        timer.start()


def is_process_zero() -> bool:
    """Returns whether this is the process that writes the run's logs, records and model."""
    return jax.process_index() == 0


def allgather_to_host(tree: PyTree) -> PyTree:
    """Returns the sharded arrays of `tree` in full, as NumPy. Every process must call it."""
    return multihost_utils.process_allgather(tree, tiled=True)


def broadcast_first_message(message: str) -> str:
    """Returns the first non-empty `message` by process index, or "". Every process must call it."""
    if jax.process_count() == 1:
        return message
    padded = message.encode()[:MAX_MESSAGE_BYTES].ljust(MAX_MESSAGE_BYTES)
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    messages = (row.tobytes().decode(errors="ignore").strip() for row in rows)
    return next(filter(None, messages), "")


def is_true_on_any_process(flag: bool) -> bool:
    """Returns the logical OR of `flag` over all processes. Every process must call it."""
    return bool(broadcast_first_message("true" if flag else ""))


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Raises an error from any process on all of them, so that none blocks in a collective."""
    try:
        yield
    except Exception as error:
        is_transient = storage.is_transient_error(error) or is_lost_device_or_host(error)
        hint = error.hint if isinstance(error, CaviaError) else None
        message = str(error) or repr(error)
        broadcast_first_message(f"{is_transient:d}{message}{_HINT_SEPARATOR}{hint or ''}")
        raise
    if encoded_error := broadcast_first_message(""):
        error_type = storage.StorageUnavailableError if encoded_error[0] == "1" else CaviaError
        message, _, hint = encoded_error[1:].partition(_HINT_SEPARATOR)
        raise error_type(message, hint or None)


def run_on_all_processes(function: Callable[..., Value], *args: Any) -> Value:
    """Calls function(*args) on every process, with storage retries. All succeed, or all raise."""
    with propagate_errors():
        return storage.with_retries(function)(*args)


def run_on_process_zero(function: Callable[..., Value], *args: Any) -> Value | None:
    """Calls function(*args) on process 0, with storage retries. The others wait, and get None."""
    return run_on_all_processes(function if is_process_zero() else lambda *_: None, *args)


def is_shared_directory(directory: Path) -> bool:
    """Returns whether every process sees a file that process 0 writes in `directory`."""
    if jax.process_count() == 1 or is_bucket_path(directory):
        return True
    probe_file = directory / broadcast_first_message(f".probe-{uuid.uuid4().hex}")
    run_on_process_zero(probe_file.write_text, "")
    is_missing = is_true_on_any_process(not run_on_all_processes(probe_file.exists))
    run_on_process_zero(probe_file.unlink)
    return not is_missing


@contextlib.contextmanager
def handle_preemption() -> Iterator[Callable[[int], bool]]:
    """Yields should_stop(step), to call after every step. It is true after SIGTERM or Ctrl-C."""
    if jax.distributed.is_initialized():  # JAX catches SIGTERM, and picks one step for all
        yield multihost_utils.reached_preemption_sync_point
        return
    stop_requested = threading.Event()

    def handle_signal(*_: object) -> None:
        """Requests a stop after this step. A further Ctrl-C interrupts at once."""
        stop_requested.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait

    with contextlib.ExitStack() as exit_stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                previous_handler = signal.signal(signal_number, handle_signal)
                exit_stack.callback(signal.signal, signal_number, previous_handler)
        yield lambda _: stop_requested.is_set()
