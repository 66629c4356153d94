"""Hidden directories for unfinished outputs. The next run deletes those of a killed process."""

import contextlib
import fcntl
import re
import shutil
import socket
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

_TEMPORARY_NAME = re.compile(r"\.(.*)\.partial-[0-9a-f]{8}")
_OWNER_FILENAME = ".owner"  # holds the writer's host name, and is locked while the writer lives


def make_temporary_name(output_name: str) -> str:
    """Returns a unique hidden name for the unfinished contents of `output_name`."""
    return f".{output_name}.partial-{uuid.uuid4().hex[:8]}"


def is_temporary(entry: Path) -> bool:
    """Returns whether `entry` has a name from `make_temporary_name`."""
    return bool(_TEMPORARY_NAME.fullmatch(entry.name))


@contextlib.contextmanager
def create_temporary_directory(parent: Path, output_name: str) -> Iterator[Path]:
    """Yields an empty directory under `parent`, which is deleted unless the block renames it.

    It first deletes the temporary directories that killed processes have left in `parent`.
    """
    parent.mkdir(parents=True, exist_ok=True)
    for directory in parent.glob(".*.partial-*"):
        if _is_abandoned(directory, output_name):
            shutil.rmtree(directory, ignore_errors=True)
    container = parent / make_temporary_name(output_name)
    container.mkdir(mode=0o700)
    with contextlib.ExitStack() as exit_stack:
        exit_stack.callback(shutil.rmtree, container, ignore_errors=True)
        owner_file = exit_stack.enter_context((container / _OWNER_FILENAME).open("wb", buffering=0))
        with contextlib.suppress(OSError):  # without locks, no directory counts as abandoned
            fcntl.flock(owner_file, fcntl.LOCK_EX)
        owner_file.write(socket.gethostname().encode())
        (container / "contents").mkdir()
        yield container / "contents"


def create_scratch_directory() -> contextlib.AbstractContextManager[Path]:
    """Returns a `create_temporary_directory` in the system's directory for temporary files."""
    return create_temporary_directory(Path(tempfile.gettempdir()), "cavia")


def _is_abandoned(directory: Path, output_name: str) -> bool:
    """Returns whether `directory` is temporary and the process that was writing it has died.

    Some shared file systems hide one host's locks from another, so a directory of another host
    counts only if it was for the same `output_name`.
    """
    match = _TEMPORARY_NAME.fullmatch(directory.name)
    if not match or directory.is_symlink():
        return False
    try:
        # A writer takes its lock before it adds any other entry.
        if all(entry.name == _OWNER_FILENAME for entry in directory.iterdir()):
            return False
        with (directory / _OWNER_FILENAME).open("r+") as owner_file:
            fcntl.flock(owner_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return match[1] == output_name or owner_file.read() == socket.gethostname()
    except FileNotFoundError:  # earlier releases named no owner
        return match[1] == output_name
    except OSError:  # it is locked, a file, or another user's
        return False
