import gzip
import io

import pytest

from cavia_jax.curation.tables import read_rows
from cavia_jax.errors import CaviaError
from cavia_jax.io.text_files import ENCODINGS, SAMPLE_BYTES, decode_lines

ASCII_ROWS = (b"a," + b"x" * 1000 + b"\n") * (SAMPLE_BYTES // 900)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("caption", ["café", "naïve piñata", "“Größe” – 5 €", "5°", "2×3", "cup"])
def test_short_table_keeps_its_caption(tmp_path, caption, encoding):
    contents = f"aa,{caption}\r\n".encode(encoding)
    (tmp_path / "a.csv").write_bytes(contents)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(contents))
    for name in ("a.csv", "a.csv.gz"):
        assert list(read_rows(tmp_path / name)) == [(1, ["aa", caption])]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_accent_after_long_ascii_prefix_is_decoded(encoding):
    *_, last_line = decode_lines(io.BytesIO(ASCII_ROWS + "b,café".encode(encoding)))
    assert last_line == "b,café"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_longer_than_the_sample_is_decoded(encoding):
    text = "杯子,чашка 😀\n" * (SAMPLE_BYTES // 16)
    assert "".join(decode_lines(io.BytesIO(text.encode(encoding)))) == text


@pytest.mark.parametrize(
    "contents",
    [b"a,\x81\x8d\n", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"a,\xc3\xa9\n" + ASCII_ROWS + b"b,\xe9\n"],
    ids=["undefined", "binary", "mixed"],
)
def test_undecodable_table_is_rejected(tmp_path, contents):
    (tmp_path / "a.csv").write_bytes(contents)
    with pytest.raises(CaviaError, match=r"Cannot read .*a\.csv.*(not UTF-8|can't decode)"):
        list(read_rows(tmp_path / "a.csv"))
