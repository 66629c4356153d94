"""Times `cavia generate` from its start to its first finished step, in two consecutive runs.

python -m benchmarks.startup [options of `cavia generate`]
"""

import re
import subprocess
import sys
import tempfile
import time

import numpy as np
from PIL import Image


def time_generate(options: list[str]) -> tuple[float, float]:
    """Runs the command with `options`. Returns the seconds to its first step and to its exit."""
    with tempfile.TemporaryDirectory() as directory:
        pixels = np.random.default_rng(0).integers(256, size=(720, 1280, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"{directory}/in.jpg")
        command = [
            "cavia_jax.cli",
            "generate",
            f"{directory}/in.jpg",
            f"--out={directory}/out",
            *options,
        ]
        start_time = time.perf_counter()
        first_step_seconds = None
        output = b""
        with subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.PIPE) as process:
            while process.stderr and (chunk := process.stderr.read(16)):
                output += chunk
                if first_step_seconds is None and re.search(rb"\| +[1-9]\d*/\d", output):
                    first_step_seconds = time.perf_counter() - start_time
        if process.returncode or first_step_seconds is None:
            sys.exit(output.decode()[-1000:])
        return first_step_seconds, time.perf_counter() - start_time


if __name__ == "__main__":
    for run_name in ("first", "second"):
        first_step, total = time_generate(sys.argv[1:])
        print(f"{run_name} start: {first_step:.1f} s to the first step, {total:.1f} s in all")
        sys.stdout.flush()
