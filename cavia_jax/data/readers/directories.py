"""Finds scenes and their files on disk."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from cavia_jax.cameras.files.posed_images import get_natural_sort_key
from cavia_jax.data.clip import SPLITS


def walk_directories(source: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walks `source` like `os.walk`, in natural order, through links, without hidden names."""
    visited = set()
    for directory, subdirectories, files in os.walk(source, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = _sort_visible_names(subdirectories)
        yield Path(directory), subdirectories, _sort_visible_names(files)


def _sort_visible_names(names: list[str]) -> list[str]:
    """Sorts `names` naturally, without hidden files or archives' metadata such as __MACOSX."""
    return sorted(
        (name for name in names if not name.startswith((".", "__"))), key=get_natural_sort_key
    )


def find_directories_with(source: Path, markers: Collection[str]) -> Iterator[Path]:
    """Yields the outermost directories under `source` that contain an entry named in `markers`."""
    for directory, subdirectories, files in walk_directories(source):
        if not set(markers).isdisjoint(subdirectories + files):
            subdirectories.clear()
            yield directory


def get_scene_name(path: Path, source: Path) -> str:
    """Returns `path` relative to `source`, or the name of `source` if they are the same."""
    return source.name if path == source else path.relative_to(source).as_posix()


def get_published_split(file: Path) -> str | None:
    """Returns "train" or "test" if the directory of `file` has that name, or else None."""
    return file.parent.name if file.parent.name in SPLITS else None
