"""Times the rows that have no result yet, each in its own process, and prints the table."""

import argparse
import itertools
import json
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import jax

from benchmarks.speed.processes import lock_device, run_row
from benchmarks.speed.report import format_table
from benchmarks.speed.rows import MODELS, RUNNERS, TASKS, TRAINING_TASKS, Row
from cavia_jax.weights.converters.conversion import convert_svd
from cavia_jax.weights.converters.svd_sources import open_svd

SHAPES = ["2x256x256", "1x256x256", "4x256x256", "2x320x576"]  # the target shape first


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--work", type=Path, default=Path("runs/speed"), help="weights, logs and results")
    add("--model", choices=MODELS, default="svd")
    add("--tasks", nargs="*", choices=TASKS, default=TASKS)
    add("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    add("--shapes", nargs="+", default=SHAPES, metavar="VIEWSxHEIGHTxWIDTH")
    add("--jobs", type=int, default=1, help="rows that compile at once; timing is never shared")
    add("--rows", nargs="+", type=Row.parse, help="only these, such as train-eager-2x256x256")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")  # this process only converts and counts FLOPs
    workdir = args.work / args.model
    if not (workdir / "model").exists():
        write_weights(args.model, workdir)

    rows = args.rows or [
        Row.parse(f"{task}-{runner}-{shape}")
        for shape, task, runner in itertools.product(args.shapes, args.tasks, args.runners)
        if task not in TRAINING_TASKS or runner != "graphed"
    ]
    run_rows(
        [row for row in rows if not row.get_path(workdir, "json").exists()], workdir, args.jobs
    )

    files = sorted(workdir.glob("*.json"))
    results = {Row.parse(file.stem): json.loads(file.read_text()) for file in files}
    print(format_table(MODELS[args.model], results))


def write_weights(model_name: str, workdir: Path) -> None:
    """Writes random weights in diffusers' layout, and the same weights as a model directory."""
    from benchmarks.speed.peer import write_random_model

    # A separate process releases the GPU's memory when it exits.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(write_random_model, MODELS[model_name], workdir / "diffusers").result()
    convert_svd(open_svd(str(workdir / "diffusers")), workdir / "model")


def run_rows(rows: list[Row], workdir: Path, job_count: int) -> None:
    """Measures `rows`, after the float32 references that they lack, `job_count` at a time."""
    references = dict.fromkeys(row.reference for row in rows)
    missing_references = [row for row in references if not row.get_path(workdir, "npy").exists()]
    with ThreadPoolExecutor(job_count) as pool:
        # Rows may compile beside the references, but this lock keeps them from being timed yet.
        with lock_device(workdir):
            reference_jobs = [pool.submit(run_row, row, workdir) for row in missing_references]
            row_jobs = [pool.submit(run_row, row, workdir) for row in rows]
            for job in reference_jobs:
                job.result()
        for job in row_jobs:
            job.result()


if __name__ == "__main__":
    main()
