"""Plot camera paths, or convert one to another format."""

import argparse
import math
from pathlib import Path
from typing import Any

from cavia_jax.cli import _arguments
from cavia_jax.errors import CaviaError

_PLOT_SUFFIXES = (".png", ".jpg", ".jpeg", ".svg", ".pdf")
_DEFAULT_FRAMES = 14
_MAX_FRAMES = 10_000
_MAX_VIEWS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cameras", nargs="*", metavar="FILE_OR_PRESET", help="such as walk.txt or orbit-left:30")
    add(
        "--out",
        type=_arguments.parse_path,
        metavar="FILE",
        help=f"a new plot ({', '.join(_PLOT_SUFFIXES)}) or camera file: "
        ".txt is RealEstate10K, .json nerfstudio, and a directory COLMAP",
    )
    add(
        "--convention",
        type=str.lower,
        metavar="NAME",
        help="of bare matrices: c2w-opencv, w2c-opencv, c2w-opengl or w2c-opengl",
    )
    add("--list", action="store_true", help="show the presets and their default amounts")
    add(
        "--frames", type=int, help=f"default: {_DEFAULT_FRAMES}, but a converted file keeps its own"
    )
    add(
        "--size",
        type=_arguments.parse_size,
        metavar="HEIGHTxWIDTH",
        help="crop the cameras to images of this size",
    )
    _arguments.add_scale_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    if args.list:
        _print_presets()
        return
    if not args.cameras or not args.out:
        raise CaviaError(
            "Give both a camera file or a preset, and --out FILE. --list shows presets."
        )
    if len(args.cameras) > _MAX_VIEWS:
        raise CaviaError(f"A plot holds at most {_MAX_VIEWS} paths.")
    if args.frames is not None and not 1 <= args.frames <= _MAX_FRAMES:
        raise CaviaError(f"--frames must be from 1 to {_MAX_FRAMES}, not {args.frames}.")
    if not 0 <= args.scale < math.inf:
        raise CaviaError(f"--scale must be a finite number, 0 or more, not {args.scale}.")
    if (
        args.out.suffix.lower() not in (*_PLOT_SUFFIXES, ".txt", ".json", "")
        and not args.out.is_dir()
    ):
        raise CaviaError(
            f"--out is a plot ({', '.join(_PLOT_SUFFIXES)}), .txt, .json or a directory."
        )
    if args.out.suffix.lower() in _PLOT_SUFFIXES:
        _write_plot(args, args.out)
    else:
        _write_camera_file(args, args.out)
    print(f"Wrote {args.out}")


def _read_camera_specs(args: argparse.Namespace) -> list[Any]:
    """Returns the positional arguments, with each file already read if --convention is given."""
    from cavia_jax.cameras.files import read_cameras
    from cavia_jax.cameras.resolve import is_preset

    files = [view for view in args.cameras if args.convention and not is_preset(view)]
    if args.convention and not files:
        raise CaviaError("--convention is for camera files, and only presets were given.")
    return [read_cameras(view, args.convention) if view in files else view for view in args.cameras]


def _write_plot(args: argparse.Namespace, output_path: Path) -> None:
    """Plots the paths, as a model would get them, into the new file `output_path`."""
    from cavia_jax.cameras.plots import plot_cameras
    from cavia_jax.cameras.resolve import is_preset, resolve_cameras
    from cavia_jax.io.outputs import check_output_file, write_figure

    check_output_file(output_path)
    frames, size = args.frames or _DEFAULT_FRAMES, args.size or (1, 1)
    paths = resolve_cameras(_read_camera_specs(args), frames, size, args.scale, args.normalize)
    figure = plot_cameras(paths, args.cameras, pivot=any(map(is_preset, args.cameras)))
    write_figure(output_path, figure)


def _write_camera_file(args: argparse.Namespace, output_path: Path) -> None:
    """Converts one path into the format that the suffix of `output_path` selects."""
    from cavia_jax.cameras.files import write_cameras
    from cavia_jax.cameras.resolve import is_preset, load_cameras

    if len(args.cameras) > 1:
        raise CaviaError(
            f"A camera file holds one path. A plot ({', '.join(_PLOT_SUFFIXES)}) holds more."
        )
    cameras = load_cameras(_read_camera_specs(args)[0], args.frames or _DEFAULT_FRAMES)
    cameras = cameras.resampled(args.frames or len(cameras)).scaled(args.scale)
    write_cameras(cameras.cropped(args.size) if args.size else cameras, output_path, args.size)
    if is_preset(args.cameras[0]):
        print("To move exactly as the preset does, use this file with --no-normalize.")


def _print_presets() -> None:
    from cavia_jax.cameras.presets import MOVES

    for name, move in MOVES.items():
        names = ", ".join(f"{name}-{direction}" for direction in move.directions) or name
        print(f"{names:40}{move.default:g} {move.unit}" if move.unit else names)
    print(
        "\nAn amount:          orbit-left:30\n"
        "At once:            orbit-left+dolly-in:0.5\n"
        "One after another:  dolly-in,pan-right\n"
        "Keyframes:          orbit-left@0.4,arc-up@0.7,static@1"
    )
