"""Profiles a compiled JAX program, and sums its kernels' times by category."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

CATEGORY_PATTERNS = {
    "attention": r"sdpa|flash|fmha|attention/(?!query|key|value|out|norm|attention)",
    "GEGLU": r"geglu",
    "convolution": r"conv(?!ert)|fprop|dgrad|wgrad|cudnn|nhwc",
    "dense": r"gemm|nvjet|cutlass|cublas|dot",
    "reductions": r"reduce|triton|softmax",
    "elementwise and copies": r"",
}


def profile_kernels(run: Callable[[], Any], program: Any, run_count: int = 3) -> Counter[str]:
    """Returns each kernel's milliseconds in one `run` of `program`. Overlapping ones both count."""
    milliseconds: Any = Counter()
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(run_count):
                run()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    if jax.default_backend() == "cpu":
        spans = _iterate_cpu_spans(trace, program)
    else:
        spans = _iterate_gpu_spans(trace)
    for name, nanoseconds in spans:
        milliseconds[name] += nanoseconds / 1e6 / run_count
    return milliseconds


def _iterate_gpu_spans(trace: Any) -> Iterator[tuple[str, float]]:
    """Yields the name and nanoseconds of each GPU kernel in `trace`."""
    for plane in trace.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                yield from ((event.name, event.duration_ns) for event in line.events)


def _iterate_cpu_spans(trace: Any, program: Any) -> Iterator[tuple[str, float]]:
    """Yields the source name and nanoseconds of each operation in `trace`.

    An operation's own event only dispatches its work. The last thread to finish marks the end.
    """
    source_names = _get_source_names(program)
    start_times = {}
    events = [event for plane in trace.planes for line in plane.lines for event in line.events]
    for event in sorted(events, key=lambda event: event.start_ns):
        name = event.name.removeprefix("end: ")
        if name == event.name:
            start_times[name] = event.start_ns
        elif name in source_names:
            yield source_names[name], event.start_ns - start_times[name]


def _get_source_names(program: Any) -> dict[str, str]:
    """Maps each XLA operation, except control flow, to the JAX name that it was traced from."""
    source_names = {}
    for name, definition in re.findall(r"^ +(?:ROOT )?%?([\w.-]+) = (.*)", program.as_text(), re.M):
        if not re.search(r" (while|call|conditional)\(", definition):
            source = re.search(r'op_name="([^"]*)"', definition)
            source_names[name] = source[1] if source else name
    return source_names


def sum_by_category(kernels: Counter[str]) -> dict[str, float]:
    """Sums the milliseconds of `kernels` under the first category whose pattern matches."""
    totals = dict.fromkeys(CATEGORY_PATTERNS, 0.0)
    for name, milliseconds in kernels.items():
        category = next(
            category
            for category, pattern in CATEGORY_PATTERNS.items()
            if re.search(pattern, name, re.I)
        )
        totals[category] += milliseconds
    return totals
