"""Tests that an interrupted or concurrent run does not corrupt an output directory."""

import errno
import socket
import subprocess
import sys

import pytest
from matplotlib.figure import Figure

from cavia_jax import CaviaError
from cavia_jax.io.outputs import create_output_directory, write_figure

KILLED_WRITER = """
import os, sys
from cavia_jax.io.outputs import create_output_directory
with create_output_directory(sys.argv[1]) as directory:
    (directory / "half.png").touch()
    os.kill(os.getpid(), 9)
"""


def run_killed_writer(output_directory):
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, output_directory], check=False)
    assert process.returncode == -9


def write_output(output_directory):
    with create_output_directory(output_directory) as directory:
        (directory / "whole.png").write_text("first")


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def test_stale_temporary_directory_is_removed(tmp_path):
    run_killed_writer(tmp_path)
    write_output(tmp_path)
    assert list_files(tmp_path) == ["whole.png"]


@pytest.mark.parametrize("killed_name", ["out", "other"])
def test_next_run_removes_killed_sibling(tmp_path, killed_name):
    run_killed_writer(tmp_path / killed_name)
    assert list(tmp_path.rglob("half.png"))
    write_output(tmp_path / "out")
    assert list_files(tmp_path) == ["out", "out/whole.png"]


def test_running_writer_is_left_alone(tmp_path):
    with create_output_directory(tmp_path / "slow") as directory:
        (directory / "a.txt").touch()
        write_output(tmp_path / "out")
    assert list_files(tmp_path) == ["out", "out/whole.png", "slow", "slow/a.txt"]


def test_other_hosts_sibling_is_left_alone(tmp_path, monkeypatch):
    run_killed_writer(tmp_path / "other")  # as a lock looks that the file system does not share
    monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
    write_output(tmp_path / "out")
    assert list(tmp_path.rglob("half.png"))


def test_ownerless_directory_is_removed_only_for_same_output(tmp_path):
    for name in ("out", "other"):
        (tmp_path / f".{name}.partial-01234567").mkdir()
        (tmp_path / f".{name}.partial-01234567/a.txt").touch()
    write_output(tmp_path / "out")
    other = ".other.partial-01234567"
    assert list_files(tmp_path) == [other, f"{other}/a.txt", "out", "out/whole.png"]


def test_slower_concurrent_writer_replaces_nothing(tmp_path):
    slower_writer = create_output_directory(tmp_path)
    temporary_directory = slower_writer.__enter__()
    with create_output_directory(tmp_path) as output_directory:
        (output_directory / "a.txt").write_text("first")
    (temporary_directory / "a.txt").write_text("second")
    with pytest.raises(CaviaError, match="already exists"):
        slower_writer.__exit__(None, None, None)
    assert (tmp_path / "a.txt").read_text() == "first"


def test_failed_plot_leaves_no_file(tmp_path, limit_file_size):
    figure = Figure()
    with limit_file_size(100), pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
        write_figure(tmp_path / "plot.png", figure)
    assert list_files(tmp_path) == []
