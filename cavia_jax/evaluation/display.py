"""Formats a report as Markdown tables like the paper's, and plots cumulative error curves."""

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cavia_jax.evaluation.paper import GENERAL, TABLES
from cavia_jax.evaluation.poses import THRESHOLDS
from cavia_jax.evaluation.report import POSE_ERROR_NAMES, SampleMeasurements, gather_values
from cavia_jax.evaluation.samples import BASELINES
from cavia_jax.io.outputs import write_figure

Columns = dict[str, list[str]]  # a heading, and the keys of the scores under it


def format_tables(report: Mapping[str, Any]) -> str:
    """Returns the first row of `report` as Markdown tables and notes, readable in a terminal."""
    quality = {"FID ↓": ["fid"], "FVD ↓": ["fvd"], "PSNR ↑": ["psnr"], "SSIM ↑": ["ssim"]}
    quality["Detail"] = ["detail"]
    if "feature_distance" in report:
        quality["Feature distance ↓"] = ["feature_distance"]
    groups = {
        "Each video": {"COLMAP error % ↓": ["colmap_error"], **make_auc_columns("")},
        "Across views": make_auc_columns("cross_view.")
        | {"Prec. ↑": ["cross_view.precision"], "MS. ↑": ["cross_view.matching_score"]},
        "Against references": quality,
    }
    if "photos" in report:
        groups["Photos registered"] = {
            "Alone % ↑": ["photos.registered_alone"],
            "With the frames % ↑": ["photos.registered_with_frames"],
        }
    blocks = [
        _format_group_table(report, title, columns)
        for title, columns in groups.items()
        if any(keys[0] not in report["missing"] for keys in columns.values())
    ]
    return (
        "\n\n".join(
            [
                *blocks,
                "\n".join(f"- {escape_markdown(note)}" for note in _make_notes(report, groups)),
            ]
        )
        + "\n"
    )


def plot_error_curves(measurements: SampleMeasurements, file: Path) -> None:
    """Plots the cumulative pose errors in `measurements` to the image `file`.

    The AUCs are the areas under these curves. Failures keep them below 100%.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), POSE_ERROR_NAMES, strict=True):
        for kind, label in (("video", "each video"), ("cross_view", "across views")):
            errors = np.concatenate([[], *gather_values(measurements, kind, name)])
            errors = np.sort(errors[~np.isnan(errors)])
            if len(errors):
                angles = np.linspace(0, max(THRESHOLDS), 401)
                percentages = 100 * np.searchsorted(errors, angles, "right") / len(errors)
                axes.plot(angles, percentages, label=f"{label}, {len(errors):,} poses")
        axes.set(xlim=(0, max(THRESHOLDS)), ylim=(0, 101), xticks=(0, *THRESHOLDS))
        axes.set(xlabel=f"{name.capitalize()} error (°)", ylabel="Poses within it (%)")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(loc="best")
    write_figure(file, figure, dpi=120)


def make_auc_columns(prefix: str) -> Columns:
    """Returns the rotation and translation AUC columns, for score keys that begin `prefix`."""
    return {
        f"{label} AUC ↑ (@5°/10°/20°)": [
            f"{prefix}{name}_auc.{threshold}" for threshold in THRESHOLDS
        ]
        for label, name in zip(("Rot.", "Trans."), POSE_ERROR_NAMES, strict=True)
    }


def format_score(report: Mapping[str, Any], heading: str, keys: Sequence[str]) -> str:
    """Returns the cell for the scores `keys` of `report`, in the column `heading`."""
    if keys[0] in report["missing"]:
        return "missing"
    values = [functools.reduce(operator.getitem, key.split("."), report) for key in keys]
    return " / ".join(f"{value:.{_get_decimal_places(heading, keys)}f}" for value in values)


def escape_markdown(text: str) -> str:
    """Returns `text` on one line, with a backslash before each character that would be markup."""
    markup = r"[|<>*`\[\]\\~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])"  # _ is text inside a word
    return re.sub(markup, r"\\\g<0>", " ".join(text.splitlines()))


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Returns `rows` as an aligned table with Markdown escaped. The first row is the header."""
    escaped = [list(map(escape_markdown, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped, strict=True)]
    escaped.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in escaped)


def _get_decimal_places(heading: str, keys: Sequence[str]) -> int:
    if keys == ["ssim"]:
        return 3
    return 1 if len(keys) > 1 or "%" in heading else 2


def _format_group_table(report: Mapping[str, Any], title: str, columns: Columns) -> str:
    """Returns a table named `title` of the score, interval and count of each of `columns`."""

    def format_column(heading: str, keys: Sequence[str]) -> list[str]:
        digits = _get_decimal_places(heading, keys)
        intervals = filter(None, map(report["intervals"].get, keys))
        return [
            heading,
            format_score(report, heading, keys),
            " / ".join(f"{low:.{digits}f}–{high:.{digits}f}" for low, high in intervals),
            str(report["counts"].get(keys[0], "")),
        ]

    table_columns = [
        [title, "Score", "95% interval", "Results"],
        *map(format_column, columns, columns.values()),
    ]
    return format_markdown_table(list(zip(*table_columns, strict=True)))


def _make_notes(report: Mapping[str, Any], groups: Mapping[str, Columns]) -> list[str]:
    """Returns notes on the method of `report`, and on why any columns of `groups` are missing."""
    method = report["method"]
    notes = [f"Results: {report['samples']}. Videos: {report['videos']}."]
    if unposed := report["without_cameras"]:
        notes.append(
            f"No camera file was found for {len(unposed)} of them, such as {unposed[0]}, "
            "so the geometric scores leave those out."
        )
    if protocol := report.get("protocol"):
        notes.append(
            f"Generated at {'×'.join(map(str, protocol['size']))} and stride {protocol['stride']}, "
            f"from {report['samples']} of the {protocol['usable_clips']} test clips "
            "that are long enough."
        )
    notes.append(f"Matcher: {method['matcher']}. Focal length: {method['focal_length']}.")
    notes += [f"Network of {key}: {name}." for key, name in report["networks"].items()]
    if "photos" in report and "count" in (photos := report["photos"]):
        notes.append(
            f"Of {photos['count']} photos, COLMAP registers {photos['count_alone']} alone and "
            f"{photos['count_with_frames']} with the generated frames."
        )
    names_by_reason = defaultdict(list)
    for title, columns in groups.items():
        reasons = {heading: report["missing"].get(keys[0]) for heading, keys in columns.items()}
        if len(set(reasons.values())) == 1:
            reasons = {title: next(iter(reasons.values()))}
        for heading, reason in reasons.items():
            if reason:
                name = heading.split(" ↓")[0].split(" ↑")[0]
                names_by_reason[reason].append(
                    name if name == title else f"{name} ({title.lower()})"
                )
    return notes + [
        f"Missing: {', '.join(names)}. {reason}" for reason, names in names_by_reason.items()
    ]


QUALITY_COLUMNS = {"FID ↓": ["fid"], "FVD ↓": ["fvd"]}
ONE_VIEW_COLUMNS = QUALITY_COLUMNS | {"COLMAP error % ↓": ["colmap_error"], **make_auc_columns("")}
TWO_VIEW_COLUMNS = QUALITY_COLUMNS | make_auc_columns("cross_view.")
TWO_VIEW_COLUMNS |= {"Prec. ↑": ["cross_view.precision"], "MS. ↑": ["cross_view.matching_score"]}
PIXEL_COLUMNS = {"PSNR ↑": ["psnr"], "Detail": ["detail"]}


def format_comparison(report: Mapping[str, Any]) -> str:
    """Returns a Markdown table of all rows of `report`, with each model's PSNR gains below it."""
    rows, protocol = report["rows"], report.get("protocol", {})
    columns = TWO_VIEW_COLUMNS if report["videos"] > report["samples"] else ONE_VIEW_COLUMNS
    lines = [
        [
            row["scenes"],
            row["name"],
            *(
                format_score(row, heading, keys)
                for heading, keys in (columns | PIXEL_COLUMNS).items()
            ),
        ]
        for row in rows
    ]
    notes = [_format_psnr_gains(row) for row in rows if row["psnr_gains"]]
    table = TABLES.get(protocol.get("paper"))
    if table and columns is (ONE_VIEW_COLUMNS if table.options["views"] == 1 else TWO_VIEW_COLUMNS):
        for (scenes, name), cells in table.rows.items():
            values = (cell.replace("/", " / ") for cell in cells.split())
            lines.append([scenes, f"Paper: {name}", *values, "", ""])
        departures = ", ".join(protocol["departures"])
        notes.append(
            "The paper's figures are for reference. "
            + (f"This run differs from its protocol in: {departures}." if departures else "")
        )
    lines.sort(key=lambda line: line[0] == GENERAL)
    lines.insert(0, ["Scenes", "Method", *columns, *PIXEL_COLUMNS])
    if not any(row["scenes"] for row in rows):
        lines = [line[1:] for line in lines]
    notes.append("Detail is 1 in the real frames. PSNR rewards blur, which lowers it.")
    return (
        format_markdown_table(lines)
        + "\n\n"
        + "".join(f"- {escape_markdown(note.strip())}\n" for note in notes)
    )


def _format_psnr_gains(row: Mapping[str, Any]) -> str:
    """Returns a sentence that compares the PSNR of the model in `row` with each baseline's."""
    parts = []
    for baseline, gain in row["psnr_gains"].items():
        low, high = gain["interval"] or (round(gain["value"], 2),) * 2
        if low > 0:
            verb = "beats"
        elif high < 0:
            verb = "loses to"
        else:
            verb = "does not clearly differ from"
        interval_text = (
            f", {low:+.2f} to {high:+.2f}" if gain["interval"] else ", on one clip alone"
        )
        parts.append(
            f"{verb} {BASELINES[baseline].lower()} ({gain['value']:+.2f} dB{interval_text})"
        )
    return f"In PSNR, {row['name']} {' and '.join(parts)}."
