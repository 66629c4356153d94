"""Streams metadata tables, which have millions of rows, from CSV variants and JSON lines."""

import csv
import gzip
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cavia_jax.errors import CaviaError
from cavia_jax.io.text_files import decode_lines

SEPARATORS = "\t;,|"
SAMPLED_LINE_COUNT = 20


def read_rows(file: Path) -> Iterator[tuple[int, list[str] | dict[str, Any]]]:
    """Yields the line number and cells of each non-blank row of `file`.

    The cells are a list for CSV, and a dict for JSON lines.
    """
    try:
        lines = _read_lines(file)
        head = list(itertools.islice(lines, SAMPLED_LINE_COUNT))
        lines = itertools.chain(head, lines)
        if "".join(head).lstrip().startswith("{"):
            for line_number, line in enumerate(lines, 1):
                if line.strip():
                    yield line_number, _parse_json_object(line, f"{file}, line {line_number}")
            return
        reader = csv.reader(lines, delimiter=_detect_separator(head), skipinitialspace=True)
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except (OSError, EOFError, UnicodeError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise CaviaError(f"Cannot read {file} as CSV or JSON lines: {reason}.") from error


def _read_lines(file: Path) -> Iterator[str]:
    """Yields the lines of `file`, which may be gzipped."""
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    with opener(file, "rb") as stream:
        yield from decode_lines(stream)


def _detect_separator(lines: list[str]) -> str:
    """Returns the separator that occurs first in most `lines`.

    Captions may contain any separator, but the names in the first column contain none.
    """
    first_separators = [next((c for c in line if c in SEPARATORS), None) for line in lines]
    return max(SEPARATORS, key=first_separators.count)


def _parse_json_object(line: str, location: str) -> dict[str, Any]:
    try:
        if isinstance(values := json.loads(line), dict):
            return values
    except ValueError:
        pass
    raise CaviaError(f"{location} is not a whole JSON object.")
