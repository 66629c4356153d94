"""Build a data set for training, or look into one and check its cameras."""

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from cavia_jax.cli import _arguments, _building
from cavia_jax.cli._building import parse_count
from cavia_jax.data.formats import FORMATS
from cavia_jax.errors import CaviaError

if TYPE_CHECKING:
    from cavia_jax.data.check import CameraCheck

MAX_PLOTTED_VIEWS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for name, action, add in (
        ("build", _build_store, _add_build_arguments),
        ("show", _show_store, _add_show_arguments),
    ):
        command = actions.add_parser(
            name, help=action.__doc__, description=action.__doc__, allow_abbrev=False
        )
        add(command)
        command.set_defaults(action=action)


def run_command(args: argparse.Namespace) -> None:
    args.action(args)


def _add_build_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("format", choices=FORMATS, metavar="FORMAT", help=", ".join(FORMATS))
    add(
        "source",
        type=_arguments.parse_local_path,
        metavar="SOURCE",
        help="the download, or any directory in it",
    )
    add("--out", required=True, metavar="DIR", help="a new directory, such as data/re10k")
    add(
        "--size",
        type=_arguments.parse_size,
        default="256",
        help="or HEIGHTxWIDTH, up to 2,048; training can use less; default: 256",
    )
    add(
        "--min-frames",
        type=parse_count,
        default=2,
        metavar="N",
        help="drop shorter clips, which training skips anyway; the paper's is 27; default: 2",
    )
    add(
        "--max-frames",
        type=parse_count,
        metavar="N",
        help="cut longer ones into equal clips of one split; default: 300, dl3dv 128",
    )
    add("--enlarge", action="store_true", help="take frames that are smaller than --size")
    add("--trust-cameras", action="store_true", help="skip the check of the cameras")
    add(
        "--segmenter",
        metavar="MODEL",
        help="for photos: masks people and vehicles; a hub name or a directory",
    )
    _building.add_build_arguments(parser)


def _build_store(args: argparse.Namespace) -> None:
    """Turn a downloaded data set into a store. Run it again to resume."""
    from cavia_jax.data import builder
    from cavia_jax.data.readers import find_scenes

    builder.check_build_directory(args.out)
    max_frames = args.max_frames or max(FORMATS[args.format].max_frames, 2 * args.min_frames)
    settings = builder.BuildSettings(
        args.size, args.min_frames, max_frames, args.test_fraction, args.latents, args.enlarge
    )
    runner = _building.make_runner(args)
    store = builder.build_store(
        find_scenes(args.format, args.source, args.segmenter),
        args.out,
        settings,
        source_format=args.format,
        reader_options=[args.segmenter] if args.segmenter else [],
        runner=runner,
        max_failures=args.max_failures,
        progress=True,
        trust_cameras=args.trust_cameras or args.format == "photos",  # which have none
        on_check=_print_camera_check,
    )
    _building.print_store_summary(store)


def _add_show_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("store", metavar="DIR", help="a built data set")
    add(
        "--out",
        type=_arguments.parse_path,
        metavar="FILE",
        help="the plot; default: NAME-samples.png",
    )
    add("--views", type=parse_count, default=2, metavar="V", help="default: %(default)s")
    add("--frames", type=parse_count, default=14, metavar="F", help="default: %(default)s")
    add("--samples", type=parse_count, default=3, metavar="N", help="to draw; default: %(default)s")
    add(
        "--clips",
        type=parse_count,
        default=24,
        metavar="N",
        help="to measure; default: %(default)s",
    )
    add("--seed", type=int, default=0, metavar="N", help="chooses the clips and the samples")


def _show_store(args: argparse.Namespace) -> None:
    """Count a store's clips, check its cameras, and draw samples with epipolar lines."""
    from tqdm import tqdm

    from cavia_jax.data.check import check_cameras, sample_records
    from cavia_jax.data.packing import Packer
    from cavia_jax.data.preview import draw_samples, pack_samples
    from cavia_jax.data.store import Store
    from cavia_jax.io.outputs import write_figure

    if args.samples * args.views > MAX_PLOTTED_VIEWS:
        raise CaviaError(f"A plot holds {MAX_PLOTTED_VIEWS} views: lower --samples or --views.")
    if args.seed < 0:
        raise CaviaError(f"The seed cannot be negative, as {args.seed} is.")
    store = Store.open(args.store)
    plot_file = _choose_plot_file(args.out, Path(store.path.name or ".").resolve().name)
    _building.print_store_summary(store)
    usable_count = sum(
        Packer(1 if clip.kind == "monocular" else args.views, args.frames, store.size).can_pack(
            clip.kind, clip.views, clip.length
        )
        for clip in store.index["train"]
    )
    is_monocular = all(clip.kind == "monocular" for clip in store.index["train"])
    views = "1 view (they train nothing across views)" if is_monocular else f"{args.views} views"
    print(f"  training clips long enough for {args.frames} frames in {views}: {usable_count}")
    checked_records = sample_records(store, args.clips, args.seed)
    check = check_cameras(tqdm(checked_records, "Matching", unit=" clips", leave=False, delay=2))
    _print_camera_check(check)
    records = sample_records(store, args.samples, args.seed)
    if samples := pack_samples(records, args.views, args.frames, args.seed):
        write_figure(plot_file, draw_samples(samples))
        print(f"Wrote {plot_file}")
    if check.error_message:
        raise CaviaError(check.error_message)


def _choose_plot_file(requested_file: Path | None, name: str) -> Path:
    """Returns `requested_file` if it is a new image, or else an unused NAME-samples.png."""
    from cavia_jax.io.outputs import check_output_file

    if requested_file is None:
        files = (Path(f"{name}-samples{f'-{n}' if n > 1 else ''}.png") for n in itertools.count(1))
        return next(file for file in files if not file.exists())
    if requested_file.suffix.lower() not in (".png", ".jpg", ".pdf", ".svg"):
        raise CaviaError(f"--out is an image (.png, .jpg, .pdf or .svg), unlike {requested_file}.")
    return check_output_file(requested_file)


def _print_camera_check(check: "CameraCheck") -> None:
    """Prints the median epipolar error of `check`, and the clips that are outliers."""
    from cavia_jax.data.check import BAD_ERROR_PIXELS, GOOD_ERROR_PIXELS

    if check.error is None:
        reason = (
            "too few features match" if check.attempted_count else "no clip has two posed frames"
        )
        print(f"The cameras were not checked: {reason}.")
        return
    print(
        f"Median epipolar error: {check.error:.2f} px at 256 "
        f"(under {GOOD_ERROR_PIXELS:g} is good), "
        f"from {len(check.clips)} of {check.attempted_count} clips tried"
    )
    if not check.error_message:
        for name, error in check.clips.items():
            if error > BAD_ERROR_PIXELS:
                print(f"  {name} stands out, at {error:.1f} px")
