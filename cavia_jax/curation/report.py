"""Writes the report: a row for each input, and a summary with plots like the paper's figure 2."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cavia_jax.curation.filters import FILTER_ORDER
from cavia_jax.data.builder.filtering import Row
from cavia_jax.io.outputs import write_figure

FORMAT_VERSION = 1
ROWS_FILENAME = "report.jsonl"
SUMMARY_FILENAME = "summary.json"
PLOT_FILENAME = "summary.png"

PLOT_TITLES = {
    "render": {
        "coverage": "Share of the frame covered",
        "changed_share": "Share of the object that changes",
        "lpips": "LPIPS between nearby frames",
    },
    "curate": {
        "points": "Points in the reconstruction",
        "aesthetic": "Aesthetic score",
        "camera_motion": "Camera motion",
    },
}
KEPT_COLOR = "tab:blue"
DROPPED_COLOR = "silver"
MAX_ERRORS_SHOWN = 3


def write_report(rows: Iterable[Row], directory: Path, command: str) -> dict[str, Any]:
    """Writes `rows`, their summary and its plot to `directory`, and returns the summary.

    `command` is "curate" or "render", and selects the filters and measurements to summarise.
    """
    counts: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    not_run: Counter[tuple[str, str]] = Counter()
    values: dict[tuple[str, bool], list[Any]] = defaultdict(list)
    errors: list[str] = []
    with (directory / ROWS_FILENAME).open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            counts.update(inputs=1, kept=row["kept"], failed=int("error" in row))
            if "error" in row and len(errors) < MAX_ERRORS_SHOWN:
                errors.append("{source}: {error}".format(**row))
            not_run.update(row["not_run"].items())
            for candidate in row["measurements"]:
                counts["candidates"] += 1
                dropped.update(candidate["reasons"])
                for name in PLOT_TITLES[command].keys() & candidate.keys():
                    values[name, "clip" in candidate].append(candidate[name])

    funnel = []
    remaining = counts["candidates"]
    for name in FILTER_ORDER[command]:
        remaining -= dropped[name]
        funnel.append({"filter": name, "dropped": dropped[name], "left": remaining})
    summary = {
        "format_version": FORMAT_VERSION,
        "command": command,
        **{key: int(counts[key]) for key in ("inputs", "kept", "failed", "candidates")},
        "errors": errors,
        "funnel": funnel,
        "not_run": [
            {"filter": name, "why": reason, "inputs": count}
            for (name, reason), count in not_run.items()
        ],
    }
    (directory / SUMMARY_FILENAME).write_text(json.dumps(summary, indent=2) + "\n")
    write_figure(directory / PLOT_FILENAME, _plot_summary(summary, values))
    return summary


def format_summary(summary: dict[str, Any]) -> Iterator[str]:
    """Yields the lines that the command line prints for a `summary` from `write_report`."""
    yield "Inputs: {inputs:,}, of which {kept:,} gave clips and {failed:,} failed".format(**summary)
    yield from (f"  {error}" for error in summary["errors"])
    yield f"  {'candidate clips':<24}{summary['candidates']:>10,}"
    for step in summary["funnel"]:
        if step["dropped"]:
            yield "  {filter:<16}{:>8,}{left:>10,}".format(-step["dropped"], **step)
    for entry in summary["not_run"]:
        yield "{filter} did not run on {inputs:,} of the inputs: {why}.".format(**entry)


def _plot_summary(summary: dict[str, Any], values: dict[tuple[str, bool], list[Any]]) -> Figure:
    """Plots the funnel in `summary`, and histograms of `values`, keyed by (name, was kept)."""
    figure = Figure((15, 3.6), layout="constrained")
    funnel, *histogram_axes = figure.subplots(1, 4)
    not_run_filters = {entry["filter"] for entry in summary["not_run"]}
    steps = {"candidates": summary["candidates"]}
    for step in summary["funnel"]:
        marker = " *" if step["filter"] in not_run_filters else ""
        steps[step["filter"] + marker] = step["left"]
    funnel.bar_label(funnel.barh(list(steps), list(steps.values()), color=KEPT_COLOR), padding=2)
    funnel.set(title="Clips left after each filter", xticks=[], xmargin=0.15)
    funnel.set_xlabel(
        "* did not run on all inputs"
        if not_run_filters & {*FILTER_ORDER[summary["command"]]}
        else ""
    )
    funnel.invert_yaxis()
    for axes, (name, title) in zip(
        histogram_axes, PLOT_TITLES[summary["command"]].items(), strict=True
    ):
        axes.set_title(title)
        _plot_distribution(axes, values[name, True], values[name, False])
    return figure


def _plot_distribution(axes: Axes, kept: list[Any], dropped: list[Any]) -> None:
    """Plots stacked histograms of the `kept` and `dropped` values, or bars if they are strings."""
    if not kept + dropped:
        axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    if isinstance((kept + dropped)[0], str):
        names = sorted({*kept, *dropped})
        kept_counts = [kept.count(name) for name in names]
        axes.bar(names, kept_counts, color=KEPT_COLOR, label="kept")
        axes.bar(
            names,
            list(map(dropped.count, names)),
            bottom=kept_counts,
            color=DROPPED_COLOR,
            label="dropped",
        )
        axes.tick_params("x", labelrotation=30)
    else:
        axes.hist(
            [kept, dropped],
            30,
            stacked=True,
            color=[KEPT_COLOR, DROPPED_COLOR],
            label=["kept", "dropped"],
        )
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
