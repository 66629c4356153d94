"""Fit 3D Gaussians to a result, and write a splat file and a video around it."""

import argparse

from cavia_jax.cli import _arguments
from cavia_jax.errors import CaviaError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "result",
        help="any result that `cavia evaluate` reads",
        type=_arguments.parse_path,
        metavar="RESULT_DIR",
    )
    add("--out", type=_arguments.parse_path, required=True, help="a new or empty directory")
    add("--steps", type=int, default=500, help="each fits one frame; default: %(default)s")
    add(
        "--size",
        type=_arguments.parse_size,
        metavar="HEIGHTxWIDTH",
        help="a centre crop and resize, with sides from 16 to 2,048; default: the frames'",
    )
    add(
        "--hold-out",
        type=int,
        default=0,
        metavar="N",
        help="only score one frame in N; the views' shared first frame counts once",
    )
    add("--fit", choices=["crop", "stretch"], help="as for `cavia evaluate`")
    add("--seed", type=int, default=0, help="of the order of the frames; default: 0")


def run_command(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from cavia_jax.evaluation.layouts import find_results
    from cavia_jax.evaluation.videos import read_videos
    from cavia_jax.io.outputs import check_output_directory, open_local_copy
    from cavia_jax.reconstruction.run import PLY_FILENAME, SplatSettings, reconstruct

    check_output_directory(args.out)
    settings = SplatSettings(args.steps, args.size, args.hold_out, args.seed)
    with open_local_copy(args.result) as source:
        first, *others = find_results(source).values()
        if others:
            example = args.result / first.relative_to(source)
            raise CaviaError(
                f"{args.result} holds {1 + len(others)} results. Name one, as {example}."
            )
        videos = read_videos(first, args.fit)
    if not videos.cameras:
        print("The result has no cameras: COLMAP is placing its frames.", flush=True)
    with tqdm(desc="Fitting", total=args.steps, unit="step", delay=0.5) as bar:
        reconstruction = reconstruct(videos, settings, _arguments.get_core_count(), bar.update)
    record = reconstruction.orbit_video.record
    for key, label in (("fitted", "fitted"), ("held_out", "held-out")):
        if scores := record[key]:
            print(
                f"{scores['frames']} {label} frames: "
                f"PSNR {scores['psnr']:.2f} dB, SSIM {scores['ssim']:.3f}"
            )
    output_directory = reconstruction.save(args.out)
    print(
        f"Wrote {record['gaussians']:,} Gaussians to {output_directory / PLY_FILENAME}, "
        f"and {output_directory / 'view_0.mp4'}"
    )
