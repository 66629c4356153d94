"""Aggregates the measurements of each sample into the scores of the whole set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cavia_jax.evaluation import poses
from cavia_jax.evaluation.frechet import estimate_frechet_distance
from cavia_jax.evaluation.geometry import Measures
from cavia_jax.evaluation.intervals import Estimate, estimate_mean

SampleMeasurements = Sequence[Mapping[str, list[Measures]]]  # for each sample, by kind

POSE_ERROR_NAMES = ("rotation", "translation")
# Why a kind of measurement is absent, other than an unavailable tool.
NOT_MEASURED_REASONS = {
    "video": "No result has cameras.",
    "cross_view": "No result has two views with cameras.",
    "pixels": "No reference has as many views as its result.",
    "fvd": "I3D needs videos of 9 frames or more.",
}
UNDEFINED_REASONS = {
    "translation": "The cameras do not travel, so there is no direction to compare.",
    "ssim": "The frames are smaller than SSIM's window of 11 pixels.",
    "detail": "The real frames are blank.",
}


@dataclass
class Scores:
    """Estimates, or the reasons for their absence, by keys such as "rotation_auc.5"."""

    entries: dict[str, Estimate | str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Returns the values nested by key component, with "intervals", "counts" and "missing".

        Those three are keyed by the whole dotted key.
        """
        report: dict[str, Any] = {}
        for key, entry in self.entries.items():
            *parents, leaf = key.split(".")
            node = report
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = None if isinstance(entry, str) else entry.value
        estimates = {
            key: entry for key, entry in self.entries.items() if isinstance(entry, Estimate)
        }
        return report | {
            "intervals": {key: estimate.interval for key, estimate in estimates.items()},
            "counts": {key: estimate.samples for key, estimate in estimates.items()},
            "missing": {
                key: entry for key, entry in self.entries.items() if isinstance(entry, str)
            },
        }


def aggregate_scores(
    measurements: SampleMeasurements,
    distance_keys: Sequence[str],
    unavailable_reasons: Mapping[str, str],
) -> Scores:
    """Returns every score of a set of samples, or the reason that it is missing.

    Args:
        measurements: each sample's measurements, by kind.
        distance_keys: the Fréchet distances to report, such as "fid".
        unavailable_reasons: why a kind of measurement could not be taken, by kind.
    """
    entries: dict[str, Estimate | str] = {}
    reasons = {**NOT_MEASURED_REASONS, **unavailable_reasons}

    def add_mean(key: str, kind: str, name: str, transform: Any = np.asarray) -> None:
        """Adds the score `key`: the mean of `transform` of the values `name` of `kind`."""
        if not (rows := gather_values(measurements, kind, name)):
            entries[key] = reasons[kind]
            return
        estimate = estimate_mean([transform(row) for row in rows])
        entries[key] = estimate if estimate.samples else UNDEFINED_REASONS[name]

    def add_aucs(prefix: str, kind: str) -> None:
        """Adds the pose AUCs of the measurement `kind`, under keys that begin with `prefix`."""
        for name in POSE_ERROR_NAMES:
            for threshold in poses.THRESHOLDS:
                key = f"{prefix}{name}_auc.{threshold}"
                add_mean(
                    key,
                    kind,
                    name,
                    lambda row, threshold=threshold: poses.compute_auc_terms(row, threshold),
                )

    add_mean("colmap_error", "video", "failed", lambda row: 100 * row)
    add_aucs("", "video")
    add_aucs("cross_view.", "cross_view")
    for name in ("precision", "matching_score"):
        add_mean(f"cross_view.{name}", "cross_view", name)
    for key in distance_keys:
        entries[key] = _estimate_distance(measurements, key) or reasons[key]
    for name in ("psnr", "ssim", "detail"):
        add_mean(name, "pixels", name)
    if "photos" in unavailable_reasons or gather_values(measurements, "photos", "alone"):
        for name in ("alone", "with_frames"):
            add_mean(f"photos.registered_{name}", "photos", name, lambda row: 100 * row)
    return Scores(entries)


def estimate_psnr_gain(measurements: SampleMeasurements, baseline: SampleMeasurements) -> Estimate:
    """Estimates the PSNR of `measurements` minus that of `baseline`, in dB.

    Samples are paired, which removes the variance between scenes from the interval.
    """
    pairs = zip(measurements, baseline, strict=True)
    psnr_pairs = [
        [sample["pixels"][0]["psnr"] for sample in pair]
        for pair in pairs
        if all(sample.get("pixels") for sample in pair)
    ]
    return estimate_mean([psnr - baseline_psnr for psnr, baseline_psnr in psnr_pairs])


def gather_values(measurements: SampleMeasurements, kind: str, name: str) -> list[np.ndarray]:
    """Returns the values `name` of the measurement `kind`, flattened, for each sample with any."""
    return [
        np.concatenate([np.ravel(part[name]) for part in sample[kind]])
        for sample in measurements
        if sample.get(kind)
    ]


def summarize_sample(sample: Mapping[str, list[Measures]]) -> dict[str, Any]:
    """Returns the mean scores of one `sample`, by which to find the best and worst results."""

    def compute_mean(values: np.ndarray) -> float | None:
        return None if np.isnan(values).all() else round(float(np.nanmean(values)), 4)

    summary: dict[str, Any] = {}
    for kind, prefix in (("video", ""), ("cross_view", "cross_view_")):
        for name in POSE_ERROR_NAMES:
            for errors in gather_values([sample], kind, name):
                summary[f"{prefix}{name}_auc_20"] = compute_mean(
                    poses.compute_auc_terms(errors, 20)
                )
    for failed in gather_values([sample], "video", "failed"):
        summary["failed_views"] = np.flatnonzero(failed).tolist()
    for measures in sample.get("pixels", ()):
        summary |= {name: compute_mean(values) for name, values in measures.items()}
    for measures in sample.get("photos", ()):
        summary["photos"] = len(measures["alone"])
        summary |= {
            f"registered_{name}": int(registered.sum()) for name, registered in measures.items()
        }
    return summary


def _estimate_distance(measurements: SampleMeasurements, key: str) -> Estimate | str | None:
    """Returns the Fréchet distance `key`, the reason it is undefined, or None if not measured."""
    pairs = [
        [side["features"] for side in sample[key]] for sample in measurements if sample.get(key)
    ]
    if not pairs:
        return None
    generated, reference = zip(*pairs, strict=True)
    if min(sum(map(len, generated)), sum(map(len, reference))) < 2:
        return "A covariance needs two videos or more."
    return estimate_frechet_distance(generated, reference)
