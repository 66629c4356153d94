"""Paths, and atomic writes of files and directories. No output directory replaces user files."""

import contextlib
import io
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, cast

from etils import epath

from cavia_jax.errors import CaviaError, require_extra
from cavia_jax.io.storage import with_retries
from cavia_jax.io.temporary import (
    create_scratch_directory,
    create_temporary_directory,
    is_temporary,
    make_temporary_name,
)


def is_bucket_path(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is in Google Cloud Storage."""
    return os.fspath(path).startswith("gs://")


def resolve_default_path(default: str) -> str:
    """Returns `default`, under $CAVIA_ROOT if that is set and it is in data/, models/ or runs/."""
    root = os.environ.get("CAVIA_ROOT")
    is_under_root = default.partition("/")[0] in ("data", "models", "runs")
    return os.path.join(root, default) if root and is_under_root else default


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` as a local or a bucket path object. `Path` would turn gs:// into gs:/."""
    if not is_bucket_path(path):
        return Path(os.path.expanduser(path))
    require_extra("gcs", "gcsfs")
    import fsspec

    # Other hosts and Orbax write to the bucket too, so a cached listing would be stale.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return cast(Path, epath.Path(path))  # it has the methods of Path that a bucket can have


def get_absolute_path(path: str | os.PathLike[str]) -> str:
    """Returns a local `path` as an absolute one, and a bucket path unchanged."""
    return os.fspath(path) if is_bucket_path(path) else os.path.abspath(resolve_path(path))


@contextlib.contextmanager
def create_file_atomically(file: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `file` if the block succeeds.

    A crash or a full disk leaves the old contents or the new, and concurrent writers do not mix.
    """
    if is_bucket_path(file):  # an object appears only when it is complete
        yield file
        return
    temporary_file = file.with_name(make_temporary_name(file.name))
    try:
        yield temporary_file
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


def write_bytes_atomically(file: Path, contents: bytes) -> None:
    """Replaces the contents of `file`; see `create_file_atomically`."""
    with create_file_atomically(file) as temporary_file:
        temporary_file.write_bytes(contents)


def write_text_atomically(file: Path, text: str) -> None:
    """Replaces the contents of `file` with `text` in UTF-8; see `create_file_atomically`."""
    write_bytes_atomically(file, text.encode(errors="backslashreplace"))


def write_figure(file: Path, figure: Any, **options: Any) -> None:
    """Saves the Matplotlib `figure` atomically, in the format of the suffix of `file`.

    `options` go to its `savefig`. Missing parent directories are created.
    """
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file.suffix[1:].lower(), **options)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_bytes_atomically(file, buffer.getvalue())


def upload_directory(local_directory: Path, directory: Path) -> None:
    """Copies every file under `local_directory` to `directory` in a bucket."""
    for file in sorted(filter(Path.is_file, local_directory.rglob("*")), key=_is_completion_marker):
        with_retries(epath.Path(file).copy)(
            directory / file.relative_to(local_directory).as_posix(), overwrite=True
        )


def list_directory(directory: Path) -> list[Path]:
    """Returns the entries of `directory`, without its placeholder object in a bucket.

    The Cloud Console creates a directory by writing an object, which gcsfs lists inside itself.
    """
    entries = (entry for entry in directory.iterdir() if entry != directory)
    return [entry for entry in entries if entry.name != directory.name or entry.exists()]


def remove_directory(directory: Path) -> None:
    """Removes the local or bucket `directory` recursively, if it exists."""
    epath.Path(directory).rmtree(missing_ok=True)


def check_output_directory(directory: str | os.PathLike[str]) -> Path:
    """Returns `directory` as a path, or raises CaviaError if it is non-empty or unwritable.

    Call it before long work.
    """
    path = resolve_path(directory)
    if path.exists() and (not path.is_dir() or not all(map(is_temporary, list_directory(path)))):
        raise CaviaError(f"{path} already exists and is not an empty directory: choose another.")
    if is_bucket_path(path):
        return path
    existing_ancestor = next(
        ancestor for ancestor in (path, *path.absolute().parents) if ancestor.exists()
    )
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
        raise CaviaError(f"Cannot write {path}: {existing_ancestor} is not a writable directory.")
    return path


def check_output_file(file: str | os.PathLike[str]) -> Path:
    """Returns `file` as a path, or raises CaviaError if it exists."""
    path = resolve_path(file)
    if path.exists():
        raise CaviaError(f"{path} already exists: choose another name.")
    return path


@contextlib.contextmanager
def create_output_directory(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary directory whose contents become `directory` if the block succeeds."""
    path = check_output_directory(directory)
    if is_bucket_path(path):
        with create_scratch_directory() as local_directory:
            yield local_directory
            upload_directory(local_directory, path)
        return
    path = path.resolve()
    # An existing directory may be a mount point or a shell's cwd: fill it, do not replace it.
    already_exists = path.exists()
    parent = path if already_exists else path.parent
    with create_temporary_directory(parent, path.name) as temporary_directory:
        yield temporary_directory
        if not already_exists:
            temporary_directory.rename(path)
            return
        check_output_directory(path)  # another run may have finished first
        for entry in sorted(temporary_directory.iterdir(), key=_is_completion_marker):
            entry.rename(path / entry.name)


@contextlib.contextmanager
def open_local_copy(path: Path) -> Iterator[Path]:
    """Yields the local `path` itself, or a temporary copy of a file or directory in a bucket."""
    if not is_bucket_path(path):
        yield path
        return
    if not with_retries(path.exists)():
        raise CaviaError(f"{path} does not exist.")
    with create_scratch_directory() as local_directory:
        copy_file = with_retries(lambda source, target: source.copy(target, overwrite=True))
        files = _pair_files_with_targets(path, local_directory / path.name)
        with ThreadPoolExecutor(16) as pool:  # buckets have high latency
            list(pool.map(lambda pair: copy_file(*pair), list(files)))
        yield local_directory / path.name


def _pair_files_with_targets(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each file under `source` with its path under `target`, whose directories it makes."""
    if not with_retries(source.is_dir)():
        yield source, target
        return
    target.mkdir()
    for entry in with_retries(list_directory)(source):
        yield from _pair_files_with_targets(entry, target / entry.name)


def _is_completion_marker(file: Path) -> bool:
    """Returns whether readers take `file` to mean that its directory is complete. It goes last."""
    return file.name in ("run.json", "model.json", "model_index.json")


def rename_to_backup(directory: Path, label: str) -> Path:
    """Renames `directory` to the first unused one of label, label-1, ..., and returns that path."""
    names = (f"{label}-{count}" if count else label for count in itertools.count())
    candidates = (directory.parent / name for name in names)
    return directory.rename(next(path for path in candidates if not path.exists()))
