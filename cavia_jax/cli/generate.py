"""Generate one video per camera path from an image, a video or an earlier result."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from cavia_jax.cli import _arguments
from cavia_jax.errors import CaviaError

USES_JAX = True

_OPTIONS = (
    "source_camera",
    "depth",
    "inverse_depth",
    "seed",
    "steps",
    "frames",
    "window",
    "fps",
    "size",
    "guidance",
    "cond_aug",
    "scale",
    "normalize",
    "sampler",
)
_DEFAULT_VIEWS = ["orbit-left", "orbit-right"]
_SWITCHES = ("plucker", "cross_frame", "cross_view", "warp")
_SUGGESTED_DEPTH_MODEL = "depth-anything/Depth-Anything-V2-Small-hf"
_DEMO_NOTE = (
    "Using the demo model. It shows camera control at 64×64 on the synthetic scenes of "
    "`cavia demo`, and knows nothing of photos: for those, use --model photo."
)
_INDEPENDENT_NOTE = (
    "This model samples its views independently, so they may disagree. "
    "--cross-view lets them attend to each other."
)
_FLAT_NOTE = (
    f"The photo lies on a gentle slope. For true parallax, add --depth {_SUGGESTED_DEPTH_MODEL}"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "images",
        type=_arguments.parse_local_path,
        nargs="+",
        metavar="IMAGE",
        help="image files or directories of them; or one video, or one result directory",
    )
    add(
        "--out",
        type=_arguments.parse_path,
        required=True,
        help="a new or empty directory; many images get one each in it, and a rerun resumes",
    )
    _arguments.add_model_argument(parser)
    add(
        "--camera",
        action="append",
        metavar="FILE_OR_PRESET",
        help=f"once per view; default: {' and '.join(_DEFAULT_VIEWS)}",
    )
    add(
        "--conditioning-frame",
        type=_parse_conditioning_frame,
        action="append",
        default=[],
        metavar="VIEW:FRAME=IMAGE",
        help="an image that this frame must be, once for each; FRAME -1 is the last",
    )
    add("--source-camera", metavar="FILE_OR_PRESET", help="a video's own path; default: static")
    add(
        "--depth",
        metavar="FILE_OR_HUB_NAME",
        help="a 16-bit PNG, .exr, .npy or .npz of distances, "
        f"or a depth model such as {_SUGGESTED_DEPTH_MODEL}",
    )
    add("--inverse-depth", action="store_true", help="the file holds inverse depth or disparity")
    add("--seed", type=int, default=0, help="of the noise, the same on every device; default: 0")
    _arguments.add_scale_arguments(parser)
    add(
        "--dtype",
        choices=["auto", "bfloat16", "float32"],
        default="auto",
        help="auto is bfloat16 on TPUs and on GPUs from Ampere on, and float32 elsewhere",
    )
    add = parser.add_argument_group("settings whose defaults come with the model").add_argument
    add("--sampler", metavar="NAME", help="such as default or fast")
    add("--steps", type=int, help="up to 1,000; 25 for SVD")
    add("--frames", type=int, help="in each view, up to 10,000; 14 for SVD")
    add("--window", type=int, help="the frames that are generated at once, up to 256")
    add("--fps", type=int, help="the frame rate of the videos, up to 120; 7 for SVD")
    add(
        "--size",
        type=_arguments.parse_size,
        metavar="HEIGHTxWIDTH",
        help="crops the image to this shape; one number is a square; up to 4,096, in multiples "
        "of 64 for SVD, 16 for photo and 8 for demo",
    )
    add(
        "--guidance",
        type=float,
        nargs="+",
        metavar="SCALE",
        help="at the first and last frame; 1 turns it off and halves the work; 1 to 2.5 for SVD",
    )
    add("--cond-aug", type=float, help="the noise added to the image; 0.02 for SVD")
    for switch in _SWITCHES:
        add(
            f"--{switch.replace('_', '-')}",
            action=argparse.BooleanOptionalAction,
            help="overrides the model's switch",
        )


def _parse_conditioning_frame(text: str) -> tuple[tuple[int, int], str]:
    """Parses VIEW:FRAME=IMAGE as ((view, frame), image)."""
    if not (match := re.fullmatch(r"(\d{1,9}):(-?\d{1,9})=(.+)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"{text!r} is not VIEW:FRAME=IMAGE, as in 0:-1=last.jpg")
    return (int(match[1]), int(match[2])), match[3]


def run_command(args: argparse.Namespace) -> None:
    from cavia_jax.cli._sampling import load_and_run
    from cavia_jax.io.outputs import check_output_directory
    from cavia_jax.multiview.given_frames import is_result_directory
    from cavia_jax.multiview.pipeline import Pipeline, override_switches
    from cavia_jax.multiview.request import make_request
    from cavia_jax.sampling.pipeline import choose_local_mesh
    from cavia_jax.weights.finding import open_model

    is_single_image = len(args.images) == 1 and (
        not args.images[0].is_dir() or is_result_directory(args.images[0])
    )
    conditioning_frames = dict(args.conditioning_frame)
    if len(conditioning_frames) < len(args.conditioning_frame):
        raise CaviaError("--conditioning-frame gives one frame twice.")
    if conditioning_frames and not is_single_image:
        raise CaviaError("--conditioning-frame belongs to one image, and there are many.")
    if is_single_image:
        check_output_directory(args.out)
    switches = {name: getattr(args, name) for name in _SWITCHES}
    config = override_switches(open_model(args.model, code=args.code).config, **switches)
    cameras = args.camera or (_DEFAULT_VIEWS if config.switches.takes_cameras else None)
    options = {name: getattr(args, name) for name in _OPTIONS}
    make_image_request: Callable[..., Any] = partial(
        make_request, config, cameras=cameras, conditioning_frames=conditioning_frames, **options
    )
    has_other_frames = conditioning_frames or is_result_directory(args.images[0])
    notes = {
        _DEMO_NOTE: args.model == "demo",
        _FLAT_NOTE: config.switches.warp and args.depth is None and not has_other_frames,
        _INDEPENDENT_NOTE: len(cameras or ()) > 1 and not config.switches.cross_view,
    }
    notes_text = "".join(f"{note}\n" for note, applies in notes.items() if applies)
    if not is_single_image:
        _generate_for_many_images(args, config, make_image_request, switches, notes_text)
        return
    request = make_image_request(args.images[0])
    print(notes_text, end="", flush=True)
    request.log_warnings()
    mesh = choose_local_mesh(config, request.window_shape)
    result = load_and_run(
        lambda: Pipeline.load(args.model, args.dtype, code=args.code, mesh=mesh, **switches),
        request,
    )
    print(f"Wrote {result.save(args.out)}")


def _generate_for_many_images(
    args: argparse.Namespace,
    config: Any,
    make_image_request: Callable[..., Any],
    switches: Any,
    notes: str,
) -> None:
    """Generates a result under --out for each image that has none yet.

    Args:
        args: the parsed flags.
        config: the model's config, with `switches` applied.
        make_image_request: builds the request for one image file.
        switches: the overrides of the model's switches.
        notes: printed once every image has been validated.
    """
    from tqdm import tqdm

    from cavia_jax import runtime
    from cavia_jax.multiview import batch_outputs
    from cavia_jax.multiview.depth import is_estimator
    from cavia_jax.multiview.pipeline import Pipeline, make_record
    from cavia_jax.sampling.pipeline import choose_local_mesh, describe_origin
    from cavia_jax.weights.finding import open_model

    if args.depth and not is_estimator(args.depth):
        raise CaviaError(
            f"A depth map fits one image. For many, use --depth {_SUGGESTED_DEPTH_MODEL}"
        )
    stored_model = open_model(args.model, code=args.code)
    model = stored_model.model_class(config, runtime.compute_dtype(args.dtype))
    origin = describe_origin(stored_model)
    directories, pending_images = batch_outputs.assign_output_directories(args.images, args.out), []
    for image in tqdm(directories, "Checking", unit="image", delay=2):
        # Depth estimation is slow, so it comes later.
        request = make_image_request(image, depth=None)
        record = make_record(request, model, origin) | {"depth": args.depth}
        if not batch_outputs.is_result_complete(directories[image], request, record):
            pending_images.append(image)
    print(notes, end="", flush=True)
    if pending_images:
        request = make_image_request(pending_images[0])
        request.log_warnings()
        mesh = choose_local_mesh(config, request.window_shape)
        pipeline = Pipeline.load(args.model, args.dtype, code=args.code, mesh=mesh, **switches)
        completed_count = len(directories) - len(pending_images)
        for image in tqdm(
            pending_images, "Generating", len(directories), initial=completed_count, unit="image"
        ):
            pipeline.run(request if image is pending_images[0] else make_image_request(image)).save(
                directories[image]
            )
    print(f"All {len(directories)} results are in {args.out}. This run made {len(pending_images)}.")
