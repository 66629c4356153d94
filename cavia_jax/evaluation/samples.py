"""The results to score, each paired with its reference and validated before measurement."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cavia_jax.errors import CaviaError
from cavia_jax.evaluation.layouts import find_results
from cavia_jax.evaluation.videos import Videos, read_reference, read_scene_cameras, read_videos

# The labels of the baselines, which are made from a result's reference and scored like it.
BASELINES = {
    "first_frame": "The first frame repeated",
    "warp": "The warped image",
    "real": "The real frames",
}


@dataclass(frozen=True)
class Sample:
    """The path and metadata of one result. Its frames are read on demand and not cached."""

    path: Path
    fit: str | None
    shape: tuple[int, ...]  # views, frames, height, width
    has_cameras: bool
    photo_count: int
    digest: str
    reference: Path | None = None
    reference_views: int = 0
    reference_digest: str | None = None
    baseline: str | None = None

    @classmethod
    def inspect(cls, path: Path, reference: Path | None, fit: str | None) -> "Sample":
        """Reads and validates the result at `path` and its `reference`.

        See `read_videos` for `fit`.
        """
        videos = read_videos(path, fit)
        shape = videos.frames.shape[:4]
        if not len(videos.generated_indices):
            raise CaviaError(f"{path} has no frame but the given one, so nothing to score.")
        result_fields = (
            path,
            fit,
            shape,
            bool(videos.cameras),
            len(videos.keyframes),
            videos.compute_digest(),
        )
        if reference is None:
            return cls(*result_fields)
        reference_videos = read_reference(reference, shape, fit)
        return cls(
            *result_fields,
            reference,
            len(reference_videos.frames),
            reference_videos.compute_digest(),
        )

    def with_baseline(self, baseline: str) -> "Sample | None":
        """Returns this sample with the `baseline` video as its result, or None if it has none."""
        applicable = {"warp": self.has_cameras, "real": self.reference_views == self.shape[0]}
        if not self.reference or not applicable.get(baseline, True):
            return None
        name = "scene_warp" if baseline == "warp" else baseline  # cached "warp"s were normalised
        digest = f"{name}-{self.digest}-{self.reference_digest}"
        return dataclasses.replace(self, baseline=baseline, digest=digest)

    def read(self) -> Videos:
        """Reads the result's videos, or builds those of its baseline."""
        videos = read_videos(self.path, self.fit)
        if self.baseline is None:
            return videos
        frames = self.read_reference().frames
        if self.baseline == "first_frame":
            frames = np.broadcast_to(frames[0, 0], videos.frames.shape)
        elif self.baseline == "warp":
            from cavia_jax.evaluation import baselines  # which needs JAX

            assert self.reference
            cameras = read_scene_cameras(self.reference)
            cameras = cameras or baselines.scale_to_scene(videos.cameras, frames[0])
            frames, _ = baselines.render_warp_baseline(frames[0, 0], cameras)
        return dataclasses.replace(videos, frames=np.ascontiguousarray(frames))

    def read_reference(self) -> Videos:
        assert self.reference
        return read_reference(self.reference, self.shape, self.fit)


class ReportRow(NamedTuple):
    """One line of a report: results by one method, each with its reference."""

    name: str
    results: dict[Path, Path | None]
    scenes: str = ""


def pair_with_references(
    sources: Sequence[Path], references: Path | None
) -> dict[Path, Path | None]:
    """Returns each result under `sources`, with the one of the same name under `references`.

    A single result is paired with a single reference whatever their names.
    """
    names_by_path = {
        path.resolve(): name for source in sources for name, path in find_results(source).items()
    }
    if references is None:
        return dict.fromkeys(names_by_path)
    reference_paths = {name: path.resolve() for name, path in find_results(references).items()}
    if len(names_by_path) == len(reference_paths) == 1:
        return dict(zip(names_by_path, reference_paths.values(), strict=True))
    for path, name in names_by_path.items():
        if name not in reference_paths:
            raise CaviaError(f"{references} has no reference named {name}, for {path}.")
    return {path: reference_paths[name] for path, name in names_by_path.items()}
