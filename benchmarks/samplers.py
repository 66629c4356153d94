"""Measures the distance of each sampler, and of a student, from a model's converged sample.

python -m benchmarks.samplers [--model NAME] [--student NAME] [--guidance FIRST LAST]
"""

import argparse
import itertools
import sys
from typing import Any

import numpy as np
from tqdm import tqdm

from cavia_jax import CaviaError, Pipeline, Sampler
from cavia_jax.data.synthetic.held_out import RenderedScene, iterate_test_scenes
from cavia_jax.diffusion.sampling import StudentSampler
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.evaluation import pixels
from cavia_jax.evaluation.intervals import estimate_mean
from cavia_jax.process import configure_process

CONVERGED_OPTIONS = {"sampler": Sampler(multistep=True), "steps": 64}


def score_samplers(
    teacher: Pipeline, student: Pipeline | None, examples: list[RenderedScene], **guidance: Any
) -> dict[str, dict[str, Any]]:
    """Returns each sampler's passes, PSNR against the converged sample, and true scores."""
    rows = {
        "converged": (teacher, guidance | CONVERGED_OPTIONS),
        "default": (teacher, guidance),
        "fast": (teacher, guidance | {"sampler": "fast"}),
    }
    if student:
        levels = student.model.config.settings.student_sigmas
        few_step_options = guidance | {"steps": len(levels)}
        sampler = StudentSampler(levels=levels)
        rows[f"default, {len(levels)} steps"] = teacher, few_step_options
        rows["Euler at the student's levels"] = teacher, few_step_options | {"sampler": sampler}
        rows["the student, untrained"] = (
            teacher,
            few_step_options | {"sampler": sampler, "guidance": 1},
        )
        rows["student"] = student, {}

    def generate_videos(
        name: str, pipeline: Pipeline, options: dict[str, Any]
    ) -> tuple[np.ndarray, int]:
        results = [
            pipeline(example.frames[0, 0], example.cameras, seed=i, normalize=False, **options)
            for i, example in enumerate(tqdm(examples, name, unit="scene"))
        ]
        pass_count = resolve_sampling(pipeline.model.config, **options).pass_count
        return np.stack([result.frames[:, 1:] for result in results]), pass_count

    generated = {name: generate_videos(name, *row) for name, row in rows.items()}
    truth = np.stack([example.frames for example in examples])
    generated["the first frame, repeated"] = (
        np.broadcast_to(truth[:, :, :1], truth.shape)[:, :, 1:],
        0,
    )
    return {
        name: {
            "passes": pass_count,
            "psnr": estimate_mean(pixels.compute_psnr(videos, generated["converged"][0])),
            "true_psnr": pixels.compute_psnr(videos, truth[:, :, 1:]).mean(),
            "detail": pixels.compute_detail_ratio(videos, truth[:, :, 1:]),
        }
        for name, (videos, pass_count) in generated.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="demo", help="one that was trained on synthetic scenes; default: demo")
    add("--student", help="one that was distilled from it, with this guidance")
    add("--guidance", type=float, nargs="+", metavar="SCALE", help="default: the model's")
    add("--scenes", type=int, default=8, help="default: %(default)s")
    add("--ball", action="store_true", help="the model was trained on synthetic-ball")
    args = parser.parse_args()
    configure_process()
    try:
        teacher = Pipeline.load(args.model)
        student = Pipeline.load(args.student) if args.student else None
        settings = teacher.model.config.settings
        test_scenes = iterate_test_scenes(settings.frames, settings.size, args.ball)
        examples = list(itertools.islice(test_scenes, args.scenes))
        scores = score_samplers(teacher, student, examples, guidance=args.guidance)
    except CaviaError as error:
        sys.exit(error.format_with_hint())
    print("| Sampler | Passes | dB from the converged sample | dB from the truth | Detail |")
    print("|---" * 5 + "|")
    for name, row in scores.items():
        bounds = " to ".join(f"{bound:.1f}" for bound in row["psnr"].interval or ())
        distance = f"{row['psnr'].value:.1f} ({bounds})"
        cells = name, row["passes"], distance, f"{row['true_psnr']:.1f}", f"{row['detail']:.2f}"
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
