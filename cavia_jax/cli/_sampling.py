"""The progress bar of the commands that generate videos."""

from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from cavia_jax.sampling.result import Result


def load_and_run(load_pipeline: Callable[[], Any], request: Any) -> Result:
    """Calls `load_pipeline`, and runs the validated `request` on its result, showing progress."""
    with tqdm(desc="Loading", total=request.plan.steps, unit="step") as progress_bar:

        def show_progress(completed_steps: int, total_steps: int) -> None:
            progress_bar.total = total_steps
            progress_bar.update(completed_steps - progress_bar.n)

        pipeline = load_pipeline()
        progress_bar.set_description("Generating")
        return pipeline.run(request, show_progress)
