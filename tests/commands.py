"""Runs `run_cavia` as a user would: in its own process, with XLA's usual optimisation."""

import os
import subprocess
import sys

# VmHWM starts afresh in a new program; ru_maxrss would count the memory of the tests too.
_REPORT_PEAK = """
import re
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def run_cavia(*arguments):
    return run_python(f"from cavia_jax.cli import main; main({list(map(str, arguments))})")


def run_python(code):
    """Runs `code` in a new interpreter, and returns its peak memory in bytes."""
    command = [sys.executable, "-c", code + _REPORT_PEAK]
    environment = os.environ | {"XLA_FLAGS": ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr[-2000:]
    return 1024 * int(process.stdout.split()[-1])
