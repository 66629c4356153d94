"""Measures one row in this process: python -m benchmarks.speed.measure WORKDIR ROW

The name of WORKDIR is a key of `MODELS`. If it holds no weights, our runner makes random ones
on the device, and the output is only checked to be finite.
"""

import fcntl
import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.processes import lock_device
from benchmarks.speed.rows import SAMPLING_TASKS, TRAINING_TASKS, LoadedTask, Row
from cavia_jax.io.outputs import write_text_atomically
from cavia_jax.process import configure_process, disable_malloc_trim
from cavia_jax.weights.folder import ModelFolder

TOLERANCE = 0.1  # bfloat16 is off by a few per cent at most; wrong arithmetic, by about 1
TIMING_COUNT = 3
QUEUED_CALL_COUNT = 8


def measure_row(workdir: Path, row: Row) -> None:
    """Writes the output of a reference `row`, or checks and times any other and writes its JSON."""
    lock_file = lock_device(workdir)
    runner = _make_runner(workdir, row)
    start_time = time.perf_counter()
    load_task = getattr(runner, f"compile_{row.task}")()
    result = runner.provenance | {"compile_seconds": time.perf_counter() - start_time}
    if row.runner == "float32":
        np.save(row.get_path(workdir, "npy"), load_task().output)
        return

    fcntl.flock(lock_file, fcntl.LOCK_EX)
    task = load_task()
    if (workdir / "model").exists():
        expected = np.load(row.reference.get_path(workdir, "npy"))
        result["error"] = _compute_error(row, task.output, expected)
        if not result["error"] < TOLERANCE:
            sys.exit(f"{row.name} is {result['error']:.2g} away from float32, so it was not timed.")
    elif not (np.isfinite(task.output).all() and task.output.any()):
        sys.exit(f"The output of {row.name} is zero or not finite, so it was not timed.")

    durations = _time_task(runner, task, row)
    result["seconds"] = statistics.median(durations)
    result["all_seconds"] = durations
    host_peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    result["peak_bytes"] = runner.get_peak_bytes() or host_peak_bytes
    write_text_atomically(row.get_path(workdir, "json"), json.dumps(result, indent=1))

    if row.runner == "ours" and row.task not in SAMPLING_TASKS:
        from benchmarks.speed import profile

        kernels = profile.profile_kernels(lambda: runner.synchronize(task.run()), runner.program)
        result["profile"] = profile.sum_by_category(kernels)
        result["kernels"] = dict(kernels.most_common(30))
        write_text_atomically(row.get_path(workdir, "json"), json.dumps(result, indent=1))
    os._exit(0)  # so that the lock is not released before the device's memory is


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the L2 norm of `actual` − `expected`, over that of `expected`."""
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _make_runner(workdir: Path, row: Row) -> Any:
    if row.runner == "ours":
        from benchmarks.speed.ours import JaxRunner

        return JaxRunner(row, workdir)
    from benchmarks.speed.peer import TorchRunner

    return TorchRunner(row, workdir, ModelFolder.open(workdir / "model").config)


def _compute_error(row: Row, actual: np.ndarray, expected: np.ndarray) -> float:
    if row.task in TRAINING_TASKS:  # clipping and Adam scale the gradient; compare its direction
        actual = actual / np.linalg.norm(actual)
        expected = expected / np.linalg.norm(expected)
    return compute_relative_error(actual, expected)


def _time_task(runner: Any, task: LoadedTask, row: Row) -> list[float]:
    """Returns `TIMING_COUNT` measurements of the seconds that one call of `task` takes."""
    # On an accelerator, calls queue as they do in a sampler or a trainer: the host runs ahead.
    is_queued = runner.get_peak_bytes() and row.task not in SAMPLING_TASKS
    call_count = QUEUED_CALL_COUNT if is_queued else 1
    runner.synchronize(task.run())
    durations = []
    for _ in range(TIMING_COUNT):
        start_time = time.perf_counter()
        runner.synchronize([task.run() for _ in range(call_count)])
        durations.append((time.perf_counter() - start_time) / call_count)
    return durations


if __name__ == "__main__":
    configure_process()
    with disable_malloc_trim():  # as the commands do on a CPU; the peer gains from it too
        measure_row(Path(sys.argv[1]), Row.parse(sys.argv[2]))
