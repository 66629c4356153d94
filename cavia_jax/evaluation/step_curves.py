"""Collects the scores of a run's checkpoints into curves over its steps, and plots them."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cavia_jax.io.outputs import get_absolute_path, write_figure
from cavia_jax.weights.finding import CheckpointModel
from cavia_jax.weights.folder import Folder
from cavia_jax.weights.runs import CONFIG_FILENAME

PLOTTED_SCORES = {
    "psnr": "PSNR (dB) ↑",
    "ssim": "SSIM ↑",
    "detail": "Detail",
    "fid": "FID ↓",
    "fvd": "FVD ↓",
    "feature_distance": "Feature distance ↓",
    "colmap_error": "COLMAP error (%) ↓",
    "rotation_auc.10": "Rotation AUC @10° ↑",
    "translation_auc.10": "Translation AUC @10° ↑",
    "cross_view.rotation_auc.10": "Cross-view rotation AUC @10° ↑",
    "cross_view.translation_auc.10": "Cross-view translation AUC @10° ↑",
    "cross_view.precision": "Cross-view precision ↑",
}
MAX_COLUMN_COUNT = 3


class RunStep(NamedTuple):
    """The training run that a model comes from, and the step of its weights."""

    workdir: str
    step: int


def get_run_step(model: Folder | CheckpointModel) -> RunStep | None:
    """Returns the run and step of `model`, or None if it is not inside a workdir."""
    workdir = model.workdir if isinstance(model, CheckpointModel) else model.path.parent
    if "step" not in model.origin or not (workdir / CONFIG_FILENAME).exists():
        return None
    return RunStep(get_absolute_path(workdir), model.origin["step"])


def make_step_curves(
    rows: Sequence[Mapping[str, Any]], run_steps: Mapping[str, RunStep]
) -> list[dict[str, Any]]:
    """Returns a curve for each run and set of scenes that has two or more steps.

    Args:
        rows: the report's rows.
        run_steps: the run and step of each row that has one, by the row's name.

    Returns:
        Each curve's "workdir", "scenes" and ascending "steps". Its "scores" and "intervals" hold a
        list for each dotted score key, with None where a step lacks that score.
    """
    groups: dict[tuple[str, str], dict[int, Any]] = defaultdict(dict)
    for row in rows:
        if run_step := run_steps.get(row["name"]):
            groups[run_step.workdir, row["scenes"]][run_step.step] = row
    curves = []
    for (workdir, scenes), rows_by_step in groups.items():
        if len(rows_by_step) < 2:
            continue
        steps, step_rows = zip(*sorted(rows_by_step.items()), strict=True)
        keys = dict.fromkeys(key for row in step_rows for key in row["counts"])
        scores = {
            key: [functools.reduce(operator.getitem, key.split("."), row) for row in step_rows]
            for key in keys
        }
        intervals = {key: [row["intervals"].get(key) for row in step_rows] for key in keys}
        curve = {"workdir": workdir, "scenes": scenes, "steps": list(steps)}
        curves.append(curve | {"scores": scores, "intervals": intervals})
    return curves


def plot_step_curves(curves: Sequence[Mapping[str, Any]], file: Path) -> None:
    """Plots each of `PLOTTED_SCORES` in `curves`, with its 95% interval, to the image `file`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    keys = [key for key in PLOTTED_SCORES if any(key in curve["scores"] for curve in curves)]
    column_count = min(len(keys), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(keys) / column_count)
    figure = Figure(figsize=(4 * column_count, 3 * row_count), layout="constrained")
    legend_lines = {}
    for axes_index, key in enumerate(keys, 1):
        axes = figure.add_subplot(row_count, column_count, axes_index)
        for curve_index, curve in enumerate(curves):
            if key not in curve["scores"]:
                continue
            color, values = f"C{curve_index}", np.array(curve["scores"][key], float)
            bounds = np.array([pair or (None, None) for pair in curve["intervals"][key]], float)
            label = f"{Path(curve['workdir']).name} {curve['scenes']}".strip()
            (legend_lines[curve_index],) = axes.plot(
                curve["steps"], values, "o-", color=color, label=label
            )
            axes.fill_between(curve["steps"], *bounds.T, color=color, alpha=0.15)
        axes.set(xlabel="Step", title=PLOTTED_SCORES[key])
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
    figure.legend(
        handles=list(legend_lines.values()), loc="outside lower center", ncols=column_count
    )
    write_figure(file, figure, dpi=120)
