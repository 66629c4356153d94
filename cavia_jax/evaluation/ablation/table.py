"""Formats a study's report as a Markdown table."""

from typing import Any

from cavia_jax.evaluation.ablation.variants import VARIANTS

ROWS = {
    "first_frame": "The first frame repeated",
    **{name: variant.label for name, variant in VARIANTS.items()},
    "ray_tracer": "The ray tracer",
}
COLUMNS = {
    "psnr": ("PSNR, dB", ".1f"),
    "psnr_own_motion": ("PSNR, own motion", ".1f"),
    "psnr_own_motion_gain": ("Its gain on the row above", "+z.2f"),
    "detail": ("Detail", ".2f"),
    "motion_agreement": ("Motion agreement, %", "z.0f"),
}


def format_table(report: dict[str, Any]) -> str:
    """Returns a Markdown table of the scores in `report`, as `run_study` returns it."""
    lines = [["", *(title for title, _ in COLUMNS.values())], ["---"] * (1 + len(COLUMNS))]
    for name, label in ROWS.items():
        scores = report["scores"][name]
        lines.append(
            [
                label,
                *(
                    _format_cell(scores.get(key), format_spec)
                    for key, (_, format_spec) in COLUMNS.items()
                ),
            ]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_cell(score: dict[str, Any] | None, format_spec: str) -> str:
    if score is None:
        return ""
    bounds = " to ".join(format(bound, format_spec) for bound in score["interval"] or ())
    return f"{score['value']:{format_spec}}" + (f" ({bounds})" if bounds else "")
