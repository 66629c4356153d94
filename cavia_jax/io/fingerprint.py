"""Content fingerprints, which decide whether a model, data set or source file has changed.

A fingerprint is a JSON object of named digests. A writer computes the digests of what it writes and
stores them, so no reader has to scan a terabyte.
"""

import functools
import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from cavia_jax.io.media import VIDEO_SUFFIXES

Fingerprint = dict[str, str]

# The digests of a few parts, joined by spaces. Unlike the others, a reader can compute it, so it
# also covers what was written without digests. Workdirs have stored it as a bare string.
SAMPLE_KEY = "sample"
UNREADABLE = "?"  # in a sample, a part that matches any other

# Editing a compressed video changes its length, or one of these evenly spaced blocks.
_VIDEO_BLOCK_COUNT = 16
_VIDEO_BLOCK_BYTES = 2**16


def hash_bytes(*parts: bytes | memoryview) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 digest of the concatenated `parts`."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def combine_digests(digests: Iterable[str]) -> str:
    """Returns one digest that depends on each of `digests` and on their order."""
    return hash_bytes("\n".join(digests).encode(errors="surrogateescape"))


def is_same_content(stored: Fingerprint | str | None, current: Fingerprint) -> bool:
    """Returns whether the input that had the fingerprint `stored` is unchanged.

    Args:
        stored: the fingerprint that a run recorded, or None if its release recorded none. That
            release wrote no digests either, so an input that has some was written later.
        current: the input's fingerprint now. The digests that both have are compared.
    """
    if stored is None:
        return current.keys() <= {SAMPLE_KEY}
    if isinstance(stored, str):
        stored = {SAMPLE_KEY: stored}
    return all(
        old == new or UNREADABLE in (old, new)
        for key in stored.keys() & current.keys()
        for old, new in zip(stored[key].split(), current[key].split(), strict=False)
    )


def compute_file_fingerprint(paths: Iterable[Path]) -> Fingerprint:
    """Returns the fingerprint of the source files at or under `paths`, which need not exist.

    Its "contents" digest is the same for a copy of those files under other names.
    """
    files = _list_files(paths)
    return {"status": _hash_statuses(files)} | _hash_names_and_contents(files)


def are_files_unchanged(stored: Fingerprint, paths: Iterable[Path]) -> bool:
    """Returns whether the files at or under `paths` have the contents that `stored` records.

    As in Git's index, a file is read again only if its size or timestamps have changed.
    """
    files = _list_files(paths)
    if stored["status"] == _hash_statuses(files):
        return True
    return is_same_content(stored, _hash_names_and_contents(files))


def hash_file(file: Path) -> str:
    """Returns the digest of the contents of `file`, or a constant if it cannot be read."""
    return _hash_file(file, _get_status(file))


@functools.lru_cache(maxsize=64)  # consecutive scenes often share a video or an annotation file
def _hash_file(file: Path, status: str) -> str:
    """Hashes `file`, or only blocks of a video. `status` keys the cache."""
    try:
        with file.open("rb") as stream:
            last_offset = os.fstat(stream.fileno()).st_size - _VIDEO_BLOCK_BYTES
            is_long = last_offset > _VIDEO_BLOCK_COUNT * _VIDEO_BLOCK_BYTES
            if not is_long or file.suffix.lower() not in VIDEO_SUFFIXES:
                return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
            offsets = (i * last_offset // _VIDEO_BLOCK_COUNT for i in range(_VIDEO_BLOCK_COUNT + 1))
            blocks = (os.pread(stream.fileno(), _VIDEO_BLOCK_BYTES, offset) for offset in offsets)
            return hash_bytes(str(last_offset).encode(), *blocks)
    except OSError:  # the reader that needs this file reports why
        return "unreadable"


def _list_files(paths: Iterable[Path]) -> list[Path]:
    """Returns the files at or under `paths` in a fixed order, without hidden files."""
    files = []
    for path in paths:
        if path.is_dir():
            files += sorted(filter(Path.is_file, path.rglob("[!.]*")))
        elif path.is_file():
            files.append(path)
    return files


def _get_status(file: Path) -> str:
    """Returns the size and timestamps of `file`. No program can preserve its change time."""
    status = file.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _hash_statuses(files: Iterable[Path]) -> str:
    return combine_digests(f"{file} {_get_status(file)}" for file in files)


def _hash_names_and_contents(files: Sequence[Path]) -> Fingerprint:
    return {
        "names": combine_digests(file.name for file in files),
        "contents": combine_digests(map(hash_file, files)),
    }
