"""Filter videos and find their cameras, for training. Run it again to resume."""

import argparse
from pathlib import Path

from cavia_jax.cli import _arguments, _building
from cavia_jax.cli._building import parse_count
from cavia_jax.curation import filters
from cavia_jax.errors import require_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "videos",
        nargs="+",
        type=_arguments.parse_local_path,
        metavar="VIDEO",
        help="a video, a workspace of Particle-SfM, or a directory of them",
    )
    add("--out", required=True, metavar="DIR", help="a new directory, such as data/monocular")
    add("--static", action="store_true", help="nothing moves: make clips for multi-view training")
    add("--size", type=_arguments.parse_size, default="256", help="or HEIGHTxWIDTH; default: 256")
    add(
        "--metadata",
        type=_arguments.parse_local_path,
        action="append",
        default=[],
        metavar="FILE",
        help="InternVid's or OpenVid's, for aesthetic scores; may be repeated",
    )
    add(
        "--predictor", metavar="NAME", help="of aesthetic scores: a name on the hub, or a directory"
    )
    add(
        "--points",
        type=parse_count,
        nargs=2,
        metavar=("MIN", "MAX"),
        help="in a clip's reconstruction; default: see docs/curation.md",
    )
    _building.add_filter_arguments(parser, filters.CURATE_FILTERS, timeout=900)


def run_command(args: argparse.Namespace) -> None:
    from cavia_jax.curation.sources import find_sources
    from cavia_jax.curation.videos import predictor, scores, workspace
    from cavia_jax.curation.videos.footage import FootageRecipe, Video, get_video_name
    from cavia_jax.data.builder import check_build_directory
    from cavia_jax.io.media import VIDEO_SUFFIXES

    check_build_directory(args.out)
    files = find_sources(args.videos, VIDEO_SUFFIXES, workspace.is_workspace)
    if not all(map(Path.is_dir, files)):
        require_extra("curate", "pycolmap")
    if "text" not in args.skip:
        require_extra("curate", "rapidocr", "onnxruntime")
    names = {file: (file.absolute().parent / get_video_name(file)).as_posix() for file in files}
    scores_by_name = (
        scores.read_scores(args.metadata, [*dict.fromkeys(names.values())]) if args.metadata else {}
    )
    uses_predictor = args.predictor and "aesthetic" not in args.skip
    workers_per_input = _building.get_workers_per_input(args, len(files))
    recipe = FootageRecipe(
        static=args.static,
        size=args.size,
        points=args.points and tuple(args.points),
        predictor=predictor.fetch_predictor(args.predictor) if uses_predictor else None,
        skip=tuple(sorted(set(args.skip))),
        seed=args.seed,
        threads=_building.get_threads_per_worker(args, len(files) * workers_per_input),
    )
    videos = [
        Video(str(file), file.absolute(), recipe, scores_by_name.get(names[file])) for file in files
    ]
    has_scene_units = not any(map(Path.is_dir, files))  # Particle-SfM's workspaces have any scale
    store = _building.filter_and_build(
        args, videos, "curate", workers_per_input, scene_units=has_scene_units
    )
    if args.test_fraction and not store.index["test"]:
        print("To get test clips, give a second video, or one that yields three clips or more.")
