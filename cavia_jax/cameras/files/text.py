"""Parses hand-edited text and JSON, and tracks line numbers for error messages."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cavia_jax.errors import CaviaError
from cavia_jax.io.text_files import decode_lines

MAX_BYTES = 2**27
MIN_COLUMN_COUNT = 7  # text with fewer numbers per line is not a camera file
SUPPORTED_FORMATS_TEXT = (
    "The formats read are RealEstate10K, TUM, MonST3R, Stray Scanner, Record3D, COLMAP, "
    "nerfstudio's transforms.json and camera_path.json, 3DGS's cameras.json, MotionCtrl, "
    "ComfyUI's CameraCtrl rows, LLFF, and bare 3×4 or 4×4 matrices as text, JSON, .npy or .npz."
)

_COMMENT = re.compile(r"#(?![A-Z]+(/|[!?])).*")  # and not a spreadsheet's #N/A or #REF!
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"(^|[\s;|\"])[-−]?\d+,\d+(e[-+]?\d+)?([\s;|\"]|$)", re.IGNORECASE)


class NotCameraFileError(CaviaError):
    """The file is readable, but holds no cameras. The message lists the supported formats."""

    def __str__(self) -> str:
        return f"{super().__str__()} {SUPPORTED_FORMATS_TEXT}"


def check_no_convention(convention: str | None, file: Path) -> None:
    """Raises CaviaError if a `convention` was given for `file`, whose format defines its own."""
    if convention:
        raise CaviaError(f"The format of {file} has a convention of its own: give none.")


def read_text(file: Path, max_bytes: float = MAX_BYTES) -> str:
    """Reads `file` as text. Raises CaviaError if it is unreadable or exceeds `max_bytes`."""
    try:
        if file.stat().st_size > max_bytes:
            raise CaviaError(f"{file} is over {max_bytes / 2**20:.0f} MiB: is it a camera file?")
        with file.open("rb") as stream:
            return "".join(decode_lines(stream))
    except OSError as error:
        raise CaviaError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise CaviaError(f"Cannot read {file}: {error}. {SUPPORTED_FORMATS_TEXT}") from error


def split_fields(line: str) -> list[str]:
    """Splits `line` at spaces, tabs, commas, semicolons and bars. # starts a comment."""
    return re.findall(r"""[^\s,;|"']+""", _COMMENT.sub("", line).replace("−", "-"))


def parse_numbers(values: Any, location: str) -> np.ndarray:
    """Parses strings or nested lists `values` as finite floats. Errors name `location`."""
    try:
        array = np.array(values, np.float64)
    except (ValueError, TypeError, OverflowError) as error:
        reason = "the rows differ in length" if "inhomogeneous" in str(error) else error
        raise CaviaError(f"{location}: {reason}.") from error
    if not np.isfinite(array).all():
        raise CaviaError(f"{location}: a value is NaN, infinite or missing.")
    return array


def to_row(values: Iterable[float]) -> str:
    """Formats `values` with the shortest digits that parse back to the same floats."""
    return " ".join(repr(float(value) + 0.0) for value in values)


class Table(NamedTuple):
    """The numeric rows of a text file."""

    rows: np.ndarray  # [F, columns]
    locations: list[str]  # each row's file and line
    header: str  # the lines above the rows

    @classmethod
    def read(cls, file: Path, get_formats: Callable[[str], Mapping[int, str]]) -> "Table":
        """Reads `file`.

        `get_formats(header)` maps each accepted column count to its description in errors.
        """
        header: list[str] = []
        rows: list[tuple[str, str, list[str]]] = []
        for line_number, line in enumerate(read_text(file).split("\n"), 1):
            fields = split_fields(line)
            if not rows and (not fields or _is_header(fields)):
                header.append(line)
            elif fields:
                rows.append((f"{file}, line {line_number}", _COMMENT.sub("", line), fields))
        if not any(sum(map(_is_number, fields)) >= MIN_COLUMN_COUNT for *_, fields in rows):
            message = f"{rows[0][0]}: {len(rows[0][2])} values." if rows else None
            raise NotCameraFileError(message or f"{file} has no cameras.")
        formats = get_formats("\n".join(header))
        rows_by_length = Counter(len(fields) for *_, fields in rows)
        column_count = max(formats, key=rows_by_length.__getitem__)
        for location, line, fields in rows:
            if "." not in line and _DECIMAL_COMMA.search(line):
                raise CaviaError(f"{location}: write decimals with points (0.5), not commas (0,5).")
            if len(fields) != column_count:
                problem = f"{location}: {len(fields)} values"
                if rows_by_length[column_count]:
                    raise CaviaError(f"{problem}, where {formats[column_count]} {column_count}.")
                raise CaviaError(f"{problem}. {SUPPORTED_FORMATS_TEXT}")
        table = np.array([parse_numbers(fields, location) for location, _, fields in rows])
        return cls(table, [location for location, *_ in rows], "\n".join(header))


def _is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(field))


def _is_header(fields: list[str]) -> bool:
    """Returns whether `fields` are a URL, a title or column names, and not a corrupt first row."""
    number_count = sum(map(_is_number, fields))
    is_column_indices = fields == [str(number) for number in range(len(fields))]  # as pandas does
    is_title = number_count < MIN_COLUMN_COUNT and 2 * number_count <= len(fields)
    return len(fields) == 1 or is_column_indices or is_title


@dataclass(frozen=True)
class JsonFile:
    """A parsed JSON file, with its text for locating errors."""

    path: Path
    text: str
    values: Any

    @classmethod
    def read(cls, path: Path) -> "JsonFile":
        """Reads and parses `path`. A syntax error names its line."""
        text = read_text(path)
        try:
            return cls(path, text, json.loads(text))
        except json.JSONDecodeError as error:
            context = f" at {text[error.pos :][:12]!r}" if text.strip() else ": the file is empty"
            raise CaviaError(
                f"{path}, line {error.lineno}: not JSON ({error.msg}){context}."
            ) from error
        except (RecursionError, ValueError) as error:  # ValueError: an integer with too many digits
            raise CaviaError(f"{path} is nested too deeply, or has an endless number.") from error

    def locate_text(self, substring: str) -> str:
        """Returns the file's path, with the line of `substring` if that occurs exactly once."""
        if self.text.count(substring) != 1:
            return str(self.path)
        line = self.text.count("\n", 0, self.text.index(substring)) + 1
        return f"{self.path}, line {line}"

    def locate_frames(self, pattern: str, count: int) -> list[str]:
        """Returns the location of each of `count` frames, which each match `pattern` once."""
        starts = [0, *(match.start() for match in re.finditer(pattern, self.text))]
        if len(starts) != count + 1:
            return [f"{self.path}, frame {index}" for index in range(count)]
        newline_counts = (self.text.count("\n", *span) for span in itertools.pairwise(starts))
        return [
            f"{self.path}, line {line + 1} (frame {index})"
            for index, line in enumerate(itertools.accumulate(newline_counts))
        ]
