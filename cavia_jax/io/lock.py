"""An exclusive lock on a directory, which is released even if its process is killed."""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from cavia_jax.errors import CaviaError
from cavia_jax.io.outputs import is_bucket_path
from cavia_jax.io.storage import with_retries

LOCK_FILENAME = ".lock"
HEARTBEAT_SECONDS = 10.0


def lock_directory(
    directory: Path, hint: str = "Wait for it, stop it, or choose another directory."
) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that locks the existing `directory` against other processes.

    Entering it raises a CaviaError with `hint` if another process holds the lock.
    """
    in_use_error = CaviaError(f"{directory} is in use by another process.", hint=hint)
    hold_lock = _hold_heartbeat_lock if is_bucket_path(directory) else _hold_file_lock
    return hold_lock(directory / LOCK_FILENAME, in_use_error)


@contextlib.contextmanager
def _hold_file_lock(file: Path, in_use_error: CaviaError) -> Iterator[None]:
    """Holds an `flock` on `file`, or raises `in_use_error`."""
    with file.open("a") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise in_use_error from error
        yield


@contextlib.contextmanager
def _hold_heartbeat_lock(file: Path, in_use_error: CaviaError) -> Iterator[None]:
    """Holds a lock in a bucket by rewriting `file` periodically, or raises `in_use_error`.

    Buckets have no locks. Comparing the file's contents over time needs no synchronised clocks.
    """
    if (first_heartbeat := _read_heartbeat(file)) is not None:
        time.sleep(3 * HEARTBEAT_SECONDS)
        if _read_heartbeat(file) not in (first_heartbeat, None):
            raise in_use_error
    stop_event = threading.Event()

    def write_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # the next heartbeat retries
                file.write_text(uuid.uuid4().hex)

    with_retries(file.write_text)(uuid.uuid4().hex)
    thread = threading.Thread(target=write_heartbeats, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        with contextlib.suppress(Exception):  # a stale file only delays the next holder
            file.unlink()


@with_retries
def _read_heartbeat(file: Path) -> str | None:
    """Returns the contents of the lock `file`, or None if it does not exist."""
    try:
        return file.read_text()
    except FileNotFoundError:
        return None
