"""Generate two views of a new synthetic scene, and show them beside the truth."""

import argparse
from pathlib import Path

from cavia_jax.cli import _arguments

USES_JAX = True

_DEFAULT_DIRECTORY = Path("out/demo")
_DEFAULT_VIEWS = ["orbit-left", "orbit-right+dolly-in"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--out",
        type=_arguments.parse_path,
        help=f"a new or empty directory; default: {_DEFAULT_DIRECTORY}, {_DEFAULT_DIRECTORY}-2, …",
    )
    add("--seed", type=int, default=0, help="chooses the scene and the noise; default: 0")
    _arguments.add_model_argument(parser, "demo")
    add("--sampler", metavar="NAME", help="such as default or fast")
    add(
        "--camera",
        action="append",
        metavar="FILE_OR_PRESET",
        help=f"once per view; default: {' and '.join(_DEFAULT_VIEWS)}",
    )


def run_command(args: argparse.Namespace) -> None:
    from cavia_jax import runtime
    from cavia_jax.cameras.resolve import resolve_cameras
    from cavia_jax.cli._sampling import load_and_run
    from cavia_jax.io.outputs import check_output_directory
    from cavia_jax.multiview import demo
    from cavia_jax.multiview.pipeline import Pipeline
    from cavia_jax.multiview.request import make_request
    from cavia_jax.weights.finding import open_model

    output_directory = check_output_directory(args.out or demo.unused_folder(_DEFAULT_DIRECTORY))
    config, views = open_model(args.model, code=args.code).config, args.camera or _DEFAULT_VIEWS
    size = config.settings.size
    cameras = resolve_cameras(views, config.settings.frames, size)
    runtime.enable_compilation_cache()
    print(f"Ray-tracing scene {args.seed}", flush=True)
    true_frames = demo.render_ground_truth(args.seed, cameras, size)
    request = make_request(
        config, true_frames[0, 0], views, size=size, seed=args.seed, sampler=args.sampler
    )

    result = load_and_run(lambda: Pipeline.load(args.model, code=args.code), request)
    demo.save_demo(result, true_frames, output_directory)
    print(
        f"Wrote {output_directory}. Open {output_directory / demo.COMPARISON_FILENAME} "
        "to see the videos beside the truth."
    )
