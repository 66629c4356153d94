"""Runs one evaluation: measures the results and writes the report's files."""

import contextlib
import importlib.metadata
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cavia_jax import __version__
from cavia_jax.cameras.sfm import require_colmap
from cavia_jax.errors import CaviaError
from cavia_jax.evaluation import display, networks, report, step_curves
from cavia_jax.evaluation.display import format_comparison
from cavia_jax.evaluation.matchers import load_matcher, match_sift
from cavia_jax.evaluation.measuring import MeasurementTools, map_in_threads, measure_samples
from cavia_jax.evaluation.samples import BASELINES, ReportRow, Sample
from cavia_jax.io.json_files import read_versioned_json
from cavia_jax.io.outputs import (
    check_output_directory,
    is_bucket_path,
    open_local_copy,
    write_text_atomically,
)

FORMAT_VERSION = 1
NO_REFERENCES = "There are no references: give --reference DIR."


@dataclass(frozen=True)
class EvaluationOptions:
    """The options of `cavia evaluate` that control measurement; its help describes each."""

    matcher: str = "sift"
    free_focal: bool = False
    fit: str | None = None
    features: str | None = None
    weights: Path | None = None
    download: bool = False
    workers: int = 1


class Evaluation:
    """Scores results and writes the report to `report_path`.

    The constructor loads the tools and validates the output paths, so that errors come before any
    long work. Without `with_references`, no feature network is loaded.
    """

    def __init__(
        self, report_path: Path, options: EvaluationOptions, with_references: bool
    ) -> None:
        if report_path.suffix.lower() != ".json" or report_path.is_dir():
            raise CaviaError(f"The report must be a .json file, unlike {report_path}.")
        if options.workers < 1:
            raise CaviaError(
                f"workers must be 1 or more, not {options.workers}.", hint="Change --workers."
            )
        if options.weights and not options.download and not options.weights.is_dir():
            raise CaviaError(f"{options.weights} is not a directory of weights.")
        self.report_path = report_path
        self.options = options
        self.work_directory = report_path.with_suffix(".work")
        self.table_path = report_path.with_suffix(".table.md")
        self.curves_path = report_path.with_suffix(".curves.png")
        self.step_curves_path = report_path.with_suffix(".steps.png")
        if not (self.work_directory / "measurements").is_dir():
            check_output_directory(self.work_directory)
            for file in (self.table_path, self.curves_path, self.step_curves_path, report_path):
                if file.exists() and not self._read_previous_report():
                    raise CaviaError(f"{file} already exists.", hint="Choose another --out.")
        self.method = {
            "matcher": options.matcher,
            "focal_length": "estimated" if options.free_focal else "given",
            "features": options.features,
        }
        self._check_compatible(
            self._read_previous_report().get("method", self.method) == self.method
        )
        self.unavailable_reasons: dict[str, str] = {}
        self.tools = MeasurementTools(
            self._get_colmap_version(),
            options.free_focal,
            options.matcher,
            load_matcher(options.matcher),
            self._load_networks(with_references),
        )

    @property
    def uses_torch(self) -> bool:
        """Whether the worker threads run PyTorch, which should then be limited to one core each."""
        return bool(self.tools.networks) or self.tools.matcher is not match_sift

    def create_work_directory(self) -> None:
        """Creates `work_directory` with measurements/, which marks it as an evaluation's."""
        directory = self.work_directory / "measurements"
        directory.mkdir(parents=True, exist_ok=True)
        if is_bucket_path(directory):  # which has no empty directories
            (directory / ".keep").touch()

    def score(
        self,
        rows: Sequence[ReportRow],
        run_steps: Mapping[str, step_curves.RunStep] | None = None,
        **extra_fields: Any,
    ) -> dict[str, Any]:
        """Scores `rows` and their baselines, writes the report's files and returns the report.

        Its top-level scores are the first row's, and "rows" has all of them. `extra_fields` are
        added at the top level. `run_steps` gives the run and step of a row by its name, and the
        rows of one run become an entry of "step_curves".
        """
        with self._open_local_rows(rows) as local_rows:
            samples_by_row = [self._inspect_row(row) for row in local_rows]
            samples = samples_by_row[0]
            self._check_covers_previous_report(list(itertools.chain(*samples_by_row)))
            self._check_scorable(samples)
            self.create_work_directory()
            measurements = list(map(self._measure_samples, samples_by_row))
            scored_rows = self._score_rows(rows, samples_by_row, measurements)
        summary = {
            "format_version": FORMAT_VERSION,
            "samples": len(samples),
            "videos": sum(sample.shape[0] for sample in samples),
            "without_cameras": [
                str(sample.path)
                for sample in samples
                if not sample.has_cameras and not sample.photo_count
            ],
            **scored_rows[0],
            "method": self.method,
            "networks": {key: network.name for key, network in self.tools.networks.items()},
            "versions": {"cavia_jax": __version__, "pycolmap": self.tools.colmap_version},
            **extra_fields,
            "rows": scored_rows,
        }
        if curves := step_curves.make_step_curves(scored_rows, run_steps or {}):
            summary["step_curves"] = curves
            step_curves.plot_step_curves(curves, self.step_curves_path)
        display.plot_error_curves(measurements[0], self.curves_path)
        text = display.format_tables(summary)
        if len(scored_rows) > 1:
            text = f"{format_comparison(summary)}\nThe first row in full:\n\n{text}"
        write_text_atomically(self.table_path, text)
        write_text_atomically(
            self.report_path, json.dumps(summary, indent=2, allow_nan=False) + "\n"
        )
        return summary

    @contextlib.contextmanager
    def _open_local_rows(self, rows: Sequence[ReportRow]) -> Iterator[Sequence[ReportRow]]:
        """Yields `rows`, with local copies of results that were generated into a bucket."""
        if not any(is_bucket_path(path) for row in rows for path in row.results):
            yield rows
            return
        with open_local_copy(self.work_directory) as local_directory:

            def get_local_path(path: Any) -> Path:
                return local_directory / path.relative_to(self.work_directory)

            local_rows = []
            for row in rows:
                results: dict[Path, Path | None] = {
                    get_local_path(result): get_local_path(reference)
                    for result, reference in row.results.items()
                }
                local_rows.append(row._replace(results=results))
            yield local_rows

    def _check_scorable(self, samples: Sequence[Sample]) -> None:
        """Raises CaviaError if no score applies to `samples`. Drops reasons that do not apply."""
        if not any(sample.photo_count for sample in samples):
            self.unavailable_reasons.pop("photos", None)
        if not any(
            sample.has_cameras or sample.photo_count or sample.reference for sample in samples
        ):
            raise CaviaError(
                f"{samples[0].path} has neither a camera file nor a reference, so nothing to score."
            )

    def _score_rows(
        self,
        rows: Sequence[ReportRow],
        samples_by_row: Sequence[Sequence[Sample]],
        measurements: Sequence[report.SampleMeasurements],
    ) -> list[dict[str, Any]]:
        """Returns the report's rows: for each set of scenes, its `rows` and its baselines."""
        scored_rows = []
        for scenes in dict.fromkeys(row.scenes for row in rows):
            row_indices = [index for index, row in enumerate(rows) if row.scenes == scenes]
            baselines = self._measure_baselines(samples_by_row[row_indices[0]])
            for index in row_indices:
                row, row_measurements = rows[index], measurements[index]
                gains = {
                    name: report.estimate_psnr_gain(row_measurements, baseline)
                    for name, baseline in baselines.items()
                    if name != "real"
                }
                scored_row = self._summarize_row(scenes, row.name, row_measurements)
                scored_row["psnr_gains"] = {
                    name: gain._asdict() for name, gain in gains.items() if gain.samples
                }
                scored_row["results"] = list(
                    map(_describe_result, row.results, samples_by_row[index], row_measurements)
                )
                scored_rows.append(scored_row)
            scored_rows += [
                self._summarize_row(scenes, BASELINES[name], baseline)
                for name, baseline in baselines.items()
            ]
        return scored_rows

    def _inspect_row(self, row: ReportRow) -> list[Sample]:
        def inspect(path: Path) -> Sample:
            return Sample.inspect(path, row.results[path], self.options.fit)

        return map_in_threads(inspect, list(row.results), self.options.workers, "Reading")

    def _measure_samples(self, samples: Sequence[Sample]) -> report.SampleMeasurements:
        return measure_samples(
            samples, self.tools, self.work_directory / "measurements", self.options.workers
        )

    def _measure_baselines(self, samples: Sequence[Sample]) -> dict[str, report.SampleMeasurements]:
        """Measures each baseline that applies to all `samples`, for comparable scores."""
        baseline_samples = {
            name: [sample.with_baseline(name) for sample in samples] for name in BASELINES
        }
        return {
            name: self._measure_samples(list(filter(None, candidates)))
            for name, candidates in baseline_samples.items()
            if all(candidates)
        }

    def _summarize_row(
        self, scenes: str, name: str, measurements: report.SampleMeasurements
    ) -> dict[str, Any]:
        """Returns the report's row for the method `name` on the scene set `scenes`."""
        distances = ["fid", "fvd", *(["feature_distance"] if self.options.features else [])]
        summary = report.aggregate_scores(
            measurements, distances, self.unavailable_reasons
        ).to_json()
        if unposed := [
            row for row in map(report.summarize_sample, measurements) if "photos" in row
        ]:
            summary["photos"]["count"] = sum(row["photos"] for row in unposed)
            for mode in ("alone", "with_frames"):
                summary["photos"][f"count_{mode}"] = sum(r[f"registered_{mode}"] for r in unposed)
        return {"scenes": scenes, "name": name, **summary, "psnr_gains": {}}

    def _read_previous_report(self) -> dict[str, Any]:
        """Returns the report at `report_path`, or {}. Raises CaviaError for any other file."""
        if not self.report_path.exists():
            return {}
        try:
            return read_versioned_json(
                self.report_path, FORMAT_VERSION, ("method", "networks", "results")
            )
        except CaviaError as error:
            raise CaviaError(
                f"{self.report_path} already exists.", hint="Choose another --out."
            ) from error

    def _check_covers_previous_report(self, samples: Sequence[Sample]) -> None:
        """Raises CaviaError if the previous report has results or networks that this one lacks."""
        previous = self._read_previous_report()
        current_digests = {
            key for sample in samples for key in (sample.digest, _join_digests(sample))
        }
        previous_results = (
            result
            for row in (previous, *previous.get("rows", ()))
            for result in row.get("results", ())
        )
        self._check_compatible(
            all(result["digest"] in current_digests for result in previous_results)
        )
        self._check_compatible(previous.get("networks", {}).keys() <= self.tools.networks.keys())

    def _check_compatible(self, is_compatible: bool) -> None:
        """Raises CaviaError, rather than replace the previous report, unless `is_compatible`."""
        if not is_compatible:
            raise CaviaError(
                f"{self.report_path} reports on other results or with other settings.",
                hint="Choose another --out, or delete it.",
            )

    def _get_colmap_version(self) -> str | None:
        try:
            require_colmap()
        except CaviaError as error:
            self.unavailable_reasons |= dict.fromkeys(("video", "photos"), error.format_with_hint())
            return None
        return importlib.metadata.version("pycolmap")

    def _load_networks(self, with_references: bool) -> dict[str, networks.FeatureNetwork]:
        """Returns the available feature networks by score key, and records why others are not."""
        options = self.options
        if not with_references:
            if options.features:
                raise CaviaError(
                    "A feature distance needs references.",
                    hint="With --features, give --reference DIR.",
                )
            self.unavailable_reasons |= dict.fromkeys(("fid", "fvd", "pixels"), NO_REFERENCES)
            return {}
        loaded = {}
        for key, load in (("fid", networks.load_inception), ("fvd", networks.load_i3d)):
            try:
                loaded[key] = load(options.weights, options.download)
            except networks.NetworkUnavailableError as error:
                self.unavailable_reasons[key] = error.format_with_hint()
        if options.features:
            loaded["feature_distance"] = networks.load_image_network(options.features)
        return loaded


def _describe_result(path: Path, sample: Sample, measurements: Any) -> dict[str, Any]:
    return {
        "path": str(path),
        "digest": _join_digests(sample),
        **report.summarize_sample(measurements),
    }


def _join_digests(sample: Sample) -> str:
    return "-".join(filter(None, (sample.digest, sample.reference_digest)))
