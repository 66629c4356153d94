"""Runs a generator in a child process, so that a crash or a hang affects only one input.

Each thread reuses its child between inputs, so libraries and networks load only once. Pools such as
Pebble time whole calls, not items, and would leave a dead worker's Blender running.
"""

import contextlib
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import TypeVar

from cavia_jax.data.builder.shards import describe_error, get_hint, join_sentences
from cavia_jax.errors import CaviaError
from cavia_jax.process import configure_process

Item = TypeVar("Item")

_thread_state = threading.local()


class SubprocessError(CaviaError):
    """The generator raised an error, or its process died."""


class SubprocessTimeoutError(SubprocessError):
    """The generator's next item did not arrive within the timeout."""


def iterate_in_subprocess(
    make_generator: Callable[[], Iterable[Item]], timeout: float
) -> Iterator[Item]:
    """Yields the items of `make_generator()`, which runs in this thread's child process.

    Raises SubprocessTimeoutError if an item takes over `timeout` seconds, and SubprocessError if
    the generator raises or the child dies.
    """
    if not hasattr(_thread_state, "child") or not _thread_state.child.is_alive():
        _start_child()
    with tempfile.TemporaryDirectory(
        prefix="cavia-", ignore_cleanup_errors=True
    ) as temporary_directory:
        try:
            _thread_state.connection.send((make_generator, temporary_directory))
            # Importing the generator's modules is exempt from the timeout.
            _thread_state.connection.recv()
            while _thread_state.connection.poll(timeout):
                is_item, value = _thread_state.connection.recv()
                if not is_item:
                    break
                yield value
            else:
                raise SubprocessTimeoutError(f"There was no result within {timeout:g} s.")
        except (EOFError, ConnectionError) as error:
            raise SubprocessError(f"Its process died with status {stop_child()}.") from error
        except BaseException:
            stop_child()
            raise
    if value is not None:
        raise SubprocessError(value)


def stop_child() -> int | None:
    """Kills this thread's child and its process group. Returns its exit status, if it had one."""
    if (child := vars(_thread_state).pop("child", None)) is None:
        return None
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.join()
    _thread_state.connection.close()
    return child.exitcode


def _start_child() -> None:
    """Spawns this thread's child process, with a pipe to it."""
    context = multiprocessing.get_context("spawn")
    _thread_state.connection, child_connection = context.Pipe()
    child = context.Process(target=_serve_generators, args=(child_connection,), daemon=True)
    with child_connection:
        child.start()
    _thread_state.child = child
    # At exit it would get SIGTERM, which COLMAP's logging answers with a stack trace.
    Finalize(None, child.kill, exitpriority=0)


def _serve_generators(connection: Connection) -> None:
    """Runs in the child: receives generators over `connection`, and sends back their items.

    It sends (True, item) for each item, then (False, None) or (False, error text).
    """
    temporary_directory = None

    def kill_process_group() -> None:
        """Deletes the temporary directory, and kills this process and its descendants."""
        if temporary_directory:
            shutil.rmtree(temporary_directory, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)

    def exit_with_parent() -> None:
        """Waits for the parent process to end, and then kills this process group."""
        if parent := multiprocessing.parent_process():
            parent.join()
            kill_process_group()

    configure_process(uses_jax=False)
    os.setsid()  # a new process group, which the programs that it starts will join
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            make_generator, temporary_directory = connection.recv()
            tempfile.tempdir = temporary_directory
            connection.send(None)
            try:
                for item in make_generator():
                    connection.send((True, item))
            except Exception as error:
                connection.send((False, join_sentences(describe_error(error), get_hint(error))))
            else:
                connection.send((False, None))
    kill_process_group()
