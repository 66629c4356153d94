"""Trains the variants with one budget, and scores them on the same held-out scenes."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import jax

from cavia_jax.data.synthetic import SOURCES
from cavia_jax.data.synthetic.held_out import iterate_test_scenes
from cavia_jax.errors import CaviaError
from cavia_jax.evaluation.ablation.scores import SceneVideos
from cavia_jax.evaluation.ablation.variants import VARIANTS
from cavia_jax.evaluation.intervals import Estimate, estimate_mean
from cavia_jax.io.outputs import rename_to_backup, resolve_path, write_text_atomically
from cavia_jax.multiview.config import MultiViewRunConfig
from cavia_jax.multiview.distill import DistillConfig
from cavia_jax.multiview.pipeline import Pipeline
from cavia_jax.training.config import RunConfig
from cavia_jax.training.loop import train

FORMAT_VERSION = 1
MAX_SCENES = 4096
REPORT_FILENAME = "report.json"


def run_study(
    config: RunConfig, output_directory: str | Path, scene_count: int, progress: bool = False
) -> dict[str, Any]:
    """Trains each variant of `config`, scores it on `scene_count` scenes and returns the report.

    `output_directory` gets the workdirs and the report, and a second call resumes. `progress` shows
    progress bars.
    """
    config = _validate_config(config, scene_count)
    output_directory = resolve_path(output_directory)
    models = {
        name: train(
            dataclasses.replace(config, switches=variant.switches),
            output_directory / name,
            progress,
        )
        for name, variant in VARIANTS.items()
    }

    single_ball = bool(config.sources.get("synthetic-ball"))
    examples = list(
        itertools.islice(iterate_test_scenes(config.frames, config.size, single_ball), scene_count)
    )
    videos_by_variant = {
        name: SceneVideos.from_pipeline(
            Pipeline.load(model.path, code=model.model_class), examples, name if progress else ""
        )
        for name, model in models.items()
    }
    rows = _score_variants(
        videos_by_variant,
        SceneVideos.from_first_frame(examples),
        SceneVideos.from_ray_tracer(examples),
    )
    budget = {
        key: getattr(config, key) for key in ("steps", "batch_size", "frames", "size", "seed")
    }
    report = {
        "format_version": FORMAT_VERSION,
        "budget": budget,
        "scenes": scene_count,
        "device": jax.local_devices()[0].device_kind,
        "scores": {
            name: {key: score._asdict() for key, score in row.items() if score.samples}
            for name, row in rows.items()
        },
    }
    _write_with_backup(output_directory / REPORT_FILENAME, json.dumps(report, indent=2) + "\n")
    return report


def _score_variants(
    variants: dict[str, SceneVideos], first_frame: SceneVideos, ray_traced: SceneVideos
) -> dict[str, dict[str, Estimate]]:
    """Returns the scores of `variants` and of the two reference rows, by row and score name."""
    scored = variants | {"first_frame": first_frame}
    values = {name: videos.compute_pixel_scores() for name, videos in scored.items()}
    for name, videos in (scored | {"ray_tracer": ray_traced}).items():
        values.setdefault(name, {})["psnr_own_motion"] = videos.compute_matched_motion_psnr()
    # paired, to remove the variance between scenes
    for previous_name, name in itertools.pairwise(variants):
        for key in ("psnr", "psnr_own_motion"):
            values[name][f"{key}_gain"] = values[name][key] - values[previous_name][key]
    rows = {name: {k: estimate_mean(v) for k, v in row.items()} for name, row in values.items()}
    for name, videos in (variants | {"ray_tracer": ray_traced}).items():
        rows[name]["motion_agreement"] = videos.estimate_agreement()
    return rows


def _validate_config(config: RunConfig, scene_count: int) -> MultiViewRunConfig:
    """Returns `config` if the study can score it on `scene_count` scenes, or raises CaviaError."""
    if not 2 <= scene_count <= MAX_SCENES:
        raise CaviaError(f"The number of scenes must be from 2 to {MAX_SCENES}, not {scene_count}.")
    sources = {name for name, weight in config.sources.items() if weight}
    if (
        not isinstance(config, MultiViewRunConfig)
        or isinstance(config, DistillConfig)
        or not sources
        or not sources <= SOURCES.keys() - {"synthetic-rooms"}
    ):
        raise CaviaError(
            "The ablation trains Cavia on synthetic scenes alone.",
            hint="Start from --config=ablation_small or --config=demo.",
        )
    if "synthetic-ball" in sources and len(sources) > 1:
        raise CaviaError("The ablation scores one kind of scene: mix nothing with synthetic-ball.")
    if config.views < 2 or config.frames < 3:
        raise CaviaError("The ablation needs config.views of 2 or more, and frames of 3 or more.")
    return config


def _write_with_backup(file: Path, text: str) -> None:
    """Writes `text` to `file`, and keeps different earlier contents as FILE.earlier."""
    if file.exists() and file.read_text() != text:
        rename_to_backup(file, f"{file.name}.earlier")
    write_text_atomically(file, text)
