"""Only `configure_process` changes process-wide settings. Most tests start a new process."""

import json
import os
import platform
import subprocess
import sys

import jax
import numpy as np
import pytest

from cavia_jax import runtime
from cavia_jax.cli import main

PROGRAM = """
import ctypes, gc, json, resource, sys
import jax, numpy, PIL.Image

resource.setrlimit(resource.RLIMIT_NOFILE, (512, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
mallopt_calls = []

class Library(ctypes.CDLL):
    def mallopt(self, *arguments):
        mallopt_calls.append(arguments)

ctypes.CDLL = Library

def read_settings():
    return {
        "pixel_limit": PIL.Image.MAX_IMAGE_PIXELS,
        "file_limit": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        "gc_threshold": gc.get_threshold()[2],
        "async_dispatch": jax.config.values["jax_cpu_enable_async_dispatch"],
        "mallopt_calls": len(mallopt_calls),
    }

before = read_settings()
exec(sys.argv[1])
print(json.dumps([key for key, value in read_settings().items() if value != before[key]]))
"""


def list_changed_settings(code):
    command = [sys.executable, "-c", PROGRAM, code]
    output = subprocess.check_output(command, text=True)
    return set(json.loads(output.splitlines()[-1]))


def test_library_calls_change_no_process_settings(pretrained_model):
    code = (
        f"import cavia_jax; cavia_jax.Pipeline.load({str(pretrained_model.path)!r})"
        "(numpy.zeros((8, 8)), 'orbit-left')"
    )
    assert list_changed_settings(code) == set()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallopt is glibc's")
def test_commands_configure_process():
    code = "from cavia_jax.cli import demo, main; demo.run_command = print; main(['demo'])"
    changed = list_changed_settings(code)
    assert changed == {
        "pixel_limit",
        "file_limit",
        "gc_threshold",
        "async_dispatch",
        "mallopt_calls",
    }


@pytest.mark.parametrize(
    ("command", "check"),
    [
        ("cameras --list", "'jax' not in sys.modules"),
        ("train --config=x", "not sys.modules['jax'].config.read('jax_cpu_enable_async_dispatch')"),
    ],
)
def test_only_commands_that_use_jax_configure_it(command, check):
    code = (
        "import sys; from cavia_jax import cli; from cavia_jax.cli import cameras, train;"
        "cameras.run_command = train.run_command = print;"
        f"cli.main({command.split()}); assert {check}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "command",
    [
        "convert absent.safetensors",
        "export absent --format=hub --out=out",
        "evaluate absent --out=report.json",
        "plan --config=absent --hardware=t4",
    ],
)
def test_commands_without_sampling_disable_accelerators(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "accelerator")
    with pytest.raises(SystemExit, match="absent"):
        main(command.split())
    assert os.environ["JAX_PLATFORMS"] == jax.config.values["jax_platforms"] == "cpu"


@pytest.mark.slow
def test_export_succeeds_where_default_backend_cannot_start(pretrained_model, tmp_path):
    arguments = ["export", pretrained_model.path, "--format=hub", f"--out={tmp_path}"]
    environment = os.environ | {"JAX_PLATFORMS": "accelerator"}
    subprocess.run([sys.executable, "-m", "cavia_jax.cli", *arguments], env=environment, check=True)
    assert (tmp_path / "model.json").exists()


def test_compiler_options_give_correct_large_broadcast_reduction():
    rng = np.random.default_rng(0)
    planes, points = rng.random((192, 256, 3), np.float32), rng.random((4, 1, 1, 3), np.float32)

    def compute_clearance(planes, points):
        return 1 - (planes * points).sum(-1)

    actual = jax.jit(compute_clearance, compiler_options=runtime.get_compiler_options())
    np.testing.assert_allclose(actual(planes, points), compute_clearance(planes, points), atol=1e-5)
