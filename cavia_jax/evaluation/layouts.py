"""Finds results on disk, from this or another model, and the files that each consists of."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from cavia_jax.cameras.files import colmap, nerfstudio
from cavia_jax.data.readers.directories import walk_directories
from cavia_jax.data.readers.images import DOWNSCALED_DIRECTORY_NAMES, IMAGE_SUFFIXES
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import VIDEO_SUFFIXES

FRAME_DIRECTORIES = ("frames", "images", *DOWNSCALED_DIRECTORY_NAMES)
CAMERA_SUFFIXES = (".txt", ".json", ".csv", ".npy", ".npz")

_VIEW_NAME_PATTERN = re.compile(r"(view|cam|camera)[-_ ]?\d+", re.IGNORECASE)
_CAMERA_NAME_PATTERN = re.compile(r"cam|pose|traj|transforms", re.IGNORECASE)


def find_results(source: Path) -> dict[str, Path]:
    """Returns the results at or under `source`, by their relative names.

    Each result is a directory or a single video. Raises CaviaError if there is none.
    """
    if not source.exists():
        raise CaviaError(f"{source} does not exist.")
    paths = {
        (path.resolve() if path == source else path.relative_to(source)): path
        for path in _iterate_results(source)
    }
    if not paths:
        raise CaviaError(
            f"{source} holds no result: no video, and no directory of numbered frames."
        )
    paths_by_name: dict[str, Path] = {}
    for name_path, path in paths.items():
        name_path = name_path.with_suffix("") if path.is_file() else name_path
        name = name_path.name if path == source else name_path.as_posix()
        if name in paths_by_name:
            raise CaviaError(
                f"{paths_by_name[name]} and {path} have the same name. Keep one of them."
            )
        paths_by_name[name] = path
    return paths_by_name


def _iterate_results(source: Path) -> Iterator[Path]:
    """Yields the path of each result at or under `source`."""
    if source.is_file():
        yield from _filter_videos([source])
        return
    for directory, children, files in walk_directories(source):
        children[:] = [name for name in children if not _is_derived_output(directory / name)]
        videos = _filter_videos([directory / name for name in files])
        if views := find_view_paths(directory):
            children[:] = [name for name in children if name not in FRAME_DIRECTORIES]
            if _filter_view_names(views) or not _is_collection(directory, children):
                children.clear()
                yield directory
                continue
            videos = list(filter(_has_cameras, videos))
        yield from videos


def _is_derived_output(directory: Path) -> bool:
    """Returns whether `directory` is a reconstruction, or an evaluation's work or references.

    Scoring those as a model's results would inflate its scores.
    """
    if (directory / "splat.ply").is_file() and (directory / "run.json").is_file():
        return True
    work_directory = directory.parent if directory.name == "references" else directory
    return work_directory.suffix == ".work" and (work_directory / "measurements").is_dir()


def _is_collection(directory: Path, children: list[str]) -> bool:
    """Returns whether `directory` is a set of results in its subdirectories `children`.

    The cameras decide, since a set may hold a summary video and a result may hold depth maps.
    """
    nested_results = [path for child in children for path in _iterate_results(directory / child)]
    return bool(nested_results) and (
        any(map(_has_cameras, nested_results)) or not _has_cameras(directory)
    )


def _has_cameras(result: Path) -> bool:
    return bool(find_camera_files(result, find_view_paths(result))[0])


def find_view_paths(result: Path) -> list[Path]:
    """Returns each view's video or frame directory, or [] if `result` is not a single result.

    Several videos are views of one scene only if they are named like view_0. Frames are preferred
    to a video of the same view, which is compressed.
    """
    if result.is_file():
        return [result]
    entries = _list_entries(result)
    for directory in (*(result / name for name in FRAME_DIRECTORIES), result):
        if views := [
            path for path in _filter_view_names(_list_entries(directory)) if find_frame_files(path)
        ]:
            return views
    if views := _filter_view_names(_filter_videos(entries)):
        return views
    for directory in (*(result / name for name in FRAME_DIRECTORIES), result):
        if find_frame_files(directory) and (
            directory != result or len(_filter_videos(entries)) < 2
        ):
            return [directory]
    videos = _filter_videos(entries)
    return videos if len(videos) == 1 else []


def find_frame_files(directory: Path) -> list[Path]:
    """Returns the longest numbered image sequence in `directory`, which excludes input.png."""
    images = [file for file in _list_entries(directory) if file.suffix.lower() in IMAGE_SUFFIXES]
    patterns = [re.sub(r"\d+", "#", file.stem.lower()) for file in images]
    name, count = max(Counter(patterns).items(), key=lambda item: item[1], default=("", 0))
    if count < 2 or "#" not in name:
        return []
    return [file for file, pattern in zip(images, patterns, strict=True) if pattern == name]


def find_camera_files(result: Path, views: list[Path]) -> tuple[list[Path], bool]:
    """Returns the candidate camera files of `result`, whose views are at the paths `views`.

    The second value is True if their names identify them as camera files.
    """
    if result.is_file():  # its directory is shared with other results
        siblings = map(result.with_suffix, (".txt", ".TXT", ".json", ".JSON"))
        return [file for file in siblings if file.is_file()][:1], True
    if (result / nerfstudio.TRANSFORMS_FILENAME).is_file() or colmap.find_model(result):
        return [result], True
    candidates = [file for file in _list_entries(result) if file.suffix.lower() in CAMERA_SUFFIXES]
    view_entries = [file for view in views if view != result for file in _list_entries(view)]
    candidates += [file for file in view_entries if file.suffix.lower() in CAMERA_SUFFIXES]
    stems = {view.stem.lower() for view in views}
    named = [
        file
        for file in candidates
        if file.stem.lower() in stems or _CAMERA_NAME_PATTERN.search(file.stem)
    ]
    return (named, True) if named else (candidates, False)


def _list_entries(directory: Path) -> list[Path]:
    _, children, files = next(walk_directories(directory), (directory, [], []))
    return [directory / name for name in children + files]


def _filter_videos(paths: list[Path]) -> list[Path]:
    """Returns the videos among `paths`, or the GIFs if there are no others."""
    videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    return videos or [path for path in paths if path.suffix.lower() == ".gif"]


def _filter_view_names(paths: list[Path]) -> list[Path]:
    """Returns the `paths` that are named like view_0 or cam1."""
    return [path for path in paths if _VIEW_NAME_PATTERN.fullmatch(path.stem)]
