"""Decodes users' text files, whose encoding depends on the program that saved them."""

import io
from collections.abc import Iterator
from typing import IO

import chardet

# Allowing more code pages makes chardet misread short Windows-1252 files, such as "café".
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
SAMPLE_BYTES = 2**20


def decode_lines(stream: IO[bytes]) -> Iterator[str]:
    """Yields the lines of the seekable `stream`, with universal newlines, and closes it.

    Raises UnicodeError unless all of `stream` is text in one of `ENCODINGS`.
    """
    # ASCII blocks do not identify the encoding, and a table may be too large to read at once.
    blocks = iter(lambda: stream.read(SAMPLE_BYTES) + stream.readline(SAMPLE_BYTES), b"")
    sample = next((block for block in blocks if not block.isascii()), b"")
    encoding = chardet.detect(
        sample, max_bytes=2 * SAMPLE_BYTES, include_encodings=ENCODINGS, no_match_encoding=None
    )["encoding"]
    if encoding is None:
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252 text")
    stream.seek(0)
    with io.TextIOWrapper(stream, encoding) as text:
        yield from text
