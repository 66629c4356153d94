"""Generate a video through photos of one scene. It needs no camera file."""

import argparse
from typing import Any

from cavia_jax import DEFAULT_MODEL
from cavia_jax.cli import _arguments
from cavia_jax.errors import CaviaError

USES_JAX = True

_SHARED_OPTIONS = ("seed", "steps", "guidance")
_KEYFRAME_FLAGS = {"lighting": "--lighting", "masks": "--mask", "segmenter": "--segmenter"}
_CAMERA_FLAGS = {"frames": "--frames", "size": "--size", "fps": "--fps"}
_DEMO_NOTE = (
    "Using the demo model. It shows interpolation at 32×32 on the synthetic scenes of "
    "`cavia demo`, and knows nothing of photos: for those, use --model photo."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "photos",
        type=_arguments.parse_local_path,
        nargs="+",
        metavar="IMAGE",
        help="in the order of the video",
    )
    add("--out", type=_arguments.parse_path, required=True, help="a new or empty directory")
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="photo (the default), demo, a model directory, a workdir or a checkpoint",
    )
    _arguments.add_code_argument(parser)
    add("--seed", type=int, default=0, help="of the noise; default: 0")
    add(
        "--dtype",
        choices=["auto", "bfloat16", "float32"],
        default="auto",
        help="auto is bfloat16 on TPUs and on GPUs from Ampere on, and float32 elsewhere",
    )
    add("--steps", type=int, help="default: the model's")
    add(
        "--guidance",
        type=float,
        metavar="SCALE",
        help="1 turns it off and halves the work; default: the model's",
    )

    add = parser.add_argument_group("for a model that follows cameras, such as photo").add_argument
    add("--frames", type=int, help="rounded up to space the photos evenly; default: 16 per gap")
    add("--size", type=_arguments.parse_size, metavar="HEIGHTxWIDTH", help="default: the model's")
    add("--fps", type=int, help="the rate at which the video plays")

    add = parser.add_argument_group("for a keyframe model, such as demo").add_argument
    add(
        "--lighting",
        type=_arguments.parse_local_path,
        metavar="IMAGE",
        help="light as in this one; default: the first",
    )
    add(
        "--mask",
        dest="masks",
        type=_arguments.parse_local_path,
        action="append",
        metavar="IMAGE",
        help="once per photo; the model does not see what is black in it",
    )
    add(
        "--segmenter",
        metavar="MODEL",
        help="or mask people and vehicles; a hub name or a directory",
    )


def run_command(args: argparse.Namespace) -> None:
    from cavia_jax.cli._sampling import load_and_run
    from cavia_jax.io.outputs import check_output_directory
    from cavia_jax.keyframes.model import KeyframeFolder
    from cavia_jax.keyframes.pipeline import Interpolator
    from cavia_jax.keyframes.request import make_request
    from cavia_jax.multiview.interpolation import make_interpolation_request
    from cavia_jax.multiview.pipeline import Pipeline
    from cavia_jax.weights.finding import open_model_of_any_kind
    from cavia_jax.weights.folder import ModelFolder

    check_output_directory(args.out)
    stored_model, kind = open_model_of_any_kind(
        args.model, (KeyframeFolder, ModelFolder), args.code
    )
    config = stored_model.config
    request: Any
    pipeline_class: Any
    if kind is KeyframeFolder:
        options = _get_options(args, _KEYFRAME_FLAGS, _CAMERA_FLAGS, "follows cameras")
        request, pipeline_class = make_request(config, args.photos, **options), Interpolator
    else:
        options = _get_options(args, _CAMERA_FLAGS, _KEYFRAME_FLAGS, "is a keyframe model")
        if len(args.photos) > 1:
            print(f"Finding the cameras of {len(args.photos)} photos.", flush=True)
        request = make_interpolation_request(config, args.photos, **options)
        request.log_warnings()
        pipeline_class = Pipeline

    if args.model == "demo":
        print(_DEMO_NOTE)
    result = load_and_run(
        lambda: pipeline_class.load(args.model, args.dtype, code=args.code), request
    )
    print(f"Wrote {result.save(args.out)}")


def _get_options(
    args: argparse.Namespace, flags: dict[str, str], other_flags: dict[str, str], other_model: str
) -> dict[str, Any]:
    """Returns the shared options and those of `flags`. Raises CaviaError for any `other_flags`."""
    for name, flag in other_flags.items():
        if getattr(args, name) is not None:
            raise CaviaError(f"{flag} needs a --model that {other_model}, unlike {args.model}.")
    return {name: getattr(args, name) for name in (*_SHARED_OPTIONS, *flags)}
