"""Filters inputs into a store, and writes the report."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cavia_jax.curation import report
from cavia_jax.curation.filters import FILTER_HINTS, SKIPPABLE_FILTERS
from cavia_jax.data import builder
from cavia_jax.data.builder.filtering import FilterInput, FilterRun
from cavia_jax.data.builder.runners import Runner
from cavia_jax.data.builder.splits import assign_nonempty_splits, assign_splits
from cavia_jax.data.store import Store
from cavia_jax.errors import CaviaError


def make_dataset(
    inputs: Sequence[FilterInput],
    output_directory: str | os.PathLike[str],
    settings: builder.BuildSettings,
    command: str,
    runner: Runner,
    timeout: float,
    progress: bool = False,
    *,
    max_failures: float = 0.5,
    workers_per_input: int = 1,
    on_report: Callable[[dict[str, Any]], object] = lambda summary: None,
) -> tuple[dict[str, Any], Store]:
    """Filters `inputs`, and writes the accepted clips to a store.

    Until the store exists, the call can be repeated with the same or other inputs and settings.

    Args:
        inputs: the videos or assets.
        output_directory: receives the store and the report.
        settings: the store's settings.
        command: "curate" or "render", which selects the report's filters and the split rule.
        runner: runs the filtering and writing tasks.
        timeout: the seconds allowed for each candidate clip.
        progress: whether to show progress bars.
        max_failures: the fraction of inputs that may fail.
        workers_per_input: how many tasks divide the candidates of each input.
        on_report: called with the report's summary, before the store is written.

    Returns:
        The report's summary, and the store.

    Raises:
        CaviaError: if too many inputs fail, or no clip is accepted.
    """
    encoder = builder.check_build_settings(settings, max_failures)
    with builder.lock_build_directory(output_directory) as directory:
        filter_run = FilterRun(inputs, directory, settings)
        filter_run.run(runner, timeout, progress, workers_per_input)
        summary = report.write_report(filter_run.read_rows(), directory, command)
        on_report(summary)
        _check_outcome(
            filter_run, summary, max_failures, Path(output_directory) / report.ROWS_FILENAME
        )
        split_scenes = assign_nonempty_splits if command == "curate" else assign_splits
        scenes = split_scenes(list(filter_run.list_scenes()), settings.test_fraction)
        shard_tasks = builder.plan_shard_tasks(
            scenes, directory, settings, (encoder, *filter_run.keys), True
        )
        builder.write_store(shard_tasks, directory, command, encoder, runner, progress=progress)
    return summary, Store.open(output_directory)


def _check_outcome(
    filter_run: FilterRun, summary: dict[str, Any], max_failures: float, rows_file: Path
) -> None:
    """Raises CaviaError if over `max_failures` of the inputs failed, or no clip was kept."""
    failed = [row for row in filter_run.read_rows() if "error" in row and not row["kept"]]
    input_count, kept_count = summary["inputs"], summary["kept"]
    if len(failed) > max_failures * input_count or not summary["candidates"]:
        message = f"{len(failed)} of {input_count} inputs failed."
        if failed:
            message += " {source}: {error}".format(**failed[0])
        alternative = ", or add --max-failures 1 to keep the rest" if kept_count else ""
        raise CaviaError(
            message,
            hint=f"They are listed in {rows_file}. Fix them and run this again{alternative}.",
        )
    if not kept_count:
        strictest = max(summary["funnel"], key=lambda step: step["dropped"])
        name = strictest["filter"]
        hints = list(FILTER_HINTS.get(name, ()))
        if name in SKIPPABLE_FILTERS:
            hints.append(f"add --skip {name}")
        raise CaviaError(
            f"No clip was kept: {name} dropped {strictest['dropped']} of {summary['candidates']} "
            "candidates.",
            hint=f"They are listed in {rows_file}. Run this again, and {', or '.join(hints)}.",
        )
