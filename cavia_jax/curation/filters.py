"""Names the filters in the order that they run, cheapest first, and tracks a candidate's result.

A filter's name is also the rejection reason in the report. The command line imports this module, so
it must stay quick to import.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cavia_jax.data.builder.filtering import FilterResult
    from cavia_jax.data.clip import Clip

RENDER_FILTERS = (
    "no_caption",
    "low_poly",
    "no_texture",
    "several_objects",
    "leaves_frame",
    "sudden_motion",
    "coverage",
    "little_motion",
)
CURATE_FILTERS = ("too_small", "aesthetic", "static_camera", "text", "point_count")
SKIPPABLE_FILTERS = (*RENDER_FILTERS, *CURATE_FILTERS)

# All filters by command, including those that cannot be skipped because the clip depends on them.
FILTER_ORDER = {
    "render": ("not_animated", *RENDER_FILTERS, "duplicate"),
    "curate": (
        "too_short",
        *CURATE_FILTERS[:-1],
        "unregistered",
        "implausible_lens",
        CURATE_FILTERS[-1],
        "duplicate",
    ),
}
# Advice for when a filter rejects every candidate, other than skipping that filter.
FILTER_HINTS = {
    "not_animated": ["leave out --kind dynamic"],
    "too_short": ["give videos with shots of 32 frames or more"],
    "too_small": ["lower --size"],
    "unregistered": ["give sharp videos of textured scenes, with --static if nothing moves"],
    "implausible_lens": ["give videos in which the camera travels farther"],
    "point_count": ["set other limits with --points"],
}


class _RejectedError(Exception):
    """Raised when a filter rejects a candidate. Its message is the filter's name."""


@dataclass
class FilterContext:
    """Collects the measurements of one candidate clip, until a filter rejects it."""

    skipped: Collection[str]
    measurements: dict[str, Any] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)

    def should_run(self, name: str) -> bool:
        """Returns whether the filter `name` is enabled, and records it in `not_run` otherwise."""
        if name in self.skipped:
            self.not_run[name] = "it is switched off"
        return name not in self.skipped

    def record_measurements(self, **values: Any) -> None:
        """Adds `values` to `measurements`, rounding floats to five significant digits."""
        for name, value in values.items():
            self.measurements[name] = float(f"{value:.5g}") if isinstance(value, float) else value

    def require(self, name: str, passed: bool) -> None:
        """Rejects the candidate if the filter `name` is enabled and `passed` is false."""
        if self.should_run(name) and not passed:
            raise _RejectedError(name)

    def evaluate_candidate(
        self, make_clip: Callable[["FilterContext"], "Clip | None"]
    ) -> "FilterResult":
        """Returns the clip from `make_clip`, or its rejection, with the measurements.

        `make_clip` receives this context, and applies the filters through `require`.
        """
        from cavia_jax.data.builder.filtering import FilterResult

        try:
            return FilterResult(make_clip(self), [], self.measurements, self.not_run)
        except _RejectedError as rejection:
            return FilterResult(None, [str(rejection)], self.measurements, self.not_run)
