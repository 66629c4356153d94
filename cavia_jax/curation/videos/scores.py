"""Reads aesthetic scores from InternVid's or OpenVid's metadata."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from cavia_jax.curation.tables import SAMPLED_LINE_COUNT, read_rows
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import VIDEO_SUFFIXES

SCORE_COLUMNS = ("aestheticscore", "aesthetic", "aes")
NAME_COLUMNS = ("video", "path", "file", "youtubeid")


class Score(NamedTuple):
    """An aesthetic score, and the time range of the video that it applies to."""

    value: float
    start: float = -math.inf  # seconds
    end: float = math.inf


def read_scores(files: Sequence[Path], names: Collection[str]) -> dict[str, tuple[Score, ...]]:
    """Returns the scores in the metadata `files` for `names`, video paths without suffixes.

    An InternVid row applies to a clip named ID_START_END, or to that part of a video named ID.
    Where file names repeat, a row applies to the video with the most parent directories in common.
    """
    names_by_key: dict[str, list[str]] = defaultdict(list)
    for name in names:
        names_by_key[_normalize_video_name(PurePosixPath(name).name)].append(name)
    matches: dict[str, list[tuple[int, Score]]] = defaultdict(list)
    for file in files:
        for line_number, row in _read_named_rows(file):
            row_path = PureWindowsPath(str(_get_first_value(row, NAME_COLUMNS) or ""))
            stem = row_path.stem if row_path.suffix.lower() in VIDEO_SUFFIXES else row_path.name
            span = [str(row[key]) for key in ("starttimestamp", "endtimestamp") if row.get(key)]
            if videos := names_by_key.get(_normalize_video_name("_".join([stem, *span]))):
                span = []
            videos = videos or names_by_key.get(_normalize_video_name(stem))
            if (value := _get_first_value(row, SCORE_COLUMNS)) is None or not videos:
                continue
            location = f"{file}, line {line_number}"
            shared = {
                video: _count_shared_directories(row_path, PurePosixPath(video)) for video in videos
            }
            video, *ambiguous = (v for v in videos if shared[v] == max(shared.values()))
            if ambiguous:
                raise CaviaError(
                    f"{location} could mean {video} or {ambiguous[0]}: give its directory."
                )
            score = Score(
                _parse_number(value, location), *(_parse_timestamp(time, location) for time in span)
            )
            matches[video].append((shared[video], score))
    if not matches:
        raise CaviaError(f"{files[0]} scores none of the videos, such as {next(iter(names))}.")
    return {name: _select_best_matches(matches[name], name) for name in names}


def _count_shared_directories(first: PurePath, second: PurePath) -> int:
    """Counts the innermost parent directories that `first` and `second` have in common."""
    pairs = zip(first.parent.parts[::-1], second.parent.parts[::-1], strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _select_best_matches(rows: Sequence[tuple[int, Score]], name: str) -> tuple[Score, ...]:
    """Returns the scores with the most shared directories among `rows` of (count, score).

    Raises CaviaError, naming the video `name`, if two of them are for the same time range.
    """
    max_shared = max((shared for shared, _ in rows), default=0)
    scores = tuple(dict.fromkeys(score for shared, score in rows if shared == max_shared))
    if len({score[1:] for score in scores}) < len(scores):
        raise CaviaError(f"The metadata gives {name} different scores: keep one of its rows.")
    return scores


def get_score_at(scores: Sequence[Score], time: float) -> float | None:
    """Returns the value of the first of `scores` whose range includes `time` (seconds), or None."""
    return next((score.value for score in scores if score.start <= time <= score.end), None)


def _normalize_video_name(name: str) -> str:
    """Removes the separators from the timestamps in `name`, which differ by download script."""
    return re.sub(r"_(\d\d)[-_:.]?(\d\d)[-_:.]?(\d\d)[-_.,]?(\d{3})(?!\d)", r"_\1\2\3\4", name)


@functools.lru_cache
def _normalize_column_name(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def _get_first_value(row: dict[str, Any], columns: Sequence[str]) -> Any:
    """Returns the value of the first of `columns` that is not empty in `row`, or None."""
    return next((row[name] for name in columns if row.get(name) not in (None, "")), None)


def _read_named_rows(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the line number and cells of each row of `file`, keyed by normalised column name."""
    rows = read_rows(file)
    for line_number, row in itertools.islice(rows, SAMPLED_LINE_COUNT):  # a title may come first
        header = [_normalize_column_name(name) for name in row]
        if {*header} & {*SCORE_COLUMNS} and {*header} & {*NAME_COLUMNS}:
            if isinstance(row, dict):  # JSON lines have no header, so this row is data
                rows = itertools.chain([(line_number, row)], rows)
            break
    else:
        raise CaviaError(f"{file} needs the columns `aesthetic score`, and `video` or `YoutubeID`.")
    for line_number, row in rows:
        if isinstance(row, dict):
            yield line_number, {_normalize_column_name(name): value for name, value in row.items()}
        else:
            yield line_number, dict(zip(header, row, strict=False))


def _parse_number(value: Any, location: str) -> float:
    try:
        if math.isfinite(number := float(str(value).replace(",", "."))):
            return number
    except ValueError:
        pass
    raise CaviaError(f"{location}: {value!r} is not a number.")


def _parse_timestamp(timestamp: str, location: str) -> float:
    """Returns the seconds in a `timestamp` such as 00:01:02.500. `location` is used in errors."""
    return sum(
        _parse_number(part, location) * 60**power
        for power, part in enumerate(timestamp.split(":")[::-1])
    )
