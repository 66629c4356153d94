"""Formats the results as a Markdown table."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from benchmarks.speed.rows import BATCH_SIZE, RUNNERS, STEPS, STUDENT_SIGMAS, TASKS, Inputs, Row
from cavia_jax.models.config import ModelConfig
from cavia_jax.models.model import Model
from cavia_jax.multiview.config import CAVIA
from cavia_jax.training import costs, hardware

HEADER = ("Task", "Shape", "Runner", "ms", "÷ ours", "GiB", "Compile, s", "MFU", "Error")


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_table(config: ModelConfig, results: dict[Row, dict[str, Any]]) -> str:
    """Returns the table of `results`, followed by a line for each row that has a profile."""
    table_rows, profile_lines = [], []
    for row in sorted(results, key=_get_sort_key):
        result = results[row]
        our_result = results.get(dataclasses.replace(row, runner="ours"))
        seconds = result["seconds"]
        ratio = mfu = ""
        if our_result and row.runner != "ours":
            ratio = f"{seconds / our_result['seconds']:.2f}"
        if chip := hardware.identify_chip(result["device"]):
            mfu = f"{count_task_flops(config, row.reference) / seconds / chip.flops:.0%}"
        table_rows.append(
            (
                row.task,
                f"{row.views} × {row.height}×{row.width}",
                row.runner,
                f"{1000 * seconds:.1f}",
                ratio,
                f"{result['peak_bytes'] / hardware.GIB:.1f}",
                f"{result['compile_seconds']:.0f}" if row.runner != "eager" else "",
                mfu,
                f"{result['error']:.2g}",
            )
        )
        if "profile" in result:
            times = [f"{category} {ms:.1f}" for category, ms in result["profile"].items() if ms]
            profile_lines.append(f"- {row.name}, ms: {', '.join(times)}")
    return "\n".join([format_markdown_table(HEADER, table_rows), "", *profile_lines])


def _get_sort_key(row: Row) -> tuple[int, ...]:
    return TASKS.index(row.task), row.height, row.views, RUNNERS.index(row.runner)


@functools.cache
def count_task_flops(config: ModelConfig, row: Row) -> float:
    """Returns the FLOPs of `row` that every runner is credited with.

    They come from our forward pass, which omits the arithmetic that cannot change the result.
    """

    def count(task: str) -> float:
        return count_task_flops(config, dataclasses.replace(row, task=task))

    if row.task == "train":
        return 3 * count("denoise")
    if row.task == "step":
        return count("train") + BATCH_SIZE * count("encode")
    if row.task == "student":
        return len(STUDENT_SIGMAS) * count("denoise") / BATCH_SIZE + count("decode")
    if row.task == "generate":
        return STEPS * count("denoise") + count("decode")
    model = Model(dataclasses.replace(config, switches=CAVIA))
    inputs = Inputs(row, config)
    calls: dict[str, Any] = {
        "denoise": (model.predict, inputs.latents, inputs.sigma, inputs.conditions),
        "decode": (model.decode, inputs.latents[0]),
        "encode": (model.encode, inputs.pixels),
    }
    function, *arguments = calls[row.task]
    shapes = Model.get_param_shapes(config)
    with costs.use_abstract_tpu():
        return costs.count_flops(jax.make_jaxpr(function)(shapes, *arguments))
