"""Trains the examples' model classes at the ablation's size, and scores them as it does.

python -m benchmarks.model_classes [--only edm prope] [--work runs/model_classes]
"""

import argparse
import dataclasses
import itertools
from pathlib import Path
from typing import Any

from cavia_jax import Pipeline, configure_process
from cavia_jax.data.synthetic.held_out import iterate_test_scenes
from cavia_jax.evaluation.ablation.scores import SceneVideos
from cavia_jax.evaluation.intervals import estimate_mean
from cavia_jax.training.config import read_config
from cavia_jax.training.loop import train

SCENE_COUNT = 64
# What each changes in `ablation_small`, whose network predicts the clean frame from Plücker rays.
VARIANTS: dict[str, dict[str, Any]] = {
    "plucker": {},
    "prope": {"model_class": read_config("examples/prope.py").model_class},
    "edm": {"predicts_clean": False},
    "flow_matching": {"model_class": read_config("examples/flow_matching.py").model_class},
}


def print_scores(name: str, videos: SceneVideos, has_agreement: bool = True) -> None:
    """Prints the mean scores of `videos`, each with its 95% interval."""
    scores = videos.compute_pixel_scores()
    estimates = {
        "PSNR": estimate_mean(scores["psnr"]),
        "own motion": estimate_mean(videos.compute_matched_motion_psnr()),
        "detail": estimate_mean(scores["detail"]),
    } | ({"agreement": videos.estimate_agreement()} if has_agreement else {})
    cells = (
        f"{title} {x.value:.2f} ({' to '.join(f'{bound:.2f}' for bound in x.interval or ())})"
        for title, x in estimates.items()
    )
    print(f"{name}: {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--work", type=Path, default=Path("runs/model_classes"))
    args = parser.parse_args()
    configure_process()
    base: Any = read_config("ablation_small", {})
    scenes = iterate_test_scenes(base.frames, base.size, single_ball=True)
    examples = list(itertools.islice(scenes, SCENE_COUNT))
    print_scores("first frame", SceneVideos.from_first_frame(examples), has_agreement=False)
    for name in args.only:
        model = train(dataclasses.replace(base, **VARIANTS[name]), args.work / name, progress=True)
        pipeline = Pipeline.load(model.path, code=model.model_class)
        print_scores(name, SceneVideos.from_pipeline(pipeline, examples, "Sampling"))


if __name__ == "__main__":
    main()
