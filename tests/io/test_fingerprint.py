import os

import numpy as np
import pytest

from cavia_jax.io import fingerprint
from cavia_jax.io.fingerprint import are_files_unchanged, compute_file_fingerprint, is_same_content


@pytest.mark.parametrize(
    ("stored", "current", "expected"),
    [
        ({"unet": "a", "sample": "s"}, {"unet": "a", "sample": "s"}, True),
        ({"unet": "a", "sample": "s"}, {"unet": "b", "sample": "s"}, False),
        ("s", {"unet": "a", "sample": "s"}, True),
        ("s", {"unet": "a", "sample": "t"}, False),
        ("a ? c", {"sample": "a b ?"}, True),
        ("a ? c", {"sample": "a b d"}, False),
        (None, {"sample": "s"}, True),
        (None, {"unet": "a", "sample": "s"}, False),
    ],
)
def test_fingerprints_are_compared_by_their_common_digests(stored, current, expected):
    assert is_same_content(stored, current) == expected


@pytest.mark.parametrize("seed", range(5))
def test_any_changed_byte_is_found_despite_equal_size_and_mtime(tmp_path, seed):
    rng, file = np.random.default_rng(seed), tmp_path / "sparse" / "images.bin"
    contents = bytearray(rng.bytes(3_000_000))
    file.parent.mkdir()
    file.write_bytes(contents)
    stored, status = compute_file_fingerprint([tmp_path]), file.stat()
    contents[rng.integers(len(contents))] ^= 1
    file.write_bytes(contents)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not are_files_unchanged(stored, [tmp_path])


def test_rewritten_file_is_unchanged_and_added_file_is_not(tmp_path):
    paths = [tmp_path / "a.txt", tmp_path / "a.mp4"]
    paths[0].write_text("cameras")
    stored = compute_file_fingerprint(paths)
    paths[0].write_text("cameras")
    assert are_files_unchanged(stored, paths)
    paths[1].touch()
    assert not are_files_unchanged(stored, paths)


def test_untouched_files_are_not_read_again(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("cameras")
    stored = compute_file_fingerprint([tmp_path])
    monkeypatch.setattr(fingerprint, "hash_file", None)
    assert are_files_unchanged(stored, [tmp_path])


@pytest.mark.parametrize("offset", [0, -1])
def test_long_video_digest_covers_both_ends(tmp_path, offset):
    contents = bytearray(np.random.default_rng(0).bytes(3_000_000))
    for name in ("a.mp4", "copy.MP4"):
        (tmp_path / name).write_bytes(contents)
    contents[offset] ^= 1
    (tmp_path / "b.mp4").write_bytes(contents)
    original, copy, edited = (
        fingerprint.hash_file(tmp_path / name) for name in ("a.mp4", "copy.MP4", "b.mp4")
    )
    assert original == copy != edited
