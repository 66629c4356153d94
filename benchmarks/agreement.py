"""Measures how well a model's views of held-out synthetic scenes agree on the objects' motion.

python -m benchmarks.agreement [--model NAME] [--no-cross-view]
"""

import argparse
import itertools
import sys

from cavia_jax import CaviaError, Pipeline
from cavia_jax.data.synthetic.held_out import iterate_test_scenes
from cavia_jax.evaluation.ablation.scores import SceneVideos
from cavia_jax.evaluation.intervals import estimate_mean
from cavia_jax.process import configure_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="demo", help="one that was trained on synthetic scenes; default: demo")
    add("--no-cross-view", action="store_true", help="sample each view on its own")
    add("--scenes", type=int, default=16, help="default: %(default)s")
    args = parser.parse_args()
    if args.scenes < 2:
        parser.error("--scenes must be 2 or more, for an interval")
    configure_process()
    try:
        pipeline = Pipeline.load(args.model, cross_view=False if args.no_cross_view else None)
        settings = pipeline.model.config.settings
        test_scenes = iterate_test_scenes(settings.frames, settings.size)
        samples = SceneVideos.from_pipeline(
            pipeline, list(itertools.islice(test_scenes, args.scenes)), "Sampling"
        )
    except CaviaError as error:
        sys.exit(error.format_with_hint())
    scores = samples.compute_pixel_scores()
    for title, number_format, estimate in [
        ("PSNR, dB", ".1f", estimate_mean(scores["psnr"])),
        ("Detail", ".2f", estimate_mean(scores["detail"])),
        ("Motion agreement, %", ".0f", samples.estimate_agreement()),
    ]:
        bounds = " to ".join(format(bound, number_format) for bound in estimate.interval or ())
        print(f"{title}: {estimate.value:{number_format}} ({bounds})")


if __name__ == "__main__":
    main()
