"""Finds the input files under given paths, and seeds each input's random generator."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from cavia_jax.data.readers.directories import walk_directories
from cavia_jax.errors import CaviaError


def find_sources(
    paths: Sequence[Path],
    suffixes: Collection[str],
    is_source: Callable[[Path], bool] = lambda directory: False,
) -> list[Path]:
    """Returns the inputs at `paths`, without duplicates.

    A file is taken as it is, and a directory is searched for files with one of `suffixes`.
    `is_source` selects directories that are each a single input.
    """

    def iterate_sources(root: Path) -> Iterator[Path]:
        for directory, children, files in walk_directories(root):
            if is_source(directory):
                children.clear()
                yield directory
            else:
                yield from (
                    directory / name for name in files if Path(name).suffix.lower() in suffixes
                )

    sources: dict[str, Path] = {}
    for path in map(Path.expanduser, paths):
        if not path.exists():
            raise CaviaError(f"{path} does not exist.")
        if not (files := list(iterate_sources(path)) if path.is_dir() else [path]):
            raise CaviaError(f"{path} holds no {', '.join(suffixes)} file.")
        for file in files:
            sources.setdefault(os.path.realpath(file), file)
    return list(sources.values())


def make_input_rng(name: str, seed: int) -> np.random.Generator:
    """Returns a generator seeded by `name` and `seed` only, so other inputs do not affect it."""
    digest = hashlib.sha256(os.fsencode(f"{seed} {name}")).digest()
    return np.random.default_rng(int.from_bytes(digest[:8]))
