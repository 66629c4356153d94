"""Runs tasks that write their results to files: in this process, in a pool, or on Apache Beam."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from tqdm import tqdm

from cavia_jax.errors import CaviaError, require_extra
from cavia_jax.process import configure_process

Task = Callable[[], None]  # it is sent to workers, so it must pickle
Runner = Callable[[Sequence[Task]], None]


def make_local_runner(workers: int = 1) -> Runner:
    """Returns a runner that uses `workers` processes, or this process if `workers` is 1."""
    if workers < 1:
        raise CaviaError(f"A build needs at least one worker, not {workers}.")
    return partial(_run_locally, workers=workers)


def make_beam_runner(runner: str, flags: Sequence[str] = ()) -> Runner:
    """Returns a runner that uses the Beam runner named `runner`, with the pipeline `flags`.

    The workers must see the source and the output under the same paths as this process.
    """
    require_extra("beam", "apache_beam")
    import apache_beam as beam

    def make_pipeline() -> beam.Pipeline:
        return beam.Pipeline(runner, beam.options.pipeline_options.PipelineOptions(list(flags)))

    try:
        make_pipeline()
    except ValueError as error:
        raise CaviaError(f"Beam: {error}") from error

    def run_tasks(tasks: Sequence[Task]) -> None:
        with make_pipeline() as pipeline:
            _ = pipeline | beam.Create(tasks, reshuffle=True) | beam.Map(_run_task)

    return run_tasks


def _run_task(task: Task) -> None:
    task()


def _run_locally(tasks: Sequence[Task], workers: int) -> None:
    """Runs `tasks` in a pool of `workers` processes, or in this process if one suffices."""
    if min(workers, len(tasks)) == 1:
        for task in tasks:
            task()
        return
    # Not forked: this process has threads.
    context = multiprocessing.get_context("spawn")
    stop_reader, stop_writer = context.Pipe(duplex=False)
    with (
        ProcessPoolExecutor(workers, context, _initialize_worker, (stop_reader,)) as pool,
        stop_writer,
    ):
        try:
            list(pool.map(_run_task, tasks))
        except BrokenProcessPool as error:
            raise CaviaError(
                "A worker died, perhaps for lack of memory.",
                hint="Run the command again with fewer --workers, and it resumes.",
            ) from error
        pool.shutdown()


def _initialize_worker(stop_reader: Connection) -> None:
    """Configures a worker, which exits once the parent closes the other end of `stop_reader`.

    The parent closes it when it fails or is killed.
    """

    def exit_on_close() -> None:
        stop_reader.poll(None)
        os._exit(1)

    configure_process(uses_jax=False)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_on_close, daemon=True).start()


@contextlib.contextmanager
def show_file_progress(
    files: Sequence[Path], total: int | None, label: str, unit: str, is_enabled: bool
) -> Iterator[None]:
    """Shows a progress bar of the total size of `files`, which grow by one byte per unit of work.

    Args:
        files: the progress files, whose writers may run on other machines.
        total: the expected number of units, if known.
        label: the bar's description.
        unit: the name of a unit, such as "scenes".
        is_enabled: whether to display the bar.
    """

    def count_completed() -> int:
        return sum(file.stat().st_size for file in files if file.exists())

    def poll_files() -> None:
        while not finished.wait(1):
            bar.update(count_completed() - bar.n)

    finished = threading.Event()
    with tqdm(
        desc=label, total=total, initial=count_completed(), unit=f" {unit}", disable=not is_enabled
    ) as bar:
        watcher = threading.Thread(target=poll_files)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()
            bar.update(count_completed() - bar.n)
