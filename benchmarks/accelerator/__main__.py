"""Runs the checks and the benchmark's target rows on one accelerator, and prints one table.

Each result is kept as it finishes. The same command runs those that are missing or failed.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarks.accelerator.checks import CHECKS
from benchmarks.speed.processes import run_module, run_row
from benchmarks.speed.report import format_markdown_table
from benchmarks.speed.rows import MODELS, Row
from cavia_jax.training.hardware import GIB

TARGET_TASKS = ("step", "denoise")
HEADER = ("Check", "Status", "Result")

Job = Callable[..., str | None]  # takes `timeout_seconds`, and returns the reason if it fails


def parse_arguments() -> argparse.Namespace:
    names = [*CHECKS, *TARGET_TASKS]
    # Only one process can open a TPU. On a GPU, compiling side by side saves most of the time.
    default_jobs = os.cpu_count() if Path("/dev/nvidiactl").exists() else 1
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=names, default=names)
    add("--work", type=Path, default=Path("runs/accelerator"), help="logs and results")
    add("--model", choices=MODELS, default="svd", help="of the resume check and the timed rows")
    add("--shape", default="2x256x256", metavar="VIEWSxHEIGHTxWIDTH", help="of the timed rows")
    add("--minutes", type=float, default=9.5, help="time limit; default: %(default)s")
    add("--jobs", type=int, default=default_jobs, help="processes that share the device")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")  # the device is for the child processes
    workdir = args.work / args.model
    workdir.mkdir(parents=True, exist_ok=True)
    check_names = [name for name in CHECKS if name in args.only]
    rows = [Row.parse(f"{task}-ours-{args.shape}") for task in TARGET_TASKS if task in args.only]

    failures = run_missing(check_names, rows, workdir, args.jobs, 60 * args.minutes)
    results = {
        name: read_result(workdir, name) for name in [*check_names, *(row.name for row in rows)]
    }
    table_rows = [
        (name, *format_cells(result, failures.get(name))) for name, result in results.items()
    ]
    devices = {result["device"] for result in results.values() if result}
    print(f"Device: {', '.join(sorted(devices)) or 'unknown'}. Logs: {workdir}\n")
    print(format_markdown_table(HEADER, table_rows))
    sys.exit(0 if all(results.values()) else 1)


def run_missing(
    check_names: list[str], rows: list[Row], workdir: Path, job_count: int, limit_seconds: float
) -> dict[str, str | None]:
    """Runs the checks and rows that have no result. Returns each one's failure, or None."""
    deadline = time.monotonic() + limit_seconds

    def run_before_deadline(job: Job) -> str | None:
        remaining_seconds = deadline - time.monotonic()
        return job(timeout_seconds=remaining_seconds) if remaining_seconds > 0 else "timed out"

    def make_check_job(name: str) -> Job:
        arguments = ["benchmarks.accelerator.checks", str(workdir), name]
        return partial(run_module, name, arguments, workdir)

    check_names = [name for name in check_names if not read_result(workdir, name)]
    jobs = {name: make_check_job(name) for name in check_names}
    jobs |= {
        row.name: partial(run_row, row, workdir)
        for row in rows
        if not read_result(workdir, row.name)
    }
    futures: dict[str, Future[str | None]] = {}
    with ThreadPoolExecutor(job_count) as pool:
        try:
            for name, job in jobs.items():
                futures[name] = pool.submit(run_before_deadline, job)
            return {name: future.result() for name, future in futures.items()}
        except KeyboardInterrupt:
            pool.shutdown(wait=False, cancel_futures=True)
            return dict.fromkeys(jobs, "interrupted")


def read_result(workdir: Path, name: str) -> dict[str, Any] | None:
    """Returns the result of the check or row `name`, which exists only if that passed."""
    path = workdir / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def format_cells(result: dict[str, Any] | None, failure: str | None) -> tuple[str, str]:
    """Returns the table's Status and Result cells."""
    if result is None:
        is_unfinished = failure in ("timed out", "interrupted")
        return "unfinished" if is_unfinished else "FAILED", str(failure)
    if "summary" in result:
        return "passed", result["summary"]
    return "timed", (
        f"{1000 * result['seconds']:.1f} ms, {result['peak_bytes'] / GIB:.1f} GiB, "
        f"compiled in {result['compile_seconds']:.0f} s"
    )


if __name__ == "__main__":
    main()
