"""Measures samples in parallel, and caches each measurement in a file as it completes."""

import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from cavia_jax.evaluation import geometry, pixels
from cavia_jax.evaluation.geometry import Measures
from cavia_jax.evaluation.matchers import Matcher
from cavia_jax.evaluation.networks import FeatureNetwork
from cavia_jax.evaluation.samples import Sample
from cavia_jax.io.outputs import list_directory, write_bytes_atomically

METHOD_VERSION = 3  # increment when a measurement changes, to invalidate cached ones

T = TypeVar("T")


@dataclass(frozen=True)
class MeasurementTools:
    """The COLMAP settings, matcher and feature networks that an evaluation uses."""

    colmap_version: str | None  # None if COLMAP is not installed
    free_focal: bool
    matcher_name: str
    matcher: Matcher
    networks: Mapping[str, FeatureNetwork] = field(default_factory=dict)  # by their scores' keys


class MeasurementJob(NamedTuple):
    """One measurement to take, which is cached under `filename`."""

    kind: str
    inputs: tuple[Any, ...]  # everything that the result depends on: the cache key
    run: Callable[[], Measures]

    @property
    def filename(self) -> str:
        key = json.dumps([METHOD_VERSION, self.inputs]).encode()
        return f"{self.kind}-{hashlib.sha256(key).hexdigest()[:24]}.npz"


def measure_samples(
    samples: Sequence[Sample], tools: MeasurementTools, cache_directory: Path, workers: int
) -> list[dict[str, list[Measures]]]:
    """Returns each sample's measurements by kind, taken with `tools` on `workers` threads.

    Measurements that are already in `cache_directory` are not repeated.
    """
    threads = max(1, workers // sum(sample.shape[0] for sample in samples))
    jobs_by_sample = [list(_make_jobs(sample, tools, threads)) for sample in samples]
    cache_directory.mkdir(parents=True, exist_ok=True)
    cached_names = {file.name for file in list_directory(cache_directory)}
    pending = {
        job.filename: job
        for jobs in jobs_by_sample
        for job in jobs
        if job.filename not in cached_names
    }
    map_in_threads(
        partial(_run_and_save, cache_directory), list(pending.values()), workers, "Measuring"
    )
    measurements: list[dict[str, list[Measures]]] = [defaultdict(list) for _ in samples]
    for sample_measurements, jobs in zip(measurements, jobs_by_sample, strict=True):
        for job in jobs:
            with np.load(io.BytesIO((cache_directory / job.filename).read_bytes())) as arrays:
                sample_measurements[job.kind].append(dict(arrays))
    return measurements


def map_in_threads(
    function: Callable[[Any], T], items: Sequence[Any], workers: int, title: str
) -> list[T]:
    """Applies `function` to `items` on `workers` threads, with a progress bar named `title`.

    Threads suffice, since COLMAP, OpenCV and PyTorch all release the GIL.
    """
    with ThreadPoolExecutor(workers) as pool:
        return list(tqdm(pool.map(function, items), title, len(items), leave=False, delay=1))


def _run_and_save(cache_directory: Path, job: MeasurementJob) -> None:
    """Takes the measurement `job`, and stores its arrays in `cache_directory`."""
    arrays: dict[str, Any] = job.run()
    np.savez(buffer := io.BytesIO(), **arrays)
    write_bytes_atomically(cache_directory / job.filename, buffer.getvalue())


def _make_jobs(sample: Sample, tools: MeasurementTools, threads: int) -> Iterator[MeasurementJob]:
    """Yields the measurements that apply to `sample`. COLMAP gets `threads` threads in each."""
    views, frames = sample.shape[:2]

    def measure_cameras(view: int) -> Measures:
        videos = sample.read()
        return geometry.measure_camera_errors(
            videos.frames[view], videos.cameras[view], tools.free_focal, threads
        )

    def compare_views() -> Measures:
        return geometry.measure_view_agreement(sample.read(), tools.matcher)

    def register_photos() -> Measures:
        return geometry.measure_photo_registration(sample.read(), threads)

    def compare_pixels() -> Measures:
        videos = sample.read()
        pair = [
            source.frames[:, videos.generated_indices]
            for source in (videos, sample.read_reference())
        ]
        detail = np.array(pixels.compute_detail_ratio(*pair))
        return {
            "psnr": pixels.compute_psnr(*pair),
            "ssim": pixels.compute_ssim(*pair),
            "detail": detail,
        }

    def extract_features(network: FeatureNetwork, read: Callable[[], Any]) -> Measures:
        return {
            "features": np.concatenate([network.extract_features(view) for view in read().frames])
        }

    if sample.has_cameras and tools.colmap_version:
        for view in range(views):
            inputs = (sample.digest, view, tools.colmap_version, tools.free_focal)
            yield MeasurementJob("video", inputs, partial(measure_cameras, view))
    if sample.has_cameras and views > 1:
        yield MeasurementJob("cross_view", (sample.digest, tools.matcher_name), compare_views)
    if sample.photo_count and tools.colmap_version:
        yield MeasurementJob("photos", (sample.digest, tools.colmap_version), register_photos)
    if sample.reference_views == views:
        yield MeasurementJob("pixels", (sample.digest, sample.reference_digest), compare_pixels)
    for key, network in tools.networks.items():
        if sample.reference and frames >= network.min_frames:
            readers = [
                (sample.digest, sample.read),
                (sample.reference_digest, sample.read_reference),
            ]
            for digest, read in readers:
                yield MeasurementJob(
                    key, (digest, network.name), partial(extract_features, network, read)
                )
